//! Sending a daemon's ads to its collectors, none of which can hold up the daemon or another collector.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Name, Secrets};
use eyrie_host::Instant;
use eyrie_host::hash::SipHashMap;
use eyrie_wire::{Address, Command, OutgoingMessage, Stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tracing::warn;

use crate::client::failed;
use crate::settings::CommonSettings;
use crate::{Daemon, DaemonClient, DialError};

/// The most ads that wait for one collector; the oldest go first.
const MAX_QUEUED: usize = 100_000;
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A collector that takes nothing for this long is probably out of reach.
const STALL: Duration = Duration::from_secs(5);
const FAREWELL: Duration = Duration::from_secs(2);
const CAPABILITY_LIFETIME: i64 = 3600;
/// The commands that send and withdraw a daemon's own ad.
const OWN: [(Command, Command); 4] = [
    (Command::UPDATE_MASTER_AD, Command::INVALIDATE_MASTER_ADS),
    (Command::UPDATE_COLLECTOR_AD, Command::INVALIDATE_COLLECTOR_ADS),
    (Command::UPDATE_NEGOTIATOR_AD, Command::INVALIDATE_NEGOTIATOR_ADS),
    (Command::UPDATE_SCHEDD_AD, Command::INVALIDATE_SCHEDD_ADS),
];

/// Takes updates and invalidations for the collector in this process.
pub type LocalCollector = Arc<dyn Fn(Command, &Ad, &Secrets) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Advertiser {
    local: Mutex<Option<LocalCollector>>,
    links: Mutex<Vec<Link>>,
    sequence: AtomicI64,
    /// The daemon's own ad, unless it has been withdrawn.
    latest: Mutex<Option<(Command, Ad)>>,
    /// When to make a new one, and the present one.
    capability: Mutex<(i64, Secrets)>,
    hang_ups: Arc<Notify>,
    has_advertised: watch::Sender<bool>,
}

/// A line to one collector. Ads wait in it until they can be sent, or it is dropped.
pub struct CollectorUpdater(Link);

struct Link {
    address: Address,
    by_udp: bool,
    queue: watch::Sender<Queue>,
    task: AbortHandle,
}

#[derive(Clone)]
struct Update {
    command: Command,
    ad: Ad,
    secrets: Secrets,
}

/// In order of arrival, with only the latest of each command and name.
#[derive(Default)]
struct Queue {
    updates: BTreeMap<u64, Update>,
    turn_of: SipHashMap<(Command, String), u64>,
    turns: u64,
    failing_since: Option<Instant>,
    /// Since when the first update has been first.
    waiting_since: Option<Instant>,
}

impl Daemon {
    /// Queues an update or an invalidation for every collector. It never waits.
    pub fn advertise(&self, command: Command, ad: Ad) {
        self.advertise_with(command, ad, Secrets::default());
    }

    /// As [`Daemon::advertise`], for an ad with private attributes.
    pub fn advertise_with(&self, command: Command, ad: Ad, secrets: Secrets) {
        let mut update = Update { command, ad, secrets };
        if OWN.iter().any(|(_, withdrawal)| *withdrawal == command) {
            *self.advertiser.latest.lock() = None;
        }
        if OWN.iter().any(|(update, _)| *update == command) {
            // Kept before the address is read, so that no change of address slips between the two.
            *self.advertiser.latest.lock() = Some((command, update.ad.clone()));
            let sequence = self.advertiser.sequence.fetch_add(1, Relaxed) + 1;
            (update.ad, update.secrets) = (
                readdressed(&update.ad, &self.address()).set("UpdateSequenceNumber", sequence).build(),
                self.capability(),
            );
        }
        if command == Command::UPDATE_STARTD_AD {
            update.secrets = update.secrets.merged(&self.capability());
        }
        let local = self.advertiser.local.lock().clone();
        local.inspect(|collector| collector(command, &update.ad, &update.secrets));
        for link in &*self.advertiser.links.lock() {
            link.queue.send_modify(|queue| queue.push(update.clone()));
        }
        if !*self.advertiser.has_advertised.borrow() {
            self.advertiser.has_advertised.send_replace(true);
        }
    }

    /// Waits until the daemon has advertised itself, and each collector has taken what was queued or has failed to.
    pub async fn first_update_sent(&self) {
        // Neither wait can fail while its sender lives, and a collector that was taken off the list needs no wait.
        let _ = self.advertiser.has_advertised.subscribe().wait_for(|has_advertised| *has_advertised).await;
        let queues = Vec::from_iter(self.advertiser.links.lock().iter().map(|link| link.queue.subscribe()));
        for mut queue in queues {
            let _ = queue.wait_for(|queue| queue.updates.is_empty() || queue.failing_since.is_some()).await;
        }
    }

    /// Waits until a collector has closed its connection, and so may have lost the daemon's ads.
    pub async fn collector_hung_up(&self) {
        self.advertiser.hang_ups.notified().await;
    }

    /// For how long no collector has taken an update, though one was waiting.
    pub fn unheard_for(&self) -> Duration {
        let waited = |link: &Link| link.queue.borrow().failing_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.advertiser.links.lock().iter().map(waited).min().unwrap_or_default()
    }

    /// For a collector that is not in `COLLECTOR_HOST`.
    pub fn bulletin(&self, address: &Address) -> CollectorUpdater {
        CollectorUpdater(Link::open(
            &self.client,
            address,
            !self.general().update_by_tcp && address.takes_udp(),
            Arc::default(),
        ))
    }

    /// Sends the daemon's ad again whenever its address changes, since nobody can reach it at the old one.
    pub(crate) fn advertise_each_address(self: &Arc<Self>) {
        let daemon = self.clone();
        let mut address = self.entrance.public();
        self.spawn(async move {
            while address.changed().await.is_ok() {
                daemon.advertiser.capability.lock().0 = 0;
                let latest = daemon.advertiser.latest.lock().clone();
                latest.into_iter().for_each(|(command, ad)| daemon.advertise(command, ad));
            }
        });
    }

    pub fn set_local_collector(&self, collector: Option<LocalCollector>) {
        *self.advertiser.local.lock() = collector;
    }

    fn capability(&self) -> Secrets {
        let mut current = self.advertiser.capability.lock();
        let now = eyrie_host::now();
        if current.0 <= now {
            let made = self.security().admin_capability(&self.address(), self, CAPABILITY_LIFETIME);
            let made = made.inspect_err(|why| warn!("remote administration is off: {why}"));
            *current = (now + CAPABILITY_LIFETIME / 6, made.unwrap_or_default());
        }
        current.1.clone()
    }
}

/// An ad names its daemon's address under `MyAddress` and under older names such as `MasterIpAddr`.
fn readdressed(ad: &Ad, address: &Address) -> AdBuilder {
    let mut edited = ad.edit();
    let old = ad.attribute("MyAddress").map(|old| old.text());
    let new = address.to_string();
    for attribute in ad.iter().filter(|attribute| Some(attribute.text()) == old) {
        edited.set(attribute.name().as_str(), new.as_str());
    }
    edited
}

impl Advertiser {
    /// Keeps the connections to collectors that are still listed.
    pub(crate) fn connect(&self, client: &Arc<DaemonClient>, general: &CommonSettings) {
        self.capability.lock().0 = 0;
        let mut links = self.links.lock();
        let mut old = std::mem::take(&mut *links);
        for address in &general.collectors {
            let by_udp = !general.update_by_tcp && address.takes_udp();
            let kept = old.iter().position(|link| link.address == *address && link.by_udp == by_udp);
            links.push(
                kept.map_or_else(
                    || Link::open(client, address, by_udp, self.hang_ups.clone()),
                    |at| old.swap_remove(at),
                ),
            );
        }
    }

    pub(crate) async fn finish(&self) {
        *self.local.lock() = None;
        let links = std::mem::take(&mut *self.links.lock());
        let deadline = eyrie_host::Instant::now() + FAREWELL;
        for link in &links {
            let mut queue = link.queue.subscribe();
            let _ = tokio::time::timeout_at(deadline, queue.wait_for(|queue| queue.updates.is_empty())).await.is_ok();
        }
    }
}

impl CollectorUpdater {
    /// It never waits.
    pub fn post(&self, command: Command, ad: Ad, secrets: Secrets) {
        self.0.queue.send_modify(|queue| queue.push(Update { command, ad, secrets }));
    }

    /// Whether the collector refuses its ads, or does not answer.
    pub fn is_stuck(&self) -> bool {
        let queue = self.0.queue.borrow();
        queue.failing_since.is_some() || queue.waiting_since.is_some_and(|since| since.elapsed() >= STALL)
    }

    pub fn address(&self) -> &Address {
        &self.0.address
    }
}

impl Link {
    fn open(client: &Arc<DaemonClient>, address: &Address, by_udp: bool, hang_ups: Arc<Notify>) -> Self {
        let queue = watch::Sender::new(Queue::default());
        let task =
            tokio::spawn(deliver(client.clone(), address.clone(), by_udp, queue.clone(), hang_ups)).abort_handle();
        Self { address: address.clone(), by_udp, queue, task }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn deliver(
    client: Arc<DaemonClient>,
    address: Address,
    by_udp: bool,
    queue: watch::Sender<Queue>,
    hang_ups: Arc<Notify>,
) {
    let mut changes = queue.subscribe();
    let mut open = None::<Stream>;
    let mut pause = Duration::ZERO;
    loop {
        let next = changes.borrow_and_update().updates.first_key_value().map(|(&turn, update)| (turn, update.clone()));
        let Some((turn, update)) = next else {
            // A collector never speaks first, so anything from it means that it has gone.
            let hung_up = async { Some(open.as_mut()?.readable().await) };
            tokio::select! {
                _ = changes.changed() => {}
                Some(_) = hung_up => {
                    open = None;
                    hang_ups.notify_one();
                }
            }
            continue;
        };
        match update.send(&client, &address, by_udp, &mut open).await {
            Ok(()) => {
                queue.send_modify(|queue| {
                    queue.failing_since = None;
                    queue.remove(turn);
                    queue.waiting_since = (!queue.updates.is_empty()).then(Instant::now);
                });
                if !pause.is_zero() {
                    hang_ups.notify_one();
                }
                pause = Duration::ZERO;
            }
            Err(why) => {
                warn!("{} will be tried again: {why}", update.command);
                queue.send_modify(|queue| _ = queue.failing_since.get_or_insert_with(Instant::now));
                pause = (pause * 2).clamp(Duration::from_millis(500), MAX_PAUSE);
                tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            }
        }
    }
}

impl Update {
    async fn send(
        &self,
        client: &DaemonClient,
        address: &Address,
        by_udp: bool,
        open: &mut Option<Stream>,
    ) -> Result<(), DialError> {
        let command = &self.command;
        if by_udp && client.send_datagram(address, *command, |message| _ = self.write(message)).await? {
            return Ok(());
        }
        let is_open = open.is_some();
        let mut stream = match open.take() {
            Some(stream) => stream,
            None => client.dial(address, *command, None).await?,
        };
        let mut message = stream.message();
        if is_open {
            message.command(*command);
        }
        stream.send(self.write(&mut message)).await.map_err(|cause| failed(address, cause))?;
        *open = Some(stream);
        Ok(())
    }

    /// A slot's claim ids go in an ad of their own, which a collector shows only to negotiators.
    fn write<'a>(&self, message: &'a mut OutgoingMessage) -> &'a mut OutgoingMessage {
        let is_claim = |name: &Name| self.command == Command::UPDATE_STARTD_AD && !name.as_str().starts_with('_');
        let claims = self.secrets.only(is_claim);
        let mut private = Ad::builder();
        message.ad_with_secrets(&self.ad, &self.secrets.only(|name| !is_claim(name)));
        if claims.is_empty() {
            return message;
        }
        for name in ["MyType", "Name", "MyAddress", "NumDynamicSlots"] {
            self.ad.attribute(name).map(|attribute| private.copy(name, attribute));
        }
        message.ad_with_secrets(&private.build(), &claims)
    }

    fn key(&self) -> (Command, String) {
        (self.command, self.ad.string("Name").unwrap_or_default().into())
    }
}

impl Queue {
    fn push(&mut self, update: Update) {
        self.turns += 1;
        self.waiting_since.get_or_insert_with(Instant::now);
        if let Some(outdated) = self.turn_of.insert(update.key(), self.turns) {
            self.updates.remove(&outdated);
        }
        self.updates.insert(self.turns, update);
        if let Some(&oldest) = self.updates.keys().next().filter(|_| self.updates.len() > MAX_QUEUED) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, turn: u64) {
        if let Some(update) = self.updates.remove(&turn) {
            self.turn_of.remove(&update.key());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(name: usize, version: i64) -> Update {
        let ad = Ad::builder().set("Name", name.to_string()).set("Version", version).build();
        Update { command: Command::UPDATE_SUBMITTOR_AD, ad, secrets: Secrets::default() }
    }

    #[test]
    fn only_the_latest_of_each_ad_waits_for_a_dead_collector_and_the_oldest_go_past_the_limit() {
        let mut queue = Queue::default();
        (0..100).for_each(|version| [0, 1].into_iter().for_each(|name| queue.push(update(name, version))));
        assert_eq!(Vec::from_iter(queue.updates.values().map(|it| it.ad.int("Version"))), [Some(99); 2]);

        (2..=MAX_QUEUED).for_each(|name| queue.push(update(name, 0)));
        assert_eq!([queue.updates.len(), queue.turn_of.len()], [MAX_QUEUED; 2]);
        assert_eq!(queue.updates.values().next().unwrap().key().1, "1");
    }
}
