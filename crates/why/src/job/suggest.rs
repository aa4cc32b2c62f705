//! The smallest changes with which the job would match. Each is tried on the slots before it is given.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, Binding, EvalScope, Expr, Name, Value};
use eyrie_job::attr;

use super::comparison::ConstantComparison;
use super::slot_survey::{MAX_CLAUSE_BYTES, SlotSurvey, UnmatchedSlot, resource_of};
use crate::clauses::RequirementsClauses;
use crate::evaluator::{InTime, TimedEvaluator};
use crate::report::counted;
use crate::slot::resources;
use crate::{SuggestedChange, Suggestion};
use eyrie_incidents::excerpt;

const MAX_SUGGESTIONS: usize = 6;
const MAX_DECIDING_REQUESTS: usize = 16;
const MAX_CONSTANTS: usize = 16;
/// How many of the nearest slots are tried when no single change is enough.
const MAX_COMBINATIONS: usize = 64;
/// An amount beyond any real request, and far from overflow.
const LARGEST_REQUEST: i64 = 1 << 53;

struct SuggestionSearch<'s> {
    evaluator: &'s TimedEvaluator<'s>,
    job: &'s Ad,
    clauses: &'s RequirementsClauses<'s>,
    /// The text of each clause.
    texts: Vec<String>,
    misses: &'s [UnmatchedSlot],
    /// What a suggestion calls the slots that it would match.
    noun: &'static str,
}

/// The job with one request changed, at less cost than a new ad.
struct JobWithAmount<'t> {
    job: &'t Ad,
    request: &'t Name,
    amount: i64,
}

/// Adds suggestions to `found`. What was found stays there if time runs out.
pub(super) fn gather(
    evaluator: &TimedEvaluator,
    job: &Ad,
    survey: &SlotSurvey,
    found: &mut Vec<Suggestion>,
) -> InTime<()> {
    let (misses, noun) = match (survey.counts.free, survey.counts.busy) {
        (0, 0) => (&survey.misses, "slot"),
        (0, _) => (&survey.leftovers, "free slot"),
        _ => return Ok(()),
    };
    let clauses = &survey.job_clauses;
    let texts = clauses.list.iter().map(|clause| clause.expr.to_string()).collect();
    let search = SuggestionSearch { evaluator, job, clauses, texts, misses, noun };
    search.requests(found)?;
    search.clauses(found)?;
    if found.is_empty() {
        found.extend(search.combination()?);
    }
    found.truncate(MAX_SUGGESTIONS);
    Ok(())
}

