//! What a slot's ad says about its weight and its availability.

use std::borrow::Cow;

use eyrie_classad::{Ad, Context};

use crate::Policy;

/// A slot that may be handed out. A partitionable one goes whole: the schedd and the startd carve it.
#[derive(Clone)]
pub struct Slot {
    pub ad: Ad,
    pub weight: f64,
}

#[derive(Debug, PartialEq)]
pub enum Standing<'a> {
    Free,
    /// Claimed, and charged to this account.
    Used(Cow<'a, str>),
    /// Part of the pool, but not to be handed out.
    Withheld,
    /// The collector only remembers it.
    Absent,
}

impl<'a> Standing<'a> {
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

impl Policy {
    /// What holding the slot costs.
    pub fn weight(&self, slot: &Ad, now: i64) -> f64 {
        /// Keeps sums finite, whatever a startd says.
        const HEAVIEST: f64 = 1e15;
        if self.ignore_weights {
            return 1.0;
        }
        let context = Context::new(now).my(slot);
        let own = slot.attribute("SlotWeight").and_then(|weight| context.attribute(weight.name()).as_real());
        let weight = own.or_else(|| self.slot_weight.as_ref()?.eval(&context).as_real());
        weight.filter(|weight| (0.0..=HEAVIEST).contains(weight)).unwrap_or(1.0)
    }
}
