//! `NEGOTIATOR_INFORM_STARTD`: telling a startd of a match, so that it shows the slot as Matched until it is claimed.

use std::sync::Arc;

use eyrie_host::HostLocal;
use eyrie_wire::{Address, Command};
use tokio::sync::Semaphore;

use crate::Negotiator;
use crate::protocol::SlotMatch;

/// The startds that are dialled at once.
static LINES: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(256));

/// The match does not wait for it, and stands if it fails.
pub(crate) fn startd(negotiator: &Arc<Negotiator>, slot_match: &SlotMatch) {
    let daemon = negotiator.daemon.clone();
    let slot = slot_match.slot.clone();
    let claim = slot_match.claim.clone();
    let time = negotiator.settings().timeout;
    negotiator.daemon.spawn(async move {
        let tell = async {
            let _line = LINES.acquire().await?;
            let address = slot.ad.string("StartdIpAddr").or_else(|| slot.ad.string("MyAddress")).unwrap_or_default();
            let mut stream = daemon.dial(&Address::parse(&address)?, Command::MATCH_INFO, None).await?;
            stream.send(stream.message().secret(&claim)).await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(())
        };
        if let Err(why) = tokio::time::timeout(time, tell).await.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!("cannot tell {:.200} of its match (NEGOTIATOR_INFORM_STARTD): {why}", slot.key);
        }
    });
}
