//! The messages to a startd about a claim. Each goes in the claim's own session, so none costs an authentication.

use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_daemon::DialError;
use eyrie_host::Instant;
use eyrie_wire::{Address, Command, Message, Stream, WireError};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::Claim;
use crate::queue::{Stop, Taken};

/// The longest message from a worker. A slot's ad has 26 kB.
const MAX_MESSAGE: usize = 1 << 20;
/// How long a slot may take to clear up after its last job.
const CLEARING_UP: Duration = Duration::from_secs(30);

const ACCEPTED: i64 = 1;
const TRY_AGAIN: i64 = 2;
const PLAIN_LEFTOVERS: i64 = 3;
const LEFTOVERS: i64 = 5;
const NEW_SLOT: i64 = 7;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreached {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{0}")]
    Refused(String),
}

impl Claim {
    /// Gives the claim on the slot that the job is to run in, which may be carved from the one that was matched.
    pub(super) async fn request(mut self, job: &Taken, victims: Vec<String>) -> Result<Self, Unreached> {
        let schedd = self.schedd.clone();
        let settings = self.schedd.settings();
        let mut ad = self.with_terms_of_match(&job.ad);
        ad.set("StartdSendsAlives", true)
            .set("_condor_StartdHandlesAlives", true)
            .set("ScheddName", schedd.name.as_str());
        ad.set("_condor_SEND_LEFTOVERS", settings.claim_leftovers).set("_condor_SECURE_CLAIM_ID", true);
        ad.set("_condor_SEND_CLAIMED_AD", true).set("_condor_NUM_DYNAMIC_SLOTS", 1);

        let mut stream = self.dial(&self.startd, Command::REQUEST_CLAIM).await?;
        let mut message = stream.message();
        message.secret(&self.id).ad(&ad.build()).string(&schedd.daemon.address().to_string());
        message.int(settings.alive_interval.as_secs() as i64).int(victims.len() as i64);
        victims.iter().for_each(|victim| _ = message.secret(victim));
        stream.send(&mut message).await?;
        // The answer waits for a job that must first retire.
        stream.set_timeout(settings.claim_timeout);
        let mut stop = job.stop.clone();
        let answer = tokio::select! {
            answer = stream.receive() => answer.map_err(Unreached::from),
            _ = stop.wait_for(|stop| *stop != Stop::No) => Err(Unreached::Refused("it is no longer idle".into())),
        };
        let mut answer = match answer {
            Ok(answer) => answer,
            Err(why) => {
                schedd.daemon.spawn(async move { self.release().await });
                return Err(why);
            }
        };
        let mut verdict = answer.int()?;
        let mut carved = None;
        while verdict == NEW_SLOT {
            carved = carved.or(Some(self.read_slot(&mut answer)?));
            verdict = answer.int()?;
        }
        let leftovers = match verdict {
            ACCEPTED => None,
            LEFTOVERS | PLAIN_LEFTOVERS => Some(self.read_slot(&mut answer)?),
            _ => return Err(self.refusal("the claim")),
        };
        let slot = carved.as_ref().map(|(_, slot)| self.adopt(slot, &self.notes));
        match (carved.filter(|(id, _)| **id != *self.id), slot) {
            (Some((id, _)), Some(slot)) => {
                let other =
                    Self::open(&schedd, &id, self.startd.clone(), slot, self.notes.clone(), self.submitter.clone());
                // The first is given up before its id may come back with the leftovers.
                self = other.ok_or_else(|| self.refusal("a new claim id"))?;
            }
            (_, slot) => self.slot = slot.unwrap_or(self.slot.clone()),
        }
        leftovers.into_iter().for_each(|(id, slot)| self.offer_leftovers(&id, slot));
        Ok(self)
    }

