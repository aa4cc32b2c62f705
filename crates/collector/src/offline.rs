//! Slots whose machine is away: offline (asleep, by its own word) or absent (expired, but worth remembering).

use eyrie_classad::{Ad, AdBuilder, EvalContext, Secrets};
use eyrie_host::now;
use eyrie_store::{AdKind, AdRecord};
use tracing::warn;

use crate::Collector;

impl Collector {
    /// What stays of an expired slot, if anything.
    pub(crate) fn as_absent(&self, record: &AdRecord, now: i64) -> Option<AdRecord> {
        let settings = self.settings();
        let requirements = settings.absent.as_ref().filter(|_| self.journal.is_some())?;
        if record.ad.boolean("Absent") == Some(true)
            || !requirements.eval(&EvalContext::new(now).my(&record.ad)).is_true()
        {
            return None;
        }
        let mut ad = record.ad.edit();
        ad.set("Absent", true).set("ClassAdLifetime", settings.absent_lifetime);
        let ad = ad.set("LastHeardFrom", now).set("MyCurrentTime", now).build();
        Some(AdRecord { origin: record.origin, ..self.kept(record.key.clone(), ad) })
    }

    pub(crate) fn restore(&self, ads: Vec<Ad>) {
        if self.journal.is_none() && self.settings().absent.is_some() {
            warn!("ABSENT_REQUIREMENTS has no effect until COLLECTOR_PERSISTENT_AD_LOG is set");
        }
        for ad in ads {
            let key = AdKind::Slot.key(&ad).map_err(|needs| format!("it has no {needs}"));
            let put =
                |key: String| self.store.put(&AdKind::Slot, self.kept(key.into(), ad)).map_err(|full| full.to_string());
            if let Err(why) = key.and_then(put) {
                warn!("an ad in COLLECTOR_PERSISTENT_AD_LOG was skipped: {why}");
            }
        }
        // Some that were saved for the restart may have expired meanwhile.
        self.expire(now());
        self.save_offline_ads();
    }

    /// It waits for the disk.
    pub(crate) fn save_offline_ads(&self) {
        let Some(journal) = &self.journal else { return };
        if let Err(why) = journal.lock().follow(self.store.snapshot(&AdKind::Slot), is_away) {
            warn!("{why}");
        }
    }

    fn kept(&self, key: Box<str>, ad: Ad) -> AdRecord {
        let expires = crate::update::expiry(&ad, &self.settings(), now());
        AdRecord { key, ad, secrets: Secrets::default(), private: None, expires, origin: self.origin }
    }
}

pub(crate) fn is_away(record: &AdRecord) -> bool {
    ["Offline", "Absent"].iter().any(|name| record.ad.boolean(name) == Some(true))
}

/// A machine that goes to sleep must look idle, so that a job can match it and have it woken.
pub(crate) fn mark_offline(ad: &mut AdBuilder, lifetime: i64, now: i64) {
    ad.set("Offline", true).set("ClassAdLifetime", lifetime).set("MyCurrentTime", now).set("LastHeardFrom", now);
    ad.set("State", "Unclaimed").set("Activity", "Idle").set("CpuIsBusy", false);
    for name in ["EnteredCurrentState", "EnteredCurrentActivity", "CpuBusyTime"] {
        ad.set(name, 0);
    }
    for name in ["LoadAvg", "CondorLoadAvg", "TotalLoadAvg", "TotalCondorLoadAvg"] {
        ad.set(name, 0.0);
    }
    for name in ["KeyboardIdle", "ConsoleIdle"] {
        ad.set(name, i64::from(i32::MAX));
    }
}
