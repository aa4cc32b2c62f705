//! What this machine offers for confining a job.

use std::io;

use eyrie_os_user::{OsUser, can_switch_ids};
use rustix::process::{getegid, geteuid};

use crate::hidden_files::HiddenFiles;
use crate::mounts::MountPlan;
use crate::view::{FilesystemView, Isolation};
use crate::{landlock, socket_filter, vfork};

#[derive(Debug)]
pub struct IsolationAbilities {
    /// Whether a job can have mounts of its own, and if not, why.
    pub mounts: io::Result<()>,
    pub(crate) can_change_root: bool,
    /// The version is zero without Landlock.
    pub(crate) landlock_version: u32,
}

/// How an isolated job is kept from the machine's files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IsolationMethod {
    /// The job has a root folder of its own, into which only what it may reach is mounted.
    Namespaces,
    /// The job sees the machine's own root folder, and the kernel refuses it all else.
    Landlock,
}

impl IsolationAbilities {
    /// Tries each way of confining in a new process, which runs no program.
    pub fn of_this_machine() -> Self {
        let user = OsUser::from_ids(geteuid().as_raw(), getegid().as_raw());
        let attempt = |view: FilesystemView| {
            let plan = MountPlan::new(&view, &user, &HiddenFiles::default())?;
            vfork::try_in_child(plan.namespaces(), || {
                plan.cover_secrets()?;
                plan.enter()
            })
        };
        let plain = FilesystemView { scratch: "/".into(), shm_mib: Some(1), ..FilesystemView::default() };
        // Any folder two levels down will do for a scratch folder.
        let isolated =
            FilesystemView { scratch: "/usr/bin".into(), isolation: Some(Isolation::default()), ..plain.clone() };
        let mounts = attempt(plain);
        let can_change_root = mounts.is_ok() && attempt(isolated).is_ok();
        Self { mounts, can_change_root, landlock_version: landlock::version() }
    }

    pub(crate) fn none() -> Self {
        Self { mounts: Err(io::ErrorKind::Unsupported.into()), can_change_root: false, landlock_version: 0 }
    }

    /// The best method that the machine allows, if it allows any.
    pub fn isolation_method(&self) -> Option<IsolationMethod> {
        if self.can_change_root {
            Some(IsolationMethod::Namespaces)
        } else if self.landlock_version >= landlock::FIRST_USABLE_VERSION && socket_filter::ARCHITECTURE.is_some() {
            Some(IsolationMethod::Landlock)
        } else {
            None
        }
    }

    /// Whether isolated jobs of one user cannot reach each other's files through `/proc` either.
    ///
    /// A user namespace sees to that, and so does Landlock. Jobs that root starts have no user namespace.
    pub fn keeps_jobs_of_one_user_apart(&self) -> bool {
        match self.isolation_method() {
            Some(IsolationMethod::Namespaces) => {
                !can_switch_ids() || self.landlock_version >= landlock::FIRST_VERSION_WITH_SCOPES
            }
            Some(IsolationMethod::Landlock) => true,
            None => false,
        }
    }
}
