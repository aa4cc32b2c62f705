//! Watching the disk that holds `EXECUTE`, which others may fill, remove or make read-only at any time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_host::{Instant, spawn_blocking};
use eyrie_os_user::{OsUser, as_root};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, Uid};
use rustix::io::Errno;
use tokio::sync::{Notify, broadcast};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::machine::BarredJobs;
use crate::{Startd, scratch};

/// A disk with fewer KiB than this is full, since file systems refuse writes before their last block is gone.
const FULL_KIB: i64 = 1024;
const FULL_INODES: u64 = 8;
/// After a fault, the disk must have this many times those two figures.
const RECOVERY_FACTOR: i64 = 2;
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// While jobs run, the disk is read often enough to see it fill at this many KiB a second.
const FASTEST_WRITER: f64 = (1 << 20) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum DiskError {
    #[error("is full")]
    Full,
    #[error("has no inodes left")]
    OutOfInodes { total: u64 },
    #[error("has no quota left for user {}", .0.as_raw())]
    OverQuota(Uid),
    #[error("is read-only")]
    ReadOnly,
    #[error("is mounted noexec")]
    NoExec,
    #[error("does not answer")]
    Silent,
    #[error("cannot be used: {0}")]
    Unusable(Errno),
}

/// What the file system says of itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskSpace {
    free_kib: i64,
    size_kib: i64,
    free_inodes: u64,
    /// Zero where their number has no limit.
    inodes: u64,
    flags: StatVfsMountFlags,
}

/// The disk's faults, shared by the task that watches it and by the running jobs.
pub(crate) struct DiskWatch {
    /// Each fault after which a running job may have lost what it wrote.
    failed_writes: broadcast::Sender<DiskError>,
    retries: Mutex<BTreeMap<BarredJobs, Retry>>,
    free_kib: AtomicI64,
    size_kib: AtomicI64,
    job_started: Notify,
}

/// When, and with whose rights, to try whether a fault has passed.
#[derive(Clone)]
struct Retry {
    account: Arc<OsUser>,
    due: Instant,
}

impl DiskError {
    /// `None` for an error that a job can bring about in its own folder, such as a lack of rights.
    pub(crate) fn of_write(errno: Errno, account: &OsUser) -> Option<Self> {
        match errno {
            Errno::NOSPC => Some(Self::Full),
            Errno::DQUOT => Some(Self::OverQuota(account.uid)),
            Errno::ROFS => Some(Self::ReadOnly),
            Errno::IO | Errno::STALE | Errno::NOTCONN | Errno::UCLEAN => Some(Self::Unusable(errno)),
            _ => None,
        }
    }

    pub(crate) fn fails_writes_of(&self, account: &OsUser) -> bool {
        match self {
            Self::OverQuota(uid) => *uid == account.uid,
            Self::NoExec | Self::Silent => false,
            Self::Full | Self::OutOfInodes { .. } | Self::ReadOnly | Self::Unusable(_) => true,
        }
    }
}

impl DiskSpace {
    /// It blocks.
    pub(crate) fn read(execute: &Path) -> Result<Self, DiskError> {
        if eyrie_host::is_simulated() {
            let disk = eyrie_host::disk::space(execute).map_err(|_| DiskError::Unusable(Errno::IO))?;
            return Ok(Self {
                free_kib: (disk.free_bytes / 1024) as i64,
                size_kib: (disk.total_bytes / 1024) as i64,
                free_inodes: disk.free_inodes,
                inodes: disk.total_inodes,
                flags: StatVfsMountFlags::empty(),
            });
        }
        let disk = rustix::fs::statvfs(execute).map_err(DiskError::Unusable)?;
        let kibibytes = |blocks: u64| (blocks.saturating_mul(disk.f_frsize) / 1024) as i64;
        Ok(Self {
            free_kib: kibibytes(disk.f_bavail),
            size_kib: kibibytes(disk.f_blocks),
            free_inodes: disk.f_favail,
            inodes: disk.f_files,
            flags: disk.f_flag,
        })
    }

