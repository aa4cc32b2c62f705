//! Fair share. The pool is a pie, cut in inverse proportion to priority, and each submitter takes its slice in turn.
//! Those that want no more leave, and the pie is cut again among the rest, until nothing changes.

use std::time::Duration;

use crate::finder::{Finder, Search};
use crate::pair::Pairs;
use crate::timer::{OutOfTime, Timer};
use crate::{Account, Award, Match, Plan, Reason, Round};

pub(crate) fn allocate<'a>(
    round: &'a Round,
    pairs: &Pairs<'a>,
    finder: impl Finder<'a>,
    elapsed: &dyn Fn() -> Duration,
) -> Plan {
    let (accounts, free) = (round.accounts.clone(), vec![true; round.slots.len()]);
    let mut table = Table { round, pairs, finder, elapsed, accounts, free };
    let mut guests: Vec<_> = (0..round.submitters.len()).map(|index| Guest::new(round, index)).collect();

    let shares = table.shares(&guests);
    guests.sort_by(|a, b| {
        let [a, b] = [a, b].map(|guest| precedence(&round.accounts[guest.account], shares[guest.account]));
        a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))
    });
    let mut spins = 1;
    while table.spin(&mut guests, spins == 1) && guests.iter().any(Guest::is_hungry) && table.free.contains(&true) {
        spins += 1;
    }
    for guest in guests.iter_mut().filter(|guest| guest.is_hungry()) {
        table.timed(guest, Table::explain);
    }

    guests.sort_by_key(|guest| guest.index);
    Plan { awards: guests.into_iter().map(|guest| guest.award).collect(), shares, spins }
}

/// The better priority goes first, and between equals the one that holds less of its share.
fn precedence(account: &Account, share: f64) -> (f64, f64) {
    (account.priority, if share > 0.0 { account.usage / share } else { f64::MAX })
}

struct Table<'t, 'a, F> {
    round: &'a Round,
    pairs: &'t Pairs<'a>,
    finder: F,
    elapsed: &'t dyn Fn() -> Duration,
    /// Usage grows with each match.
    accounts: Vec<Account>,
    free: Vec<bool>,
}

/// A submitter, as the round goes on.
struct Guest {
    index: usize,
    account: usize,
    is_awaited: bool,
    /// For each request, how many more slots it may yet get.
    wanted: Vec<usize>,
    spent: Duration,
    award: Award,
}

impl Guest {
    fn new(round: &Round, index: usize) -> Self {
        let submitter = &round.submitters[index];
        let wanted = submitter.requests.iter().flatten().map(|request| request.count).collect();
        let (account, is_awaited) = (submitter.account, submitter.requests.is_none());
        Self { index, account, is_awaited, wanted, spent: Duration::ZERO, award: Award::default() }
    }

    fn is_hungry(&self) -> bool {
        !self.award.out_of_time && self.wanted.iter().any(|&count| count > 0)
    }

    fn has_share(&self) -> bool {
        self.is_awaited || self.is_hungry()
    }

    fn reject(&mut self, request: usize, reason: Reason) {
        self.wanted[request] = 0;
        self.award.rejections.push((request, reason));
    }
}

impl<'a, F: Finder<'a>> Table<'_, 'a, F> {
    /// Gives everybody a turn. True if that changed anything.
    fn spin(&mut self, guests: &mut [Guest], is_first: bool) -> bool {
        let shares = self.shares(guests);
        let mut pie: f64 = guests.iter().filter(|guest| guest.has_share()).map(|guest| self.due(guest, &shares)).sum();
        let mut changed = false;
        for guest in guests.iter_mut().filter(|guest| guest.is_hungry()) {
            let limit = self.due(guest, &shares).min(pie);
            if !is_first && limit < self.round.least_weight {
                continue;
            }
            let (matches, usage) = (guest.award.matches.len(), self.accounts[guest.account].usage);
            self.timed(guest, |table, guest, timer| table.serve(guest, limit, timer));
            pie -= self.accounts[guest.account].usage - usage;
            changed |= guest.award.matches.len() > matches || !guest.is_hungry();
        }
        changed
    }

