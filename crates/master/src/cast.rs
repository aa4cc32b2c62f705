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
use super::entry::MASTER;
use super::master::{Manner, Master, Order};
use super::place::Place;
use super::plan::{self, DaemonSpec};
use super::ports::Ports;
use super::state::State;
use super::web::Roles;

pub(super) struct Cast {
    pub(super) ports: Ports,
    /// In the order in which they started.
    running: Vec<Running>,
    pub(super) state: Arc<State>,
    family: Option<ClaimId>,
    control: mpsc::Sender<AdminRequest>,
    orders: mpsc::UnboundedSender<Order>,
}

pub(super) struct Running {
    pub(super) name: String,
    pub(super) controller: Option<String>,
    pub(super) daemon: Arc<Daemon>,
    config: Config,
    place: Place,
    above: Option<String>,
    role: Role,
    _address_file: Option<AddressFile>,
}

enum Role {
    Master(Arc<Master>),
    Collector(Arc<Collector>, Arc<Broker>),
    Negotiator(Arc<Negotiator>),
    Schedd(Arc<Schedd>),
    Startd(Arc<Startd>),
}

impl Cast {
    pub(super) fn new(
        ports: Ports,
        state: Arc<State>,
        family: Option<ClaimId>,
        control: mpsc::Sender<AdminRequest>,
        orders: mpsc::UnboundedSender<Order>,
    ) -> Self {
        Self { ports, running: Vec::new(), state, family, control, orders }
    }

    pub(super) fn running(&self) -> &[Running] {
        &self.running
    }

    pub(super) fn find(&self, name: &str) -> Option<&Running> {
        self.running.iter().find(|running| running.name == name)
    }

    /// Starts the daemon, or gives it its new settings.
    pub(super) async fn apply(&mut self, member: DaemonSpec) -> anyhow::Result<()> {
        let name = member.name.clone();
        // A view belongs to its parent's store, so it cannot change parents while it runs.
        if self.find(&name).is_some_and(|old| matches!(old.role, Role::Collector(..)) && old.above != member.above) {
            self.stop(|other| other == name).await;
        }
        match self.running.iter_mut().find(|running| running.name == name) {
            Some(running) => running.reconfigure(member),
            None => self.launch(member).await.with_context(|| format!("{name} cannot start"))?,
        }
        Ok(())
    }

    /// False while a startd or a schedd still has jobs to wait for. It asks to exit when they have left.
    pub(super) fn send_jobs_away(&self, manner: Manner) -> bool {
        let (pace, shutdown) = match manner {
            Manner::Peaceful => (ShutdownMode::Peaceful, ScheddShutdown::Peaceful),
            Manner::Graceful => (ShutdownMode::Graceful, ScheddShutdown::Graceful),
            Manner::Fast | Manner::Kill => (ShutdownMode::Fast, ScheddShutdown::Fast),
        };
        self.running.iter().all(|running| match &running.role {
            Role::Startd(startd) => startd.leave(pace),
            Role::Schedd(schedd) => schedd.leave(shutdown),
            _ => true,
        })
    }

