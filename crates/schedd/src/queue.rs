//! The handle through which the schedd's tasks share the job queue.
//!
//! The queue itself is the state machine of `eyrie_queue`. This module has the lock around it, gives it the time, and
//! carries out its effects: it wakes the tasks that wait for them, tells shadows to stop, and writes the log.

mod report;
mod signals;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Name};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::{JobId, JobStatus};
use eyrie_queue::{
    ALL_JOBS, Effect, JobAdEdit, JobEvent, JobQueue, JobStopMode, Placement, PolicyVerdict, QueueDriver, QueueEvent,
    QueueSettings, RunEnd, SaveBatch, SavedRequest, asks_to_stay,
};
use parking_lot::{Mutex, MutexGuard};
use report::MilestoneReport;
pub(crate) use signals::QueueSignals;
use tokio::sync::watch;

/// The most lines that one change to many jobs adds to the schedd's log, so that no user's command rotates the log away.
const MAX_REPORTS: usize = 10_000;
/// A long change lets others take the lock each time that it has changed so many jobs or attributes.
const CHANGED_AT_ONCE: usize = 500;
/// The timer for cool-downs is set again this often, in case the wall clock has jumped.
const LONGEST_TIMER_SECONDS: i64 = 10;

#[derive(Clone)]
pub(crate) struct QueueHandle(Arc<SharedQueue>);

struct SharedQueue {
    state: Mutex<QueueWithShadows>,
    signals: QueueSignals,
}

struct QueueWithShadows {
    queue: JobQueue,
    /// For each job that a shadow has, the channel on which that shadow is told to stop it.
    stop_senders: HashMap<JobId, watch::Sender<Option<JobStopMode>>>,
}

/// The queue while one task has it to itself.
pub(crate) struct LockedQueue<'a> {
    state: MutexGuard<'a, QueueWithShadows>,
    signals: &'a QueueSignals,
    /// Lines for the log, which are written when the lock has been given up.
    reports: Vec<MilestoneReport>,
    /// How many lines this change has called for so far.
    report_count: usize,
}

/// Applies a long sequence of events, and lets others take the lock in between.
struct SteppingDriver<'a, 'b> {
    locked: &'a mut LockedQueue<'b>,
    cost: usize,
}

/// A job that a shadow has taken. It must be given back with [`QueueHandle::end_run`].
pub(crate) struct TakenJob {
    pub(crate) id: JobId,
    pub(crate) ad: Ad,
    /// How the shadow is to stop the job; `None` while it is to go on.
    pub(crate) stop: watch::Receiver<Option<JobStopMode>>,
}

impl QueueHandle {
    pub(crate) fn new(next_cluster: u32, accounting_domain: &str, settings: Arc<QueueSettings>) -> Self {
        let queue = JobQueue::new(next_cluster, accounting_domain, settings);
        let state = Mutex::new(QueueWithShadows { queue, stop_senders: HashMap::default() });
        Self(Arc::new(SharedQueue { state, signals: QueueSignals::default() }))
    }

