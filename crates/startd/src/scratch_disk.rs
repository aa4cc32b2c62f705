//! Watching the disk that holds `EXECUTE`, which others may fill, remove or make read-only at any time.
//!
//! The watcher fits the slots to the disk's room, bars jobs while the disk has a fault, and tells the running jobs of it.
//! Each job's starter then decides who is to blame, in `starter::disk_faults`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_exec::scratch::ExecuteDir;
use eyrie_exec::{DiskError, DiskStatus};
use eyrie_host::{Instant, spawn_blocking};
use eyrie_os_user::OsUser;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::barred_jobs::BarredJobs;
use crate::shared_machine::SharedMachine;

/// How often a fault is tested for whether it has passed.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A disk that takes longer than this to be read counts as hung.
const DISK_ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// While jobs run, the disk is read often enough to see it fill at this many KiB a second.
const FASTEST_WRITER: f64 = (1 << 20) as f64;
const MIN_INSPECTION_PAUSE: Duration = Duration::from_millis(100);
/// How many reports of faults a running job may have unread.
const FAULT_BACKLOG: usize = 64;

pub(crate) struct ScratchDisk {
    pub(crate) execute: ExecuteDir,
    machine: Arc<SharedMachine>,
    own_user: Arc<OsUser>,
    /// Carries each fault to the running jobs, which may have lost what they wrote.
    faults: broadcast::Sender<DiskError>,
    retries: Mutex<BTreeMap<BarredJobs, FaultRetry>>,
    free_kib: AtomicI64,
    size_kib: AtomicI64,
    /// Wakes the watcher when a job starts on an idle machine, since it reads the disk more often from then on.
    first_job_started: Notify,
}

/// When, and with whose rights, to test whether a fault has passed.
#[derive(Clone)]
struct FaultRetry {
    user: Arc<OsUser>,
    due: Instant,
}

impl ScratchDisk {
    pub(crate) fn new(execute: ExecuteDir, machine: Arc<SharedMachine>, own_user: Arc<OsUser>) -> Self {
        Self {
            execute,
            machine,
            own_user,
            faults: broadcast::Sender::new(FAULT_BACKLOG),
            retries: Mutex::default(),
            free_kib: AtomicI64::new(0),
            size_kib: AtomicI64::new(0),
            first_job_started: Notify::new(),
        }
    }

    /// Inspects the disk for as long as the startd runs.
    pub(crate) async fn watch(self: Arc<Self>) {
        loop {
            let polling_interval = self.machine.settings().polling_interval;
            sleep(MIN_INSPECTION_PAUSE).await;
            let pause = if self.has_running_jobs() {
                Duration::from_secs_f64(self.free_kib() as f64 / FASTEST_WRITER).min(polling_interval)
            } else {
                polling_interval.min(RETRY_PAUSE)
            };
            // The disk is read next, whether a job has started or the pause is over.
            let _ = timeout(pause.saturating_sub(MIN_INSPECTION_PAUSE), self.first_job_started.notified()).await;

            let disk = self.clone();
            let mut inspection = spawn_blocking(move || disk.inspect());
            if timeout(DISK_ANSWER_TIMEOUT, &mut inspection).await.is_err() {
                self.note_fault(DiskError::NoAnswer, BarredJobs::Everyone, &self.own_user);
                // Another inspection would only hang too, so this one is awaited however it ends.
                let _ = inspection.await;
            }
        }
    }

    /// Fits the slots to the room that the disk has now, and notes or lifts its faults. It blocks.
    pub(crate) fn inspect(&self) {
        let status = match DiskStatus::read(self.execute.path()) {
            Ok(status) => status,
            Err(error) => return self.note_fault(error, BarredJobs::Everyone, &self.own_user),
        };
        self.free_kib.store(status.free_kib, Relaxed);
        self.size_kib.store(status.size_kib, Relaxed);
        // A file system that gives no size, as some in user space do, has nothing to follow.
        if status.size_kib > 0 {
            self.machine.update(|machine| machine.fit_to_disk(status.free_kib));
        }
        if !status.allows_programs() {
            self.note_fault(DiskError::NoExec, BarredJobs::TransferredPrograms, &self.own_user);
        }
        if let Err(error) = status.check() {
            self.note_fault(error, BarredJobs::Everyone, &self.own_user);
        } else if status.has_room_to_recover() {
            self.lift_passed_faults();
        }
    }

    /// Keeps the barred jobs away until `user` can write again, and tells the running jobs.
    pub(crate) fn note_fault(&self, error: DiskError, barred: BarredJobs, user: &Arc<OsUser>) {
        let reason = format!("The disk of EXECUTE ({}) {error}", self.execute.path().display());
        let mut retries = self.retries.lock();
        let retry = FaultRetry { user: user.clone(), due: Instant::now() + RETRY_PAUSE };
        if retries.insert(barred.clone(), retry).is_none() {
            warn!("{reason}; the startd refuses {barred} until that is mended");
        }
        self.machine.update(|machine| machine.bar(barred, reason));
        // Sending fails only if no job is running.
        let _ = self.faults.send(error);
    }

    /// Gives a job whose program is about to start the faults from now on.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<DiskError> {
        if !self.has_running_jobs() {
            self.first_job_started.notify_one();
        }
        self.faults.subscribe()
    }

    /// The free space at the last inspection.
    pub(crate) fn free_kib(&self) -> i64 {
        self.free_kib.load(Relaxed)
    }

    pub(crate) fn size_kib(&self) -> i64 {
        self.size_kib.load(Relaxed)
    }

    fn has_running_jobs(&self) -> bool {
        self.faults.receiver_count() > 0
    }

    fn lift_passed_faults(&self) {
        let known = self.retries.lock().clone();
        for (barred, FaultRetry { user, due }) in known {
            if Instant::now() < due {
                continue;
            }
            let has_passed = self.execute.try_scratch_folder(&user).is_ok();
            let mut retries = self.retries.lock();
            // A job may have met the fault again meanwhile, and then the test proves nothing.
            let Some(retry) = retries.get_mut(&barred).filter(|retry| retry.due == due) else { continue };
            retry.due = Instant::now() + RETRY_PAUSE;
            if has_passed {
                info!("the disk of EXECUTE can be used again, so the startd no longer refuses {barred}");
                retries.remove(&barred);
                self.machine.update(|machine| machine.lift_bar(&barred));
            }
        }
    }
}