impl SuggestionSearch<'_> {
    /// Suggests the nearest amount of each requested resource that alone keeps the job from some slots.
    fn requests(&self, found: &mut Vec<Suggestion>) -> InTime<()> {
        let mut deciding_requests: Vec<&Name> = Vec::new();
        for request_name in self.misses.iter().flat_map(|miss| &miss.deciding_requests) {
            if deciding_requests.len() < MAX_DECIDING_REQUESTS && !deciding_requests.contains(&request_name) {
                deciding_requests.push(request_name);
            }
        }
        let mut nearest = Vec::new();
        for request in deciding_requests.into_iter().filter_map(|request_name| Some(self.job.get(request_name)?.name()))
        {
            let slots: Vec<_> = self
                .misses
                .iter()
                .filter(|miss| miss.deciding_requests.contains(request))
                .map(|miss| &miss.slot)
                .collect();
            if let Some((current, amount)) = self.nearest_amount(request, &slots)? {
                let size = current.abs_diff(amount) as f64 / current.max(amount).max(1) as f64;
                nearest.push((size, SuggestedChange::Set { attribute: request.to_string(), value: amount }));
            }
        }
        nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, change) in nearest {
            found.extend(self.verify(vec![change], self.misses)?);
        }
        Ok(())
    }

    /// What the job asks for now, and the nearest amount with which one of the slots matches.
    fn nearest_amount(&self, request: &Name, slots: &[&Ad]) -> InTime<Option<(i64, i64)>> {
        let Some(current) = slots.first().map_or(Ok(None), |slot| self.amount(request, slot))? else { return Ok(None) };
        let resource = resource_of(request).unwrap_or_default();
        // No job runs without these three, whatever the slot's expression lets through.
        let least = i64::from(["Cpus", "Memory", "Disk"].iter().any(|name| name.eq_ignore_ascii_case(resource)));
        let mut best: Option<i64> = None;
        for &slot in slots {
            let works = |amount| self.evaluator.matches(&JobWithAmount { job: self.job, request, amount }, slot);
            let mut probes = self.constants(slot, request)?;
            probes.extend(slot.int(resource).into_iter().chain([least]));
            probes.extend(best.map(|best| best + (current - best).signum()));
            let is_nearer = |probe: i64| best.is_none_or(|best| current.abs_diff(probe) < current.abs_diff(best));
            probes.retain(|&probe| (least..=LARGEST_REQUEST).contains(&probe) && probe != current && is_nearer(probe));
            probes.sort_by_key(|&probe| (current.abs_diff(probe), probe));
            probes.dedup();
            for mut good in probes {
                if works(good)? {
                    let mut bad = current;
                    while good.abs_diff(bad) > 1 {
                        let middle = good.midpoint(bad);
                        if works(middle)? { good = middle } else { bad = middle }
                    }
                    best = Some(good);
                    break;
                }
            }
        }
        Ok(best.map(|best| (current, best)))
    }

    fn amount(&self, request: &Name, slot: &Ad) -> InTime<Option<i64>> {
        let amount = self.evaluator.facing(self.job, slot)?.attribute(request).as_int();
        Ok(amount.filter(|amount| (0..=LARGEST_REQUEST).contains(amount)))
    }

    /// The numbers in those of the slot's attributes that name the request, as in `START = RequestCpus == 8`.
    fn constants(&self, slot: &Ad, request: &Name) -> InTime<Vec<i64>> {
        self.evaluator.tick()?;
        let mut constants = Vec::new();
        for clause in RequirementsClauses::of(slot, &self.evaluator.requirements).list {
            let mut names_it = false;
            clause.expr.references(&mut |_, name| names_it |= name == request);
            // `WithinResourceLimits` is known to compare with what the slot has, which is tried anyway.
            if names_it && !clause.within.is("WithinResourceLimits") {
                let text = excerpt(clause.expr, MAX_CLAUSE_BYTES);
                let words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
                constants.extend(words.filter_map(|word| word.parse::<i64>().ok()));
            }
        }
        let constants = constants.into_iter().filter(|&constant| constant < LARGEST_REQUEST).take(MAX_CONSTANTS);
        Ok(constants.flat_map(|constant| [constant - 1, constant, constant + 1]).collect())
    }

    /// For each clause that alone removes some slots: a nearer constant, and after those, doing without it.
    fn clauses(&self, found: &mut Vec<Suggestion>) -> InTime<()> {
        let mut culprits = BTreeMap::<usize, Vec<&Ad>>::new();
        for miss in self.misses.iter().filter(|miss| !miss.refuses_job) {
            self.evaluator.tick()?;
            if let [first, rest @ ..] = &miss.refusing[..]
                && rest.iter().all(|&other| self.texts[other] == self.texts[*first])
                && !self.checks_request(*first, &miss.slot)
            {
                culprits.entry(*first).or_default().push(&miss.slot);
            }
        }
        let mut culprits: Vec<_> = culprits.into_iter().map(|(clause, slots)| (&self.texts[clause], slots)).collect();
        culprits.sort_by_key(|(_, slots)| std::cmp::Reverse(slots.len()));
        culprits.truncate(MAX_SUGGESTIONS);
        for (clause, slots) in &culprits {
            if let Some(comparison) = ConstantComparison::of(clause)
                && let Some(with) = comparison.nearest(self.evaluator, self.job, slots)?
            {
                found.extend(
                    self.verify(vec![SuggestedChange::Replace { clause: clause.to_string(), with }], self.misses)?,
                );
            }
        }
        for (clause, _) in &culprits {
            found.extend(self.verify(vec![SuggestedChange::Drop { clause: clause.to_string() }], self.misses)?);
        }
        Ok(())
    }

    /// Whether a clause checks that a request fits the slot. An older static slot leaves that to the job, so dropping
    /// the clause is no cure.
    fn checks_request(&self, clause: usize, slot: &Ad) -> bool {
        let mut names = Vec::new();
        self.clauses.list[clause].expr.references(&mut |_, name| names.push(name.clone()));
        let is_compared =
            |resource: &str| slot.attribute(resource).is_some() && names.iter().any(|name| name.is(resource));
        names.iter().filter_map(resource_of).take(MAX_DECIDING_REQUESTS).any(is_compared)
    }

    /// The fewest changes that fit the job to one of the nearest slots.
    fn combination(&self) -> InTime<Option<Suggestion>> {
        let mut nearest: Vec<_> = self.misses.iter().collect();
        nearest.sort_by_key(|miss| miss.refusing.len() + usize::from(miss.refuses_job && miss.refusing.is_empty()));
        let mut fewest: Option<Vec<SuggestedChange>> = None;
        for miss in nearest.into_iter().take(MAX_COMBINATIONS) {
            let changes = self.fit_to(&miss.slot)?;
            if fewest.as_ref().is_none_or(|fewest| changes.len() < fewest.len())
                && self.verify(changes.clone(), std::slice::from_ref(miss))?.is_some()
            {
                fewest = Some(changes);
            }
        }
        fewest.map_or(Ok(None), |changes| self.verify(changes, self.misses))
    }

    /// Lowers each request to what the slot has, and then eases or drops each clause that still refuses.
    fn fit_to(&self, slot: &Ad) -> InTime<Vec<SuggestedChange>> {
        let mut changes = Vec::new();
        for resource in resources(slot) {
            if let Some(request) = self.job.attribute(&format!("Request{resource}"))
                && let Some(value) = slot.int(&resource)
                && self.amount(request.name(), slot)?.is_some_and(|amount| amount > value)
            {
                changes.push(SuggestedChange::Set { attribute: request.name().to_string(), value });
            }
        }
        let Some(job) = self.changed(&changes) else { return Ok(changes) };
        for (index, (clause, text)) in self.clauses.list.iter().zip(&self.texts).enumerate() {
            if !clause.expr.eval(&self.evaluator.facing(&job, slot)?).is_true() && !self.texts[..index].contains(text) {
                let nearer =
                    ConstantComparison::of(text).map_or(Ok(None), |own| own.nearest(self.evaluator, &job, &[slot]))?;
                let clause = text.clone();
                changes.push(match nearer {
                    Some(with) => SuggestedChange::Replace { clause, with },
                    None => SuggestedChange::Drop { clause },
                });
            }
        }
        Ok(changes)
    }

    /// Tries the changes on the slots. `None` unless the changed job matches one of them.
    fn verify(&self, mut changes: Vec<SuggestedChange>, misses: &[UnmatchedSlot]) -> InTime<Option<Suggestion>> {
        if changes.is_empty() {
            return Ok(None);
        }
        let Some(job) = self.changed(&changes) else { return Ok(None) };
        let matching = misses
            .iter()
            .map(|miss| self.evaluator.matches(&job, &miss.slot).map(usize::from))
            .sum::<InTime<usize>>()?;
        for change in &mut changes {
            let shorten = |text: &mut String| *text = excerpt(&text, MAX_CLAUSE_BYTES);
            match change {
                SuggestedChange::Set { .. } => {}
                SuggestedChange::Replace { clause, with } => {
                    shorten(clause);
                    shorten(with);
                }
                SuggestedChange::Drop { clause } => shorten(clause),
            }
        }
        let list: Vec<_> = changes.iter().map(SuggestedChange::to_string).collect();
        let text = format!("{} would match {}", list.join(" and "), counted(matching, self.noun));
        Ok((matching > 0).then_some(Suggestion { text, changes, slots: matching }))
    }

    /// The job with the changes made. `None` if its `Requirements` cannot be put together again.
    fn changed(&self, changes: &[SuggestedChange]) -> Option<Ad> {
        let mut job = self.job.edit();
        let mut edits = BTreeMap::new();
        for change in changes {
            match change {
                SuggestedChange::Set { attribute, value } => {
                    job.set(attribute, *value);
                }
                SuggestedChange::Replace { clause, with } => {
                    edits.insert(clause, with.as_str());
                }
                SuggestedChange::Drop { clause } => {
                    edits.insert(clause, "true");
                }
            }
        }
        if !edits.is_empty() {
            if self.clauses.is_partial {
                return None;
            }
            let clauses: Vec<_> =
                self.texts.iter().map(|text| format!("({})", edits.get(text).unwrap_or(&&**text))).collect();
            job.set_expr(attr::REQUIREMENTS, &Expr::parse(&clauses.join(" && ")).ok()?);
        }
        Some(job.build())
    }
}

impl EvalScope for JobWithAmount<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        if name == self.request { Some(Binding::Value(Value::Int(self.amount))) } else { self.job.lookup(name) }
    }

    fn names(&self) -> Vec<Name> {
        self.job.names()
    }
}
