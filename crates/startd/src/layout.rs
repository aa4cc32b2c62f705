//! How the config divides the machine into slots: `NUM_SLOTS`, `SLOT_TYPE_<N>` and `MACHINE_RESOURCE_<name>`.

mod machine_resources;
mod slot_type;

use eyrie_config::{BadKnob, Config};
use machine_resources::{DiskRule, read_machine_resources};
use slot_type::{ResourceShare, SlotType};

use crate::resources::{CPUS_INDEX, DISK_INDEX, ResourceShortage, Resources};

#[derive(Clone)]
pub(crate) struct MachineLayout {
    /// The resources of the whole machine.
    pub(crate) total: Resources,
    /// The static and partitionable slots, from `slot1` on.
    pub(crate) slots: Vec<PlannedSlot>,
    disk_rule: DiskRule,
}

#[derive(Clone)]
pub(crate) struct PlannedSlot {
    /// The `N` of its `SLOT_TYPE_N`, or 0 for a slot of `NUM_SLOTS`.
    pub(crate) slot_type: usize,
    pub(crate) is_partitionable: bool,
    pub(crate) resources: Resources,
    disk_share: ResourceShare,
}

impl MachineLayout {
    pub(crate) fn read(config: &Config, free_disk_kib: i64) -> Result<Self, BadKnob> {
        let disk_rule = DiskRule::read(config, free_disk_kib)?;
        let total = read_machine_resources(config, disk_rule.apply(free_disk_kib))?;
        let slot_types = SlotType::read_all(config, &total)?;
        let mut left = total.clone();
        let mut slots = Vec::new();
        for slot_type in &slot_types {
            let amount = |index| {
                named_amount(slot_type, index, &total).unwrap_or_else(|| auto_amount(&slot_types, index, &total))
            };
            let mut amounts = Vec::from_iter((0..total.all.len()).map(amount));
            // The disk is divided afterwards, and again whenever its room changes.
            amounts[DISK_INDEX] = 0;
            for _ in 0..slot_type.count {
                let resources = left.take(&amounts).map_err(|ResourceShortage(name)| {
                    let problem =
                        format!("the slots need more {name} than the machine has; make them fewer or smaller");
                    config.bad(&slot_type.count_knob(), problem)
                })?;
                slots.push(PlannedSlot {
                    slot_type: slot_type.number,
                    is_partitionable: slot_type.is_partitionable,
                    resources,
                    disk_share: slot_type.shares[DISK_INDEX],
                });
            }
        }
        let mut layout = Self { total, slots, disk_rule };
        layout.divide_disk(layout.total.disk_kib());
        Ok(layout)
    }

    /// How much disk the slots may share. `room_kib` is what is free, and what running jobs have used of their shares.
    pub(crate) fn disk_for_jobs(&self, room_kib: i64) -> i64 {
        self.disk_rule.apply(room_kib)
    }

    /// Whether this is the most that `DISK` allows.
    pub(crate) fn is_disk_limit(&self, kibibytes: i64) -> bool {
        matches!(self.disk_rule, DiskRule::AtMost(limit) if limit == kibibytes)
    }

    /// Shares out the disk. If the shares that slots name come to more than there is, all of them shrink alike.
    pub(crate) fn divide_disk(&mut self, total_kib: i64) {
        let named = |slot: &PlannedSlot| slot.disk_share.of(total_kib).map(i128::from);
        let asked: i128 = self.slots.iter().filter_map(named).sum();
        let given = asked.min(total_kib.into());
        let auto_slots = self.slots.iter().filter(|slot| slot.disk_share == ResourceShare::Auto).count();
        let auto_part = (total_kib - given as i64) / auto_slots.max(1) as i64;
        for slot in &mut self.slots {
            let part = named(slot).map_or(auto_part, |amount| (amount * given / asked.max(1)) as i64);
            slot.resources.set_disk_kib(part);
        }
        self.total.set_disk_kib(total_kib);
    }

    /// Compares all but the disk, since what is free of that keeps changing.
    pub(crate) fn has_same_slots(&self, other: &Self) -> bool {
        let is_same = |(one, other): (&PlannedSlot, &PlannedSlot)| {
            one.slot_type == other.slot_type
                && one.is_partitionable == other.is_partitionable
                && one.resources.cpus() == other.resources.cpus()
                && one.resources.memory_mib() == other.resources.memory_mib()
                && one.resources.custom() == other.resources.custom()
        };
        self.slots.len() == other.slots.len() && self.slots.iter().zip(&other.slots).all(is_same)
    }
}

/// How much of the resource at `index` a slot of this type asks for, or `None` if its share is `auto`.
fn named_amount(slot_type: &SlotType, index: usize, total: &Resources) -> Option<i64> {
    let share = slot_type.shares[index];
    let amount = share.of(total.all[index].amount)?;
    Some(if matches!(share, ResourceShare::Fraction(_)) { amount.max(least_amount(index)) } else { amount })
}

