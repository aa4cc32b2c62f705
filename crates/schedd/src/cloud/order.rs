//! What a job asks EC2 for. No I/O.

use std::path::Path;

use eyrie_classad::Ad;
use eyrie_ec2::is_burstable;
use eyrie_job::attr;

/// A job's attribute, and the parameter of `RunInstances` that gets it.
const PLAIN: [(&str, &str); 6] = [
    (attr::EC2_AMI_ID, "ImageId"),
    (attr::EC2_KEY_PAIR, "KeyName"),
    (attr::EC2_VPC_IP, "PrivateIpAddress"),
    (attr::EC2_IAM_PROFILE_ARN, "IamInstanceProfile.Arn"),
    (attr::EC2_IAM_PROFILE_NAME, "IamInstanceProfile.Name"),
    (attr::EC2_SPOT_PRICE, "InstanceMarketOptions.SpotOptions.MaxPrice"),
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
const MAX_LISTED: usize = 1000;
const SUBNET: &str = "SubnetId";
const ZONE: &str = "Placement.AvailabilityZone";
const CREDITS: &str = "CreditSpecification.CpuCredits";
/// When an annex ends.
pub(super) const LEASE_END: &str = "EyrieLeaseEnd";

/// A type of instance in one place. Prices and capacity are for each such pair.
#[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Placement {
    /// If it is empty, the service's default.
    pub(super) kind: String,
    /// A subnet or a zone, unless the order's parameters name the only one, or EC2 is to choose.
    pub(super) place: Option<String>,
}

/// Jobs with equal orders are launched together.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Order {
    pub(super) parameters: Vec<(String, String)>,
    pub(super) tags: Vec<(String, String)>,
    /// In the order in which to try them.
    pub(super) placements: Vec<Placement>,
    /// `standard` or `unlimited`, for those of the types that are burstable.
    cpu_credits: Option<String>,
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
        let subnets = list(job, attr::EC2_VPC_SUBNET);
        let zones = list(job, attr::EC2_AVAILABILITY_ZONE);
        if zones.len() > 1 && !subnets.is_empty() || subnets.len() > 1 && !zones.is_empty() {
            return Err("each subnet has its zone; with a list of either, leave out ec2_availability_zone".into());
        }
        let mut places = Vec::new();
        for (name, values) in [(SUBNET, subnets), (ZONE, zones)] {
            match &values[..] {
                [only] => set(name, only),
                _ => places.extend(values),
            }
        }
        if job.string(attr::EC2_SPOT_PRICE).is_some() {
            set("InstanceMarketOptions.MarketType", "spot");
        } else {
            set("InstanceInitiatedShutdownBehavior", "terminate");
        }
        for (attribute, name) in
            [(attr::EC2_SECURITY_GROUPS, "SecurityGroup"), (attr::EC2_SECURITY_I_DS, "SecurityGroupId")]
        {
            (1..).zip(list(job, attribute)).for_each(|(number, value)| set(&format!("{name}.{number}"), &value));
        }
        for (number, (source, device)) in (1..).zip(pairs(job, attr::EC2_BLOCK_DEVICE_MAPPING)?) {
            set(&format!("BlockDeviceMapping.{number}.VirtualName"), &source);
            set(&format!("BlockDeviceMapping.{number}.DeviceName"), &device);
        }
        pairs(job, VOLUMES)?;
        for name in list(job, attr::EC2_PARAM_NAMES) {
            if RESERVED.iter().any(|start| name.split('.').next().is_some_and(|it| it.eq_ignore_ascii_case(start))) {
                return Err(format!("ec2_parameter_names lists {name}, which only the schedd may set; take it out"));
            }
            job.string(&format!("EC2Param_{}", name.replace('.', "_"))).inspect(|value| set(&name, value));
        }
        let key_file = path(job, attr::EC2_KEY_PAIR_FILE).filter(|_| job.string(attr::EC2_KEY_PAIR).is_none());
        key_file.iter().for_each(|_| set("KeyName", &key_name));

        let mut names = list(job, attr::EC2_TAG_NAMES);
        names.retain(|name| !name.eq_ignore_ascii_case("Name") && !name.starts_with("Eyrie"));
        let tag = |name: String| job.string(&format!("EC2Tag{name}")).map(|value| (name, value.into()));
        Ok(Self {
            parameters,
            tags: names.into_iter().chain(["Name".into()]).filter_map(tag).collect(),
            placements: placements(list(job, attr::EC2_INSTANCE_TYPE), &places)?,
            cpu_credits: job.string(attr::EYRIE_CPU_CREDITS).map(String::from),
            user_data: job.string(attr::EC2_USER_DATA).unwrap_or_default().into(),
            user_data_file: path(job, attr::EC2_USER_DATA_FILE),
            key_pair: key_file.map(|file| (key_name, file)),
        })
    }

    /// The parameters of `RunInstances` for one placement, but for the user data.
    pub(super) fn parameters_for(&self, Placement { kind, place }: &Placement) -> Vec<(String, String)> {
        let mut all = self.parameters.clone();
        if let Some(place) = place {
            let name = if place.starts_with("subnet-") { SUBNET } else { ZONE };
            all.retain(|(own, _)| own != name && own != ZONE);
            all.push((name.into(), place.clone()));
        }
        if is_burstable(kind) && all.iter().all(|(name, _)| name != CREDITS) {
            all.extend(self.cpu_credits.clone().map(|credits| (CREDITS.into(), credits)));
        }
        all.extend((!kind.is_empty()).then(|| ("InstanceType".into(), kind.clone())));
        all
    }

    /// Requests that differ in this do not compete for the same capacity, so one's refusal says nothing of the other.
    pub(super) fn market(&self, placement: &Placement) -> Vec<(String, String)> {
        let mut all = self.parameters_for(placement);
        let counts = ["InstanceType", "InstanceMarketOptions", "Placement", "PrivateIpAddress", SUBNET];
        all.retain(|(name, _)| counts.iter().any(|start| name.starts_with(start)));
        all
    }
}

