//! Watching over a daemon that Eyrie does not play: starting it, restarting it with back-off, and stopping it.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::Daemon;
use eyrie_wire::{Address, Command};
use nix::sys::signal::Signal;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::daemon_list::{DaemonListEntry, SCHEDD, STARTD};
use super::endpoint::{Endpoint, HostEndpoints};
use super::master_daemon::{MasterOrder, StopMode};
use super::root_helper::{HelperRequest, RootHelper};

/// How often deadlines are looked at. An exit or an order is noticed at once.
const TICK: Duration = Duration::from_secs(2);
/// The exit status with which a daemon asks to stay down.
pub(super) const STAY_DOWN: i32 = 99;

#[derive(Clone)]
pub(super) struct ChildSettings {
    pub(super) name: String,
    pub(super) controller: Option<String>,
    address_file: Option<PathBuf>,
    place: Endpoint,
    /// It is a schedd or a startd.
    has_jobs: bool,
    /// After its nth failure in a row it waits `constant + factor^n` seconds, up to `ceiling`.
    constant: f64,
    factor: f64,
    ceiling: f64,
    /// Once it has run this long, its failures are forgotten.
    recovery: Duration,
    graceful_timeout: Duration,
    fast_timeout: Duration,
}

/// What every daemon that the master starts is given.
pub(super) struct ChildEnv {
    pub(super) keeper: RootHelper,
    pub(super) master: Arc<Daemon>,
    pub(super) family: Option<String>,
    pub(super) cookie: Arc<str>,
    pub(super) orders: mpsc::UnboundedSender<MasterOrder>,
}

/// Turn it off, and wait until it has no process, before dropping it.
pub(super) struct ChildDaemon {
    wish: watch::Sender<ChildOrders>,
    process: watch::Receiver<Option<ChildProcess>>,
}

#[derive(Clone)]
struct ChildOrders {
    settings: ChildSettings,
    /// `None` to keep it running.
    off: Option<StopMode>,
    /// How often each has been asked for.
    restarts: (u64, StopMode),
    reconfigs: u64,
    /// When it counts as hung, by its own last promise.
    deadline: Option<(u32, Instant)>,
}

#[derive(Clone, Copy)]
pub(super) struct ChildProcess {
    pid: u32,
    pub(super) started: i64,
}

struct ChildWatcher {
    household: Arc<ChildEnv>,
    name: String,
    wish: watch::Receiver<ChildOrders>,
    process: watch::Sender<Option<ChildProcess>>,
}

impl ChildSettings {
    pub(super) fn read(entry: &DaemonListEntry, master: &Config, host: &HostEndpoints) -> Result<Self, BadKnob> {
        let name = &entry.name;
        // The keeper acts on these; they are read here so that a mistake is found before anything starts.
        let place = host.place(entry, master)?;
        master.get(&format!("{name}_USERID"))?;
        let number = |what| {
            master
                .optional(&format!("MASTER_{name}_{what}"))?
                .map_or_else(|| master.real(&format!("MASTER_{what}")), Ok)
        };
        let number = |what| number(what).map(|seconds: f64| seconds.clamp(0.0, 1e7));
        let prefix = entry.local_name().map(|name| format!("{name}.")).unwrap_or_default();
        Ok(Self {
            name: name.clone(),
            controller: controller(master, name)?,
            address_file: master.optional(&format!("{prefix}{}_ADDRESS_FILE", entry.subsystem.unwrap_or(name)))?,
            place,
            has_jobs: matches!(entry.subsystem, Some(SCHEDD | STARTD)),
            constant: number("BACKOFF_CONSTANT")?,
            factor: number("BACKOFF_FACTOR")?,
            ceiling: number("BACKOFF_CEILING")?,
            recovery: Duration::try_from_secs_f64(number("RECOVER_FACTOR")?).unwrap_or_default(),
            graceful_timeout: master.optional("SHUTDOWN_GRACEFUL_TIMEOUT")?.unwrap_or(Duration::from_secs(1800)),
            fast_timeout: master.seconds("SHUTDOWN_FAST_TIMEOUT")?,
        })
    }

    fn pause(&self, failures: i32) -> Duration {
        Duration::from_secs_f64((self.constant + self.factor.powi(failures).ceil()).min(self.ceiling).max(1.0))
    }
}

