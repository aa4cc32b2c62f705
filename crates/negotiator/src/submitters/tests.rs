//! When submitters are asked for their requests, and which slots those are tried on.

use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::{PlannedMatch, RejectReason, ResourceRequest, RoundKind, SubmitterMatches};

use super::*;
use crate::pool::PoolAds;
use crate::pool::tests::ad;
use crate::settings::tests::settings;

pub(crate) fn ads(rows: &[(&str, &str, usize)]) -> AdSnapshot {
    let submitter_ad = |(user, schedd, idle): &(&str, &str, usize)| {
        ad(&format!(r#"MyType = "Submitter"; Name = "{user}"; ScheddIpAddr = "{schedd}"; IdleJobs = {idle}"#))
    };
    PoolAds::join(rows.iter().map(submitter_ad).collect(), Vec::new()).submitters
}

fn schedd_state() -> ScheddState {
    let mut submitters = SubmitterTable::default();
    submitters.follow(ads(&[("ann", "a", 5)]), &settings("").unwrap(), 0);
    submitters.schedds.pop_first().unwrap().1
}

pub(crate) fn request(text: &str, count: usize) -> ResourceRequest {
    ResourceRequest { ad: ad(text).0, count, only_new: false }
}

fn outcome(matches: usize, rejections: &[(usize, RejectReason)]) -> SubmitterMatches {
    let found =
        PlannedMatch { request: 0, slot: 0, claim: 0, jobs: 1, cost: 1.0, limits: None, victims: Vec::new(), group: 0 };
    SubmitterMatches { matches: vec![found; matches], rejections: rejections.into(), ..SubmitterMatches::default() }
}

#[test]
fn only_admitted_submitters_with_idle_jobs_are_asked_and_those_that_leave_are_forgotten() {
    let mut submitters = SubmitterTable::default();
    let settings = settings("NEGOTIATOR_SUBMITTER_CONSTRAINT = Name != \"eve\"").unwrap();
    submitters.follow(ads(&[("ann", "a", 1), ("ben", "a", 0), ("eve", "a", 1), ("ann", "b", 1)]), &settings, 0);
    let asked = submitters
        .schedds
        .values_mut()
        .flat_map(|schedd_state| schedd_state.ask(RoundKind::BetweenCycles, Instant::now()));
    assert_eq!(Vec::from_iter(asked.map(|waiting| waiting.user)), ["ann", "ann"]);
    submitters.follow(ads(&[("ben", "a", 0)]), &settings, 0);
    assert_eq!((submitters.schedds.len(), submitters.iter().count()), (1, 1));
}

#[test]
fn a_schedd_rests_three_times_as_long_as_it_worked_but_a_cycle_does_not_wait() {
    let millis = Duration::from_millis;
    let start = Instant::now();
    for (took, rest) in [(1, 400), (2000, 6000), (60_000, 20_000)] {
        for (after, round, expected) in
            [(rest - 1, RoundKind::BetweenCycles, 0), (rest, RoundKind::BetweenCycles, 1), (0, RoundKind::Cycle, 1)]
        {
            let mut schedd_state = schedd_state();
            schedd_state.begin(start);
            assert!(schedd_state.ask(RoundKind::Cycle, start).is_empty());
            schedd_state.end(start + millis(took));
            assert_eq!(schedd_state.ask(round, start + millis(took + after)).len(), expected, "{took} {after}");
        }
    }
}

#[test]
fn a_failing_schedd_is_tried_ever_less_often() {
    let mut schedd_state = schedd_state();
    let mut now = Instant::now();
    for pause in [1, 2, 4, 8, 16, 32, 64, 64].map(Duration::from_secs) {
        schedd_state.submitters.get_mut("ann").unwrap().failed("no route", now);
        assert!(schedd_state.ask(RoundKind::BetweenCycles, now + pause / 2).is_empty());
        now += pause;
        assert_eq!(schedd_state.ask(RoundKind::BetweenCycles, now).len(), 1);
    }
}

#[test]
fn a_refused_request_sees_only_new_slots_until_it_changes_or_room_is_made() {
    let mut submitter = schedd_state().submitters.remove("ann").unwrap();
    let list = |memory| {
        [1, 2, 3].map(|id| request(&format!("AutoClusterId = {id}; ProcId = {memory}; M = {}", id / 3 * memory), 1))
    };
    let scopes = |submitter: &SubmitterState, retry| {
        Vec::from_iter(submitter.round_requests(retry).unwrap().iter().map(|one| one.only_new))
    };
    submitter.answered(list(1).into());
    assert_eq!(scopes(&submitter, RetryScope::None), [false; 3]);
    let refused = outcome(0, &[(0, RejectReason::NoMatch), (1, RejectReason::Quota), (2, RejectReason::NoMatch)]);
    submitter.settle(&submitter.round_requests(RetryScope::None).unwrap(), &refused, MatchDelivery::Sent);
    submitter.answered(list(2).into());
    assert_eq!(
        (scopes(&submitter, RetryScope::None), scopes(&submitter, RetryScope::HeldBack)),
        (vec![true, true, false], vec![true, false, false])
    );

    submitter.settle(
        &submitter.round_requests(RetryScope::None).unwrap(),
        &outcome(0, &[(1, RejectReason::NoMatch)]),
        MatchDelivery::Sent,
    );
    assert_eq!(submitter.reasons[1], Some(RejectReason::Quota));
}

#[test]
fn a_list_is_read_again_if_it_was_old_or_if_it_was_cut_short() {
    for (delivery, matches, is_due, left) in [
        (MatchDelivery::Withheld, 1, true, Some(2)),
        (MatchDelivery::Sent, 1, false, Some(1)),
        (MatchDelivery::Sent, 2, true, None),
    ] {
        let mut schedd_state = schedd_state();
        let mut submitter = schedd_state
            .ask(RoundKind::Cycle, Instant::now())
            .pop()
            .and_then(|asked| schedd_state.submitters.remove(&asked.user))
            .unwrap();
        submitter.answered(vec![request("AutoClusterId = 1", 2)]);
        submitter.settle(&submitter.round_requests(RetryScope::None).unwrap(), &outcome(matches, &[]), delivery);
        assert_eq!((submitter.is_due, submitter.requests.map(|all| all[0].count)), (is_due, left));
    }
}

#[test]
fn a_submitter_whose_matches_did_not_arrive_is_asked_again_and_first() {
    let mut submitters = SubmitterTable::default();
    let now = Instant::now();
    submitters.follow(ads(&[("ann", "a", 1), ("zoe", "a", 1)]), &settings("").unwrap(), 0);
    let mut schedd_state = submitters.schedds.pop_first().unwrap().1;
    let submitter = schedd_state.submitters.get_mut("zoe").unwrap();
    submitter.answered(vec![request("AutoClusterId = 1", 1)]);
    submitter.settle(&submitter.round_requests(RetryScope::None).unwrap(), &outcome(1, &[]), MatchDelivery::Sent);
    submitter.failed("it hung up", now);
    let asked = schedd_state.ask(RoundKind::BetweenCycles, now + Duration::from_secs(1));
    assert_eq!(Vec::from_iter(asked.into_iter().map(|waiting| waiting.user)), ["zoe", "ann"]);
}
