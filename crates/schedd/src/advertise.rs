//! The schedd's ad and its submitters' at the collectors, and telling the negotiator of new jobs.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Context, Secrets};
use eyrie_daemon::{CommandError, Request, Then, now};
use eyrie_store::Projection;
use eyrie_wire::{Address, Command, PLATFORM, VERSION};
use foldhash::HashMap;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::job::Status;
use crate::queue::Tally;
use crate::{Schedd, off_thread};

/// How long the collector keeps an ad, in update intervals.
const LIVES: u32 = 3;
const MAX_NEGOTIATORS: usize = 16;

/// What the collectors have been told.
#[derive(Default)]
pub(crate) struct Notices {
    submitters: HashMap<String, Tally>,
    /// When all was last sent, changed or not.
    refreshed: Option<Instant>,
    /// With the time at which to make a new one.
    capability: Option<(Instant, Secrets)>,
    is_withdrawn: bool,
}

impl Notices {
    pub(crate) fn outdate(&mut self) {
        (self.refreshed, self.capability) = (None, None);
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
            // A second is short enough for a negotiator that matches on change, and spares the collector a flood.
            sleep(settings.min_interval.min(Duration::from_secs(1)) / 2).await;
            tokio::select! {
                _ = timeout(settings.update_interval, self.signals.advertise.notified()) => {}
                Ok(()) = moves.changed() => self.notices.lock().outdate(),
            }
        }
    }

    /// A stock negotiator would otherwise sleep until its next cycle.
    pub(crate) async fn keep_rescheduling(self: Arc<Self>) {
        loop {
            self.signals.reschedule.notified().await;
            let settings = self.settings();
            if settings.send_reschedule {
                self.advertise();
                self.call_negotiators().await;
            }
            sleep(settings.min_interval).await;
        }
    }

    /// `RESCHEDULE`, which `condor_submit` sends after each submission. New jobs have had that effect already.
    pub(crate) async fn reschedule(self: Arc<Self>, _: Request) -> Result<Then, CommandError> {
        self.signals.reschedule.notify_one();
        Ok(Then::Close)
    }

    /// `condor_status -direct`: a query ad in; one message with the ads that meet it out.
    pub(crate) async fn show_ads(self: Arc<Self>, mut request: Request) -> Result<Then, CommandError> {
        let (query, wants_own) = (request.receive().await?.ad()?, request.command() == Command::QUERY_SCHEDD_ADS);
        let projection = Projection::parse(&query.string("Projection").unwrap_or_default());
        let ads = off_thread(move || {
            let submitters = self.queue.lock().tallies.submitters.clone();
            let submitters = submitters.iter().map(|(name, tally)| self.submitter_ad(name, tally));
            let mut ads = if wants_own { vec![self.own_ad()] } else { submitters.collect() };
            let requirements = crate::query::expression(&query, "Requirements");
            ads.retain(|ad| requirements.iter().all(|it| it.eval(&Context::new(now()).my(ad)).is_true()));
            ads
        });
        let (ads, stream) = (ads.await, request.stream()?);
        let mut message = stream.message();
        ads.iter().for_each(|ad| _ = message.int(1).attributes(projection.of(ad), &Secrets::default()));
        stream.send(message.int(0)).await?;
        Ok(Then::Close)
    }

    pub(crate) fn own_ad(&self) -> Ad {
        let (settings, mut ad) = (self.settings(), self.daemon.describe());
        let (all, submitters, owners, autoclusters) = {
            let queue = self.queue.lock();
            (queue.tallies.all, queue.tallies.submitters.len(), queue.tallies.users.len(), queue.autoclusters())
        };
        ad.set("MyType", "Scheduler").set("Name", self.name.as_str()).set("UidDomain", settings.uid_domain.as_str());
        ad.set("ScheddIpAddr", self.daemon.address().to_string()).set("JobQueueBirthdate", self.daemon.start_time());
        ad.set("NumUsers", submitters as i64).set("NumOwners", owners as i64).set("Autoclusters", autoclusters as i64);
        ad.set("TotalJobAds", all.total()).set("TotalFlockedJobs", 0).set("MaxJobsRunning", self.most_claims() as i64);
        for status in [Status::Idle, Status::Running] {
            ad.set(&format!("Total{status:?}Jobs"), all.on_workers(status));
            ad.set(&format!("TotalSchedulerJobs{status:?}"), all.here(status))
                .set(&format!("TotalLocalJobs{status:?}"), 0);
        }
        for status in [Status::Held, Status::Removed] {
            ad.set(&format!("Total{status:?}Jobs"), all.on_workers(status) + all.here(status));
        }
        for (way, load) in [("Upload", self.transfers.uploads()), ("Download", self.transfers.downloads())] {
            ad.set(&format!("TransferQueueNum{way}ing"), load.running as i64);
            ad.set(&format!("TransferQueueNumWaitingTo{way}"), load.waiting as i64);
        }
        ad.build()
    }

    /// Tools on this host find the schedd by this file.
    pub(crate) fn write_own_ad(&self) {
        let Some(path) = self.settings().ad_file.clone() else { return };
        let (address, draft) = (self.daemon.direct_address().to_string(), path.with_added_extension("new"));
        let ad = self.own_ad().edit().set("MyAddress", address.as_str()).set("ScheddIpAddr", address.as_str()).build();
        if let Err(why) = fs::write(&draft, ad.to_string()).and_then(|()| fs::rename(draft, &path)) {
            warn!("cannot write {}: {why}; tools on this host must ask the collector for the schedd", path.display());
        }
    }

    pub(crate) fn withdraw(&self) {
        let mut notices = self.notices.lock();
        notices.is_withdrawn = true;
        notices.submitters.keys().for_each(|name| self.invalidate(Command::INVALIDATE_SUBMITTOR_ADS, name));
        self.invalidate(Command::INVALIDATE_SCHEDD_ADS, &self.name);
        self.settings().ad_file.as_ref().map(fs::remove_file);
    }

    /// Sends what has changed. True if it was time to send everything.
    fn advertise(&self) -> bool {
        let (settings, mut notices, time) = (self.settings(), self.notices.lock(), Instant::now());
        if notices.is_withdrawn {
            return false;
        }
        let is_due = notices.refreshed.is_none_or(|last| time - last >= settings.update_interval);
        if settings.match_password && notices.capability.as_ref().is_none_or(|(renewal, _)| *renewal <= time) {
            let life = settings
                .update_interval
                .saturating_mul(2 * LIVES)
                .clamp(Duration::from_secs(3600), Duration::from_secs(1 << 24));
            let made = self.daemon.security().negotiator_capability(
                &self.daemon.address(),
                &*self.daemon,
                life.as_secs() as i64,
            );
            let made = made.inspect_err(|why| warn!("negotiators must authenticate as usual: {why}"));
            notices.capability = Some((time + life / 4, made.unwrap_or_default()));
        }
        let mut current = self.queue.lock().tallies.submitters.clone();
        // One whose jobs are gone says so, and is withdrawn at the next refresh but one.
        for (name, told) in &notices.submitters {
            if is_due && told.total() == 0 && !current.contains_key(name) {
                self.invalidate(Command::INVALIDATE_SUBMITTOR_ADS, name);
            } else {
                current.entry(name.clone()).or_default();
            }
        }
        let changed = Vec::from_iter(
            current.iter().filter(|(name, tally)| is_due || notices.submitters.get(*name) != Some(tally)),
        );
        if is_due || !changed.is_empty() {
            self.daemon.advertise(Command::UPDATE_SCHEDD_AD, self.own_ad());
        }
        let capability = notices.capability.as_ref().map(|(_, secrets)| secrets.clone()).unwrap_or_default();
        for (name, tally) in changed {
            self.daemon.advertise_with(
                Command::UPDATE_SUBMITTOR_AD,
                self.submitter_ad(name, tally),
                capability.clone(),
            );
        }
        notices.submitters = current;
        notices.refreshed = if is_due { Some(time) } else { notices.refreshed };
        is_due
    }

    fn submitter_ad(&self, name: &str, tally: &Tally) -> Ad {
        let (mut ad, address) = (Ad::builder(), self.daemon.address());
        ad.set("MyType", "Submitter").set("Name", name).set("ScheddName", self.name.as_str()).set("SubmitterTag", "");
        ad.set("MyAddress", address.to_string()).set("ScheddIpAddr", address.to_string());
        ad.set("Machine", self.daemon.hostname()).set("CondorVersion", VERSION).set("CondorPlatform", PLATFORM);
        for status in [Status::Idle, Status::Running] {
            ad.set(&format!("{status:?}Jobs"), tally.on_workers(status));
            ad.set(&format!("Weighted{status:?}Jobs"), tally.cores(status));
            ad.set(&format!("SchedulerJobs{status:?}"), tally.here(status)).set(&format!("LocalJobs{status:?}"), 0);
        }
        ad.set("HeldJobs", tally.on_workers(Status::Held) + tally.here(Status::Held)).set("FlockedJobs", 0).build()
    }

    fn invalidate(&self, command: Command, name: &str) {
        let is_own = command == Command::INVALIDATE_SCHEDD_ADS;
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", if is_own { "Scheduler" } else { "Submitter" });
        // A collector goes by the attributes that make the ad's key.
        query.set("Name", name).set("MyAddress", self.daemon.address().to_string()).set("Requirements", false);
        if !is_own {
            query.set("ScheddName", self.name.as_str());
        }
        self.daemon.advertise(command, query.build());
    }

    async fn call_negotiators(&self) {
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", "Negotiator").set("Requirements", true);
        let negotiators =
            self.daemon.query(Command::QUERY_NEGOTIATOR_ADS, &query.set("Projection", "MyAddress").build()).await;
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
