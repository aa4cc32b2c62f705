//! The conversations under way. Each is a task of its own and may outlast its cycle, so no schedd holds up another.

use std::sync::Arc;

use eyrie_classad::Name;
use eyrie_daemon::DialError;
use eyrie_host::Instant;
use eyrie_host::hash::HashSet;
use eyrie_matchmaker::ResourceRequest;
use eyrie_security::ClaimId;
use eyrie_store::AdRecord;
use eyrie_wire::{Address, BadAddress, Command, Stream, WireError};
use tokio::task::JoinSet;
use tokio::time::timeout_at;

use crate::protocol::{self, NegotiateHeader, RequestListLimit, RequestOutcome, SlotMatch};
use crate::slot_inventory::{self, SlotInventory};
use crate::submitters::ScheddId;
use crate::{Negotiator, NegotiatorSettings};

const MAX_REQUEST_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct ScheddExchanges {
    tasks: JoinSet<(Option<ExchangeResult>, Instant)>,
    busy: eyrie_host::hash::HashMap<tokio::task::Id, ScheddId>,
}

pub(crate) enum ExchangeResult {
    Answered(Box<FetchedRequests>),
    Delivered {
        /// The matches that could not be sent.
        unsent: Vec<SlotMatch>,
        /// The submitters that were not told everything, and why.
        failures: Vec<(String, String)>,
    },
}

pub(crate) struct FinishedExchange {
    pub(crate) schedd: ScheddId,
    /// `None` if the conversation panicked.
    pub(crate) event: Option<ExchangeResult>,
    /// The negotiator may have been too busy to notice at once.
    pub(crate) time: Instant,
}

pub(crate) struct WaitingSubmitter {
    pub(crate) user: String,
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<AdRecord>,
}

/// A schedd's requests, and the line on which it expects the outcome.
pub(crate) struct FetchedRequests {
    pub(crate) connection: ScheddConnection,
    pub(crate) submitters: Vec<(WaitingSubmitter, Result<Vec<ResourceRequest>, String>)>,
}

/// A connection to one schedd, for one round. A restarted schedd therefore needs no care.
pub(crate) struct ScheddConnection {
    schedd: ScheddId,
    negotiator: Arc<Negotiator>,
    settings: Arc<NegotiatorSettings>,
    pub(crate) significant: Arc<HashSet<Name>>,
    /// Between rounds. A round that fails takes it along.
    stream: Option<Stream>,
}

#[derive(Debug, thiserror::Error)]
enum NegotiateError {
    #[error("its ScheddIpAddr is unusable: {0}")]
    Address(#[from] BadAddress),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the schedd hung up; its log says why (does its ALLOW_NEGOTIATOR admit this host?)")]
    HungUp,
    #[error(transparent)]
    Wire(WireError),
    #[error("the schedd took longer than NEGOTIATOR_MAX_TIME_PER_SCHEDD")]
    OutOfTime,
}

impl ScheddExchanges {
    pub(crate) fn count(&self) -> usize {
        self.busy.len()
    }

    pub(crate) fn ask(
        &mut self,
        connection: ScheddConnection,
        submitters: Vec<WaitingSubmitter>,
        limit: RequestListLimit,
    ) {
        self.spawn(connection.schedd.clone(), connection.ask(submitters, limit));
    }

    pub(crate) fn tell(
        &mut self,
        connection: ScheddConnection,
        outcomes: Vec<(WaitingSubmitter, Vec<RequestOutcome>)>,
    ) {
        self.spawn(connection.schedd.clone(), connection.tell(outcomes));
    }

    /// Waits for a conversation to end, and gives all that have. Waits for ever if there is none. Safe to cancel.
    pub(crate) async fn finished(&mut self) -> Vec<FinishedExchange> {
        let Some(first) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        let ended = [first].into_iter().chain(std::iter::from_fn(|| self.tasks.try_join_next_with_id()));
        let exchange = |ended: Result<_, tokio::task::JoinError>| {
            let (id, event, time) = match ended {
                Ok((id, (event, time))) => (id, event, time),
                Err(error) => (error.id(), None, Instant::now()),
            };
            Some(FinishedExchange { schedd: self.busy.remove(&id)?, event, time })
        };
        ended.filter_map(exchange).collect()
    }

    fn spawn(&mut self, schedd: ScheddId, task: impl Future<Output = ExchangeResult> + Send + 'static) {
        self.busy.insert(
            self.tasks.spawn(async { (eyrie_daemon::contain_panics(task).await, Instant::now()) }).id(),
            schedd,
        );
    }
}

impl ScheddConnection {
    pub(crate) fn new(schedd: ScheddId, negotiator: &Arc<Negotiator>, inventory: &SlotInventory) -> Self {
        let settings = inventory.settings.clone();
        let significant = inventory.significant.clone();
        Self { schedd, negotiator: negotiator.clone(), settings, significant, stream: None }
    }

