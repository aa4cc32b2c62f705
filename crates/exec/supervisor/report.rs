//! What a supervisor tells its daemon. This file is compiled into both.
//!
//! A report is one line of text, sent as one packet. The line of an exit is also what the exit file holds:
//!
//! ```text
//! exit 1 STATUS USER_MICROSECONDS SYSTEM_MICROSECONDS BLOCKS_READ BLOCKS_WRITTEN CAUGHT_SIGNALS LEFT_PROCESSES
//! ```
//!
//! The `1` is the version of the format. The daemon's packets are one byte each, which is a signal for the program.

use core::fmt;

pub(crate) const MAX_REPORT: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SupervisorReport {
    /// Somebody has sent this signal to the supervisor itself.
    Signal(i32),
    /// The program has ended, and so has all that it started.
    Exit(ExitRecord),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ExitRecord {
    /// The status as `wait` gives it.
    pub(crate) status: i32,
    pub(crate) user_microseconds: u64,
    pub(crate) system_microseconds: u64,
    /// Blocks have 512 bytes.
    pub(crate) blocks_read: u64,
    pub(crate) blocks_written: u64,
    /// The signals for which the program had handlers at its end. Signal 1 is the lowest bit.
    pub(crate) caught_signals: u64,
    /// Whether other processes of the job outlived the program.
    pub(crate) left_processes: bool,
}

impl fmt::Display for SupervisorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signal(number) => writeln!(f, "signal {number}"),
            Self::Exit(exit) => writeln!(
                f,
                "exit 1 {} {} {} {} {} {} {}",
                exit.status,
                exit.user_microseconds,
                exit.system_microseconds,
                exit.blocks_read,
                exit.blocks_written,
                exit.caught_signals,
                u8::from(exit.left_processes)
            ),
        }
    }
}
