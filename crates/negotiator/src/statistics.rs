//! What the last cycles did, under the names that monitoring reads in HTCondor's negotiator ad.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use eyrie_classad::{AdBuilder, Value};
use eyrie_host::Instant;
use eyrie_matchmaker::{MatchPlan, RejectReason, SubmitterMatches};

use crate::schedds::ScheddId;
use crate::slot_inventory::{SlotInventory, SlotRole};
use crate::submitters::{ListFreshness, SubmitterTable};

/// The most names in one list of the ad.
const MAX_NAMES: usize = 100;

#[derive(Default)]
pub(crate) struct CycleHistory {
    /// The latest comes first.
    cycles: VecDeque<CycleStatistics>,
}

#[derive(Default)]
pub(crate) struct CycleStatistics {
    start: i64,
    end: i64,
    /// The seconds from the end of the cycle before to the end of this one.
    period: i64,
    pub(crate) reading_ads: PhaseTime,
    pub(crate) accounting: PhaseTime,
    pub(crate) fetching: PhaseTime,
    pub(crate) matching: PhaseTime,
    total_slots: usize,
    free_slots: usize,
    schedds: BTreeSet<String>,
    submitters: BTreeSet<String>,
    idle_jobs: usize,
    /// The matches of the cycle and of the rounds since the cycle before, so that rates come out right.
    matches: usize,
    matches_on_change: usize,
    rejections: usize,
    divisions: usize,
    pies: usize,
    spins: usize,
    failed: BTreeSet<String>,
    late_schedds: BTreeSet<String>,
    out_of_time: BTreeSet<String>,
    at_their_share: BTreeSet<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PhaseTime {
    wall: Duration,
    /// The CPU time of the whole process, which includes whatever its other daemons did meanwhile.
    cpu: Duration,
}

pub(crate) struct PhaseTimer {
    wall: Instant,
    cpu: Duration,
}

impl CycleHistory {
    pub(crate) fn push(&mut self, mut cycle: CycleStatistics, length: usize) {
        cycle.period = self.cycles.front().map_or(0, |last| cycle.end - last.end);
        self.cycles.push_front(cycle);
        self.cycles.truncate(length);
    }

    pub(crate) fn describe(&self, ad: &mut AdBuilder) {
        for (age, cycle) in self.cycles.iter().enumerate() {
            for (name, value) in cycle.figures() {
                ad.set(&format!("LastNegotiationCycle{name}{age}"), value);
            }
        }
    }
}

impl CycleStatistics {
    pub(crate) fn new(start: i64) -> Self {
        Self { start, ..Self::default() }
    }

    pub(crate) fn count_slots(&mut self, inventory: &SlotInventory) {
        let offers = inventory.offers.values().filter(|offer| offer.summary.role != SlotRole::Matched);
        self.total_slots = inventory.slot_usage.slots;
        self.free_slots = offers.count();
    }

    /// Notes the submitters and schedds whose requests have not come.
    pub(crate) fn count_absent(&mut self, submitters: &SubmitterTable) {
        for (user, submitter) in submitters.iter() {
            if submitter.has_failed() {
                self.failed.insert(user.clone());
            } else if submitter.freshness == ListFreshness::BeingRead {
                self.late_schedds.extend(submitter.record.ad.string("ScheddName").map(String::from));
            }
        }
    }

    pub(crate) fn count_plan(&mut self, plan: &MatchPlan) {
        self.divisions = plan.divisions;
        self.pies = plan.pies;
        self.spins = plan.spins;
    }

    pub(crate) fn count_outcome(
        &mut self,
        schedd: &ScheddId,
        user: &str,
        idle_jobs: usize,
        outcome: &SubmitterMatches,
    ) {
        self.schedds.insert(schedd.address.clone());
        self.submitters.insert(user.to_owned());
        self.idle_jobs += idle_jobs;
        self.matches += outcome.matches.len();
        self.rejections += outcome.rejections.len();
        if outcome.rejections.iter().any(|(_, reason)| *reason >= RejectReason::Share) {
            self.at_their_share.insert(user.to_owned());
        }
    }

    pub(crate) fn note_out_of_time(&mut self, user: &str) {
        self.out_of_time.insert(user.to_owned());
    }

