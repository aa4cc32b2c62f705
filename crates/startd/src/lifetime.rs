//! When a startd stops by itself: at the end of `EYRIE_STARTD_LIFETIME`, after `STARTD_NOCLAIM_SHUTDOWN`, or once drained.

use std::sync::Arc;

use eyrie_daemon::{AdminRequest, Daemon};
use tracing::info;

use crate::drain::AfterDrain;
use crate::eviction::ShutdownMode;
use crate::machine::Machine;
use crate::settings::StartdSettings;

/// The Unix times at which a startd with a lifetime takes no more jobs, asks them to leave, kills them, and is gone.
pub(crate) struct LifetimeDeadlines {
    pub(crate) retire: i64,
    vacate: i64,
    kill: i64,
    pub(crate) die: i64,
}

/// Decides when the startd begins to shut down, and what it asks of the master once it has no claim left.
pub(crate) struct ExitPolicy {
    /// The startd's name in `DAEMON_LIST`.
    daemon_name: Arc<str>,
    started_at: i64,
    /// Whether the startd is leaving of its own accord, and is not to be started again.
    is_retiring: bool,
}

impl LifetimeDeadlines {
    /// Returns `None` if the startd has no lifetime.
    pub(crate) fn of(settings: &StartdSettings, started_at: i64) -> Option<Self> {
        let lifetime = settings.lifetime?;
        let die = started_at + lifetime;
        let margin = settings.retirement.unwrap_or(lifetime / 5).min(lifetime);
        Some(Self { retire: die - margin, vacate: die - (margin / 2).min(60), kill: die - (margin / 4).min(10), die })
    }
}

impl ExitPolicy {
    pub(crate) fn new(daemon: &Daemon) -> Self {
        Self { daemon_name: daemon.list_name().into(), started_at: daemon.start_time(), is_retiring: false }
    }

    /// Begins a shutdown if one is due, and returns what the master is to do now.
    pub(crate) fn apply(&mut self, machine: &mut Machine) -> Option<AdminRequest> {
        let now = machine.now;
        let after_drain = machine.evaluate_drain();
        let idle_for = machine.has_no_claims().then_some(now - machine.idle_since);

        if let Some(deadlines) = LifetimeDeadlines::of(&machine.settings, self.started_at) {
            if now >= deadlines.kill {
                self.retire(machine, ShutdownMode::Fast, "its lifetime is over");
            } else if now >= deadlines.vacate {
                self.retire(machine, ShutdownMode::Quick, "its lifetime is nearly over");
            } else if now >= deadlines.retire {
                self.retire(machine, ShutdownMode::Peaceful, "its lifetime is nearly over");
            }
        }
        if let Some(idle_for) = idle_for
            && machine.settings.noclaim_shutdown.is_some_and(|limit| idle_for >= limit)
        {
            self.retire(machine, ShutdownMode::Graceful, &format!("it has had no claim for {idle_for} s"));
        }
        match after_drain {
            Some(AfterDrain::Exit) => self.retire(machine, ShutdownMode::Graceful, "it is drained"),
            Some(AfterDrain::Restart) => machine.begin_shutdown(ShutdownMode::Graceful),
            Some(AfterDrain::Reconfigure) => return Some(AdminRequest::Reconfigure),
            Some(AfterDrain::Stay | AfterDrain::Resume) | None => {}
        }

        if machine.shutdown.is_none() || !machine.has_no_claims() {
            return None;
        }
        Some(if self.is_retiring { AdminRequest::Retire } else { AdminRequest::Exit((*self.daemon_name).into()) })
    }

    fn retire(&mut self, machine: &mut Machine, mode: ShutdownMode, why: &str) {
        if !self.is_retiring {
            self.is_retiring = true;
            info!("the startd retires, since {why}");
        }
        if machine.shutdown.as_ref().is_none_or(|shutdown| shutdown.mode < mode) {
            machine.begin_shutdown(mode);
        }
    }
}
