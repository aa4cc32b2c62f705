//! Brings what is running into line with the config, and with what administrators have asked for.
//!
//! The supervisor carries out one order at a time, so nothing here needs a lock.

mod start;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use eyrie_daemon::AdminRequest;
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use crate::child_daemon::{ChildDaemon, ChildEnv, ChildSettings};
use crate::daemon_list::{MASTER, SHARED_PORT};
use crate::dashboard::DashboardServer;
use crate::instance_lock::InstanceLock;
use crate::order::{MasterOrder, OrderSender, StopMode, WhichDaemons};
use crate::plan::{DaemonSpec, MasterPlan, ProcessRole, RoleSettings};
use crate::readiness::{DaemonState, DaemonStatus};
use crate::root_helper::RootHelper;
use crate::running::RunningDaemons;
use crate::saved_state::SaveKind;
pub(crate) use start::SupervisorOptions;

/// How long a negotiator that could not start waits for its next try.
const START_RETRY_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Supervisor {
    options: SupervisorOptions,
    pub(crate) in_process: RunningDaemons,
    /// Every child that has been in `DAEMON_LIST`, by its name there.
    children: BTreeMap<String, ChildDaemon>,
    dashboard: DashboardServer,
    names: DaemonNames,
    /// A process that is not root starts this only with its first child.
    root_helper: Option<RootHelper>,
    family_session: Option<String>,
    shared_port_cookie: Arc<str>,
    /// Whether it has been told to exit, and only waits for its children.
    is_exiting: bool,
    admin_requests: mpsc::Receiver<AdminRequest>,
    order_sender: OrderSender,
    orders: mpsc::UnboundedReceiver<MasterOrder>,
    _instance_lock: Option<InstanceLock>,
}

/// Which daemons are wanted, by their names in `DAEMON_LIST`.
#[derive(Default)]
struct DaemonNames {
    /// Those that the config in force can run.
    listed: BTreeSet<String>,
    /// Those that any config since the start could.
    ever_listed: BTreeSet<String>,
    /// Those that the config lists but keeps from starting, by a setting that Eyrie refuses.
    refused: BTreeSet<String>,
    /// Those that have been turned off, or that wait for their controller to turn them on.
    on_hold: BTreeSet<String>,
    /// Those that could not start, and for which another try is due.
    retrying: BTreeSet<String>,
}

/// Why the supervisor has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SupervisorExit {
    Stopped,
    /// Its startd has done its work, and asks not to be started again.
    Retired,
}

impl Supervisor {
    pub(crate) fn dashboard_address(&self) -> Option<SocketAddr> {
        self.dashboard.address()
    }

    /// Carries out orders until it is told to exit, and then stops every daemon.
    pub(crate) async fn run(mut self) -> SupervisorExit {
        let mut exit = SupervisorExit::Stopped;
        // The daemons of this process go last, so that the children can still withdraw their ads.
        while !self.is_exiting || self.children.values().any(ChildDaemon::is_running) {
            let order = tokio::select! {
                Some(order) = self.orders.recv() => order,
                Some(request) = self.admin_requests.recv() => {
                    if request == AdminRequest::Retire {
                        exit = SupervisorExit::Retired;
                    }
                    self.order_for(request)
                }
            };
            if let Err(why) = self.carry_out(order).await {
                error!("{why:#}");
            }
            self.announce_changes();
        }
        drop(self.dashboard);
        self.in_process.stop(|_| true).await;
        // The port is held meanwhile, so that no successor starts from the older file.
        self.in_process.saved_state.save(SaveKind::Last).await;
        self.in_process.ports.close().await;
        exit
    }

    /// What to do about a command that one of this process's daemons has got.
    fn order_for(&self, request: AdminRequest) -> MasterOrder {
        match request {
            AdminRequest::Reconfigure => MasterOrder::Reconfigure,
            // A master starts a daemon again when it exits.
            AdminRequest::Exit(name) if self.in_process.master().is_some() => {
                MasterOrder::Restart(WhichDaemons::Named(name), StopMode::Graceful)
            }
            AdminRequest::Exit(_) | AdminRequest::Retire => MasterOrder::Exit(StopMode::Graceful),
        }
    }

    async fn carry_out(&mut self, order: MasterOrder) -> anyhow::Result<()> {
        match order {
            MasterOrder::Exit(mode) => self.begin_exit(mode),
            MasterOrder::TurnOff(which, mode) => self.turn_off(&self.names.select(&which)?, mode).await,
            MasterOrder::ChildChanged(name) => self.child_changed(&name).await,
            MasterOrder::ChildAlive { pid, within } => {
                if let Some(child) = self.child_with_pid(pid).await {
                    child.note_alive(pid, within);
                }
            }
            MasterOrder::ChildReady { pid, state } => {
                if let Some(child) = self.child_with_pid(pid).await {
                    child.note_ready(pid, state);
                }
            }
            // The other orders would start daemons.
            _ if self.is_exiting => {}
            MasterOrder::Reconfigure => self.reconfigure().await?,
            MasterOrder::TurnOn(which) => self.turn_on(&which).await?,
            MasterOrder::Restart(which, mode) => self.restart(&which, mode).await?,
            MasterOrder::RetryStart(name) => self.retry_start(&name).await?,
        }
        Ok(())
    }

