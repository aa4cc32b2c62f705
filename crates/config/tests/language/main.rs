//! The config language through the public API. Expected values are what HTCondor 25.14's `condor_config_val`
//! prints, except for the differences that docs/config-language.md lists.

mod files;
mod limits;
mod macros;
mod properties;
mod statements;
mod values;

use eyrie_config::{Config, ConfigSource};

fn load(text: &str) -> Config {
    load_as("TOOL", None, text)
}

fn load_as(subsystem: &str, local_name: Option<&str>, text: &str) -> Config {
    Config::load(&ConfigSource::text(text), subsystem, local_name).unwrap_or_else(|error| panic!("{error}"))
}

/// The value of `A`; empty when undefined.
fn a(text: &str) -> String {
    load(text).get("A").unwrap().unwrap_or_default()
}

fn load_error(text: &str) -> String {
    Config::load(&ConfigSource::text(text), "TOOL", None).expect_err(text).to_string()
}

#[track_caller]
fn assert_mentions(message: impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "no {part:?} in: {message}");
}
