//! Finds the first of many jobs that matches a slot, without trying most of them.
//!
//! A clause that refuses one job refuses every job that agrees with it on the attributes that the clause read.
//! So one evaluation strikes out all of those, and a slot costs as many as there are distinct refusals.

use eyrie_classad::{Ad, Expr, Name};
use foldhash::{HashMap, HashSet};

use super::thresholds::{Comparands, Threshold};
use crate::clauses::Clauses;
use crate::judge::{InTime, Judge, Traced};

/// Bounds the memory of the columns, at about 100 MB. Without a column, jobs are struck out one by one.
const MOST_CELLS: usize = 2_000_000;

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
    thresholds: Vec<Threshold>,
    columns: HashMap<Name, Column>,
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
}

impl<'a> Sieve<'a> {
    pub(crate) fn new(judge: &'a Judge<'a>, jobs: Vec<&'a Ad>) -> InTime<Self> {
        let (mut clauses, mut holders, mut opened) = (Vec::<Vec<_>>::new(), Vec::<Jobs>::new(), HashSet::default());
        let (mut by_address, mut by_text) = (HashMap::<*const Expr, usize>::default(), HashMap::<String, _>::default());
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
        Ok(Self { judge, jobs, clauses, holders, opened, thresholds, columns: HashMap::default() })
    }

    pub(crate) fn first(&mut self, slot: &Ad, sides: Sides) -> InTime<Option<usize>> {
        let mut of_slot =
            if sides == Sides::Both { Clauses::of(slot, &self.judge.requirements) } else { Clauses::default() };
        let mut standing = vec![u64::MAX; self.jobs.len().div_ceil(64)];
        self.judge.tick()?;
        for job in self.thresholds.iter().flat_map(|threshold| threshold.refusing(slot)) {
            standing[job / 64] &= !(1 << (job % 64));
        }
        let (mut word, mut slot_first) = (0, true);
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

    fn by_slot(&self, job: usize, slot: &Ad, clauses: &mut Clauses) -> InTime<Option<Refusal>> {
        for at in 0..clauses.list.len() {
            let (expr, job) = (clauses.list[at].expr, self.jobs[job]);
            // Tracing costs more than most clauses do, so only a refusal is traced.
            if expr.eval(&self.judge.facing(slot, job)?).is_true() {
                continue;
            }
            let (my, target) = (Traced::new(slot), Traced::new(job));
            if !expr.eval(&self.judge.facing(&my, &target)?).is_true()
                && my.into_read().is_some_and(|read| !read.iter().any(|name| clauses.opened.contains(&name)))
            {
                clauses.list[..=at].rotate_right(1);
                return Ok(Some(Refusal { clause: None, read_of_job: target.into_read() }));
            }
        }
        Ok(None)
    }

    fn by_job(&mut self, job: usize, slot: &Ad) -> InTime<Option<Refusal>> {
        for (at, &(expr, clause)) in self.clauses[job].iter().enumerate() {
            let my = Traced::new(self.jobs[job]);
            if !expr.eval(&self.judge.facing(&my, slot)?).is_true()
                && let Some(read) = my.into_read().filter(|read| !read.iter().any(|name| self.opened.contains(name)))
            {
                self.clauses[job][..=at].rotate_right(1);
                return Ok(Some(Refusal { clause: Some(clause), read_of_job: Some(read) }));
            }
        }
        Ok(None)
    }

    /// Only the whole can accept.
    fn by_whole(&self, job: usize, slot: &Ad, sides: Sides) -> InTime<Option<Refusal>> {
        let job = Traced::new(self.jobs[job]);
        let is_match = self.judge.accepts(&job, slot)? && (sides == Sides::Job || self.judge.accepts(slot, &job)?);
        Ok((!is_match).then(|| Refusal { clause: None, read_of_job: job.into_read() }))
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
        let Some(smallest) = sets.iter().min_by_key(|set| set.0.len()) else {
            standing.fill(0);
            return Ok(());
        };
        for &(word, bits) in &smallest.0 {
            if standing[word] & bits != 0 {
                let others = sets.iter().filter(|set| !std::ptr::eq(**set, *smallest));
                standing[word] &= !others.fold(bits, |bits, set| bits & set.word(word));
            }
        }
        Ok(())
    }
}

impl Column {
    fn of(judge: &Judge, jobs: &[&Ad], name: &Name) -> InTime<Self> {
        let (mut column, mut by_text) = (Self { class_of: Vec::new(), classes: Vec::new() }, HashMap::default());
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
