//! A job's calls to its schedd. They wait while the connection is down, for as long as the job's lease lasts.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_daemon::ClaimId;
use eyrie_host::{Instant, now};
use eyrie_job::starter_call::*;
use eyrie_wire::{Address, Message, Stream, Version, WireError};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep_until;
use tracing::info;

use super::Starter;
use super::report::UsageReports;
use crate::order::{Cause, StarterOrder, code};

const PATIENCE: Duration = Duration::from_secs(300);
/// How long a job that must leave waits for its schedd to answer.
const HURRY: Duration = Duration::from_secs(10);
/// The first shadow that takes a code from 1000 on as a reason to run the job again. Older ones hold it for any code.
const KNOWS_VACATE_CODES: Version = Version(24, 0, 0);

/// A schedd that has found its job again.
pub(crate) struct ShadowReconnect {
    pub(crate) stream: Stream,
    pub(crate) ad: Ad,
    pub(crate) secrets: Secrets,
}

/// The way to a job's files. It holds secrets, so it cannot be printed.
#[derive(Clone)]
pub(super) struct Contact {
    pub(super) address: Option<Address>,
    pub(super) key: String,
    pub(super) session: Option<ClaimId>,
}

/// The job's end of the link, which ends when this is dropped.
pub(super) struct ShadowClient {
    calls: mpsc::UnboundedSender<Call>,
    pub(super) contact: watch::Receiver<Contact>,
    version: String,
}

pub(super) struct ShadowConnection {
    stream: Option<Stream>,
    calls: mpsc::UnboundedReceiver<Call>,
    returns: mpsc::Receiver<ShadowReconnect>,
    contact: watch::Sender<Contact>,
    heard: Instant,
    reports: UsageReports,
}

struct Call {
    numbers: Vec<i64>,
    ad: Option<Ad>,
    /// `None` for one that is not worth making twice.
    done: Option<oneshot::Sender<Option<Ad>>>,
}

/// It fails if the schedd is gone for good, and has an ad if one was asked for.
pub(super) type Answered = oneshot::Receiver<Option<Ad>>;

pub(super) fn lapse() -> Cause {
    Cause::new(code::DISCONNECTED, "The schedd did not come back within the job's lease")
}

impl ShadowClient {
    pub(super) fn report_start(&self) -> Answered {
        self.call(vec![BEGIN_EXECUTION], None)
    }

    /// Whether it is HTCondor's own.
    pub(super) fn is_stock(&self) -> bool {
        !self.version.contains("BuildID: eyrie-")
    }

    /// A stock shadow times `ActivationExecutionDuration` and `ActivationTeardownDuration` by this.
    pub(super) fn report_program_exit(&self) {
        let event = Ad::builder().set("EventType", "ActivationExecutionExit").build();
        // It fails only once the link has ended.
        let _ = self.calls.send(Call { numbers: vec![NOTIFY], ad: Some(event), done: None });
    }

    /// How the program ended, for a job that is held because its outputs could not be sent.
    pub(super) fn report_termination(&self, usage: Ad) {
        drop(self.call(vec![TERMINATION], Some(usage)));
    }

    /// Its ad as the submit side has it now.
    pub(super) async fn ask_for_job(&self) -> Option<Ad> {
        self.call(vec![GET_JOB], None).await.ok()?
    }

    pub(super) fn report_usage(&self, usage: Ad) -> Answered {
        self.call(vec![UPDATE], Some(usage))
    }

    pub(super) fn report_exit(&self, status: ExitStatus, usage: Ad) -> impl Future<Output = ()> + use<> {
        let answered = self.call(vec![EXIT, status.into_raw().into(), EXITED], Some(usage));
        async { _ = answered.await }
    }

    /// With `was_told`, the startd or the schedd has ended the job, rather than an error.
    pub(super) fn report_failure(&self, cause: &Cause, usage: Ad, was_told: bool) -> impl Future<Output = ()> + use<> {
        let mut ad = Ad::builder();
        let answered = if was_told && !cause.holds() {
            ad.merge(&usage).set("VacateReason", cause.text.as_str()).set("VacateReasonCode", cause.code);
            self.call(vec![EXIT, 0, EVICTED], Some(ad.set("VacateReasonSubCode", cause.subcode).build()))
        } else {
            if cause.holds() || Version::parse(&self.version).is_some_and(|version| version >= KNOWS_VACATE_CODES) {
                ad.set("HoldReasonCode", cause.code).set("HoldReasonSubCode", cause.subcode);
            }
            ad.set("MyType", "RemoteErrorEvent").set("EventTypeNumber", REMOTE_ERROR_EVENT).set("Daemon", "starter");
            drop(self.report_usage(usage));
            self.call(vec![LOG_EVENT], Some(ad.set("ErrorMsg", cause.text.replace(char::is_control, " ")).build()))
        };
        async { _ = answered.await }
    }

    fn call(&self, numbers: Vec<i64>, ad: Option<Ad>) -> Answered {
        let (done, answered) = oneshot::channel();
        let _ = self.calls.send(Call { numbers, ad, done: Some(done) });
        answered
    }
}

