//! The failures of a simulated disk.

use std::io;
use std::path::Path;

/// Comes before a write whose failure a daemon must survive. On a real machine it does nothing.
pub fn before_write(_path: &Path) -> io::Result<()> {
    Ok(())
}
