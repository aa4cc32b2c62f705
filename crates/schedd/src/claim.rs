//! A claim on a slot, and the schedd's messages to the startd about it: request, activate, deactivate and release.
//!
//! Each message goes in the claim's own security session, so none costs an authentication.

mod received_match;
mod table;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_daemon::{ClaimId, DialError};
use eyrie_host::Instant;
use eyrie_job::attr;
use eyrie_queue::{ClaimedSlot, JobStopMode};
use eyrie_security::SecurityError;
use eyrie_wire::{Address, Command, Message, Stream, WireError};
use received_match::{ACCOUNTING_ATTRIBUTES, without_negotiator_attributes};
pub(crate) use received_match::{MATCHED_CONCURRENCY_LIMITS, MatchedSlot, ReceivedMatch};
pub(crate) use table::ClaimTable;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::queue::TakenJob;

/// The longest message that a worker may send. A slot's ad has 26 kB.
const MAX_MESSAGE: usize = 1 << 20;
/// How long a slot may take to clean up after its last job, before it accepts the next.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// `ACTIVATE_CLAIM` names a kind of starter, of which HTCondor has only this one left.
const STARTER_VERSION: i64 = 2;

// The startd's replies.
const OK: i64 = 1;
const TRY_AGAIN: i64 = 2;
/// The claim is accepted, and the claim id and the ad of what is left of the partitionable slot follow.
const REQUEST_CLAIM_LEFTOVERS: i64 = 3;
const REQUEST_CLAIM_LEFTOVERS_2: i64 = 5;
/// The claim id and the ad of the claimed slot follow, and then another reply.
const REQUEST_CLAIM_SLOT_AD: i64 = 7;

/// The schedd's side of a claim. While it lives, the startd may call the schedd in the claim's session.
pub(crate) struct ScheddClaim {
    table: Arc<ClaimTable>,
    id: Arc<str>,
    /// The row id of this claim in the queue's database.
    row: i64,
    pub(crate) session: Option<ClaimId>,
    // A worker chooses its sessions' ids, and may name one that exists. A claim ends only those that it has added.
    has_added_session: bool,
    has_added_transfer_session: bool,
    pub(crate) startd: Address,
    pub(crate) slot: MatchedSlot,
    /// Becomes true when the startd ends the claim.
    pub(crate) is_ended: watch::Receiver<bool>,
}

/// What the startd gives for a request that it accepts.
pub(crate) struct GrantedClaim {
    /// The claim on the slot that the job is to run in, which may be carved from the one that was matched.
    pub(crate) claim: ScheddClaim,
    /// What is left of a partitionable slot. It goes to the submitter's next job, without the negotiator.
    pub(crate) leftovers: Option<ReceivedMatch>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ClaimCommandError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{slot:?} refused {what}; its StartLog says why")]
    Refused { slot: String, what: &'static str },
    #[error("it is no longer idle")]
    JobWithdrawn,
    /// The worker's own words are left out, since they quote the claim id.
    #[error("Job not found at execution machine")]
    JobNotFound,
}

impl ScheddClaim {
    /// Records and saves a claim; the startd hears nothing yet. `None` if the schedd has a claim with this id, or if the
    /// worker would be unable to call in its session.
    pub(crate) fn open(table: &Arc<ClaimTable>, id: &str, startd: Address, slot: MatchedSlot) -> Option<Self> {
        let id = Arc::<str>::from(id);
        let mut claim = Self {
            is_ended: table.insert(id.clone())?,
            table: table.clone(),
            row: table.next_row(),
            session: ClaimId::parse(&id).filter(|_| table.settings.get().match_password),
            has_added_session: false,
            has_added_transfer_session: false,
            id,
            startd,
            slot,
        };
        if let Err(why) = claim.add_sessions() {
            warn!("a claim on {} is given up, since its worker could not call back: {why}", claim.startd);
            table.daemon.spawn(async move { claim.release().await });
            return None;
        }
        table.save(claim.row, &claim.to_saved());
        Some(claim)
    }

    /// Opens a claim that was saved before a restart.
    pub(crate) fn reopen(table: &Arc<ClaimTable>, saved: &ClaimedSlot) -> Option<Self> {
        Self::open(table, saved.claim_id(), Address::parse(saved.startd()).ok()?, MatchedSlot::default())
    }

    pub(crate) fn to_saved(&self) -> ClaimedSlot {
        ClaimedSlot::new(&self.startd.to_string(), &self.id)
    }

    /// The claim id without its secret.
    pub(crate) fn public_id(&self) -> String {
        format!("{}#...", self.id.rsplit_once('#').map_or("", |(public, _)| public))
    }

