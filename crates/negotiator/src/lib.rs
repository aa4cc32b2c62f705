//! The negotiator, which matches the schedds' idle jobs with the pool's slots.
//!
//! It runs a negotiation cycle every `NEGOTIATOR_INTERVAL`, and between cycles a smaller round whenever a slot comes
//! free or a job arrives. `cycle` decides when each step happens:
//!
//! 1. `pool` gets the slot and submitter ads from the collector.
//! 2. `pool_state` digests them into a `slot_inventory` and a table of `submitters`, and has the `accountant` update
//!    the priorities.
//! 3. `schedds` fetches each submitter's resource requests, by the messages of `protocol`.
//! 4. `round_input` puts all that to [`eyrie_matchmaker`], which makes a plan.
//! 5. `schedds` sends the matches with their `claim_ids`. They stay in `pending_matches` until the collector shows the
//!    claims.
//! 6. `advertise` publishes the `statistics` and the accounts, and `last_round` keeps the outcome for `why`.
//!
//! `negotiator` holds what those steps share, and `commands` serves `condor_userprio` and `condor_reschedule`.

mod accountant;
mod advertise;
mod claim_ids;
mod commands;
mod cycle;
mod inform;
mod last_round;
mod negotiator;
mod offline;
mod pacing;
mod pending_matches;
mod permits;
mod pool;
mod pool_state;
mod protocol;
mod round_input;
mod schedds;
mod settings;
mod shared;
mod slot_inventory;
mod statistics;
mod submitters;
mod why;

use std::sync::Arc;
use std::time::Duration;

pub use accountant::AccountsError;
use eyrie_daemon::Daemon;
use eyrie_store::AdStore;
pub use negotiator::Negotiator;
pub use settings::NegotiatorSettings;

/// How long matching rests after a panic.
const RESTART_PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum NegotiatorStartError {
    #[error("the negotiator cannot start: {0}")]
    Accounts(#[from] AccountsError),
}

impl Negotiator {
    /// Opens the accountant's database, and starts to negotiate and to answer commands.
    ///
    /// `store` holds the ads of a collector in this process. Without one, each cycle downloads the pool.
    pub fn start(
        daemon: Arc<Daemon>,
        store: Option<Arc<AdStore>>,
        settings: NegotiatorSettings,
    ) -> Result<Arc<Self>, NegotiatorStartError> {
        let negotiator = Arc::new(Self::open(daemon, store, settings)?);
        let mut stopped = negotiator.shared.stopping.subscribe();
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

    /// Takes new settings, from the next cycle on. The name and the accountant's database change only with a restart.
    pub fn reconfigure(&self, settings: NegotiatorSettings) {
        let old = self.settings();
        if (&old.name, &old.accounting.file) != (&settings.name, &settings.accounting.file) {
            tracing::warn!("a new NEGOTIATOR_NAME or EYRIE_ACCOUNTS_FILE takes effect only after a restart");
        }
        *self.settings.write() = settings.into();
        self.wake.notify_one();
        self.announce.notify_one();
    }

    /// Tells the negotiator that the collector of this process has started or stopped. It takes effect with the next
    /// cycle.
    pub fn set_store(&self, store: Option<Arc<AdStore>>) {
        *self.store.lock() = store;
    }

    /// Abandons any cycle, saves the accounts and withdraws the negotiator's ads.
    pub async fn stop(self: &Arc<Self>) {
        self.shared.stopping.send_replace(true);
        self.shared.stopping.closed().await;
        if let Err(error) = self.save().await {
            tracing::error!("{error}");
        }
        self.off_thread(|negotiator| negotiator.database.lock().export_now(&negotiator.settings().accounting)).await;
        self.withdraw();
    }

    /// Runs the cycles, and starts them afresh after a panic. Matching evaluates what users write, so exiting would let
    /// one job keep the collector down too, for as long as it is queued.
    async fn keep_matching(self: &Arc<Self>) {
        while eyrie_daemon::contain_panics(cycle::run_forever(self.clone())).await.is_none() {
            tracing::error!("matching has failed, and starts afresh in {} s", RESTART_PAUSE.as_secs());
            tokio::time::sleep(RESTART_PAUSE).await;
        }
    }
}