    fn begin_exit(&mut self, mode: StopMode) {
        if !self.in_process.send_jobs_away(mode) {
            info!("Eyrie stops once its jobs have left");
            return;
        }
        info!("Eyrie is stopping");
        self.is_exiting = true;
        for child in self.children.values_mut() {
            child.turn_off(mode);
        }
    }

    async fn turn_off(&mut self, names: &[String], mode: StopMode) {
        for name in names {
            if let Some(child) = self.children.get_mut(name) {
                child.turn_off(mode);
            }
            self.names.on_hold.insert(name.clone());
        }
        // Jobs that may finish still need the collector and its broker.
        if mode != StopMode::Peaceful || !self.is_any_held_child_running() {
            self.in_process.stop(|name| names.iter().any(|picked| picked == name)).await;
        }
    }

    async fn turn_on(&mut self, which: &WhichDaemons) -> anyhow::Result<()> {
        let plan = self.read_new_plan().await?;
        for name in self.names.select(which)? {
            // A daemon that has a controller waits for it, unless the order names that daemon.
            let has_controller = plan.controllers().any(|(other, controller)| other == name && controller.is_some());
            if !has_controller || matches!(which, WhichDaemons::Named(_)) {
                self.names.on_hold.remove(&name);
            }
        }
        self.apply(plan).await
    }

    async fn restart(&mut self, which: &WhichDaemons, mode: StopMode) -> anyhow::Result<()> {
        let plan = self.read_new_plan().await?;
        let names = self.names.select(which)?;
        for name in &names {
            if let Some(child) = self.children.get_mut(name) {
                child.restart(mode);
            }
        }
        self.in_process.stop(|name| names.iter().any(|picked| picked == name)).await;
        self.apply(plan).await
    }

    async fn reconfigure(&mut self) -> anyhow::Result<()> {
        let plan = self.read_new_plan().await?;
        for settings in &plan.children {
            if let Some(child) = self.children.get(&settings.name) {
                child.reconfigure(settings.clone());
            }
        }
        self.apply(plan).await?;
        info!("the new config is in force");
        Ok(())
    }

    async fn retry_start(&mut self, name: &str) -> anyhow::Result<()> {
        self.names.retrying.remove(name);
        let is_wanted = self.names.listed.contains(name) && !self.names.on_hold.contains(name);
        if !is_wanted || self.in_process.find(name).is_some() {
            return Ok(());
        }
        let plan = self.read_new_plan().await.inspect_err(|_| self.retry_later(name))?;
        match plan.in_process.into_iter().find(|spec| spec.name == name) {
            Some(spec) => self.apply_in_process(spec).await,
            None => Ok(()),
        }
    }

    async fn child_changed(&mut self, name: &str) {
        if self.children.get(name).is_none_or(ChildDaemon::is_running) {
            return;
        }
        // Two negotiators must never run at once, so what HAD turned on stops when HAD does.
        self.turn_off(&self.controlled_by(name), StopMode::Fast).await;
        // After a peaceful stop, the daemons of this process have been waiting for the last child.
        if !self.is_any_held_child_running() {
            self.in_process.stop(|name| self.names.on_hold.contains(name)).await;
        }
    }

    /// Starts, reconfigures and stops daemons until they are those of the plan.
    ///
    /// One daemon's failing to start does not keep the others from their new settings. The first error is returned.
    async fn apply(&mut self, plan: MasterPlan) -> anyhow::Result<()> {
        self.in_process.saved_state.reconfigure(plan.saved_state.clone());
        self.options.configure_log(&plan);
        for warning in plan.log_warnings() {
            warn!("{warning}");
        }
        let mut outcome = self.dashboard.apply(plan.web.clone());
        if !self.in_process.ports.suit(&plan) {
            warn!("the new addresses and shared port take effect when Eyrie is started again");
        }
        self.names.update(&plan);

        self.in_process.stop(|name| plan.in_process.iter().all(|spec| spec.name != name)).await;
        for (name, child) in &mut self.children {
            if plan.children.iter().all(|settings| settings.name != *name) {
                child.turn_off(StopMode::Graceful);
            }
        }
        for spec in plan.in_process {
            if !self.names.on_hold.contains(&spec.name) {
                outcome = outcome.and(self.apply_in_process(spec).await);
            }
        }
        if !plan.children.is_empty() {
            outcome = outcome.and(self.in_process.ports.open_shared_port());
        }
        self.in_process.connect_to_collectors();
        self.in_process.ports.let_peers_in();
        for settings in plan.children {
            self.apply_child(settings)?;
        }
        outcome
    }

