//! Bounds the queries that are answered at once. When there is no room, a client that does not read its answer gives
//! way.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_daemon::CommandError;
use eyrie_host::{HostLocal, Instant};
use eyrie_wire::WireError;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{sleep, timeout};

/// Each query in progress holds about two slices, and a snapshot.
pub(crate) const MAX_QUERIES: usize = 1000;
/// How long a query may wait for a permit.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// A reader falls behind when it takes fewer bytes a second than this.
const MIN_BYTES_PER_SECOND: f64 = 1e6;
/// A reader that is this far behind loses its permit to a query that has none.
const DISPLACEABLE: Duration = Duration::from_millis(500);
/// Each snapshot keeps old ads alive, so only this many readers may hold one while they are [`FAR_BEHIND`].
const MAX_LAGGARDS: usize = 64;
const FAR_BEHIND: Duration = Duration::from_secs(10);

const TOO_SLOW: &str =
    "it is too slow to take its answer, and so are many others; lower QUERY_TIMEOUT, or narrow ALLOW_READ";

/// The permits of all collectors of the process, for everybody but negotiators.
pub(crate) static PUBLIC: HostLocal<QueryPermits> = HostLocal::new(|| QueryPermits::new(MAX_QUERIES));
/// Negotiators have permits of their own, so that no other reader can hold up matching.
pub(crate) static NEGOTIATORS: HostLocal<QueryPermits> = HostLocal::new(|| QueryPermits::new(MAX_QUERIES));

pub(crate) struct QueryPermits {
    permits: Semaphore,
    /// The readers that are being waited for, by the time up to which each has kept pace. Removing one ends its query.
    stalled: Mutex<BTreeMap<(Instant, u64), oneshot::Sender<()>>>,
    /// Numbers the entries of `stalled`, to keep their keys apart.
    stalls: AtomicU64,
}

/// The right of one query to be answered.
pub(crate) struct QueryPermit<'a> {
    readers: &'a QueryPermits,
    _permit: SemaphorePermit<'a>,
    /// How far its reader is behind [`MIN_BYTES_PER_SECOND`].
    behind: Duration,
}

/// An entry of `stalled`, which is removed when this is dropped.
struct StalledReader<'a> {
    readers: &'a QueryPermits,
    key: (Instant, u64),
}

impl QueryPermits {
    const fn new(permits: usize) -> Self {
        Self { permits: Semaphore::const_new(permits), stalled: Mutex::new(BTreeMap::new()), stalls: AtomicU64::new(0) }
    }

    /// Waits for a permit. `None` if all stay taken by readers that keep up.
    pub(crate) async fn admit(&self) -> Option<QueryPermit<'_>> {
        let displace = async {
            loop {
                if let Some(last) =
                    self.stalled.lock().first_entry().filter(|last| last.key().0.elapsed() >= DISPLACEABLE)
                {
                    last.remove();
                }
                sleep(DISPLACEABLE / 2).await;
            }
        };
        tokio::select! {
            biased;
            permit = self.permits.acquire() => Some(QueryPermit { readers: self, _permit: permit.ok()?, behind: Duration::ZERO }),
            _ = timeout(PERMIT_TIMEOUT, displace) => None,
        }
    }
}

impl QueryPermit<'_> {
    /// Waits for the reader to take `bytes`, unless it falls so far behind that its permit goes to another query.
    pub(crate) async fn wait_for(
        &mut self,
        bytes: usize,
        sending: impl Future<Output = Result<(), WireError>>,
    ) -> Result<(), CommandError> {
        let start = Instant::now();
        let readers = self.readers;
        let behind = self.behind;
        let dismissal = async {
            let (sender, displaced) = oneshot::channel();
            let stall = StalledReader {
                readers,
                key: (start.checked_sub(behind).unwrap_or(start), readers.stalls.fetch_add(1, Relaxed)),
            };
            readers.stalled.lock().insert(stall.key, sender);
            let mut displaced = pin!(displaced);
            let mut pause = FAR_BEHIND.saturating_sub(behind);
            while timeout(pause, &mut displaced).await.is_err() && !stall.is_one_too_many() {
                pause = FAR_BEHIND / 10;
            }
        };
        tokio::select! {
            biased;
            sent = sending => sent?,
            () = dismissal => return Err(CommandError::Refused(TOO_SLOW.into())),
        }
        self.behind =
            (behind + start.elapsed()).saturating_sub(Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_SECOND));
        Ok(())
    }
}

impl StalledReader<'_> {
    fn is_one_too_many(&self) -> bool {
        let mut stalled = self.readers.stalled.lock();
        let is_crowd = stalled.keys().nth(MAX_LAGGARDS).is_some_and(|(since, _)| since.elapsed() >= FAR_BEHIND);
        is_crowd && stalled.remove(&self.key).is_some()
    }
}

impl Drop for StalledReader<'_> {
    fn drop(&mut self) {
        self.readers.stalled.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::task::JoinSet;

    use super::*;

    async fn stall(readers: &'static QueryPermits, behind: Duration) -> impl Future<Output = bool> {
        let mut reader = QueryPermit { behind, ..readers.admit().await.unwrap() };
        async move { reader.wait_for(1, pending()).await.is_err() }
    }

    #[tokio::test]
    async fn the_reader_that_is_furthest_behind_gives_its_permit_to_a_newcomer() {
        static READERS: QueryPermits = QueryPermits::new(2);
        let _slow = tokio::spawn(stall(&READERS, Duration::ZERO).await);
        let slowest = tokio::spawn(stall(&READERS, FAR_BEHIND / 2).await);
        assert!(READERS.admit().await.is_some());
        assert!(slowest.await.unwrap());
    }

    #[tokio::test]
    async fn only_so_many_readers_may_be_far_behind() {
        static READERS: QueryPermits = QueryPermits::new(MAX_QUERIES);
        let mut laggards = JoinSet::new();
        for _ in 0..MAX_QUERIES {
            laggards.spawn(stall(&READERS, FAR_BEHIND).await);
        }
        while laggards.len() > MAX_LAGGARDS {
            assert!(laggards.join_next().await.unwrap().unwrap());
        }
        assert_eq!(READERS.permits.available_permits(), MAX_QUERIES - MAX_LAGGARDS);
    }
}
