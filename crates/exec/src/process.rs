//! A running program, as the daemon knows it through its supervisor.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::runtime::Handle;

use crate::report::{Exit, MAX_REPORT, Report};
use crate::spawn::Pids;
use crate::{ProcessFamily, ProcessUsage, tree};

/// A program may fail because a process that it needs was signalled first, however briefly it has run.
const LEAST_DOUBT_OF_FAILURE: Duration = Duration::from_millis(250);

/// The usual value for [`ProgramExit::doubt`]: how far apart the signals that end an allocation are taken to be at most.
pub const EVICTION_WINDOW: Duration = Duration::from_secs(2);
/// What a batch system, a service manager or an administrator sends to every process in order to end them.
const STOP_SIGNALS: [Signal; 8] =
    [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::XCPU, Signal::KILL];

/// Dropping it kills it.
pub struct JobProcess {
    program: Pid,
    began: Instant,
    supervisor: Arc<Supervisor>,
    runtime: Handle,
}

struct Supervisor {
    pid: Pid,
    /// It carries packets, which tokio has no type for.
    socket: UnixStream,
    heard: Mutex<Heard>,
}

#[derive(Clone, Copy, Default)]
struct Heard {
    /// The first of the stop signals that the supervisor itself was sent.
    signal: Option<Signal>,
    exit: Option<(Exit, Instant)>,
    is_gone: bool,
    /// After this the supervisor's pid may be another's.
    is_reaped: bool,
}

pub struct ProgramExit {
    pub status: ExitStatus,
    /// The CPU time and the disk traffic of all of its processes.
    pub usage: ProcessUsage,
    pub duration: Duration,
    left_processes: bool,
}

impl JobProcess {
    pub(crate) fn new(pids: Pids, socket: OwnedFd, runtime: Handle) -> io::Result<Self> {
        let _inside = runtime.enter();
        // Without its socket the supervisor kills the program and exits.
        let socket = std::os::unix::net::UnixStream::from(socket);
        let socket = socket
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(socket))
            .inspect_err(|_| tree::reap_supervisor(pids.supervisor))?;
        let supervisor = Arc::new(Supervisor { pid: pids.supervisor, socket, heard: Mutex::default() });
        Ok(Self { program: pids.program, began: Instant::now(), supervisor, runtime: runtime.clone() })
    }

    /// The program's own.
    pub fn pid(&self) -> i32 {
        self.program.as_raw_pid()
    }

    /// `None` once the program has ended.
    pub fn family(&self) -> Option<ProcessFamily> {
        (!self.supervisor.heard.lock().has_ended()).then(|| ProcessFamily::below(self.supervisor.pid))
    }

    /// Safe to cancel.
    pub async fn exited(&self) {
        self.supervisor.listen_until(Heard::has_ended).await;
    }

    /// Safe to cancel. Only one task at a time may wait for a process.
    pub async fn exited_or_signalled(&self) {
        self.supervisor.listen_until(|heard| heard.has_ended() || heard.signal.is_some()).await;
    }

    pub fn has_exited(&self) -> bool {
        self.supervisor.heard.lock().has_ended()
    }

    /// The signal that has reached the supervisor. The daemon sends it none, and a job's signals to its own group or session
    /// do not reach it. So whoever sent it is ending more than this job, and how the job ended says nothing about the job.
    pub fn outside_signal(&self) -> Option<Signal> {
        self.supervisor.heard.lock().signal
    }

    /// Waits up to this long for [`Self::outside_signal`], which may come after the exit.
    pub async fn outside_signal_within(&self, time: Duration) -> Option<Signal> {
        // A timer cannot be shorter than this, and short jobs should not pay for one.
        if time >= Duration::from_millis(1) {
            let _ = tokio::time::timeout(time, self.supervisor.listen_until(|heard| heard.signal.is_some())).await;
        }
        self.outside_signal()
    }

    /// Returns once nothing of the job is left.
    pub async fn wait(&mut self) -> ProgramExit {
        self.exited().await;
        let reported = self.supervisor.heard.lock().exit;
        if reported.is_none() {
            self.supervisor.clone().clear_away().await;
        }
        let (exit, when) =
            reported.unwrap_or((Exit { status: Signal::KILL.as_raw(), ..Exit::default() }, Instant::now()));
        let usage = ProcessUsage {
            user: exit.user_microseconds as f64 / 1e6,
            system: exit.system_microseconds as f64 / 1e6,
            bytes_read: exit.blocks_read.saturating_mul(512),
            bytes_written: exit.blocks_written.saturating_mul(512),
            traps_stop_signals: crate::usage::traps_stop_signals(exit.caught_signals),
            ..ProcessUsage::default()
        };
        let duration = when.saturating_duration_since(self.began);
        ProgramExit { status: ExitStatus::from_raw(exit.status), usage, duration, left_processes: exit.left_processes }
    }

    /// To the program alone, which may pass it on.
    pub fn signal(&self, signal: Signal) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        // It fails only if the supervisor is gone, and the program with it.
        let _ = send(self.supervisor.socket.as_raw_fd(), &[signal.as_raw() as u8], flags);
    }

    pub fn signal_all(&self, signal: Signal) {
        if let Some(family) = self.family() {
            tree::signal(&family.members(), signal);
            // A job of the supervisor's own user may have stopped it.
            tree::signal(&[self.supervisor.pid], Signal::CONT);
        }
    }
}

impl Drop for JobProcess {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        // The supervisor takes this as its dismissal. It fails only if that is gone already.
        let _ = shutdown(self.supervisor.socket.as_raw_fd(), Shutdown::Write);
        self.runtime.spawn(self.supervisor.clone().clear_away());
    }
}

