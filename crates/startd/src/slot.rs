//! A slot and its state. Times are Unix time.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::Ad;

use crate::activation::Activation;
use crate::claim::{PreemptingClaim, StartdClaim};
use crate::claim_id::{ClaimIdText, IssuedClaimId};
use crate::policy::SlotConfig;
use crate::resources::Resources;

pub(crate) struct Slot {
    pub(crate) name: Arc<str>,
    pub(crate) kind: SlotKind,
    pub(crate) config: Arc<SlotConfig>,
    /// What the slot has. In a partitionable slot, that is what its dynamic slots have left over.
    pub(crate) resources: Resources,
    pub(crate) state: SlotState,
    pub(crate) entered_state_at: i64,
    pub(crate) entered_activity_at: i64,
    /// The seconds that the slot spent in each state before it entered the present one.
    pub(crate) past_states: BTreeMap<SlotState, i64>,
    /// When a dynamic slot was last carved from this one, or given back.
    pub(crate) children_changed_at: i64,
    /// The slot's part of the machine's load that no job accounts for.
    pub(crate) owner_load: f64,
    pub(crate) latches: BTreeMap<String, Latch>,
    /// The claim id that the collectors have. While the slot is claimed, this is the id for preempting that claim.
    pub(crate) advertised_id: IssuedClaimId,
    /// When a negotiator's `MATCH_INFO` came, for as long as its schedd has yet to ask for the claim.
    pub(crate) matched_at: Option<i64>,
    pub(crate) claim: Option<StartdClaim>,
    pub(crate) preempting: Option<PreemptingClaim>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SlotKind {
    Static,
    Partitionable,
    Dynamic,
}

/// A pair of HTCondor's `State` and `Activity`. The last six are those of a slot that has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SlotState {
    Owner,
    Unclaimed,
    Matched,
    /// This slot is drained, and others still have jobs.
    Draining,
    Drained,
    Idle,
    Busy,
    Suspended,
    Retiring,
    Vacating,
    Killing,
}

/// The value of one of `STARTD_LATCH_EXPRS`, and when it last changed.
#[derive(Clone, Copy)]
pub(crate) struct Latch {
    pub(crate) value: Option<i64>,
    pub(crate) changed_at: i64,
}

impl Slot {
    pub(crate) fn new(
        name: Arc<str>,
        kind: SlotKind,
        config: Arc<SlotConfig>,
        resources: Resources,
        advertised_id: IssuedClaimId,
        now: i64,
    ) -> Self {
        Self {
            name,
            kind,
            config,
            resources,
            state: SlotState::Unclaimed,
            entered_state_at: now,
            entered_activity_at: now,
            past_states: BTreeMap::new(),
            children_changed_at: now,
            owner_load: 0.0,
            latches: BTreeMap::new(),
            advertised_id,
            matched_at: None,
            claim: None,
            preempting: None,
        }
    }

    pub(crate) fn enter(&mut self, state: SlotState, now: i64) {
        *self.past_states.entry(self.state).or_default() += now - self.entered_activity_at;
        if self.state.name() != state.name() {
            self.entered_state_at = now;
        }
        self.state = state;
        self.entered_activity_at = now;
    }

    /// The seconds that the slot has spent in `state` over its whole life.
    pub(crate) fn time_in(&self, state: SlotState, now: i64) -> i64 {
        let present = if self.state == state { now - self.entered_activity_at } else { 0 };
        self.past_states.get(&state).unwrap_or(&0) + present
    }

    pub(crate) fn is_claimed_by(&self, claim_id: &ClaimIdText) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.id.text == *claim_id)
    }

    /// The latest job of the slot's claim, whether or not it is running.
    pub(crate) fn job(&self) -> Option<&Ad> {
        self.claim.as_ref().map(|claim| &claim.request.job)
    }

    pub(crate) fn activation(&self) -> Option<&Activation> {
        self.claim.as_ref()?.activation.as_ref()
    }

    /// Whether the slot's job has been told to leave, and has yet to.
    pub(crate) fn is_job_leaving(&self) -> bool {
        self.activation().is_some_and(|activation| activation.vacating_since.is_some())
    }
}

impl SlotKind {
    /// The value of `SlotType`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Static => "Static",
            Self::Partitionable => "Partitionable",
            Self::Dynamic => "Dynamic",
        }
    }
}

impl SlotState {
    /// The value of `State`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Owner => "Owner",
            Self::Unclaimed => "Unclaimed",
            Self::Matched => "Matched",
            Self::Draining | Self::Drained => "Drained",
            Self::Idle | Self::Busy | Self::Suspended | Self::Retiring => "Claimed",
            Self::Vacating | Self::Killing => "Preempting",
        }
    }

    /// The value of `Activity`.
    pub(crate) fn activity(self) -> &'static str {
        match self {
            Self::Owner | Self::Unclaimed | Self::Matched | Self::Drained | Self::Idle => "Idle",
            Self::Busy => "Busy",
            Self::Suspended => "Suspended",
            Self::Draining | Self::Retiring => "Retiring",
            Self::Vacating => "Vacating",
            Self::Killing => "Killing",
        }
    }
}
