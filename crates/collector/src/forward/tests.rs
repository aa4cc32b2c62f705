//! The backlog against a model of a parent, and what the policy lets through.

use std::collections::{BTreeMap, BTreeSet};

use eyrie_classad::{Ad, Expr, Name, Secrets};
use eyrie_store::{AdKind, AdRecord, CollectorOrigin, PrivateAd};
use eyrie_wire::{Message, Stream};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::backlog::{AdId, ForwardBacklog, MAX_WAITING};
use super::policy::{ForwardFilter, ForwardPolicy};
use super::{item, trail};

fn id(number: impl ToString) -> AdId {
    (AdKind::Slot, number.to_string().into())
}

fn slot(lines: &[&str], claim: &str) -> AdRecord {
    let (ad, secrets) = Ad::from_lines(&[&["MyType = \"Machine\"", "Name = \"a\""], lines].concat(), &[]).unwrap();
    let private = Some(PrivateAd { rest: None, secrets: Secrets::of("ClaimId", claim) });
    AdRecord { key: "a".into(), ad, secrets, private, expires: 0, origin: CollectorOrigin::default() }
}

/// A child and a parent that, like HTCondor, hangs up on an ad that it refuses.
#[derive(Default)]
struct ChildAndParent {
    backlog: ForwardBacklog,
    child: BTreeMap<Box<str>, usize>,
    parent: BTreeMap<Box<str>, usize>,
    refused: BTreeSet<Box<str>>,
    reported: BTreeSet<Box<str>>,
    has_hung_up: bool,
    sent: usize,
}

impl ChildAndParent {
    /// False when there is nothing left to do.
    fn step(&mut self) -> bool {
        if self.backlog.begin_catch_up() {
            self.backlog.catch_up(self.child.keys().map(id));
        }
        if let Some(((_, key), invalidation)) = self.backlog.next() {
            self.sent += 1;
            match (invalidation, self.child.get(&key)) {
                _ if self.has_hung_up => {}
                (Some(_), _) => _ = self.parent.remove(&key),
                (None, Some(_)) if self.refused.contains(&key) => self.has_hung_up = true,
                (None, version) => self.parent.extend(version.map(|&version| (key, version))),
            }
        } else if std::mem::take(&mut self.has_hung_up) {
            self.reported.extend(self.backlog.fail().map(|(_, key)| key));
        } else if self.backlog.needs_confirming() {
            self.backlog.confirm();
        } else {
            return false;
        }
        true
    }

    fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "it never comes to rest");
    }

    fn update(&mut self, key: impl ToString, version: usize) {
        self.child.insert(key.to_string().into(), version);
        self.backlog.update(id(key));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 300, ..ProptestConfig::default() })]

    #[test]
    fn the_parent_ends_with_exactly_the_ads_that_it_accepts_whatever_befalls_the_link(
        refused in prop::collection::btree_set(0..30u8, 0..10),
        events in prop::collection::vec((0..24u8, 0..30u8), 0..400),
    ) {
        let mut pair = ChildAndParent { refused: refused.iter().map(|key| id(key).1).collect(), ..ChildAndParent::default() };
        for (version, (event, key)) in events.into_iter().enumerate() {
            match event {
                0..8 => pair.update(key, version),
                8..12 if pair.child.remove(&id(key).1).is_some() => pair.backlog.invalidate(id(key), Ad::default()),
                12 | 13 => {
                    // An outage, which for 13 is a restart.
                    pair.parent.retain(|_, _| event == 12);
                    pair.backlog.start_over();
                    pair.has_hung_up = false;
                }
                14 => pair.backlog.fall_behind(),
                _ => (0..key % 8).for_each(|_| _ = pair.step()),
            }
        }
        pair.settle();
        pair.child.retain(|key, _| !pair.refused.contains(key));
        prop_assert_eq!(pair.parent, pair.child);
        prop_assert!(pair.reported.is_subset(&pair.refused));
    }
}

#[test]
fn an_ad_that_was_refused_before_makes_no_other_go_twice() {
    let mut pair = ChildAndParent { refused: [id(500).1].into(), ..ChildAndParent::default() };
    for version in 0..2 {
        pair.sent = 0;
        for key in 0..2000 {
            pair.update(key, version);
        }
        pair.settle();
    }
    assert_eq!((pair.sent, pair.parent.len(), &pair.reported), (2000, 1999, &pair.refused));
}

#[test]
fn the_backlog_is_bounded_and_owes_a_catch_up_for_what_it_dropped() {
    let mut backlog = ForwardBacklog::default();
    assert!(backlog.begin_catch_up());
    for key in 0..MAX_WAITING + 10 {
        backlog.update(id(key));
        backlog.invalidate(id(format!("gone{key}")), Ad::default());
    }
    let next = || {
        backlog.confirm();
        backlog.next()
    };
    let items: Vec<_> = std::iter::from_fn(next).collect();
    assert_eq!((items.len(), &items[0].0), (2 * MAX_WAITING, &id("gone10")));
    assert!(backlog.begin_catch_up());
}

