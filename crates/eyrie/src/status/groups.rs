//! A row for each group of slots.

use std::io;

use anyhow::{Context, anyhow};
use eyrie_classad::AdBuilder;
use eyrie_store::{AdGroups, GROUP_BY, GroupSums, STATES};
use serde_json::Value as Json;

use super::{Section, natural, number};
use eyrie_client::tool::PoolClient;
use eyrie_terminal::table;

/// Eyrie's collector sends the sums. HTCondor's sends the attributes that they need, and they are summed here.
pub(super) fn fetch(tool: &PoolClient, by: &str, mut query: AdBuilder) -> anyhow::Result<AdGroups> {
    let mut groups = AdGroups::by(by).map_err(|why| anyhow!("--group-by: {why}"))?;
    let mut needed = Vec::from(["Name", "State", "Cpus", "Memory"].map(String::from));
    groups.expressions().iter().for_each(|by| by.references(&mut |_, name| needed.push(name.to_string())));
    let needed = Vec::from_iter(needed.iter().map(String::as_str));
    let answer = tool.query(query.set(GROUP_BY, by), "Machine", &needed);
    let now = eyrie_host::now();
    answer.context("cannot list the pool")?.iter().for_each(|ad| groups.take(ad, now));
    Ok(groups)
}

impl Section for AdGroups {
    fn write(&self, out: &mut Vec<u8>) -> io::Result<()> {
        let keys = Vec::from_iter(self.expressions().iter().map(ToString::to_string));
        let total = self.total();
        // Claimed and Unclaimed always have a column.
        let states = Vec::from_iter((0..STATES.len()).filter(|&at| at < 2 || total.slots[at] > 0));
        let mut headings = Vec::from_iter(keys.iter().map(String::as_str).chain(["Slots"]));
        headings.extend(states.iter().map(|&at| STATES[at]).chain(["Cpus", "Memory (GiB)"]));
        let row = |(key, sums): (&[String], &GroupSums)| {
            let counts = [sums.count()].into_iter().chain(states.iter().map(|&at| sums.slots[at]));
            let amounts = [sums.cpus, (sums.memory / 102.4).round() / 10.0].map(number);
            key.iter().cloned().chain(counts.map(|count| count.to_string())).chain(amounts).collect()
        };
        let mut rows = Vec::from_iter(self.rows());
        let mut last = vec![String::new(); keys.len()];
        rows.sort_by_cached_key(|(key, _)| natural(&key.join(" ")));
        last[0] = "Total".into();
        table(out, &headings, rows.into_iter().chain([(&last[..], &total)]).map(row))
    }

    fn describe(&self, object: &mut Json) {
        *object = eyrie_web::groups_as_json(self);
    }
}