pub(super) fn controller(master: &Config, name: &str) -> Result<Option<String>, BadKnob> {
    Ok(master.get(&format!("MASTER_{name}_CONTROLLER"))?.map(|name| name.to_uppercase()))
}

/// It becomes readable when the process exits. An old kernel has none.
fn watch_process(pid: u32) -> Option<Receiver> {
    let opened = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
    Receiver::from_owned_fd_unchecked(opened).ok()
}

impl ChildDaemon {
    /// It is off until [`Stock::turn_on`].
    pub(super) fn watch(settings: ChildSettings, household: Arc<ChildEnv>) -> Self {
        let name = settings.name.clone();
        let off = Some(StopMode::Graceful);
        let wish = watch::Sender::new(ChildOrders {
            settings,
            off,
            restarts: (0, StopMode::Graceful),
            reconfigs: 0,
            deadline: None,
        });
        let (sender, process) = watch::channel(None);
        tokio::spawn(ChildWatcher { household, name, wish: wish.subscribe(), process: sender }.run());
        Self { wish, process }
    }

    pub(super) fn reconfigure(&self, settings: ChildSettings) {
        self.wish.send_modify(|wish| (wish.settings, wish.reconfigs) = (settings, wish.reconfigs + 1));
    }

    pub(super) fn turn_on(&self) {
        self.wish.send_modify(|wish| wish.off = None);
    }

    pub(super) fn turn_off(&self, manner: StopMode) {
        self.wish.send_modify(|wish| wish.off = Some(manner));
    }

    pub(super) fn restart(&self, manner: StopMode) {
        self.wish.send_modify(|wish| wish.restarts = (wish.restarts.0 + 1, manner));
    }

    /// Takes a daemon's promise to be heard from again, if it is this one's.
    pub(super) fn expect_news(&self, pid: u32, within: Duration) {
        if self.process().is_some_and(|process| process.pid == pid) {
            self.wish.send_modify(|wish| wish.deadline = Some((pid, Instant::now() + within)));
        }
    }

    pub(super) fn process(&self) -> Option<ChildProcess> {
        *self.process.borrow()
    }

    pub(super) fn controller(&self) -> Option<String> {
        self.wish.borrow().settings.controller.clone()
    }
}

impl ChildWatcher {
    async fn run(mut self) {
        let mut failures = 0;
        while let Ok(wish) = self.wish.wait_for(|wish| wish.off.is_none()).await.map(|wish| wish.clone()) {
            let began = Instant::now();
            let outcome = self.live(&wish).await;
            let name = &self.name;
            let wish = self.wish.borrow().clone();
            failures = if began.elapsed() > wish.settings.recovery { 0 } else { failures };
            let pause = wish.settings.pause(failures);
            match outcome {
                Ok(None) => {
                    info!("{name} has stopped");
                    continue;
                }
                Ok(Some(status)) if status.code() == Some(STAY_DOWN) => {
                    info!("{name} has exited, and asks not to be started again");
                    let _ = self.household.orders.send(MasterOrder::Off(Some(name.clone()), StopMode::Fast));
                    let _ = self.wish.wait_for(|wish| wish.off.is_some()).await.is_ok();
                    continue;
                }
                Ok(Some(status)) => {
                    warn!("{name} ended ({status}); its own log may say why. Next try in {} s", pause.as_secs())
                }
                Err(why) => error!("{name}: {why}. Next try in {} s", pause.as_secs()),
            }
            // An administrator who turns it off or restarts it does not want to wait.
            let ordered = self.wish.wait_for(|now| now.off.is_some() || now.restarts != wish.restarts);
            failures = if tokio::time::timeout(pause, ordered).await.is_ok() { 0 } else { failures.saturating_add(1) };
        }
    }

    /// Runs it once. The status is `None` if it ended because it was told to.
    async fn live(&mut self, first: &ChildOrders) -> Result<Option<ExitStatus>, String> {
        let ChildEnv { master, family, cookie, .. } = &*self.household;
        let inherit = format!("{} {} 0 0", std::process::id(), master.direct_address());
        let pid = self
            .ask(HelperRequest::Start {
                name: self.name.clone(),
                inherit,
                family: family.clone(),
                cookie: cookie.to_string(),
            })
            .await?;
        info!("{} has started, as process {pid}", self.name);
        self.note(Some(ChildProcess { pid, started: eyrie_host::now() }));
        let outcome = self.follow(pid, first).await;
        self.note(None);
        outcome
    }

