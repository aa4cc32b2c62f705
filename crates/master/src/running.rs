//! The daemons that Eyrie plays. This is the one place where roles are wired together.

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
use tracing::{info, warn};

use super::address_file::AddressFile;
use super::daemon_list::MASTER;
use super::dashboard::DashboardRoles;
use super::endpoint::Endpoint;
use super::master_daemon::{MasterDaemon, MasterOrder, StopMode};
use super::plan::{self, DaemonSpec};
use super::ports::OpenPorts;
use super::saved_state::SavedState;

pub(super) struct RunningDaemons {
    pub(super) ports: OpenPorts,
    /// In the order in which they started.
    running: Vec<RunningDaemon>,
    pub(super) state: Arc<SavedState>,
    family: Option<ClaimId>,
    control: mpsc::Sender<AdminRequest>,
    orders: mpsc::UnboundedSender<MasterOrder>,
}

pub(super) struct RunningDaemon {
    pub(super) name: String,
    pub(super) controller: Option<String>,
    pub(super) daemon: Arc<Daemon>,
    config: Config,
    place: Endpoint,
    above: Option<String>,
    role: RunningRole,
    _address_file: Option<AddressFile>,
}

enum RunningRole {
    Master(Arc<MasterDaemon>),
    Collector(Arc<Collector>, Arc<Broker>),
    Negotiator(Arc<Negotiator>),
    Schedd(Arc<Schedd>),
    Startd(Arc<Startd>),
}

impl RunningDaemons {
    pub(super) fn new(
        ports: OpenPorts,
        state: Arc<SavedState>,
        family: Option<ClaimId>,
        control: mpsc::Sender<AdminRequest>,
        orders: mpsc::UnboundedSender<MasterOrder>,
    ) -> Self {
        Self { ports, running: Vec::new(), state, family, control, orders }
    }

    pub(super) fn running(&self) -> &[RunningDaemon] {
        &self.running
    }

    pub(super) fn find(&self, name: &str) -> Option<&RunningDaemon> {
        self.running.iter().find(|running| running.name == name)
    }

    /// Starts the daemon, or gives it its new settings.
    pub(super) async fn apply(&mut self, member: DaemonSpec) -> anyhow::Result<()> {
        let name = member.name.clone();
        // A view belongs to its parent's store, so it cannot change parents while it runs.
        if self
            .find(&name)
            .is_some_and(|old| matches!(old.role, RunningRole::Collector(..)) && old.above != member.above)
        {
            self.stop(|other| other == name).await;
        }
        match self.running.iter_mut().find(|running| running.name == name) {
            Some(running) => running.reconfigure(member),
            None => self.launch(member).await.with_context(|| format!("{name} cannot start"))?,
        }
        Ok(())
    }

    /// False while a startd or a schedd still has jobs to wait for. It asks to exit when they have left.
    pub(super) fn send_jobs_away(&self, manner: StopMode) -> bool {
        let (pace, shutdown) = match manner {
            StopMode::Peaceful => (ShutdownMode::Peaceful, ScheddShutdown::Peaceful),
            StopMode::Graceful => (ShutdownMode::Graceful, ScheddShutdown::Graceful),
            StopMode::Fast | StopMode::Kill => (ShutdownMode::Fast, ScheddShutdown::Fast),
        };
        self.running.iter().all(|running| match &running.role {
            RunningRole::Startd(startd) => startd.leave(pace),
            RunningRole::Schedd(schedd) => schedd.leave(shutdown),
            _ => true,
        })
    }

    /// Stops these and their views. The last to start stops first, while the collector can still hear it.
    pub(super) async fn stop(&mut self, is_meant: impl Fn(&str) -> bool) {
        let mut leaving: Vec<String> = Vec::new();
        for RunningDaemon { name, above, role, .. } in &self.running {
            if is_meant(name)
                || matches!(role, RunningRole::Collector(..))
                    && above.as_ref().is_some_and(|parent| leaving.contains(parent))
            {
                leaving.push(name.clone());
            }
        }
        let mut farewells = tokio::task::JoinSet::new();
        while let Some(at) = self.running.iter().rposition(|running| leaving.contains(&running.name)) {
            let RunningDaemon { name, daemon, role, .. } = self.running.remove(at);
            self.ports.leave(&name, &daemon).await;
            match role {
                RunningRole::Master(master) => master.stop(),
                RunningRole::Negotiator(negotiator) => negotiator.stop().await,
                RunningRole::Schedd(schedd) => schedd.stop().await,
                RunningRole::Startd(startd) => startd.stop().await,
                RunningRole::Collector(collector, broker) => drop(tokio::join!(collector.stop(), broker.stop())),
            }
            self.state.dismiss(&daemon);
            // Each may wait for a collector elsewhere, so they do it at the same time.
            farewells.spawn(async move { daemon.stop().await });
            info!(log = name, "{name} has stopped");
        }
        farewells.join_all().await;
    }

    /// Tells the daemons about each other. `others` are the stock daemons that are running, and since when.
    pub(super) fn introduce(&self, others: impl Iterator<Item = (String, i64)>) {
        for running in self.running.iter().filter(|running| !matches!(running.role, RunningRole::Collector(..))) {
            running.daemon.set_local_collector(self.collector(&running.above).map(Collector::local));
            if let RunningRole::Negotiator(negotiator) = &running.role {
                negotiator.set_store(self.store_of(&running.above));
            }
        }
        if let Some(RunningRole::Master(master)) = self.find(MASTER).map(|running| &running.role) {
            master.note_running(
                self.running.iter().map(|running| (running.name.clone(), running.daemon.start_time())).chain(others),
            );
        }
    }

