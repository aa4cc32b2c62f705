//! Finds the first of many jobs that matches a slot, without trying most of them.
//!
//! A clause that refuses one job refuses every job that agrees with it on the attributes that the clause read. So one
//! evaluation rules out all of those, and a slot costs only as many evaluations as it has distinct refusals.

use eyrie_classad::{Ad, Expr, Name};
use foldhash::{HashMap, HashSet};

use super::thresholds::{RequestThreshold, SlotCap, SupplyAndDemand, amounts};
use crate::clauses::RequirementsClauses;
use crate::evaluator::{InTime, TimedEvaluator, TracedAd};

/// Bounds the memory of the columns at about 100 MB. Without a column, jobs are ruled out one by one.
const MAX_CELLS: usize = 2_000_000;
const MAX_DEMANDS: usize = 16;

/// Whose `Requirements` must hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RequiredSides {
    Both,
    /// Only the job has to accept.
    Job,
}

pub(crate) struct JobFinder<'a> {
    evaluator: &'a TimedEvaluator<'a>,
    jobs: Vec<&'a Ad>,
    /// For each job: its clauses, each with an index into `holders`.
    clauses: Vec<Vec<(&'a Expr, usize)>>,
    /// For each text of a clause, the jobs that have it.
    holders: Vec<JobBitSet>,
    /// The attributes that were split in any job to find its clauses.
    opened: HashSet<&'a Name>,
    everybody: JobBitSet,
    thresholds: Vec<RequestThreshold>,
    columns: HashMap<Name, JobColumn>,
    /// For each slot clause that has refused, by address. The ad keeps the address from being reused.
    caps: HashMap<*const Expr, (Option<SlotCap>, Ad)>,
    /// For each attribute that a cap compares, such as `RequestMemory`, what every job asks for.
    amounts: HashMap<Name, Vec<f64>>,
}

/// The jobs, grouped by the text of one attribute.
struct JobColumn {
    class_of: Vec<usize>,
    classes: Vec<JobBitSet>,
}

/// A set of jobs, by index. It keeps the words of a bit set that are not zero, each with its position, in order.
#[derive(Default)]
struct JobBitSet(Vec<(usize, u64)>);

/// Why one job and the slot do not match, and so for which other jobs the same holds.
struct SharedRefusal {
    /// If it is the job's clause, its index into `holders`.
    clause: Option<usize>,
    /// The job's attributes that it depends on. `None` if it holds for this job only.
    read_of_job: Option<Vec<Name>>,
    /// If given, it holds only for the jobs that ask for as much of this attribute, or more.
    demand: Option<Name>,
}

impl<'a> JobFinder<'a> {
    pub(crate) fn new(evaluator: &'a TimedEvaluator<'a>, jobs: Vec<&'a Ad>) -> InTime<Self> {
        let mut clauses = Vec::<Vec<_>>::new();
        let mut holders = Vec::<JobBitSet>::new();
        let mut opened = HashSet::default();
        let mut by_address = HashMap::<*const Expr, usize>::default();
        let mut by_text = HashMap::<String, _>::default();
        for (index, job) in jobs.iter().enumerate() {
            evaluator.tick()?;
            let own = RequirementsClauses::of(job, &evaluator.requirements);
            opened.extend(own.opened);
            let mut numbered = Vec::new();
            for clause in own.list {
                let next = by_text.len();
                let text = || *by_text.entry(clause.expr.to_string()).or_insert(next);
                let number = *by_address.entry(clause.expr).or_insert_with(text);
                holders.resize_with(by_text.len(), JobBitSet::default);
                holders[number].push(index);
                numbered.push((clause.expr, number));
            }
            clauses.push(numbered);
        }
        let mut comparisons_by_clause = HashMap::default();
        for (text, number) in by_text {
            evaluator.tick()?;
            comparisons_by_clause.extend(SupplyAndDemand::of(&text).map(|found| (number, found)));
        }
        let each = clauses.iter().enumerate().flat_map(|(job, own)| own.iter().map(move |(_, number)| (job, number)));
        let comparisons = each.filter_map(|(job, number)| Some((job, comparisons_by_clause.get(number)?)));
        let thresholds = RequestThreshold::all(evaluator, &jobs, comparisons, &opened)?;
        let mut everybody = JobBitSet::default();
        for job in 0..jobs.len() {
            everybody.push(job);
        }
        Ok(Self {
            evaluator,
            jobs,
            clauses,
            holders,
            opened,
            everybody,
            thresholds,
            columns: HashMap::default(),
            caps: HashMap::default(),
            amounts: HashMap::default(),
        })
    }

