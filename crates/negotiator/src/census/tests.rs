use std::time::Duration;

use eyrie_host::Instant;
use eyrie_store::{AdKind, AdStore};
use fastrand::Rng;

use super::*;
use crate::accounts::Usage;
use crate::handouts::{Handouts, SETTLING};
use crate::pool::tests::{pool, slot};
use crate::settings::tests::settings;

fn census(knobs: &str, slots: &[&str]) -> Census {
    Census::take(pool(slots).slots, settings(knobs).unwrap().into(), 0)
}

fn free(census: &Census) -> Vec<&str> {
    census.offers.iter().filter(|(_, offer)| offer.reading.role == Role::Free).map(|(key, _)| &**key).collect()
}

#[test]
fn usage_comes_from_claimed_slots_and_only_live_free_slots_are_offered() {
    let claimed = r#"State = "Claimed"; RemoteUser = "ann"; Cpus = 4; ConcurrencyLimits = "DB:2""#;
    let census =
        census("", &[claimed, claimed, "Offline = true", "Absent = true", "Cpus = 2", r#"MyAddress = "<other:1>""#]);
    assert_eq!(census.tally.held("ann").usage, Usage { slots: 2, weight: 8.0 });
    assert_eq!((census.tally.slots, census.tally.pool.weight, census.tally.limits["db"]), (5, 12.0, 4.0));
    assert_eq!(free(&census), ["s4"]);
}

#[test]
fn a_slot_that_asks_for_unsupported_matching_is_reported() {
    assert_eq!(census("", &["WantClaiming = true; WantAdRevaluate = false"]).warning, None);
    for request in ["WantAdRevaluate = true", "WantClaiming = false"] {
        let warning = census("", &["Cpus = 1", request]).warning.unwrap();
        assert!(warning.contains(&format!("slot \"s1\" sets {request}")), "{warning}");
    }
}

#[test]
fn constraints_keep_slots_out_of_the_pool_or_only_out_of_the_pie() {
    let knobs = "NEGOTIATOR_SLOT_CONSTRAINT = Cpus > 1\nNEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT = Cpus > 2\n\
                 NEGOTIATOR_TRIM_SHUTDOWN_THRESHOLD = 60";
    let census = census(knobs, &["Cpus = 1", "Cpus = 2", "Cpus = 4", "Cpus = 8; DaemonShutdown = time() > 30"]);
    assert_eq!((free(&census), census.tally.pool.weight), (vec!["s1", "s2"], 12.0));
}

#[test]
fn a_preempting_claim_counts_against_a_share_but_not_a_priority() {
    let census = census("", &[r#"State = "Claimed"; RemoteUser = "ann"; PreemptingUser = "ben"; Cpus = 4"#]);
    let held = ["ann", "ben"].map(|user| census.tally.held(user));
    assert_eq!(held.map(|held| (held.usage.weight, held.against_share())), [(4.0, 4.0), (0.0, 4.0)]);
}

#[test]
fn the_administrator_can_remove_significant_attributes() {
    let census = census("", &["Start = TARGET.Project && TARGET.DiskUsage && slot2_State && Owner"]);
    assert_eq!(listed(&census.significant), "Cpus,Memory,Owner,Project");
}

#[test]
fn following_changes_gives_what_a_new_census_gives() {
    let knobs = "GROUP_NAMES = a, b\nEYRIE_PARTITION_BY = Site\nNEGOTIATOR_SLOT_CONSTRAINT = Cpus != 3";
    let settings = Arc::new(settings(knobs).unwrap());
    let summary = |Census { tally, offers, .. }: &Census| {
        let held = ["a.ann@x", "b.ben@x"].map(|user| (tally.held(user).usage, tally.held(user).against_share()));
        let parts = [tally.pool.clone(), tally.part("0"), tally.part("1")];
        let parts =
            parts.map(|part| (part.weight, [1, 2].map(|group| part.usage.get(group).map_or(0.0, |held| *held))));
        let offers = Vec::from_iter(offers.values().map(|offer| Arc::as_ptr(&offer.record)));
        (tally.slots, tally.least_weight(), tally.limits.clone(), held, parts, offers)
    };
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let store = AdStore::default();
        let mut followed = Census::take(AdSnapshot::default(), settings.clone(), 0);
        for _ in 0..20 {
            for _ in 0..rng.usize(..12) {
                let states = [
                    r#"State = "Unclaimed""#,
                    r#"State = "Matched""#,
                    r#"State = "Claimed"; RemoteUser = "a.ann@x"; ConcurrencyLimits = "db:0.5""#,
                    r#"State = "Claimed"; RemoteUser = "b.ben@x"; PreemptingUser = "a.ann@x"; Rank = TARGET.Dear"#,
                ];
                let text = format!("{}; Cpus = {}; Site = {}", states[rng.usize(..4)], rng.u8(..5), rng.u8(..2));
                let record = slot(rng.usize(..10), &text, "claim");
                match store.get(&AdKind::Slot, &record.key).filter(|_| rng.u8(..3) == 0) {
                    Some(old) => assert!(store.replace(&AdKind::Slot, &old, None)),
                    None => drop(store.put(&AdKind::Slot, record).unwrap()),
                }
            }
            followed.follow(store.snapshot(&AdKind::Slot));
            let taken = Census::take(store.snapshot(&AdKind::Slot), settings.clone(), 0);
            assert_eq!(summary(&followed), summary(&taken), "seed {seed}");
        }
    }
}

fn advertise(census: &mut Census, text: &str, claim: &str) {
    census.follow([Arc::new(slot(0, text, claim))].into_iter().collect());
}

#[test]
fn a_slot_is_new_when_it_comes_free_but_not_when_it_is_only_refreshed() {
    let mut census = census("", &[]);
    for (text, claim, is_new) in [
        ("Cpus = 1; LoadAvg = 0.1", "a", true),
        ("Cpus = 1; LoadAvg = 0.2", "a", false),
        ("Cpus = 2", "a", true),
        ("Cpus = 2", "b", true),
        (r#"Cpus = 2; State = "Claimed"; RemoteUser = "ann""#, "c", false),
    ] {
        census.new.clear();
        advertise(&mut census, text, claim);
        assert_eq!(census.new.len(), usize::from(is_new), "{text}");
    }
}

#[test]
fn a_slot_that_was_handed_out_is_charged_until_its_claim_shows_or_lapses() {
    let seconds = Duration::from_secs;
    let carved = "PartitionableSlot = true";
    for (first, update, ends) in [
        ("Cpus = 1", None, seconds(120)),
        ("Cpus = 1", Some(("UpdateSequenceNumber = 2", "claim0")), seconds(10)),
        ("Cpus = 1", Some((r#"State = "Matched""#, "claim0")), seconds(120)),
        ("Cpus = 1", Some((r#"State = "Claimed"; RemoteUser = "ben""#, "claim0")), seconds(0)),
        (carved, Some((carved, "next")), SETTLING),
    ] {
        let mut census = census("", &[first]);
        let mut handouts = Handouts::default();
        let start = Instant::now();
        let charge = Charge { user: "ann".into(), weight: 1.0, part: None, limits: "db".into(), is_promise: false };
        let record = census.offers["s0"].record.clone();
        handouts.add(&mut census, &record, "claim0".into(), charge);
        handouts.review(&mut census, SETTLING, start + seconds(999));
        assert!(handouts.has("s0"), "it lapsed before it was sent");
        handouts.note_sent("s0", "claim0", start);
        update.inspect(|(text, claim)| advertise(&mut census, text, claim));
        for age in [seconds(0), ends / 2, ends] {
            handouts.review(&mut census, SETTLING, start + age);
            let state = [handouts.has("s0"), census.tally.held("ann").usage.slots == 1, census.tally.limits.len() == 1];
            assert_eq!(state, [age < ends; 3], "{update:?} after {age:?}");
        }
    }
}
