//! A job's environment variables, as HTCondor's starter gives them.

use std::collections::BTreeMap;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_exec::FilesystemView;
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::can_switch_ids;

use super::ad_files::{JOB_AD_FILE, MACHINE_AD_FILE};
use super::sandbox::JobSandbox;
use crate::host_facts::SCRATCH_DIR_MARK;

/// The file in the scratch folder in which a `USER_JOB_WRAPPER` that finds the worker unfit says why.
pub(super) const WRAPPER_ERROR_FILE: &str = ".job_wrapper_failure";

/// The job's own variables replace the config's, and the starter's replace both.
pub(super) fn job_environment(
    sandbox: &JobSandbox<'_>,
    view: &FilesystemView,
) -> Result<BTreeMap<String, String>, StopReason> {
    let starter = sandbox.starter;
    let settings = starter.program_settings();
    let mut variables = BTreeMap::from_iter(settings.environment.iter().cloned());
    variables.extend(sandbox.job.environment().map_err(cannot_execute)?);
    // As in HTCondor, the job's own number also keeps the later ones unset, of which OMP_THREAD_LIMIT would overrule it.
    let is_unset = |name: &&String| variables.get(*name).is_none_or(String::is_empty);
    for name in Vec::from_iter(settings.thread_variables.iter().take_while(is_unset)) {
        variables.insert(name.clone(), starter.resources.cpus().to_string());
    }
    for value in variables.values_mut().filter(|value| value.contains(SCRATCH_DIR_MARK)) {
        *value = value.replace(SCRATCH_DIR_MARK, &text_from_os(sandbox.scratch));
    }
    variables.extend(settings.resource_variables(&starter.resources));
    add_starters_variables(sandbox, view, &mut variables);
    Ok(variables)
}

/// The hold of a job whose arguments or environment cannot be read.
pub(super) fn cannot_execute(why: impl std::fmt::Display) -> StopReason {
    StopReason::new(HoldCode::FAILED_TO_CREATE_PROCESS, format!("Failed to execute the job: {why}"))
}

fn add_starters_variables(sandbox: &JobSandbox<'_>, view: &FilesystemView, variables: &mut BTreeMap<String, String>) {
    let starter = sandbox.starter;
    let settings = starter.program_settings();
    let scratch = sandbox.scratch;
    variables.insert("BATCH_SYSTEM".into(), "HTCondor".into());
    variables.insert("CONDOR_STARTER_PID".into(), eyrie_host::process::id().to_string());
    variables.insert("_CONDOR_JOB_PIDS".into(), String::new());
    variables.insert("_CONDOR_SLOT".into(), starter.slot_id.to_string());
    if let Some(bin) = &settings.bin {
        variables.insert("_CONDOR_BIN".into(), bin.clone());
    }

    let mut set_path = |name: &str, path: &Path| {
        variables.insert(name.into(), text_from_os(path).into_owned());
    };
    set_path("_CONDOR_JOB_IWD", &sandbox.working_folder());
    set_path("_CONDOR_JOB_AD", &scratch.join(JOB_AD_FILE));
    set_path("_CONDOR_MACHINE_AD", &scratch.join(MACHINE_AD_FILE));
    for name in ["_CONDOR_SCRATCH_DIR", "APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"] {
        set_path(name, scratch);
    }
    let tmp = Path::new("/tmp");
    let uses_private_tmp = can_switch_ids()
        && starter.services.launcher.has_mounts()
        && view.isolation.is_none()
        && view.private.iter().any(|folder| folder == tmp);
    for name in ["TMPDIR", "TEMP", "TMP"] {
        set_path(name, if uses_private_tmp { tmp } else { scratch });
    }
    if settings.wrapper.is_some() {
        set_path("_CONDOR_WRAPPER_ERROR_FILE", &scratch.join(WRAPPER_ERROR_FILE));
    }
    if settings.sets_home {
        // An isolated job cannot reach its user's home.
        let home = &sandbox.user.account.home;
        set_path("HOME", if view.isolation.is_none() && home.is_absolute() { home } else { scratch });
    }
    if let Some(proxy) = sandbox.job.string(attr::X509_USER_PROXY) {
        let path = if sandbox.transfers_files() {
            sandbox.transferred_path(&proxy)
        } else {
            sandbox.iwd().join(path_from_text(&proxy))
        };
        set_path("X509_USER_PROXY", &path);
    }
}
