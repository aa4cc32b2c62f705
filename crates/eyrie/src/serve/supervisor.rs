//! Starts, reconfigures and stops the daemons. This is the one place where roles are wired together.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Context;
use eyrie_collector::Collector;
use eyrie_config::Source;
use eyrie_daemon::{Control, Daemon, Port};
use eyrie_negotiator::Negotiator;
use eyrie_store::Store;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use super::address_file::AddressFile;
use super::master::{Master, Order};
use super::plan::{self, MASTER, Member, Place, Plan};

pub(super) struct Supervisor {
    source: Source,
    store: Arc<Store>,
    /// By the number that was asked for, which may be 0, and the daemon whose own it is, if it is not shared.
    ports: HashMap<(u16, Option<String>), Port>,
    running: Vec<Running>,
    /// Those that an administrator has turned off.
    held: BTreeSet<String>,
    control: (mpsc::Sender<Control>, mpsc::Receiver<Control>),
    orders: (mpsc::Sender<Order>, mpsc::Receiver<Order>),
    /// HUP, TERM, INT and QUIT.
    signals: [Signal; 4],
}

struct Running {
    name: String,
    place: Place,
    reports_here: bool,
    daemon: Arc<Daemon>,
    role: Role,
    _address_file: Option<AddressFile>,
}

enum Role {
    Master(Arc<Master>),
    Collector(Arc<Collector>),
    Negotiator(Arc<Negotiator>),
}

impl Supervisor {
    pub(super) async fn start(source: Source) -> anyhow::Result<Self> {
        let [hup, term, int, quit] =
            [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()].map(signal);
        let mut supervisor = Self {
            source,
            store: Arc::default(),
            ports: HashMap::new(),
            running: Vec::new(),
            held: BTreeSet::new(),
            control: mpsc::channel(16),
            orders: mpsc::channel(16),
            signals: [hup?, term?, int?, quit?],
        };
        info!("Eyrie {} is starting", env!("CARGO_PKG_VERSION"));
        let plan = supervisor.plan().await?;
        supervisor.apply(plan).await?;
        Ok(supervisor)
    }

    pub(super) async fn run(mut self) {
        loop {
            let [hup, term, int, quit] = &mut self.signals;
            let order = tokio::select! {
                _ = hup.recv() => Order::Reconfigure,
                _ = term.recv() => break,
                _ = int.recv() => break,
                _ = quit.recv() => break,
                Some(order) = self.orders.1.recv() => order,
                Some(control) = self.control.1.recv() => match control {
                    Control::Reconfigure => Order::Reconfigure,
                    Control::Exit(name) if name == MASTER => break,
                    // A master starts a daemon again when it exits.
                    Control::Exit(name) => Order::Restart(Some(name)),
                },
            };
            if order == Order::Exit {
                break;
            }
            if let Err(why) = self.obey(order).await {
                error!("{why:#}");
            }
        }
        info!("Eyrie is stopping");
        self.stop(|_| true).await;
    }

    async fn obey(&mut self, order: Order) -> anyhow::Result<()> {
        let is_meant =
            |wanted: &Option<String>, name: &str| wanted.as_ref().map_or(name != MASTER, |wanted| wanted == name);
        if let Order::Off(wanted) = &order {
            let names = self.running.iter().map(|running| running.name.clone());
            self.held.extend(names.filter(|name| is_meant(wanted, name)));
            self.stop(|name| is_meant(wanted, name)).await;
            return Ok(());
        }
        let plan = self.plan().await.context("the config in force stays, since the new one is bad")?;
        match &order {
            Order::On(wanted) => self.held.retain(|name| !is_meant(wanted, name)),
            Order::Restart(Some(wanted)) => self.stop(|name| name == wanted).await,
            Order::Restart(None) => {
                self.held.clear();
                self.stop(|_| true).await;
            }
            _ => {}
        }
        self.apply(plan).await?;
        info!("the new config is in force");
        Ok(())
    }

    async fn plan(&self) -> anyhow::Result<Plan> {
        let source = self.source.clone();
        tokio::task::spawn_blocking(move || Plan::read(&source)).await?
    }

    /// One daemon's failing to start does not keep the others from their new settings.
    async fn apply(&mut self, plan: Plan) -> anyhow::Result<()> {
        crate::log::set_verbose(plan.verbose);
        plan.warnings.iter().for_each(|warning| warn!("{warning}"));
        for folder in &plan.folders {
            let advice =
                || format!("cannot make {}; set LOCAL_DIR to a folder that this user may write", folder.display());
            std::fs::create_dir_all(folder).with_context(advice)?;
        }
        self.stop(|name| plan.members.iter().all(|member| member.name != name)).await;
        let mut outcome = Ok(());
        for member in plan.members {
            let name = member.name.clone();
            match self.running.iter_mut().find(|running| running.name == name) {
                Some(running) => running.reconfigure(member),
                None if self.held.contains(&name) => {}
                None => {
                    outcome = outcome.and(self.launch(member).await.with_context(|| format!("{name} cannot start")))
                }
            }
        }
        self.introduce();
        outcome
    }

