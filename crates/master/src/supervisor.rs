//! Brings what is running into line with the config, and with what administrators have asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use eyrie_config::ConfigSource;
use eyrie_daemon::{AdminRequest, ClaimId, Inheritance};
use eyrie_web::WebServer;
use nix::unistd::Uid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use super::child_daemon::{ChildDaemon, ChildEnv};
use super::daemon_list::{COLLECTOR, MASTER};
use super::master_daemon::{MasterOrder, StopMode};
use super::plan::{DaemonSpec, MasterPlan, ProcessRole, RoleSettings};
use super::ports::OpenPorts;
use super::process::WARNING_SIGNALS;
use super::root_helper::RootHelper;
use super::running::RunningDaemons;
use super::saved_state::SavedState;

const RETRY_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct SupervisorOptions {
    pub(super) part: ProcessRole,
    /// A config file to read instead of `CONDOR_CONFIG`. Its folder is the user's own, so root is not given up.
    pub(super) own_config: Option<PathBuf>,
    /// It is asked each time that the config is read.
    pub(super) source: Box<dyn FnMut() -> ConfigSource>,
    pub(super) inheritance: Option<Inheritance>,
}

impl SupervisorOptions {
    pub(super) fn new(part: ProcessRole, source: ConfigSource) -> Self {
        Self { part, own_config: None, source: Box::new(move || source.clone()), inheritance: None }
    }

    pub(super) fn own(part: ProcessRole, config: PathBuf) -> Self {
        Self { own_config: Some(config.clone()), ..Self::new(part, ConfigSource::file(config)) }
    }
}

pub(super) struct Supervisor {
    part: ProcessRole,
    own_config: Option<PathBuf>,
    source: Box<dyn FnMut() -> ConfigSource>,
    pub(super) cast: RunningDaemons,
    /// With the collector whose pool it shows.
    web: Option<(WebServer, String)>,
    stock: BTreeMap<String, ChildDaemon>,
    /// Those that have been turned off, or that wait for their controller to turn them on.
    held: BTreeSet<String>,
    /// Those that could not start, and for which another try is due.
    retrying: BTreeSet<String>,
    /// Every entry that has been in `DAEMON_LIST`, and whether it still is.
    listed: BTreeMap<String, bool>,
    keeper: Option<RootHelper>,
    family: Option<String>,
    cookie: Arc<str>,
    is_leaving: bool,
    has_retired: bool,
    control: mpsc::Receiver<AdminRequest>,
    orders: (mpsc::UnboundedSender<MasterOrder>, mpsc::UnboundedReceiver<MasterOrder>),
}

impl Supervisor {
    pub(super) async fn start(
        SupervisorOptions { part, own_config, mut source, inheritance }: SupervisorOptions,
    ) -> anyhow::Result<Self> {
        let orders = mpsc::unbounded_channel();
        forward_signals(&orders.0, &part)?;
        let plan = read_plan(source(), &part).await?;
        crate::log::set_format(plan.process.logs_json);
        let (parent, sockets) = inheritance.map(|inherited| (inherited.parent, inherited.sockets)).unzip();
        let cookie: Arc<str> = eyrie_security::shared_port_cookie()?.into();
        plan.process.prepare()?;
        let ports = OpenPorts::bind(&plan, cookie.clone(), sockets)?;
        let web = reopen(None, &plan)?;
        let keeper = use_root(&plan, own_config.is_none())?;

        let family = (plan.process.has_family && parent.is_none()).then(eyrie_security::found_family).transpose()?;
        let inherited = parent.as_ref().and_then(|parent| parent.family.clone()).filter(|_| plan.process.has_family);
        let (sender, control) = mpsc::channel(16);
        open_logs(&plan);
        // On a thread that takes updates, whose allocator can then reuse the memory of the ads that they replace.
        let (state, plan) =
            tokio::spawn(async move { (SavedState::restore(&plan.state, &plan.members), plan) }).await?;
        tokio::spawn(state.clone().keep_saving());
        let claim = family.as_deref().and_then(ClaimId::parse).or(inherited);
        let cast = RunningDaemons::new(ports, state, claim, sender, orders.0.clone());
        let (stock, held, listed, is_leaving, has_retired) = Default::default();
        let mut supervisor = Self {
            part,
            own_config,
            source,
            cast,
            web,
            stock,
            held,
            retrying: BTreeSet::new(),
            listed,
            keeper,
            family,
            cookie,
            is_leaving,
            has_retired,
            control,
            orders,
        };
        supervisor.apply(plan, false).await?;
        if let Some((parent, running)) = parent.zip(supervisor.cast.running().first()) {
            let has_stock_master = matches!(supervisor.part, ProcessRole::Child { has_stock_master: true, .. });
            super::under_master::attend(parent, has_stock_master, &running.daemon, supervisor.orders.0.clone())?;
        }
        Ok(supervisor)
    }

