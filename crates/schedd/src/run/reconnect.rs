//! Finding a starter again, for as long as the job's lease lasts or until its worker is known to be dead.

use std::io::ErrorKind;
use std::time::Duration;

use eyrie_classad::{Ad, Value};
use eyrie_daemon::ProbeResult;
use eyrie_host::{Instant, now};
use eyrie_job::attr;
use eyrie_wire::{Stream, WireError};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use super::{LONGEST_PAUSE, Run, vacated};
use crate::claim::Unreached;
use crate::event::Event;
use crate::job::{Hold, code, evaluated_int};
use crate::queue::{Ending, Stop};

/// A worker that has hung up, and that its broker or its shared port then does not know for this long, is dead.
const MISSING: Duration = Duration::from_secs(20);

/// After a restart every running job comes here at once.
static TURNS: Semaphore = Semaphore::const_new(512);

impl Run<'_> {
    /// `why` is what ended the last connection; `None` after a restart.
    pub(super) async fn reconnect(&mut self, why: Option<WireError>) -> Result<Stream, Ending> {
        // A starter whose transfer has failed may leave before this end has heard why.
        let transfer = timeout(Duration::from_secs(1), self.pass.ferry().settle()).await;
        if let Some(hold) = transfer.ok().flatten().filter(|hold| !hold.is_passing()) {
            return Err(Ending::Failed(hold));
        }
        if !self.is_wanted() {
            // Releasing the claim ends the job too.
            self.told = Stop::AtOnce;
            return Err(vacated());
        }
        let job = self.job();
        let startd = self.claim.startd.to_string();
        let reason = why
            .as_ref()
            .map_or("The schedd was restarted".into(), |why| format!("The connection to the starter failed: {why}"));
        self.tell(&Event::Disconnected { reason: &reason, startd: &startd });
        self.schedd.queue.lock().annotate_job(self.id, |job| _ = job.ad.set("JobDisconnectedDate", job.now));
        // A network can swallow a connection, but it is the worker's own kernel that closes one.
        let has_hung_up = match &why {
            Some(WireError::Io(error)) => matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe),
            why => matches!(why, Some(WireError::Closed | WireError::Truncated)),
        };
        let lease =
            evaluated_int(&job, attr::JOB_LEASE_DURATION, now()).unwrap_or(self.schedd.settings().default_lease);
        let lease = lease.clamp(0, 1 << 30);
        let expiry = self.last_contact + Duration::from_secs(lease as u64);
        let mut pause = Duration::from_millis(500);
        let mut missing_since = None;
        let mut ended = self.claim.ended.clone();
        let failure = loop {
            let turn = TURNS.acquire().await;
            self.schedd.queue.lock().annotate_job(self.id, |job| {
                job.add("JobCurrentReconnectAttempt", 1).add("TotalJobReconnectAttempts", 1);
            });
            match self.find_starter(&job, &startd).await {
                Ok(stream) => return Ok(stream),
                Err(Unreached::Refused(why)) => break why,
                Err(why) => debug!("job {} is not reconnected yet: {why}", self.id),
            }
            drop(turn);
            match self.probe().await {
                ProbeResult::Gone => break "The worker is gone: its host refuses connections to it".into(),
                ProbeResult::TurnedAway | ProbeResult::Unlisted if has_hung_up => {
                    if missing_since.get_or_insert_with(Instant::now).elapsed() >= MISSING {
                        break "The worker is gone: it hung up, and its broker or shared port no longer has it".into();
                    }
                }
                _ => missing_since = None,
            }
            if Instant::now() >= expiry {
                break format!("Job disconnected too long: JobLeaseDuration ({lease} seconds) expired");
            }
            tokio::select! {
                () = sleep(pause.min(expiry - Instant::now())) => {}
                _ = self.stop.wait_for(|stop| *stop != Stop::No) => return Err(vacated()),
                _ = ended.wait_for(|ended| *ended) => break "The worker has ended the claim".into(),
            }
            pause = (pause * 2).min(if missing_since.is_some() { MISSING / 4 } else { LONGEST_PAUSE });
        };
        info!("job {} has lost its worker: {failure}", self.id);
        if self.is_wanted() {
            self.schedd.queue.lock().tell(self.id, &Event::ReconnectFailed(&failure));
        }
        // Stock logs an eviction too, unless the run was lost while the schedd was away.
        Err(match why {
            Some(_) => Ending::Failed(Hold::new(code::RECONNECT_FAILED, failure)),
            None => Ending::Lost(failure),
        })
    }

    async fn find_starter(&mut self, job: &Ad, startd: &str) -> Result<Stream, Unreached> {
        let starter = self.claim.locate_starter(job).await?;
        let mut ad = Ad::builder();
        self.introduce(&mut ad);
        let (stream, _) = self.claim.ask(&starter, "CA_RECONNECT_JOB", &mut ad, &self.pass.secrets()).await?;
        self.last_contact = Instant::now();
        self.schedd.queue.lock().edit_job(self.id, |job| {
            job.add("NumJobReconnects", 1).clear_all(&["JobDisconnectedDate"]);
            job.ad.set("JobCurrentReconnectAttempt", Value::Undefined).set("LastJobLeaseRenewal", job.now);
        });
        self.tell(&Event::Reconnected { startd, starter: &starter.to_string() });
        Ok(stream)
    }

    /// It asks only those that a dial to the startd goes to anyway.
    async fn probe(&self) -> ProbeResult {
        let startd = &self.claim.startd;
        let brokers = Vec::from_iter(startd.contacts().iter().flat_map(|contact| contact.broker.sockets()));
        match startd.sockets().first() {
            Some(socket) => self.schedd.daemon.probe(startd, socket.ip(), &brokers).await,
            None => ProbeResult::Nothing,
        }
    }
}
