//! Whether the disk that holds the scratch folders can take a job's writes. All of it blocks.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use eyrie_os_user::OsUser;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, Uid};
use rustix::io::Errno;

/// A disk with less than this left is full, since file systems refuse writes before their last block is gone.
const FULL_KIB: i64 = 1024;
const FULL_INODES: u64 = 8;
/// After a fault, the disk must have this many times those two figures.
const RECOVERY_FACTOR: i64 = 2;
const PROBE_BYTES: usize = 16 << 10;

/// What is wrong with a disk. Each message follows the words "the disk".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DiskError {
    #[error("is full")]
    Full,
    #[error("has no inodes left")]
    OutOfInodes { total: u64 },
    #[error("has no quota left for user {}", .0.as_raw())]
    OverQuota(Uid),
    #[error("is read-only")]
    ReadOnly,
    #[error("is mounted noexec")]
    NoExec,
    #[error("does not answer")]
    NoAnswer,
    #[error("cannot be used: {0}")]
    Unusable(Errno),
}

/// What a file system says of itself.
#[derive(Clone, Copy, Debug)]
pub struct DiskStatus {
    pub free_kib: i64,
    pub size_kib: i64,
    free_inodes: u64,
    /// This is zero where the number of inodes has no limit.
    inodes: u64,
    flags: StatVfsMountFlags,
}

/// What a small write in a job's folder has shown, if it has shown no fault of the disk.
pub enum WriteProbe {
    /// The write worked, or failed in a way that the job can bring about itself.
    NoFault,
    FolderGone,
}

impl DiskError {
    /// The fault of a disk on which a scratch folder has vanished.
    pub const FOLDER_GONE: Self = Self::Unusable(Errno::NOENT);

    /// The fault for which a scratch folder could not be made for this user.
    pub fn of_scratch_creation(why: &io::Error, user: &OsUser) -> Self {
        let errno = Errno::from_io_error(why).unwrap_or(Errno::IO);
        Self::of_write(errno, user).unwrap_or(Self::Unusable(errno))
    }

    pub fn fails_writes_of(&self, user: &OsUser) -> bool {
        match self {
            Self::OverQuota(uid) => *uid == user.uid,
            Self::NoExec | Self::NoAnswer => false,
            Self::Full | Self::OutOfInodes { .. } | Self::ReadOnly | Self::Unusable(_) => true,
        }
    }

    /// Returns `None` for an error that a job can bring about in its own folder, such as a lack of rights.
    fn of_write(errno: Errno, user: &OsUser) -> Option<Self> {
        match errno {
            Errno::NOSPC => Some(Self::Full),
            Errno::DQUOT => Some(Self::OverQuota(user.uid)),
            Errno::ROFS => Some(Self::ReadOnly),
            Errno::IO | Errno::STALE | Errno::NOTCONN | Errno::UCLEAN => Some(Self::Unusable(errno)),
            _ => None,
        }
    }
}

impl DiskStatus {
    pub fn read(path: &Path) -> Result<Self, DiskError> {
        // The host's own reading has no mount flags, so it serves only for a simulated disk.
        if eyrie_host::is_simulated() {
            let disk = eyrie_host::disk::space(path).map_err(|_| DiskError::Unusable(Errno::IO))?;
            return Ok(Self {
                free_kib: (disk.free_bytes / 1024) as i64,
                size_kib: (disk.total_bytes / 1024) as i64,
                free_inodes: disk.free_inodes,
                inodes: disk.total_inodes,
                flags: StatVfsMountFlags::empty(),
            });
        }
        let disk = rustix::fs::statvfs(path).map_err(DiskError::Unusable)?;
        let kibibytes = |blocks: u64| (blocks.saturating_mul(disk.f_frsize) / 1024) as i64;
        Ok(Self {
            free_kib: kibibytes(disk.f_bavail),
            size_kib: kibibytes(disk.f_blocks),
            free_inodes: disk.f_favail,
            inodes: disk.f_files,
            flags: disk.f_flag,
        })
    }

