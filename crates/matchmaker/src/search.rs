//! Whether one job and one slot match, and how the slot ranks for the job.

use std::cmp::Ordering;

use eyrie_classad::{Ad, EvalContext, EvalScope, Expr, Name};

use crate::ad_view::{AdView, GroupFigures, SuppliedAttributes, UserFigures};
use crate::round_state::RoundState;
use crate::submitter_limit::{MatchKind, SubmitterLimit};
use crate::{IpProtocols, RejectReason, RoundInput};

/// What stays the same for a whole round: the input, and attribute names that are looked up often.
pub(crate) struct RoundConstants<'a> {
    pub(crate) round: &'a RoundInput,
    pub(crate) requirements: Name,
    pub(crate) rank: Name,
    pub(crate) limits: Name,
    current_rank: Name,
    pub(crate) slot_attributes: SuppliedAttributes,
    job_attributes: SuppliedAttributes,
}

/// One resource request's search for a slot.
pub(crate) struct SlotSearch<'s, 'a> {
    pub(crate) constants: &'a RoundConstants<'a>,
    pub(crate) state: &'s RoundState,
    pub(crate) job: AdView<'a>,
    pub(crate) account: usize,
    pub(crate) protocols: IpProtocols,
    pub(crate) only_new: bool,
    pub(crate) submitter_limit: &'s SubmitterLimit<'s>,
}

/// A slot that would take the job.
#[derive(Clone)]
pub(crate) struct SlotCandidate {
    pub(crate) slot: usize,
    pub(crate) kind: MatchKind,
    pub(crate) cost: f64,
    /// What a consumption policy would leave of the slot.
    pub(crate) leftover: Option<Ad>,
    /// The dynamic slots that would be preempted.
    pub(crate) victims: Vec<usize>,
}

/// The pre-job rank, the job's rank, the post-job rank, the kind and the preemption rank. The better is the greater.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct SlotRanks([f64; 5]);

impl<'a> RoundConstants<'a> {
    pub(crate) fn new(round: &'a RoundInput) -> Self {
        Self {
            round,
            requirements: Name::new("Requirements"),
            rank: Name::new("Rank"),
            limits: Name::new("ConcurrencyLimits"),
            current_rank: Name::new("CurrentRank"),
            slot_attributes: SuppliedAttributes::of_slots(&round.policy),
            job_attributes: SuppliedAttributes::of_jobs(),
        }
    }

    /// A request as slots and ranks see it while `group` negotiates.
    pub(crate) fn job(&'a self, ad: &'a Ad, account: usize, group: usize, state: &RoundState) -> AdView<'a> {
        let negotiating_group = &self.round.policy.groups.all()[group];
        let is_regrouped = group == 0 && negotiating_group.autoregroup;
        let user =
            UserFigures { negotiating_group: &negotiating_group.name, is_regrouped, ..self.user(account, state) };
        AdView::new(ad, &self.job_attributes, Some(user))
    }

    fn user(&self, account: usize, RoundState { published, .. }: &RoundState) -> UserFigures<'a> {
        let user = &self.round.accounts[account];
        let policy = &self.round.policy;
        let name = &policy.groups.all()[user.group].name;
        let usage = Some(published.group_usage[user.group]);
        let quota = Some(published.group_quota[user.group]);
        let group = policy.has_groups().then_some(GroupFigures { name, usage, quota });
        let priority = user.priority;
        let floor = user.floor;
        UserFigures {
            priority,
            floor,
            usage: published.usage[account],
            group,
            negotiating_group: name,
            is_regrouped: false,
        }
    }
}

