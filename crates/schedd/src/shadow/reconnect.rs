//! Finds a starter again, for as long as the job's lease lasts or until its worker is known to be dead.

use std::io::ErrorKind;
use std::time::Duration;

use eyrie_classad::{Ad, Value};
use eyrie_daemon::ProbeResult;
use eyrie_host::{Instant, now};
use eyrie_job::{HoldCode, StopReason, UserLogEvent, attr, evaluated_int};
use eyrie_queue::{JobEvent, JobStopMode, RunEnd};
use eyrie_wire::{Stream, WireError};
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use super::state::Shadow;
use crate::claim::ClaimCommandError;

const FIRST_RECONNECT_PAUSE: Duration = Duration::from_millis(500);
pub(super) const MAX_RECONNECT_PAUSE: Duration = Duration::from_secs(60);
/// A worker that has hung up, and that its broker or its shared port then does not know for this long, is dead.
const MISSING_WORKER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the shadow waits to hear how a transfer has ended, when the starter is gone.
const TRANSFER_END_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LEASE_SECONDS: i64 = 1 << 30;

/// Why a shadow has no connection to its starter.
pub(super) enum Disconnection {
    ScheddRestarted,
    Broken(WireError),
}

/// Why a shadow has stopped looking for its starter. The texts go to the job's log.
#[derive(Debug, thiserror::Error)]
enum ReconnectError {
    #[error(transparent)]
    JobNotFound(ClaimCommandError),
    #[error("The worker is gone: its host refuses connections to it")]
    ConnectionRefused,
    #[error("The worker is gone: it hung up, and its broker or shared port no longer has it")]
    WorkerMissing,
    #[error("Job disconnected too long: JobLeaseDuration ({0} seconds) expired")]
    LeaseExpired(u64),
    #[error("The worker has ended the claim")]
    ClaimEnded,
    #[error("The job is to stop")]
    StopRequested,
}

impl Disconnection {
    /// A network can swallow a connection, but only the worker's own kernel closes one.
    fn is_hang_up(&self) -> bool {
        match self {
            Self::Broken(WireError::Closed | WireError::Truncated) => true,
            Self::Broken(WireError::Io(error)) => {
                matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
            }
            Self::Broken(_) | Self::ScheddRestarted => false,
        }
    }
}

