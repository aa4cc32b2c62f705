//! The task that serves one parent.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{CpuActivity, DialError, EYRIE_INSTANCE};
use eyrie_host::now;
use eyrie_store::AdRecord;
use eyrie_wire::{Command, OutgoingMessage, Stream, WireError};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::backlog::{Id, Item};
use super::delta::Encoder;
use super::{Uplink, item};
use crate::{Collector, commands};

/// Bounds both a parent's wait for its catch-up and, with no connection to watch, the time to notice a restart.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// Keeps a parent that refuses everything from being dialled without rest.
const AFTER_HANG_UP: Duration = Duration::from_millis(10);
const WRITE_SIZE: usize = 128 << 10;
/// The most items that the backlog is given while updates wait for its lock.
const CHUNK: usize = 1024;

struct Courier {
    collector: Arc<Collector>,
    uplink: Arc<Uplink>,
    /// The connection that the present batch went by.
    stream: Option<Stream>,
    /// What an Eyrie parent has been told by that connection.
    encoder: Option<Encoder>,
    /// Changes when the parent restarts. `None` while it is away.
    instance: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
}

pub(super) async fn serve(collector: Arc<Collector>, uplink: Arc<Uplink>) {
    let mut courier = Courier { collector, uplink: uplink.clone(), stream: None, encoder: None, instance: None };
    tokio::select! {
        () = courier.run() => {}
        () = uplink.dismissed.notified() => {}
    }
}

impl Courier {
    async fn run(&mut self) {
        self.await_parent().await;
        loop {
            let Err(why) = self.step().await else { continue };
            (self.stream, self.encoder) = (None, None);
            self.uplink.is_busy.send_replace(false);
            debug!("forwarding to {} was interrupted: {why}", self.uplink.address);
            sleep(AFTER_HANG_UP).await;
            if !why.may_be_refusal() {
                self.lose_parent(&why);
            }
            // If the parent was away, the batch is void and this finds nothing.
            self.await_parent().await;
            let refused = self.uplink.backlog.lock().fail();
            if let Some((_, key)) = refused {
                let parent = &self.uplink.address;
                warn!("{parent} refuses the ad of {key:?} ({why}); see its log, ALLOW_* and COLLECTOR_REQUIREMENTS");
            }
        }
    }

    /// Does the next thing that there is to do, or waits for one.
    async fn step(&mut self) -> Result<(), Broken> {
        if self.uplink.backlog.lock().begin_catch_up() {
            let uplink = self.uplink.clone();
            let list = move |collector: &Collector| {
                for ids in collector.forwarded_ads().chunks(CHUNK) {
                    uplink.backlog.lock().catch_up(ids.iter().cloned());
                }
            };
            self.collector.off_thread(CpuActivity::Forwarding, list).await;
        }
        self.uplink.is_busy.send_replace(true);
        let is_eyrie = self.instance.as_ref().is_some_and(|instance| instance.starts_with(EYRIE_INSTANCE.as_bytes()));
        let is_thin = is_eyrie && self.collector.settings().forward.sends_changes;
        if self.stream.is_some() && is_thin != self.encoder.is_some() {
            (self.stream, self.encoder) = (None, None);
            self.uplink.backlog.lock().start_over();
            return Ok(());
        }
        if if is_thin { self.send_changes().await? } else { self.send_some().await? } {
            tokio::task::yield_now().await;
            return Ok(());
        }
        if self.uplink.backlog.lock().needs_confirming() {
            return self.confirm().await;
        }
        self.uplink.is_busy.send_replace(false);
        match &mut self.stream {
            Some(stream) => tokio::select! {
                biased;
                // A collector never speaks first, so anything from it means that it has gone.
                ended = stream.readable() => return Err(ended.err().unwrap_or(WireError::Closed).into()),
                () = self.uplink.woken.notified() => {}
            },
            None if timeout(MAX_PAUSE, self.uplink.woken.notified()).await.is_ok() => {}
            None => self.await_parent().await,
        }
        Ok(())
    }

    /// False if the backlog had nothing to give.
    async fn send_some(&mut self) -> Result<bool, Broken> {
        let mut messages = Vec::new();
        let mut size = 0;
        let mut taken = 0;
        while size < WRITE_SIZE && taken < CHUNK {
            let Some(item) = self.uplink.backlog.lock().next() else { break };
            taken += 1;
            if let Some(message) = self.message(item).await? {
                size += message.pending();
                messages.push(message);
            }
        }
        if let Some(stream) = &mut self.stream {
            stream.send_all(&mut messages).await?;
        }
        Ok(taken > 0)
    }

