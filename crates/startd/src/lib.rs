//! The startd role.
//!
//! The `machine` holds the slots, and applies the `policy` to them. Schedds reach it by `claiming`, and tools by `admin`.
//! Each job is a `run`: a task that talks to the schedd, moves files, and watches a `process`. `upkeep` moves time on, and
//! `advertise` tells the collectors.

mod admin;
mod advertise;
mod claim_id;
mod claiming;
mod cron;
mod disk;
mod host;
mod keyboard;
mod layout;
mod machine;
mod order;
mod plugins;
mod policy;
mod polling;
mod process;
mod resources;
mod scratch;
mod settings;
mod slot;
mod slot_users;
mod starter;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use claim_id::IssuedClaimId;
use eyrie_daemon::{AccessLevel, AdminRequest, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_exec::CgroupParent;
use eyrie_host::now;
use eyrie_os_user::{OsUser, OsUserCache};
use eyrie_wire::Command;
use machine::Machine;
pub use order::ShutdownMode;
use order::{Cause, code};
use parking_lot::{Mutex, RwLock};
pub use scratch::clear_jobs;
pub use settings::StartdSettings;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tracing::warn;

const X_EVENT_NOTIFICATION: Command = Command(427);

pub struct Startd {
    daemon: Arc<Daemon>,
    machine: Mutex<Machine>,
    control: mpsc::Sender<AdminRequest>,
    /// Woken by each change to the machine.
    changed: Notify,
    /// Woken when the collectors should hear of one soon.
    urgent: Notify,
    own_account: Arc<OsUser>,
    accounts: OsUserCache,
    launcher: process::Launcher,
    /// Where scratch folders go. It has no link in it.
    execute: PathBuf,
    _execute_lock: Option<std::fs::File>,
    scratch_serial: AtomicU64,
    disk: disk::DiskWatch,
    console: Mutex<keyboard::Console>,
    cgroups: Option<CgroupParent>,
    plugins: RwLock<Arc<plugins::Plugins>>,
    /// Those that a new config replaces.
    cron_tasks: Mutex<JoinSet<()>>,
    release_tasks: Mutex<JoinSet<()>>,
    /// Whether a plain order to stop is to let jobs finish.
    is_peaceful: AtomicBool,
    /// Whether it leaves of its own accord, and is not to be started again.
    is_retiring: AtomicBool,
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
    /// From now on the process adopts its descendants' orphans, and kills them. `control` hears when it has no more to do.
    pub fn start(
        daemon: Arc<Daemon>,
        settings: StartdSettings,
        control: mpsc::Sender<AdminRequest>,
    ) -> Result<Arc<Self>, StartdStartError> {
        settings.obstacle.clone().map_or(Ok(()), Err)?;
        let own_account = Arc::new(OsUser::own());
        let jobs = &settings.jobs;
        let launcher = match &settings.simulated_machine {
            Some(machine) => process::Launcher(eyrie_exec::Launcher::simulated(machine.clone())),
            None => process::Launcher::start(&jobs.program)?,
        };
        let (execute, execute_lock) = scratch::prepare(&jobs.execute)
            .map_err(|why| StartdStartError::Execute { path: jobs.execute.clone(), why })?;
        let cgroups = jobs.cgroup.as_deref().and_then(CgroupParent::find);
        let name = settings.name.as_deref().map_or_else(|| daemon.hostname(), |name| daemon.name(Some(name)));
        let issuer = daemon.clone();
        let serial = AtomicU64::new(1);
        let machine = Machine::new(
            name,
            settings.into(),
            now(),
            Box::new(move |has_session| IssuedClaimId::issue(&issuer, serial.fetch_add(1, Relaxed), has_session)),
        );
        let (changed, urgent, accounts, plugins, cron_tasks, release_tasks, is_peaceful, is_retiring) =
            Default::default();
        let machine = Mutex::new(machine);
        let startd = Arc::new(Self {
            daemon,
            machine,
            control,
            changed,
            urgent,
            own_account,
            accounts,
            launcher,
            execute,
            _execute_lock: execute_lock,
            scratch_serial: AtomicU64::new(1),
            disk: disk::DiskWatch::new(),
            console: Mutex::new(keyboard::Console::new(now())),
            cgroups,
            plugins,
            cron_tasks,
            release_tasks,
            is_peaceful,
            is_retiring,
        });
        startd.describe_host();
        startd.inspect_disk();
        startd.with(|machine| machine.review_all(false));
        startd.route();
        startd.start_chores();
        startd.daemon.spawn(startd.clone().keep_up());
        startd.daemon.spawn(startd.clone().keep_watching_disk());
        startd.daemon.spawn(startd.clone().keep_advertising());
        Ok(startd)
    }

    /// The name, the slots' sizes, `EXECUTE` and `BASE_CGROUP` change only with a restart.
    pub fn reconfigure(self: &Arc<Self>, settings: StartdSettings) {
        if let Some(obstacle) = settings.obstacle() {
            tracing::error!("the startd takes no more jobs, and stops when its own have ended: {obstacle}");
            self.leave(ShutdownMode::Peaceful);
            return;
        }
        let fixed = |it: &StartdSettings| (it.name.clone(), it.jobs.execute.clone(), it.jobs.cgroup.clone());
        let is_same = fixed(&settings) == fixed(&self.settings());
        if !(self.with(|machine| machine.reconfigure(settings.into())) && is_same) {
            warn!("new slots, or a new STARTD_NAME, EXECUTE or BASE_CGROUP, take effect only after a restart");
        }
        self.describe_host();
        self.with(|machine| machine.review_all(false));
        self.start_chores();
    }

    /// Takes no more jobs, and sends away those that it has. True if none is left, so that it may be stopped.
    pub fn leave(self: &Arc<Self>, pace: ShutdownMode) -> bool {
        let is_peaceful = pace == ShutdownMode::Graceful && self.is_peaceful.load(Relaxed);
        self.with(|machine| {
            let eviction = Cause::new(code::SHUTDOWN, "The startd is shutting down");
            eviction.at(if is_peaceful { ShutdownMode::Peaceful } else { pace }).join(&mut machine.leaving);
            machine.review_all(false);
            machine.touch_all();
            machine.is_vacant()
        })
    }

    /// Kills what jobs are left, and withdraws its ads.
    pub async fn stop(self: &Arc<Self>) {
        self.leave(ShutdownMode::Fast);
        self.until(std::time::Duration::from_secs(60), |machine| machine.is_vacant().then_some(())).await;
        let mut cron_tasks = std::mem::take(&mut *self.cron_tasks.lock());
        cron_tasks.shutdown().await;
        let release_tasks = std::mem::take(&mut *self.release_tasks.lock());
        let _ = tokio::time::timeout(std::time::Duration::from_secs(2), release_tasks.join_all()).await;
        self.withdraw();
        let _ = self.kill_strays().await;
        self.cgroups.iter().for_each(CgroupParent::remove);
    }

    fn kill_strays(&self) -> impl Future + use<> {
        let launcher = self.launcher.clone();
        eyrie_host::spawn_blocking(move || launcher.0.kill_strays())
    }

    fn settings(&self) -> Arc<StartdSettings> {
        self.machine.lock().settings.clone()
    }

    fn is_own_host(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.daemon.direct_address().sockets().iter().any(|own| own.ip() == ip)
    }

    /// Changes the machine, and tells whoever should know.
    fn with<T>(self: &Arc<Self>, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.machine.lock();
        machine.now = now();
        let result = change(&mut machine);
        let ended = std::mem::take(&mut machine.pending.ended);
        let is_urgent = machine.pending.is_urgent;
        drop(machine);
        ended.into_iter().for_each(|claim| self.send_release(claim));
        if is_urgent {
            self.urgent.notify_one();
        }
        self.changed.notify_waiters();
        result
    }

    /// Looks at the machine after each change, until `look` gives something or time is up.
    async fn until<T>(&self, patience: std::time::Duration, look: impl Fn(&Machine) -> Option<T>) -> Option<T> {
        let deadline = eyrie_host::Instant::now() + patience;
        loop {
            let changed = self.changed.notified();
            let seen = look(&self.machine.lock());
            if seen.is_some() || tokio::time::timeout_at(deadline, changed).await.is_err() {
                return seen;
            }
        }
    }

    fn start_chores(self: &Arc<Self>) {
        let mut cron_tasks = JoinSet::new();
        cron_tasks.spawn(self.clone().find_plugins());
        self.settings().cron.iter().for_each(|job| _ = cron_tasks.spawn(self.clone().keep_running(job.clone())));
        *self.cron_tasks.lock() = cron_tasks;
    }

    fn route(self: &Arc<Self>) {
        use AccessLevel::{Administrator, Daemon, Negotiator, Read};
        use Command as C;
        self.answer(&[C::REQUEST_CLAIM], &[Daemon], Self::request_claim);
        self.answer(&[C::ACTIVATE_CLAIM], &[Daemon], Self::activate_claim);
        self.answer(&[C::DEACTIVATE_CLAIM, C::DEACTIVATE_CLAIM_FORCIBLY], &[Daemon], Self::deactivate_claim);
        self.answer(&[C::RELEASE_CLAIM, C::ALIVE, C::SUSPEND_CLAIM, C::CONTINUE_CLAIM], &[Daemon], Self::hear_of_claim);
        self.answer(&[C::MATCH_INFO], &[Negotiator], Self::hear_of_claim);
        self.answer(&[C::CA_CMD], &[Daemon], Self::find_job_again);
        self.answer(&[C::QUERY_STARTD_ADS, C::QUERY_MULTIPLE_ADS], &[Read], Self::show_ads);
        self.answer(&[X_EVENT_NOTIFICATION], &[AccessLevel::Allow], Self::hear_of_input);
        let vacate = [C::VACATE_CLAIM, C::VACATE_CLAIM_FAST, C::VACATE_ALL_CLAIMS, C::VACATE_ALL_FAST];
        self.answer(&vacate, &[Administrator], Self::vacate);
        self.answer(&[C::DRAIN_JOBS, C::CANCEL_DRAIN_JOBS], &[Administrator], Self::drain);
        self.answer(
            &[C::DC_OFF_GRACEFUL, C::DC_OFF_FAST, C::DC_OFF_PEACEFUL, C::DC_OFF_FORCE],
            &[Administrator],
            Self::turn_off,
        );
        self.answer(&[C::DC_SET_PEACEFUL_SHUTDOWN, C::DC_SET_FORCE_SHUTDOWN], &[Administrator], Self::turn_off);
    }

    fn answer<F>(
        self: &Arc<Self>,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: fn(Arc<Self>, CommandRequest) -> F,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let startd = self.clone();
        self.daemon.route(commands, levels, move |request| handler(startd.clone(), request));
    }
}

/// Runs what waits for the disk away from the I/O threads, with the account's rights.
async fn acting_as<T: Send + 'static>(
    account: &Arc<OsUser>,
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    let account = account.clone();
    eyrie_host::spawn_blocking(move || account.act(work)?).await?
}
