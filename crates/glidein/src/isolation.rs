//! How a glidein keeps its jobs from the lender's files and from each other.

use std::fs;

use eyrie_exec::IsolationAbilities;
use eyrie_os_user::can_switch_ids;

/// As many user ids as one partitionable slot takes.
const UIDS_PER_GLIDEIN: u32 = 4096;
/// Ranges that no distribution gives out, as first id and end. The second is for a container that has only 65,536 ids.
const UNUSED_UIDS: [(u32, u32); 2] = [(0x7000_0000, 0x7ffe_0000), (40_960, 57_344)];

#[derive(Debug, thiserror::Error)]
#[error(
    "jobs could read your files and each other's, since this machine allows neither namespaces nor Landlock, and \
     the glidein cannot give each slot a user; start it as root, or from an account that owns nothing with --no-isolation"
)]
pub struct NoIsolation;

/// The best isolation that the machine allows, as lines of the startd's config.
pub(crate) fn knobs() -> Result<String, NoIsolation> {
    let abilities = IsolationAbilities::of_this_machine();
    let mut knobs = format!("EYRIE_ISOLATE_JOBS = {}\n", abilities.isolation_method().is_some());
    if !abilities.keeps_jobs_of_one_user_apart() {
        let map = fs::read_to_string("/proc/self/uid_map").ok();
        let first = first_uid(map.as_deref()).filter(|_| can_switch_ids()).ok_or(NoIsolation)?;
        knobs += &format!("EYRIE_FIRST_SLOT_UID = {first}\n");
    }
    Ok(knobs)
}

/// Picks the first user id of the slots. It is random, so that two glideins of one machine are unlikely to share ids.
/// A kernel without user namespaces has no map.
fn first_uid(uid_map: Option<&str>) -> Option<u32> {
    let covers = |line: &str, (first, end): (u32, u32)| {
        let numbers = Vec::from_iter(line.split_whitespace().filter_map(|number| number.parse::<u64>().ok()));
        matches!(numbers[..], [inside, _, count] if inside <= first.into() && inside + count >= end.into())
    };
    let is_mapped = |range: &(u32, u32)| uid_map.is_none_or(|map| map.lines().any(|line| covers(line, *range)));
    let (first, end) = UNUSED_UIDS.into_iter().find(is_mapped)?;
    Some(first + fastrand::u32(..(end - first) / UIDS_PER_GLIDEIN) * UIDS_PER_GLIDEIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slots_users_lie_within_the_ids_that_a_container_has() {
        assert!(first_uid(Some("0 0 4294967295\n")).unwrap() >= 0x7000_0000);
        assert!((40_960..=53_248).contains(&first_uid(Some("0 1000 1\n1 100000 65536\n")).unwrap()));
        assert_eq!(first_uid(Some("0 1000 1\n")), None);
    }
}