    /// Ends a cycle's record, and logs it. `between` is what the rounds since the cycle before did.
    pub(crate) fn finish(&mut self, mut between: Self, end: i64) {
        self.end = end;
        self.matches_on_change = between.matches;
        self.matches += between.matches;
        self.out_of_time.append(&mut between.out_of_time);
        self.log();
    }

    fn log(&self) {
        let Self { matches, matches_on_change, rejections, free_slots, total_slots, .. } = self;
        let submitters = self.submitters.len();
        if submitters + matches > 0 {
            tracing::info!(
                "negotiated for {submitters} submitters in {:.3} s: {matches} matches ({matches_on_change} of them \
                 since the last cycle), {rejections} rejections; {free_slots} of {total_slots} slots were on offer",
                self.total().wall.as_secs_f64()
            );
        }
        if !self.out_of_time.is_empty() {
            tracing::warn!(
                "matching ran out of time for {}; look for costly Requirements or Rank expressions, or raise \
                 NEGOTIATOR_MAX_TIME_PER_SUBMITTER and NEGOTIATOR_MAX_TIME_PER_CYCLE",
                list(&self.out_of_time)
            );
        }
    }

    fn total(&self) -> PhaseTime {
        self.reading_ads + self.accounting + self.fetching + self.matching
    }

    fn figures(&self) -> Vec<(String, Value<'static>)> {
        let count = |count: usize| Value::Int(count as i64);
        let rate = |seconds: f64| Value::Real(if seconds > 0.0 { self.matches as f64 / seconds } else { 0.0 });
        let plain = [
            ("Time", self.start.into()),
            ("End", self.end.into()),
            ("Period", self.period.into()),
            ("TotalSlots", count(self.total_slots)),
            ("TrimmedSlots", count(self.free_slots)),
            ("CandidateSlots", count(self.free_slots)),
            ("NumSchedulers", count(self.schedds.len())),
            ("ActiveSubmitterCount", count(self.submitters.len())),
            ("NumIdleJobs", count(self.idle_jobs)),
            ("NumJobsConsidered", count(self.matches + self.rejections)),
            ("Matches", count(self.matches)),
            ("Rejections", count(self.rejections)),
            ("MatchRate", rate(self.total().wall.as_secs_f64())),
            ("MatchRateSustained", rate(self.period as f64)),
            ("MatchesOnChange", count(self.matches_on_change)),
            ("WallTime", self.total().wall.as_secs_f64().into()),
            ("Pies", count(self.pies)),
            ("SlotShareIter", count(self.divisions)),
            ("PieSpins", count(self.spins)),
            ("SubmittersFailed", list(&self.failed).into()),
            ("SubmittersOutOfTime", list(&self.out_of_time).into()),
            ("SubmittersShareLimit", list(&self.at_their_share).into()),
            ("ScheddsOutOfTime", list(&self.late_schedds).into()),
        ];
        let mut figures = Vec::from(plain.map(|(name, value)| (name.to_owned(), value)));
        for (part, cost) in [
            ("", self.total()),
            ("Phase1", self.reading_ads),
            ("Phase2", self.accounting),
            // HTCondor sorts submitters here, which takes Eyrie no time worth measuring.
            ("Phase3", PhaseTime::default()),
            ("Phase4", self.fetching + self.matching),
            ("Prefetch", self.fetching),
        ] {
            figures.push((format!("{part}Duration"), Value::Int(cost.wall.as_secs_f64().round() as i64)));
            figures.push((format!("{part}CpuTime"), cost.cpu.as_secs_f64().into()));
        }
        figures
    }
}

fn list(names: &BTreeSet<String>) -> String {
    names.iter().take(MAX_NAMES).map(String::as_str).collect::<Vec<_>>().join(", ")
}

impl std::ops::Add for PhaseTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { wall: self.wall + other.wall, cpu: self.cpu + other.cpu }
    }
}

impl PhaseTimer {
    pub(crate) fn start() -> Self {
        let used = eyrie_host::process::cpu_times();
        Self { wall: Instant::now(), cpu: used.user + used.system }
    }

    pub(crate) fn lap(&mut self) -> PhaseTime {
        let before = std::mem::replace(self, Self::start());
        PhaseTime { wall: self.wall - before.wall, cpu: self.cpu.saturating_sub(before.cpu) }
    }
}
