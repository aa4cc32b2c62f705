//! The file that holds the saved state: a mark, a version, the contents and a checksum.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::Uid;

const MARK: &[u8; 12] = b"Eyrie state\n";
const VERSION: u32 = 1;
const HEAD: u64 = MARK.len() as u64 + 4;
const CHECKSUM: u64 = 4;

/// Sums what is written to it.
struct ChecksumWriter<W>(W, crc32fast::Hasher);

/// Leaves either the old file or the whole new one, which only its owner can read.
pub(super) fn replace(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    // Made anew, so that neither a link nor the mode of a file that was left there counts.
    let _ = fs::remove_file(&draft);
    let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let write = || {
        let mut out = ChecksumWriter(&file, crc32fast::Hasher::new());
        out.write_all(&[&MARK[..], &VERSION.to_le_bytes()].concat())?;
        contents(&mut out)?;
        out.0.write_all(&out.1.finalize().to_le_bytes())?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}

/// The contents, once the whole file has been found sound.
pub(super) fn open(path: &Path, owner: Uid) -> io::Result<impl Read + use<>> {
    let refused = |why: String| Err(io::Error::other(why));
    let mut file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let found = file.metadata()?;
    if !found.is_file() {
        return refused("it is not a regular file".into());
    }
    // Whoever can write it can make up a session for any user.
    if found.uid() != owner.as_raw() {
        return refused(format!("it belongs to user {}, and Eyrie runs as {owner}", found.uid()));
    }
    if found.mode() & 0o022 != 0 {
        return refused(format!("its mode is {:04o}, so others may have written it", found.mode() & 0o7777));
    }
    let mut mark = [0; MARK.len()];
    let mut number = [0; 4];
    let length = found.len().checked_sub(HEAD + CHECKSUM);
    let Some(length) = length.filter(|_| file.read_exact(&mut mark).is_ok() && mark == *MARK) else {
        return refused("it is not a state file, or has been cut short".into());
    };
    file.read_exact(&mut number)?;
    if u32::from_le_bytes(number) != VERSION {
        return refused(format!(
            "its format is version {}, and this Eyrie reads {VERSION}",
            u32::from_le_bytes(number)
        ));
    }
    file.rewind()?;
    let mut sum = ChecksumWriter(io::sink(), crc32fast::Hasher::new());
    io::copy(&mut io::BufReader::with_capacity(256 << 10, (&file).take(HEAD + length)), &mut sum)?;
    file.read_exact(&mut number)?;
    if u32::from_le_bytes(number) != sum.1.finalize() {
        return refused("its checksum is wrong, so it is damaged or has been cut short".into());
    }
    file.seek(SeekFrom::Start(HEAD))?;
    Ok(file.take(length))
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|taken| self.1.update(&bytes[..*taken]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
