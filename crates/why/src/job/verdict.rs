//! The one reason that is given: the first obstacle on the job's way to a slot.

use eyrie_classad::{Ad, Expr};

use super::JobContext;
use crate::report::counted;
use crate::{JobOrCluster, JobReport, MatchObstacle, PoolView, ScheddContact, SlotCounts, SubmitterView, WaitReason};
use eyrie_incidents::excerpt;

type ReasonAndText = (WaitReason, String);

/// Picks the reason. `excluded_by` is `NEGOTIATOR_JOB_CONSTRAINT`, if that is not true for the job.
pub(super) fn give(
    pool: &PoolView,
    context: &JobContext,
    id: JobOrCluster,
    excluded_by: Option<&Expr>,
    slots: &SlotCounts,
) -> JobReport {
    let submitter = context.submitter.map(|index| &pool.submitters[index]);
    let (reason, explanation) = match (submitter, excluded_by) {
        (Some(submitter), None) | (Some(submitter @ SubmitterView { contact: ScheddContact::Excluded, .. }), _) => {
            let absent = submitter.contact.reason().map(|reason| (reason, of_contact(submitter)));
            absent.or_else(|| of_slots(pool, slots)).unwrap_or_else(|| of_turn(pool, context, submitter, slots))
        }
        (_, Some(constraint)) => {
            let constraint = excerpt(constraint, 300);
            (WaitReason::JobConstraint, format!("NEGOTIATOR_JOB_CONSTRAINT is not true of it: {constraint}"))
        }
        (None, None) => {
            let explanation = "The negotiator has yet to see a submitter ad that counts this job. If that lasts, check \
                               with condor_status -submitters that the schedd reports to this pool.";
            (WaitReason::NotYetConsidered, explanation.into())
        }
    };
    let mut report = JobReport::new(id, reason, explanation);
    if let (WaitReason::ConcurrencyLimit, Some(MatchObstacle::Limit(name))) =
        (reason, context.request.and_then(|own| own.obstacle.as_ref()))
    {
        report.limit = Some(excerpt(name, 300));
    }
    report
}

/// Says why the negotiator has no requests from the submitter.
pub(super) fn of_contact(submitter: &SubmitterView) -> String {
    let user = excerpt(&submitter.user, 300);
    let schedd = excerpt(&submitter.schedd, 300);
    match &submitter.contact {
        ScheddContact::Failed(why) => {
            format!("The negotiator cannot get requests from {schedd}: {}", excerpt(why, 1000))
        }
        ScheddContact::Excluded => format!("NEGOTIATOR_SUBMITTER_CONSTRAINT is not true of {user} at {schedd}."),
        ScheddContact::Skipped => {
            format!("{schedd} asks for no matches for {user}: the submitter ad has SkipMatchmaking.")
        }
        ScheddContact::Awaited | ScheddContact::Answered => {
            format!("The negotiator is waiting for the requests of {schedd}.")
        }
    }
}

/// What the job needs that Eyrie's workers lack, if `declining` of their slots turn it away for that.
pub(super) fn of_features(job: &Ad, declining: usize) -> Option<String> {
    let features = Vec::from_iter(eyrie_support::lacked_by_workers(job).iter().map(ToString::to_string)).join(" and ");
    let slots = counted(declining, "slot");
    (declining > 0 && !features.is_empty()).then(|| {
        format!("It needs {features}, which Eyrie's workers lack ({slots}); do without, or add a stock worker.")
    })
}

/// The reason if no slot could take the job, now or later.
fn of_slots(pool: &PoolView, slots: &SlotCounts) -> Option<ReasonAndText> {
    let examined = counted(slots.examined, "slot");
    let matching = counted(slots.matching, "slot");
    Some(if slots.total == 0 {
        (WaitReason::NoSlots, "The pool has no slots.".into())
    } else if slots.examined == 0 {
        (
            WaitReason::NotExamined,
            "Time ran out before one slot was compared with it; simplify its Requirements.".into(),
        )
    } else if slots.accepted_by_job == 0 {
        (WaitReason::JobRequirements, format!("Its Requirements accept none of {examined}."))
    } else if slots.matching == 0 {
        let accepted = slots.accepted_by_job;
        (WaitReason::SlotRequirements, format!("It accepts {accepted} of {examined}, but none of those accepts it."))
    } else if slots.excluded == slots.matching {
        let constraint = pool.slot_constraint.map_or(String::new(), |constraint| excerpt(constraint, 300));
        let explanation = format!("It matches {matching}, but NEGOTIATOR_SLOT_CONSTRAINT admits none: {constraint}");
        (WaitReason::SlotConstraint, explanation)
    } else if slots.offline + slots.busy + slots.free == 0 {
        (WaitReason::IpVersion, format!("It matches {matching}, but its schedd has no IP version in common with them."))
    } else {
        return None;
    })
}

