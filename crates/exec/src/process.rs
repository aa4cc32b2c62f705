//! A running program as a daemon holds it, whether it is real or simulated.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;

use crate::exit::ProgramExit;
use crate::simulated::{SimulatedProcess, SimulatedProgram};
use crate::supervised::SupervisedProcess;
use crate::usage::{ProcessTree, ProcessUsage, ProportionalMemory};

/// The pid that every simulated program reports.
const SIMULATED_PID: i32 = 2;

/// A program that a [`Launcher`](crate::Launcher) has started. Dropping the handle kills the program and all that it started.
pub struct JobProcess(ProcessKind);

enum ProcessKind {
    Supervised(SupervisedProcess),
    Simulated(SimulatedProcess),
}

/// A handle for measuring a program and all that it has started. Its methods block.
#[derive(Clone)]
pub struct ProcessFamily(FamilyKind);

#[derive(Clone)]
enum FamilyKind {
    Supervised(ProcessTree),
    Simulated(Arc<dyn SimulatedProgram>),
}

impl JobProcess {
    pub(crate) fn supervised(process: SupervisedProcess) -> Self {
        Self(ProcessKind::Supervised(process))
    }

    pub(crate) fn simulated(program: Arc<dyn SimulatedProgram>) -> Self {
        Self(ProcessKind::Simulated(SimulatedProcess::new(program)))
    }

    /// The pid of the program itself, and not of its supervisor.
    pub fn pid(&self) -> i32 {
        match &self.0 {
            ProcessKind::Supervised(process) => process.pid(),
            ProcessKind::Simulated(_) => SIMULATED_PID,
        }
    }

    /// Returns `None` once the program has ended.
    pub fn family(&self) -> Option<ProcessFamily> {
        let kind = match &self.0 {
            ProcessKind::Supervised(process) => FamilyKind::Supervised(process.tree()?),
            ProcessKind::Simulated(process) if process.has_exited() => return None,
            ProcessKind::Simulated(process) => FamilyKind::Simulated(process.program.clone()),
        };
        Some(ProcessFamily(kind))
    }

    /// Waits until the program has ended. The future is safe to cancel.
    pub async fn exited(&self) {
        match &self.0 {
            ProcessKind::Supervised(process) => process.exited().await,
            ProcessKind::Simulated(process) => _ = process.wait().await,
        }
    }

    /// Waits until the program has ended or there is an [outside signal](Self::outside_signal).
    ///
    /// The future is safe to cancel. Only one task at a time may wait for a process.
    pub async fn exited_or_signalled(&self) {
        match &self.0 {
            ProcessKind::Supervised(process) => process.exited_or_signalled().await,
            ProcessKind::Simulated(process) => _ = process.wait().await,
        }
    }

    pub fn has_exited(&self) -> bool {
        match &self.0 {
            ProcessKind::Supervised(process) => process.has_exited(),
            ProcessKind::Simulated(process) => process.has_exited(),
        }
    }

    /// The first stop signal that has reached the program's supervisor.
    ///
    /// The daemon sends the supervisor none, and a job's signals to its own group or session do not reach it. So whoever
    /// sent this one is ending more than this job, and how the job ended says nothing about the job.
    pub fn outside_signal(&self) -> Option<Signal> {
        match &self.0 {
            ProcessKind::Supervised(process) => process.outside_signal(),
            ProcessKind::Simulated(_) => None,
        }
    }

    /// Waits up to `time` for an [outside signal](Self::outside_signal), which may come after the exit.
    pub async fn outside_signal_within(&self, time: Duration) -> Option<Signal> {
        // A timer cannot be shorter than this, and short jobs should not pay for one.
        if time >= Duration::from_millis(1) {
            match &self.0 {
                // Whether the time ran out shows in the result.
                ProcessKind::Supervised(process) => _ = tokio::time::timeout(time, process.signalled()).await,
                ProcessKind::Simulated(_) => tokio::time::sleep(time).await,
            }
        }
        self.outside_signal()
    }

    /// Waits until none of the job's processes is left.
    pub async fn wait(&mut self) -> ProgramExit {
        match &self.0 {
            ProcessKind::Supervised(process) => process.wait().await,
            ProcessKind::Simulated(process) => {
                let status = process.wait().await;
                let duration = process.started_at.elapsed();
                ProgramExit { status, usage: process.program.usage(), duration, left_processes: false }
            }
        }
    }

    /// Signals the program alone, which may pass the signal on.
    pub fn signal(&self, signal: Signal) {
        match &self.0 {
            ProcessKind::Supervised(process) => process.signal(signal),
            ProcessKind::Simulated(process) => process.signal(signal),
        }
    }

    /// Signals the program and all that it has started. SIGSTOP suspends a job, and SIGCONT continues it.
    pub fn signal_all(&self, signal: Signal) {
        match &self.0 {
            ProcessKind::Supervised(process) => process.signal_all(signal),
            ProcessKind::Simulated(process) => process.signal(signal),
        }
    }
}

impl ProcessFamily {
    /// The CPU time and the disk traffic include those of processes that have ended.
    pub fn usage(&self) -> ProcessUsage {
        match &self.0 {
            FamilyKind::Supervised(tree) => tree.usage(),
            FamilyKind::Simulated(program) => program.usage(),
        }
    }

    /// The sum of the proportional set sizes, which is far slower to learn than [`Self::usage`].
    pub fn memory(&self) -> ProportionalMemory {
        match &self.0 {
            FamilyKind::Supervised(tree) => tree.memory(),
            FamilyKind::Simulated(program) => {
                let resident = program.usage().resident;
                ProportionalMemory { resident, own: resident }
            }
        }
    }
}
