//! Saving and restoring ads, also under a config that has changed.

use eyrie_classad::Secrets;
use eyrie_config::{Config, ConfigSource};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const NOW: i64 = 1000;

fn record(name: &str, more: &[&str]) -> AdRecord {
    let (ad, secrets) = Ad::from_lines(more, &[]).unwrap();
    let ad = ad.edit().set("Name", name).build();
    AdRecord { key: name.into(), ad, secrets, private: None, expires: NOW + 1, origin: CollectorOrigin::default() }
}

fn written(contents: &CollectorContents, own: &[AdKind]) -> Vec<u8> {
    let own = OwnAds { kinds: own.into(), machine: Some("here".into()) };
    let saved = contents.save(&own, NOW);
    let mut bytes = Vec::new();
    let mut out = ArchiveWriter::new(&mut bytes);
    saved.write(&mut out);
    out.finish().unwrap();
    bytes
}

/// The configs are those of TOP, and of its view SUB if there are two.
fn restored(mut bytes: &[u8], configs: &[&str]) -> io::Result<(CollectorContents, RestoreCounts)> {
    let read = |text| {
        CollectorSettings::read(&Config::load(&ConfigSource::text(text), "COLLECTOR", None).unwrap(), Vec::new())
    };
    let settings: Vec<_> = configs.iter().map(|text| read(text).unwrap()).collect();
    let tree = [("TOP", None), ("SUB", Some("TOP"))].into_iter().zip(&settings);
    let collectors: Vec<_> =
        tree.map(|((name, parent), settings)| StartingCollector { name, parent, settings }).collect();
    let mut counts = RestoreCounts::default();
    CollectorContents::restore(&mut ArchiveReader::new(&mut bytes), "TOP", &collectors, NOW, &mut counts)
        .map(|new| (new, counts))
}

fn keys(contents: &CollectorContents, kind: &AdKind) -> String {
    contents.store.snapshot(kind).iter().map(|record| &*record.key).collect::<Vec<_>>().join(" ")
}

fn of_every_kind() -> CollectorContents {
    let contents = CollectorContents::default();
    let origin = contents.store.view("SUB", CollectorOrigin::default());
    for kind in KINDS.into_iter().chain(["glidefactory", "Machine"].map(|name| AdKind::Generic(name.into()))) {
        let private = PrivateAd { rest: Some(record("rest", &[]).ad), secrets: Secrets::of("ClaimId", "hush") };
        let record = record(&format!("{kind:?}"), &["Capability = \"shh\"", "Start = Cpus > 1"]);
        contents.store.put(&kind, AdRecord { private: Some(private), origin, ..record }).unwrap();
    }
    contents
}

#[test]
fn every_kind_comes_back_with_its_secrets_expiry_and_view() {
    let old = of_every_kind();
    let (new, counts) = restored(&written(&old, &[]), &["", ""]).unwrap();
    assert_eq!(counts, RestoreCounts { ads: 15, expired: 0, refused: 0 });
    for kind in old.store.kinds() {
        let [old, new] = [&old, &new].map(|of| of.store.get(&kind, &format!("{kind:?}")).unwrap());
        assert_eq!(format!("{new:?}"), format!("{old:?}"));
        assert!(new.secrets == old.secrets);
        assert_eq!(new.private.as_ref().unwrap().secrets.expose("ClaimId").as_deref(), Some("hush"));
    }
    let without_view = restored(&written(&old, &[]), &[""]).unwrap().0;
    assert_eq!(without_view.store.get(&AdKind::Slot, "Slot").unwrap().origin, CollectorOrigin::default());
}

#[test]
fn an_ad_faces_the_requirements_of_its_view_and_of_those_above() {
    let old = CollectorContents::default();
    let origin = old.store.view("SUB", CollectorOrigin::default());
    for (name, origin) in [("a", origin), ("b", origin), ("c", origin), ("B2", CollectorOrigin::default())] {
        old.store
            .put(&AdKind::Slot, AdRecord { origin, ..record(name, &["AuthenticatedIdentity = \"w@x\""]) })
            .unwrap();
    }
    let top =
        "COLLECTOR_REQUIREMENTS = Name != \"a\" && (Name == \"B2\" || AuthenticatedIdentity == \"condor@family\")";
    let (new, counts) =
        restored(&written(&old, &[]), &[top, "COLLECTOR_REQUIREMENTS = !regexp(\"^b\", Name, \"i\")"]).unwrap();
    assert_eq!((keys(&new, &AdKind::Slot).as_str(), counts.refused), ("c B2", 2));
}

#[test]
fn slots_that_are_away_are_left_to_the_journal_and_expired_ones_stay_only_to_become_absent() {
    let old = CollectorContents::default();
    for record in
        [record("up", &[]), record("asleep", &["Offline = true"]), AdRecord { expires: NOW - 1, ..record("late", &[]) }]
    {
        old.store.put(&AdKind::Slot, record).unwrap();
    }
    let slots = |config| keys(&restored(&written(&old, &[]), &[config]).unwrap().0, &AdKind::Slot);
    assert_eq!(slots(""), "up asleep");
    assert_eq!(slots("COLLECTOR_PERSISTENT_AD_LOG = /log"), "up");
    assert_eq!(slots("COLLECTOR_PERSISTENT_AD_LOG = /log\nABSENT_REQUIREMENTS = true"), "up late");
}

#[test]
fn the_ads_of_this_process_are_not_saved() {
    let old = CollectorContents::default();
    let family = "AuthenticationMethod = \"FAMILY\"";
    let eyrie = "EyrieVersion = \"1\"";
    for kind in [AdKind::Master, AdKind::Negotiator] {
        for record in [record("own", &[family, eyrie]), record("remote", &[eyrie]), record("stock", &[family])] {
            old.store.put(&kind, record).unwrap();
        }
    }
    let new = restored(&written(&old, &[AdKind::Master]), &[""]).unwrap().0;
    assert_eq!([keys(&new, &AdKind::Master), keys(&new, &AdKind::Negotiator)], ["remote stock", "own remote stock"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn damaged_bytes_give_an_error_or_no_more_ads_than_there_were(at: prop::sample::Index, byte: u8) {
        let mut bytes = written(&of_every_kind(), &[]);
        let at = at.index(bytes.len());
        prop_assert!(restored(&bytes[..at], &[""]).is_err());
        bytes[at] = byte;
        prop_assert!(restored(&bytes, &[""]).map_or(0, |(_, counts)| counts.ads) <= 15);
    }
}

#[test]
fn the_slots_of_this_masters_startd_are_not_saved() {
    let old = CollectorContents::default();
    let family = "AuthenticationMethod = \"FAMILY\"";
    let here = "Machine = \"here\"";
    for record in [record("own", &[family, here]), record("glidein", &[here]), record("forwarded", &[family])] {
        old.store.put(&AdKind::Slot, record).unwrap();
    }
    let new = restored(&written(&old, &[]), &[""]).unwrap().0;
    assert_eq!(keys(&new, &AdKind::Slot), "glidein forwarded");
}