    /// `REQUEST_CLAIM`: asks the startd for the slot, on behalf of `job`.
    pub(crate) async fn request(
        self,
        job: &TakenJob,
        preempted: Vec<String>,
    ) -> Result<GrantedClaim, ClaimCommandError> {
        let settings = self.table.settings.get();
        let mut stream = self.dial(&self.startd, Command::REQUEST_CLAIM).await?;
        let mut request = stream.message();
        request.secret(&self.id).ad(&self.request_ad(&job.ad)).string(&self.table.daemon.address().to_string());
        request.int(settings.alive_interval.as_secs() as i64).int(preempted.len() as i64);
        for claim_id in &preempted {
            request.secret(claim_id);
        }
        stream.send(&mut request).await?;

        // The reply waits for a job on the slot that must first retire.
        stream.set_timeout(settings.claim_timeout);
        let mut stop = job.stop.clone();
        let reply = tokio::select! {
            reply = stream.receive() => reply.map_err(ClaimCommandError::from),
            _ = stop.wait_for(Option::is_some) => Err(ClaimCommandError::JobWithdrawn),
        };
        match reply {
            Ok(reply) => self.read_grant(reply),
            Err(why) => {
                // The startd may still grant the request.
                self.table.daemon.clone().spawn(async move { self.release().await });
                Err(why)
            }
        }
    }

