//! `eyrie status`: the pool's slots, totals, schedds, submitters and shares.

mod groups;
mod listing;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_store::AdGroups;
use listing::Listing;
use serde_json::{Value as Json, json};

use eyrie_client::tool::{PoolClient, PoolOption};
use eyrie_terminal::{printable, printable_json};

/// It finds the pool, and its own credentials, through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to list; by default the daemons and the slots
    view: Option<View>,

    #[command(flatten)]
    pool: PoolOption,

    /// Only the ads for which this is true
    #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text))]
    constraint: Option<Expr>,

    /// Sum the slots for each value of these expressions, which have commas between them
    #[arg(long, value_name = "EXPRS", value_parser = |text: &str| AdGroups::by(text).map(|_| text.to_string()))]
    group_by: Vec<String>,

    /// Ask again and again, until Ctrl-C
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2", value_parser = clap::value_parser!(u32).range(1..))]
    watch: Option<u32>,

    /// Print one object; with --watch, one on each line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum View {
    /// Each slot
    Slots,
    /// Slots by state, for each platform
    Totals,
    /// Each schedd's jobs
    Schedds,
    /// Each submitter's jobs at each schedd
    Submitters,
    /// What users and groups hold, against their shares and quotas
    Shares,
}

/// A part of the answer.
trait Section {
    fn write(&self, out: &mut Vec<u8>) -> io::Result<()>;
    /// Adds its keys to the object.
    fn describe(&self, object: &mut Json);
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_of_slots = matches!(args.view, None | Some(View::Slots | View::Totals));
    ensure!(is_of_slots || args.group_by.is_empty(), "--group-by sums slots, and goes with no other view");
    let tool = PoolClient::new(&args.pool)?;
    let mut out = io::stdout().lock();
    let Some(seconds) = args.watch else {
        out.write_all(&args.render(&tool)?)?;
        return Ok(ExitCode::SUCCESS);
    };
    loop {
        // A manager that is restarting is worth watching for.
        let page = args.render(&tool).unwrap_or_else(|why| {
            let why = printable(&format!("{why:#}"));
            if args.json { format!("{}\n", json!({"error": why})) } else { format!("error: {why}\n") }.into()
        });
        if !args.json {
            let clear = if out.is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
            writeln!(out, "{clear}{}, every {seconds} s\n", jiff::Zoned::now().strftime("%H:%M:%S"))?;
        }
        out.write_all(&page).and_then(|()| out.flush())?;
        std::thread::sleep(Duration::from_secs(seconds.into()));
    }
}

impl Args {
    fn render(&self, tool: &PoolClient) -> anyhow::Result<Vec<u8>> {
        let sections = self.sections(tool)?;
        let mut page = Vec::new();
        if self.json {
            let mut object = json!({});
            sections.iter().for_each(|section| section.describe(&mut object));
            let text = if self.watch.is_some() { object.to_string() } else { format!("{object:#}") };
            writeln!(page, "{}", printable_json(&text))?;
            return Ok(page);
        }
        for section in sections {
            page.extend((!page.is_empty()).then_some(b'\n'));
            section.write(&mut page)?;
        }
        Ok(page)
    }

    fn sections(&self, tool: &PoolClient) -> anyhow::Result<Vec<Box<dyn Section>>> {
        let list = |form| anyhow::Ok(Box::new(Listing::fetch(tool, form, self.query())?) as Box<dyn Section>);
        let sum = |by: &str| anyhow::Ok(Box::new(groups::fetch(tool, by, self.query())?) as Box<dyn Section>);
        Ok(match self.view {
            _ if !self.group_by.is_empty() => vec![sum(&self.group_by.join(", "))?],
            None => vec![Box::new(Listing::fetch(tool, &listing::DAEMONS, Ad::builder())?), list(&listing::SLOTS)?],
            Some(View::Slots) => vec![list(&listing::SLOTS)?],
            Some(View::Totals) => vec![sum("Arch, OpSys")?],
            Some(View::Schedds) => vec![list(&listing::SCHEDDS)?],
            Some(View::Submitters) => vec![list(&listing::SUBMITTERS)?],
            Some(View::Shares) => vec![list(&listing::SHARES)?],
        })
    }

    fn query(&self) -> AdBuilder {
        let mut query = Ad::builder();
        self.constraint.iter().for_each(|constraint| _ = query.set_expr("Requirements", constraint));
        query
    }
}

/// Sorts `slot2` before `slot10`.
fn natural(text: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

/// With at most two decimals.
fn number(amount: f64) -> String {
    ((amount * 100.0).round() / 100.0).to_string()
}
