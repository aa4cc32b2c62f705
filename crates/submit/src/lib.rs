//! HTCondor's submit language, and the client's side of the job queue.
//!
//! A [`Submission`] makes the jobs of a [`Description`] one at a time, and a [`Transaction`] hands them to a schedd.
//!
//! ```
//! use eyrie_config::{Config, Source};
//! use eyrie_submit::{Description, Settings, Submission};
//!
//! let settings = Settings::read(&Config::load(&Source::text(""), "SUBMIT", None)?)?;
//! let description = Description::new("example", "shell = echo $(Cluster) $(Item) \n queue in (a, b)", "/");
//! let mut submission = Submission::new(&description, &settings)?;
//! let (first, second) = (submission.next_job(7)?.unwrap(), submission.next_job(7)?.unwrap());
//! assert_eq!(first.cluster.string(attr::ARGUMENTS).unwrap(), "-c 'echo 7 a'");
//! assert_eq!(second.own.string(attr::ARGUMENTS).unwrap(), "-c 'echo 7 b'");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod draft;
mod error;
mod items;
mod job;
mod line;
mod notes;
mod settings;
mod statement;
mod submission;
mod transaction;
mod words;

pub use error::SubmitError;
pub use job::Job;
pub use settings::Settings;
pub use submission::{Description, Submission};
pub use transaction::{QueueError, Receipt, Transaction};
pub use words::quote_words;
