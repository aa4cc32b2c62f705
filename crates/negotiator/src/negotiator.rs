//! The state that the negotiator's tasks and command handlers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_store::AdStore;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};

use crate::accountant::{AccountantDb, AccountsError};
use crate::last_round::LastRound;
use crate::permits::NegotiatorPermits;
use crate::pool::{PoolAds, PoolDownloadError};
use crate::settings::NegotiatorSettings;
use crate::shared::SharedState;
use crate::statistics::CycleHistory;

/// A running negotiator.
pub struct Negotiator {
    pub(crate) daemon: Arc<Daemon>,
    /// The collector's ads, if it runs in this process.
    pub(crate) store: Mutex<Option<Arc<AdStore>>>,
    pub(crate) name: Arc<str>,
    pub(crate) settings: RwLock<Arc<NegotiatorSettings>>,
    pub(crate) shared: SharedState,
    /// The accountant's database. Its lock is held while the disk is written, so it is never taken on an I/O thread.
    pub(crate) database: Mutex<AccountantDb>,
    pub(crate) history: Mutex<CycleHistory>,
    /// Whether a `RESCHEDULE` has come since the last cycle began.
    pub(crate) cycle_wanted: AtomicBool,
    /// Wakes the cycle's task when the time of the next cycle may have changed.
    pub(crate) wake: Notify,
    /// Has the negotiator ad sent at once.
    pub(crate) announce: Notify,
    pub(crate) permits: Arc<NegotiatorPermits>,
}

impl Negotiator {
    /// Reads the accountant's database. Nothing runs yet.
    pub(crate) fn open(
        daemon: Arc<Daemon>,
        store: Option<Arc<AdStore>>,
        settings: NegotiatorSettings,
    ) -> Result<Self, AccountsError> {
        let (database, accountant) = AccountantDb::open(&settings.accounting)?;
        let stopping = watch::Sender::new(false);
        Ok(Self {
            name: daemon.name(settings.name.as_deref()).into(),
            daemon,
            store: Mutex::new(store),
            settings: RwLock::new(settings.into()),
            shared: SharedState { accountant: Mutex::new(accountant), last_round: Mutex::default(), stopping },
            database: Mutex::new(database),
            history: Mutex::default(),
            cycle_wanted: AtomicBool::new(false),
            wake: Notify::new(),
            announce: Notify::new(),
            permits: Arc::default(),
        })
    }

    pub(crate) fn settings(&self) -> Arc<NegotiatorSettings> {
        self.settings.read().clone()
    }

    pub(crate) fn last_round(&self) -> Arc<LastRound> {
        self.shared.last_round.lock().clone()
    }

    /// Every slot with its whole ad, whatever the constraints say.
    pub(crate) async fn whole_pool(&self) -> Result<PoolAds, PoolDownloadError> {
        let store = self.store.lock().clone();
        match store {
            Some(store) => Ok(PoolAds::of(&store)),
            None => PoolAds::download(&self.daemon, None).await,
        }
    }

    pub(crate) fn want_cycle(&self) {
        self.cycle_wanted.store(true, Ordering::Relaxed);
        self.wake.notify_one();
    }

    /// Returns once the accounts, as they are now, are durable.
    pub(crate) async fn save(self: &Arc<Self>) -> Result<(), AccountsError> {
        self.off_thread(|negotiator| {
            let mut database = negotiator.database.lock();
            let accountant = negotiator.shared.accountant.lock().clone();
            database.save(accountant, &negotiator.settings().accounting)
        })
        .await
    }

    /// Runs what computes at length, or waits for the disk, away from the I/O threads.
    pub(crate) async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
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
