//! The reconnect file, in HTCondor's format: a line of `IP CCBID cookie` for each target. The last line for an id
//! counts.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::O_NONBLOCK;

const MAX_SIZE: u64 = 256 << 20;
/// A higher id in the file is skipped, so that counting on from any that is read cannot overflow.
const MAX_ID: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub(crate) struct ReconnectEntry {
    pub(crate) ip: IpAddr,
    pub(crate) id: u64,
    pub(crate) cookie: u64,
}

/// Hands over each entry, and returns the number of lines that were not one.
pub(crate) fn read(path: &Path, mut take: impl FnMut(ReconnectEntry)) -> io::Result<usize> {
    let mut bytes = Vec::new();
    open(path, File::options().read(true))?.take(MAX_SIZE).read_to_end(&mut bytes)?;
    let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let mut skipped = 0;
    for line in lines {
        match parse(line) {
            Some(entry) => take(entry),
            None => skipped += 1,
        }
    }
    Ok(skipped)
}

pub(crate) fn append(path: &Path, entries: &[ReconnectEntry]) -> io::Result<()> {
    eyrie_host::disk::before_write(path)?;
    write(&open(path, File::options().append(true))?, entries)
}

/// Replaces the file so that a crash leaves the old one or the whole new one. Only its owner can read it, since it
/// holds the cookies.
pub(crate) fn replace(path: &Path, entries: &[ReconnectEntry]) -> io::Result<()> {
    eyrie_host::disk::before_write(path)?;
    let temporary = path.with_added_extension("new");
    // If one is left that cannot be removed, creating it fails with the reason.
    let _ = fs::remove_file(&temporary);
    let file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
    write(&file, entries)?;
    file.sync_data()?;
    fs::rename(temporary, path)
}

/// Refuses a pipe or a device, which might never answer.
fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn write(file: &File, entries: &[ReconnectEntry]) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    for ReconnectEntry { ip, id, cookie } in entries {
        writeln!(out, "{ip} {id} {cookie}")?;
    }
    out.flush()
}

fn parse(line: &[u8]) -> Option<ReconnectEntry> {
    let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let ip = words.next()?.parse::<IpAddr>().ok()?.to_canonical();
    let id = words.next()?.parse().ok().filter(|id| *id < MAX_ID)?;
    Some(ReconnectEntry { ip, id, cookie: words.next()?.parse().ok()? })
}
