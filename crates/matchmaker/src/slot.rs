//! A slot on offer, and what a slot's ad says about its availability.

use std::borrow::Cow;
use std::sync::Arc;

use eyrie_classad::Ad;

use crate::IpProtocols;
use crate::consumption_policy::ConsumptionPolicy;

/// A slot that may be handed out. A partitionable one without a consumption policy goes whole: the schedd and the
/// startd carve it.
#[derive(Clone)]
pub struct SlotOffer {
    pub ad: Ad,
    pub weight: f64,
    /// An index into [`RoundInput::partitions`](crate::RoundInput::parts).
    pub partition: usize,
    /// For a claimed slot, the account that a job would preempt.
    pub holder: Option<usize>,
    /// How many claim ids it has. Only a consumption policy uses more than one.
    pub claims: usize,
    /// The dynamic slots that may be preempted to make room in it.
    pub children: Vec<ChildSlot>,
    /// It has come free since the last round.
    pub is_new: bool,
    pub(crate) protocols: IpProtocols,
    pub(crate) is_partitionable: bool,
    /// Its consumption policy, if it has one.
    pub(crate) consumption_policy: Option<Arc<ConsumptionPolicy>>,
}

/// A dynamic slot of a partitionable one.
#[derive(Clone)]
pub struct ChildSlot {
    pub ad: Ad,
    /// An index into [`RoundInput::accounts`](crate::RoundInput::accounts).
    pub holder: usize,
}

impl SlotOffer {
    /// An unclaimed slot with one claim id.
    pub fn new(ad: Ad, weight: f64) -> Self {
        let is_partitionable = ad.boolean("PartitionableSlot") == Some(true);
        Self {
            weight,
            partition: 0,
            holder: None,
            claims: 1,
            children: Vec::new(),
            is_new: false,
            protocols: IpProtocols::of(&ad.string("MyAddress").unwrap_or_default()),
            is_partitionable,
            consumption_policy: if is_partitionable { ConsumptionPolicy::of(&ad).map(Arc::new) } else { None },
            ad,
        }
    }
}

/// Whose claim a new job must beat: the one that already waits for the slot, or else the one that runs.
pub fn holder(slot: &Ad) -> Option<Cow<'_, str>> {
    let names = ["PreemptingAccountingGroup", "PreemptingUser", "AccountingGroup", "RemoteUser"];
    names.into_iter().find_map(|name| slot.string(name))
}

/// What a slot's `OfferState` means for matching and accounting.
#[derive(Debug, PartialEq)]
pub enum SlotStanding<'a> {
    Free,
    /// Claimed, and charged to this account.
    Used(Cow<'a, str>),
    /// Part of the pool, but not to be handed out.
    Withheld,
    /// The collector only remembers it.
    Absent,
}

impl<'a> SlotStanding<'a> {
    pub fn of(slot: &'a Ad) -> Self {
        if slot.boolean("Absent") == Some(true) {
            return Self::Absent;
        }
        match slot.string("State").as_deref() {
            Some("Claimed" | "Preempting") => {
                slot.string("AccountingGroup").or_else(|| slot.string("RemoteUser")).map_or(Self::Withheld, Self::Used)
            }
            Some("Matched") => Self::Withheld,
            _ if slot.boolean("Offline") == Some(true) => Self::Withheld,
            // In the other states, such as Owner and Drained, the slot's own Requirements decide.
            _ => Self::Free,
        }
    }
}
