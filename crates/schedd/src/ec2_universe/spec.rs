//! What a job asks EC2 for, read from its ad. It does no I/O.

use std::path::Path;

use eyrie_classad::Ad;
use eyrie_ec2::is_burstable;
use eyrie_job::attr;

/// Each of these attributes of a job is passed on as it is, in that parameter of `RunInstances`.
const COPIED_PARAMETERS: [(&str, &str); 6] = [
    (attr::EC2_AMI_ID, "ImageId"),
    (attr::EC2_KEY_PAIR, "KeyName"),
    (attr::EC2_VPC_IP, "PrivateIpAddress"),
    (attr::EC2_IAM_PROFILE_ARN, "IamInstanceProfile.Arn"),
    (attr::EC2_IAM_PROFILE_NAME, "IamInstanceProfile.Name"),
    (attr::EC2_SPOT_PRICE, "InstanceMarketOptions.SpotOptions.MaxPrice"),
];
/// The schedd keeps track of instances by these parameters, so a job may not set them.
const RESERVED_PARAMETERS: [&str; 8] = [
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
const CPU_CREDITS: &str = "CreditSpecification.CpuCredits";

/// The instance that a job wants. Jobs with equal specs are launched together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InstanceSpec {
    /// The parameters of `RunInstances` that all the choices share.
    parameters: Vec<(String, String)>,
    pub(super) tags: Vec<(String, String)>,
    /// In the order in which to try them.
    pub(super) choices: Vec<InstanceChoice>,
    /// `standard` or `unlimited`, for those of the types that are burstable.
    cpu_credits: Option<String>,
    pub(super) user_data: String,
    pub(super) user_data_file: Option<String>,
    pub(super) key_pair: Option<NewKeyPair>,
}

/// A type of instance in one location. EC2 has a price and a capacity for each such pair.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InstanceChoice {
    /// If it is empty, the service's default is used.
    pub(super) instance_type: String,
    /// A subnet or a zone, unless the spec's parameters name the only one, or EC2 is to choose.
    pub(super) location: Option<String>,
}

/// A key pair to make for one job.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NewKeyPair {
    pub(super) name: String,
    /// Where the private key goes.
    pub(super) file: String,
}

