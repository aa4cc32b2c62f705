//! Keeps the collectors of the schedd's pools up to date, and tells their negotiators of new jobs.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_daemon::{AfterCommand, CollectorUpdater, CommandError, CommandRequest, Daemon};
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_queue::QueueCounts;
use eyrie_wire::{Address, Command};
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::blocking::off_thread;
use crate::flock::Flocking;
use crate::queue::QueueHandle;
use crate::schedd_ad::{HOME_POOL, ScheddAds, SubmitterCounts};
use crate::settings::SharedSettings;
use crate::settings::flocking::FlockPool;

/// The most negotiators of one pool that are sent a `RESCHEDULE`.
const MAX_NEGOTIATORS: usize = 16;

pub(crate) struct ScheddAdvertiser {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    ads: Arc<ScheddAds>,
    flocking: Arc<Flocking>,
    state: Mutex<AdvertiserState>,
}

#[derive(Default)]
struct AdvertiserState {
    /// By flock level, so the schedd's own pool comes first.
    pools: Vec<AdvertisedPool>,
    /// When every ad was last sent, changed or not.
    refreshed: Option<Instant>,
    is_withdrawn: bool,
}

/// What one pool's collector has been told.
struct AdvertisedPool {
    name: String,
    /// `None` for the schedd's own pool, whose collectors the daemon updates.
    flock_collector: Option<CollectorUpdater>,
    submitters: HashMap<String, SubmitterCounts>,
    capability: Option<NegotiatorCapability>,
}

/// The private attribute of a submitter ad that lets the pool's negotiator in, whatever `ALLOW_NEGOTIATOR` says.
struct NegotiatorCapability {
    secrets: Secrets,
    renew_at: Instant,
}

/// Which ads an update sends.
#[derive(Clone, Copy, PartialEq)]
enum AdsToSend {
    Changed,
    All,
}

