//! What Eyrie does with each knob, submit command and job attribute of HTCondor.
//!
//! `table.txt` gives every name a [`SupportStatus`]. The daemons, `eyrie doctor`, `eyrie submit`, a slot's `Requirements`
//! and the compatibility page all read it, so nothing is accepted and then ignored. To add a knob, a submit command or
//! a job feature, move its name to an `honoured` row there; the head of the file explains the rows.
//!
//! ```
//! use eyrie_config::{Config, ConfigSource};
//!
//! let config = Config::load(&ConfigSource::text("STARTER.NO_JOB_NETWORKING = true"), "STARTD", None)?;
//! let config = eyrie_support::with_shadow_or_starter(config)?;
//! assert_eq!(eyrie_support::refused_knobs(&config)[0].name(), "STARTER.NO_JOB_NETWORKING");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod dropped;
mod functions;
mod jobs;
mod refused;
mod setting;
mod table;
#[cfg(test)]
mod tests;

pub use dropped::{DropReason, DroppedSetting, dropped_settings};
pub use jobs::{
    JobFeature, UnsupportedJob, check_attribute, check_job, ignored_features, lacked_by_workers, slot_requirement,
};
pub use refused::{refused_knobs, with_shadow_or_starter};
pub use table::{
    ATTRIBUTES, COMMANDS, FUNCTIONS, KNOBS, NameReader, SupportStatus, TableEntry, TableRow, TableSection,
};
