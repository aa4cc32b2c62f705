//! A daemon that runs as a child process: Eyrie's own schedd or startd, or any other program.
//!
//! The supervisor holds a [`ChildDaemon`] and says what it wants of it. A task for each child, the `watcher`, makes the
//! process follow.

mod goal;
mod settings;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use tokio::sync::watch;

use crate::order::StopMode;
use crate::readiness::{DaemonInstance, DaemonState, DaemonStatus};
use goal::{ChildGoal, ChildPhase};
pub(crate) use settings::ChildSettings;
use watcher::ChildWatcher;
pub(crate) use watcher::{ChildEnv, EXIT_NO_RESTART};

/// Turn it off, and wait until it has no process, before dropping it.
pub(crate) struct ChildDaemon {
    env: Arc<ChildEnv>,
    goal: watch::Sender<ChildGoal>,
    phase: watch::Receiver<ChildPhase>,
    notes: ProcessNotes,
}

/// What one process of a child has said, and has been told.
#[derive(Default)]
struct ProcessNotes {
    pid: u32,
    has_reported: bool,
    ready_state: Option<String>,
    told_to_stop: Option<StopMode>,
}

impl ChildDaemon {
    /// The child is off until [`ChildDaemon::turn_on`].
    pub(crate) fn new(settings: ChildSettings, env: Arc<ChildEnv>) -> Self {
        let goal = watch::Sender::new(ChildGoal::off(settings));
        let (phase_sender, phase) = watch::channel(ChildPhase::Stopped);
        tokio::spawn(ChildWatcher::new(env.clone(), goal.subscribe(), phase_sender).run());
        Self { env, goal, phase, notes: ProcessNotes::default() }
    }

    pub(crate) fn reconfigure(&self, settings: ChildSettings) {
        self.goal.send_modify(|goal| {
            goal.settings = settings;
            goal.reconfigs += 1;
        });
    }

    pub(crate) fn turn_on(&self) {
        self.goal.send_modify(|goal| goal.off = None);
    }

    pub(crate) fn turn_off(&mut self, mode: StopMode) {
        self.note_stopping(mode);
        self.goal.send_modify(|goal| goal.off = Some(mode));
    }

    pub(crate) fn restart(&mut self, mode: StopMode) {
        self.note_stopping(mode);
        self.goal.send_modify(|goal| {
            goal.restarts += 1;
            goal.restart_mode = mode;
        });
    }

    /// Whether this is the child's process id. A child can report before its id is known here, so this waits for that.
    pub(crate) async fn has_pid(&mut self, pid: u32) -> bool {
        let phase = self.phase.wait_for(|phase| *phase != ChildPhase::Spawning).await;
        phase.is_ok_and(|phase| matches!(*phase, ChildPhase::Running(process) if process.pid == pid))
    }

    /// Takes the child's promise to be heard from again. It is killed if it is not.
    pub(crate) fn note_alive(&mut self, pid: u32, within: Duration) {
        self.notes_for(pid).has_reported = true;
        self.goal.send_modify(|goal| goal.hung_after = Some((pid, Instant::now() + within)));
    }

    pub(crate) fn note_ready(&mut self, pid: u32, state: String) {
        let notes = self.notes_for(pid);
        notes.has_reported = true;
        notes.ready_state = Some(state);
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process().is_some()
    }

    pub(crate) fn controller(&self) -> Option<String> {
        self.goal.borrow().settings.controller.clone()
    }

    pub(crate) fn status(&self) -> DaemonStatus {
        let ChildGoal { settings, off, .. } = &*self.goal.borrow();
        let process = match *self.phase.borrow() {
            ChildPhase::Running(process) => process,
            _ if off.is_some() => return DaemonStatus::not_running(&settings.name, DaemonState::Hold),
            ChildPhase::Failed => return DaemonStatus::not_running(&settings.name, DaemonState::Dead),
            _ => return DaemonStatus::not_running(&settings.name, DaemonState::Startup),
        };
        let no_notes = ProcessNotes::default();
        let notes = if self.notes.pid == process.pid { &self.notes } else { &no_notes };
        let state = match notes.told_to_stop {
            Some(mode) => DaemonState::Shutdown(mode),
            // A program that knows nothing of HTCondor never reports.
            None if notes.has_reported || !settings.uses_daemon_core => DaemonState::Alive,
            None => DaemonState::Startup,
        };
        DaemonStatus {
            name: settings.name.clone(),
            state,
            process: Some(process),
            ready_state: notes.ready_state.clone(),
            locator: settings.locator(&self.env.master.direct_address()),
        }
    }

    fn process(&self) -> Option<DaemonInstance> {
        match *self.phase.borrow() {
            ChildPhase::Running(process) => Some(process),
            _ => None,
        }
    }

    fn note_stopping(&mut self, mode: StopMode) {
        if let Some(process) = self.process() {
            let notes = self.notes_for(process.pid);
            notes.told_to_stop = notes.told_to_stop.max(Some(mode));
        }
    }

    /// Notes about an earlier process are forgotten.
    fn notes_for(&mut self, pid: u32) -> &mut ProcessNotes {
        if self.notes.pid != pid {
            self.notes = ProcessNotes { pid, ..ProcessNotes::default() };
        }
        &mut self.notes
    }
}
