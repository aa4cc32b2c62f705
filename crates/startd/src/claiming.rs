//! A schedd's commands. Each names a claim by its id, and most come in that claim's own session.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, text_from_os};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_wire::{Address, Command, OutgoingMessage, VERSION, WireError};
use tokio::sync::{mpsc, watch};
use tracing::info;

use crate::claim_id::ClaimIdText;
use crate::machine::{ClaimGrant, Machine, Refusal};
use crate::order::{Cause, StarterOrder, code};
use crate::slot::{Activation, ClaimRequest, Slot, SlotId};
use crate::starter::{ShadowReconnect, Starter, first_update};
use crate::{Startd, scratch};

const REFUSED: i64 = 0;
const ACCEPTED: i64 = 1;
const TRY_AGAIN: i64 = 2;
const LEFTOVERS: i64 = 5;
const NEW_SLOT: i64 = 7;
/// How long a command waits for a job that has been told to leave.
const CLEARING_UP: Duration = Duration::from_secs(10);
const MAX_VICTIMS: i64 = 10_000;

impl Startd {
    /// `REQUEST_CLAIM`: a claim id, a job, the schedd's address and the claims to preempt in; the slot, and what is left of
    /// the one that it was carved from, out.
    pub(crate) async fn request_claim(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let from = request.peer().socket().ip();
        let claim_id = ClaimIdText::new(&message.secret()?);
        let job = message.ad()?;
        let schedd = Address::parse(&message.string()?).map_err(|_| WireError::Missing("the schedd's address"))?;
        let application =
            ClaimRequest { job: job.clone(), schedd, from: request.peer().ip(), alive_interval: message.int()? };
        let count = if message.is_finished() { 0 } else { message.int()?.min(MAX_VICTIMS) };
        let victims =
            (0..count).map(|_| message.secret().map(|text| ClaimIdText::new(&text))).collect::<Result<Vec<_>, _>>()?;

        let mut stream = request.into_lasting_stream()?;
        let granted = async {
            if !victims.is_empty() {
                self.with(|machine| machine.make_room(&claim_id, &victims))?;
                self.until(CLEARING_UP, |machine| victims.iter().all(|it| machine.holding(it).is_none()).then_some(()))
                    .await;
            }
            match self.with(|machine| machine.request(&claim_id, application))? {
                ClaimGrant::Now(id) => Ok(id),
                ClaimGrant::Later(turn) => {
                    let waited = tokio::select! { turn = turn => turn.ok(), _ = stream.readable() => None };
                    let id = waited.and_then(|()| self.machine.lock().holding(&claim_id));
                    id.ok_or_else(|| {
                        self.with(|machine| machine.release(&claim_id));
                        "the preemption was called off".to_owned()
                    })
                }
            }
        };
        let granted = granted.await;
        let mut answer = stream.message();
        match &granted {
            Ok(id) => describe_grant(&self.machine.lock(), *id, &claim_id, &job, &mut answer),
            Err(why) => {
                info!(peer = %from, "a claim is refused: {why}");
                answer.int(REFUSED);
            }
        }
        let sent = stream.send(&mut answer).await;
        if sent.is_err() && granted.is_ok() {
            self.with(|machine| machine.release(&claim_id));
        }
        Ok(sent.map(|()| AfterCommand::Close)?)
    }

