//! `eyrie submit`: the jobs of a submit file, or of a command.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use eyrie_classad::{Ad, path_from_text, text_from_os};
use eyrie_client::{QueueError, SubmitJobsError, SubmitReceipt, count_of_jobs, load_tool_config, wait_for_jobs};
use eyrie_command_job::{CommandJobOptions, CommandJobs, describe_command};
use eyrie_config::read_text;
use eyrie_job::attr;
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings, SubmittedJob};
use eyrie_terminal::{printable, printable_json};
use eyrie_transfer::command::{LAYOUT, fallback_folder};
use eyrie_why::JobOrCluster;
use serde_json::json;

use super::submit_flags::SubmitFlags;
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
    flags: SubmitFlags,
}

pub(super) async fn run(args: SubmitArgs) -> anyhow::Result<ExitCode> {
    let words = Vec::from_iter(args.command.iter().map(|word| text_from_os(word).into_owned()));
    let description = describe(&args, &words)?;
    let config = load_tool_config("SUBMIT")?;
    let settings = SubmitSettings::read(&config)?;
    let submission = Submission::new(&description, &settings)?;
    let options = CommandJobOptions {
        variables: &args.env,
        allows_getenv: config.optional("SUBMIT_ALLOW_GETENV")?.unwrap_or(true),
        is_dry_run: args.dry_run,
        before_consuming_stdin: || {
            print_message(
                "note",
                "reading standard input to its end for the job; if it is not for the job, add </dev/null",
            );
        },
    };
    let command = words.first().map(|program| CommandJobs::new(program, options)).transpose()?;
    let mut jobs = JobSource { submission, command, results: args.wait.then(Vec::new) };

    if jobs.submission.is_finished() {
        jobs.print_warnings(None);
        bail!("there is nothing to submit: no `queue` statement has any jobs");
    }
    if args.dry_run {
        let printed = print_ads(&mut jobs, args.json);
        jobs.print_warnings(None);
        printed?;
        return Ok(ExitCode::SUCCESS);
    }

    let sent = send(&mut jobs, &args.schedd).await;
    let may_be_queued = sent.as_ref().err().is_none_or(is_in_doubt);
    let script_files = match &mut jobs.command {
        Some(command) if may_be_queued => command.keep_files(),
        _ => Vec::new(),
    };
    let warnings = jobs.print_warnings(sent.as_ref().ok().and_then(|(receipt, _)| receipt.warning.clone()));
    let (SubmitReceipt { cluster, jobs: count, .. }, schedd) = sent?;
    if args.json {
        print_json(&json!({"schedd": schedd, "cluster": cluster, "jobs": count, "warnings": warnings}))?;
    } else if args.wait {
        writeln!(io::stderr(), "Waiting for {} of cluster {cluster}.", count_of_jobs(count.into()))?;
        return wait_and_show(cluster, &jobs, &script_files, &args.schedd).await;
    } else if args.terse {
        writeln!(io::stdout(), "{cluster}")?;
    } else {
        writeln!(io::stdout(), "{} submitted to cluster {cluster}.", count_of_jobs(count.into()))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Makes the jobs one at a time.
struct JobSource<'a> {
    submission: Submission<'a>,
    /// `None` if the jobs are those of a submit file.
    command: Option<CommandJobs>,
    /// Where each job leaves its output. It is kept only for `--wait`.
    results: Option<Vec<JobResults>>,
}

impl JobSource<'_> {
    fn next_job(&mut self, cluster: u32) -> anyhow::Result<Option<SubmittedJob>> {
        let Some(mut job) = self.submission.next_job(cluster)? else { return Ok(None) };
        if let Some(command) = &mut self.command {
            job = command.adapt(job)?;
        }
        if let Some(results) = &mut self.results {
            results.push(JobResults::of(&job));
        }
        Ok(Some(job))
    }

    /// Prints the warnings about the jobs that were made, and gives them for `--json`.
    fn print_warnings(&self, of_schedd: Option<String>) -> Vec<String> {
        let mut warnings = self.submission.warnings();
        warnings.extend(self.command.iter().flat_map(CommandJobs::warnings));
        warnings.extend(of_schedd);
        for warning in &warnings {
            print_message("warning", warning);
        }
        warnings
    }
}

/// Gives the description of the submit file, or of the `command`, with the overrides of the command line.
fn describe(args: &SubmitArgs, command: &[String]) -> anyhow::Result<SubmitDescription> {
    let folder = std::env::current_dir().context("cannot tell the current folder")?;
    // A file's name may have a `=` too.
    let (overrides, files): (Vec<_>, Vec<_>) =
        args.words.iter().partition(|word| word.contains('=') && !Path::new(word).is_file());
    let mut description = match (&files[..], command.split_first()) {
        ([], Some((program, arguments))) => describe_command(program, arguments, args.count.unwrap_or(1), &folder)?,
        ([file], None) => read_submit_file(file, &folder)?,
        _ => bail!("expected one submit file, or a command after `--`"),
    };
    for (name, value) in overrides.iter().filter_map(|word| word.split_once('=')) {
        description.set(name, value);
    }
    args.flags.apply(&mut description);
    Ok(description)
}

