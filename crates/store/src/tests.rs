//! The store against a plain map, and the prefilter against plain evaluation.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::{Ad, Secrets};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

fn ad(lines: &[&str]) -> Ad {
    Ad::from_lines(lines, &[]).unwrap().0
}

fn record(key: u8, expires: i64) -> AdRecord {
    let ad = Ad::builder().set("MyAddress", format!("host{}", key / 4)).build();
    AdRecord {
        key: key.to_string().into(),
        ad,
        secrets: Secrets::default(),
        private: None,
        expires,
        origin: CollectorOrigin::default(),
    }
}

fn contents(snapshot: &AdSnapshot) -> BTreeMap<Box<str>, i64> {
    snapshot.iter().map(|record| (record.key.clone(), record.expires)).collect()
}

const NAMES: [&str; 10] = ["A", "B", "C", "D", "E", "F", "G", "H", "I", "J"];
const VALUES: [&str; 9] = [r#""x""#, r#""X""#, r#""y""#, r#""q\"""#, r#"strcat("x")"#, "A", "1", "undefined", r#""""#];

fn constraint() -> impl Strategy<Value = String> {
    let scope = prop::sample::select(&["", "", "MY.", "TARGET."]);
    let operator = prop::sample::select(&["==", "==", "==", "=?=", "!="]);
    let test = (scope, prop::sample::select(&NAMES), operator, prop::sample::select(&VALUES))
        .prop_map(|(scope, name, operator, value)| format!("{scope}{name} {operator} {value}"));
    test.prop_recursive(3, 8, 3, |inner| {
        let joint = prop::sample::select(&[" && ", " || ", " || ", " && !"]);
        (prop::collection::vec(inner, 2..4), joint).prop_map(|(parts, joint)| format!("({})", parts.join(joint)))
    })
}

/// Takes one step at a time, as a scan that pauses after each would.
fn prefiltered(snapshot: &AdSnapshot, prefilter: &StringPrefilter) -> Vec<Arc<AdRecord>> {
    let step = |from| snapshot.prefiltered_from(from, prefilter).next();
    std::iter::successors(step(0), |(next, _)| step(*next)).filter_map(|(_, record)| record.cloned()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 50, ..ProptestConfig::default() })]

    #[test]
    fn a_prefilter_loses_no_ad_that_meets_the_constraint(
        rounds in prop::collection::vec((
            prop::collection::vec((0..150u8, prop::collection::vec(prop::sample::select(&VALUES), 0..10)), 0..100),
            prop::collection::vec(constraint(), 1..8),
        ), 1..5),
    ) {
        let store = AdStore::default();
        let mut snapshots = Vec::new();
        for (changes, constraints) in rounds {
            for (key, values) in changes {
                let lines: Vec<_> = NAMES.iter().zip(&values).map(|(name, value)| format!("{name} = {value}")).collect();
                let new = AdRecord { ad: Ad::from_lines(&lines, &[]).unwrap().0, ..record(key, 0) };
                if store.put(&AdKind::Slot, new).unwrap().is_some() && values.is_empty() {
                    store.replace(&AdKind::Slot, &store.get(&AdKind::Slot, &key.to_string()).unwrap(), None);
                }
            }
            // Pages are changed in place in some rounds, and copied in others.
            snapshots.push(store.snapshot(&AdKind::Slot));
            for (snapshot, text) in snapshots.iter().flat_map(|one| constraints.iter().map(move |text| (one, text))) {
                let constraint = eyrie_classad::Expr::parse(text).unwrap();
                let meets = |record: &&Arc<AdRecord>| constraint.eval(&eyrie_classad::EvalContext::new(0).my(&record.ad)).is_true();
                let plain: Vec<_> = snapshot.iter().filter(meets).map(|record| record.key.clone()).collect();
                let passed = prefiltered(snapshot, &StringPrefilter::new(&constraint));
                prop_assert_eq!(passed.iter().filter(meets).map(|record| record.key.clone()).collect::<Vec<_>>(), plain, "{}", text);
            }
            snapshots.truncate(constraints.len() % 2);
        }
    }

    #[test]
    fn the_store_acts_as_a_map_and_its_snapshots_as_copies(
        rounds in prop::collection::vec(prop::collection::vec((any::<u8>(), prop::option::of(0..50i64)), 0..200), 1..5),
    ) {
        let store = AdStore::default();
        let mut model = BTreeMap::new();
        for (now, changes) in (0..).step_by(5).zip(rounds) {
            let before = store.snapshot(&AdKind::Slot);
            let mut follower = model.clone();
            for (key, expires) in changes {
                let name: Box<str> = key.to_string().into();
                let (old, expected) = match expires {
                    Some(expires) => (store.put(&AdKind::Slot, record(key, expires)).unwrap(), model.insert(name, expires)),
                    None => {
                        let old = store.get(&AdKind::Slot, &name).filter(|old| store.replace(&AdKind::Slot, old, None));
                        (old, model.remove(&name))
                    }
                };
                prop_assert_eq!(old.map(|old| old.expires), expected);
            }
            for expired in store.expired(&AdKind::Slot, now) {
                store.replace(&AdKind::Slot, &expired, None);
            }
            model.retain(|_, expires| *expires >= now);
            let after = store.snapshot(&AdKind::Slot);
            prop_assert_eq!(&contents(&before), &follower);
            prop_assert_eq!((&contents(&after), store.count(&AdKind::Slot)), (&model, model.len()));

            for old in after.changes_since(&before).filter_map(|[old, _]| old) { follower.remove(&old.key); }
            follower.extend(after.changes_since(&before).filter_map(|[_, new]| new).map(|new| (new.key.clone(), new.expires)));
            prop_assert_eq!(&follower, &model);
        }
    }
}

