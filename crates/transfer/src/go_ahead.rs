//! The exchange after the first item's name, in which each end waits for its turn at its disk. The receiver goes first.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_wire::WireError;

use crate::framing::TransferStream;
use crate::limits::{DISK_TIMEOUT, PLUGIN_TIMEOUT};
use crate::outcome::TransferError;
use crate::rate_limit::{LinkUse, RateLimitedLink};
use crate::report;
use crate::transfer_queue::{LentTurn, QueueDirection, QueuePlace, TransferQueue};

/// The `Result` that asks the peer to wait on.
const PENDING: i64 = 0;
/// The go-ahead for this item and all that follow. Any other positive answer is for one item.
const ALWAYS: i64 = 2;
/// The seconds within which we ask for a sign of life. Stock allows no fewer.
const ALIVE_INTERVAL: i64 = 300;

/// How far a transfer has come. Each is told at most once, and `Started` always before success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferProgress {
    Queued,
    Started,
}

/// One end's state in the exchange, and its place in the transfer queue.
pub(crate) struct GoAhead<'a> {
    queue: Option<(&'a TransferQueue, &'a str)>,
    progress: Option<&'a mut (dyn FnMut(TransferProgress) + Send)>,
    queue_place: Option<QueuePlace<'a>>,
    has_sent: bool,
    has_received: bool,
    has_started: bool,
    /// The most bytes that the peer will receive.
    pub(crate) peer_limit: Option<u64>,
    pub(crate) link_use: Option<LinkUse<'a>>,
}

impl<'a> GoAhead<'a> {
    pub(crate) fn new(
        queue: &'a TransferQueue,
        user: &'a str,
        link: Option<&'a RateLimitedLink>,
        progress: &'a mut (dyn FnMut(TransferProgress) + Send),
    ) -> Self {
        Self {
            queue: Some((queue, user)),
            progress: Some(progress),
            link_use: link.map(RateLimitedLink::start_transfer),
            ..Self::without_queue()
        }
    }

    /// For a worker's end, which never waits for a turn.
    pub(crate) fn without_queue() -> Self {
        Self {
            queue: None,
            progress: None,
            queue_place: None,
            has_sent: false,
            has_received: false,
            has_started: false,
            peer_limit: None,
            link_use: None,
        }
    }

    pub(crate) async fn exchange_as_sender(
        &mut self,
        stream: &mut TransferStream<'_>,
        bytes: u64,
    ) -> Result<(), TransferError> {
        self.receive(stream).await?;
        self.send(stream, QueueDirection::Upload, bytes, None).await?;
        self.start();
        Ok(())
    }

    pub(crate) async fn exchange_as_receiver(
        &mut self,
        stream: &mut TransferStream<'_>,
        bytes: u64,
        limit: Option<u64>,
    ) -> Result<(), TransferError> {
        self.send(stream, QueueDirection::Download, bytes, limit).await?;
        self.receive(stream).await?;
        self.start();
        Ok(())
    }

    pub(crate) fn start(&mut self) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.report_progress(TransferProgress::Started);
        }
    }

    /// Lets the next transfer have the disk.
    pub(crate) fn leave_queue(&mut self) {
        self.queue_place = None;
    }

    /// Lets the next transfer have the disk for a while. The turn is only lent, since a peer cannot be asked to wait a second time.
    pub(crate) fn lend_turn(&mut self) -> Option<LentTurn<'_>> {
        self.queue_place.as_mut().map(QueuePlace::lend)
    }

    /// Lends the turn if `work` takes long: a disk that hangs must not keep the turn from other users, whose disks may be well.
    pub(crate) async fn wait_for_disk<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if self.queue_place.is_some()
            && let Ok(done) = tokio::time::timeout(DISK_TIMEOUT, &mut work).await
        {
            return done;
        }
        let _lent = self.lend_turn();
        work.await
    }

    async fn send(
        &mut self,
        stream: &mut TransferStream<'_>,
        direction: QueueDirection,
        bytes: u64,
        limit: Option<u64>,
    ) -> Result<(), WireError> {
        if std::mem::replace(&mut self.has_sent, true) {
            return Ok(());
        }
        let pause = Duration::from_secs((stream.int().await? / 2).clamp(1, ALIVE_INTERVAL / 2) as u64);
        let answer = |result: i64| {
            let mut ad = Ad::builder();
            if let Some(limit) = limit {
                ad.set("MaxTransferBytes", limit as i64);
            }
            ad.set("Result", result).build()
        };
        if let Some(mut place) = self.queue.and_then(|(queue, user)| queue.join(direction, user, bytes)) {
            if place.must_wait() {
                self.report_progress(TransferProgress::Queued);
            }
            while place.must_wait() {
                stream.put(|message| message.ad(&answer(PENDING)))?;
                stream.flush().await?;
                tokio::select! {
                    () = place.wait_for_turn() => {}
                    () = tokio::time::sleep(pause) => {}
                    error = stream.hung_up() => return Err(error),
                }
            }
            self.queue_place = Some(place);
        }
        stream.put(|message| message.ad(&answer(ALWAYS)))
    }

    async fn receive(&mut self, stream: &mut TransferStream<'_>) -> Result<(), TransferError> {
        if self.has_received {
            return Ok(());
        }
        stream.put_int(ALIVE_INTERVAL)?;
        let deadline = Instant::now() + PLUGIN_TIMEOUT;
        while Instant::now() < deadline {
            let ad = stream.ad().await?;
            if let Some(limit) = ad.int("MaxTransferBytes") {
                self.peer_limit = limit.try_into().ok();
            }
            match ad.int("Result").ok_or(WireError::Missing("the Result of a go-ahead"))? {
                PENDING => {}
                ..PENDING => return Err(report::peer_error(&ad, ad.boolean("TryAgain").unwrap_or(true))),
                result => {
                    self.has_received = result == ALWAYS;
                    return Ok(());
                }
            }
        }
        Err(WireError::TimedOut(PLUGIN_TIMEOUT.as_secs()).into())
    }

    fn report_progress(&mut self, progress: TransferProgress) {
        if let Some(listener) = &mut self.progress {
            listener(progress);
        }
    }
}
