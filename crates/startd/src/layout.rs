//! How the config divides the machine into slots.

use std::sync::Arc;

use eyrie_config::{BadKnob, Config, FromKnob};

use crate::resources::{Resources, STANDARD, SlotResource};

const MAX_SLOTS: usize = 10_000;
const MAX_TYPES: usize = 100;
const MAX_AMOUNT: i64 = 1 << 50;
/// Their places among a machine's resources.
const MEMORY: usize = 1;
const DISK: usize = 2;

#[derive(Clone)]
pub(crate) struct SlotLayout {
    pub(crate) total: Resources,
    pub(crate) slots: Vec<PlannedSlot>,
    disk_rule: DiskRule,
}

#[derive(Clone)]
pub(crate) struct PlannedSlot {
    /// The `N` of its `SLOT_TYPE_N`, or 0.
    pub(crate) kind: usize,
    pub(crate) is_partitionable: bool,
    pub(crate) size: Resources,
    disk_share: Share,
}

/// How much of the scratch disk is for jobs. Amounts are in KiB.
#[derive(Clone, Copy)]
enum DiskRule {
    /// Its room, less `RESERVED_DISK`.
    AllBut(i64),
    /// Its room, up to `DISK`.
    AtMost(i64),
    /// `DISK` was more than its room from the start, so it overcommits on purpose.
    Always(i64),
}

impl DiskRule {
    fn read(config: &Config, free_disk: i64) -> Result<Self, BadKnob> {
        let reserved = amount(config, "RESERVED_DISK")?.unwrap_or(0) * 1024;
        Ok(match amount(config, "DISK")? {
            None => Self::AllBut(reserved),
            Some(limit) if limit <= free_disk => Self::AtMost(limit),
            Some(limit) => Self::Always(limit),
        })
    }

