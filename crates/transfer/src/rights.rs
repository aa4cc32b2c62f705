//! Work on files, off the I/O threads and as the job's owner.

use std::io;
use std::sync::Arc;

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
