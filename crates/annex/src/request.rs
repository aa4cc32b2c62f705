//! What a user asks of an annex, and pricing that with EC2's help.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_ec2::{Ec2Client, Ec2Error};

use crate::boot::MetadataService;
use crate::error::AnnexPlanError;
use crate::files::read_secret;
use crate::plan::{AnnexPlan, AnnexTerms, InstanceType, SpotMarket};

const MAX_LEASE: Duration = Duration::from_secs(30 * 86_400);
/// EC2 refuses a lower spot bid.
const LOWEST_BID: f64 = 0.001;

/// The options of `eyrie annex start`, whose help describes each.
pub struct AnnexRequest {
    pub name: String,
    pub count: u32,
    pub types: Vec<InstanceType>,
    /// In dollars an hour, for one instance.
    pub max_price: f64,
    pub is_spot: bool,
    pub has_unlimited_credits: bool,
    pub lease: Duration,
    /// Slots of one core on each instance. Without a number, each has one partitionable slot.
    pub slots: Option<u32>,
    pub idle_exit: Duration,

    pub endpoint: String,
    pub access_key_file: PathBuf,
    pub secret_key_file: PathBuf,
    pub image: String,
    pub subnets: Vec<String>,
    pub metadata: Option<MetadataService>,
    pub shares_metadata: bool,
    /// Further submit commands, each as `NAME=VALUE`.
    pub submit_commands: Vec<String>,

    /// The collectors as the instances reach them, if that is not as this host does.
    pub collector: Option<String>,
    pub join_timeout: Duration,
    /// Whom a token that is signed here names.
    pub identity: String,
    /// A token to use in place of one that is signed here.
    pub token_file: Option<PathBuf>,
    /// A URL of the eyrie program, and its digest.
    pub download: Option<(String, String)>,
}

/// A request for which at least one type can be had.
pub struct PlannedAnnex<'a> {
    pub plan: AnnexPlan,
    pub(crate) request: &'a AnnexRequest,
    pub(crate) terms: AnnexTerms,
}

impl AnnexRequest {
    /// Decides what to rent. It may ask EC2 for prices and subnets, which blocks, but it starts nothing.
    pub fn plan(&self, warn: &mut impl FnMut(&str)) -> Result<PlannedAnnex<'_>, AnnexPlanError> {
        if !(Duration::from_secs(1)..=MAX_LEASE).contains(&self.lease) {
            return Err(AnnexPlanError::Lease);
        }
        if self.is_spot && self.max_price <= LOWEST_BID {
            return Err(AnnexPlanError::BidTooLow { lowest: LOWEST_BID });
        }
        if self.submit_commands.iter().any(|command| command.to_lowercase().contains("creditspecification")) {
            return Err(AnnexPlanError::CreditsBySet);
        }
        let terms = self.terms();
        let plan = AnnexPlan::new(&terms, &self.ask_ec2(&terms, warn)?);
        if plan.types.is_empty() {
            return Err(AnnexPlanError::NothingAffordable { plan: plan.to_string() });
        }
        Ok(PlannedAnnex { plan, request: self, terms })
    }

    fn terms(&self) -> AnnexTerms {
        AnnexTerms {
            kinds: self.types.clone(),
            max_price: self.max_price,
            is_spot: self.is_spot,
            has_unlimited_credits: self.has_unlimited_credits,
            count: self.count,
            slots: self.slots,
            lease_s: self.lease.as_secs(),
            subnets: [self.subnets.clone(), self.items_of_command("ec2_vpc_subnet")].concat(),
            zones: self.items_of_command("ec2_availability_zone"),
        }
    }

    /// The list that a submit command is set to. If it is set several times, the last counts.
    fn items_of_command(&self, command: &str) -> Vec<String> {
        let mut pairs = self.submit_commands.iter().filter_map(|word| word.split_once('='));
        let value = pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(command)).map_or("", |(_, value)| value);
        value.split([',', ' ']).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    /// EC2's own API has only the spot prices. If each type has a stated price, EC2 is not asked at all.
    fn ask_ec2(&self, terms: &AnnexTerms, warn: &mut impl FnMut(&str)) -> Result<SpotMarket, AnnexPlanError> {
        let unpriced =
            Vec::from_iter(self.types.iter().filter(|kind| kind.price.is_none()).map(|kind| kind.name.clone()));
        let Some(first) = unpriced.first() else { return Ok(SpotMarket::default()) };
        if !self.is_spot {
            return Err(AnnexPlanError::NoPrice(first.clone()));
        }
        let ec2 =
            Ec2Client::new(&self.endpoint, &read_secret(&self.access_key_file)?, &read_secret(&self.secret_key_file)?);
        let now = jiff::Timestamp::from_second(eyrie_host::now())?.to_string();
        let prices = ec2.spot_prices(&unpriced, &now).map_err(AnnexPlanError::SpotPrices)?;
        let subnets = match ec2.subnets(&terms.subnets) {
            Ok(subnets) => subnets,
            Err(Ec2Error::Refused(why)) => {
                warn(&format!("each type is ranked by its dearest zone, since {why}"));
                return Ok(SpotMarket { prices, subnets: None });
            }
            Err(error) => return Err(AnnexPlanError::Subnets(error)),
        };
        if let Some(unknown) = terms.subnets.iter().find(|id| subnets.iter().all(|subnet| subnet.id != **id)) {
            return Err(AnnexPlanError::NoSuchSubnet { subnet: unknown.clone(), endpoint: self.endpoint.clone() });
        }
        if subnets.is_empty() {
            return Err(AnnexPlanError::NoDefaultVpc { endpoint: self.endpoint.clone() });
        }
        Ok(SpotMarket { prices, subnets: Some(subnets) })
    }
}
