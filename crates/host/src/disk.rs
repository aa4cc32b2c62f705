//! How full a disk is, and the moments at which a simulated one may fail.
//!
//! Files themselves are real in a simulation too.

use std::io;
use std::path::Path;

use crate::simulated;

/// The size of a file system, and what an ordinary user may still use of it.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Zero on a file system that has no fixed number of inodes.
    pub total_inodes: u64,
    pub free_inodes: u64,
}

/// Comes before a write whose failure a daemon must survive. On a real machine it does nothing. On a simulated host
/// it may report a full disk, or the process may crash here, in which case the call unwinds.
#[inline]
pub fn before_write(path: &Path) -> io::Result<()> {
    simulated::with(|host| host.before_write(path)).unwrap_or(Ok(()))
}

/// Measures the file system that holds `path`. It blocks.
pub fn space(path: &Path) -> io::Result<DiskSpace> {
    if let Some((total_bytes, free_bytes)) = simulated::with(|host| (host.disk_total_bytes(), host.disk_free_bytes())) {
        return Ok(DiskSpace { total_bytes, free_bytes, total_inodes: 0, free_inodes: 0 });
    }
    let disk = rustix::fs::statvfs(path)?;
    Ok(DiskSpace {
        total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
        free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
        total_inodes: disk.f_files,
        free_inodes: disk.f_favail,
    })
}
