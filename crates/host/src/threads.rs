//! Threads for work that blocks or computes at length.
//!
//! A simulated process has one thread, so there all such work runs as tasks, one piece at a time. A piece must
//! therefore never block until another piece has done something.

use std::io;
use std::sync::mpsc;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::{is_simulated, simulated};

/// Runs `work` away from the I/O threads.
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    match simulated::with(|host| host.wait_for_thread()) {
        None => tokio::task::spawn_blocking(work),
        Some(thread) => tokio::spawn(async move {
            thread.await;
            work()
        }),
    }
}

type Work = Box<dyn FnOnce() + Send>;

/// A thread for one purpose, such as a database, whose work thus never waits behind other work that blocks. It does its
/// work in order, and ends when this is dropped.
pub struct DedicatedThread(WorkSender);

enum WorkSender {
    Thread(mpsc::Sender<Work>),
    SimulatedTask(tokio::sync::mpsc::UnboundedSender<Work>),
}

impl DedicatedThread {
    /// Call it inside a runtime. Tasks that the thread's work spawns belong to that runtime.
    pub fn start(name: &str) -> io::Result<Self> {
        if is_simulated() {
            return Ok(Self::start_simulated());
        }
        let (sender, queue) = mpsc::channel::<Work>();
        let runtime = Handle::current();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _runtime = runtime.enter();
            for work in queue {
                work();
            }
        })?;
        Ok(Self(WorkSender::Thread(sender)))
    }

    fn start_simulated() -> Self {
        let (sender, mut queue) = tokio::sync::mpsc::unbounded_channel::<Work>();
        tokio::spawn(async move {
            while let Some(work) = queue.recv().await {
                if spawn_blocking(work).await.is_err() {
                    // The simulation is about to end this process, which has crashed or panicked.
                    std::future::pending::<()>().await;
                }
            }
        });
        Self(WorkSender::SimulatedTask(sender))
    }

    /// Once it has been polled, `work` runs even if the future is dropped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (result_tx, result_rx) = oneshot::channel();
        // The caller may have stopped waiting for the result.
        let work: Work = Box::new(move || drop(result_tx.send(work())));
        // A failure to send drops `result_tx`, and so shows below.
        match &self.0 {
            WorkSender::Thread(sender) => drop(sender.send(work)),
            WorkSender::SimulatedTask(sender) => drop(sender.send(work)),
        }
        match result_rx.await {
            Ok(result) => result,
            // The thread has panicked, and has said why. The panic goes on in the caller.
            Err(closed) => std::panic::resume_unwind(Box::new(closed)),
        }
    }
}

/// Threads of their own for async tasks that compute too much for the I/O threads. Keep it in a
/// [`HostLocal`](crate::HostLocal). A task that has just been spawned goes before those that are under way.
pub struct TaskThreads(Option<Runtime>);

impl TaskThreads {
    pub fn start(name: &str, count: usize) -> io::Result<Self> {
        if is_simulated() {
            return Ok(Self(None));
        }
        let mut builder = Builder::new_multi_thread();
        builder.thread_name(name).worker_threads(count).global_queue_interval(1).enable_time();
        Ok(Self(Some(builder.build()?)))
    }

    /// Where to spawn the tasks.
    pub fn handle(&self) -> Handle {
        self.0.as_ref().map_or_else(Handle::current, |runtime| runtime.handle().clone())
    }
}