/// How much of the resource at `index` each slot gets whose share is `auto`.
fn auto_amount(slot_types: &[SlotType], index: usize, total: &Resources) -> i64 {
    let mut left = total.all[index].amount;
    let mut auto_slots = 0;
    for slot_type in slot_types {
        match named_amount(slot_type, index, total) {
            Some(amount) => left = left.saturating_sub(amount.saturating_mul(slot_type.count as i64)),
            None => auto_slots += slot_type.count as i64,
        }
    }
    (left / auto_slots.max(1)).max(least_amount(index))
}

/// No share is rounded down to less than one core.
fn least_amount(index: usize) -> i64 {
    if index == CPUS_INDEX { 1 } else { 0 }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn sizes(knobs: &str) -> Result<Vec<Vec<i64>>, BadKnob> {
        let config =
            Config::load(&ConfigSource::text(&format!("NUM_CPUS = 8\nMEMORY = 8000\n{knobs}")), "STARTD", None);
        let layout = MachineLayout::read(&config.unwrap(), 800)?;
        let present = layout.total.all.iter().filter(|resource| resource.amount > 0).count();
        Ok(layout
            .slots
            .iter()
            .map(|slot| slot.resources.all[..present].iter().map(|resource| resource.amount).collect())
            .collect())
    }

    #[test]
    fn named_shares_come_first_and_the_rest_is_divided_evenly() {
        assert_eq!(sizes("").unwrap(), [[8, 8000, 800]]);
        assert_eq!(sizes("NUM_SLOTS = 2").unwrap(), [[4, 4000, 400]; 2]);
        assert_eq!(sizes("SLOT_TYPE_0_PARTITIONABLE = false").unwrap(), [[1, 1000, 100]; 8]);
        let mixed = "MACHINE_RESOURCE_GPUs = a, b\nSLOT_TYPE_1 = cpus = 2, ram=25% gpus=2, 1/8\nNUM_SLOTS_TYPE_1 = 1\n\
                     SLOT_TYPE_2 = swap=10%\nNUM_SLOTS_TYPE_2 = 2";
        assert_eq!(sizes(mixed).unwrap(), [[2, 2000, 100, 2], [3, 3000, 350, 0], [3, 3000, 350, 0]]);
    }

    #[test]
    fn a_slot_type_may_have_units_short_names_and_a_part_of_a_resource_that_is_not_there() {
        for slot_type in
            ["cpu=2 memo=1.5GB disk=100", "c = 2, ram = 1536 MiB, di = 100k, FPGAs=100%", "cpus=2,r=1536,d=1/8,gpus=0"]
        {
            assert_eq!(
                sizes(&format!("SLOT_TYPE_1 = {slot_type}\nNUM_SLOTS_TYPE_1 = 1")).unwrap(),
                [[2, 1536, 100]],
                "{slot_type}"
            );
        }
    }

    #[test]
    fn slots_that_ask_for_more_disk_than_is_free_share_what_there_is() {
        assert_eq!(sizes("SLOT_TYPE_1 = disk=1000\nNUM_SLOTS_TYPE_1 = 2").unwrap(), [[4, 4000, 400]; 2]);
    }

    #[test]
    fn a_layout_that_cannot_be_names_its_knob_and_the_cause() {
        for (slot_type, count, cause) in [
            ("cpus=3", 3, "more Cpus than"),
            ("fpgas=1", 1, "MACHINE_RESOURCE_fpgas"),
            ("ram=1/0", 1, "1/0 is not"),
            ("4", 1, "NAME=4"),
            ("auto", 10_001, "10000 slots"),
        ] {
            let why = sizes(&format!("SLOT_TYPE_1 = {slot_type}\nNUM_SLOTS_TYPE_1 = {count}")).unwrap_err().to_string();
            assert!(why.contains("TYPE_1") && why.contains(cause), "{why}");
        }
    }

    #[test]
    fn no_slot_type_gives_out_more_than_there_is() {
        let words = ["cpus", "ram", "disk", "=", "=", ",", " ", "1", "3", "0", "/", "%", "auto", "-", "9e99", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let slot_type = String::from_iter((0..random.usize(..7)).map(|_| words[random.usize(..words.len())]));
            let slots = sizes(&format!("SLOT_TYPE_1 = {slot_type}\nNUM_SLOTS_TYPE_1 = {}", random.usize(1..4)))
                .unwrap_or_default();
            for (index, most) in [8_i64, 8000, 800].into_iter().enumerate() {
                assert!((0..=most).contains(&slots.iter().map(|slot| slot[index]).sum()), "{slot_type}");
            }
        }
    }
}
