//! Who is to blame when a job's scratch disk fails it: the job, which is held, or the worker, which gives it back.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::spawn_blocking;
use eyrie_job::attr;
use eyrie_os_user::{OsUser, can_switch};
use rustix::io::Errno;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};

use super::ads::{UNFINISHED_UPDATE_AD, UPDATE_AD};
use super::files::{JOB_AD, MACHINE_AD};
use super::{JobSandbox, Starter};
use crate::disk::{self, DiskError, DiskSpace};
use crate::machine::BarredJobs;
use crate::order::{Cause, code};
use crate::{acting_as, scratch};

/// The subcode of a hold for using too much disk.
const OVER_DISK: i64 = 104;
/// A job that has used this much counts as large on a disk of any size.
const LARGE_KIB: i64 = 1 << 20;

/// How much of the disk a job has, and how much it has used.
struct DiskUse {
    used_kib: i64,
    files: i64,
    slot_kib: i64,
    /// What all slots had when the job began.
    machine_kib: i64,
    file_system_kib: i64,
}

impl DiskUse {
    fn has_caused(&self, error: &DiskError) -> bool {
        match error {
            DiskError::Full | DiskError::OverQuota(_) => {
                // Most jobs ask for no more than their inputs, so a small excess says nothing of who filled the disk.
                let large = LARGE_KIB.min(self.file_system_kib / 10);
                let is_far_over = self.used_kib - self.slot_kib > large.max(self.machine_kib / 10);
                // A slot may have the whole disk, and its job then fills that before it quite reaches its share.
                is_far_over || self.used_kib > large.max(self.machine_kib - self.machine_kib / 10)
            }
            DiskError::OutOfInodes { total } => self.files as u64 > total / 2,
            DiskError::ReadOnly | DiskError::NoExec | DiskError::Silent | DiskError::Unusable(_) => false,
        }
    }
}

impl Starter {
    /// Inputs that cannot fit would fill the disk under the other jobs.
    pub(super) fn check_room_for_inputs(&self, job: &Ad) -> Result<(), Cause> {
        // The figure is rounded up.
        let megabytes = job.int(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0);
        let needed_kib = megabytes.saturating_sub(1).saturating_mul(1024);
        let free_kib = self.startd.disk.free_kib();
        let slot_kib = self.resources.disk();
        if needed_kib <= free_kib || needed_kib <= slot_kib {
            return Ok(());
        }
        let text = format!(
            "The job's inputs are {megabytes} MB, its slot has {slot_kib} KiB of disk, and the worker has no more to spare; \
             raise request_disk"
        );
        Err(Cause::new(code::OVERRUN, text).with(OVER_DISK))
    }

    pub(super) async fn blame_for_no_folder(&self, why: &io::Error, job: &Ad, account: &Arc<OsUser>) -> Cause {
        let errno = Errno::from_io_error(why).unwrap_or(Errno::IO);
        let error = DiskError::of_write(errno, account).unwrap_or(DiskError::Unusable(errno));
        self.note_disk_error(error, job, account).await;
        Cause::new(code::NO_SCRATCH, format!("The worker cannot make a scratch folder: {why}"))
    }

    /// The quota of a job's owner keeps only that owner's jobs away.
    async fn note_disk_error(&self, error: DiskError, job: &Ad, account: &Arc<OsUser>) {
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let barred = match error {
            DiskError::OverQuota(uid)
                if can_switch() && self.startd.accounts.find(&owner).await.is_ok_and(|found| found.uid == uid) =>
            {
                BarredJobs::Owner(owner.into_owned())
            }
            _ => BarredJobs::Everyone,
        };
        self.startd.note_disk_error(error, barred, account);
    }
}

