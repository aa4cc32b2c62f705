//! What one job and one slot make of each other.

use std::cmp::Ordering;

use eyrie_classad::{Ad, EvalContext, EvalScope, Expr, Name};

use crate::ledger::Ledger;
use crate::purse::Purse;
use crate::view::{Fields, Membership, Party, View};
use crate::{IpProtocols, RejectReason, RoundInput};

/// What stays the same for a whole round.
pub(crate) struct Pairs<'a> {
    pub(crate) round: &'a RoundInput,
    pub(crate) requirements: Name,
    pub(crate) rank: Name,
    pub(crate) limits: Name,
    current_rank: Name,
    pub(crate) slot_fields: Fields,
    job_fields: Fields,
}

/// One request, looking for a slot.
pub(crate) struct Search<'s, 'a> {
    pub(crate) pairs: &'a Pairs<'a>,
    pub(crate) ledger: &'s Ledger,
    pub(crate) job: View<'a>,
    pub(crate) account: usize,
    pub(crate) protocols: IpProtocols,
    pub(crate) only_new: bool,
    pub(crate) purse: &'s Purse<'s>,
}

/// A slot that would take the job.
#[derive(Clone)]
pub(crate) struct Fit {
    pub(crate) slot: usize,
    pub(crate) kind: Kind,
    pub(crate) cost: f64,
    pub(crate) leftover: Option<Ad>,
    pub(crate) victims: Vec<usize>,
}

/// By what right a job gets a slot. The later is preferred.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Priority,
    Rank,
    Unclaimed,
}

/// The pre-job rank, the job's rank, the post-job rank, the kind and the preemption rank. The better is the greater.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Ranks([f64; 5]);

impl<'a> Pairs<'a> {
    pub(crate) fn new(round: &'a RoundInput) -> Self {
        let [requirements, rank, limits, current_rank] =
            ["Requirements", "Rank", "ConcurrencyLimits", "CurrentRank"].map(Name::new);
        let slot_fields = Fields::of_slots(&round.policy);
        let job_fields = Fields::of_jobs();
        Self { round, requirements, rank, limits, current_rank, slot_fields, job_fields }
    }

    /// A request as slots and ranks see it in the turn of `group`.
    pub(crate) fn job(&'a self, ad: &'a Ad, account: usize, group: usize, ledger: &Ledger) -> View<'a> {
        let turn_of = &self.round.policy.groups.all()[group];
        let is_regrouped = group == 0 && turn_of.autoregroup;
        let party = Party { turn_of: &turn_of.name, is_regrouped, ..self.party(account, ledger) };
        View::new(ad, &self.job_fields, Some(party))
    }

    fn party(&self, account: usize, Ledger { shown, .. }: &Ledger) -> Party<'a> {
        let terms = &self.round.accounts[account];
        let policy = &self.round.policy;
        let name = &policy.groups.all()[terms.group].name;
        let usage = Some(shown.group_usage[terms.group]);
        let quota = Some(shown.group_quota[terms.group]);
        let group = policy.has_groups().then_some(Membership { name, usage, quota });
        let priority = terms.priority;
        let floor = terms.floor;
        Party { priority, floor, usage: shown.usage[account], group, turn_of: name, is_regrouped: false }
    }
}

