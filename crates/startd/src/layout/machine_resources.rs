//! What the whole machine has for jobs: `NUM_CPUS`, `MEMORY`, `DISK` and `MACHINE_RESOURCE_<name>`.

use std::sync::Arc;

use eyrie_config::{BadKnob, Config, FromKnob};

use crate::resources::{GPUS, Resources, STANDARD_RESOURCES, SlotResource};

/// Amounts are cut to this, so that sums of them cannot overflow.
pub(super) const MAX_AMOUNT: i64 = 1 << 50;
const RESOURCE_PREFIX: &str = "MACHINE_RESOURCE_";

/// How much of the scratch disk is for jobs. Amounts are in KiB.
#[derive(Clone, Copy)]
pub(super) enum DiskRule {
    /// The disk's room, less `RESERVED_DISK`.
    AllBut(i64),
    /// The disk's room, up to `DISK`.
    AtMost(i64),
    /// `DISK`, which was more than the room from the start, and so overcommits on purpose.
    Always(i64),
}

impl DiskRule {
    pub(super) fn read(config: &Config, free_kib: i64) -> Result<Self, BadKnob> {
        let reserved_kib = read_amount(config, "RESERVED_DISK")?.unwrap_or(0) * 1024;
        Ok(match read_amount(config, "DISK")? {
            None => Self::AllBut(reserved_kib),
            Some(limit) if limit <= free_kib => Self::AtMost(limit),
            Some(limit) => Self::Always(limit),
        })
    }

    pub(super) fn apply(self, room_kib: i64) -> i64 {
        match self {
            Self::AllBut(reserved) => (room_kib - reserved).max(0),
            Self::AtMost(limit) => room_kib.min(limit),
            Self::Always(limit) => limit,
        }
    }
}

pub(super) fn read_machine_resources(config: &Config, disk_kib: i64) -> Result<Resources, BadKnob> {
    let amount = |knob| read_amount(config, knob);
    let cpus = amount("NUM_CPUS")?.filter(|cpus| *cpus > 0).or(amount("DETECTED_CPUS")?).unwrap_or(1);
    let memory = amount("MEMORY")?.or(amount("DETECTED_MEMORY")?).unwrap_or(0);
    let memory = (memory - amount("RESERVED_MEMORY")?.unwrap_or(0)).max(0);
    let standard = STANDARD_RESOURCES.into_iter().zip([cpus, memory, disk_kib]);
    let mut total = Resources {
        all: standard.map(|(name, amount)| SlotResource { name: name.into(), amount, ids: None }).collect(),
    };
    for name in custom_resource_names(config)? {
        let knob = format!("{RESOURCE_PREFIX}{name}");
        let Some(text) = config.get(&knob)? else { continue };
        if !is_usable_name(&name, &total) {
            return Err(config.bad(&knob, "a resource needs a name of its own, made of letters, digits and _"));
        }
        // The knob is a number of units, or else a list of their names.
        total.all.push(match usize::from_knob(&text) {
            Ok(amount) => SlotResource { name: name.into(), amount: (amount as i64).min(MAX_AMOUNT), ids: None },
            Err(_) => {
                let ids = Vec::from_iter(config.list(&knob)?.iter().map(|id| Arc::from(id.trim_matches('"'))));
                SlotResource { name: name.into(), amount: ids.len() as i64, ids: Some(ids) }
            }
        });
    }
    // HTCondor always looks for GPUs, so a machine without any says that it has none.
    if total.gpus().is_none() {
        total.all.push(SlotResource { name: GPUS.into(), amount: 0, ids: None });
    }
    Ok(total)
}

/// The names in `MACHINE_RESOURCE_NAMES`, or else those of all `MACHINE_RESOURCE_<name>` knobs.
fn custom_resource_names(config: &Config) -> Result<Vec<String>, BadKnob> {
    let mut names = config.list("MACHINE_RESOURCE_NAMES")?;
    if !names.is_empty() {
        return Ok(names);
    }
    for knob in config.names() {
        if let Some((prefix, name)) = knob.split_at_checked(RESOURCE_PREFIX.len())
            && prefix.eq_ignore_ascii_case(RESOURCE_PREFIX)
            && !name.eq_ignore_ascii_case("NAMES")
            && !name.to_uppercase().starts_with("INVENTORY_")
        {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

fn is_usable_name(name: &str, known: &Resources) -> bool {
    let mut taken = known.all.iter().map(|resource| &*resource.name).chain(["Swap"]);
    !taken.any(|other| other.eq_ignore_ascii_case(name))
        && name.starts_with(char::is_alphabetic)
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

fn read_amount(config: &Config, knob: &str) -> Result<Option<i64>, BadKnob> {
    Ok(config.optional::<usize>(knob)?.map(|amount| (amount as i64).min(MAX_AMOUNT)))
}
