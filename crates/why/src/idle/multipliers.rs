//! The job attributes that split what could be a few requests into many.
//!
//! A request's signature is the sum of its attributes' hashes, so leaving one out is a subtraction.

use std::hash::BuildHasher;

use eyrie_classad::{Ad, Attribute, Expr, Name, ReferenceScope};
use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};

use crate::evaluator::{InTime, TimedEvaluator, evenly_spread};
use crate::report::counted;
use crate::{PoolView, RequestMultiplier, RequestView, SubmitterView};
use eyrie_incidents::excerpt;

/// Attributes are reported if they at least double the requests of some submitters, and add this many in all.
const MANY: usize = 50;
/// If a schedd offers only the head of its queue, this many added requests are enough to judge the whole queue by.
const SAMPLE: usize = 10;
/// How many of the attributes with the most values are tried alone.
const TRIED_ALONE: usize = 32;
/// How many of them are also tried in twos and threes.
const TRIED_TOGETHER: usize = 8;
const MAX_MULTIPLIERS: usize = 8;
const MAX_NAMES: usize = 256;
const EXAMPLES: usize = 3;

/// The requests of one submitter.
struct SubmitterRequests<'a> {
    submitter: &'a SubmitterView,
    signatures: Vec<u64>,
    /// How many different signatures there are.
    distinct: usize,
    /// For each attribute that is not the same in all: how many values it has, and its part of each signature.
    varying: HashMap<&'a Name, (usize, Vec<u64>)>,
}

/// Adds the attributes that multiply requests to `found`. What was found stays there if time runs out.
pub(super) fn find(pool: &PoolView, evaluator: &TimedEvaluator, found: &mut Vec<RequestMultiplier>) -> InTime<()> {
    let submitters = pool.submitters.iter().filter(|submitter| submitter.requests.len() > 1);
    let queues =
        submitters.map(|submitter| SubmitterRequests::of(pool, evaluator, submitter)).collect::<InTime<Vec<_>>>()?;
    found.extend(by_the_schedd(&queues));

    let mut values = HashMap::<&Name, usize>::default();
    for (name, (count, _)) in queues.iter().flat_map(|queue| &queue.varying) {
        *values.entry(name).or_default() += count - 1;
    }
    let mut names: Vec<_> = values.keys().copied().collect();
    names.sort_by_key(|name| (std::cmp::Reverse(values[name]), name.as_str()));

    // A queue that some attributes explain is not explained again by those and one more.
    let mut explained: Vec<(Vec<&Name>, HashSet<usize>)> = Vec::new();
    for left_out in subsets(&names) {
        let within = explained.iter().filter(|(names, _)| names.iter().all(|name| left_out.contains(name)));
        let skipped: HashSet<_> = within.flat_map(|(_, queues)| queues).collect();
        let mut merges = Vec::new();
        for (index, queue) in queues.iter().enumerate().filter(|(index, _)| !skipped.contains(index)) {
            evaluator.tick()?;
            merges.extend(
                queue.without(&left_out).filter(|after| after * 2 <= queue.distinct).map(|after| (index, after)),
            );
        }
        let counts = merges.iter().map(|&(index, after)| (queues[index].submitter, queues[index].distinct, after));
        if let Some(multiplier) = RequestMultiplier::of(left_out.iter().map(|name| name.to_string()).collect(), counts)
        {
            found.push(multiplier);
            explained.push((left_out, merges.into_iter().map(|(index, _)| index).collect()));
        }
    }
    found.sort_by_key(|multiplier| std::cmp::Reverse(multiplier.requests - multiplier.without));
    found.truncate(MAX_MULTIPLIERS);
    for multiplier in found {
        multiplier.find_sources(pool, evaluator)?;
    }
    Ok(())
}

/// The sets of attributes to try leaving out, the smaller first.
fn subsets<'a>(names: &[&'a Name]) -> Vec<Vec<&'a Name>> {
    let mut subsets: Vec<_> = names.iter().take(TRIED_ALONE).map(|&name| vec![name]).collect();
    let few = &names[..names.len().min(TRIED_TOGETHER)];
    for size in [2, 3] {
        let masks = (0..1_u32 << few.len()).filter(|mask| mask.count_ones() == size);
        subsets.extend(masks.map(|mask| (0..few.len()).filter(|at| mask >> at & 1 == 1).map(|at| few[at]).collect()));
    }
    subsets
}

