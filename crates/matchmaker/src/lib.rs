//! Decides which request gets which slot. No I/O and no clock: a [`Round`] goes in, and a [`Plan`] comes out.
//!
//! `shares` decides whose turn it is and how much they may take. A `finder` picks the slot for one request.

mod finder;
mod groups;
mod overlay;
mod pair;
mod shares;
mod significant;
mod slot;
#[cfg(test)]
mod tests;
mod timer;

use std::time::Duration;

use eyrie_classad::{Ad, Expr};
pub use groups::{Group, GroupState, Groups, Quota, ROOT_GROUP};
pub use significant::Significant;
pub use slot::{Slot, Standing};

/// Everything that one plan depends on.
#[derive(Clone, Default)]
pub struct Round {
    /// The Unix time that every expression sees.
    pub now: i64,
    pub policy: Policy,
    /// The slots that may be handed out. Of two that rank alike, the earlier goes first.
    pub slots: Vec<Slot>,
    /// The weight of all slots, free or not: the pie that is shared.
    pub pool_weight: f64,
    /// The weight of the lightest slot, free or not.
    pub least_weight: f64,
    pub accounts: Vec<Account>,
    pub submitters: Vec<Submitter>,
}

/// What the administrator has decided.
#[derive(Clone, Default)]
pub struct Policy {
    /// Outranks the job's own `Rank`. `MY` is the slot.
    pub pre_job_rank: Option<Expr>,
    /// Settles what the job's own `Rank` leaves tied. `MY` is the slot.
    pub post_job_rank: Option<Expr>,
    /// Stands in for the `SlotWeight` of a slot that has none.
    pub slot_weight: Option<Expr>,
    /// Every slot weighs 1.
    pub ignore_weights: bool,
    pub time_per_submitter: Option<Duration>,
    pub time_per_round: Option<Duration>,
}

/// One user, whose jobs may wait at several schedds.
#[derive(Clone, Copy)]
pub struct Account {
    /// The effective priority, above zero. Shares are in inverse proportion to it.
    pub priority: f64,
    /// The weight of the slots that the user already holds.
    pub usage: f64,
}

/// One user at one schedd.
#[derive(Clone)]
pub struct Submitter {
    /// An index into [`Round::accounts`].
    pub account: usize,
    /// In the schedd's order. `None` if they are still on their way: the share is then left untouched.
    pub requests: Option<Vec<Request>>,
}

/// A job that stands for `count` jobs like it.
#[derive(Clone)]
pub struct Request {
    pub ad: Ad,
    pub count: usize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// One for each of [`Round::submitters`].
    pub awards: Vec<Award>,
    /// For each of [`Round::accounts`], its fraction of the pool in the first spin.
    pub shares: Vec<f64>,
    /// How often the pie was cut.
    pub spins: usize,
}

/// What one submitter gets. Requests and slots are given by their index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Award {
    pub matches: Vec<Match>,
    /// The requests that got fewer slots than they asked for.
    pub rejections: Vec<(usize, Reason)>,
    /// The requests that were not reached in time are neither matched nor rejected.
    pub out_of_time: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub request: usize,
    pub slot: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// No free slot and the job accept each other.
    NoMatch,
    /// One does, but it is beyond the submitter's share.
    SubmitterLimit,
}

impl Round {
    /// `elapsed` tells how long planning has taken so far. It is compared only with the policy's time limits.
    pub fn plan(&self, elapsed: &dyn Fn() -> Duration) -> Plan {
        let pairs = pair::Pairs::new(self);
        shares::allocate(self, &pairs, finder::Fast::new(&pairs), elapsed)
    }
}