impl ScheddAdvertiser {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        ads: &Arc<ScheddAds>,
        flocking: &Arc<Flocking>,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            ads: ads.clone(),
            flocking: flocking.clone(),
            state: Mutex::default(),
        })
    }

    /// Sends the ads that change as they do, and all of them every `SCHEDD_INTERVAL`.
    pub(crate) async fn keep_advertising(self: Arc<Self>) {
        let mut address_changes = self.daemon.address_changes();
        loop {
            let settings = self.settings.get();
            if self.advertise() == AdsToSend::All {
                let ads = self.ads.clone();
                off_thread(move || ads.write_ad_files()).await;
            }
            // This is short enough for a negotiator that matches on change, and yet spares the collector a flood.
            sleep(settings.min_interval.min(Duration::from_secs(1)) / 2).await;
            tokio::select! {
                _ = timeout(settings.update_interval, self.queue.signals().advertise.notified()) => {}
                Ok(()) = address_changes.changed() => self.refresh_all(),
            }
        }
    }

    /// Sends `RESCHEDULE` when jobs have become idle, since HTCondor's negotiator would sleep until its next cycle.
    pub(crate) async fn keep_rescheduling(self: Arc<Self>) {
        let mut tasks = JoinSet::new();
        let mut latest_task = HashMap::<Option<Address>, AbortHandle>::default();
        loop {
            self.queue.signals().reschedule.notified().await;
            let settings = self.settings.get();
            self.advertise();
            if settings.send_reschedule {
                // Each pool has a task of its own, so that a dead one delays no other.
                for collector in self.collectors_with_idle_jobs() {
                    if latest_task.get(&collector).is_none_or(AbortHandle::is_finished) {
                        latest_task
                            .insert(collector.clone(), tasks.spawn(send_reschedule(self.daemon.clone(), collector)));
                    }
                }
            }
            sleep(settings.min_interval).await;
            while tasks.try_join_next().is_some() {}
        }
    }

    /// `RESCHEDULE`, which `condor_submit` sends after each submission. New jobs have had that effect already.
    pub(crate) async fn answer_reschedule(self: Arc<Self>, _: CommandRequest) -> Result<AfterCommand, CommandError> {
        self.queue.signals().reschedule.notify_one();
        Ok(AfterCommand::Close)
    }

    /// Has the next update send every ad, with new capabilities.
    pub(crate) fn refresh_all(&self) {
        let mut state = self.state.lock();
        state.refreshed = None;
        for pool in &mut state.pools {
            pool.capability = None;
        }
    }

    /// Takes the schedd's ads out of every collector, for good.
    pub(crate) fn withdraw(&self) {
        let mut state = self.state.lock();
        state.is_withdrawn = true;
        for pool in &state.pools {
            for submitter in pool.submitters.keys() {
                self.invalidate_submitter(pool, submitter);
            }
            let query = self.invalidation("Scheduler", self.ads.name()).build();
            self.send(pool, Command::INVALIDATE_SCHEDD_ADS, query, Secrets::default());
        }
        self.ads.remove_ad_files();
    }

    /// How many of the first `level` pools of `FLOCK_TO` take the schedd's ads.
    pub(crate) fn reachable_flock_pools(&self, level: usize) -> usize {
        self.state.lock().pools.iter().skip(1).take(level).filter(|pool| !pool.is_unreachable()).count()
    }

    fn advertise(&self) -> AdsToSend {
        let settings = self.settings.get();
        let mut state = self.state.lock();
        if state.is_withdrawn {
            return AdsToSend::Changed;
        }
        let mut update = AdsToSend::Changed;
        if state.refreshed.is_none_or(|refreshed| refreshed.elapsed() >= settings.update_interval) {
            update = AdsToSend::All;
            state.refreshed = Some(Instant::now());
            self.set_pools(&mut state.pools, &settings.flock.pools);
        }
        let counts = self.queue.read(|queue| queue.counts().clone());
        self.flocking
            .update_levels(&counts, |level| state.pools.get(level).is_some_and(AdvertisedPool::is_unreachable));
        for (level, pool) in state.pools.iter_mut().enumerate() {
            self.advertise_to(pool, level, &counts, update);
        }
        update
    }

    fn advertise_to(&self, pool: &mut AdvertisedPool, level: usize, queue: &QueueCounts, update: AdsToSend) {
        let asks_pool = |submitter: &str| level == 0 || self.flocking.level(submitter) >= level;
        let mut current = SubmitterCounts::for_pool(queue, &pool.name, asks_pool);
        for (submitter, counts) in &mut current {
            if level > 0 && counts.idle.jobs > 0 {
                counts.ready_to_flock = self.flocking.ready_jobs(submitter, level);
            }
        }
        // A submitter whose jobs are gone first says so, and is withdrawn at the next full update.
        for (submitter, sent) in &pool.submitters {
            if update == AdsToSend::All && *sent == SubmitterCounts::default() && !current.contains_key(submitter) {
                self.invalidate_submitter(pool, submitter);
            } else {
                current.entry(submitter.clone()).or_default();
            }
        }

        let mut due = Vec::from_iter(&current);
        if update == AdsToSend::Changed {
            due.retain(|(submitter, counts)| pool.submitters.get(*submitter) != Some(counts));
        }
        if update == AdsToSend::All || !due.is_empty() {
            self.send(pool, Command::UPDATE_SCHEDD_AD, self.ads.schedd_ad(), Secrets::default());
        }
        let capability = self.capability(pool);
        for (submitter, counts) in due {
            let ad = self.ads.submitter_ad(submitter, &pool.name, counts);
            self.send(pool, Command::UPDATE_SUBMITTOR_AD, ad, capability.clone());
        }
        pool.submitters = current;
    }

    /// Follows `FLOCK_TO`, and keeps what is known of the pools that were listed before.
    fn set_pools(&self, pools: &mut Vec<AdvertisedPool>, flock_pools: &[FlockPool]) {
        let mut former = std::mem::take(pools);
        let mut add = |name: &str, collector: Option<&Address>| {
            pools.push(match former.iter().position(|pool| pool.name == name) {
                Some(index) => former.swap_remove(index),
                None => AdvertisedPool {
                    name: name.into(),
                    flock_collector: collector.map(|address| self.daemon.updater_for(address)),
                    submitters: HashMap::default(),
                    capability: None,
                },
            });
        };
        add(HOME_POOL, None);
        for pool in flock_pools {
            add(&pool.name, Some(&pool.collector));
        }
    }

    fn capability(&self, pool: &mut AdvertisedPool) -> Secrets {
        let settings = self.settings.get();
        let now = Instant::now();
        if settings.match_password && pool.capability.as_ref().is_none_or(|capability| capability.renew_at <= now) {
            let lifetime = settings.update_interval.as_secs().clamp(600, 1 << 24) * 6;
            let security = self.daemon.security();
            let made =
                security.negotiator_capability(&self.daemon.address(), &pool.name, &*self.daemon, lifetime as i64);
            let secrets =
                made.inspect_err(|why| warn!("negotiators must authenticate as usual: {why}")).unwrap_or_default();
            pool.capability = Some(NegotiatorCapability { secrets, renew_at: now + Duration::from_secs(lifetime / 4) });
        }
        pool.capability.as_ref().map(|capability| capability.secrets.clone()).unwrap_or_default()
    }

    /// `None` stands for the collectors of the schedd's own pool.
    fn collectors_with_idle_jobs(&self) -> Vec<Option<Address>> {
        let state = self.state.lock();
        let pools = state.pools.iter().filter(|pool| pool.submitters.values().any(|counts| counts.idle.jobs > 0));
        pools.map(|pool| pool.flock_collector.as_ref().map(|collector| collector.address().clone())).collect()
    }

    fn invalidate_submitter(&self, pool: &AdvertisedPool, submitter: &str) {
        let query = self.invalidation("Submitter", submitter).set("ScheddName", self.ads.name()).build();
        self.send(pool, Command::INVALIDATE_SUBMITTOR_ADS, query, Secrets::default());
    }

    /// A collector finds the ad to remove by the attributes that make its key, so `Requirements` need match none.
    fn invalidation(&self, ad_type: &str, name: &str) -> AdBuilder {
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", ad_type).set("Name", name);
        query.set("MyAddress", self.daemon.address().to_string()).set("Requirements", false);
        query
    }

    fn send(&self, pool: &AdvertisedPool, command: Command, ad: Ad, secrets: Secrets) {
        match &pool.flock_collector {
            Some(collector) => collector.post(command, ad, secrets),
            None => self.daemon.advertise_with(command, ad, secrets),
        }
    }
}

