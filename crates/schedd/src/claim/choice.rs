//! Which job a claim runs next.

use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_host::{Instant, now};
use eyrie_job::attr;

use super::Claim;
use crate::job::JobId;
use crate::queue::{Queue, Taken};
use crate::suspects::JobKind;

/// The most autoclusters that are tried. If none suits, the slot goes back to the negotiator.
const MAX_TRIED: usize = 200;
/// The same, for users' expressions that are slow: other connections wait for this thread.
const MAX_TIME: Duration = Duration::from_millis(50);

impl Claim {
    /// The negotiator has matched the slot with jobs like `named`, perhaps counting on a preemption, so that is not
    /// checked again. Any other job must suit the slot as it is.
    pub(super) fn choose(&self, named: Option<JobId>, is_new: bool) -> Option<Taken> {
        let schedd = &self.schedd;
        let most = self.schedd.most_claims();
        let shunning = schedd.suspects.lock().kinds_that_shun(&self.submitter, &self.worker(), schedd.suspicion());
        let may_come = |job: &Ad| shunning.is_empty() || !shunning.contains(&JobKind::of(job));
        let journey = match self.slot.string("RemotePool") {
            Some(pool) => Some(schedd.journey(&pool)?),
            None => None,
        };
        let take_like = |queue: &mut Queue, id| {
            let first = journey.as_ref().map_or_else(|| queue.first_like(id), |journey| journey.pick(queue, id));
            queue.take(first?)
        };
        // An old claim's last job has just made room, unless the limit was lowered.
        let mut queue = Some(schedd.queue.lock()).filter(|queue| queue.claimed() < most)?;
        let is_own = |id: &JobId| {
            queue.job(*id).is_some_and(|job| *queue.tallies.submitter(&job.ad) == *self.submitter && may_come(&job.ad))
        };
        let first = named.filter(|_| is_new).and_then(|id| queue.first_like(id)).filter(is_own);
        if let Some(job) = first.and_then(|first| take_like(&mut queue, first)) {
            return Some(job);
        }
        let candidates = Vec::from_iter(queue.demands(&self.submitter).take(MAX_TRIED).map(|it| (it.first, it.job)));
        drop(queue);
        let began = Instant::now();
        let in_time = candidates.iter().enumerate().take_while(|(tried, _)| *tried == 0 || began.elapsed() < MAX_TIME);
        in_time.map(|(_, candidate)| candidate).filter(|(_, job)| may_come(job) && self.suits(job)).find_map(
            |(id, _)| {
                let mut queue = Some(schedd.queue.lock()).filter(|queue| queue.claimed() < most)?;
                // Another claim may have taken that very job meanwhile.
                take_like(&mut queue, *id)
            },
        )
    }

    fn suits(&self, job: &Ad) -> bool {
        let context = EvalContext::modest(now());
        let slot = &self.slot;
        let of_job = |name| context.my(job).target(slot).attribute(&Name::new(name));
        // The negotiator counts this claim against these limits, and no others.
        let limits = slot.string("MatchedConcurrencyLimits").unwrap_or_default();
        let fits = |resource: &str| {
            let asked = context.my(job).target(slot).attribute(&Name::new(&format!("Request{resource}"))).as_real();
            asked.zip(slot.real(resource)).is_none_or(|(asked, there)| asked <= there)
        };
        let is_willing = |name| context.my(slot).target(job).attribute(&Name::new(name)).is_true();
        // A claimed slot's `Requirements` speak of who may preempt it, and are often false.
        let own_terms = if slot.string("State").as_deref() == Some("Claimed") { "Start" } else { "Requirements" };
        of_job(attr::CONCURRENCY_LIMITS).as_str().unwrap_or_default().eq_ignore_ascii_case(&limits)
            && slot.string("MachineResources").unwrap_or("Cpus Memory Disk".into()).split([' ', ',']).all(fits)
            && of_job("Requirements").is_true()
            && is_willing(own_terms)
            && (slot.attribute("WithinResourceLimits").is_none() || is_willing("WithinResourceLimits"))
    }
}
