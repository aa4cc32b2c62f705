//! Each machine's config, and the start and the orderly stop of its daemons. This is the master's part in a real pool.

use std::error::Error;
use std::sync::Arc;

use eyrie_broker::{Broker, BrokerSettings};
use eyrie_collector::{Collector, CollectorContents, CollectorSettings};
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{AdminRequest, CommandPort, Daemon, DaemonSettings, NetworkSettings};
use eyrie_negotiator::{Negotiator, NegotiatorSettings};
use eyrie_schedd::{Schedd, ScheddSettings};
use eyrie_startd::{Startd, StartdSettings};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::machine::{DOMAIN, PORT, PoolMachine};
use crate::process::ProcessHandle;
use crate::programs::ProgramLauncher;
use crate::record::PoolRecord;
use crate::scenario::{LEASE, MIB_PER_CPU, MachineRole, Scenario};

/// The folders that the config names on each machine.
pub(crate) const FOLDERS: [&str; 3] = ["spool", "execute", "log"];

type StartError = Box<dyn Error + Send + Sync>;

/// The config file of a machine.
pub(crate) fn config_text(scenario: &Scenario, machine: &PoolMachine) -> String {
    let mut text = format!(
        "LOCAL_DIR = {folder}
         RELEASE_DIR = $(LOCAL_DIR)
         SPOOL = $(LOCAL_DIR)/spool
         EXECUTE = $(LOCAL_DIR)/execute
         LOG = $(LOCAL_DIR)/log
         SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/passwords.d
         SEC_TOKEN_DIRECTORY = $(LOCAL_DIR)/tokens.d
         SEC_TOKEN_SYSTEM_DIRECTORY = $(LOCAL_DIR)/tokens.d
         NETWORK_HOSTNAME = {name}.{DOMAIN}
         NETWORK_INTERFACE = {ip}
         CONDOR_HOST = manager.{DOMAIN}
         COLLECTOR_HOST = $(CONDOR_HOST):{PORT}
         UID_DOMAIN = {DOMAIN}
         USE_SHARED_PORT = false
         SEC_DEFAULT_AUTHENTICATION = REQUIRED
         SEC_DEFAULT_AUTHENTICATION_METHODS = CLAIMTOBE
         SEC_CLIENT_AUTHENTICATION_METHODS = CLAIMTOBE
         SEC_READ_AUTHENTICATION_METHODS = CLAIMTOBE
         SEC_CLAIMTOBE_USER = condor
         ALLOW_READ = *
         ALLOW_WRITE = *
         ALLOW_DAEMON = condor@*
         ALLOW_NEGOTIATOR = condor@*
         UPDATE_COLLECTOR_WITH_TCP = {by_tcp}
         POLLING_INTERVAL = 60
         UPDATE_INTERVAL = 120
         SCHEDD_INTERVAL = 60
         NEGOTIATOR_INTERVAL = 60
         JOB_DEFAULT_LEASE_DURATION = {lease}
         LICENSE_LIMIT = {licenses}
        ",
        folder = machine.folder.display(),
        name = machine.name,
        ip = machine.ip,
        by_tcp = !scenario.updates_by_udp,
        lease = LEASE.as_secs(),
        licenses = scenario.licenses,
    );
    if let MachineRole::Worker(number) = machine.role {
        let worker = scenario.workers[number];
        text += &format!("NUM_CPUS = {}\nMEMORY = {}\n", worker.cpus, worker.cpus * MIB_PER_CPU);
        text += match worker.is_partitionable {
            true => "NUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1 = 100%\nSLOT_TYPE_1_PARTITIONABLE = true\n",
            false => "NUM_SLOTS_TYPE_1 = $(NUM_CPUS)\nSLOT_TYPE_1 = cpus=1\nSLOT_TYPE_1_PARTITIONABLE = false\n",
        };
        if worker.is_hidden {
            text += "CCB_ADDRESS = $(COLLECTOR_HOST)\n";
        }
    }
    text
}

/// One process that runs a machine's daemons.
pub(crate) struct DaemonProcess {
    pub(crate) scenario: Arc<Scenario>,
    pub(crate) source: ConfigSource,
    pub(crate) process: ProcessHandle,
    pub(crate) record: Arc<Mutex<PoolRecord>>,
}

/// A daemon whose port is open, and which answers once its role has started.
struct ListeningDaemon {
    config: Config,
    port: CommandPort,
    daemon: Arc<Daemon>,
    admin_requests: mpsc::Sender<AdminRequest>,
}

