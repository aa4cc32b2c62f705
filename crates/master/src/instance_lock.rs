//! `MASTER_INSTANCE_LOCK`, which keeps a second master from running the same daemons.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// The lock is held until this is dropped. It is the kind that HTCondor's master takes, so each keeps the other out.
pub(crate) struct InstanceLock {
    _file: File,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InstanceLockError {
    #[error("another master holds {}; stop it first, or give this one a LOCAL_DIR of its own", .0.display())]
    Held(PathBuf),
    #[error("cannot lock {}: {cause}; check LOCK and MASTER_INSTANCE_LOCK", .path.display())]
    Unusable { path: PathBuf, cause: io::Error },
}

impl InstanceLock {
    pub(crate) fn take(path: &Path) -> Result<Self, InstanceLockError> {
        let unusable = |cause| InstanceLockError::Unusable { path: path.into(), cause };
        let file = File::options().append(true).create(true).mode(0o600).open(path).map_err(unusable)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Self { _file: file }),
            Err(Errno::AGAIN | Errno::ACCESS) => Err(InstanceLockError::Held(path.into())),
            Err(cause) => Err(unusable(cause.into())),
        }
    }
}