impl<'s, 'a: 's> SlotSearch<'s, 'a> {
    /// The slot as it was when the round began.
    pub(crate) fn slot(&self, index: usize) -> AdView<'a> {
        let slot = &self.constants.round.slots[index];
        self.claimed_slot(&slot.ad, slot.holder)
    }

    /// The slot, less what has been carved from it.
    pub(crate) fn remainder(&self, index: usize) -> AdView<'s> {
        let slot = self.slot(index);
        self.state.leftovers.get(&index).map_or(slot, |(rest, _)| slot.of(rest))
    }

    /// A slot's ad with the priority and usage of the account that has claimed it.
    pub(crate) fn claimed_slot(&self, slot: &'a Ad, holder: Option<usize>) -> AdView<'a> {
        AdView::new(slot, &self.constants.slot_attributes, holder.map(|holder| self.constants.user(holder, self.state)))
    }

    pub(crate) fn may_see(&self, index: usize) -> bool {
        !self.only_new || self.constants.round.slots[index].is_new
    }

    /// Whether the `Requirements` of each hold for the other.
    pub(crate) fn requirements_match(&self, job: &dyn EvalScope, slot: &dyn EvalScope) -> bool {
        self.accepts(job, slot) && self.accepts(slot, job)
    }

    pub(crate) fn accepts(&self, my: &dyn EvalScope, target: &dyn EvalScope) -> bool {
        EvalContext::new(self.constants.round.now)
            .my(my)
            .target(target)
            .attribute(&self.constants.requirements)
            .is_true()
    }

    /// Tests all that does not depend on what the submitter has taken so far: `Requirements`, the network and the
    /// preemption policy. `agree` stands for [`Self::agree`] on an uncarved slot, so that the caller can use a cache.
    pub(crate) fn candidate(&self, index: usize, agree: impl FnOnce() -> bool) -> Result<SlotCandidate, RejectReason> {
        let round = self.constants.round;
        let offered = &round.slots[index];
        let (cost, leftover) = match &offered.consumption_policy {
            None if agree() => (offered.weight, None),
            None => return Err(RejectReason::NoMatch),
            Some(consumption_policy) => {
                let slot = self.remainder(index);
                let amounts =
                    consumption_policy.consumption(&self.job, &slot, round.now).ok_or(RejectReason::NoMatch)?;
                if !self.requirements_match(&consumption_policy.amend(&self.job, &amounts), &slot) {
                    return Err(RejectReason::NoMatch);
                }
                let rest = consumption_policy.leftover(slot.ad, &amounts);
                let before = round.policy.stated_weight(slot.ad, round.now);
                let after = round.policy.stated_weight(&rest, round.now);
                ((before - after).max(0.0), Some(rest))
            }
        };
        if !offered.protocols.overlap(self.protocols) {
            return Err(RejectReason::Network);
        }
        let slot = self.slot(index);
        let order = offered.holder.map(|_| self.rank_against_holder(&self.job, &slot));
        let rule = round.policy.preemption.as_ref().and_then(|preemption| preemption.requirements.as_ref());
        let kind = match order {
            None => MatchKind::Unclaimed,
            Some(Some(Ordering::Greater)) => MatchKind::Rank,
            _ if offered.holder == Some(self.account) => return Err(RejectReason::NoMatch),
            Some(Some(Ordering::Equal)) if rule.is_none_or(|rule| self.holds(rule, &slot)) => MatchKind::Priority,
            _ => return Err(RejectReason::PreemptionRefused),
        };
        Ok(SlotCandidate { slot: index, kind, cost, leftover, victims: Vec::new() })
    }

    /// Tests what does depend on earlier matches: the submitter limit, and the concurrency limits.
    pub(crate) fn check_limits(&self, candidate: &SlotCandidate) -> Result<(), RejectReason> {
        if !self.has_room_for(candidate.slot, candidate.kind, candidate.cost) {
            return Err(RejectReason::Share);
        }
        self.limits(&self.remainder(candidate.slot)).map_or(Ok(()), |list| self.check_concurrency(&list))
    }

    /// Whether the submitter limit, and the group's quota in the slot's partition, have room for `cost`.
    pub(crate) fn has_room_for(&self, index: usize, kind: MatchKind, cost: f64) -> bool {
        let partition = self.constants.round.slots[index].partition;
        let group = self.constants.round.accounts[self.account].group;
        let has_room = || {
            self.submitter_limit
                .partitions
                .get(partition)
                .is_none_or(|&most| self.state.partitions[partition].own[group] < most)
        };
        self.submitter_limit.has_room_for(kind, cost) && (kind == MatchKind::Rank || has_room())
    }

    /// The job's concurrency limits, which may depend on the slot.
    pub(crate) fn limits(&self, slot: &dyn EvalScope) -> Option<String> {
        let context = EvalContext::new(self.constants.round.now).my(&self.job).target(slot);
        Some(context.attribute(&self.constants.limits).as_str()?.to_ascii_lowercase())
    }

    pub(crate) fn check_concurrency(&self, limits: &str) -> Result<(), RejectReason> {
        let full = self.constants.round.policy.limits.exceeded(limits, &self.state.limits);
        full.map_or(Ok(()), |name| Err(RejectReason::ConcurrencyLimit(name.into())))
    }

    /// `job` and `slot` are views of this job and of the slot at `index`.
    pub(crate) fn ranks(&self, job: &dyn EvalScope, slot: &dyn EvalScope, index: usize) -> SlotRanks {
        let RoundInput { now, policy, slots, .. } = self.constants.round;
        let of_pool = |rank: Option<&Expr>| {
            let value = rank.and_then(|rank| rank.eval(&EvalContext::new(*now).my(slot).target(job)).as_real());
            // HTCondor keeps these in single precision, which decides what counts as a tie.
            value.map_or(f64::MIN, |value| f64::from(value as f32))
        };
        let of_job =
            EvalContext::new(*now).my(job).target(slot).attribute(&self.constants.rank).as_real().unwrap_or(0.0);
        let kind = match slots[index].holder.map(|_| self.rank_against_holder(job, slot)) {
            None => MatchKind::Unclaimed,
            Some(Some(Ordering::Greater)) => MatchKind::Rank,
            Some(_) => MatchKind::Priority,
        };
        let preemption = if kind == MatchKind::Unclaimed { None } else { policy.preemption.as_ref() };
        let of_victim = of_pool(preemption.and_then(|preemption| preemption.rank.as_ref()));
        let before = of_pool(policy.pre_job_rank.as_ref());
        let after = of_pool(policy.post_job_rank.as_ref());
        let ranks = [before, of_job, after, f64::from(kind as u8), of_victim];
        SlotRanks(ranks.map(|rank| if rank.is_nan() { f64::MIN } else { rank }))
    }

    /// Whether `PREEMPTION_REQUIREMENTS` is true for a claimed slot and this job.
    pub(crate) fn holds(&self, rule: &Expr, slot: &AdView) -> bool {
        rule.eval(&self.context(slot)).is_true()
    }

    pub(crate) fn context<'c>(&'c self, slot: &'c dyn EvalScope) -> EvalContext<'c> {
        EvalContext::new(self.constants.round.now).my(slot).target(&self.job)
    }

    /// How the slot's `Rank` of the job compares with its `CurrentRank`.
    fn rank_against_holder(&self, job: &dyn EvalScope, slot: &dyn EvalScope) -> Option<Ordering> {
        let context = EvalContext::new(self.constants.round.now).my(slot).target(job);
        let new = context.attribute(&self.constants.rank).as_real();
        let current = context.attribute(&self.constants.current_rank).as_real();
        new?.partial_cmp(&current?)
    }
}

impl Eq for SlotRanks {}

impl Ord for SlotRanks {
    fn cmp(&self, other: &Self) -> Ordering {
        // No rank is NaN, so the order is total.
        self.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for SlotRanks {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