#[test]
fn a_filter_passes_watched_changes_and_one_update_in_each_interval() {
    let policy = ForwardPolicy {
        filter: Some(ForwardFilter { watched: ["state", "ClaimId"].map(Name::new).into(), interval: 100 }),
        ..ForwardPolicy::default()
    };
    let is_news = |old: &AdRecord, new: &AdRecord| policy.is_news(&AdKind::Slot, Some(old), new);
    let at = |time: i64, line, claim| slot(&[&format!("LastHeardFrom = {time}"), line], claim);
    let old = at(0, "State = 1", "x");
    assert!(is_news(&old, &at(0, "State = 2", "x")) && is_news(&old, &at(0, "State = 1", "y")));
    assert!(!is_news(&at(0, "Load = 1", "x"), &at(0, "Load = 2", "x")));
    assert!(policy.is_news(&AdKind::Slot, None, &old) && policy.is_news(&AdKind::Master, Some(&old), &old));
    assert_eq!((0..500).filter(|&time| is_news(&at(time, "A = 1", "x"), &at(time + 1, "A = 1", "x"))).count(), 5);
}

#[test]
fn a_list_of_types_replaces_the_default() {
    let covered = |types: &[&str]| {
        let policy =
            ForwardPolicy { types: types.iter().map(|&name| name.into()).collect(), ..ForwardPolicy::default() };
        let covers = |name| policy.covers(&AdKind::named(name), &Ad::builder().set("MyType", name).build());
        ["Machine", "Slot", "StartD", "Submitter", "DaemonMaster"].map(covers)
    };
    assert_eq!(covered(&[]), [true, true, true, true, false]);
    assert_eq!(covered(&["machine", "DaemonMaster"]), [true, true, false, false, true]);
}

#[test]
fn a_forwarded_ad_yields_only_to_one_that_is_newer_by_both_clock_and_count() {
    let ad = |heard: i64, number: i64| {
        Ad::builder().set("LastHeardFrom", heard).set("DaemonStartTime", 1).set("UpdateSequenceNumber", number).build()
    };
    let stored = ad(10, 5);
    let yields = |ad: Ad| trail::is_overtaken(&ad.edit().set(trail::ATTRIBUTE, "child").build(), &stored);
    assert_eq!([ad(9, 4), ad(9, 6), ad(11, 4), ad(10, 5)].map(yields), [true, false, false, false]);
    assert!(!trail::is_overtaken(&ad(9, 4), &stored));
}

async fn forwarded(record: &AdRecord, policy: &ForwardPolicy) -> Message {
    let (near, far) = tokio::io::duplex(1 << 16);
    let [mut near, mut far] = [near, far].map(|end| Stream::new(end, std::time::Duration::from_secs(60)));
    let mut message = near.message();
    item::write_update(&mut message, record, policy, "ours", 0);
    near.send(&mut message).await.unwrap();
    far.receive().await.unwrap()
}

#[tokio::test]
async fn a_projection_keeps_the_trail_and_a_claimed_slot_may_lose_its_private_ad() {
    let record = slot(&["State = \"Claimed\"", "Capability = \"c\"", "EyrieForwardedBy = \"theirs\""], "x");
    let mut whole = forwarded(&record, &ForwardPolicy { claimed_private_ads: true, ..ForwardPolicy::default() }).await;
    assert_eq!(whole.ad_with_secrets().unwrap().1.expose("Capability").unwrap(), "c");
    assert_eq!(whole.ad_with_secrets().unwrap().1.expose("ClaimId").unwrap(), "x");

    let projection = Expr::parse("State == \"Claimed\" ? \"Name\" : \"\"").ok();
    let mut cut = forwarded(&record, &ForwardPolicy { projection, ..ForwardPolicy::default() }).await;
    let (ad, secrets) = cut.ad_with_secrets().unwrap();
    assert!(trail::has(&ad, "ours") && trail::has(&ad, "theirs") && !trail::has(&ad, "other"));
    assert!(ad.iter().count() == 2 && secrets.is_empty() && cut.is_finished());
}

#[test]
fn an_invalidation_has_the_key_of_its_ad_for_every_kind() {
    let names = ["Name", "Machine", "MyAddress", "ScheddName", "NegotiatorName", "HashName", "Owner"];
    let ad = names.into_iter().fold(&mut Ad::builder(), |ad, name| ad.set(name, name)).build();
    for name in ["Machine", "StartD", "Submitter", "Accounting", "Grid", "License", "CkptServer", "glideresource"] {
        let kind = AdKind::named(name);
        let ad = ad.edit().set("MyType", name).build();
        let query = item::invalidation(&kind, &ad, &Ad::default(), "ours");
        assert_eq!(kind.key(&query).unwrap(), kind.key(&ad).unwrap());
        assert_eq!(query.string("TargetType").unwrap(), name);
    }
}
