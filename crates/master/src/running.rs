//! The daemons that run in this process. This is the one place where roles are wired together.

use std::sync::Arc;

use anyhow::Context;
use eyrie_broker::Broker;
use eyrie_collector::Collector;
use eyrie_config::Config;
use eyrie_daemon::{AdminRequest, ClaimId, Daemon};
use eyrie_negotiator::Negotiator;
use eyrie_schedd::{Schedd, ScheddShutdown};
use eyrie_startd::{ShutdownMode, Startd};
use eyrie_store::AdStore;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::address_file::AddressFile;
use crate::daemon_list::MASTER;
use crate::dashboard::DashboardRoles;
use crate::endpoint::Endpoint;
use crate::master_daemon::MasterDaemon;
use crate::order::{OrderSender, StopMode};
use crate::plan::{DaemonSpec, RoleSettings};
use crate::ports::{DaemonPort, OpenPorts};
use crate::readiness::{DaemonInstance, DaemonLocator, DaemonState, DaemonStatus};
use crate::saved_state::SavedState;

pub(crate) struct RunningDaemons {
    pub(crate) ports: OpenPorts,
    pub(crate) saved_state: Arc<SavedState>,
    /// In the order in which they started.
    daemons: Vec<RunningDaemon>,
    family_session: Option<ClaimId>,
    admin_requests: mpsc::Sender<AdminRequest>,
    orders: OrderSender,
}

pub(crate) struct RunningDaemon {
    /// Its name in `DAEMON_LIST`.
    pub(crate) name: String,
    pub(crate) controller: Option<String>,
    pub(crate) daemon: Arc<Daemon>,
    config: Config,
    endpoint: Endpoint,
    /// The collector of this process that it reports to; for a collector, the one that it is a view of.
    local_collector: Option<String>,
    role: RunningRole,
    _address_files: Vec<AddressFile>,
}

enum RunningRole {
    Master(Arc<MasterDaemon>),
    Collector(Arc<Collector>, Arc<Broker>),
    Negotiator(Arc<Negotiator>),
    Schedd(Arc<Schedd>),
    Startd(Arc<Startd>),
}

impl RunningDaemons {
    pub(crate) fn new(
        ports: OpenPorts,
        saved_state: Arc<SavedState>,
        family_session: Option<ClaimId>,
        admin_requests: mpsc::Sender<AdminRequest>,
        orders: OrderSender,
    ) -> Self {
        Self { ports, saved_state, daemons: Vec::new(), family_session, admin_requests, orders }
    }

    pub(crate) fn all(&self) -> &[RunningDaemon] {
        &self.daemons
    }

    pub(crate) fn find(&self, name: &str) -> Option<&RunningDaemon> {
        self.daemons.iter().find(|running| running.name == name)
    }

    pub(crate) fn master(&self) -> Option<&MasterDaemon> {
        match &self.find(MASTER)?.role {
            RunningRole::Master(master) => Some(master),
            _ => None,
        }
    }

    /// Starts the daemon, or gives it its new settings.
    pub(crate) async fn apply(&mut self, spec: DaemonSpec) -> anyhow::Result<()> {
        let name = spec.name.clone();
        // A view belongs to its parent's store, so it cannot change parents while it runs.
        if self
            .find(&name)
            .is_some_and(|running| running.is_collector() && running.local_collector != spec.local_collector)
        {
            self.stop(|other| other == name).await;
        }
        match self.daemons.iter_mut().find(|running| running.name == name) {
            Some(running) => running.reconfigure(spec),
            None => self.start(spec).await.with_context(|| format!("{name} cannot start"))?,
        }
        Ok(())
    }

    /// Tells a schedd or a startd to wind down, and gives false while it still has jobs to wait for. It then asks to
    /// exit when they have left.
    pub(crate) fn send_jobs_away(&self, mode: StopMode) -> bool {
        let (for_startd, for_schedd) = match mode {
            StopMode::Peaceful => (ShutdownMode::Peaceful, ScheddShutdown::Peaceful),
            StopMode::Graceful => (ShutdownMode::Graceful, ScheddShutdown::Graceful),
            StopMode::Fast | StopMode::Kill => (ShutdownMode::Fast, ScheddShutdown::Fast),
        };
        self.daemons.iter().all(|running| match &running.role {
            RunningRole::Startd(startd) => startd.begin_shutdown(for_startd),
            RunningRole::Schedd(schedd) => schedd.begin_stop(for_schedd),
            _ => true,
        })
    }

