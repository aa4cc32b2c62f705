//! What a job's program is run with.

mod environment;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_exec::{ResourceLimits, SharedUser};
use eyrie_job::attr;
use eyrie_os_user::can_switch;
use nix::libc::E2BIG;

use super::JobSandbox;
use crate::order::{Cause, code};
use crate::process::{FilesystemView, JobProcess, LaunchSpec, exit_record};
use crate::scratch::foreign_entry;

/// In the scratch folder. A `USER_JOB_WRAPPER` that finds the worker unfit says why in it.
pub(super) const WRAPPER_FAILURE: &str = ".job_wrapper_failure";

impl JobSandbox<'_> {
    pub(super) async fn launch(&self) -> Result<JobProcess, Cause> {
        let settings = &self.run.settings.jobs.program;
        let mut launch = self.confined()?;
        launch.folder = self.start_folder();
        launch.arguments = self.job.arguments().map_err(unfit)?;
        if let Some(wrapper) = &settings.wrapper {
            let program = std::mem::replace(&mut launch.program, wrapper.clone());
            launch.arguments.insert(0, text_from_os(&program).into());
        }
        let named = |attribute| self.job.string(attribute).filter(|path| !path.is_empty() && path != "/dev/null");
        launch.streams = match &self.files {
            Some(files) => {
                let [output, error] = files.streams().map(|name| name.map(|name| self.folder.join(name)));
                [named("In").map(|path| self.arrived(&path)), output, error]
            }
            None => ["In", "Out", "Err"]
                .map(|name| named(name).map(|path| self.working_folder().join(path_from_text(&path)))),
        };
        launch.keeps_output = self.job.boolean(attr::ERASE_OUTPUT_AND_ERROR_ON_RESTART) == Some(false)
            || ["WantFTOnCheckpoint", "WantCheckpointSignal"].iter().any(|name| self.job.boolean(name) == Some(true));
        launch.niceness = settings.niceness(&self.run.slot, self.job);
        let address_space = settings.address_space(&self.run.slot, self.job);
        launch.limits = Some(ResourceLimits { address_space, ..ResourceLimits::of_job(self.job) });
        launch.exit_file = Some(exit_record(&self.folder));
        if let Some(view) = &mut launch.view {
            view.kept = self.shared_folder_within(view).await?;
        }
        if let Some(cause) = self.run.orders.borrow().cause() {
            return Err(cause.clone());
        }
        self.run.startd.launcher.launch(launch).await.map_err(|cause| {
            let is_wrappers =
                settings.wrapper.is_some() && cause.code == code::CANNOT_START && cause.subcode != i64::from(E2BIG);
            // Without an errno, it is the job's own words that are unfit.
            if is_wrappers && cause.subcode != 0 { Cause { code: code::STARTER_ERROR, ..cause } } else { cause }
        })
    }

    /// The job's user, limits, mounts and environment.
    pub(super) fn confined(&self) -> Result<LaunchSpec, Cause> {
        let settings = &self.run.settings.jobs.program;
        if settings.under_scratch(self.job).is_none() {
            let text = "The worker's MOUNT_UNDER_SCRATCH gives no list of absolute paths for this job";
            return Err(Cause::new(code::STARTER_ERROR, text));
        }
        let view = self.view();
        Ok(LaunchSpec {
            environment: self.environment(&view)?,
            cgroups: self.cgroup.iter().flat_map(|cgroup| cgroup.member_files()).collect(),
            view: Some(view),
            forbids_setuid: settings.forbids_setuid,
            ..LaunchSpec::new(self.program(), self.account.clone(), self.working_folder())
        })
    }

    /// As [`Self::confined`], for a file transfer plugin. The site's own can read itself and `readable`, wherever they lie.
    pub(super) fn confined_plugin(&self, program: &Path, readable: &[PathBuf]) -> Result<LaunchSpec, Cause> {
        let mut launch = LaunchSpec { program: program.into(), ..self.confined()? };
        let needed = || readable.iter().map(PathBuf::as_path).chain([program]);
        match launch.view.as_mut().filter(|_| !program.starts_with(&self.folder)) {
            Some(FilesystemView { isolation: Some(isolation), .. }) => {
                isolation.readable.extend(needed().map(PathBuf::from))
            }
            Some(view) => view.private.retain(|shared| !needed().any(|path| path.starts_with(shared))),
            None => {}
        }
        Ok(launch)
    }

    /// Where its files are.
    pub(super) fn working_folder(&self) -> PathBuf {
        match &self.files {
            Some(_) => self.folder.clone(),
            None => Path::new("/").join(path_from_text(&self.job.string(attr::IWD).unwrap_or_default())),
        }
    }

    /// Where its program starts, which `remote_initialdir` may change.
    pub(super) fn start_folder(&self) -> PathBuf {
        let named = self.job.string(attr::REMOTE_IWD).filter(|folder| !folder.is_empty());
        named.map_or_else(|| self.working_folder(), |folder| self.folder.join(path_from_text(&folder)))
    }

    pub(super) fn program(&self) -> PathBuf {
        let path = self.job.string(attr::CMD).unwrap_or_default();
        let is_transferred = self.job.boolean(attr::TRANSFER_EXECUTABLE) != Some(false);
        if is_transferred && self.files.is_some() {
            self.arrived(path.split('?').next().filter(|_| path.contains("://")).unwrap_or(&path))
        } else if !is_transferred && self.job.boolean(attr::PRESERVE_RELATIVE_EXECUTABLE) == Some(true) {
            path_from_text(&path)
        } else {
            self.start_folder().join(path_from_text(&path))
        }
    }

    /// Where a file of the schedd's host is once it has been transferred.
    pub(super) fn arrived(&self, path: &str) -> PathBuf {
        self.folder.join(path_from_text(path).file_name().unwrap_or_default())
    }

    pub(super) fn view(&self) -> FilesystemView {
        let settings = &self.run.settings.jobs.program;
        let isolation = self.run.isolation();
        let is_apart = can_switch() || isolation.is_some();
        // A job that is its starter's own user, on a shared file system, expects to see what that user does.
        let has_own_folders = is_apart || self.files.is_some();
        // HTCondor gives such a job no private folders at all, so the tools that it runs can authenticate by FS.
        let is_needed =
            |shared: &Path| !is_apart && settings.authentication_folder.iter().any(|it| it.starts_with(shared));
        let is_shared = |folder: &Path| isolation.is_some_and(|isolation| isolation.names(folder));
        let mut private = settings.under_scratch(self.job).unwrap_or_default();
        private.retain(|shared| has_own_folders && !is_needed(shared) && !is_shared(shared));
        let has_own_shm = isolation.is_some() || has_own_folders && settings.has_private_shm;
        FilesystemView {
            hidden: [self.run.startd.daemon.security().secret_paths(), settings.hidden.clone()].concat(),
            hidden_devices: settings.hidden_devices(&self.run.resources),
            scratch: self.folder.clone(),
            private,
            kept: None,
            shared_memory: (has_own_shm && !is_shared("/dev/shm".as_ref())).then(|| self.run.resources.memory().max(1)),
            isolation: isolation.cloned(),
            shared_user: self.shares_account.then(|| self.shared_user()),
        }
    }

    /// `EXECUTE` may be a disk that has other uses, so what the job is known to need there stays in sight.
    fn shared_user(&self) -> SharedUser {
        let jobs = &self.run.settings.jobs;
        let execute = self.folder.parent().unwrap_or(&self.folder);
        let own = [self.program(), self.start_folder(), self.working_folder()];
        let needed = own.iter().chain(&jobs.program.wrapper).chain(&jobs.plugins);
        SharedUser { visible: needed.filter_map(|path| foreign_entry(execute, path)).collect() }
    }

    /// A job on a shared file system whose folder lies in /tmp keeps that one folder there, if it is its user's own. Otherwise
    /// it would find another folder of that name, and what it wrote would be lost.
    async fn shared_folder_within(&self, view: &FilesystemView) -> Result<Option<PathBuf>, Cause> {
        let folder = self.start_folder();
        let is_private = |path: &Path| view.private.iter().any(|shared| path.starts_with(shared));
        let has_mounts = self.run.startd.launcher.can_isolate();
        if self.files.is_some() || !has_mounts || !is_private(&folder) || folder.starts_with(&self.folder) {
            return Ok(None);
        }
        let path = folder.clone();
        let account = self.account.clone();
        let find = move || account.act(|| path.canonicalize().and_then(|real| Ok((real.metadata()?.uid(), real))));
        let found = eyrie_os_user::on_owner_thread(&self.job.string(attr::OWNER).unwrap_or_default(), find).await;
        // One that is missing is reported when it is entered.
        let Ok((owner, real)) = found.flatten() else { return Ok(None) };
        let is_own = owner == self.account.uid.as_raw();
        if is_private(&real) && is_own && !view.private.contains(&real) && view.isolation.is_none() {
            return Ok(Some(real));
        }
        let text = format!(
            "Failed to enter the working directory '{}': the worker gives each job a private folder there \
             (MOUNT_UNDER_SCRATCH); use a folder of your own, or should_transfer_files = YES",
            text_from_os(&folder)
        );
        Err(Cause::new(code::NO_FOLDER, text))
    }
}

fn unfit(why: &str) -> Cause {
    Cause::new(code::CANNOT_START, format!("Failed to execute the job: {why}"))
}
