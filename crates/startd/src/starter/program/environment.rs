//! A job's variables, as HTCondor's starter gives them.

use std::collections::BTreeMap;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_job::attr;
use eyrie_os_user::can_switch;

use super::{WRAPPER_FAILURE, unfit};
use crate::order::Cause;
use crate::process::FilesystemView;
use crate::starter::JobSandbox;
use crate::starter::files::{JOB_AD, MACHINE_AD};

/// What a schedd makes of `$$(CondorScratchDir)`, since the folder is not known before the job starts.
const SCRATCH_MARK: &str = "#CoNdOrScRaTcHdIr#";

impl JobSandbox<'_> {
    pub(super) fn environment(&self, view: &FilesystemView) -> Result<BTreeMap<String, String>, Cause> {
        let settings = &self.run.settings.jobs.program;
        let text = |path: &Path| text_from_os(path).into_owned();
        let scratch = text(&self.folder);
        let mut all = BTreeMap::from_iter(settings.environment.iter().cloned());
        all.extend(self.job.environment().map_err(unfit)?);
        // As in HTCondor, the job's own number also keeps the later ones unset, of which OMP_THREAD_LIMIT would overrule it.
        let is_unset = |name: &&String| all.get(*name).is_none_or(String::is_empty);
        for name in Vec::from_iter(settings.thread_variables.iter().take_while(is_unset)) {
            all.insert(name.clone(), self.run.resources.cpus().to_string());
        }
        for value in all.values_mut().filter(|value| value.contains(SCRATCH_MARK)) {
            *value = value.replace(SCRATCH_MARK, &scratch);
        }
        all.extend(settings.resource_variables(&self.run.resources));
        all.extend(settings.tools.clone().map(|folder| ("_CONDOR_BIN".into(), folder)));

        let mut set = |name: &str, value| _ = all.insert(name.into(), value);
        set("BATCH_SYSTEM", "HTCondor".into());
        set("CONDOR_STARTER_PID", eyrie_host::process::id().to_string());
        set("_CONDOR_JOB_PIDS", String::new());
        set("_CONDOR_SLOT", self.run.id.to_string());
        set("_CONDOR_JOB_IWD", text(&self.start_folder()));
        set("_CONDOR_JOB_AD", text(&self.folder.join(JOB_AD)));
        set("_CONDOR_MACHINE_AD", text(&self.folder.join(MACHINE_AD)));
        for name in ["_CONDOR_SCRATCH_DIR", "APPTAINER_CACHEDIR", "SINGULARITY_CACHEDIR"] {
            set(name, scratch.clone());
        }
        let has_own_tmp = can_switch()
            && self.run.startd.launcher.can_isolate()
            && view.private.iter().any(|it| it == Path::new("/tmp"));
        for name in ["TMPDIR", "TEMP", "TMP"] {
            set(name, if has_own_tmp && view.isolation.is_none() { "/tmp".into() } else { scratch.clone() });
        }
        if settings.wrapper.is_some() {
            set("_CONDOR_WRAPPER_ERROR_FILE", text(&self.folder.join(WRAPPER_FAILURE)));
        }
        if settings.sets_home {
            // An isolated job cannot reach its user's home.
            let has_home = view.isolation.is_none() && self.account.home.is_absolute();
            set("HOME", if has_home { text(&self.account.home) } else { scratch.clone() });
        }
        if let Some(proxy) = self.job.string(attr::X509_USER_PROXY) {
            let shared = || self.working_folder().join(path_from_text(&proxy));
            set("X509_USER_PROXY", text(&if self.files.is_some() { self.arrived(&proxy) } else { shared() }));
        }
        Ok(all)
    }
}
