//! One job against every slot: how far each slot gets, and which clauses remove the others.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, EvalScope, Expr, Name};
use foldhash::HashMap;

use crate::clauses::RequirementsClauses;
use crate::evaluator::{InTime, TimedEvaluator, TracedAd, evenly_spread};
use crate::{ClauseCount, PoolView, SlotAvailability, SlotCounts, SlotView};
use eyrie_incidents::excerpt;

/// Clauses are told apart by this many bytes of their text.
pub(super) const MAX_CLAUSE_BYTES: usize = 1000;
const SLOT_CLAUSES_SHOWN: usize = 20;
const VALUES_SHOWN: usize = 6;

#[derive(Default)]
pub(super) struct SlotSurvey<'a> {
    pub(super) counts: SlotCounts,
    pub(super) job_clauses: RequirementsClauses<'a>,
    /// The slots that the job could be given if only they matched, as they would be when empty.
    pub(super) misses: Vec<UnmatchedSlot>,
    /// The free slots that would match if they were empty, as they are now.
    pub(super) leftovers: Vec<UnmatchedSlot>,
    /// How many of Eyrie's slots decline the job for a feature that they lack.
    pub(super) lacking_feature: usize,
    job_tally: ClauseTally,
    slot_tally: ClauseTally,
}

/// A slot that does not match.
pub(super) struct UnmatchedSlot {
    pub(super) slot: Ad,
    /// The job's clauses that refuse it, by their index.
    pub(super) refusing: Vec<usize>,
    /// Whether the slot's own `Requirements` refuse the job.
    pub(super) refuses_job: bool,
    /// The attributes such as `RequestMemory` that every refusing clause of both sides reads.
    pub(super) deciding_requests: Vec<Name>,
}

/// How many slots each clause removes, by its text.
#[derive(Default)]
struct ClauseTally {
    counts: Vec<ClauseCount>,
    by_text: HashMap<String, usize>,
    /// The same by the clause's address, which spares printing it, since slots share their expressions. The ad keeps
    /// the address from being reused.
    by_address: HashMap<*const Expr, (usize, Ad)>,
}

/// A clause that is not true.
struct ClauseRefusal {
    /// Its index. `None` if only the whole of `Requirements` can be blamed.
    clause: Option<usize>,
    read_of_job: Vec<Name>,
}

/// The clauses of each side that keep a job and a slot apart.
struct RefusingClauses<'p> {
    slot_clauses: RequirementsClauses<'p>,
    by_job: Vec<ClauseRefusal>,
    by_slot: Vec<ClauseRefusal>,
}

/// The ad whose `Requirements` are evaluated.
#[derive(Clone, Copy)]
enum RefusingSide {
    Job,
    Slot,
}

struct JobAndSlot<'p> {
    evaluator: &'p TimedEvaluator<'p>,
    job: &'p Ad,
    slot: &'p Ad,
}

impl<'a> SlotSurvey<'a> {
    pub(super) fn take(pool: &PoolView, evaluator: &TimedEvaluator, job: &'a Ad, submitter: Option<usize>) -> Self {
        let mut survey = Self { job_clauses: RequirementsClauses::of(job, &evaluator.requirements), ..Self::default() };
        for clause in 0..survey.job_clauses.list.len() {
            survey.job_tally.find(job, &survey.job_clauses, Some(clause));
        }
        let slots: Vec<_> = pool.slots.iter().filter(|slot| evaluator.tick().is_err() || !slot.is_dynamic()).collect();
        survey.counts.total = slots.len();
        // If time runs out, `examined` stays below `total`.
        for slot in evenly_spread(&slots) {
            if survey.examine(pool, evaluator, job, submitter, slot).is_err() {
                break;
            }
        }
        survey
    }

    pub(super) fn into_clauses(self) -> (Vec<ClauseCount>, Vec<ClauseCount>) {
        let mut of_slots = self.slot_tally.counts;
        of_slots.sort_by(|a, b| (b.removes, b.alone, &a.clause).cmp(&(a.removes, a.alone, &b.clause)));
        of_slots.truncate(SLOT_CLAUSES_SHOWN);
        (self.job_tally.counts, of_slots)
    }

