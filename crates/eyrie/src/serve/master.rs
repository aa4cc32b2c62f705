//! The master: its ad, and the commands of `condor_on`, `condor_off` and `condor_restart`.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{CommandError, Daemon, Level, Request, Then};
use eyrie_wire::Command as C;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tracing::info;

use super::plan::MASTER;

/// What the supervisor is to do. `None` means every daemon.
#[derive(Debug, PartialEq)]
pub(super) enum Order {
    Reconfigure,
    On(Option<String>),
    Off(Option<String>),
    Restart(Option<String>),
    Exit,
}

#[derive(Clone)]
pub(super) struct Settings {
    name: Option<String>,
    update_interval: Duration,
    obeys: bool,
}

pub(super) struct Master {
    daemon: Arc<Daemon>,
    name: String,
    settings: Mutex<Settings>,
    /// Each running daemon, and when it started.
    running: Mutex<Vec<(String, i64)>>,
    changed: Notify,
    orders: mpsc::Sender<Order>,
}

#[rustfmt::skip]
const COMMANDS: [C; 13] = [
    C::DAEMONS_ON, C::DAEMONS_OFF, C::DAEMONS_OFF_FAST, C::DAEMONS_OFF_PEACEFUL, C::DAEMONS_OFF_FLEX,
    C::DAEMON_ON, C::DAEMON_OFF, C::DAEMON_OFF_FAST, C::DAEMON_OFF_PEACEFUL,
    C::MASTER_OFF, C::MASTER_OFF_FAST, C::RESTART, C::RESTART_PEACEFUL,
];

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            name: config.get("MASTER_NAME")?,
            update_interval: config.seconds("MASTER_UPDATE_INTERVAL")?.max(Duration::from_secs(1)),
            obeys: config.boolean("ALLOW_ADMIN_COMMANDS")?,
        })
    }
}

impl Master {
    /// Its first ad goes out with the first [`Master::note_running`].
    pub(super) fn start(daemon: Arc<Daemon>, settings: Settings, orders: mpsc::Sender<Order>) -> Arc<Self> {
        let (name, settings) = (daemon.name(settings.name.as_deref()), Mutex::new(settings));
        let master =
            Arc::new(Self { daemon, name, settings, running: Mutex::default(), changed: Notify::new(), orders });
        let this = master.clone();
        master.daemon.route(&COMMANDS, &[Level::Administrator], move |request| this.clone().take_order(request));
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

    pub(super) fn reconfigure(&self, settings: Settings) {
        if self.daemon.name(settings.name.as_deref()) != self.name {
            tracing::warn!("the new MASTER_NAME takes effect at the next restart");
        }
        *self.settings.lock() = settings;
    }

    pub(super) fn note_running(&self, running: impl Iterator<Item = (String, i64)>) {
        *self.running.lock() = running.collect();
        self.changed.notify_one();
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

    /// Graceful, fast and peaceful differ only in how they treat running jobs, and there are none here.
    async fn take_order(self: Arc<Self>, mut request: Request) -> Result<Then, CommandError> {
        if !self.settings.lock().obeys {
            return Err(CommandError::Refused("ALLOW_ADMIN_COMMANDS is false".into()));
        }
        let order = match request.command() {
            C::DAEMONS_ON => Order::On(None),
            C::DAEMONS_OFF | C::DAEMONS_OFF_FAST | C::DAEMONS_OFF_PEACEFUL => Order::Off(None),
            C::RESTART | C::RESTART_PEACEFUL => Order::Restart(None),
            C::MASTER_OFF | C::MASTER_OFF_FAST => Order::Exit,
            C::DAEMONS_OFF_FLEX => return Err(CommandError::Refused("Eyrie has neither -drain nor -exec".into())),
            command => match request.receive().await?.string()?.to_uppercase() {
                name if command == C::DAEMON_ON => Order::On(Some(name)),
                name if name == MASTER => Order::Exit,
                name => Order::Off(Some(name)),
            },
        };
        info!(peer = %request.peer().socket(), user = request.peer().user(), "{MASTER} got {}", request.command());
        // Nobody is listening only when the process is on its way out.
        let _ = self.orders.send(order).await;
        Ok(Then::Close)
    }
}