/// The reason for a job that matches some slot: what stopped it in its submitter's turn.
fn of_turn(pool: &PoolView, context: &JobContext, submitter: &SubmitterView, slots: &SlotCounts) -> ReasonAndText {
    let obstacle = context.request.and_then(|request| request.obstacle.as_ref());
    let holds = |kind: MatchObstacle| obstacle == Some(&kind) || submitter.bound == Some(kind);
    let user = excerpt(&submitter.user, 300);
    let usage = submitter.usage;
    let rivals =
        pool.submitters.iter().filter(|other| other.user != submitter.user && other.contact == ScheddContact::Answered);
    let best_rival = rivals.map(|rival| rival.priority).min_by(f64::total_cmp);

    // A schedd may list only the head of its queue, and the job may be one of the rest.
    let is_all_listed = submitter.idle_jobs <= submitter.requests.iter().map(|request| request.count).sum();
    let is_served = context.request.is_some_and(|request| request.count == 0);
    if is_served && is_all_listed {
        let explanation =
            "The schedd was given a slot for it. If it stays idle, the claim fails; see the schedd's log.";
        (WaitReason::Matched, explanation.into())
    } else if let Some(MatchObstacle::Limit(name)) = obstacle {
        (WaitReason::ConcurrencyLimit, format!("The concurrency limit {} has no room for it.", excerpt(name, 300)))
    } else if holds(MatchObstacle::Ceiling) {
        let advice = "condor_userprio -setceiling changes it";
        (WaitReason::Ceiling, format!("{user} holds a weight of {usage}, and the ceiling allows no more; {advice}."))
    } else if holds(MatchObstacle::Quota) {
        let group = excerpt(&submitter.group, 300);
        (WaitReason::Quota, format!("The quota of group {group} has no room for it; see condor_userprio -quotas."))
    } else if obstacle == Some(&MatchObstacle::Share)
        || (holds(MatchObstacle::Share) && slots.free == 0 && slots.busy > 0 && best_rival.is_some())
    {
        let rival = best_rival.map_or(String::new(), |best| format!(" The best of the others who wait has {best:.2}."));
        let own = format!("{user} holds a weight of {usage} at priority {:.2}", submitter.priority);
        (WaitReason::Priority, format!("{own}, and one more slot is beyond that share.{rival}"))
    } else if slots.free + slots.busy == 0 {
        (WaitReason::Offline, format!("It matches only what is offline: {}.", counted(slots.offline, "slot")))
    } else if slots.free == 0 {
        let preemption =
            if obstacle == Some(&MatchObstacle::Preemption) { " The pool's policy lets it preempt none." } else { "" };
        (WaitReason::AllBusy, format!("It matches {}, but none has room now.{preemption}", counted(slots.busy, "slot")))
    } else {
        let free = counted(slots.free, "free slot");
        if submitter.out_of_time {
            (
                WaitReason::OutOfTime,
                format!("It matches {free}, but a NEGOTIATOR_MAX_TIME_PER_* limit ended the turn of {user}."),
            )
        } else if context.request.is_none() || is_served {
            let causes = "it is new, or the schedd offers only the jobs ahead of it, by a limit such as MAX_JOBS_RUNNING or \
                          MAX_CONCURRENT_UPLOADS_PER_USER";
            (
                WaitReason::NotOffered,
                format!("It matches {free}, but was not among the schedd's last requests: {causes}."),
            )
        } else {
            (WaitReason::NotYetConsidered, format!("It matches {free}, which the negotiator has yet to offer it."))
        }
    }
}
