//! Ads behave as plain maps do, whatever storage they share.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// What an ad should hold: each name in lower case, with its text.
type ModelAd = BTreeMap<String, String>;

fn read(lines: &[String], relatives: &[&Ad]) -> Ad {
    Ad::from_lines(lines, relatives).unwrap().0
}

fn model(lines: &[String]) -> ModelAd {
    lines.iter().map(|line| split_line(line).unwrap()).map(|(name, text)| (name.to_lowercase(), text.into())).collect()
}

fn assert_holds(ad: &Ad, expected: &ModelAd) {
    // All cases share one picker, so that it meets both new and known name lists, and fills its cache.
    static PICKER: LazyLock<AttributePicker> =
        LazyLock::new(|| AttributePicker::new((0..400).map(|n| Name::new(&format!("a{n}"))).collect()));
    let picked = PICKER.pick(ad).into_iter().map(|a| (a.name().to_string(), a.text().to_string()));
    let named = |name: &str| name.strip_prefix('a').is_some_and(|n| n.parse().is_ok_and(|n: u32| n < 400));
    assert_eq!(picked.collect::<ModelAd>(), expected.clone().into_iter().filter(|(name, _)| named(name)).collect());
    let listed: Vec<_> = ad.iter().map(|a| (a.name().as_str().to_lowercase(), a.text().to_string())).collect();
    assert_eq!(listed.len(), expected.len());
    assert_eq!(&listed.into_iter().collect::<ModelAd>(), expected);
    for name in (0..120).map(|n| format!("a{n}")) {
        let wanted = expected.get(&name).map(String::as_str);
        assert_eq!(ad.attribute(&name).map(|a| a.text()), wanted);
        assert_eq!(ad.get(&Name::new(&name.to_uppercase())).map(|a| a.text()), wanted);
    }
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof!["[1-3]", "\"[aé]{0,70}\"", "A[0-9] \\+ 1", Just(r#""\S""#.to_string())]
}

fn line() -> impl Strategy<Value = String> {
    let name = prop_oneof![30 => Just("A"), 1 => Just("a")];
    (name, 0..120, prop_oneof![" = ", "=", " =  "], text()).prop_map(|(a, n, is, text)| format!("{a}{n}{is}{text}"))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn relatives_never_change_what_an_ad_holds(
        texts in prop::collection::vec(text(), 0..100),
        versions in prop::collection::vec(prop::collection::vec((0..100usize, prop::option::of(line())), 0..12), 1..6),
    ) {
        let mut lines: Vec<_> = texts.iter().enumerate().map(|(n, text)| format!("A{n} = {text}")).collect();
        let mut ad = read(&lines, &[]);
        for edits in versions {
            for (at, edit) in edits {
                match edit {
                    Some(line) => lines.insert(at.min(lines.len()), line),
                    None if at < lines.len() => drop(lines.remove(at)),
                    None => {}
                }
            }
            ad = read(&lines, &[&ad]);
            let mut expected = model(&lines);
            assert_holds(&ad, &expected);
            // From the second version on, these fill the names that the version before left reserved.
            let stamp = "s".repeat(lines.len());
            ad = ad.edit().set("Heard", 7).set("Sender", stamp.as_str()).set("heard", true).build();
            expected.extend([("heard".into(), "true".into()), ("sender".into(), format!("{stamp:?}"))]);
            assert_holds(&ad.rebased(), &expected);
            assert_holds(&ad, &expected);
        }
    }

    #[test]
    fn edits_apply_in_order(
        lines in prop::collection::vec(line(), 0..100),
        rounds in prop::collection::vec(prop::collection::vec((0..120, prop::option::of(0..9i64)), 0..20), 1..4),
    ) {
        let mut ad = read(&lines, &[]);
        let mut expected = model(&lines);
        let first = ad.clone();
        let first_expected = expected.clone();
        for edits in rounds {
            let last = ad.clone();
            let last_expected = expected.clone();
            let mut builder = ad.edit();
            for (n, value) in edits {
                let name = format!("a{n}");
                match value {
                    Some(value) => (builder.set(&name, value), expected.insert(name, value.to_string())),
                    None => (builder.remove(&name), expected.remove(&name)),
                };
            }
            ad = builder.build();
            assert_holds(&ad, &expected);
            for (other, theirs) in [(&first, &first_expected), (&last, &last_expected)] {
                let beyond = ad.differences_from(other).into_iter().map(|a| (a.name().as_str().to_lowercase(), a.text().to_string()));
                let differing = expected.clone().into_iter().filter(|(name, text)| theirs.get(name) != Some(text));
                assert_eq!(beyond.collect::<ModelAd>(), differing.collect());
            }
        }
    }
}

fn slot(load: u32) -> Vec<String> {
    (0..30).map(|n| format!("A{n} = {n}")).chain([format!("Load = {load}"), "Start = Load < A3".into()]).collect()
}

#[test]
fn a_new_version_shares_its_base_and_an_unlike_ad_does_not() {
    let first = read(&slot(1), &[]);
    let second = read(&slot(7), &[&first]);
    assert!(Arc::ptr_eq(&first.0.base, &second.0.base));
    assert_eq!((first.boolean("start"), second.boolean("start")), (Some(true), Some(false)));
    let unlike: Vec<_> = (0..32).map(|n| format!("A{n} = -1")).collect();
    assert!(!Arc::ptr_eq(&first.0.base, &read(&unlike, &[&first]).0.base));
}

#[test]
fn an_ad_that_has_drifted_gets_a_base_whose_names_are_shared_whatever_their_order() {
    let lines = Vec::from_iter((0..100).map(|n| format!("A{n} = 0")));
    let first = read(&lines, &[]);
    let mut edits = read(&Vec::from_iter(lines.iter().rev().cloned()), &[]).edit();
    for n in 0..20 {
        edits.set(&format!("A{n}"), 1);
    }
    assert!(!edits.build().has_drifted());
    for n in 20..40 {
        edits.set(&format!("A{n}"), 1);
    }
    let drifted = edits.build();
    let rebased = edits.build().rebased();
    assert!(drifted.has_drifted() && !rebased.has_drifted());
    assert!(Arc::ptr_eq(&rebased.0.base.name_list, &first.rebased().0.base.name_list));
}

#[test]
fn shared_names_and_values_are_freed_with_their_last_user() {
    let ad = read(&["OnlyInThisTest = OnlyInThisTestToo + 1".into()], &[]);
    let Some(StoredValue::Interned(value)) = ad.0.base.values.get(0) else { panic!("an expression is shared") };
    let value = Arc::downgrade(value);
    let name_list = Arc::downgrade(&ad.0.base.name_list);
    let duplicate = read(&["OnlyInThisTest = OnlyInThisTestToo + 1".into()], &[]);
    assert_eq!((value.strong_count(), name_list.strong_count()), (2, 2));
    drop((ad, duplicate));
    assert_eq!((value.strong_count(), name_list.strong_count()), (0, 0));
}

#[test]
fn a_row_holds_more_text_and_more_shared_values_than_a_code_can_count() {
    let lines: Vec<_> = (0..20_000).map(|n| format!("A{n} = \"{n:é>20}\"")).collect();
    let ad = read(&lines, &[]);
    assert_holds(&ad, &model(&lines));
    assert_holds(&Ad::builder().merge(&ad).build(), &model(&lines));
}

#[test]
fn private_attributes_are_set_apart_in_any_case() {
    let lines = ["Open = 1", r#"claimID = "hush""#, r#"_CONDOR_PrivKey = "hush""#, r#"ChildClaimIds = {"a", "b"}"#];
    let (ad, secrets) = Ad::from_lines(&lines, &[]).unwrap();
    assert_eq!(ad.edit().set("Capability", "hush").build().to_string(), "Open = 1\n");
    assert_eq!(secrets.expose("ClaimId").as_deref(), Some("hush"));
    assert_eq!(secrets.expose_list("childclaimids").unwrap(), ["a", "b"]);
    assert!(!format!("{secrets:?}").contains("hush"));
}

#[test]
fn a_malformed_line_is_named_but_not_quoted() {
    let first = read(&slot(1), &[]);
    for (bad, named) in [("A3 = \"hush", "A3"), ("New = hush +", "New"), ("A3 = \"hush\0\"", "A3"), ("hush", "33")] {
        let lines = slot(1);
        let lines: Vec<_> = lines.iter().map(String::as_str).chain([bad]).collect();
        for relatives in [&[][..], &[&first]] {
            let message = Ad::from_lines(&lines, relatives).unwrap_err().to_string();
            assert!(message.contains(named) && !message.contains("hush"), "{message}");
        }
    }
}

#[test]
fn a_string_with_no_wire_form_is_built_as_error() {
    assert_eq!(Ad::builder().set("A", "x\0y").set("B", "z").build().to_string(), "A = error\nB = \"z\"\n");
}

#[test]
fn what_the_collector_adds_is_not_inherited_by_the_next_version() {
    let stamped = read(&slot(1), &[]).edit().set("Heard", 1).set("Sender", "a").build();
    let next = read(&slot(2), &[&stamped]);
    assert_holds(&next, &model(&slot(2)));
    let stamped_again = next.edit().set("Heard", 2).set("Sender", "b").build();
    assert!(Arc::ptr_eq(&stamped.0.added, &stamped_again.0.added));
    assert_eq!((stamped_again.int("Heard"), next.edit().set("Heard", 3).build().iter().count()), (Some(2), 33));
}

#[test]
fn a_secret_reads_back_whole_whether_or_not_it_starts_with_an_address() {
    for secret in ["<192.0.2.1:9618?a=b>#1#key", "<", "<a>", "<a\">b", "<a\\>b>", "a>b", ""] {
        assert_eq!(Secrets::of("ClaimId", secret).expose("claimid").as_deref(), Some(secret));
    }
}