    /// Counts one slot.
    fn examine(
        &mut self,
        pool: &PoolView,
        evaluator: &TimedEvaluator,
        job: &Ad,
        submitter: Option<usize>,
        slot: &SlotView,
    ) -> InTime<()> {
        evaluator.tick()?;
        let emptied = slot.emptied();
        let empty = emptied.as_ref().unwrap_or(&slot.ad);
        let empty_view = pool.views.slot(empty);
        let is_admitted = evaluator.admits(pool.slot_constraint, empty)?;
        let fits_empty = evaluator.matches(job, &empty_view)?;
        let is_reached = submitter.is_none_or(|submitter| pool.views.reaches(submitter, &slot.ad));

        let mut is_free = slot.availability == SlotAvailability::Free && fits_empty && is_admitted;
        if slot.availability == SlotAvailability::Free && emptied.is_some() {
            let view = pool.views.slot(&slot.ad);
            let is_offered = evaluator.admits(pool.slot_constraint, &slot.ad)?;
            is_free = is_offered && evaluator.matches(job, &view)?;
            if is_offered && is_reached && fits_empty && !is_free {
                let pair = JobAndSlot { evaluator, job, slot: &view };
                let miss = pair.mismatch(&self.job_clauses)?.into_miss(&view);
                self.leftovers.push(miss);
            }
        }

        if fits_empty || is_free {
            self.counts.accepted_by_job += 1;
            self.counts.matching += 1;
            *match slot.availability {
                _ if !is_admitted && !is_free => &mut self.counts.excluded,
                _ if !is_reached => &mut self.counts.other_ip_version,
                _ if is_free => &mut self.counts.free,
                SlotAvailability::Offline => &mut self.counts.offline,
                _ => &mut self.counts.busy,
            } += 1;
        } else {
            let pair = JobAndSlot { evaluator, job, slot: &empty_view };
            let mismatch = pair.mismatch(&self.job_clauses)?;
            self.count(&pair, &mismatch);
            let miss = mismatch.into_miss(&empty_view);
            if let Some(supports) = empty.attribute("EyrieSupportsJob") {
                self.lacking_feature +=
                    usize::from(!evaluator.facing(empty, job)?.attribute(supports.name()).is_true());
            }
            if is_admitted && is_reached {
                self.misses.push(miss);
            }
        }
        self.counts.examined += 1;
        Ok(())
    }

    fn count(&mut self, pair: &JobAndSlot, RefusingClauses { slot_clauses, by_job, by_slot }: &RefusingClauses) {
        self.counts.accepted_by_job += usize::from(by_job.is_empty());
        self.job_tally.add(pair, pair.job, &self.job_clauses, by_job, by_slot);
        self.slot_tally.add(pair, pair.slot, slot_clauses, by_slot, by_job);
    }
}

impl RefusingClauses<'_> {
    fn into_miss(self, slot: &Ad) -> UnmatchedSlot {
        let mut reads = self.by_job.iter().chain(&self.by_slot).map(|refusal| &refusal.read_of_job);
        let mut deciding_requests: Vec<_> =
            reads.next().into_iter().flatten().filter(|name| resource_of(name).is_some()).cloned().collect();
        for read in reads {
            deciding_requests.retain(|name| read.contains(name));
        }
        let refusing = self.by_job.iter().filter_map(|refusal| refusal.clause).collect();
        UnmatchedSlot { slot: slot.clone(), refusing, refuses_job: !self.by_slot.is_empty(), deciding_requests }
    }
}

/// The resource that an attribute requests, such as `Memory` for `RequestMemory`.
pub(super) fn resource_of(request: &Name) -> Option<&str> {
    let (prefix, resource) = request.as_str().split_at_checked("Request".len())?;
    (prefix.eq_ignore_ascii_case("Request") && !resource.is_empty()).then_some(resource)
}

