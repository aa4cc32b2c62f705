//! Which types of instance an annex tries, where, and the most that it can cost. No I/O.

use std::fmt::{self, Display};

use eyrie_ec2::{LAUNCH_BURST, LAUNCHES_PER_SECOND, SpotPrice, Subnet, is_burstable};
use serde::Serialize;

use crate::error::BadAnnexOption;

/// AWS's list prices, in dollars an hour: for a public IPv4 address, and for a vCPU of Linux that runs on bought credits.
const ADDRESS_PRICE: f64 = 0.005;
const CREDIT_PRICE: f64 = 0.05;
/// EC2 charges for at least this many seconds.
const MIN_BILLED_SECONDS: u64 = 60;

/// A type of instance, and its price if that is known.
#[derive(Clone, Serialize)]
pub struct InstanceType {
    #[serde(rename = "type")]
    pub(crate) name: String,
    /// In dollars an hour, as all prices are.
    pub(crate) price: Option<f64>,
}

/// What the user asks for.
#[derive(Clone)]
pub(crate) struct AnnexTerms {
    pub(crate) kinds: Vec<InstanceType>,
    pub(crate) max_price: f64,
    pub(crate) is_spot: bool,
    pub(crate) has_unlimited_credits: bool,
    pub(crate) count: u32,
    pub(crate) slots: Option<u32>,
    pub(crate) lease_s: u64,
    /// With none, the instances go to the default VPC.
    pub(crate) subnets: Vec<String>,
    /// With none, any zone will do.
    pub(crate) zones: Vec<String>,
}

/// What EC2 has told.
#[derive(Default)]
pub(crate) struct SpotMarket {
    pub(crate) prices: Vec<SpotPrice>,
    /// The user's, or else the default ones. `None` if EC2 was not asked, or would not tell.
    pub(crate) subnets: Option<Vec<Subnet>>,
}

/// A type in one place.
#[derive(Clone, Serialize)]
struct InstanceOffer {
    #[serde(rename = "type")]
    name: String,
    /// `None` if the price is the same, or is the highest, wherever the instance lands.
    zone: Option<String>,
    subnet: Option<String>,
    price: f64,
}

/// What an annex would rent. It prints as a few sentences, and serializes as the `plan` of `--json`.
#[derive(Serialize)]
pub struct AnnexPlan {
    count: u32,
    slots: Option<u32>,
    lease_s: u64,
    /// The bid, if they are spot instances.
    spot_price: Option<f64>,
    /// Each with the price of its best offer, the cheapest first.
    pub(crate) types: Vec<InstanceType>,
    /// In the order in which they are tried.
    offers: Vec<InstanceOffer>,
    /// The types that cost more than the cap, or have no price.
    left_out: Vec<InstanceType>,
    /// `None` if no type is burstable.
    cpu_credits: Option<&'static str>,
    /// How long EC2's default rate takes to admit all launches.
    launch_s: u64,
    /// What the subnets have room for, if that is known.
    free_addresses: Option<u64>,
    /// These two are parts of the highest cost.
    credits_cost: f64,
    addresses_cost: f64,
    highest_cost: f64,
}

impl InstanceType {
    /// Reads `m5.large`, or `m5.large=0.096`.
    pub fn parse(text: &str) -> Result<Self, BadAnnexOption> {
        let (name, stated) = text.split_once('=').map_or((text, None), |(name, stated)| (name, Some(stated)));
        Ok(Self { name: parse_name(name)?, price: stated.map(parse_price).transpose()? })
    }
}

/// Reads a price in dollars an hour.
pub fn parse_price(text: &str) -> Result<f64, BadAnnexOption> {
    text.parse().ok().filter(|price| (1e-6..1e6).contains(price)).ok_or(BadAnnexOption::Price)
}

/// Checks the name of an annex, a type or a subnet. It goes into a path, a submit description and a script as it is.
pub fn parse_name(text: &str) -> Result<String, BadAnnexOption> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_fit = is_plain && text.len() <= 64 && text.starts_with(|letter: char| letter.is_ascii_alphanumeric());
    if is_fit { Ok(text.into()) } else { Err(BadAnnexOption::Name) }
}

