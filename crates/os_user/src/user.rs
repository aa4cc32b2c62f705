//! A user's ids, and switching a thread or a new process to them.

use std::io;
use std::path::PathBuf;

use nix::unistd::User;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// An account of the operating system.
#[derive(Clone, Debug)]
pub struct OsUser {
    pub uid: Uid,
    pub gid: Gid,
    /// The home folder, which is empty if it is not known.
    pub home: PathBuf,
    pub(crate) groups: Vec<Gid>,
}

impl OsUser {
    /// The user that the daemon runs as. This may wait for the password database.
    pub fn own() -> Self {
        let home = User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir).unwrap_or_default();
        Self { uid: geteuid(), gid: getegid(), home, groups: getgroups().unwrap_or_default() }
    }

    /// A user of whom only the ids are known.
    pub fn from_ids(uid: u32, gid: u32) -> Self {
        Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), home: PathBuf::new(), groups: Vec::new() }
    }

    /// Runs `work` on this thread with the user's rights. `work` must not start threads, which would keep those rights.
    pub fn with_rights<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if !can_switch_ids() {
            return Ok(work());
        }
        let previous = Self { uid: geteuid(), gid: getegid(), home: PathBuf::new(), groups: getgroups()? };
        let _restore = RestoreIds(previous);
        self.set_effective_ids()?;
        Ok(work())
    }

    /// Takes the user's rights in a way that can be undone. It only makes system calls, so a process that is about to run
    /// a program and may not allocate can call it.
    pub fn assume_in_new_process(&self) -> io::Result<()> {
        if can_switch_ids() { self.set_effective_ids() } else { Ok(()) }
    }

    /// Becomes the user with no way back, in a process that is about to run the user's program. It only makes system calls.
    pub fn become_permanently(&self) -> io::Result<()> {
        if can_switch_ids() {
            self.set_effective_ids()?;
            set_thread_res_uid(None, Uid::ROOT, None)?;
            set_thread_res_gid(self.gid, self.gid, self.gid)?;
            set_thread_res_uid(self.uid, self.uid, self.uid)?;
        }
        Ok(())
    }

    fn set_effective_ids(&self) -> io::Result<()> {
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }
}

/// Runs `work` on this thread with root's rights, or with the daemon's own if root did not start it.
pub fn as_root<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    OsUser::from_ids(0, 0).with_rights(work)
}

/// Whether this process can take other users' ids, which it can if root started it.
pub fn can_switch_ids() -> bool {
    getuid().is_root() && !eyrie_host::is_simulated()
}

/// Gives a thread its earlier ids back when it is dropped.
struct RestoreIds(OsUser);

impl Drop for RestoreIds {
    fn drop(&mut self) {
        if let Err(why) = self.0.set_effective_ids() {
            tracing::error!("the daemon stops, since a thread cannot give up a user's rights: {why}");
            // Unlike an abort, this lets the log write the line above.
            std::process::exit(4);
        }
    }
}
