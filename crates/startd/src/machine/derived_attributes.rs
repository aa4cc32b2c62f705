//! Attributes that the config derives from a slot's others: `STARTD_LATCH_EXPRS` and `STARTD_SLOT_ATTRS`.

use eyrie_classad::{AdBuilder, EvalContext, Name};

use super::state::Machine;
use crate::slot::{Latch, Slot};
use crate::slot_id::SlotId;

impl Machine {
    /// Notes the time for each of `STARTD_LATCH_EXPRS` whose value in this slot has changed.
    pub(super) fn update_latches(&mut self, id: SlotId) {
        if self.settings.latch_names.is_empty() {
            return;
        }
        let ad = self.slot_ad(id);
        let Some(slot) = self.slots.get_mut(&id) else { return };
        for name in &self.settings.latch_names {
            let value = EvalContext::for_policy(self.now).my(&ad).attribute(&Name::new(name)).as_int();
            if slot.latches.get(name).and_then(|latch| latch.value) != value {
                slot.latches.insert(name.clone(), Latch { value, changed_at: self.now });
            }
        }
    }

    /// Shows the slot's `STARTD_SLOT_ATTRS` in every slot, or withdraws those of a slot that is gone.
    pub(super) fn update_cross_slot_attributes(&mut self, id: SlotId) {
        if self.settings.cross_slot_attributes.is_empty() {
            return;
        }
        let ad = self.slot_ad(id);
        let mut shared = self.cross_slot_ad.edit();
        for name in &self.settings.cross_slot_attributes {
            let shared_name = format!("{id}_{name}");
            match ad.attribute(name) {
                Some(_) if self.settings.evaluates_cross_slot_attributes => shared.set(&shared_name, ad.value(name)),
                Some(attribute) => shared.copy(&shared_name, attribute),
                None => shared.remove(&shared_name),
            };
        }
        self.cross_slot_ad = shared.build();
    }
}

pub(super) fn describe_latches(slot: &Slot, ad: &mut AdBuilder) {
    for (name, latch) in &slot.latches {
        ad.set(&format!("{name}Time"), latch.changed_at);
        let is_expression = slot.config.attributes.attribute(name).is_some_and(|attribute| attribute.expr().is_some());
        if is_expression && let Some(value) = latch.value {
            ad.set(&format!("{name}Value"), value);
        }
    }
}