impl DaemonProcess {
    /// Runs the daemons until the process is asked to stop. If they cannot start, the process exits at once.
    pub(crate) async fn run(self) {
        let lifeline = &self.process.lifeline;
        let served = match lifeline.machine.role {
            MachineRole::Manager => self.run_manager().await,
            MachineRole::Negotiator => self.run_negotiator(None).await,
            MachineRole::Schedd => self.run_schedd().await,
            MachineRole::Worker(number) => self.run_startd(number).await,
            MachineRole::Login => unreachable!("the users' machine runs no daemon"),
        };
        if let Err(why) = served {
            let failure = format!("{} cannot start: {why}", lifeline.machine.name);
            lifeline.trace.event(lifeline.now(), format_args!("{} cannot start", lifeline.machine.name));
            if lifeline.is_alive() && !lifeline.machine.is_disk_full(lifeline.now()) {
                self.record.lock().start_failure.get_or_insert(failure);
            }
        }
        lifeline.exit();
    }

    async fn run_manager(&self) -> Result<(), StartError> {
        let listening = self.listen("COLLECTOR", PORT).await?;
        let ListeningDaemon { config, daemon, .. } = &listening;
        self.record.lock().collector_starts.push(self.process.lifeline.now());
        let contents = CollectorContents::default();
        let collector =
            Collector::start(daemon.clone(), contents.clone(), CollectorSettings::read(config, Vec::new())?)?;
        let broker = Broker::start(daemon.clone(), BrokerSettings::read(config)?);
        listening.open();
        if self.scenario.is_negotiator_apart {
            self.process.stop.notified().await;
        } else {
            self.run_negotiator(Some((&collector, contents))).await?;
        }
        broker.stop().await;
        collector.stop().await;
        daemon.stop().await;
        Ok(())
    }

    /// A negotiator that shares its process with the collector reads that one's store, as under `eyrie serve`.
    async fn run_negotiator(&self, collector: Option<(&Arc<Collector>, CollectorContents)>) -> Result<(), StartError> {
        let listening = self.listen("NEGOTIATOR", PORT + 1).await?;
        let ListeningDaemon { config, daemon, .. } = &listening;
        daemon.set_local_collector(collector.as_ref().map(|(collector, _)| collector.local()));
        let store = collector.map(|(_, contents)| contents.store);
        let negotiator = Negotiator::start(daemon.clone(), store, NegotiatorSettings::read(config)?)?;
        listening.open();
        self.process.stop.notified().await;
        negotiator.stop().await;
        daemon.stop().await;
        Ok(())
    }

    async fn run_schedd(&self) -> Result<(), StartError> {
        let listening = self.listen("SCHEDD", PORT).await?;
        let ListeningDaemon { config, daemon, .. } = &listening;
        let schedd = Schedd::start(daemon.clone(), ScheddSettings::read(config)?)?;
        listening.open();
        self.process.stop.notified().await;
        schedd.stop().await;
        daemon.stop().await;
        Ok(())
    }

    async fn run_startd(&self, worker: usize) -> Result<(), StartError> {
        let listening = self.listen("STARTD", PORT).await?;
        let ListeningDaemon { config, daemon, admin_requests, .. } = &listening;
        let launcher = ProgramLauncher { worker, startd: self.process.lifeline.clone(), record: self.record.clone() };
        let settings = StartdSettings::read_simulated(config, Arc::new(launcher))?;
        let startd = Startd::start(daemon.clone(), settings, admin_requests.clone())?;
        listening.open();
        self.process.stop.notified().await;
        startd.stop().await;
        daemon.stop().await;
        Ok(())
    }

    async fn listen(&self, subsystem: &str, port: u16) -> Result<ListeningDaemon, StartError> {
        let config = Config::load(&self.source, subsystem, None)?;
        let port = CommandPort::open_simulated(&NetworkSettings::read(&config)?, port).await?;
        let has_collector = self.process.lifeline.machine.role == MachineRole::Manager;
        let settings = DaemonSettings::read(&config, |_| has_collector)?;
        // No administrator sends commands here, so nothing needs to read the requests.
        let (admin_requests, _) = mpsc::channel(1);
        let daemon = Daemon::start(subsystem, settings, port.router(), None, admin_requests.clone());
        self.process.daemons.lock().push(daemon.clone());
        Ok(ListeningDaemon { config, port, daemon, admin_requests })
    }
}

impl ListeningDaemon {
    fn open(&self) {
        self.daemon.attach_to(self.port.router(), "");
        self.daemon.register_with_brokers();
    }
}
