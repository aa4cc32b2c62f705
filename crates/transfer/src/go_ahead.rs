//! The exchange after the first item's name, in which each end waits for its turn at its disk. The receiver goes first.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_wire::WireError;

use crate::limits::{DISK_TIMEOUT, LONG_PATIENCE};
use crate::line::Line;
use crate::link::{Crossing, RateLimitedLink};
use crate::outcome::Fault;
use crate::queue::{Direction, Lent, Ticket, TransferQueue};
use crate::report;

const PENDING: i64 = 0;
/// For this item and all that follow. Any other positive answer is for one item.
const ALWAYS: i64 = 2;
/// The seconds within which we ask for a sign of life. Stock allows no fewer.
const ALIVE_INTERVAL: i64 = 300;

/// How far a transfer has come. Each is told at most once, and `Started` always before success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferProgress {
    Queued,
    Started,
}

pub(crate) struct Gate<'a> {
    queue: Option<(&'a TransferQueue, &'a str)>,
    progress: Option<&'a mut (dyn FnMut(TransferProgress) + Send)>,
    ticket: Option<Ticket<'a>>,
    given: bool,
    got: bool,
    started: bool,
    /// The most bytes that the peer will receive.
    pub(crate) peer_limit: Option<u64>,
    pub(crate) crossing: Option<Crossing<'a>>,
}

impl<'a> Gate<'a> {
    pub(crate) fn new(
        queue: &'a TransferQueue,
        user: &'a str,
        link: Option<&'a RateLimitedLink>,
        progress: &'a mut (dyn FnMut(TransferProgress) + Send),
    ) -> Self {
        Self {
            queue: Some((queue, user)),
            progress: Some(progress),
            crossing: link.map(RateLimitedLink::cross),
            ..Self::open()
        }
    }

    /// For an end that has no queue.
    pub(crate) fn open() -> Self {
        Self {
            queue: None,
            progress: None,
            ticket: None,
            given: false,
            got: false,
            started: false,
            peer_limit: None,
            crossing: None,
        }
    }

    pub(crate) async fn pass_as_sender(&mut self, line: &mut Line<'_>, bytes: u64) -> Result<(), Fault> {
        self.get(line).await?;
        self.give(line, Direction::Upload, bytes, None).await?;
        self.start();
        Ok(())
    }

    pub(crate) async fn pass_as_receiver(
        &mut self,
        line: &mut Line<'_>,
        bytes: u64,
        limit: Option<u64>,
    ) -> Result<(), Fault> {
        self.give(line, Direction::Download, bytes, limit).await?;
        self.get(line).await?;
        self.start();
        Ok(())
    }

    pub(crate) fn start(&mut self) {
        if !std::mem::replace(&mut self.started, true) {
            self.tell(TransferProgress::Started);
        }
    }

    /// Lets the next transfer have the disk.
    pub(crate) fn leave(&mut self) {
        self.ticket = None;
    }

    /// The same for a while. A peer cannot be asked to wait a second time.
    pub(crate) fn step_aside(&mut self) -> Option<Lent<'_>> {
        self.ticket.as_mut().map(Ticket::lend)
    }

    /// A disk that hangs must not keep the turn from other users, whose disks may be well.
    pub(crate) async fn wait_for_disk<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if self.ticket.is_some()
            && let Ok(done) = tokio::time::timeout(DISK_TIMEOUT, &mut work).await
        {
            return done;
        }
        let _lent = self.step_aside();
        work.await
    }

    async fn give(
        &mut self,
        line: &mut Line<'_>,
        direction: Direction,
        bytes: u64,
        limit: Option<u64>,
    ) -> Result<(), WireError> {
        if std::mem::replace(&mut self.given, true) {
            return Ok(());
        }
        let pause = Duration::from_secs((line.int().await? / 2).clamp(1, ALIVE_INTERVAL / 2) as u64);
        let answer = |result: i64| {
            let mut ad = Ad::builder();
            if let Some(limit) = limit {
                ad.set("MaxTransferBytes", limit as i64);
            }
            ad.set("Result", result).build()
        };
        if let Some(mut ticket) = self.queue.and_then(|(queue, user)| queue.join(direction, user, bytes)) {
            if ticket.must_wait() {
                self.tell(TransferProgress::Queued);
            }
            while ticket.must_wait() {
                line.put(|message| message.ad(&answer(PENDING)))?;
                line.flush().await?;
                tokio::select! {
                    () = ticket.turn() => {}
                    () = tokio::time::sleep(pause) => {}
                    error = line.hung_up() => return Err(error),
                }
            }
            self.ticket = Some(ticket);
        }
        line.put(|message| message.ad(&answer(ALWAYS)))
    }

    async fn get(&mut self, line: &mut Line<'_>) -> Result<(), Fault> {
        if self.got {
            return Ok(());
        }
        line.put_int(ALIVE_INTERVAL)?;
        let deadline = Instant::now() + LONG_PATIENCE;
        while Instant::now() < deadline {
            let ad = line.ad().await?;
            if let Some(limit) = ad.int("MaxTransferBytes") {
                self.peer_limit = limit.try_into().ok();
            }
            match ad.int("Result").ok_or(WireError::Missing("the Result of a go-ahead"))? {
                PENDING => {}
                ..PENDING => return Err(report::peer_fault(&ad, ad.boolean("TryAgain").unwrap_or(true))),
                result => {
                    self.got = result == ALWAYS;
                    return Ok(());
                }
            }
        }
        Err(WireError::TimedOut(LONG_PATIENCE.as_secs()).into())
    }

    fn tell(&mut self, progress: TransferProgress) {
        if let Some(listener) = &mut self.progress {
            listener(progress);
        }
    }
}
