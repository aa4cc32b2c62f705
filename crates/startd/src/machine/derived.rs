//! Attributes that the config derives from a slot's others: `STARTD_LATCH_EXPRS` and `STARTD_SLOT_ATTRS`.

use eyrie_classad::{AdBuilder, EvalContext, Name};

use super::Machine;
use crate::slot::{Slot, SlotId};

/// The value of one of `STARTD_LATCH_EXPRS`, and when it last changed.
#[derive(Clone, Copy)]
pub(crate) struct Latch {
    value: Option<i64>,
    since: i64,
}

impl Machine {
    pub(super) fn update_latches(&mut self, id: SlotId) {
        if self.settings.latches.is_empty() {
            return;
        }
        let ad = self.ad(id);
        let Some(slot) = self.slots.get_mut(&id) else { return };
        for name in &self.settings.latches {
            let value = EvalContext::modest(self.now).my(&ad).attribute(&Name::new(name)).as_int();
            if slot.latches.get(name).and_then(|latch| latch.value) != value {
                slot.latches.insert(name.clone(), Latch { value, since: self.now });
            }
        }
    }

    /// Shows the slot's `STARTD_SLOT_ATTRS` in every slot, or withdraws those of a slot that is gone.
    pub(super) fn share_attributes(&mut self, id: SlotId) {
        if self.settings.shared_attributes.is_empty() {
            return;
        }
        let ad = self.ad(id);
        let mut shared = self.shared.edit();
        for name in &self.settings.shared_attributes {
            let shared_name = format!("{id}_{name}");
            match ad.attribute(name) {
                Some(_) if self.settings.shares_values => shared.set(&shared_name, ad.value(name)),
                Some(attribute) => shared.copy(&shared_name, attribute),
                None => shared.remove(&shared_name),
            };
        }
        self.shared = shared.build();
    }
}

pub(super) fn describe_latches(slot: &Slot, ad: &mut AdBuilder) {
    for (name, latch) in &slot.latches {
        ad.set(&format!("{name}Time"), latch.since);
        let is_expression = slot.terms.attributes.attribute(name).is_some_and(|attribute| attribute.expr().is_some());
        if let Some(value) = latch.value.filter(|_| is_expression) {
            ad.set(&format!("{name}Value"), value);
        }
    }
}
