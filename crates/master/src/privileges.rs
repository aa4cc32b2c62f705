//! What a process that root started does with root: it gives it up, or sets it aside to act for users.

use std::ffi::CString;
use std::path::Path;

use anyhow::Context;
use eyrie_os_user::as_root;
use eyrie_security::{KeyReadError, KeyReader, OwnRightsReader};
use nix::unistd::{Gid, Uid, User, getgrouplist, setgroups, setresgid, setresuid};
use tracing::info;

/// Becomes the condor user for good. Whatever needs root from now on is the root helper's to do.
pub(crate) fn give_up_root(uid: Uid, gid: Gid) -> anyhow::Result<()> {
    become_user(uid, gid, uid)?;
    info!("gave up root, and runs as {uid}.{gid}");
    Ok(())
}

/// Becomes the condor user in a schedd or a startd, which takes root up again to become a job's user or to read a key.
pub(crate) fn set_root_aside(uid: Uid, gid: Gid) -> anyhow::Result<()> {
    eyrie_security::install_key_reader(Box::new(RootKeyReader));
    become_user(uid, gid, Uid::from_raw(0))?;
    info!("runs as {uid}.{gid}, and as their users for jobs");
    Ok(())
}

/// `real_uid` is the user that the process can still become afterwards.
fn become_user(uid: Uid, gid: Gid, real_uid: Uid) -> anyhow::Result<()> {
    let groups = match User::from_uid(uid)?.and_then(|user| CString::new(user.name).ok()) {
        Some(name) => getgrouplist(&name, gid)?,
        None => vec![gid],
    };
    let change_ids = || {
        setgroups(&groups)?;
        setresgid(gid, gid, gid)?;
        setresuid(real_uid, uid, real_uid)
    };
    change_ids().with_context(|| format!("cannot become user {uid}.{gid}; check CONDOR_IDS"))
}

/// Reads keys as root, in a daemon that has set root aside.
struct RootKeyReader;

impl KeyReader for RootKeyReader {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, KeyReadError> {
        as_root(|| OwnRightsReader.read(path, is_secret))
            .map_err(|why| KeyReadError::Other(format!("{}: {why}", path.display())))?
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        as_root(|| OwnRightsReader.list(folder)).unwrap_or_default()
    }
}
