//! The collector's ad about itself and its pool.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_daemon::CpuActivity;
use eyrie_host::hash::SipHashMap;
use eyrie_host::now;
use eyrie_store::{AdKind, AdRecord, AdSnapshot};
use eyrie_wire::Command;

use crate::Collector;
use crate::stats::UNIVERSES;

impl Collector {
    pub(crate) async fn advertise_itself(self: Arc<Self>) {
        loop {
            let settings = self.settings();
            let name = self.name();
            if !self.is_name_of_ancestor(&name) {
                self.off_thread(CpuActivity::Housekeeping, |this| {
                    this.daemon.advertise(Command::UPDATE_COLLECTOR_AD, this.own_ad().build())
                })
                .await;
            }
            // Its own ad must not expire, however short the pool's lifetime for ads.
            let pause = settings.update_interval.min(Duration::from_millis(settings.lifetime.unsigned_abs() * 900));
            tokio::select! {
                biased;
                () = self.reconfigured.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
            if name != self.name() {
                self.withdraw(&name);
            }
        }
    }

    pub(crate) fn withdraw_itself(&self) {
        self.withdraw(&self.name());
    }

    /// The collector ads for a query, with this collector's own brought up to the moment.
    pub(crate) fn with_fresh_statistics(&self) -> AdSnapshot {
        if self.parent.is_some() {
            // A view's ad is not in the store if it shares its name, as by default it does.
            let key = self.name().into();
            let ad = self.own_ad().set("LastHeardFrom", now()).build();
            let own = AdRecord {
                key,
                ad,
                secrets: Secrets::default(),
                private: None,
                expires: i64::MAX,
                origin: self.origin,
            };
            let own = Arc::new(own);
            let stored = self.snapshot(&AdKind::Collector);
            return [&own].into_iter().chain(stored.iter().filter(|other| other.key != own.key)).cloned().collect();
        }
        if let Some(old) = self.store.get(&AdKind::Collector, &self.name()) {
            let ad = old.ad.edit().merge(&self.ad()).build();
            self.store.replace(&AdKind::Collector, &old, Some(AdRecord { ad, ..(*old).clone() }));
        }
        self.store.snapshot(&AdKind::Collector)
    }

    fn withdraw(&self, name: &str) {
        if self.is_name_of_ancestor(name) {
            return;
        }
        let query = Ad::builder().set("MyType", "Query").set("TargetType", "Collector").set("Name", name).build();
        self.daemon.advertise(Command::INVALIDATE_COLLECTOR_ADS, query);
    }

    /// The collector's ad as of now, without the sums over the pool.
    pub fn ad(&self) -> Ad {
        self.describe().build()
    }

    fn own_ad(&self) -> AdBuilder {
        let mut ad = self.describe();
        self.count_the_pool(&mut ad);
        ad
    }

    fn describe(&self) -> AdBuilder {
        let mut ad = self.daemon.describe();
        let settings = self.settings();
        ad.set("MyType", "Collector")
            .set("Name", self.name())
            .set("CollectorIpAddr", self.daemon.address().to_string());
        ad.set("UpdateInterval", 24 * settings.update_interval.as_secs() as i64);
        if let Some(admin) = &settings.admin {
            ad.set("CondorAdmin", admin.as_str());
        }
        self.completeness.describe(&mut ad, now());
        let slots = self.count(&AdKind::Slot);
        let submitters = self.count(&AdKind::Submitter);
        let mut stats = self.stats.lock();
        stats.gauge(&mut ad, "MachineAds", slots);
        stats.gauge(&mut ad, "SubmitterAds", submitters);
        stats.write(&mut ad, now(), settings.window);
        ad
    }

    fn count_the_pool(&self, ad: &mut AdBuilder) {
        let slots = self.snapshot(&AdKind::Slot);
        let submitters = self.snapshot(&AdKind::Submitter);
        for name in ["RunningJobs", "IdleJobs"] {
            ad.set(name, submitters.iter().filter_map(|record| record.ad.int(name)).fold(0, i64::saturating_add));
        }
        let mut states = SipHashMap::<_, i64>::default();
        let mut running = [0; UNIVERSES.len()];
        let [by_universe @ .., all] = &mut running;
        for (slot, state) in slots.read().filter_map(|record| Some((&record.ad, record.ad.string("State")?))) {
            *states.entry(state).or_default() += 1;
            if let Some(count) = slot.int("JobUniverse").and_then(|number| by_universe.get_mut(number as usize)) {
                *count += 1;
                *all += 1;
            }
        }
        ad.set("HostsTotal", states.values().sum::<i64>());
        for state in ["Claimed", "Unclaimed", "Owner"] {
            ad.set(&format!("Hosts{state}"), states.get(state).copied().unwrap_or(0));
        }
        for ((universe, count), most) in UNIVERSES.iter().zip(running).zip(&mut *self.most_running.lock()) {
            *most = count.max(*most);
            ad.set(&format!("CurrentJobsRunning{universe}"), count).set(&format!("MaxJobsRunning{universe}"), *most);
        }
    }
}
