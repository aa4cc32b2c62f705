//! The task that forwards to one parent.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{CpuActivity, DialError, EYRIE_INSTANCE};
use eyrie_host::now;
use eyrie_store::AdRecord;
use eyrie_wire::{Command, OutgoingMessage, Stream, WireError};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use crate::Collector;
use crate::commands::KindCommands;
use crate::forward::backlog::{AdId, BacklogItem};
use crate::forward::delta::DeltaEncoder;
use crate::forward::item;
use crate::forward::link::ParentLink;

/// The longest pause between attempts to reach a parent. Without a connection to watch, the parent is also asked this
/// often whether it has restarted.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// Keeps a parent that refuses everything from being dialled without rest.
const PAUSE_AFTER_HANG_UP: Duration = Duration::from_millis(10);
const WRITE_SIZE: usize = 128 << 10;
/// The most items that are moved under one hold of the backlog's lock, for which updates wait.
const CHUNK: usize = 1024;

struct ForwardTask {
    collector: Arc<Collector>,
    link: Arc<ParentLink>,
    /// The connection that the present batch went by.
    stream: Option<Stream>,
    /// What an Eyrie parent has been told by that connection.
    encoder: Option<DeltaEncoder>,
    /// The parent's answer to `DC_QUERY_INSTANCE`, which changes when it restarts. `None` while it is away.
    instance: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
enum ForwardError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
}

pub(super) async fn serve(collector: Arc<Collector>, link: Arc<ParentLink>) {
    let mut task = ForwardTask { collector, link: link.clone(), stream: None, encoder: None, instance: None };
    tokio::select! {
        () = task.run() => {}
        () = link.dismissed.notified() => {}
    }
}

impl ForwardTask {
    async fn run(&mut self) {
        // Nothing is sent until the parent has answered.
        self.await_parent().await;
        loop {
            let Err(why) = self.step().await else { continue };
            self.stream = None;
            self.encoder = None;
            self.link.is_busy.send_replace(false);
            debug!("forwarding to {} was interrupted: {why}", self.link.address);
            sleep(PAUSE_AFTER_HANG_UP).await;
            if !why.may_be_refusal() {
                self.lose_parent(&why);
            }
            // If the parent was away or has restarted, the batch was taken back, and `fail` finds nothing.
            self.await_parent().await;
            let refused = self.link.backlog.lock().fail();
            if let Some((_, key)) = refused {
                let parent = &self.link.address;
                warn!("{parent} refuses the ad of {key:?} ({why}); see its log, ALLOW_* and COLLECTOR_REQUIREMENTS");
            }
        }
    }

    /// Does the next thing that there is to do, or waits for one.
    async fn step(&mut self) -> Result<(), ForwardError> {
        if self.link.backlog.lock().begin_catch_up() {
            let link = self.link.clone();
            let list = move |collector: &Collector| {
                for ids in collector.forwarded_ads().chunks(CHUNK) {
                    link.backlog.lock().catch_up(ids.iter().cloned());
                }
            };
            self.collector.off_thread(CpuActivity::Forwarding, list).await;
        }
        self.link.is_busy.send_replace(true);
        let is_eyrie = self.instance.as_ref().is_some_and(|instance| instance.starts_with(EYRIE_INSTANCE.as_bytes()));
        let sends_deltas = is_eyrie && self.collector.settings().forward.sends_changes;
        if self.stream.is_some() && sends_deltas != self.encoder.is_some() {
            self.stream = None;
            self.encoder = None;
            self.link.backlog.lock().start_over();
            return Ok(());
        }
        let has_sent = if sends_deltas { self.send_changes().await? } else { self.send_whole_ads().await? };
        if has_sent {
            tokio::task::yield_now().await;
            return Ok(());
        }
        if self.link.backlog.lock().needs_confirming() {
            return self.confirm().await;
        }
        self.link.is_busy.send_replace(false);
        match &mut self.stream {
            Some(stream) => tokio::select! {
                biased;
                // A collector never speaks first, so anything from it means that it has gone.
                ended = stream.readable() => return Err(ended.err().unwrap_or(WireError::Closed).into()),
                () = self.link.woken.notified() => {}
            },
            None if timeout(MAX_PAUSE, self.link.woken.notified()).await.is_ok() => {}
            None => self.await_parent().await,
        }
        Ok(())
    }