    /// The index of the first job that matches the slot.
    pub(crate) fn first(&mut self, slot: &Ad, sides: RequiredSides) -> InTime<Option<usize>> {
        let mut of_slot = if sides == RequiredSides::Both {
            RequirementsClauses::of(slot, &self.evaluator.requirements)
        } else {
            RequirementsClauses::default()
        };
        let mut candidates = vec![u64::MAX; self.jobs.len().div_ceil(64)];
        self.evaluator.tick()?;
        for job in self.thresholds.iter().flat_map(|threshold| threshold.refusing(slot)) {
            candidates[job / 64] &= !(1 << (job % 64));
        }
        let mut word = 0;
        let mut slot_first = true;
        loop {
            word += candidates[word..].iter().take_while(|&&bits| bits == 0).count();
            let next = candidates.get(word).map(|bits| word * 64 + bits.trailing_zeros() as usize);
            let Some(job) = next.filter(|&job| job < self.jobs.len()) else { return Ok(None) };

            // The side that refused last is the likelier to refuse again.
            let mut refusal = None;
            for is_slot in [slot_first, !slot_first] {
                refusal = if is_slot { self.by_slot(job, slot, &mut of_slot)? } else { self.by_job(job, slot)? };
                if refusal.is_some() {
                    slot_first = is_slot;
                    break;
                }
            }
            let Some(refusal) = refusal.map_or_else(|| self.by_whole(job, slot, sides), |found| Ok(Some(found)))?
            else {
                return Ok(Some(job));
            };
            candidates[word] &= !(1 << (job % 64));
            self.rule_out(job, refusal, &mut candidates)?;
        }
    }

    /// The first of the slot's clauses that refuses the job.
    fn by_slot(&mut self, job: usize, slot: &Ad, clauses: &mut RequirementsClauses) -> InTime<Option<SharedRefusal>> {
        for at in 0..clauses.list.len() {
            let expr = clauses.list[at].expr;
            let ad = self.jobs[job];
            // Tracing costs more than most clauses do, so only a refusal is traced.
            if expr.eval(&self.evaluator.facing(slot, ad)?).is_true() {
                continue;
            }
            let my = TracedAd::new(slot);
            let target = TracedAd::new(ad);
            if !expr.eval(&self.evaluator.facing(&my, &target)?).is_true()
                && my.into_read().is_some_and(|read| !read.iter().any(|name| clauses.opened.contains(&name)))
            {
                clauses.list[..=at].rotate_right(1);
                let plain = SharedRefusal { clause: None, read_of_job: target.into_read(), demand: None };
                return Ok(Some(self.by_cap(expr, job, slot)?.unwrap_or(plain)));
            }
        }
        Ok(None)
    }

    /// Widens the refusal of a clause that caps a demand.
    fn by_cap(&mut self, clause: &Expr, job: usize, slot: &Ad) -> InTime<Option<SharedRefusal>> {
        let known = self.caps.entry(clause).or_insert_with(|| (SlotCap::of(&clause.to_string()), slot.clone()));
        let Some(cap @ SlotCap { demand, rest, .. }) = &known.0 else { return Ok(None) };
        if !self.amounts.contains_key(demand) && self.amounts.len() < MAX_DEMANDS {
            self.amounts.insert(demand.clone(), amounts(self.evaluator, &self.jobs, cap)?);
        }
        if self.amounts.get(demand).is_none_or(|amounts| amounts[job].is_nan()) {
            return Ok(None);
        }
        let target = TracedAd::new(self.jobs[job]);
        rest.eval(&self.evaluator.facing(slot, &target)?);
        Ok(Some(SharedRefusal { clause: None, read_of_job: target.into_read(), demand: Some(demand.clone()) }))
    }

