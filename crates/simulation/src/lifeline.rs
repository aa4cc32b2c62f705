//! The life of one simulated process: its clock, the steps that it takes, and its end.
//!
//! From the moment of a crash the process can do nothing that another could see. Its tasks may still be polled until the
//! pool drops them, but its sockets, its disk and its threads no longer answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;

use crate::machine::PoolMachine;
use crate::network::Network;
use crate::scenario::CrashKind;
use crate::trace::Trace;

pub(crate) struct Lifeline {
    pub(crate) machine: Arc<PoolMachine>,
    pub(crate) network: Arc<Mutex<Network>>,
    pub(crate) trace: Trace,
    /// The same moment by the pool's clock and by the clock of the process's runtime.
    started: (Duration, Instant),
    state: Mutex<LifeState>,
}

#[derive(Default)]
struct LifeState {
    steps: u64,
    /// The step that the process will not live to take.
    fatal_step: Option<(u64, CrashKind)>,
    ended: Option<Duration>,
}

impl Lifeline {
    /// Call it inside the process's runtime.
    pub(crate) fn begin(machine: Arc<PoolMachine>, network: Arc<Mutex<Network>>, trace: Trace, now: Duration) -> Self {
        Self { machine, network, trace, started: (now, Instant::now()), state: Mutex::default() }
    }

    /// The time since the pool's start, as far as this process has come. Call it inside the process's runtime.
    pub(crate) fn now(&self) -> Duration {
        self.ended().unwrap_or_else(|| self.started.0 + self.started.1.elapsed())
    }

    /// The reading of the runtime's clock at a time of the pool's.
    pub(crate) fn instant(&self, time: Duration) -> Instant {
        self.started.1 + time.saturating_sub(self.started.0)
    }

    pub(crate) fn ended(&self) -> Option<Duration> {
        self.state.lock().ended
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.ended().is_none()
    }

    /// How many writes to the disk and the network the process has made.
    pub(crate) fn steps(&self) -> u64 {
        self.state.lock().steps
    }

    /// Comes before each write to the disk or the network. It is false if the process is dead, or dies here.
    pub(crate) fn survives_step(&self) -> bool {
        let mut state = self.state.lock();
        let step = state.steps;
        state.steps += 1;
        let fatal_step = state.fatal_step.take_if(|(fatal, _)| *fatal == step);
        drop(state);
        if let Some((_, kind)) = fatal_step {
            self.crash(kind);
        }
        self.is_alive()
    }

    pub(crate) fn crash_after(&self, steps: u64, kind: CrashKind) {
        let mut state = self.state.lock();
        state.fatal_step = Some((state.steps + steps, kind));
    }

    pub(crate) fn cancel_crash(&self) {
        self.state.lock().fatal_step = None;
    }

    pub(crate) fn crash(&self, kind: CrashKind) {
        match kind {
            CrashKind::Process => self.end("crashes", Network::close_all),
            CrashKind::Machine => self.end("loses power", Network::switch_off),
        }
    }

    pub(crate) fn exit(&self) {
        self.end("exits", Network::close_all);
    }

    fn end(&self, how: &str, disconnect: fn(&mut Network, IpAddr, Duration)) {
        if self.is_alive() {
            let now = self.now();
            self.state.lock().ended = Some(now);
            self.trace.event(now, format_args!("{} {how}", self.machine.name));
            disconnect(&mut self.network.lock(), self.machine.ip, now);
        }
    }
}
