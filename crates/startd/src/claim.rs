//! A schedd's claim on a slot, under which it runs one job after another. Times are Unix time.

use std::net::IpAddr;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_job::attr;
use eyrie_wire::Address;
use tokio::sync::oneshot;

use crate::activation::{Activation, JobTimes};
use crate::claim_id::IssuedClaimId;
use crate::eviction::Eviction;

/// What the negotiator says of a match. It comes with the request for the claim, and no job can change it.
const NEGOTIATOR_ATTRIBUTES: [&str; 3] = ["RemoteGroup", "RemoteNegotiatingGroup", "RemoteAutoregroup"];

/// What a schedd sends with `REQUEST_CLAIM`.
#[derive(Clone)]
pub(crate) struct ClaimRequest {
    /// The job that was matched. Each activation of the claim puts its own job here.
    pub(crate) job: Ad,
    pub(crate) schedd: Address,
    /// Where the request came from. It is `None` if the connection does not show that, as when a broker relays it.
    pub(crate) schedd_ip: Option<IpAddr>,
    pub(crate) alive_interval: i64,
}

pub(crate) struct StartdClaim {
    pub(crate) id: IssuedClaimId,
    pub(crate) request: ClaimRequest,
    /// What the request said of the match, under the names that the slot shows it by.
    pub(crate) match_attributes: Ad,
    pub(crate) concurrency_limits: Option<String>,
    /// The slot's `RANK` of the claim's latest job.
    pub(crate) rank: f64,
    pub(crate) began_at: i64,
    pub(crate) began_while_draining: bool,
    /// When the schedd last showed that it has the claim. The lease counts from here.
    pub(crate) renewed_at: i64,
    /// When the schedd was last sent `ALIVE`.
    pub(crate) asked_at: i64,
    pub(crate) was_activated: bool,
    /// The times of the claim's jobs that have ended.
    pub(crate) past_jobs: JobTimes,
    /// Why the claim must end. An eviction that can still be called off is noted here only once the job has been told.
    pub(crate) eviction: Option<Eviction>,
    /// Whether the schedd has ended the claim itself, and so needs no `RELEASE_CLAIM`.
    pub(crate) is_released_by_schedd: bool,
    /// The job that is running, if one is.
    pub(crate) activation: Option<Activation>,
}

/// A claim that takes over a slot when the present claim has ended.
pub(crate) struct PreemptingClaim {
    pub(crate) claim: StartdClaim,
    /// Wakes the handler of its `REQUEST_CLAIM`, which answers the schedd only then.
    pub(crate) granted: oneshot::Sender<()>,
}

impl StartdClaim {
    pub(crate) fn new(id: IssuedClaimId, request: ClaimRequest, slot_ad: &Ad, now: i64) -> Self {
        Self {
            id,
            match_attributes: match_attributes(&request.job),
            concurrency_limits: concurrency_limits(&request.job, slot_ad, now),
            rank: rank(&request.job, slot_ad, now),
            request,
            began_at: now,
            began_while_draining: false,
            renewed_at: now,
            asked_at: now,
            was_activated: false,
            past_jobs: JobTimes::default(),
            eviction: None,
            is_released_by_schedd: false,
            activation: None,
        }
    }

    /// Makes `job` the claim's job. What it says of the match is replaced by what the claim's request said.
    pub(crate) fn set_job(&mut self, job: &Ad, slot_ad: &Ad, now: i64) {
        let mut trusted = job.edit();
        for name in NEGOTIATOR_ATTRIBUTES {
            match self.match_attributes.attribute(name) {
                Some(attribute) => trusted.copy(name, attribute),
                None => trusted.remove(name),
            };
        }
        self.request.job = trusted.build();
        self.rank = rank(&self.request.job, slot_ad, now);
        self.concurrency_limits = concurrency_limits(&self.request.job, slot_ad, now);
    }

    /// The seconds for which the claim outlasts its schedd's silence.
    pub(crate) fn lease_duration(&self, max_alives_missed: i64) -> i64 {
        let jobs_own = self.request.job.int(attr::JOB_LEASE_DURATION).filter(|lease| *lease > 0);
        jobs_own.unwrap_or(self.request.alive_interval.saturating_mul(max_alives_missed)).clamp(3, 1 << 30)
    }
}

fn rank(job: &Ad, slot: &Ad, now: i64) -> f64 {
    EvalContext::for_policy(now).my(slot).target(job).attribute(&Name::new("Rank")).as_real().unwrap_or(0.0)
}

/// Only values are taken, since an expression could mean something else in the slot's ad.
fn match_attributes(request: &Ad) -> Ad {
    let renamed = [("RemoteOwner", "User"), ("RemoteScheddName", "ScheddName"), ("RemoteProject", "ProjectName")];
    let mut attributes = Ad::builder();
    for (name, source) in NEGOTIATOR_ATTRIBUTES.map(|name| (name, name)).into_iter().chain(renamed) {
        if request.attribute(source).is_some() {
            attributes.set(name, request.value(source));
        }
    }
    if request.attribute("RemoteNegotiatingGroup").is_some() && request.attribute("RemoteAutoregroup").is_none() {
        attributes.set("RemoteAutoregroup", false);
    }
    attributes.build()
}

/// A job's limits depend on the slot if it has `concurrency_limits_expr`.
fn concurrency_limits(job: &Ad, slot: &Ad, now: i64) -> Option<String> {
    let limits = EvalContext::for_policy(now).my(job).target(slot).attribute(&Name::new(attr::CONCURRENCY_LIMITS));
    limits.as_str().map(str::to_lowercase)
}
