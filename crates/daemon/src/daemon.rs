//! One role's face to the pool: its address, its security and its commands.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_security::{AccessLevel, ClaimId, CommandTable, Security, SecurityError};
use eyrie_wire::{Address, Command, Stream};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::warn;

use crate::advertiser::Advertiser;
use crate::describe::SelfMonitor;
use crate::fd_budget::FD_BUDGET;
use crate::settings::CommonSettings;
use crate::{
    AfterCommand, CommandError, CommandRequest, CpuActivity, DaemonClient, DaemonSettings, DialError, PortRouter,
};

/// What an administrator asked a daemon to pass on to whoever runs it.
#[derive(Debug, PartialEq)]
pub enum AdminRequest {
    Reconfigure,
    /// The daemon with this name in `DAEMON_LIST` was told to exit.
    Exit(String),
    /// The startd has done its work, and is not to be started again.
    Retire,
}

pub struct Daemon {
    name: Arc<str>,
    pub(crate) entrance: PortRouter,
    sock: Option<String>,
    pub(crate) client: Arc<DaemonClient>,
    general: RwLock<Arc<CommonSettings>>,
    routes: RwLock<BTreeMap<Command, Route>>,
    tasks: Mutex<JoinSet<Option<()>>>,
    pub(crate) stopped: watch::Sender<bool>,
    pub(crate) advertiser: Advertiser,
    pub(crate) monitor: SelfMonitor,
}

tokio::task_local! {
    static CURRENT: Arc<str>;
}

type Handling = Pin<Box<dyn Future<Output = Result<AfterCommand, CommandError>> + Send>>;

#[derive(Clone)]
struct Route {
    levels: &'static [AccessLevel],
    activity: Option<CpuActivity>,
    handler: Arc<dyn Fn(CommandRequest) -> Handling + Send + Sync>,
}

