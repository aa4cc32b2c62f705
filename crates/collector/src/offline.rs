//! Slots whose machine is away: offline (asleep, by its own word) or absent (expired, but worth remembering).

use eyrie_classad::{Ad, AdBuilder, EvalContext, Secrets};
use eyrie_host::now;
use eyrie_store::{AdKind, AdRecord, StoreFull};
use tracing::warn;

use crate::Collector;

#[derive(Debug, thiserror::Error)]
enum KeptAdError {
    #[error("it has no {0}")]
    NoKey(&'static str),
    #[error(transparent)]
    Full(#[from] StoreFull),
}

impl Collector {
    /// The absent ad that an expired slot leaves behind, if `ABSENT_REQUIREMENTS` is true for it.
    pub(crate) fn as_absent(&self, record: &AdRecord, now: i64) -> Option<AdRecord> {
        let settings = self.settings();
        let requirements = settings.absent.as_ref()?;
        if self.journal.is_none()
            || record.ad.boolean("Absent") == Some(true)
            || !requirements.eval(&EvalContext::new(now).my(&record.ad)).is_true()
        {
            return None;
        }
        let mut ad = record.ad.edit();
        ad.set("Absent", true).set("ClassAdLifetime", settings.absent_lifetime);
        let ad = ad.set("LastHeardFrom", now).set("MyCurrentTime", now).build();
        Some(AdRecord { origin: record.origin, ..self.kept(record.key.clone(), ad) })
    }

    /// Stores the ads that were read from `COLLECTOR_PERSISTENT_AD_LOG`.
    pub(crate) fn restore(&self, ads: Vec<Ad>) {
        if self.journal.is_none() && self.settings().absent.is_some() {
            warn!("ABSENT_REQUIREMENTS has no effect until COLLECTOR_PERSISTENT_AD_LOG is set");
        }
        for ad in ads {
            if let Err(why) = self.put_kept(ad) {
                warn!("an ad in COLLECTOR_PERSISTENT_AD_LOG was skipped: {why}");
            }
        }
        // Some that were saved for the restart may have expired meanwhile.
        self.expire(now());
        self.save_offline_ads();
    }

    /// Brings `COLLECTOR_PERSISTENT_AD_LOG` up to date. It waits for the disk.
    pub(crate) fn save_offline_ads(&self) {
        let Some(journal) = &self.journal else { return };
        if let Err(why) = journal.lock().follow(self.store.snapshot(&AdKind::Slot), is_away) {
            warn!("{why}");
        }
    }

    fn put_kept(&self, ad: Ad) -> Result<(), KeptAdError> {
        let key = AdKind::Slot.key(&ad).map_err(KeptAdError::NoKey)?;
        self.store.put(&AdKind::Slot, self.kept(key.into(), ad))?;
        Ok(())
    }

    /// The record of a slot that is away. It has no claim id.
    fn kept(&self, key: Box<str>, ad: Ad) -> AdRecord {
        let expires = self.settings().expiry(&ad, now());
        AdRecord { key, ad, secrets: Secrets::default(), private: None, expires, origin: self.origin }
    }
}

pub(crate) fn is_away(record: &AdRecord) -> bool {
    ["Offline", "Absent"].iter().any(|name| record.ad.boolean(name) == Some(true))
}

/// Makes the ad of a machine that goes to sleep look idle, so that a job can match it and have it woken.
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
