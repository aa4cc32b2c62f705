//! Clauses such as `TARGET.Memory >= RequestMemory`, which `condor_submit` gives every job, and their twins in slots.
//!
//! Requests can have thousands of amounts, each of which would cost an evaluation for each slot. With the jobs sorted
//! by amount, those that ask for too much are known at once.

use eyrie_classad::{Ad, Expr, Name, ReferenceScope, Value};
use foldhash::{HashMap, HashSet};

use crate::evaluator::{InTime, TimedEvaluator, TracedAd};

/// How many thresholds are kept, of those that the most jobs have.
const MAX_THRESHOLDS: usize = 16;

/// The two sides of `TARGET.supply >= demand`.
pub(super) struct SupplyAndDemand {
    supply: Name,
    demand: Expr,
}

/// What jobs ask for of one attribute of slots.
pub(super) struct RequestThreshold {
    supply: Name,
    /// The amounts hold only for a slot that has none of these attributes. `RequestMemory` often looks for
    /// `MemoryUsage`.
    unless: Vec<Name>,
    /// Each job with its amount, the largest first.
    demands: Vec<(f64, usize)>,
}

impl SupplyAndDemand {
    pub(super) fn of(clause: &str) -> Option<Self> {
        let (left, right) = clause.split_once(" >= ")?;
        let left = Expr::parse(left).ok()?;
        let demand = Expr::parse(right).ok()?;
        let (ReferenceScope::Target, supply) = left.as_reference()? else { return None };
        demand.as_reference().is_some().then(|| Self { supply: supply.clone(), demand })
    }
}

/// A slot's `TARGET.demand <= supply` or `(TARGET.demand - discount) <= supply`. If it refuses a job, it refuses each
/// that asks for more and agrees on what the rest of it reads.
pub(super) struct SlotCap {
    pub(super) demand: Name,
    /// `TARGET.demand`
    reference: Expr,
    /// The clause with a constant in place of the demand.
    pub(super) rest: Expr,
}

impl SlotCap {
    pub(super) fn of(clause: &str) -> Option<Self> {
        let (left, supply) = clause.rsplit_once(" <= ")?;
        Expr::parse(supply).ok()?.as_reference()?;
        let (demand, discount) = match left.strip_prefix('(').and_then(|left| left.strip_suffix(')')) {
            Some(difference) => difference.split_once(" - ")?,
            None => (left, "0"),
        };
        // Only a single term is sure to be subtracted whole.
        let mut depth = 0;
        let is_operator = |letter| {
            depth += i32::from(letter == '(') - i32::from(letter == ')');
            depth <= 0 && letter == ' '
        };
        let unquoted = discount.split('"').step_by(2).collect::<String>();
        if discount.contains(['\\', '\'']) || unquoted.chars().any(is_operator) {
            return None;
        }
        let reference = Expr::parse(demand).ok()?;
        let (ReferenceScope::Target, demand) = reference.as_reference()? else { return None };
        Some(Self {
            demand: demand.clone(),
            rest: Expr::parse(&format!("(0 - {discount}) <= {supply}")).ok()?,
            reference,
        })
    }
}

/// What each job asks for, as far as that is a number that depends on nothing but the job. Otherwise it is NaN.
pub(super) fn amounts(evaluator: &TimedEvaluator, jobs: &[&Ad], cap: &SlotCap) -> InTime<Vec<f64>> {
    let bare = Ad::default();
    let amount = |&job: &&Ad| {
        let slot = TracedAd::new(&bare);
        let amount = exact(&cap.reference.eval(&evaluator.facing(&slot, job)?));
        let is_of_job_alone = slot.into_read().is_some_and(|read| read.is_empty());
        Ok(if is_of_job_alone { amount.unwrap_or(f64::NAN) } else { f64::NAN })
    };
    jobs.iter().map(amount).collect()
}

impl RequestThreshold {
    /// The thresholds in `clauses`, each of which comes with its job's index. An amount that reads an attribute which
    /// was `opened` is left out.
    pub(super) fn all<'c>(
        evaluator: &TimedEvaluator,
        jobs: &[&Ad],
        clauses: impl Iterator<Item = (usize, &'c SupplyAndDemand)>,
        opened: &HashSet<&Name>,
    ) -> InTime<Vec<Self>> {
        let bare = Ad::default();
        let mut found = HashMap::<_, Vec<_>>::default();
        for (job, SupplyAndDemand { supply, demand }) in clauses {
            let my = TracedAd::new(jobs[job]);
            let slot = TracedAd::new(&bare);
            let amount = exact(&demand.eval(&evaluator.facing(&my, &slot)?));
            let is_sure = |read: Vec<Name>| !read.iter().any(|name| opened.contains(name));
            if let Some(amount) = amount
                && let Some(unless) = slot.into_read()
                && my.into_read().is_some_and(is_sure)
            {
                found.entry((supply.clone(), unless)).or_default().push((amount, job));
            }
        }
        let mut all: Vec<_> =
            found.into_iter().map(|((supply, unless), demands)| Self { supply, unless, demands }).collect();
        all.sort_by_key(|threshold| std::cmp::Reverse(threshold.demands.len()));
        all.truncate(MAX_THRESHOLDS);
        for threshold in all.iter_mut() {
            threshold.demands.sort_by(|a, b| b.0.total_cmp(&a.0));
        }
        Ok(all)
    }

    /// The jobs that ask for more than the slot has.
    pub(super) fn refusing(&self, slot: &Ad) -> impl Iterator<Item = usize> {
        let supply = slot.get(&self.supply).and_then(|supply| exact(&Value::literal(supply.text())?));
        let supply = match supply {
            Some(supply) if self.unless.iter().all(|name| slot.get(name).is_none()) => supply,
            _ => f64::INFINITY,
        };
        self.demands.iter().take_while(move |(amount, _)| *amount > supply).map(|(_, job)| *job)
    }
}

/// A number that compares the same as an integer and as a real.
fn exact(value: &Value) -> Option<f64> {
    let number = if let Value::Int(_) | Value::Real(_) = value { value.as_real() } else { None };
    number.filter(|number| number.abs() < 2_f64.powi(53))
}
