//! What the supervisor and a child's watcher tell each other.

use eyrie_host::Instant;

use super::settings::ChildSettings;
use crate::order::StopMode;
use crate::readiness::DaemonInstance;

/// What the supervisor wants of a child.
#[derive(Clone)]
pub(super) struct ChildGoal {
    pub(super) settings: ChildSettings,
    /// How to stop it, or `None` to keep it running.
    pub(super) off: Option<StopMode>,
    /// How many restarts have been asked for, and how to stop it for the latest.
    pub(super) restarts: u64,
    pub(super) restart_mode: StopMode,
    /// How many reconfigs have been asked for.
    pub(super) reconfigs: u64,
    /// A process id, and when that process counts as hung by its own last promise.
    pub(super) hung_after: Option<(u32, Instant)>,
}

/// What the child's process is doing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ChildPhase {
    /// It has never run, or has stopped as it was told to.
    Stopped,
    /// The root helper has been asked to start it.
    Spawning,
    Running(DaemonInstance),
    /// It has ended by itself or could not start, and waits for its next try.
    Failed,
}

impl ChildGoal {
    pub(super) fn off(settings: ChildSettings) -> Self {
        let mode = StopMode::Graceful;
        Self { settings, off: Some(mode), restarts: 0, restart_mode: mode, reconfigs: 0, hung_after: None }
    }

    /// How a process that was started for the `earlier` goal is to stop now, if it is to.
    pub(super) fn stop_mode_since(&self, earlier: &Self) -> Option<StopMode> {
        self.off.or((self.restarts != earlier.restarts).then_some(self.restart_mode))
    }
}
