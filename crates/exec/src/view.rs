//! What a job is to see of the file system. `mounts` and `landlock` bring that about.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_os_user::OsUser;

/// The folder, within the scratch folder, that holds the job's private folders.
const PRIVATE_FOLDERS: &str = ".private";
/// Programs, libraries, and what the C library reads to look up names and certificates.
const SYSTEM_FOLDERS: [&str; 20] = [
    "/bin",
    "/cvmfs",
    "/etc",
    "/etc/resolv.conf",
    "/gnu/store",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt",
    "/run/current-system",
    "/run/nscd",
    "/run/systemd/resolve",
    "/sbin",
    "/sys",
    "/usr",
    "/var/lib/ca-certificates",
    "/var/lib/sss",
    "/var/lib/texmf",
    "/var/run/nscd",
];

/// A job's own view of the file system, in which secrets are covered and shared folders are replaced by private ones.
#[derive(Clone, Default)]
pub struct FilesystemView {
    /// Files and folders that the job is to find empty.
    pub hidden: Vec<PathBuf>,
    /// Devices that the job is not to open.
    pub hidden_devices: Vec<PathBuf>,
    pub scratch: PathBuf,
    /// Folders such as `/tmp`, of which the job has its own within its scratch folder. Their paths have no link.
    pub private: Vec<PathBuf>,
    /// A folder within one of the private ones that stays in sight, such as the job's `Iwd`. Its path has no link either.
    pub kept: Option<PathBuf>,
    /// The size of the job's own `/dev/shm`, if it is to have one.
    pub shm_mib: Option<i64>,
    pub isolation: Option<Isolation>,
    pub shared_user: Option<SharedUser>,
}

/// All that an isolated job may reach besides its scratch folder, `/proc` and devices. Missing paths are passed over.
#[derive(Clone, Debug, Default)]
pub struct Isolation {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Folders that stay out of reach even if they lie within those, such as the daemon's home. Their paths have no link.
    pub withheld: Vec<PathBuf>,
}

/// Marks a job whose user also runs other people's jobs. The job is kept from their folders and processes, and from
/// nothing else. That needs root, and adds nothing to an [`Isolation`].
#[derive(Clone, Default)]
pub struct SharedUser {
    /// The names of the entries beside the scratch folder that stay in sight.
    pub visible: BTreeSet<OsString>,
}

/// What an isolated job may do with a path that is shared with it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PathAccess {
    ReadWrite,
    ReadOnly,
}

impl FilesystemView {
    /// The folders that must exist in the scratch folder before a program is started with this view.
    pub fn backing_folders(&self) -> Vec<PathBuf> {
        // The scratch folder keeps its path even if that lies in a private folder, so it needs a place there.
        let deepest = |private| if self.scratch.starts_with(private) { &self.scratch } else { private };
        self.private.iter().map(|private| self.scratch.join(backing_path(deepest(private)))).collect()
    }

    /// Whether the path lies in one of the job's private folders.
    pub fn is_private(&self, path: &Path) -> bool {
        self.private.iter().any(|private| path.starts_with(private))
    }

    /// Lets the job read this path of the machine, wherever it lies.
    pub fn allow_reading(&mut self, path: PathBuf) {
        match &mut self.isolation {
            Some(isolation) => isolation.readable.push(path),
            None => self.private.retain(|private| !path.starts_with(private)),
        }
    }
}

impl Isolation {
    pub fn with_system_folders() -> Self {
        Self { readable: SYSTEM_FOLDERS.map(PathBuf::from).into(), ..Self::default() }
    }

    /// Withholds the home of the user that the daemon runs as.
    pub fn without_own_home(mut self) -> Self {
        // Some accounts have a folder of the system for a home, such as /usr/sbin, and that must stay.
        let uid = rustix::process::getuid();
        let is_own = |home: &PathBuf| !uid.is_root() && home.metadata().is_ok_and(|found| found.uid() == uid.as_raw());
        let homes = std::env::home_dir().into_iter().chain([OsUser::own().home]);
        self.withheld = homes.filter_map(|home| home.canonicalize().ok()).filter(is_own).collect();
        self
    }

    /// Whether this very folder is shared with the job, so that it is not to be a private one.
    pub fn shares(&self, folder: &Path) -> bool {
        self.shared_paths().any(|(path, _)| path == folder)
    }

    pub(crate) fn shared_paths(&self) -> impl Iterator<Item = (&Path, PathAccess)> {
        let readable = self.readable.iter().map(|path| (&**path, PathAccess::ReadOnly));
        readable.chain(self.writable.iter().map(|path| (&**path, PathAccess::ReadWrite)))
    }

    /// The withheld folders, and `EXECUTE`, which holds the other jobs' scratch folders.
    pub(crate) fn withheld_from<'a>(&'a self, view: &'a FilesystemView) -> impl Iterator<Item = &'a Path> {
        self.withheld.iter().map(PathBuf::as_path).chain(view.scratch.parent())
    }
}

/// Where a path of a private folder really is, relative to the scratch folder.
pub(crate) fn backing_path(private: &Path) -> PathBuf {
    Path::new(PRIVATE_FOLDERS).join(private.strip_prefix("/").unwrap_or(private))
}
