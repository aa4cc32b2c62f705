//! Who is to blame when the scratch disk fails a job: the job, which is held, or the worker, which gives it back.

use std::process::ExitStatus;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_exec::{DiskError, DiskStatus, WriteProbe, scratch};
use eyrie_host::spawn_blocking;
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::{OsUser, can_switch_ids};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};

use super::ad_files::AD_FILES;
use super::context::Starter;
use super::limits::{has_filled_disk, hold_for_disk, hold_for_disk_usage};
use super::sandbox::JobSandbox;
use crate::barred_jobs::BarredJobs;

/// Waits until the running program may have lost a write, as the starter's own probes or the startd's reports show.
pub(super) async fn wait_for_fault(sandbox: &JobSandbox<'_>, reported: &mut Receiver<DiskError>) -> DiskError {
    let own_probes = async {
        loop {
            tokio::time::sleep(sandbox.starter.settings.polling_interval).await;
            if let Err(fault) = probe(sandbox).await {
                return fault;
            }
        }
    };
    let reports = async {
        loop {
            match reported.recv().await {
                Ok(fault) if fault.fails_writes_of(&sandbox.user.account) => return fault,
                // A fault that lasts is reported again, and is found when the program ends.
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    };
    tokio::select! {
        fault = own_probes => fault,
        fault = reports => fault,
    }
}

/// Fails if a program that has ended may have lost a write.
pub(super) async fn check_at_exit(
    sandbox: &JobSandbox<'_>,
    mut reported: Receiver<DiskError>,
) -> Result<(), DiskError> {
    probe(sandbox).await?;
    // Another job may have met a full disk, and made room by leaving.
    loop {
        match reported.try_recv() {
            Ok(fault) if fault.fails_writes_of(&sandbox.user.account) => return Err(fault),
            Ok(_) | Err(TryRecvError::Lagged(_)) => {}
            Err(TryRecvError::Empty | TryRecvError::Closed) => return Ok(()),
        }
    }
}

/// Whether a fault of the disk can have changed the results of a program that ended with this status.
pub(super) async fn can_have_changed_results(sandbox: &JobSandbox<'_>, status: ExitStatus) -> bool {
    if sandbox.transfers_files() || !status.success() {
        return true;
    }
    let folder = sandbox.scratch.to_owned();
    sandbox.as_job_user(move || Ok(scratch::holds_files_besides(&folder, &AD_FILES))).await.unwrap_or(true)
}

/// Replaces the reason for a failed transfer or launch, if a fault of the disk explains the failure.
pub(super) async fn blame_disk_if_faulty(sandbox: &JobSandbox<'_>, reason: StopReason) -> StopReason {
    if sandbox.starter.stop_reason().as_ref() == Some(&reason) {
        return reason;
    }
    measure_folder_once(sandbox).await;
    // Only the worker's own probe counts, since the reason may be the schedd's word about another disk.
    match probe(sandbox).await {
        Err(fault) => blame_for_fault(sandbox, &fault),
        Ok(()) => reason,
    }
}

/// Holds the job if it has caused the fault, and else gives it back. Its scratch folder must have been measured.
pub(super) fn blame_for_fault(sandbox: &JobSandbox<'_>, fault: &DiskError) -> StopReason {
    let usage = sandbox.starter.current_usage();
    let used_kib = usage.int(attr::DISK_USAGE).unwrap_or(0);
    let files = usage.int("ScratchDirFileCount").unwrap_or(0);
    match fault {
        DiskError::Full | DiskError::OverQuota(_) if has_filled_disk(sandbox, used_kib) => {
            hold_for_disk_usage(sandbox, used_kib)
        }
        DiskError::OutOfInodes { total } if files as u64 > total / 2 => hold_for_disk(format!(
            "The job has made {files} files, and the worker's disk has no inodes left; make fewer"
        )),
        _ => workers_fault(fault),
    }
}

pub(super) fn workers_fault(fault: &DiskError) -> StopReason {
    StopReason::new(
        HoldCode::SCRATCH_DIR_ERROR,
        format!("The worker's scratch disk {fault}, so the job will run again"),
    )
}

/// Tells the startd of a fault that a job has met. The quota of a job's owner keeps only that owner's jobs away.
pub(super) async fn report_fault(starter: &Starter, job: &Ad, account: &Arc<OsUser>, fault: DiskError) {
    let owner = job.string(attr::OWNER).unwrap_or_default();
    let mut barred = BarredJobs::Everyone;
    if let DiskError::OverQuota(uid) = fault
        && can_switch_ids()
        && starter.services.users.look_up(&owner).await.is_ok_and(|owner| owner.uid == uid)
    {
        barred = BarredJobs::Owner(owner.into_owned());
    }
    starter.services.scratch_disk.note_fault(fault, barred, account);
}

/// Measures the folder of a job whose program never ran. That of any other job has been measured at its exit.
async fn measure_folder_once(sandbox: &JobSandbox<'_>) {
    if sandbox.starter.current_usage().attribute(attr::DISK_USAGE).is_some() {
        return;
    }
    let folder = sandbox.scratch.to_owned();
    let size = sandbox.as_job_user(move || Ok(scratch::measure(&folder))).await.unwrap_or_default();
    sandbox.starter.update_usage(|usage| {
        usage.set(attr::DISK_USAGE, size.kibibytes).set("ScratchDirFileCount", size.files);
    });
}

/// Tests whether the job can write in its folder now. A fault of the disk is reported to the startd.
async fn probe(sandbox: &JobSandbox<'_>) -> Result<(), DiskError> {
    let disk = sandbox.starter.services.scratch_disk.clone();
    let folder = sandbox.scratch.to_owned();
    let account = sandbox.user.account.clone();
    let check = move || {
        DiskStatus::read(disk.execute.path())?.check()?;
        WriteProbe::run(&folder, &account)
    };
    match spawn_blocking(check).await.unwrap_or(Ok(WriteProbe::NoFault)) {
        // The job's outputs are gone with its folder, though the disk is sound.
        Ok(WriteProbe::FolderGone) if sandbox.transfers_files() => Err(DiskError::FOLDER_GONE),
        Ok(WriteProbe::FolderGone | WriteProbe::NoFault) => Ok(()),
        Err(fault) => {
            report_fault(sandbox.starter, sandbox.job, &sandbox.user.account, fault.clone()).await;
            Err(fault)
        }
    }
}
