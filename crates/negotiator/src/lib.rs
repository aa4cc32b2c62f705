//! The negotiator role.
//!
//! The `pool_state` holds a `inventory` of the `pool`'s slots and a `submitters` of its submitters, and has the matchmaker plan on
//! them. The `cycle` decides when, and talks to the `schedds`. The `accountant` carry usage through time, and `commands`
//! show and edit them.

mod accountant;
mod advertise;
mod claim_ids;
mod commands;
mod cycle;
mod inform;
mod last_round;
mod offline;
mod pacing;
mod pending_matches;
mod pool;
mod pool_state;
mod protocol;
mod round_input;
mod schedds;
mod settings;
mod slot_inventory;
mod statistics;
mod submitters;
mod why;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use accountant::AccountsError;
use accountant::{Accountant, AccountantDb};
use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_store::AdStore;
use last_round::LastRound;
use parking_lot::{Mutex, RwLock};
pub use settings::NegotiatorSettings;
use statistics::CycleHistory;
use tokio::sync::{Notify, watch};

const RESTART_PAUSE: std::time::Duration = std::time::Duration::from_secs(10);

pub struct Negotiator {
    daemon: Arc<Daemon>,
    /// The collector's ads, if it runs in this process.
    store: Mutex<Option<Arc<AdStore>>>,
    name: String,
    settings: RwLock<Arc<NegotiatorSettings>>,
    accountant: Mutex<Accountant>,
    /// Held while the disk is written, so never on an I/O thread.
    database: Mutex<AccountantDb>,
    history: Mutex<CycleHistory>,
    last_round: Mutex<Arc<LastRound>>,
    /// Somebody has asked for a cycle since the last one began.
    cycle_wanted: AtomicBool,
    /// The time of the next cycle may have changed.
    wake: Notify,
    /// The negotiator ad should be sent now.
    announce: Notify,
    stopping: watch::Sender<bool>,
}

#[derive(Debug, thiserror::Error)]
pub enum NegotiatorStartError {
    #[error("the negotiator cannot start: {0}")]
    Accountant(#[from] AccountsError),
}

impl Negotiator {
    /// Without a `store`, each cycle downloads the pool from the collector.
    pub fn start(
        daemon: Arc<Daemon>,
        store: Option<Arc<AdStore>>,
        settings: NegotiatorSettings,
    ) -> Result<Arc<Self>, NegotiatorStartError> {
        let (database, accountant) = AccountantDb::open(&settings.accounting)?;
        let (stopping, mut stopped) = watch::channel(false);
        let negotiator = Arc::new(Self {
            name: daemon.name(settings.name.as_deref()),
            daemon,
            store: Mutex::new(store),
            settings: RwLock::new(settings.into()),
            accountant: Mutex::new(accountant),
            database: Mutex::new(database),
            history: Mutex::default(),
            last_round: Mutex::default(),
            cycle_wanted: AtomicBool::new(false),
            wake: Notify::new(),
            announce: Notify::new(),
            stopping,
        });
        commands::route(&negotiator);
        why::route(&negotiator);
        let running = negotiator.clone();
        negotiator.daemon.spawn(async move {
            tokio::select! {
                _ = stopped.changed() => {}
                () = running.keep_advertising() => {}
                () = running.keep_matching() => {}
            }
        });
        Ok(negotiator)
    }

    /// Takes effect with the next cycle. The name and the accounts file change only with a restart.
    pub fn reconfigure(&self, settings: NegotiatorSettings) {
        let old = self.settings();
        if (&old.name, &old.accounting.file) != (&settings.name, &settings.accounting.file) {
            tracing::warn!("a new NEGOTIATOR_NAME or EYRIE_ACCOUNTS_FILE takes effect only after a restart");
        }
        *self.settings.write() = settings.into();
        self.wake.notify_one();
        self.announce.notify_one();
    }

    /// For when the collector of this process starts or stops. It takes effect with the next cycle.
    pub fn set_store(&self, store: Option<Arc<AdStore>>) {
        *self.store.lock() = store;
    }

    /// Abandons any cycle, saves the accounts and withdraws the negotiator's ads.
    pub async fn stop(self: &Arc<Self>) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
        if let Err(error) = self.save().await {
            tracing::error!("{error}");
        }
        self.off_thread(|negotiator| negotiator.database.lock().export_now(&negotiator.settings().accounting)).await;
        self.withdraw();
    }

    /// Matching evaluates what users write. A panic there starts matching afresh, from the collector's ads, since an exit
    /// would let one job take down the collector too, for as long as the job is queued.
    async fn keep_matching(self: &Arc<Self>) {
        while eyrie_daemon::contain_panics(cycle::run_forever(self.clone())).await.is_none() {
            tracing::error!("matching has failed, and starts afresh in {} s", RESTART_PAUSE.as_secs());
            tokio::time::sleep(RESTART_PAUSE).await;
        }
    }

    fn settings(&self) -> Arc<NegotiatorSettings> {
        self.settings.read().clone()
    }

    fn last_round(&self) -> Arc<LastRound> {
        self.last_round.lock().clone()
    }

    fn want_cycle(&self) {
        self.cycle_wanted.store(true, Ordering::Relaxed);
        self.wake.notify_one();
    }

    /// Returns once the accounts, as they are now, are durable.
    async fn save(self: &Arc<Self>) -> Result<(), AccountsError> {
        self.off_thread(|negotiator| {
            let mut database = negotiator.database.lock();
            let accountant = negotiator.accountant.lock().clone();
            database.save(accountant, &negotiator.settings().accounting)
        })
        .await
    }

    /// Runs what computes at length, or waits for the disk, away from the I/O threads.
    async fn off_thread<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let negotiator = self.clone();
        let counted = move || CpuActivity::Matching.count(|| work(&negotiator));
        match eyrie_host::spawn_blocking(counted).await.map_err(|error| error.try_into_panic()) {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop the caller.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}
