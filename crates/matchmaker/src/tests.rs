//! Builders that write a small pool as text, for the tests of each topic.

mod equivalence;
mod groups;
mod limits;
mod matching;
mod preemption;
mod sharing;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};

use crate::{
    ChildSlot, MatchPlan, MatchPolicy, RejectReason, ResourceRequest, RoundInput, SlotOffer, SubmitterDemand, UserShare,
};

/// Attributes are separated by `;`. `Requirements` is true unless it is given.
fn ad(text: &str) -> Ad {
    let lines = ["Requirements = true"].into_iter().chain(text.split(';').map(str::trim));
    Ad::from_lines(&lines.filter(|line| !line.is_empty()).collect::<Vec<_>>(), &[]).unwrap().0
}

fn expr(text: &str) -> Option<Expr> {
    Some(Expr::parse(text).unwrap())
}

impl RoundInput {
    fn under(policy: MatchPolicy) -> Self {
        Self { policy: policy.into(), ..Self::default() }
    }

    fn slots(mut self, count: usize, text: &str) -> Self {
        let ad = ad(text);
        let weight = self.policy.weight(&ad, self.now);
        self.least_weight = if self.slots.is_empty() { weight } else { self.least_weight.min(weight) };
        self.grow(weight * count as f64);
        let claims = ad.int("Claims").unwrap_or(1) as usize;
        let partition = ad.int("Site").filter(|_| self.policy.partition_by.is_some()).map(|site| site as usize);
        if let Some(partition) = partition {
            self.partitions.resize(self.partitions.len().max(partition + 1), Default::default());
            self.partitions[partition].capacity += weight * count as f64;
        }
        self.slots.extend(std::iter::repeat_n(
            SlotOffer { claims, partition: partition.unwrap_or(0), ..SlotOffer::new(ad, weight) },
            count,
        ));
        self
    }

    /// Slots that the last user holds, and that may be preempted.
    fn claimed(mut self, count: usize, text: &str) -> Self {
        let holder = self.accounts.len() - 1;
        let first = self.slots.len();
        self = self.slots(count, &format!("Rank = 0; CurrentRank = 0; {text}"));
        for at in first..self.slots.len() {
            self.slots[at].holder = Some(holder);
            self.hold(holder, self.slots[at].weight);
        }
        self
    }

    /// Dynamic slots of the last slot, which the last user holds.
    fn children(mut self, texts: &[&str]) -> Self {
        let holder = self.accounts.len() - 1;
        for text in texts {
            self.slots.last_mut().unwrap().children.push(ChildSlot { ad: ad(text), holder });
            self.hold(holder, 1.0);
            self.grow(1.0);
        }
        self
    }

    /// Adds a user who holds slots of weight `usage`, and has these requests at one schedd.
    fn user(self, priority: f64, usage: f64, requests: &[(usize, &str)]) -> Self {
        self.member("", priority, usage, requests)
    }

    fn member(mut self, group: &str, priority: f64, usage: f64, requests: &[(usize, &str)]) -> Self {
        let account = self.accounts.len();
        let demand = requests.iter().map(|request| request.0 as f64).sum();
        let requests = requests.iter().map(|&(count, text)| ResourceRequest { ad: ad(text), count, only_new: false });
        let requests = Some(Arc::new(requests.collect()));
        self.submitters.push(SubmitterDemand {
            account,
            schedd: account,
            demand,
            requests,
            ..SubmitterDemand::default()
        });
        let group = self.policy.groups.of(&format!("{group}.user@pool"));
        self.accounts.push(UserShare { priority, group, ..UserShare::default() });
        self.hold(account, usage);
        self.grow(usage);
        self
    }

    fn hold(&mut self, account: usize, weight: f64) {
        self.accounts[account].usage += weight;
        self.pool.usage.resize(self.policy.groups.all().len(), 0.0);
        self.pool.usage[self.accounts[account].group] += weight;
    }

    fn grow(&mut self, weight: f64) {
        self.pool.weight += weight;
        self.pool.capacity += weight;
    }

    fn untimed(&self) -> MatchPlan {
        self.plan(&|| Duration::ZERO)
    }

    fn counts(&self) -> Vec<usize> {
        self.untimed().outcomes.iter().map(|outcome| outcome.matches.len()).collect()
    }

    /// The slots that one submitter gets, in order.
    fn picks(&self, submitter: usize) -> Vec<usize> {
        self.untimed().outcomes[submitter].matches.iter().map(|found| found.slot).collect()
    }

    fn reasons(&self, submitter: usize) -> Vec<RejectReason> {
        self.untimed().outcomes.swap_remove(submitter).rejections.into_iter().map(|(_, reason)| reason).collect()
    }
}
