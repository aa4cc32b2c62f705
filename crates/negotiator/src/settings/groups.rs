//! `GROUP_NAMES`, and the knobs of each group.

use eyrie_config::{BadKnob, Config};
use eyrie_matchmaker::{AccountingGroup, GroupQuota, GroupTree};

use crate::accountant::WORST_PRIORITY;

const MAX_GROUPS: usize = 10_000;
const DEEPEST: usize = 32;

pub(super) fn read(config: &Config) -> Result<GroupTree, BadKnob> {
    let mut names = config.list("GROUP_NAMES")?;
    if names.len() > MAX_GROUPS || names.iter().any(|name| name.split('.').count() > DEEPEST) {
        return Err(config.bad("GROUP_NAMES", format!("expected at most {MAX_GROUPS} groups, {DEEPEST} deep")));
    }
    names.sort_by_cached_key(|name| name.to_ascii_lowercase());
    let surplus = config.boolean("GROUP_ACCEPT_SURPLUS")?;
    let autoregroup = config.boolean("GROUP_AUTOREGROUP")?;
    let mut groups = GroupTree::default();
    for name in names {
        let number = |knob: &str, most: f64| {
            let knob = format!("{knob}_{name}");
            match config.optional::<f64>(&knob)? {
                Some(value) if !(0.0..=most).contains(&value) => {
                    Err(config.bad(&knob, format!("expected a number from 0 to {most}")))
                }
                value => Ok(value),
            }
        };
        let quota = match number("GROUP_QUOTA", i32::MAX.into())? {
            Some(quota) => GroupQuota::Static(quota),
            None => GroupQuota::Dynamic(number("GROUP_QUOTA_DYNAMIC", 1.0)?.unwrap_or(0.0)),
        };
        let group = AccountingGroup {
            quota,
            accepts_surplus: config.optional(&format!("GROUP_ACCEPT_SURPLUS_{name}"))?.unwrap_or(surplus),
            autoregroup: config.optional(&format!("GROUP_AUTOREGROUP_{name}"))?.unwrap_or(autoregroup),
            factor: number("GROUP_PRIO_FACTOR", WORST_PRIORITY)?.filter(|&factor| factor > 0.0),
            name: name.clone(),
        };
        if let Err(why) = groups.add(group) {
            tracing::warn!("ignoring {name} in GROUP_NAMES: {why}");
        }
    }
    Ok(groups)
}
