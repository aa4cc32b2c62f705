//! Why a command cannot be made into a job.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum CommandJobError {
    #[error("{0} is not in PATH; for a file in this folder, write ./{0}")]
    NotInPath(String),
    #[error("--env takes NAME or NAME=VALUE, where a name has letters, digits and underscores")]
    BadVariableName,
    #[error("--env {0}: no such variable is exported; export it, or write --env {0}=VALUE")]
    NotExported(String),
    #[error("cannot use the folder {}: {cause}", .path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("$$() does not work in a command's program; use a submit file")]
    MatchMacroInProgram,
    #[error("{} is not executable; use chmod +x", .0.display())]
    NotExecutable(PathBuf),
    #[error("the command's arguments are wrong: {0}")]
    Arguments(String),
    #[error(
        "the command names your home folder, over {max_gib} GiB or over {max_files} files, which are sent only if --transfer names them"
    )]
    TooMuchToSend { max_gib: u64, max_files: u64 },
    #[error("cannot make the script that starts the command: {0}")]
    CreateScript(io::Error),
    #[error("cannot write {}: {cause}", .path.display())]
    WriteScript { path: PathBuf, cause: io::Error },
    #[error("cannot give the job its standard input: {0}")]
    Stdin(StdinError),
    #[error("the jobs of a command have one program and one folder; use a submit file")]
    JobsDiffer,
    #[error("each job would overwrite {}; put '$(Process)' in the name that {flag} gives", .path.display())]
    SharedStream { path: PathBuf, flag: &'static str },
}

/// Why the standard input could not be copied.
#[derive(Debug, thiserror::Error)]
pub enum StdinError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has over {max_gib} GiB; write it to a file, and name that with --input")]
    TooLarge { max_gib: u64 },
}