impl Shadow<'_> {
    /// Gives a new connection to the starter, or else how the run has ended.
    pub(super) async fn reconnect(&mut self, cause: Disconnection) -> Result<Stream, RunEnd> {
        // A starter whose transfer has failed may exit before this end has heard why.
        if let Ok(Some(failed_transfer)) = timeout(TRANSFER_END_TIMEOUT, self.transfers().wait_until_idle()).await
            && !failed_transfer.is_requeue()
        {
            return Err(RunEnd::Failed(failed_transfer));
        }
        if !self.is_job_wanted() {
            // Releasing the claim ends the job too.
            self.stop_sent = Some(JobStopMode::Fast);
            return Err(RunEnd::vacated());
        }
        self.record_disconnection(&cause);
        let failure = match self.keep_trying_to_reconnect(&cause).await {
            Ok(starter) => return Ok(starter),
            Err(ReconnectError::StopRequested) => return Err(RunEnd::vacated()),
            Err(failure) => failure.to_string(),
        };
        info!("job {} has lost its worker: {failure}", self.id);
        if self.is_job_wanted() {
            self.context.queue.send(self.id, JobEvent::Log(UserLogEvent::ReconnectFailed(failure.clone())));
        }
        // HTCondor logs an eviction too, unless the run was lost while the schedd was away.
        Err(match cause {
            Disconnection::Broken(_) => RunEnd::Failed(StopReason::new(HoldCode::RECONNECT_FAILED, failure)),
            Disconnection::ScheddRestarted => RunEnd::Lost(failure),
        })
    }

    fn record_disconnection(&self, cause: &Disconnection) {
        let reason = match cause {
            Disconnection::ScheddRestarted => "The schedd was restarted".into(),
            Disconnection::Broken(why) => format!("The connection to the starter failed: {why}"),
        };
        self.log_worker_event(UserLogEvent::Disconnected { reason, startd: self.claim.startd.to_string() });
        self.context.queue.annotate(self.id, |job| {
            job.ad.set(attr::JOB_DISCONNECTED_DATE, job.now);
        });
    }

    async fn keep_trying_to_reconnect(&mut self, cause: &Disconnection) -> Result<Stream, ReconnectError> {
        let job = self.job_ad();
        let lease = evaluated_int(&job, attr::JOB_LEASE_DURATION, now());
        let lease = lease.unwrap_or(self.context.settings.get().default_lease).clamp(0, MAX_LEASE_SECONDS) as u64;
        let lease_end = self.last_contact + Duration::from_secs(lease);
        let mut pause = FIRST_RECONNECT_PAUSE;
        let mut missing_since = None;
        let mut is_claim_ended = self.claim.is_ended.clone();
        loop {
            match self.try_to_reconnect(&job).await {
                Ok(starter) => return Ok(starter),
                Err(why @ ClaimCommandError::JobNotFound) => return Err(ReconnectError::JobNotFound(why)),
                Err(why) => debug!("job {} is not reconnected yet: {why}", self.id),
            }
            match self.probe_startd().await {
                ProbeResult::Gone => return Err(ReconnectError::ConnectionRefused),
                ProbeResult::TurnedAway | ProbeResult::NotRegistered if cause.is_hang_up() => {
                    if missing_since.get_or_insert_with(Instant::now).elapsed() >= MISSING_WORKER_TIMEOUT {
                        return Err(ReconnectError::WorkerMissing);
                    }
                }
                _ => missing_since = None,
            }
            if Instant::now() >= lease_end {
                return Err(ReconnectError::LeaseExpired(lease));
            }
            tokio::select! {
                () = sleep(pause.min(lease_end - Instant::now())) => {}
                _ = self.stop_requested.wait_for(Option::is_some) => return Err(ReconnectError::StopRequested),
                _ = is_claim_ended.wait_for(|is_ended| *is_ended) => return Err(ReconnectError::ClaimEnded),
            }
            let max_pause = if missing_since.is_some() { MISSING_WORKER_TIMEOUT / 4 } else { MAX_RECONNECT_PAUSE };
            pause = (pause * 2).min(max_pause);
        }
    }

    async fn try_to_reconnect(&mut self, job: &Ad) -> Result<Stream, ClaimCommandError> {
        let context = self.context;
        let _permit = context.reconnect_permits.acquire().await;
        context.queue.annotate(self.id, |job| {
            job.add(attr::JOB_CURRENT_RECONNECT_ATTEMPT, 1).add(attr::TOTAL_JOB_RECONNECT_ATTEMPTS, 1);
        });
        let address = self.claim.locate_starter(job).await?;
        let mut shadow_ad = Ad::builder();
        self.add_shadow_attributes(&mut shadow_ad);
        let starter = self.claim.reconnect_job(&address, shadow_ad, &self.transfer_key.to_secrets()).await?;

        self.last_contact = Instant::now();
        context.queue.edit(self.id, |job| {
            job.add(attr::NUM_JOB_RECONNECTS, 1).clear_all(&[attr::JOB_DISCONNECTED_DATE]);
            job.ad
                .set(attr::JOB_CURRENT_RECONNECT_ATTEMPT, Value::Undefined)
                .set(attr::LAST_JOB_LEASE_RENEWAL, job.now);
        });
        self.log_worker_event(UserLogEvent::Reconnected {
            startd: self.claim.startd.to_string(),
            starter: address.to_string(),
        });
        Ok(starter)
    }

    /// Asks only the hosts that a dial to the startd goes to anyway.
    async fn probe_startd(&self) -> ProbeResult {
        let startd = &self.claim.startd;
        let brokers = Vec::from_iter(startd.ccb_contacts().iter().flat_map(|contact| contact.broker.sockets()));
        match startd.sockets().first() {
            Some(socket) => self.context.daemon.probe(startd, socket.ip(), &brokers).await,
            None => ProbeResult::Inconclusive,
        }
    }
}
