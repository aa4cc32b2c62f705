//! The collector's reports about the workers that it refused or lost, for a terminal.

use std::io::{self, Write};

use eyrie_incidents::{CauseTally, IncidentGroup, WorkerReport, WorkersReport};
use eyrie_terminal::{Colour, paint, printable, table};

use crate::output::local_time;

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
            format!(", {} times since {}", event.count, date_and_time(event.first_time))
        } else {
            String::new()
        };
        writeln!(out, "\n{cause} at {}{since}: {}", date_and_time(event.time), printable(&host_and_address(event)))?;
        writeln!(out, "  {}\n  Fix: {}", printable(&event.detail), printable(&event.fix))?;
    }
    write_left_out(out, *left_out)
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
            date_and_time(sum.time),
            host_and_address(sum),
        ]
    };
    table(&mut out, &["Cause", "Site", "Hosts", "Count", "Latest", "From"], tallies().map(row))?;
    let mut explained = std::collections::HashSet::new();
    for IncidentGroup { cause, detail, fix, .. } in
        tallies().map(|tally| &tally.sum).filter(|sum| explained.insert(sum.cause))
    {
        writeln!(out, "\n{cause}, for example: {}\n  Fix: {}", printable(detail), printable(fix))?;
    }
    write_left_out(out, report.left_out)
}

fn host_and_address(IncidentGroup { host, address, .. }: &IncidentGroup) -> String {
    Vec::from_iter(host.clone().into_iter().chain(address.map(|address| address.to_string()))).join(" ")
}

fn date_and_time(time: i64) -> String {
    local_time(time, "%Y-%m-%d %H:%M:%S").unwrap_or_else(|| time.to_string())
}

fn write_left_out(out: &mut dyn Write, left_out: usize) -> io::Result<()> {
    if left_out > 0 { writeln!(out, "\nAnd {left_out} more.") } else { Ok(()) }
}
