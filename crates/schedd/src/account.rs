//! Acting for a job's owner.
//!
//! A schedd that root started runs as the condor user, and keeps root as its real and saved id. Linux gives each
//! thread ids of its own, so one thread can be an owner for a moment while the others go on.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_security::{OwnFiles, Vault};
use foldhash::HashMap;
use nix::unistd::{User, getgrouplist};
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// How long a change to the password database may go unnoticed.
const REMEMBERED: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
    pub(crate) groups: Vec<Gid>,
}

#[derive(Default)]
pub(crate) struct Accounts(Mutex<HashMap<String, (Instant, Arc<Account>)>>);

/// Reads keys as root, for a schedd that root started.
pub struct RootFiles;

impl Accounts {
    /// The error says why no job can belong to this user.
    pub(crate) async fn find(&self, name: &str) -> Result<Arc<Account>, String> {
        if let Some((_, account)) = self.0.lock().get(name).filter(|(found, _)| found.elapsed() < REMEMBERED) {
            return Ok(account.clone());
        }
        let wanted = name.to_owned();
        let account = Arc::new(crate::off_thread(move || Account::look_up(&wanted)).await?);
        self.0.lock().insert(name.into(), (Instant::now(), account.clone()));
        Ok(account)
    }
}

impl Account {
    fn look_up(name: &str) -> Result<Self, String> {
        let user = User::from_name(name).map_err(|why| format!("cannot look up the account {name:?}: {why}"))?;
        let user = user.ok_or_else(|| format!("{name:?} has no account on the schedd's host"))?;
        let (uid, gid) = (Uid::from_raw(user.uid.as_raw()), Gid::from_raw(user.gid.as_raw()));
        match (can_switch(), uid == geteuid()) {
            _ if uid.is_root() => return Err("root may not own jobs; submit as an ordinary user".into()),
            // Its jobs could read the queue's file, and so take over everybody's claims.
            (true, true) => {
                return Err(format!("{name} runs the daemons, and may not own jobs; submit as another user"));
            }
            (false, false) => return Err(format!("this schedd cannot act for {name}, since root did not start it")),
            _ => {}
        }
        let groups = CString::new(name).ok().and_then(|name| getgrouplist(&name, user.gid).ok()).unwrap_or_default();
        Ok(Self { uid, gid, groups: groups.into_iter().map(|group| Gid::from_raw(group.as_raw())).collect() })
    }

    /// Runs `work` on this thread with the account's rights. It must not start threads, which would keep them.
    pub(crate) fn act<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if !can_switch() {
            return Ok(work());
        }
        let _before = Restore(Self { uid: geteuid(), gid: getegid(), groups: getgroups()? });
        self.assume()?;
        Ok(work())
    }

    fn assume(&self) -> io::Result<()> {
        set_thread_res_uid(None, Uid::ROOT, None)?;
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }

    /// For good, in a process that is about to run the account's program. It only makes system calls.
    pub(crate) fn become_for_good(&self) -> io::Result<()> {
        if can_switch() {
            self.assume()?;
            set_thread_res_uid(None, Uid::ROOT, None)?;
            set_thread_res_gid(self.gid, self.gid, self.gid)?;
            set_thread_res_uid(self.uid, self.uid, self.uid)?;
        }
        Ok(())
    }
}

struct Restore(Account);

impl Drop for Restore {
    fn drop(&mut self) {
        if let Err(why) = self.0.assume() {
            tracing::error!("the schedd stops, since a thread cannot give up a user's rights: {why}");
            std::process::abort();
        }
    }
}

impl eyrie_transfer::Rights for Account {
    fn act(&self, work: &mut dyn FnMut()) -> io::Result<()> {
        Account::act(self, work)
    }
}

impl Vault for RootFiles {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String> {
        as_root(|| OwnFiles.read(path, is_secret)).map_err(|why| format!("{}: {why}", path.display()))?
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        as_root(|| OwnFiles.list(folder)).unwrap_or_default()
    }
}

/// In a schedd that root did not start, it runs with the rights that there are.
pub(crate) fn as_root<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    Account { uid: Uid::ROOT, gid: Gid::ROOT, groups: Vec::new() }.act(work)
}

fn can_switch() -> bool {
    getuid().is_root()
}

/// For a path that the user chose, while acting as that user. It does not wait for the other end of a pipe.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NONBLOCK | OFlags::NOCTTY };
    Ok(eyrie_transfer::open_as_user(CWD, path, flags, Mode::from_raw_mode(0o664))?.into())
}
