//! Starting, reconfiguring and stopping a startd. This is the only module that knows all of its parts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{AdminRequest, Daemon};
use eyrie_exec::scratch::ExecuteDir;
use eyrie_exec::{CgroupParent, IsolationMethod, Launcher};
use eyrie_host::{now, spawn_blocking};
use eyrie_os_user::{OsUser, OsUserCache, can_switch_ids};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::{error, info, warn};

use crate::claim_id::ClaimIdIssuer;
use crate::cron::CronRunner;
use crate::eviction::ShutdownMode;
use crate::host_monitor::HostMonitor;
use crate::keyboard::ConsoleActivity;
use crate::machine::Machine;
use crate::plugins::{SharedPlugins, TransferPlugins};
use crate::polling::Poller;
use crate::scratch_disk::ScratchDisk;
use crate::settings::StartdSettings;
use crate::shared_machine::SharedMachine;
use crate::starter::StarterServices;
use crate::{advertise, commands};

/// How long a startd that stops waits for the jobs that it has killed to be cleared away.
const KILL_JOBS_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Startd {
    daemon: Arc<Daemon>,
    machine: Arc<SharedMachine>,
    host: Arc<HostMonitor>,
    services: Arc<StarterServices>,
    /// The cron jobs and the search for transfer plugins, which a new config replaces.
    cron_tasks: Mutex<JoinSet<()>>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartdStartError {
    #[error(transparent)]
    Config(#[from] eyrie_config::BadKnob),
    #[error("cannot keep jobs in {}: {why}; set EXECUTE to a folder that the daemon's user may write", .path.display())]
    Execute { path: PathBuf, why: std::io::Error },
    #[error(transparent)]
    Kernel(#[from] eyrie_exec::LauncherError),
    #[error(
        "EYRIE_ISOLATE_JOBS is true, and this machine allows neither namespaces nor Landlock; allow one, or unset the knob"
    )]
    NoIsolation,
}

impl Startd {
    /// Starts the startd's tasks and routes its commands. It tells `control` when it has no more to do.
    ///
    /// From now on the process adopts its descendants' orphans, and kills them.
    pub fn start(
        daemon: Arc<Daemon>,
        settings: StartdSettings,
        control: mpsc::Sender<AdminRequest>,
    ) -> Result<Arc<Self>, StartdStartError> {
        if let Some(obstacle) = settings.obstacle() {
            return Err(obstacle.clone().into());
        }
        let own_user = Arc::new(OsUser::own());
        let launcher = start_launcher(&settings)?;
        let execute = ExecuteDir::open(&settings.starter.execute)
            .map_err(|why| StartdStartError::Execute { path: settings.starter.execute.clone(), why })?;
        let cgroups = settings.starter.base_cgroup.as_deref().and_then(CgroupParent::find);
        let plugins = SharedPlugins::default();

        let name = settings.name.as_deref().map_or_else(|| daemon.hostname(), |name| daemon.name(Some(name)));
        let machine = Machine::new(name, settings.into(), ClaimIdIssuer::new(daemon.clone()), now());
        let machine = Arc::new(SharedMachine::new(machine, daemon.clone()));
        let scratch_disk = Arc::new(ScratchDisk::new(execute, machine.clone(), own_user.clone()));
        let host = Arc::new(HostMonitor {
            daemon: daemon.clone(),
            machine: machine.clone(),
            launcher: launcher.clone(),
            plugins: plugins.clone(),
            has_cgroups: cgroups.is_some(),
            console: Mutex::new(ConsoleActivity::new(now())),
        });
        let services = Arc::new(StarterServices {
            daemon: daemon.clone(),
            machine: machine.clone(),
            launcher: launcher.clone(),
            scratch_disk: scratch_disk.clone(),
            cgroups,
            plugins,
            own_user,
            users: OsUserCache::default(),
        });

        host.refresh();
        scratch_disk.inspect();
        machine.update(Machine::evaluate_all);
        commands::route(&daemon, &machine, &services, &host);
        let startd = Arc::new(Self { daemon, machine, host, services, cron_tasks: Mutex::default() });
        startd.restart_cron_tasks();
        let Self { daemon, machine, host, .. } = &*startd;
        let poller = Poller { daemon: daemon.clone(), machine: machine.clone(), host: host.clone(), launcher, control };
        daemon.spawn(poller.run());
        daemon.spawn(scratch_disk.watch());
        daemon.spawn(advertise::run(daemon.clone(), machine.clone(), host.clone()));
        Ok(startd)
    }

    /// Applies a new config. The name, the slots' sizes, `EXECUTE` and `BASE_CGROUP` change only with a restart.
    pub fn reconfigure(&self, settings: StartdSettings) {
        if let Some(obstacle) = settings.obstacle() {
            error!("the startd takes no more jobs, and stops when its own have ended: {obstacle}");
            self.begin_shutdown(ShutdownMode::Peaceful);
            return;
        }
        let needs_restart = self.machine.update(|machine| {
            let needs_restart = machine.needs_restart_for(&settings);
            machine.reconfigure(settings.into());
            needs_restart
        });
        if needs_restart {
            warn!("new slots, or a new STARTD_NAME, EXECUTE or BASE_CGROUP, take effect only after a restart");
        }
        self.host.refresh();
        self.machine.update(Machine::evaluate_all);
        self.restart_cron_tasks();
    }

    /// Takes no more jobs, and evicts those that are running. Returns true if no claim is left, so that it may be stopped.
    pub fn begin_shutdown(&self, mode: ShutdownMode) -> bool {
        self.machine.update(|machine| {
            machine.begin_shutdown(mode);
            machine.has_no_claims()
        })
    }

    /// Kills the jobs that are left, and withdraws the startd's ads.
    pub async fn stop(&self) {
        self.begin_shutdown(ShutdownMode::Fast);
        self.machine.wait_until(KILL_JOBS_TIMEOUT, Machine::has_no_claims).await;
        let mut cron_tasks = std::mem::take(&mut *self.cron_tasks.lock());
        cron_tasks.shutdown().await;
        self.machine.finish_releases().await;
        advertise::withdraw(&self.daemon, &self.machine);
        let launcher = self.services.launcher.clone();
        // The startd stops whether or not the last sweep ran to its end.
        let _ = spawn_blocking(move || launcher.kill_strays()).await;
        if let Some(cgroups) = &self.services.cgroups {
            cgroups.remove();
        }
    }

    fn restart_cron_tasks(&self) {
        let settings = self.machine.settings();
        let mut tasks = JoinSet::new();
        tasks.spawn(discover_plugins(settings.clone(), self.services.clone(), self.host.clone()));
        for job in &settings.cron_jobs {
            let runner = CronRunner {
                job: job.clone(),
                machine: self.machine.clone(),
                launcher: self.services.launcher.clone(),
                user: self.services.own_user.clone(),
            };
            tasks.spawn(runner.run());
        }
        *self.cron_tasks.lock() = tasks;
    }
}

impl StartdSettings {
    /// Fails if the kernel lacks what a startd with these settings needs. It changes only the calling process.
    pub fn check_kernel(&self) -> Result<(), StartdStartError> {
        start_launcher(self)?;
        Ok(())
    }
}

/// Starts the launcher, and says in the log how far this machine lets it confine jobs.
fn start_launcher(settings: &StartdSettings) -> Result<Launcher, StartdStartError> {
    if let Some(machine) = &settings.simulated_machine {
        return Ok(Launcher::simulated(machine.clone()));
    }
    let launcher = Launcher::start()?;
    let abilities = launcher.abilities();
    if settings.starter.program.isolation.is_some() {
        match abilities.isolation_method() {
            None => return Err(StartdStartError::NoIsolation),
            Some(IsolationMethod::Landlock) => {
                info!("jobs are isolated by Landlock, so they cannot use /tmp or /dev/shm");
            }
            Some(IsolationMethod::Namespaces) => {}
        }
    } else if let Err(why) = &abilities.mounts {
        let loss = if can_switch_ids() {
            "they share this machine's /tmp"
        } else {
            "they can read every file that the startd's user can, keys and tokens included"
        };
        warn!("jobs cannot have mounts of their own here ({why}), so {loss}");
    }
    Ok(launcher)
}

/// Finds out what the `FILETRANSFER_PLUGINS` can do, and has the slots advertise it.
async fn discover_plugins(settings: Arc<StartdSettings>, services: Arc<StarterServices>, host: Arc<HostMonitor>) {
    let found = TransferPlugins::discover(&settings.starter.plugins, &services.launcher, &services.own_user).await;
    *services.plugins.write() = found;
    host.refresh();
    services.machine.update(Machine::mark_all_changed);
}
