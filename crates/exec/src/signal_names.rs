//! The names of signals, as jobs give them and as their users are told of them.

use rustix::process::Signal;

/// What the C library calls Linux's signals, from 1 on.
const DESCRIPTIONS: [&str; 31] = [
    "Hangup",
    "Interrupt",
    "Quit",
    "Illegal instruction",
    "Trace/breakpoint trap",
    "Aborted",
    "Bus error",
    "Floating point exception",
    "Killed",
    "User defined signal 1",
    "Segmentation fault",
    "User defined signal 2",
    "Broken pipe",
    "Alarm clock",
    "Terminated",
    "Stack fault",
    "Child exited",
    "Continued",
    "Stopped (signal)",
    "Stopped",
    "Stopped (tty input)",
    "Stopped (tty output)",
    "Urgent I/O condition",
    "CPU time limit exceeded",
    "File size limit exceeded",
    "Virtual timer expired",
    "Profiling timer expired",
    "Window changed",
    "I/O possible",
    "Power failure",
    "Bad system call",
];
const FIRST_REAL_TIME_SIGNAL: i32 = 34;

/// The signal with a name such as `SIGTERM`, in any case.
pub fn signal_named(name: &str) -> Option<Signal> {
    Signal::from_named_raw(name.to_uppercase().parse::<nix::sys::signal::Signal>().ok()? as i32)
}

/// Words for a signal, such as "Segmentation fault".
pub fn signal_description(number: i32) -> String {
    match usize::try_from(number - 1).ok().and_then(|index| DESCRIPTIONS.get(index)) {
        Some(description) => (*description).into(),
        None if number < FIRST_REAL_TIME_SIGNAL => format!("Unknown signal {number}"),
        None => format!("Real-time signal {}", number - FIRST_REAL_TIME_SIGNAL),
    }
}
