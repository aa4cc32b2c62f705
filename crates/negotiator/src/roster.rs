//! The schedds and their submitters, kept from round to round.

mod desk;
mod queue;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use desk::Desk;
use eyrie_classad::EvalContext;
use eyrie_store::{AdRecord, AdSnapshot};
pub(crate) use queue::{Freshness, Queue};

use crate::NegotiatorSettings;
use crate::accounts::is_user_name;
use crate::findings::Contact;

/// One schedd, as this pool knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Schedd {
    pub(crate) address: String,
    /// The schedd's name for this pool: empty at home, else the collector that it flocks to.
    pub(crate) tag: String,
}

#[derive(Default)]
pub(crate) struct Roster {
    seen: AdSnapshot,
    pub(crate) desks: BTreeMap<Schedd, Desk>,
}

impl Roster {
    /// A submitter whose ad is new is due to be asked. True if any ad has changed.
    pub(crate) fn follow(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) -> bool {
        let before = std::mem::replace(&mut self.seen, ads.clone());
        let changes: Vec<_> = ads.changes_since(&before).collect();
        changes.iter().filter_map(|[_, new]| *new).for_each(|record| self.enter(record, settings, now));
        for old in changes.iter().filter_map(|[old, _]| *old) {
            let Some((schedd, user)) = identify(old) else { continue };
            let Some(desk) = self.desks.get_mut(&schedd) else { continue };
            if desk.queues.get(&user).is_some_and(|queue| Arc::ptr_eq(&queue.record, old)) {
                desk.queues.remove(&user);
            }
        }
        if !changes.is_empty() {
            self.desks.retain(|_, desk| !desk.queues.is_empty() || desk.busy_since().is_some());
        }
        !changes.is_empty()
    }

    /// For a cycle: everybody is asked again, and every request is tried on every slot.
    pub(crate) fn renew(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) {
        self.follow(ads.clone(), settings, now);
        ads.iter().for_each(|record| self.enter(record, settings, now));
        self.desks.values_mut().flat_map(|desk| desk.queues.values_mut()).for_each(|queue| {
            queue.reasons.fill(None);
            queue.out_of_time = false;
        });
    }

    /// For when the lists lack an attribute that slots have come to refer to.
    pub(crate) fn outdate(&mut self) {
        for queue in self.desks.values_mut().flat_map(|desk| desk.queues.values_mut()) {
            if queue.is_waiting() && queue.freshness != Freshness::BeingRead {
                (queue.is_due, queue.freshness) = (true, Freshness::Old);
                queue.reasons.fill(None);
            }
        }
    }

    /// Whether an ad has changed since it last followed.
    pub(crate) fn lags(&self, ads: &AdSnapshot) -> bool {
        ads.changes_since(&self.seen).next().is_some()
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = (&String, &Queue)> {
        self.desks.values().flat_map(|desk| &desk.queues)
    }

    fn enter(&mut self, record: &Arc<AdRecord>, settings: &NegotiatorSettings, now: i64) {
        let Some((schedd, user)) = identify(record) else {
            let key = &record.key;
            return tracing::warn!(
                "ignoring submitter ad {key:.200?}: it needs ScheddIpAddr, and a Name without spaces"
            );
        };
        let context = EvalContext::new(now).my(&record.ad);
        let barred = match &settings.submitter_constraint {
            Some(rule) if !rule.eval(&context).is_true() => Some(Contact::Excluded),
            _ => (record.ad.boolean("SkipMatchmaking") == Some(true)).then_some(Contact::Skipped),
        };
        let queue =
            self.desks.entry(schedd).or_default().queues.entry(user).or_insert_with(|| Queue::new(record.clone()));
        queue.advertised(record.clone(), barred);
    }
}

fn identify(AdRecord { ad, .. }: &AdRecord) -> Option<(Schedd, String)> {
    let user = ad.string("Name").filter(|name| is_user_name(name))?;
    let address = ad.string("ScheddIpAddr")?;
    Some((Schedd { address: address.into(), tag: ad.string("SubmitterTag").unwrap_or_default().into() }, user.into()))
}
