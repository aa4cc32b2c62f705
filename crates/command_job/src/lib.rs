//! The job of `eyrie submit -- COMMAND`, which does on a worker what the command would do in the user's shell.
//!
//! [`describe_command`] gives a submit description, and the submit language makes ordinary jobs of that. [`CommandJobs`]
//! then changes each to start through a `script`, with the shell's `environment`, its `stdin`, and the `named_files` of
//! the command's words.

mod describe;
mod environment;
mod error;
mod jobs;
mod named_files;
mod script;
mod stdin;

pub use describe::describe_command;
pub use error::{CommandJobError, StdinError};
pub use jobs::{CommandJobOptions, CommandJobs};
