//! `eyrie status`: the slots and daemons of the pool.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_classad::{Ad, Value};
use serde_json::json;

use crate::terminal::{printable, table};
use crate::tool::{Pool, Tool};

const SLOT: [&str; 7] = ["Name", "State", "Activity", "Cpus", "Memory", "SlotType", "RemoteUser"];
const DAEMON: [&str; 3] = ["MyType", "Name", "MyAddress"];

/// It finds the pool, and its own credentials, through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pool: Pool,

    /// Print one object, with the lists `slots` and `daemons`
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let tool = Tool::new(&args.pool)?;
    let ask = |types: &str, columns: &[&str]| {
        let mut ads = tool.list(types, columns).context("cannot list the pool")?;
        ads.sort_by_cached_key(|ad| natural(&cells(ad, columns).join(" ")));
        anyhow::Ok(ads)
    };
    let (slots, daemons) = (ask("Machine", &SLOT)?, ask("Collector,Negotiator,Scheduler", &DAEMON)?);

    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        let object = |ad: &Ad, columns: &[&str]| columns.iter().map(|&name| (name, ad.value(name).to_json())).collect();
        let list = |ads: &[Ad], columns| ads.iter().map(|ad| object(ad, columns)).collect::<Vec<serde_json::Value>>();
        writeln!(out, "{:#}", json!({"slots": list(&slots, &SLOT), "daemons": list(&daemons, &DAEMON)}))?;
    } else {
        table(&mut out, &DAEMON[..2], daemons.iter().map(|ad| cells(ad, &DAEMON[..2])))?;
        writeln!(out)?;
        if !slots.is_empty() {
            table(&mut out, &SLOT, slots.iter().map(|ad| cells(ad, &SLOT)))?;
            writeln!(out)?;
        }
        writeln!(out, "{}", totals(&slots))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn cells(ad: &Ad, columns: &[&str]) -> Vec<String> {
    let cell = |name: &&str| match ad.value(name) {
        Value::Undefined => String::new(),
        Value::Str(text) => text.into(),
        other => other.to_string(),
    };
    columns.iter().map(cell).collect()
}

/// Sorts `slot2` before `slot10`.
fn natural(text: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

fn totals(slots: &[Ad]) -> String {
    let mut states = BTreeMap::<_, usize>::new();
    for slot in slots {
        *states.entry(slot.string("State").unwrap_or("unknown".into())).or_default() += 1;
    }
    let parts: Vec<_> = states.iter().map(|(state, count)| format!("{count} {}", printable(state))).collect();
    match slots.len() {
        0 => "No slots: no worker has joined.".into(),
        1 => format!("1 slot: {}", parts.join(", ")),
        count => format!("{count} slots: {}", parts.join(", ")),
    }
}
