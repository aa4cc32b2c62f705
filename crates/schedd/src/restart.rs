//! Going on from the queue that the last run of the schedd has left.

use std::sync::Arc;

use eyrie_wire::Address;
use tracing::{info, warn};

use crate::Schedd;
use crate::claim::Whereabouts;
use crate::ledger::{Changes, Contents, QueueDb, Room, Row};
use crate::queue::Taken;

impl Schedd {
    /// Gives the jobs that were running, each with its claim.
    pub(crate) fn restore(self: &Arc<Self>, contents: Contents) -> Vec<(Taken, Arc<str>)> {
        let Contents { clusters, jobs, letters, orders, .. } = contents;
        self.send_letters(letters, true);
        let mut queue = self.queue.lock();
        for jobs in jobs.chunk_by(|a, b| a.0.cluster == b.0.cluster) {
            let number = jobs[0].0.cluster;
            queue.insert_cluster(number, clusters.get(&number).cloned().unwrap_or_default(), jobs.len());
        }
        let count = jobs.len();
        let running = Vec::from_iter(
            jobs.into_iter().filter_map(|(id, ad, claim)| queue.insert(id, ad, claim.clone()).zip(claim)),
        );
        drop(queue);
        orders.iter().for_each(|(_, order)| self.apply_order(order));
        info!("the queue has {count} jobs, of which {} were running", running.len());
        running
    }
}

/// A startd that shared the schedd's port has moved along with it. Its old address may never answer, and its jobs would
/// then count as running for their whole leases. So its claims are given the new address, where it can say what it has.
pub(crate) fn follow_own_port(ledger: &mut QueueDb, contents: &mut Contents, own: &Address) {
    let port = Address::new(own.host(), own.port()).to_string();
    if contents.address == port {
        return;
    }
    let mut changes = Changes { address: Some(port), ..Changes::default() };
    if let Ok(former) = Address::parse(&contents.address) {
        for (id, ad, claim) in &mut contents.jobs {
            let moved = claim.as_deref().and_then(|claim| moved(claim, &former, own));
            if let Some((moved, cluster)) = moved.zip(contents.clusters.get(&id.cluster)) {
                *claim = Some(moved);
                changes.jobs.push((*id, Some(Row { ad: ad.clone(), cluster: cluster.clone(), claim: claim.clone() })));
            }
        }
        for (number, claim) in &mut contents.claims {
            if let Some(moved) = moved(claim, &former, own) {
                changes.claims.push((*number, Some(moved.clone())));
                *claim = moved;
            }
        }
    }
    if let Err(why) = ledger.save(&[&changes], Room::Free) {
        warn!("{why}");
    }
}

/// The claim at the new port, if its startd was behind the former one.
fn moved(claim: &str, former: &Address, own: &Address) -> Option<Arc<str>> {
    let (startd, claim_id) = claim.split_once(' ')?;
    let startd = Address::parse(startd).ok()?;
    // A host behind a broker may have the same private address as this one.
    let was_here = (startd.host(), startd.port()) == (former.host(), former.port()) && !startd.is_hidden();
    let sock = startd.sock().filter(|_| was_here)?;
    Some(Whereabouts::text(&own.clone().with("sock", sock).to_string(), claim_id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_claims_behind_the_schedds_own_former_port_move() {
        let [former, own] =
            ["<10.0.0.1:9618>", "<10.0.0.2:9618?sock=schedd>"].map(|text| Address::parse(text).unwrap());
        let after = |startd: &str| moved(&format!("{startd} secret"), &former, &own);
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
