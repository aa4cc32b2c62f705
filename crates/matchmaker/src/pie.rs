//! Fair share. A pie is cut in inverse proportion to priority, and each submitter takes its slice in turn.
//! Those that want no more leave, and the pie is cut again among the rest, until nothing changes.

use eyrie_host::hash::HashMap;

use crate::RoundKind;
use crate::finder::Finder;
use crate::planner::{Planner, TurnLimits};

/// One group's turn.
#[derive(Clone, Copy)]
pub(crate) struct Pie<'p> {
    pub(crate) group: usize,
    pub(crate) weight: f64,
    /// The most that the group may hold.
    pub(crate) quota: Option<f64>,
    /// The same, in each part of the pool.
    pub(crate) partitions: &'p [f64],
}

#[derive(Clone, Copy, PartialEq)]
enum PieSpin {
    /// For those below their floor, who get no more than that.
    Floors,
    First,
    Later,
}

impl<'a, F: Finder<'a>> Planner<'a, F> {
    /// `members` loses those who want no more.
    pub(crate) fn share_pie(&mut self, pie: Pie, members: &mut Vec<usize>) {
        self.plan.pies += 1;
        members.iter().for_each(|&submitter| self.progress[submitter].join(pie.group));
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

    /// Gives everybody a turn. True if that changed anything.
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
            let limit_of = match round.policy.ignore_priorities {
                true => f64::MAX / 1e9,
                false => (shares[&account] * pie.weight - planner.state.usage[account]).max(0.0),
            };
            let unclaimed = limit_of.min(if is_between_cycles { room(planner) } else { room_at_first });
            (if preempts { limit_of } else { unclaimed }, unclaimed)
        };
        let mut left: f64 = members.iter().map(|&submitter| limit_of(self, submitter).0).sum();
        if !may_preempt_by_rank && (room_at_first <= 0.0 || (left <= 0.0 && !preempts)) {
            return false;
        }
        if spin != PieSpin::Later || is_between_cycles {
            self.sort_submitters(members, |submitter| limit_of(self, submitter).0);
        }
        if spin == PieSpin::First {
            shares.iter().for_each(|(&account, &share)| self.plan.shares[account] = (share, share * pie.weight));
        }

        let count = members.len();
        let mut has_matched = false;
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
            let (weight, unclaimed) = limit_of(self, submitter);
            let weight = weight.min(left).min(if spin == PieSpin::Floors { user.floor } else { f64::MAX });
            // What rounding leaves goes out in the first spin of the next cycle. A trickle cannot wait for that.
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
        // Relative to the worst priority, round factors give exact shares.
        let worst = accounts.iter().map(priority).fold(0.0, f64::max);
        let total: f64 = accounts.iter().map(|account| worst / priority(account)).sum();
        accounts.iter().map(|account| (*account, worst / (priority(account) * total))).collect()
    }

    fn sort_submitters(&self, members: &mut [usize], limit_of: impl Fn(usize) -> f64) {
        let place = |submitter: usize| {
            let account = self.progress[submitter].account;
            let priority = self.round.accounts[account].priority;
            let usage = self.state.usage[account];
            match self.round.kind {
                // Between equal priorities, the one that holds less of its share.
                RoundKind::Cycle => (
                    priority,
                    if usage + limit_of(submitter) > 0.0 { usage / (usage + limit_of(submitter)) } else { 2.0 },
                ),
                // The Sainte-Laguë rule, which favours neither big shares nor small ones.
                RoundKind::BetweenCycles => ((usage + 0.5) * priority, priority),
            }
        };
        let mut placed: Vec<_> = members.iter().map(|&submitter| (place(submitter), submitter)).collect();
        placed.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        members.iter_mut().zip(placed).for_each(|(member, (_, submitter))| *member = submitter);
    }
}
