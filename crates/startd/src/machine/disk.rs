//! Keeping the slots' `Disk` to what the scratch disk really has, and jobs away while it cannot take them.

use eyrie_classad::AdBuilder;
use eyrie_job::attr;

use super::state::Machine;
use crate::barred_jobs::BarredJobs;
use crate::slot::Slot;
use crate::slot_id::SlotId;

/// The slots follow the disk only once its room has changed by a fiftieth, so that they are not advertised at each write.
const REFIT_DIVISOR: i64 = 50;

impl Machine {
    /// Divides among the slots what is free on the disk, together with what their jobs have used of their shares.
    pub(crate) fn fit_to_disk(&mut self, free_kib: i64) {
        let used_by_job = |slot: &Slot| {
            let used_kib = slot.activation()?.usage.borrow().int(attr::DISK_USAGE)?;
            Some(used_kib.min(slot.resources.disk_kib()))
        };
        let total = self.layout.disk_for_jobs(free_kib + self.slots.values().filter_map(used_by_job).sum::<i64>());
        let advertised = self.layout.total.disk_kib();
        let is_near = (total - advertised).abs() <= advertised / REFIT_DIVISOR;
        if total == advertised || is_near && !self.layout.is_disk_limit(total) {
            return;
        }
        self.layout.divide_disk(total);
        for number in 1..=self.layout.slots.len() {
            self.fit_slot_to_disk(SlotId::new(number));
        }
        self.describe_totals();
        self.mark_all_changed();
    }

    /// Refuses these jobs until [`Self::lift_bar`].
    pub(crate) fn bar(&mut self, barred: BarredJobs, reason: String) {
        if self.disk_faults.insert(barred, reason.clone()) != Some(reason) {
            self.evaluate_all();
            self.mark_all_changed();
        }
    }

    pub(crate) fn lift_bar(&mut self, barred: &BarredJobs) {
        self.disk_faults.remove(barred);
        self.mark_all_changed();
    }

    /// Sets the `Disk` of the slot or of its parent. A running job keeps what it was given, and so does a dynamic slot.
    pub(super) fn fit_slot_to_disk(&mut self, id: SlotId) {
        let left = self.disk_left(id.parent());
        if let Some(slot) = self.slots.get_mut(&id.parent())
            && slot.activation().is_none()
        {
            slot.resources.set_disk_kib(left.max(0));
        }
    }

    /// Whether the slot's claim should end, since the disk cannot keep what the slot promises.
    pub(super) fn lacks_disk(&self, id: SlotId) -> bool {
        let is_parent_spent = || self.slots.get(&id.parent()).is_some_and(|parent| parent.resources.disk_kib() == 0);
        self.disk_faults.contains_key(&BarredJobs::Everyone)
            || id.is_dynamic() && is_parent_spent() && self.disk_left(id.parent()) < 0
    }

    pub(super) fn describe_disk_faults(&self, slot: &Slot, ad: &mut AdBuilder) {
        let Some(reason) = self.disk_faults.values().next() else { return };
        let exemptions = Vec::from_iter(self.disk_faults.keys().map(BarredJobs::exemption));
        ad.set("EyrieScratchFault", reason.as_str()).set_text("EyrieScratchTakesJob", &exemptions.join(" && "));
        if slot.claim.is_none() && self.disk_faults.contains_key(&BarredJobs::Everyone) {
            ad.set("Disk", 0);
        }
    }

    /// The slot's share of the disk in KiB, less what its dynamic slots have. It is negative if the disk has shrunk under them.
    fn disk_left(&self, id: SlotId) -> i64 {
        let carved: i64 = self.slots.range(id.children()).map(|(_, child)| child.resources.disk_kib()).sum();
        self.layout.slots[id.layout_index()].resources.disk_kib() - carved
    }
}
