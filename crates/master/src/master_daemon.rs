//! The master as a daemon of the pool: its ad, and the commands of `condor_on`, `condor_off` and its own children.
//!
//! It only decodes each command into an order, which the supervisor carries out.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_wire::Command;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::daemon_list::MASTER;
use crate::order::{MasterOrder, OrderSender, StopMode, WhichDaemons};
use crate::readiness::{DaemonState, DaemonStatus, answer_ready_query};

const ADMIN_COMMANDS: [Command; 22] = [
    Command::DAEMONS_ON,
    Command::DAEMONS_OFF,
    Command::DAEMONS_OFF_FAST,
    Command::DAEMONS_OFF_PEACEFUL,
    Command::DAEMONS_OFF_FLEX,
    Command::DAEMON_ON,
    Command::DAEMON_OFF,
    Command::DAEMON_OFF_FAST,
    Command::DAEMON_OFF_PEACEFUL,
    Command::MASTER_OFF,
    Command::MASTER_OFF_FAST,
    Command::RESTART,
    Command::RESTART_PEACEFUL,
    Command::CHILD_ON,
    Command::CHILD_OFF,
    Command::CHILD_OFF_FAST,
    Command::DC_OFF_GRACEFUL,
    Command::DC_OFF_FAST,
    Command::DC_OFF_PEACEFUL,
    Command::DC_OFF_FORCE,
    Command::DC_SET_PEACEFUL_SHUTDOWN,
    Command::DC_SET_FORCE_SHUTDOWN,
];
/// A child's state is a word, such as `Ready`.
const MAX_READY_STATE_BYTES: usize = 200;

#[derive(Clone)]
pub(crate) struct MasterSettings {
    name: Option<String>,
    update_interval: Duration,
    allows_admin_commands: bool,
}

pub(crate) struct MasterDaemon {
    daemon: Arc<Daemon>,
    /// The `Name` of its ad.
    name: String,
    settings: Mutex<MasterSettings>,
    statuses: watch::Sender<Vec<DaemonStatus>>,
    ad_has_changed: Notify,
    /// How the daemons stop when a command does not say. `condor_off -peaceful` sets this first.
    default_stop_mode: Mutex<StopMode>,
    orders: OrderSender,
}

impl MasterSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            name: config.get("MASTER_NAME")?,
            update_interval: config.seconds("MASTER_UPDATE_INTERVAL")?.max(Duration::from_secs(1)),
            allows_admin_commands: config.boolean("ALLOW_ADMIN_COMMANDS")?,
        })
    }
}

impl MasterDaemon {
    /// Its first ad goes out with the first call of [`MasterDaemon::set_statuses`].
    pub(crate) fn start(daemon: Arc<Daemon>, settings: MasterSettings, orders: OrderSender) -> Arc<Self> {
        let master = Arc::new(Self {
            name: daemon.name(settings.name.as_deref()),
            daemon,
            settings: Mutex::new(settings),
            statuses: watch::Sender::new(vec![DaemonStatus::not_running(MASTER, DaemonState::Startup)]),
            ad_has_changed: Notify::new(),
            default_stop_mode: Mutex::new(StopMode::Graceful),
            orders,
        });
        master.route(&ADMIN_COMMANDS, &[AccessLevel::Administrator], Self::admin_command);
        master.route(&[Command::DC_CHILDALIVE], &[AccessLevel::Daemon], Self::child_alive);
        master.route(&[Command::DC_SET_READY], &[AccessLevel::Daemon], Self::set_ready);
        master.route(&[Command::DC_QUERY_READY], &[AccessLevel::Read], |master, request| {
            answer_ready_query(request, master.statuses.subscribe())
        });
        master.daemon.spawn(master.clone().keep_advertising());
        master
    }

    pub(crate) fn reconfigure(&self, settings: MasterSettings) {
        if self.daemon.name(settings.name.as_deref()) != self.name {
            warn!("the new MASTER_NAME takes effect at the next restart");
        }
        *self.settings.lock() = settings;
        self.ad_has_changed.notify_one();
    }

    /// Takes the present state of all the daemons, for its ad and for `condor_who`.
    pub(crate) fn set_statuses(&self, statuses: Vec<DaemonStatus>) {
        if *self.statuses.borrow() == statuses {
            return;
        }
        let earlier = self.statuses.send_replace(statuses);
        if !start_times(&earlier).eq(start_times(&self.statuses.borrow())) {
            self.ad_has_changed.notify_one();
        }
    }

    /// Withdraws its ad.
    pub(crate) fn stop(&self) {
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", "DaemonMaster").set("Name", self.name.as_str());
        self.daemon.advertise(Command::INVALIDATE_MASTER_ADS, query.build());
    }

    fn route<F>(
        self: &Arc<Self>,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: fn(Arc<Self>, CommandRequest) -> F,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let master = self.clone();
        self.daemon.route(commands, levels, move |request| handler(master.clone(), request));
    }

