//! Finds the first of many jobs that matches a slot, without trying most of them.
//!
//! A clause that refuses one job refuses every job that agrees with it on the attributes that the clause read.
//! So one evaluation strikes out all of those, and a slot costs as many as there are distinct refusals.

use eyrie_classad::{Ad, Expr, Name};
use foldhash::{HashMap, HashSet};

use super::thresholds::{Cap, Comparands, Threshold, amounts};
use crate::clauses::Clauses;
use crate::judge::{InTime, Judge, Traced};

/// Bounds the memory of the columns, at about 100 MB. Without a column, jobs are struck out one by one.
const MOST_CELLS: usize = 2_000_000;
const MOST_DEMANDS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sides {
    Both,
    /// Only the job has to accept.
    Job,
}

pub(crate) struct Sieve<'a> {
    judge: &'a Judge<'a>,
    jobs: Vec<&'a Ad>,
    /// For each job: its clauses, each with an index into `holders`.
    clauses: Vec<Vec<(&'a Expr, usize)>>,
    /// For each text of a clause, the jobs that have it.
    holders: Vec<Jobs>,
    /// What was opened in any job to find its clauses.
    opened: HashSet<&'a Name>,
    everybody: Jobs,
    thresholds: Vec<Threshold>,
    columns: HashMap<Name, Column>,
    /// For each slot clause that has refused, by address. The ad keeps the address from being reused.
    caps: HashMap<*const Expr, (Option<Cap>, Ad)>,
    /// For each demand of a cap, what every job asks for.
    amounts: HashMap<Name, Vec<f64>>,
}

/// The jobs, grouped by the text of one attribute.
struct Column {
    class_of: Vec<usize>,
    classes: Vec<Jobs>,
}

/// The words of a bit set that are not zero, with their positions, in order.
#[derive(Default)]
struct Jobs(Vec<(usize, u64)>);

struct Refusal {
    /// If it is the job's clause, its index into `holders`.
    clause: Option<usize>,
    /// `None` if it holds for this job only.
    read_of_job: Option<Vec<Name>>,
    /// It holds only for the jobs that ask for as much of this, or more.
    demand: Option<Name>,
}

impl<'a> Sieve<'a> {
    pub(crate) fn new(judge: &'a Judge<'a>, jobs: Vec<&'a Ad>) -> InTime<Self> {
        let mut clauses = Vec::<Vec<_>>::new();
        let mut holders = Vec::<Jobs>::new();
        let mut opened = HashSet::default();
        let mut by_address = HashMap::<*const Expr, usize>::default();
        let mut by_text = HashMap::<String, _>::default();
        for (index, job) in jobs.iter().enumerate() {
            judge.tick()?;
            let own = Clauses::of(job, &judge.requirements);
            opened.extend(own.opened);
            let mut numbered = Vec::new();
            for clause in own.list {
                let next = by_text.len();
                let text = || *by_text.entry(clause.expr.to_string()).or_insert(next);
                let number = *by_address.entry(clause.expr).or_insert_with(text);
                holders.resize_with(by_text.len(), Jobs::default);
                holders[number].push(index);
                numbered.push((clause.expr, number));
            }
            clauses.push(numbered);
        }
        let mut comparands = HashMap::default();
        for (text, number) in by_text {
            judge.tick()?;
            comparands.extend(Comparands::of(&text).map(|found| (number, found)));
        }
        let each = clauses.iter().enumerate().flat_map(|(job, own)| own.iter().map(move |(_, number)| (job, number)));
        let comparisons = each.filter_map(|(job, number)| Some((job, comparands.get(number)?)));
        let thresholds = Threshold::all(judge, &jobs, comparisons, &opened)?;
        let mut everybody = Jobs::default();
        (0..jobs.len()).for_each(|job| everybody.push(job));
        let (columns, caps, amounts) = Default::default();
        Ok(Self { judge, jobs, clauses, holders, opened, everybody, thresholds, columns, caps, amounts })
    }

    pub(crate) fn first(&mut self, slot: &Ad, sides: Sides) -> InTime<Option<usize>> {
        let mut of_slot =
            if sides == Sides::Both { Clauses::of(slot, &self.judge.requirements) } else { Clauses::default() };
        let mut standing = vec![u64::MAX; self.jobs.len().div_ceil(64)];
        self.judge.tick()?;
        for job in self.thresholds.iter().flat_map(|threshold| threshold.refusing(slot)) {
            standing[job / 64] &= !(1 << (job % 64));
        }
        let mut word = 0;
        let mut slot_first = true;
        loop {
            word += standing[word..].iter().take_while(|&&bits| bits == 0).count();
            let next = standing.get(word).map(|bits| word * 64 + bits.trailing_zeros() as usize);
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
            standing[word] &= !(1 << (job % 64));
            self.strike(job, refusal, &mut standing)?;
        }
    }