impl AdvertisedPool {
    fn is_unreachable(&self) -> bool {
        self.flock_collector.as_ref().is_some_and(CollectorUpdater::is_stuck)
    }
}

/// Finds a pool's negotiators through its collector, which is `None` for the schedd's own, and wakes them.
async fn send_reschedule(daemon: Arc<Daemon>, collector: Option<Address>) {
    let query = Ad::builder()
        .set("MyType", "Query")
        .set("TargetType", "Negotiator")
        .set("Requirements", true)
        .set("Projection", "MyAddress")
        .build();
    let negotiators = match collector {
        Some(collector) => daemon.client().query(&[collector], Command::QUERY_NEGOTIATOR_ADS, &query).await,
        None => daemon.query(Command::QUERY_NEGOTIATOR_ADS, &query).await,
    };
    let negotiators = match negotiators {
        Ok(negotiators) => negotiators,
        Err(why) => return debug!("cannot look for a negotiator: {why}"),
    };
    let addresses = negotiators.iter().filter_map(|(ad, _)| Address::parse(&ad.string("MyAddress")?).ok());
    for address in Vec::from_iter(addresses.take(MAX_NEGOTIATORS)) {
        if let Err(why) = daemon.dial(&address, Command::RESCHEDULE, None).await {
            warn!("new jobs wait for the next negotiation cycle, since the negotiator cannot be told of them: {why}");
        }
    }
}
