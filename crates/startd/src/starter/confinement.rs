//! What every process of a job is started with: its user, its cgroup and its view of the file system.
//!
//! That holds for the job's program, for its transfer plugins, and for the process that copies its outputs.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_classad::text_from_os;
use eyrie_exec::{FilesystemView, LaunchError, LaunchSpec, LaunchStep, SharedUser, scratch};
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::{can_switch_ids, on_owner_thread};

use super::environment::job_environment;
use super::sandbox::JobSandbox;

/// A launch of the job's executable with no arguments, as the job's user, in its cgroup and with its mounts and variables.
pub(super) fn confined_launch(sandbox: &JobSandbox<'_>) -> Result<LaunchSpec, StopReason> {
    let settings = sandbox.starter.program_settings();
    if settings.mount_under_scratch(sandbox.job).is_none() {
        let message = "The worker's MOUNT_UNDER_SCRATCH gives no list of absolute paths for this job";
        return Err(StopReason::new(HoldCode::STARTER_ERROR, message));
    }
    let view = filesystem_view(sandbox);
    Ok(LaunchSpec {
        environment: job_environment(sandbox, &view)?,
        cgroups: sandbox.cgroup.iter().flat_map(|cgroup| cgroup.member_files()).collect(),
        view: Some(view),
        forbids_setuid: settings.forbids_setuid,
        ..LaunchSpec::new(sandbox.executable(), sandbox.user.account.clone(), sandbox.iwd())
    })
}

/// What the job is to see of the machine's files.
pub(super) fn filesystem_view(sandbox: &JobSandbox<'_>) -> FilesystemView {
    let starter = sandbox.starter;
    let settings = starter.program_settings();
    let isolation = starter.isolation();
    let is_apart_from_startd = can_switch_ids() || isolation.is_some();
    // A job that is the startd's own user, on a shared file system, expects to see what that user does.
    let has_private_folders = is_apart_from_startd || sandbox.transfers_files();
    // HTCondor gives a job of the startd's own user no private folders at all, so its tools can authenticate by FS.
    let is_needed_for_fs = |folder: &Path| {
        !is_apart_from_startd && settings.fs_authentication_folder.as_ref().is_some_and(|fs| fs.starts_with(folder))
    };
    let is_shared = |folder: &Path| isolation.is_some_and(|isolation| isolation.shares(folder));
    let mut private = settings.mount_under_scratch(sandbox.job).unwrap_or_default();
    private.retain(|folder| has_private_folders && !is_needed_for_fs(folder) && !is_shared(folder));
    let wants_private_shm = isolation.is_some() || has_private_folders && settings.has_private_shm;
    let has_private_shm = wants_private_shm && !is_shared("/dev/shm".as_ref());
    FilesystemView {
        hidden: [starter.services.daemon.security().secret_paths(), settings.hidden_paths.clone()].concat(),
        hidden_devices: settings.hidden_devices(&starter.resources),
        scratch: sandbox.scratch.into(),
        private,
        kept: None,
        shm_mib: has_private_shm.then(|| starter.resources.memory_mib().max(1)),
        isolation: isolation.cloned(),
        shared_user: sandbox.user.is_shared.then(|| shared_user(sandbox)),
    }
}

/// The job's working folder, if it lies within one of the job's private folders and so must be mounted there.
///
/// A job on a shared file system whose folder lies in `/tmp` keeps that one folder, if it is its user's own. Any other
/// such job is held, since it would find another folder of that name, and what it wrote would be lost.
pub(super) async fn kept_working_folder(
    sandbox: &JobSandbox<'_>,
    view: &FilesystemView,
) -> Result<Option<PathBuf>, StopReason> {
    let folder = sandbox.working_folder();
    let has_mounts = sandbox.starter.services.launcher.has_mounts();
    if sandbox.transfers_files() || !has_mounts || !view.is_private(&folder) || folder.starts_with(sandbox.scratch) {
        return Ok(None);
    }
    let path = folder.clone();
    let account = sandbox.user.account.clone();
    let find = move || {
        account.with_rights(|| {
            let real = path.canonicalize()?;
            std::io::Result::Ok((real.metadata()?.uid(), real))
        })
    };
    let found = on_owner_thread(&sandbox.job.string(attr::OWNER).unwrap_or_default(), find).await;
    // A folder that is missing is reported when it is entered.
    let Ok((owner, real)) = found.flatten() else { return Ok(None) };
    let is_users_own = owner == sandbox.user.account.uid.as_raw();
    if is_users_own && view.is_private(&real) && !view.private.contains(&real) && view.isolation.is_none() {
        return Ok(Some(real));
    }
    let message = format!(
        "Failed to enter the working directory '{}': the worker gives each job a private folder there \
         (MOUNT_UNDER_SCRATCH); use a folder of your own, or should_transfer_files = YES",
        text_from_os(&folder)
    );
    Err(StopReason::new(HoldCode::IWD_ERROR, message))
}

/// The reason for which a job stops after one of its processes could not be started. The subcode is the errno.
pub(super) fn launch_failure(error: &LaunchError) -> StopReason {
    let code = match error.step {
        _ if error.is_machines_fault() => HoldCode::STARTER_ERROR,
        LaunchStep::Start | LaunchStep::Confine => HoldCode::STARTER_ERROR,
        LaunchStep::EnterFolder => HoldCode::IWD_ERROR,
        LaunchStep::OpenInput => HoldCode::UNABLE_TO_OPEN_INPUT,
        LaunchStep::OpenOutput | LaunchStep::OpenError => HoldCode::UNABLE_TO_OPEN_OUTPUT,
        LaunchStep::Execute => HoldCode::FAILED_TO_CREATE_PROCESS,
    };
    StopReason::new(code, error.to_string()).with_subcode(error.errno().into())
}

/// `EXECUTE` may be a disk that has other uses, so what the job is known to need there stays in sight.
fn shared_user(sandbox: &JobSandbox<'_>) -> SharedUser {
    let settings = &sandbox.starter.settings.starter;
    let execute = sandbox.scratch.parent().unwrap_or(sandbox.scratch);
    let jobs_own = [sandbox.executable(), sandbox.working_folder(), sandbox.iwd()];
    let needed = jobs_own.iter().chain(&settings.program.wrapper).chain(&settings.plugins);
    SharedUser { visible: needed.filter_map(|path| scratch::foreign_entry(execute, path)).collect() }
}
