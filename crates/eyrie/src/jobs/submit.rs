//! `eyrie submit`

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use eyrie_classad::{Ad, path_from_text, text_from_os};
use eyrie_client::{QueueError, SubmitJobsError, SubmitReceipt, count_of_jobs, load_tool_config, wait_for_jobs};
use eyrie_config::read_text;
use eyrie_job::attr;
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings, SubmittedJob};
use eyrie_terminal::{printable, printable_json};
use eyrie_transfer::command::{LAYOUT, spare_folder};
use eyrie_why::JobOrCluster;
use serde_json::json;

use super::command_line::{self, CommandJobs, Flags};
use super::wait;
use crate::output::{print_json, print_message};
use crate::tool::ScheddOptions;

/// What `$(Cluster)` is when no schedd is asked.
const DRY_CLUSTER: u32 = 1;

#[derive(clap::Args)]
#[command(
    override_usage = "eyrie submit [OPTIONS] FILE [NAME=VALUE]...\n       eyrie submit [OPTIONS] [NAME=VALUE]... -- COMMAND [ARGUMENT]..."
)]
pub(crate) struct SubmitArgs {
    /// A submit file, or - for standard input; and commands or macros that override its own
    #[arg(value_name = "FILE|NAME=VALUE", required_unless_present = "command")]
    words: Vec<String>,

    /// A command to run, in place of a file. $(Process) and $(Cluster) in its words are replaced
    #[arg(last = true)]
    command: Vec<OsString>,

    /// Give the COMMAND this variable, even if it looks like a secret or describes this host
    #[arg(long, value_name = "NAME[=VALUE]", requires = "command")]
    env: Vec<OsString>,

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
    schedd: ScheddOptions,

    #[command(flatten)]
    flags: Flags,
}