    /// Stops the daemons whose names are picked, and their views.
    pub(crate) async fn stop(&mut self, is_picked: impl Fn(&str) -> bool) {
        let mut stopping = Vec::new();
        for running in &self.daemons {
            let has_stopping_parent = running.local_collector.as_ref().is_some_and(|parent| stopping.contains(parent));
            if is_picked(&running.name) || running.is_collector() && has_stopping_parent {
                stopping.push(running.name.clone());
            }
        }
        let mut last_updates = JoinSet::new();
        // The last to start stops first, while the collector can still hear it.
        while let Some(index) = self.daemons.iter().rposition(|running| stopping.contains(&running.name)) {
            let RunningDaemon { name, daemon, role, .. } = self.daemons.remove(index);
            self.ports.close_for(&name, &daemon).await;
            role.stop().await;
            self.saved_state.keep_sessions_of(&daemon);
            // Each may wait for a collector elsewhere, so they all wait at the same time.
            last_updates.spawn(async move { daemon.stop().await });
            info!(log = name, "{name} has stopped");
        }
        last_updates.join_all().await;
    }

    /// Connects each daemon to its collector in this process, which may have started or stopped.
    pub(crate) fn connect_to_collectors(&self) {
        for running in self.daemons.iter().filter(|running| !running.is_collector()) {
            let collector = running.local_collector.as_deref();
            running.daemon.set_local_collector(self.collector(collector).map(Collector::local));
            if let RunningRole::Negotiator(negotiator) = &running.role {
                negotiator.set_store(self.store_of(collector));
            }
        }
    }

    /// What the dashboard shows of this collector's pool; `None` while the collector is off.
    pub(crate) fn dashboard_roles(&self, collector: &str) -> Option<DashboardRoles> {
        let running = self.find(collector)?;
        let negotiator = self.daemons.iter().find_map(|other| match &other.role {
            RunningRole::Negotiator(negotiator) if other.local_collector.as_deref() == Some(collector) => {
                Some(negotiator)
            }
            _ => None,
        });
        Some(DashboardRoles {
            daemon: running.daemon.clone(),
            config: running.config.clone(),
            store: self.store_of(Some(collector))?,
            collector: self.collector(Some(collector))?.clone(),
            negotiator: negotiator.cloned(),
        })
    }

    async fn start(&mut self, spec: DaemonSpec) -> anyhow::Result<()> {
        let name = spec.name.clone();
        if let Some(parent) = &spec.local_collector
            && spec.is_collector()
            && self.collector(Some(parent)).is_none()
        {
            info!(log = name, "{name} waits for {parent}, which is off");
            return Ok(());
        }
        let ports = self.ports.open_for(&name, &spec.endpoint)?;
        let first = ports.first().context("it has nowhere to listen")?;
        let daemon =
            Daemon::start(&name, spec.daemon, &first.router, first.sock.as_deref(), self.admin_requests.clone());
        let role = match self.start_role(&name, spec.role, &daemon, spec.local_collector.as_deref()) {
            Ok(role) => role,
            Err(why) => {
                self.ports.close_for(&name, &daemon).await;
                daemon.stop().await;
                return Err(why);
            }
        };
        self.saved_state.restore_sessions_of(&daemon);
        for DaemonPort { router, sock } in &ports {
            // Behind another process's shared port, every connection that arrives is for this daemon.
            let sock = if router.is_shared() { sock.as_deref() } else { None };
            daemon.attach_to(router, sock.unwrap_or_default());
        }
        // One registration with a broker serves every daemon behind a shared port.
        if first.sock.is_none() || name == MASTER {
            daemon.register_with_brokers();
        }
        info!(log = name, "{name} is at {}", daemon.address());
        let address_files = Vec::from_iter(spec.address_files.into_iter().map(AddressFile::new));
        for file in &address_files {
            file.write_address(&daemon.direct_address());
        }
        self.daemons.push(RunningDaemon {
            name,
            controller: spec.controller,
            daemon,
            config: spec.config,
            endpoint: spec.endpoint,
            local_collector: spec.local_collector,
            role,
            _address_files: address_files,
        });
        Ok(())
    }

