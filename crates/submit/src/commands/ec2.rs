//! The grid universe, in which a job is an EC2 instance.

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_job::attr;

use super::files;
use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::{is_identifier, list, strip_prefix_any_case};

const TEXTS: [[&str; 2]; 15] = [
    ["ec2_ami_id", attr::EC2_AMI_ID],
    ["ec2_availability_zone", attr::EC2_AVAILABILITY_ZONE],
    ["ec2_block_device_mapping", attr::EC2_BLOCK_DEVICE_MAPPING],
    ["ec2_ebs_volumes", attr::EC2_ELASTIC_BLOCK_STORAGE_VOLUMES],
    ["ec2_elastic_ip", attr::EC2_ELASTIC_IP],
    ["ec2_iam_profile_arn", attr::EC2_IAM_PROFILE_ARN],
    ["ec2_iam_profile_name", attr::EC2_IAM_PROFILE_NAME],
    ["ec2_instance_type", attr::EC2_INSTANCE_TYPE],
    ["ec2_keypair", attr::EC2_KEY_PAIR],
    ["ec2_security_groups", attr::EC2_SECURITY_GROUPS],
    ["ec2_security_ids", attr::EC2_SECURITY_IDS],
    ["ec2_spot_price", attr::EC2_SPOT_PRICE],
    ["ec2_user_data", attr::EC2_USER_DATA],
    ["ec2_vpc_ip", attr::EC2_VPC_IP],
    ["ec2_vpc_subnet", attr::EC2_VPC_SUBNET],
];
/// The commands that name files. The key pair's is written, and the others are read.
const FILES: [[&str; 2]; 4] = [
    ["ec2_access_key_id", attr::EC2_ACCESS_KEY_ID],
    ["ec2_secret_access_key", attr::EC2_SECRET_ACCESS_KEY],
    ["ec2_user_data_file", attr::EC2_USER_DATA_FILE],
    ["ec2_keypair_file", attr::EC2_KEY_PAIR_FILE],
];
const TAG: &str = "ec2_tag_";

pub(super) fn is_tag(name: &str) -> bool {
    strip_prefix_any_case(name, TAG).is_some_and(|tag| is_identifier(tag) && !tag.eq_ignore_ascii_case("names"))
}

/// `tags` are the commands for which [`is_tag`] holds. The executable is only a label.
pub(super) fn read(draft: &mut JobDraft, tags: &[String]) -> Result<(), SubmitError> {
    for needed in ["grid_resource", "executable", "ec2_ami_id", "ec2_access_key_id", "ec2_secret_access_key"] {
        if draft.find(&[needed])?.is_none() {
            return Err(draft.error(format_args!("a job of the grid universe needs `{needed} = ...` before `queue`")));
        }
    }
    if let Some(line) = draft.find(&["grid_resource"])? {
        match Vec::from_iter(line.value.split_whitespace())[..] {
            [kind, _] if kind.eq_ignore_ascii_case("ec2") => draft.ad.set(attr::GRID_RESOURCE, line.value.as_str()),
            _ => return Err(line.error("Eyrie supports only `ec2 URL`")),
        };
    }
    let label = draft.find(&["executable"])?.map(|line| line.value).unwrap_or_default();
    for name in [attr::CMD, "CloudLabelName", "EC2TagName"] {
        draft.ad.set(name, label.as_str());
    }
    draft
        .ad
        .set(attr::TRANSFER_EXECUTABLE, false)
        .set(attr::ARGUMENTS, "")
        .set(attr::EXECUTABLE_SIZE, 0)
        .set(attr::IMAGE_SIZE, 0);
    for names in TEXTS {
        if let Some(line) = draft.find(&names)? {
            draft.ad.set(names[1], line.value);
        }
    }
    for names in FILES {
        let Some(line) = draft.find(&names)? else { continue };
        if line.value.eq_ignore_ascii_case("FROM INSTANCE") {
            return Err(line.error("Eyrie does not ask an instance for its credentials; name a file"));
        } else if names[1] != attr::EC2_KEY_PAIR_FILE {
            files::input(draft, &line, &line.value)?;
        }
        draft.ad.set(names[1], text_from_os(&draft.folder.join(path_from_text(&line.value))).into_owned());
    }

    // Commands ignore case, so the tags' names are spelt as in this list.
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
        draft.ad.set(attr::EC2_TAG_NAMES, names.join(","));
    }
    if let Some(line) = draft.find(&["ec2_parameter_names"])? {
        for name in list(&line.value).map(|name| name.replace('.', "_")) {
            let value = draft.named(&format!("ec2_parameter_{name}"))?.filter(|_| is_identifier(&name));
            let value = value.ok_or_else(|| line.error(format_args!("there is no ec2_parameter_{name}")))?;
            draft.ad.set(&format!("EC2Param_{name}"), value.value);
        }
        draft.ad.set(attr::EC2_PARAM_NAMES, Vec::from_iter(list(&line.value)).join(","));
    }
    Ok(())
}