#[test]
fn a_prefilter_passes_over_nearly_all_other_machines() {
    let snapshot: AdSnapshot = (0..=255).map(|key| Arc::new(record(key, 0))).collect();
    let constraint = eyrie_classad::Expr::parse(r#"Cpus > 0 && (Name == "x" || MyAddress == "HOST7")"#).unwrap();
    // Hashes are short, so another host or two may slip through.
    assert!((4..=16).contains(&prefiltered(&snapshot, &StringPrefilter::new(&constraint)).len()));
}

#[test]
fn a_removal_that_was_overtaken_by_an_update_does_nothing() {
    let store = AdStore::default();
    store.put(&AdKind::Slot, record(1, 10)).unwrap();
    let old = store.put(&AdKind::Slot, record(1, 20)).unwrap().unwrap();
    assert!(!store.replace(&AdKind::Slot, &old, None));
    assert_eq!(store.get(&AdKind::Slot, "1").unwrap().expires, 20);
}

#[test]
fn a_daemons_latest_ad_is_found_by_its_address() {
    let store = AdStore::default();
    for key in [4, 5, 8] {
        store.put(&AdKind::Slot, record(key, 0)).unwrap();
    }
    assert_eq!(&*store.latest_from(&AdKind::Slot, "\"host1\"").unwrap().key, "5");
}

#[test]
fn invented_types_are_capped_and_leave_with_their_last_ad() {
    let store = AdStore::default();
    let kind = |n: usize| AdKind::named(&format!("type{n}"));
    let one = record(1, 0);
    for n in 0..MAX_KINDS {
        store.put(&kind(n), one.clone()).unwrap();
    }
    assert_eq!(store.put(&kind(MAX_KINDS), one.clone()).unwrap_err(), StoreFull::Kinds);
    store.replace(&kind(0), &store.get(&AdKind::named("TYPE0"), "1").unwrap(), None);
    assert!(store.put(&kind(MAX_KINDS), one).is_ok());
}

#[test]
fn a_projection_brings_what_its_expressions_need_once() {
    let ad = ad(&["Start = a + MY.B + TARGET.C", "A = Start + D", "B = 1", "C = 2", "D = B", "E = 3"]);
    let names =
        |list| Projection::parse(list).of(&ad).iter().map(|attribute| attribute.name().to_string()).collect::<Vec<_>>();
    assert_eq!(names("start, Missing START"), ["start", "a", "B", "D"]);
    assert_eq!(names("").len(), 6);
}

#[test]
fn a_view_reaches_the_views_below_it_and_keeps_its_origin_when_it_moves() {
    let store = AdStore::default();
    let top = CollectorOrigin::default();
    let [left, right] = ["LEFT", "RIGHT"].map(|name| store.view(name, top));
    let leaf = store.view("LEAF", left);
    let seen = |view| [top, left, right, leaf].map(|origin| store.visible_from(view).has(origin));
    assert_eq!([seen(top), seen(left)], [[true; 4], [false, true, false, true]]);
    assert_eq!(store.view("leaf", right), leaf);
    assert_eq!([seen(left), seen(right)], [[false, true, false, false], [false, false, true, true]]);
    store.view("RIGHT", leaf);
    assert_eq!(seen(left), [false, true, false, false]);
}

#[test]
fn keys_follow_the_kind() {
    assert_eq!(AdKind::Slot.key(&ad(&["Machine = \"m\"", "SlotID = 2"])).unwrap(), "m:2");
    assert_eq!(
        AdKind::Submitter.key(&ad(&["Name = \"a\"", "ScheddName = \"s\"", "MyAddress = \"<h:1>\""])).unwrap(),
        "as"
    );
    assert_eq!(AdKind::License.key(&ad(&["Name = \"a\""])), Err("Name and MyAddress"));
}