impl<'s, 'a: 's> Search<'s, 'a> {
    /// The slot as it was when the round began.
    pub(crate) fn slot(&self, index: usize) -> View<'a> {
        let slot = &self.pairs.round.slots[index];
        self.held(&slot.ad, slot.holder)
    }

    /// The slot, less what has been carved from it.
    pub(crate) fn rest(&self, index: usize) -> View<'s> {
        let slot = self.slot(index);
        self.ledger.leftovers.get(&index).map_or(slot, |(rest, _)| slot.of(rest))
    }

    pub(crate) fn held(&self, slot: &'a Ad, holder: Option<usize>) -> View<'a> {
        View::new(slot, &self.pairs.slot_fields, holder.map(|holder| self.pairs.party(holder, self.ledger)))
    }

    pub(crate) fn may_see(&self, index: usize) -> bool {
        !self.only_new || self.pairs.round.slots[index].is_new
    }

    /// Whether the `Requirements` of each hold for the other.
    pub(crate) fn agree(&self, job: &dyn EvalScope, slot: &dyn EvalScope) -> bool {
        self.accepts(job, slot) && self.accepts(slot, job)
    }

    pub(crate) fn accepts(&self, my: &dyn EvalScope, target: &dyn EvalScope) -> bool {
        EvalContext::new(self.pairs.round.now).my(my).target(target).attribute(&self.pairs.requirements).is_true()
    }

    /// All that does not depend on what the submitter has taken. `agree` stands for [`Self::agree`] on a whole slot.
    pub(crate) fn fit(&self, index: usize, agree: impl FnOnce() -> bool) -> Result<Fit, RejectReason> {
        let round = self.pairs.round;
        let offered = &round.slots[index];
        let (cost, leftover) = match &offered.assets {
            None if agree() => (offered.weight, None),
            None => return Err(RejectReason::NoMatch),
            Some(assets) => {
                let slot = self.rest(index);
                let amounts = assets.consumption(&self.job, &slot, round.now).ok_or(RejectReason::NoMatch)?;
                if !self.agree(&assets.amend(&self.job, &amounts), &slot) {
                    return Err(RejectReason::NoMatch);
                }
                let rest = assets.leftover(slot.ad, &amounts);
                let [before, after] = [slot.ad, &rest].map(|ad| round.policy.stated_weight(ad, round.now));
                ((before - after).max(0.0), Some(rest))
            }
        };
        if !offered.protocols.meet(self.protocols) {
            return Err(RejectReason::Network);
        }
        let slot = self.slot(index);
        let order = offered.holder.map(|_| self.rank_against_holder(&self.job, &slot));
        let rule = round.policy.preemption.as_ref().and_then(|preemption| preemption.requirements.as_ref());
        let kind = match order {
            None => Kind::Unclaimed,
            Some(Some(Ordering::Greater)) => Kind::Rank,
            _ if offered.holder == Some(self.account) => return Err(RejectReason::NoMatch),
            Some(Some(Ordering::Equal)) if rule.is_none_or(|rule| self.holds(rule, &slot)) => Kind::Priority,
            _ => return Err(RejectReason::PreemptionRefused),
        };
        Ok(Fit { slot: index, kind, cost, leftover, victims: Vec::new() })
    }

    /// All that does.
    pub(crate) fn admit(&self, fit: &Fit) -> Result<(), RejectReason> {
        if !self.affords(fit.slot, fit.kind, fit.cost) {
            return Err(RejectReason::Share);
        }
        self.limits(&self.rest(fit.slot)).map_or(Ok(()), |list| self.within(&list))
    }

    pub(crate) fn affords(&self, index: usize, kind: Kind, cost: f64) -> bool {
        let part = self.pairs.round.slots[index].part;
        let group = self.pairs.round.accounts[self.account].group;
        let has_room = || self.purse.parts.get(part).is_none_or(|&most| self.ledger.parts[part].own[group] < most);
        self.purse.affords(kind, cost) && (kind == Kind::Rank || has_room())
    }

    /// The job's concurrency limits, which may depend on the slot.
    pub(crate) fn limits(&self, slot: &dyn EvalScope) -> Option<String> {
        let context = EvalContext::new(self.pairs.round.now).my(&self.job).target(slot);
        Some(context.attribute(&self.pairs.limits).as_str()?.to_ascii_lowercase())
    }

    pub(crate) fn within(&self, limits: &str) -> Result<(), RejectReason> {
        let full = self.pairs.round.policy.limits.exceeded(limits, &self.ledger.limits);
        full.map_or(Ok(()), |name| Err(RejectReason::ConcurrencyLimit(name.into())))
    }

    /// `job` and `slot` are views of this job and of the slot at `index`.
    pub(crate) fn ranks(&self, job: &dyn EvalScope, slot: &dyn EvalScope, index: usize) -> Ranks {
        let RoundInput { now, policy, slots, .. } = self.pairs.round;
        let of_pool = |rank: Option<&Expr>| {
            let value = rank.and_then(|rank| rank.eval(&EvalContext::new(*now).my(slot).target(job)).as_real());
            // Stock keeps these in single precision, which decides what counts as a tie.
            value.map_or(f64::MIN, |value| f64::from(value as f32))
        };
        let of_job = EvalContext::new(*now).my(job).target(slot).attribute(&self.pairs.rank).as_real().unwrap_or(0.0);
        let kind = match slots[index].holder.map(|_| self.rank_against_holder(job, slot)) {
            None => Kind::Unclaimed,
            Some(Some(Ordering::Greater)) => Kind::Rank,
            Some(_) => Kind::Priority,
        };
        let preemption = policy.preemption.as_ref().filter(|_| kind != Kind::Unclaimed);
        let of_victim = of_pool(preemption.and_then(|preemption| preemption.rank.as_ref()));
        let before = of_pool(policy.pre_job_rank.as_ref());
        let after = of_pool(policy.post_job_rank.as_ref());
        let ranks = [before, of_job, after, f64::from(kind as u8), of_victim];
        Ranks(ranks.map(|rank| if rank.is_nan() { f64::MIN } else { rank }))
    }

    pub(crate) fn holds(&self, rule: &Expr, slot: &View) -> bool {
        rule.eval(&self.context(slot)).is_true()
    }

    pub(crate) fn context<'c>(&'c self, slot: &'c dyn EvalScope) -> EvalContext<'c> {
        EvalContext::new(self.pairs.round.now).my(slot).target(&self.job)
    }

    /// How the slot likes the job, beside the one that it has.
    fn rank_against_holder(&self, job: &dyn EvalScope, slot: &dyn EvalScope) -> Option<Ordering> {
        let context = EvalContext::new(self.pairs.round.now).my(slot).target(job);
        let [new, old] = [&self.pairs.rank, &self.pairs.current_rank].map(|name| context.attribute(name).as_real());
        new?.partial_cmp(&old?)
    }
}

impl Eq for Ranks {}

impl Ord for Ranks {
    fn cmp(&self, other: &Self) -> Ordering {
        // No rank is NaN, so the order is total.
        self.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for Ranks {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