impl Supervisor {
    async fn listen_until(&self, is_enough: impl Fn(&Heard) -> bool) {
        let is_done = || {
            let heard = self.heard.lock();
            heard.is_gone || is_enough(&heard)
        };
        while !is_done() {
            let mut packet = [0; MAX_REPORT];
            let received = self.socket.async_io(Interest::READABLE, || {
                loop {
                    match recv(self.socket.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT) {
                        // The supervisor has left a signal for the program unread, and its own reports follow.
                        Err(Errno::ECONNRESET) => {}
                        received => return Ok(received?),
                    }
                }
            });
            let length = received.await.unwrap_or(0);
            self.heard.lock().note(&packet[..length]);
        }
    }

    /// Reaps the supervisor when it has gone. If it was killed, the job's processes have fallen to the daemon.
    async fn clear_away(self: Arc<Self>) {
        self.listen_until(|_| false).await;
        let heard = {
            let mut heard = self.heard.lock();
            let before = *heard;
            heard.is_reaped = true;
            before
        };
        if heard.is_reaped {
            return;
        }
        // It has closed its files, so this does not wait long.
        tree::reap_supervisor(self.pid);
        if heard.exit.is_none() {
            let _ = tokio::task::spawn_blocking(tree::kill_strays).await;
        }
    }
}

impl Heard {
    fn has_ended(&self) -> bool {
        self.exit.is_some() || self.is_gone
    }

    fn note(&mut self, packet: &[u8]) {
        match parse(packet) {
            Some(Report::Exit(exit)) => self.exit = Some((exit, Instant::now())),
            Some(Report::Signal(number)) => self.signal = self.signal.or(stop_signal(number)),
            None if packet.is_empty() => {
                self.is_gone = true;
                self.signal.get_or_insert(Signal::KILL);
            }
            None => {}
        }
    }
}

impl ProgramExit {
    /// How long to wait for [`JobProcess::outside_signal`] before this counts as the job's own end.
    ///
    /// Signals for all processes reach them one by one, and a job may exit, even with 0, before its supervisor's turn comes.
    /// Nothing tells that from a true end, so the wait is weighed against the job's length. `usage` is what was seen of it
    /// while it ran, since some programs remove their handlers as they exit.
    pub fn doubt(&self, window: Duration, usage: &ProcessUsage) -> Duration {
        let passed_on = self.status.code().and_then(|code| code.checked_sub(128));
        let least = if self.status.success() { Duration::ZERO } else { LEAST_DOUBT_OF_FAILURE };
        if self.status.signal().or(passed_on).and_then(stop_signal).is_some() {
            window
        } else if self.left_processes || self.usage.traps_stop_signals || usage.traps_stop_signals {
            window.min(least.max(self.duration * 2))
        } else {
            window.min(least.max(self.duration / 25))
        }
    }
}

fn stop_signal(number: i32) -> Option<Signal> {
    STOP_SIGNALS.into_iter().find(|signal| signal.as_raw() == number)
}

fn parse(packet: &[u8]) -> Option<Report> {
    match Vec::from_iter(str::from_utf8(packet).ok()?.strip_suffix('\n')?.split(' '))[..] {
        ["signal", number] => Some(Report::Signal(number.parse().ok()?)),
        ["exit", "1", status, user, system, read, written, caught, left] => Some(Report::Exit(Exit {
            status: status.parse().ok()?,
            user_microseconds: user.parse().ok()?,
            system_microseconds: system.parse().ok()?,
            blocks_read: read.parse().ok()?,
            blocks_written: written.parse().ok()?,
            caught_signals: caught.parse().ok()?,
            left_processes: left == "1",
        })),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_report_fits_its_packet_and_reads_back() {
        let report = Report::Exit(Exit {
            status: i32::MIN,
            user_microseconds: u64::MAX,
            system_microseconds: u64::MAX - 1,
            blocks_read: u64::MAX - 2,
            blocks_written: u64::MAX - 3,
            caught_signals: u64::MAX - 4,
            left_processes: true,
        });
        let line = report.to_string();
        assert!(line.len() <= MAX_REPORT);
        assert_eq!(parse(line.as_bytes()), Some(report));
        assert!((0..line.len()).all(|length| parse(&line.as_bytes()[..length]).is_none()));
    }

    #[test]
    fn only_an_end_that_a_signal_may_have_caused_is_doubted_for_long() {
        let doubt = |status, milliseconds, traps_stop_signals| {
            let ended = ProgramExit {
                status: ExitStatus::from_raw(status),
                usage: ProcessUsage { traps_stop_signals, ..ProcessUsage::default() },
                duration: Duration::from_millis(milliseconds),
                left_processes: false,
            };
            ended.doubt(EVICTION_WINDOW, &ProcessUsage::default()).as_millis()
        };
        assert_eq!([doubt(0, 10, false), doubt(1 << 8, 1000, false), doubt(11, 10, false)], [0, 250, 250]);
        assert_eq!([doubt(15, 10, false), doubt(143 << 8, 10, false), doubt(0, 3_600_000, false)], [2000; 3]);
        assert_eq!(doubt(0, 300, true), 600);
    }

    #[test]
    fn a_short_job_waits_a_quarter_of_a_second_only_if_it_failed() {
        let wait = |code: i32, window| {
            let status = ExitStatus::from_raw(code << 8);
            let ended = ProgramExit {
                status,
                usage: ProcessUsage::default(),
                duration: Duration::from_millis(100),
                left_processes: false,
            };
            ended.doubt(Duration::from_millis(window), &ProcessUsage::default()).as_millis()
        };
        assert_eq!([wait(0, 2000), wait(1, 2000), wait(1, 50)], [4, 250, 50]);
    }
}
