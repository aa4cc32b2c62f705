//! Which types of instance an annex tries, and the most that it can cost. No I/O.

use std::fmt::{self, Display};

use serde::Serialize;

#[derive(Clone, Serialize)]
pub(super) struct Kind {
    #[serde(rename = "type")]
    pub(super) name: String,
    /// In dollars an hour, as all prices are.
    pub(super) price: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct Plan {
    count: u32,
    slots: Option<u32>,
    lease_s: u64,
    /// The bid, if they are spot instances.
    spot_price: Option<f64>,
    /// The cheapest first.
    pub(super) types: Vec<Kind>,
    /// Those that cost more than the cap, or have no price.
    left_out: Vec<Kind>,
    highest_cost: f64,
}

impl Kind {
    /// `m5.large`, or `m5.large=0.096`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (name, stated) = text.split_once('=').map_or((text, None), |(name, stated)| (name, Some(stated)));
        Ok(Self { name: super::name(name)?, price: stated.map(price).transpose()? })
    }
}

pub(super) fn price(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|price| (1e-6..1e6).contains(price)).ok_or("expected dollars an hour, such as 0.05")
}

impl Plan {
    pub(super) fn new(
        mut kinds: Vec<Kind>,
        cap: f64,
        is_spot: bool,
        count: u32,
        slots: Option<u32>,
        lease_s: u64,
    ) -> Self {
        kinds.sort_by(|a, b| a.price.unwrap_or(f64::MAX).total_cmp(&b.price.unwrap_or(f64::MAX)));
        let (types, left_out): (Vec<_>, _) =
            kinds.into_iter().partition(|kind| kind.price.is_some_and(|price| price <= cap));
        // A spot price may rise as far as the bid.
        let dearest = if is_spot { cap } else { types.last().and_then(|kind| kind.price).unwrap_or(0.0) };
        let highest_cost = dearest * f64::from(count) * lease_s as f64 / 3600.0;
        Self { count, slots, lease_s, spot_price: is_spot.then_some(cap), types, left_out, highest_cost }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let market =
            self.spot_price.map_or("on demand".into(), |bid| format!("on the spot market at up to ${bid} an hour"));
        let slots = self.slots.map_or("one partitionable slot".into(), |slots| format!("{slots} slots"));
        writeln!(
            f,
            "{} instances {market}, with {slots} each, for {:.2} hours.",
            self.count,
            self.lease_s as f64 / 3600.0
        )?;
        for (heading, kinds) in [("Tried in this order", &self.types), ("Left out", &self.left_out)] {
            let priced = |kind: &Kind| {
                format!("{} ({})", kind.name, kind.price.map_or("no price".into(), |price| format!("${price}")))
            };
            if !kinds.is_empty() {
                writeln!(f, "{heading}: {}", Vec::from_iter(kinds.iter().map(priced)).join(", "))?;
            }
        }
        writeln!(f, "They cost at most ${:.2}, without disks and traffic.", self.highest_cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cheapest_come_first_and_the_cost_assumes_the_dearest() {
        let kinds = ["dear=3", "fair=0.5", "unknown", "cheap=0.25"].map(|text| Kind::parse(text).unwrap());
        let [on_demand, spot] = [false, true].map(|is_spot| Plan::new(kinds.to_vec(), 1.0, is_spot, 10, None, 7200));
        assert_eq!(Vec::from_iter(spot.types.iter().map(|kind| &*kind.name)), ["cheap", "fair"]);
        assert_eq!([on_demand.highest_cost, spot.highest_cost], [10.0, 20.0]);
    }
}
