//! The ways in which a `CCB_REQUEST` can fail, relayed or not.

use std::time::Duration;

use eyrie_wire::{Stream, WireError};

use crate::request_queue::TargetFailure;

/// Why a request failed. The requester is told, and it is logged.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CcbRefusal {
    #[error("this collector is not a broker, since its ENABLE_CCB_SERVER is false")]
    Off,
    #[error("the request lacks {0}")]
    Incomplete(&'static str),
    #[error("the daemon is behind a tunnel of brokers, which Eyrie does not support")]
    Tunnel,
    #[error("no daemon is connected with the CCB id {0}; it may have exited, or have a new address")]
    NotFound(u64),
    #[error(transparent)]
    TargetFailure(#[from] TargetFailure),
    #[error("the daemon did not answer within {} s", .0.as_secs())]
    Late(Duration),
    #[error("both ends are hidden, and the broker's CCB_SERVER_STREAMING is false")]
    NoRelay,
    #[error("the broker has reached its {0}")]
    Limit(&'static str),
    #[error("the requester has gone")]
    Abandoned,
    #[error(transparent)]
    Wire(#[from] WireError),
}

/// Waits for `work`, but gives up when the time is up or the requester leaves. A requester that waits has nothing to
/// say, so anything from it means that it has hung up.
pub(crate) async fn while_waiting<T>(
    requester: &mut Stream,
    timeout: Duration,
    work: impl Future<Output = Result<T, CcbRefusal>>,
) -> Result<T, CcbRefusal> {
    tokio::select! {
        done = tokio::time::timeout(timeout, work) => done.unwrap_or(Err(CcbRefusal::Late(timeout))),
        _ = requester.readable() => Err(CcbRefusal::Abandoned),
    }
}