    pub(crate) fn check(&self) -> Result<(), DiskError> {
        self.check_with_margin(1)
    }

    pub(crate) fn allows_programs(&self) -> bool {
        !self.flags.contains(StatVfsMountFlags::NOEXEC)
    }

    fn check_with_margin(&self, factor: i64) -> Result<(), DiskError> {
        if self.flags.contains(StatVfsMountFlags::RDONLY) {
            return Err(DiskError::ReadOnly);
        }
        if self.free_kib < FULL_KIB.min(self.size_kib / 16) * factor {
            return Err(DiskError::Full);
        }
        if self.free_inodes < FULL_INODES.min(self.inodes / 4) * factor as u64 {
            return Err(DiskError::OutOfInodes { total: self.inodes });
        }
        Ok(())
    }
}

impl DiskWatch {
    pub(crate) fn new() -> Self {
        Self {
            failed_writes: broadcast::Sender::new(64),
            retries: Mutex::default(),
            free_kib: AtomicI64::new(0),
            size_kib: AtomicI64::new(0),
            job_started: Notify::new(),
        }
    }

    /// For a job whose program is about to start.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<DiskError> {
        if self.failed_writes.receiver_count() == 0 {
            self.job_started.notify_one();
        }
        self.failed_writes.subscribe()
    }

    /// As last read.
    pub(crate) fn free_kib(&self) -> i64 {
        self.free_kib.load(Relaxed)
    }

    pub(crate) fn size_kib(&self) -> i64 {
        self.size_kib.load(Relaxed)
    }
}

impl Startd {
    pub(crate) async fn keep_watching_disk(self: Arc<Self>) {
        loop {
            let polling_interval = self.settings().polling_interval;
            tokio::time::sleep(SHORTEST_INTERVAL).await;
            let pause = if self.disk.failed_writes.receiver_count() == 0 {
                polling_interval.min(RETRY_PAUSE)
            } else {
                Duration::from_secs_f64(self.disk.free_kib() as f64 / FASTEST_WRITER).min(polling_interval)
            };
            // Whether a job has started or the pause is over, the disk is read.
            let _ = timeout(pause.saturating_sub(SHORTEST_INTERVAL), self.disk.job_started.notified()).await;

            let startd = self.clone();
            let mut inspection = spawn_blocking(move || startd.inspect_disk());
            if timeout(ANSWER_TIMEOUT, &mut inspection).await.is_err() {
                self.note_disk_error(DiskError::Silent, BarredJobs::Everyone, &self.own_account);
                let _ = inspection.await;
            }
        }
    }

    /// Fits the slots to the room that the disk has now, and notes or lifts its faults. It blocks.
    pub(crate) fn inspect_disk(self: &Arc<Self>) {
        let space = match DiskSpace::read(&self.execute) {
            Ok(space) => space,
            Err(error) => return self.note_disk_error(error, BarredJobs::Everyone, &self.own_account),
        };
        self.disk.free_kib.store(space.free_kib, Relaxed);
        self.disk.size_kib.store(space.size_kib, Relaxed);
        // A file system that gives no size, as some in user space do, has nothing to follow.
        if space.size_kib > 0 {
            self.with(|machine| machine.fit_to_disk(space.free_kib));
        }
        if !space.allows_programs() {
            self.note_disk_error(DiskError::NoExec, BarredJobs::TransferredPrograms, &self.own_account);
        }
        if let Err(error) = space.check() {
            return self.note_disk_error(error, BarredJobs::Everyone, &self.own_account);
        }
        if space.check_with_margin(RECOVERY_FACTOR).is_ok() {
            self.lift_passed_faults();
        }
    }

