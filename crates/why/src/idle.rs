//! Why cores are idle: each slot that runs no job gets one cause, and the cores are summed by site.
//!
//! `job_finder` finds a waiting request that would match a slot. `multipliers` looks for attributes that make
//! needlessly many autoclusters.

mod job_finder;
mod multipliers;
mod thresholds;

use std::collections::BTreeMap;

use eyrie_classad::{Ad, Expr, Value};
pub(crate) use job_finder::{JobFinder, RequiredSides};

use crate::evaluator::{InTime, TimedEvaluator, evenly_spread};
use crate::site::USUAL_SITE;
use crate::{IdleReport, MatchObstacle, PoolView, SiteIdleReport, SlotAvailability, SlotView, WaitReason};
use eyrie_incidents::excerpt;

const MAX_SITES: usize = 2000;
const MAX_REQUESTS: usize = 50_000;
/// Keeps sums finite, whatever a startd says.
const MAX_CORES: f64 = 1e9;
/// More of a resource than any job asks for.
const PLENTY: i64 = 1 << 50;
const SHORTAGES: [(&str, WaitReason); 3] =
    [("Memory", WaitReason::ShortOfMemory), ("Disk", WaitReason::ShortOfDisk), ("Cpus", WaitReason::ShortOfCpus)];

/// A request that waits, as slots see it, and the reason why a slot that matches it is still idle.
struct WaitingRequest {
    job: Ad,
    cause: WaitReason,
}

struct IdleSlot<'a> {
    slot: &'a SlotView,
    cores: f64,
    site: String,
    /// `None` until the slot has been compared with the requests, if its own state does not explain it.
    cause: Option<WaitReason>,
}

/// Explains every idle core. `by` gives a slot's site, in place of the usual attributes.
pub fn explain_idle(pool: &PoolView, by: Option<&Expr>) -> IdleReport {
    let usual = Expr::parse(USUAL_SITE).ok();
    let by = by.or(usual.as_ref());
    let mut report = IdleReport { by: by.map_or(String::new(), |by| excerpt(by, 1000)), ..IdleReport::default() };
    report.idle_jobs = pool.submitters.iter().fold(0, |sum, submitter| sum.saturating_add(submitter.idle_jobs));
    report.offered_jobs = pool.submitters.iter().fold(0, |sum, own| sum.saturating_add(own.offered_jobs()));
    report.requests = pool.submitters.iter().map(|submitter| submitter.requests.len()).sum();

    let evaluator = TimedEvaluator::until(pool, 0.4);
    let mut idle = Vec::new();
    let mut surveyed = 0;
    for slot in evenly_spread(&pool.slots) {
        if count_slot(pool, &evaluator, slot, by, &mut report, &mut idle).is_err() {
            break;
        }
        surveyed += 1;
    }
    if surveyed < pool.slots.len() {
        report.note_cut_short(format!(
            "Time ran out: the cores are those of an even sample, {surveyed} of {} slots.",
            pool.slots.len()
        ));
    }
    if multipliers::find(pool, &TimedEvaluator::until(pool, 0.6), &mut report.multipliers).is_err() {
        report.note_cut_short("Time ran out in the search for attributes that multiply the autoclusters.".into());
    }
    if compare(pool, &TimedEvaluator::until(pool, 1.0), &mut idle, &mut report).is_err() {
        report.note_cut_short(
            "Time ran out: the slots that were compared with jobs are an even sample, and the rest are not_examined."
                .into(),
        );
    }
    report.sum(idle);
    report
}

/// Counts the slot's cores, and notes it if they are idle.
fn count_slot<'a>(
    pool: &PoolView,
    evaluator: &TimedEvaluator,
    slot: &'a SlotView,
    by: Option<&Expr>,
    report: &mut IdleReport,
    idle: &mut Vec<IdleSlot<'a>>,
) -> InTime<()> {
    evaluator.tick()?;
    // A backfill slot offers another slot's cores a second time.
    let is_own = |cores: &f64| *cores > 0.0 && *cores <= MAX_CORES && slot.ad.boolean("BackfillSlot") != Some(true);
    let Some(cores) = slot.ad.real("Cpus").filter(is_own) else { return Ok(()) };
    let is_claimed = slot.availability == SlotAvailability::Claimed;
    if !is_claimed || slot.ad.string("Activity").as_deref() == Some("Idle") {
        let cause = match slot.availability {
            SlotAvailability::Claimed => Some(WaitReason::ClaimedIdle),
            SlotAvailability::Offline => Some(WaitReason::Offline),
            SlotAvailability::Matched => Some(WaitReason::Matched),
            SlotAvailability::Leaving => Some(WaitReason::Retiring),
            SlotAvailability::Free if slot.is_retiring(pool.now) => Some(WaitReason::Retiring),
            SlotAvailability::Free => {
                (!evaluator.admits(pool.slot_constraint, &slot.ad)?).then_some(WaitReason::SlotConstraint)
            }
        };
        let context = evaluator.alone(&slot.ad)?;
        let site = crate::site::name(by.map_or(Value::Undefined, |by| by.eval(&context)));
        idle.push(IdleSlot { slot, cores, site, cause });
    }
    report.total_cores += cores;
    Ok(())
}

