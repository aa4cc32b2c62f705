//! The queue of a daemon's ads for one collector, and the task that sends them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Name, Secrets};
use eyrie_host::Instant;
use eyrie_host::hash::SipHashMap;
use eyrie_wire::{Address, Command, OutgoingMessage, Stream};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tracing::warn;

use crate::client::{DaemonClient, DialError};

/// The most ads that wait for one collector. Past that, the oldest are dropped.
const MAX_QUEUED: usize = 100_000;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// A collector that takes nothing for this long is probably out of reach.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// Sends ads to one collector. They wait in it until they can be sent, or until it is dropped.
pub struct CollectorUpdater {
    address: Address,
    pub(crate) protocol: UpdateProtocol,
    queue: watch::Sender<UpdateQueue>,
    sender: AbortHandle,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UpdateProtocol {
    Tcp,
    /// TCP is still used if the session has no cipher that works over UDP.
    Udp,
}

#[derive(Clone)]
struct QueuedUpdate {
    command: Command,
    ad: Ad,
    secrets: Secrets,
}

/// Keeps only the latest update of each command and name.
#[derive(Default)]
struct UpdateQueue {
    /// By serial number, which is the order of arrival.
    updates: BTreeMap<u64, QueuedUpdate>,
    serial_by_key: SipHashMap<(Command, String), u64>,
    last_serial: u64,
    failing_since: Option<Instant>,
    /// Since when the first update has been first.
    waiting_since: Option<Instant>,
}

/// The task that empties one queue.
struct UpdateSender {
    client: Arc<DaemonClient>,
    address: Address,
    protocol: UpdateProtocol,
    queue: watch::Sender<UpdateQueue>,
    hang_ups: Arc<Notify>,
    /// A TCP connection stays open from one update to the next.
    connection: Option<Stream>,
}

impl CollectorUpdater {
    /// `hang_ups` is notified whenever the collector may have lost the ads that it had.
    pub(crate) fn start(
        client: &Arc<DaemonClient>,
        address: &Address,
        protocol: UpdateProtocol,
        hang_ups: Arc<Notify>,
    ) -> Self {
        let queue = watch::Sender::new(UpdateQueue::default());
        let sender = UpdateSender {
            client: client.clone(),
            address: address.clone(),
            protocol,
            queue: queue.clone(),
            hang_ups,
            connection: None,
        };
        Self { address: address.clone(), protocol, queue, sender: tokio::spawn(sender.run()).abort_handle() }
    }

    /// Queues an update or an invalidation. It never waits.
    pub fn post(&self, command: Command, ad: Ad, secrets: Secrets) {
        self.queue.send_modify(|queue| queue.push(QueuedUpdate { command, ad, secrets }));
    }

