//! The pool's ads and the last round's outcome, in the terms that [`eyrie_why`] analyses.

use std::time::Duration;

use eyrie_classad::{Ad, Name};
use eyrie_host::Instant;
use eyrie_matchmaker::{IpProtocols, MatchPolicy, RejectReason, SlotStanding};
use eyrie_store::AdRecord;
use eyrie_why::{MatchObstacle, MatchViews, PoolView, RequestView, SlotAvailability, SlotView, SubmitterView};

use crate::NegotiatorSettings;
use crate::last_round::{LastRound, SubmitterReport};
use crate::pool::PoolAds;

const TIME_LIMIT: Duration = Duration::from_secs(5);

struct MatchmakerViews<'a> {
    policy: &'a MatchPolicy,
    submitters: &'a [SubmitterReport],
}

/// Runs `analyse` on a view of the pool. Only a record's `ad` goes into the view, and an `Ad` cannot hold a private
/// attribute.
pub(super) fn with<T>(
    pool: &PoolAds,
    last_round: &LastRound,
    settings: &NegotiatorSettings,
    analyse: impl FnOnce(&PoolView) -> T,
) -> T {
    let now = eyrie_host::now();
    let start = Instant::now();
    let policy = &*settings.policy;
    let slot = |record: &AdRecord| {
        Some(SlotView {
            availability: availability(record, last_round, settings.shutdown_margin, now)?,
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
    analyse(&PoolView {
        now,
        slots: pool.slots().filter(|record| record.expires >= now).filter_map(|record| slot(record)).collect(),
        submitters: last_round.submitters.iter().map(|report| submitter(report, policy)).collect(),
        slot_constraint: policy.slot_constraint.as_ref(),
        job_constraint: settings.job_constraint.as_ref(),
        significant: last_round.significant.split(',').filter(|name| !name.is_empty()).map(Name::new).collect(),
        policies: policies.into_iter().filter_map(|(knob, expr)| Some((knob, expr?))).collect(),
        views: &MatchmakerViews { policy, submitters: &last_round.submitters },
        elapsed: &|| start.elapsed(),
        time_limit: TIME_LIMIT,
    })
}

/// `None` for a slot that is no part of the pool.
fn availability(slot: &AdRecord, last_round: &LastRound, margin: i64, now: i64) -> Option<SlotAvailability> {
    Some(match SlotStanding::of(&slot.ad) {
        SlotStanding::Absent => return None,
        SlotStanding::Free if last_round.handed_out.contains(&slot.key) => SlotAvailability::Matched,
        SlotStanding::Free if crate::slot_inventory::is_leaving(&slot.ad, margin, now) => SlotAvailability::Leaving,
        SlotStanding::Free => SlotAvailability::Free,
        SlotStanding::Used(_) => SlotAvailability::Claimed,
        SlotStanding::Withheld if slot.ad.boolean("Offline") == Some(true) => SlotAvailability::Offline,
        SlotStanding::Withheld if slot.ad.string("State").as_deref() == Some("Matched") => SlotAvailability::Matched,
        SlotStanding::Withheld => SlotAvailability::Claimed,
    })
}

fn submitter(report: &SubmitterReport, policy: &MatchPolicy) -> SubmitterView {
    let request = |(index, request): (usize, &eyrie_matchmaker::ResourceRequest)| RequestView {
        ad: request.ad.clone(),
        count: request.count,
        obstacle: report.reasons.get(index).and_then(|reason| obstacle(reason.as_ref()?)),
    };
    SubmitterView {
        user: report.user.clone(),
        schedd: report.schedd_name.clone(),
        group: policy.groups.all().get(report.group).map_or(String::new(), |group| group.name.clone()),
        idle_jobs: report.idle_jobs,
        contact: report.contact.clone(),
        priority: report.priority,
        usage: report.usage,
        bound: report.bound.as_ref().and_then(obstacle),
        requests: report.requests.iter().enumerate().map(request).collect(),
        out_of_time: report.out_of_time,
    }
}

fn obstacle(reason: &RejectReason) -> Option<MatchObstacle> {
    Some(match reason {
        RejectReason::NoMatch => return None,
        RejectReason::Network => MatchObstacle::IpVersion,
        RejectReason::PreemptionRefused => MatchObstacle::Preemption,
        RejectReason::ConcurrencyLimit(name) => MatchObstacle::Limit(name.to_string()),
        RejectReason::Share => MatchObstacle::Share,
        RejectReason::Quota => MatchObstacle::Quota,
        RejectReason::Ceiling => MatchObstacle::Ceiling,
    })
}

impl MatchViews for MatchmakerViews<'_> {
    fn slot(&self, slot: &Ad) -> Ad {
        self.policy.slot_view(slot)
    }

    fn job(&self, job: &Ad, submitter: usize) -> Ad {
        let SubmitterReport { priority, usage, group, .. } = self.submitters[submitter];
        self.policy.job_view(job, priority, usage, group)
    }

    fn reaches(&self, submitter: usize, slot: &Ad) -> bool {
        IpProtocols::of(&slot.string("MyAddress").unwrap_or_default()).overlap(self.submitters[submitter].protocols)
    }
}