    pub(super) fn web_address(&self) -> Option<SocketAddr> {
        self.web.as_ref().map(|(web, _)| web.address())
    }

    /// True if its daemon asks not to be started again.
    pub(super) async fn run(mut self) -> bool {
        // Eyrie's own daemons go last, so that the stock ones can still withdraw their ads.
        while !self.is_leaving || self.stock.values().any(|stock| stock.process().is_some()) {
            let order = tokio::select! {
                Some(order) = self.orders.1.recv() => order,
                Some(control) = self.control.recv() => match control {
                    AdminRequest::Reconfigure => MasterOrder::Reconfigure,
                    AdminRequest::Retire => {
                        self.has_retired = true;
                        MasterOrder::Exit(StopMode::Graceful)
                    }
                    AdminRequest::Exit(_) if self.cast.find(MASTER).is_none() => MasterOrder::Exit(StopMode::Graceful),
                    // A master starts a daemon again when it exits.
                    AdminRequest::Exit(name) => MasterOrder::Restart(Some(name), StopMode::Graceful),
                },
            };
            if let Err(why) = self.obey(order).await {
                error!("{why:#}");
            }
            self.introduce();
        }
        self.web = None;
        self.cast.stop(|_| true).await;
        // The port is held meanwhile, so that no successor starts from the older file.
        self.cast.state.save(true).await;
        self.cast.ports.close().await;
        self.has_retired
    }

    async fn obey(&mut self, order: MasterOrder) -> anyhow::Result<()> {
        match order {
            MasterOrder::Exit(manner) if !self.cast.send_jobs_away(manner) => {
                info!("Eyrie stops once its jobs have left")
            }
            MasterOrder::Exit(manner) => {
                info!("Eyrie is stopping");
                self.is_leaving = true;
                self.stock.values().for_each(|stock| stock.turn_off(manner));
            }
            MasterOrder::Alive(pid, within) => self.stock.values().for_each(|stock| stock.expect_news(pid, within)),
            MasterOrder::Changed(name) if self.stock.get(&name).is_some_and(|stock| stock.process().is_none()) => {
                // Two negotiators must never run at once, so what HAD turned on stops when HAD does.
                let controlled: Vec<_> =
                    self.controllers().filter(|(_, by)| *by == name).map(|(name, _)| name).collect();
                self.turn_off(controlled, StopMode::Fast).await;
                if !self.is_any_held_running() {
                    self.cast.stop(|name| self.held.contains(name)).await;
                }
            }
            MasterOrder::Changed(_) => {}
            MasterOrder::Off(wanted, manner) => self.turn_off(self.meant(wanted)?, manner).await,
            _ if self.is_leaving => {}
            MasterOrder::Reconfigure => {
                let plan = self.plan().await?;
                self.apply(plan, true).await?;
                info!("the new config is in force");
            }
            MasterOrder::Retry(name) => {
                self.retrying.remove(&name);
                let is_wanted = self.listed.get(&name) == Some(&true) && !self.held.contains(&name);
                if is_wanted && self.cast.find(&name).is_none() {
                    let plan = self.plan().await.inspect_err(|_| self.retry_later(&name))?;
                    if let Some(member) = plan.members.into_iter().find(|member| member.name == name) {
                        self.apply_member(member).await?;
                    }
                }
            }
            MasterOrder::On(wanted) => {
                let plan = self.plan().await?;
                let is_for_all = wanted.is_none();
                let has_controller =
                    |name: &String| plan.controllers().any(|(controlled, by)| controlled == name && by.is_some());
                for name in self.meant(wanted)?.iter().filter(|name| !(is_for_all && has_controller(name))) {
                    self.held.remove(name);
                }
                self.apply(plan, false).await?;
            }
            MasterOrder::Restart(wanted, manner) => {
                let plan = self.plan().await?;
                let names = self.meant(wanted)?;
                names.iter().filter_map(|name| self.stock.get(name)).for_each(|stock| stock.restart(manner));
                self.cast.stop(|name| names.iter().any(|meant| meant == name)).await;
                self.apply(plan, false).await?;
            }
        }
        Ok(())
    }

