//! What a job's program is run with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use eyrie_account::can_switch;
use eyrie_classad::Context;
use eyrie_daemon::now;

use super::Site;
use super::files::{JOB_AD, MACHINE_AD};
use crate::order::{Cause, code};
use crate::process::{Launch, Process, View};

impl Site<'_> {
    pub(super) async fn launch(&self) -> Result<Process, Cause> {
        let (jobs, mut launch) = (&self.run.settings.jobs.program, self.confined()?);
        launch.arguments = self.job.arguments().map_err(unfit)?;
        if let Some(wrapper) = &jobs.wrapper {
            launch.arguments.insert(0, std::mem::replace(&mut launch.program, wrapper.clone()).display().to_string());
        }
        let named = |attribute| self.job.string(attribute).filter(|path| !path.is_empty() && path != "/dev/null");
        launch.streams = match &self.files {
            Some(files) => {
                let [output, error] = files.streams().map(|name| name.map(|name| self.folder.join(name)));
                [named("In").map(|path| self.arrived(&path)), output, error]
            }
            None => ["In", "Out", "Err"].map(|attribute| named(attribute).map(|path| launch.folder.join(&*path))),
        };
        let context = Context::modest(now()).my(self.job).target(&self.run.slot);
        launch.niceness =
            jobs.niceness.as_ref().and_then(|expr| expr.eval(&context).as_int()).unwrap_or(0).clamp(0, 19) as i32;
        if let Some(cause) = self.run.orders.borrow().cause() {
            return Err(cause.clone());
        }
        self.run.startd.launcher.launch(launch).await
    }

    /// The job's user, limits, mounts and environment.
    pub(super) fn confined(&self) -> Result<Launch, Cause> {
        Ok(Launch {
            environment: self.environment()?,
            cgroups: self.cgroup.iter().flat_map(|cgroup| cgroup.member_files()).collect(),
            view: Some(self.view()),
            forbids_setuid: self.run.settings.jobs.program.forbids_setuid,
            ..Launch::new(self.program(), self.account.clone(), self.working_folder())
        })
    }

    /// As [`Self::confined`], for a file transfer plugin. The site's own sees the machine's /tmp, where it may lie.
    pub(super) fn confined_plugin(&self, program: &Path, readable: &[PathBuf]) -> Result<Launch, Cause> {
        let mut launch = Launch { program: program.into(), ..self.confined()? };
        if let Some(view) = launch.view.as_mut().filter(|_| !program.starts_with(&self.folder)) {
            view.private
                .retain(|shared| !program.starts_with(shared) && !readable.iter().any(|path| path.starts_with(shared)));
        }
        Ok(launch)
    }

    pub(super) fn working_folder(&self) -> PathBuf {
        match &self.files {
            Some(_) => self.folder.clone(),
            None => Path::new("/").join(&*self.job.string("Iwd").unwrap_or_default()),
        }
    }

    pub(super) fn program(&self) -> PathBuf {
        let path = self.job.string("Cmd").unwrap_or_default();
        match self.files.is_some() && self.job.boolean("TransferExecutable") != Some(false) {
            true => self.arrived(path.split('?').next().filter(|_| path.contains("://")).unwrap_or(&path)),
            false => self.working_folder().join(&*path),
        }
    }

    /// Where a file of the schedd's host is once it has been transferred.
    pub(super) fn arrived(&self, path: &str) -> PathBuf {
        self.folder.join(Path::new(path).file_name().unwrap_or_default())
    }

    pub(super) fn view(&self) -> View {
        let (jobs, needed) = (&self.run.settings.jobs.program, [self.working_folder(), self.program()]);
        // A job that is its starter's own user, on a shared file system, expects to see what that user does.
        let is_apart = can_switch() || self.files.is_some();
        let is_needed =
            |shared: &Path| needed.iter().any(|path| path.starts_with(shared) && !path.starts_with(&self.folder));
        View {
            hidden: [self.run.startd.daemon.security().secret_paths(), jobs.hidden.clone()].concat(),
            scratch: self.folder.clone(),
            private: jobs.under_scratch.iter().filter(|shared| is_apart && !is_needed(shared)).cloned().collect(),
            shared_memory: (is_apart && jobs.has_private_shm).then(|| self.run.assets.memory().max(1)),
        }
    }

    fn environment(&self) -> Result<BTreeMap<String, String>, Cause> {
        let (jobs, text) = (&self.run.settings.jobs.program, |path: &Path| path.display().to_string());
        let mut all = BTreeMap::from_iter(
            jobs.thread_variables.iter().map(|name| (name.clone(), self.run.assets.cpus().to_string())),
        );
        all.extend(jobs.environment.iter().cloned().chain(self.job.environment().map_err(unfit)?));
        let mut set = |name: &str, value| all.insert(name.into(), value);
        set("BATCH_SYSTEM", "HTCondor".into());
        set("_CONDOR_SLOT", self.run.id.to_string());
        set("_CONDOR_JOB_IWD", text(&self.working_folder()));
        set("_CONDOR_JOB_AD", text(&self.folder.join(JOB_AD)));
        set("_CONDOR_MACHINE_AD", text(&self.folder.join(MACHINE_AD)));
        for name in ["_CONDOR_SCRATCH_DIR", "TMPDIR", "TEMP", "TMP", "APPTAINER_CACHEDIR"] {
            set(name, text(&self.folder));
        }
        if jobs.sets_home && self.account.home.is_absolute() {
            set("HOME", text(&self.account.home));
        }
        if let Some(proxy) = self.job.string("x509userproxy") {
            set(
                "X509_USER_PROXY",
                text(&if self.files.is_some() { self.arrived(&proxy) } else { self.working_folder().join(&*proxy) }),
            );
        }
        for (asset, ids) in
            self.run.assets.custom().iter().filter_map(|asset| Some((asset, asset.ids.as_ref()?.join(","))))
        {
            let usual = asset.name.eq_ignore_ascii_case("GPUs").then(|| "CUDA_VISIBLE_DEVICES".into());
            let names = jobs.id_variables.get(&asset.name).into_iter().flatten().cloned();
            names
                .chain(usual)
                .chain([format!("_CONDOR_Assigned{}", asset.name)])
                .for_each(|name| _ = set(&name, ids.clone()));
        }
        Ok(all)
    }
}

fn unfit(why: &str) -> Cause {
    Cause::new(code::CANNOT_START, format!("Failed to execute the job: {why}"))
}