    /// Every other task waits while `read` runs, so it must not evaluate a user's expressions.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&JobQueue) -> T) -> T {
        read(&self.0.state.lock().queue)
    }

    /// Takes several steps with no other task's in between.
    pub(crate) fn update<T>(&self, update: impl FnOnce(&mut LockedQueue) -> T) -> T {
        let mut locked =
            LockedQueue { state: self.0.state.lock(), signals: &self.0.signals, reports: Vec::new(), report_count: 0 };
        let result = update(&mut locked);
        let LockedQueue { state, reports, report_count, .. } = locked;
        drop(state);
        report::write_all(reports);
        if report_count > MAX_REPORTS {
            tracing::info!(
                "the same change came to {} more jobs, which have no lines of their own",
                report_count - MAX_REPORTS
            );
        }
        result
    }

    pub(crate) fn signals(&self) -> &QueueSignals {
        &self.0.signals
    }

    pub(crate) fn ad(&self, id: JobId) -> Option<Ad> {
        self.read(|queue| Some(queue.job(id)?.ad().clone()))
    }

    pub(crate) fn status(&self, id: JobId) -> Option<JobStatus> {
        self.read(|queue| Some(queue.job(id)?.status()))
    }

    /// Gives whether the event applied, as do the three methods below.
    pub(crate) fn apply(&self, event: QueueEvent) -> bool {
        self.update(|queue| queue.apply(event))
    }

    pub(crate) fn send(&self, id: JobId, event: JobEvent) -> bool {
        self.update(|queue| queue.send(id, event))
    }

    pub(crate) fn edit(&self, id: JobId, edit: impl FnOnce(&mut JobAdEdit)) -> bool {
        self.update(|queue| queue.edit(id, edit))
    }

    pub(crate) fn annotate(&self, id: JobId, edit: impl FnOnce(&mut JobAdEdit)) -> bool {
        self.update(|queue| queue.annotate(id, edit))
    }

    /// Takes the jobs that may have been running when the schedd stopped. It is called once, after they are restored.
    pub(crate) fn take_restored(&self) -> Vec<(TakenJob, Placement)> {
        self.update(|queue| {
            let placed = queue.jobs(ALL_JOBS).filter_map(|(id, job)| Some((id, job.placement()?.clone())));
            let placed = Vec::from_iter(placed);
            placed.into_iter().filter_map(|(id, placement)| Some((queue.hand_to_shadow(id)?, placement))).collect()
        })
    }

    /// Gives back a job that was taken.
    pub(crate) fn end_run(&self, id: JobId, how: RunEnd) {
        self.end_run_then(id, how, |_| {});
    }

    /// As [`Self::end_run`], with further steps that are taken before another shadow can have the job.
    pub(crate) fn end_run_then(&self, id: JobId, how: RunEnd, then: impl FnOnce(&mut LockedQueue)) {
        let verdict = match how {
            RunEnd::Exited => self.ad(id).and_then(|job| self.settings().policy.at_exit(&job, now())),
            _ => None,
        };
        self.update(|queue| {
            queue.send(id, JobEvent::Ended { how, verdict });
            then(queue);
        });
    }

    /// Applies the periodic policy to a job, unless the job has changed since it had this ad.
    pub(crate) fn review(&self, id: JobId, job: &Ad) {
        if let Some(verdict) = self.settings().policy.periodic(job, now()) {
            self.send(id, JobEvent::Policy { judged: job, verdict });
        }
    }

    /// As [`Self::review`], for only the `LeaveJobInQueue` of a job that has finished.
    pub(crate) fn review_leave_in_queue(&self, id: JobId, job: &Ad) {
        if !asks_to_stay(job, now()) {
            self.send(id, JobEvent::Policy { judged: job, verdict: PolicyVerdict::Leave });
        }
    }

    /// `None` once the ids are used up.
    pub(crate) fn new_cluster_id(&self) -> Option<u32> {
        self.update(|queue| {
            let id = queue.next_cluster_id()?;
            queue.apply(QueueEvent::ClusterIdTaken);
            Some(id)
        })
    }

    /// Shows what is on disk already. It takes a second or more for a million jobs, during which others get turns.
    pub(crate) fn apply_saved(&self, request: SavedRequest) {
        self.update(|locked| request.apply_to(&mut SteppingDriver { locked, cost: 0 }));
    }

    /// Gives the changes for the next write, with the jobs in order. `Saved` or `NotSaved` must follow.
    pub(crate) fn begin_save(&self) -> SaveBatch {
        let mut batch = self.0.state.lock().queue.begin_save();
        batch.jobs.sort_unstable_by_key(|(id, _)| *id);
        batch
    }

    /// Adds significant attributes, up to `most` in all, and reads the queue once its autoclusters reflect them.
    pub(crate) fn with_significant<T>(&self, names: Vec<Name>, most: usize, read: impl FnOnce(&JobQueue) -> T) -> T {
        self.update(|queue| {
            loop {
                // A reconfig may reset the attributes while `regroup` lets others have the lock.
                queue.apply(QueueEvent::SignificantAttributes { names: names.clone(), most });
                if !queue.is_regrouping() {
                    return read(queue);
                }
                queue.regroup();
            }
        })
    }

    pub(crate) fn reconfigure(&self, settings: Arc<QueueSettings>) {
        self.update(|queue| {
            queue.apply(QueueEvent::Reconfigured(settings));
            queue.regroup();
        });
    }

    pub(crate) fn report_status_changes(&self) {
        self.apply(QueueEvent::ReportStatusChanges);
    }

    pub(crate) fn stop_starting(&self) {
        self.apply(QueueEvent::StopStarting);
    }

    /// Waits for jobs whose ends are on disk, and that are due for the history.
    pub(crate) async fn next_finished(&self) -> Vec<JobId> {
        self.signals().finished.take().await
    }

    /// Waits for finished jobs that need [`Self::review_leave_in_queue`].
    pub(crate) async fn next_undecided(&self) -> Vec<JobId> {
        let mut ids = self.signals().undecided.take().await;
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Waits for finished jobs that stay in the queue, and whose dependents are to be removed.
    pub(crate) async fn next_with_dependents(&self) -> Vec<JobId> {
        self.signals().with_dependents.take().await
    }

    /// The task that makes jobs idle again when their cool-downs are over. It never returns.
    pub(crate) async fn end_cool_downs(self) {
        loop {
            let next_end = self.update(|queue| {
                queue.apply(QueueEvent::TimePassed);
                queue.next_cool_down_end()
            });
            let another = self.signals().cool_down.notified();
            let Some(end) = next_end else {
                another.await;
                continue;
            };
            let seconds = end.saturating_sub(now()).clamp(0, LONGEST_TIMER_SECONDS);
            tokio::select! {
                () = another => {}
                () = tokio::time::sleep(Duration::from_secs(seconds as u64)) => {}
            }
        }
    }

    fn settings(&self) -> Arc<QueueSettings> {
        self.read(|queue| queue.settings().clone())
    }
}

