//! Looking at every job, a page at a time, so that the queue's lock is never held while an expression is evaluated.

use std::ops::RangeInclusive;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_host::now;
use eyrie_job::{JobId, attr};
use eyrie_queue::{ALL_JOBS, cluster_range};

use crate::access::{Caller, ReadRights};
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;
use crate::time_slices::{CpuShare, TimeSlices};

const JOBS_PER_PAGE: usize = 512;

/// Starts scans of the queue.
#[derive(Clone)]
pub(crate) struct QueueScanner {
    queue: QueueHandle,
    settings: SharedSettings,
    time_slices: TimeSlices,
}

/// One pass over the queue. Jobs that change meanwhile are seen as they are when their page comes.
pub(crate) struct QueueScan {
    queue: QueueHandle,
    time_slices: TimeSlices,
    /// The ids that are still to be looked at; `None` at the end.
    rest: Option<RangeInclusive<JobId>>,
    constraint: Option<Arc<Expr>>,
    share: CpuShare,
    rights: ReadRights,
}

pub(crate) struct ScannedJob {
    pub(crate) id: JobId,
    pub(crate) ad: Ad,
    /// Its `AutoClusterId`, while it is idle.
    pub(crate) autocluster: Option<i64>,
}

impl QueueScanner {
    pub(crate) fn new(queue: &QueueHandle, settings: &SharedSettings, time_slices: &TimeSlices) -> Self {
        Self { queue: queue.clone(), settings: settings.clone(), time_slices: time_slices.clone() }
    }

    /// A scan for the schedd's own purposes, which sees all of each job.
    pub(crate) fn scan(&self, constraint: Option<Expr>) -> QueueScan {
        self.start(constraint, CpuShare::of("the schedd"), ReadRights::Everything)
    }

    /// A scan with a caller's constraint. It runs in that caller's time slices, and sees only what that caller may.
    pub(crate) fn scan_for(&self, caller: &Caller, constraint: Option<Expr>) -> QueueScan {
        self.start(constraint, CpuShare::of(&caller.user), self.settings.get().access.read_rights(caller))
    }

    fn start(&self, constraint: Option<Expr>, share: CpuShare, rights: ReadRights) -> QueueScan {
        QueueScan {
            queue: self.queue.clone(),
            time_slices: self.time_slices.clone(),
            rest: Some(constraint.as_ref().and_then(only_cluster).map_or(ALL_JOBS, cluster_range)),
            constraint: constraint.map(Arc::new),
            share,
            rights,
        }
    }
}

impl QueueScan {
    /// Gives the next page's matches, which may be none, to `work` on another thread. `None` at the end.
    pub(crate) async fn page<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(Vec<ScannedJob>) -> T + Send + 'static,
    ) -> Option<T> {
        let ids = self.rest.take()?;
        let constraint = self.constraint.clone();
        let queue = self.queue.clone();
        let rights = self.rights.clone();
        let page = self.time_slices.run(&mut self.share, move |slice| {
            // The one job more tells where the next page begins.
            let mut jobs = copy_jobs(&queue, ids.clone(), JOBS_PER_PAGE + 1).into_iter();
            let context = EvalContext::new(now());
            let mut matches = Vec::new();
            for job in jobs.by_ref().take(JOBS_PER_PAGE) {
                let job = ScannedJob { ad: rights.readable_part(job.ad), ..job };
                if constraint.as_ref().is_none_or(|constraint| constraint.eval(&context.my(&job.ad)).is_true()) {
                    matches.push(job);
                }
                if constraint.is_some() && slice.is_over() {
                    break;
                }
            }
            (jobs.next().map(|next| next.id..=*ids.end()), work(matches))
        });
        let (rest, done) = page.await;
        self.rest = rest;
        Some(done)
    }

    pub(crate) async fn all(mut self) -> Vec<ScannedJob> {
        let mut found = Vec::new();
        while let Some(page) = self.page(|page| page).await {
            found.extend(page);
        }
        found
    }
}

fn copy_jobs(queue: &QueueHandle, ids: RangeInclusive<JobId>, most: usize) -> Vec<ScannedJob> {
    queue.read(|queue| {
        let jobs = queue.jobs(ids).take(most);
        jobs.map(|(id, job)| ScannedJob { id, ad: job.ad().clone(), autocluster: job.autocluster_id() }).collect()
    })
}

/// The cluster, if the constraint demands one, as it does when a tool is given an id.
fn only_cluster(constraint: &Expr) -> Option<u32> {
    constraint.conjuncts().into_iter().find_map(|clause| {
        let text = clause.to_string();
        let (name, number) = text.trim_matches(['(', ')', ' ']).split_once(" == ")?;
        number.parse().ok().filter(|_| name.eq_ignore_ascii_case(attr::CLUSTER_ID))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_is_narrowed_only_when_no_other_cluster_can_match() {
        for (text, cluster) in [
            ("ClusterId == 7", Some(7)),
            ("(Owner == \"a\") && ((clusterid == 7) && ProcId == 1)", Some(7)),
            ("ClusterId == 7 || ClusterId == 8", None),
            ("(ClusterId == 7) || (true)", None),
            ("!(ClusterId == 7)", None),
            ("ClusterId == 7 + 1", None),
            ("DAGManClusterId == 7", None),
        ] {
            assert_eq!(only_cluster(&Expr::parse(text).unwrap()), cluster, "{text}");
        }
    }
}