    async fn keep_advertising(self: Arc<Self>) {
        loop {
            let interval = self.settings.lock().update_interval;
            tokio::select! {
                () = tokio::time::sleep(interval) => {}
                () = self.ad_has_changed.notified() => {}
            }
            self.daemon.advertise(Command::UPDATE_MASTER_AD, self.ad());
        }
    }

    fn ad(&self) -> Ad {
        let mut ad = self.daemon.describe();
        ad.set("MyType", "DaemonMaster")
            .set("Name", self.name.as_str())
            .set("MasterIpAddr", self.daemon.address().to_string())
            .set("RealUid", i64::from(nix::unistd::getuid().as_raw()));
        for (name, start_time) in start_times(&self.statuses.borrow()) {
            ad.set(&format!("{name}_StartTime"), start_time);
        }
        ad.build()
    }

    /// One of [`ADMIN_COMMANDS`]. Those for a single daemon are followed by its name. There is no answer.
    async fn admin_command(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = request.command();
        let mode = stop_mode_of(command).unwrap_or(*self.default_stop_mode.lock());
        let order = match command {
            Command::DC_SET_PEACEFUL_SHUTDOWN | Command::DC_SET_FORCE_SHUTDOWN => {
                *self.default_stop_mode.lock() = mode;
                return Ok(AfterCommand::Close);
            }
            Command::DC_OFF_GRACEFUL | Command::DC_OFF_FAST | Command::DC_OFF_PEACEFUL | Command::DC_OFF_FORCE => {
                MasterOrder::Exit(mode)
            }
            _ if !self.settings.lock().allows_admin_commands => {
                return Err(CommandError::Refused("ALLOW_ADMIN_COMMANDS is false".into()));
            }
            Command::DAEMONS_ON => MasterOrder::TurnOn(WhichDaemons::AllButMaster),
            Command::DAEMONS_OFF | Command::DAEMONS_OFF_FAST | Command::DAEMONS_OFF_PEACEFUL => {
                MasterOrder::TurnOff(WhichDaemons::AllButMaster, mode)
            }
            Command::RESTART | Command::RESTART_PEACEFUL => MasterOrder::Restart(WhichDaemons::AllButMaster, mode),
            Command::MASTER_OFF | Command::MASTER_OFF_FAST => MasterOrder::Exit(mode),
            Command::DAEMONS_OFF_FLEX => {
                return Err(CommandError::Refused("Eyrie has neither -drain nor -exec".into()));
            }
            Command::DAEMON_ON | Command::CHILD_ON => {
                MasterOrder::TurnOn(WhichDaemons::Named(request.receive().await?.string()?.to_uppercase()))
            }
            _ => match request.receive().await?.string()?.to_uppercase() {
                name if name == MASTER => MasterOrder::Exit(mode),
                name => MasterOrder::TurnOff(WhichDaemons::Named(name), mode),
            },
        };
        info!(peer = %request.peer().socket(), user = request.peer().user(), "{MASTER} got {command}");
        self.orders.send(order);
        Ok(AfterCommand::Close)
    }

    /// `DC_CHILDALIVE`: a process id, and the seconds within which that child will send the next.
    async fn child_alive(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let pid = message.int()? as u32;
        let seconds = message.int()? as u32;
        self.orders.send(MasterOrder::ChildAlive { pid, within: Duration::from_secs(seconds.into()) });
        Ok(AfterCommand::Close)
    }

    /// `DC_SET_READY`: an ad with a child's `DaemonPID` and its `DaemonState`.
    async fn set_ready(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let ad = request.receive().await?.ad()?;
        let pid = ad.int("DaemonPID").and_then(|pid| u32::try_from(pid).ok());
        let state = ad.string("DaemonState").filter(|state| state.len() <= MAX_READY_STATE_BYTES);
        let (Some(pid), Some(state)) = (pid, state) else {
            return Err(CommandError::Refused("it needs a DaemonPID and a short DaemonState".into()));
        };
        self.orders.send(MasterOrder::ChildReady { pid, state: state.into() });
        Ok(AfterCommand::Close)
    }
}

/// The way of stopping that a command names, if it names one.
fn stop_mode_of(command: Command) -> Option<StopMode> {
    match command {
        Command::DAEMONS_OFF_FAST
        | Command::DAEMON_OFF_FAST
        | Command::MASTER_OFF_FAST
        | Command::CHILD_OFF_FAST
        | Command::DC_OFF_FAST => Some(StopMode::Fast),
        Command::DAEMONS_OFF_PEACEFUL
        | Command::DAEMON_OFF_PEACEFUL
        | Command::RESTART_PEACEFUL
        | Command::DC_OFF_PEACEFUL
        | Command::DC_SET_PEACEFUL_SHUTDOWN => Some(StopMode::Peaceful),
        Command::DC_OFF_FORCE | Command::DC_SET_FORCE_SHUTDOWN => Some(StopMode::Graceful),
        _ => None,
    }
}

/// The name of each daemon that is running, and when it started.
fn start_times(statuses: &[DaemonStatus]) -> impl Iterator<Item = (&str, i64)> {
    statuses.iter().filter_map(|status| Some((status.name.as_str(), status.process?.start_time)))
}