/// The parameters that decide which capacity a request competes for. A shortage in one pool says nothing of another.
#[derive(Hash, PartialEq, Eq)]
pub(super) struct CapacityPool(Vec<(String, String)>);

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum InstanceSpecError {
    #[error("each subnet has its zone; with a list of either, leave out ec2_availability_zone")]
    SubnetsAndZones,
    #[error("ec2_parameter_names lists {0}, which only the schedd may set; take it out")]
    ReservedParameter(String),
    #[error("its types and places make {MAX_LISTED} pairs or more; name fewer")]
    TooManyChoices,
    #[error("each item of {0} needs a device after a colon, as in vol-1:/dev/sdf")]
    NoDevice(&'static str),
}

impl InstanceSpec {
    /// `key_pair_name` is used if the job asks for a key pair of its own.
    pub(super) fn of(job: &Ad, key_pair_name: String) -> Result<Self, InstanceSpecError> {
        let mut parameters = Vec::new();
        let mut set = |name: &str, value: &str| parameters.push((name.to_owned(), value.to_owned()));
        for (attribute, name) in COPIED_PARAMETERS {
            if let Some(value) = job.string(attribute) {
                set(name, &value);
            }
        }

        let subnets = list(job, attr::EC2_VPC_SUBNET);
        let zones = list(job, attr::EC2_AVAILABILITY_ZONE);
        if zones.len() > 1 && !subnets.is_empty() || subnets.len() > 1 && !zones.is_empty() {
            return Err(InstanceSpecError::SubnetsAndZones);
        }
        let mut locations = Vec::new();
        for (name, values) in [(SUBNET, subnets), (ZONE, zones)] {
            match &values[..] {
                [only] => set(name, only),
                _ => locations.extend(values),
            }
        }

        if job.string(attr::EC2_SPOT_PRICE).is_some() {
            set("InstanceMarketOptions.MarketType", "spot");
        } else {
            set("InstanceInitiatedShutdownBehavior", "terminate");
        }
        for (attribute, name) in
            [(attr::EC2_SECURITY_GROUPS, "SecurityGroup"), (attr::EC2_SECURITY_IDS, "SecurityGroupId")]
        {
            for (number, value) in (1..).zip(list(job, attribute)) {
                set(&format!("{name}.{number}"), &value);
            }
        }
        for (number, (source, device)) in (1..).zip(device_pairs(job, attr::EC2_BLOCK_DEVICE_MAPPING)?) {
            set(&format!("BlockDeviceMapping.{number}.VirtualName"), &source);
            set(&format!("BlockDeviceMapping.{number}.DeviceName"), &device);
        }
        // Volumes are attached once the instance runs, but a bad list is refused before it is paid for.
        device_pairs(job, attr::EC2_ELASTIC_BLOCK_STORAGE_VOLUMES)?;

        for name in list(job, attr::EC2_PARAM_NAMES) {
            let first_part = name.split('.').next().unwrap_or_default();
            if RESERVED_PARAMETERS.iter().any(|reserved| reserved.eq_ignore_ascii_case(first_part)) {
                return Err(InstanceSpecError::ReservedParameter(name));
            }
            if let Some(value) = job.string(&format!("EC2Param_{}", name.replace('.', "_"))) {
                set(&name, &value);
            }
        }
        let mut key_pair = None;
        if job.string(attr::EC2_KEY_PAIR).is_none()
            && let Some(file) = absolute_path(job, attr::EC2_KEY_PAIR_FILE)
        {
            set("KeyName", &key_pair_name);
            key_pair = Some(NewKeyPair { name: key_pair_name, file });
        }

        Ok(Self {
            parameters,
            tags: tags(job),
            choices: choices(list(job, attr::EC2_INSTANCE_TYPE), &locations)?,
            cpu_credits: job.string(attr::EYRIE_CPU_CREDITS).map(String::from),
            user_data: job.string(attr::EC2_USER_DATA).unwrap_or_default().into(),
            user_data_file: absolute_path(job, attr::EC2_USER_DATA_FILE),
            key_pair,
        })
    }

    /// The parameters of `RunInstances` for one choice, but for the user data.
    pub(super) fn parameters_for(&self, choice: &InstanceChoice) -> Vec<(String, String)> {
        let mut parameters = self.parameters.clone();
        if let Some(location) = &choice.location {
            let kind = if location.starts_with("subnet-") { SUBNET } else { ZONE };
            parameters.retain(|(name, _)| name != kind && name != ZONE);
            parameters.push((kind.into(), location.clone()));
        }
        if let Some(credits) = &self.cpu_credits
            && is_burstable(&choice.instance_type)
            && parameters.iter().all(|(name, _)| name != CPU_CREDITS)
        {
            parameters.push((CPU_CREDITS.into(), credits.clone()));
        }
        if !choice.instance_type.is_empty() {
            parameters.push(("InstanceType".into(), choice.instance_type.clone()));
        }
        parameters
    }

    pub(super) fn capacity_pool(&self, choice: &InstanceChoice) -> CapacityPool {
        let prefixes = ["InstanceType", "InstanceMarketOptions", "Placement", "PrivateIpAddress", SUBNET];
        let mut parameters = self.parameters_for(choice);
        parameters.retain(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        CapacityPool(parameters)
    }
}

/// The path that the attribute names, taken from the job's initial directory.
pub(super) fn absolute_path(job: &Ad, attribute: &str) -> Option<String> {
    let iwd = Path::new("/").join(&*job.string(attr::IWD).unwrap_or_default());
    Some(iwd.join(&*job.string(attribute)?).display().to_string())
}

/// Reads a list of `source:device`.
pub(super) fn device_pairs(job: &Ad, attribute: &'static str) -> Result<Vec<(String, String)>, InstanceSpecError> {
    let split = |item: String| item.split_once(':').map(|(source, device)| (source.into(), device.into()));
    list(job, attribute).into_iter().map(|item| split(item).ok_or(InstanceSpecError::NoDevice(attribute))).collect()
}

/// The tags whose names start with `Eyrie` are the schedd's own.
fn tags(job: &Ad) -> Vec<(String, String)> {
    let mut names = list(job, attr::EC2_TAG_NAMES);
    names.retain(|name| !name.eq_ignore_ascii_case("Name") && !name.starts_with("Eyrie"));
    names.push("Name".into());
    let with_value = |name: String| job.string(&format!("EC2Tag{name}")).map(|value| (name, value.into()));
    names.into_iter().filter_map(with_value).collect()
}

/// `TYPE@LOCATION` stands for itself, and a bare type for that type in each of `locations`.
fn choices(mut types: Vec<String>, locations: &[String]) -> Result<Vec<InstanceChoice>, InstanceSpecError> {
    if types.is_empty() {
        types.push(String::new());
    }
    let choice = |instance_type: &str, location: Option<&str>| InstanceChoice {
        instance_type: instance_type.into(),
        location: location.map(String::from),
    };
    let mut choices = Vec::new();
    for listed in &types {
        match listed.split_once('@') {
            Some((instance_type, location)) => choices.push(choice(instance_type, Some(location))),
            None if locations.is_empty() => choices.push(choice(listed, None)),
            None => choices.extend(locations.iter().map(|location| choice(listed, Some(location)))),
        }
        if choices.len() >= MAX_LISTED {
            return Err(InstanceSpecError::TooManyChoices);
        }
    }
    Ok(choices)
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
    fn each_type_is_tried_in_each_location_and_only_a_burstable_one_gets_the_credit_option() {
        let tried = |job| {
            let spec = InstanceSpec::of(&ad(job), "key".into())?;
            let values = |choice| {
                let all = spec.parameters_for(choice).into_iter().filter(|(_, value)| value != "terminate");
                Vec::from_iter(all.map(|(name, value)| format!("{name}={value}"))).join(" ")
            };
            Ok::<_, InstanceSpecError>(Vec::from_iter(spec.choices.iter().map(values)))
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
        let spec = |job| InstanceSpec::of(&ad(job), "key".into());
        assert!(
            spec(r#"EC2ParamNames = "Monitoring.Enabled, maxcount""#)
                .is_err_and(|why| why == InstanceSpecError::ReservedParameter("maxcount".into()))
        );
        let tagged = spec(r#"EC2TagNames = "EyrieFleet, Team"; EC2TagEyrieFleet = "x"; EC2TagTeam = "y""#);
        assert_eq!(tagged.unwrap().tags, [("Team".into(), "y".into())]);
    }
}
