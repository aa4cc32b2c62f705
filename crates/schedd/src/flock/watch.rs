//! Jobs become free to leave with time alone, so this looks for them, and has the other pools told.

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::hash::HashMap;
use eyrie_host::{Instant, now};

use crate::job::Status;
use crate::queue::Demand;
use crate::{Schedd, off_thread};

const TICK: Duration = Duration::from_millis(500);
/// Of one submitter. The rest wait for the other pools' cycles.
const MAX_WATCHED: usize = 2000;
const MAX_SURVEYED: usize = 200;
/// The seconds for which a survey holds.
const FRESH: i64 = 60;

/// How many jobs may go, by submitter and pool.
pub(crate) type Going = HashMap<(String, usize), usize>;

impl Schedd {
    pub(crate) async fn keep_flocking(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let schedd = self.clone();
            if !self.settings().flock_to.is_empty() && self.queue.lock().tallies.all.on_workers(Status::Idle) > 0 {
                let (going, unsure) = off_thread(move || schedd.look_at_idle_jobs()).await;
                let has_grown = {
                    let mut notices = self.notices.lock();
                    let old = std::mem::replace(&mut notices.going, going);
                    notices.going.iter().any(|(whose, count)| *count > old.get(whose).copied().unwrap_or(0))
                };
                if has_grown {
                    self.signals.reschedule.notify_one();
                }
                self.signals.advertise.notify_one();
                if !unsure.is_empty() {
                    self.survey(unsure).await;
                }
            }
            tokio::time::sleep((began.elapsed() * 10).clamp(TICK, TICK * 20)).await;
        }
    }

    /// Also gives the autoclusters for which it matters whether the schedd's own pool could run them.
    fn look_at_idle_jobs(&self) -> (Going, Vec<Demand>) {
        let settings = self.settings();
        let mut going = Going::default();
        let mut unsure = Vec::new();
        let submitters = Vec::from_iter(self.queue.lock().tallies.submitters.keys().cloned());
        for submitter in submitters {
            let demands = Vec::from_iter(self.queue.lock().demands(&submitter).take(MAX_WATCHED));
            let mut journeys = Vec::from_iter(settings.flock_to.iter().filter_map(|(pool, _)| self.journey(pool)));
            for demand in demands {
                let mut queue = self.queue.lock();
                for (pool, journey) in (1..).zip(&mut journeys) {
                    *going.entry((submitter.clone(), pool)).or_default() += journey.count(&queue, &demand);
                }
                let is_stale =
                    queue.look(demand.first).is_some_and(|look| look.fits.is_none_or(|(_, time)| now() - time > FRESH));
                if is_stale
                    && unsure.len() < MAX_SURVEYED
                    && journeys.iter().any(|journey| journey.is_costly(&demand.job))
                {
                    unsure.push(demand);
                }
            }
        }
        (going, unsure)
    }
}