impl AnnexTerms {
    pub(crate) fn cpu_credits(&self) -> &'static str {
        if self.has_unlimited_credits { "unlimited" } else { "standard" }
    }

    /// The most that an instance of the type can spend on CPU credits in an hour.
    fn credit_price(&self, kind: &str) -> f64 {
        if !self.has_unlimited_credits || !is_burstable(kind) {
            return 0.0;
        }
        // An `Nxlarge` has 4 N vCPUs, and no smaller size has more than two.
        let size = kind.rsplit('.').next().unwrap_or_default();
        let cpus = size.strip_suffix("xlarge").map_or(2.0, |times| 4.0 * times.parse().unwrap_or(1.0));
        cpus * CREDIT_PRICE
    }

    fn allows(&self, zone: &String) -> bool {
        self.zones.is_empty() || self.zones.contains(zone)
    }

    fn offers(&self, kind: &InstanceType, market: &SpotMarket) -> Vec<InstanceOffer> {
        let anywhere = |price| InstanceOffer { name: kind.name.clone(), zone: None, subnet: None, price };
        let prices = market.prices.iter().filter(|spot| spot.instance_type == kind.name && self.allows(&spot.zone));
        match (kind.price, &market.subnets) {
            (Some(stated), _) => vec![anywhere(stated)],
            (None, None) => Vec::from_iter(prices.map(|spot| spot.price).reduce(f64::max).map(anywhere)),
            (None, Some(subnets)) => {
                let mut offers = Vec::new();
                for spot in prices {
                    offers.extend(subnets.iter().filter(|subnet| subnet.zone == spot.zone).map(|subnet| {
                        InstanceOffer {
                            zone: Some(spot.zone.clone()),
                            // A default subnet goes by its zone, since EC2 takes no security group's name with a subnet.
                            subnet: (!self.subnets.is_empty()).then(|| subnet.id.clone()),
                            ..anywhere(spot.price)
                        }
                    }));
                }
                offers
            }
        }
    }
}

impl AnnexPlan {
    pub(crate) fn new(terms: &AnnexTerms, market: &SpotMarket) -> Self {
        let mut offers = Vec::from_iter(terms.kinds.iter().flat_map(|kind| terms.offers(kind, market)));
        let with_credits = |offer: &InstanceOffer| offer.price + terms.credit_price(&offer.name);
        offers.sort_by(|a, b| with_credits(a).total_cmp(&with_credits(b)));
        let best = |kind: &InstanceType| offers.iter().position(|offer| offer.name == kind.name);
        let mut kinds = terms.kinds.clone();
        kinds.sort_by_key(|kind| best(kind).unwrap_or(usize::MAX));
        for kind in &mut kinds {
            kind.price = best(kind).map(|at| offers[at].price);
        }
        let (types, left_out): (Vec<_>, _) =
            kinds.into_iter().partition(|kind| kind.price.is_some_and(|price| price <= terms.max_price));
        offers.retain(|offer| offer.price <= terms.max_price);

        // A spot price may rise as far as the bid.
        let rent = |offer: &InstanceOffer| if terms.is_spot { terms.max_price } else { offer.price };
        let rates = offers.iter().map(|offer| (rent(offer), terms.credit_price(&offer.name)));
        let (rent, credits) = rates.max_by(|a, b| (a.0 + a.1).total_cmp(&(b.0 + b.1))).unwrap_or_default();
        let subnets =
            market.subnets.as_ref().map(|all| Vec::from_iter(all.iter().filter(|subnet| terms.allows(&subnet.zone))));
        let is_private = subnets.as_ref().is_some_and(|all| all.iter().all(|subnet| !subnet.gives_public_addresses));
        let address = if is_private { 0.0 } else { ADDRESS_PRICE };
        let hours = f64::from(terms.count) * terms.lease_s.max(MIN_BILLED_SECONDS) as f64 / 3600.0;
        Self {
            count: terms.count,
            slots: terms.slots,
            lease_s: terms.lease_s,
            spot_price: terms.is_spot.then_some(terms.max_price),
            cpu_credits: types.iter().any(|kind| is_burstable(&kind.name)).then(|| terms.cpu_credits()),
            types,
            offers,
            left_out,
            launch_s: terms.count.saturating_sub(LAUNCH_BURST).div_ceil(LAUNCHES_PER_SECOND).into(),
            free_addresses: subnets
                .map(|all| all.iter().map(|subnet| subnet.free_addresses).fold(0, u64::saturating_add)),
            credits_cost: credits * hours,
            addresses_cost: address * hours,
            highest_cost: rent * hours + credits * hours + address * hours,
        }
    }

    /// The value for `ec2_instance_type`.
    pub(crate) fn placements(&self) -> String {
        let placed = |offer: &InstanceOffer| match offer.subnet.as_ref().or(offer.zone.as_ref()) {
            Some(place) => format!("{}@{place}", offer.name),
            None => offer.name.clone(),
        };
        Vec::from_iter(self.offers.iter().map(placed)).join(",")
    }

    fn describe_limits(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.launch_s > 0 {
            let pace = format!("By default EC2 admits {LAUNCH_BURST} at once and then {LAUNCHES_PER_SECOND} a second");
            write!(f, "{pace}, so launching takes {} minutes of the lease", self.launch_s.div_ceil(60))?;
            if self.launch_s >= self.lease_s {
                let most = u64::from(LAUNCH_BURST) + self.lease_s * u64::from(LAUNCHES_PER_SECOND);
                write!(f, ", which ends before more than {most} have started")?;
            }
            writeln!(f, ".")?;
        }
        if let Some(free) = self.free_addresses.filter(|free| *free < u64::from(self.count)) {
            writeln!(f, "The subnets have addresses for only {free} of them; name more with --subnet.")?;
        }
        if self.cpu_credits == Some("standard") {
            writeln!(f, "Burstable types buy no CPU credits, so steady work slows them; see --unlimited-credits.")?;
        }
        Ok(())
    }
}

