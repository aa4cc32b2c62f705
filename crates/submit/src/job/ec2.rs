//! The grid universe, in which a job is an EC2 instance.

use eyrie_classad::{path_from_text, text_from_os};

use super::files;
use crate::SubmitError;
use crate::draft::Draft;
use crate::line::{after, is_identifier, list};

const TEXTS: [[&str; 2]; 15] = [
    ["ec2_ami_id", "EC2AmiID"],
    ["ec2_availability_zone", "EC2AvailabilityZone"],
    ["ec2_block_device_mapping", "EC2BlockDeviceMapping"],
    ["ec2_ebs_volumes", "EC2ElasticBlockStorageVolumes"],
    ["ec2_elastic_ip", "EC2ElasticIp"],
    ["ec2_iam_profile_arn", "EC2IamProfileArn"],
    ["ec2_iam_profile_name", "EC2IamProfileName"],
    ["ec2_instance_type", "EC2InstanceType"],
    ["ec2_keypair", "EC2KeyPair"],
    ["ec2_security_groups", "EC2SecurityGroups"],
    ["ec2_security_ids", "EC2SecurityIDs"],
    ["ec2_spot_price", "EC2SpotPrice"],
    ["ec2_user_data", "EC2UserData"],
    ["ec2_vpc_ip", "EC2VpcIp"],
    ["ec2_vpc_subnet", "EC2VpcSubnet"],
];
/// The last is written, and the others are read.
const FILES: [[&str; 2]; 4] = [
    ["ec2_access_key_id", "EC2AccessKeyId"],
    ["ec2_secret_access_key", "EC2SecretAccessKey"],
    ["ec2_user_data_file", "EC2UserDataFile"],
    ["ec2_keypair_file", "EC2KeyPairFile"],
];
const TAG: &str = "ec2_tag_";

pub(super) fn is_tag(name: &str) -> bool {
    after(name, TAG).is_some_and(|tag| is_identifier(tag) && !tag.eq_ignore_ascii_case("names"))
}

/// `tags` are the commands for which [`is_tag`] holds. The executable is only a label.
pub(super) fn read(draft: &mut Draft, tags: &[String]) -> Result<(), SubmitError> {
    for needed in ["grid_resource", "executable", "ec2_ami_id", "ec2_access_key_id", "ec2_secret_access_key"] {
        if draft.find(&[needed])?.is_none() {
            return Err(draft.fault(format_args!("a job of the grid universe needs `{needed} = ...` before `queue`")));
        }
    }
    if let Some(line) = draft.find(&["grid_resource"])? {
        match Vec::from_iter(line.value.split_whitespace())[..] {
            [kind, _] if kind.eq_ignore_ascii_case("ec2") => draft.ad.set("GridResource", line.value.as_str()),
            _ => return Err(line.fault("Eyrie supports only `ec2 URL`")),
        };
    }
    let label = draft.find(&["executable"])?.map(|line| line.value).unwrap_or_default();
    ["Cmd", "CloudLabelName", "EC2TagName"].iter().for_each(|name| _ = draft.ad.set(name, label.as_str()));
    draft.ad.set("TransferExecutable", false).set("Arguments", "").set("ExecutableSize", 0).set("ImageSize", 0);
    for names in TEXTS {
        draft.find(&names)?.map(|line| draft.ad.set(names[1], line.value));
    }
    for names in FILES {
        let Some(line) = draft.find(&names)? else { continue };
        if line.value.eq_ignore_ascii_case("FROM INSTANCE") {
            return Err(line.fault("Eyrie does not ask an instance for its credentials; name a file"));
        } else if names != FILES[3] {
            files::input(draft, &line, &line.value)?;
        }
        draft.ad.set(names[1], text_from_os(&draft.folder.join(path_from_text(&line.value))).into_owned());
    }

    // That list keeps the names' case.
    let spelt = draft.find(&["ec2_tag_names"])?.map(|line| line.value).unwrap_or_default();
    let mut names = Vec::new();
    for command in tags {
        let Some(line) = draft.named(command)? else { continue };
        let name =
            list(&spelt).find(|name| name.eq_ignore_ascii_case(&command[TAG.len()..])).unwrap_or(&command[TAG.len()..]);
        draft.ad.set(&format!("EC2Tag{name}"), line.value);
        names.push(name);
    }
    if !names.is_empty() {
        draft.ad.set("EC2TagNames", names.join(","));
    }
    if let Some(line) = draft.find(&["ec2_parameter_names"])? {
        for name in list(&line.value).map(|name| name.replace('.', "_")) {
            let value = draft.named(&format!("ec2_parameter_{name}"))?.filter(|_| is_identifier(&name));
            let value = value.ok_or_else(|| line.fault(format_args!("there is no ec2_parameter_{name}")))?;
            draft.ad.set(&format!("EC2Param_{name}"), value.value);
        }
        draft.ad.set("EC2ParamNames", Vec::from_iter(list(&line.value)).join(","));
    }
    Ok(())
}