    /// Keeps the barred jobs away until `account` can write again, and tells the running jobs.
    pub(crate) fn note_disk_error(self: &Arc<Self>, error: DiskError, barred: BarredJobs, account: &Arc<OsUser>) {
        let reason = format!("The disk of EXECUTE ({}) {error}", self.execute.display());
        let mut retries = self.disk.retries.lock();
        let retry = Retry { account: account.clone(), due: Instant::now() + RETRY_PAUSE };
        if retries.insert(barred.clone(), retry).is_none() {
            warn!("{reason}; the startd refuses {barred} until that is mended");
        }
        self.with(|machine| machine.bar(barred, reason));
        // It fails only if no job is running.
        let _ = self.disk.failed_writes.send(error);
    }

    fn lift_passed_faults(self: &Arc<Self>) {
        let known = self.disk.retries.lock().clone();
        for (barred, Retry { account, due }) in known {
            if Instant::now() < due {
                continue;
            }
            let has_passed = rehearse_job(&self.execute, &account).is_ok();
            let mut retries = self.disk.retries.lock();
            // A job may have met the fault again meanwhile.
            let Some(retry) = retries.get_mut(&barred).filter(|retry| retry.due == due) else { continue };
            retry.due = Instant::now() + RETRY_PAUSE;
            if has_passed {
                info!("the disk of EXECUTE can be used again, so the startd no longer refuses {barred}");
                retries.remove(&barred);
                self.with(|machine| machine.lift_bar(&barred));
            }
        }
    }
}

/// Writes a little in a folder and leaves nothing there. No other test finds a quota that is used up.
pub(crate) fn probe(folder: &Path) -> io::Result<()> {
    eyrie_host::disk::before_write(folder)?;
    let block = [1; PROBE_BYTES];
    match rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR) {
        Ok(unnamed) => File::from(unnamed).write_all(&block),
        // Network file systems have no unnamed files, and report a failed write only once it is flushed.
        Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
            let path = folder.join(format!(".eyrie_probe_{:x}", fastrand::u64(..)));
            let mut file = File::create_new(&path)?;
            let written = file.write_all(&block).and_then(|()| file.sync_data());
            drop(file);
            written.and(fs::remove_file(path))
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Makes a scratch folder, writes in it and removes it.
fn rehearse_job(execute: &Path, account: &OsUser) -> io::Result<()> {
    let folder = scratch::new_path(execute, 0);
    scratch::make(&folder, account)?;
    let written = account.act(|| probe(&folder));
    as_root(|| fs::remove_dir(&folder))??;
    written?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn space(free_kib: i64, size_kib: i64, free_inodes: u64, inodes: u64) -> DiskSpace {
        DiskSpace { free_kib, size_kib, free_inodes, inodes, flags: StatVfsMountFlags::empty() }
    }

    #[test]
    fn a_disk_is_full_near_its_last_block_or_inode_unless_it_counts_none() {
        assert_eq!(space(1000, 1 << 30, 500, 1000).check(), Err(DiskError::Full));
        assert_eq!(space(1 << 20, 1 << 30, 3, 1000).check(), Err(DiskError::OutOfInodes { total: 1000 }));
        assert_eq!(space(1000, 2048, 0, 0).check(), Ok(()));
        assert_eq!(space(0, 0, 0, 0).check(), Ok(()));
        let read_only = DiskSpace { flags: StatVfsMountFlags::RDONLY, ..space(1 << 20, 1 << 30, 0, 0) };
        assert_eq!(read_only.check(), Err(DiskError::ReadOnly));
    }

    #[test]
    fn a_rehearsal_leaves_nothing_and_fails_where_execute_is_gone() {
        let execute = tempfile::tempdir().unwrap();
        rehearse_job(execute.path(), &OsUser::own()).unwrap();
        assert_eq!(fs::read_dir(execute.path()).unwrap().count(), 0);
        assert!(rehearse_job(&execute.path().join("gone"), &OsUser::own()).is_err());
    }

    #[test]
    fn one_users_quota_costs_no_other_user_a_write() {
        let error = DiskError::of_write(Errno::DQUOT, &OsUser::bare(5, 5)).unwrap();
        assert!(error.fails_writes_of(&OsUser::bare(5, 5)) && !error.fails_writes_of(&OsUser::bare(6, 5)));
    }
}