    /// Whether the collector refuses the ads, or does not answer.
    pub fn is_stuck(&self) -> bool {
        let queue = self.queue.borrow();
        queue.failing_since.is_some() || queue.waiting_since.is_some_and(|since| since.elapsed() >= STUCK_AFTER)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn failing_for(&self) -> Duration {
        self.queue.borrow().failing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn flushed(&self) -> impl Future<Output = ()> + use<> {
        self.until(|queue| queue.updates.is_empty())
    }

    pub(crate) fn flushed_or_failing(&self) -> impl Future<Output = ()> + use<> {
        self.until(|queue| queue.updates.is_empty() || queue.failing_since.is_some())
    }

    fn until(&self, holds: fn(&UpdateQueue) -> bool) -> impl Future<Output = ()> + use<> {
        let mut queue = self.queue.subscribe();
        async move {
            // An error means that the updater has been dropped, so that there is nothing left to wait for.
            let _ = queue.wait_for(holds).await;
        }
    }
}

impl Drop for CollectorUpdater {
    fn drop(&mut self) {
        self.sender.abort();
    }
}

impl UpdateSender {
    async fn run(mut self) {
        let mut changes = self.queue.subscribe();
        let mut retry_delay = Duration::ZERO;
        loop {
            let first = changes.borrow_and_update().first();
            let Some((serial, update)) = first else {
                self.wait_for_change(&mut changes).await;
                continue;
            };
            match self.send(&update).await {
                Ok(()) => {
                    self.queue.send_modify(|queue| queue.note_sent(serial));
                    // A collector that was out of reach may have restarted meanwhile.
                    if !retry_delay.is_zero() {
                        self.hang_ups.notify_one();
                    }
                    retry_delay = Duration::ZERO;
                }
                Err(why) => {
                    warn!("{} will be tried again: {why}", update.command);
                    self.queue.send_modify(UpdateQueue::note_failure);
                    retry_delay = (retry_delay * 2).clamp(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
                    tokio::time::sleep(retry_delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                }
            }
        }
    }

    /// Meanwhile it watches the connection. A collector never speaks first, so anything from it means that it has gone.
    async fn wait_for_change(&mut self, changes: &mut watch::Receiver<UpdateQueue>) {
        let hung_up = async { Some(self.connection.as_mut()?.readable().await) };
        tokio::select! {
            _ = changes.changed() => {}
            Some(_) = hung_up => {
                self.connection = None;
                self.hang_ups.notify_one();
            }
        }
    }

    async fn send(&mut self, update: &QueuedUpdate) -> Result<(), DialError> {
        let write = |message: &mut OutgoingMessage| update.write(message);
        if self.protocol == UpdateProtocol::Udp
            && self.client.send_datagram(&self.address, update.command, write).await?
        {
            return Ok(());
        }
        // On a new connection the handshake carries the command.
        let needs_command = self.connection.is_some();
        let mut stream = match self.connection.take() {
            Some(stream) => stream,
            None => self.client.dial(&self.address, update.command, None).await?,
        };
        let mut message = stream.message();
        if needs_command {
            message.command(update.command);
        }
        update.write(&mut message);
        stream.send(&mut message).await.map_err(|cause| DialError::failed(&self.address, cause))?;
        self.connection = Some(stream);
        Ok(())
    }
}

impl QueuedUpdate {
    /// A slot's claim ids go in a private ad of their own, which a collector shows only to negotiators.
    fn write(&self, message: &mut OutgoingMessage) {
        let is_claim_id = |name: &Name| self.command == Command::UPDATE_STARTD_AD && !name.as_str().starts_with('_');
        message.ad_with_secrets(&self.ad, &self.secrets.filtered(|name| !is_claim_id(name)));
        let claim_ids = self.secrets.filtered(is_claim_id);
        if claim_ids.is_empty() {
            return;
        }
        let mut private_ad = Ad::builder();
        for name in ["MyType", "Name", "MyAddress", "NumDynamicSlots"] {
            if let Some(attribute) = self.ad.attribute(name) {
                private_ad.copy(name, attribute);
            }
        }
        message.ad_with_secrets(&private_ad.build(), &claim_ids);
    }

    fn key(&self) -> (Command, String) {
        (self.command, self.ad.string("Name").unwrap_or_default().into())
    }
}

impl UpdateQueue {
    fn push(&mut self, update: QueuedUpdate) {
        self.last_serial += 1;
        self.waiting_since.get_or_insert_with(Instant::now);
        if let Some(outdated) = self.serial_by_key.insert(update.key(), self.last_serial) {
            self.updates.remove(&outdated);
        }
        self.updates.insert(self.last_serial, update);
        if self.updates.len() > MAX_QUEUED
            && let Some((_, oldest)) = self.updates.pop_first()
        {
            self.serial_by_key.remove(&oldest.key());
        }
    }

    fn first(&self) -> Option<(u64, QueuedUpdate)> {
        self.updates.first_key_value().map(|(&serial, update)| (serial, update.clone()))
    }

    /// The update may have been replaced by a later one while it was being sent.
    fn note_sent(&mut self, serial: u64) {
        if let Some(update) = self.updates.remove(&serial) {
            self.serial_by_key.remove(&update.key());
        }
        self.failing_since = None;
        self.waiting_since = (!self.updates.is_empty()).then(Instant::now);
    }

    fn note_failure(&mut self) {
        self.failing_since.get_or_insert_with(Instant::now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(name: usize, version: i64) -> QueuedUpdate {
        let ad = Ad::builder().set("Name", name.to_string()).set("Version", version).build();
        QueuedUpdate { command: Command::UPDATE_SUBMITTOR_AD, ad, secrets: Secrets::default() }
    }

    #[test]
    fn only_the_latest_of_each_ad_waits_for_a_dead_collector_and_the_oldest_go_past_the_limit() {
        let mut queue = UpdateQueue::default();
        for version in 0..100 {
            queue.push(update(0, version));
            queue.push(update(1, version));
        }
        assert_eq!(Vec::from_iter(queue.updates.values().map(|update| update.ad.int("Version"))), [Some(99); 2]);

        for name in 2..=MAX_QUEUED {
            queue.push(update(name, 0));
        }
        assert_eq!([queue.updates.len(), queue.serial_by_key.len()], [MAX_QUEUED; 2]);
        assert_eq!(queue.first().unwrap().1.key().1, "1");
    }
}