    /// `ACTIVATE_CLAIM`: has the startd start the job. Gives the connection, on which the starter then makes its calls.
    pub(crate) async fn activate(&self, job: &Ad) -> Result<Stream, ClaimCommandError> {
        let deadline = Instant::now() + CLEANUP_TIMEOUT;
        let mut pause = Duration::from_millis(25);
        loop {
            let mut stream = self.dial(&self.startd, Command::ACTIVATE_CLAIM).await?;
            stream.send(stream.message().secret(&self.id).int(STARTER_VERSION).ad(job)).await?;
            match stream.receive().await?.int()? {
                OK => return Ok(stream),
                TRY_AGAIN if Instant::now() < deadline => sleep(pause).await,
                _ => return Err(self.refusal("the job")),
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// `DEACTIVATE_CLAIM`: ends the job, if there still is one. True if the claim will take another.
    pub(crate) async fn deactivate(&self, mode: JobStopMode) -> Result<bool, ClaimCommandError> {
        let command = match mode {
            JobStopMode::Graceful => Command::DEACTIVATE_CLAIM,
            JobStopMode::Fast => Command::DEACTIVATE_CLAIM_FORCIBLY,
        };
        let mut stream = self.dial(&self.startd, command).await?;
        stream.send(stream.message().secret(&self.id)).await?;
        Ok(stream.receive().await?.ad()?.boolean("Start") != Some(false))
    }

    /// `RELEASE_CLAIM`: gives the slot back. If that fails, the claim ends at the startd's next `ALIVE`.
    pub(crate) async fn release(&self) {
        if *self.is_ended.borrow() {
            return;
        }
        let send = async {
            let mut stream = self.dial(&self.startd, Command::RELEASE_CLAIM).await?;
            Ok::<_, ClaimCommandError>(stream.send(stream.message().secret(&self.id)).await?)
        };
        if let Err(why) = send.await {
            debug!("a claim is left to lapse: {why}");
        }
    }

    /// `CA_LOCATE_STARTER`: asks the startd for the address of the job's starter.
    pub(crate) async fn locate_starter(&self, job: &Ad) -> Result<Address, ClaimCommandError> {
        let mut request = Ad::builder();
        request.set("Command", "CA_LOCATE_STARTER").set(attr::GLOBAL_JOB_ID, job.value(attr::GLOBAL_JOB_ID));
        request.set("ScheddIpAddr", self.table.daemon.address().to_string());
        let (_, reply) = self.classad_command(&self.startd, request, &Secrets::of("ClaimId", &self.id)).await?;
        let address = reply.string(attr::STARTER_IP_ADDR).and_then(|address| Address::parse(&address).ok());
        Ok(address.ok_or(WireError::Missing("the starter's address"))?)
    }

    /// `CA_RECONNECT_JOB`: tells a starter where its shadow now is. Gives the connection for the starter's calls.
    pub(crate) async fn reconnect_job(
        &self,
        starter: &Address,
        mut shadow: AdBuilder,
        transfer_key: &Secrets,
    ) -> Result<Stream, ClaimCommandError> {
        shadow.set("Command", "CA_RECONNECT_JOB");
        let (stream, _) = self.classad_command(starter, shadow, transfer_key).await?;
        Ok(stream)
    }

    fn add_sessions(&mut self) -> Result<(), SecurityError> {
        if let Some(session) = &self.session {
            let security = self.table.daemon.security();
            self.has_added_session = security.accept_claim_session(session)?;
            self.has_added_transfer_session = security.accept_claim_session(&session.for_files())?;
        }
        Ok(())
    }

    /// The job's ad, with the negotiator's accounting in place of the job's own, and what the schedd asks of the startd.
    fn request_ad(&self, job: &Ad) -> Ad {
        let mut ad = without_negotiator_attributes(job);
        for attribute in ACCOUNTING_ATTRIBUTES.iter().filter_map(|name| self.slot.ad.attribute(name)) {
            ad.copy(attribute.name().as_str(), attribute);
        }
        ad.set("StartdSendsAlives", true)
            .set("_condor_StartdHandlesAlives", true)
            .set(attr::SCHEDD_NAME, &*self.table.schedd_name)
            .set("_condor_SEND_LEFTOVERS", self.table.settings.get().claim_leftovers)
            .set("_condor_SECURE_CLAIM_ID", true)
            .set("_condor_SEND_CLAIMED_AD", true)
            .set("_condor_NUM_DYNAMIC_SLOTS", 1)
            .build()
    }

    fn read_grant(mut self, mut reply: Message) -> Result<GrantedClaim, ClaimCommandError> {
        let mut code = reply.int()?;
        let mut carved = None;
        while code == REQUEST_CLAIM_SLOT_AD {
            carved.get_or_insert(self.read_slot(&mut reply)?);
            code = reply.int()?;
        }
        let leftovers = match code {
            OK => None,
            REQUEST_CLAIM_LEFTOVERS | REQUEST_CLAIM_LEFTOVERS_2 => {
                let (claim_id, ad) = self.read_slot(&mut reply)?;
                let slot = self.slot.leftovers(&ad, self.startd.to_string());
                Some(ReceivedMatch { claim_id, preempted_claims: Vec::new(), slot })
            }
            _ => return Err(self.refusal("the claim")),
        };
        if let Some((claim_id, ad)) = carved {
            let slot = self.slot.carved(&ad, self.startd.to_string());
            if *claim_id == *self.id {
                self.slot = slot;
            } else {
                // This drops the first claim, whose id may come back with the leftovers.
                let successor = Self::open(&self.table, &claim_id, self.startd.clone(), slot);
                self = successor.ok_or_else(|| self.refusal("a new claim id"))?;
            }
        }
        Ok(GrantedClaim { claim: self, leftovers })
    }

    /// Reads a claim id and its slot's ad, which shares storage with the matched slot's.
    fn read_slot(&self, reply: &mut Message) -> Result<(String, Ad), WireError> {
        let claim_id = reply.secret()?.trim_end_matches('\0').to_owned();
        let (ad, _secrets) = Ad::from_lines(&reply.ad_lines()?, &[&self.slot.ad])?;
        Ok((claim_id, ad))
    }

    /// `CA_CMD`: one ad each way, to the startd or the starter. Gives the connection and the reply.
    async fn classad_command(
        &self,
        address: &Address,
        mut request: AdBuilder,
        secrets: &Secrets,
    ) -> Result<(Stream, Ad), ClaimCommandError> {
        let mut stream = self.dial(address, Command::CA_CMD).await?;
        request.set("MyType", "Command").set("TargetType", "Reply");
        stream.send(stream.message().ad_with_secrets(&request.build(), secrets)).await?;
        let reply = stream.receive().await?.ad()?;
        if !reply.string("Result").is_some_and(|result| result.eq_ignore_ascii_case("Success")) {
            return Err(ClaimCommandError::JobNotFound);
        }
        Ok((stream, reply))
    }

    async fn dial(&self, address: &Address, command: Command) -> Result<Stream, ClaimCommandError> {
        let limit = self.table.settings.get().contact_timeout;
        let dialled = timeout(limit, self.table.daemon.dial(address, command, self.session.as_ref())).await;
        let mut stream = dialled.map_err(|_| WireError::TimedOut(limit.as_secs()))??;
        stream.set_limit(MAX_MESSAGE);
        stream.set_timeout(limit);
        Ok(stream)
    }

    fn refusal(&self, what: &'static str) -> ClaimCommandError {
        ClaimCommandError::Refused { slot: self.slot.ad.string("Name").unwrap_or_default().into(), what }
    }
}

impl Drop for ScheddClaim {
    fn drop(&mut self) {
        self.table.remove(&self.id, self.row);
        let Some(session) = &self.session else { return };
        let security = self.table.daemon.security();
        if self.has_added_session {
            security.remove_claim_session(session);
        }
        if self.has_added_transfer_session {
            security.remove_claim_session(&session.for_files());
        }
    }
}