    fn start_role(
        &self,
        name: &str,
        settings: RoleSettings,
        daemon: &Arc<Daemon>,
        local_collector: Option<&str>,
    ) -> anyhow::Result<RunningRole> {
        if let Some(claim) = &self.family_session {
            daemon.security().join_family(claim)?;
        }
        daemon.set_local_collector(self.collector(local_collector).map(Collector::local));
        Ok(match settings {
            RoleSettings::Master(settings) => {
                RunningRole::Master(MasterDaemon::start(daemon.clone(), settings, self.orders.clone()))
            }
            RoleSettings::Collector(settings, broker_settings) => {
                let collector = match self.collector(local_collector) {
                    Some(parent) => Collector::start_view(daemon.clone(), parent, settings),
                    None => Collector::start(daemon.clone(), self.saved_state.ads_of(name), settings)?,
                };
                RunningRole::Collector(collector, Broker::start(daemon.clone(), broker_settings))
            }
            RoleSettings::Negotiator(settings) => {
                RunningRole::Negotiator(Negotiator::start(daemon.clone(), self.store_of(local_collector), settings)?)
            }
            RoleSettings::Schedd(settings) => {
                let schedd = Schedd::start(daemon.clone(), *settings)?;
                schedd.answer_off_commands(self.admin_requests.clone());
                RunningRole::Schedd(schedd)
            }
            RoleSettings::Startd(settings) => {
                RunningRole::Startd(Startd::start(daemon.clone(), *settings, self.admin_requests.clone())?)
            }
        })
    }

    fn collector(&self, name: Option<&str>) -> Option<&Arc<Collector>> {
        match &self.find(name?)?.role {
            RunningRole::Collector(collector, _) => Some(collector),
            _ => None,
        }
    }

    /// A running collector's store. A view has none, since its ads are only some of its parent's.
    fn store_of(&self, collector: Option<&str>) -> Option<Arc<AdStore>> {
        let running = self.find(collector?)?;
        running.local_collector.is_none().then(|| self.saved_state.ads_of(&running.name).store)
    }
}

impl RunningDaemon {
    pub(crate) fn status(&self) -> DaemonStatus {
        DaemonStatus {
            name: self.name.clone(),
            state: DaemonState::Alive,
            process: Some(DaemonInstance { pid: std::process::id(), start_time: self.daemon.start_time() }),
            ready_state: None,
            locator: DaemonLocator { address_file: None, assigned: Some(self.daemon.direct_address()) },
        }
    }

    fn is_collector(&self) -> bool {
        matches!(self.role, RunningRole::Collector(..))
    }

    fn reconfigure(&mut self, spec: DaemonSpec) {
        if spec.endpoint != self.endpoint {
            warn!("{} keeps its address until it is restarted", self.name);
        }
        self.local_collector = spec.local_collector;
        self.controller = spec.controller;
        self.config = spec.config;
        self.daemon.reconfigure(spec.daemon);
        match (&self.role, spec.role) {
            (RunningRole::Master(master), RoleSettings::Master(settings)) => master.reconfigure(settings),
            (RunningRole::Collector(collector, broker), RoleSettings::Collector(settings, broker_settings)) => {
                collector.reconfigure(settings);
                broker.reconfigure(broker_settings);
            }
            (RunningRole::Negotiator(negotiator), RoleSettings::Negotiator(settings)) => {
                negotiator.reconfigure(settings)
            }
            (RunningRole::Schedd(schedd), RoleSettings::Schedd(settings)) => schedd.reconfigure(*settings),
            (RunningRole::Startd(startd), RoleSettings::Startd(settings)) => startd.reconfigure(*settings),
            _ => warn!("{} keeps its role until it is restarted", self.name),
        }
    }
}

impl RunningRole {
    async fn stop(self) {
        match self {
            Self::Master(master) => master.stop(),
            Self::Collector(collector, broker) => {
                tokio::join!(collector.stop(), broker.stop());
            }
            Self::Negotiator(negotiator) => negotiator.stop().await,
            Self::Schedd(schedd) => schedd.stop().await,
            Self::Startd(startd) => startd.stop().await,
        }
    }
}
