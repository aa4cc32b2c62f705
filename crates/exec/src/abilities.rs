//! Keeping a job from every file but the system's and its own, and what this machine offers for that.

use std::io;
use std::path::{Path, PathBuf};

use eyrie_os_user::{OsUser, can_switch};

use crate::view::{HiddenFiles, MountPlan};
use crate::{FilesystemView, landlock, spawn};

/// Programs, libraries, and what the C library reads to look up names and certificates.
const SYSTEM: [&str; 20] = [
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

/// What a job may reach beside its scratch folder, `/proc` and devices. Paths that do not exist are passed over.
#[derive(Clone, Debug, Default)]
pub struct Isolation {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Folders that stay out of reach even if they lie within those, such as the lender's home. Their paths have no link.
    pub withheld: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IsolationMethod {
    /// A root folder of the job's own, into which only what it may reach is mounted.
    Namespaces,
    Landlock,
}

#[derive(Debug)]
pub struct IsolationAbilities {
    /// Whether a job can have mounts of its own.
    pub mounts: io::Result<()>,
    pub(crate) can_change_root: bool,
    /// Zero without Landlock.
    pub(crate) landlock_version: u32,
}

impl Isolation {
    pub fn with_system_folders() -> Self {
        Self { readable: SYSTEM.map(PathBuf::from).into(), ..Self::default() }
    }

    /// Whether this very folder is shared, so that it is not to be a private one.
    pub fn names(&self, folder: &Path) -> bool {
        self.shared().any(|(path, _)| path == folder)
    }

    /// Each path, and whether it is only for reading.
    pub(crate) fn shared(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.readable.iter().map(|path| (&**path, true)).chain(self.writable.iter().map(|path| (&**path, false)))
    }

    /// Also the folder of all jobs' scratch folders.
    pub(crate) fn withheld_from<'a>(&'a self, view: &'a FilesystemView) -> impl Iterator<Item = &'a Path> {
        self.withheld.iter().map(PathBuf::as_path).chain(view.scratch.parent())
    }
}

impl IsolationAbilities {
    /// It tries each in a new process, and runs no program.
    pub fn of_this_machine() -> Self {
        let account = OsUser::bare(rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let attempt = |view: FilesystemView| {
            let mounts = MountPlan::new(&view, &account, &HiddenFiles::default())?;
            spawn::try_in_child(mounts.namespaces(), || mounts.cover_secrets().and_then(|()| mounts.enter()))
        };
        let plain = FilesystemView { scratch: "/".into(), shared_memory: Some(1), ..FilesystemView::default() };
        // Any folder two levels down will do for a scratch folder.
        let isolated =
            FilesystemView { scratch: "/usr/bin".into(), isolation: Some(Isolation::default()), ..plain.clone() };
        let mounts = attempt(plain);
        Self {
            can_change_root: mounts.is_ok() && attempt(isolated).is_ok(),
            mounts,
            landlock_version: landlock::version(),
        }
    }

    pub(crate) fn none() -> Self {
        Self { mounts: Err(io::ErrorKind::Unsupported.into()), can_change_root: false, landlock_version: 0 }
    }

    pub fn isolation_method(&self) -> Option<IsolationMethod> {
        if self.can_change_root {
            Some(IsolationMethod::Namespaces)
        } else {
            (self.landlock_version >= landlock::USABLE && crate::socket_filter::ARCHITECTURE.is_some())
                .then_some(IsolationMethod::Landlock)
        }
    }

    /// Whether isolated jobs of one user cannot reach each other's files through `/proc` either. A user namespace sees to
    /// that, and so does Landlock; root's jobs have no user namespace.
    pub fn keeps_jobs_of_one_user_apart(&self) -> bool {
        match self.isolation_method() {
            Some(IsolationMethod::Namespaces) => !can_switch() || self.landlock_version >= landlock::WITH_SCOPES,
            Some(IsolationMethod::Landlock) => true,
            None => false,
        }
    }
}
