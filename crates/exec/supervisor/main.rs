//! The supervisor: the parent of a job's program. It adopts the job's orphans, kills what is left when the program ends or
//! the daemon goes, and reports the exit.
//!
//! There is one for each running job, so it does without `std` and without a heap. It starts as a subreaper with every
//! signal blocked, and the program, whose pid is its argument, is its child already. Standard input is a socket to the
//! daemon, and standard output is the exit file.

#![no_std]
#![no_main]

mod report;
mod system;

use core::ffi::{CStr, c_char, c_int};
use core::fmt::Write;

use report::{ExitRecord, SupervisorReport};
use system::{ChildrenState, StackText};

const DAEMON: c_int = 0;
const EXIT_FILE: c_int = 1;
/// A process that waits for a dead file server cannot be killed, so the supervisor gives up after 20 s without a death.
const KILL_ROUNDS: u32 = 200;
const KILL_ROUND_MILLISECONDS: c_int = 100;
const FOR_EVER: c_int = -1;

struct JobSupervisor {
    program: c_int,
    /// The exit is known once the program is reaped, after which its pid may be another's.
    exit: Option<ExitRecord>,
    /// The signalfd through which every signal arrives.
    signals: c_int,
    has_daemon: bool,
}

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, arguments: *const *const c_char) -> c_int {
    if count != 2 {
        return 2;
    }
    // SAFETY: the C runtime passes `count` pointers to strings.
    let argument = unsafe { CStr::from_ptr(*arguments.add(1)) };
    let Some(program) = system::number(argument.to_bytes()) else { return 2 };
    system::take_name_and_forbid_tracing(c"job-supervisor");
    let Some(signals) = system::open_signals() else { return 1 };
    JobSupervisor { program: program as c_int, exit: None, signals, has_daemon: true }.run();
    0
}

impl JobSupervisor {
    fn run(mut self) {
        let mut children = self.reap();
        while self.exit.is_none() && self.has_daemon {
            self.listen(FOR_EVER);
            children = self.reap();
        }
        let left_processes = children == ChildrenState::Running;
        let mut rounds = 0;
        while children == ChildrenState::Running && rounds < KILL_ROUNDS {
            self.kill_children();
            rounds += u32::from(!self.listen(KILL_ROUND_MILLISECONDS));
            children = self.reap();
        }
        let exit = self.exit.unwrap_or(ExitRecord { status: system::SIGKILL, ..ExitRecord::default() });
        // A signal that has come by now is reported before the exit.
        self.listen(0);
        let line = line(SupervisorReport::Exit(system::with_usage_of_children(ExitRecord { left_processes, ..exit })));
        system::write_once(EXIT_FILE, line.bytes());
        system::write_once(DAEMON, line.bytes());
        // The daemon may still want to know whether a signal for all processes is on its way.
        while self.has_daemon {
            self.listen(FOR_EVER);
        }
    }

    /// Reaps the children that have ended, and notes the program's exit.
    fn reap(&mut self) -> ChildrenState {
        loop {
            match system::look_at_children() {
                ChildrenState::Ended(pid) if pid == self.program && self.exit.is_none() => {
                    let caught_signals = caught_signals(pid);
                    self.exit = Some(ExitRecord { status: system::reap(pid), caught_signals, ..ExitRecord::default() });
                }
                ChildrenState::Ended(pid) => _ = system::reap(pid),
                others => return others,
            }
        }
    }

    /// Kills the supervisor's children. Their own children then become the supervisor's, and die in the next round.
    /// A whole process group dies at once, which stops a job that forks faster than that.
    fn kill_children(&self) {
        let mut path = StackText::<64>::new();
        // The buffer holds the longest path.
        let _ = write!(path, "/proc/self/task/{}/children\0", system::own_pid());
        let list = StackText::<4096>::of_file(path.bytes());
        // The last pid of a long list may be cut short, and then has no space after it.
        for pid in list.bytes().split_inclusive(|byte| *byte == b' ').filter_map(|word| word.strip_suffix(b" ")) {
            if let Some(pid) = system::number(pid) {
                system::kill_with_group(pid as c_int);
            }
        }
    }

    /// Waits for a signal or for the daemon. Returns false if the time ran out.
    fn listen(&mut self, milliseconds: c_int) -> bool {
        let daemon = if self.has_daemon { DAEMON } else { system::NO_FILE };
        let [has_signal, has_order] = system::wait_to_read([self.signals, daemon], milliseconds);
        while has_signal && let Some(number) = system::next_signal(self.signals) {
            if !system::is_routine(number) {
                system::write_once(DAEMON, line(SupervisorReport::Signal(number)).bytes());
            }
        }
        if has_order {
            match system::read_byte(DAEMON) {
                Some(signal) if self.exit.is_none() => system::signal(self.program, signal.into()),
                Some(_) => {}
                None => self.has_daemon = false,
            }
        }
        has_signal || has_order
    }
}

/// A process that has ended shows its handlers until it is reaped.
fn caught_signals(pid: c_int) -> u64 {
    /// `sigcatch` is field 34 of proc_pid_stat(5), and the name, which may hold anything, is field 2.
    const AFTER_NAME: usize = 32;
    let mut path = StackText::<64>::new();
    // The buffer holds the longest path.
    let _ = write!(path, "/proc/{pid}/stat\0");
    let stat = StackText::<1024>::of_file(path.bytes());
    let fields = stat.bytes().rsplit(|byte| *byte == b')').next().unwrap_or_default();
    fields.split(|byte| *byte == b' ').nth(AFTER_NAME).and_then(system::number).unwrap_or(0)
}

fn line(report: SupervisorReport) -> StackText<{ report::MAX_REPORT }> {
    let mut line = StackText::new();
    // The buffer holds the longest report.
    let _ = write!(line, "{report}");
    line
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    system::abort()
}
