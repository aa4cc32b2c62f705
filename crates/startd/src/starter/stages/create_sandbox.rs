//! The stage that makes a job's scratch folder and its cgroup.

use std::io;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_exec::{Cgroup, DiskError, scratch};
use eyrie_host::spawn_blocking;
use eyrie_job::{HoldCode, StopReason};
use eyrie_transfer::ExecuteSandbox;
use tracing::warn;

use crate::starter::context::Starter;
use crate::starter::disk_faults::report_fault;
use crate::starter::sandbox::{JobSandbox, JobUser};
use crate::starter::shadow_client::ShadowClient;

pub(in crate::starter) async fn create_sandbox<'a>(
    starter: &'a Starter,
    shadow: &'a ShadowClient,
    job: &'a Ad,
    user: JobUser,
) -> Result<JobSandbox<'a>, StopReason> {
    let cgroup = match create_folder_and_cgroup(starter, job, &user).await {
        Ok(cgroup) => cgroup.map(Arc::new),
        Err(why) => {
            let error = DiskError::of_scratch_creation(&why, &user.account);
            Box::pin(report_fault(starter, job, &user.account, error)).await;
            let message = format!("The worker cannot make a scratch folder: {why}");
            return Err(StopReason::new(HoldCode::SCRATCH_DIR_ERROR, message));
        }
    };
    let scratch = &starter.scratch;
    let transfer = starter.transfers_files(job).then(|| ExecuteSandbox::new(job, scratch, user.account.clone()));
    Ok(JobSandbox { starter, shadow, job, user, scratch, cgroup, transfer })
}

/// A job can do without a cgroup, so only the folder's failure is an error.
async fn create_folder_and_cgroup(starter: &Starter, job: &Ad, user: &JobUser) -> io::Result<Option<Cgroup>> {
    let folder = starter.scratch.clone();
    let services = starter.services.clone();
    let account = user.account.clone();
    let limits = starter.program_settings().cgroup_limits(&starter.resources, &starter.slot_ad, job);
    let create = move || {
        scratch::create(&folder, &account)?;
        let Some(parent) = &services.cgroups else { return Ok(None) };
        let cgroup = parent.add(&folder.file_name().unwrap_or_default().to_string_lossy(), &limits);
        Ok(cgroup.inspect_err(|why| warn!("a job gets no cgroup, and is measured instead: {why}")).ok())
    };
    spawn_blocking(create).await?
}
