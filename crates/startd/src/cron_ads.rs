//! The ads that startd cron jobs have printed, and which slots each is meant for.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, AdBuilder, EvalContext};
use eyrie_host::now;

use crate::settings::CronJobSettings;
use crate::slot_id::SlotId;

/// A program that makes up new tags for ever must not fill the startd's memory.
const MAX_ADS: usize = 10_000;
const CONSTRAINT: &str = "SlotMergeConstraint";
/// The attributes by which an ad chooses its slots. They are not merged into a slot.
const SELECTORS: [&str; 5] = [CONSTRAINT, "SlotName", "Name", "SlotTypeID", "SlotID"];

#[derive(Default)]
pub(crate) struct CronAds(BTreeMap<CronAdKey, CronAd>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CronAdKey {
    job_name: String,
    /// What tells apart the ads of one cron job. It may be empty.
    tag: String,
}

struct CronAd {
    printed: Ad,
    /// What a slot gets of the printed ad.
    attributes: Ad,
    /// The numbers in `STARTD_CRON_<name>_SLOTS`. The ad is for all slots if there are none.
    slots: Vec<usize>,
    has_selector: bool,
}

impl CronAds {
    /// Stores an ad in place of the last one of its job and tag. Returns true if the collectors should hear of it.
    pub(crate) fn replace(&mut self, job: &CronJobSettings, tag: &str, printed: AdBuilder, now: i64) -> bool {
        let key = CronAdKey { job_name: job.name.clone(), tag: tag.to_owned() };
        if self.0.len() >= MAX_ADS && !self.0.contains_key(&key) {
            tracing::warn!("the ad {tag:?} of the cron job {} is dropped: there are {MAX_ADS} tags already", job.name);
            return false;
        }
        let printed = printed.build();
        let has_changed = self.0.get(&key).is_none_or(|old| old.printed.to_string() != printed.to_string());
        let mut attributes = printed.edit();
        for name in SELECTORS {
            attributes.remove(name);
        }
        if !job.prefix.is_empty() {
            attributes.set(&format!("{}LastUpdate", job.prefix), now);
        }
        let has_selector = SELECTORS.iter().any(|name| printed.attribute(name).is_some());
        self.0.insert(key, CronAd { printed, attributes: attributes.build(), slots: job.slots.clone(), has_selector });
        has_changed
    }

    /// Drops the ads of all other cron jobs than these.
    pub(crate) fn retain_jobs(&mut self, jobs: &[CronJobSettings]) {
        self.0.retain(|key, _| jobs.iter().any(|job| job.name == key.job_name));
    }

    /// Makes a slot's ad by calling `describe` with the cron ads that are meant for the slot.
    ///
    /// A selector needs the slot's ad, so if there is one, `describe` is first called without the ads that have one.
    pub(crate) fn describe_slot(&self, id: SlotId, describe: impl Fn(&[&Ad]) -> Ad) -> Ad {
        let listed = || self.0.values().filter(|ad| ad.slots.is_empty() || ad.slots.contains(&id.number));
        let plain = describe(&Vec::from_iter(listed().filter(|ad| !ad.has_selector).map(|ad| &ad.attributes)));
        if !listed().any(|ad| ad.has_selector) {
            return plain;
        }
        describe(&Vec::from_iter(listed().filter(|ad| selects(&ad.printed, &plain)).map(|ad| &ad.attributes)))
    }

    /// Each ad as it was printed, under the name of its job and its tag.
    pub(crate) fn printed(&self) -> impl Iterator<Item = (String, &Ad)> {
        self.0.iter().map(|(CronAdKey { job_name, tag }, ad)| {
            let name = if tag.is_empty() { job_name.clone() } else { format!("{job_name}.{tag}") };
            (name, &ad.printed)
        })
    }
}

/// Whether a cron ad is meant for a slot. The first selector that the ad has decides.
fn selects(printed: &Ad, slot: &Ad) -> bool {
    if printed.attribute(CONSTRAINT).is_some() {
        return EvalContext::new(now()).my(printed).target(slot).attribute(&CONSTRAINT.into()).is_true();
    }
    if let Some(start) = printed.string("SlotName").or(printed.string("Name"))
        && !start.is_empty()
    {
        return slot.string("Name").is_some_and(|name| name.starts_with(&*start));
    }
    ["SlotTypeID", "SlotID"].iter().find_map(|name| Some(printed.int(name)? == slot.int(name)?)).unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use eyrie_config::{Config, ConfigSource};

    use super::*;

    #[test]
    fn each_tagged_ad_reaches_the_slots_that_it_selects() {
        let text = "STARTD_CRON_JOBLIST = probe\nSTARTD_CRON_probe_EXECUTABLE = /probe\nSTARTD_CRON_probe_PERIOD = 1";
        let jobs =
            CronJobSettings::read_all(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        let mut ads = CronAds::default();
        let selectors =
            [(CONSTRAINT, "SlotID == 1"), ("SlotID", "2"), ("SlotName", "\"slot2@\""), ("SlotTypeID", "9"), ("X", "0")];
        for (tag, (name, value)) in ["A", "B", "C", "D", "E"].into_iter().zip(selectors) {
            let mut ad = Ad::builder();
            ad.set_text(name, value).set(tag, true);
            assert!(ads.replace(&jobs[0], tag, ad, 0));
        }
        for (number, expected) in [(1, "AE"), (2, "BCE")] {
            let slot = ads.describe_slot(SlotId::new(number), |cron_ads| {
                let mut ad = Ad::builder();
                ad.set("Name", format!("slot{number}@host")).set("SlotID", number as i64).set("SlotTypeID", 0);
                for cron_ad in cron_ads {
                    ad.merge(cron_ad);
                }
                ad.build()
            });
            assert_eq!(
                String::from_iter(["A", "B", "C", "D", "E"].into_iter().filter(|tag| slot.attribute(tag).is_some())),
                expected
            );
            assert!(slot.attribute(CONSTRAINT).is_none());
        }
    }
}
