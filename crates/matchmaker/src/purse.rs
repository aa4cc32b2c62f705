//! What a submitter may still spend in one turn.

use crate::pair::Kind;

/// It only shrinks while one list of slots is worked through.
pub(crate) struct Purse<'s> {
    now: Budgets,
    /// What there was when the list was drawn up, once its first slot has been taken.
    listed: Option<Budgets>,
    /// The most that the submitter's group may hold in each part of the pool. Empty if parts do not matter.
    pub(crate) parts: &'s [f64],
}

#[derive(Clone, Copy)]
struct Budgets {
    all: Budget,
    unclaimed: Budget,
}

#[derive(Clone, Copy)]
struct Budget {
    spent: f64,
    allowed: f64,
}

impl<'s> Purse<'s> {
    /// Of the weight `all`, only `unclaimed` may go on slots that nobody holds.
    pub(crate) fn new(all: f64, unclaimed: f64, parts: &'s [f64]) -> Self {
        let [all, unclaimed] = [all, unclaimed].map(|allowed| Budget { spent: 0.0, allowed });
        Self { now: Budgets { all, unclaimed }, listed: None, parts }
    }

    pub(crate) fn spent(&self) -> f64 {
        self.now.all.spent
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.now.all.spent >= self.now.all.allowed
    }

    /// Stock lists the slots for a request once, and takes the later ones from that list on other terms than the first:
    /// either budget will do for a preemption, and one by rank needs a budget too.
    pub(crate) fn affords(&self, kind: Kind, cost: f64) -> bool {
        let Some(listed) = self.listed else { return self.now.admit(kind, cost) };
        let Budgets { all, unclaimed } = self.now;
        listed.admit(kind, cost) && (unclaimed.covers(cost) || (kind != Kind::Unclaimed && all.covers(cost)))
    }

    /// `keeps_list` says whether the request's next slot comes from the same list.
    pub(crate) fn pay(&mut self, kind: Kind, cost: f64, keeps_list: bool) {
        self.listed = self.listed.or(Some(self.now)).filter(|_| keeps_list);
        self.now.all.spent += cost;
        self.now.unclaimed.spent += if kind == Kind::Unclaimed { cost } else { 0.0 };
    }

    pub(crate) fn drop_list(&mut self) {
        self.listed = None;
    }
}

impl Budgets {
    /// A slot's own preference overrides every share.
    fn admit(&self, kind: Kind, cost: f64) -> bool {
        match kind {
            Kind::Rank => true,
            _ if self.all.spent >= self.all.allowed => false,
            Kind::Priority => self.all.covers(cost),
            Kind::Unclaimed => self.unclaimed.covers(cost),
        }
    }
}

impl Budget {
    /// The first slot may be of any weight, or nobody with a small share would get a big one.
    fn covers(&self, cost: f64) -> bool {
        self.spent + cost <= self.allowed || (self.spent <= 0.0 && self.allowed > 0.0)
    }
}
