//! A cluster: the jobs of one submission, and the ad that they share.

use std::ops::RangeInclusive;

use eyrie_classad::Ad;
use eyrie_job::JobId;

pub const ALL_JOBS: RangeInclusive<JobId> = JobId { cluster: 0, proc: 0 }..=JobId { cluster: u32::MAX, proc: u32::MAX };

/// The ids that one cluster's jobs can have.
pub fn cluster_range(cluster: u32) -> RangeInclusive<JobId> {
    JobId { cluster, proc: 0 }..=JobId { cluster, proc: u32::MAX }
}

/// A cluster enters the queue before its jobs, and leaves once it is closed and its last job has left.
#[derive(Default)]
pub(crate) struct JobCluster {
    /// Its jobs' ads are edited copies of this one, and so share its storage.
    pub(crate) ad: Ad,
    pub(crate) jobs: usize,
    /// Whether more jobs may still be added.
    pub(crate) is_open: bool,
    /// When the first of its jobs was started on a slot, since the schedd itself was started.
    pub(crate) first_match: Option<i64>,
}

impl JobCluster {
    pub(crate) fn open(ad: Ad) -> Self {
        Self { ad, jobs: 0, is_open: true, first_match: None }
    }

    pub(crate) fn is_done(&self) -> bool {
        !self.is_open && self.jobs == 0
    }
}
