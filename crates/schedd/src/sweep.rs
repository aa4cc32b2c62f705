//! Evaluating the jobs' own policies from time to time. Each user's jobs have a task of their own, so that slow
//! expressions delay only the policies of the user who wrote them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::attr;

use crate::Schedd;
use crate::job::JobId;
use crate::queue::asks_to_stay;
use crate::scan::Found;
use crate::turns::Share;

/// How often a `PERIODIC_EXPR_INTERVAL` of 0 is read again.
const WHILE_OFF: Duration = Duration::from_secs(60);

type ByUser = HashMap<String, Vec<JobId>>;

impl Schedd {
    /// Applies the periodic policy to every job.
    pub(crate) async fn keep_sweeping(self: Arc<Self>) {
        let mut under_way = HashMap::<String, Weak<()>>::default();
        loop {
            let interval = self.settings().policy_interval;
            tokio::time::sleep(interval.unwrap_or(WHILE_OFF)).await;
            self.suspects.lock().sweep(self.suspicion());
            if interval.is_none() {
                continue;
            }
            under_way.retain(|_, task| task.strong_count() > 0);
            for (user, ids) in self.jobs_by_user().await {
                if under_way.contains_key(&user) {
                    continue;
                }
                let running = Arc::new(());
                under_way.insert(user.clone(), Arc::downgrade(&running));
                let sweep = self.clone().evaluate_each(user, ids, Self::review);
                self.daemon.spawn(async move {
                    sweep.await;
                    drop(running);
                });
            }
        }
    }

    /// Lets finished jobs go whose `LeaveJobInQueue` is an expression, and is not true.
    pub(crate) async fn keep_dismissing(self: Arc<Self>) {
        loop {
            self.signals.dismiss.notified().await;
            let mut by_user = ByUser::default();
            let undecided = self.queue.lock().take_undecided();
            for (id, job) in undecided {
                by_user.entry(job.string(attr::USER).unwrap_or_default().into()).or_default().push(id);
            }
            for (user, ids) in by_user {
                self.daemon.spawn(self.clone().evaluate_each(user, ids, |schedd, id, job| {
                    if !asks_to_stay(job) {
                        schedd.queue.lock().dismiss(id, job);
                    }
                }));
            }
        }
    }

    async fn jobs_by_user(self: &Arc<Self>) -> ByUser {
        let mut scan = self.scan(None);
        let mut by_user = ByUser::default();
        let group = |jobs: Vec<Found>| {
            let clusters = jobs.chunk_by(|a, b| a.id.cluster == b.id.cluster);
            Vec::from_iter(clusters.map(|jobs| {
                let user = String::from(jobs[0].ad.string(attr::USER).unwrap_or_default());
                (user, Vec::from_iter(jobs.iter().map(|job| job.id)))
            }))
        };
        while let Some(clusters) = scan.page(group).await {
            for (user, ids) in clusters {
                by_user.entry(user).or_default().extend(ids);
            }
        }
        by_user
    }

    /// Gives each of the user's jobs that is still there to `evaluate`, in that user's turns and without the queue's lock.
    async fn evaluate_each(self: Arc<Self>, user: String, ids: Vec<JobId>, evaluate: fn(&Self, JobId, &Ad)) {
        let mut share = Share::of(format!("the policies of {user}"));
        let mut ids = ids.into_iter();
        while ids.len() > 0 {
            let schedd = self.clone();
            let turn = self.turns.take(&mut share, move |slice| {
                for id in ids.by_ref() {
                    let job = schedd.queue.lock().job(id).map(|job| job.ad.clone());
                    if let Some(job) = job {
                        evaluate(&schedd, id, &job);
                    }
                    if slice.is_over() {
                        break;
                    }
                }
                ids
            });
            ids = turn.await;
        }
    }
}
