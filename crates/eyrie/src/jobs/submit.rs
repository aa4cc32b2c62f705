//! `eyrie submit`

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use eyrie_classad::Ad;
use eyrie_config::read_text;
use eyrie_submit::{Description, Receipt, Settings, Submission, Transaction};
use serde_json::json;

use super::command_line::{self, Flags};
use super::schedd::{Choice, Schedd};
use super::{complain, jobs, print_json};
use crate::terminal::{printable, printable_json};
use crate::tool::{self, Tool};

/// What `$(Cluster)` is when no schedd is asked.
const DRY_CLUSTER: u32 = 1;

#[derive(clap::Args)]
#[command(
    override_usage = "eyrie submit [OPTIONS] FILE [NAME=VALUE]...\n       eyrie submit [OPTIONS] [NAME=VALUE]... -- COMMAND [ARGUMENT]..."
)]
pub(crate) struct Args {
    /// A submit file, or - for standard input; and commands or macros that override its own
    #[arg(value_name = "FILE|NAME=VALUE", required_unless_present = "command")]
    words: Vec<String>,

    /// A command to run, in place of a file. $(Process) and $(Cluster) in its words are replaced
    #[arg(last = true)]
    command: Vec<String>,

    /// Run the COMMAND this many times
    #[arg(long, value_name = "N", requires = "command", value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    count: Option<u32>,

    /// Print the cluster's ad and what each job adds to it, and submit nothing
    #[arg(long)]
    dry_run: bool,

    /// Print one object
    #[arg(long)]
    json: bool,

    /// Print only the cluster's number
    #[arg(long, conflicts_with_all = ["json", "dry_run"])]
    terse: bool,

    /// Wait for the jobs, and print their standard output and error; the exit status is that of `eyrie wait`
    #[arg(long, conflicts_with_all = ["json", "dry_run", "terse"])]
    wait: bool,

    #[command(flatten)]
    schedd: Choice,

    #[command(flatten)]
    flags: Flags,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = std::env::current_dir().context("cannot tell the current folder")?;
    // A file's name may have a `=` too.
    let (overrides, files): (Vec<_>, Vec<_>) =
        args.words.iter().partition(|word| word.contains('=') && !Path::new(word).is_file());
    let mut description = match (&files[..], args.command.split_first()) {
        ([], Some((program, arguments))) => {
            command_line::describe(program, arguments, args.count.unwrap_or(1), &folder)?
        }
        ([file], None) => read(file, &folder)?,
        _ => bail!("expected one submit file, or a command after `--`"),
    };
    overrides.iter().filter_map(|word| word.split_once('=')).for_each(|(name, value)| description.set(name, value));
    args.flags.apply(&mut description);