    /// Gives the connection, on which the starter then calls.
    pub(crate) async fn activate(&self, job: &Ad) -> Result<Stream, Unreached> {
        let deadline = Instant::now() + CLEARING_UP;
        let mut pause = Duration::from_millis(25);
        loop {
            let mut stream = self.dial(&self.startd, Command::ACTIVATE_CLAIM).await?;
            stream.send(stream.message().secret(&self.id).int(2).ad(job)).await?;
            match stream.receive().await?.int()? {
                ACCEPTED => return Ok(stream),
                TRY_AGAIN if Instant::now() < deadline => sleep(pause).await,
                _ => return Err(self.refusal("the job")),
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// Ends the job, if there still is one. True if the claim will take another.
    pub(crate) async fn deactivate(&self, how: Stop) -> Result<bool, Unreached> {
        let command = if how == Stop::Gently { Command::DEACTIVATE_CLAIM } else { Command::DEACTIVATE_CLAIM_FORCIBLY };
        let mut stream = self.dial(&self.startd, command).await?;
        stream.send(stream.message().secret(&self.id)).await?;
        Ok(stream.receive().await?.ad()?.boolean("Start") != Some(false))
    }

    /// If it fails, the claim ends when the startd next asks whether the schedd still has it.
    pub(super) async fn release(&self) {
        let told = async {
            let mut stream = self.dial(&self.startd, Command::RELEASE_CLAIM).await?;
            Ok::<_, Unreached>(stream.send(stream.message().secret(&self.id)).await?)
        };
        if !*self.ended.borrow() {
            told.await.unwrap_or_else(|why| debug!("a claim is left to lapse: {why}"));
        }
    }

    /// The starter's address. A refusal means that the startd does not have the job.
    pub(crate) async fn locate_starter(&self, job: &Ad) -> Result<Address, Unreached> {
        let mut ad = Ad::builder();
        ad.set("GlobalJobId", job.value("GlobalJobId")).set("ScheddIpAddr", self.schedd.daemon.address().to_string());
        let (_, answer) =
            self.ask(&self.startd, "CA_LOCATE_STARTER", &mut ad, &Secrets::of("ClaimId", &self.id)).await?;
        let address = answer.string("StarterIpAddr").and_then(|address| Address::parse(&address).ok());
        Ok(address.ok_or(WireError::Missing("the starter's address"))?)
    }

    /// One of the commands that are an ad each way, to the startd or the starter.
    pub(crate) async fn ask(
        &self,
        address: &Address,
        command: &str,
        ad: &mut eyrie_classad::AdBuilder,
        secrets: &Secrets,
    ) -> Result<(Stream, Ad), Unreached> {
        let mut stream = self.dial(address, Command::CA_CMD).await?;
        ad.set("MyType", "Command").set("TargetType", "Reply").set("Command", command);
        stream.send(stream.message().ad_with_secrets(&ad.build(), secrets)).await?;
        let answer = stream.receive().await?.ad()?;
        match answer.string("Result").is_some_and(|result| result.eq_ignore_ascii_case("Success")) {
            true => Ok((stream, answer)),
            // Its own words are left out, since they quote the claim id.
            false => Err(Unreached::Refused("Job not found at execution machine".into())),
        }
    }

    async fn dial(&self, address: &Address, command: Command) -> Result<Stream, Unreached> {
        let patience = self.schedd.settings().contact_timeout;
        let dialled = timeout(patience, self.schedd.daemon.dial(address, command, self.session.as_ref())).await;
        let mut stream = dialled.map_err(|_| WireError::TimedOut(patience.as_secs()))??;
        stream.set_limit(MAX_MESSAGE);
        stream.set_timeout(patience);
        Ok(stream)
    }

    /// A claim id and its slot.
    fn read_slot(&self, answer: &mut Message) -> Result<(String, Ad), WireError> {
        let id = answer.secret()?.trim_end_matches('\0').to_owned();
        Ok((id, Ad::from_lines(&answer.ad_lines()?, &[&self.slot])?.0))
    }

    fn refusal(&self, what: &str) -> Unreached {
        Unreached::Refused(format!(
            "{:?} refused {what}; its StartLog says why",
            self.slot.string("Name").unwrap_or_default()
        ))
    }
}