    async fn plan(&mut self) -> anyhow::Result<MasterPlan> {
        read_plan((self.source)(), &self.part).await.context("the config in force stays, since the new one is bad")
    }

    /// The one that was named, or else all but the master.
    fn meant(&self, wanted: Option<String>) -> anyhow::Result<Vec<String>> {
        let listed =
            self.listed.iter().filter(|(name, is_listed)| **is_listed && *name != MASTER).map(|(name, _)| name.clone());
        let names: Vec<_> = listed.filter(|name| wanted.as_ref().is_none_or(|wanted| wanted == name)).collect();
        anyhow::ensure!(wanted.is_none() || !names.is_empty(), "{} is not in DAEMON_LIST", wanted.unwrap_or_default());
        Ok(names)
    }

    async fn turn_off(&mut self, names: Vec<String>, manner: StopMode) {
        names.iter().filter_map(|name| self.stock.get(name)).for_each(|stock| stock.turn_off(manner));
        self.held.extend(names.iter().cloned());
        // Jobs that may finish still need the collector and its broker.
        if manner != StopMode::Peaceful || !self.is_any_held_running() {
            self.cast.stop(|name| names.iter().any(|meant| meant == name)).await;
        }
    }

    /// Whether a daemon in another process has been turned off, and has yet to exit.
    fn is_any_held_running(&self) -> bool {
        self.stock.iter().any(|(name, stock)| self.held.contains(name) && stock.process().is_some())
    }

    /// One daemon's failing to start does not keep the others from their new settings.
    async fn apply(&mut self, plan: MasterPlan, is_reconfig: bool) -> anyhow::Result<()> {
        plan.process.prepare()?;
        self.cast.state.reconfigure(plan.state.clone());
        open_logs(&plan);
        plan.remarks().for_each(|remark| warn!("{remark}"));
        let mut outcome = reopen(self.web.take(), &plan).map(|web| self.web = web);
        if (&plan.network, &plan.shared) != (&self.cast.ports.network, &self.cast.ports.shared) {
            warn!("the new addresses and shared port take effect when Eyrie is started again");
        }
        self.listed.values_mut().for_each(|is_listed| *is_listed = false);
        for (name, controller) in plan.controllers() {
            if self.listed.insert(name.clone(), true).is_none() && controller.is_some() {
                self.held.insert(name.clone());
            }
        }
        self.cast.stop(|name| plan.members.iter().all(|member| member.name != name)).await;
        let unlisted = self.stock.iter().filter(|(name, _)| plan.stock.iter().all(|settings| settings.name != **name));
        unlisted.for_each(|(_, stock)| stock.turn_off(StopMode::Graceful));

        for member in plan.members {
            if !self.held.contains(&member.name) {
                outcome = outcome.and(self.apply_member(member).await);
            }
        }
        self.introduce();
        self.cast.ports.let_peers_in();
        for settings in plan.stock {
            let name = settings.name.clone();
            match self.stock.get(&name) {
                Some(stock) if is_reconfig => stock.reconfigure(settings),
                Some(_) => {}
                None => {
                    let stock = ChildDaemon::watch(settings, self.household()?);
                    self.stock.insert(name.clone(), stock);
                }
            }
            self.stock.get(&name).filter(|_| !self.held.contains(&name)).inspect(|stock| stock.turn_on());
        }
        outcome
    }

    /// Under a master, a negotiator that cannot start costs only matching, as it would in a process of its own.
    async fn apply_member(&mut self, member: DaemonSpec) -> anyhow::Result<()> {
        let is_dispensable = matches!((&self.part, &member.role), (ProcessRole::Master, RoleSettings::Negotiator(_)));
        let name = member.name.clone();
        match self.cast.apply(member).await {
            Err(why) if is_dispensable => {
                error!(log = name, "{why:#}. No job is matched meanwhile. Next try in {} s", RETRY_PAUSE.as_secs());
                self.retry_later(&name);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn retry_later(&mut self, name: &str) {
        if self.retrying.insert(name.into()) {
            let order = MasterOrder::Retry(name.into());
            let orders = self.orders.0.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RETRY_PAUSE).await;
                orders.send(order)
            });
        }
    }

    fn household(&mut self) -> anyhow::Result<Arc<ChildEnv>> {
        let keeper = match self.keeper.clone() {
            Some(keeper) => keeper,
            None => self
                .keeper
                .insert(RootHelper::start(self.own_config.as_deref(), Vec::new()).context("cannot start the keeper")?)
                .clone(),
        };
        let master = self.cast.find(MASTER).context("only a master starts other daemons")?.daemon.clone();
        Ok(Arc::new(ChildEnv {
            keeper,
            master,
            family: self.family.clone(),
            cookie: self.cookie.clone(),
            orders: self.orders.0.clone(),
        }))
    }

