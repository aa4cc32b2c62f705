//! Group quotas, surplus, autoregroup and partitions.

use super::expr;
use crate::{AccountingGroup, GroupQuota, GroupTree, MatchPolicy, QuotaRules, RejectReason, RoundInput, RoundKind};

/// A quota below 1 is dynamic. `+` in the flags accepts surplus, and `~` regroups.
pub(super) fn policy(tree: &[(&str, f64, &str)]) -> MatchPolicy {
    let mut groups = GroupTree::default();
    for &(name, quota, flags) in tree {
        let quota = if quota < 1.0 { GroupQuota::Dynamic(quota) } else { GroupQuota::Static(quota) };
        let accepts_surplus = flags.contains('+');
        let autoregroup = flags.contains('~');
        groups.add(AccountingGroup { name: name.into(), quota, accepts_surplus, autoregroup, factor: None }).unwrap();
    }
    let order = expr("GroupResourcesInUse / GroupQuota");
    let quotas = QuotaRules { oversubscribe: true, strict: true, divisions: 3, step: None, order };
    MatchPolicy { groups: groups.into(), quotas, ..MatchPolicy::default() }
}

fn with(policy: MatchPolicy, slots: usize, jobs: &[(&str, usize)]) -> RoundInput {
    let round = RoundInput::under(policy).slots(slots, "");
    jobs.iter().fold(round, |round, &(group, count)| round.member(group, 1.0, 0.0, &[(count, "")]))
}

#[test]
fn a_submitter_belongs_to_the_deepest_group_on_its_path() {
    let groups = policy(&[("Lab", 1.0, ""), ("lab.x", 1.0, "")]).groups;
    for (name, group) in [("LAB.x.ann@a.b", 2), ("lab.y.ann@a", 1), ("lab.x@a", 1), ("lab@a.b", 0), ("lab.ann", 0)] {
        assert_eq!(groups.of(name), group, "{name}");
    }
}

#[test]
fn unused_quota_goes_only_to_groups_that_accept_surplus() {
    for (flags, counts, reason) in [("", [3, 2], RejectReason::Quota), ("+", [3, 5], RejectReason::NoMatch)] {
        let round = with(policy(&[("a", 6.0, ""), ("b", 2.0, flags)]), 8, &[("a", 3), ("b", 8)]);
        assert_eq!((round.counts(), round.reasons(1)), (counts.into(), vec![reason]));
    }
}

#[test]
fn dynamic_quotas_divide_what_the_static_ones_leave() {
    let tree = [("a", 4.0, ""), ("b", 0.75, ""), ("c", 0.75, "")];
    assert_eq!(with(policy(&tree), 10, &[("a", 9), ("b", 9), ("c", 9)]).counts(), [4, 3, 3]);
}

#[test]
fn static_quotas_shrink_to_the_pool_unless_they_may_oversubscribe_it() {
    for (oversubscribe, counts) in [(false, [6, 2]), (true, [8, 0])] {
        let mut policy = policy(&[("a", 30.0, ""), ("b", 10.0, "")]);
        policy.quotas.oversubscribe = oversubscribe;
        assert_eq!(with(policy, 8, &[("a", 40), ("b", 40)]).counts(), counts);
    }
}

#[test]
fn surplus_goes_to_a_sibling_before_a_cousin() {
    let mut policy = policy(&[("a", 6.0, "+"), ("a.x", 3.0, "+"), ("a.y", 3.0, "+"), ("b", 2.0, "+")]);
    policy.quotas.oversubscribe = false;
    assert_eq!(with(policy, 8, &[("a.x", 9), ("a.y", 1), ("b", 9)]).counts(), [5, 1, 2]);
}

#[test]
fn a_parent_that_accepts_no_surplus_bounds_its_children_together() {
    let tree = [("a", 4.0, ""), ("a.x", 3.0, "+"), ("a.y", 3.0, "+")];
    assert_eq!(with(policy(&tree), 10, &[("a.x", 9), ("a.y", 9)]).counts().iter().sum::<usize>(), 4);
}

#[test]
fn quota_that_a_group_cannot_use_is_divided_again() {
    let round = with(policy(&[("a", 6.0, ""), ("b", 2.0, "+")]), 8, &[("b", 8)]);
    assert_eq!(round.member("a", 1.0, 0.0, &[(6, "Requirements = false")]).counts(), [8, 0]);
}

