//! The submit description of a command, from which the submit language makes ordinary jobs.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_submit::{SubmitDescription, quote_words};

use crate::error::CommandJobError;
use crate::script::without_line_breaks;

/// The macros that work in a command's words. Any other `$` is meant for the command itself.
const MACROS: [&str; 2] = ["(Process)", "(Cluster)"];

/// Describes the jobs, for [`CommandJobs`](crate::CommandJobs) to adapt. A bare name is looked for in `PATH`.
pub fn describe_command(
    program: &str,
    arguments: &[String],
    count: u32,
    folder: &Path,
) -> Result<SubmitDescription, CommandJobError> {
    let text = format!("output = job.$(JobId).out\nerror = job.$(JobId).err\nqueue {count}");
    let mut description = SubmitDescription::new("the command", &text, folder);
    description.set("SUBMIT_FILE", "");
    if program.contains('/') {
        description.set("executable", &literal(program));
    } else {
        let is_program =
            |path: &Path| path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0);
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let found = std::env::split_paths(&folders)
            .map(|place| folder.join(place).join(path_from_text(program)))
            .find(|path| is_program(path));
        let found = found.ok_or_else(|| CommandJobError::NotInPath(program.into()))?;
        description.set("executable", &literal(&text_from_os(&found)));
        description.set("transfer_executable", "false");
    }
    description.set("arguments", &quote_words(arguments.iter().map(|word| literal(&without_line_breaks(word)))));
    Ok(description)
}

/// Escapes a word against macro expansion. `$$` starts no macro, and so needs no escape.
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