fn read_submit_file(file: &str, folder: &Path) -> anyhow::Result<SubmitDescription> {
    let text = if file == "-" { read_text(io::stdin()) } else { File::open(file).and_then(read_text) };
    let text = text.with_context(|| format!("cannot read {file}"))?;
    ensure!(
        !text.starts_with("#!") || text.to_ascii_lowercase().contains("queue"),
        "{file} is a script, not a submit file; to run it, write `eyrie submit -- ./{file}`"
    );
    Ok(SubmitDescription::new(if file == "-" { "standard input" } else { file }, &text, folder))
}

/// Gives the schedd's receipt and its name.
async fn send(jobs: &mut JobSource<'_>, options: &ScheddOptions) -> anyhow::Result<(SubmitReceipt, String)> {
    let schedd = options.find(&options.pool_client()?).await?;
    match schedd.submit(|cluster| jobs.next_job(cluster)).await {
        Ok(receipt) => Ok((receipt, schedd.name)),
        Err(SubmitJobsError::Job(error)) => Err(error),
        Err(SubmitJobsError::Queue { schedd, cause }) => Err(cause).context(format!("cannot submit to {schedd}")),
    }
}

/// Whether the jobs may be in the queue in spite of the error.
fn is_in_doubt(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(QueueError::InDoubt(..)))
}

/// The rest of `--wait`. The `script_files` of a command are removed once its jobs have succeeded.
async fn wait_and_show(
    cluster: u32,
    source: &JobSource<'_>,
    script_files: &[PathBuf],
    options: &ScheddOptions,
) -> anyhow::Result<ExitCode> {
    let ids = [JobOrCluster { cluster, process: None }];
    let jobs = wait_for_jobs(&options.pool_client()?, options.name.as_deref(), &ids, None).await?;
    show(source.results.as_deref().unwrap_or_default())?;
    if !wait::all_succeeded(&jobs) {
        wait::write_summary(&mut io::stderr(), &jobs)?;
        for hint in source.command.iter().flat_map(CommandJobs::hints) {
            print_message("note", hint);
        }
        return Ok(wait::UNSUCCESSFUL.into());
    }
    for file in script_files {
        // Eyrie's schedd may have removed it already. HTCondor's leaves it.
        let _ = fs::remove_file(file);
    }
    Ok(ExitCode::SUCCESS)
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
        let folder = path(attr::IWD);
        let spare =
            || folder.join(fallback_folder(number(attr::CLUSTER_ID).unwrap_or(0), number(attr::PROC_ID).unwrap_or(0)));
        Self {
            output: folder.join(path(attr::OUT)),
            error: folder.join(path(attr::ERR)),
            spare_folder: number(LAYOUT).map(|_| spare()),
        }
    }
}

/// Prints the jobs' output and error, each file once. That of a job which never ran is missing.
fn show(results: &[JobResults]) -> io::Result<()> {
    let mut shown = HashSet::new();
    for job in results {
        let streams: [(&Path, &mut dyn Write); 2] = [(&job.output, &mut io::stdout()), (&job.error, &mut io::stderr())];
        for (path, stream) in streams {
            if path.is_file() && shown.insert(path) {
                io::copy(&mut File::open(path)?, stream)?;
            }
        }
        if let Some(folder) = &job.spare_folder {
            tell_of_spare_folder(folder)?;
        }
    }
    Ok(())
}

/// Tells of the outputs of a job that has ended which are in its spare folder. HTCondor's schedd puts them all there.
fn tell_of_spare_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir(folder) {
        Err(why) if why.kind() == io::ErrorKind::DirectoryNotEmpty => {
            print_message("note", &format!("files that the job made are in {}", folder.display()));
            Ok(())
        }
        Err(why) if why.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Each job is printed as it is made, so that any number of them fits in memory.
fn print_ads(jobs: &mut JobSource, json: bool) -> anyhow::Result<()> {
    let object = |ad: &Ad| {
        let object: serde_json::Value =
            ad.iter().map(|attribute| (attribute.name().as_str(), attribute.to_json())).collect();
        printable_json(&object.to_string())
    };
    let lines = |ad: &Ad| {
        let mut lines: Vec<_> = ad
            .iter()
            .map(|attribute| printable(&format!("{} = {}", attribute.name(), attribute.text())) + "\n")
            .collect();
        lines.sort_by_key(|line| line.to_ascii_lowercase());
        lines.concat()
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let mut is_first = true;
    while let Some(job) = jobs.next_job(DRY_CLUSTER)? {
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
