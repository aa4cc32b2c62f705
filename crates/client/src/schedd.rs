//! One schedd as a tool sees it. Its requests are in `query`, `act` and `qmgmt`, one module for each protocol.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{DaemonClient, DialError};
use eyrie_wire::{Address, Command, Stream};

/// How long a schedd may take over one answer. It may be silent for most of a search of a long history, and HTCondor's
/// does all the work of a large cluster at the commit.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

/// Lists, submits, edits and acts on the jobs of one schedd. Each request opens a connection of its own.
#[derive(Clone)]
pub struct ScheddClient {
    /// What messages call the schedd.
    pub name: String,
    pub address: Address,
    client: Arc<DaemonClient>,
}

impl ScheddClient {
    /// For a schedd whose address is known. [`PoolClient::find_schedd`](crate::PoolClient::find_schedd) looks one up.
    pub fn new(client: Arc<DaemonClient>, name: impl Into<String>, address: Address) -> Self {
        Self { name: name.into(), address, client }
    }

    pub(crate) async fn connect(&self, command: Command) -> Result<Stream, DialError> {
        let mut stream = self.client.dial(&self.address, command, None).await?;
        stream.set_timeout(ANSWER_TIMEOUT);
        Ok(stream)
    }
}
