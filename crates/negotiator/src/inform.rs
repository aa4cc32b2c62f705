//! `NEGOTIATOR_INFORM_STARTD`: telling a startd of a match, so that it shows the slot as Matched until it is claimed.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{Daemon, DialError};
use eyrie_store::AdRecord;
use eyrie_wire::{Address, BadAddress, Command, WireError};
use tokio::sync::Semaphore;
use tokio::time::error::Elapsed;

use crate::permits::NegotiatorPermits;
use crate::protocol::SlotMatch;

#[derive(Debug, thiserror::Error)]
enum MatchInfoError {
    #[error(transparent)]
    Address(#[from] BadAddress),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    TimedOut(#[from] Elapsed),
}

/// Sends `MATCH_INFO` from a task of its own. The match does not wait for it, and stands if it fails.
pub(crate) fn startd(
    daemon: &Arc<Daemon>,
    permits: &Arc<NegotiatorPermits>,
    slot_match: &SlotMatch,
    timeout: Duration,
) {
    let sender = daemon.clone();
    let permits = permits.clone();
    let slot = slot_match.slot.clone();
    let claim = slot_match.claim.clone();
    daemon.spawn(async move {
        let sending = tokio::time::timeout(timeout, send(&sender, &permits.match_info, &slot, &claim));
        if let Err(why) = sending.await.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!("cannot tell {:.200} of its match (NEGOTIATOR_INFORM_STARTD): {why}", slot.key);
        }
    });
}

async fn send(daemon: &Arc<Daemon>, permits: &Semaphore, slot: &AdRecord, claim: &str) -> Result<(), MatchInfoError> {
    let _permit = permits.acquire().await;
    let address = slot.ad.string("StartdIpAddr").or_else(|| slot.ad.string("MyAddress")).unwrap_or_default();
    let mut stream = daemon.dial(&Address::parse(&address)?, Command::MATCH_INFO, None).await?;
    Ok(stream.send(stream.message().secret(claim)).await?)
}
