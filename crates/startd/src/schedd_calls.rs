//! The two commands that a startd sends to the schedd of a claim: `ALIVE` and `RELEASE_CLAIM`.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{ClaimId, Daemon, DialError};
use eyrie_wire::{Address, Command, Stream, WireError};
use tokio::time::timeout;
use tracing::debug;

use crate::claim::StartdClaim;
use crate::claim_id::ClaimIdText;

const SCHEDD_CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A schedd's answer to an `ALIVE` for a claim that it does not have.
const NO_SUCH_CLAIM: i64 = -1;

/// What is needed to call a schedd about one claim, without holding the machine's lock.
pub(crate) struct ScheddCall {
    daemon: Arc<Daemon>,
    schedd: Address,
    pub(crate) claim_id: ClaimIdText,
    session: Option<ClaimId>,
}

pub(crate) enum AliveReply {
    HasClaim,
    HasNoClaim,
}

#[derive(Debug, thiserror::Error)]
enum ScheddCallError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
}

impl ScheddCall {
    pub(crate) fn about(claim: &StartdClaim, daemon: &Arc<Daemon>) -> Self {
        Self {
            daemon: daemon.clone(),
            schedd: claim.request.schedd.clone(),
            claim_id: claim.id.text.clone(),
            session: claim.id.session.clone(),
        }
    }

    /// Asks whether the schedd still has the claim. Returns `None` if it does not answer.
    pub(crate) async fn alive(&self) -> Option<AliveReply> {
        let call = async { Ok(self.send(Command::ALIVE).await?.receive().await?.int()?) };
        let answer = within_timeout(Command::ALIVE, call).await?;
        Some(if answer == NO_SUCH_CLAIM { AliveReply::HasNoClaim } else { AliveReply::HasClaim })
    }

    /// Tells the schedd that the claim has ended.
    pub(crate) async fn release_claim(&self) {
        within_timeout(Command::RELEASE_CLAIM, self.send(Command::RELEASE_CLAIM)).await;
    }

    async fn send(&self, command: Command) -> Result<Stream, ScheddCallError> {
        let mut stream = self.daemon.dial(&self.schedd, command, self.session.as_ref()).await?;
        stream.send(stream.message().secret(self.claim_id.expose())).await?;
        Ok(stream)
    }
}

async fn within_timeout<T>(command: Command, call: impl Future<Output = Result<T, ScheddCallError>>) -> Option<T> {
    let outcome = timeout(SCHEDD_CALL_TIMEOUT, call).await.ok()?;
    outcome.inspect_err(|why| debug!("{command} did not reach the schedd: {why}")).ok()
}