    async fn follow(&self, pid: u32, first: &ChildOrders) -> Result<Option<ExitStatus>, String> {
        let mut told = None::<(StopMode, Instant)>;
        let mut reconfigs = first.reconfigs;
        let mut wishes = self.wish.clone();
        let watched = watch_process(pid);
        let mut is_stopping = false;
        wishes.mark_changed();
        loop {
            let exited = async { watched.as_ref()?.readable().await.ok() };
            tokio::select! {
                () = sleep(TICK) => {}
                Ok(()) = wishes.changed() => {}
                Some(()) = exited => {}
            }
            if let Some(status) = self.ask::<Option<i32>>(HelperRequest::Poll(self.name.clone())).await? {
                return Ok((!is_stopping).then(|| ExitStatus::from_raw(status)));
            }
            let wish = self.wish.borrow().clone();
            if std::mem::replace(&mut reconfigs, wish.reconfigs) != reconfigs {
                self.signal(Signal::SIGHUP).await?;
            }
            if wish.deadline.is_some_and(|(whose, deadline)| whose == pid && deadline < Instant::now()) {
                error!("{} has not been heard from within its NOT_RESPONDING_TIMEOUT, and is killed", self.name);
                self.signal(Signal::SIGKILL).await?;
            }
            let overdue = match told {
                Some((StopMode::Graceful, since)) if since.elapsed() > wish.settings.graceful_timeout => {
                    Some(StopMode::Fast)
                }
                Some((StopMode::Fast, since)) if since.elapsed() > wish.settings.fast_timeout => Some(StopMode::Kill),
                _ => None,
            };
            let manner = wish.off.or((wish.restarts != first.restarts).then_some(wish.restarts.1)).max(overdue);
            if let Some(manner) = manner.filter(|manner| told.is_none_or(|(earlier, _)| *manner > earlier)) {
                is_stopping = true;
                if self.tell_to_stop(manner, &wish.settings).await? {
                    told = Some((manner, Instant::now()));
                }
            }
        }
    }

    /// False if it could not be told, as while it is still starting.
    async fn tell_to_stop(&self, manner: StopMode, settings: &ChildSettings) -> Result<bool, String> {
        let signal = match manner {
            // No signal says "let the jobs finish". If the command fails, the jobs must still not be killed.
            StopMode::Peaceful if settings.has_jobs => {
                let sent = self.ask_for_peaceful_stop(settings).await;
                let failed = |why: &_| error!("{} cannot be stopped peacefully yet, and runs on: {why:#}", self.name);
                return Ok(sent.inspect_err(failed).is_ok());
            }
            StopMode::Peaceful | StopMode::Graceful => Signal::SIGTERM,
            StopMode::Fast => Signal::SIGQUIT,
            StopMode::Kill => Signal::SIGKILL,
        };
        self.signal(signal).await.map(|()| true)
    }

    async fn ask_for_peaceful_stop(&self, settings: &ChildSettings) -> anyhow::Result<()> {
        let master = &self.household.master;
        let text = settings.address_file.as_ref().and_then(|file| std::fs::read_to_string(file).ok());
        let from_file = text.and_then(|text| Address::parse(text.lines().next()?).ok());
        let own = master.direct_address();
        let by_name = own.sock().and(settings.place.sock.as_deref()).map(|sock| own.clone().with("sock", sock));
        let address = from_file.or(by_name).context("its address is not known; give it an address file")?;
        master.dial(&address, Command::DC_OFF_PEACEFUL, None).await?;
        Ok(())
    }

    fn note(&self, process: Option<ChildProcess>) {
        self.process.send_replace(process);
        let _ = self.household.orders.send(MasterOrder::Changed(self.name.clone()));
    }

    async fn signal(&self, signal: Signal) -> Result<(), String> {
        self.ask(HelperRequest::Signal { name: self.name.clone(), signal: signal as i32 }).await
    }

    async fn ask<T: DeserializeOwned + Send + 'static>(&self, request: HelperRequest) -> Result<T, String> {
        let keeper = self.household.keeper.clone();
        tokio::task::spawn_blocking(move || keeper.ask(&request)).await.map_err(|error| error.to_string())?
    }
}