    /// Sends whole ads, by HTCondor's commands. False if the backlog had nothing to give.
    async fn send_whole_ads(&mut self) -> Result<bool, ForwardError> {
        let mut messages = Vec::new();
        let mut size = 0;
        let mut taken = 0;
        while size < WRITE_SIZE && taken < CHUNK {
            let Some(item) = self.link.backlog.lock().next() else { break };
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

    /// Sends a batch of differences to an Eyrie parent, and waits until it has taken them. False if the backlog had
    /// nothing to give.
    async fn send_changes(&mut self) -> Result<bool, ForwardError> {
        let Some(first) = self.link.backlog.lock().next() else { return Ok(false) };
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.dial(Command::EYRIE_FORWARD).await?,
        };
        let mut encoder = self.encoder.take().unwrap_or_else(DeltaEncoder::new);
        let link = self.link.clone();
        let encode = move |collector: &Collector| {
            let settings = collector.settings();
            let mut next = Some(first);
            while let Some((id, invalidation)) = next {
                let &KindCommands { update, invalidate, .. } = KindCommands::of(&id.0);
                if let Some(query) = invalidation {
                    encoder.invalidate(invalidate, &id, query);
                } else if let Some(record) = forwardable(collector, &id) {
                    encoder.update(update, id, item::parts(&record, &settings.forward, &collector.mark, now()));
                }
                next = if encoder.is_full() { None } else { link.backlog.lock().next() };
            }
            encoder.prune(|id| forwardable(collector, id).is_some());
            encoder.finish().ok().map(|batch| (encoder, batch))
        };
        let (encoder, (batch, secrets)) =
            self.collector.off_thread(CpuActivity::Forwarding, encode).await.flatten().ok_or(WireError::Closed)?;
        stream.send(stream.message().blob(&batch).secret(&secrets)).await?;
        if let refused @ 1.. = stream.receive().await?.int()? {
            warn!("{} refuses {refused} ads; its log says why", self.link.address);
        }
        self.link.backlog.lock().confirm();
        self.stream = Some(stream);
        self.encoder = Some(encoder);
        Ok(true)
    }

    /// The message for one item. `None` if its ad has gone meanwhile.
    async fn message(&mut self, (id, invalidation): BacklogItem) -> Result<Option<OutgoingMessage>, ForwardError> {
        let &KindCommands { update, invalidate, .. } = KindCommands::of(&id.0);
        if let Some(query) = invalidation {
            let mut message = self.begin(invalidate).await?;
            message.ad(&query);
            return Ok(Some(message));
        }
        let Some(record) = forwardable(&self.collector, &id) else { return Ok(None) };
        let mut message = self.begin(update).await?;
        let settings = self.collector.settings();
        item::write_update(&mut message, &record, &settings.forward, &self.collector.mark, now());
        Ok(Some(message))
    }

    /// Begins a message. A connection's first command goes with the handshake, and each later one with its payload.
    async fn begin(&mut self, command: Command) -> Result<OutgoingMessage, ForwardError> {
        if let Some(stream) = &self.stream {
            let mut message = stream.message();
            message.command(command);
            return Ok(message);
        }
        let stream = self.dial(command).await?;
        Ok(self.stream.insert(stream).message())
    }

    /// Asks for the parent's instance id, which it sends only after it has taken all that went before. That ends the
    /// connection.
    async fn confirm(&mut self) -> Result<(), ForwardError> {
        let mut instance = None;
        if let Some(mut stream) = self.stream.take() {
            stream.send(stream.message().command(Command::DC_QUERY_INSTANCE)).await?;
            instance = Some(read_instance(stream).await?);
        }
        self.link.backlog.lock().confirm();
        if let Some(instance) = instance {
            self.note_instance(instance);
        }
        Ok(())
    }

    /// Dials the parent until it answers.
    async fn await_parent(&mut self) {
        let mut pause = MIN_PAUSE;
        loop {
            match async { read_instance(self.dial(Command::DC_QUERY_INSTANCE).await?).await }.await {
                Ok(instance) => return self.note_instance(instance),
                Err(why) if pause == MIN_PAUSE => self.lose_parent(&why),
                Err(_) => {}
            }
            sleep(pause).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    /// Notes the parent's instance id. A parent with a new one has lost its ads, and gets them all again.
    fn note_instance(&mut self, instance: Vec<u8>) {
        if self.instance.as_ref() != Some(&instance) {
            info!("forwarding all ads to {}", self.link.address);
            self.link.backlog.lock().start_over();
            self.instance = Some(instance);
        }
    }

    fn lose_parent(&mut self, why: &ForwardError) {
        warn!("CONDOR_VIEW_HOST {} is out of reach, and will get every ad on its return: {why}", self.link.address);
        self.link.backlog.lock().start_over();
        self.instance = None;
    }

    async fn dial(&mut self, command: Command) -> Result<Stream, DialError> {
        self.collector.daemon.dial(&self.link.address, command, None).await
    }
}

impl ForwardError {
    /// Whether the parent may be alive, and have hung up on an ad.
    fn may_be_refusal(&self) -> bool {
        match self {
            Self::Dial(error) => matches!(error, DialError::Failed { .. }),
            Self::Wire(error) => !matches!(error, WireError::TimedOut(_)),
        }
    }
}

/// The ad to forward. `None` if it has expired meanwhile or is absent, in which case the parent lets it expire too.
fn forwardable(collector: &Collector, (kind, key): &AdId) -> Option<Arc<AdRecord>> {
    collector.get(kind, key).filter(|record| record.ad.boolean("Absent") != Some(true))
}

async fn read_instance(mut stream: Stream) -> Result<Vec<u8>, ForwardError> {
    Ok(stream.receive().await?.bytes(16)?.to_vec())
}
