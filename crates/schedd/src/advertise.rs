//! Keeping the collectors of the schedd's pools up to date, and telling their negotiators of new jobs.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_daemon::{AfterCommand, CollectorUpdater, CommandError, CommandRequest};
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_wire::{Address, Command};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::describe::Figures;
use crate::flock::watch::Going;
use crate::flock::{Reach, Terms};
use crate::job::Status;
use crate::{Schedd, off_thread};

const MAX_NEGOTIATORS: usize = 16;

/// What the collectors have been told.
#[derive(Default)]
pub(crate) struct Notices {
    /// Its own first.
    pools: Vec<Pool>,
    pub(crate) reach: Reach,
    pub(crate) going: Going,
    /// When all was last sent, changed or not.
    refreshed: Option<Instant>,
    is_withdrawn: bool,
}

#[derive(Default)]
struct Pool {
    /// Its entry in `FLOCK_TO` and the line to it; `None` for the schedd's own.
    far: Option<(String, CollectorUpdater)>,
    submitters: HashMap<String, Figures>,
    /// With the time at which to make a new one.
    capability: Option<(Instant, Secrets)>,
}

impl Notices {
    /// Those that are out of reach do not count.
    pub(crate) fn far_pools_asked(&self, submitter: &str, terms: Terms) -> usize {
        self.pools.iter().skip(1).take(self.reach.furthest(submitter, terms)).filter(|pool| !pool.is_stuck()).count()
    }

    pub(crate) fn outdate(&mut self) {
        self.refreshed = None;
        self.pools.iter_mut().for_each(|pool| pool.capability = None);
    }
}

impl Schedd {
    pub(crate) async fn keep_advertising(self: Arc<Self>) {
        let mut moves = self.daemon.moves();
        loop {
            let settings = self.settings();
            if self.advertise() {
                let schedd = self.clone();
                off_thread(move || schedd.write_own_ad()).await;
            }
            // Short enough for a negotiator that matches on change, and yet it spares the collector a flood.
            sleep(settings.min_interval.min(Duration::from_secs(1)) / 2).await;
            tokio::select! {
                _ = timeout(settings.update_interval, self.signals.advertise.notified()) => {}
                Ok(()) = moves.changed() => self.notices.lock().outdate(),
            }
        }
    }

    /// A stock negotiator would otherwise sleep until its next cycle.
    pub(crate) async fn keep_rescheduling(self: Arc<Self>) {
        let mut calls = JoinSet::new();
        let mut latest = HashMap::<_, tokio::task::AbortHandle>::default();
        loop {
            self.signals.reschedule.notified().await;
            let settings = self.settings();
            self.advertise();
            let wanted = |pool: &&Pool| settings.send_reschedule && pool.submitters.values().any(|it| it.idle.0 > 0);
            let pools = Vec::from_iter(self.notices.lock().pools.iter().filter(wanted).map(Pool::collector));
            // Each pool by itself, so that a dead one delays no other.
            for collector in pools {
                if latest.get(&collector).is_none_or(|call| call.is_finished()) {
                    latest.insert(collector.clone(), calls.spawn(self.clone().call_negotiators(collector)));
                }
            }
            sleep(settings.min_interval).await;
            while calls.try_join_next().is_some() {}
        }
    }

    /// `RESCHEDULE`, which `condor_submit` sends after each submission. New jobs have had that effect already.
    pub(crate) async fn reschedule(self: Arc<Self>, _: CommandRequest) -> Result<AfterCommand, CommandError> {
        self.signals.reschedule.notify_one();
        Ok(AfterCommand::Close)
    }

    pub(crate) fn withdraw(&self) {
        let mut notices = self.notices.lock();
        notices.is_withdrawn = true;
        notices.pools.iter().for_each(|pool| self.leave_pool(pool));
        let settings = self.settings();
        settings.ad_file.iter().chain(&settings.super_address_file).for_each(|file| _ = std::fs::remove_file(file));
    }

    /// Sends what has changed. True if it was time to send everything.
    fn advertise(&self) -> bool {
        let settings = self.settings();
        let mut notices = self.notices.lock();
        let now = Instant::now();
        if notices.is_withdrawn {
            return false;
        }
        let is_due = notices.refreshed.is_none_or(|last| now - last >= settings.update_interval);
        if is_due {
            notices.refreshed = Some(now);
            self.open_pools(&mut notices.pools, &settings.flock_to);
        }
        let Notices { pools, reach, going, .. } = &mut *notices;
        let tallies = self.queue.lock().tallies.clone();
        let waiting = tallies.submitters.iter().filter(|(_, tally)| tally.on_workers(Status::Idle) > 0);
        let is_away = |number: usize| {
            if number == 0 { self.is_home_away() } else { pools.get(number).is_some_and(Pool::is_stuck) }
        };
        if reach.review(waiting.map(|(name, _)| name), is_away, settings.flocking, now) {
            self.signals.reschedule.notify_one();
        }
        for (number, pool) in pools.iter_mut().enumerate() {
            let mut current =
                Figures::in_pool(&tallies, pool.name(), |name| reach.furthest(name, settings.flocking) >= number);
            for (name, figures) in current.iter_mut().filter(|(_, figures)| number > 0 && figures.idle.0 > 0) {
                figures.going = going.get(&(name.clone(), number)).copied().unwrap_or(0);
            }
            // One whose jobs are gone says so, and is withdrawn at the next refresh but one.
            for (name, told) in &pool.submitters {
                if is_due && *told == Figures::default() && !current.contains_key(name) {
                    self.invalidate(pool, Command::INVALIDATE_SUBMITTOR_ADS, name);
                } else {
                    current.entry(name.clone()).or_default();
                }
            }
            let changed =
                Vec::from_iter(current.iter().filter(|(name, it)| is_due || pool.submitters.get(*name) != Some(it)));
            if is_due || !changed.is_empty() {
                self.post(pool, Command::UPDATE_SCHEDD_AD, self.own_ad(), Secrets::default());
            }
            let capability = self.capability(pool, now);
            for (name, figures) in changed {
                self.post(
                    pool,
                    Command::UPDATE_SUBMITTOR_AD,
                    self.submitter_ad(name, pool.name(), figures),
                    capability.clone(),
                );
            }
            pool.submitters = current;
        }
        is_due
    }

