//! What the master and the root helper say to each other: a line of JSON for each request, and one for its answer.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) enum HelperRequest {
    /// The files and folders that may be read later. It comes first, while the master is still root, and only once.
    PermitKeys(Vec<PathBuf>),
    /// The answer is the file's bytes.
    ReadKey {
        path: PathBuf,
        is_secret: bool,
    },
    /// The answer is the names in the folder.
    ListKeys(PathBuf),
    /// The answer is the process id.
    StartChild {
        name: String,
        inheritance: ChildInheritance,
    },
    SignalChild {
        name: String,
        signal: i32,
    },
    /// The answer is the wait status, or null while the child runs.
    ReapChild(String),
}

#[derive(Serialize, Deserialize)]
pub(super) enum HelperAnswer<T> {
    Done(T),
    Failed(String),
}

/// What a master passes to a DaemonCore child in its environment.
#[derive(Serialize, Deserialize)]
pub(crate) struct ChildInheritance {
    /// The master's process id and address, in the form of `CONDOR_INHERIT`.
    pub(crate) condor_inherit: String,
    pub(crate) family_session: Option<String>,
    pub(crate) shared_port_cookie: String,
}
