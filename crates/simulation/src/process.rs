//! One simulated process: a tokio runtime of its own, whose clock moves only when the pool runs it.
//!
//! The pool runs a process when a message arrives for it. It cannot see the process's timers, so it also runs an idle
//! process at least once a second. A timer still fires at its exact time by the process's clock, and what the process
//! then sends only seems to have been slow on the network.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::Daemon;
use eyrie_host::simulated::enter;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::runtime::{Builder, RngSeed, Runtime};
use tokio::sync::Notify;

use crate::host::VirtualHost;
use crate::lifeline::Lifeline;
use crate::machine::PoolMachine;

/// How long one turn of a process takes. It is the resolution of tokio's timers.
pub(crate) const TURN: Duration = Duration::from_millis(1);
/// The pause before a process's next turn grows from the first of these to the second while nothing arrives for it.
const SHORTEST_PAUSE: Duration = Duration::from_millis(64);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

thread_local! {
    static RUNNING: RefCell<Option<Arc<Lifeline>>> = const { RefCell::new(None) };
}

/// The process that has the present turn on this thread, or had the last one.
pub(crate) fn running_process() -> Option<Arc<Lifeline>> {
    RUNNING.with_borrow(Clone::clone)
}

pub(crate) struct VirtualProcess {
    pub(crate) handle: ProcessHandle,
    pub(crate) next_turn: Duration,
    pause: Duration,
    host: Arc<VirtualHost>,
    rng: Rng,
    /// It is `None` only while the process is dropped.
    runtime: Option<Runtime>,
}

/// What the code inside a process shares with the pool.
#[derive(Clone)]
pub(crate) struct ProcessHandle {
    pub(crate) lifeline: Arc<Lifeline>,
    /// Asks the process to stop in good order.
    pub(crate) stop: Arc<Notify>,
    /// A daemon and its role keep each other alive, so the pool must halt these when the process ends.
    pub(crate) daemons: Arc<Mutex<Vec<Arc<Daemon>>>>,
}

impl VirtualProcess {
    /// The process has no task yet. `begin` makes its lifeline, which must read the new runtime's clock.
    pub(crate) fn new(begin: impl FnOnce() -> Lifeline, machines: Vec<Arc<PoolMachine>>, mut rng: Rng) -> Self {
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .rng_seed(RngSeed::from_bytes(&rng.u64(..).to_le_bytes()))
            .build()
            .expect("a runtime without I/O opens nothing that could fail");
        let context = runtime.enter();
        let lifeline = Arc::new(begin());
        let next_turn = lifeline.now();
        drop(context);
        Self {
            host: Arc::new(VirtualHost::new(lifeline.clone(), machines, rng.fork())),
            handle: ProcessHandle { lifeline, stop: Arc::default(), daemons: Arc::default() },
            next_turn,
            pause: SHORTEST_PAUSE,
            rng,
            runtime: Some(runtime),
        }
    }

    /// Brings the process up to `now`, lets `event` happen to it, and runs it until it has nothing more to do.
    pub(crate) fn run(&mut self, now: Duration, event: impl FnOnce()) {
        self.pause = SHORTEST_PAUSE;
        self.take_turn(now, event);
    }

    /// Brings the process up to `now`, for the sake of its timers.
    pub(crate) fn run_timers(&mut self, now: Duration) {
        self.pause = LONGEST_PAUSE.min(self.pause * 4);
        self.take_turn(now, || {});
    }

    fn take_turn(&mut self, now: Duration, event: impl FnOnce()) {
        let _host = enter(self.host.clone());
        RUNNING.set(Some(self.handle.lifeline.clone()));
        fastrand::seed(self.rng.u64(..));
        let now_inside = self.handle.lifeline.instant(now);
        self.runtime.as_ref().expect("only `drop` takes the runtime").block_on(async {
            tokio::time::sleep_until(now_inside).await;
            event();
            // A paused clock moves on only when every task waits.
            tokio::time::sleep(TURN).await;
        });
        let after_pause = now + self.pause;
        self.next_turn = self.host.take_wake_time().map_or(after_pause, |time| time.min(after_pause));
    }
}

impl Drop for VirtualProcess {
    fn drop(&mut self) {
        let _host = enter(self.host.clone());
        RUNNING.set(Some(self.handle.lifeline.clone()));
        let Some(runtime) = self.runtime.take() else { return };
        let context = runtime.enter();
        self.handle.lifeline.exit();
        for daemon in self.handle.daemons.lock().drain(..) {
            daemon.set_local_collector(None);
            daemon.halt();
        }
        drop(context);
        drop(runtime);
    }
}
