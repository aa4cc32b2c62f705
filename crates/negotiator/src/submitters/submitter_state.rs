//! One submitter: its resource requests as last read, and why they are still waiting.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_job::attr;
use eyrie_matchmaker::{RejectReason, ResourceRequest, SubmitterMatches};
use eyrie_store::AdRecord;
use eyrie_why::ScheddContact;

use crate::settings::DemandUnit;

const MAX_BACKOFF: Duration = Duration::from_secs(64);

/// The attributes that may differ between two requests of the same autocluster.
const INCIDENTAL: [&str; 4] = [attr::CLUSTER_ID, attr::PROC_ID, "GlobalJobId", "_condor_RESOURCE_COUNT"];

pub(crate) struct SubmitterState {
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<AdRecord>,
    pub(crate) contact: ScheddContact,
    pub(crate) freshness: ListFreshness,
    /// Its requests, less the jobs that have been matched. `None` while they are not known.
    pub(crate) requests: Option<Arc<Vec<ResourceRequest>>>,
    /// For each request, why it got no more slots.
    pub(crate) reasons: Vec<Option<RejectReason>>,
    /// What would keep it from one more slot, were one free.
    pub(crate) bound: Option<RejectReason>,
    /// Whether its requests take so long to match that they are left for the next cycle.
    pub(crate) out_of_time: bool,
    /// The ad's idle jobs, less those matched since.
    pub(crate) idle_jobs: usize,
    /// Whether its requests should be read again, as soon as the schedd may be asked.
    pub(super) is_due: bool,
    pub(super) backoff: Option<NegotiateBackoff>,
}

/// How recently a submitter's requests were read. Only a fresh list gets matches, since a match for a job that has gone
/// would leave its slot idle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListFreshness {
    Old,
    BeingRead,
    Fresh,
}

/// The pause after a failed exchange. It doubles with each further failure.
#[derive(Clone, Copy)]
pub(super) struct NegotiateBackoff {
    pause: Duration,
    pub(super) until: Instant,
}

/// Which rejected requests a round tries on every slot again. The others are tried only on new slots.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RetryScope {
    None,
    /// Those that a share, quota, ceiling or concurrency limit held back, since that may have gained room.
    HeldBack,
}

/// Whether a round's matches go to the schedd.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MatchDelivery {
    Sent,
    /// The requests were too old to match from, so they will be read again.
    Withheld,
}

impl SubmitterState {
    pub(super) fn new(record: Arc<AdRecord>) -> Self {
        Self {
            record,
            contact: ScheddContact::Awaited,
            freshness: ListFreshness::Old,
            requests: None,
            reasons: Vec::new(),
            bound: None,
            out_of_time: false,
            idle_jobs: 0,
            is_due: false,
            backoff: None,
        }
    }

    /// Takes in a new submitter ad. `barred` is why the submitter takes no part in matching, if it does not.
    pub(super) fn advertised(&mut self, record: Arc<AdRecord>, barred: Option<ScheddContact>) {
        self.idle_jobs = count(&record.ad, "IdleJobs");
        self.is_due = self.idle_jobs > 0 && barred.is_none();
        self.record = record;
        match barred {
            Some(contact) => self.contact = contact,
            None if self.is_barred() || (self.idle_jobs == 0 && self.has_failed()) => {
                self.contact = ScheddContact::Awaited
            }
            None => {}
        }
        if !self.is_due {
            self.requests = Some(Arc::default());
            self.reasons = Vec::new();
        } else if !self.is_waiting() {
            self.forget();
        }
    }

    /// Takes in a new list of requests. One that has not changed keeps its reason, and so need not be tried on the same
    /// slots again.
    pub(super) fn answered(&mut self, requests: Vec<ResourceRequest>) {
        let known = self.requests.iter().flat_map(|known| known.iter()).zip(&self.reasons);
        let known: HashMap<_, _> =
            known.map(|(request, reason)| (autocluster(&request.ad), (&request.ad, reason))).collect();
        let reason = |request: &ResourceRequest| {
            known.get(&autocluster(&request.ad)).filter(|(old, _)| are_alike(old, &request.ad))?.1.clone()
        };
        self.reasons = requests.iter().map(reason).collect();
        self.requests = Some(requests.into());
        self.contact = ScheddContact::Answered;
        self.backoff = None;
    }

    /// Notes a failed exchange. Matches that were counted may not have arrived, so the ad's count of idle jobs stands
    /// again.
    pub(crate) fn failed(&mut self, why: &str, now: Instant) {
        if self.is_barred() {
            return;
        }
        self.idle_jobs = count(&self.record.ad, "IdleJobs");
        self.freshness = ListFreshness::Old;
        let pause = self.backoff.map_or(Duration::from_secs(1), |last| MAX_BACKOFF.min(last.pause * 2));
        self.contact = ScheddContact::Failed(why.to_owned());
        self.backoff = Some(NegotiateBackoff { pause, until: now + pause });
        self.is_due = self.idle_jobs > 0;
        self.reasons.fill(None);
    }