impl LockedQueue<'_> {
    /// Applies the event and carries out its effects. Gives false if it did not apply, as when the job is gone.
    pub(crate) fn apply(&mut self, event: QueueEvent) -> bool {
        let QueueWithShadows { queue, stop_senders } = &mut *self.state;
        let signals = self.signals;
        let Some(effects) = queue.apply(event, now()) else { return false };
        for effect in effects {
            match effect {
                Effect::Save => signals.save.notify_one(),
                Effect::Advertise => signals.advertise.notify_one(),
                Effect::FindSlot => {
                    signals.reschedule.notify_one();
                    signals.idle_job.notify_waiters();
                }
                Effect::CheckLocalJobs => signals.local_jobs.notify_one(),
                Effect::CheckEc2Jobs => signals.ec2_jobs.notify_one(),
                Effect::SetTimer => signals.cool_down.notify_one(),
                Effect::Stop(id, mode) => {
                    // A restored job has no channel yet. Its shadow learns of the stop when it takes the job.
                    if let Some(sender) = stop_senders.get(&id) {
                        sender.send_replace(Some(mode));
                    }
                }
                Effect::ForgetShadow(id) => {
                    stop_senders.remove(&id);
                }
                Effect::EvaluateLeaveInQueue(id) => signals.undecided.add([id]),
                Effect::RemoveDependents(id) => signals.with_dependents.add([id]),
                Effect::Archive(ids) => signals.finished.add(ids),
                Effect::Report(id, job, milestone) => {
                    self.report_count += 1;
                    if self.report_count <= MAX_REPORTS {
                        self.reports.push(MilestoneReport { id, job, milestone });
                    }
                }
            }
        }
        true
    }

    pub(crate) fn send(&mut self, id: JobId, event: JobEvent) -> bool {
        self.apply(QueueEvent::Job(id, event))
    }

    /// Changes a job's ad, to be saved.
    pub(crate) fn edit(&mut self, id: JobId, edit: impl FnOnce(&mut JobAdEdit)) -> bool {
        self.send(id, JobEvent::Edit(&mut once(edit)))
    }

    /// As [`Self::edit`], for what is not worth a write of its own.
    pub(crate) fn annotate(&mut self, id: JobId, edit: impl FnOnce(&mut JobAdEdit)) -> bool {
        self.send(id, JobEvent::Annotate(&mut once(edit)))
    }

    /// Takes a job that is idle, for a shadow to run.
    pub(crate) fn take(&mut self, id: JobId) -> Option<TakenJob> {
        if self.send(id, JobEvent::Taken) { self.hand_to_shadow(id) } else { None }
    }

    /// Marks a taken job as running. Gives false if it was stopped meanwhile.
    pub(crate) fn start(&mut self, id: JobId, placement: Placement, describe: impl FnOnce(&mut JobAdEdit)) -> bool {
        self.send(id, JobEvent::Started(placement, &mut once(describe)))
    }

    fn hand_to_shadow(&mut self, id: JobId) -> Option<TakenJob> {
        let job = self.job(id)?;
        let ad = job.ad().clone();
        let (sender, stop) = watch::channel(job.state().run()?.stop);
        self.state.stop_senders.insert(id, sender);
        Some(TakenJob { id, ad, stop })
    }

    fn regroup(&mut self) {
        while self.is_regrouping() {
            self.apply(QueueEvent::Regroup);
            self.let_others_in();
        }
    }

    fn let_others_in(&mut self) {
        let reports = std::mem::take(&mut self.reports);
        MutexGuard::unlocked_fair(&mut self.state, || report::write_all(reports));
    }
}

impl Deref for LockedQueue<'_> {
    type Target = JobQueue;

    fn deref(&self) -> &JobQueue {
        &self.state.queue
    }
}

impl QueueDriver for SteppingDriver<'_, '_> {
    fn queue(&self) -> &JobQueue {
        self.locked
    }

    fn apply(&mut self, event: QueueEvent) {
        self.cost += event.cost();
        self.locked.apply(event);
        if self.cost >= CHANGED_AT_ONCE {
            self.cost = 0;
            self.locked.let_others_in();
        }
    }
}

/// Lets an event borrow an edit that can be made only once, which spares a box for each.
fn once(edit: impl FnOnce(&mut JobAdEdit)) -> impl FnMut(&mut JobAdEdit) {
    let mut edit = Some(edit);
    move |job| {
        if let Some(edit) = edit.take() {
            edit(job);
        }
    }
}
