//! HTCondor's submit commands that Eyrie does not implement. A job that relied on one would not do as it was told.

use eyrie_support::{COMMANDS, SupportStatus};

use crate::SubmitError;
use crate::draft::JobDraft;

pub(super) fn is_command(name: &str) -> bool {
    purpose(name).is_some()
}

pub(super) fn refuse(draft: &mut JobDraft, names: &[String]) -> Result<(), SubmitError> {
    for name in names {
        // To switch a feature off asks for nothing.
        if let Some(line) = draft.named(name)?.filter(|line| !line.value.eq_ignore_ascii_case("false")) {
            let purpose = purpose(name).unwrap_or_default();
            return Err(line.error_without_value(format_args!(
                "Eyrie does not support this command ({purpose}); remove it, or use condor_submit"
            )));
        }
    }
    Ok(())
}

fn purpose(name: &str) -> Option<&'static str> {
    COMMANDS.find(name).filter(|entry| entry.row.status == SupportStatus::Refused && !is_attribute(name))?.row.reason
}

fn is_attribute(name: &str) -> bool {
    crate::line::strip_prefix_any_case(name, "MY.").is_some()
}
