//! Fair share. The pie is cut in inverse proportion to effective priority, and each submitter takes its slice in turn.
//! Those that want no more leave, and the pie is spun again among the rest, until nothing changes.

use eyrie_host::hash::HashMap;

use crate::finder::SlotFinder;
use crate::planner::{RoundPlanner, TurnLimits};
use crate::{PieSlice, RoundKind};

/// A submitter limit that no pool reaches, though the sum of many is still finite.
const UNLIMITED: f64 = f64::MAX / 1e9;

/// The slot weight that the submitters of one group share.
#[derive(Clone, Copy)]
pub(crate) struct Pie<'p> {
    pub(crate) group: usize,
    pub(crate) weight: f64,
    /// The most that the group may hold.
    pub(crate) quota: Option<f64>,
    /// The most that it may hold in each partition.
    pub(crate) partitions: &'p [f64],
}

#[derive(Clone, Copy, PartialEq)]
enum PieSpin {
    /// A spin before the first, for the users who are below their floor. They get no more than that floor.
    Floors,
    First,
    Later,
}

/// What a submitter's slice of the pie leaves it to take.
struct FairShareLimit {
    weight: f64,
    /// How much of that the group's quota lets it take in unclaimed slots.
    unclaimed: f64,
}

impl<'a, F: SlotFinder<'a>> RoundPlanner<'a, F> {
    /// Spins the pie until nothing more is matched. The submitters that want no more are removed from `members`.
    pub(crate) fn share_pie(&mut self, pie: Pie, members: &mut Vec<usize>) {
        self.plan.pies += 1;
        for &submitter in members.iter() {
            self.progress[submitter].join(pie.group);
        }
        let is_below_floor = |&submitter: &usize| {
            let account = self.progress[submitter].account;
            self.state.usage[account] < self.round.accounts[account].floor
        };
        let mut below_floor: Vec<_> = members.iter().copied().filter(is_below_floor).collect();
        if !below_floor.is_empty() {
            self.spin(pie, &mut below_floor, PieSpin::Floors);
        }
        let mut spin = PieSpin::First;
        while self.spin(pie, members, spin) && !members.is_empty() && self.state.open > 0 {
            spin = PieSpin::Later;
        }
    }

    /// Cuts the pie once, and gives every submitter a turn. True if that matched a slot or removed a submitter.
    fn spin(&mut self, pie: Pie, members: &mut Vec<usize>, spin: PieSpin) -> bool {
        self.plan.spins += 1;
        let round = self.round;
        let is_between_cycles = self.round.kind == RoundKind::BetweenCycles;
        let preempts = round.policy.preemption.is_some();
        // Those who hold slots and ask for none have a share only where slots could be taken from them.
        if !preempts {
            members.retain(|&submitter| self.progress[submitter].has_asked());
        }
        let may_preempt_by_rank = preempts && spin != PieSpin::Later;
        let room =
            |planner: &Self| pie.quota.map_or(f64::MAX, |most| (most - planner.state.pool.own[pie.group]).max(0.0));
        let shares = self.fractions(members);
        let room_at_first = room(self);
        let limit_of = |planner: &Self, submitter: usize| {
            let account = planner.progress[submitter].account;
            let due = if round.policy.ignore_priorities {
                UNLIMITED
            } else {
                (shares[&account] * pie.weight - planner.state.usage[account]).max(0.0)
            };
            let unclaimed = due.min(if is_between_cycles { room(planner) } else { room_at_first });
            FairShareLimit { weight: if preempts { due } else { unclaimed }, unclaimed }
        };
        let mut left: f64 = members.iter().map(|&submitter| limit_of(self, submitter).weight).sum();
        if !may_preempt_by_rank && (room_at_first <= 0.0 || (left <= 0.0 && !preempts)) {
            return false;
        }
        if spin != PieSpin::Later || is_between_cycles {
            self.sort_submitters(members, |submitter| limit_of(self, submitter).weight);
        }
        if spin == PieSpin::First {
            for (&account, &share) in &shares {
                self.plan.shares[account] = PieSlice { fraction: share, weight: share * pie.weight };
            }
        }

        let count = members.len();
        let mut has_matched = false;
        // Each submitter has its turn here, and stays for the next spin if this gives true.
        members.retain(|&submitter| {
            let account = self.progress[submitter].account;
            let is_awaited = self.progress[submitter].is_awaited;
            let user = &round.accounts[account];
            let usage = self.state.usage[account];
            if is_awaited || (!may_preempt_by_rank && room(self) <= 0.0) {
                return true;
            }
            if !self.progress[submitter].has_asked() {
                return false;
            }
            let FairShareLimit { weight, unclaimed } = limit_of(self, submitter);
            let weight = weight.min(left).min(if spin == PieSpin::Floors { user.floor } else { f64::MAX });
            // A cycle leaves what rounding spares to the first spin of the next cycle. A round between cycles hands it
            // out now.
            if spin == PieSpin::Later && !is_between_cycles && weight < round.least_weight {
                return true;
            }
            let headroom = user.ceiling.map_or(f64::MAX, |ceiling| ceiling - usage.trunc());
            if headroom <= 0.0 || headroom < round.least_weight {
                return false;
            }
            let turn_limits =
                TurnLimits { weight, unclaimed, headroom, may_preempt_by_rank, partitions: pie.partitions };
            let stays = self.serve(submitter, turn_limits);
            let taken = self.state.usage[account] - usage;
            left -= taken;
            has_matched |= taken > 0.0;
            stays && (!is_between_cycles || self.progress[submitter].can_use_more())
        });
        has_matched || members.len() < count
    }

    /// Each account's fraction of the pie. A user at several schedds counts once.
    fn fractions(&self, members: &[usize]) -> HashMap<usize, f64> {
        let mut accounts: Vec<_> = members.iter().map(|&submitter| self.progress[submitter].account).collect();
        accounts.sort_unstable();
        accounts.dedup();
        let priority = |&account: &usize| self.round.accounts[account].priority;
        // Dividing the worst priority by each makes the shares exact when the priorities are round numbers.
        let worst = accounts.iter().map(priority).fold(0.0, f64::max);
        let total: f64 = accounts.iter().map(|account| worst / priority(account)).sum();
        accounts.iter().map(|account| (*account, worst / (priority(account) * total))).collect()
    }

    /// Sorts the submitters into the order in which they are served.
    fn sort_submitters(&self, members: &mut [usize], limit_of: impl Fn(usize) -> f64) {
        let place = |submitter: usize| {
            let account = self.progress[submitter].account;
            let priority = self.round.accounts[account].priority;
            let usage = self.state.usage[account];
            match self.round.kind {
                // Of two equal priorities, the one that holds less of its share goes first.
                RoundKind::Cycle => {
                    let share = usage + limit_of(submitter);
                    (priority, if share > 0.0 { usage / share } else { 2.0 })
                }
                // The Sainte-Laguë rule, which favours neither big shares nor small ones.
                RoundKind::BetweenCycles => ((usage + 0.5) * priority, priority),
            }
        };
        let mut placed: Vec<_> = members.iter().map(|&submitter| (place(submitter), submitter)).collect();
        placed.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        for (member, (_, submitter)) in members.iter_mut().zip(placed) {
            *member = submitter;
        }
    }
}