pub(super) async fn run(args: SubmitArgs) -> anyhow::Result<ExitCode> {
    let folder = std::env::current_dir().context("cannot tell the current folder")?;
    // A file's name may have a `=` too.
    let (overrides, files): (Vec<_>, Vec<_>) =
        args.words.iter().partition(|word| word.contains('=') && !Path::new(word).is_file());
    let words = Vec::from_iter(args.command.iter().map(|word| text_from_os(word).into_owned()));
    let mut description = match (&files[..], words.split_first()) {
        ([], Some((program, arguments))) => {
            command_line::describe(program, arguments, args.count.unwrap_or(1), &folder)?
        }
        ([file], None) => read(file, &folder)?,
        _ => bail!("expected one submit file, or a command after `--`"),
    };
    overrides.iter().filter_map(|word| word.split_once('=')).for_each(|(name, value)| description.set(name, value));
    args.flags.apply(&mut description);

    let config = load_tool_config("SUBMIT")?;
    let settings = SubmitSettings::read(&config)?;
    let mut submission = Submission::new(&description, &settings)?;
    let allows_getenv = config.optional("SUBMIT_ALLOW_GETENV")?.unwrap_or(true);
    let command = words.first().map(|program| CommandJobs::new(program, &args.env, allows_getenv, args.dry_run));
    let mut command = command.transpose()?;
    let mut results = Vec::new();
    let is_empty = submission.is_finished();
    let next_job = |cluster| {
        let Some(mut job) = submission.next_job(cluster)? else { return Ok(None) };
        if let Some(command) = &mut command {
            job = command.adapt(job)?;
        }
        results.extend(args.wait.then(|| JobResults::of(&job)));
        Ok(Some(job))
    };
    let outcome = match is_empty {
        true => Err(anyhow::anyhow!("there is nothing to submit: no `queue` statement has any jobs")),
        false if args.dry_run => print_ads(next_job, args.json).map(|()| None),
        false => send(next_job, &args.schedd).await.map(Some),
    };
    let may_be_queued = outcome.as_ref().err().is_none_or(is_in_doubt);
    let script_files = command.as_mut().filter(|_| may_be_queued).map(CommandJobs::keep_files).unwrap_or_default();
    let mut warnings = submission.warnings();
    warnings.extend(command.iter().flat_map(CommandJobs::warnings));
    warnings.extend(outcome.iter().flatten().filter_map(|(receipt, _)| receipt.warning.clone()));
    warnings.iter().for_each(|warning| print_message("warning", warning));
    match outcome? {
        None => {}
        Some((SubmitReceipt { cluster, jobs, .. }, schedd)) if args.json => {
            print_json(&json!({"schedd": schedd, "cluster": cluster, "jobs": jobs, "warnings": warnings}))?;
        }
        Some((SubmitReceipt { cluster, jobs: count, .. }, _)) if args.wait => {
            writeln!(io::stderr(), "Waiting for {} of cluster {cluster}.", count_of_jobs(count.into()))?;
            let ids = [JobOrCluster { cluster, process: None }];
            let jobs = wait_for_jobs(&args.schedd.pool_client()?, args.schedd.name.as_deref(), &ids, None).await?;
            show(&results)?;
            if wait::all_succeeded(&jobs) {
                for file in script_files {
                    // Eyrie's schedd may have removed it already. HTCondor's leaves it.
                    let _ = fs::remove_file(file);
                }
            } else {
                wait::write_summary(&mut io::stderr(), &jobs)?;
                command.iter().flat_map(CommandJobs::hints).for_each(|hint| print_message("note", hint));
                return Ok(wait::UNSUCCESSFUL.into());
            }
        }
        Some((receipt, _)) if args.terse => writeln!(io::stdout(), "{}", receipt.cluster)?,
        Some((receipt, _)) => {
            writeln!(io::stdout(), "{} submitted to cluster {}.", count_of_jobs(receipt.jobs.into()), receipt.cluster)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read(file: &str, folder: &Path) -> anyhow::Result<SubmitDescription> {
    let text = if file == "-" { read_text(io::stdin()) } else { File::open(file).and_then(read_text) };
    let text = text.with_context(|| format!("cannot read {file}"))?;
    ensure!(
        !text.starts_with("#!") || text.to_ascii_lowercase().contains("queue"),
        "{file} is a script, not a submit file; to run it, write `eyrie submit -- ./{file}`"
    );
    Ok(SubmitDescription::new(if file == "-" { "standard input" } else { file }, &text, folder))
}

/// Gives the schedd's receipt and its name.
async fn send(
    next_job: impl FnMut(u32) -> anyhow::Result<Option<SubmittedJob>>,
    options: &ScheddOptions,
) -> anyhow::Result<(SubmitReceipt, String)> {
    let schedd = options.find(&options.pool_client()?).await?;
    match schedd.submit(next_job).await {
        Ok(receipt) => Ok((receipt, schedd.name)),
        Err(SubmitJobsError::Job(error)) => Err(error),
        Err(SubmitJobsError::Queue { schedd, cause }) => Err(cause).context(format!("cannot submit to {schedd}")),
    }
}

/// Whether the jobs may be in the queue in spite of the error.
fn is_in_doubt(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(QueueError::InDoubt(..)))
}

/// Where `--wait` finds what a job has left.
struct JobResults {
    output: PathBuf,
    error: PathBuf,
    spare_folder: Option<PathBuf>,
}

impl JobResults {
    fn of(job: &SubmittedJob) -> Self {
        let path = |name| path_from_text(&job.own.string(name).or(job.cluster.string(name)).unwrap_or_default());
        let number = |name| job.own.int(name).or(job.cluster.int(name));
        let folder = path("Iwd");
        let spare =
            || folder.join(spare_folder(number(attr::CLUSTER_ID).unwrap_or(0), number(attr::PROC_ID).unwrap_or(0)));
        Self {
            output: folder.join(path("Out")),
            error: folder.join(path("Err")),
            spare_folder: number(LAYOUT).map(|_| spare()),
        }
    }
}

/// Each file once. That of a job which never ran is missing.
fn show(results: &[JobResults]) -> io::Result<()> {
    let mut shown = HashSet::new();
    for job in results {
        let streams: [(&Path, &mut dyn Write); 2] = [(&job.output, &mut io::stdout()), (&job.error, &mut io::stderr())];
        for (path, stream) in streams {
            if path.is_file() && shown.insert(path) {
                io::copy(&mut File::open(path)?, stream)?;
            }
        }
        job.spare_folder.as_deref().map_or(Ok(()), command_line::tell_of_spare_folder)?;
    }
    Ok(())
}

/// Each job is printed as it is made, so that any number of them fits in memory.
fn print_ads(mut next_job: impl FnMut(u32) -> anyhow::Result<Option<SubmittedJob>>, json: bool) -> anyhow::Result<()> {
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
    let mut out = BufWriter::new(io::stdout().lock());
    let mut is_first = true;
    while let Some(job) = next_job(DRY_CLUSTER)? {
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
