mod equivalence;
mod matching;
mod sharing;

use std::time::Duration;

use eyrie_classad::{Ad, Expr};

use crate::{Account, Plan, Request, Round, Slot, Submitter};

/// Attributes are separated by `;`. `Requirements` is true unless it is given.
fn ad(text: &str) -> Ad {
    let lines = ["Requirements = true"].into_iter().chain(text.split(';').map(str::trim));
    Ad::from_lines(&lines.filter(|line| !line.is_empty()).collect::<Vec<_>>(), &[]).unwrap().0
}

fn expr(text: &str) -> Option<Expr> {
    Some(Expr::parse(text).unwrap())
}

impl Round {
    fn slots(mut self, count: usize, text: &str) -> Self {
        let ad = ad(text);
        let weight = self.policy.weight(&ad, self.now);
        self.least_weight = if self.slots.is_empty() { weight } else { self.least_weight.min(weight) };
        self.pool_weight += weight * count as f64;
        self.slots.extend(std::iter::repeat_n(Slot { ad, weight }, count));
        self
    }

    /// Adds a user who holds slots of weight `usage`, and has these requests at one schedd.
    fn user(mut self, priority: f64, usage: f64, requests: &[(usize, &str)]) -> Self {
        let requests = requests.iter().map(|&(count, text)| Request { ad: ad(text), count }).collect();
        self.submitters.push(Submitter { account: self.accounts.len(), requests: Some(requests) });
        self.accounts.push(Account { priority, usage });
        self.pool_weight += usage;
        self
    }

    fn untimed(&self) -> Plan {
        self.plan(&|| Duration::ZERO)
    }

    fn counts(&self) -> Vec<usize> {
        self.untimed().awards.iter().map(|award| award.matches.len()).collect()
    }
}
