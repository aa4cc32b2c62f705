//! `eyrie annex`: starting, showing and stopping EC2 instances that join the pool, and two helpers that those run.

mod options;
mod start;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use eyrie_annex::{AnnexStatus, annex_statuses, parse_name, stop_annex};
use eyrie_ec2::InstanceMetadata;
use eyrie_terminal::{printable, table};
use options::AnnexOptions;
use serde_json::json;

use crate::duration::parse_duration;
use crate::output::print_json;

/// How often AWS recommends to look for a spot notice.
const NOTICE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct AnnexArgs {
    #[command(subcommand)]
    action: AnnexCommand,
}

#[derive(clap::Subcommand)]
enum AnnexCommand {
    /// Start instances, and keep up their number until the lease ends
    Start(Box<start::AnnexStartArgs>),
    /// Show your annexes, or one
    Status {
        #[arg(value_name = "ANNEX", value_parser = parse_name)]
        annex: Option<String>,
        #[command(flatten)]
        options: AnnexOptions,
    },
    /// Terminate an annex's instances, and wait until that is done
    Stop {
        #[arg(value_name = "ANNEX", value_parser = parse_name)]
        annex: String,
        /// The schedd goes on trying after this
        #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m")]
        timeout: Duration,
        #[command(flatten)]
        options: AnnexOptions,
    },
    /// On an instance: print its id, as the metadata service at this URL gives it
    #[command(hide = true)]
    InstanceId { url: String },
    /// On an instance: return once the metadata service at this URL announces its interruption
    #[command(hide = true)]
    AwaitSpotNotice { url: String },
}

pub(super) async fn run(args: AnnexArgs) -> anyhow::Result<ExitCode> {
    match args.action {
        AnnexCommand::Start(args) => start::run(&args).await?,
        AnnexCommand::Status { annex, options } => status(annex.as_deref(), &options).await?,
        AnnexCommand::Stop { annex, timeout, options } => stop(&annex, timeout, &options).await?,
        AnnexCommand::InstanceId { url } => {
            let id = InstanceMetadata::new(&url).instance_id().with_context(|| format!("{url} gave no instance id"))?;
            writeln!(io::stdout(), "{id}")?;
        }
        AnnexCommand::AwaitSpotNotice { url } => {
            let metadata = InstanceMetadata::new(&url);
            while !metadata.has_spot_notice() {
                std::thread::sleep(NOTICE_INTERVAL);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn status(name: Option<&str>, options: &AnnexOptions) -> anyhow::Result<()> {
    let pool = options.schedd.pool_client()?;
    let annexes = annex_statuses(&pool, &options.schedd.find(&pool).await?, name).await?;
    if options.json {
        return Ok(print_json(&json!({ "annexes": annexes }))?);
    } else if annexes.is_empty() {
        return Ok(writeln!(io::stdout(), "No annex.")?);
    }
    let counts = |counts: &BTreeMap<String, usize>| {
        Vec::from_iter(counts.iter().map(|(what, count)| format!("{count} {what}"))).join(", ")
    };
    let row = |(name, annex): (&String, &AnnexStatus)| {
        let end = annex.lease_end.and_then(|end| jiff::Timestamp::from_second(end).ok()).map(|end| end.to_string());
        let slots = annex.slots.map_or("?".into(), |slots| slots.to_string());
        vec![name.clone(), counts(&annex.states), counts(&annex.types), slots, end.unwrap_or_default()]
    };
    table(&mut io::stdout(), &["Annex", "Instances", "Types", "Slots", "Lease ends"], annexes.iter().map(row))?;
    for (name, annex) in &annexes {
        for problem in &annex.problems {
            writeln!(io::stdout(), "{}", printable(&format!("{name}: {problem}")))?;
        }
    }
    Ok(())
}

async fn stop(name: &str, timeout: Duration, options: &AnnexOptions) -> anyhow::Result<()> {
    let pool = options.schedd.pool_client()?;
    stop_annex(&pool, &options.schedd.find(&pool).await?, name, timeout).await?;
    if options.json {
        print_json(&json!({ "stopped": name }))?;
    } else {
        writeln!(io::stdout(), "The instances of {name} are terminated.")?;
    }
    Ok(())
}