impl Daemon {
    /// It answers the commands that every daemon does, once it is attached to `entrance`, where it goes by `sock`
    /// if the port is shared. `name` is its entry in `DAEMON_LIST`.
    pub fn start(
        name: &str,
        settings: DaemonSettings,
        entrance: &PortRouter,
        sock: Option<&str>,
        control: mpsc::Sender<AdminRequest>,
    ) -> Arc<Self> {
        FD_BUDGET.read_limit();
        let DaemonSettings { security, general, user_tables } = settings;
        user_tables.install();
        let daemon = Arc::new(Self {
            client: Arc::new(
                DaemonClient::with(security, general.network.clone(), Some(behind(entrance.direct().clone(), sock)))
                    .at(entrance.public()),
            ),
            name: name.into(),
            entrance: entrance.clone(),
            sock: sock.map(String::from),
            general: RwLock::new(Arc::new(general)),
            routes: RwLock::default(),
            tasks: Mutex::default(),
            stopped: watch::Sender::new(false),
            advertiser: Advertiser::default(),
            monitor: SelfMonitor::new(),
        });
        daemon.advertiser.connect(&daemon.client, &daemon.general());
        crate::builtin::route(&daemon, control);
        daemon.take_callbacks();
        daemon.advertise_each_address();
        let client = daemon.client.clone();
        daemon.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(60)).await;
                client.security.sweep();
            }
        });
        daemon
    }

    pub fn reconfigure(&self, settings: DaemonSettings) {
        FD_BUDGET.read_limit();
        settings.user_tables.install();
        self.security().reconfigure(settings.security);
        self.advertiser.connect(&self.client, &settings.general);
        *self.general.write() = Arc::new(settings.general);
        self.monitor.reconfigured();
    }

    /// Ends its tasks, commands and idle connections, and gives its last ads a moment to leave.
    pub async fn stop(&self) {
        self.halt();
        self.advertiser.finish().await;
    }

    /// Ends its tasks, commands and idle connections at once. That also frees its role, which the routes keep alive.
    pub fn halt(&self) {
        self.stopped.send_replace(true);
        self.routes.write().clear();
        self.tasks.lock().abort_all();
    }

    /// Answers `commands` for peers that hold any one of `levels`. The first level sets the security policy.
    pub fn route<F>(
        &self,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: impl Fn(CommandRequest) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let route = Route { levels, activity: None, handler: Arc::new(move |request| Box::pin(handler(request))) };
        let entry = |&command| (command, Route { activity: activity(command), ..route.clone() });
        self.routes.write().extend(commands.iter().map(entry));
    }

    /// Runs a task until it ends or the daemon stops. If it panics, the process exits.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.add_task(crate::panics::exit_on_panic(task));
    }

    /// As [`Daemon::spawn`], for a task whose loss costs only one peer its connection. A panic ends that task alone.
    pub fn spawn_for_peer(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.add_task(crate::contain_panics(task));
    }

    fn add_task(&self, task: impl Future<Output = Option<()>> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(self.scope(task));
    }

    /// The address to advertise, which changes with the brokers that the port is registered at.
    pub fn address(&self) -> Address {
        behind(self.entrance.public().borrow().clone(), self.sock.as_deref())
    }

    /// Changes whenever [`Daemon::address`] does.
    pub fn moves(&self) -> watch::Receiver<Address> {
        self.entrance.public()
    }

    /// Its address for programs on the same host, which need no broker.
    pub fn direct_address(&self) -> Address {
        behind(self.entrance.direct().clone(), self.sock.as_deref())
    }

    /// Its entry in `DAEMON_LIST`.
    pub fn entry(&self) -> &str {
        &self.name
    }

    /// The entry of the daemon that the calling task works for, so that a line can go to the right log.
    pub fn current() -> Option<Arc<str>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    pub(crate) fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.name.clone(), work)
    }

    pub fn security(&self) -> &Security {
        &self.client.security
    }

    /// It dials with this daemon's credentials.
    pub fn client(&self) -> &Arc<DaemonClient> {
        &self.client
    }

    /// See [`DaemonClient::dial`].
    pub async fn dial(
        &self,
        address: &Address,
        command: Command,
        claim: Option<&ClaimId>,
    ) -> Result<Stream, DialError> {
        self.client.dial(address, command, claim).await
    }

    /// Asks the collectors outside this process. See [`DaemonClient::query`].
    pub async fn query(&self, command: Command, query: &Ad) -> Result<Vec<(Ad, Secrets)>, DialError> {
        self.client.query(&self.general().collectors, command, query).await
    }

    pub(crate) fn general(&self) -> Arc<CommonSettings> {
        self.general.read().clone()
    }

    pub(crate) async fn handle(&self, request: CommandRequest) -> AfterCommand {
        let command = request.command();
        let peer = request.peer().clone();
        let Some(Route { activity, handler, .. }) = self.routes.read().get(&command).cloned() else {
            return AfterCommand::Close;
        };
        let outcome = match activity {
            Some(activity) => activity.watch(handler(request)).await,
            None => handler(request).await,
        };
        outcome.unwrap_or_else(|error| {
            warn!(peer = %peer.socket(), user = peer.user(), "{command} failed: {error}");
            AfterCommand::Close
        })
    }
}

/// What the time spent on a command counts as.
fn activity(command: Command) -> Option<CpuActivity> {
    match command.to_string().split('_').next()? {
        "UPDATE" | "INVALIDATE" | "MERGE" => Some(CpuActivity::Updates),
        "QUERY" | "GET" => Some(CpuActivity::Queries),
        "CCB" => Some(CpuActivity::Ccb),
        _ => None,
    }
}

pub(crate) fn behind(port: Address, sock: Option<&str>) -> Address {
    let Some(sock) = sock else { return port };
    let private = port.param("PrivAddr").and_then(|text| Address::parse(text).ok());
    let port =
        private.into_iter().fold(port, |port, private| port.with("PrivAddr", private.with("sock", sock).to_string()));
    port.with("noUDP", "").with("sock", sock)
}

impl CommandTable for Daemon {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        self.routes.read().get(&command).map(|route| route.levels)
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        self.routes.read().iter().map(|(&command, route)| (command, route.levels)).collect()
    }

    fn refused(&self, from: SocketAddr, host: Option<&str>, why: &SecurityError) {
        crate::incidents::note_refusal(from, host, why);
    }
}
