//! When several other pools offer slots, their offers are gathered for a moment and then taken best first.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{EvalContext, Name, Value};
use eyrie_daemon::Daemon;
use eyrie_host::now;
use eyrie_job::{JobId, attr};
use parking_lot::Mutex;

use crate::claim::ReceivedMatch;
use crate::dispatch::Dispatcher;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

/// Any more offers are taken as they come.
const MAX_GATHERED: usize = 100_000;
/// The time for what is left of a better pool's partitionable slot to be claimed, before a worse pool gets the jobs.
const LEFTOVERS_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct OfferWindow {
    pub(super) daemon: Arc<Daemon>,
    pub(super) settings: SharedSettings,
    pub(super) queue: QueueHandle,
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) gathered: Mutex<Vec<FlockOffer>>,
}

pub(super) struct FlockOffer {
    received: ReceivedMatch,
    matched_job: Option<JobId>,
    /// The value of `EYRIE_FLOCK_RANK`.
    admin_rank: f64,
    job_rank: f64,
    pool_level: usize,
}

impl OfferWindow {
    /// The first offer opens the window.
    pub(super) fn add(self: &Arc<Self>, received: ReceivedMatch, matched_job: Option<JobId>, pool_level: usize) {
        let settings = self.settings.get();
        let context = EvalContext::for_policy(now());
        let job = matched_job.and_then(|id| self.queue.ad(id)).unwrap_or_default();
        let slot = &received.slot.ad;
        let admin_rank =
            settings.flock.rank.as_ref().map_or(0.0, |rank| as_rank(rank.eval(&context.my(slot).target(&job))));
        let job_rank = as_rank(context.my(&job).target(slot).attribute(&Name::new(attr::RANK)));

        let mut gathered = self.gathered.lock();
        if gathered.len() >= MAX_GATHERED {
            drop(gathered);
            return self.dispatcher.accept_match(received, matched_job);
        }
        if gathered.is_empty() {
            self.daemon.spawn(self.clone().accept_best_after(settings.flock.offer_window));
        }
        gathered.push(FlockOffer { received, matched_job, admin_rank, job_rank, pool_level });
    }

    async fn accept_best_after(self: Arc<Self>, window: Duration) {
        tokio::time::sleep(window).await;
        let mut offers = std::mem::take(&mut *self.gathered.lock());
        offers.sort_by(FlockOffer::best_first);
        let mut pool_with_leftovers = None;
        // Ranks may interleave the pools' offers, and a pause at each change would outlast the matches.
        let mut pauses_left = self.settings.get().flock.pools.len();
        for offer in offers {
            if pool_with_leftovers.take_if(|level| *level != offer.pool_level).is_some() && pauses_left > 0 {
                pauses_left -= 1;
                tokio::time::sleep(LEFTOVERS_PAUSE).await;
            }
            if offer.received.slot.ad.boolean("PartitionableSlot") == Some(true) {
                pool_with_leftovers = Some(offer.pool_level);
            }
            self.dispatcher.accept_match(offer.received, offer.matched_job);
            tokio::task::coop::consume_budget().await;
        }
    }
}

impl FlockOffer {
    fn best_first(&self, other: &Self) -> Ordering {
        let by_admin = other.admin_rank.total_cmp(&self.admin_rank);
        by_admin.then(other.job_rank.total_cmp(&self.job_rank)).then(self.pool_level.cmp(&other.pool_level))
    }
}

/// Anything but a number or a boolean ranks 0. So do NaN and -0, which would not sort as 0 does.
fn as_rank(value: Value) -> f64 {
    match value.as_real().or(value.as_bool().map(f64::from)) {
        Some(rank) if !rank.is_nan() && rank != 0.0 => rank,
        _ => 0.0,
    }
}