    /// Keeps those that are still listed.
    fn open_pools(&self, pools: &mut Vec<Pool>, flock_to: &[(String, Address)]) {
        let mut old = std::mem::take(pools);
        let mut kept = |name: &str| old.iter().position(|pool| pool.name() == name).map(|at| old.swap_remove(at));
        pools.push(kept("").unwrap_or_default());
        for (name, address) in flock_to {
            let far = || Some((name.clone(), self.daemon.bulletin(address)));
            pools.push(kept(name).unwrap_or_else(|| Pool { far: far(), ..Pool::default() }));
        }
    }

    /// What lets the pool's negotiator in, whatever `ALLOW_NEGOTIATOR` says.
    fn capability(&self, pool: &mut Pool, now: Instant) -> Secrets {
        let settings = self.settings();
        if settings.match_password && pool.capability.as_ref().is_none_or(|(renewal, _)| *renewal <= now) {
            let seconds = settings.update_interval.as_secs().clamp(600, 1 << 24) * 6;
            let address = self.daemon.address();
            let security = self.daemon.security();
            let made = security.negotiator_capability(&address, pool.name(), &*self.daemon, seconds as i64);
            let made = made.inspect_err(|why| warn!("negotiators must authenticate as usual: {why}"));
            pool.capability = Some((now + Duration::from_secs(seconds / 4), made.unwrap_or_default()));
        }
        pool.capability.as_ref().map(|(_, secrets)| secrets.clone()).unwrap_or_default()
    }

    fn post(&self, pool: &Pool, command: Command, ad: Ad, secrets: Secrets) {
        match &pool.far {
            Some((_, bulletin)) => bulletin.post(command, ad, secrets),
            None => self.daemon.advertise_with(command, ad, secrets),
        }
    }

    fn leave_pool(&self, pool: &Pool) {
        pool.submitters.keys().for_each(|name| self.invalidate(pool, Command::INVALIDATE_SUBMITTOR_ADS, name));
        self.invalidate(pool, Command::INVALIDATE_SCHEDD_ADS, &self.name);
    }

    fn invalidate(&self, pool: &Pool, command: Command, name: &str) {
        let is_own = command == Command::INVALIDATE_SCHEDD_ADS;
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", if is_own { "Scheduler" } else { "Submitter" });
        // A collector goes by the attributes that make the ad's key.
        query.set("Name", name).set("MyAddress", self.daemon.address().to_string()).set("Requirements", false);
        if !is_own {
            query.set("ScheddName", self.name.as_str());
        }
        self.post(pool, command, query.build(), Secrets::default());
    }

    async fn call_negotiators(self: Arc<Self>, collector: Option<Address>) {
        let mut query = Ad::builder();
        query
            .set("MyType", "Query")
            .set("TargetType", "Negotiator")
            .set("Requirements", true)
            .set("Projection", "MyAddress");
        let negotiators = match collector {
            Some(far) => self.daemon.client().query(&[far], Command::QUERY_NEGOTIATOR_ADS, &query.build()).await,
            None => self.daemon.query(Command::QUERY_NEGOTIATOR_ADS, &query.build()).await,
        };
        let negotiators =
            negotiators.inspect_err(|why| debug!("cannot look for a negotiator: {why}")).unwrap_or_default();
        let addresses = negotiators.iter().filter_map(|(ad, _)| Address::parse(&ad.string("MyAddress")?).ok());
        for address in Vec::from_iter(addresses.take(MAX_NEGOTIATORS)) {
            if let Err(why) = self.daemon.dial(&address, Command::RESCHEDULE, None).await {
                warn!(
                    "new jobs wait for the next negotiation cycle, since the negotiator cannot be told of them: {why}"
                );
            }
        }
    }
}

impl Pool {
    fn name(&self) -> &str {
        self.far.as_ref().map_or("", |(name, _)| name)
    }

    fn is_stuck(&self) -> bool {
        self.far.as_ref().is_some_and(|(_, bulletin)| bulletin.is_stuck())
    }

    fn collector(&self) -> Option<Address> {
        self.far.as_ref().map(|(_, bulletin)| bulletin.address().clone())
    }
}
