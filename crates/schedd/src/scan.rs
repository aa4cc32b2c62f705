//! Looking at every job, a page at a time, so that the queue's lock is never held while an expression is evaluated.

use std::ops::RangeInclusive;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_wire::{Stream, WireError};

use crate::Schedd;
use crate::access::{Caller, ReadRights};
use crate::job::JobId;
use crate::queue::{Job, whole};
use crate::turns::Share;

const PAGE: usize = 512;

/// Jobs that change meanwhile are seen as they are when their page comes.
pub(crate) struct Scan {
    schedd: Arc<Schedd>,
    /// `None` at the end.
    rest: Option<RangeInclusive<JobId>>,
    constraint: Option<Arc<Expr>>,
    share: Share,
    rights: ReadRights,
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
        Scan {
            schedd: self.clone(),
            rest,
            constraint: constraint.map(Arc::new),
            share: Share::of("the schedd"),
            rights: ReadRights::Everything,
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
    /// Has it take that caller's turns and see only what that caller may, as it must if the constraint is the caller's.
    pub(crate) fn on_behalf_of(self, caller: &Caller) -> Self {
        let rights = self.schedd.settings().access.read_rights(caller);
        Self { share: Share::of(&caller.user), rights, ..self }
    }

    /// Gives the next page's matches, which may be none, to `work` on another thread. `None` at the end.
    pub(crate) async fn page<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(Vec<Found>) -> T + Send + 'static,
    ) -> Option<T> {
        let rest = self.rest.take()?;
        let constraint = self.constraint.clone();
        let schedd = self.schedd.clone();
        let rights = self.rights.clone();
        let turn = self.schedd.turns.take(&mut self.share, move |slice| {
            let mut page = {
                let queue = schedd.queue.lock();
                let jobs = queue.range(rest.clone()).take(PAGE + 1);
                let found = |(id, job): (JobId, &Job)| Found { id, ad: job.ad.clone(), autocluster: job.autocluster() };
                Vec::from_iter(jobs.map(found)).into_iter()
            };
            let context = EvalContext::new(now());
            let mut matches = Vec::new();
            for job in page.by_ref().take(PAGE) {
                let job = Found { ad: rights.readable_part(job.ad), ..job };
                if constraint.as_ref().is_none_or(|it| it.eval(&context.my(&job.ad)).is_true()) {
                    matches.push(job);
                }
                if constraint.is_some() && slice.is_over() {
                    break;
                }
            }
            (page.next().map(|next| next.id..=*rest.end()), work(matches))
        });
        let done;
        (self.rest, done) = turn.await;
        Some(done)
    }

    pub(crate) async fn all(mut self) -> Vec<Found> {
        let mut found = Vec::new();
        while let Some(page) = self.page(|page| page).await {
            found.extend(page);
        }
        found
    }
}

/// Drops `work` if the tool that waits for it hangs up.
pub(crate) async fn while_wanted<T>(stream: &mut Stream, work: impl Future<Output = T>) -> Result<T, WireError> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        Err(why) = stream.readable() => Err(why),
    }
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
