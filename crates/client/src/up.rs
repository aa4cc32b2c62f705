//! Where `eyrie up` keeps its pool.

use std::path::PathBuf;

/// The config of an `eyrie up` that was given no `--dir`, if there has been one.
pub fn usual_config() -> Option<PathBuf> {
    Some(usual_folder()?.join("condor_config")).filter(|config| config.is_file())
}

pub fn usual_folder() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).map(|state| state.join("eyrie"))
}
