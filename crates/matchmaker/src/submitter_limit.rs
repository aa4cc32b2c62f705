//! The submitter limit: how much slot weight a submitter may still take in one spin of the pie.

/// A submitter's limit, and how much of it is spent. It only shrinks while one request is served.
pub(crate) struct SubmitterLimit<'s> {
    now: SubmitterBudgets,
    /// The state when the request took its first slot, which is when HTCondor would have drawn up its match list.
    listed: Option<SubmitterBudgets>,
    /// The most that the submitter's group may hold in each partition. Empty if partitions do not matter.
    pub(crate) partitions: &'s [f64],
}

#[derive(Clone, Copy)]
struct SubmitterBudgets {
    /// For all matches, preempting or not.
    all: WeightBudget,
    /// For the matches with unclaimed slots.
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
        let all = WeightBudget { spent: 0.0, allowed: all };
        let unclaimed = WeightBudget { spent: 0.0, allowed: unclaimed };
        Self { now: SubmitterBudgets { all, unclaimed }, listed: None, partitions }
    }

    pub(crate) fn spent(&self) -> f64 {
        self.now.all.spent
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.now.all.spent >= self.now.all.allowed
    }

    /// Whether a match of this kind and weight is within the limit.
    ///
    /// HTCondor makes one match list for a request, and tests the later slots of that list differently from the first:
    /// either budget will do for a preemption, and a preemption by rank needs a budget too.
    pub(crate) fn has_room_for(&self, kind: MatchKind, cost: f64) -> bool {
        let Some(listed) = self.listed else { return self.now.check_limits(kind, cost) };
        let SubmitterBudgets { all, unclaimed } = self.now;
        listed.check_limits(kind, cost)
            && (unclaimed.covers(cost) || (kind != MatchKind::Unclaimed && all.covers(cost)))
    }

    /// Counts a match against the limit.
    pub(crate) fn charge(&mut self, kind: MatchKind, cost: f64) {
        self.now.all.spent += cost;
        if kind == MatchKind::Unclaimed {
            self.now.unclaimed.spent += cost;
        }
    }

    /// Has the request's further slots judged as from a match list. Call it before the match is counted.
    pub(crate) fn keep_list(&mut self) {
        self.listed.get_or_insert(self.now);
    }

    pub(crate) fn drop_list(&mut self) {
        self.listed = None;
    }
}

impl SubmitterBudgets {
    /// A preemption by the slot's own `Rank` overrides every limit.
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

/// By what right a job gets a slot. Of two slots that rank alike, the later kind is preferred.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MatchKind {
    /// It preempts a user of worse priority.
    Priority,
    /// It preempts a job that the slot's `Rank` likes less.
    Rank,
    Unclaimed,
}
