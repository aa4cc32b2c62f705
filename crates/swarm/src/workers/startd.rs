//! A worker's answers about claims. Every command comes in its claim's session.

use std::net::Ipv4Addr;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::now;
use eyrie_security::{AccessLevel, ClaimId, CommandTable, LocalEndpoint};
use eyrie_wire::{Command, Stream};

use super::SimulatedWorkers;
use crate::SwarmError;
use crate::ads::SimulatedStartd;

const ACCEPTED: i64 = 1;
const LEFTOVERS: i64 = 5;
const NEW_SLOT: i64 = 7;
/// The bytes of two slots' ads, at most.
const TWO_SLOTS: usize = 80 << 10;
const COMMANDS: [Command; 5] = [
    Command::REQUEST_CLAIM,
    Command::ACTIVATE_CLAIM,
    Command::DEACTIVATE_CLAIM,
    Command::DEACTIVATE_CLAIM_FORCIBLY,
    Command::RELEASE_CLAIM,
];

/// What a claim id is for. The one after a worker's last core stands for its empty partitionable slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WorkerCore {
    pub(super) worker: usize,
    pub(super) index: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SimulatedClaimState {
    Offered,
    Idle,
    Busy,
    /// Its job has ended, and it takes no other.
    Spent,
    Released,
}

impl SimulatedWorkers {
    /// A new claim id, in whose session a schedd may then call.
    pub(super) fn issue(&self, machine: &SimulatedStartd, core: WorkerCore) -> Result<String, SwarmError> {
        const SESSION: &str = r#"[Encryption="YES";Integrity="YES";CryptoMethods="AES";]"#;
        let address = machine.address();
        let serial = core.worker * (self.plan.cores_each + 1) + core.index;
        let id = format!("{address}#{}#{serial}#{SESSION}{}{serial:016x}", self.epoch, self.secret);
        if let Some(session) = ClaimId::parse(&id) {
            self.security.accept_claim_session(&session)?;
        }
        self.claims.lock().insert(core, SimulatedClaimState::Offered);
        Ok(id)
    }

    /// One connection, from the shared port's request on.
    pub(super) async fn serve(self: Arc<Self>, mut stream: Stream) -> Result<(), SwarmError> {
        // Boxed, so that a running job holds none of its state.
        let Some(core) = Box::pin(self.answer(&mut stream)).await? else { return Ok(()) };
        self.run_job(core, &mut stream).await
    }

    /// Gives the core, if the command was to run a job on it.
    async fn answer(&self, stream: &mut Stream) -> Result<Option<WorkerCore>, SwarmError> {
        let command = self.accept(stream).await?;
        let mut request = stream.receive().await?;
        let mut answer = stream.message();
        let id = request.secret()?;
        let serial = id.rsplit_once(&self.secret);
        let serial = serial.and_then(|(_, serial)| usize::from_str_radix(serial, 16).ok());
        let serial = serial.ok_or(SwarmError::Unexpected("sent a claim id that no worker made"))?;
        let core =
            WorkerCore { worker: serial / (self.plan.cores_each + 1), index: serial % (self.plan.cores_each + 1) };
        match command {
            Command::REQUEST_CLAIM if core.index >= self.cores_of(core.worker) => {
                return Err(SwarmError::Unexpected("claimed a slot that has no core left"));
            }
            Command::REQUEST_CLAIM => {
                self.advance(core, SimulatedClaimState::Offered, SimulatedClaimState::Idle)?;
                if let Some(filled) = self.filled.get() {
                    // A real negotiator takes no permit for the job.
                    Self::take_permits(&self.job_permits, 1).await;
                    if core.index + 1 == self.cores_of(core.worker) {
                        filled[core.worker].notify_one();
                    }
                }
                let next = WorkerCore { index: core.index + 1, ..core };
                let machine = self.machine(core.worker, next.index);
                answer.reserve(TWO_SLOTS);
                machine.write_ad(next.index, now(), &[], answer.int(NEW_SLOT).secret(&id));
                machine.write_ad(0, now(), &[], answer.int(LEFTOVERS).secret(&self.issue(&machine, next)?));
            }
            Command::ACTIVATE_CLAIM => {
                self.advance(core, SimulatedClaimState::Idle, SimulatedClaimState::Busy)?;
                stream.send(answer.int(ACCEPTED)).await?;
                return Ok(Some(core));
            }
            Command::RELEASE_CLAIM => {
                self.advance(core, SimulatedClaimState::Spent, SimulatedClaimState::Released)?;
                if let Some(session) = ClaimId::parse(&id) {
                    self.security.remove_claim_session(&session);
                }
                self.counts.lock().released += 1;
                return Ok(None);
            }
            _ => {
                self.advance(core, SimulatedClaimState::Spent, SimulatedClaimState::Spent)?;
                answer.ad(&Ad::builder().set("Start", false).build());
            }
        }
        stream.send(&mut answer).await?;
        Ok(None)
    }

    async fn accept(&self, stream: &mut Stream) -> Result<Command, SwarmError> {
        if stream.receive().await?.command()? != Command::SHARED_PORT_CONNECT {
            return Err(SwarmError::Unexpected("did not ask the shared port for a startd"));
        }
        stream.reset_protection();
        let mut first = stream.receive().await?;
        let socket = (Ipv4Addr::LOCALHOST, self.address.port()).into();
        let us = LocalEndpoint { socket, sock: None, address: &self.address, is_relayed: false };
        let accepted = self.security.accept(stream, (first.command()?, first), socket, &us, self).await?;
        let is_encrypted =
            stream.protection().is_some_and(|protection| protection.key.cipher() == eyrie_wire::Cipher::Aes);
        let accepted = accepted.filter(|accepted| is_encrypted && accepted.peer.method() == Some("MATCH"));
        Ok(accepted.ok_or(SwarmError::Unexpected("called outside a claim's AES session"))?.command)
    }

    pub(super) fn advance(
        &self,
        core: WorkerCore,
        from: SimulatedClaimState,
        to: SimulatedClaimState,
    ) -> Result<(), SwarmError> {
        let mut claims = self.claims.lock();
        if let Some(claim) = claims.get_mut(&core).filter(|claim| **claim == from) {
            *claim = to;
            return Ok(());
        }
        Err(SwarmError::Unexpected(match from {
            SimulatedClaimState::Offered => "requested a claim twice",
            SimulatedClaimState::Idle => "activated a claim that was not idle",
            _ => "gave up a claim whose job had not ended",
        }))
    }
}

/// A claim's session holds no level.
impl CommandTable for SimulatedWorkers {
    fn levels(&self, command: Command) -> Option<&'static [AccessLevel]> {
        COMMANDS.contains(&command).then_some(&[AccessLevel::Allow])
    }

    fn all(&self) -> Vec<(Command, &'static [AccessLevel])> {
        COMMANDS.into_iter().filter_map(|command| Some((command, self.levels(command)?))).collect()
    }
}
