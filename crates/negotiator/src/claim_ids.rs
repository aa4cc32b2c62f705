//! The claim ids of a slot. Whoever learns one can claim the slot.

use eyrie_store::AdRecord;

/// The most claim ids that are read of one slot, which is more than any machine has cores.
const MAX_CLAIM_IDS: usize = 4096;

/// The slot's one claim id, or under a consumption policy one for each job that it may take.
pub(crate) fn of(slot: &AdRecord) -> Vec<String> {
    let Some(private) = &slot.private else { return Vec::new() };
    let mut ids: Vec<_> = match private.secrets.expose("ClaimIdList") {
        Some(list) => list.split([' ', ',']).take(MAX_CLAIM_IDS).map(String::from).collect(),
        None => Vec::from_iter(["ClaimId", "Capability"].iter().find_map(|name| private.secrets.expose(name))),
    };
    ids.retain(|id| !id.is_empty());
    ids
}

/// The name and claim id of each dynamic slot of a partitionable one.
pub(crate) fn of_children(slot: &AdRecord) -> Vec<(String, String)> {
    let ids = slot.private.as_ref().and_then(|private| private.secrets.expose_list("ChildClaimIds"));
    match (slot.ad.value("ChildName").strings(), ids) {
        (Some(names), Some(ids)) if names.len() == ids.len() => {
            names.into_iter().zip(ids).take(MAX_CLAIM_IDS).collect()
        }
        _ => Vec::new(),
    }
}