    /// The requests as the matchmaker gets them for one round.
    pub(crate) fn round_requests(&self, retry: RetryScope) -> Option<Arc<Vec<ResourceRequest>>> {
        let round_requests = |(request, reason): (&ResourceRequest, &Option<RejectReason>)| {
            let only_new = reason.as_ref().is_some_and(|reason| retry == RetryScope::None || !is_held_back(reason));
            ResourceRequest { only_new, ..request.clone() }
        };
        Some(Arc::new(self.requests.as_ref()?.iter().zip(&self.reasons).map(round_requests).collect()))
    }

    /// Takes in what a round made of the requests in `round_requests`.
    pub(crate) fn settle(
        &mut self,
        round_requests: &[ResourceRequest],
        outcome: &SubmitterMatches,
        delivery: MatchDelivery,
    ) {
        let before = std::mem::replace(&mut self.reasons, vec![None; round_requests.len()]);
        for (request, reason) in &outcome.rejections {
            // A request that saw only the new slots keeps the reason that the other slots gave, if that is the
            // weightier.
            let old = if round_requests[*request].only_new { before[*request].clone() } else { None };
            self.reasons[*request] = old.max(Some(reason.clone()));
        }
        self.bound = outcome.bound.clone();
        self.out_of_time = outcome.out_of_time;
        if outcome.matches.is_empty() {
            return;
        }
        let requests = match &mut self.requests {
            Some(requests) if delivery == MatchDelivery::Sent => requests,
            _ => {
                self.is_due = true;
                return;
            }
        };
        for found in &outcome.matches {
            Arc::make_mut(requests)[found.request].count -= found.jobs;
            self.idle_jobs = self.idle_jobs.saturating_sub(found.jobs);
        }
        // A schedd lists only so many jobs at a time, so there may be more behind those that were matched.
        if self.idle_jobs > 0 && !self.is_waiting() {
            self.forget();
            self.is_due = true;
        }
    }

    /// The weight of its idle jobs.
    pub(crate) fn demand(&self, unit: DemandUnit) -> f64 {
        let listed = self.requests.iter().flat_map(|all| all.iter()).map(|request| request.count).sum();
        let ad = &self.record.ad;
        let jobs = self.idle_jobs.max(listed) as f64;
        let weight =
            ad.real("WeightedIdleJobs").filter(|weight| unit == DemandUnit::SlotWeight && (0.0..1e15).contains(weight));
        match (weight, count(ad, "IdleJobs")) {
            (Some(weight), idle @ 1..) => weight * (jobs / idle as f64),
            _ => jobs,
        }
    }

    /// The weight of its running jobs, as its submitter ad gives it.
    pub(crate) fn running(&self, unit: DemandUnit) -> f64 {
        let weight = self.record.ad.real("WeightedRunningJobs");
        weight.filter(|weight| unit == DemandUnit::SlotWeight && (0.0..1e15).contains(weight)).unwrap_or(count(
            &self.record.ad,
            "RunningJobs",
        )
            as f64)
    }

    pub(crate) fn has_jobs(&self) -> bool {
        !self.is_barred() && count(&self.record.ad, "IdleJobs") + count(&self.record.ad, "RunningJobs") > 0
    }

    /// Whether a request is known to want a slot.
    pub(crate) fn is_waiting(&self) -> bool {
        self.requests.iter().flat_map(|all| all.iter()).any(|request| request.count > 0)
    }

    pub(crate) fn is_held_back(&self) -> bool {
        self.reasons.iter().flatten().any(is_held_back)
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.contact, ScheddContact::Failed(_))
    }

    pub(super) fn is_barred(&self) -> bool {
        matches!(self.contact, ScheddContact::Excluded | ScheddContact::Skipped)
    }

    fn forget(&mut self) {
        self.requests = None;
        self.reasons = Vec::new();
    }
}

/// Whether a slot would take the job, so that less usage might let it start.
fn is_held_back(reason: &RejectReason) -> bool {
    *reason > RejectReason::PreemptionRefused
}

fn count(ad: &Ad, name: &str) -> usize {
    ad.int(name).unwrap_or(0).clamp(0, 1 << 31) as usize
}

fn autocluster(request: &Ad) -> Option<&str> {
    request.attribute("AutoClusterId").map(|id| id.text())
}

/// Whether two requests match the same slots.
fn are_alike(old: &Ad, new: &Ad) -> bool {
    let is_incidental = |name: &eyrie_classad::Name| INCIDENTAL.iter().any(|other| name.is(other));
    old.iter().count() == new.iter().count()
        && new
            .iter()
            .all(|own| is_incidental(own.name()) || old.get(own.name()).is_some_and(|its| its.text() == own.text()))
}
