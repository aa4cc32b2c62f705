//! The few calls of the EC2 API that start, list and end instances. They block.

mod call;
mod metadata;
#[cfg(test)]
mod mock_tests;

use std::cmp::Reverse;

use aws_credential_types::Credentials;
pub use call::Ec2Error;
use call::{Parameters, child, text};
pub use metadata::InstanceMetadata;
use roxmltree::Node;
use ureq::Agent;

/// The API's own limits for one request.
const PAGE: usize = 1000;
const FILTER_VALUES: usize = 200;
const MAX_PAGES: usize = 2000;
/// By default an account may launch this many instances at once, and then `LAUNCHES_PER_SECOND`.
pub const LAUNCH_BURST: u32 = 1000;
pub const LAUNCHES_PER_SECOND: u32 = 2;

/// One account at one endpoint. It holds a secret, so it cannot be printed.
pub struct Ec2Client {
    agent: Agent,
    url: String,
    region: String,
    credentials: Credentials,
}

pub struct InstanceRequest {
    /// The same token with the same parameters gives the same instances, however often it is sent.
    pub token: String,
    /// It may get fewer.
    pub count: usize,
    pub tags: Vec<(String, String)>,
    /// Those of `RunInstances`.
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ec2Instance {
    pub id: String,
    /// Such as `pending`, `running` or `terminated`.
    pub state: String,
    /// Why it has ended, such as `Server.SpotInstanceTermination`.
    pub reason: String,
    pub host: String,
    pub volumes: Vec<String>,
    /// The token of its launch, and its place in that.
    pub launch: (String, usize),
}

/// In dollars an hour.
#[derive(Clone, Debug, PartialEq)]
pub struct SpotPrice {
    pub instance_type: String,
    pub zone: String,
    pub price: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    pub free_addresses: u64,
    pub gives_public_addresses: bool,
}

impl Ec2Instance {
    pub fn is_up(&self) -> bool {
        ["pending", "running"].contains(&self.state.as_str())
    }
}

/// Whether the type, such as `t3.micro`, can buy CPU credits. EC2 refuses a `CreditSpecification` for any other.
pub fn is_burstable(instance_type: &str) -> bool {
    matches!(instance_type.as_bytes(), [b't', b'2'..=b'9', ..])
}

impl Ec2Client {
    /// The tag that has the token. Not every service shows a client token.
    const LAUNCH: &str = "EyrieLaunch";

    /// The region is that in a host name of the form `ec2.REGION.…`, and otherwise `us-east-1`.
    pub fn new(url: &str, access_key_id: &str, secret_access_key: &str) -> Self {
        let labels = Vec::from_iter(url.split("://").nth(1).unwrap_or_default().split(['.', '/', ':']));
        let region = match labels[..] {
            ["ec2" | "ec2-fips", region, ..] if region.contains('-') => region,
            _ => "us-east-1",
        };
        let credentials = Credentials::new(access_key_id, secret_access_key, None, None, "files");
        Self { agent: call::agent(), url: url.into(), region: region.into(), credentials }
    }

    /// After [`Ec2Error::Unsure`], look for the instances before sending it again.
    pub fn launch(&self, launch: InstanceRequest) -> Result<Vec<Ec2Instance>, Ec2Error> {
        let InstanceRequest { token, count, mut tags, parameters } = launch;
        let mut all = Parameters(parameters);
        all.set("ClientToken", &token).set("MinCount", 1).set("MaxCount", count);
        all.set("TagSpecification.1.ResourceType", "instance");
        tags.push((Self::LAUNCH.into(), token.clone()));
        for (number, (key, value)) in (1..).zip(tags) {
            all.set(&format!("TagSpecification.1.Tag.{number}.Key"), key);
            all.set(&format!("TagSpecification.1.Tag.{number}.Value"), value);
        }
        let own = |instance: Ec2Instance| Ec2Instance { launch: (token.clone(), instance.launch.1), ..instance };
        self.call_once("RunInstances", &all, |reply| instances(reply).map(own).collect())
    }

    /// The instances that have any of the values for a filter, such as `instance-id` or `tag:Name`.
    pub fn instances(&self, filter: &str, values: &[String]) -> Result<Vec<Ec2Instance>, Ec2Error> {
        let mut all = Vec::new();
        for values in values.chunks(FILTER_VALUES) {
            let reservations = |reply: Node| Vec::from_iter(items(reply, "reservationSet").flat_map(instances));
            all.extend(self.pages(
                "DescribeInstances",
                Parameters::default().set("Filter.1.Name", filter).list("Filter.1.Value", values),
                reservations,
            )?);
        }
        Ok(all)
    }

    /// Gives those that EC2 refuses to end, each with its words. One such would else spare all that are sent with it.
    pub fn terminate(&self, ids: &[String]) -> Result<Vec<(String, String)>, Ec2Error> {
        let mut batches = Vec::from_iter(ids.chunks(PAGE / 2));
        let mut spared = Vec::new();
        while let Some(ids) = batches.pop() {
            match (self.call("TerminateInstances", Parameters::default().list("InstanceId", ids), |_| ()), ids) {
                (Err(Ec2Error::Refused(why)), [id]) => spared.push((id.clone(), why)),
                (Err(Ec2Error::Refused(_)), _) => batches.extend(ids.chunks(ids.len().div_ceil(2))),
                (outcome, _) => outcome?,
            }
        }
        Ok(spared)
    }

