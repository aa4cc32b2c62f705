//! What a submitter may still spend in one turn.

use crate::search::MatchKind;

/// It only shrinks while one list of slots is worked through.
pub(crate) struct SubmitterLimit<'s> {
    now: SubmitterBudgets,
    /// What there was when the list was drawn up, once its first slot has been taken.
    listed: Option<SubmitterBudgets>,
    /// The most that the submitter's group may hold in each part of the pool. Empty if parts do not matter.
    pub(crate) partitions: &'s [f64],
}

#[derive(Clone, Copy)]
struct SubmitterBudgets {
    all: WeightBudget,
    unclaimed: WeightBudget,
}

#[derive(Clone, Copy)]
struct WeightBudget {
    spent: f64,
    allowed: f64,
}

impl<'s> SubmitterLimit<'s> {
    /// Of the weight `all`, only `unclaimed` may go on slots that nobody holds.
    pub(crate) fn new(all: f64, unclaimed: f64, partitions: &'s [f64]) -> Self {
        let [all, unclaimed] = [all, unclaimed].map(|allowed| WeightBudget { spent: 0.0, allowed });
        Self { now: SubmitterBudgets { all, unclaimed }, listed: None, partitions }
    }

    pub(crate) fn spent(&self) -> f64 {
        self.now.all.spent
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.now.all.spent >= self.now.all.allowed
    }

    /// Stock lists the slots for a request once, and takes the later ones from that list on other terms than the first:
    /// either budget will do for a preemption, and one by rank needs a budget too.
    pub(crate) fn has_room_for(&self, kind: MatchKind, cost: f64) -> bool {
        let Some(listed) = self.listed else { return self.now.check_limits(kind, cost) };
        let SubmitterBudgets { all, unclaimed } = self.now;
        listed.check_limits(kind, cost)
            && (unclaimed.covers(cost) || (kind != MatchKind::Unclaimed && all.covers(cost)))
    }

    /// `keeps_list` says whether the request's next slot comes from the same list.
    pub(crate) fn charge(&mut self, kind: MatchKind, cost: f64, keeps_list: bool) {
        self.listed = self.listed.or(Some(self.now)).filter(|_| keeps_list);
        self.now.all.spent += cost;
        self.now.unclaimed.spent += if kind == MatchKind::Unclaimed { cost } else { 0.0 };
    }

    pub(crate) fn drop_list(&mut self) {
        self.listed = None;
    }
}

impl SubmitterBudgets {
    /// A slot's own preference overrides every share.
    fn check_limits(&self, kind: MatchKind, cost: f64) -> bool {
        match kind {
            MatchKind::Rank => true,
            _ if self.all.spent >= self.all.allowed => false,
            MatchKind::Priority => self.all.covers(cost),
            MatchKind::Unclaimed => self.unclaimed.covers(cost),
        }
    }
}

impl WeightBudget {
    /// The first slot may be of any weight, or nobody with a small share would get a big one.
    fn covers(&self, cost: f64) -> bool {
        self.spent + cost <= self.allowed || (self.spent <= 0.0 && self.allowed > 0.0)
    }
}