    /// Each account's fraction of the pool. A user at several schedds counts once.
    fn shares(&self, guests: &[Guest]) -> Vec<f64> {
        let mut priorities = vec![None; self.accounts.len()];
        for guest in guests.iter().filter(|guest| guest.has_share()) {
            priorities[guest.account] = Some(self.accounts[guest.account].priority);
        }
        // Relative to the worst priority, round factors give exact shares.
        let worst = priorities.iter().flatten().copied().fold(0.0, f64::max);
        let parts: f64 = priorities.iter().flatten().map(|priority| worst / priority).sum();
        priorities.iter().map(|priority| priority.map_or(0.0, |priority| worst / (priority * parts))).collect()
    }

    fn due(&self, guest: &Guest, shares: &[f64]) -> f64 {
        (shares[guest.account] * self.round.pool_weight - self.accounts[guest.account].usage).max(0.0)
    }

    /// Matches requests in their order, up to a weight of `limit`.
    fn serve(&mut self, guest: &mut Guest, limit: f64, timer: &mut Timer) -> Result<(), OutOfTime> {
        let slots = &self.round.slots;
        let mut taken = 0.0;
        for request in 0..guest.wanted.len() {
            while guest.wanted[request] > 0 && taken < limit {
                // The first slot of a turn may be of any weight, or nobody with a small share would get a big one.
                let affordable = |slot: usize| taken <= 0.0 || taken + slots[slot].weight <= limit;
                match self.find(guest, request, &affordable, timer)? {
                    Ok(slot) => {
                        self.free[slot] = false;
                        self.accounts[guest.account].usage += slots[slot].weight;
                        taken += slots[slot].weight;
                        guest.wanted[request] -= 1;
                        guest.award.matches.push(Match { request, slot });
                    }
                    Err(Reason::NoMatch) => guest.reject(request, Reason::NoMatch),
                    // A later spin may bring a bigger slice.
                    Err(Reason::SubmitterLimit) => break,
                }
            }
        }
        Ok(())
    }

    /// Rejects what is still waiting when the pie is gone.
    fn explain(&mut self, guest: &mut Guest, timer: &mut Timer) -> Result<(), OutOfTime> {
        for request in 0..guest.wanted.len() {
            if guest.wanted[request] > 0
                && let Err(reason) = self.find(guest, request, &|_| false, timer)?
            {
                guest.reject(request, reason);
            }
        }
        Ok(())
    }

    fn find(
        &mut self,
        guest: &Guest,
        request: usize,
        affordable: &dyn Fn(usize) -> bool,
        timer: &mut Timer,
    ) -> Result<Result<usize, Reason>, OutOfTime> {
        let requests = self.round.submitters[guest.index].requests.as_deref().unwrap_or_default();
        let job = self.pairs.job(&requests[request].ad, self.accounts[guest.account]);
        self.finder.best(&Search { request: (guest.index, request), job: &job, free: &self.free, affordable }, timer)
    }

    fn timed(
        &mut self,
        guest: &mut Guest,
        turn: impl FnOnce(&mut Self, &mut Guest, &mut Timer) -> Result<(), OutOfTime>,
    ) {
        let (policy, elapsed) = (&self.round.policy, self.elapsed);
        let start = elapsed();
        let left = policy.time_per_submitter.unwrap_or(Duration::MAX).saturating_sub(guest.spent);
        let deadline = start.saturating_add(left).min(policy.time_per_round.unwrap_or(Duration::MAX));
        guest.award.out_of_time = turn(self, guest, &mut Timer::new(elapsed, deadline)).is_err();
        guest.spent = guest.spent.saturating_add(elapsed().saturating_sub(start));
    }
}
