//! The file that holds the saved state: a magic line, a version, the contents and a checksum.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::Uid;

const MAGIC: &[u8; 12] = b"Eyrie state\n";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = MAGIC.len() as u64 + 4;
const CHECKSUM_BYTES: u64 = 4;

/// Why a state file cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum StateFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a regular file")]
    NotRegular,
    #[error("it belongs to user {found}, and Eyrie runs as {expected}")]
    WrongOwner { found: u32, expected: Uid },
    #[error("its mode is {0:04o}, so others may have written it")]
    WritableByOthers(u32),
    #[error("it is not a state file, or has been cut short")]
    NoMagic,
    #[error("its format is version {0}, and this Eyrie reads {VERSION}")]
    OtherVersion(u32),
    #[error("its checksum is wrong, so it is damaged or has been cut short")]
    WrongChecksum,
}

/// Passes on what is written to it, and sums it.
struct ChecksumWriter<W> {
    sink: W,
    checksum: crc32fast::Hasher,
}

/// Leaves either the old file or the whole new one, which only its owner can read.
pub(super) fn replace(path: &Path, write_contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    // The draft is made anew, so that neither a link nor the mode of a file that was left there counts.
    let _ = fs::remove_file(&draft);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let write = || {
        let mut summed = ChecksumWriter { sink: &mut file, checksum: crc32fast::Hasher::new() };
        summed.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        write_contents(&mut summed)?;
        let checksum = summed.checksum.finalize();
        file.write_all(&checksum.to_le_bytes())?;
        file.sync_data()?;
        fs::rename(&draft, path)
    };
    let outcome = write();
    if outcome.is_err() {
        // This frees a full disk. If it fails too, the first error says more.
        let _ = fs::remove_file(&draft);
    }
    outcome
}

/// Gives the contents, once the whole file has been found sound.
pub(super) fn open(path: &Path, owner: Uid) -> Result<impl Read + use<>, StateFileError> {
    let mut file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(StateFileError::NotRegular);
    }
    // Whoever can write it can make up a session for any user.
    if metadata.uid() != owner.as_raw() {
        return Err(StateFileError::WrongOwner { found: metadata.uid(), expected: owner });
    }
    if metadata.mode() & 0o022 != 0 {
        return Err(StateFileError::WritableByOthers(metadata.mode() & 0o7777));
    }

    let contents_bytes = metadata.len().checked_sub(HEADER_BYTES + CHECKSUM_BYTES).ok_or(StateFileError::NoMagic)?;
    if read_array(&mut file)? != *MAGIC {
        return Err(StateFileError::NoMagic);
    }
    let version = u32::from_le_bytes(read_array(&mut file)?);
    if version != VERSION {
        return Err(StateFileError::OtherVersion(version));
    }
    file.rewind()?;
    let mut summed = ChecksumWriter { sink: io::sink(), checksum: crc32fast::Hasher::new() };
    io::copy(&mut BufReader::with_capacity(256 << 10, (&file).take(HEADER_BYTES + contents_bytes)), &mut summed)?;
    if u32::from_le_bytes(read_array(&mut file)?) != summed.checksum.finalize() {
        return Err(StateFileError::WrongChecksum);
    }
    file.seek(SeekFrom::Start(HEADER_BYTES))?;
    Ok(file.take(contents_bytes))
}

fn read_array<const N: usize>(file: &mut File) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.sink.write(bytes)?;
        self.checksum.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
