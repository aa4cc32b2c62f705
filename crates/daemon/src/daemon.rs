//! What a role holds of its daemon: its commands, its tasks, its address, its ads and its client.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_security::{AccessLevel, ClaimId, CommandTable, Security, SecurityError};
use eyrie_wire::{Address, Command, PLATFORM, Stream, VERSION, WireError};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::advertiser::{Advertiser, LocalCollector};
use crate::builtin::{self, AdminRequest};
use crate::client::{self, DaemonClient, DialError, LocalBroker, ProbeResult};
use crate::collector_updater::CollectorUpdater;
use crate::dispatcher::CommandDispatcher;
use crate::fd_budget::FD_BUDGET;
use crate::log_name;
use crate::network::DaemonAddress;
use crate::panics::{contain_panics, exit_on_panic};
use crate::port_router::PortRouter;
use crate::public_address::PublicAddressKeeper;
use crate::request::{AfterCommand, CommandError, CommandRequest};
use crate::reverse_connection::ReverseConnection;
use crate::self_monitor::SelfMonitor;
use crate::settings::{CommonSettings, DaemonSettings};

/// How often expired security sessions are forgotten.
const SESSION_SWEEP_INTERVAL: Duration = Duration::from_secs(60);

type AdExtension = Box<dyn Fn(&mut AdBuilder) + Send>;

/// One role's face to the pool. Several daemons may share a process, and a port.
pub struct Daemon {
    dispatcher: Arc<CommandDispatcher>,
    port: PortRouter,
    address: DaemonAddress,
    settings: watch::Sender<Arc<CommonSettings>>,
    tasks: Mutex<JoinSet<Option<()>>>,
    advertiser: Advertiser,
    monitor: SelfMonitor,
    /// Adds a second role's attributes to the daemon's ad.
    ad_extension: Mutex<Option<AdExtension>>,
}

// Starting and stopping.
impl Daemon {
    /// Starts a daemon that answers the commands that every daemon does, once it is [attached](Daemon::attach_to) to
    /// `port`. `name` is its entry in `DAEMON_LIST`, and `sock` is its name on the port if that is shared.
    pub fn start(
        name: &str,
        settings: DaemonSettings,
        port: &PortRouter,
        sock: Option<&str>,
        admin_requests: mpsc::Sender<AdminRequest>,
    ) -> Arc<Self> {
        FD_BUDGET.read_limit();
        let DaemonSettings { security, common, user_tables } = settings;
        user_tables.install();
        let address = DaemonAddress::new(port.direct(), port.public(), sock);
        let client = Arc::new(DaemonClient::of_daemon(security, common.network.clone(), address.clone()));
        let dispatcher = Arc::new(CommandDispatcher::new(name, client.clone(), address.clone()));
        let advertiser = Advertiser::new(dispatcher.clone());
        advertiser.reconfigure(&common);
        let daemon = Arc::new(Self {
            dispatcher,
            port: port.clone(),
            address,
            settings: watch::Sender::new(Arc::new(common)),
            tasks: Mutex::default(),
            advertiser,
            monitor: SelfMonitor::new(),
            ad_extension: Mutex::default(),
        });
        builtin::route(&daemon.dispatcher, daemon.settings.subscribe(), admin_requests);
        daemon.spawn(daemon.clone().advertise_each_new_address(port.public()));
        daemon.spawn(async move {
            loop {
                tokio::time::sleep(SESSION_SWEEP_INTERVAL).await;
                client.security.sweep();
            }
        });
        daemon
    }

    /// Takes the port's connections that ask for `sock`. On a port that is not shared, `sock` is "".
    pub fn attach_to(&self, port: &PortRouter, sock: &str) {
        port.attach(sock, self.dispatcher.clone());
    }

    pub fn detach_from(&self, port: &PortRouter) {
        port.detach(&self.dispatcher);
    }

    /// Keeps the daemon's port registered with the brokers in `CCB_ADDRESS`, and the port's address up to date, until
    /// the daemon stops. Call it on one daemon of each port.
    pub fn register_with_brokers(&self) {
        let keeper = PublicAddressKeeper::new(self.dispatcher.clone(), self.port.clone(), self.settings.subscribe());
        self.spawn(keeper.run());
    }

    pub fn reconfigure(&self, settings: DaemonSettings) {
        FD_BUDGET.read_limit();
        settings.user_tables.install();
        self.security().reconfigure(settings.security);
        self.advertiser.reconfigure(&settings.common);
        self.settings.send_replace(Arc::new(settings.common));
        self.monitor.note_reconfig();
    }

    /// Ends its tasks, commands and idle connections, and gives its last ads a moment to leave.
    pub async fn stop(&self) {
        self.halt();
        self.advertiser.finish().await;
    }

    /// Ends its tasks, commands and idle connections at once. That also frees its role, which the handlers keep alive.
    pub fn halt(&self) {
        self.dispatcher.stop();
        self.tasks.lock().abort_all();
    }

    fn settings(&self) -> Arc<CommonSettings> {
        self.settings.borrow().clone()
    }
}

// Commands and tasks.
impl Daemon {
    /// Answers `commands` for peers that hold any one of `levels`. The first level sets the security policy.
    pub fn route<F>(
        &self,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: impl Fn(CommandRequest) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        self.dispatcher.route(commands, levels, handler);
    }

    /// Runs a task until it ends or the daemon stops. If it panics, the process exits.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.add_task(exit_on_panic(task));
    }

    /// As [`Daemon::spawn`], for a task whose loss costs only one peer its connection. A panic ends that task alone.
    pub fn spawn_for_peer(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.add_task(contain_panics(task));
    }

    fn add_task(&self, task: impl Future<Output = Option<()>> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(self.dispatcher.scope(task));
    }

    /// The entry in `DAEMON_LIST` of the daemon that the calling task works for, so that a line can go to the right log.
    pub fn current() -> Option<Arc<str>> {
        log_name::current()
    }
}

