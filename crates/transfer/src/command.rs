//! The jobs of `eyrie submit -- COMMAND`, whose files keep their paths.
//!
//! On a worker that cannot see the user's files, [`WORK_FOLDER`] stands for the root of the access point. It holds the files
//! that the command names, each at its own absolute path, and the command runs in the copy of its `Iwd`. The job's ad
//! lists that folder as its one output, so any worker sends it back.

use std::path::{Path, PathBuf};

use eyrie_host::hash::{SipHashMap, SipHashSet};
use parking_lot::Mutex;

use crate::file_name;
use crate::file_stamp::FileStamp;

/// The folder in the job's scratch folder that stands for the root of the access point.
pub const WORK_FOLDER: &str = ".eyrie-work";
/// How the name of the script that starts the command begins. A copy of its standard input has that name and [`STDIN_SUFFIX`].
pub const SCRIPT_PREFIX: &str = ".eyrie-job.";
pub const STDIN_SUFFIX: &str = ".in";

/// The attribute that marks such a job. Its value is the version of the layout that this module describes.
pub const LAYOUT: &str = "EyrieCommandLayout";
pub const LAYOUT_VERSION: i64 = 1;
/// The attribute for the path of the command's program, since `Cmd` is the script.
pub const PROGRAM: &str = "EyrieProgram";
/// The attribute that lists, by [`join_paths`], the inputs that `TransferInput` cannot: those outside `Iwd`, or with odd names.
pub const MORE_INPUTS: &str = "EyrieCommandInputs";
/// The attribute that lists, likewise, the paths that the command names and that did not exist. Their folders are sent empty.
pub const NAMED_OUTPUTS: &str = "EyrieCommandOutputs";

/// The value of an attribute that lists these absolute paths. Commas separate them, and `%` escapes as in a URL.
pub fn join_paths<'a>(paths: impl IntoIterator<Item = &'a Path>) -> String {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b",%$\\\"".contains(&byte);
    Vec::from_iter(paths.into_iter().map(|path| file_name::percent_encoded(path, is_plain))).join(",")
}

/// The folder in `Iwd` for outputs that cannot take their own places.
pub fn fallback_folder(cluster: i64, process: i64) -> String {
    format!("job.{cluster}.{process}.files")
}

/// Where the file at this absolute path is in the job's scratch folder.
pub(crate) fn name_on_worker(path: &Path) -> PathBuf {
    Path::new(WORK_FOLDER).join(path.strip_prefix("/").unwrap_or(path))
}

pub(crate) fn path_on_access_point(name: &Path) -> Option<PathBuf> {
    Some(Path::new("/").join(name.strip_prefix(WORK_FOLDER).ok()?))
}

/// The absolute paths that a command names.
pub(crate) struct NamedPaths {
    pub(crate) inputs: Vec<PathBuf>,
    pub(crate) outputs: Vec<PathBuf>,
}

impl NamedPaths {
    /// What the job may write, with all that is in it: the named paths, and its `Iwd`.
    pub(crate) fn into_writable_paths(self, folder: &Path) -> SipHashSet<PathBuf> {
        self.inputs.into_iter().chain(self.outputs).chain([folder.to_owned()]).collect()
    }
}

/// Whether an entry of `TransferInput` keeps its path. The others arrive under their last names, in the folder where the command runs.
pub(crate) fn keeps_its_path(entry: &str) -> bool {
    !entry.starts_with('/') && !file_name::is_url(entry)
}

/// The files that this run of a command was sent, by their names on the worker. It may replace no others.
///
/// A schedd that restarts forgets them, and then replaces none.
#[derive(Default)]
pub(crate) struct SentFiles(Mutex<SipHashMap<PathBuf, SentFile>>);

#[derive(Clone)]
pub(crate) struct SentFile {
    pub(crate) source: PathBuf,
    pub(crate) stamp: FileStamp,
}

impl SentFiles {
    pub(crate) fn insert(&self, name: &Path, file: SentFile) {
        self.0.lock().insert(name.to_owned(), file);
    }

    pub(crate) fn get(&self, name: &Path) -> Option<SentFile> {
        self.0.lock().get(name).cloned()
    }
}
