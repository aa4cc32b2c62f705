//! Acting for a job's user.
//!
//! A schedd or startd that root started runs as the condor user, and keeps root as its real and saved id. Linux gives each
//! thread ids of its own, so one thread can be a user for a moment while the others go on.

mod owner_threads;
mod simulated;

use std::ffi::CString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use nix::unistd::{User, getgrouplist};
pub use owner_threads::{exclusively, on_owner_thread};
use parking_lot::Mutex;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
pub use simulated::{SimulatedUsers, simulate_users};

/// How long a change to the password database may go unnoticed.
const REMEMBERED: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct OsUser {
    pub uid: Uid,
    pub gid: Gid,
    /// Empty if it is not known.
    pub home: PathBuf,
    groups: Vec<Gid>,
}

#[derive(Default)]
pub struct OsUserCache {
    known: Mutex<HashMap<String, (Instant, Arc<OsUser>)>>,
    admits_root: bool,
}

impl OsUserCache {
    pub fn new(admits_root: bool) -> Self {
        Self { admits_root, ..Self::default() }
    }

    /// The error says why no job can belong to this user.
    pub async fn find(&self, name: &str) -> Result<Arc<OsUser>, String> {
        match simulated::has_user(name) {
            Some(true) => return Ok(Arc::new(OsUser::bare(geteuid().as_raw(), getegid().as_raw()))),
            Some(false) => return Err(format!("{name:?} has no account on the daemon's host")),
            None => {}
        }
        if let Some((_, account)) = self.known.lock().get(name).filter(|(found, _)| found.elapsed() < REMEMBERED) {
            return Ok(account.clone());
        }
        let wanted = name.to_owned();
        let admits_root = self.admits_root;
        let found = eyrie_host::spawn_blocking(move || OsUser::look_up(&wanted, admits_root)).await;
        let account = Arc::new(found.map_err(|why| format!("cannot look up the account {name:?}: {why}"))??);
        self.known.lock().insert(name.into(), (Instant::now(), account.clone()));
        Ok(account)
    }
}

impl OsUser {
    /// The daemon's own. It may wait for the password database.
    pub fn own() -> Self {
        let home = User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir).unwrap_or_default();
        Self { uid: geteuid(), gid: getegid(), home, groups: getgroups().unwrap_or_default() }
    }

    /// One of which only the ids are known.
    pub fn bare(uid: u32, gid: u32) -> Self {
        Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), home: PathBuf::new(), groups: Vec::new() }
    }

    fn look_up(name: &str, admits_root: bool) -> Result<Self, String> {
        let user = User::from_name(name).map_err(|why| format!("cannot look up the account {name:?}: {why}"))?;
        let user = user.ok_or_else(|| format!("{name:?} has no account on the daemon's host"))?;
        let uid = Uid::from_raw(user.uid.as_raw());
        let gid = Gid::from_raw(user.gid.as_raw());
        match (can_switch(), uid == geteuid()) {
            (true, _) if uid.is_root() && admits_root => {}
            _ if uid.is_root() => return Err("root may not own jobs; submit as an ordinary user".into()),
            // Its jobs could read the daemons' files, and so take over everybody's claims.
            (true, true) => {
                return Err(format!("{name} runs the daemons, and may not own jobs; submit as another user"));
            }
            (false, false) => return Err(format!("this daemon cannot act for {name}, since root did not start it")),
            _ => {}
        }
        let groups = CString::new(name).ok().and_then(|name| getgrouplist(&name, user.gid).ok()).unwrap_or_default();
        let groups = groups.into_iter().map(|group| Gid::from_raw(group.as_raw())).collect();
        Ok(Self { uid, gid, home: user.dir, groups })
    }

    /// Runs `work` on this thread with the account's rights. It must not start threads, which would keep them.
    pub fn act<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if !can_switch() {
            return Ok(work());
        }
        let _before = Restore(Self { uid: geteuid(), gid: getegid(), home: PathBuf::new(), groups: getgroups()? });
        self.assume()?;
        Ok(work())
    }

    fn assume(&self) -> io::Result<()> {
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }

    /// For a while, in a process that is about to run a program and may not allocate. It only makes system calls.
    pub fn assume_in_new_process(&self) -> io::Result<()> {
        if can_switch() { self.assume() } else { Ok(()) }
    }

    /// For good, in a process that is about to run the account's program. It only makes system calls.
    pub fn become_for_good(&self) -> io::Result<()> {
        if can_switch() {
            self.assume()?;
            set_thread_res_uid(None, Uid::ROOT, None)?;
            set_thread_res_gid(self.gid, self.gid, self.gid)?;
            set_thread_res_uid(self.uid, self.uid, self.uid)?;
        }
        Ok(())
    }
}

struct Restore(OsUser);

impl Drop for Restore {
    fn drop(&mut self) {
        if let Err(why) = self.0.assume() {
            tracing::error!("the daemon stops, since a thread cannot give up a user's rights: {why}");
            std::process::abort();
        }
    }
}

/// In a daemon that root did not start, it runs with the rights that there are.
pub fn as_root<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    OsUser::bare(0, 0).act(work)
}

/// Whether root started this process.
pub fn can_switch() -> bool {
    getuid().is_root() && !simulated::is_active()
}