    /// `ACTIVATE_CLAIM`: a claim id and a job in; yes or no out. The job's calls to its schedd then use the connection.
    pub(crate) async fn activate_claim(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let mut message = request.receive().await?;
        let peer = request.peer().clone();
        let (claim_id, _, job) = (ClaimIdText::new(&message.secret()?), message.int()?, message.ad()?);
        let mut stream = request.into_lasting_stream()?;
        let is_leaving = |machine: &Machine| {
            machine
                .holding(&claim_id)
                .and_then(|id| machine.slots[&id].run())
                .is_some_and(|run| run.vacating_since.is_some())
        };
        self.until(CLEARING_UP, |machine| (!is_leaving(machine)).then_some(())).await;

        let orders = watch::Sender::new(StarterOrder::Run);
        let usage = watch::Sender::new(Ad::default());
        let (returns, returned) = mpsc::channel(1);
        let running = || Activation::new(orders.clone(), usage.subscribe(), returns, now());
        let folder =
            scratch::new_path(&self.execute, self.scratch_serial.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        let activated = self.with(|machine| {
            let (id, ad) = machine.activate(&claim_id, &job, running)?;
            let slot = &machine.slots[&id];
            let claim = slot.claim.as_ref().ok_or(Refusal::NotYet)?;
            // The session is all that tells which job a returning schedd means.
            let can_reconnect = claim.claim_id.session.as_ref().is_some_and(|session| peer.holds(session));
            let lease = if can_reconnect { claim.lease(machine.settings.alives_missed) } else { 0 };
            usage.send_replace(first_update(&slot.resources));
            let mut introduction = self.introduce(&ad);
            add_event_attributes(&job, &ad, &mut introduction);
            introduction.set("HasReconnect", can_reconnect).set("CondorScratchDir", &*text_from_os(&folder));
            Ok(Starter {
                startd: self.clone(),
                settings: machine.settings.clone(),
                claim_id: claim_id.clone(),
                id,
                introduction: introduction.build(),
                folder,
                slot: ad.edit().merge(&slot.terms.policy.unpublished).build(),
                resources: slot.resources.clone(),
                from: claim.application.from,
                lease: Duration::from_secs(lease as u64),
                orders: orders.clone(),
                usage: usage.clone(),
            })
        });
        let verdict = match &activated {
            Ok(_) => ACCEPTED,
            Err(Refusal::NotYet) => TRY_AGAIN,
            Err(Refusal::Never(why)) => {
                info!(peer = %peer.socket(), "a job is refused: {why}");
                REFUSED
            }
        };
        // If this fails, so does the run's first call.
        let _ = stream.send_with_next(stream.message().int(verdict));
        match activated {
            Ok(run) => self.daemon.spawn(run.see_through(stream, returned)),
            Err(_) => stream.flush().await?,
        }
        Ok(AfterCommand::Close)
    }

    /// `DEACTIVATE_CLAIM`: a claim id in; whether it will take another job out. A job that it still has must leave.
    pub(crate) async fn deactivate_claim(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let claim_id = ClaimIdText::new(&request.receive().await?.secret()?);
        let cause = Cause::new(code::DEACTIVATED, "Claim deactivated");
        let order = if request.command() == Command::DEACTIVATE_CLAIM {
            StarterOrder::Vacate(cause)
        } else {
            StarterOrder::Kill(cause)
        };
        let is_open = self.with(|machine| {
            machine.with_claim(&claim_id, |claim| {
                claim.renewed = now();
                claim.run.iter_mut().for_each(|run| run.tell(order.clone(), now()));
            });
            machine.holding(&claim_id).is_some_and(|id| !machine.is_closing(id))
        });
        let stream = request.stream()?;
        stream.send(stream.message().ad(&Ad::builder().set("Start", is_open).build())).await?;
        Ok(AfterCommand::Close)
    }

    /// The commands that are a claim id, and have no answer.
    pub(crate) async fn hear_of_claim(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let claim_id = ClaimIdText::new(&request.receive().await?.secret()?);
        let command = request.command();
        self.with(|machine| match command {
            Command::RELEASE_CLAIM => machine.release(&claim_id),
            Command::MATCH_INFO => machine.note_match(&claim_id),
            Command::ALIVE => _ = machine.with_claim(&claim_id, |claim| claim.renewed = now()),
            _ => {
                _ = machine.with_claim(&claim_id, |claim| {
                    let is_suspended = command == Command::SUSPEND_CLAIM;
                    for run in claim.run.iter_mut() {
                        run.is_suspended_by_user = is_suspended;
                        run.tell(if is_suspended { StarterOrder::Suspend } else { StarterOrder::Run }, now());
                    }
                })
            }
        });
        Ok(AfterCommand::Close)
    }

    /// `CA_CMD`: an ad each way. A schedd asks where its job's starter is, which is here, and then gives it a new connection.
    pub(crate) async fn find_job_again(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let (ad, secrets) = request.receive().await?.ad_with_secrets()?;
        let peer = request.peer().clone();
        let command = ad.string("Command").unwrap_or_default();
        let mut stream = request.into_lasting_stream()?;
        let found = self.with(|machine| {
            let id = match &*command {
                "CA_LOCATE_STARTER" => machine.holding(&ClaimIdText::new(&secrets.expose("ClaimId")?)).filter(|id| {
                    machine.slots[id].job().and_then(|job| job.string("GlobalJobId")) == ad.string("GlobalJobId")
                }),
                "CA_RECONNECT_JOB" => machine.find(|slot: &Slot| {
                    slot.claim
                        .iter()
                        .filter_map(|claim| claim.claim_id.session.as_ref())
                        .any(|session| peer.holds(session))
                }),
                _ => None,
            }?;
            let claim = machine.claim(id)?;
            if let Some(address) = ad.string("ScheddIpAddr").and_then(|text| Address::parse(&text).ok()) {
                claim.application.schedd = address;
            }
            Some((claim.run.as_ref()?.returns.clone(), machine.ad(id)))
        });
        let mut answer = found.as_ref().map_or_else(Ad::builder, |(_, slot)| self.introduce(slot));
        answer.set("MyType", "Reply").set("TargetType", "Command").set("CondorVersion", VERSION);
        match &found {
            Some(_) => answer.set("Result", "Success").set("HasReconnect", true),
            None => {
                answer.set("Result", "Failure").set("ErrorString", "The startd has no such job, or no such command")
            }
        };
        stream.send(stream.message().ad(&answer.build())).await?;
        if let Some((returns, _)) = found.filter(|_| command == "CA_RECONNECT_JOB") {
            // A job that has just ended drops the connection, and the schedd asks again.
            let _ = returns.send(ShadowReconnect { stream, ad, secrets }).await;
        }
        Ok(AfterCommand::Close)
    }

    /// What a starter says of itself.
    fn introduce(&self, slot: &Ad) -> AdBuilder {
        let mut ad = Ad::builder();
        let names =
            ["Name", "Machine", "Arch", "OpSys", "UidDomain", "FileSystemDomain", "CondorVersion", "MachineResources"];
        let resources = slot.string("MachineResources").unwrap_or_default();
        for name in names.into_iter().chain(resources.split(' ')) {
            slot.attribute(name).map(|attribute| ad.copy(name, attribute));
        }
        ad.set("StarterIpAddr", self.daemon.address().to_string());
        ad
    }
}

/// The slot's attributes that a job wants in its execute event, by `ulog_execute_attrs`.
fn add_event_attributes(job: &Ad, slot: &Ad, introduction: &mut AdBuilder) {
    let names = job.string(attr::USER_LOG_EXECUTE_EVENT_ATTRS).unwrap_or_default();
    let wanted =
        BTreeSet::from_iter(names.split([',', ' ']).filter_map(|name| Some(slot.attribute(name)?.name().as_str())));
    for name in wanted {
        slot.attribute(name).map(|attribute| introduction.copy(name, attribute));
    }
}

fn describe_grant(machine: &Machine, id: SlotId, claim_id: &ClaimIdText, job: &Ad, answer: &mut OutgoingMessage) {
    let wants = |name| job.boolean(name) == Some(true);
    if wants("_condor_SEND_CLAIMED_AD") {
        answer.int(NEW_SLOT).secret(claim_id.expose()).ad(&machine.ad(id));
    }
    let gives_leftovers =
        machine.settings.gives_leftovers && wants("_condor_SEND_LEFTOVERS") && wants("_condor_SECURE_CLAIM_ID");
    match machine.slots.get(&id.top()).zip(machine.slots.get(&id)).filter(|_| gives_leftovers && id != id.top()) {
        Some((parent, carved)) => {
            let ad = machine.ad(id.top()).edit().set("LastSlotName", &*carved.name).build();
            answer.int(LEFTOVERS).secret(parent.offer.id.expose()).ad(&ad)
        }
        None => answer.int(ACCEPTED),
    };
}