impl Display for AnnexPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let market =
            self.spot_price.map_or("on demand".into(), |bid| format!("on the spot market at up to ${bid} an hour"));
        let slots = self.slots.map_or("one partitionable slot".into(), |slots| format!("{slots} slots"));
        let hours = self.lease_s as f64 / 3600.0;
        writeln!(f, "{} instances {market}, with {slots} each, for {hours:.2} hours.", self.count)?;
        let tried = self.offers.iter().map(|InstanceOffer { name, zone, price, .. }| match zone {
            Some(zone) => format!("{name} in {zone} (${price})"),
            None => format!("{name} (${price})"),
        });
        let left_out = self.left_out.iter().map(|InstanceType { name, price }| match price {
            Some(price) => format!("{name} (${price})"),
            None => format!("{name} (no price)"),
        });
        for (heading, items) in [("Tried in this order", Vec::from_iter(tried)), ("Left out", left_out.collect())] {
            if !items.is_empty() {
                writeln!(f, "{heading}: {}", items.join(", "))?;
            }
        }
        self.describe_limits(f)?;
        write!(f, "They cost at most ${:.2}, without disks and traffic.", self.highest_cost)?;
        for (cost, what) in [(self.credits_cost, "CPU credits"), (self.addresses_cost, "public addresses")] {
            if cost > 0.0 {
                write!(f, " ${cost:.2} of that is for {what}.")?;
            }
        }
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(kinds: &str) -> AnnexTerms {
        AnnexTerms {
            kinds: kinds.split(',').map(|text| InstanceType::parse(text).unwrap()).collect(),
            max_price: 1.0,
            is_spot: true,
            has_unlimited_credits: false,
            count: 10,
            slots: None,
            lease_s: 7200,
            subnets: Vec::new(),
            zones: Vec::new(),
        }
    }

    fn cents(terms: &AnnexTerms, market: &SpotMarket) -> f64 {
        (AnnexPlan::new(terms, market).highest_cost * 100.0).round()
    }

    fn subnet(zone: &str) -> Subnet {
        Subnet { id: format!("subnet-{zone}"), zone: zone.into(), free_addresses: 4, gives_public_addresses: false }
    }

    #[test]
    fn the_cheapest_come_first_and_the_cost_assumes_the_dearest_with_its_credits_and_address() {
        let spot = terms("dear=3,fair=0.5,unknown,t3.2xlarge=0.25");
        let on_demand = AnnexTerms { is_spot: false, ..spot.clone() };
        let unlimited = AnnexTerms { has_unlimited_credits: true, ..on_demand.clone() };
        let unknown = SpotMarket::default();
        assert_eq!(AnnexPlan::new(&spot, &unknown).placements(), "t3.2xlarge,fair");
        assert_eq!(AnnexPlan::new(&unlimited, &unknown).placements(), "fair,t3.2xlarge");
        assert_eq!([&spot, &on_demand, &unlimited].map(|terms| cents(terms, &unknown)), [2010.0, 1010.0, 1310.0]);
        assert_eq!(cents(&spot, &SpotMarket { subnets: Some(vec![subnet("a")]), ..unknown }), 2000.0);
    }

    #[test]
    fn a_type_is_ranked_by_its_price_in_each_zone_that_it_can_be_launched_in() {
        let prices = [("m", "a", 0.1), ("m", "b", 2.0), ("m", "c", 0.4), ("c", "b", 0.3), ("c", "c", 0.5)];
        let prices =
            prices.map(|(kind, zone, price)| SpotPrice { instance_type: kind.into(), zone: zone.into(), price });
        let market = SpotMarket { prices: prices.into(), subnets: Some(vec![subnet("b"), subnet("c")]) };
        let by_default = terms("m,c");
        let named = AnnexTerms { subnets: vec!["subnet-b".into(), "subnet-c".into()], ..by_default.clone() };
        assert_eq!(AnnexPlan::new(&by_default, &market).placements(), "c@b,m@c,c@c");
        assert_eq!(AnnexPlan::new(&named, &market).placements(), "c@subnet-b,m@subnet-c,c@subnet-c");
        assert!(AnnexPlan::new(&named, &market).to_string().contains("addresses for only 8"));
        assert_eq!(
            AnnexPlan::new(&AnnexTerms { zones: vec!["c".into()], ..by_default }, &market).placements(),
            "m@c,c@c"
        );
        assert_eq!(AnnexPlan::new(&named, &SpotMarket { subnets: None, ..market }).placements(), "c");
    }

    #[test]
    fn the_plan_says_how_much_of_the_lease_the_launches_take() {
        let told = |count, lease_s| {
            AnnexPlan::new(&AnnexTerms { count, lease_s, ..terms("m=1") }, &SpotMarket::default()).to_string()
        };
        assert!(told(10_000, 7200).contains("takes 75 minutes of the lease.\n"));
        assert!(told(10_000, 3600).contains("before more than 8200 have started"));
        assert!(!told(1000, 3600).contains("launching"));
    }
}
