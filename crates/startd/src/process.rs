//! The startd's side of `eyrie_exec`: its knobs, what its slots say of it, and its errors as a schedd hears them.

mod gpu_devices;
mod resource_variables;
mod settings;

use std::path::{Path, PathBuf};

use eyrie_classad::AdBuilder;
pub(crate) use eyrie_exec::{FilesystemView, JobProcess, LaunchSpec, own_environment, tree};
use eyrie_exec::{IsolationMethod, LaunchError, LaunchStep};
use eyrie_os_user::{as_root, can_switch};
pub(crate) use settings::ProgramSettings;
use tokio::net::unix::pipe;

use crate::StartdStartError;
use crate::order::{Cause, code};

#[derive(Clone)]
pub(crate) struct Launcher(pub(crate) eyrie_exec::Launcher);

impl Launcher {
    pub(crate) fn start(settings: &ProgramSettings) -> Result<Self, StartdStartError> {
        let launcher = eyrie_exec::Launcher::start()?;
        let abilities = launcher.abilities();
        match (&settings.isolation, abilities.isolation_method(), &abilities.mounts) {
            (Some(_), None, _) => return Err(StartdStartError::NoIsolation),
            (Some(_), Some(IsolationMethod::Landlock), _) => {
                tracing::info!("jobs are isolated by Landlock, so they cannot use /tmp or /dev/shm")
            }
            (None, _, Err(why)) => {
                let loss = match can_switch() {
                    true => "they share this machine's /tmp",
                    false => "they can read every file that the startd's user can, keys and tokens included",
                };
                tracing::warn!("jobs cannot have mounts of their own here ({why}), so {loss}");
            }
            _ => {}
        }
        Ok(Self(launcher))
    }

    /// Whether jobs get mounts of their own.
    pub(crate) fn can_isolate(&self) -> bool {
        self.0.abilities().mounts.is_ok()
    }

    pub(crate) fn has_isolation_method(&self) -> bool {
        self.0.abilities().isolation_method().is_some()
    }

    pub(crate) fn describe(&self, settings: &ProgramSettings, ad: &mut AdBuilder) {
        let method = settings.isolation.as_ref().and(self.0.abilities().isolation_method());
        let name = match method {
            Some(IsolationMethod::Namespaces) => "namespaces",
            Some(IsolationMethod::Landlock) => "landlock",
            None => "none",
        };
        ad.set("EyrieIsolation", name).set("EyrieHidesKeys", self.can_isolate() || method.is_some());
    }

    pub(crate) async fn launch(&self, launch: LaunchSpec) -> Result<JobProcess, Cause> {
        Ok(self.0.launch(launch).await?)
    }

    pub(crate) async fn launch_with_output(&self, launch: LaunchSpec) -> Result<(JobProcess, pipe::Receiver), Cause> {
        Ok(self.0.launch_with_output(launch).await?)
    }
}

impl From<LaunchError> for Cause {
    fn from(error: LaunchError) -> Self {
        let code = match error.step {
            _ if error.is_machines_fault() => code::STARTER_ERROR,
            LaunchStep::Start | LaunchStep::Confine => code::STARTER_ERROR,
            LaunchStep::EnterFolder => code::NO_FOLDER,
            LaunchStep::OpenInput => code::NO_INPUT,
            LaunchStep::OpenOutput | LaunchStep::OpenError => code::NO_OUTPUT,
            LaunchStep::Execute => code::CANNOT_START,
        };
        Cause::new(code, error.to_string()).with(error.errno().into())
    }
}

/// Where the supervisor of the job in this scratch folder records its exit. It lies beside the folder, out of the job's reach.
pub(crate) fn exit_record(scratch: &Path) -> PathBuf {
    scratch.with_extension("exit")
}

/// There is none if the job never started.
pub(crate) fn remove_exit_record(scratch: &Path) {
    let _ = as_root(|| std::fs::remove_file(exit_record(scratch)));
}