/// Finds requests that differ in nothing but their job's id, which means that the schedd tells jobs apart by that
/// without being asked.
fn by_the_schedd(queues: &[SubmitterRequests]) -> Option<RequestMultiplier> {
    let split: Vec<_> = queues.iter().filter(|queue| queue.distinct * 2 <= queue.signatures.len()).collect();
    let is_by_cluster = split.iter().all(|queue| {
        let clusters =
            queue.submitter.requests.iter().map(|request| request.ad.attribute("ClusterId").map(|id| id.text()));
        clusters.zip(&queue.signatures).collect::<HashSet<_>>().len() == queue.signatures.len()
    });
    let counts = split.iter().map(|queue| (queue.submitter, queue.signatures.len(), queue.distinct));
    RequestMultiplier::of(vec![if is_by_cluster { "ClusterId" } else { "GlobalJobId" }.into()], counts)
}

impl<'a> SubmitterRequests<'a> {
    fn of(pool: &PoolView, evaluator: &TimedEvaluator, submitter: &'a SubmitterView) -> InTime<Self> {
        let hasher = RandomState::default();
        let count = submitter.requests.len();
        let asked: Vec<_> = pool.significant.iter().filter(|name| !RequestView::is_shared(name)).collect();
        let mut signatures = vec![0_u64; count];
        let mut columns = HashMap::<&Name, Vec<u64>>::default();
        for (index, RequestView { ad, .. }) in submitter.requests.iter().enumerate() {
            evaluator.tick()?;
            let is_read = |name: &Name| ad.iter().any(|attribute| attribute.own_references().contains(name));
            let counts = |name: &Name| RequestView::is_shared(name) || asked.contains(&name) || is_read(name);
            for attribute in ad.iter().filter(|attribute| counts(attribute.name())) {
                let part = hasher.hash_one((attribute.name(), attribute.text()));
                signatures[index] = signatures[index].wrapping_add(part);
                if columns.len() < MAX_NAMES || columns.contains_key(attribute.name()) {
                    columns.entry(attribute.name()).or_insert_with(|| vec![0; count])[index] = part;
                }
            }
        }
        let varying = columns.into_iter().filter(|(_, parts)| parts.iter().any(|part| *part != parts[0]));
        let varying = varying.map(|(name, parts)| (name, (distinct(parts.iter().copied()), parts))).collect();
        Ok(Self { submitter, distinct: distinct(signatures.iter().copied()), signatures, varying })
    }

    /// How many requests there would be without these attributes. `None` if one of them makes no difference here.
    fn without(&self, names: &[&Name]) -> Option<usize> {
        let columns: Vec<_> = names.iter().map(|name| Some(&self.varying.get(name)?.1)).collect::<Option<_>>()?;
        let rest = |(at, whole): (usize, &u64)| columns.iter().fold(*whole, |rest, parts| rest.wrapping_sub(parts[at]));
        Some(distinct(self.signatures.iter().enumerate().map(rest)))
    }
}

fn distinct(hashes: impl Iterator<Item = u64>) -> usize {
    hashes.collect::<HashSet<_>>().len()
}

impl RequestMultiplier {
    /// Sums `counts`, which has each submitter's requests with and without the attributes. `None` if too few would
    /// merge.
    fn of<'a>(
        attributes: Vec<String>,
        counts: impl Iterator<Item = (&'a SubmitterView, usize, usize)>,
    ) -> Option<Self> {
        let mut counts: Vec<_> = counts.collect();
        counts.sort_by_key(|(_, before, after)| std::cmp::Reverse(before - after));
        let (requests, without) = counts.iter().fold((0, 0), |sum, (_, before, after)| (sum.0 + before, sum.1 + after));
        let in_whole_queue = |&(submitter, before, after): &(&SubmitterView, usize, usize)| match before - after {
            added @ SAMPLE.. => added.max(added.saturating_mul(submitter.idle_jobs) / submitter.offered_jobs()),
            added => added,
        };
        let added = counts.iter().map(in_whole_queue).fold(0, usize::saturating_add);
        let advice = format!("REMOVE_SIGNIFICANT_ATTRIBUTES can leave out {}.", attributes.join(" and "));
        (added >= MANY).then(|| Self {
            attributes,
            requests,
            without,
            idle_jobs: counts.iter().fold(0, |sum, (submitter, ..)| sum.saturating_add(submitter.idle_jobs)),
            submitters: counts.iter().take(EXAMPLES).map(|(submitter, ..)| excerpt(&submitter.user, 300)).collect(),
            slots: 0,
            example_slots: Vec::new(),
            knobs: Vec::new(),
            advice,
        })
    }

