//! The schedds and their submitters, kept from round to round.
//!
//! `schedd_state` paces the exchanges with one schedd, and `submitter_state` holds one submitter's requests.

mod schedd_state;
mod submitter_state;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::EvalContext;
use eyrie_store::{AdRecord, AdSnapshot};
use eyrie_why::ScheddContact;
pub(crate) use schedd_state::ScheddState;
pub(crate) use submitter_state::{ListFreshness, MatchDelivery, RetryScope, SubmitterState};

use crate::NegotiatorSettings;
use crate::accountant::is_user_name;
use crate::schedds::ScheddId;

#[derive(Default)]
pub(crate) struct SubmitterTable {
    /// The submitter ads that the table stands for.
    seen: AdSnapshot,
    pub(crate) schedds: BTreeMap<ScheddId, ScheddState>,
}

impl SubmitterTable {
    /// Catches up with the submitter ads. A submitter whose ad is new becomes due to be asked. True if any ad has
    /// changed.
    pub(crate) fn follow(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) -> bool {
        let before = std::mem::replace(&mut self.seen, ads.clone());
        let changes: Vec<_> = ads.changes_since(&before).collect();
        for record in changes.iter().filter_map(|[_, new]| *new) {
            self.enter(record, settings, now);
        }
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

    /// Starts a cycle: every submitter will be asked again, and every request tried on every slot.
    pub(crate) fn renew(&mut self, ads: AdSnapshot, settings: &NegotiatorSettings, now: i64) {
        self.follow(ads.clone(), settings, now);
        for record in ads.iter() {
            self.enter(record, settings, now);
        }
        for submitter in self.iter_mut() {
            submitter.reasons.fill(None);
            submitter.out_of_time = false;
        }
    }

    /// Has the waiting requests read again, because they lack an attribute that has become significant.
    pub(crate) fn outdate(&mut self) {
        for submitter in self.iter_mut() {
            if submitter.is_waiting() && submitter.freshness != ListFreshness::BeingRead {
                submitter.is_due = true;
                submitter.freshness = ListFreshness::Old;
                submitter.reasons.fill(None);
            }
        }
    }

    /// Whether `ads` has a change that the table has not followed yet.
    pub(crate) fn lags(&self, ads: &AdSnapshot) -> bool {
        ads.changes_since(&self.seen).next().is_some()
    }

    /// Every submitter, with its name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &SubmitterState)> {
        self.schedds.values().flat_map(|schedd_state| &schedd_state.submitters)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut SubmitterState> {
        self.schedds.values_mut().flat_map(|schedd| schedd.submitters.values_mut())
    }

    /// Takes in one submitter ad.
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
