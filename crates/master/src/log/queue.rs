//! The bounded queue between the threads that log and the one that writes.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::line::LogLine;
use super::settings::{LogFormat, LogOutputs};

/// About 40,000 lines. Later ones are dropped and counted, since a daemon must not wait for its log.
const MAX_QUEUED_BYTES: usize = 16 << 20;

pub(super) struct LogQueue {
    state: Mutex<LogQueueState>,
    has_batch: Condvar,
    has_written: Condvar,
}

struct LogQueueState {
    waiting: LogBatch,
    waiting_bytes: usize,
    /// False while the first lines wait for the config to say where they go.
    is_open: bool,
    /// How many lines have been logged since the start, and how many of those the writer has dealt with.
    logged: u64,
    written: u64,
}

/// All that has come since the writer last looked.
pub(super) struct LogBatch {
    pub(super) lines: Vec<LogLine>,
    /// How many lines came after those, and found the queue full.
    pub(super) dropped: u64,
    pub(super) new_format: Option<LogFormat>,
    pub(super) new_outputs: Option<LogOutputs>,
}

impl LogQueue {
    pub(super) const fn new() -> Self {
        let state = LogQueueState { waiting: LogBatch::EMPTY, waiting_bytes: 0, is_open: false, logged: 0, written: 0 };
        Self { state: Mutex::new(state), has_batch: Condvar::new(), has_written: Condvar::new() }
    }

    /// Adds a line without waiting for the writer.
    pub(super) fn push(&self, line: LogLine) {
        let mut state = self.state.lock();
        state.logged += 1;
        if state.waiting_bytes >= MAX_QUEUED_BYTES {
            state.waiting.dropped += 1;
            return;
        }
        state.waiting_bytes += line.size();
        state.waiting.lines.push(line);
        drop(state);
        self.has_batch.notify_one();
    }

    pub(super) fn set_format(&self, format: LogFormat) {
        self.state.lock().waiting.new_format = Some(format);
    }

    pub(super) fn set_outputs(&self, outputs: LogOutputs) {
        let mut state = self.state.lock();
        state.waiting.new_outputs = Some(outputs);
        state.is_open = true;
        self.has_batch.notify_one();
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.lock().is_open
    }

    /// Waits until the lines that have been logged so far are written, or the time is up.
    pub(super) fn flush(&self, timeout: Duration) {
        let mut state = self.state.lock();
        state.is_open = true;
        self.has_batch.notify_one();
        let logged = state.logged;
        self.has_written.wait_while_for(&mut state, |state| state.written < logged, timeout);
    }

    /// Waits for at least one line, and gives all that there are to `write`.
    pub(super) fn write_batch(&self, write: impl FnOnce(LogBatch)) {
        let mut state = self.state.lock();
        self.has_batch.wait_while(&mut state, |state| !state.is_open || state.waiting.lines.is_empty());
        let batch = std::mem::replace(&mut state.waiting, LogBatch::EMPTY);
        let logged = state.logged;
        state.waiting_bytes = 0;
        drop(state);

        write(batch);
        self.state.lock().written = logged;
        self.has_written.notify_all();
    }
}

impl LogBatch {
    const EMPTY: Self = Self { lines: Vec::new(), dropped: 0, new_format: None, new_outputs: None };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_beyond_the_bound_are_counted_and_the_next_batch_has_room_again() {
        let queue = LogQueue::new();
        for _ in 0..20 {
            queue.push(LogLine::notice("x".repeat(MAX_QUEUED_BYTES / 8)));
        }
        queue.flush(Duration::ZERO);
        queue.write_batch(|batch| assert_eq!((batch.lines.len(), batch.dropped), (8, 12)));
        queue.push(LogLine::notice("later".into()));
        queue.write_batch(|batch| assert_eq!((batch.lines.len(), batch.dropped), (1, 0)));
    }
}
