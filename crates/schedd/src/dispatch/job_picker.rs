//! Chooses the job that a claim runs next, and takes it from the queue.

use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_host::hash::HashSet;
use eyrie_host::{Instant, now};
use eyrie_job::{JobId, attr};

use crate::black_holes::JobKind;
use crate::claim::{MATCHED_CONCURRENCY_LIMITS, MatchedSlot};
use crate::flock::FlockRoute;
use crate::queue::{LockedQueue, QueueHandle, TakenJob};

/// The most autoclusters that are tried. If none fits, the slot goes back to the negotiator.
const MAX_AUTOCLUSTERS_TRIED: usize = 200;
/// Users' expressions may be slow, and other connections wait for this thread.
const MAX_SEARCH_TIME: Duration = Duration::from_millis(50);

/// One search for a job for one slot.
pub(super) struct JobPicker<'a> {
    pub(super) queue: &'a QueueHandle,
    pub(super) slot: &'a MatchedSlot,
    pub(super) max_claims: usize,
    /// The kinds of job for which the slot's worker is a black hole.
    pub(super) avoiding_kinds: HashSet<JobKind>,
    /// Set for another pool's slot.
    pub(super) flock_route: Option<FlockRoute<'a>>,
}

impl JobPicker<'_> {
    /// Takes a job of the autocluster that the negotiator matched with the slot. The fit is not checked again, because
    /// the negotiator may have counted on a preemption.
    pub(super) fn take_like_matched(&self, matched: JobId) -> Option<TakenJob> {
        self.queue.update(|queue| {
            let first = queue.first_like(matched)?;
            let job = queue.job(first)?.ad();
            if *queue.counts().submitter(job) != *self.slot.submitter || self.avoids_worker(job) {
                return None;
            }
            self.take_like(queue, first)
        })
    }

    /// Takes the submitter's most urgent job that fits the slot as it is.
    pub(super) fn take_any_that_fits(&self) -> Option<TakenJob> {
        let candidates = self.queue.read(|queue| {
            if queue.claimed_jobs() >= self.max_claims {
                return Vec::new();
            }
            let requests = queue.resource_requests(&self.slot.submitter).take(MAX_AUTOCLUSTERS_TRIED);
            requests.map(|request| (request.first, request.job)).collect()
        });
        let began = Instant::now();
        for (id, job) in candidates {
            if !self.avoids_worker(&job)
                && fits(&job, &self.slot.ad)
                && let Some(taken) = self.queue.update(|queue| self.take_like(queue, id))
            {
                return Some(taken);
            }
            if began.elapsed() >= MAX_SEARCH_TIME {
                break;
            }
        }
        None
    }

    /// Takes a job of this one's autocluster, since another claim may have taken this very job meanwhile.
    fn take_like(&self, queue: &mut LockedQueue, like: JobId) -> Option<TakenJob> {
        if queue.claimed_jobs() >= self.max_claims {
            return None;
        }
        let id = match &self.flock_route {
            Some(route) => route.pick_job(queue, like),
            None => queue.first_like(like),
        };
        queue.take(id?)
    }

    fn avoids_worker(&self, job: &Ad) -> bool {
        !self.avoiding_kinds.is_empty() && self.avoiding_kinds.contains(&JobKind::of(job))
    }
}

fn fits(job: &Ad, slot: &Ad) -> bool {
    let context = EvalContext::for_policy(now());
    let of_job = |name: &str| context.my(job).target(slot).attribute(&Name::new(name));
    let slot_accepts = |name| context.my(slot).target(job).attribute(&Name::new(name)).is_true();
    let has_enough = |resource: &str| {
        let requested = of_job(&format!("Request{resource}")).as_real();
        requested.zip(slot.real(resource)).is_none_or(|(requested, available)| requested <= available)
    };
    // The negotiator counts this claim against these limits, and no others.
    let limits = slot.string(MATCHED_CONCURRENCY_LIMITS).unwrap_or_default();
    // A claimed slot's `Requirements` speak of who may preempt it, and are often false.
    let slot_policy = if slot.string("State").as_deref() == Some("Claimed") { "Start" } else { "Requirements" };

    of_job(attr::CONCURRENCY_LIMITS).as_str().unwrap_or_default().eq_ignore_ascii_case(&limits)
        && slot.string("MachineResources").unwrap_or("Cpus Memory Disk".into()).split([' ', ',']).all(has_enough)
        && of_job(attr::REQUIREMENTS).is_true()
        && slot_accepts(slot_policy)
        && (slot.attribute("WithinResourceLimits").is_none() || slot_accepts("WithinResourceLimits"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_claimed_slot_takes_a_job_that_its_start_accepts_within_its_resources_and_limits() {
        let slot = ad(r#"State = "Claimed"; Requirements = false; Start = TARGET.Shy =!= true; Memory = 100"#);
        for (job, expected) in [
            ("RequestMemory = 100", true),
            ("RequestMemory = 101", false),
            ("Shy = true", false),
            (r#"ConcurrencyLimits = "licence""#, false),
        ] {
            assert_eq!(fits(&ad(&format!("Requirements = true; {job}")), &slot), expected, "{job}");
        }
    }
}