    async fn launch(&mut self, member: Member) -> anyhow::Result<()> {
        let Member { name, place, address_file, reports_here, daemon: settings, role } = member;
        if let (plan::Role::Collector(_), Some(path)) = (&role, settings.security.pool_key_file()) {
            // As stock does, so that a new pool can issue tokens at once. Most pools have the key already.
            if eyrie_security::create_key(path).is_ok_and(|is_new| is_new) {
                info!("made the signing key {}", path.display());
            }
        }
        let key = (place.port, place.sock.is_none().then(|| name.clone()));
        if !self.ports.contains_key(&key) {
            self.ports.insert(
                key.clone(),
                Port::open(&place.network, Port::bind(&place.network, place.port, place.is_default)?, None)?,
            );
        }
        let daemon =
            Daemon::start(&name, settings, self.ports[&key].entrance(), place.sock.as_deref(), self.control.0.clone());
        daemon.set_local_collector(self.local_collector(reports_here));
        let started: anyhow::Result<_> = match role {
            plan::Role::Master(settings) => {
                Ok(Role::Master(Master::start(daemon.clone(), settings, self.orders.0.clone())))
            }
            plan::Role::Collector(settings) => {
                Collector::start(daemon.clone(), self.store.clone(), settings).map(Role::Collector).map_err(Into::into)
            }
            plan::Role::Negotiator(settings) => {
                let store = self.local_collector(reports_here).map(|_| self.store.clone());
                Negotiator::start(daemon.clone(), store, settings).map(Role::Negotiator).map_err(Into::into)
            }
        };
        if started.is_err() {
            daemon.stop().await;
        }
        let role = started?;
        for sock in place.sock.as_deref().into_iter().chain(place.is_default.then_some("")) {
            self.ports[&key].entrance().attach(sock, &daemon);
        }
        info!("{name} is at {}", daemon.address());
        let _address_file = address_file.and_then(|path| AddressFile::write(path, &daemon.address()));
        self.running.push(Running { name, place, reports_here, daemon, role, _address_file });
        Ok(())
    }

    /// The last to start stops first, while the collector can still hear it.
    async fn stop(&mut self, is_meant: impl Fn(&str) -> bool) {
        while let Some(at) = self.running.iter().rposition(|running| is_meant(&running.name)) {
            let Running { name, daemon, role, .. } = self.running.remove(at);
            self.ports.values().for_each(|port| port.entrance().detach(&daemon));
            match role {
                Role::Master(master) => master.stop(),
                Role::Collector(collector) => collector.stop().await,
                Role::Negotiator(negotiator) => negotiator.stop().await,
            }
            daemon.stop().await;
            info!("{name} has stopped");
        }
        for (_, port) in self.ports.extract_if(|_, port| port.entrance().is_vacant()).collect::<Vec<_>>() {
            port.close().await;
        }
        self.introduce();
    }

    /// Tells the daemons of this process about each other.
    fn introduce(&self) {
        for running in &self.running {
            let collector = self.local_collector(running.reports_here);
            if let Role::Negotiator(negotiator) = &running.role {
                negotiator.set_store(collector.is_some().then(|| self.store.clone()));
            }
            if !matches!(running.role, Role::Collector(_)) {
                running.daemon.set_local_collector(collector);
            }
            if let Role::Master(master) = &running.role {
                master.note_running(
                    self.running.iter().map(|running| (running.name.clone(), running.daemon.start_time())),
                );
            }
        }
    }

    fn local_collector(&self, is_wanted: bool) -> Option<eyrie_daemon::LocalCollector> {
        self.running.iter().filter(|_| is_wanted).find_map(|running| match &running.role {
            Role::Collector(collector) => Some(collector.local()),
            _ => None,
        })
    }
}

impl Running {
    fn reconfigure(&mut self, member: Member) {
        if member.place != self.place {
            warn!("{} keeps its address and socket settings until it is restarted", self.name);
        }
        self.reports_here = member.reports_here;
        self.daemon.reconfigure(member.daemon);
        match (&self.role, member.role) {
            (Role::Master(master), plan::Role::Master(settings)) => master.reconfigure(settings),
            (Role::Collector(collector), plan::Role::Collector(settings)) => collector.reconfigure(settings),
            (Role::Negotiator(negotiator), plan::Role::Negotiator(settings)) => negotiator.reconfigure(settings),
            _ => warn!("{} keeps its role until it is restarted", self.name),
        }
    }
}
