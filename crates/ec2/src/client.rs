//! The calls of the EC2 API, one method for each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use roxmltree::Node;

use crate::error::Ec2Error;
use crate::model::{Ec2Instance, InstanceRequest, SpotPrice, Subnet};
use crate::reply::{child, items, text};
use crate::request::{Ec2Endpoint, Ec2Parameters};

// The API's own limits for one request.
const PAGE_SIZE: usize = 1000;
const MAX_FILTER_VALUES: usize = 200;
/// An endpoint cannot keep a listing going for ever.
const MAX_PAGES: usize = 2000;
/// The tag that has the token of an instance's launch. Not every service shows a client token.
const LAUNCH_TAG: &str = "EyrieLaunch";

/// One account at one endpoint. It holds a secret, so it cannot be printed.
pub struct Ec2Client {
    endpoint: Ec2Endpoint,
}

impl Ec2Client {
    /// The region is that in a host name of the form `ec2.REGION.…`, and otherwise `us-east-1`.
    pub fn new(url: &str, access_key_id: &str, secret_access_key: &str) -> Self {
        Self { endpoint: Ec2Endpoint::new(url, access_key_id, secret_access_key) }
    }

    /// `RunInstances`. After [`Ec2Error::Unsure`], look for the instances before sending it again.
    pub fn launch(&self, launch: InstanceRequest) -> Result<Vec<Ec2Instance>, Ec2Error> {
        let InstanceRequest { token, count, mut tags, parameters } = launch;
        let mut all = Ec2Parameters(parameters);
        all.set("ClientToken", &token).set("MinCount", 1).set("MaxCount", count);
        all.set("TagSpecification.1.ResourceType", "instance");
        tags.push((LAUNCH_TAG.into(), token.clone()));
        for (number, (key, value)) in (1..).zip(tags) {
            all.set(&format!("TagSpecification.1.Tag.{number}.Key"), key);
            all.set(&format!("TagSpecification.1.Tag.{number}.Value"), value);
        }
        let with_token = |instance: Ec2Instance| Ec2Instance { launch_token: token.clone(), ..instance };
        self.endpoint.call_once("RunInstances", &all, |reply| read_instances(reply).map(with_token).collect())
    }

    /// The instances that have any of the values for a filter, such as `instance-id` or `tag:Name`.
    pub fn instances(&self, filter: &str, values: &[String]) -> Result<Vec<Ec2Instance>, Ec2Error> {
        let mut all = Vec::new();
        for values in values.chunks(MAX_FILTER_VALUES) {
            let reservations = |reply: Node| Vec::from_iter(items(reply, "reservationSet").flat_map(read_instances));
            all.extend(self.pages(
                "DescribeInstances",
                Ec2Parameters::default().set("Filter.1.Name", filter).list("Filter.1.Value", values),
                reservations,
            )?);
        }
        Ok(all)
    }

    /// Gives the instances that EC2 refuses to terminate, each with its reason. One such fails the whole request, so a
    /// request that is refused is halved until the others have gone.
    pub fn terminate(&self, ids: &[String]) -> Result<BTreeMap<String, String>, Ec2Error> {
        let mut batches = Vec::from_iter(ids.chunks(PAGE_SIZE / 2));
        let mut refused = BTreeMap::new();
        while let Some(ids) = batches.pop() {
            match (
                self.endpoint.call("TerminateInstances", Ec2Parameters::default().list("InstanceId", ids), |_| ()),
                ids,
            ) {
                (Err(Ec2Error::Refused(why)), [id]) => {
                    refused.insert(id.clone(), why);
                }
                (Err(Ec2Error::Refused(_)), _) => batches.extend(ids.chunks(ids.len().div_ceil(2))),
                (outcome, _) => outcome?,
            }
        }
        Ok(refused)
    }

    /// The price now of each of the types in each zone that offers it.
    pub fn spot_prices(&self, types: &[String], now: &str) -> Result<Vec<SpotPrice>, Ec2Error> {
        let mut parameters = Ec2Parameters::default();
        parameters.list("InstanceType", types).set("ProductDescription.1", "Linux/UNIX").set("StartTime", now);
        let dated = |item: Node| {
            let price = text(item, "spotPrice").parse::<f64>().ok().filter(|price| (0.0..f64::MAX).contains(price))?;
            let spot =
                SpotPrice { instance_type: text(item, "instanceType"), zone: text(item, "availabilityZone"), price };
            Some((spot, text(item, "timestamp").parse::<jiff::Timestamp>().ok()))
        };
        let mut all = self.pages("DescribeSpotPriceHistory", &parameters, |reply| {
            items(reply, "spotPriceHistorySet").filter_map(dated).collect()
        })?;
        all.sort_by_cached_key(|(spot, time)| (spot.instance_type.clone(), spot.zone.clone(), Reverse(*time)));
        all.dedup_by(|(older, _), (latest, _)| {
            older.instance_type == latest.instance_type && older.zone == latest.zone
        });
        Ok(all.into_iter().map(|(spot, _)| spot).collect())
    }