// Names and addresses.
impl Daemon {
    /// Its entry in `DAEMON_LIST`.
    pub fn list_name(&self) -> &str {
        &self.dispatcher.name
    }

    pub fn hostname(&self) -> String {
        self.settings().network.hostname.clone()
    }

    /// The `Name` for its ad, given the value of a knob such as `MASTER_NAME`.
    pub fn name(&self, configured: Option<&str>) -> String {
        self.settings().daemon_name(configured)
    }

    /// The address to advertise, which changes with the brokers that the port is registered at.
    pub fn address(&self) -> Address {
        self.address.public()
    }

    /// Changes whenever [`Daemon::address`] does.
    pub fn address_changes(&self) -> watch::Receiver<Address> {
        self.port.public()
    }

    /// Its address for programs on the same host, which need no broker.
    pub fn direct_address(&self) -> Address {
        self.address.direct.clone()
    }
}

// Ads.
impl Daemon {
    /// The attributes that every daemon's ad has. The `MonitorSelf` figures are those of the whole process.
    pub fn describe(&self) -> AdBuilder {
        let settings = self.settings();
        let mut ad = settings.attributes.edit();
        ad.set("Machine", settings.network.hostname.as_str())
            .set("MyAddress", self.address().to_string())
            .set("CondorVersion", VERSION)
            .set("CondorPlatform", PLATFORM)
            .set("EyrieVersion", env!("CARGO_PKG_VERSION"));
        self.monitor.describe(&mut ad, self.security().session_count());
        if let Some(extend) = &*self.ad_extension.lock() {
            extend(&mut ad);
        }
        ad
    }

    /// Lets a second role that lives in this daemon add to its ad.
    pub fn extend_ad(&self, extend: impl Fn(&mut AdBuilder) + Send + 'static) {
        *self.ad_extension.lock() = Some(Box::new(extend));
    }

    pub fn start_time(&self) -> i64 {
        self.monitor.start_time
    }

    /// Queues an update or an invalidation for every collector. It never waits.
    pub fn advertise(&self, command: Command, ad: Ad) {
        self.advertiser.advertise(command, ad, Secrets::default());
    }

    /// As [`Daemon::advertise`], for an ad with private attributes.
    pub fn advertise_with(&self, command: Command, ad: Ad, secrets: Secrets) {
        self.advertiser.advertise(command, ad, secrets);
    }

    /// Names the collector of this process, which gets the daemon's ads without a connection.
    pub fn set_local_collector(&self, collector: Option<LocalCollector>) {
        self.advertiser.set_local_collector(collector);
    }

    /// Waits until the daemon has advertised itself, and each collector has taken what was queued or has failed to.
    pub async fn first_update_sent(&self) {
        self.advertiser.first_update_sent().await;
    }

    /// Waits until a collector has closed its connection, and so may have lost the daemon's ads.
    pub async fn collector_hung_up(&self) {
        self.advertiser.collector_hung_up().await;
    }

    /// For how long no collector has taken an update, though one was waiting.
    pub fn updates_failing_for(&self) -> Duration {
        self.advertiser.failing_for()
    }

    /// Starts an updater for a collector that is not in `COLLECTOR_HOST`.
    pub fn updater_for(&self, collector: &Address) -> CollectorUpdater {
        CollectorUpdater::start(self.client(), collector, self.settings().update_protocol(collector), Arc::default())
    }

    async fn advertise_each_new_address(self: Arc<Self>, mut address: watch::Receiver<Address>) {
        while address.changed().await.is_ok() {
            self.advertiser.note_new_address();
        }
    }
}

// Calling other daemons.
impl Daemon {
    pub fn security(&self) -> &Security {
        self.dispatcher.security()
    }

    /// The client that dials with this daemon's credentials.
    pub fn client(&self) -> &Arc<DaemonClient> {
        &self.dispatcher.client
    }

    /// See [`DaemonClient::dial`].
    pub async fn dial(
        &self,
        address: &Address,
        command: Command,
        claim: Option<&ClaimId>,
    ) -> Result<Stream, DialError> {
        self.client().dial(address, command, claim).await
    }

    /// Asks the collectors outside this process. See [`DaemonClient::query`].
    pub async fn query(&self, command: Command, query: &Ad) -> Result<Vec<(Ad, Secrets)>, DialError> {
        self.client().query(&self.settings().collectors, command, query).await
    }

    /// Expects one connection: that of the first peer to show the result's connect id to this daemon.
    pub fn expect_reverse_connection(&self) -> Result<ReverseConnection, WireError> {
        self.client().expected_connections.add()
    }

    /// Finds out whether a daemon that has hung up is still there. That peer wrote `address`, so nothing is dialled but
    /// `from`, where its connection came from, the brokers of this process, and those at `trusted_brokers`.
    pub async fn probe(&self, address: &Address, from: IpAddr, trusted_brokers: &[SocketAddr]) -> ProbeResult {
        self.client().probe(address, from, trusted_brokers).await
    }

    /// Lets the probes of every daemon in this process consult the broker, for as long as it lives.
    pub fn add_local_broker(broker: &Arc<impl LocalBroker + 'static>) {
        client::add_local_broker(Arc::<_>::downgrade(broker) as _);
    }
}

impl CommandTable for Daemon {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        self.dispatcher.levels(command)
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        self.dispatcher.all()
    }

    fn refused(&self, from: SocketAddr, host: Option<&str>, why: &SecurityError) {
        self.dispatcher.refused(from, host, why);
    }
}
