//! Amounts of a machine's resources.

use std::sync::Arc;

pub(crate) const STANDARD: [&str; 3] = ["Cpus", "Memory", "Disk"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SlotResource {
    pub(crate) name: Arc<str>,
    pub(crate) amount: i64,
    /// For a resource whose units have names, as GPUs do: one for each.
    pub(crate) ids: Option<Vec<Arc<str>>>,
}

/// Cores, MiB of memory, KiB of disk, and then the administrator's own. All of one machine list the same resources.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resources(pub(crate) Vec<SlotResource>);

impl Resources {
    pub(crate) fn cpus(&self) -> i64 {
        self.0[0].amount
    }

    pub(crate) fn memory(&self) -> i64 {
        self.0[1].amount
    }

    pub(crate) fn disk(&self) -> i64 {
        self.0[2].amount
    }

    pub(crate) fn set_disk(&mut self, kibibytes: i64) {
        self.0[2].amount = kibibytes;
    }

    pub(crate) fn custom(&self) -> &[SlotResource] {
        &self.0[STANDARD.len()..]
    }

    /// All of the amounts or none. The error is the resource that falls short.
    pub(crate) fn take(&mut self, amounts: &[i64]) -> Result<Self, Arc<str>> {
        if let Some((short, _)) = self.0.iter().zip(amounts).find(|(own, amount)| !(0..=own.amount).contains(amount)) {
            return Err(short.name.clone());
        }
        let take = |(own, &amount): (&mut SlotResource, &i64)| {
            own.amount -= amount;
            let ids = own.ids.as_mut().map(|ids| ids.drain(..amount as usize).collect());
            SlotResource { name: own.name.clone(), amount, ids }
        };
        Ok(Self(self.0.iter_mut().zip(amounts).map(take).collect()))
    }

    pub(crate) fn give_back(&mut self, taken: Self) {
        for (own, taken) in self.0.iter_mut().zip(taken.0) {
            own.amount += taken.amount;
            own.ids.iter_mut().zip(taken.ids).for_each(|(own, taken)| own.extend(taken));
        }
    }
}
