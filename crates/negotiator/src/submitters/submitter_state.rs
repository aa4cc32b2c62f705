//! One submitter's jobs at one schedd, as last heard of.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_matchmaker::{RejectReason, ResourceRequest, SubmitterMatches};
use eyrie_store::AdRecord;

use crate::last_round::ScheddContact;

const MAX_BACKOFF: Duration = Duration::from_secs(64);

/// What differs between two readings of one autocluster.
const INCIDENTAL: [&str; 4] = ["ClusterId", "ProcId", "GlobalJobId", "_condor_RESOURCE_COUNT"];

pub(crate) struct SubmitterState {
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<AdRecord>,
    pub(crate) contact: ScheddContact,
    pub(crate) freshness: ListFreshness,
    /// Less the jobs that were matched. `None` while the list is not known.
    pub(crate) requests: Option<Arc<Vec<ResourceRequest>>>,
    /// For each request, why it got no more.
    pub(crate) reasons: Vec<Option<RejectReason>>,
    pub(crate) bound: Option<RejectReason>,
    /// Its requests take too long to match, and are left for the next cycle.
    pub(crate) out_of_time: bool,
    /// The ad's idle jobs, less those matched since.
    pub(crate) idle_jobs: usize,
    /// The schedd should be asked again, once it may be.
    pub(super) is_due: bool,
    /// After failures: how long the pause was, and when it ends.
    pub(super) backoff: Option<(Duration, Instant)>,
}

/// A match is made only from a list that has just been read. One for a job that has gone would idle its slot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListFreshness {
    Old,
    BeingRead,
    Fresh,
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

    /// `barred` is why it takes no part, if it does not.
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
            (self.requests, self.reasons) = (Some(Arc::default()), Vec::new());
        } else if !self.is_waiting() {
            self.forget();
        }
    }

    /// A request that has not changed keeps its reason, and so need not be tried on the same slots again.
    pub(super) fn answered(&mut self, requests: Vec<ResourceRequest>) {
        let known = self.requests.iter().flat_map(|known| known.iter()).zip(&self.reasons);
        let known: HashMap<_, _> =
            known.map(|(request, reason)| (autocluster(&request.ad), (&request.ad, reason))).collect();
        let reason = |request: &ResourceRequest| {
            known.get(&autocluster(&request.ad)).filter(|(old, _)| are_alike(old, &request.ad))?.1.clone()
        };
        self.reasons = requests.iter().map(reason).collect();
        (self.requests, self.contact, self.backoff) = (Some(requests.into()), ScheddContact::Answered, None);
    }

    /// Matches that were counted may not have arrived, so the ad's count stands again.
    pub(crate) fn failed(&mut self, why: &str, now: Instant) {
        if self.is_barred() {
            return;
        }
        (self.idle_jobs, self.freshness) = (count(&self.record.ad, "IdleJobs"), ListFreshness::Old);
        let pause = self.backoff.map_or(Duration::from_secs(1), |(last, _)| MAX_BACKOFF.min(last * 2));
        (self.contact, self.backoff) = (ScheddContact::Failed(why.to_owned()), Some((pause, now + pause)));
        self.is_due = self.idle_jobs > 0;
        self.reasons.fill(None);
    }

    /// The requests for one round. `has_gained_room` says whether a quota, ceiling or limit may have gained room.
    pub(crate) fn round_requests(&self, has_gained_room: bool) -> Option<Arc<Vec<ResourceRequest>>> {
        let round_requests = |(request, reason): (&ResourceRequest, &Option<RejectReason>)| {
            let only_new = reason.as_ref().is_some_and(|reason| !has_gained_room || !is_held_back(reason));
            ResourceRequest { only_new, ..request.clone() }
        };
        Some(Arc::new(self.requests.as_ref()?.iter().zip(&self.reasons).map(round_requests).collect()))
    }

    /// Takes note of a round. Matches count only if they are `delivered`; if not, the schedd is asked again.
    pub(crate) fn settle(&mut self, round_requests: &[ResourceRequest], outcome: &SubmitterMatches, delivered: bool) {
        let before = std::mem::replace(&mut self.reasons, vec![None; round_requests.len()]);
        for (request, reason) in &outcome.rejections {
            // What the old slots said still stands.
            let old = before[*request].clone().filter(|_| round_requests[*request].only_new);
            self.reasons[*request] = old.max(Some(reason.clone()));
        }
        (self.bound, self.out_of_time) = (outcome.bound.clone(), outcome.out_of_time);
        if outcome.matches.is_empty() {
            return;
        }
        let Some(requests) = self.requests.as_mut().filter(|_| delivered) else {
            self.is_due = true;
            return;
        };
        for found in &outcome.matches {
            Arc::make_mut(requests)[found.request].count -= found.jobs;
            self.idle_jobs = self.idle_jobs.saturating_sub(found.jobs);
        }
        // A schedd lists only so many jobs at a time.
        if self.idle_jobs > 0 && !self.is_waiting() {
            self.forget();
            self.is_due = true;
        }
    }

    /// The weight of its idle jobs.
    pub(crate) fn demand(&self, is_weighted: bool) -> f64 {
        let listed = self.requests.iter().flat_map(|all| all.iter()).map(|request| request.count).sum();
        let ad = &self.record.ad;
        let jobs = self.idle_jobs.max(listed) as f64;
        let weight = ad.real("WeightedIdleJobs").filter(|weight| is_weighted && (0.0..1e15).contains(weight));
        match (weight, count(ad, "IdleJobs")) {
            (Some(weight), idle @ 1..) => weight * (jobs / idle as f64),
            _ => jobs,
        }
    }

    /// The weight of its running jobs, by the schedd's account.
    pub(crate) fn running(&self, is_weighted: bool) -> f64 {
        let weight = self.record.ad.real("WeightedRunningJobs");
        weight
            .filter(|weight| is_weighted && (0.0..1e15).contains(weight))
            .unwrap_or(count(&self.record.ad, "RunningJobs") as f64)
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
        (self.requests, self.reasons) = (None, Vec::new());
    }
}

/// A slot would take the job, so less usage might let it start.
fn is_held_back(reason: &RejectReason) -> bool {
    *reason > RejectReason::PreemptionRefused
}

fn count(ad: &Ad, name: &str) -> usize {
    ad.int(name).unwrap_or(0).clamp(0, 1 << 31) as usize
}

fn autocluster(request: &Ad) -> Option<&str> {
    request.attribute("AutoClusterId").map(|id| id.text())
}

fn are_alike(old: &Ad, new: &Ad) -> bool {
    let is_incidental = |name: &eyrie_classad::Name| INCIDENTAL.iter().any(|other| name.is(other));
    old.iter().count() == new.iter().count()
        && new
            .iter()
            .all(|own| is_incidental(own.name()) || old.get(own.name()).is_some_and(|its| its.text() == own.text()))
}
