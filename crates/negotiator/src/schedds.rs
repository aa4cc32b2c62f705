//! The exchanges with schedds that are under way. Each is a task of its own and may outlast its cycle, so no schedd
//! holds up another.

use std::sync::Arc;

use eyrie_classad::Name;
use eyrie_daemon::{Daemon, DialError};
use eyrie_host::Instant;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_matchmaker::ResourceRequest;
use eyrie_security::ClaimId;
use eyrie_store::AdRecord;
use eyrie_wire::{Address, BadAddress, Command, Stream, WireError};
use tokio::task::JoinSet;
use tokio::time::timeout_at;

use crate::protocol::{self, ConnectionUse, NegotiateHeader, RequestListLimit, RequestOutcome, SlotMatch};
use crate::settings::NegotiatorSettings;
use crate::slot_inventory::{self, SlotInventory};

const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Identifies one schedd, as this pool knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ScheddId {
    pub(crate) address: String,
    /// The schedd's name for this pool: empty at home, else the collector that it flocks to.
    pub(crate) tag: String,
}

#[derive(Default)]
pub(crate) struct ScheddExchanges {
    tasks: JoinSet<(Option<ExchangeResult>, Instant)>,
    /// The schedd of each task.
    busy: HashMap<tokio::task::Id, ScheddId>,
}

/// What came of an exchange that ran to its end.
pub(crate) enum ExchangeResult {
    Answered(Box<FetchedRequests>),
    Delivered {
        /// The matches that could not be sent.
        unsent: Vec<SlotMatch>,
        /// The submitters that were not told everything, and why.
        failures: Vec<(String, Arc<NegotiateError>)>,
    },
}

pub(crate) struct FinishedExchange {
    pub(crate) schedd: ScheddId,
    /// `None` if the task panicked.
    pub(crate) result: Option<ExchangeResult>,
    /// When it ended. The negotiator may have been too busy to notice at once.
    pub(crate) time: Instant,
}

pub(crate) struct WaitingSubmitter {
    pub(crate) user: String,
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<AdRecord>,
}

/// One submitter's requests. Several submitters can fail by the same error.
type FetchResult = Result<Vec<ResourceRequest>, Arc<NegotiateError>>;

/// The requests of a schedd's submitters, and the connection on which it expects the outcome.
pub(crate) struct FetchedRequests {
    pub(crate) connection: ScheddConnection,
    pub(crate) submitters: Vec<(WaitingSubmitter, FetchResult)>,
}

/// A connection to one schedd. It lasts for only one round, so a schedd that restarts needs no special care.
pub(crate) struct ScheddConnection {
    schedd: ScheddId,
    daemon: Arc<Daemon>,
    negotiator_name: Arc<str>,
    settings: Arc<NegotiatorSettings>,
    /// The significant attributes that the schedd is asked for.
    pub(crate) significant: Arc<HashSet<Name>>,
    /// `None` until it is dialled, and after a failure.
    stream: Option<Stream>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NegotiateError {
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
    #[error("a fault in Eyrie")]
    Panicked,
}

impl ScheddExchanges {
    pub(crate) fn count(&self) -> usize {
        self.busy.len()
    }

    /// Starts to fetch the requests of these submitters.
    pub(crate) fn ask(
        &mut self,
        connection: ScheddConnection,
        submitters: Vec<WaitingSubmitter>,
        limit: RequestListLimit,
    ) {
        self.spawn(connection.schedd.clone(), connection.ask(submitters, limit));
    }

    /// Starts to send their matches and rejections.
    pub(crate) fn tell(
        &mut self,
        connection: ScheddConnection,
        outcomes: Vec<(WaitingSubmitter, Vec<RequestOutcome>)>,
    ) {
        self.spawn(connection.schedd.clone(), connection.tell(outcomes));
    }

    /// Waits for an exchange to end, and returns all that have. It waits for ever if there is none, and is safe to
    /// cancel.
    pub(crate) async fn finished(&mut self) -> Vec<FinishedExchange> {
        let Some(first) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        let ended = [first].into_iter().chain(std::iter::from_fn(|| self.tasks.try_join_next_with_id()));
        let exchange = |ended: Result<_, tokio::task::JoinError>| {
            let (id, result, time) = match ended {
                Ok((id, (result, time))) => (id, result, time),
                Err(error) => (error.id(), None, Instant::now()),
            };
            Some(FinishedExchange { schedd: self.busy.remove(&id)?, result, time })
        };
        ended.filter_map(exchange).collect()
    }

