//! The master: its ad, and the commands of `condor_on`, `condor_off` and `condor_restart`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_wire::Command as C;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tracing::info;

use super::daemon_list::MASTER;

/// What the supervisor is to do. `None` means every daemon but the master.
#[derive(Clone)]
pub(super) enum MasterOrder {
    Reconfigure,
    On(Option<String>),
    Off(Option<String>, StopMode),
    Restart(Option<String>, StopMode),
    Exit(StopMode),
    /// The stock daemon with this process id promises to be heard from again within this time.
    Alive(u32, Duration),
    /// Try again to start this daemon of the process.
    Retry(String),
    /// This stock daemon has started or ended.
    Changed(String),
}

/// How a daemon is to treat its running jobs when it stops, from the gentlest on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StopMode {
    Peaceful,
    Graceful,
    Fast,
    Kill,
}

#[derive(Clone)]
pub(super) struct MasterSettings {
    name: Option<String>,
    update_interval: Duration,
    obeys: bool,
}

pub(super) struct MasterDaemon {
    daemon: Arc<Daemon>,
    name: String,
    settings: Mutex<MasterSettings>,
    /// Each running daemon, and when it started.
    running: Mutex<Vec<(String, i64)>>,
    changed: Notify,
    /// Whether a plain order to stop is to let jobs finish.
    is_peaceful: AtomicBool,
    orders: mpsc::UnboundedSender<MasterOrder>,
}

#[rustfmt::skip]
const COMMANDS: [C; 22] = [
    C::DAEMONS_ON, C::DAEMONS_OFF, C::DAEMONS_OFF_FAST, C::DAEMONS_OFF_PEACEFUL, C::DAEMONS_OFF_FLEX,
    C::DAEMON_ON, C::DAEMON_OFF, C::DAEMON_OFF_FAST, C::DAEMON_OFF_PEACEFUL,
    C::MASTER_OFF, C::MASTER_OFF_FAST, C::RESTART, C::RESTART_PEACEFUL,
    C::CHILD_ON, C::CHILD_OFF, C::CHILD_OFF_FAST,
    C::DC_OFF_GRACEFUL, C::DC_OFF_FAST, C::DC_OFF_PEACEFUL, C::DC_OFF_FORCE,
    C::DC_SET_PEACEFUL_SHUTDOWN, C::DC_SET_FORCE_SHUTDOWN,
];

impl MasterSettings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            name: config.get("MASTER_NAME")?,
            update_interval: config.seconds("MASTER_UPDATE_INTERVAL")?.max(Duration::from_secs(1)),
            obeys: config.boolean("ALLOW_ADMIN_COMMANDS")?,
        })
    }
}

impl MasterDaemon {
    /// Its first ad goes out with the first [`Master::note_running`].
    pub(super) fn start(
        daemon: Arc<Daemon>,
        settings: MasterSettings,
        orders: mpsc::UnboundedSender<MasterOrder>,
    ) -> Arc<Self> {
        let name = daemon.name(settings.name.as_deref());
        let settings = Mutex::new(settings);
        let master = Arc::new(Self {
            daemon,
            name,
            settings,
            running: Mutex::default(),
            changed: Notify::new(),
            is_peaceful: false.into(),
            orders,
        });
        let this = master.clone();
        master.daemon.route(&COMMANDS, &[AccessLevel::Administrator], move |request| this.clone().take_order(request));
        let this = master.clone();
        master
            .daemon
            .route(&[C::DC_CHILDALIVE], &[AccessLevel::Daemon], move |request| this.clone().take_promise(request));
        // Only `condor_who -wait` would use the news, and that is not answered.
        master.daemon.route(&[C::DC_SET_READY], &[AccessLevel::Daemon], async |_| Ok(AfterCommand::Close));
        let this = master.clone();
        master.daemon.spawn(async move {
            loop {
                let interval = this.settings.lock().update_interval;
                let _ = tokio::time::timeout(interval, this.changed.notified()).await;
                this.advertise();
            }
        });
        master
    }

