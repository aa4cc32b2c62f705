//! Amounts of a machine's resources: its cores, memory and disk, and those of `MACHINE_RESOURCE_<name>`.

use std::sync::Arc;

/// The resources that every machine has. They come first in [`Resources`], in this order.
pub(crate) const STANDARD_RESOURCES: [&str; 3] = ["Cpus", "Memory", "Disk"];
pub(crate) const CPUS_INDEX: usize = 0;
pub(crate) const MEMORY_INDEX: usize = 1;
pub(crate) const DISK_INDEX: usize = 2;
pub(crate) const GPUS: &str = "GPUs";

/// An amount of each of a machine's resources. All values of one machine list the same resources in the same order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resources {
    pub(crate) all: Vec<SlotResource>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SlotResource {
    pub(crate) name: Arc<str>,
    pub(crate) amount: i64,
    /// The name of each unit, for a resource whose units have names, as GPUs do.
    pub(crate) ids: Option<Vec<Arc<str>>>,
}

/// The name of a resource of which too little is left.
#[derive(Debug)]
pub(crate) struct ResourceShortage(pub(crate) Arc<str>);

impl Resources {
    pub(crate) fn cpus(&self) -> i64 {
        self.all[CPUS_INDEX].amount
    }

    pub(crate) fn memory_mib(&self) -> i64 {
        self.all[MEMORY_INDEX].amount
    }

    pub(crate) fn disk_kib(&self) -> i64 {
        self.all[DISK_INDEX].amount
    }

    pub(crate) fn set_disk_kib(&mut self, amount: i64) {
        self.all[DISK_INDEX].amount = amount;
    }

    /// The resources that the administrator has declared.
    pub(crate) fn custom(&self) -> &[SlotResource] {
        &self.all[STANDARD_RESOURCES.len()..]
    }

    pub(crate) fn gpus(&self) -> Option<&SlotResource> {
        self.custom().iter().find(|resource| resource.name.eq_ignore_ascii_case(GPUS))
    }

    /// Takes out all of the amounts, or none of them.
    pub(crate) fn take(&mut self, amounts: &[i64]) -> Result<Self, ResourceShortage> {
        for (resource, amount) in self.all.iter().zip(amounts) {
            if !(0..=resource.amount).contains(amount) {
                return Err(ResourceShortage(resource.name.clone()));
            }
        }
        let taken = self.all.iter_mut().zip(amounts).map(|(resource, amount)| resource.take(*amount));
        Ok(Self { all: taken.collect() })
    }

    pub(crate) fn give_back(&mut self, taken: Self) {
        for (resource, taken) in self.all.iter_mut().zip(taken.all) {
            resource.amount += taken.amount;
            if let (Some(ids), Some(taken_ids)) = (&mut resource.ids, taken.ids) {
                ids.extend(taken_ids);
            }
        }
    }
}

impl SlotResource {
    /// The value of `Assigned<name>`, if the resource has units with names.
    pub(crate) fn assigned_ids(&self) -> Option<String> {
        self.ids.as_ref().filter(|ids| !ids.is_empty()).map(|ids| ids.join(","))
    }

    fn take(&mut self, amount: i64) -> Self {
        self.amount -= amount;
        let ids = self.ids.as_mut().map(|ids| ids.drain(..amount as usize).collect());
        Self { name: self.name.clone(), amount, ids }
    }
}