    fn spawn(&mut self, schedd: ScheddId, exchange: impl Future<Output = ExchangeResult> + Send + 'static) {
        let task = self.tasks.spawn(async { (eyrie_daemon::contain_panics(exchange).await, Instant::now()) });
        self.busy.insert(task.id(), schedd);
    }
}

impl ScheddConnection {
    pub(crate) fn new(
        schedd: ScheddId,
        daemon: Arc<Daemon>,
        negotiator_name: Arc<str>,
        inventory: &SlotInventory,
    ) -> Self {
        let settings = inventory.settings.clone();
        let significant = inventory.significant.clone();
        Self { schedd, daemon, negotiator_name, settings, significant, stream: None }
    }

    async fn ask(mut self, waiting: Vec<WaitingSubmitter>, limit: RequestListLimit) -> ExchangeResult {
        let deadline = Instant::now() + self.settings.time_per_schedd;
        let mut submitters = Vec::new();
        let mut fatal = None;
        for submitter in waiting {
            let requests = match fatal.clone() {
                Some(why) => Err(why),
                None => {
                    let exchange = async {
                        let mut stream = self.open(&submitter).await?;
                        Ok((protocol::fetch(&mut stream, limit).await?, stream))
                    };
                    let outcome = timeout_at(deadline, exchange).await.unwrap_or(Err(NegotiateError::OutOfTime));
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
        let mut fatal = None;
        for (submitter, outcomes) in outcomes.iter_mut().filter(|(_, outcomes)| !outcomes.is_empty()) {
            let mut failure = fatal.clone();
            if failure.is_none() {
                let exchange = async {
                    let mut stream = self.open(submitter).await?;
                    Ok((protocol::deliver(&mut stream, outcomes).await?, stream))
                };
                let outcome = timeout_at(deadline, exchange).await.unwrap_or(Err(NegotiateError::OutOfTime));
                failure = self.close(submitter, outcome, &mut fatal).err();
            }
            failures.extend(failure.map(|why| (submitter.user.clone(), why)));
        }
        let slot_match =
            |outcome| if let RequestOutcome::Match(_, slot_match) = outcome { Some(*slot_match) } else { None };
        let unsent = outcomes.into_iter().flat_map(|(_, unsent)| unsent).filter_map(slot_match).collect();
        ExchangeResult::Delivered { unsent, failures }
    }

    /// Begins the exchange for one submitter, and dials the schedd if need be.
    async fn open(&mut self, submitter: &WaitingSubmitter) -> Result<Stream, NegotiateError> {
        let (mut stream, connection_use) = match self.stream.take() {
            Some(stream) => (stream, ConnectionUse::Later),
            None => {
                let capability =
                    if self.settings.match_password { submitter.record.secrets.expose("Capability") } else { None };
                let session = capability.and_then(|capability| ClaimId::parse(&capability));
                let address = Address::parse(&self.schedd.address)?;
                (self.daemon.dial(&address, Command::NEGOTIATE, session.as_ref()).await?, ConnectionUse::First)
            }
        };
        stream.set_timeout(self.settings.timeout);
        stream.set_limit(MAX_REQUEST_BYTES);
        let user = &submitter.user;
        let tag = &self.schedd.tag;
        let significant = &slot_inventory::listed(&self.significant);
        let constraint = self.settings.job_constraint.as_ref();
        let header = NegotiateHeader { user, tag, significant, negotiator: &self.negotiator_name, constraint };
        header.send(&mut stream, connection_use).await?;
        Ok(stream)
    }

    /// Ends the exchange for one submitter. If the schedd's other submitters are not worth trying after its failure,
    /// that goes into `fatal` too.
    fn close<T>(
        &mut self,
        submitter: &WaitingSubmitter,
        outcome: Result<(T, Stream), NegotiateError>,
        fatal: &mut Option<Arc<NegotiateError>>,
    ) -> Result<T, Arc<NegotiateError>> {
        match outcome {
            Ok((done, stream)) => {
                self.stream = Some(stream);
                Ok(done)
            }
            Err(failure) => {
                tracing::warn!(peer = %self.schedd.address, "cannot negotiate for {}: {failure}", submitter.user);
                // These concern only this submitter: a schedd hangs up on one that it no longer knows, and one user's
                // job can be too long.
                let is_own = matches!(
                    failure,
                    NegotiateError::HungUp | NegotiateError::Wire(WireError::TooLong(_) | WireError::Ad(_))
                );
                let failure = Arc::new(failure);
                if !is_own {
                    *fatal = Some(failure.clone());
                }
                Err(failure)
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