/// `TYPE@PLACE` stands for itself, and a bare type for each of `places`.
fn placements(mut kinds: Vec<String>, places: &[String]) -> Result<Vec<Placement>, String> {
    if kinds.is_empty() {
        kinds.push(String::new());
    }
    let mut all = Vec::new();
    for kind in kinds {
        match kind.split_once('@') {
            Some((kind, place)) => all.push(Placement { kind: kind.into(), place: Some(place.into()) }),
            None if places.is_empty() => all.push(Placement { kind, place: None }),
            None => all.extend(places.iter().map(|place| Placement { kind: kind.clone(), place: Some(place.clone()) })),
        }
        if all.len() >= MAX_LISTED {
            return Err(format!("its types and places make {MAX_LISTED} pairs or more; name fewer"));
        }
    }
    Ok(all)
}

pub(super) const VOLUMES: &str = attr::EC2_ELASTIC_BLOCK_STORAGE_VOLUMES;

pub(super) fn path(job: &Ad, attribute: &str) -> Option<String> {
    Some(
        Path::new("/")
            .join(&*job.string(attr::IWD).unwrap_or_default())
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
    fn each_type_is_tried_in_each_place_and_only_a_burstable_one_gets_the_credit_option() {
        let tried = |job| {
            let order = Order::of(&ad(job), "key".into())?;
            let values = |placement| {
                let all = order.parameters_for(placement).into_iter().filter(|(_, value)| value != "terminate");
                Vec::from_iter(all.map(|(name, value)| format!("{name}={value}"))).join(" ")
            };
            Ok::<_, String>(Vec::from_iter(order.placements.iter().map(values)))
        };
        assert_eq!(
            tried(
                r#"EC2InstanceType = "t3.nano@subnet-b, trn1.2xlarge"; EC2VpcSubnet = "subnet-a,subnet-b";
                EyrieCpuCredits = "standard""#
            )
            .unwrap(),
            [
                "SubnetId=subnet-b CreditSpecification.CpuCredits=standard InstanceType=t3.nano",
                "SubnetId=subnet-a InstanceType=trn1.2xlarge",
                "SubnetId=subnet-b InstanceType=trn1.2xlarge"
            ]
        );
        assert_eq!(
            tried(r#"EC2VpcSubnet = "s"; EC2AvailabilityZone = "z""#).unwrap(),
            [format!("SubnetId=s {ZONE}=z")]
        );
        assert_eq!(tried(r#"EC2AvailabilityZone = "y z""#).unwrap(), [format!("{ZONE}=y"), format!("{ZONE}=z")]);
        assert!(tried(r#"EC2VpcSubnet = "s"; EC2AvailabilityZone = "y z""#).is_err());
    }

    #[test]
    fn a_job_cannot_set_what_keeps_count_of_instances() {
        let order = |job| Order::of(&ad(job), "key".into());
        assert!(order(r#"EC2ParamNames = "Monitoring.Enabled, maxcount""#).is_err_and(|why| why.contains("maxcount")));
        let tagged = order(r#"EC2TagNames = "EyrieFleet, Team"; EC2TagEyrieFleet = "x"; EC2TagTeam = "y""#);
        assert_eq!(tagged.unwrap().tags, [("Team".into(), "y".into())]);
    }
}