    /// The first of the job's clauses that refuses the slot.
    fn by_job(&mut self, job: usize, slot: &Ad) -> InTime<Option<SharedRefusal>> {
        for (at, &(expr, clause)) in self.clauses[job].iter().enumerate() {
            let my = TracedAd::new(self.jobs[job]);
            if !expr.eval(&self.evaluator.facing(&my, slot)?).is_true()
                && let Some(read) = my.into_read().filter(|read| !read.iter().any(|name| self.opened.contains(name)))
            {
                self.clauses[job][..=at].rotate_right(1);
                return Ok(Some(SharedRefusal { clause: Some(clause), read_of_job: Some(read), demand: None }));
            }
        }
        Ok(None)
    }

    /// Evaluates `Requirements` whole. A clause can refuse a match, but only the whole can confirm one.
    fn by_whole(&self, job: usize, slot: &Ad, sides: RequiredSides) -> InTime<Option<SharedRefusal>> {
        let job = TracedAd::new(self.jobs[job]);
        let is_match = self.evaluator.accepts(&job, slot)?
            && (sides == RequiredSides::Job || self.evaluator.accepts(slot, &job)?);
        Ok((!is_match).then(|| SharedRefusal { clause: None, read_of_job: job.into_read(), demand: None }))
    }

    /// Takes out of `candidates` every job for which the refusal of `job` holds too.
    fn rule_out(&mut self, job: usize, refusal: SharedRefusal, candidates: &mut [u64]) -> InTime<()> {
        let Some(read) = refusal.read_of_job else { return Ok(()) };
        for name in &read {
            if !self.columns.contains_key(name) {
                if self.columns.len() * self.jobs.len() > MAX_CELLS {
                    return Ok(());
                }
                self.columns.insert(name.clone(), JobColumn::of(self.evaluator, &self.jobs, name)?);
            }
        }
        let classes = read.iter().map(|name| &self.columns[name]).map(|column| &column.classes[column.class_of[job]]);
        let sets: Vec<_> = classes.chain(refusal.clause.map(|clause| &self.holders[clause])).collect();
        let amounts = refusal.demand.map(|demand| &self.amounts[&demand]);
        let smallest = sets.iter().copied().min_by_key(|set| set.0.len()).unwrap_or(&self.everybody);
        for &(word, bits) in &smallest.0 {
            let mut ruled_out = candidates[word] & bits;
            if ruled_out != 0 {
                ruled_out = sets.iter().fold(ruled_out, |bits, set| bits & set.word(word));
            }
            if ruled_out != 0
                && let Some(amounts) = amounts
            {
                let asks_as_much = amounts[word * 64..].iter().take(64).map(|amount| *amount >= amounts[job]);
                ruled_out &= asks_as_much.enumerate().fold(0, |bits, (at, is)| bits | u64::from(is) << at);
            }
            candidates[word] &= !ruled_out;
        }
        Ok(())
    }
}

impl JobColumn {
    fn of(evaluator: &TimedEvaluator, jobs: &[&Ad], name: &Name) -> InTime<Self> {
        let mut column = Self { class_of: Vec::new(), classes: Vec::new() };
        let mut by_text = HashMap::default();
        for (index, job) in jobs.iter().enumerate() {
            evaluator.tick()?;
            let next = by_text.len();
            let class = *by_text.entry(job.get(name).map(|attribute| attribute.text())).or_insert(next);
            column.classes.resize_with(by_text.len(), JobBitSet::default);
            column.classes[class].push(index);
            column.class_of.push(class);
        }
        Ok(column)
    }
}

impl JobBitSet {
    /// Adds a job, whose index must be higher than all before it.
    fn push(&mut self, job: usize) {
        match self.0.last_mut() {
            Some((word, bits)) if *word == job / 64 => *bits |= 1 << (job % 64),
            _ => {
                // Many classes have one member, and a vector's first step would be to four.
                self.0.reserve_exact(usize::from(self.0.is_empty()));
                self.0.push((job / 64, 1 << (job % 64)));
            }
        }
    }

    fn word(&self, position: usize) -> u64 {
        match self.0.get(position) {
            Some(&(word, bits)) if word == position => bits,
            _ => self.0.binary_search_by_key(&position, |(word, _)| *word).map_or(0, |at| self.0[at].1),
        }
    }
}
