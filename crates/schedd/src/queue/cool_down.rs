//! Idle jobs that may not start yet: those whose `JobCoolDownExpiration` is still to come, and those that keep ending
//! as soon as they have started.

use eyrie_host::now;
use eyrie_job::attr;

use super::Queue;
use crate::job::{JobId, Status};

/// A run that is shorter than this, and after which the job is idle again, counts towards a pause.
const SHORT_RUN_SECONDS: i64 = 10;
/// About what a stock job waits for the next negotiation, which is what paces its restarts there.
const LONGEST_PAUSE_SECONDS: i64 = 20;

/// One job's state. It is not saved: a restart of the schedd forgives the short runs.
#[derive(Default)]
pub(super) struct CoolDown {
    /// Set while the job is in [`Queue::cooling`].
    until: Option<i64>,
    /// How many of its latest runs in a row were short.
    short_runs: u8,
    pause_ends: i64,
}

impl CoolDown {
    pub(super) fn is_active(&self) -> bool {
        self.until.is_some()
    }

    /// For a run after which the job is idle again, though nobody asked the schedd to stop it. The first few restarts
    /// come at once, so that retries stay quick.
    pub(super) fn note_run(&mut self, seconds: i64, now: i64) {
        self.short_runs = if seconds < SHORT_RUN_SECONDS { self.short_runs.saturating_add(1) } else { 0 };
        let pause = (i64::from(self.short_runs.saturating_sub(2)) / 2).min(LONGEST_PAUSE_SECONDS);
        self.pause_ends = now + pause;
    }
}

impl Queue {
    /// Makes the jobs whose time has come available, and gives the time at which the next one's comes.
    pub(crate) fn end_cool_downs(&mut self) -> Option<i64> {
        while let Some((until, id)) = self.cooling.first().copied() {
            if until > now() {
                return Some(until);
            }
            self.cooling.pop_first();
            self.leave_cool_down(id);
            self.file(id);
            self.announce(id);
        }
        None
    }

    /// Keeps the job from being started, if it is idle and must wait.
    pub(super) fn enter_cool_down(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.status == Status::Idle && job.keeper.is_none()) else {
            return;
        };
        let until = job.ad.int(attr::JOB_COOL_DOWN_EXPIRATION).unwrap_or(0).max(job.cool_down.pause_ends);
        if until > 0 && until > now() && !job.cool_down.is_active() {
            job.cool_down.until = Some(until);
            self.cooling.insert((until, id));
            // The task that starts the scheduler universe's jobs also ends all cool-downs.
            self.signals.start_here.notify_one();
        }
    }

    /// False if the job was not cooling down.
    pub(super) fn leave_cool_down(&mut self, id: JobId) -> bool {
        let Some(until) = self.jobs.get_mut(&id).and_then(|job| job.cool_down.until.take()) else { return false };
        self.cooling.remove(&(until, id));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::queue_of;

    #[test]
    fn a_job_asks_for_no_slot_until_its_cool_down_is_over() {
        let until = now() + 1000;
        let mut queue = queue_of(&[(&format!("JobCoolDownExpiration = {until}"), 1)]);
        let id = JobId { cluster: 1, proc: 0 };
        assert_eq!((queue.end_cool_downs(), queue.demands("alice@here").count()), (Some(until), 0));
        assert!(queue.take(id).is_none());
        queue.change(id, |_, ad| _ = ad.set("JobCoolDownExpiration", 1));
        assert_eq!((queue.end_cool_downs(), queue.demands("alice@here").count()), (None, 1));
    }

    #[test]
    fn short_runs_earn_a_growing_pause_and_a_long_one_ends_it() {
        let mut cool_down = CoolDown::default();
        let mut pause_after = |seconds| {
            cool_down.note_run(seconds, 0);
            cool_down.pause_ends
        };
        assert_eq!([0; 7].map(&mut pause_after), [0, 0, 0, 1, 1, 2, 2]);
        assert_eq!([0; 300].map(&mut pause_after)[299], LONGEST_PAUSE_SECONDS);
        assert_eq!([60, 0].map(pause_after), [0, 0]);
    }
}