    /// Each daemon that has a controller, and that one.
    fn controllers(&self) -> impl Iterator<Item = (String, String)> {
        let played =
            self.cast.running().iter().filter_map(|running| Some((running.name.clone(), running.controller.clone()?)));
        played.chain(self.stock.iter().filter_map(|(name, stock)| Some((name.clone(), stock.controller()?))))
    }

    fn introduce(&self) {
        self.cast
            .introduce(self.stock.iter().filter_map(|(name, stock)| Some((name.clone(), stock.process()?.started))));
        if let Some((web, collector)) = &self.web {
            web.show(self.cast.roles_around(collector).map(|roles| Arc::new(roles) as _));
        }
    }
}

async fn read_plan(source: ConfigSource, part: &ProcessRole) -> anyhow::Result<MasterPlan> {
    let part = part.clone();
    tokio::task::spawn_blocking(move || MasterPlan::read(&source, &part)).await?
}

/// The HTTP server that the plan asks for, which is the old one if its address stays.
fn reopen(old: Option<(WebServer, String)>, plan: &MasterPlan) -> anyhow::Result<Option<(WebServer, String)>> {
    let Some((settings, collector)) = plan.web.clone() else { return Ok(None) };
    let web = match old.filter(|(web, _)| web.listens_as(&settings)) {
        Some((web, _)) => web.with(settings),
        None => WebServer::start(settings)?,
    };
    Ok(Some((web, collector)))
}

fn open_logs(plan: &MasterPlan) {
    crate::log::set_format(plan.process.logs_json);
    let logs = plan.members.iter().filter_map(|member| Some((member.name.clone(), member.log.clone()?)));
    crate::log::configure(plan.process.verbose, logs.collect());
}

/// Does what needs root, and then gives it up if `may_drop`, leaving a keeper behind that still has it.
fn use_root(plan: &MasterPlan, may_drop: bool) -> anyhow::Result<Option<RootHelper>> {
    let collector = plan
        .members
        .iter()
        .find(|member| member.name == COLLECTOR && matches!(member.role, RoleSettings::Collector(..)));
    collector
        .into_iter()
        .flat_map(|member| member.daemon.security.create_missing_credentials())
        .for_each(|line| info!("{line}"));
    if !may_drop || !Uid::current().is_root() {
        return Ok(None);
    }
    let Some(account) = plan.process.account else {
        if !plan.process.is_account_chosen {
            warn!("Eyrie stays root, since there is no user named condor; add one, or set CONDOR_IDS");
        }
        return Ok(None);
    };
    if plan.members.iter().any(DaemonSpec::acts_for_users) {
        eyrie_security::use_vault(Box::new(crate::root_keys::RootKeyReader));
        return super::process::set_root_aside(account).map(|()| None);
    }
    let permitted: BTreeSet<_> = plan.members.iter().flat_map(|member| member.daemon.security.vault_paths()).collect();
    let keeper = RootHelper::start(None, permitted.into_iter().collect()).context("cannot start the keeper")?;
    eyrie_security::use_vault(Box::new(keeper.clone()));
    super::process::give_up_root(account)?;
    Ok(Some(keeper))
}

fn forward_signals(orders: &mpsc::UnboundedSender<MasterOrder>, part: &ProcessRole) -> anyhow::Result<()> {
    let is_glidein = matches!(part, ProcessRole::Glidein);
    let warnings = WARNING_SIGNALS.map(|kind| (kind, is_glidein.then_some(MasterOrder::Exit(StopMode::Graceful))));
    let usual = [
        // A glidein has no file to read again, and would only move to other brokers.
        (SignalKind::hangup(), (!is_glidein).then_some(MasterOrder::Reconfigure)),
        (SignalKind::terminate(), Some(MasterOrder::Exit(StopMode::Graceful))),
        (SignalKind::interrupt(), Some(MasterOrder::Exit(StopMode::Fast))),
        (SignalKind::quit(), Some(MasterOrder::Exit(StopMode::Fast))),
    ];
    for (kind, order) in usual.into_iter().chain(warnings) {
        // One that gives no order is still caught, so that it does not kill the process.
        let mut signals = signal(kind)?;
        let orders = orders.clone();
        if let Some(order) = order {
            tokio::spawn(async move { while signals.recv().await.is_some() && orders.send(order.clone()).is_ok() {} });
        }
    }
    Ok(())
}