    /// Under a master, a negotiator that cannot start costs only matching, as it would in a process of its own.
    async fn apply_in_process(&mut self, spec: DaemonSpec) -> anyhow::Result<()> {
        let is_dispensable =
            matches!((&self.options.role, &spec.role), (ProcessRole::Master, RoleSettings::Negotiator(_)));
        let name = spec.name.clone();
        match self.in_process.apply(spec).await {
            Err(why) if is_dispensable => {
                let pause = START_RETRY_PAUSE.as_secs();
                error!(log = name, "{why:#}. No job is matched meanwhile. Next try in {pause} s");
                self.retry_later(&name);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn apply_child(&mut self, settings: ChildSettings) -> anyhow::Result<()> {
        let name = settings.name.clone();
        if !self.children.contains_key(&name) {
            let child = ChildDaemon::new(settings, self.child_env()?);
            self.children.insert(name.clone(), child);
        }
        if !self.names.on_hold.contains(&name) {
            self.children[&name].turn_on();
        }
        Ok(())
    }

    fn child_env(&mut self) -> anyhow::Result<Arc<ChildEnv>> {
        let root_helper = match &self.root_helper {
            Some(helper) => helper.clone(),
            None => self.root_helper.insert(self.options.start_root_helper(Vec::new())?).clone(),
        };
        Ok(Arc::new(ChildEnv {
            root_helper,
            master: self.in_process.find(MASTER).context("only a master starts other daemons")?.daemon.clone(),
            family_session: self.family_session.clone(),
            shared_port_cookie: self.shared_port_cookie.clone(),
            orders: self.order_sender.clone(),
        }))
    }

    /// Reads the config again, and makes the folders that it names.
    async fn read_new_plan(&mut self) -> anyhow::Result<MasterPlan> {
        let plan = self.options.read_plan().await.context("the config in force stays, since the new one is bad")?;
        plan.process.prepare()?;
        Ok(plan)
    }

    fn retry_later(&mut self, name: &str) {
        if self.names.retrying.insert(name.into()) {
            self.order_sender.send_after(START_RETRY_PAUSE, MasterOrder::RetryStart(name.into()));
        }
    }

    async fn child_with_pid(&mut self, pid: u32) -> Option<&mut ChildDaemon> {
        for child in self.children.values_mut() {
            if child.has_pid(pid).await {
                return Some(child);
            }
        }
        None
    }

    /// Whether a child has been turned off, and has yet to exit.
    fn is_any_held_child_running(&self) -> bool {
        self.children.iter().any(|(name, child)| self.names.on_hold.contains(name) && child.is_running())
    }

    fn controlled_by(&self, controller: &str) -> Vec<String> {
        let in_process = self.in_process.all().iter().map(|running| (&running.name, running.controller.clone()));
        let children = self.children.iter().map(|(name, child)| (name, child.controller()));
        let controlled = in_process.chain(children).filter(|(_, other)| other.as_deref() == Some(controller));
        controlled.map(|(name, _)| name.clone()).collect()
    }

    /// Tells the daemons, the master's ad and the dashboard what is running now.
    fn announce_changes(&self) {
        self.in_process.connect_to_collectors();
        if let Some(master) = self.in_process.master() {
            master.set_statuses(self.statuses());
        }
        self.dashboard.show(|collector| self.in_process.dashboard_roles(collector));
    }

    fn statuses(&self) -> Vec<DaemonStatus> {
        let mut statuses = Vec::from_iter(self.in_process.all().iter().map(|running| running.status()));
        if let Some(master) = self.in_process.find(MASTER)
            && self.in_process.ports.has_shared_port()
        {
            statuses.push(DaemonStatus { name: SHARED_PORT.into(), ..master.status() });
        }
        for (name, child) in &self.children {
            if child.is_running() || self.names.listed.contains(name) && self.in_process.find(name).is_none() {
                statuses.push(child.status());
            }
        }
        for name in self.names.listed.union(&self.names.refused) {
            if statuses.iter().all(|status| status.name != *name) {
                let state = if self.names.on_hold.contains(name) { DaemonState::Hold } else { DaemonState::Dead };
                statuses.push(DaemonStatus::not_running(name, state));
            }
        }
        statuses
    }
}

impl DaemonNames {
    fn update(&mut self, plan: &MasterPlan) {
        self.listed.clear();
        for (name, controller) in plan.controllers() {
            self.listed.insert(name.into());
            let is_new = self.ever_listed.insert(name.into());
            if is_new && controller.is_some() {
                self.on_hold.insert(name.into());
            }
        }
        self.refused = plan.refused.iter().map(|(name, _)| name.clone()).collect();
    }

    fn select(&self, which: &WhichDaemons) -> anyhow::Result<Vec<String>> {
        match which {
            WhichDaemons::AllButMaster => Ok(self.listed.iter().filter(|name| *name != MASTER).cloned().collect()),
            WhichDaemons::Named(name) => {
                ensure!(self.listed.contains(name) && name != MASTER, "{name} is not in DAEMON_LIST");
                Ok(vec![name.clone()])
            }
        }
    }
}
