//! The thread that takes lines from the queue, and writes each to its daemon's file and to standard error.

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use super::file::LogFile;
use super::line::{LineRenderer, LogLine};
use super::queue::{LogBatch, LogQueue};
use super::settings::{LogOutputs, StderrUse};

/// Lines gather for this long after a write. A busy daemon then neither wakes the writer nor makes a system call for
/// each of them.
const BATCH_PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct LogWriter {
    renderer: LineRenderer,
    files: Vec<LogFile>,
    /// For each daemon, the index of its file, if it has one.
    file_of_daemon: HashMap<String, Option<usize>>,
    /// The same for the lines that belong to no daemon of this process.
    default_file: Option<usize>,
    stderr: StderrUse,
}

impl LogWriter {
    pub(super) fn run(mut self, queue: &LogQueue) {
        loop {
            queue.write_batch(|batch| self.write(batch));
            std::thread::sleep(BATCH_PAUSE);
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
        let _ = std::io::stderr().write_all(for_stderr.as_bytes());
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
