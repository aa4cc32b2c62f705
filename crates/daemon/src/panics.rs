//! What a panic does to the process.
//!
//! A daemon that has lost one of its tasks would look alive and do no work, so a panic ends the process, and its master
//! starts it again. Work for one peer is the exception: there a panic ends only that work, or a peer that had found a
//! bug could stop the daemon at will.

use std::cell::Cell;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::runtime::{Builder, Runtime};
use tracing::error;

/// The status with which HTCondor's daemons exit after an internal error.
const EXIT_STATUS: i32 = 4;
/// The name of the threads that run `spawn_blocking`.
const BLOCKING_THREAD: &str = "blocking";
const LOG_TIMEOUT: Duration = Duration::from_secs(2);

static EXITS_ON_PANIC: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
    /// Only a thread that does I/O parks, and it first does so when it has started and found nothing to do.
    static HAS_PARKED: Cell<bool> = const { Cell::new(false) };
}

/// The runtime of a process that runs daemons. From now on each panic is logged and, unless it is contained, ends
/// the process. A panic in `spawn_blocking` or on a thread with no name is left to whoever waits for the result.
pub fn daemon_runtime(io_threads: usize) -> std::io::Result<Runtime> {
    EXITS_ON_PANIC.store(true, Relaxed);
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let what = panic.payload_as_str().unwrap_or("no message");
        let is_awaited = std::thread::current().name().is_none_or(|name| name == BLOCKING_THREAD);
        if IS_CONTAINED.get() || is_awaited {
            log(format!("a bug in Eyrie ended one piece of work; please report it: panic at {place}: {what:.300}"));
        } else {
            exit(&format!("panic at {place}: {what:.300}"));
        }
    }));
    // A runtime starts all of its I/O threads before any other.
    let started = AtomicUsize::new(0);
    let name = move || if started.fetch_add(1, Relaxed) < io_threads { "io".into() } else { BLOCKING_THREAD.into() };
    let (ready_tx, ready_rx) = std::sync::mpsc::channel();
    let note_ready = move || {
        if !HAS_PARKED.replace(true) {
            // Nobody listens once the runtime has been returned.
            let _ = ready_tx.send(());
        }
    };
    let runtime = Builder::new_multi_thread()
        .worker_threads(io_threads)
        .thread_name_fn(name)
        .on_thread_park(note_ready)
        .enable_all()
        .build()?;
    // Threads take their work from one queue. An early `spawn_blocking` could otherwise go to an I/O thread that is slow
    // to start, and leave the I/O to the thread with the other name.
    for _ in 0..io_threads {
        ready_rx.recv().map_err(std::io::Error::other)?;
    }
    Ok(runtime)
}

/// Runs work for one peer. If it panics, it is dropped, the result is `None`, and the process goes on.
pub fn contain_panics<F: Future>(work: F) -> impl Future<Output = Option<F::Output>> {
    CatchPanic { work, effect: PanicEffect::EndsWork }
}

/// As [`contain_panics`], for work that does not wait.
pub fn contain_panics_in<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch(PanicEffect::EndsWork, work)
}

/// Runs a task that its daemon needs. This also sees a panic that the task passes on from another thread, for which
/// no hook is called.
pub(crate) fn exit_on_panic(task: impl Future<Output = ()>) -> impl Future<Output = Option<()>> {
    CatchPanic { work: task, effect: PanicEffect::EndsProcess }
}

#[derive(Clone, Copy, PartialEq)]
enum PanicEffect {
    EndsWork,
    EndsProcess,
}

pin_project! {
    struct CatchPanic<F> {
        #[pin]
        work: F,
        effect: PanicEffect,
    }
}

impl<F: Future> Future for CatchPanic<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match catch(*this.effect, || this.work.poll(context)) {
            Some(polled) => polled.map(Some),
            None => Poll::Ready(None),
        }
    }
}

fn catch<T>(effect: PanicEffect, work: impl FnOnce() -> T) -> Option<T> {
    let is_contained = effect == PanicEffect::EndsWork;
    let was_contained = IS_CONTAINED.replace(is_contained);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(was_contained);
    if outcome.is_err() && !is_contained && EXITS_ON_PANIC.load(Relaxed) {
        exit("a task that the daemon needs ended with the panic above");
    }
    outcome.ok()
}

fn exit(why: &str) -> ! {
    log(format!("Eyrie stops because of a bug, so that it can be started afresh; please report it: {why}"));
    std::process::exit(EXIT_STATUS)
}

/// Logs from another thread, since the one that panics may hold the log's lock.
fn log(message: String) {
    let (done, written) = std::sync::mpsc::channel();
    let line = message.clone();
    let logger = std::thread::Builder::new().spawn(move || {
        error!("{line}");
        done.send(())
    });
    if logger.is_err() || written.recv_timeout(LOG_TIMEOUT).is_err() {
        // There is nowhere else to say it.
        let _ = writeln!(std::io::stderr(), "{message}");
    }
}

/// How many threads should do I/O: half of the cores. Waking another thread costs more than most messages do,
/// and queries, signing and matching need cores too.
pub fn io_threads() -> usize {
    eyrie_host::process::cores().div_ceil(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCENARIO: &str = "EYRIE_TEST_PANIC";

    /// It runs each scenario in a copy of the test program, since the hook belongs to the whole process.
    #[test]
    fn a_panic_ends_the_process_unless_it_is_in_work_for_one_peer() {
        if let Ok(scenario) = std::env::var(SCENARIO) {
            return daemon_runtime(2).unwrap().block_on(play(&scenario));
        }
        for (scenario, expected) in [("task", 4), ("thread", 4), ("passed on", 4), ("peer", 0), ("blocking", 0)] {
            let mut copy = std::process::Command::new(std::env::current_exe().unwrap());
            let output = copy.arg("a_panic_ends_the_process").env(SCENARIO, scenario).output().unwrap();
            assert_eq!(output.status.code(), Some(expected), "{scenario}");
        }
    }

    async fn play(scenario: &str) {
        let fail = || assert_eq!(scenario.len(), 0);
        let blocking = || tokio::task::spawn_blocking(|| panic!("on purpose"));
        match scenario {
            "task" => drop(tokio::spawn(async { panic!("on purpose") }).await),
            "thread" => drop(std::thread::Builder::new().name("database".into()).spawn(|| panic!()).unwrap().join()),
            "passed on" => {
                exit_on_panic(async { std::panic::resume_unwind(blocking().await.unwrap_err().into_panic()) }).await;
            }
            "peer" => assert_eq!(contain_panics(async { fail() }).await, None),
            _ => assert!(blocking().await.is_err()),
        }
    }
}
