//! Work on files, off the I/O threads and as the job's owner.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use tokio::runtime::Handle;

use crate::outcome::{Fault, SENDING};

/// The rights of a job's owner. No file is touched without them.
pub trait Rights: Send + Sync + 'static {
    /// Runs `work` on the calling thread, which may block, with the owner's uid.
    fn act(&self, work: &mut dyn FnMut()) -> io::Result<()>;
}

pub(crate) async fn act<T: Send + 'static>(
    rights: &Arc<dyn Rights>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Fault> {
    let rights = rights.clone();
    let done = tokio::task::spawn_blocking(move || {
        let (mut work, mut result) = (Some(work), None);
        rights.act(&mut || result = work.take().map(|work| work()).or(result.take()))?;
        result.ok_or_else(|| io::Error::other("the work was not run"))
    });
    match done.await {
        Ok(done) => done.map_err(|error| Fault::io(SENDING, "taking the rights of the job's owner", &error)),
        Err(error) => Err(Fault { try_again: true, ..Fault::new(SENDING, 0, format!("work on files ended: {error}")) }),
    }
}

/// Something with open files, between two spells on a blocking thread. Closing a file can block too.
pub(crate) struct Parked<T: Send + 'static>(pub(crate) Option<T>);

impl<T: Send + 'static> Drop for Parked<T> {
    fn drop(&mut self) {
        if let (Some(files), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(files));
        }
    }
}

/// Opens a path that a user chose. It follows no link of `/proc/self/fd`, which would lead to whatever this process
/// has open for other users, past the folders that keep those files private.
pub fn open_as_user(
    folder: impl AsFd,
    path: impl AsRef<Path>,
    flags: OFlags,
    mode: Mode,
) -> rustix::io::Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { mode } else { Mode::empty() };
    openat2(folder, path.as_ref(), flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use rustix::fs::CWD;

    use super::*;

    #[test]
    fn a_link_is_followed_unless_it_leads_through_this_processs_descriptors() {
        let (folder, file) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let opens = |name, target: &Path| {
            std::os::unix::fs::symlink(target, folder.path().join(name)).unwrap();
            open_as_user(CWD, folder.path().join(name), OFlags::RDONLY, Mode::empty()).is_ok()
        };
        assert!(opens("plain", file.path()) && !opens("magic", format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()));
    }
}