    /// Finds who makes the attributes significant, and says what to do.
    fn find_sources(&mut self, pool: &PoolView, evaluator: &TimedEvaluator) -> InTime<()> {
        let names: Vec<_> = self.attributes.iter().map(|name| Name::new(name)).collect();
        let list = self.attributes.join(" and ");
        let is_essential = |name: &Name| {
            name.is("Requirements") || name.is("Rank") || name.as_str().to_ascii_lowercase().starts_with("request")
        };
        if names.iter().any(is_essential) {
            self.advice = format!(
                "Have the jobs use fewer values of {list}. REMOVE_SIGNIFICANT_ATTRIBUTES would match them by another job's value."
            );
            return Ok(());
        }
        let asked: Vec<_> = names.iter().filter(|name| pool.significant.contains(name)).collect();
        if asked.is_empty() {
            self.advice = format!(
                "The negotiator does not ask for {list}: the jobs' own expressions or the schedd's config do, or the schedd \
                 remembers it. Add it to REMOVE_SIGNIFICANT_ATTRIBUTES on the schedd, and reconfigure that; \
                 it regroups the jobs when its queue next changes."
            );
            return Ok(());
        }
        for (knob, expr) in &pool.policies {
            if !references(expr, &asked).is_empty() {
                self.knobs.push((*knob).into());
            }
        }
        let mut known = HashMap::<*const Expr, Vec<(ReferenceScope, &Name)>>::default();
        let scanned = evenly_spread(&pool.slots).try_for_each(|slot| {
            evaluator.tick()?;
            let mut refers = |expr: &Expr, slot: &Ad| {
                let references = known.entry(expr).or_insert_with(|| references(expr, &asked));
                references.iter().any(|(side, name)| *side == ReferenceScope::Target || slot.get(name).is_none())
            };
            // Lists hold only data, and are long.
            let expression = |attribute: Attribute<'_>| !attribute.text().starts_with('{');
            if !slot.is_dynamic()
                && slot
                    .ad
                    .iter()
                    .filter(|own| expression(*own))
                    .filter_map(|own| own.expr())
                    .any(|expr| refers(expr, &slot.ad))
            {
                self.slots += 1;
                if self.example_slots.len() < EXAMPLES {
                    self.example_slots.extend(slot.ad.string("Name").map(|name| excerpt(name, 300)));
                }
            }
            Ok(())
        });
        let mut sources = self.knobs.clone();
        if self.slots > 0 {
            sources.push(format!("{}, such as {}", counted(self.slots, "slot"), self.example_slots.join(", ")));
        }
        let cure = format!(
            "add {list} to REMOVE_SIGNIFICANT_ATTRIBUTES on the negotiator and the schedds, and reconfigure them"
        );
        self.advice = match sources.is_empty() {
            true => format!("To merge them, {cure}."),
            false => format!("The reference is in {}. Take it out there, or {cure}.", sources.join(" and in ")),
        };
        scanned
    }
}

/// The expression's references to `names` that may lead to the job.
fn references<'n>(expr: &Expr, names: &[&'n Name]) -> Vec<(ReferenceScope, &'n Name)> {
    let mut found = Vec::new();
    expr.references(&mut |side, name| {
        if side != ReferenceScope::My
            && let Some(&name) = names.iter().find(|own| **own == name)
            && !found.contains(&(side, name))
        {
            found.push((side, name));
        }
    });
    found
}
