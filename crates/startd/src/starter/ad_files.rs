//! The ads that a job finds in its scratch folder: `.job.ad`, `.machine.ad` and `.update.ad`.

use std::path::Path;
use std::{fs, io};

use eyrie_classad::{Ad, bytes_from_text, text_from_os};
use eyrie_exec::job_files;
use eyrie_job::attr;
use tracing::debug;

use super::sandbox::JobSandbox;

pub(super) const JOB_AD_FILE: &str = ".job.ad";
pub(super) const MACHINE_AD_FILE: &str = ".machine.ad";
const UPDATE_AD_FILE: &str = ".update.ad";
const UNFINISHED_UPDATE_AD_FILE: &str = ".update.ad.tmp";
/// All files that the starter itself puts in a scratch folder.
pub(super) const AD_FILES: [&str; 4] = [JOB_AD_FILE, MACHINE_AD_FILE, UPDATE_AD_FILE, UNFINISHED_UPDATE_AD_FILE];

/// What `.job.ad` holds: the job's paths as they are here, and under other names as they were submitted.
pub(super) fn job_ad_for_file(sandbox: &JobSandbox<'_>) -> Ad {
    let job = sandbox.job;
    let home = &sandbox.user.account.home;
    let mut ad = job.edit();
    ad.set("OrigCmd", job.value(attr::CMD)).set("OrigIwd", job.value(attr::IWD));
    ad.set(attr::IWD, &*text_from_os(&sandbox.iwd()));
    ad.set("ProvisionedResources", sandbox.starter.slot_ad.value("MachineResources"));
    if home.is_absolute() {
        ad.set("OSHomeDir", &*text_from_os(home));
    }
    let Some(transfer) = &sandbox.transfer else { return ad.build() };
    let [output, error] = transfer.streams();
    for (name, original_name, local) in [(attr::OUT, "OriginalOut", output), (attr::ERR, "OriginalErr", error)] {
        if let Some(local) = local {
            ad.set(original_name, job.value(name)).set(name, local);
        }
    }
    if let Some(proxy) = job.string(attr::X509_USER_PROXY) {
        ad.set(attr::X509_USER_PROXY, &*text_from_os(&sandbox.transferred_path(&proxy)));
    }
    ad.build()
}

/// Writes the slot's ad of the moment to `.update.ad`.
pub(super) async fn write_update_ad(sandbox: &JobSandbox<'_>) {
    let slot_id = sandbox.starter.slot_id;
    let slot_ad = sandbox.starter.services.machine.lock().slot_ad(slot_id);
    let folder = sandbox.scratch.to_owned();
    let write = move || {
        let unfinished = folder.join(UNFINISHED_UPDATE_AD_FILE);
        write_ad(&unfinished, &slot_ad)?;
        fs::rename(unfinished, folder.join(UPDATE_AD_FILE))
    };
    if let Err(why) = sandbox.as_job_user(write).await {
        debug!("cannot write the {UPDATE_AD_FILE} of the job in {slot_id}: {why}");
    }
}

pub(super) fn write_ad(path: &Path, ad: &Ad) -> io::Result<()> {
    job_files::replace(path, &bytes_from_text(&ad.to_string()))
}
