//! Bounds on the costly things that the negotiator does at once.

use tokio::sync::Semaphore;

pub(crate) struct NegotiatorPermits {
    /// A listing for `condor_userprio` holds a copy of the accounts until its reader has taken it.
    pub(crate) listings: Semaphore,
    /// A listing of one user's slots may need a download of the whole pool.
    pub(crate) slot_listings: Semaphore,
    /// Telling a startd of its match takes a connection.
    pub(crate) match_info: Semaphore,
}

impl Default for NegotiatorPermits {
    fn default() -> Self {
        Self { listings: Semaphore::new(8), slot_listings: Semaphore::new(1), match_info: Semaphore::new(256) }
    }
}
