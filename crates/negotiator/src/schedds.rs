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

use crate::census::{self, Census};
use crate::conversation::{self, Grant, Greeting, Ration, Verdict};
use crate::roster::Schedd;
use crate::{Negotiator, NegotiatorSettings};

const LONGEST_REQUEST: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Schedds {
    tasks: JoinSet<(Option<Event>, Instant)>,
    busy: eyrie_host::hash::HashMap<tokio::task::Id, Schedd>,
}

pub(crate) enum Event {
    Answered(Box<Answer>),
    Delivered {
        /// The matches that could not be sent.
        unsent: Vec<Grant>,
        /// The submitters that were not told everything, and why.
        failures: Vec<(String, String)>,
    },
}

pub(crate) struct Ending {
    pub(crate) schedd: Schedd,
    /// `None` if the conversation panicked.
    pub(crate) event: Option<Event>,
    /// The negotiator may have been too busy to notice at once.
    pub(crate) time: Instant,
}

pub(crate) struct Waiting {
    pub(crate) user: String,
    /// The submitter ad, whose secrets may offer a session.
    pub(crate) record: Arc<AdRecord>,
}

/// A schedd's requests, and the line on which it expects the outcome.
pub(crate) struct Answer {
    pub(crate) line: Line,
    pub(crate) submitters: Vec<(Waiting, Result<Vec<ResourceRequest>, String>)>,
}

/// A connection to one schedd, for one round. A restarted schedd therefore needs no care.
pub(crate) struct Line {
    schedd: Schedd,
    negotiator: Arc<Negotiator>,
    settings: Arc<NegotiatorSettings>,
    pub(crate) significant: Arc<HashSet<Name>>,
    /// Between rounds. A round that fails takes it along.
    stream: Option<Stream>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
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

impl Schedds {
    pub(crate) fn count(&self) -> usize {
        self.busy.len()
    }

    pub(crate) fn ask(&mut self, line: Line, submitters: Vec<Waiting>, ration: Ration) {
        self.spawn(line.schedd.clone(), line.ask(submitters, ration));
    }

    pub(crate) fn tell(&mut self, line: Line, verdicts: Vec<(Waiting, Vec<Verdict>)>) {
        self.spawn(line.schedd.clone(), line.tell(verdicts));
    }

    /// Waits for a conversation to end, and gives all that have. Waits for ever if there is none. Safe to cancel.
    pub(crate) async fn endings(&mut self) -> Vec<Ending> {
        let Some(first) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        let ended = [first].into_iter().chain(std::iter::from_fn(|| self.tasks.try_join_next_with_id()));
        let ending = |ended: Result<_, tokio::task::JoinError>| {
            let (id, event, time) = match ended {
                Ok((id, (event, time))) => (id, event, time),
                Err(error) => (error.id(), None, Instant::now()),
            };
            Some(Ending { schedd: self.busy.remove(&id)?, event, time })
        };
        ended.filter_map(ending).collect()
    }

    fn spawn(&mut self, schedd: Schedd, task: impl Future<Output = Event> + Send + 'static) {
        self.busy.insert(
            self.tasks.spawn(async { (eyrie_daemon::contain_panics(task).await, Instant::now()) }).id(),
            schedd,
        );
    }
}

impl Line {
    pub(crate) fn new(schedd: Schedd, negotiator: &Arc<Negotiator>, census: &Census) -> Self {
        let settings = census.settings.clone();
        let significant = census.significant.clone();
        Self { schedd, negotiator: negotiator.clone(), settings, significant, stream: None }
    }

    async fn ask(mut self, waiting: Vec<Waiting>, ration: Ration) -> Event {
        let deadline = Instant::now() + self.settings.time_per_schedd;
        let mut submitters = Vec::new();
        let mut fatal = None::<String>;
        for submitter in waiting {
            let requests = match fatal.clone() {
                Some(why) => Err(why),
                None => {
                    let round = async {
                        let mut stream = self.open(&submitter).await?;
                        Ok((conversation::fetch(&mut stream, ration).await?, stream))
                    };
                    let outcome = timeout_at(deadline, round).await.unwrap_or(Err(Failure::OutOfTime));
                    self.close(&submitter, outcome, &mut fatal)
                }
            };
            submitters.push((submitter, requests));
        }
        Event::Answered(Answer { line: self, submitters }.into())
    }

    async fn tell(mut self, mut verdicts: Vec<(Waiting, Vec<Verdict>)>) -> Event {
        let deadline = Instant::now() + self.settings.time_per_schedd;
        let mut failures = Vec::new();
        let mut fatal = None::<String>;
        for (submitter, verdicts) in verdicts.iter_mut().filter(|(_, verdicts)| !verdicts.is_empty()) {
            let mut failure = fatal.clone();
            if failure.is_none() {
                let round = async {
                    let mut stream = self.open(submitter).await?;
                    Ok((conversation::deliver(&mut stream, verdicts).await?, stream))
                };
                let outcome = timeout_at(deadline, round).await.unwrap_or(Err(Failure::OutOfTime));
                failure = self.close(submitter, outcome, &mut fatal).err();
            }
            failures.extend(failure.map(|why| (submitter.user.clone(), why)));
        }
        let grant = |verdict| if let Verdict::Match(_, grant) = verdict { Some(*grant) } else { None };
        let unsent = verdicts.into_iter().flat_map(|(_, unsent)| unsent).filter_map(grant).collect();
        Event::Delivered { unsent, failures }
    }

    /// Begins a round.
    async fn open(&mut self, submitter: &Waiting) -> Result<Stream, Failure> {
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
        stream.set_limit(LONGEST_REQUEST);
        let user = &submitter.user;
        let tag = &self.schedd.tag;
        let significant = &census::listed(&self.significant);
        let constraint = self.settings.job_constraint.as_ref();
        let greeting = Greeting { user, tag, significant, negotiator: &self.negotiator.name, constraint };
        greeting.send(&mut stream, is_first).await?;
        Ok(stream)
    }

    /// Ends a round. A failure after which the schedd's other submitters are not worth trying goes to `fatal` too.
    fn close<T>(
        &mut self,
        submitter: &Waiting,
        outcome: Result<(T, Stream), Failure>,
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
                if !matches!(failure, Failure::HungUp | Failure::Wire(WireError::TooLong(_) | WireError::Ad(_))) {
                    *fatal = Some(failure.to_string());
                }
                Err(failure.to_string())
            }
        }
    }
}

impl From<WireError> for Failure {
    fn from(error: WireError) -> Self {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
        match error {
            WireError::Closed => Self::HungUp,
            WireError::Io(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Self::HungUp,
            error => Self::Wire(error),
        }
    }
}
