//! The standard input of `eyrie submit -- COMMAND`, which becomes the command's.
//!
//! Whether the command will read it is not known here. So it is left unread where that can be done, for the sake of a loop
//! such as `while read x; do eyrie submit -- ./sim $x; done <list`.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::error::StdinError;
use crate::named_files::fits_a_list;

/// How long a pipe is watched if nothing suggests that input will come.
const PIPE_POLL_MILLISECONDS: u8 = 20;
/// How long it is watched if a program has it as its standard output, or it has begun to fill.
const PIPELINE_TIMEOUT: Duration = Duration::from_secs(3);
/// With this much in a pipe, its writer may be waiting for room.
const FULL_PIPE_BYTES: u64 = 32 << 10;
const MAX_COPY_BYTES: u64 = 4 << 30;
const OWN_STDIN: &str = "/proc/self/fd/0";

/// What this process has as its standard input.
pub(crate) enum InheritedStdin {
    /// A terminal, a device, or an empty file.
    Nothing,
    /// The whole of this file.
    File(PathBuf),
    /// The rest of a file, or what comes through a pipe.
    Stream(StdinStream),
    /// A pipe that is open, and through which nothing has come. It cannot be told from one that was merely inherited.
    Silent { is_pipeline: bool },
}

pub(crate) struct StdinStream {
    file: File,
    kind: StdinSource,
}

#[derive(Clone, Copy, PartialEq)]
enum StdinSource {
    File,
    /// Its writer has finished, so all of the input is in it.
    ClosedPipe,
    OpenPipe,
}

impl InheritedStdin {
    pub(crate) fn examine() -> io::Result<Self> {
        let Ok(mut file) = io::stdin().as_fd().try_clone_to_owned().map(File::from) else { return Ok(Self::Nothing) };
        let found = file.metadata()?;
        if found.is_file() {
            let offset = file.stream_position()?;
            let is_same = |path: &PathBuf| {
                path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (found.dev(), found.ino()))
            };
            return Ok(match fs::read_link(OWN_STDIN).ok().filter(is_same) {
                _ if offset >= found.len() => Self::Nothing,
                Some(path) if offset == 0 && path.to_str().is_some_and(fits_a_list) => Self::File(path),
                _ => Self::Stream(StdinStream { file, kind: StdinSource::File }),
            });
        }
        if file.is_terminal() || !found.file_type().is_fifo() && !found.file_type().is_socket() {
            return Ok(Self::Nothing);
        }
        let began = Instant::now();
        let mut is_pipeline = None;
        loop {
            // Only the end of the input wakes it, on a pipe or on a socket.
            let mut watched = [PollFd::new(file.as_fd(), PollFlags::from_bits_retain(nix::libc::POLLRDHUP))];
            let is_closed = poll(&mut watched, PIPE_POLL_MILLISECONDS)? > 0;
            let waiting = rustix::io::ioctl_fionread(&file)?;
            let is_late = began.elapsed() > PIPELINE_TIMEOUT;
            match waiting {
                0 if is_closed => return Ok(Self::Nothing),
                0 if is_late || !*is_pipeline.get_or_insert_with(is_a_programs_output) => {
                    return Ok(Self::Silent { is_pipeline: is_late });
                }
                1.. if is_closed => return Ok(Self::Stream(StdinStream { file, kind: StdinSource::ClosedPipe })),
                1.. if is_late || waiting >= FULL_PIPE_BYTES => {
                    return Ok(Self::Stream(StdinStream { file, kind: StdinSource::OpenPipe }));
                }
                _ => {}
            }
        }
    }
}

impl StdinStream {
    /// Whether copying it may take long, and leaves nothing for another reader.
    pub(crate) fn is_consumed(&self) -> bool {
        self.kind == StdinSource::OpenPipe
    }

    pub(crate) fn copy_to(mut self, copy: &mut File) -> Result<(), StdinError> {
        if self.kind == StdinSource::ClosedPipe {
            let mut bytes = Vec::new();
            self.file.read_to_end(&mut bytes)?;
            // The bytes are put back for the next reader. They fit, since they were there.
            // A socket, or another user's pipe, cannot be refilled.
            let pipe = File::options().write(true).custom_flags(nix::libc::O_NONBLOCK).open(OWN_STDIN);
            let _ = pipe.and_then(|mut pipe| pipe.write_all(&bytes));
            return Ok(copy.write_all(&bytes)?);
        }
        let offset = (self.kind == StdinSource::File).then(|| self.file.stream_position()).transpose()?;
        let copied = io::copy(&mut (&self.file).take(MAX_COPY_BYTES + 1), copy)?;
        if copied > MAX_COPY_BYTES {
            return Err(StdinError::TooLarge { max_gib: MAX_COPY_BYTES >> 30 });
        }
        if let Some(offset) = offset {
            self.file.seek(SeekFrom::Start(offset))?;
        }
        Ok(())
    }
}

/// Whether a process has this one's standard input as its standard output, as in `sort data | eyrie submit`.
fn is_a_programs_output() -> bool {
    let (Ok(pipe), Ok(processes)) = (fs::read_link(OWN_STDIN), fs::read_dir("/proc")) else { return false };
    // A socket is the standard output too of a shell that `inetd` or the like has started.
    !pipe.to_string_lossy().starts_with("socket:")
        && processes
            .flatten()
            .any(|process| fs::read_link(process.path().join("fd/1")).is_ok_and(|output| output == pipe))
}
