//! Going into the background. The command that was typed exits only when the daemons have started, or have failed to.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::process::ExitCode;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

/// Which of the two processes this is.
pub(super) enum Forked {
    /// The one that was typed. It has waited, and is to exit with this code.
    Parent(ExitCode),
    /// The one that runs the daemons.
    Child(WaitingParent),
}

/// Until it is released, the child still has the terminal on which to say why it cannot start.
pub(super) struct WaitingParent(PipeWriter);

/// The process must have no other thread yet.
pub(super) fn fork_into_background() -> io::Result<Forked> {
    let (mut started_reader, started_writer) = io::pipe()?;
    #[expect(unsafe_code, reason = "only a fork gives a detached process with the same name and command line")]
    // SAFETY: there is no other thread, so no lock can be held in the child.
    let forked = unsafe { fork() }?;
    let ForkResult::Parent { child } = forked else {
        setsid()?;
        return Ok(Forked::Child(WaitingParent(started_writer)));
    };
    drop(started_writer);
    if started_reader.read_exact(&mut [0]).is_ok() {
        return Ok(Forked::Parent(ExitCode::SUCCESS));
    }
    Ok(Forked::Parent(match waitpid(child, None)? {
        WaitStatus::Exited(_, code @ 1..) => ExitCode::from(code as u8),
        _ => ExitCode::FAILURE,
    }))
}

impl WaitingParent {
    /// Lets go of the terminal, and lets the parent exit with success.
    pub(super) fn release(mut self) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        dup2_stderr(&null)?;
        // A parent that has been killed meanwhile is no reason to stop the daemons.
        let _ = self.0.write_all(&[0]);
        Ok(())
    }
}
