//! Findings about the settings that have no effect.

use eyrie_config::ConfigFinding;
use eyrie_config::Severity::{Info, Warning};
use eyrie_support::{DropReason, DroppedSetting};

use crate::spelling;

/// A config with more than this is not written by hand, and each costs a search of all the names.
const MAX_SPELLING_CHECKS: usize = 5000;

pub(crate) fn review(dropped: &[DroppedSetting]) -> Vec<ConfigFinding> {
    dropped.iter().enumerate().filter_map(|(index, dropped)| finding(dropped, index < MAX_SPELLING_CHECKS)).collect()
}

fn finding(DroppedSetting { setting, reason }: &DroppedSetting, checks_spelling: bool) -> Option<ConfigFinding> {
    let name = setting.name.rsplit('.').next().unwrap_or_default().to_ascii_uppercase();
    let may_be_misspelt = matches!(reason, DropReason::Unknown | DropReason::Unlisted | DropReason::Foreign);
    let meant = (checks_spelling && may_be_misspelt).then(|| spelling::meant(&name)).flatten();
    let why = reason.clause().map(|clause| format!(": {clause}")).unwrap_or_default();
    let (severity, check, message, fix) = match (reason, meant) {
        (_, Some(meant)) => {
            (Warning, "misspelt", "No daemon reads a knob of this name.".into(), format!("Did you mean {meant}?"))
        }
        (DropReason::Foreign, _) => return None,
        (DropReason::Unknown, _) if name.starts_with("EYRIE_") => {
            let fix = "See the compatibility page for those that it has.";
            (Warning, "misspelt", "Eyrie has no knob of this name.".into(), fix.into())
        }
        (DropReason::Unknown, _) => {
            let message = "Eyrie knows no knob of this name, and no other setting uses it.";
            (Warning, "unknown", message.into(), "Remove it, unless it is for a stock daemon or tool.".into())
        }
        (DropReason::Unlisted, _) if name.starts_with("GROUP_") => {
            let message = "It has no effect: its group is not in GROUP_NAMES, or has a static quota as well.";
            (Warning, "misspelt", message.into(), "List the group, or correct its name here.".into())
        }
        (DropReason::Unlisted, _) => {
            (Warning, "unused", format!("It has no effect{why}."), "List that name, or remove this setting.".into())
        }
        (DropReason::Obsolete(_), _) => {
            (Warning, "obsolete", format!("HTCondor has dropped this knob{why}."), "Remove it.".into())
        }
        (DropReason::Needless(_), _) => {
            let fix = "Remove it, once you will not go back to HTCondor.";
            (Info, "needless", format!("Eyrie does not need this{why}."), fix.into())
        }
        (DropReason::Prefix, _) => {
            let fix = format!("Set {name} without the prefix, or remove it.");
            (Warning, "not_honoured", format!("Eyrie does not act on this prefix{why}."), fix)
        }
        (DropReason::Lacking(_), _) => {
            let fix = "Remove it, unless it is for a stock daemon or tool. EYRIE_STOCK_DAEMONS keeps a daemon stock.";
            (Warning, "not_honoured", format!("Eyrie does not act on this knob{why}."), fix.into())
        }
    };
    Some(ConfigFinding {
        severity,
        check,
        knob: Some(setting.name.clone()),
        origin: Some(setting.origin.clone()),
        message,
        fix,
    })
}