    let settings = Settings::read(&tool::config_of("SUBMIT")?)?;
    let mut submission = Submission::new(&description, &settings)?;
    let mut streams = args.wait.then(Vec::new);
    let outcome = match submission.is_finished() {
        true => Err(anyhow::anyhow!("there is nothing to submit: no `queue` statement has any jobs")),
        false if args.dry_run => print_ads(&mut submission, args.json).map(|()| None),
        false => Tool::new(&args.schedd.pool).and_then(|tool| {
            let schedd = args.schedd.find(&tool)?;
            Ok(Some((tool.runtime.block_on(send(&mut submission, &schedd, &mut streams))?, schedd.name)))
        }),
    };
    let mut warnings = submission.warnings();
    warnings.extend(outcome.iter().flatten().filter_map(|(receipt, _)| receipt.warning.clone()));
    warnings.iter().for_each(|warning| complain("warning", warning));
    match outcome? {
        None => {}
        Some((Receipt { cluster, jobs, .. }, schedd)) if args.json => {
            print_json(&json!({"schedd": schedd, "cluster": cluster, "jobs": jobs, "warnings": warnings}))?;
        }
        Some((Receipt { cluster, jobs: count, .. }, _)) if args.wait => {
            writeln!(io::stderr(), "Waiting for {} of cluster {cluster}.", jobs(count.into()))?;
            return super::wait::for_cluster(cluster, args.schedd, || show(&streams.unwrap_or_default()));
        }
        Some((receipt, _)) if args.terse => writeln!(io::stdout(), "{}", receipt.cluster)?,
        Some((receipt, _)) => {
            writeln!(io::stdout(), "{} submitted to cluster {}.", jobs(receipt.jobs.into()), receipt.cluster)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read(file: &str, folder: &Path) -> anyhow::Result<Description> {
    let text = if file == "-" { read_text(io::stdin()) } else { File::open(file).and_then(read_text) };
    let text = text.with_context(|| format!("cannot read {file}"))?;
    ensure!(
        !text.starts_with("#!") || text.to_ascii_lowercase().contains("queue"),
        "{file} is a script, not a submit file; to run it, write `eyrie submit -- ./{file}`"
    );
    Ok(Description::new(if file == "-" { "standard input" } else { file }, &text, folder))
}

/// `streams`, if wanted, gets the files of each job's output and error.
pub(super) async fn send(
    submission: &mut Submission<'_>,
    schedd: &Schedd<'_>,
    streams: &mut Option<Vec<[PathBuf; 2]>>,
) -> anyhow::Result<Receipt> {
    let context = || format!("cannot submit to {}", schedd.name);
    let mut transaction = Transaction::begin(&schedd.tool.client, &schedd.address).await.with_context(context)?;
    while let Some(job) = submission.next_job(transaction.cluster())? {
        transaction.add(&job).await.with_context(context)?;
        let text = |name| job.own.string(name).or(job.cluster.string(name)).unwrap_or_default();
        streams
            .iter_mut()
            .for_each(|all| all.push(["Out", "Err"].map(|name| Path::new(&*text("Iwd")).join(&*text(name)))));
    }
    transaction.commit().await.with_context(context)
}

/// Each file once. That of a job which never ran is missing.
fn show(streams: &[[PathBuf; 2]]) -> io::Result<()> {
    let mut shown = HashSet::new();
    for (at, path) in streams.iter().flat_map(|both| both.iter().enumerate()).filter(|(_, path)| shown.insert(*path)) {
        let Some(mut file) = path.is_file().then(|| File::open(path)).transpose()? else { continue };
        if at == 0 { io::copy(&mut file, &mut io::stdout()) } else { io::copy(&mut file, &mut io::stderr()) }?;
    }
    Ok(())
}

/// Each job is printed as it is made, so that any number of them fits in memory.
fn print_ads(submission: &mut Submission, json: bool) -> anyhow::Result<()> {
    let object = |ad: &Ad| {
        let object: serde_json::Value =
            ad.iter().map(|attribute| (attribute.name().as_str(), attribute.to_json())).collect();
        printable_json(&object.to_string())
    };
    let lines = |ad: &Ad| {
        let mut lines: Vec<_> =
            ad.iter().map(|it| printable(&format!("{} = {}", it.name(), it.text())) + "\n").collect();
        lines.sort_by_key(|line| line.to_ascii_lowercase());
        lines.concat()
    };
    let (mut out, mut is_first) = (BufWriter::new(io::stdout().lock()), true);
    while let Some(job) = submission.next_job(DRY_CLUSTER)? {
        match (json, std::mem::take(&mut is_first)) {
            (true, true) => write!(out, "{{\"cluster\": {}, \"jobs\": [\n{}", object(&job.cluster), object(&job.own))?,
            (true, false) => write!(out, ",\n{}", object(&job.own))?,
            (false, true) => write!(out, "{}\n{}", lines(&job.cluster), lines(&job.own))?,
            (false, false) => write!(out, "\n{}", lines(&job.own))?,
        }
    }
    write!(out, "{}", if json { "\n]}\n" } else { "" })?;
    Ok(out.flush()?)
}
