//! Grouping slots by the values of some expressions, and summing each group, for `eyrie status --group-by`.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, EvalContext, Expr, SyntaxError, Value};

/// The attribute of a query that lists the expressions to group by, in a string.
pub const GROUP_BY: &str = "EyrieGroupBy";
/// The states of a slot. The last stands for any other.
pub const SLOT_STATES: [&str; 8] =
    ["Claimed", "Unclaimed", "Matched", "Preempting", "Owner", "Drained", "Backfill", "Other"];

const MY_TYPE: &str = "EyrieGroup";
const MAX_KEYS: usize = 8;
const MAX_KEY_BYTES: usize = 1000;
/// The most memory for the groups of one query, which is room for well over 100,000. Further groups are summed under
/// [`OTHERS`].
const MAX_BYTES: usize = 64 << 20;
const OTHERS: &str = "(others)";

/// The sums of the slots that have been added, by their values of the expressions.
pub struct AdGroups {
    by: Vec<Expr>,
    sums: BTreeMap<Vec<String>, GroupSums>,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GroupSums {
    /// How many slots are in each of the [`SLOT_STATES`].
    pub slots: [i64; SLOT_STATES.len()],
    pub cpus: f64,
    /// In MiB.
    pub memory: f64,
}

#[derive(Debug, thiserror::Error)]
pub enum BadGroupBy {
    #[error("it is no list of expressions: {0}")]
    Syntax(#[from] SyntaxError),
    #[error("give from 1 to {MAX_KEYS} expressions, with commas between them")]
    Count,
}

impl AdGroups {
    /// Parses `list`, which is expressions with commas between them.
    pub fn by(list: &str) -> Result<Self, BadGroupBy> {
        let whole = Expr::parse(&format!("{{{list}\n}}"))?;
        let by = whole.as_list().filter(|by| (1..=MAX_KEYS).contains(&by.len()));
        let by = by.ok_or(BadGroupBy::Count)?;
        Ok(Self { by: by.into(), sums: BTreeMap::new(), bytes: 0 })
    }

    pub fn expressions(&self) -> &[Expr] {
        &self.by
    }

    pub fn add(&mut self, slot: &Ad, now: i64) {
        let context = EvalContext::new(now).my(slot);
        let key = |by: &Expr| {
            let mut text = match by.eval(&context) {
                Value::Str(text) => text[..text.floor_char_boundary(MAX_KEY_BYTES)].into(),
                Value::List(_) | Value::Record(_) => "(a list or an ad)".into(),
                other => other.to_string(),
            };
            text.shrink_to_fit();
            text
        };
        self.sum(self.by.iter().map(key).collect(), GroupSums::of(slot));
    }

    /// Takes one ad of a collector's answer: a group from Eyrie, or a slot from a collector that cannot group.
    pub fn take(&mut self, ad: &Ad, now: i64) {
        if ad.string("MyType").as_deref() != Some(MY_TYPE) || ad.attribute("Name").is_some() {
            return self.add(ad, now);
        }
        let key = (0..self.by.len()).map(|at| ad.string(&format!("Key{at}")).unwrap_or_default().into()).collect();
        self.sum(key, GroupSums { slots: SLOT_STATES.map(|state| ad.int(state).unwrap_or(0)), ..GroupSums::of(ad) });
    }

    pub fn rows(&self) -> impl Iterator<Item = (&[String], &GroupSums)> {
        self.sums.iter().map(|(key, sums)| (&key[..], sums))
    }

    pub fn total(&self) -> GroupSums {
        let mut total = GroupSums::default();
        for sums in self.sums.values() {
            total += *sums;
        }
        total
    }

    /// Removes the first group, and returns the ad in which it travels in an answer.
    pub fn pop(&mut self) -> Option<Ad> {
        let (key, sums) = self.sums.pop_first()?;
        let mut ad = Ad::builder();
        ad.set("MyType", MY_TYPE).set("Cpus", sums.cpus).set("Memory", sums.memory);
        for (at, text) in key.iter().enumerate() {
            ad.set(&format!("Key{at}"), text.as_str());
        }
        for (state, count) in SLOT_STATES.iter().zip(sums.slots) {
            ad.set(state, count);
        }
        Some(ad.build())
    }

    fn sum(&mut self, mut key: Vec<String>, more: GroupSums) {
        if !self.sums.contains_key(&key) {
            self.bytes +=
                2 * size_of::<GroupSums>() + key.iter().map(|text| 2 * size_of::<String>() + text.len()).sum::<usize>();
            if self.bytes > MAX_BYTES {
                key.fill(OTHERS.into());
            }
        }
        *self.sums.entry(key).or_default() += more;
    }
}

impl GroupSums {
    pub fn of(slot: &Ad) -> Self {
        let state = slot.string("State").unwrap_or_default();
        let mut slots = [0; SLOT_STATES.len()];
        slots[SLOT_STATES.iter().position(|known| *known == state).unwrap_or(SLOT_STATES.len() - 1)] = 1;
        // The bound keeps sums finite, whatever a startd says.
        let amount = |name| slot.real(name).filter(|amount| (0.0..1e15).contains(amount)).unwrap_or(0.0);
        Self { slots, cpus: amount("Cpus"), memory: amount("Memory") }
    }

    pub fn count(&self) -> i64 {
        self.slots.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }
}

impl std::ops::AddAssign for GroupSums {
    fn add_assign(&mut self, more: Self) {
        for (count, more) in self.slots.iter_mut().zip(more.slots) {
            *count = count.saturating_add(more);
        }
        self.cpus += more.cpus;
        self.memory += more.memory;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots() -> impl Iterator<Item = Ad> {
        (0..60).map(|n: i64| {
            let state = ["Claimed", "Unclaimed", "Strange"][n as usize % 3];
            Ad::builder()
                .set("Site", format!("s\"{}", n % 4))
                .set("State", state)
                .set("Cpus", n)
                .set("Memory", -1)
                .build()
        })
    }

    #[test]
    fn groups_that_have_travelled_equal_those_made_from_the_slots() {
        let by = || AdGroups::by("Site, ifThenElse(Cpus < 30, \"small\", Missing)").unwrap();
        let mut server = by();
        let mut client = by();
        let mut plain = by();
        for slot in slots() {
            server.add(&slot, 0);
        }
        for group in std::iter::from_fn(|| server.pop()) {
            client.take(&group, 0);
        }
        for slot in slots() {
            plain.take(&slot, 0);
        }
        assert!(client.rows().eq(plain.rows()));
        let (key, sums) = client.rows().nth(1).unwrap();
        assert_eq!((key.join("/").as_str(), sums.count(), sums.cpus, sums.memory), ("s\"0/undefined", 7, 308.0, 0.0));
    }

    #[test]
    fn a_bad_list_is_refused_and_too_many_groups_become_one() {
        assert!(["", "a,", "a} ?: {b", "1,2,3,4,5,6,7,8,9"].iter().all(|list| AdGroups::by(list).is_err()));
        let mut groups = AdGroups { bytes: MAX_BYTES - 500, ..AdGroups::by("Cpus").unwrap() };
        for slot in slots() {
            groups.add(&slot, 0);
        }
        let rows = Vec::from_iter(groups.rows().map(|(key, sums)| (key[0].as_str(), sums.count())));
        assert_eq!(rows, [(OTHERS, 58), ("0", 1), ("1", 1)]);
    }
}
