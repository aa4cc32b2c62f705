//! `TRANSFER_DATA_WITH_PERMS`, by which `condor_transfer_data` fetches the output of spooled jobs.
//!
//! A version and a constraint in; a count, and each job's ad and files out; 1 in, if the tool has stored them all.

use std::sync::Arc;

use eyrie_classad::Expr;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::TransferDirection;
use eyrie_queue::status_of;
use eyrie_wire::Version;

use super::spool_transfer::SpoolTransfer;
use crate::queue::QueueHandle;
use crate::scan::QueueScanner;
use crate::settings::SharedSettings;

pub(crate) struct TransferDataHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) scanner: QueueScanner,
    pub(crate) transfer: SpoolTransfer,
}

impl TransferDataHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let caller = self.settings.get().access.caller(request.peer());
        let mut message = request.receive().await?;
        let peer_version = Version::parse(&message.string()?).unwrap_or_default();
        let constraint = Expr::parse(&message.string()?)
            .map_err(|why| CommandError::Refused(format!("its constraint does not parse: {why}")))?;

        let mut jobs = self.scanner.scan_for(&caller, Some(constraint)).all().await;
        jobs.retain(|job| caller.may_change(&job.ad));

        let mut stream = request.into_lasting_stream()?;
        let started = now();
        stream.send(stream.message().int(jobs.len() as i64)).await?;
        for job in &jobs {
            stream.send(stream.message().ad(&job.ad)).await?;
            self.transfer.run(&mut stream, peer_version, TransferDirection::Output, job.id, &job.ad).await?;
        }
        if stream.receive().await?.int()? == 1 {
            // A spooled job's usual `LeaveJobInQueue` reads these, and then lets the job go.
            for job in jobs.iter().filter(|job| status_of(&job.ad).is_final()) {
                self.queue.edit(job.id, |job| {
                    job.ad.set("StageOutStart", started).set("StageOutFinish", job.now);
                });
            }
        }
        Ok(AfterCommand::Close)
    }
}