    /// For the HTTP server. `None` while that collector is off.
    pub(super) fn roles_around(&self, collector: &str) -> Option<DashboardRoles> {
        let RunningDaemon { daemon, config, .. } = self.find(collector)?;
        let name = Some(collector.into());
        let negotiator = self.running.iter().find_map(|running| match &running.role {
            RunningRole::Negotiator(negotiator) if running.above == name => Some(negotiator.clone()),
            _ => None,
        });
        let store = self.store_of(&name)?;
        let collector = self.collector(&name)?.clone();
        Some(DashboardRoles { daemon: daemon.clone(), config: config.clone(), store, collector, negotiator })
    }

    async fn launch(&mut self, member: DaemonSpec) -> anyhow::Result<()> {
        let DaemonSpec { name, config, place, address_file, controller, above, daemon: settings, role, .. } = member;
        if matches!(role, plan::RoleSettings::Collector(..)) && above.is_some() && self.collector(&above).is_none() {
            info!(log = name, "{name} waits for {}, which is off", above.unwrap_or_default());
            return Ok(());
        }
        let entrances = self.ports.entrances(&name, &place)?;
        let (entrance, sock) = entrances.first().context("it has nowhere to listen")?;
        let daemon = Daemon::start(&name, settings, entrance, sock.as_deref(), self.control.clone());
        let role = match self.start_role(&name, role, &daemon, &above) {
            Ok(role) => role,
            Err(why) => {
                self.ports.leave(&name, &daemon).await;
                daemon.stop().await;
                return Err(why);
            }
        };
        self.state.welcome(&daemon);
        for (entrance, sock) in &entrances {
            entrance.attach(sock.as_deref().filter(|_| entrance.is_shared()).unwrap_or(""), &daemon);
        }
        // One registration with a broker serves every daemon behind a shared port.
        if sock.is_none() || name == MASTER {
            daemon.stay_reachable();
        }
        info!(log = name, "{name} is at {}", daemon.address());
        let _address_file =
            address_file.map(AddressFile::new).inspect(|file| file.write_address(&daemon.direct_address()));
        self.running.push(RunningDaemon { name, controller, daemon, config, place, above, role, _address_file });
        Ok(())
    }

    fn start_role(
        &mut self,
        name: &str,
        role: plan::RoleSettings,
        daemon: &Arc<Daemon>,
        above: &Option<String>,
    ) -> anyhow::Result<RunningRole> {
        self.family.iter().try_for_each(|claim| daemon.security().join_family(claim))?;
        daemon.set_local_collector(self.collector(above).map(Collector::local));
        Ok(match role {
            plan::RoleSettings::Master(settings) => {
                RunningRole::Master(MasterDaemon::start(daemon.clone(), settings, self.orders.clone()))
            }
            plan::RoleSettings::Negotiator(settings) => {
                RunningRole::Negotiator(Negotiator::start(daemon.clone(), self.store_of(above), settings)?)
            }
            plan::RoleSettings::Schedd(settings) => {
                let schedd = Schedd::start(daemon.clone(), *settings)?;
                schedd.take_off_commands(self.control.clone());
                RunningRole::Schedd(schedd)
            }
            plan::RoleSettings::Startd(settings) => {
                RunningRole::Startd(Startd::start(daemon.clone(), *settings, self.control.clone())?)
            }
            plan::RoleSettings::Collector(settings, broker) => {
                let collector = match self.collector(above) {
                    Some(parent) => Collector::start_view(daemon.clone(), parent, settings),
                    None => Collector::start(daemon.clone(), self.state.ads(name), settings)?,
                };
                RunningRole::Collector(collector, Broker::start(daemon.clone(), broker))
            }
        })
    }

    fn collector(&self, name: &Option<String>) -> Option<&Arc<Collector>> {
        match &self.find(name.as_ref()?)?.role {
            RunningRole::Collector(collector, _) => Some(collector),
            _ => None,
        }
    }

    /// `None` for a view, whose ads are only some of a store's.
    fn store_of(&self, name: &Option<String>) -> Option<Arc<AdStore>> {
        Some(self.state.ads(&self.find(name.as_ref()?).filter(|collector| collector.above.is_none())?.name).store)
    }
}

impl RunningDaemon {
    fn reconfigure(&mut self, member: DaemonSpec) {
        if member.place != self.place {
            warn!("{} keeps its address until it is restarted", self.name);
        }
        (self.above, self.controller, self.config) = (member.above, member.controller, member.config);
        self.daemon.reconfigure(member.daemon);
        match (&self.role, member.role) {
            (RunningRole::Master(master), plan::RoleSettings::Master(settings)) => master.reconfigure(settings),
            (RunningRole::Negotiator(negotiator), plan::RoleSettings::Negotiator(settings)) => {
                negotiator.reconfigure(settings)
            }
            (RunningRole::Schedd(schedd), plan::RoleSettings::Schedd(settings)) => schedd.reconfigure(*settings),
            (RunningRole::Startd(startd), plan::RoleSettings::Startd(settings)) => startd.reconfigure(*settings),
            (RunningRole::Collector(collector, broker), plan::RoleSettings::Collector(settings, broker_settings)) => {
                collector.reconfigure(settings);
                broker.reconfigure(broker_settings);
            }
            _ => warn!("{} keeps its role until it is restarted", self.name),
        }
    }
}
