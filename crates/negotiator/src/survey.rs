//! One pass over the pool's ads: who holds what, which slots are free, and who has jobs waiting.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use eyrie_matchmaker::{Significant, Slot, Standing};
use eyrie_store::Record;
use foldhash::HashMap;

use crate::Settings;
use crate::accounts::{Usage, is_user_name};
use crate::pool::Pool;

#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) total_slots: usize,
    pub(crate) pool_weight: f64,
    pub(crate) least_weight: f64,
    /// The slots that can be handed out, and in the same order their records, which hold the claim ids.
    pub(crate) free: Vec<Slot>,
    pub(crate) records: Vec<Arc<Record>>,
    /// Everybody who holds a slot or has jobs.
    pub(crate) usage: HashMap<String, Usage>,
    /// The submitters that have idle jobs.
    pub(crate) waiting: BTreeMap<Schedd, Vec<Waiting>>,
    /// The job attributes that schedds must send, separated by commas.
    pub(crate) significant: String,
}

/// One schedd, as this pool knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Schedd {
    pub(crate) address: String,
    /// The schedd's name for this pool: empty at home, else the collector that it flocks to.
    pub(crate) tag: String,
}

#[derive(Clone)]
pub(crate) struct Waiting {
    pub(crate) user: String,
    pub(crate) idle_jobs: usize,
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<Record>,
}

/// The slots whose claim ids are with a schedd, though the collector does not show it yet. By the record's key.
#[derive(Default)]
pub(crate) struct HandedOut(HashMap<Box<str>, (Arc<Record>, String)>);

impl Survey {
    pub(crate) fn take(pool: &Pool, handed_out: &mut HandedOut, settings: &Settings, now: i64) -> Self {
        let mut survey = Self { least_weight: f64::MAX, ..Self::default() };
        let mut significant = Significant::new(&settings.policy);
        // What is not put back has been advertised again, or has left the pool.
        let mut earlier = std::mem::take(&mut handed_out.0);
        for record in pool.slots().filter(|record| record.expires >= now) {
            let standing = Standing::of(&record.ad);
            if standing == Standing::Absent {
                continue;
            }
            let weight = settings.policy.weight(&record.ad, now);
            survey.total_slots += 1;
            survey.pool_weight += weight;
            survey.least_weight = survey.least_weight.min(weight);
            significant.add(&record.ad, &standing);
            match standing {
                Standing::Used(user) => survey.usage_of(&user).add(weight),
                Standing::Free => match earlier.remove(&record.key).filter(|(old, _)| is_same_update(old, record)) {
                    Some((_, user)) => {
                        survey.usage_of(&user).add(weight);
                        handed_out.remember(record, user);
                    }
                    None => survey.offer(record, weight),
                },
                Standing::Withheld | Standing::Absent => {}
            }
        }
        let names = significant.into_names();
        let names = names.iter().filter(|name| !settings.insignificant.contains(name));
        survey.significant = names.map(Name::as_str).collect::<Vec<_>>().join(",");
        pool.submitters().filter(|record| record.expires >= now).for_each(|record| survey.add_submitter(record));
        survey
    }

    fn offer(&mut self, record: &Arc<Record>, weight: f64) {
        if claim_id(record).is_none() {
            return;
        }
        if record.ad.attribute("ConsumptionCpus").is_some() {
            tracing::warn!(
                "slot {:.200} has a consumption policy, which Eyrie does not apply yet; it is matched whole, once a cycle",
                record.key
            );
        }
        self.free.push(Slot { ad: record.ad.clone(), weight });
        self.records.push(record.clone());
    }

    fn add_submitter(&mut self, record: &Arc<Record>) {
        let ad = &record.ad;
        let (Some(user), Some(address)) =
            (ad.string("Name").filter(|name| is_user_name(name)), ad.string("ScheddIpAddr"))
        else {
            tracing::warn!(
                "ignoring submitter ad {:.200?}: it needs ScheddIpAddr, and a Name without spaces",
                record.key
            );
            return;
        };
        let [idle_jobs, running] = ["IdleJobs", "RunningJobs"].map(|name| ad.int(name).unwrap_or(0).clamp(0, 1 << 31));
        if idle_jobs + running > 0 {
            self.usage_of(&user);
        }
        if idle_jobs > 0 && ad.boolean("SkipMatchmaking") != Some(true) {
            let schedd = Schedd { address: address.into(), tag: ad.string("SubmitterTag").unwrap_or_default().into() };
            let waiting = Waiting { user: user.into(), idle_jobs: idle_jobs as usize, record: record.clone() };
            self.waiting.entry(schedd).or_default().push(waiting);
        }
    }

