//! The task that runs one child: it starts the process, restarts it with back-off, and stops it when it is told to.

use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_wire::Command;
use nix::sys::signal::Signal;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::goal::{ChildGoal, ChildPhase};
use super::settings::ChildSettings;
use crate::order::{MasterOrder, OrderSender, StopMode, WhichDaemons};
use crate::readiness::DaemonInstance;
use crate::root_helper::{ChildInheritance, RootHelper, RootHelperError};

/// The exit status with which a daemon asks not to be started again.
pub(crate) const EXIT_NO_RESTART: u8 = 99;
/// How often deadlines are looked at. An exit or an order is noticed at once.
const DEADLINE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// What is the same for all the children of a master.
pub(crate) struct ChildEnv {
    pub(crate) root_helper: RootHelper,
    pub(crate) master: Arc<Daemon>,
    /// The claim id of the family session, in which a master's daemons trust each other.
    pub(crate) family_session: Option<String>,
    pub(crate) shared_port_cookie: Arc<str>,
    pub(crate) orders: OrderSender,
}

pub(super) struct ChildWatcher {
    env: Arc<ChildEnv>,
    name: String,
    goal: watch::Receiver<ChildGoal>,
    phase: watch::Sender<ChildPhase>,
}

/// How a child's process ended.
enum ChildExit {
    AsTold,
    ByItself(ExitStatus),
}

/// The latest way in which a process has been told to stop.
#[derive(Clone, Copy)]
struct StopInProgress {
    mode: StopMode,
    since: Instant,
}

impl ChildWatcher {
    pub(super) fn new(env: Arc<ChildEnv>, goal: watch::Receiver<ChildGoal>, phase: watch::Sender<ChildPhase>) -> Self {
        let name = goal.borrow().settings.name.clone();
        Self { env, name, goal, phase }
    }

    /// Runs until the supervisor drops the child.
    pub(super) async fn run(mut self) {
        let name = self.name.clone();
        let mut failures = 0;
        while let Some(goal_at_start) = self.wait_for_goal(|goal| goal.off.is_none()).await {
            let started = Instant::now();
            let exit = self.run_once(&goal_at_start).await;
            let goal = self.goal.borrow().clone();
            if started.elapsed() > goal.settings.backoff.recovery {
                failures = 0;
            }
            let pause = goal.settings.backoff.pause(failures);
            match exit {
                Ok(ChildExit::AsTold) => {
                    info!("{name} has stopped");
                    self.set_phase(ChildPhase::Stopped);
                    continue;
                }
                Ok(ChildExit::ByItself(status)) if status.code() == Some(EXIT_NO_RESTART.into()) => {
                    info!("{name} has exited, and asks not to be started again");
                    self.set_phase(ChildPhase::Stopped);
                    self.env.orders.send(MasterOrder::TurnOff(WhichDaemons::Named(name.clone()), StopMode::Fast));
                    self.wait_for_goal(|goal| goal.off.is_some()).await;
                    continue;
                }
                Ok(ChildExit::ByItself(status)) => {
                    warn!("{name} ended ({status}); its own log may say why. Next try in {} s", pause.as_secs());
                }
                Err(why) => error!("{name}: {why}. Next try in {} s", pause.as_secs()),
            }
            self.set_phase(ChildPhase::Failed);
            // An administrator who turns it off or restarts it does not want to wait.
            let ordered = self.wait_for_goal(|latest| latest.stop_mode_since(&goal).is_some());
            failures = match tokio::time::timeout(pause, ordered).await {
                Ok(_) => 0,
                Err(_elapsed) => failures.saturating_add(1),
            };
        }
    }

    /// Gives `None` once the supervisor has dropped the child.
    async fn wait_for_goal(&mut self, is_awaited: impl FnMut(&ChildGoal) -> bool) -> Option<ChildGoal> {
        Some(self.goal.wait_for(is_awaited).await.ok()?.clone())
    }

    async fn run_once(&self, goal_at_start: &ChildGoal) -> Result<ChildExit, RootHelperError> {
        let inheritance = ChildInheritance {
            condor_inherit: format!("{} {} 0 0", std::process::id(), self.env.master.direct_address()),
            family_session: self.env.family_session.clone(),
            shared_port_cookie: self.env.shared_port_cookie.to_string(),
        };
        self.phase.send_replace(ChildPhase::Spawning);
        let pid = self.env.root_helper.start_child(&self.name, inheritance).await?;
        info!("{} has started, as process {pid}", self.name);
        self.set_phase(ChildPhase::Running(DaemonInstance { pid, start_time: eyrie_host::now() }));
        self.follow(pid, goal_at_start).await
    }

