//! `SPOOL_JOB_FILES_WITH_PERMS`, which `condor_submit -spool` sends once its jobs are queued, and held for their input.
//!
//! A version and a count, the jobs' ids, and each job's files in; 1 out, once the files are safe and the jobs released.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::{HoldCode, JobId, JobStatus, TransferDirection, attr};
use eyrie_queue::{JobEvent, JobStopMode, UserChange, status_of};
use eyrie_wire::Version;

use super::spool_transfer::SpoolTransfer;
use crate::access::Caller;
use crate::commit::Committer;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

pub(crate) struct SpoolJobFilesHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) committer: Committer,
    pub(crate) transfer: SpoolTransfer,
}

impl SpoolJobFilesHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let caller = self.settings.get().access.caller(request.peer());
        let mut header = request.receive().await?;
        let peer_version = Version::parse(&header.string()?).unwrap_or_default();
        let count = header.int()?;
        let mut ids = request.receive().await?;
        let mut jobs = Vec::new();
        for _ in 0..count {
            let id = JobId::new(ids.int()?, ids.int()?).unwrap_or_default();
            jobs.push((id, self.job_that_awaits_files(id, &caller)?));
        }

        let mut stream = request.into_lasting_stream()?;
        let started = now();
        for (id, job) in &jobs {
            if let Err(why) = self.transfer.run(&mut stream, peer_version, TransferDirection::Input, *id, job).await {
                self.remove_all(&jobs);
                return Err(why);
            }
        }
        // The tool is about to be told that its files are safe.
        let owner = jobs.first().and_then(|(_, job)| job.string(attr::OWNER)).unwrap_or_default();
        self.transfer.spool.sync(&owner).await.map_err(|why| CommandError::Refused(why.to_string()))?;
        let release =
            UserChange::Spooled { ids: jobs.iter().map(|(id, _)| *id).collect(), started, finished: now() - 1 };
        self.committer.commit_change(release).await.map_err(|why| CommandError::Refused(why.to_string()))?;
        stream.send(stream.message().int(1)).await?;
        Ok(AfterCommand::Close)
    }

    fn job_that_awaits_files(&self, id: JobId, caller: &Caller) -> Result<Ad, CommandError> {
        let awaits_files = |job: &Ad| {
            status_of(job) == JobStatus::Held
                && job.int(attr::HOLD_REASON_CODE).map(HoldCode) == Some(HoldCode::SPOOLING_INPUT)
        };
        match self.queue.ad(id) {
            Some(job) if caller.may_change(&job) && awaits_files(&job) => Ok(job),
            _ => Err(CommandError::Refused(format!("job {id} is not waiting for this user's files"))),
        }
    }

    fn remove_all(&self, jobs: &[(JobId, Ad)]) {
        self.queue.update(|queue| {
            for (id, _) in jobs {
                queue.send(*id, JobEvent::Remove { reason: "Staging of job files failed", mode: JobStopMode::Fast });
            }
        });
    }
}
