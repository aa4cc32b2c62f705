//! Which daemon a task works for. The daemons of one process share their threads, and each has a log of its own.

use std::sync::Arc;

tokio::task_local! {
    static LOG_NAME: Arc<str>;
}

/// Runs `work` for the daemon with this entry in `DAEMON_LIST`.
pub(crate) fn scope<F: Future>(name: &Arc<str>, work: F) -> impl Future<Output = F::Output> + use<F> {
    LOG_NAME.scope(name.clone(), work)
}

pub(crate) fn current() -> Option<Arc<str>> {
    LOG_NAME.try_with(Arc::clone).ok()
}
