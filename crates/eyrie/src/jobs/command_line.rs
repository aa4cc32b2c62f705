//! The flags of `eyrie submit` that stand for submit commands, and the job of `eyrie submit -- COMMAND`.

mod environment;
mod job;
mod named;
mod script;
mod stdin;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use eyrie_classad::{path_from_text, text_from_os};
use eyrie_submit::{SubmitDescription, quote_words};
pub(super) use job::{CommandJobs, tell_of_spare_folder};
use script::LINE_MARKS;

/// The macros that work in a command's words. Any other `$` is meant for the command itself.
const MACROS: [&str; 2] = ["(Process)", "(Cluster)"];

#[derive(clap::Args)]
#[command(next_help_heading = "Submit commands, which override the file's")]
pub(super) struct Flags {
    /// Cores for each job
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory for each job, such as 4GB
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Disk for each job, such as 10GB
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// GPUs for each job
    #[arg(long, value_name = "N")]
    gpus: Option<String>,
    /// The job's standard input
    #[arg(long, value_name = "FILE")]
    input: Option<String>,
    /// The job's standard output; for a COMMAND, by default job.$(Cluster).$(Process).out
    #[arg(long, value_name = "FILE")]
    output: Option<String>,
    /// The job's standard error; for a COMMAND, by default job.$(Cluster).$(Process).err
    #[arg(long, value_name = "FILE")]
    error: Option<String>,
    /// The log of the jobs' events
    #[arg(long, value_name = "FILE")]
    log: Option<String>,
    /// Send this file, folder or URL to the worker; a COMMAND is also sent those that its words name
    #[arg(long, value_name = "FILE")]
    transfer: Vec<String>,
    /// The name under which `eyrie q` sums the jobs
    #[arg(long, value_name = "NAME")]
    batch_name: Option<String>,
    /// Submit the jobs on hold
    #[arg(long)]
    hold: bool,
}

impl Flags {
    pub(super) fn apply(self, description: &mut SubmitDescription) {
        let commands = [
            ("request_cpus", self.cpus),
            ("request_memory", self.memory),
            ("request_disk", self.disk),
            ("request_gpus", self.gpus),
            ("input", self.input),
            ("output", self.output),
            ("error", self.error),
            ("log", self.log),
            ("transfer_input_files", (!self.transfer.is_empty()).then(|| self.transfer.join(","))),
            ("batch_name", self.batch_name),
            ("hold", self.hold.then(|| "true".into())),
        ];
        for (name, value) in commands {
            value.iter().for_each(|value| description.set(name, value));
        }
    }
}

/// The jobs as the submit language knows them, for [`CommandJobs`] to adapt. A bare name is looked for in `PATH`.
pub(super) fn describe(
    program: &str,
    arguments: &[String],
    count: u32,
    folder: &Path,
) -> anyhow::Result<SubmitDescription> {
    let text = format!("output = job.$(JobId).out\nerror = job.$(JobId).err\nqueue {count}");
    let mut description = SubmitDescription::new("the command", &text, folder);
    description.set("SUBMIT_FILE", "");
    if program.contains('/') {
        description.set("executable", &literal(program));
    } else {
        let is_program =
            |path: &Path| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let found = std::env::split_paths(&folders)
            .map(|place| folder.join(place).join(path_from_text(program)))
            .find(|path| is_program(path));
        let found =
            found.with_context(|| format!("{program} is not in PATH; for a file in this folder, write ./{program}"))?;
        description.set("executable", &literal(&text_from_os(&found)));
        description.set("transfer_executable", "false");
    }
    description.set("arguments", &quote_words(arguments.iter().map(|word| literal(&without_line_breaks(word)))));
    Ok(description)
}

fn without_line_breaks(word: &str) -> String {
    LINE_MARKS.iter().fold(word.into(), |word, (line_break, mark)| word.replace(line_break, mark))
}

fn with_line_breaks(word: &str) -> String {
    LINE_MARKS.iter().fold(word.into(), |word, (line_break, mark)| word.replace(mark, line_break))
}

/// `$$` starts no macro, and so needs no escape.
fn literal(word: &str) -> String {
    let escape = |text: &str| {
        let mut pieces = text.split('$');
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |text, piece| {
            text + if MACROS.iter().any(|name| piece.starts_with(name)) { "$" } else { "$(DOLLAR)" } + piece
        })
    };
    word.split("$$").map(escape).collect::<Vec<_>>().join("$$")
}
