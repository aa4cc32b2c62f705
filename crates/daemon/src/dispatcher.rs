//! A daemon's table of commands, and all else that a connection needs of the daemon that it is for.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use eyrie_meter::CpuActivity;
use eyrie_security::{AccessLevel, CommandTable, Security, SecurityError};
use eyrie_wire::{Address, Command};
use parking_lot::RwLock;
use tokio::sync::watch;
use tracing::warn;

use crate::client::DaemonClient;
use crate::network::DaemonAddress;
use crate::request::{AfterCommand, CommandError, CommandRequest};
use crate::{incidents, log_name};

pub(crate) struct CommandDispatcher {
    /// The daemon's entry in `DAEMON_LIST`.
    pub(crate) name: Arc<str>,
    /// The daemon serves and dials with the same security sessions, which its client keeps.
    pub(crate) client: Arc<DaemonClient>,
    address: DaemonAddress,
    handlers: RwLock<BTreeMap<Command, CommandHandler>>,
    is_stopped: watch::Sender<bool>,
}

type HandlerFuture = Pin<Box<dyn Future<Output = Result<AfterCommand, CommandError>> + Send>>;

#[derive(Clone)]
struct CommandHandler {
    levels: &'static [AccessLevel],
    activity: Option<CpuActivity>,
    call: Arc<dyn Fn(CommandRequest) -> HandlerFuture + Send + Sync>,
}

impl CommandDispatcher {
    pub(crate) fn new(name: &str, client: Arc<DaemonClient>, address: DaemonAddress) -> Self {
        Self { name: name.into(), client, address, handlers: RwLock::default(), is_stopped: watch::Sender::new(false) }
    }

    /// Answers `commands` for peers that hold any one of `levels`. The first level sets the security policy.
    pub(crate) fn route<F>(
        &self,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: impl Fn(CommandRequest) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let handler =
            CommandHandler { levels, activity: None, call: Arc::new(move |request| Box::pin(handler(request))) };
        let entry = |&command| (command, CommandHandler { activity: cpu_activity(command), ..handler.clone() });
        self.handlers.write().extend(commands.iter().map(entry));
    }

    /// Calls the handler of a command that has been authorized, and logs its failure.
    pub(crate) async fn handle(&self, request: CommandRequest) -> AfterCommand {
        let command = request.command();
        let peer = request.peer().clone();
        let Some(CommandHandler { activity, call, .. }) = self.handlers.read().get(&command).cloned() else {
            return AfterCommand::Close;
        };
        let outcome = match activity {
            Some(activity) => activity.watch(call(request)).await,
            None => call(request).await,
        };
        outcome.unwrap_or_else(|error| {
            warn!(peer = %peer.socket(), user = peer.user(), "{command} failed: {error}");
            AfterCommand::Close
        })
    }

    /// Forgets every command, and closes the idle connections.
    pub(crate) fn stop(&self) {
        self.is_stopped.send_replace(true);
        self.handlers.write().clear();
    }

    pub(crate) fn is_stopped(&self) -> watch::Receiver<bool> {
        self.is_stopped.subscribe()
    }

    pub(crate) fn security(&self) -> &Security {
        &self.client.security
    }

    /// The address that the daemon advertises.
    pub(crate) fn address(&self) -> Address {
        self.address.public()
    }

    /// Runs `work` so that its log lines go to this daemon's log.
    pub(crate) fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        log_name::scope(&self.name, work)
    }
}

impl CommandTable for CommandDispatcher {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        self.handlers.read().get(&command).map(|handler| handler.levels)
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        self.handlers.read().iter().map(|(&command, handler)| (command, handler.levels)).collect()
    }

    fn refused(&self, from: SocketAddr, host: Option<&str>, why: &SecurityError) {
        incidents::note_refusal(from, host, why);
    }
}

/// What the time spent on a command counts as.
fn cpu_activity(command: Command) -> Option<CpuActivity> {
    match command.to_string().split('_').next()? {
        "UPDATE" | "INVALIDATE" | "MERGE" => Some(CpuActivity::Updates),
        "QUERY" | "GET" => Some(CpuActivity::Queries),
        "CCB" => Some(CpuActivity::Ccb),
        _ => None,
    }
}
