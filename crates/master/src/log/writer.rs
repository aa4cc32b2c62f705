//! The thread that takes lines from the queue, and writes each to its daemon's file and to standard error.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use nix::libc::PIPE_BUF;

use super::file::LogFile;
use super::line::{LineRenderer, LogLine};
use super::queue::{LogBatch, LogQueue};
use super::settings::{LogOutputs, StderrUse};

/// Up to this many writes in a second, a line is written as soon as it comes.
const PROMPT_WRITES_PER_SECOND: u32 = 100;
/// Beyond that, lines gather for this long after each write. A busy daemon then neither wakes the writer nor makes a
/// system call for each of them.
const BATCH_PAUSE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct DaemonLogWriter {
    renderer: LineRenderer,
    files: Vec<LogFile>,
    /// For each daemon, the index of its file, if it has one.
    file_of_daemon: HashMap<String, Option<usize>>,
    /// The same for the lines that belong to no daemon of this process.
    default_file: Option<usize>,
    stderr: StderrUse,
}

impl DaemonLogWriter {
    pub(super) fn run(mut self, queue: &LogQueue) {
        let mut second_began = Instant::now();
        let mut writes = 0;
        loop {
            queue.write_batch(|batch| self.write(batch));
            if second_began.elapsed() >= Duration::from_secs(1) {
                second_began = Instant::now();
                writes = 0;
            }
            writes += 1;
            if writes > PROMPT_WRITES_PER_SECOND {
                std::thread::sleep(BATCH_PAUSE);
            }
        }
    }

    fn write(&mut self, LogBatch { mut lines, dropped, new_format, new_outputs }: LogBatch) {
        if let Some(format) = new_format {
            self.renderer.format = format;
        }
        if let Some(outputs) = new_outputs {
            self.set_outputs(outputs);
        }
        if dropped > 0 {
            lines.push(LogLine::notice(format!("lines that came faster than the log could be written: {dropped}")));
        }

        let mut for_stderr = String::new();
        let mut for_files = vec![String::new(); self.files.len()];
        for line in lines {
            let text = self.renderer.render(&line);
            let file = self.file_of_daemon.get(&*line.daemon()).copied().unwrap_or(self.default_file);
            if let Some(index) = file {
                for_files[index] += &text;
            }
            if file.is_none() || self.stderr == StderrUse::EveryLine {
                for_stderr += &text;
            }
        }
        for (file, text) in self.files.iter_mut().zip(for_files).filter(|(_, text)| !text.is_empty()) {
            let Err(why) = file.write(&text, &mut self.renderer) else { continue };
            if why.is_first {
                let notice = format!("cannot write {}: {}; the log goes on here", file.path().display(), why.cause);
                for_stderr += &self.renderer.render(&LogLine::notice(notice));
            }
            if self.stderr == StderrUse::LinesWithoutFile {
                for_stderr += &text;
            }
        }
        // There is nowhere left to report that standard error cannot be written.
        let _ = write_whole_lines(&mut io::stderr(), &for_stderr);
    }

    fn set_outputs(&mut self, outputs: LogOutputs) {
        self.stderr = outputs.stderr;
        self.files.clear();
        self.file_of_daemon.clear();
        self.default_file = None;
        for (daemon, settings) in outputs.files {
            // Two daemons may name one file, which must then be rotated only once.
            let index = settings.map(|settings| {
                self.files.iter().position(|file| file.path() == settings.path).unwrap_or_else(|| {
                    self.files.push(LogFile::new(settings));
                    self.files.len() - 1
                })
            });
            self.file_of_daemon.insert(daemon, index);
            self.default_file = index;
        }
    }
}

/// The master and its children share standard error. If that is a pipe, only a write of at most `PIPE_BUF` bytes is safe
/// from being mixed with another's, so each write ends with the last line that fits.
fn write_whole_lines(sink: &mut impl Write, lines: &str) -> io::Result<()> {
    let is_newline = |byte: &u8| *byte == b'\n';
    let mut rest = lines.as_bytes();
    while !rest.is_empty() {
        let last_that_fits = rest[..rest.len().min(PIPE_BUF)].iter().rposition(is_newline);
        let newline = last_that_fits.or_else(|| rest.iter().position(is_newline));
        let (now, later) = rest.split_at(newline.map_or(rest.len(), |index| index + 1));
        sink.write_all(now)?;
        rest = later;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length of each write.
    struct WriteLengths(Vec<usize>);

    impl Write for WriteLengths {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.push(bytes.len());
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_write_to_standard_error_holds_whole_lines_and_fits_a_pipe_unless_one_line_does_not() {
        let lines = [2000, 2000, 2000, 5000, 10].map(|length| "x".repeat(length - 1) + "\n").concat();
        let mut writes = WriteLengths(Vec::new());
        write_whole_lines(&mut writes, &lines).unwrap();
        assert_eq!(writes.0, [4000, 2000, 5000, 10]);
    }
}