    /// The subnets with these ids, or else the default subnet of each zone.
    pub fn subnets(&self, ids: &[String]) -> Result<Vec<Subnet>, Ec2Error> {
        let mut parameters = Ec2Parameters::default();
        if ids.is_empty() {
            parameters.set("Filter.1.Name", "default-for-az").set("Filter.1.Value.1", true);
        } else {
            parameters.set("Filter.1.Name", "subnet-id").list("Filter.1.Value", ids);
        }
        let subnet = |item: Node| Subnet {
            id: text(item, "subnetId"),
            zone: text(item, "availabilityZone"),
            free_addresses: text(item, "availableIpAddressCount").parse().unwrap_or(0),
            gives_public_addresses: text(item, "mapPublicIpOnLaunch") != "false",
        };
        self.pages("DescribeSubnets", &parameters, |reply| items(reply, "subnetSet").map(subnet).collect())
    }

    /// Gives the private key.
    pub fn create_key_pair(&self, name: &str) -> Result<String, Ec2Error> {
        self.endpoint.call_once("CreateKeyPair", Ec2Parameters::default().set("KeyName", name), |reply| {
            text(reply, "keyMaterial")
        })
    }

    pub fn delete_key_pair(&self, name: &str) -> Result<(), Ec2Error> {
        self.endpoint.call("DeleteKeyPair", Ec2Parameters::default().set("KeyName", name), |_| ())
    }

    /// `address` is an IP address, or the id of its allocation.
    pub fn associate_address(&self, instance: &str, address: &str) -> Result<(), Ec2Error> {
        let name = if address.starts_with("eipalloc-") { "AllocationId" } else { "PublicIp" };
        self.endpoint.call(
            "AssociateAddress",
            Ec2Parameters::default().set("InstanceId", instance).set(name, address),
            |_| (),
        )
    }

    pub fn attach_volume(&self, instance: &str, volume: &str, device: &str) -> Result<(), Ec2Error> {
        self.endpoint.call_once(
            "AttachVolume",
            Ec2Parameters::default().set("InstanceId", instance).set("VolumeId", volume).set("Device", device),
            |_| (),
        )
    }

    /// Makes the call again for as long as the reply says that there is more.
    fn pages<T>(
        &self,
        action: &str,
        parameters: &Ec2Parameters,
        read: impl Fn(Node) -> Vec<T>,
    ) -> Result<Vec<T>, Ec2Error> {
        let mut all = Vec::new();
        let mut next = String::new();
        for _ in 0..MAX_PAGES {
            let mut parameters = parameters.clone();
            let page = |reply: Node| (read(reply), text(reply, "nextToken"));
            parameters.set("MaxResults", PAGE_SIZE);
            if !next.is_empty() {
                parameters.set("NextToken", &next);
            }
            let (found, next_token) = self.endpoint.call(action, &parameters, page)?;
            all.extend(found);
            next = next_token;
            if all.len() > PAGE_SIZE * MAX_PAGES {
                break;
            } else if next.is_empty() {
                return Ok(all);
            }
        }
        Err(Ec2Error::Unsure(format!("the answer to {action} has more than {MAX_PAGES} pages")))
    }
}

fn read_instances(reservation: Node) -> impl Iterator<Item = Ec2Instance> {
    items(reservation, "instancesSet").map(|item| {
        let within = |outer, inner| child(item, outer).map(|node| text(node, inner)).unwrap_or_default();
        let tag = items(item, "tagSet").find(|tag| text(*tag, "key") == LAUNCH_TAG).map(|tag| text(tag, "value"));
        let names = ["dnsName", "privateDnsName"].map(|name| text(item, name));
        Ec2Instance {
            id: text(item, "instanceId"),
            state: within("instanceState", "name"),
            reason: within("stateReason", "code"),
            host: names.into_iter().find(|name| !name.is_empty()).unwrap_or_default(),
            volumes: items(item, "blockDeviceMapping")
                .filter_map(|disk| Some(text(child(disk, "ebs")?, "volumeId")))
                .collect(),
            launch_token: tag.unwrap_or_default(),
            launch_index: text(item, "amiLaunchIndex").parse().unwrap_or(0),
        }
    })
}
