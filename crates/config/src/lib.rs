//! HTCondor's config language and defaults.
//!
//! A [`ConfigSource`] says where config comes from, and a [`Config`] is that config as one daemon reads it.
//!
//! ```
//! use eyrie_config::{Config, ConfigSource};
//!
//! let source = ConfigSource::text("NEGOTIATOR.QUERY_TIMEOUT = 2 * $(MINUTE)");
//! let config = Config::load(&source, "NEGOTIATOR", None)?;
//! assert_eq!(config.seconds("QUERY_TIMEOUT")?.as_secs(), 120);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `load` puts the sources in order. The `reader` carries out each file's statements (`syntax`, `condition`, `templates`), and
//! keeps the knobs unexpanded in the `table`, above the `defaults`. A knob is `expand`ed when it is asked for, and `knob` gives it
//! a type.

mod condition;
mod config;
mod defaults;
mod evaluate;
mod expand;
mod filename;
mod finding;
mod input;
mod knob;
mod limits;
mod load;
mod load_error;
mod network;
mod platform;
mod reader;
mod reference;
mod script;
mod setting;
mod source;
mod syntax;
mod table;
mod templates;
mod words;

pub use config::{Config, LenientValue};
pub use finding::{ConfigFinding, Severity};
pub use input::read_text;
pub use knob::{BadKnob, BadValue, FromKnob};
pub use load_error::LoadError;
pub use script::SubmitMacros;
pub use setting::{KnobOrigin, RawKnob};
pub use source::ConfigSource;
