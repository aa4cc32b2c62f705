//! Going on from the queue that the last run of the schedd has left.

use std::sync::Arc;

use eyrie_queue::{ClaimedSlot, JobRow, Placement, SavedJob, SavedRequest};
use eyrie_wire::Address;
use tracing::{info, warn};

use crate::database::{QueueChanges, QueueContents, QueueDb, ReserveUse, StoredJob};
use crate::queue::QueueHandle;
use crate::user_log::UserLogWriter;

/// Fills the queue, applies the users' changes whose effects were not saved, and completes the user logs.
pub(crate) fn restore_queue(contents: QueueContents, queue: &QueueHandle, user_log: &UserLogWriter) {
    let running = contents.jobs.iter().filter(|job| job.claim.is_some()).count();
    info!("the queue has {} jobs, of which {running} were running", contents.jobs.len());
    let with_ad = |(number, _)| Some((number, contents.clusters.get(&number)?.clone()));
    let clusters = contents.jobs_by_cluster().filter_map(with_ad).collect();
    let saved_job = |StoredJob { id, ad, claim }| {
        let placement = claim.map(|claim| Placement::from_stored(&ad, claim));
        SavedJob { id, ad, placement }
    };
    user_log.write_restored(contents.events);
    queue.apply_saved(SavedRequest {
        clusters,
        jobs: contents.jobs.into_iter().map(saved_job).collect(),
        users: Some(contents.users),
        changes: contents.user_changes.into_iter().map(|(_, change)| change).collect(),
    });
}

/// A startd that shared the schedd's port has moved along with it. Its old address may never answer, and its jobs would
/// then count as running for their whole leases. So its claims are given the new address, where it can say what it has.
pub(crate) fn follow_own_port(database: &mut QueueDb, contents: &mut QueueContents, own: &Address) {
    let port = Address::new(own.host(), own.port()).to_string();
    if contents.address == port {
        return;
    }
    let mut changes = QueueChanges { address: Some(port), ..QueueChanges::default() };
    if let Ok(former) = Address::parse(&contents.address) {
        for job in &mut contents.jobs {
            if let Some(moved) = job.claim.as_ref().and_then(|claim| moved_claim(claim, &former, own))
                && let Some(cluster) = contents.clusters.get(&job.id.cluster)
            {
                job.claim = Some(moved);
                let row = JobRow { ad: job.ad.clone(), cluster: cluster.clone(), claim: job.claim.clone() };
                changes.jobs.push((job.id, Some(row)));
            }
        }
        for (row, claim) in &mut contents.claims {
            if let Some(moved) = moved_claim(claim, &former, own) {
                changes.claims.push((*row, Some(moved.clone())));
                *claim = moved;
            }
        }
    }
    if let Err(why) = database.save(&[&changes], ReserveUse::None) {
        warn!("{why}");
    }
}

/// The stored claim at the new port, if its startd was behind the former one.
fn moved_claim(stored: &Arc<str>, former: &Address, own: &Address) -> Option<Arc<str>> {
    let claim = ClaimedSlot::parse(stored.clone())?;
    let startd = Address::parse(claim.startd()).ok()?;
    // A host behind a broker may have the same private address as this one.
    if startd.host() != former.host() || startd.port() != former.port() || startd.is_behind_ccb() {
        return None;
    }
    Some(ClaimedSlot::new(&own.clone().with("sock", startd.sock()?).to_string(), claim.claim_id()).to_stored())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_claims_behind_the_schedds_own_former_port_move() {
        let former = Address::parse("<10.0.0.1:9618>").unwrap();
        let own = Address::parse("<10.0.0.2:9618?sock=schedd>").unwrap();
        let after = |startd: &str| moved_claim(&format!("{startd} secret").into(), &former, &own);
        assert_eq!(after("<10.0.0.1:9618?sock=startd>").as_deref(), Some("<10.0.0.2:9618?sock=startd> secret"));
        for other in [
            "<10.0.0.3:9618?sock=startd>",
            "<10.0.0.1:9619?sock=startd>",
            "<10.0.0.1:9618?CCBID=10.9.9.9:9618%231&sock=startd>",
        ] {
            assert_eq!(after(other), None, "{other}");
        }
    }
}
