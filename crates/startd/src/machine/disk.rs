//! Keeping the slots' `Disk` to what the scratch disk really has, and jobs away while it cannot take them.

use std::fmt;

use eyrie_classad::{AdBuilder, Value};

use super::Machine;
use crate::slot::{Kind, Slot, SlotId};

/// The slots are fitted anew when the disk's room has changed by this part, so that they are not advertised at each write.
const REFIT_DIVISOR: i64 = 50;

/// The jobs that a fault of the scratch disk keeps away.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BarredJobs {
    Everyone,
    Owner(String),
    /// Those whose executable would lie in the scratch folder.
    TransferredPrograms,
}

impl BarredJobs {
    /// An expression that is true of the other jobs.
    fn exemption(&self) -> String {
        match self {
            Self::Everyone => "false".into(),
            Self::Owner(owner) => format!("TARGET.Owner =!= {}", Value::from(owner.as_str())),
            Self::TransferredPrograms => {
                "(TARGET.TransferExecutable =?= false || TARGET.ShouldTransferFiles =?= \"NO\" || \
                TARGET.ShouldTransferFiles =!= \"YES\" && TARGET.FileSystemDomain =?= MY.FileSystemDomain)"
                    .into()
            }
        }
    }
}

impl fmt::Display for BarredJobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everyone => f.write_str("all jobs"),
            Self::Owner(owner) => write!(f, "the jobs of {owner:?}"),
            Self::TransferredPrograms => f.write_str("jobs that transfer their executable"),
        }
    }
}

impl Machine {
    pub(crate) fn fit_to_disk(&mut self, free_kib: i64) {
        let used_by_job = |slot: &Slot| Some(slot.run()?.usage.borrow().int("DiskUsage")?.min(slot.resources.disk()));
        let total = self.layout.disk_for_jobs(free_kib + self.slots.values().filter_map(used_by_job).sum::<i64>());
        let advertised = self.layout.total.disk();
        let is_near = (total - advertised).abs() <= advertised / REFIT_DIVISOR;
        if total == advertised || is_near && !self.layout.is_disk_limit(total) {
            return;
        }
        self.layout.divide_disk(total);
        for number in 1..=self.layout.slots.len() {
            self.fit_slot_to_disk(SlotId(number, 0));
        }
        self.describe_totals();
        self.touch_all();
    }

    pub(crate) fn bar(&mut self, barred: BarredJobs, reason: String) {
        if self.disk_faults.insert(barred, reason.clone()) != Some(reason) {
            self.review_all(false);
            self.touch_all();
        }
    }

    pub(crate) fn lift_bar(&mut self, barred: &BarredJobs) {
        self.disk_faults.remove(barred);
        self.touch_all();
    }

    /// A running job keeps what it was given, and so does a dynamic slot.
    pub(super) fn fit_slot_to_disk(&mut self, id: SlotId) {
        let left = self.disk_left(id.top());
        if let Some(slot) = self.slots.get_mut(&id.top()).filter(|slot| slot.run().is_none()) {
            slot.resources.set_disk(left.max(0));
        }
    }

    /// Whether the slot's claim should end, since the disk cannot keep what the slot promises.
    pub(super) fn lacks_disk(&self, id: SlotId, slot: &Slot) -> bool {
        let is_parent_spent = || self.slots.get(&id.top()).is_some_and(|parent| parent.resources.disk() == 0);
        self.disk_faults.contains_key(&BarredJobs::Everyone)
            || slot.kind == Kind::Dynamic && is_parent_spent() && self.disk_left(id.top()) < 0
    }

    pub(super) fn describe_disk_faults(&self, slot: &Slot, ad: &mut AdBuilder) {
        let Some(reason) = self.disk_faults.values().next() else { return };
        let exemptions = Vec::from_iter(self.disk_faults.keys().map(BarredJobs::exemption));
        ad.set("EyrieScratchFault", reason.as_str()).set_text("EyrieScratchTakesJob", &exemptions.join(" && "));
        if slot.claim.is_none() && self.disk_faults.contains_key(&BarredJobs::Everyone) {
            ad.set("Disk", 0);
        }
    }

    /// The slot's share, less what is carved from it.
    fn disk_left(&self, id: SlotId) -> i64 {
        let carved: i64 = self.slots.range(id.children()).map(|(_, child)| child.resources.disk()).sum();
        self.layout.slots[id.0 - 1].size.disk() - carved
    }
}
