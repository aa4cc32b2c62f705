//! Offers of several other pools are gathered for a moment, and taken best first.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{EvalContext, Name, Value};
use eyrie_host::now;

use crate::Schedd;
use crate::claim::Offer;
use crate::job::JobId;

/// Any more are taken as they come.
const MAX_HELD: usize = 100_000;
/// For what is left of a better partitionable slot to be claimed.
const LEFTOVERS: Duration = Duration::from_secs(1);

pub(crate) struct Held {
    offer: Offer,
    named: Option<JobId>,
    /// The administrator's rank, the job's, and the pool's place in `FLOCK_TO`, negated.
    merit: [f64; 3],
}

impl Schedd {
    /// `pool` counts from 1.
    pub(crate) fn compare(self: &Arc<Self>, offer: Offer, named: Option<JobId>, pool: usize) {
        let settings = self.settings();
        let context = EvalContext::modest(now());
        let job = named.and_then(|id| Some(self.queue.lock().job(id)?.ad.clone())).unwrap_or_default();
        let number = |value: Value| {
            value.as_real().or(value.as_bool().map(f64::from)).filter(|it| !it.is_nan()).unwrap_or(0.0) + 0.0
        };
        let of_admin = settings
            .preferences
            .rank
            .as_ref()
            .map_or(0.0, |rank| number(rank.eval(&context.my(&offer.slot).target(&job))));
        let of_job = number(context.my(&job).target(&offer.slot).attribute(&Name::new("Rank")));
        let mut held = self.offers.lock();
        if held.len() >= MAX_HELD {
            drop(held);
            return self.consider(offer, named);
        }
        if held.is_empty() {
            self.daemon.spawn(self.clone().take_best(settings.preferences.window));
        }
        held.push(Held { offer, named, merit: [of_admin, of_job, -(pool as f64)] });
    }

    async fn take_best(self: Arc<Self>, window: Duration) {
        tokio::time::sleep(window).await;
        let mut held = std::mem::take(&mut *self.offers.lock());
        held.sort_by(|a, b| b.merit.partial_cmp(&a.merit).unwrap_or(std::cmp::Ordering::Equal));
        let mut carved_in = None;
        let mut pauses = 0..self.settings().flock_to.len();
        for Held { offer, named, merit: [.., pool] } in held {
            if carved_in.take_if(|better| *better != pool).is_some() && pauses.next().is_some() {
                tokio::time::sleep(LEFTOVERS).await;
            }
            if offer.slot.boolean("PartitionableSlot") == Some(true) {
                carved_in = Some(pool);
            }
            self.consider(offer, named);
            tokio::task::coop::consume_budget().await;
        }
    }
}