    fn apply(self, room: i64) -> i64 {
        match self {
            Self::AllBut(reserved) => (room - reserved).max(0),
            Self::AtMost(limit) => room.min(limit),
            Self::Always(limit) => limit,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Share {
    /// An even part of what the others leave.
    Auto,
    Fraction(f64),
    Amount(i64),
}

struct Kind {
    number: usize,
    count: usize,
    is_partitionable: bool,
    shares: Vec<Share>,
}

impl SlotLayout {
    /// `free_disk` is in KiB.
    pub(crate) fn read(config: &Config, free_disk: i64) -> Result<Self, BadKnob> {
        let disk_rule = DiskRule::read(config, free_disk)?;
        let total = total(config, disk_rule.apply(free_disk))?;
        let kinds = kinds(config, &total)?;
        let exact = |share, at: usize| match share {
            Share::Auto => None,
            Share::Amount(amount) => Some(amount),
            Share::Fraction(part) => Some(((total.0[at].amount as f64 * part + 1e-6) as i64).max((at == 0).into())),
        };
        let even_part = |at: usize| {
            let mut left = total.0[at].amount;
            let mut takers = 0;
            for kind in &kinds {
                match exact(kind.shares[at], at) {
                    Some(amount) => left = left.saturating_sub(amount.saturating_mul(kind.count as i64)),
                    None => takers += kind.count as i64,
                }
            }
            (left / takers.max(1)).max((at == 0).into())
        };
        let mut left = total.clone();
        let mut slots = Vec::new();
        for kind in &kinds {
            let amount = |(at, share): (usize, &Share)| exact(*share, at).unwrap_or_else(|| even_part(at));
            let mut amounts = Vec::from_iter(kind.shares.iter().enumerate().map(amount));
            // The disk is divided afterwards, and again whenever its room changes.
            amounts[DISK] = 0;
            let knob = if kind.number == 0 { "NUM_SLOTS".into() } else { format!("NUM_SLOTS_TYPE_{}", kind.number) };
            for _ in 0..kind.count {
                let short = |name| {
                    config.bad(
                        &knob,
                        format!("the slots need more {name} than the machine has; make them fewer or smaller"),
                    )
                };
                let size = left.take(&amounts).map_err(short)?;
                slots.push(PlannedSlot {
                    kind: kind.number,
                    is_partitionable: kind.is_partitionable,
                    size,
                    disk_share: kind.shares[DISK],
                });
            }
        }
        let mut layout = Self { total, slots, disk_rule };
        layout.divide_disk(layout.total.disk());
        Ok(layout)
    }

    /// `room` is what is free, and what running jobs have used of their shares.
    pub(crate) fn disk_for_jobs(&self, room: i64) -> i64 {
        self.disk_rule.apply(room)
    }

    pub(crate) fn is_disk_limit(&self, kibibytes: i64) -> bool {
        matches!(self.disk_rule, DiskRule::AtMost(limit) if limit == kibibytes)
    }

    /// If the named shares come to more than there is, all of them shrink alike.
    pub(crate) fn divide_disk(&mut self, total: i64) {
        let named = |plan: &PlannedSlot| match plan.disk_share {
            Share::Auto => None,
            Share::Amount(amount) => Some(i128::from(amount)),
            Share::Fraction(part) => Some((total as f64 * part + 1e-6) as i128),
        };
        let asked: i128 = self.slots.iter().filter_map(named).sum();
        let given = asked.min(total.into());
        let takers = self.slots.iter().filter(|plan| plan.disk_share == Share::Auto).count();
        let even_part = (total - given as i64) / takers.max(1) as i64;
        for plan in &mut self.slots {
            let part = named(plan).map_or(even_part, |amount| (amount * given / asked.max(1)) as i64);
            plan.size.set_disk(part);
        }
        self.total.set_disk(total);
    }

    /// The disk is left out, since what is free of it keeps changing.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let outline = |plan: &PlannedSlot| {
            (plan.kind, plan.is_partitionable, plan.size.cpus(), plan.size.memory(), plan.size.custom().to_vec())
        };
        self.slots.iter().map(outline).eq(other.slots.iter().map(outline))
    }
}

fn amount(config: &Config, knob: &str) -> Result<Option<i64>, BadKnob> {
    Ok(config.optional::<usize>(knob)?.map(|amount| (amount as i64).min(MAX_AMOUNT)))
}

fn total(config: &Config, disk: i64) -> Result<Resources, BadKnob> {
    let amount = |knob| amount(config, knob);
    let cpus = amount("NUM_CPUS")?.filter(|cpus| *cpus > 0).or(amount("DETECTED_CPUS")?).unwrap_or(1);
    let memory =
        amount("MEMORY")?.or(amount("DETECTED_MEMORY")?).unwrap_or(0) - amount("RESERVED_MEMORY")?.unwrap_or(0);
    let standard = STANDARD.into_iter().zip([cpus, memory.max(0), disk]);
    let mut resources =
        Vec::from_iter(standard.map(|(name, amount)| SlotResource { name: name.into(), amount, ids: None }));

    const PREFIX: &str = "MACHINE_RESOURCE_";
    let mut names = config.list("MACHINE_RESOURCE_NAMES")?;
    if names.is_empty() {
        let own = |knob: &String| {
            Some(knob.get(PREFIX.len()..).filter(|_| knob.to_uppercase().starts_with(PREFIX))?.to_owned())
        };
        names = config.names().iter().filter_map(own).collect();
        names.retain(|name| !name.eq_ignore_ascii_case("NAMES") && !name.to_uppercase().starts_with("INVENTORY_"));
    }
    for name in names {
        let knob = format!("{PREFIX}{name}");
        let Some(text) = config.get(&knob)? else { continue };
        let is_taken = name.eq_ignore_ascii_case("Swap")
            || resources.iter().any(|resource| resource.name.eq_ignore_ascii_case(&name));
        if is_taken
            || !name.starts_with(char::is_alphabetic)
            || !name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        {
            return Err(config.bad(&knob, "a resource needs a name of its own, made of letters, digits and _"));
        }
        resources.push(match usize::from_knob(&text) {
            Ok(amount) => SlotResource { name: name.into(), amount: (amount as i64).min(MAX_AMOUNT), ids: None },
            Err(_) => {
                let ids = Vec::from_iter(config.list(&knob)?.iter().map(|id| Arc::from(id.trim_matches('"'))));
                SlotResource { name: name.into(), amount: ids.len() as i64, ids: Some(ids) }
            }
        });
    }
    // HTCondor always looks for GPUs, so a machine without any says that it has none.
    if !resources.iter().any(|resource| resource.name.eq_ignore_ascii_case("GPUs")) {
        resources.push(SlotResource { name: "GPUs".into(), amount: 0, ids: None });
    }
    Ok(Resources(resources))
}

fn kinds(config: &Config, total: &Resources) -> Result<Vec<Kind>, BadKnob> {
    let mut kinds = Vec::new();
    let mut room = MAX_SLOTS;
    let mut count = |knob: &str| {
        let count = config.optional::<usize>(knob)?.unwrap_or(0);
        room =
            room.checked_sub(count).ok_or_else(|| config.bad(knob, format!("a machine may have {MAX_SLOTS} slots")))?;
        Ok(count)
    };
    for number in 1..=config.optional("MAX_SLOT_TYPES")?.unwrap_or(10).min(MAX_TYPES) {
        let count = count(&format!("NUM_SLOTS_TYPE_{number}"))?;
        let knob = format!("SLOT_TYPE_{number}");
        if count > 0 {
            let shares =
                shares(&config.get(&knob)?.unwrap_or_default(), total).map_err(|why| config.bad(&knob, why))?;
            let is_partitionable = config.optional(&format!("{knob}_PARTITIONABLE"))?.unwrap_or(false);
            kinds.push(Kind { number, count, is_partitionable, shares });
        }
    }
    let count = count("NUM_SLOTS")?;
    let is_partitionable = config.optional("SLOT_TYPE_0_PARTITIONABLE")?.unwrap_or(true);
    if kinds.is_empty() {
        let usual_count = if is_partitionable { 1 } else { (total.cpus() as usize).min(MAX_SLOTS) };
        let count = if count == 0 { usual_count } else { count };
        kinds.push(Kind { number: 0, count, is_partitionable, shares: vec![Share::Auto; total.0.len()] });
    }
    Ok(kinds)
}

/// Such as `cpus=2, ram=25%, 1/8`, in which the last stands for every resource that is not named.
fn shares(text: &str, total: &Resources) -> Result<Vec<Share>, String> {
    let mut named = vec![None; total.0.len()];
    let mut others = Share::Auto;
    for item in items(text) {
        let Some((name, value)) = item.split_once('=') else {
            others = share(&item, None).ok().filter(|share| !matches!(share, Share::Amount(_))).ok_or_else(|| {
                format!("{item} is no share of the whole machine; write a fraction, a percentage, auto, or NAME={item}")
            })?;
            continue;
        };
        let abbreviates = |word: &str| !name.is_empty() && word.starts_with(&name.to_lowercase());
        let at = match total.0.iter().position(|resource| resource.name.eq_ignore_ascii_case(name)) {
            Some(at) => at,
            None if abbreviates("cpus") => 0,
            None if abbreviates("ram") || abbreviates("memory") => MEMORY,
            None if abbreviates("disk") => DISK,
            // No job is given swap.
            None if abbreviates("swap") || abbreviates("virtualmemory") => continue,
            // One config may serve machines with and without a resource, and a part of none is none.
            None if matches!(share(value, None)?, Share::Auto | Share::Fraction(_) | Share::Amount(0)) => continue,
            None => {
                return Err(format!("{name} is no resource of this machine; declare it with MACHINE_RESOURCE_{name}"));
            }
        };
        let unit_shift = match at {
            MEMORY => Some(20),
            DISK => Some(10),
            _ => None,
        };
        named[at] = Some(share(value, unit_shift)?);
    }
    Ok(named.into_iter().map(|share| share.unwrap_or(others)).collect())
}

/// Commas and spaces part them, but for spaces around `=` and before a unit.
fn items(text: &str) -> Vec<String> {
    let tight = Vec::from_iter(text.split('=').map(str::trim)).join("=");
    let mut items = Vec::<String>::new();
    for word in tight.split([',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty()) {
        match items.last_mut() {
            Some(last) if bits_of_unit(word).is_some() => last.push_str(word),
            _ => items.push(word.into()),
        }
    }
    items
}

/// The power of two that a unit such as `GB` stands for.
fn bits_of_unit(unit: &str) -> Option<i32> {
    let unit = unit.to_lowercase();
    let letter = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
    (1..).zip(["k", "m", "g", "t", "p"]).find(|(_, known)| *known == letter).map(|(power, _)| power * 10)
}

/// A resource that is counted in bytes has `unit_shift`, the power of two of its own unit.
fn share(text: &str, unit_shift: Option<i32>) -> Result<Share, String> {
    let number = |text: &str| text.parse::<f64>().ok().filter(|number| (0.0..1e15).contains(number));
    let fraction = |part: f64| (part <= 1.0).then_some(Share::Fraction(part));
    let with_unit = || {
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic)?);
        Some(number(digits)? * 2_f64.powi(bits_of_unit(unit)? - unit_shift?))
    };
    let share = match (text.strip_suffix('%'), text.split_once('/')) {
        _ if ["auto", "automatic"].iter().any(|word| text.eq_ignore_ascii_case(word)) => Some(Share::Auto),
        (Some(percent), _) => number(percent).and_then(|percent| fraction(percent / 100.0)),
        (_, Some((above, below))) => {
            number(above).zip(number(below)).and_then(|(above, below)| fraction(above / below))
        }
        _ => {
            let amount = with_unit().map(|amount| amount as usize).or_else(|| usize::from_knob(text).ok());
            amount.map(|amount| Share::Amount((amount as i64).min(MAX_AMOUNT)))
        }
    };
    share.ok_or_else(|| format!("{text} is not an amount, a fraction of at most 1, a percentage or auto"))
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn sizes(knobs: &str) -> Result<Vec<Vec<i64>>, String> {
        let config =
            Config::load(&ConfigSource::text(&format!("NUM_CPUS = 8\nMEMORY = 8000\n{knobs}")), "STARTD", None);
        let layout = SlotLayout::read(&config.unwrap(), 800).map_err(|why| why.to_string())?;
        let present = layout.total.0.iter().filter(|resource| resource.amount > 0).count();
        Ok(layout
            .slots
            .iter()
            .map(|plan| plan.size.0[..present].iter().map(|resource| resource.amount).collect())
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
        for kind in
            ["cpu=2 memo=1.5GB disk=100", "c = 2, ram = 1536 MiB, di = 100k, FPGAs=100%", "cpus=2,r=1536,d=1/8,gpus=0"]
        {
            assert_eq!(
                sizes(&format!("SLOT_TYPE_1 = {kind}\nNUM_SLOTS_TYPE_1 = 1")).unwrap(),
                [[2, 1536, 100]],
                "{kind}"
            );
        }
    }

    #[test]
    fn slots_that_ask_for_more_disk_than_is_free_share_what_there_is() {
        assert_eq!(sizes("SLOT_TYPE_1 = disk=1000\nNUM_SLOTS_TYPE_1 = 2").unwrap(), [[4, 4000, 400]; 2]);
    }

    #[test]
    fn a_layout_that_cannot_be_names_its_knob_and_the_cause() {
        for (kind, count, cause) in [
            ("cpus=3", 3, "more Cpus than"),
            ("fpgas=1", 1, "MACHINE_RESOURCE_fpgas"),
            ("ram=1/0", 1, "1/0 is not"),
            ("4", 1, "NAME=4"),
            ("auto", 10_001, "10000 slots"),
        ] {
            let why = sizes(&format!("SLOT_TYPE_1 = {kind}\nNUM_SLOTS_TYPE_1 = {count}")).unwrap_err();
            assert!(why.contains("TYPE_1") && why.contains(cause), "{why}");
        }
    }

    #[test]
    fn no_slot_type_gives_out_more_than_there_is() {
        let words = ["cpus", "ram", "disk", "=", "=", ",", " ", "1", "3", "0", "/", "%", "auto", "-", "9e99", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let kind = String::from_iter((0..random.usize(..7)).map(|_| words[random.usize(..words.len())]));
            let slots =
                sizes(&format!("SLOT_TYPE_1 = {kind}\nNUM_SLOTS_TYPE_1 = {}", random.usize(1..4))).unwrap_or_default();
            for (at, most) in [8_i64, 8000, 800].into_iter().enumerate() {
                assert!((0..=most).contains(&slots.iter().map(|slot| slot[at]).sum()), "{kind}");
            }
        }
    }
}