    fn usage_of(&mut self, user: &str) -> &mut Usage {
        self.usage.entry(user.to_owned()).or_default()
    }
}

impl HandedOut {
    pub(crate) fn remember(&mut self, slot: &Arc<Record>, user: String) {
        self.0.insert(slot.key.clone(), (slot.clone(), user));
    }

    /// For a match that never left this process.
    pub(crate) fn take_back(&mut self, slot: &Record) {
        if self.0.get(&slot.key).is_some_and(|(known, _)| is_same_update(known, slot)) {
            self.0.remove(&slot.key);
        }
    }
}

/// Whoever learns this can claim the slot.
pub(crate) fn claim_id(slot: &Record) -> Option<Cow<'_, str>> {
    let secrets = &slot.private.as_ref()?.secrets;
    secrets.expose("ClaimId").or_else(|| secrets.expose("Capability")).filter(|id| !id.is_empty())
}

fn is_same_update(old: &Record, new: &Record) -> bool {
    let stamp = |ad: &Ad| ["LastHeardFrom", "UpdateSequenceNumber", "DaemonStartTime"].map(|name| ad.int(name));
    stamp(&old.ad) == stamp(&new.ad) && claim_id(old) == claim_id(new)
}

#[cfg(test)]
pub(crate) mod tests {
    use eyrie_classad::Secrets;

    use super::*;
    use crate::settings::tests::settings;

    /// Attributes are separated by `;`.
    pub(crate) fn ad(text: &str) -> (Ad, Secrets) {
        Ad::from_lines(&text.split(';').map(str::trim).collect::<Vec<_>>(), &[]).unwrap()
    }

    /// Slots named `s0`, `s1` and so on, each with a claim id.
    pub(crate) fn pool(slots: &[&str]) -> Pool {
        let named = |n, rest: &str| ad(&format!(r#"MyType = "Machine"; Name = "s{n}"; MyAddress = "<a:1>"; {rest}"#));
        let private = (0..slots.len()).map(|n| named(n, &format!(r#"ClaimId = "claim{n}""#))).collect();
        Pool::join(slots.iter().enumerate().map(|(n, rest)| named(n, rest)).collect(), private)
    }

    fn survey(pool: &Pool, handed_out: &mut HandedOut) -> Survey {
        Survey::take(pool, handed_out, &settings("").unwrap(), 0)
    }

    #[test]
    fn usage_is_rebuilt_from_claimed_slots_and_only_live_free_slots_are_offered() {
        let claimed = r#"State = "Claimed"; RemoteUser = "ann"; Cpus = 4"#;
        let slots = [claimed, claimed, "Offline = true", "Absent = true", "Cpus = 2", r#"MyAddress = "<other:1>""#];
        let survey = survey(&pool(&slots), &mut HandedOut::default());
        assert_eq!(survey.usage["ann"], Usage { slots: 2, weight: 8.0 });
        assert_eq!((survey.total_slots, survey.pool_weight), (5, 12.0));
        assert_eq!(survey.records.iter().map(|slot| claim_id(slot).unwrap()).collect::<Vec<_>>(), ["claim4"]);
    }

    #[test]
    fn a_slot_that_was_handed_out_is_charged_and_withheld_until_it_is_advertised_again() {
        let (mut handed_out, first) = (HandedOut::default(), pool(&["UpdateSequenceNumber = 1"]));
        let slot = survey(&first, &mut handed_out).records.remove(0);
        handed_out.remember(&slot, "ann".into());
        for _ in 0..2 {
            let again = survey(&first, &mut handed_out);
            assert_eq!((again.free.len(), again.usage["ann"].slots), (0, 1));
        }
        assert_eq!(survey(&pool(&["UpdateSequenceNumber = 2"]), &mut handed_out).free.len(), 1);
        assert!(handed_out.0.is_empty());
    }

    #[test]
    fn the_administrator_can_remove_significant_attributes() {
        let pool = pool(&["Start = TARGET.Project && TARGET.DiskUsage && slot2_State && Owner"]);
        assert_eq!(
            survey(&pool, &mut HandedOut::default()).significant.split(',').collect::<Vec<_>>(),
            ["Cpus", "Memory", "Owner", "Project"]
        );
    }
}
