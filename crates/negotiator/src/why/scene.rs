//! The pool and the findings, in the terms of the analysis.

use std::time::Duration;

use eyrie_classad::{Ad, Name};
use eyrie_host::Instant;
use eyrie_matchmaker::{Policy, Protocols, Reason, Standing};
use eyrie_store::Record;
use eyrie_why::{Availability, Hold, Request, Scene, Slot, Submitter, Views};

use crate::Settings;
use crate::findings::{Contact, Finding, Findings};
use crate::pool::Pool;

const TIME_LIMIT: Duration = Duration::from_secs(5);

struct Matching<'a> {
    policy: &'a Policy,
    submitters: &'a [Finding],
}

/// Only a record's `ad` goes into the scene, and an `Ad` cannot hold a private attribute.
pub(super) fn with<T>(pool: &Pool, findings: &Findings, settings: &Settings, analyse: impl FnOnce(&Scene) -> T) -> T {
    let now = eyrie_host::now();
    let start = Instant::now();
    let policy = &*settings.policy;
    let slot = |record: &Record| {
        Some(Slot {
            availability: availability(record, findings, settings.shutdown_margin, now)?,
            ad: record.ad.clone(),
        })
    };
    let preemption = policy.preemption.as_ref();
    let policies = [
        ("NEGOTIATOR_PRE_JOB_RANK", policy.pre_job_rank.as_ref()),
        ("NEGOTIATOR_POST_JOB_RANK", policy.post_job_rank.as_ref()),
        ("PREEMPTION_REQUIREMENTS", preemption.and_then(|preemption| preemption.requirements.as_ref())),
        ("PREEMPTION_RANK", preemption.and_then(|preemption| preemption.rank.as_ref())),
        ("NEGOTIATOR_JOB_CONSTRAINT", settings.job_constraint.as_ref()),
    ];
    analyse(&Scene {
        now,
        slots: pool.slots().filter(|record| record.expires >= now).filter_map(|record| slot(record)).collect(),
        submitters: findings.submitters.iter().map(|finding| submitter(finding, policy)).collect(),
        slot_constraint: policy.slot_constraint.as_ref(),
        job_constraint: settings.job_constraint.as_ref(),
        significant: findings.significant.split(',').filter(|name| !name.is_empty()).map(Name::new).collect(),
        policies: policies.into_iter().filter_map(|(knob, expr)| Some((knob, expr?))).collect(),
        views: &Matching { policy, submitters: &findings.submitters },
        elapsed: &|| start.elapsed(),
        time_limit: TIME_LIMIT,
    })
}

/// `None` for a slot that is no part of the pool.
fn availability(slot: &Record, findings: &Findings, margin: i64, now: i64) -> Option<Availability> {
    Some(match Standing::of(&slot.ad) {
        Standing::Absent => return None,
        Standing::Free if findings.handed_out.contains(&slot.key) => Availability::Matched,
        Standing::Free if crate::census::is_leaving(&slot.ad, margin, now) => Availability::Leaving,
        Standing::Free => Availability::Free,
        Standing::Used(_) => Availability::Claimed,
        Standing::Withheld if slot.ad.boolean("Offline") == Some(true) => Availability::Offline,
        Standing::Withheld if slot.ad.string("State").as_deref() == Some("Matched") => Availability::Matched,
        Standing::Withheld => Availability::Claimed,
    })
}

fn submitter(finding: &Finding, policy: &Policy) -> Submitter {
    let request = |(index, request): (usize, &eyrie_matchmaker::Request)| Request {
        ad: request.ad.clone(),
        count: request.count,
        hold: finding.reasons.get(index).and_then(|reason| hold(reason.as_ref()?)),
    };
    Submitter {
        user: finding.user.clone(),
        schedd: finding.schedd_name.clone(),
        group: policy.groups.all().get(finding.group).map_or(String::new(), |group| group.name.clone()),
        idle_jobs: finding.idle_jobs,
        contact: match &finding.contact {
            Contact::Awaited => eyrie_why::Contact::Awaited,
            Contact::Answered => eyrie_why::Contact::Answered,
            Contact::Failed(why) => eyrie_why::Contact::Failed(why.clone()),
            Contact::Excluded => eyrie_why::Contact::Excluded,
            Contact::Skipped => eyrie_why::Contact::Skipped,
        },
        priority: finding.priority,
        usage: finding.usage,
        bound: finding.bound.as_ref().and_then(hold),
        requests: finding.requests.iter().enumerate().map(request).collect(),
        out_of_time: finding.out_of_time,
    }
}

fn hold(reason: &Reason) -> Option<Hold> {
    Some(match reason {
        Reason::NoMatch => return None,
        Reason::Network => Hold::IpVersion,
        Reason::PreemptionRefused => Hold::Preemption,
        Reason::ConcurrencyLimit(name) => Hold::Limit(name.to_string()),
        Reason::Share => Hold::Share,
        Reason::Quota => Hold::Quota,
        Reason::Ceiling => Hold::Ceiling,
    })
}

impl Views for Matching<'_> {
    fn slot(&self, slot: &Ad) -> Ad {
        self.policy.slot_view(slot)
    }

    fn job(&self, job: &Ad, submitter: usize) -> Ad {
        let Finding { priority, usage, group, .. } = self.submitters[submitter];
        self.policy.job_view(job, priority, usage, group)
    }

    fn reaches(&self, submitter: usize, slot: &Ad) -> bool {
        Protocols::of(&slot.string("MyAddress").unwrap_or_default()).meet(self.submitters[submitter].protocols)
    }
}