impl<'p> JobAndSlot<'p> {
    fn mismatch(&self, job_clauses: &RequirementsClauses) -> InTime<RefusingClauses<'p>> {
        let slot_clauses = RequirementsClauses::of(self.slot, &self.evaluator.requirements);
        let by_job = self.refusals(job_clauses, RefusingSide::Job)?;
        let by_slot = self.refusals(&slot_clauses, RefusingSide::Slot)?;
        Ok(RefusingClauses { slot_clauses, by_job, by_slot })
    }

    /// The clauses of one side that are not true. There are none exactly if that side accepts the other.
    fn refusals(&self, clauses: &RequirementsClauses, side: RefusingSide) -> InTime<Vec<ClauseRefusal>> {
        let refusal = |clause: Option<usize>| {
            let job = TracedAd::new(self.job);
            let (my, target): (&dyn EvalScope, &dyn EvalScope) = match side {
                RefusingSide::Job => (&job, self.slot),
                RefusingSide::Slot => (self.slot, &job),
            };
            let holds = match clause {
                Some(clause) => clauses.list[clause].expr.eval(&self.evaluator.facing(my, target)?).is_true(),
                None => self.evaluator.accepts(my, target)?,
            };
            Ok((!holds).then(|| ClauseRefusal { clause, read_of_job: job.into_read().unwrap_or_default() }))
        };
        let Some(whole) = refusal(None)? else { return Ok(Vec::new()) };
        let parts = (0..clauses.list.len()).filter_map(|clause| refusal(Some(clause)).transpose());
        let parts = parts.collect::<InTime<Vec<_>>>()?;
        Ok(if parts.is_empty() { vec![whole] } else { parts })
    }

    fn job_values(&self, names: &[Name]) -> BTreeMap<String, String> {
        let names = names.iter().filter(|name| **name != self.evaluator.requirements);
        let value = |name: &Name| match self.job.get(name) {
            // A name that the job lacks and the slot has was only passing through.
            None if self.slot.get(name).is_some() => None,
            _ => Some(excerpt(self.evaluator.facing(self.job, self.slot).ok()?.attribute(name), 100)),
        };
        names.filter_map(|name| Some((name.to_string(), value(name)?))).take(VALUES_SHOWN).collect()
    }
}

impl ClauseTally {
    fn add(
        &mut self,
        pair: &JobAndSlot,
        owner: &Ad,
        clauses: &RequirementsClauses,
        refusals: &[ClauseRefusal],
        of_other_side: &[ClauseRefusal],
    ) {
        let mut found: Vec<_> =
            refusals.iter().map(|refusal| (self.find(owner, clauses, refusal.clause), refusal)).collect();
        found.sort_by_key(|(index, _)| *index);
        found.dedup_by_key(|(index, _)| *index);
        for &(index, refusal) in &found {
            let count = &mut self.counts[index];
            if count.removes == 0 {
                count.job_values = pair.job_values(&refusal.read_of_job);
            }
            count.removes += 1;
            count.alone += usize::from(of_other_side.is_empty() && found.len() == 1);
        }
    }

    /// The index of a clause's count, which is added if it is new.
    fn find(&mut self, owner: &Ad, clauses: &RequirementsClauses, clause: Option<usize>) -> usize {
        let Some(clause) = clause.map(|clause| clauses.list[clause]) else {
            let whole = owner.attribute("Requirements").map_or("undefined", |requirements| requirements.text());
            return self.named(excerpt(whole, MAX_CLAUSE_BYTES), "Requirements");
        };
        if let Some((index, _)) = self.by_address.get(&std::ptr::from_ref(clause.expr)) {
            return *index;
        }
        let index = self.named(excerpt(clause.expr, MAX_CLAUSE_BYTES), clause.within.as_str());
        self.by_address.insert(clause.expr, (index, owner.clone()));
        index
    }

    fn named(&mut self, text: String, within: &str) -> usize {
        *self.by_text.entry(text).or_insert_with_key(|text| {
            let clause = text.clone();
            let within = within.into();
            self.counts.push(ClauseCount { clause, within, removes: 0, alone: 0, job_values: BTreeMap::new() });
            self.counts.len() - 1
        })
    }
}
