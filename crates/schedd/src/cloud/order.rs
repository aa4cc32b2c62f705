//! What a job asks EC2 for. No I/O.

use std::path::Path;

use eyrie_classad::Ad;

/// A job's attribute, and the parameter of `RunInstances` that gets it.
const PLAIN: [(&str, &str); 8] = [
    ("EC2AmiID", "ImageId"),
    ("EC2KeyPair", "KeyName"),
    ("EC2VpcSubnet", "SubnetId"),
    ("EC2VpcIp", "PrivateIpAddress"),
    ("EC2AvailabilityZone", "Placement.AvailabilityZone"),
    ("EC2IamProfileArn", "IamInstanceProfile.Arn"),
    ("EC2IamProfileName", "IamInstanceProfile.Name"),
    ("EC2SpotPrice", "InstanceMarketOptions.SpotOptions.MaxPrice"),
];
/// These keep the instances in hand, so a job may not set them.
const RESERVED: [&str; 8] = [
    "Action",
    "Version",
    "ClientToken",
    "MinCount",
    "MaxCount",
    "TagSpecification",
    "InstanceMarketOptions",
    "DisableApiTermination",
];
const MAX_LISTED: usize = 200;

/// Jobs with equal orders are launched together.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Order {
    pub(super) parameters: Vec<(String, String)>,
    pub(super) tags: Vec<(String, String)>,
    /// The types of instance, in the order in which to try them. One that is empty is the service's default.
    pub(super) kinds: Vec<String>,
    pub(super) user_data: String,
    pub(super) user_data_file: Option<String>,
    /// A key pair to make, and the file for it.
    pub(super) key_pair: Option<(String, String)>,
}

impl Order {
    /// `key_name` is for a key pair that is made for this job.
    pub(super) fn of(job: &Ad, key_name: String) -> Result<Self, String> {
        let mut parameters = Vec::new();
        let mut set = |name: &str, value: &str| parameters.push((name.to_owned(), value.to_owned()));
        PLAIN.iter().for_each(|(attribute, name)| job.string(attribute).iter().for_each(|value| set(name, value)));
        if job.string("EC2SpotPrice").is_some() {
            set("InstanceMarketOptions.MarketType", "spot");
        } else {
            set("InstanceInitiatedShutdownBehavior", "terminate");
        }
        for (attribute, name) in [("EC2SecurityGroups", "SecurityGroup"), ("EC2SecurityIDs", "SecurityGroupId")] {
            (1..).zip(list(job, attribute)).for_each(|(number, value)| set(&format!("{name}.{number}"), &value));
        }
        for (number, (source, device)) in (1..).zip(pairs(job, "EC2BlockDeviceMapping")?) {
            set(&format!("BlockDeviceMapping.{number}.VirtualName"), &source);
            set(&format!("BlockDeviceMapping.{number}.DeviceName"), &device);
        }
        pairs(job, VOLUMES)?;
        for name in list(job, "EC2ParamNames") {
            if RESERVED.iter().any(|start| name.split('.').next().is_some_and(|it| it.eq_ignore_ascii_case(start))) {
                return Err(format!("ec2_parameter_names lists {name}, which only the schedd may set; take it out"));
            }
            job.string(&format!("EC2Param_{}", name.replace('.', "_"))).inspect(|value| set(&name, value));
        }
        let key_file = path(job, "EC2KeyPairFile").filter(|_| job.string("EC2KeyPair").is_none());
        key_file.iter().for_each(|_| set("KeyName", &key_name));

        let mut names = list(job, "EC2TagNames");
        names.retain(|name| !name.eq_ignore_ascii_case("Name") && !name.starts_with("Eyrie"));
        let tag = |name: String| job.string(&format!("EC2Tag{name}")).map(|value| (name, value.into()));
        Ok(Self {
            parameters,
            tags: names.into_iter().chain(["Name".into()]).filter_map(tag).collect(),
            kinds: Some(list(job, "EC2InstanceType")).filter(|kinds| !kinds.is_empty()).unwrap_or(vec![String::new()]),
            user_data: job.string("EC2UserData").unwrap_or_default().into(),
            user_data_file: path(job, "EC2UserDataFile"),
            key_pair: key_file.map(|file| (key_name, file)),
        })
    }
}

pub(super) const VOLUMES: &str = "EC2ElasticBlockStorageVolumes";

pub(super) fn path(job: &Ad, attribute: &str) -> Option<String> {
    Some(
        Path::new("/")
            .join(&*job.string("Iwd").unwrap_or_default())
            .join(&*job.string(attribute)?)
            .display()
            .to_string(),
    )
}

pub(super) fn pairs(job: &Ad, attribute: &str) -> Result<Vec<(String, String)>, String> {
    let pair = |item: String| item.split_once(':').map(|(source, device)| (source.into(), device.into()));
    let pairs: Option<_> = list(job, attribute).into_iter().map(pair).collect();
    pairs.ok_or_else(|| format!("each item of {attribute} needs a device after a colon, as in vol-1:/dev/sdf"))
}

fn list(job: &Ad, attribute: &str) -> Vec<String> {
    let text = job.string(attribute).unwrap_or_default();
    text.split([',', ' ']).filter(|item| !item.is_empty()).take(MAX_LISTED).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_job_cannot_set_what_keeps_count_of_instances() {
        let order = |job| Order::of(&ad(job), "key".into());
        assert!(order(r#"EC2ParamNames = "Monitoring.Enabled, maxcount""#).is_err_and(|why| why.contains("maxcount")));
        let tagged = order(r#"EC2TagNames = "EyrieFleet, Team"; EC2TagEyrieFleet = "x"; EC2TagTeam = "y""#);
        assert_eq!(tagged.unwrap().tags, [("Team".into(), "y".into())]);
    }
}
