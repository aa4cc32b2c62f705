//! The timer for jobs' periodic policies, such as `PeriodicHold`, and for `LeaveJobInQueue`.
//!
//! Each user's jobs have a task of their own, so that slow expressions delay only the policies of the user who wrote them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashMap;
use eyrie_job::{JobId, attr};

use crate::queue::QueueHandle;
use crate::scan::{QueueScanner, ScannedJob};
use crate::settings::SharedSettings;
use crate::time_slices::{CpuShare, TimeSlices};

/// How often a `PERIODIC_EXPR_INTERVAL` of 0 is read again.
const INTERVAL_WHILE_OFF: Duration = Duration::from_secs(60);

type JobsByUser = HashMap<String, Vec<JobId>>;

#[derive(Clone)]
pub(crate) struct PolicyTimer {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) scanner: QueueScanner,
    pub(crate) time_slices: TimeSlices,
}

impl PolicyTimer {
    /// Applies the periodic policy to every job. A user whose last round is still under way is passed over.
    pub(crate) async fn keep_reviewing_jobs(self) {
        // Each round's task holds the strong reference.
        let mut under_way = HashMap::<String, Weak<()>>::default();
        loop {
            let Some(interval) = self.settings.get().policy_interval else {
                tokio::time::sleep(INTERVAL_WHILE_OFF).await;
                continue;
            };
            tokio::time::sleep(interval).await;
            under_way.retain(|_, round| round.strong_count() > 0);
            for (user, ids) in self.jobs_by_user().await {
                if under_way.contains_key(&user) {
                    continue;
                }
                let round = Arc::new(());
                under_way.insert(user.clone(), Arc::downgrade(&round));
                let review = self.clone().evaluate_each(user, ids, QueueHandle::review);
                self.daemon.spawn(async move {
                    review.await;
                    drop(round);
                });
            }
        }
    }

    /// Lets finished jobs go whose `LeaveJobInQueue` is an expression, and is not true.
    pub(crate) async fn keep_reviewing_finished_jobs(self) {
        loop {
            let mut by_user = JobsByUser::default();
            for id in self.queue.next_undecided().await {
                if let Some(job) = self.queue.ad(id) {
                    by_user.entry(user_of(&job)).or_default().push(id);
                }
            }
            for (user, ids) in by_user {
                self.daemon.spawn(self.clone().evaluate_each(user, ids, QueueHandle::review_leave_in_queue));
            }
        }
    }

    async fn jobs_by_user(&self) -> JobsByUser {
        let mut scan = self.scanner.scan(None);
        let mut by_user = JobsByUser::default();
        while let Some(clusters) = scan.page(users_of_clusters).await {
            for (user, ids) in clusters {
                by_user.entry(user).or_default().extend(ids);
            }
        }
        by_user
    }

    /// Gives each of the user's jobs that is still there to `evaluate`, in that user's time slices.
    async fn evaluate_each(self, user: String, ids: Vec<JobId>, evaluate: fn(&QueueHandle, JobId, &Ad)) {
        let mut share = CpuShare::of(format!("the policies of {user}"));
        let mut rest = ids.into_iter();
        while rest.len() > 0 {
            let queue = self.queue.clone();
            let slice = self.time_slices.run(&mut share, move |slice| {
                for id in rest.by_ref() {
                    if let Some(job) = queue.ad(id) {
                        evaluate(&queue, id, &job);
                    }
                    if slice.is_over() {
                        break;
                    }
                }
                rest
            });
            rest = slice.await;
        }
    }
}

/// Each cluster's user, and its jobs.
fn users_of_clusters(jobs: Vec<ScannedJob>) -> Vec<(String, Vec<JobId>)> {
    let clusters = jobs.chunk_by(|a, b| a.id.cluster == b.id.cluster);
    clusters.map(|jobs| (user_of(&jobs[0].ad), jobs.iter().map(|job| job.id).collect())).collect()
}

fn user_of(job: &Ad) -> String {
    job.string(attr::USER).unwrap_or_default().into()
}