#[test]
fn autoregroup_competes_for_what_is_left_and_slots_can_tell() {
    let round = RoundInput::under(policy(&[("a", 2.0, "~"), ("b", 2.0, "")]));
    let round = round.slots(3, "Requirements = SubmitterAutoregroup").slots(4, "");
    let plan = round.member("a", 1.0, 0.0, &[(9, "")]).member("b", 1.0, 0.0, &[(9, "")]).untimed();
    assert_eq!(Vec::from_iter(plan.outcomes[0].matches.iter().map(|found| found.group)), [1, 1, 0, 0, 0]);
    assert_eq!(plan.outcomes[1].matches.len(), 2);
}

#[test]
fn a_round_robin_rate_shares_the_slots_that_both_groups_need() {
    for (step, counts) in [(None, [4, 0]), (Some(1.0), [2, 2])] {
        let mut policy = policy(&[("a", 4.0, ""), ("b", 4.0, "")]);
        policy.quotas.step = step;
        let round = with(policy, 4, &[("a", 9), ("b", 9)]).slots(4, "Requirements = false");
        assert_eq!(round.counts(), counts);
    }
}

#[test]
fn a_group_within_its_quota_gets_the_only_partitionable_slot_before_a_greedy_one() {
    let round = RoundInput::under(policy(&[("a", 2.0, "+"), ("b", 6.0, "")]));
    let round = round.slots(1, "PartitionableSlot = true; SlotWeight = 8");
    assert_eq!(round.member("a", 1.0, 0.0, &[(8, "")]).member("b", 1.0, 1.0, &[(1, "")]).counts(), [0, 1]);
}

#[test]
fn a_single_free_slot_goes_to_the_group_furthest_below_its_quota() {
    let round =
        RoundInput { kind: RoundKind::BetweenCycles, ..RoundInput::under(policy(&[("a", 6.0, "+"), ("b", 2.0, "+")])) };
    let round = round.slots(1, "").member("a", 1.0, 6.0, &[(9, "")]).member("b", 9.0, 1.0, &[(9, "")]);
    assert_eq!(round.counts(), [0, 1]);
}

fn sites(flags: &str, sizes: &[usize]) -> RoundInput {
    let policy = MatchPolicy { partition_by: expr("Site"), ..policy(&[("a", 0.5, flags), ("b", 0.5, flags)]) };
    let sites = sizes.iter().enumerate();
    sites.fold(RoundInput::under(policy), |round, (site, &size)| round.slots(size, &format!("Site = {site}")))
}

fn by_site(round: &RoundInput, submitter: usize) -> Vec<usize> {
    let picks = round.picks(submitter);
    (0..round.partitions.len())
        .map(|partition| picks.iter().filter(|&&slot| round.slots[slot].partition == partition).count())
        .collect()
}

#[test]
fn each_site_is_split_by_the_quotas_however_the_jobs_rank_the_sites() {
    let round = sites("", &[4, 8, 2]).member("a", 1.0, 0.0, &[(99, "Rank = Site")]).member("b", 1.0, 0.0, &[(99, "")]);
    assert_eq!([0, 1].map(|submitter| by_site(&round, submitter)), [[2, 4, 1], [2, 4, 1]]);
    assert_eq!(round.slots[round.picks(0)[0]].partition, 2);
}

#[test]
fn a_site_that_one_group_shuns_goes_to_the_other_only_as_surplus() {
    for (flags, of_b, reason) in [("", [2, 2], RejectReason::Quota), ("+", [2, 4], RejectReason::NoMatch)] {
        let round = sites(flags, &[4, 4]).member("a", 1.0, 0.0, &[(99, "Requirements = Site == 0")]);
        let round = round.member("b", 1.0, 0.0, &[(99, "")]);
        assert_eq!((by_site(&round, 1), round.reasons(1)), (of_b.into(), vec![reason]));
    }
}

#[test]
fn groups_take_turns_at_the_odd_slot_of_a_site() {
    let mut round = sites("+", &[3]).member("a", 1.0, 0.0, &[(9, "")]).member("b", 1.0, 0.0, &[(9, "")]);
    assert_eq!(round.counts(), [2, 1]);
    round.rotation = 1;
    assert_eq!(round.counts(), [1, 2]);
}

#[test]
fn the_allotment_of_an_awaited_group_is_left_untouched() {
    for flags in ["+", "~", "+~"] {
        let mut round = with(policy(&[("a", 0.5, flags), ("b", 0.5, flags)]), 8, &[("a", 9), ("b", 9)]);
        round.submitters[0].requests = None;
        assert_eq!(round.counts(), [0, 4], "{flags}");
    }
}
