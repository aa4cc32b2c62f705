//! Finding a job's owner in the password database.

use std::ffi::CString;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use nix::unistd::{User, getgrouplist};
use parking_lot::Mutex;
use rustix::process::{Gid, Uid, getegid, geteuid};

use crate::user::{OsUser, can_switch_ids};

/// How long a change to the password database may go unnoticed.
const CACHE_LIFETIME: Duration = Duration::from_secs(300);

/// The users that have been looked up lately, by name.
#[derive(Default)]
pub struct OsUserCache {
    users: Mutex<HashMap<String, CachedUser>>,
    admits_root: bool,
}

struct CachedUser {
    user: Arc<OsUser>,
    found_at: Instant,
}

/// Why no job can belong to a user.
#[derive(Debug, thiserror::Error)]
pub enum UserLookupError {
    #[error("cannot look up the account {name:?}: {why}")]
    Database { name: String, why: io::Error },
    #[error("{0:?} has no account on the daemon's host")]
    Unknown(String),
    #[error("root may not own jobs; submit as an ordinary user")]
    Root,
    /// The jobs of this user could read the daemons' files, and so take over everybody's claims.
    #[error("{0} runs the daemons, and may not own jobs; submit as another user")]
    RunsDaemons(String),
    #[error("this daemon cannot act for {0}, since root did not start it")]
    CannotSwitch(String),
}

impl OsUserCache {
    pub fn new(admits_root: bool) -> Self {
        Self { admits_root, ..Self::default() }
    }

    /// Finds a user for whom this daemon may run jobs. In a simulation every user exists, with the ids of this process.
    pub async fn look_up(&self, name: &str) -> Result<Arc<OsUser>, UserLookupError> {
        if eyrie_host::is_simulated() {
            return Ok(Arc::new(OsUser::from_ids(geteuid().as_raw(), getegid().as_raw())));
        }
        if let Some(cached) = self.users.lock().get(name)
            && cached.found_at.elapsed() < CACHE_LIFETIME
        {
            return Ok(cached.user.clone());
        }
        let wanted = name.to_owned();
        let admits_root = self.admits_root;
        let found = eyrie_host::spawn_blocking(move || read_database(wanted, admits_root)).await;
        let found = found.map_err(|why| UserLookupError::Database { name: name.into(), why: why.into() })?;
        let user = Arc::new(found?);
        self.users.lock().insert(name.into(), CachedUser { user: user.clone(), found_at: Instant::now() });
        Ok(user)
    }
}

fn read_database(name: String, admits_root: bool) -> Result<OsUser, UserLookupError> {
    let user = match User::from_name(&name) {
        Ok(Some(user)) => user,
        Ok(None) => return Err(UserLookupError::Unknown(name)),
        Err(errno) => return Err(UserLookupError::Database { name, why: errno.into() }),
    };
    let uid = Uid::from_raw(user.uid.as_raw());
    let is_daemons_user = uid == geteuid();
    if uid.is_root() {
        if !(admits_root && can_switch_ids()) {
            return Err(UserLookupError::Root);
        }
    } else if can_switch_ids() && is_daemons_user {
        return Err(UserLookupError::RunsDaemons(name));
    } else if !can_switch_ids() && !is_daemons_user {
        return Err(UserLookupError::CannotSwitch(name));
    }
    let groups = CString::new(name).ok().and_then(|name| getgrouplist(&name, user.gid).ok()).unwrap_or_default();
    let groups = groups.into_iter().map(|group| Gid::from_raw(group.as_raw())).collect();
    Ok(OsUser { uid, gid: Gid::from_raw(user.gid.as_raw()), home: user.dir, groups })
}
