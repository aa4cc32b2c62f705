//! Reading slots, following their changes, and charging for matches that are pending.

use std::time::Duration;

use eyrie_host::Instant;
use eyrie_store::{AdKind, AdStore};
use fastrand::Rng;

use super::*;
use crate::accountant::WeightedUsage;
use crate::pending_matches::{PSLOT_SETTLING_TIME, PendingMatches};
use crate::pool::tests::{pool, slot};
use crate::settings::tests::settings;

fn inventory(knobs: &str, slots: &[&str]) -> SlotInventory {
    SlotInventory::take(pool(slots).slots, settings(knobs).unwrap().into(), 0)
}

fn free(inventory: &SlotInventory) -> Vec<&str> {
    inventory.offers.iter().filter(|(_, offer)| offer.summary.role == SlotRole::Free).map(|(key, _)| &**key).collect()
}

#[test]
fn usage_comes_from_claimed_slots_and_only_live_free_slots_are_offered() {
    let claimed = r#"State = "Claimed"; RemoteUser = "ann"; Cpus = 4; ConcurrencyLimits = "DB:2""#;
    let inventory =
        inventory("", &[claimed, claimed, "Offline = true", "Absent = true", "Cpus = 2", r#"MyAddress = "<other:1>""#]);
    assert_eq!(inventory.slot_usage.held("ann").usage, WeightedUsage { slots: 2, weight: 8.0 });
    assert_eq!(
        (inventory.slot_usage.slots, inventory.slot_usage.pool.weight, inventory.slot_usage.limits["db"]),
        (5, 12.0, 4.0)
    );
    assert_eq!(free(&inventory), ["s4"]);
}

#[test]
fn a_slot_that_asks_for_unsupported_matching_is_reported() {
    assert_eq!(inventory("", &["WantClaiming = true; WantAdRevaluate = false"]).warning, None);
    for request in ["WantAdRevaluate = true", "WantClaiming = false"] {
        let warning = inventory("", &["Cpus = 1", request]).warning.unwrap();
        assert!(warning.contains(&format!("slot \"s1\" sets {request}")), "{warning}");
    }
}

#[test]
fn constraints_keep_slots_out_of_the_pool_or_only_out_of_the_pie() {
    let knobs = "NEGOTIATOR_SLOT_CONSTRAINT = Cpus > 1\nNEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT = Cpus > 2\n\
                 NEGOTIATOR_TRIM_SHUTDOWN_THRESHOLD = 60";
    let inventory = inventory(knobs, &["Cpus = 1", "Cpus = 2", "Cpus = 4", "Cpus = 8; DaemonShutdown = time() > 30"]);
    assert_eq!((free(&inventory), inventory.slot_usage.pool.weight), (vec!["s1", "s2"], 12.0));
}

#[test]
fn a_preempting_claim_counts_against_a_share_but_not_a_priority() {
    let inventory = inventory("", &[r#"State = "Claimed"; RemoteUser = "ann"; PreemptingUser = "ben"; Cpus = 4"#]);
    let held = ["ann", "ben"].map(|user| inventory.slot_usage.held(user));
    assert_eq!(held.map(|held| (held.usage.weight, held.against_share())), [(4.0, 4.0), (0.0, 4.0)]);
}

#[test]
fn the_administrator_can_remove_significant_attributes() {
    let inventory = inventory("", &["Start = TARGET.Project && TARGET.DiskUsage && slot2_State && Owner"]);
    assert_eq!(listed(&inventory.significant), "Cpus,Memory,Owner,Project");
}

#[test]
fn following_changes_gives_what_reading_every_slot_gives() {
    let knobs = "GROUP_NAMES = a, b\nEYRIE_PARTITION_BY = Site\nNEGOTIATOR_SLOT_CONSTRAINT = Cpus != 3";
    let settings = Arc::new(settings(knobs).unwrap());
    let figures = |SlotInventory { slot_usage, offers, .. }: &SlotInventory| {
        let held =
            ["a.ann@x", "b.ben@x"].map(|user| (slot_usage.held(user).usage, slot_usage.held(user).against_share()));
        let partitions = [slot_usage.pool.clone(), slot_usage.partition("0"), slot_usage.partition("1")];
        let partitions = partitions.map(|partition| {
            (partition.weight, [1, 2].map(|group| partition.usage.get(group).map_or(0.0, |held| *held)))
        });
        let offers = Vec::from_iter(offers.values().map(|offer| Arc::as_ptr(&offer.record)));
        (slot_usage.slots, slot_usage.least_weight(), slot_usage.limits.clone(), held, partitions, offers)
    };
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let store = AdStore::default();
        let mut followed = SlotInventory::take(AdSnapshot::default(), settings.clone(), 0);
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
            let taken = SlotInventory::take(store.snapshot(&AdKind::Slot), settings.clone(), 0);
            assert_eq!(figures(&followed), figures(&taken), "seed {seed}");
        }
    }
}

fn advertise(inventory: &mut SlotInventory, text: &str, claim: &str) {
    inventory.follow([Arc::new(slot(0, text, claim))].into_iter().collect());
}

#[test]
fn a_slot_is_new_when_it_comes_free_but_not_when_it_is_only_refreshed() {
    let mut inventory = inventory("", &[]);
    for (text, claim, is_new) in [
        ("Cpus = 1; LoadAvg = 0.1", "a", true),
        ("Cpus = 1; LoadAvg = 0.2", "a", false),
        ("Cpus = 2", "a", true),
        ("Cpus = 2", "b", true),
        (r#"Cpus = 2; State = "Claimed"; RemoteUser = "ann""#, "c", false),
    ] {
        inventory.new.clear();
        advertise(&mut inventory, text, claim);
        assert_eq!(inventory.new.len(), usize::from(is_new), "{text}");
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
        (carved, Some((carved, "next")), PSLOT_SETTLING_TIME),
    ] {
        let mut inventory = inventory("", &[first]);
        let mut pending_matches = PendingMatches::default();
        let start = Instant::now();
        let charge = MatchCharge {
            user: "ann".into(),
            weight: 1.0,
            partition: None,
            limits: "db".into(),
            stage: ClaimStage::Running,
        };
        let record = inventory.offers["s0"].record.clone();
        pending_matches.add(&mut inventory, &record, "claim0".into(), charge);
        pending_matches.review(&mut inventory, PSLOT_SETTLING_TIME, start + seconds(999));
        assert!(pending_matches.has("s0"), "it lapsed before it was sent");
        pending_matches.note_sent("s0", "claim0", start);
        if let Some((text, claim)) = update {
            advertise(&mut inventory, text, claim);
        }
        for age in [seconds(0), ends / 2, ends] {
            pending_matches.review(&mut inventory, PSLOT_SETTLING_TIME, start + age);
            let state = [
                pending_matches.has("s0"),
                inventory.slot_usage.held("ann").usage.slots == 1,
                inventory.slot_usage.limits.len() == 1,
            ];
            assert_eq!(state, [age < ends; 3], "{update:?} after {age:?}");
        }
    }
}
