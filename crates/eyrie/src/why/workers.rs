//! `eyrie why worker`: asking the collector whom it refused or lost, and printing the answer.

use std::io::{self, Write};
use std::net::ToSocketAddrs;

use anyhow::{Context, anyhow};
use eyrie_incidents::{CauseTally, IncidentGroup, WorkerQuery, WorkerReport, WorkersReport};
use eyrie_wire::{Address, Command};
use serde::de::DeserializeOwned;

use eyrie_client::tool::PoolClient;
use eyrie_terminal::{Colour, paint, printable, table};

const MOST_ADDRESSES: usize = 16;

/// A worker that was refused is often known only by its address, so its name is looked up too.
pub(super) fn look_up(name: &str) -> WorkerQuery {
    let mut worker = WorkerQuery::named(name);
    let found = (name.rsplit('@').next().unwrap_or_default(), 0).to_socket_addrs().into_iter().flatten();
    worker.addresses.extend(found.map(|socket| socket.ip()).take(MOST_ADDRESSES));
    worker
}

/// The first collector that answers.
pub(super) fn ask<Report: DeserializeOwned>(tool: &PoolClient, worker: Option<&WorkerQuery>) -> anyhow::Result<Report> {
    let converse = async |collector: &Address| {
        let mut stream = tool.client.dial(collector, Command::EYRIE_WHY_WORKER, None).await?;
        stream.send(stream.message().string(&serde_json::to_string(&worker)?)).await?;
        serde_json::from_slice(stream.receive().await?.blob()?).context("use the collector's version of Eyrie")
    };
    let mut answer = Err(anyhow!("COLLECTOR_HOST names none"));
    for collector in &tool.collectors {
        answer = answer.or_else(|_| tool.runtime.block_on(converse(collector)));
    }
    answer.context("cannot ask the collector, which must be Eyrie's")
}

pub(super) fn print_one(out: &mut dyn Write, report: &WorkerReport) -> io::Result<()> {
    let WorkerReport { worker, slots, refusals, losses, left_out } = report;
    writeln!(out, "{}: the collector lists {slots} of its slots.", printable(worker))?;
    if refusals.is_empty() && losses.is_empty() {
        let advice = " Perhaps it never reached this collector: run `eyrie doctor --connect` there.";
        writeln!(out, "No refusal or loss is on record.{}", if *slots == 0 { advice } else { "" })?;
    }
    for event in refusals.iter().chain(losses) {
        let cause =
            paint(&event.cause.to_string(), if event.cause.is_refusal() { Colour::Red } else { Colour::Yellow });
        let since = if event.count > 1 {
            format!(", {} times since {}", event.count, clock(event.first_time))
        } else {
            String::new()
        };
        writeln!(out, "\n{cause} at {}{since}: {}", clock(event.time), printable(&who(event)))?;
        writeln!(out, "  {}\n  Fix: {}", printable(&event.detail), printable(&event.fix))?;
    }
    more(out, *left_out)
}

pub(super) fn print_all(mut out: &mut dyn Write, report: &WorkersReport) -> io::Result<()> {
    let tallies = || report.refusals.iter().chain(&report.losses);
    if tallies().next().is_none() {
        return writeln!(out, "No worker was refused or lost since the collector started.");
    }
    let row = |CauseTally { hosts, sum }: &CauseTally| {
        vec![
            sum.cause.to_string(),
            sum.site.clone(),
            hosts.to_string(),
            sum.count.to_string(),
            clock(sum.time),
            who(sum),
        ]
    };
    table(&mut out, &["Cause", "Site", "Hosts", "Count", "Latest", "From"], tallies().map(row))?;
    let mut explained = std::collections::HashSet::new();
    for IncidentGroup { cause, detail, fix, .. } in
        tallies().map(|tally| &tally.sum).filter(|sum| explained.insert(sum.cause))
    {
        writeln!(out, "\n{cause}, for example: {}\n  Fix: {}", printable(detail), printable(fix))?;
    }
    more(out, report.left_out)
}

fn who(IncidentGroup { host, address, .. }: &IncidentGroup) -> String {
    Vec::from_iter(host.clone().into_iter().chain(address.map(|address| address.to_string()))).join(" ")
}

fn clock(time: i64) -> String {
    let local = jiff::Timestamp::from_second(time).map(|time| time.to_zoned(jiff::tz::TimeZone::system()));
    local.map_or(time.to_string(), |time| time.strftime("%Y-%m-%d %H:%M:%S").to_string())
}

fn more(out: &mut dyn Write, left_out: usize) -> io::Result<()> {
    if left_out > 0 { writeln!(out, "\nAnd {left_out} more.") } else { Ok(()) }
}
