//! HTCondor's submit language.
//!
//! A [`Submission`] makes the jobs of a [`SubmitDescription`] one at a time.
//!
//! ```
//! use eyrie_config::{Config, ConfigSource};
//! use eyrie_submit::{SubmitDescription, SubmitSettings, Submission};
//!
//! let settings = SubmitSettings::read(&Config::load(&ConfigSource::text(""), "SUBMIT", None)?)?;
//! let description = SubmitDescription::new("example", "shell = echo $(Cluster) $(Item) \n queue in (a, b)", "/");
//! let mut submission = Submission::new(&description, &settings)?;
//! let first = submission.next_job(7)?.unwrap();
//! let second = submission.next_job(7)?.unwrap();
//! assert_eq!(first.cluster.string("Arguments").unwrap(), "-c 'echo 7 a'");
//! assert_eq!(second.own.string("Arguments").unwrap(), "-c 'echo 7 b'");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to add a submit command
//!
//! A submit command that sets one attribute and nothing else is one row of the table in `commands/one_attribute.rs`.
//! Any other goes into the module of its topic in `commands/`, and `commands.rs` lists those. The command's row in
//! `eyrie_support`'s table must then say that it is honoured, since a command that is marked as refused makes no job.

mod commands;
mod draft;
mod error;
mod items;
mod job;
mod line;
mod notes;
mod settings;
mod statement;
mod submission;
mod words;

pub use error::{SubmitError, excerpt};
pub use job::SubmittedJob;
pub use settings::SubmitSettings;
pub use submission::{Submission, SubmitDescription};
pub use words::quote_words;
