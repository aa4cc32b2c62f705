//! Where a tool finds its config.

use std::path::PathBuf;

use eyrie_config::{Config, ConfigSource, LoadError};

/// Reads the config as HTCondor's tool of that subsystem (`TOOL` or `SUBMIT`) does. On a host that has none, it reads
/// the one that `eyrie up` wrote in its default folder.
pub fn load_tool_config(subsystem: &str) -> Result<Config, LoadError> {
    match Config::load(&ConfigSource::from_process(), subsystem, None) {
        Err(error) if error.is_absence() => match default_state_folder().map(|folder| folder.join("condor_config")) {
            Some(file) if file.is_file() => Config::load(&ConfigSource::file(file), subsystem, None),
            _ => Err(error),
        },
        loaded => loaded,
    }
}

/// Where `eyrie up` keeps its pool unless it is given `--dir`. `None` if the user has no home folder.
pub fn default_state_folder() -> Option<PathBuf> {
    let state = match std::env::var_os("XDG_STATE_HOME") {
        Some(path) if !path.is_empty() => PathBuf::from(path),
        _ => std::env::home_dir()?.join(".local/state"),
    };
    Some(state.join("eyrie"))
}
