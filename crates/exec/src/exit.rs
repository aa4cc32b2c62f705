//! How a program ended, and whether that end can be trusted to be its own.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;

use crate::usage::ProcessUsage;

/// A program may fail because a process that it needs was signalled first, however briefly it has run.
const MIN_WAIT_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// The default of `EYRIE_EVICTION_WINDOW`: how far apart the signals that end an allocation are taken to be at most.
pub const EVICTION_WINDOW: Duration = Duration::from_secs(2);
/// What a batch system, a service manager or an administrator sends to every process in order to end them.
const STOP_SIGNALS: [Signal; 8] =
    [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::XCPU, Signal::KILL];

/// The end of a program and of all that it started.
pub struct ProgramExit {
    pub status: ExitStatus,
    /// The CPU time and the disk traffic of all of the job's processes.
    pub usage: ProcessUsage,
    pub duration: Duration,
    /// Whether other processes of the job outlived the program.
    pub(crate) left_processes: bool,
}

impl ProgramExit {
    /// How long to wait for an [outside signal](crate::JobProcess::outside_signal) before this end counts as the job's own.
    ///
    /// Signals for all processes reach them one by one, and a job may exit, even with 0, before its supervisor's turn comes.
    /// Nothing tells that from a true end, so the wait is weighed against the job's length. `usage` is what was seen of the job
    /// while it ran, since some programs remove their handlers as they exit.
    pub fn eviction_wait(&self, window: Duration, usage: &ProcessUsage) -> Duration {
        // A shell exits with 128 plus the number of the signal that ended its command.
        let passed_on = self.status.code().and_then(|code| code.checked_sub(128));
        let least = if self.status.success() { Duration::ZERO } else { MIN_WAIT_AFTER_FAILURE };
        if self.status.signal().or(passed_on).and_then(stop_signal).is_some() {
            window
        } else if self.left_processes || self.usage.traps_stop_signals || usage.traps_stop_signals {
            window.min(least.max(self.duration * 2))
        } else {
            window.min(least.max(self.duration / 25))
        }
    }
}

/// The signal with this number, if it is one of the [`STOP_SIGNALS`].
pub(crate) fn stop_signal(number: i32) -> Option<Signal> {
    STOP_SIGNALS.into_iter().find(|signal| signal.as_raw() == number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_end_that_a_signal_may_have_caused_waits_for_long() {
        let wait = |status, milliseconds, traps_stop_signals| {
            let ended = ProgramExit {
                status: ExitStatus::from_raw(status),
                usage: ProcessUsage { traps_stop_signals, ..ProcessUsage::default() },
                duration: Duration::from_millis(milliseconds),
                left_processes: false,
            };
            ended.eviction_wait(EVICTION_WINDOW, &ProcessUsage::default()).as_millis()
        };
        assert_eq!([wait(0, 10, false), wait(1 << 8, 1000, false), wait(11, 10, false)], [0, 250, 250]);
        assert_eq!([wait(15, 10, false), wait(143 << 8, 10, false), wait(0, 3_600_000, false)], [2000; 3]);
        assert_eq!(wait(0, 300, true), 600);
    }

    #[test]
    fn a_short_job_waits_a_quarter_of_a_second_only_if_it_failed() {
        let wait = |code: i32, window| {
            let status = ExitStatus::from_raw(code << 8);
            let ended = ProgramExit {
                status,
                usage: ProcessUsage::default(),
                duration: Duration::from_millis(100),
                left_processes: false,
            };
            ended.eviction_wait(Duration::from_millis(window), &ProcessUsage::default()).as_millis()
        };
        assert_eq!([wait(0, 2000), wait(1, 2000), wait(1, 50)], [4, 250, 50]);
    }
}
