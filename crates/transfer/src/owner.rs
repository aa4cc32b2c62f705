//! Work on files, off the I/O threads and as the job's owner.

use std::io;
use std::sync::Arc;

use eyrie_os_user::{OsUser, on_owner_thread};
use tokio::runtime::Handle;

use crate::outcome::{SEND_FAILED, TransferError};

/// The rights of a job's owner. No file is touched without them.
pub trait OwnerRights: Send + Sync + 'static {
    /// Runs `work` on the calling thread, which may block, with the owner's uid.
    fn act(&self, work: &mut dyn FnMut()) -> io::Result<()>;
}

impl OwnerRights for OsUser {
    fn act(&self, work: &mut dyn FnMut()) -> io::Result<()> {
        OsUser::with_rights(self, work)
    }
}

/// Whose threads and rights a transfer works with.
#[derive(Clone)]
pub(crate) struct FileOwner {
    pub(crate) name: Arc<str>,
    pub(crate) rights: Arc<dyn OwnerRights>,
}

impl FileOwner {
    pub(crate) async fn act<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, TransferError> {
        let rights = self.rights.clone();
        let done = on_owner_thread(&self.name, move || {
            let mut work = Some(work);
            let mut result = None;
            rights.act(&mut || result = work.take().map(|work| work()).or(result.take()))?;
            result.ok_or_else(|| io::Error::other("the work was not run"))
        });
        done.await.map_err(|error| TransferError::io(SEND_FAILED, "taking the rights of the job's owner", &error))
    }

    pub(crate) fn park<T: Send + 'static>(&self, files: T) -> ParkedFiles<T> {
        ParkedFiles { owner: self.clone(), files: Some(files) }
    }
}

/// A reader or a writer with its open files, while none of the owner's threads works on it.
///
/// If a transfer is given up, this is dropped on one of those too: closing or removing a file can block, and needs the rights.
pub(crate) struct ParkedFiles<T: Send + 'static> {
    owner: FileOwner,
    files: Option<T>,
}

impl<T: Send + 'static> ParkedFiles<T> {
    pub(crate) fn resume(mut self) -> T {
        self.files.take().expect("only `resume` and `drop` take the files")
    }
}

impl<T: Send + 'static> Drop for ParkedFiles<T> {
    fn drop(&mut self) {
        if let (Some(files), Ok(runtime)) = (self.files.take(), Handle::try_current()) {
            let owner = self.owner.clone();
            runtime.spawn(async move { owner.act(move || drop(files)).await });
        }
    }
}