    /// As [`Courier::send_some`], but it waits until the parent has taken them.
    async fn send_changes(&mut self) -> Result<bool, Broken> {
        let Some(first) = self.uplink.backlog.lock().next() else { return Ok(false) };
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.dial(Command::EYRIE_FORWARD).await?,
        };
        let mut encoder = self.encoder.take().unwrap_or_else(Encoder::new);
        let uplink = self.uplink.clone();
        let encode = move |collector: &Collector| {
            let settings = collector.settings();
            let mut next = Some(first);
            while let Some((id, invalidation)) = next {
                let [update, invalidate] = commands::to_change(&id.0);
                if let Some(query) = invalidation {
                    encoder.invalidate(invalidate, &id, query);
                } else if let Some(record) = present(collector, &id) {
                    encoder.update(update, id, item::parts(&record, &settings.forward, &collector.mark, now()));
                }
                next = if encoder.is_full() { None } else { uplink.backlog.lock().next() };
            }
            encoder.prune(|id| present(collector, id).is_some());
            encoder.finish().ok().map(|batch| (encoder, batch))
        };
        let (encoder, (batch, secrets)) =
            self.collector.off_thread(CpuActivity::Forwarding, encode).await.flatten().ok_or(WireError::Closed)?;
        stream.send(stream.message().blob(&batch).secret(&secrets)).await?;
        if let refused @ 1.. = stream.receive().await?.int()? {
            warn!("{} refuses {refused} ads; its log says why", self.uplink.address);
        }
        self.uplink.backlog.lock().confirm();
        (self.stream, self.encoder) = (Some(stream), Some(encoder));
        Ok(true)
    }

    async fn message(&mut self, (id, invalidation): Item) -> Result<Option<OutgoingMessage>, Broken> {
        let [update, invalidate] = commands::to_change(&id.0);
        if let Some(query) = invalidation {
            let mut message = self.begin(invalidate).await?;
            message.ad(&query);
            return Ok(Some(message));
        }
        let Some(record) = present(&self.collector, &id) else { return Ok(None) };
        let mut message = self.begin(update).await?;
        let settings = self.collector.settings();
        item::write_update(&mut message, &record, &settings.forward, &self.collector.mark, now());
        Ok(Some(message))
    }

    /// A connection's first command goes with the handshake, and each later one with its payload.
    async fn begin(&mut self, command: Command) -> Result<OutgoingMessage, Broken> {
        if let Some(stream) = &self.stream {
            let mut message = stream.message();
            message.command(command);
            return Ok(message);
        }
        let stream = self.dial(command).await?;
        Ok(self.stream.insert(stream).message())
    }

    /// The answer comes only after all that went before the question has been taken. It ends the connection.
    async fn confirm(&mut self) -> Result<(), Broken> {
        let mut instance = None;
        if let Some(mut stream) = self.stream.take() {
            stream.send(stream.message().command(Command::DC_QUERY_INSTANCE)).await?;
            instance = Some(read_instance(stream).await?);
        }
        self.uplink.backlog.lock().confirm();
        instance.into_iter().for_each(|instance| self.meet(instance));
        Ok(())
    }

    async fn await_parent(&mut self) {
        let mut pause = MIN_PAUSE;
        loop {
            match async { read_instance(self.dial(Command::DC_QUERY_INSTANCE).await?).await }.await {
                Ok(instance) => return self.meet(instance),
                Err(why) if pause == MIN_PAUSE => self.lose_parent(&why),
                Err(_) => {}
            }
            sleep(pause).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    fn meet(&mut self, instance: Vec<u8>) {
        if self.instance.as_ref() != Some(&instance) {
            info!("forwarding all ads to {}", self.uplink.address);
            self.uplink.backlog.lock().start_over();
            self.instance = Some(instance);
        }
    }

    fn lose_parent(&mut self, why: &Broken) {
        warn!("CONDOR_VIEW_HOST {} is out of reach, and will get every ad on its return: {why}", self.uplink.address);
        self.uplink.backlog.lock().start_over();
        self.instance = None;
    }

    async fn dial(&mut self, command: Command) -> Result<Stream, DialError> {
        self.collector.daemon.dial(&self.uplink.address, command, None).await
    }
}

impl Broken {
    fn may_be_refusal(&self) -> bool {
        match self {
            Self::Dial(error) => matches!(error, DialError::Failed { .. }),
            Self::Wire(error) => !matches!(error, WireError::TimedOut(_)),
        }
    }
}

/// `None` for an ad that has expired meanwhile, or is absent. The parent will let it expire too.
fn present(collector: &Collector, (kind, key): &Id) -> Option<Arc<AdRecord>> {
    collector.get(kind, key).filter(|record| record.ad.boolean("Absent") != Some(true))
}

async fn read_instance(mut stream: Stream) -> Result<Vec<u8>, Broken> {
    Ok(stream.receive().await?.bytes(16)?.to_vec())
}