    /// Fails if the disk is read-only or full.
    pub fn check(&self) -> Result<(), DiskError> {
        self.check_with_margin(1)
    }

    /// Whether the disk is far enough from full that a fault can be taken to have passed.
    pub fn has_room_to_recover(&self) -> bool {
        self.check_with_margin(RECOVERY_FACTOR).is_ok()
    }

    pub fn allows_programs(&self) -> bool {
        !self.flags.contains(StatVfsMountFlags::NOEXEC)
    }

    fn check_with_margin(&self, factor: i64) -> Result<(), DiskError> {
        if self.flags.contains(StatVfsMountFlags::RDONLY) {
            return Err(DiskError::ReadOnly);
        }
        if self.free_kib < FULL_KIB.min(self.size_kib / 16) * factor {
            return Err(DiskError::Full);
        }
        if self.free_inodes < FULL_INODES.min(self.inodes / 4) * factor as u64 {
            return Err(DiskError::OutOfInodes { total: self.inodes });
        }
        Ok(())
    }
}

impl WriteProbe {
    /// Writes a little in a job's folder as its user. No other test finds a quota that is used up.
    pub fn run(folder: &Path, user: &OsUser) -> Result<Self, DiskError> {
        let failure = user.with_rights(|| write_and_discard(folder)).flatten().err();
        match failure.as_ref().and_then(Errno::from_io_error) {
            None => Ok(Self::NoFault),
            Some(Errno::NOENT) => Ok(Self::FolderGone),
            Some(errno) => DiskError::of_write(errno, user).map_or(Ok(Self::NoFault), Err),
        }
    }
}

/// The free space on the disk where the folder is, or where it will be once it is made.
pub fn free_disk_kib(folder: &Path) -> i64 {
    let disk = folder.ancestors().find_map(|folder| eyrie_host::disk::space(folder).ok());
    disk.map_or(0, |disk| (disk.free_bytes / 1024) as i64)
}

/// Writes a little in a folder, and leaves nothing there.
pub(crate) fn write_and_discard(folder: &Path) -> io::Result<()> {
    eyrie_host::disk::before_write(folder)?;
    let block = [1; PROBE_BYTES];
    match rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR) {
        Ok(unnamed) => File::from(unnamed).write_all(&block),
        // Network file systems have no unnamed files, and report a failed write only once it is flushed.
        Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
            let path = folder.join(format!(".eyrie_probe_{:x}", fastrand::u64(..)));
            let mut file = File::create_new(&path)?;
            let written = file.write_all(&block).and_then(|()| file.sync_data());
            drop(file);
            written.and(fs::remove_file(path))
        }
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(free_kib: i64, size_kib: i64, free_inodes: u64, inodes: u64) -> DiskStatus {
        DiskStatus { free_kib, size_kib, free_inodes, inodes, flags: StatVfsMountFlags::empty() }
    }

    #[test]
    fn a_disk_is_full_near_its_last_block_or_inode_unless_it_counts_none() {
        assert_eq!(status(1000, 1 << 30, 500, 1000).check(), Err(DiskError::Full));
        assert_eq!(status(1 << 20, 1 << 30, 3, 1000).check(), Err(DiskError::OutOfInodes { total: 1000 }));
        assert_eq!(status(1000, 2048, 0, 0).check(), Ok(()));
        assert_eq!(status(0, 0, 0, 0).check(), Ok(()));
        let read_only = DiskStatus { flags: StatVfsMountFlags::RDONLY, ..status(1 << 20, 1 << 30, 0, 0) };
        assert_eq!(read_only.check(), Err(DiskError::ReadOnly));
    }

    #[test]
    fn one_users_quota_costs_no_other_user_a_write() {
        let error = DiskError::of_write(Errno::DQUOT, &OsUser::from_ids(5, 5)).unwrap();
        assert!(error.fails_writes_of(&OsUser::from_ids(5, 5)) && !error.fails_writes_of(&OsUser::from_ids(6, 5)));
    }
}
