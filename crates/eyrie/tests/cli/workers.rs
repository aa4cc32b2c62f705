//! `eyrie why worker`.

use crate::harness::{TestPool, slot, wait_until};

#[test]
fn a_refused_ad_and_an_expired_one_are_found_by_name_and_summed_by_site() {
    let pool = TestPool::manager_only("COLLECTOR_REQUIREMENTS = Unwanted =!= true");
    assert!(pool.run(&["why", "worker"]).starts_with("No worker was refused"));
    let unwanted = slot("slot1@bad.invalid").edit().set("Unwanted", true).set("GLIDEIN_Site", "\u{1b}north").build();
    assert!(!pool.advertise(&unwanted) && !pool.advertise(&unwanted) && pool.advertise(&slot("slot1@good.invalid")));
    assert!(pool.advertise(&slot("slot1@brief.invalid").edit().set("ClassAdLifetime", 1).build()));

    let refusal = &pool.json(&["why", "worker", "127.0.0.1"])["refusals"][0];
    assert_eq!([&refusal["cause"], &refusal["host"]], ["collector_requirements", "bad.invalid"]);
    assert!(refusal["count"] == 2 && refusal["fix"].as_str().unwrap().contains("COLLECTOR_REQUIREMENTS"));
    wait_until(|| pool.json(&["why", "worker"])["losses"][0]["host"] == "brief.invalid");
    let all = pool.run(&["why", "worker"]);
    assert!(all.contains(r"collector_requirements  \u{1b}north  1      2") && all.contains("expired"), "{all}");
    let good = crate::http::json(&pool, "/api/v1/why/worker?name=GOOD");
    assert!(good["slots"] == 1 && good["refusals"][0].is_null() && good["losses"][0].is_null());
}