impl ShadowConnection {
    /// The first three calls go together, which saves two round trips.
    pub(super) async fn open(
        run: &Starter,
        mut stream: Stream,
        returns: mpsc::Receiver<ShadowReconnect>,
    ) -> Result<(Self, ShadowClient, Ad), WireError> {
        let opening = async {
            stream.set_timeout(PATIENCE);
            stream.send_with_next(stream.message().int(GET_JOB))?;
            stream.send_with_next(stream.message().int(REGISTER_STARTER).ad(&run.introduction))?;
            stream.send(stream.message().int(GET_SESSIONS).string("").string("")).await?;
            let (job, secrets) = answer(&mut stream).await?.ok_or(WireError::Missing("the job"))?.ad_with_secrets()?;
            answer(&mut stream).await?;
            Ok::<_, WireError>((Contact::read(&job, &secrets, &mut stream).await?, job))
        };
        let (contact, job) = tokio::select! {
            opened = opening => opened?,
            _ = run.interrupted(true) => return Err(WireError::Closed),
        };
        let (sender, calls) = mpsc::unbounded_channel();
        let (contact, receiver) = watch::channel(contact);
        let link = Self {
            stream: Some(stream),
            calls,
            returns,
            contact,
            heard: Instant::now(),
            reports: UsageReports::new(run.transfers_files(&job), now()),
        };
        let version = job.string("ShadowVersion").unwrap_or_default().into_owned();
        Ok((link, ShadowClient { calls: sender, contact: receiver, version }, job))
    }

    /// True if the lease has run out, in which case the job has been told to die.
    pub(super) async fn keep(mut self, run: &Starter) -> bool {
        let jobs = &run.settings.jobs;
        let interval = if run.lease.is_zero() { jobs.report_interval } else { jobs.report_interval.min(run.lease / 3) };
        let mut pending = None::<Call>;
        let mut due = Instant::now() + jobs.first_report.min(interval);
        loop {
            if let (Some(stream), Some(call)) = (&mut self.stream, &pending) {
                let (answer, back) = tokio::select! {
                    answer = Box::pin(call.make(stream)) => (answer.ok(), None),
                    Some(back) = self.returns.recv() => (None, Some(back)),
                    () = sleep_until(self.heard + run.lease), if !run.lease.is_zero() => (None, None),
                    () = async { run.interrupted(false).await; tokio::time::sleep(HURRY).await } => return false,
                };
                let made = answer.is_some();
                (self.stream, self.heard) =
                    if made { (self.stream.take(), Instant::now()) } else { (None, self.heard) };
                let finished = pending.take_if(|call| made || call.done.is_none());
                finished.and_then(|call| call.done).map(|done| done.send(answer.flatten()));
                if let Some(back) = back {
                    Box::pin(self.welcome(back, run)).await;
                }
                continue;
            }
            let is_connected = self.stream.is_some();
            tokio::select! {
                biased;
                call = self.calls.recv(), if pending.is_none() => match call {
                    None => return false,
                    Some(call) => pending = Some(self.complete(call)),
                },
                Some(back) = self.returns.recv() => Box::pin(self.welcome(back, run)).await,
                // A schedd never speaks first.
                Some(_) = async { Some(self.stream.as_mut()?.readable().await) } => self.stream = None,
                () = sleep_until(due), if is_connected => {
                    let usage = run.usage.borrow().edit().set("_condor_JOBINFO_MAXINTERVAL", interval.as_secs() as i64).build();
                    (pending, due) = (Some(self.complete(Call { numbers: vec![UPDATE], ad: Some(usage), done: None })), Instant::now() + interval);
                }
                _ = run.interrupted(true), if !is_connected && pending.is_some() => return false,
                () = sleep_until(self.heard + run.lease), if !is_connected => {
                    return run.orders.send_if_modified(|order| order.replace(StarterOrder::Kill(lapse()))) || pending.is_some();
                }
            }
        }
    }

    fn complete(&mut self, mut call: Call) -> Call {
        if matches!(call.numbers.first(), Some(&(UPDATE | EXIT))) {
            call.ad = call.ad.map(|usage| self.reports.complete(&usage, now()));
        }
        call
    }

    async fn welcome(&mut self, ShadowReconnect { mut stream, ad, secrets }: ShadowReconnect, run: &Starter) {
        let greeting = async {
            stream.send(stream.message().int(GET_SESSIONS).string("").string("")).await?;
            Contact::read(&ad, &secrets, &mut stream).await
        };
        self.stream = None;
        if let Ok(contact) = greeting.await {
            info!("the schedd has found the job in {} again", run.id);
            stream.set_timeout(PATIENCE);
            self.contact.send_replace(contact);
            (self.stream, self.heard) = (Some(stream), Instant::now());
        }
    }
}

impl Contact {
    /// The answer to `GET_SESSIONS` is next on the stream.
    async fn read(ad: &Ad, secrets: &Secrets, stream: &mut Stream) -> Result<Self, WireError> {
        let mut session = None;
        if let Some(mut sessions) = answer(stream).await? {
            let mut next = || {
                Ok::<_, WireError>([sessions.secret()?, "#".into(), sessions.secret()?, sessions.secret()?].concat())
            };
            let _for_reconnecting = next()?;
            let for_files = next()?;
            session = ClaimId::parse(&for_files);
        }
        let address = ad.string("TransferSocket").and_then(|text| Address::parse(&text).ok());
        Ok(Self { address, key: secrets.expose("TransferKey").unwrap_or_default(), session })
    }
}

impl Call {
    async fn make(&self, stream: &mut Stream) -> Result<Option<Ad>, WireError> {
        let mut message = stream.message();
        self.numbers.iter().for_each(|number| _ = message.int(*number));
        self.ad.iter().for_each(|ad| _ = message.ad(ad));
        stream.send(&mut message).await?;
        match self.numbers[..] {
            [LOG_EVENT] => Ok(None),
            [GET_JOB] => answer(stream).await?.map(|mut job| job.ad()).transpose(),
            _ => answer(stream).await.map(|_| None),
        }
    }
}

/// What follows its number; `None` for a refusal.
async fn answer(stream: &mut Stream) -> Result<Option<Message>, WireError> {
    let mut message = stream.receive().await?;
    Ok((message.int()? >= 0).then_some(message))
}
