//! A thread for the queue's database alone, so that a save never waits behind other work that blocks.

use std::io;
use std::sync::mpsc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// The thread ends when this is dropped.
pub(crate) struct DatabaseThread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl DatabaseThread {
    pub(crate) fn start() -> io::Result<Self> {
        let (sender, work) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let runtime = Handle::current();
        std::thread::Builder::new().name("queue-database".into()).spawn(move || {
            // A save starts the tasks that write its events.
            let _runtime = runtime.enter();
            work.into_iter().for_each(|work| work());
        })?;
        Ok(Self(sender))
    }

    pub(super) async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (answer, answered) = oneshot::channel();
        // A failure to send drops `answer`, and so shows below.
        let _ = self.0.send(Box::new(move || _ = answer.send(work())));
        answered.await.expect("the database's thread ends early only by a panic")
    }
}