    fn by_slot(&mut self, job: usize, slot: &Ad, clauses: &mut Clauses) -> InTime<Option<Refusal>> {
        for at in 0..clauses.list.len() {
            let expr = clauses.list[at].expr;
            let ad = self.jobs[job];
            // Tracing costs more than most clauses do, so only a refusal is traced.
            if expr.eval(&self.judge.facing(slot, ad)?).is_true() {
                continue;
            }
            let my = Traced::new(slot);
            let target = Traced::new(ad);
            if !expr.eval(&self.judge.facing(&my, &target)?).is_true()
                && my.into_read().is_some_and(|read| !read.iter().any(|name| clauses.opened.contains(&name)))
            {
                clauses.list[..=at].rotate_right(1);
                let plain = Refusal { clause: None, read_of_job: target.into_read(), demand: None };
                return Ok(Some(self.by_cap(expr, job, slot)?.unwrap_or(plain)));
            }
        }
        Ok(None)
    }

    /// Widens the refusal of a clause that caps a demand.
    fn by_cap(&mut self, clause: &Expr, job: usize, slot: &Ad) -> InTime<Option<Refusal>> {
        let known = self.caps.entry(clause).or_insert_with(|| (Cap::of(&clause.to_string()), slot.clone()));
        let Some(cap @ Cap { demand, rest, .. }) = &known.0 else { return Ok(None) };
        if !self.amounts.contains_key(demand) && self.amounts.len() < MOST_DEMANDS {
            self.amounts.insert(demand.clone(), amounts(self.judge, &self.jobs, cap)?);
        }
        if self.amounts.get(demand).is_none_or(|amounts| amounts[job].is_nan()) {
            return Ok(None);
        }
        let target = Traced::new(self.jobs[job]);
        rest.eval(&self.judge.facing(slot, &target)?);
        Ok(Some(Refusal { clause: None, read_of_job: target.into_read(), demand: Some(demand.clone()) }))
    }

    fn by_job(&mut self, job: usize, slot: &Ad) -> InTime<Option<Refusal>> {
        for (at, &(expr, clause)) in self.clauses[job].iter().enumerate() {
            let my = Traced::new(self.jobs[job]);
            if !expr.eval(&self.judge.facing(&my, slot)?).is_true()
                && let Some(read) = my.into_read().filter(|read| !read.iter().any(|name| self.opened.contains(name)))
            {
                self.clauses[job][..=at].rotate_right(1);
                return Ok(Some(Refusal { clause: Some(clause), read_of_job: Some(read), demand: None }));
            }
        }
        Ok(None)
    }

    /// Only the whole can accept.
    fn by_whole(&self, job: usize, slot: &Ad, sides: Sides) -> InTime<Option<Refusal>> {
        let job = Traced::new(self.jobs[job]);
        let is_match = self.judge.accepts(&job, slot)? && (sides == Sides::Job || self.judge.accepts(slot, &job)?);
        Ok((!is_match).then(|| Refusal { clause: None, read_of_job: job.into_read(), demand: None }))
    }

    /// Strikes out every job for which the refusal of `job` holds too.
    fn strike(&mut self, job: usize, refusal: Refusal, standing: &mut [u64]) -> InTime<()> {
        let Some(read) = refusal.read_of_job else { return Ok(()) };
        for name in &read {
            if !self.columns.contains_key(name) {
                if self.columns.len() * self.jobs.len() > MOST_CELLS {
                    return Ok(());
                }
                self.columns.insert(name.clone(), Column::of(self.judge, &self.jobs, name)?);
            }
        }
        let classes = read.iter().map(|name| &self.columns[name]).map(|column| &column.classes[column.class_of[job]]);
        let sets: Vec<_> = classes.chain(refusal.clause.map(|clause| &self.holders[clause])).collect();
        let amounts = refusal.demand.map(|demand| &self.amounts[&demand]);
        let smallest = sets.iter().copied().min_by_key(|set| set.0.len()).unwrap_or(&self.everybody);
        for &(word, bits) in &smallest.0 {
            let mut struck = standing[word] & bits;
            if struck != 0 {
                struck = sets.iter().fold(struck, |bits, set| bits & set.word(word));
            }
            if let Some(amounts) = amounts.filter(|_| struck != 0) {
                let asks_as_much = amounts[word * 64..].iter().take(64).map(|amount| *amount >= amounts[job]);
                struck &= asks_as_much.enumerate().fold(0, |bits, (at, is)| bits | u64::from(is) << at);
            }
            standing[word] &= !struck;
        }
        Ok(())
    }
}

impl Column {
    fn of(judge: &Judge, jobs: &[&Ad], name: &Name) -> InTime<Self> {
        let mut column = Self { class_of: Vec::new(), classes: Vec::new() };
        let mut by_text = HashMap::default();
        for (index, job) in jobs.iter().enumerate() {
            judge.tick()?;
            let next = by_text.len();
            let class = *by_text.entry(job.get(name).map(|attribute| attribute.text())).or_insert(next);
            column.classes.resize_with(by_text.len(), Jobs::default);
            column.classes[class].push(index);
            column.class_of.push(class);
        }
        Ok(column)
    }
}

impl Jobs {
    /// In rising order.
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