    /// Stops these and their views. The last to start stops first, while the collector can still hear it.
    pub(super) async fn stop(&mut self, is_meant: impl Fn(&str) -> bool) {
        let mut leaving: Vec<String> = Vec::new();
        for Running { name, above, role, .. } in &self.running {
            if is_meant(name)
                || matches!(role, Role::Collector(..)) && above.as_ref().is_some_and(|parent| leaving.contains(parent))
            {
                leaving.push(name.clone());
            }
        }
        let mut farewells = tokio::task::JoinSet::new();
        while let Some(at) = self.running.iter().rposition(|running| leaving.contains(&running.name)) {
            let Running { name, daemon, role, .. } = self.running.remove(at);
            self.ports.leave(&name, &daemon).await;
            match role {
                Role::Master(master) => master.stop(),
                Role::Negotiator(negotiator) => negotiator.stop().await,
                Role::Schedd(schedd) => schedd.stop().await,
                Role::Startd(startd) => startd.stop().await,
                Role::Collector(collector, broker) => drop(tokio::join!(collector.stop(), broker.stop())),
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
        for running in self.running.iter().filter(|running| !matches!(running.role, Role::Collector(..))) {
            running.daemon.set_local_collector(self.collector(&running.above).map(Collector::local));
            if let Role::Negotiator(negotiator) = &running.role {
                negotiator.set_store(self.store_of(&running.above));
            }
        }
        if let Some(Role::Master(master)) = self.find(MASTER).map(|running| &running.role) {
            master.note_running(
                self.running.iter().map(|running| (running.name.clone(), running.daemon.start_time())).chain(others),
            );
        }
    }

    /// For the HTTP server. `None` while that collector is off.
    pub(super) fn roles_around(&self, collector: &str) -> Option<Roles> {
        let Running { daemon, config, .. } = self.find(collector)?;
        let name = Some(collector.into());
        let negotiator = self.running.iter().find_map(|running| match &running.role {
            Role::Negotiator(negotiator) if running.above == name => Some(negotiator.clone()),
            _ => None,
        });
        let store = self.store_of(&name)?;
        let collector = self.collector(&name)?.clone();
        Some(Roles { daemon: daemon.clone(), config: config.clone(), store, collector, negotiator })
    }

    async fn launch(&mut self, member: DaemonSpec) -> anyhow::Result<()> {
        let DaemonSpec { name, config, place, address_file, controller, above, daemon: settings, role, .. } = member;
        if matches!(role, plan::Role::Collector(..)) && above.is_some() && self.collector(&above).is_none() {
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
        self.running.push(Running { name, controller, daemon, config, place, above, role, _address_file });
        Ok(())
    }

    fn start_role(
        &mut self,
        name: &str,
        role: plan::Role,
        daemon: &Arc<Daemon>,
        above: &Option<String>,
    ) -> anyhow::Result<Role> {
        self.family.iter().try_for_each(|claim| daemon.security().join_family(claim))?;
        daemon.set_local_collector(self.collector(above).map(Collector::local));
        Ok(match role {
            plan::Role::Master(settings) => Role::Master(Master::start(daemon.clone(), settings, self.orders.clone())),
            plan::Role::Negotiator(settings) => {
                Role::Negotiator(Negotiator::start(daemon.clone(), self.store_of(above), settings)?)
            }
            plan::Role::Schedd(settings) => {
                let schedd = Schedd::start(daemon.clone(), *settings)?;
                schedd.take_off_commands(self.control.clone());
                Role::Schedd(schedd)
            }
            plan::Role::Startd(settings) => {
                Role::Startd(Startd::start(daemon.clone(), *settings, self.control.clone())?)
            }
            plan::Role::Collector(settings, broker) => {
                let collector = match self.collector(above) {
                    Some(parent) => Collector::start_view(daemon.clone(), parent, settings),
                    None => Collector::start(daemon.clone(), self.state.ads(name), settings)?,
                };
                Role::Collector(collector, Broker::start(daemon.clone(), broker))
            }
        })
    }

    fn collector(&self, name: &Option<String>) -> Option<&Arc<Collector>> {
        match &self.find(name.as_ref()?)?.role {
            Role::Collector(collector, _) => Some(collector),
            _ => None,
        }
    }

    /// `None` for a view, whose ads are only some of a store's.
    fn store_of(&self, name: &Option<String>) -> Option<Arc<AdStore>> {
        Some(self.state.ads(&self.find(name.as_ref()?).filter(|collector| collector.above.is_none())?.name).store)
    }
}

impl Running {
    fn reconfigure(&mut self, member: DaemonSpec) {
        if member.place != self.place {
            warn!("{} keeps its address until it is restarted", self.name);
        }
        (self.above, self.controller, self.config) = (member.above, member.controller, member.config);
        self.daemon.reconfigure(member.daemon);
        match (&self.role, member.role) {
            (Role::Master(master), plan::Role::Master(settings)) => master.reconfigure(settings),
            (Role::Negotiator(negotiator), plan::Role::Negotiator(settings)) => negotiator.reconfigure(settings),
            (Role::Schedd(schedd), plan::Role::Schedd(settings)) => schedd.reconfigure(*settings),
            (Role::Startd(startd), plan::Role::Startd(settings)) => startd.reconfigure(*settings),
            (Role::Collector(collector, broker), plan::Role::Collector(settings, broker_settings)) => {
                collector.reconfigure(settings);
                broker.reconfigure(broker_settings);
            }
            _ => warn!("{} keeps its role until it is restarted", self.name),
        }
    }
}