    async fn ask(mut self, waiting: Vec<WaitingSubmitter>, limit: RequestListLimit) -> ExchangeResult {
        let deadline = Instant::now() + self.settings.time_per_schedd;
        let mut submitters = Vec::new();
        let mut fatal = None::<String>;
        for submitter in waiting {
            let requests = match fatal.clone() {
                Some(why) => Err(why),
                None => {
                    let round = async {
                        let mut stream = self.open(&submitter).await?;
                        Ok((protocol::fetch(&mut stream, limit).await?, stream))
                    };
                    let outcome = timeout_at(deadline, round).await.unwrap_or(Err(NegotiateError::OutOfTime));
                    self.close(&submitter, outcome, &mut fatal)
                }
            };
            submitters.push((submitter, requests));
        }
        ExchangeResult::Answered(FetchedRequests { connection: self, submitters }.into())
    }

    async fn tell(mut self, mut outcomes: Vec<(WaitingSubmitter, Vec<RequestOutcome>)>) -> ExchangeResult {
        let deadline = Instant::now() + self.settings.time_per_schedd;
        let mut failures = Vec::new();
        let mut fatal = None::<String>;
        for (submitter, outcomes) in outcomes.iter_mut().filter(|(_, outcomes)| !outcomes.is_empty()) {
            let mut failure = fatal.clone();
            if failure.is_none() {
                let round = async {
                    let mut stream = self.open(submitter).await?;
                    Ok((protocol::deliver(&mut stream, outcomes).await?, stream))
                };
                let outcome = timeout_at(deadline, round).await.unwrap_or(Err(NegotiateError::OutOfTime));
                failure = self.close(submitter, outcome, &mut fatal).err();
            }
            failures.extend(failure.map(|why| (submitter.user.clone(), why)));
        }
        let slot_match =
            |outcome| if let RequestOutcome::Match(_, slot_match) = outcome { Some(*slot_match) } else { None };
        let unsent = outcomes.into_iter().flat_map(|(_, unsent)| unsent).filter_map(slot_match).collect();
        ExchangeResult::Delivered { unsent, failures }
    }

    /// Begins a round.
    async fn open(&mut self, submitter: &WaitingSubmitter) -> Result<Stream, NegotiateError> {
        let (mut stream, is_first) = match self.stream.take() {
            Some(stream) => (stream, false),
            None => {
                let capability = submitter.record.secrets.expose("Capability").filter(|_| self.settings.match_password);
                let session = capability.and_then(|capability| ClaimId::parse(&capability));
                let address = Address::parse(&self.schedd.address)?;
                (self.negotiator.daemon.dial(&address, Command::NEGOTIATE, session.as_ref()).await?, true)
            }
        };
        stream.set_timeout(self.settings.timeout);
        stream.set_limit(MAX_REQUEST_BYTES);
        let user = &submitter.user;
        let tag = &self.schedd.tag;
        let significant = &slot_inventory::listed(&self.significant);
        let constraint = self.settings.job_constraint.as_ref();
        let header = NegotiateHeader { user, tag, significant, negotiator: &self.negotiator.name, constraint };
        header.send(&mut stream, is_first).await?;
        Ok(stream)
    }

    /// Ends a round. A failure after which the schedd's other submitters are not worth trying goes to `fatal` too.
    fn close<T>(
        &mut self,
        submitter: &WaitingSubmitter,
        outcome: Result<(T, Stream), NegotiateError>,
        fatal: &mut Option<String>,
    ) -> Result<T, String> {
        match outcome {
            Ok((done, stream)) => {
                self.stream = Some(stream);
                Ok(done)
            }
            Err(failure) => {
                tracing::warn!(peer = %self.schedd.address, "cannot negotiate for {}: {failure}", submitter.user);
                // A schedd hangs up on a submitter that it no longer knows, and one user's job can be too long.
                if !matches!(
                    failure,
                    NegotiateError::HungUp | NegotiateError::Wire(WireError::TooLong(_) | WireError::Ad(_))
                ) {
                    *fatal = Some(failure.to_string());
                }
                Err(failure.to_string())
            }
        }
    }
}

impl From<WireError> for NegotiateError {
    fn from(error: WireError) -> Self {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
        match error {
            WireError::Closed => Self::HungUp,
            WireError::Io(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Self::HungUp,
            error => Self::Wire(error),
        }
    }
}
