//! Generated and grown ads, as a collector receives them.

use std::collections::HashSet;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_wire::{Cipher, Protection, SessionKey, Stream};

use super::*;
use crate::GlideinLayout;

const NOW: i64 = 1_800_000_000;

/// The public ad and the claim ids, as a collector reads them.
async fn received(startd: &SimulatedStartd<'_>, slot: usize, now: i64) -> (Ad, Secrets) {
    let (near, far) = tokio::io::duplex(1 << 20);
    let mut near = Stream::new(near, Duration::from_secs(60));
    let mut far = Stream::new(far, Duration::from_secs(60));
    for stream in [&mut near, &mut far] {
        stream.protect(Protection { key: SessionKey::new(Cipher::Aes, &[7; 32]), encrypt: true, sign: true }).unwrap();
    }
    let mut message = near.message();
    startd.write_update(slot, now, &mut message);
    near.send(&mut message).await.unwrap();
    let mut message = far.receive().await.unwrap();
    let ads = (message.ad().unwrap(), message.ad_with_secrets().unwrap().1);
    assert!(message.is_finished());
    ads
}

fn lines(ad: &Ad) -> HashSet<String> {
    ad.to_string().lines().map(String::from).collect()
}

#[tokio::test]
async fn generated_ads_are_as_large_and_as_varied_as_real_ones() {
    let catalog = GlideinCatalog::generated(1);
    let layout = GlideinLayout::new(600, 120, 1);
    let mut attributes = 0;
    let mut bytes = 0;
    let mut changed = 0;
    let mut all = HashSet::new();
    let mut names = HashSet::new();
    let mut kinds = HashSet::new();
    let mut shapes = HashSet::new();
    for (number, &slots) in (0..).zip(&layout.0) {
        let mut startd = SimulatedStartd::new(&catalog, number, slots as usize, 9, NOW);
        startd.set_ccb_contact("127.0.0.1:9618?addrs=127.0.0.1-9618&noUDP&sock=collector#1798210739000001");
        for slot in 0..startd.slots() {
            let (ad, secrets) = received(&startd, slot, NOW).await;
            startd.sequence += 1;
            let before = lines(&ad);
            let after = lines(&received(&startd, slot, NOW + 300).await.0);
            startd.sequence -= 1;
            attributes += before.len();
            bytes += ad.to_string().len();
            changed += after.difference(&before).count();
            all.extend(before);
            let name = ad.string("Name").unwrap().into_owned();
            assert!(is_claim_of(&secrets.expose("ClaimId").unwrap(), &name) && names.insert(name));
            kinds.insert(ad.string("SlotType").unwrap().into_owned());
            if slot == 0 {
                shapes.insert(Vec::from_iter(ad.iter().map(|one| one.name().as_str().to_owned())));
            }
        }
    }
    let means = [attributes, bytes, changed, all.len()].map(|sum| sum / 600);
    // A pool grown from real ads gains 38 new lines with each slot.
    let [560..=590, 25_500..=27_000, 26..=29, 38..=80] = means else { panic!("{means:?}") };
    assert!(kinds.len() == 3 && shapes.len() > 90, "{kinds:?}, {} sets of names", shapes.len());
}

#[tokio::test]
async fn the_seed_decides_the_pool_and_a_change_of_state_only_its_slot() {
    let catalogs = [1, 1, 2].map(GlideinCatalog::generated);
    let mut one = SimulatedStartd::new(&catalogs[0], 5, 3, 9, NOW);
    let same = SimulatedStartd::new(&catalogs[1], 5, 3, 9, NOW);
    let other = SimulatedStartd::new(&catalogs[2], 5, 3, 9, NOW);
    let text = async |startd: &SimulatedStartd<'_>, slot| lines(&received(startd, slot, NOW).await.0);
    assert_eq!(text(&one, 1).await, text(&same, 1).await);
    assert_ne!(text(&one, 1).await, text(&other, 1).await);
    one.change_state(1);
    assert_ne!(text(&one, 1).await, text(&same, 1).await);
    assert_eq!(text(&one, 2).await, text(&same, 2).await);
}

fn dump(line_end: &str) -> String {
    let ad = |n| {
        format!(
            "MyType = \"Machine\"\nMachine = \"real{n}\"\nMyAddress = \"<192.0.2.{n}:9618>\"\nOSIssue = \"\\S\"\n\
             ClaimId = \"hush\"\nSerial = \"número {n}\"\nUuid = \"{n}\"\nMips = {n}\nLastHeardFrom = 5\n\n \n"
        )
    };
    format!("\u{feff}\n{}MyType = \"Scheduler\"", String::from_iter((0..10).map(ad))).replace('\n', line_end)
}

#[tokio::test]
async fn a_dump_grows_into_other_machines_without_its_addresses_or_secrets() {
    for line_end in ["\n", "\r\n"] {
        let catalog = GlideinCatalog::from_dump(dump(line_end).as_bytes(), 1).unwrap();
        assert_eq!(catalog.templates.len(), 10);
        let mut uuids = HashSet::new();
        for number in 0..50 {
            let (ad, secrets) = received(&SimulatedStartd::new(&catalog, number, 1, 9, NOW), 0, NOW).await;
            assert_eq!(ad.string("OSIssue").as_deref(), Some("\\S"));
            assert!(["192.0.2", "real", "LastHeardFrom"].iter().all(|word| !ad.to_string().contains(word)), "{ad}");
            assert_ne!(secrets.expose("ClaimId").unwrap(), "hush");
            uuids.insert(ad.string("Uuid").unwrap().into_owned());
        }
        assert_eq!(uuids.len(), 50);
    }
}

#[test]
fn what_is_no_dump_is_refused_with_its_line() {
    for (bytes, expected) in [
        (&b""[..], "no ad with MyType"),
        (b"A = 1\nslot1@host LINUX Claimed\n", "line 2 is not"),
        (b"A = 1\n\nB = 2\nC = (\"hush\"\n", "starts on line 3"),
        (b"\xff\xfeA\0 \0=\0", "UTF-16"),
        (&vec![b'a'; 2 << 20], "line 1 is over"),
    ] {
        let error = GlideinCatalog::from_dump(bytes, 1).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains("hush"), "{error}");
    }
}
