//! The matchmaker decides which resource request gets which slot. It does no I/O and reads no clock: a [`RoundInput`]
//! goes in, and a [`MatchPlan`] comes out.
//!
//! A round is the matching part of a negotiation cycle, or a smaller run of it between two cycles. The work flows so:
//!
//! 1. `input` holds the slots, the submitters and their priorities; `policy` holds the administrator's knobs.
//! 2. `group_order` has `groups` divide the quotas and the surplus, and lets each accounting group negotiate in turn.
//! 3. `pie` cuts a group's part of the pool among its submitters, by effective priority.
//! 4. `planner` gives one submitter's requests their slots, up to its `submitter_limit`.
//! 5. `finder` picks the best slot for one request, by the tests and ranks of `search`.
//! 6. `round_state` counts what has been handed out, and `plan` is the result.
//!
//! `search` draws on `ad_view` for the attributes that the negotiator adds to ads, and on `consumption_policy`,
//! `pslot_preemption`, `limits` and `network`. `significant` finds the attributes that define autoclusters.

mod ad_view;
mod consumption_policy;
mod finder;
mod group_order;
mod groups;
mod input;
mod limits;
mod network;
mod pie;
mod plan;
mod planner;
mod policy;
mod pslot_preemption;
mod round_state;
mod search;
mod significant;
mod slot;
mod submitter_limit;
#[cfg(test)]
mod tests;
mod timer;

use std::time::Duration;

pub use groups::{AccountingGroup, GroupQuota, GroupState, GroupTree, MisplacedGroup, QuotaRules, ROOT_GROUP};
pub use input::{PoolPartition, ResourceRequest, RoundInput, RoundKind, SubmitterDemand, UserShare};
pub use limits::{ConcurrencyLimits, parse_limits};
pub use network::IpProtocols;
pub use plan::{MatchPlan, PieSlice, PlannedMatch, RejectReason, SubmitterMatches};
pub use policy::{MatchPolicy, PreemptionPolicy};
pub use significant::SignificantAttributes;
pub use slot::{ChildSlot, SlotOffer, SlotStanding, holder};

impl RoundInput {
    /// Matches the requests with the slots.
    ///
    /// `elapsed` tells how long planning has taken so far. It is compared only with the policy's time limits.
    pub fn plan(&self, elapsed: &(dyn Fn() -> Duration + Sync)) -> MatchPlan {
        let constants = search::RoundConstants::new(self);
        planner::RoundPlanner::new(&constants, finder::FastFinder::new(finder::FinderTuning::default()), elapsed)
            .allocate()
    }
}
