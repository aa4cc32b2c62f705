//! A match, and which of its slot's attributes only the negotiator may set.
//!
//! The startd accounts for a claim by these attributes, so the schedd believes neither a job nor a worker about them.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::attr;
use eyrie_job::view::NEGOTIATOR_PREFIX;

/// The negotiator adds these to a matched slot's ad. The startd leaves them out of the slots that it carves from it.
pub(super) const ACCOUNTING_ATTRIBUTES: [&str; 4] =
    [attr::REMOTE_POOL, attr::REMOTE_GROUP, attr::REMOTE_NEGOTIATING_GROUP, attr::REMOTE_AUTOREGROUP];
/// The limits against which the negotiator has counted the match. They cover only the first slot that is carved.
pub(crate) const MATCHED_CONCURRENCY_LIMITS: &str = "MatchedConcurrencyLimits";

/// A slot that the schedd may claim. It holds secrets, so it cannot be printed.
pub(crate) struct ReceivedMatch {
    pub(crate) claim_id: String,
    /// The claim ids of the dynamic slots that are to be preempted to make room.
    pub(crate) preempted_claims: Vec<String>,
    pub(crate) slot: MatchedSlot,
}

/// A slot as the negotiator matched it with a submitter.
#[derive(Clone, Default)]
pub(crate) struct MatchedSlot {
    /// It is empty for a claim that was found again after a restart.
    pub(crate) ad: Ad,
    pub(crate) submitter: Arc<str>,
    /// The slots that are carved from this one inherit these.
    negotiator_attributes: Ad,
}

impl ReceivedMatch {
    /// `claim_ids` are separated by spaces. The first is the slot's own.
    pub(crate) fn new(claim_ids: &str, slot: Ad, submitter: Arc<str>) -> Self {
        let mut negotiator_attributes = Ad::builder();
        for attribute in slot.iter().filter(|attribute| is_set_by_negotiator(attribute.name().as_str())) {
            negotiator_attributes.copy(attribute.name().as_str(), attribute);
        }
        let mut claim_ids = claim_ids.split_whitespace().map(String::from);
        Self {
            claim_id: claim_ids.next().unwrap_or_default(),
            preempted_claims: claim_ids.collect(),
            slot: MatchedSlot { negotiator_attributes: negotiator_attributes.build(), ad: slot, submitter },
        }
    }
}

impl MatchedSlot {
    /// The dynamic slot that the startd has carved from this one, and has described in `ad`.
    pub(super) fn carved(&self, ad: &Ad, startd: String) -> Self {
        self.derived(ad, startd, self.negotiator_attributes.clone())
    }

    /// What the startd says is left of this partitionable slot.
    pub(super) fn leftovers(&self, ad: &Ad, startd: String) -> Self {
        self.derived(ad, startd, self.negotiator_attributes.edit().remove(MATCHED_CONCURRENCY_LIMITS).build())
    }

    fn derived(&self, ad: &Ad, startd: String, negotiator_attributes: Ad) -> Self {
        let ad = without_negotiator_attributes(ad).set("MyAddress", startd).merge(&negotiator_attributes).build();
        Self { ad, submitter: self.submitter.clone(), negotiator_attributes }
    }
}

/// For an ad that comes from a user or a worker.
pub(super) fn without_negotiator_attributes(ad: &Ad) -> AdBuilder {
    let mut edited = ad.edit();
    for name in ad.iter().map(|attribute| attribute.name().as_str()).filter(|name| is_set_by_negotiator(name)) {
        edited.remove(name);
    }
    edited
}

fn is_set_by_negotiator(name: &str) -> bool {
    ACCOUNTING_ATTRIBUTES.iter().any(|listed| listed.eq_ignore_ascii_case(name))
        || MATCHED_CONCURRENCY_LIMITS.eq_ignore_ascii_case(name)
        || name.get(..NEGOTIATOR_PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(NEGOTIATOR_PREFIX))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn a_carved_slot_has_the_negotiators_accounting_and_the_leftovers_lose_its_limits() {
        let matched = ad(r#"RemoteGroup = "physics"; MatchedConcurrencyLimits = "licence""#);
        let matched = ReceivedMatch::new("own preempted", matched, "alice".into());
        assert_eq!(matched.preempted_claims, ["preempted"]);

        let from_worker = ad(r#"RemoteGroup = "other"; RemotePool = "far""#);
        let accounting = |slot: MatchedSlot| {
            ["RemoteGroup", "RemotePool", MATCHED_CONCURRENCY_LIMITS]
                .map(|name| slot.ad.value(name).to_string())
                .join(" ")
        };
        assert_eq!(accounting(matched.slot.carved(&from_worker, String::new())), r#""physics" undefined "licence""#);
        assert_eq!(accounting(matched.slot.leftovers(&from_worker, String::new())), r#""physics" undefined undefined"#);
    }
}
