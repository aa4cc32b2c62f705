//! Programs that are only imagined, so that a test can run real daemons in virtual time.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use eyrie_host::Instant;
use rustix::process::Signal;
use tokio::sync::watch;

use crate::launch::LaunchSpec;
use crate::usage::ProcessUsage;

/// Stands in for the operating system of one execution point.
pub trait SimulatedMachine: Send + Sync {
    /// Starts a program. An error counts as a failure of `exec`.
    fn launch(&self, spec: &LaunchSpec) -> io::Result<Arc<dyn SimulatedProgram>>;
}

/// Stands in for a running program and all that it has started.
pub trait SimulatedProgram: Send + Sync {
    /// The program also gets SIGKILL when its daemon drops it, as in a crash.
    fn signal(&self, signal: Signal);

    fn usage(&self) -> ProcessUsage;

    /// The value becomes `Some` when the program ends. If the sender is dropped first, the program counts as killed.
    fn exit_status(&self) -> watch::Receiver<Option<ExitStatus>>;
}

/// The daemon's handle of a simulated program. Dropping it kills the program.
pub(crate) struct SimulatedProcess {
    pub(crate) program: Arc<dyn SimulatedProgram>,
    pub(crate) started_at: Instant,
    exit_status: watch::Receiver<Option<ExitStatus>>,
}

impl SimulatedProcess {
    pub(crate) fn new(program: Arc<dyn SimulatedProgram>) -> Self {
        Self { exit_status: program.exit_status(), program, started_at: Instant::now() }
    }

    pub(crate) fn has_exited(&self) -> bool {
        let is_sender_dropped = self.exit_status.has_changed().is_err();
        is_sender_dropped || self.exit_status.borrow().is_some()
    }

    pub(crate) async fn wait(&self) -> ExitStatus {
        let mut exit_status = self.exit_status.clone();
        let reported = exit_status.wait_for(Option::is_some).await.ok().and_then(|status| *status);
        reported.unwrap_or(ExitStatus::from_raw(Signal::KILL.as_raw()))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if !self.has_exited() {
            self.program.signal(signal);
        }
    }
}

impl Drop for SimulatedProcess {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
