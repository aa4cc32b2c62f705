//! The list of all that happened in one simulation, by which two runs of a seed are compared.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// Clones add to the same list.
#[derive(Clone, Default)]
pub(crate) struct Trace {
    lines: Arc<Mutex<Vec<String>>>,
    is_printed: bool,
}

impl Trace {
    /// A trace that also prints its events as they happen, among the daemons' log lines.
    pub(crate) fn printed() -> Self {
        Self { is_printed: true, ..Self::default() }
    }

    /// Notes a fault, a user's action, or a program's start or end.
    pub(crate) fn event(&self, time: Duration, what: fmt::Arguments) {
        let line = format!("{:9.3} == {what}", time.as_secs_f64());
        if self.is_printed {
            println!("{line}");
        }
        self.lines.lock().push(line);
    }

    /// Notes a packet or a disk write. These are too many to print.
    pub(crate) fn detail(&self, time: Duration, what: fmt::Arguments) {
        self.lines.lock().push(format!("{:9} {what}", time.as_millis()));
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        self.lines.lock().clone()
    }
}