impl JobSandbox<'_> {
    /// Returns once the running program may have lost a write.
    pub(super) async fn disk_fails(&self, failed_writes: &mut Receiver<DiskError>) -> DiskError {
        let own_probes = async {
            loop {
                tokio::time::sleep(self.run.settings.polling_interval).await;
                if let Err(error) = self.check_disk().await {
                    return error;
                }
            }
        };
        let reports = async {
            loop {
                match failed_writes.recv().await {
                    Ok(error) if error.fails_writes_of(&self.account) => return error,
                    // A fault that lasts is reported again, and is found when the program ends.
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => std::future::pending().await,
                }
            }
        };
        tokio::select! { error = own_probes => error, error = reports => error }
    }

    /// For a program that has ended.
    pub(super) async fn check_writes(&self, mut failed_writes: Receiver<DiskError>) -> Result<(), DiskError> {
        self.check_disk().await?;
        // Another job may have met a full disk, and made room by leaving.
        loop {
            match failed_writes.try_recv() {
                Ok(error) if error.fails_writes_of(&self.account) => return Err(error),
                Ok(_) | Err(TryRecvError::Lagged(_)) => {}
                Err(TryRecvError::Empty | TryRecvError::Closed) => return Ok(()),
            }
        }
    }

    /// Replaces the cause of a failed transfer or start, if the disk explains it.
    pub(super) async fn blame_for_failure(&self, cause: Cause) -> Cause {
        if self.run.orders.borrow().cause() == Some(&cause) {
            return cause;
        }
        self.measure_folder().await;
        // Only the worker's own look counts, since the cause may be the schedd's word about another disk.
        match self.check_disk().await {
            Err(error) => self.blame_for_disk(&error),
            Ok(()) => cause,
        }
    }

    /// Whether a fault of the disk can have changed the results of a program that ended so.
    pub(super) async fn depends_on_disk(&self, status: ExitStatus) -> bool {
        if self.files.is_some() || !status.success() {
            return true;
        }
        let folder = self.folder.clone();
        let ads = [JOB_AD, MACHINE_AD, UPDATE_AD, UNFINISHED_UPDATE_AD];
        acting_as(&self.account, move || Ok(scratch::holds_files_besides(&folder, &ads))).await.unwrap_or(true)
    }

    /// Whether a job that has used so much is the reason, if the disk is full.
    pub(super) fn has_filled_disk(&self, used_kib: i64) -> bool {
        self.disk_use(used_kib, 0).has_caused(&DiskError::Full)
    }

    fn disk_use(&self, used_kib: i64, files: i64) -> DiskUse {
        DiskUse {
            used_kib,
            files,
            slot_kib: self.run.resources.disk(),
            machine_kib: self.run.slot.int("TotalDisk").unwrap_or(0),
            file_system_kib: self.run.startd.disk.size_kib(),
        }
    }

    /// The job's folder must have been measured.
    pub(super) fn blame_for_disk(&self, error: &DiskError) -> Cause {
        let measured = |name| self.run.usage.borrow().int(name).unwrap_or(0);
        let disk_use = self.disk_use(measured("DiskUsage"), measured("ScratchDirFileCount"));
        if !disk_use.has_caused(error) {
            return worker_fault(error);
        }
        let DiskUse { used_kib, files, slot_kib, .. } = disk_use;
        let text = match error {
            DiskError::OutOfInodes { .. } => {
                format!("The job has made {files} files, and the worker's disk has no inodes left; make fewer")
            }
            _ => format!("The job has used {used_kib} KiB of disk, and its slot has {slot_kib}; raise request_disk"),
        };
        Cause::new(code::OVERRUN, text).with(OVER_DISK)
    }

    /// For a job whose program never ran. That of another has been measured at its end.
    async fn measure_folder(&self) {
        if self.run.usage.borrow().attribute("DiskUsage").is_some() {
            return;
        }
        let folder = self.folder.clone();
        let size = acting_as(&self.account, move || Ok(scratch::measure(&folder))).await.unwrap_or_default();
        self.run.usage.send_modify(|usage| {
            *usage = usage.edit().set("DiskUsage", size.kibibytes).set("ScratchDirFileCount", size.files).build();
        });
    }

    /// Whether the job can write in its folder now. A fault of the disk is made known to the startd.
    async fn check_disk(&self) -> Result<(), DiskError> {
        let startd = self.run.startd.clone();
        let folder = self.folder.clone();
        let account = self.account.clone();
        let check = move || {
            DiskSpace::read(&startd.execute)?.check()?;
            let errno = account.act(|| disk::probe(&folder)).flatten().err().and_then(|why| Errno::from_io_error(&why));
            errno.and_then(|errno| DiskError::of_write(errno, &account)).map_or(Ok(errno), Err)
        };
        match spawn_blocking(check).await.unwrap_or(Ok(None)) {
            // The folder is gone with the job's outputs, and the disk is sound.
            Ok(Some(Errno::NOENT)) if self.files.is_some() => Err(DiskError::Unusable(Errno::NOENT)),
            Ok(_) => Ok(()),
            Err(error) => {
                self.run.note_disk_error(error.clone(), self.job, &self.account).await;
                Err(error)
            }
        }
    }
}

pub(super) fn worker_fault(error: &DiskError) -> Cause {
    Cause::new(code::NO_SCRATCH, format!("The worker's scratch disk {error}, so the job will run again"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_blamed_only_if_it_took_a_real_part_of_the_disk() {
        for (used_kib, slot_kib, machine_kib, is_blamed) in [
            (50, 1, 1000, false),
            (250, 100, 1000, true),
            (500, 1000, 1000, false),
            (950, 1000, 1000, true),
            // Others had left next to nothing before it began.
            (30, 1, 30, false),
            (30, 30, 30, false),
        ] {
            let disk_use = DiskUse { used_kib, files: 1, slot_kib, machine_kib, file_system_kib: 1000 };
            assert_eq!(disk_use.has_caused(&DiskError::Full), is_blamed, "{used_kib} of {slot_kib}");
            assert!(!disk_use.has_caused(&DiskError::ReadOnly));
            assert!(!disk_use.has_caused(&DiskError::OutOfInodes { total: 100 }));
        }
    }
}