    /// Passes the supervisor's wishes on to the process, until that ends.
    async fn follow(&self, pid: u32, goal_at_start: &ChildGoal) -> Result<ChildExit, RootHelperError> {
        let exit_notice = exit_notice(pid);
        let mut goals = self.goal.clone();
        let mut reconfigs_passed_on = goal_at_start.reconfigs;
        let mut is_meant_to_stop = false;
        let mut stop = None::<StopInProgress>;
        goals.mark_changed();
        loop {
            tokio::select! {
                () = tokio::time::sleep(DEADLINE_CHECK_INTERVAL) => {}
                Ok(()) = goals.changed() => {}
                Some(()) = async { exit_notice.as_ref()?.readable().await.ok() } => {}
            }
            if let Some(status) = self.env.root_helper.reap_child(&self.name).await? {
                return Ok(if is_meant_to_stop { ChildExit::AsTold } else { ChildExit::ByItself(status) });
            }
            let goal = self.goal.borrow().clone();
            if goal.reconfigs != reconfigs_passed_on {
                reconfigs_passed_on = goal.reconfigs;
                self.signal(Signal::SIGHUP).await?;
            }
            if goal.hung_after.is_some_and(|(promiser, deadline)| promiser == pid && deadline < Instant::now()) {
                error!("{} has not been heard from within its NOT_RESPONDING_TIMEOUT, and is killed", self.name);
                self.signal(Signal::SIGKILL).await?;
            }
            let escalation = stop.and_then(|stop| stop.escalation(&goal.settings));
            if let Some(mode) = goal.stop_mode_since(goal_at_start).max(escalation)
                && stop.is_none_or(|earlier| mode > earlier.mode)
            {
                is_meant_to_stop = true;
                if self.tell_to_stop(mode, &goal.settings).await? {
                    stop = Some(StopInProgress { mode, since: Instant::now() });
                }
            }
        }
    }

    /// Gives false if the child could not be told, as while it is still starting.
    async fn tell_to_stop(&self, mode: StopMode, settings: &ChildSettings) -> Result<bool, RootHelperError> {
        let signal = match mode {
            // No signal says "let the jobs finish". If the command fails, the jobs must still not be killed.
            StopMode::Peaceful if settings.has_jobs => {
                let sent = self.send_peaceful_off(settings).await;
                if let Err(why) = &sent {
                    error!("{} cannot be stopped peacefully yet, and runs on: {why:#}", self.name);
                }
                return Ok(sent.is_ok());
            }
            StopMode::Peaceful | StopMode::Graceful => Signal::SIGTERM,
            StopMode::Fast => Signal::SIGQUIT,
            StopMode::Kill => Signal::SIGKILL,
        };
        self.signal(signal).await?;
        Ok(true)
    }

    async fn send_peaceful_off(&self, settings: &ChildSettings) -> anyhow::Result<()> {
        let locator = settings.locator(&self.env.master.direct_address());
        let address = eyrie_host::spawn_blocking(move || locator.address()).await?;
        let address = address.context("its address is not known; give it an address file")?;
        self.env.master.dial(&address, Command::DC_OFF_PEACEFUL, None).await?;
        Ok(())
    }

    async fn signal(&self, signal: Signal) -> Result<(), RootHelperError> {
        self.env.root_helper.signal_child(&self.name, signal).await
    }

    fn set_phase(&self, phase: ChildPhase) {
        self.phase.send_replace(phase);
        self.env.orders.send(MasterOrder::ChildChanged(self.name.clone()));
    }
}

impl StopInProgress {
    /// The harsher way to stop, once this one has had its time.
    fn escalation(self, settings: &ChildSettings) -> Option<StopMode> {
        match self.mode {
            StopMode::Graceful if self.since.elapsed() > settings.graceful_timeout => Some(StopMode::Fast),
            StopMode::Fast if self.since.elapsed() > settings.fast_timeout => Some(StopMode::Kill),
            _ => None,
        }
    }
}

/// A descriptor that becomes readable when the process exits. An old kernel has none.
fn exit_notice(pid: u32) -> Option<pipe::Receiver> {
    let pidfd = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
    pipe::Receiver::from_owned_fd_unchecked(pidfd).ok()
}
