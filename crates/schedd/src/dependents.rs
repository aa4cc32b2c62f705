//! Removing the jobs that a finished job names in `OtherJobRemoveRequirements`, as a DAGMan job names its nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::Daemon;
use eyrie_job::{JobId, attr};
use eyrie_queue::{JobEvent, QueueAction, SavedRequest, UserChange};

use crate::access::Caller;
use crate::blocking::off_thread;
use crate::queue::QueueHandle;
use crate::scan::QueueScanner;

#[derive(Clone)]
pub(crate) struct DependentRemover {
    daemon: Arc<Daemon>,
    queue: QueueHandle,
    scanner: QueueScanner,
}

/// One user's finished jobs that have dependents.
#[derive(Default)]
struct ParentJobs {
    ids: Vec<JobId>,
    /// The text of each distinct constraint, with the first job that has it.
    constraints: BTreeMap<String, JobId>,
}

impl DependentRemover {
    pub(crate) fn new(daemon: &Arc<Daemon>, queue: &QueueHandle, scanner: &QueueScanner) -> Self {
        Self { daemon: daemon.clone(), queue: queue.clone(), scanner: scanner.clone() }
    }

    /// The task for jobs that have ended and stay in the queue. The archiver sees to those that leave it.
    pub(crate) async fn keep_removing(self) {
        loop {
            let ids = self.queue.next_with_dependents().await;
            let parents = ids.into_iter().filter_map(|id| Some((id, self.queue.ad(id)?))).collect();
            let queue = self.queue.clone();
            self.remove_dependents_of(parents, move |parents| {
                for id in parents {
                    queue.send(id, JobEvent::DependentsRemoved);
                }
            });
        }
    }

    /// Starts a task for each user. `done` is called with each user's parents once their dependents are removed.
    pub(crate) fn remove_dependents_of(
        &self,
        parents: Vec<(JobId, Ad)>,
        done: impl FnOnce(Vec<JobId>) + Clone + Send + 'static,
    ) {
        let mut by_user = BTreeMap::<String, ParentJobs>::new();
        for (id, job) in parents {
            let parents = by_user.entry(job.string(attr::USER).unwrap_or_default().into()).or_default();
            parents.ids.push(id);
            if let Some(constraint) = job.string(attr::OTHER_JOB_REMOVE_REQUIREMENTS) {
                parents.constraints.entry(constraint.into()).or_insert(id);
            }
        }
        for (user, parents) in by_user {
            let remover = self.clone();
            let done = done.clone();
            self.daemon.spawn(async move {
                let caller = Caller::ordinary_user(user);
                for (constraint, parent) in parents.constraints {
                    remover.remove_matches(&caller, &constraint, parent).await;
                }
                done(parents.ids);
            });
        }
    }

    async fn remove_matches(&self, caller: &Caller, text: &str, parent: JobId) {
        let Ok(constraint) = Expr::parse(text) else { return };
        let found = self.scanner.scan_for(caller, Some(constraint)).all().await;
        let removal = UserChange::Act {
            action: QueueAction::Remove,
            reason: format!(
                "removed because <OtherJobRemoveRequirements = {text}> fired when job ({parent}) was removed"
            ),
            subcode: 0,
            ids: found.iter().filter(|job| caller.may_change(&job.ad)).map(|job| job.id).collect(),
        };
        // It needs no save of its own: after a crash the parent is still there, and the removal is done again.
        let queue = self.queue.clone();
        off_thread(move || queue.apply_saved(SavedRequest { changes: vec![removal], ..SavedRequest::default() })).await;
    }
}
