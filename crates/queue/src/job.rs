//! One job in the queue: its ad and its state.

use eyrie_classad::Ad;
use eyrie_job::{JobId, JobStatus, RunsOn, attr};

use crate::placement::Placement;
use crate::state::{AfterStop, JobState};

/// A run that is shorter than this, and after which the job is idle again, counts towards a pause.
const SHORT_RUN_SECONDS: i64 = 10;
/// About what a job waits for the next negotiation under HTCondor, which is what paces its restarts there.
const LONGEST_PAUSE_SECONDS: i64 = 20;

pub struct QueuedJob {
    pub(crate) ad: Ad,
    pub(crate) state: JobState,
    pub(crate) runs_on: RunsOn,
    /// The autocluster that the job is in, or was in when it was last idle; 0 if it has had none.
    pub(crate) autocluster: u32,
    pub(crate) backoff: ShortRunBackoff,
}

/// A job as the database has it.
pub struct SavedJob {
    pub id: JobId,
    pub ad: Ad,
    /// Set if the job may be running.
    pub placement: Option<Placement>,
}

/// Slows down a job that keeps ending as soon as it has started. It is not saved, so a restart of the schedd resets it.
#[derive(Default)]
pub(crate) struct ShortRunBackoff {
    /// How many of the job's latest runs in a row were short.
    short_runs: u8,
    pub(crate) pause_ends: i64,
}

impl QueuedJob {
    pub(crate) fn new(ad: Ad, placement: Option<Placement>) -> Self {
        let state = JobState::restore(&ad, placement);
        Self { runs_on: RunsOn::of(&ad), ad, state, autocluster: 0, backoff: ShortRunBackoff::default() }
    }

    pub fn ad(&self) -> &Ad {
        &self.ad
    }

    pub fn state(&self) -> &JobState {
        &self.state
    }

    pub fn status(&self) -> JobStatus {
        self.state.status()
    }

    /// Where the job is, if it may be running.
    pub fn placement(&self) -> Option<&Placement> {
        self.state.run()?.placement.as_ref()
    }

    /// The job's `AutoClusterId`, which it shows only while it is idle.
    pub fn autocluster_id(&self) -> Option<i64> {
        (self.status() == JobStatus::Idle && self.autocluster != 0).then_some(self.autocluster.into())
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.state, JobState::Leaving(_))
    }

    /// Whether what the job's worker does still goes into the user log. It does until the log has the end of the run.
    pub fn logs_worker_events(&self) -> bool {
        match &self.state {
            JobState::Running(_) | JobState::Suspended(_) => true,
            JobState::Stopping(run, AfterStop::Removed) => run.placement.is_some(),
            JobState::Stopping(run, _) => run.deferred.held,
            _ => false,
        }
    }

    /// Whether `condor_rm -forcex` has asked that this EC2 job leave even if its instance cannot be ended.
    pub fn is_abandoned(&self) -> bool {
        self.status() == JobStatus::Removed && self.ad.boolean(attr::EYRIE_IS_ABANDONED) == Some(true)
    }
}

impl ShortRunBackoff {
    /// Notes a run after which the job is idle again, though nobody asked the schedd to stop it. The first few
    /// restarts come at once, so that retries stay quick.
    pub(crate) fn note_run(&mut self, seconds: i64, now: i64) {
        self.short_runs = if seconds < SHORT_RUN_SECONDS { self.short_runs.saturating_add(1) } else { 0 };
        let pause = (i64::from(self.short_runs.saturating_sub(2)) / 2).min(LONGEST_PAUSE_SECONDS);
        self.pause_ends = now + pause;
    }
}

/// Whether the job's end has yet to remove the jobs that its `OtherJobRemoveRequirements` names, as DAGMan's does.
pub fn has_dependents(job: &Ad) -> bool {
    job.attribute(attr::OTHER_JOB_REMOVE_REQUIREMENTS).is_some()
        && job.attribute(attr::JOB_FINISHED_HOOK_DONE).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_runs_earn_a_growing_pause_and_a_long_one_ends_it() {
        let mut backoff = ShortRunBackoff::default();
        let mut pause_after = |seconds| {
            backoff.note_run(seconds, 0);
            backoff.pause_ends
        };
        assert_eq!([0; 7].map(&mut pause_after), [0, 0, 0, 1, 1, 2, 2]);
        assert_eq!([0; 300].map(&mut pause_after)[299], LONGEST_PAUSE_SECONDS);
        assert_eq!([60, 0].map(pause_after), [0, 0]);
    }

    /// A queue may have a million jobs, so all that only a running job needs is behind a pointer.
    #[test]
    fn a_job_takes_at_most_48_bytes_beside_its_ads_attributes() {
        assert!(size_of::<QueuedJob>() <= 48, "{}", size_of::<QueuedJob>());
    }
}
