//! What a slot is, and what it would be with no job on it.

use eyrie_classad::{Ad, AdBuilder, Expr};

use crate::{SlotAvailability, SlotView};

const MAX_RESOURCES: usize = 32;
const MAX_DEVICES: usize = 256;

impl SlotView {
    pub(crate) fn is_dynamic(&self) -> bool {
        self.ad.boolean("DynamicSlot") == Some(true)
    }

    /// Whether it takes no more jobs, and waits for those that it has.
    pub(crate) fn is_retiring(&self, now: i64) -> bool {
        self.ad.real("GLIDEIN_ToRetire").is_some_and(|time| time <= now as f64)
            || self.ad.boolean("Draining") == Some(true)
            || self.ad.string("State").as_deref() == Some("Drained")
            || self.ad.string("Activity").as_deref() == Some("Retiring")
    }

    /// The slot's ad once its jobs have left. `None` if it has none.
    pub(crate) fn emptied(&self) -> Option<Ad> {
        let mut empty = self.ad.edit();
        let is_taken = matches!(self.availability, SlotAvailability::Claimed | SlotAvailability::Matched);
        if is_taken {
            empty.set("State", "Unclaimed").set("Activity", "Idle");
            self.reopen(&mut empty);
        }
        let is_carved = self.ad.boolean("PartitionableSlot") == Some(true) && self.refill(&mut empty);
        (is_taken || is_carved).then(|| empty.build())
    }

    /// Restores the usual `Requirements` of a slot that is on its way into or out of a claim, and refuses every job
    /// meanwhile.
    fn reopen(&self, empty: &mut AdBuilder) {
        let is_passing = matches!(self.ad.string("State").as_deref(), Some("Matched" | "Preempting"));
        let is_shut = self.ad.attribute("Requirements").is_some_and(|requirements| requirements.text() == "false");
        let parts: Vec<_> =
            ["START", "WithinResourceLimits"].into_iter().filter(|name| self.ad.attribute(name).is_some()).collect();
        if is_passing
            && is_shut
            && let Ok(usual) = Expr::parse(&parts.join(" && "))
        {
            empty.set_expr("Requirements", &usual);
        }
    }

    /// Gives back what dynamic slots have taken, and says whether there was anything.
    fn refill(&self, empty: &mut AdBuilder) -> bool {
        let mut is_carved = false;
        for resource in resources(&self.ad) {
            let total = self.ad.int(&format!("TotalSlot{resource}"));
            if let Some(total) = total.filter(|&total| self.ad.int(&resource) != Some(total)) {
                is_carved = true;
                empty.set(&resource, total);
                if let Some(devices) = self.devices(&resource) {
                    empty.set_expr(&format!("Available{resource}"), &devices);
                }
            }
        }
        if is_carved {
            empty.set("NumDynamicSlots", 0);
        }
        is_carved
    }

    /// The list `AvailableGPUs`, or its like, with every device free. `require_gpus` counts its members, which name
    /// attributes such as `GPUs_GPU_1a2b`.
    fn devices(&self, resource: &str) -> Option<Expr> {
        let assigned = self.ad.string(&format!("Assigned{resource}"))?;
        let name =
            |id: &str| format!("{resource}_{}", id.trim().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"));
        let names: Vec<_> = assigned.split(',').take(MAX_DEVICES).map(name).collect();
        if names.iter().any(|name| self.ad.attribute(name).is_none()) {
            return None;
        }
        Expr::parse(&format!("{{{}}}", names.join(","))).ok()
    }
}

/// `Cpus`, `Memory` and whatever else jobs may request of the slot.
pub(crate) fn resources(slot: &Ad) -> Vec<String> {
    let listed = slot.string("MachineResources").unwrap_or("Cpus Memory Disk GPUs".into());
    let is_name = |word: &&str| {
        (1..=64).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    listed.split([' ', ',']).filter(is_name).take(MAX_RESOURCES).map(String::from).collect()
}
