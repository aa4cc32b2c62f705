//! The stage that fills the scratch folder: the job's input files, its URLs, and the ads that it may read.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_exec::job_files;
use eyrie_host::Instant;
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_transfer::FileCatalog;
use eyrie_wire::Command;

use crate::starter::ad_files::{JOB_AD_FILE, MACHINE_AD_FILE, job_ad_for_file, write_ad};
use crate::starter::confinement::filesystem_view;
use crate::starter::context::has_hold_code;
use crate::starter::disk_faults::blame_disk_if_faulty;
use crate::starter::sandbox::JobSandbox;
use crate::starter::shadow_client::transfer_failure;
use crate::starter::url_transfer::{UrlDirection, transfer_urls};

pub(in crate::starter) struct ReceivedInputs {
    /// What the scratch folder held before the program ran, which tells its outputs from its inputs.
    pub(super) catalog: Arc<FileCatalog>,
    pub(super) received_at: Instant,
}

pub(in crate::starter) async fn transfer_input(sandbox: &JobSandbox<'_>) -> Result<ReceivedInputs, StopReason> {
    let reason = match receive_inputs(sandbox).await {
        Ok(catalog) => return Ok(ReceivedInputs { catalog, received_at: Instant::now() }),
        Err(reason) => blame_disk_if_faulty(sandbox, reason).await,
    };
    if has_hold_code(&reason) {
        // A stock shadow would otherwise end before it has recorded the transfer.
        sandbox.shadow.wait_until_done_with_inputs(Instant::now()).await;
    }
    Err(reason)
}

async fn receive_inputs(sandbox: &JobSandbox<'_>) -> Result<Arc<FileCatalog>, StopReason> {
    let from_schedd = async {
        let Some(transfer) = &sandbox.transfer else { return Ok(Vec::new()) };
        let mut stream = sandbox.shadow.dial(&sandbox.starter.services.daemon, Command::FILETRANS_UPLOAD).await?;
        transfer.receive_inputs(&mut stream).await.map_err(transfer_failure)
    };
    let urls = tokio::select! {
        biased;
        reason = sandbox.starter.told_to_leave() => return Err(reason),
        urls = from_schedd => urls?,
    };
    if let Some(transfer) = &sandbox.transfer
        && !urls.is_empty()
    {
        // Plugins read the two ads, and a job's own plugins must be executable.
        prepare_scratch_folder(sandbox).await?;
        transfer_urls(sandbox, &urls, UrlDirection::Input).await?;
        transfer.count_urls(&urls, true).await;
    }
    prepare_scratch_folder(sandbox).await
}

/// Writes the two ads, makes the job's programs executable and its private folders, and lists what is there.
async fn prepare_scratch_folder(sandbox: &JobSandbox<'_>) -> Result<Arc<FileCatalog>, StopReason> {
    let scratch = sandbox.scratch.to_owned();
    let transfer = sandbox.transfer.clone();
    let slot_ad = sandbox.starter.slot_ad.clone();
    let job_ad = job_ad_for_file(sandbox);
    let programs = transferred_programs(sandbox);
    let has_mounts = sandbox.starter.services.launcher.has_mounts();
    let private_folders = if has_mounts { filesystem_view(sandbox).backing_folders() } else { Vec::new() };
    let prepare = move || {
        write_ad(&scratch.join(JOB_AD_FILE), &job_ad)?;
        write_ad(&scratch.join(MACHINE_AD_FILE), &slot_ad)?;
        for program in &programs {
            // A program that is missing, or cannot be made executable, is reported when it is run.
            let _ = job_files::make_executable(program);
        }
        for folder in &private_folders {
            fs::create_dir_all(folder)?;
        }
        Ok(Arc::new(transfer.map(|transfer| transfer.catalog()).unwrap_or_default()))
    };
    sandbox.as_job_user(prepare).await.map_err(|why| {
        let message = format!("The worker cannot write in the job's scratch folder: {why}");
        StopReason::new(HoldCode::SCRATCH_DIR_ERROR, message)
    })
}

/// The job's own plugins, and its executable if that lies in the scratch folder.
fn transferred_programs(sandbox: &JobSandbox<'_>) -> Vec<PathBuf> {
    let plugins = sandbox.job.string(attr::TRANSFER_PLUGINS).unwrap_or_default();
    let plugins = plugins.split(';').filter_map(|entry| entry.split_once('='));
    let plugins = plugins.map(|(_schemes, path)| sandbox.transferred_path(path.trim()));
    plugins.chain([sandbox.executable()]).filter(|program| program.parent() == Some(sandbox.scratch)).collect()
}
