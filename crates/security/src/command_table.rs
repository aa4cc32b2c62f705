//! What the security layer needs to know about a daemon's commands.

use std::net::SocketAddr;

use eyrie_wire::Command;

use crate::error::SecurityError;
use crate::level::AccessLevel;

/// The commands that a daemon answers.
pub trait CommandTable: Sync {
    /// The authorization levels, any one of which lets a peer send the command. The first sets the policy. `None` if
    /// the daemon does not answer the command.
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]>;
    /// Every command that the daemon answers, with its levels.
    fn all(&self) -> Vec<(Command, &'static [AccessLevel])>;
    /// Is called for each handshake that fails and each command that is denied. `host` is only what the peer claims.
    fn refused(&self, _from: SocketAddr, _host: Option<&str>, _why: &SecurityError) {}
}

/// The value of `ValidCommands`, which tells a client the commands for which it may resume a session.
pub(crate) fn valid_commands(
    commands: &impl CommandTable,
    is_valid: impl Fn(Command, &[AccessLevel]) -> bool,
) -> String {
    let valid = commands.all().into_iter().filter(|(command, levels)| is_valid(*command, levels));
    valid.map(|(command, _)| command.0.to_string()).collect::<Vec<_>>().join(",")
}
