//! Fair share. A pie is cut in inverse proportion to priority, and each submitter takes its slice in turn.
//! Those that want no more leave, and the pie is cut again among the rest, until nothing changes.

use eyrie_host::hash::HashMap;

use crate::RoundExtent;
use crate::finder::Finder;
use crate::turn::{Slice, Table};

/// One group's turn.
#[derive(Clone, Copy)]
pub(crate) struct Pie<'p> {
    pub(crate) group: usize,
    pub(crate) weight: f64,
    /// The most that the group may hold.
    pub(crate) quota: Option<f64>,
    /// The same, in each part of the pool.
    pub(crate) parts: &'p [f64],
}

#[derive(Clone, Copy, PartialEq)]
enum Spin {
    /// For those below their floor, who get no more than that.
    Floors,
    First,
    Later,
}

impl<'a, F: Finder<'a>> Table<'a, F> {
    /// `members` loses those who want no more.
    pub(crate) fn share(&mut self, pie: Pie, members: &mut Vec<usize>) {
        self.plan.pies += 1;
        members.iter().for_each(|&guest| self.guests[guest].join(pie.group));
        let is_below_floor = |&guest: &usize| {
            let account = self.guests[guest].account;
            self.ledger.usage[account] < self.round.accounts[account].floor
        };
        let mut needy: Vec<_> = members.iter().copied().filter(is_below_floor).collect();
        if !needy.is_empty() {
            self.spin(pie, &mut needy, Spin::Floors);
        }
        let mut spin = Spin::First;
        while self.spin(pie, members, spin) && !members.is_empty() && self.ledger.open > 0 {
            spin = Spin::Later;
        }
    }

    /// Gives everybody a turn. True if that changed anything.
    fn spin(&mut self, pie: Pie, members: &mut Vec<usize>, spin: Spin) -> bool {
        self.plan.spins += 1;
        let round = self.round;
        let is_trickle = self.round.portion == RoundExtent::Trickle;
        let preempts = round.policy.preemption.is_some();
        // Those who hold slots and ask for none have a share only where slots could be taken from them.
        if !preempts {
            members.retain(|&guest| self.guests[guest].has_asked());
        }
        let goes_on_by_rank = preempts && spin != Spin::Later;
        let room = |table: &Self| pie.quota.map_or(f64::MAX, |most| (most - table.ledger.pool.own[pie.group]).max(0.0));
        let shares = self.cut(members);
        let room_at_first = room(self);
        let due = |table: &Self, guest: usize| {
            let account = table.guests[guest].account;
            let due = match round.policy.ignore_priorities {
                true => f64::MAX / 1e9,
                false => (shares[&account] * pie.weight - table.ledger.usage[account]).max(0.0),
            };
            let unclaimed = due.min(if is_trickle { room(table) } else { room_at_first });
            (if preempts { due } else { unclaimed }, unclaimed)
        };
        let mut left: f64 = members.iter().map(|&guest| due(self, guest).0).sum();
        if !goes_on_by_rank && (room_at_first <= 0.0 || (left <= 0.0 && !preempts)) {
            return false;
        }
        if spin != Spin::Later || is_trickle {
            self.line_up(members, |guest| due(self, guest).0);
        }
        if spin == Spin::First {
            shares.iter().for_each(|(&account, &share)| self.plan.shares[account] = (share, share * pie.weight));
        }

        let count = members.len();
        let mut has_matched = false;
        members.retain(|&guest| {
            let account = self.guests[guest].account;
            let is_awaited = self.guests[guest].is_awaited;
            let terms = &round.accounts[account];
            let usage = self.ledger.usage[account];
            if is_awaited || (!goes_on_by_rank && room(self) <= 0.0) {
                return true;
            }
            if !self.guests[guest].has_asked() {
                return false;
            }
            let (weight, unclaimed) = due(self, guest);
            let weight = weight.min(left).min(if spin == Spin::Floors { terms.floor } else { f64::MAX });
            // What rounding leaves goes out in the first spin of the next cycle. A trickle cannot wait for that.
            if spin == Spin::Later && !is_trickle && weight < round.least_weight {
                return true;
            }
            let headroom = terms.ceiling.map_or(f64::MAX, |ceiling| ceiling - usage.trunc());
            if headroom <= 0.0 || headroom < round.least_weight {
                return false;
            }
            let slice = Slice { weight, unclaimed, headroom, goes_on_by_rank, parts: pie.parts };
            let stays = self.serve(guest, slice);
            let taken = self.ledger.usage[account] - usage;
            left -= taken;
            has_matched |= taken > 0.0;
            stays && (!is_trickle || self.guests[guest].is_hungry())
        });
        has_matched || members.len() < count
    }

    /// Each account's fraction of the pie. A user at several schedds counts once.
    fn cut(&self, members: &[usize]) -> HashMap<usize, f64> {
        let mut accounts: Vec<_> = members.iter().map(|&guest| self.guests[guest].account).collect();
        accounts.sort_unstable();
        accounts.dedup();
        let priority = |&account: &usize| self.round.accounts[account].priority;
        // Relative to the worst priority, round factors give exact shares.
        let worst = accounts.iter().map(priority).fold(0.0, f64::max);
        let parts: f64 = accounts.iter().map(|account| worst / priority(account)).sum();
        accounts.iter().map(|account| (*account, worst / (priority(account) * parts))).collect()
    }

    fn line_up(&self, members: &mut [usize], due: impl Fn(usize) -> f64) {
        let place = |guest: usize| {
            let account = self.guests[guest].account;
            let priority = self.round.accounts[account].priority;
            let usage = self.ledger.usage[account];
            match self.round.portion {
                // Between equal priorities, the one that holds less of its share.
                RoundExtent::Whole => {
                    (priority, if usage + due(guest) > 0.0 { usage / (usage + due(guest)) } else { 2.0 })
                }
                // The Sainte-Laguë rule, which favours neither big shares nor small ones.
                RoundExtent::Trickle => ((usage + 0.5) * priority, priority),
            }
        };
        let mut placed: Vec<_> = members.iter().map(|&guest| (place(guest), guest)).collect();
        placed.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        members.iter_mut().zip(placed).for_each(|(member, (_, guest))| *member = guest);
    }
}
