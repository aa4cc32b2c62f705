use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::{PlannedMatch, RejectReason, ResourceRequest, SubmitterMatches};

use super::*;
use crate::pool::Pool;
use crate::pool::tests::ad;
use crate::settings::tests::settings;

pub(crate) fn ads(submitters: &[(&str, &str, usize)]) -> AdSnapshot {
    let submitter = |(user, schedd, idle): &(&str, &str, usize)| {
        ad(&format!(r#"MyType = "Submitter"; Name = "{user}"; ScheddIpAddr = "{schedd}"; IdleJobs = {idle}"#))
    };
    Pool::join(submitters.iter().map(submitter).collect(), Vec::new()).submitters
}

fn desk() -> Desk {
    let mut roster = Roster::default();
    roster.follow(ads(&[("ann", "a", 5)]), &settings("").unwrap(), 0);
    roster.desks.pop_first().unwrap().1
}

pub(crate) fn request(text: &str, count: usize) -> ResourceRequest {
    ResourceRequest { ad: ad(text).0, count, only_new: false }
}

fn award(matches: usize, rejections: &[(usize, RejectReason)]) -> SubmitterMatches {
    let found =
        PlannedMatch { request: 0, slot: 0, claim: 0, jobs: 1, cost: 1.0, limits: None, victims: Vec::new(), group: 0 };
    SubmitterMatches { matches: vec![found; matches], rejections: rejections.into(), ..SubmitterMatches::default() }
}

#[test]
fn only_admitted_submitters_with_idle_jobs_are_asked_and_those_that_leave_are_forgotten() {
    let mut roster = Roster::default();
    let settings = settings("NEGOTIATOR_SUBMITTER_CONSTRAINT = Name != \"eve\"").unwrap();
    roster.follow(ads(&[("ann", "a", 1), ("ben", "a", 0), ("eve", "a", 1), ("ann", "b", 1)]), &settings, 0);
    let asked = roster.desks.values_mut().flat_map(|desk| desk.ask(false, Instant::now()));
    assert_eq!(Vec::from_iter(asked.map(|waiting| waiting.user)), ["ann", "ann"]);
    roster.follow(ads(&[("ben", "a", 0)]), &settings, 0);
    assert_eq!((roster.desks.len(), roster.queues().count()), (1, 1));
}

#[test]
fn a_schedd_rests_three_times_as_long_as_it_worked_but_a_cycle_does_not_wait() {
    let millis = Duration::from_millis;
    let start = Instant::now();
    for (took, rest) in [(1, 400), (2000, 6000), (60_000, 20_000)] {
        for (after, is_cycle, expected) in [(rest - 1, false, 0), (rest, false, 1), (0, true, 1)] {
            let mut desk = desk();
            desk.begin(start);
            assert!(desk.ask(true, start).is_empty());
            desk.end(start + millis(took));
            assert_eq!(desk.ask(is_cycle, start + millis(took + after)).len(), expected, "{took} {after}");
        }
    }
}

#[test]
fn a_failing_schedd_is_tried_ever_less_often() {
    let mut desk = desk();
    let mut now = Instant::now();
    for pause in [1, 2, 4, 8, 16, 32, 64, 64].map(Duration::from_secs) {
        desk.queues.get_mut("ann").unwrap().failed("no route", now);
        assert!(desk.ask(false, now + pause / 2).is_empty());
        now += pause;
        assert_eq!(desk.ask(false, now).len(), 1);
    }
}

#[test]
fn a_refused_request_sees_only_new_slots_until_it_changes_or_room_is_made() {
    let mut queue = desk().queues.remove("ann").unwrap();
    let list = |memory| {
        [1, 2, 3].map(|id| request(&format!("AutoClusterId = {id}; ProcId = {memory}; M = {}", id / 3 * memory), 1))
    };
    let scopes =
        |queue: &Queue, is_relieved| Vec::from_iter(queue.bid(is_relieved).unwrap().iter().map(|one| one.only_new));
    queue.answered(list(1).into());
    assert_eq!(scopes(&queue, false), [false; 3]);
    let refused = award(0, &[(0, RejectReason::NoMatch), (1, RejectReason::Quota), (2, RejectReason::NoMatch)]);
    queue.settle(&queue.bid(false).unwrap(), &refused, true);
    queue.answered(list(2).into());
    assert_eq!((scopes(&queue, false), scopes(&queue, true)), (vec![true, true, false], vec![true, false, false]));

    queue.settle(&queue.bid(false).unwrap(), &award(0, &[(1, RejectReason::NoMatch)]), true);
    assert_eq!(queue.reasons[1], Some(RejectReason::Quota));
}

#[test]
fn a_list_is_read_again_if_it_was_old_or_if_it_was_cut_short() {
    for (delivered, matches, is_due, left) in
        [(false, 1, true, Some(2)), (true, 1, false, Some(1)), (true, 2, true, None)]
    {
        let mut desk = desk();
        let mut queue = desk.ask(true, Instant::now()).pop().and_then(|asked| desk.queues.remove(&asked.user)).unwrap();
        queue.answered(vec![request("AutoClusterId = 1", 2)]);
        queue.settle(&queue.bid(false).unwrap(), &award(matches, &[]), delivered);
        assert_eq!((queue.is_due, queue.requests.map(|all| all[0].count)), (is_due, left));
    }
}

#[test]
fn a_submitter_whose_matches_did_not_arrive_is_asked_again_and_first() {
    let mut roster = Roster::default();
    let now = Instant::now();
    roster.follow(ads(&[("ann", "a", 1), ("zoe", "a", 1)]), &settings("").unwrap(), 0);
    let mut desk = roster.desks.pop_first().unwrap().1;
    let queue = desk.queues.get_mut("zoe").unwrap();
    queue.answered(vec![request("AutoClusterId = 1", 1)]);
    queue.settle(&queue.bid(false).unwrap(), &award(1, &[]), true);
    queue.failed("it hung up", now);
    let asked = desk.ask(false, now + Duration::from_secs(1));
    assert_eq!(Vec::from_iter(asked.into_iter().map(|waiting| waiting.user)), ["zoe", "ann"]);
}
