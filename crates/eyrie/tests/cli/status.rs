//! `eyrie status`, and completions.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use eyrie_classad::Ad;
use eyrie_wire::Command;
use serde_json::json;

use crate::harness::{TestPool, error_text, eyrie, slot, wait_until};

fn pool_of_two_sites() -> TestPool {
    let pool = TestPool::manager_only(
        "GROUP_NAMES = physics\nGROUP_QUOTA_physics = 3\nNEGOTIATOR_INTERVAL = 1\nNEGOTIATOR_MIN_INTERVAL = 1",
    );
    for (name, site, state) in [("a", "north", "Claimed"), ("b", "north", "Unclaimed"), ("c", "south", "Drained")] {
        assert!(pool.advertise(&slot(name).edit().set("Site", site).set("State", state).set("Memory", 2048).build()));
    }
    pool
}

#[test]
fn the_collector_sends_sums_in_place_of_slots() {
    let pool = pool_of_two_sites();
    let sent = pool.query(Command::QUERY_STARTD_ADS, &["EyrieGroupBy = \"Site\""]);
    assert_eq!(Vec::from_iter(sent.iter().map(|(ad, _)| ad.real("Cpus"))), [Some(8.0), Some(4.0)]);
    let expected = "\
Site   Slots  Claimed  Unclaimed  Drained  Cpus  Memory (GiB)
north  2      1        1          0        8     4
south  1      0        0          1        4     2
Total  3      1        1          1        12    6
";
    assert_eq!(pool.status(&["--group-by", "Site"]), expected);
    let some = pool.json(&["status", "--group-by", "Site", "--group-by", "Cpus > 2", "--constraint", "Name != \"a\""]);
    assert_eq!((&some["groups"][0]["key"], &some["total"]["slots"]), (&json!(["north", "true"]), &json!(2)));
    assert_eq!(pool.json(&["status", "totals"])["total"]["cpus"], 12.0);
    let misused = eyrie(pool.folder.path(), &["status", "schedds", "--group-by", "Site"]).output().unwrap();
    assert!(error_text(misused).contains("sums slots"));
}

#[test]
fn each_view_lists_its_own_ads_under_the_constraint() {
    let pool = pool_of_two_sites();
    assert_eq!(
        pool.json(&["status", "slots", "--constraint", "Site == \"south\""])["slots"].as_array().unwrap().len(),
        1
    );
    let mut ad = Ad::builder();
    ad.set("Name", "ann@x")
        .set("MyAddress", "<127.0.0.1:1>")
        .set("IdleJobs", 0)
        .set("HeldJobs", 5)
        .set("TotalIdleJobs", 7);
    pool.runtime.block_on(async {
        for command in [Command::UPDATE_SCHEDD_AD, Command::UPDATE_SUBMITTOR_AD] {
            let mut stream = pool.client.dial(&pool.address, command, None).await.unwrap();
            stream.send(stream.message().ad(&ad.build())).await.unwrap();
        }
    });
    wait_until(|| pool.json(&["status", "schedds"])["schedds"][0]["TotalIdleJobs"] == 7);
    wait_until(|| pool.json(&["status", "submitters"])["submitters"][0]["HeldJobs"] == 5);
    wait_until(|| {
        pool.json(&["status", "shares", "--constraint", "Name == \"physics\""])["shares"][0]["EffectiveQuota"] == 3.0
    });
    assert!(!pool.status(&["shares"]).contains('\u{1b}'));
}

#[test]
fn a_watch_shows_each_change_and_outlives_the_manager() {
    let pool = TestPool::manager_only("");
    let mut watch = eyrie(pool.folder.path(), &["status", "slots", "--watch", "1", "--json"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), r#"{"slots":[]}"#);
    assert!(pool.advertise(&slot("late")) && lines.any(|line| line.contains("late")));
    drop(pool);
    assert!(lines.any(|line| line.starts_with(r#"{"error":"#)));
    drop(lines);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = String::from_utf8(eyrie("/".as_ref(), &["completions", shell]).output().unwrap().stdout).unwrap();
        assert!(script.contains("doctor") && script.contains("group-by"), "{shell}");
    }
}
