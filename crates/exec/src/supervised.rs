//! A running program, as the daemon knows it through its supervisor.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::runtime::Handle;

use crate::exit::{ProgramExit, stop_signal};
use crate::report::{ExitRecord, MAX_REPORT, SupervisorReport};
use crate::spawn::SpawnedPids;
use crate::tree;
use crate::usage::{ProcessTree, ProcessUsage, traps_stop_signals};

/// A real program. [`JobProcess`](crate::JobProcess) describes its methods. Dropping it kills the program.
pub(crate) struct SupervisedProcess {
    program: Pid,
    started_at: Instant,
    supervisor: Arc<SupervisorHandle>,
    runtime: Handle,
}

struct SupervisorHandle {
    pid: Pid,
    /// The socket carries packets, which tokio has no type for.
    socket: UnixStream,
    reports: Mutex<SupervisorReports>,
}

/// What the daemon has heard from a supervisor so far.
#[derive(Clone, Copy, Default)]
struct SupervisorReports {
    /// The first of the stop signals that the supervisor itself was sent.
    signal: Option<Signal>,
    /// The exit, and when its report came.
    exit: Option<(ExitRecord, Instant)>,
    is_gone: bool,
    /// Once it is reaped, the supervisor's pid may be another's.
    is_reaped: bool,
}

impl SupervisedProcess {
    pub(crate) fn new(pids: SpawnedPids, socket: OwnedFd, runtime: Handle) -> io::Result<Self> {
        let _inside = runtime.enter();
        // Without its socket the supervisor kills the program and exits.
        let socket = std::os::unix::net::UnixStream::from(socket);
        let socket = socket
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(socket))
            .inspect_err(|_| tree::reap_supervisor(pids.supervisor))?;
        let supervisor = Arc::new(SupervisorHandle { pid: pids.supervisor, socket, reports: Mutex::default() });
        Ok(Self { program: pids.program, started_at: Instant::now(), supervisor, runtime: runtime.clone() })
    }

    pub(crate) fn pid(&self) -> i32 {
        self.program.as_raw_pid()
    }

    /// Returns `None` once the program has ended.
    pub(crate) fn tree(&self) -> Option<ProcessTree> {
        (!self.supervisor.reports.lock().has_ended()).then(|| ProcessTree::below(self.supervisor.pid))
    }

    pub(crate) async fn exited(&self) {
        self.supervisor.listen_until(SupervisorReports::has_ended).await;
    }

    pub(crate) async fn exited_or_signalled(&self) {
        self.supervisor.listen_until(|reports| reports.has_ended() || reports.signal.is_some()).await;
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.supervisor.reports.lock().has_ended()
    }

    pub(crate) fn outside_signal(&self) -> Option<Signal> {
        self.supervisor.reports.lock().signal
    }

    pub(crate) fn signalled(&self) -> impl Future<Output = ()> {
        self.supervisor.listen_until(|reports| reports.signal.is_some())
    }

    pub(crate) async fn wait(&self) -> ProgramExit {
        self.exited().await;
        let reported = self.supervisor.reports.lock().exit;
        if reported.is_none() {
            self.supervisor.clone().reap_when_gone().await;
        }
        let (exit, when) =
            reported.unwrap_or((ExitRecord { status: Signal::KILL.as_raw(), ..ExitRecord::default() }, Instant::now()));
        let usage = ProcessUsage {
            user: exit.user_microseconds as f64 / 1e6,
            system: exit.system_microseconds as f64 / 1e6,
            bytes_read: exit.blocks_read.saturating_mul(512),
            bytes_written: exit.blocks_written.saturating_mul(512),
            traps_stop_signals: traps_stop_signals(exit.caught_signals),
            ..ProcessUsage::default()
        };
        let duration = when.saturating_duration_since(self.started_at);
        ProgramExit { status: ExitStatus::from_raw(exit.status), usage, duration, left_processes: exit.left_processes }
    }

    /// The supervisor sends the signal, since only it knows whether the pid is still the program's.
    pub(crate) fn signal(&self, signal: Signal) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        // It fails only if the supervisor is gone, and the program with it.
        let _ = send(self.supervisor.socket.as_raw_fd(), &[signal.as_raw() as u8], flags);
    }

    pub(crate) fn signal_all(&self, signal: Signal) {
        if let Some(family) = self.tree() {
            tree::signal(&family.members(), signal);
            // A job of the supervisor's own user may have stopped it.
            tree::signal(&[self.supervisor.pid], Signal::CONT);
        }
    }
}

impl Drop for SupervisedProcess {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        // The supervisor exits when its socket closes. The call fails only if it is gone already.
        let _ = shutdown(self.supervisor.socket.as_raw_fd(), Shutdown::Write);
        self.runtime.spawn(self.supervisor.clone().reap_when_gone());
    }
}

impl SupervisorHandle {
    async fn listen_until(&self, is_enough: impl Fn(&SupervisorReports) -> bool) {
        let is_done = || {
            let reports = self.reports.lock();
            reports.is_gone || is_enough(&reports)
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
            self.reports.lock().note(&packet[..length]);
        }
    }

    /// Reaps the supervisor when it has gone. If it was killed, the job's processes have fallen to the daemon.
    async fn reap_when_gone(self: Arc<Self>) {
        self.listen_until(|_| false).await;
        let reports = {
            let mut reports = self.reports.lock();
            let before = *reports;
            reports.is_reaped = true;
            before
        };
        if reports.is_reaped {
            return;
        }
        // The supervisor has closed its files, so this does not wait long.
        tree::reap_supervisor(self.pid);
        if reports.exit.is_none() {
            // The daemon's periodic sweep makes up for one that fails.
            let _ = eyrie_host::spawn_blocking(tree::kill_strays).await;
        }
    }
}

impl SupervisorReports {
    fn has_ended(&self) -> bool {
        self.exit.is_some() || self.is_gone
    }

    fn note(&mut self, packet: &[u8]) {
        match parse_report(packet) {
            Some(SupervisorReport::Exit(exit)) => self.exit = Some((exit, Instant::now())),
            Some(SupervisorReport::Signal(number)) => self.signal = self.signal.or(stop_signal(number)),
            None if packet.is_empty() => {
                self.is_gone = true;
                self.signal.get_or_insert(Signal::KILL);
            }
            None => {}
        }
    }
}

fn parse_report(packet: &[u8]) -> Option<SupervisorReport> {
    match Vec::from_iter(str::from_utf8(packet).ok()?.strip_suffix('\n')?.split(' '))[..] {
        ["signal", number] => Some(SupervisorReport::Signal(number.parse().ok()?)),
        ["exit", "1", status, user, system, read, written, caught, left] => Some(SupervisorReport::Exit(ExitRecord {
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
        let report = SupervisorReport::Exit(ExitRecord {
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
        assert_eq!(parse_report(line.as_bytes()), Some(report));
        assert!((0..line.len()).all(|length| parse_report(&line.as_bytes()[..length]).is_none()));
    }
}
