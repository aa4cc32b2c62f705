//! Config text from a file or a command, within bounds of size and time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::limits::{COMMANDS_TIMEOUT, MAX_FILE_BYTES};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigInputError {
    /// The only error that `ifexist` and its like forgive.
    #[error(transparent)]
    Absent(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is longer than {} MiB; check that it is the right file, or split it", MAX_FILE_BYTES >> 20)]
    TooLong,
    #[error("it has NUL bytes, so it is UTF-16 or not text; save it as UTF-8")]
    NotText,
    #[error("its lines end in a carriage return alone; save it with Unix or Windows line ends")]
    CarriageReturns,
    #[error("it is a pipe, which could block for ever; use a file, or `include command`")]
    Pipe,
    #[error("the config's commands did not finish within {} s; make this one faster", COMMANDS_TIMEOUT.as_secs())]
    TimedOut,
    #[error("the command failed ({0}); run it by hand to see why")]
    Failed(ExitStatus),
    #[error("expected a program and its arguments, with quotes in pairs and `|` only at the end")]
    BadCommand,
}

pub(crate) struct CommandOutput {
    pub(crate) text: String,
    pub(crate) status: ExitStatus,
}

impl CommandOutput {
    pub(crate) fn if_successful(self) -> Result<String, ConfigInputError> {
        if self.status.success() { Ok(self.text) } else { Err(ConfigInputError::Failed(self.status)) }
    }
}

pub(crate) fn read_file(path: &Path) -> Result<String, ConfigInputError> {
    refuse_a_fuzzer()?;
    // Without O_NONBLOCK, merely opening a FIFO waits for a writer.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path).map_err(ConfigInputError::Absent)?;
    if file.metadata()?.file_type().is_fifo() {
        return Err(ConfigInputError::Pipe);
    }
    read_all(file)
}

/// Reads text within the bounds that a config file has, less its byte-order mark.
pub fn read_text(from: impl Read) -> io::Result<String> {
    Ok(read_all(from).map_err(io::Error::other)?.trim_start_matches('\u{feff}').into())
}

fn read_all(from: impl Read) -> Result<String, ConfigInputError> {
    let mut bytes = Vec::new();
    from.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    text(&bytes)
}

/// Runs `line` without a shell. A trailing `|` only marks it as a command.
pub(crate) fn run(
    line: &str,
    environment: &BTreeMap<String, String>,
    deadline: Instant,
) -> Result<CommandOutput, ConfigInputError> {
    refuse_a_fuzzer()?;
    let words = words(line.trim_end_matches(['|', ' '])).ok_or(ConfigInputError::BadCommand)?;
    let (program, arguments) = words.split_first().ok_or(ConfigInputError::BadCommand)?;
    let mut child = Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(environment)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(ConfigInputError::Absent)?;
    let (bytes, status) = collect(&mut child, deadline).or_else(|error| {
        // The whole group, so that a script's children end too. It is ours until the child is reaped.
        killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).map_err(io::Error::from)?;
        child.wait()?;
        Err(error)
    })?;
    Ok(CommandOutput { text: text(&bytes)?, status })
}

/// What a fuzzer makes up must not reach the host.
fn refuse_a_fuzzer() -> Result<(), ConfigInputError> {
    if cfg!(fuzzing) { Err(ConfigInputError::Absent(io::ErrorKind::NotFound.into())) } else { Ok(()) }
}

fn collect(child: &mut Child, deadline: Instant) -> Result<(Vec<u8>, ExitStatus), ConfigInputError> {
    let time_left = || deadline.checked_duration_since(Instant::now()).ok_or(ConfigInputError::TimedOut);
    let mut stdout = child.stdout.take().expect("stdout was piped");
    let mut bytes = Vec::new();
    let mut chunk = [0; 8192];
    loop {
        let timeout = PollTimeout::try_from(time_left()?).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::POLLIN)], timeout) {
            Ok(0) | Err(Errno::EINTR) => continue,
            ready => ready.map_err(io::Error::from)?,
        };
        match stdout.read(&mut chunk)? {
            0 => break,
            length if bytes.len() + length > MAX_FILE_BYTES => return Err(ConfigInputError::TooLong),
            length => bytes.extend_from_slice(&chunk[..length]),
        }
    }
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((bytes, status));
        }
        std::thread::sleep(time_left()?.min(Duration::from_millis(1)));
    }
}

fn text(bytes: &[u8]) -> Result<String, ConfigInputError> {
    if bytes.len() > MAX_FILE_BYTES {
        Err(ConfigInputError::TooLong)
    } else if bytes.contains(&0) {
        Err(ConfigInputError::NotText)
    } else if !bytes.contains(&b'\n') && bytes.trim_ascii().contains(&b'\r') {
        Err(ConfigInputError::CarriageReturns)
    } else {
        Ok(eyrie_classad::text_from_bytes(bytes).into_owned())
    }
}

/// HTCondor's two argument syntaxes: plain words, or `"all in 'double quotes'"`, where doubling escapes a quote.
fn words(line: &str) -> Option<Vec<String>> {
    let Some(quoted) = line.trim_ascii().strip_prefix('"') else {
        return Some(line.split_ascii_whitespace().map(str::to_owned).collect());
    };
    let inside = quoted.strip_suffix('"')?.replace("\"\"", "\"");
    let mut characters = inside.chars().peekable();
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut in_quotes = false;
    while let Some(c) = characters.next() {
        if c.is_ascii_whitespace() && !in_quotes {
            words.extend(word.take());
        } else if c != '\'' || (in_quotes && characters.next_if_eq(&'\'').is_some()) {
            word.get_or_insert_default().push(c);
        } else {
            word.get_or_insert_default();
            in_quotes = !in_quotes;
        }
    }
    words.extend(word);
    (!in_quotes).then_some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_words_only_in_the_quoted_syntax() {
        assert_eq!(words("echo 'a b'").unwrap(), ["echo", "'a", "b'"]);
        assert_eq!(words(r#""echo 'a b' '' 'it''s' ""q""""#).unwrap(), ["echo", "a b", "", "it's", "\"q\""]);
        assert_eq!(words(r#""echo 'open""#), None);
    }

    #[test]
    fn a_command_is_stopped_at_the_deadline_even_after_closing_its_output() {
        for line in ["/bin/sleep 600", r#""/bin/sh -c 'exec /bin/sleep 600 >&-'""#] {
            let result = run(line, &BTreeMap::new(), Instant::now() + Duration::from_millis(100));
            assert!(matches!(result, Err(ConfigInputError::TimedOut)), "{line}");
        }
    }
}
