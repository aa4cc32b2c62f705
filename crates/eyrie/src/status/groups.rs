//! A row for each group of slots.

use std::io;

use anyhow::{Context, anyhow};
use eyrie_classad::AdBuilder;
use eyrie_client::PoolClient;
use eyrie_store::{AdGroups, GROUP_BY, GroupSums, SLOT_STATES};
use eyrie_terminal::table;

use super::natural_order::natural_key;
use crate::output::rounded;

/// Eyrie's collector sends the sums. HTCondor's sends the attributes that they need, and they are summed here.
pub(super) async fn fetch(pool: &PoolClient, by: &str, mut query: AdBuilder) -> anyhow::Result<AdGroups> {
    let mut groups = AdGroups::by(by).map_err(|why| anyhow!("--group-by: {why}"))?;
    let mut needed = Vec::from(["Name", "State", "Cpus", "Memory"].map(String::from));
    for key in groups.expressions() {
        key.references(&mut |_, name| needed.push(name.to_string()));
    }
    let needed = Vec::from_iter(needed.iter().map(String::as_str));
    let answer = pool.query(query.set(GROUP_BY, by), "Machine", &needed).await;
    let now = eyrie_host::now();
    for ad in &answer.context("cannot list the pool")? {
        groups.take(ad, now);
    }
    Ok(groups)
}

pub(super) fn write_table(out: &mut Vec<u8>, groups: &AdGroups) -> io::Result<()> {
    let keys = Vec::from_iter(groups.expressions().iter().map(ToString::to_string));
    let total = groups.total();
    // Claimed and Unclaimed always have a column.
    let states = Vec::from_iter((0..SLOT_STATES.len()).filter(|&state| state < 2 || total.slots[state] > 0));
    let mut headings = Vec::from_iter(keys.iter().map(String::as_str).chain(["Slots"]));
    headings.extend(states.iter().map(|&state| SLOT_STATES[state]).chain(["Cpus", "Memory (GiB)"]));
    let row = |(key, sums): (&[String], &GroupSums)| {
        let counts = [sums.count()].into_iter().chain(states.iter().map(|&state| sums.slots[state]));
        let amounts = [sums.cpus, (sums.memory / 102.4).round() / 10.0].map(rounded);
        key.iter().cloned().chain(counts.map(|count| count.to_string())).chain(amounts).collect()
    };
    let mut rows = Vec::from_iter(groups.rows());
    let mut total_key = vec![String::new(); keys.len()];
    rows.sort_by_cached_key(|(key, _)| natural_key(&key.join(" ")));
    total_key[0] = "Total".into();
    table(out, &headings, rows.into_iter().chain([(&total_key[..], &total)]).map(row))
}