/// Finds the causes that depend on the requests.
fn compare(pool: &PoolView, evaluator: &TimedEvaluator, idle: &mut [IdleSlot], report: &mut IdleReport) -> InTime<()> {
    let mut open = idle.iter_mut().filter(|idle| idle.cause.is_none()).peekable();
    if open.peek().is_none() {
        return Ok(());
    }
    let waiting = waiting(pool, evaluator, report)?;
    if waiting.is_empty() {
        let unheard = pool.submitters.iter().map(|submitter| match submitter.contact.reason() {
            Some(reason) => reason,
            None if !submitter.requests.is_empty() => WaitReason::NoIdleJobs,
            None if pool.job_constraint.is_some() => WaitReason::JobConstraint,
            None => WaitReason::NotOffered,
        });
        let cause = unheard.min().unwrap_or(WaitReason::NoIdleJobs);
        for idle in open {
            idle.cause = Some(cause);
        }
        return Ok(());
    }
    let mut finder = JobFinder::new(evaluator, waiting.iter().map(|waiting| &waiting.job).collect())?;
    for idle in open {
        let slot = pool.views.slot(&idle.slot.ad);
        idle.cause = Some(match finder.first(&slot, RequiredSides::Both)? {
            Some(fitting) => waiting[fitting].cause,
            None => misfit(&mut finder, &slot)?,
        });
    }
    Ok(())
}

/// The requests that want a slot, those nearest to getting one first.
fn waiting(pool: &PoolView, evaluator: &TimedEvaluator, report: &mut IdleReport) -> InTime<Vec<WaitingRequest>> {
    let submitters = pool.submitters.iter().enumerate();
    let all = submitters
        .flat_map(|(index, submitter)| submitter.requests.iter().map(move |request| (index, submitter, request)));
    let all: Vec<_> = all.filter(|(_, _, request)| request.count > 0).collect();
    if all.len() > MAX_REQUESTS {
        report.note_cut_short(format!(
            "Slots were compared with an even sample, {MAX_REQUESTS} of {} requests.",
            all.len()
        ));
    }
    let mut waiting = Vec::new();
    for &(index, submitter, request) in evenly_spread(&all).take(MAX_REQUESTS) {
        evaluator.tick()?;
        let of_obstacle = |obstacle: &MatchObstacle| match obstacle {
            MatchObstacle::IpVersion => Some(WaitReason::IpVersion),
            MatchObstacle::Share => Some(WaitReason::Priority),
            MatchObstacle::Quota => Some(WaitReason::Quota),
            MatchObstacle::Ceiling => Some(WaitReason::Ceiling),
            MatchObstacle::Limit(_) => Some(WaitReason::ConcurrencyLimit),
            MatchObstacle::Preemption => None,
        };
        // What is left of a share is shared again, so that bound alone leaves no slot idle.
        let bound = submitter.bound.iter().filter(|bound| **bound != MatchObstacle::Share);
        let cause = submitter.contact.reason().or_else(|| request.obstacle.iter().chain(bound).find_map(of_obstacle));
        let cause =
            cause.unwrap_or(if submitter.out_of_time { WaitReason::OutOfTime } else { WaitReason::NotYetConsidered });
        waiting.push(WaitingRequest { job: pool.views.job(&request.ad, index), cause });
    }
    waiting.sort_by_key(|waiting| (waiting.cause != WaitReason::NotYetConsidered, std::cmp::Reverse(waiting.cause)));
    Ok(waiting)
}

/// Why a slot matches no request. It is short of a resource if, with plenty of that, it would match one.
fn misfit(finder: &mut JobFinder, slot: &Ad) -> InTime<WaitReason> {
    let with_plenty = |shortages: &[(&str, WaitReason)]| {
        let mut richer = slot.edit();
        shortages.iter().fold(&mut richer, |richer, (resource, _)| richer.set(resource, PLENTY)).build()
    };
    let richest = with_plenty(&SHORTAGES);
    if finder.first(&richest, RequiredSides::Both)?.is_none() {
        let is_wanted =
            finder.first(&richest, RequiredSides::Job)?.is_some() || finder.first(slot, RequiredSides::Job)?.is_some();
        return Ok(if is_wanted { WaitReason::SlotRequirements } else { WaitReason::JobRequirements });
    }
    for shortage in SHORTAGES {
        if finder.first(&with_plenty(&[shortage]), RequiredSides::Both)?.is_some() {
            return Ok(shortage.1);
        }
    }
    // Every job needs more of two or three.
    let has_the_memory = finder.first(&with_plenty(&SHORTAGES[1..]), RequiredSides::Both)?.is_some();
    Ok(if has_the_memory { WaitReason::ShortOfDisk } else { WaitReason::ShortOfMemory })
}

impl IdleReport {
    /// Notes that a limit ended the analysis early.
    fn note_cut_short(&mut self, note: String) {
        self.cut_short = true;
        self.notes.push(note);
    }

    fn sum(&mut self, idle: Vec<IdleSlot>) {
        let mut sites = BTreeMap::<String, BTreeMap<WaitReason, f64>>::new();
        for IdleSlot { cores, site, cause, .. } in idle {
            let cause = cause.unwrap_or(WaitReason::NotExamined);
            *sites.entry(site).or_default().entry(cause).or_default() += cores;
            *self.causes.entry(cause).or_default() += cores;
            self.idle_cores += cores;
        }
        let site =
            |(site, causes): (_, BTreeMap<_, f64>)| SiteIdleReport { site, idle_cores: causes.values().sum(), causes };
        self.sites = sites.into_iter().map(site).collect();
        self.sites.sort_by(|a, b| b.idle_cores.total_cmp(&a.idle_cores));
        if self.sites.len() > MAX_SITES {
            let mut others = BTreeMap::new();
            for (cause, cores) in self.sites.drain(MAX_SITES..).flat_map(|site| site.causes) {
                *others.entry(cause).or_default() += cores;
            }
            self.sites.push(site(("(others)".into(), others)));
        }
    }
}
