//! Moving one job's files between a tool and the job's directory in `SPOOL`.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::{CommandError, Daemon};
use eyrie_job::{JobId, TransferDirection, attr};
use eyrie_transfer::{TransferContext, TransferQueue};
use eyrie_wire::{Stream, Version};

use crate::spool::Spool;

#[derive(Clone)]
pub(crate) struct SpoolTransfer {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) spool: Spool,
    pub(crate) transfer_queue: Arc<TransferQueue>,
}

impl SpoolTransfer {
    /// Receives the job's input, or sends its output, with its owner's rights.
    pub(super) async fn run(
        &self,
        stream: &mut Stream,
        peer_version: Version,
        direction: TransferDirection,
        id: JobId,
        job: &Ad,
    ) -> Result<(), CommandError> {
        let sandbox = self.spool.owners_sandbox(id, job).await.map_err(|why| CommandError::Refused(why.to_string()))?;
        let context = TransferContext {
            queue: &self.transfer_queue,
            link: None,
            peer_version,
            peer_name: &job.string(attr::OWNER).unwrap_or_default(),
            own_name: &self.daemon.hostname(),
            progress: &mut drop,
        };
        let moved = match direction {
            TransferDirection::Input => sandbox.receive_spooled(stream, context).await,
            TransferDirection::Output => sandbox.send_spooled(stream, context).await,
        };
        moved.map(drop).map_err(|failure| CommandError::Refused(format!("job {id}: {failure}")))
    }
}
