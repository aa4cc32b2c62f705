//! When a job may take another pool's slot.
//!
//! First its own pool must have passed it over. It then goes at once if no slot at home could ever run it, and
//! otherwise after it has waited for as long as moving its files would take.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_job::{JobId, attr};
use eyrie_queue::{AutoclusterRequest, HomePoolVerdict, JobQueue};

use super::stats::{FlockLink, FlockStats, MIB};

/// So many of an autocluster's first jobs stand for all of them.
const JOBS_SAMPLED: usize = 200;
const MAX_WAIT_SECONDS: f64 = 7.0 * 86_400.0;

/// The way to one other pool, as it is at one moment.
pub(crate) struct FlockRoute<'a> {
    pub(super) stats: &'a FlockStats,
    pub(super) link: Arc<FlockLink>,
    /// In bytes a second. Without one, transfers count as free.
    pub(super) rate: Option<f64>,
    /// A job waits so many times as long as its transfers would take.
    pub(super) wait_factor: f64,
    /// The seconds of transfers that are ahead of the next job's.
    pub(super) backlog_seconds: f64,
    /// After so many seconds without a word from its own pool, a job counts as passed over.
    pub(super) max_silence_seconds: i64,
    pub(super) is_home_unreachable: bool,
    pub(super) now: i64,
}

impl FlockRoute<'_> {
    /// How many of the autocluster's jobs may go now. Their files join the backlog for later calls.
    pub(crate) fn count_ready_jobs(&mut self, queue: &JobQueue, request: &AutoclusterRequest) -> usize {
        let Some((verdict, jobs)) = queue.jobs_like(request.first) else { return 0 };
        let mut ready = 0;
        for (id, job) in jobs.take(JOBS_SAMPLED) {
            if self.may_go(&verdict, id, job) {
                self.backlog_seconds += self.transfer_seconds(job);
                ready += 1;
            }
        }
        if ready == JOBS_SAMPLED { request.count } else { ready }
    }

    /// The first job of this one's autocluster that may go now. Its inputs are then expected on the link.
    pub(crate) fn pick_job(&self, queue: &JobQueue, like: JobId) -> Option<JobId> {
        let (verdict, jobs) = queue.jobs_like(like)?;
        let (id, job) = jobs.take(JOBS_SAMPLED).find(|(id, job)| self.may_go(&verdict, *id, job))?;
        self.link.expect_inputs(id, (job.real(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0.0) * MIB - MIB) as u64);
        Some(id)
    }

    /// Whether the job would wait, if its own pool could run it.
    pub(super) fn is_costly(&self, job: &Ad) -> bool {
        self.wait_factor * self.transfer_seconds(job) > 0.0
    }

    /// The time from which the job may go, once it has been passed over.
    pub(super) fn earliest_time(&self, verdict: &HomePoolVerdict, job: &Ad) -> i64 {
        let fits_nowhere_at_home = verdict.survey.is_some_and(|survey| !survey.fits);
        if self.is_home_unreachable || fits_nowhere_at_home || !self.is_costly(job) {
            return 0;
        }
        let wait = (self.wait_factor * (self.backlog_seconds + self.transfer_seconds(job))).min(MAX_WAIT_SECONDS);
        idle_since(job).saturating_add(wait.round() as i64)
    }

    fn may_go(&self, verdict: &HomePoolVerdict, id: JobId, job: &Ad) -> bool {
        let idle_since = idle_since(job);
        let was_rejected = verdict.passed_over.is_some_and(|request| id <= request.last && idle_since <= request.time);
        let is_ignored = self.now.saturating_sub(idle_since) >= self.max_silence_seconds;
        self.is_home_unreachable || (was_rejected || is_ignored) && self.earliest_time(verdict, job) <= self.now
    }

    fn transfer_seconds(&self, job: &Ad) -> f64 {
        self.rate.map_or(0.0, |rate| self.stats.transfer_bytes(job) / rate)
    }
}

fn idle_since(job: &Ad) -> i64 {
    job.int(attr::ENTERED_CURRENT_STATUS).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use eyrie_queue::{HomePoolSurvey, RequestMark};

    use super::*;
    use crate::queue::tests::{ad, queue_of};

    const FIRST: JobId = JobId { cluster: 1, proc: 0 };
    const SECOND: JobId = JobId { cluster: 2, proc: 0 };

    /// It carries one MiB a second.
    fn route(stats: &FlockStats, now: i64) -> FlockRoute<'_> {
        FlockRoute {
            stats,
            link: Arc::default(),
            rate: Some(MIB),
            wait_factor: 1.0,
            backlog_seconds: 0.0,
            max_silence_seconds: 600,
            is_home_unreachable: false,
            now,
        }
    }

    #[test]
    fn a_job_goes_only_once_its_own_pool_has_passed_it_over_or_kept_silent() {
        let stats = FlockStats::default();
        let job = ad("EnteredCurrentStatus = 1000");
        let may_go =
            |verdict: &HomePoolVerdict, now| [FIRST, SECOND].map(|id| route(&stats, now).may_go(verdict, id, &job));
        let mut verdict = HomePoolVerdict::default();
        assert_eq!(may_go(&verdict, 1599), [false, false]);
        assert_eq!(may_go(&verdict, 1600), [true, true]);

        verdict.passed_over = Some(RequestMark { time: 1005, last: FIRST });
        assert_eq!(may_go(&verdict, 1005), [true, false]);
        let released_since = ad("EnteredCurrentStatus = 1006");
        assert!(!route(&stats, 1006).may_go(&verdict, FIRST, &released_since));
    }

    #[test]
    fn it_waits_for_as_long_as_its_files_and_those_ahead_would_take_unless_it_must_go() {
        let stats = FlockStats::default();
        let mut verdict = HomePoolVerdict::default();
        let job = ad(r#"EnteredCurrentStatus = 1000; TransferInputSizeMB = 31; Cmd = "sim""#);
        assert_eq!(route(&stats, 0).earliest_time(&verdict, &job), 1030);
        stats.note_output_size(&job, 20 << 20);
        assert_eq!(route(&stats, 0).earliest_time(&verdict, &job), 1050);
        assert_eq!(route(&stats, 0).earliest_time(&verdict, &job.edit().set("EyrieOutputMB", 5).build()), 1035);
        let busy = FlockRoute { backlog_seconds: 10.0, wait_factor: 2.0, ..route(&stats, 0) };
        assert_eq!(busy.earliest_time(&verdict, &job), 1120);
        assert_eq!(FlockRoute { rate: None, ..route(&stats, 0) }.earliest_time(&verdict, &job), 0);
        verdict.survey = Some(HomePoolSurvey { fits: false, time: 0 });
        assert_eq!(route(&stats, 0).earliest_time(&verdict, &job), 0);
    }

    #[test]
    fn a_jobs_inputs_are_expected_once_and_until_it_has_them() {
        let stats = FlockStats::default();
        let queue = queue_of(&[("TransferInputSizeMB = 11", 1)]);
        let route = FlockRoute { is_home_unreachable: true, ..route(&stats, 0) };
        route.link.expect_inputs(SECOND, 5 << 20);
        for _ in 0..2 {
            assert_eq!(queue.read(|queue| route.pick_job(queue, FIRST)), Some(FIRST));
            assert_eq!(route.link.expected_bytes(), 15 << 20);
        }
        for _ in 0..2 {
            route.link.stop_expecting_inputs(FIRST);
            assert_eq!(route.link.expected_bytes(), 5 << 20);
        }
    }
}