    /// The price now of each of the types in each zone that offers it.
    pub fn spot_prices(&self, types: &[String], now: &str) -> Result<Vec<SpotPrice>, Ec2Error> {
        let mut asked = Parameters::default();
        asked.list("InstanceType", types).set("ProductDescription.1", "Linux/UNIX").set("StartTime", now);
        let dated = |item: Node| {
            let price = text(item, "spotPrice").parse::<f64>().ok().filter(|price| (0.0..f64::MAX).contains(price))?;
            let spot =
                SpotPrice { instance_type: text(item, "instanceType"), zone: text(item, "availabilityZone"), price };
            Some((spot, text(item, "timestamp").parse::<jiff::Timestamp>().ok()))
        };
        let mut all = self.pages("DescribeSpotPriceHistory", &asked, |reply| {
            items(reply, "spotPriceHistorySet").filter_map(dated).collect()
        })?;
        all.sort_by_cached_key(|(spot, time)| (spot.instance_type.clone(), spot.zone.clone(), Reverse(*time)));
        all.dedup_by(|(older, _), (latest, _)| {
            older.instance_type == latest.instance_type && older.zone == latest.zone
        });
        Ok(all.into_iter().map(|(spot, _)| spot).collect())
    }

    /// Those with these ids, or else the default subnet of each zone.
    pub fn subnets(&self, ids: &[String]) -> Result<Vec<Subnet>, Ec2Error> {
        let mut asked = Parameters::default();
        if ids.is_empty() {
            asked.set("Filter.1.Name", "default-for-az").set("Filter.1.Value.1", true);
        } else {
            asked.set("Filter.1.Name", "subnet-id").list("Filter.1.Value", ids);
        }
        let subnet = |item: Node| Subnet {
            id: text(item, "subnetId"),
            zone: text(item, "availabilityZone"),
            free_addresses: text(item, "availableIpAddressCount").parse().unwrap_or(0),
            gives_public_addresses: text(item, "mapPublicIpOnLaunch") != "false",
        };
        self.pages("DescribeSubnets", &asked, |reply| items(reply, "subnetSet").map(subnet).collect())
    }

    /// Gives the private key.
    pub fn create_key_pair(&self, name: &str) -> Result<String, Ec2Error> {
        self.call_once("CreateKeyPair", Parameters::default().set("KeyName", name), |reply| text(reply, "keyMaterial"))
    }

    pub fn delete_key_pair(&self, name: &str) -> Result<(), Ec2Error> {
        self.call("DeleteKeyPair", Parameters::default().set("KeyName", name), |_| ())
    }

    /// `address` is an IP address, or the id of its allocation.
    pub fn associate_address(&self, instance: &str, address: &str) -> Result<(), Ec2Error> {
        let name = if address.starts_with("eipalloc-") { "AllocationId" } else { "PublicIp" };
        self.call("AssociateAddress", Parameters::default().set("InstanceId", instance).set(name, address), |_| ())
    }

    pub fn attach_volume(&self, instance: &str, volume: &str, device: &str) -> Result<(), Ec2Error> {
        self.call_once(
            "AttachVolume",
            Parameters::default().set("InstanceId", instance).set("VolumeId", volume).set("Device", device),
            |_| (),
        )
    }

    fn pages<T>(&self, action: &str, asked: &Parameters, read: impl Fn(Node) -> Vec<T>) -> Result<Vec<T>, Ec2Error> {
        let mut all = Vec::new();
        let mut next = String::new();
        for _ in 0..MAX_PAGES {
            let mut parameters = asked.clone();
            let page = |reply: Node| (read(reply), text(reply, "nextToken"));
            parameters.set("MaxResults", PAGE);
            if !next.is_empty() {
                parameters.set("NextToken", &next);
            }
            let some;
            (some, next) = self.call(action, &parameters, page)?;
            all.extend(some);
            if all.len() > PAGE * MAX_PAGES {
                break;
            } else if next.is_empty() {
                return Ok(all);
            }
        }
        Err(Ec2Error::Unsure(format!("the answer to {action} has more than {MAX_PAGES} pages")))
    }
}

fn items<'a, 'i>(node: Node<'a, 'i>, set: &str) -> impl Iterator<Item = Node<'a, 'i>> + use<'a, 'i> {
    child(node, set).into_iter().flat_map(|set| set.children()).filter(Node::is_element)
}

fn instances(reservation: Node) -> impl Iterator<Item = Ec2Instance> {
    items(reservation, "instancesSet").map(|item| {
        let within = |outer, inner| child(item, outer).map(|node| text(node, inner)).unwrap_or_default();
        let tag =
            items(item, "tagSet").find(|tag| text(*tag, "key") == Ec2Client::LAUNCH).map(|tag| text(tag, "value"));
        let names = ["dnsName", "privateDnsName"].map(|name| text(item, name));
        Ec2Instance {
            id: text(item, "instanceId"),
            state: within("instanceState", "name"),
            reason: within("stateReason", "code"),
            host: names.into_iter().find(|name| !name.is_empty()).unwrap_or_default(),
            volumes: items(item, "blockDeviceMapping")
                .filter_map(|disk| Some(text(child(disk, "ebs")?, "volumeId")))
                .collect(),
            launch: (tag.unwrap_or_default(), text(item, "amiLaunchIndex").parse().unwrap_or(0)),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_comes_from_the_endpoint() {
        let urls = ["https://ec2.eu-west-3.amazonaws.com/", "https://ec2.amazonaws.com", "http://127.0.0.1:5000"];
        assert_eq!(urls.map(|url| Ec2Client::new(url, "a", "b").region), ["eu-west-3", "us-east-1", "us-east-1"]);
    }
}
