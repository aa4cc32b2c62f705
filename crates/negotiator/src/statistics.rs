//! What the last cycles did, under the names that monitoring reads in stock's negotiator ad.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use eyrie_classad::{AdBuilder, Value};
use eyrie_matchmaker::{Plan, Reason};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::schedds::Answer;
use crate::survey::Waiting;

/// The most names in one list of the ad.
const MOST_NAMES: usize = 100;

#[derive(Default)]
pub(crate) struct History {
    /// The latest comes first.
    cycles: VecDeque<Statistics>,
    /// Whose conversations have failed since then. A failure can come after its cycle has ended.
    failed: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct Statistics {
    start: i64,
    pub(crate) end: i64,
    /// Since the end of the cycle before.
    period: i64,
    pub(crate) reading: Cost,
    pub(crate) accounting: Cost,
    pub(crate) fetching: Cost,
    pub(crate) arranging: Cost,
    pub(crate) matching: Cost,
    pub(crate) total_slots: usize,
    pub(crate) free_slots: usize,
    schedds: usize,
    submitters: usize,
    idle_jobs: usize,
    matches: usize,
    rejections: usize,
    spins: usize,
    failed: BTreeSet<String>,
    late_schedds: BTreeSet<String>,
    out_of_time: BTreeSet<String>,
    at_their_share: BTreeSet<String>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    wall: Duration,
    /// Of the whole process, so with whatever other roles did meanwhile.
    cpu: Duration,
}

pub(crate) struct Stopwatch(Instant, Duration);

impl History {
    pub(crate) fn push(&mut self, mut cycle: Statistics, length: usize) {
        cycle.period = self.cycles.front().map_or(0, |last| cycle.end - last.end);
        cycle.failed.append(&mut self.failed);
        self.cycles.push_front(cycle);
        self.cycles.truncate(length);
    }

    pub(crate) fn note_failures(&mut self, users: impl Iterator<Item = String>) {
        self.failed.extend(users);
    }

    pub(crate) fn describe(&self, ad: &mut AdBuilder) {
        for (age, cycle) in self.cycles.iter().enumerate() {
            for (name, value) in cycle.figures() {
                ad.set(&format!("LastNegotiationCycle{name}{age}"), value);
            }
        }
    }
}

impl Statistics {
    pub(crate) fn new(start: i64) -> Self {
        Self { start, ..Self::default() }
    }

    pub(crate) fn count_requests(&mut self, answers: &[Answer], awaited: &[Waiting]) {
        let submitters = || answers.iter().flat_map(|answer| &answer.submitters);
        self.schedds = answers.len();
        self.submitters = BTreeSet::from_iter(submitters().map(|(submitter, _)| &submitter.user)).len();
        self.idle_jobs = submitters().map(|(submitter, _)| submitter.idle_jobs).sum();
        let failed = submitters().filter(|(_, requests)| requests.is_none());
        self.failed = failed.map(|(submitter, _)| submitter.user.clone()).collect();
        self.late_schedds =
            awaited.iter().filter_map(|late| Some(late.record.ad.string("ScheddName")?.into())).collect();
    }

    /// `user` names a submitter of the plan.
    pub(crate) fn count_plan<'a>(&mut self, plan: &Plan, user: impl Fn(usize) -> &'a String) {
        self.spins = plan.spins;
        for (index, award) in plan.awards.iter().enumerate() {
            self.matches += award.matches.len();
            self.rejections += award.rejections.len();
            if award.out_of_time {
                self.out_of_time.insert(user(index).clone());
            }
            if award.rejections.iter().any(|(_, reason)| *reason == Reason::SubmitterLimit) {
                self.at_their_share.insert(user(index).clone());
            }
        }
    }

    pub(crate) fn log(&self) {
        let Self { matches, rejections, submitters, free_slots, total_slots, .. } = self;
        if *submitters > 0 {
            tracing::info!(
                "negotiated for {submitters} submitters in {:.3} s: {matches} matches, {rejections} rejections; \
                 {free_slots} of {total_slots} slots were free",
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

    fn total(&self) -> Cost {
        self.reading + self.accounting + self.fetching + self.arranging + self.matching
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
            ("NumSchedulers", count(self.schedds)),
            ("ActiveSubmitterCount", count(self.submitters)),
            ("NumIdleJobs", count(self.idle_jobs)),
            ("NumJobsConsidered", count(self.matches + self.rejections)),
            ("Matches", count(self.matches)),
            ("Rejections", count(self.rejections)),
            ("MatchRate", rate(self.total().wall.as_secs_f64())),
            ("MatchRateSustained", rate(self.period as f64)),
            // Without accounting groups there is one pie, and no quota to iterate over.
            ("Pies", count(1)),
            ("SlotShareIter", count(0)),
            ("PieSpins", count(self.spins)),
            ("SubmittersFailed", list(&self.failed).into()),
            ("SubmittersOutOfTime", list(&self.out_of_time).into()),
            ("SubmittersShareLimit", list(&self.at_their_share).into()),
            ("ScheddsOutOfTime", list(&self.late_schedds).into()),
        ];
        let mut figures = Vec::from(plain.map(|(name, value)| (name.to_owned(), value)));
        for (part, cost) in [
            ("", self.total()),
            ("Phase1", self.reading),
            ("Phase2", self.accounting),
            ("Phase3", self.arranging),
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
    names.iter().take(MOST_NAMES).map(String::as_str).collect::<Vec<_>>().join(", ")
}

impl std::ops::Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { wall: self.wall + other.wall, cpu: self.cpu + other.cpu }
    }
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        let cpu = getrusage(UsageWho::RUSAGE_SELF)
            .map_or(0, |used| (used.user_time() + used.system_time()).num_microseconds());
        Self(Instant::now(), Duration::from_micros(cpu as u64))
    }

    pub(crate) fn lap(&mut self) -> Cost {
        let before = std::mem::replace(self, Self::start());
        Cost { wall: self.0 - before.0, cpu: self.1.saturating_sub(before.1) }
    }
}
