//! Reading `SLOT_TYPE_<N>`, such as `cpus=2, ram=25%, 1/8`, in which the last share is for every resource not named.

use eyrie_config::{BadKnob, Config, FromKnob};

use super::machine_resources::MAX_AMOUNT;
use crate::resources::{CPUS_INDEX, DISK_INDEX, MEMORY_INDEX, Resources};

const MAX_SLOTS: usize = 10_000;
const MAX_SLOT_TYPES: usize = 100;

pub(super) struct SlotType {
    /// The `N` of `SLOT_TYPE_N`, or 0 for the slots of `NUM_SLOTS`.
    pub(super) number: usize,
    pub(super) count: usize,
    pub(super) is_partitionable: bool,
    /// One slot's share of each of the machine's resources.
    pub(super) shares: Vec<ResourceShare>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ResourceShare {
    /// An even part of what the other slots leave.
    Auto,
    Fraction(f64),
    Amount(i64),
}

#[derive(Debug, thiserror::Error)]
enum SlotTypeError {
    #[error("{0} is no share of the whole machine; write a fraction, a percentage, auto, or NAME={0}")]
    BadDefaultShare(String),
    #[error("{0} is no resource of this machine; declare it with MACHINE_RESOURCE_{0}")]
    UnknownResource(String),
    #[error("{0} is not an amount, a fraction of at most 1, a percentage or auto")]
    BadShare(String),
}

impl SlotType {
    /// Reads the types that have slots. If there is none, `NUM_SLOTS` divides the machine evenly.
    pub(super) fn read_all(config: &Config, total: &Resources) -> Result<Vec<Self>, BadKnob> {
        let mut slots_left = MAX_SLOTS;
        let mut read_count = |knob: &str| {
            let count = config.optional::<usize>(knob)?.unwrap_or(0);
            let too_many = || config.bad(knob, format!("a machine may have {MAX_SLOTS} slots"));
            slots_left = slots_left.checked_sub(count).ok_or_else(too_many)?;
            Ok(count)
        };
        let mut types = Vec::new();
        for number in 1..=config.optional("MAX_SLOT_TYPES")?.unwrap_or(10).min(MAX_SLOT_TYPES) {
            let count = read_count(&format!("NUM_SLOTS_TYPE_{number}"))?;
            if count > 0 {
                let knob = format!("SLOT_TYPE_{number}");
                let text = config.get(&knob)?.unwrap_or_default();
                let shares = parse_shares(&text, total).map_err(|why| config.bad(&knob, why))?;
                let is_partitionable = config.optional(&format!("{knob}_PARTITIONABLE"))?.unwrap_or(false);
                types.push(Self { number, count, is_partitionable, shares });
            }
        }
        let count = read_count("NUM_SLOTS")?;
        let is_partitionable = config.optional("SLOT_TYPE_0_PARTITIONABLE")?.unwrap_or(true);
        if types.is_empty() {
            let default_count = if is_partitionable { 1 } else { (total.cpus() as usize).min(MAX_SLOTS) };
            let count = if count == 0 { default_count } else { count };
            types.push(Self { number: 0, count, is_partitionable, shares: vec![ResourceShare::Auto; total.all.len()] });
        }
        Ok(types)
    }

    /// The knob that says how many slots have this type.
    pub(super) fn count_knob(&self) -> String {
        if self.number == 0 { "NUM_SLOTS".into() } else { format!("NUM_SLOTS_TYPE_{}", self.number) }
    }
}

impl ResourceShare {
    /// The amount that this share is of `total`, or `None` if that depends on the other slots.
    pub(super) fn of(self, total: i64) -> Option<i64> {
        match self {
            Self::Auto => None,
            Self::Amount(amount) => Some(amount),
            // Without the small excess, a third of three could round down to none.
            Self::Fraction(part) => Some((total as f64 * part + 1e-6) as i64),
        }
    }
}

fn parse_shares(text: &str, total: &Resources) -> Result<Vec<ResourceShare>, SlotTypeError> {
    let mut named = vec![None; total.all.len()];
    let mut default = ResourceShare::Auto;
    for item in split_items(text) {
        let Some((name, value)) = item.split_once('=') else {
            default = match parse_share(&item, None) {
                Ok(ResourceShare::Amount(_)) | Err(_) => return Err(SlotTypeError::BadDefaultShare(item)),
                Ok(share) => share,
            };
            continue;
        };
        let abbreviates = |word: &str| !name.is_empty() && word.starts_with(&name.to_lowercase());
        let index = match total.all.iter().position(|resource| resource.name.eq_ignore_ascii_case(name)) {
            Some(index) => index,
            None if abbreviates("cpus") => CPUS_INDEX,
            None if abbreviates("ram") || abbreviates("memory") => MEMORY_INDEX,
            None if abbreviates("disk") => DISK_INDEX,
            // No job is given swap.
            None if abbreviates("swap") || abbreviates("virtualmemory") => continue,
            // One config may serve machines with and without a resource, and any part of none is none.
            None => match parse_share(value, None)? {
                ResourceShare::Auto | ResourceShare::Fraction(_) | ResourceShare::Amount(0) => continue,
                ResourceShare::Amount(_) => return Err(SlotTypeError::UnknownResource(name.into())),
            },
        };
        let unit_bits = match index {
            MEMORY_INDEX => Some(20),
            DISK_INDEX => Some(10),
            _ => None,
        };
        named[index] = Some(parse_share(value, unit_bits)?);
    }
    Ok(named.into_iter().map(|share| share.unwrap_or(default)).collect())
}

/// Commas and spaces separate items, except for spaces around `=` and before a unit.
fn split_items(text: &str) -> Vec<String> {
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

/// `unit_bits` is the power of two of the resource's own unit, if it is counted in bytes.
fn parse_share(text: &str, unit_bits: Option<i32>) -> Result<ResourceShare, SlotTypeError> {
    let number = |text: &str| text.parse::<f64>().ok().filter(|number| (0.0..1e15).contains(number));
    let fraction = |part: f64| (part <= 1.0).then_some(ResourceShare::Fraction(part));
    let with_unit = || {
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic)?);
        Some((number(digits)? * 2_f64.powi(bits_of_unit(unit)? - unit_bits?)) as usize)
    };
    let share = if text.eq_ignore_ascii_case("auto") || text.eq_ignore_ascii_case("automatic") {
        Some(ResourceShare::Auto)
    } else if let Some(percent) = text.strip_suffix('%') {
        number(percent).and_then(|percent| fraction(percent / 100.0))
    } else if let Some((above, below)) = text.split_once('/') {
        number(above).zip(number(below)).and_then(|(above, below)| fraction(above / below))
    } else {
        let amount = with_unit().or_else(|| usize::from_knob(text).ok());
        amount.map(|amount| ResourceShare::Amount((amount as i64).min(MAX_AMOUNT)))
    };
    share.ok_or_else(|| SlotTypeError::BadShare(text.into()))
}

/// The power of two that a unit such as `GB` stands for.
fn bits_of_unit(unit: &str) -> Option<i32> {
    let unit = unit.to_lowercase();
    match unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit) {
        "k" => Some(10),
        "m" => Some(20),
        "g" => Some(30),
        "t" => Some(40),
        "p" => Some(50),
        _ => None,
    }
}
