//! Looking at every job, a page at a time, so that the queue's lock is never held while an expression is evaluated.

use std::ops::RangeInclusive;
use std::sync::Arc;

use eyrie_classad::{Ad, Context, Expr};
use eyrie_daemon::now;
use tokio::sync::Semaphore;

use crate::job::JobId;
use crate::queue::whole;
use crate::{Schedd, off_thread};

const PAGE: usize = 512;

/// Leaves a core for the jobs, however many people ask at once.
static TURNS: Semaphore = Semaphore::const_new(2);

/// Jobs that change meanwhile are seen as they are when their page comes.
pub(crate) struct Scan {
    schedd: Arc<Schedd>,
    /// `None` at the end.
    rest: Option<RangeInclusive<JobId>>,
    constraint: Option<Arc<Expr>>,
}

pub(crate) struct Found {
    pub(crate) id: JobId,
    pub(crate) ad: Ad,
    pub(crate) autocluster: Option<i64>,
}

impl Schedd {
    pub(crate) fn scan(self: &Arc<Self>, constraint: Option<Expr>) -> Scan {
        let all = JobId::default()..=JobId { cluster: u32::MAX, proc: u32::MAX };
        let rest = Some(constraint.as_ref().and_then(only_cluster).map_or(all, whole));
        Scan { schedd: self.clone(), rest, constraint: constraint.map(Arc::new) }
    }

    /// Applies the periodic policy to every job.
    pub(crate) async fn keep_sweeping(self: Arc<Self>) {
        loop {
            let interval = self.settings().policy_interval;
            tokio::time::sleep(interval.unwrap_or(std::time::Duration::from_secs(60))).await;
            self.suspects.lock().sweep(self.suspicion());
            let mut scan = self.scan(None);
            while interval.is_some() {
                let schedd = self.clone();
                let review = move |jobs: Vec<Found>| jobs.iter().for_each(|job| schedd.review(job.id, &job.ad));
                let Some(()) = scan.page(review).await else { break };
            }
        }
    }

    /// Applies the periodic policy to one job, unless it has changed since it had this ad.
    pub(crate) fn review(&self, id: JobId, job: &Ad) {
        let settings = self.settings();
        if let Some(verdict) = settings.policy.periodic(job, now()) {
            let mut queue = self.queue.lock();
            if queue.job(id).is_some_and(|current| current.ad.is(job)) {
                queue.obey(id, &verdict, settings.removal);
            }
        }
    }
}

impl Scan {
    /// Gives the next page's matches, which may be none, to `work` on another thread. `None` at the end.
    pub(crate) async fn page<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(Vec<Found>) -> T + Send + 'static,
    ) -> Option<T> {
        let (rest, constraint) = (self.rest.take()?, self.constraint.clone());
        let _turn = TURNS.acquire().await;
        let mut page = {
            let queue = self.schedd.queue.lock();
            let jobs = queue.range(rest.clone()).take(PAGE + 1);
            Vec::from_iter(jobs.map(|(id, job)| Found { id, ad: job.ad.clone(), autocluster: job.autocluster() }))
        };
        self.rest = page.drain(PAGE.min(page.len())..).next().map(|next| next.id..=*rest.end());
        let matches = move || {
            let now = now();
            page.retain(|job| constraint.as_ref().is_none_or(|it| it.eval(&Context::new(now).my(&job.ad)).is_true()));
            work(page)
        };
        Some(off_thread(matches).await)
    }

    pub(crate) async fn all(mut self) -> Vec<Found> {
        let mut found = Vec::new();
        while let Some(page) = self.page(|page| page).await {
            found.extend(page);
        }
        found
    }
}

/// The cluster, if the constraint demands one, as it does when a tool is given an id.
fn only_cluster(constraint: &Expr) -> Option<u32> {
    constraint.conjuncts().into_iter().find_map(|clause| {
        let text = clause.to_string();
        let (name, number) = text.trim_matches(['(', ')', ' ']).split_once(" == ")?;
        number.parse().ok().filter(|_| name.eq_ignore_ascii_case("ClusterId"))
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
