//! The ads that startd cron jobs have printed, and which slots each is meant for.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, AdBuilder, EvalContext};
use eyrie_host::now;

use super::Job;
use crate::slot::SlotId;

/// A program that makes up new tags for ever must not fill the startd's memory.
const MAX_ADS: usize = 10_000;
const CONSTRAINT: &str = "SlotMergeConstraint";
/// The attributes by which an ad chooses its slots. They are not merged into a slot.
const SELECTORS: [&str; 5] = [CONSTRAINT, "SlotName", "Name", "SlotTypeID", "SlotID"];

/// By the name of the cron job and the ad's tag.
#[derive(Default)]
pub(crate) struct CronAds(BTreeMap<(String, String), CronAd>);

struct CronAd {
    printed: Ad,
    /// What a slot gets.
    attributes: Ad,
    /// From `STARTD_CRON_<name>_SLOTS`; empty for all.
    slots: Vec<usize>,
    has_selector: bool,
}

impl CronAds {
    /// True if the collectors should hear of it.
    pub(super) fn replace(&mut self, job: &Job, tag: &str, printed: AdBuilder, now: i64) -> bool {
        let key = (job.name.clone(), tag.to_owned());
        if self.0.len() >= MAX_ADS && !self.0.contains_key(&key) {
            tracing::warn!("the ad {tag:?} of the cron job {} is dropped: there are {MAX_ADS} tags already", job.name);
            return false;
        }
        let printed = printed.build();
        let is_new = self.0.get(&key).is_none_or(|old| old.printed.to_string() != printed.to_string());
        let mut attributes = printed.edit();
        for name in SELECTORS {
            attributes.remove(name);
        }
        if !job.prefix.is_empty() {
            attributes.set(&format!("{}LastUpdate", job.prefix), now);
        }
        let has_selector = SELECTORS.iter().any(|name| printed.attribute(name).is_some());
        self.0.insert(key, CronAd { printed, attributes: attributes.build(), slots: job.slots.clone(), has_selector });
        is_new
    }

    /// Drops the ads of cron jobs that the config no longer has.
    pub(crate) fn keep_those_of(&mut self, jobs: &[Job]) {
        self.0.retain(|(name, _), _| jobs.iter().any(|job| job.name == *name));
    }

    /// `describe` makes the slot's ad with the given cron ads in it.
    pub(crate) fn describe_slot(&self, id: SlotId, describe: impl Fn(&[&Ad]) -> Ad) -> Ad {
        let listed = || self.0.values().filter(|ad| ad.slots.is_empty() || ad.slots.contains(&id.0));
        let plain = describe(&Vec::from_iter(listed().filter(|ad| !ad.has_selector).map(|ad| &ad.attributes)));
        if !listed().any(|ad| ad.has_selector) {
            return plain;
        }
        describe(&Vec::from_iter(listed().filter(|ad| selects(&ad.printed, &plain)).map(|ad| &ad.attributes)))
    }
}

/// The first selector that the ad has decides.
fn selects(printed: &Ad, slot: &Ad) -> bool {
    if printed.attribute(CONSTRAINT).is_some() {
        return EvalContext::new(now()).my(printed).target(slot).attribute(&CONSTRAINT.into()).is_true();
    }
    if let Some(start) = printed.string("SlotName").or(printed.string("Name")).filter(|name| !name.is_empty()) {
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
        let jobs = Job::read_all(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        let mut ads = CronAds::default();
        let selectors =
            [(CONSTRAINT, "SlotID == 1"), ("SlotID", "2"), ("SlotName", "\"slot2@\""), ("SlotTypeID", "9"), ("X", "0")];
        for (tag, (name, value)) in ["A", "B", "C", "D", "E"].into_iter().zip(selectors) {
            let mut ad = Ad::builder();
            ad.set_text(name, value).set(tag, true);
            assert!(ads.replace(&jobs[0], tag, ad, 0));
        }
        for (number, expected) in [(1, "AE"), (2, "BCE")] {
            let slot = ads.describe_slot(SlotId(number, 0), |reports| {
                let mut ad = Ad::builder();
                ad.set("Name", format!("slot{number}@host")).set("SlotID", number as i64).set("SlotTypeID", 0);
                for report in reports {
                    ad.merge(report);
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
