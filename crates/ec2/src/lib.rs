//! The few calls of the EC2 API that start, list and end instances. They block.

mod call;

use aws_credential_types::Credentials;
pub use call::Error;
use call::{Parameters, child, text};
use roxmltree::Node;
use ureq::Agent;

/// The API's own limits for one request.
const PAGE: usize = 1000;
const FILTER_VALUES: usize = 200;
const MAX_PAGES: usize = 2000;

/// One account at one endpoint. It holds a secret, so it cannot be printed.
pub struct Cloud {
    agent: Agent,
    url: String,
    region: String,
    credentials: Credentials,
}

pub struct Launch {
    /// The same token with the same parameters gives the same instances, however often it is sent.
    pub token: String,
    /// It may get fewer.
    pub count: usize,
    pub tags: Vec<(String, String)>,
    /// Those of `RunInstances`.
    pub parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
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

impl Cloud {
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

    /// After [`Error::Unsure`], look for the instances before sending it again.
    pub fn launch(&self, launch: Launch) -> Result<Vec<Instance>, Error> {
        let Launch { token, count, mut tags, parameters } = launch;
        let mut all = Parameters(parameters);
        all.set("ClientToken", &token).set("MinCount", 1).set("MaxCount", count);
        all.set("TagSpecification.1.ResourceType", "instance");
        tags.push((Self::LAUNCH.into(), token.clone()));
        for (number, (key, value)) in (1..).zip(tags) {
            all.set(&format!("TagSpecification.1.Tag.{number}.Key"), key);
            all.set(&format!("TagSpecification.1.Tag.{number}.Value"), value);
        }
        let own = |instance: Instance| Instance { launch: (token.clone(), instance.launch.1), ..instance };
        self.call_once("RunInstances", &all, |reply| instances(reply).map(own).collect())
    }

    /// The instances that have any of the values for a filter, such as `instance-id` or `tag:Name`.
    pub fn instances(&self, filter: &str, values: &[String]) -> Result<Vec<Instance>, Error> {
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
    pub fn terminate(&self, ids: &[String]) -> Result<Vec<(String, String)>, Error> {
        let (mut batches, mut spared) = (Vec::from_iter(ids.chunks(PAGE / 2)), Vec::new());
        while let Some(ids) = batches.pop() {
            match (self.call("TerminateInstances", Parameters::default().list("InstanceId", ids), |_| ()), ids) {
                (Err(Error::Refused(why)), [id]) => spared.push((id.clone(), why)),
                (Err(Error::Refused(_)), _) => batches.extend(ids.chunks(ids.len().div_ceil(2))),
                (outcome, _) => outcome?,
            }
        }
        Ok(spared)
    }

    /// For each of the types that is on offer, its lowest price now, in dollars an hour.
    pub fn spot_prices(&self, types: &[String], now: &str) -> Result<Vec<(String, f64)>, Error> {
        let mut asked = Parameters::default();
        asked.list("InstanceType", types).set("ProductDescription.1", "Linux/UNIX").set("StartTime", now);
        let price = |item: Node| Some((text(item, "instanceType"), text(item, "spotPrice").parse::<f64>().ok()?));
        let mut all = self.pages("DescribeSpotPriceHistory", &asked, |reply| {
            items(reply, "spotPriceHistorySet").filter_map(price).collect()
        })?;
        all.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        all.dedup_by(|later, first| later.0 == first.0);
        Ok(all)
    }

    /// Gives the private key.
    pub fn create_key_pair(&self, name: &str) -> Result<String, Error> {
        self.call_once("CreateKeyPair", Parameters::default().set("KeyName", name), |reply| text(reply, "keyMaterial"))
    }

    pub fn delete_key_pair(&self, name: &str) -> Result<(), Error> {
        self.call("DeleteKeyPair", Parameters::default().set("KeyName", name), |_| ())
    }

    /// `address` is an IP address, or the id of its allocation.
    pub fn associate_address(&self, instance: &str, address: &str) -> Result<(), Error> {
        let name = if address.starts_with("eipalloc-") { "AllocationId" } else { "PublicIp" };
        self.call("AssociateAddress", Parameters::default().set("InstanceId", instance).set(name, address), |_| ())
    }

    pub fn attach_volume(&self, instance: &str, volume: &str, device: &str) -> Result<(), Error> {
        self.call_once(
            "AttachVolume",
            Parameters::default().set("InstanceId", instance).set("VolumeId", volume).set("Device", device),
            |_| (),
        )
    }

    fn pages<T>(&self, action: &str, asked: &Parameters, read: impl Fn(Node) -> Vec<T>) -> Result<Vec<T>, Error> {
        let (mut all, mut next) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let (mut parameters, page) = (asked.clone(), |reply: Node| (read(reply), text(reply, "nextToken")));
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
        Err(Error::Unsure(format!("the answer to {action} has more than {MAX_PAGES} pages")))
    }
}

fn items<'a, 'i>(node: Node<'a, 'i>, set: &str) -> impl Iterator<Item = Node<'a, 'i>> + use<'a, 'i> {
    child(node, set).into_iter().flat_map(|set| set.children()).filter(Node::is_element)
}

fn instances(reservation: Node) -> impl Iterator<Item = Instance> {
    items(reservation, "instancesSet").map(|item| {
        let within = |outer, inner| child(item, outer).map(|node| text(node, inner)).unwrap_or_default();
        let tag = items(item, "tagSet").find(|tag| text(*tag, "key") == Cloud::LAUNCH).map(|tag| text(tag, "value"));
        let names = ["dnsName", "privateDnsName"].map(|name| text(item, name));
        Instance {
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
        assert_eq!(urls.map(|url| Cloud::new(url, "a", "b").region), ["eu-west-3", "us-east-1", "us-east-1"]);
    }
}
