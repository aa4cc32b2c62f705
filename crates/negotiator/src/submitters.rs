//! The schedds and their submitters, kept from round to round.

mod schedd_state;
mod submitter_state;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::EvalContext;
use eyrie_store::{AdRecord, AdSnapshot};
pub(crate) use schedd_state::ScheddState;
pub(crate) use submitter_state::{ListFreshness, SubmitterState};

use crate::NegotiatorSettings;
use crate::accountant::is_user_name;
use crate::last_round::ScheddContact;

/// One schedd, as this pool knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ScheddId {
    pub(crate) address: String,
    /// The schedd's name for this pool: empty at home, else the collector that it flocks to.
    pub(crate) tag: String,
}

#[derive(Default)]
pub(crate) struct SubmitterTable {
    seen: AdSnapshot,
    pub(crate) schedds: BTreeMap<ScheddId, ScheddState>,
}

impl SubmitterTable {
    /// A submitter whose ad is new is due to be asked. True if any ad has changed.
    pub(crate) fn follow(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) -> bool {
        let before = std::mem::replace(&mut self.seen, ads.clone());
        let changes: Vec<_> = ads.changes_since(&before).collect();
        changes.iter().filter_map(|[_, new]| *new).for_each(|record| self.enter(record, settings, now));
        for old in changes.iter().filter_map(|[old, _]| *old) {
            let Some((schedd, user)) = identify(old) else { continue };
            let Some(schedd_state) = self.schedds.get_mut(&schedd) else { continue };
            if schedd_state.submitters.get(&user).is_some_and(|submitter| Arc::ptr_eq(&submitter.record, old)) {
                schedd_state.submitters.remove(&user);
            }
        }
        if !changes.is_empty() {
            self.schedds
                .retain(|_, schedd_state| !schedd_state.submitters.is_empty() || schedd_state.busy_since().is_some());
        }
        !changes.is_empty()
    }

    /// For a cycle: everybody is asked again, and every request is tried on every slot.
    pub(crate) fn renew(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) {
        self.follow(ads.clone(), settings, now);
        ads.iter().for_each(|record| self.enter(record, settings, now));
        self.schedds.values_mut().flat_map(|schedd_state| schedd_state.submitters.values_mut()).for_each(|submitter| {
            submitter.reasons.fill(None);
            submitter.out_of_time = false;
        });
    }

    /// For when the lists lack an attribute that slots have come to refer to.
    pub(crate) fn outdate(&mut self) {
        for submitter in self.schedds.values_mut().flat_map(|schedd_state| schedd_state.submitters.values_mut()) {
            if submitter.is_waiting() && submitter.freshness != ListFreshness::BeingRead {
                (submitter.is_due, submitter.freshness) = (true, ListFreshness::Old);
                submitter.reasons.fill(None);
            }
        }
    }

    /// Whether an ad has changed since it last followed.
    pub(crate) fn lags(&self, ads: &AdSnapshot) -> bool {
        ads.changes_since(&self.seen).next().is_some()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &SubmitterState)> {
        self.schedds.values().flat_map(|schedd_state| &schedd_state.submitters)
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
            Some(rule) if !rule.eval(&context).is_true() => Some(ScheddContact::Excluded),
            _ => (record.ad.boolean("SkipMatchmaking") == Some(true)).then_some(ScheddContact::Skipped),
        };
        let submitter = self
            .schedds
            .entry(schedd)
            .or_default()
            .submitters
            .entry(user)
            .or_insert_with(|| SubmitterState::new(record.clone()));
        submitter.advertised(record.clone(), barred);
    }
}

fn identify(AdRecord { ad, .. }: &AdRecord) -> Option<(ScheddId, String)> {
    let user = ad.string("Name").filter(|name| is_user_name(name))?;
    let address = ad.string("ScheddIpAddr")?;
    Some((ScheddId { address: address.into(), tag: ad.string("SubmitterTag").unwrap_or_default().into() }, user.into()))
}
