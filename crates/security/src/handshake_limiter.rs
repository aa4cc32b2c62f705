//! Handshakes take turns at a share of the cores, so that a storm of them starves nothing else.
//!
//! A turn lasts for one step, from a message's arrival to the answer. Nobody holds one while waiting for a peer.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use eyrie_host::HostLocal;
use tokio::sync::Semaphore;

use crate::level::AccessLevel;

/// This many handshakes at once cannot starve anything, so they are spared the cost of taking turns.
const UNLIMITED_HANDSHAKES: usize = 16;

/// Workers have a limiter of their own, so that a query never queues behind a storm of them.
static WORKER_HANDSHAKES: HostLocal<HandshakeLimiter> = HostLocal::new(HandshakeLimiter::of_half_the_cores);
static OTHER_HANDSHAKES: HostLocal<HandshakeLimiter> = HostLocal::new(HandshakeLimiter::of_half_the_cores);

/// Limits how many handshakes compute at the same time.
pub(crate) struct HandshakeLimiter {
    in_progress: AtomicUsize,
    /// Lets only a few new handshakes queue for a turn. Those that have begun thus finish, rather than all time out.
    entry: Semaphore,
    /// A handshake holds one of these permits while it computes a step.
    turns: Semaphore,
}

/// Keeps a handshake counted until it ends or is cancelled.
struct HandshakeInProgress<'a>(&'a AtomicUsize);

impl HandshakeLimiter {
    /// The limiter for a command that needs one of these levels.
    pub(crate) fn for_levels(levels: &[AccessLevel]) -> &'static Self {
        let is_worker =
            levels.iter().any(|level| matches!(level, AccessLevel::AdvertiseStartd | AccessLevel::AdvertiseMaster));
        if is_worker { &WORKER_HANDSHAKES } else { &OTHER_HANDSHAKES }
    }

    fn of_half_the_cores() -> Self {
        Self::new(eyrie_host::process::cores().div_ceil(2))
    }

    fn new(width: usize) -> Self {
        Self { in_progress: AtomicUsize::new(0), entry: Semaphore::new(width), turns: Semaphore::new(width) }
    }

    /// Drives a handshake, a step for each turn. `None` if it could not begin within `max_wait`.
    pub(crate) async fn run<F: Future>(&self, max_wait: Duration, mut work: Pin<&mut F>) -> Option<F::Output> {
        let is_crowded = self.in_progress.fetch_add(1, Relaxed) >= UNLIMITED_HANDSHAKES;
        let _in_progress = HandshakeInProgress(&self.in_progress);
        let mut entry =
            if is_crowded { Some(tokio::time::timeout(max_wait, self.entry.acquire()).await.ok()?) } else { None };
        loop {
            let mut turn = None;
            if self.in_progress.load(Relaxed) > UNLIMITED_HANDSHAKES {
                turn = Some(self.turns.acquire().await);
                // Whatever else is ready runs first, and other handshakes find the turn taken.
                tokio::task::yield_now().await;
            }
            let mut turn = Some((turn, entry.take()));
            // The first poll runs the step and gives the permits back. The second comes when the handshake is woken,
            // and sends it round the loop for a new turn.
            let step = poll_fn(|context| match turn.take() {
                Some(_turn) => work.as_mut().poll(context).map(Some),
                None => Poll::Ready(None),
            });
            if let Some(done) = step.await {
                return Some(done);
            }
        }
    }
}

impl Drop for HandshakeInProgress<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::Arc;

    use tokio::sync::Barrier;
    use tokio::task::JoinSet;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const STORM: usize = 2000;

    fn storm<F: Future<Output = ()> + Send + 'static>(handshake: impl Fn() -> F) -> JoinSet<Option<()>> {
        let limiter = Arc::new(HandshakeLimiter::new(1));
        let start = |_| {
            let limiter = limiter.clone();
            let work = handshake();
            async move { limiter.run(DAY, pin!(work)).await }
        };
        (0..STORM).map(start).collect()
    }

    #[tokio::test]
    async fn other_work_overtakes_a_storm() {
        static STEPS: AtomicUsize = AtomicUsize::new(0);
        let storm = storm(async || {
            for _ in 0..3 {
                STEPS.fetch_add(1, Relaxed);
                tokio::task::yield_now().await;
            }
        });
        let before_it = tokio::spawn(async { STEPS.load(Relaxed) }).await.unwrap();
        assert!(before_it < STORM / 10, "{before_it} steps came first");
        storm.join_all().await;
        assert_eq!(STEPS.load(Relaxed), 3 * STORM);
    }

    #[tokio::test]
    async fn waiting_for_a_peer_holds_no_turn() {
        // No peer answers until every handshake is waiting for its own.
        let peers = Arc::new(Barrier::new(STORM));
        let storm = storm(|| {
            let peers = peers.clone();
            async move { _ = peers.wait().await }
        });
        let done = tokio::time::timeout(Duration::from_secs(60), storm.join_all()).await.unwrap();
        assert_eq!(done, [Some(()); STORM]);
    }

    #[tokio::test]
    async fn a_newcomer_that_gets_no_turn_is_shed() {
        let limiter = HandshakeLimiter::new(0);
        assert_eq!(limiter.run(Duration::ZERO, pin!(async {})).await, Some(()));
        limiter.in_progress.store(UNLIMITED_HANDSHAKES, Relaxed);
        assert_eq!(limiter.run(Duration::ZERO, pin!(async {})).await, None);
    }
}