    pub(super) fn reconfigure(&self, settings: MasterSettings) {
        if self.daemon.name(settings.name.as_deref()) != self.name {
            tracing::warn!("the new MASTER_NAME takes effect at the next restart");
        }
        *self.settings.lock() = settings;
        self.changed.notify_one();
    }

    pub(super) fn note_running(&self, running: impl Iterator<Item = (String, i64)>) {
        let running: Vec<_> = running.collect();
        if std::mem::replace(&mut *self.running.lock(), running.clone()) != running {
            self.changed.notify_one();
        }
    }

    pub(super) fn stop(&self) {
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", "DaemonMaster").set("Name", self.name.as_str());
        self.daemon.advertise(C::INVALIDATE_MASTER_ADS, query.build());
    }

    fn advertise(&self) {
        let mut ad = self.daemon.describe();
        ad.set("MyType", "DaemonMaster")
            .set("Name", self.name.as_str())
            .set("MasterIpAddr", self.daemon.address().to_string());
        ad.set("RealUid", i64::from(nix::unistd::getuid().as_raw()));
        for (name, started) in &*self.running.lock() {
            ad.set(&format!("{name}_StartTime"), *started);
        }
        self.daemon.advertise(C::UPDATE_MASTER_AD, ad.build());
    }

    async fn take_order(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = request.command();
        let manner = match command {
            C::DAEMONS_OFF_FAST | C::DAEMON_OFF_FAST | C::MASTER_OFF_FAST | C::CHILD_OFF_FAST | C::DC_OFF_FAST => {
                StopMode::Fast
            }
            C::DAEMONS_OFF_PEACEFUL | C::DAEMON_OFF_PEACEFUL | C::RESTART_PEACEFUL | C::DC_OFF_PEACEFUL => {
                StopMode::Peaceful
            }
            C::DC_OFF_FORCE => StopMode::Graceful,
            _ if self.is_peaceful.load(Relaxed) => StopMode::Peaceful,
            _ => StopMode::Graceful,
        };
        let order = match command {
            C::DC_SET_PEACEFUL_SHUTDOWN | C::DC_SET_FORCE_SHUTDOWN => {
                self.is_peaceful.store(command == C::DC_SET_PEACEFUL_SHUTDOWN, Relaxed);
                return Ok(AfterCommand::Close);
            }
            C::DC_OFF_GRACEFUL | C::DC_OFF_FAST | C::DC_OFF_PEACEFUL | C::DC_OFF_FORCE => MasterOrder::Exit(manner),
            _ if !self.settings.lock().obeys => {
                return Err(CommandError::Refused("ALLOW_ADMIN_COMMANDS is false".into()));
            }
            C::DAEMONS_ON => MasterOrder::On(None),
            C::DAEMONS_OFF | C::DAEMONS_OFF_FAST | C::DAEMONS_OFF_PEACEFUL => MasterOrder::Off(None, manner),
            C::RESTART | C::RESTART_PEACEFUL => MasterOrder::Restart(None, manner),
            C::MASTER_OFF | C::MASTER_OFF_FAST => MasterOrder::Exit(manner),
            C::DAEMONS_OFF_FLEX => return Err(CommandError::Refused("Eyrie has neither -drain nor -exec".into())),
            _ => match request.receive().await?.string()?.to_uppercase() {
                name if [C::DAEMON_ON, C::CHILD_ON].contains(&command) => MasterOrder::On(Some(name)),
                name if name == MASTER => MasterOrder::Exit(manner),
                name => MasterOrder::Off(Some(name), manner),
            },
        };
        info!(peer = %request.peer().socket(), user = request.peer().user(), "{MASTER} got {command}");
        self.pass_on(order)
    }

    /// `DC_CHILDALIVE`: a process id, and the seconds within which it will send the next.
    async fn take_promise(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let pid = message.int()? as u32;
        let seconds = message.int()? as u32;
        self.pass_on(MasterOrder::Alive(pid, Duration::from_secs(seconds.into())))
    }

    fn pass_on(&self, order: MasterOrder) -> Result<AfterCommand, CommandError> {
        self.orders
            .send(order)
            .map(|()| AfterCommand::Close)
            .map_err(|_| CommandError::Refused("Eyrie is stopping".into()))
    }
}
