//! The connection that carries a starter's calls to its shadow.
//!
//! Calls wait while the connection is down, for as long as the job's lease lasts, and go on when the shadow reconnects.

use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_daemon::ClaimId;
use eyrie_host::{Instant, now};
use eyrie_job::starter_call::{ShadowReply, StarterCall};
use eyrie_wire::{Address, Stream, WireError};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until};
use tracing::info;

use super::context::{Starter, lease_expired};
use super::shadow_client::{QueuedCall, ShadowClient, TransferEndpoint};
use super::usage_report::UsageReporter;
use crate::activation::{ShadowReconnect, StarterOrder};

/// How long a shadow may take to reply.
const SHADOW_REPLY_TIMEOUT: Duration = Duration::from_secs(300);
/// How long it may take once the job is to be killed, since the slot is wanted.
const KILLED_REPLY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct ShadowConnection {
    /// `None` while the shadow is away.
    stream: Option<Stream>,
    calls: mpsc::UnboundedReceiver<QueuedCall>,
    /// The call that is being made, or that waits for the shadow to come back.
    current_call: Option<QueuedCall>,
    reconnects: mpsc::Receiver<ShadowReconnect>,
    transfer_endpoint: watch::Sender<TransferEndpoint>,
    /// When the shadow last replied. The lease counts from here.
    heard_at: Instant,
    reporter: UsageReporter,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectionEnd {
    /// The job has nothing more to say, or must leave without saying it.
    Finished,
    /// The shadow did not come back in time, and the job has been told to die.
    LeaseExpired,
}

/// What came of making a call once.
enum CallAttempt {
    Replied(ShadowReply),
    Disconnected,
    /// The shadow has given up this connection, and made another.
    Reconnected(ShadowReconnect),
    /// The job is to be killed, and cannot wait any longer.
    Abandoned,
}

impl ShadowConnection {
    /// Fetches the job's ad, and returns it with both ends of the queue of calls.
    pub(super) async fn open(
        starter: &Starter,
        mut stream: Stream,
        reconnects: mpsc::Receiver<ShadowReconnect>,
    ) -> Result<(Self, ShadowClient, Ad), WireError> {
        stream.set_timeout(SHADOW_REPLY_TIMEOUT);
        let (job, endpoint) = tokio::select! {
            greeted = first_calls(&mut stream, &starter.starter_ad) => greeted?,
            _ = starter.told_to_leave() => return Err(WireError::Closed),
        };
        let (calls_tx, calls) = mpsc::unbounded_channel();
        let (transfer_endpoint, endpoint_rx) = watch::channel(endpoint);
        let connection = Self {
            stream: Some(stream),
            calls,
            current_call: None,
            reconnects,
            transfer_endpoint,
            heard_at: Instant::now(),
            reporter: UsageReporter::new(starter.transfers_files(&job), now()),
        };
        let version = job.string("ShadowVersion").unwrap_or_default().into_owned();
        Ok((connection, ShadowClient { calls: calls_tx, transfer_endpoint: endpoint_rx, version }, job))
    }

    /// Makes the queued calls one by one, and reports the job's usage between them, which also renews its lease.
    pub(super) async fn serve(mut self, starter: &Starter) -> ConnectionEnd {
        let settings = &starter.settings.starter;
        let mut interval = settings.update_interval;
        if !starter.lease.is_zero() {
            interval = interval.min(starter.lease / 3);
        }
        let mut update_at = Instant::now() + settings.initial_update_interval.min(interval);
        loop {
            if let Some(attempt) = self.attempt_current_call(starter).await {
                match attempt {
                    CallAttempt::Replied(reply) => self.finish_current_call(reply),
                    CallAttempt::Disconnected => self.disconnect(),
                    CallAttempt::Reconnected(reconnect) => Box::pin(self.reconnect(reconnect, starter)).await,
                    CallAttempt::Abandoned => return ConnectionEnd::Finished,
                }
                continue;
            }
            let is_connected = self.stream.is_some();
            let has_call = self.current_call.is_some();
            tokio::select! {
                biased;
                call = self.calls.recv(), if !has_call => match call {
                    Some(call) => self.begin_call(call),
                    None => return ConnectionEnd::Finished,
                },
                Some(reconnect) = self.reconnects.recv() => Box::pin(self.reconnect(reconnect, starter)).await,
                // A shadow never speaks first, so it has hung up.
                Some(_) = async { Some(self.stream.as_mut()?.readable().await) } => self.disconnect(),
                () = sleep_until(update_at), if is_connected => {
                    let mut usage = starter.usage.borrow().edit();
                    usage.set("_condor_JOBINFO_MAXINTERVAL", interval.as_secs() as i64);
                    self.begin_call(QueuedCall { call: StarterCall::RegisterJobInfo(usage.build()), reply: None });
                    update_at = Instant::now() + interval;
                }
                _ = starter.told_to_leave(), if !is_connected && has_call => return ConnectionEnd::Finished,
                () = sleep_until(self.heard_at + starter.lease), if !is_connected => {
                    let has_killed_job = starter.order(StarterOrder::Kill(lease_expired()));
                    return if has_killed_job || has_call { ConnectionEnd::LeaseExpired } else { ConnectionEnd::Finished };
                }
            }
        }
    }

    fn begin_call(&mut self, mut queued: QueuedCall) {
        if let StarterCall::RegisterJobInfo(report) | StarterCall::JobExit { report, .. } = &mut queued.call {
            *report = self.reporter.complete(report, now());
        }
        self.current_call = Some(queued);
    }

    /// Returns `None` at once if there is no call, or no connection to make it on.
    async fn attempt_current_call(&mut self, starter: &Starter) -> Option<CallAttempt> {
        let stream = self.stream.as_mut()?;
        let call = &self.current_call.as_ref()?.call;
        let out_of_time = async {
            starter.told_to_die().await;
            sleep(KILLED_REPLY_TIMEOUT).await;
        };
        Some(tokio::select! {
            reply = Box::pin(make_call(stream, call)) => reply.map_or(CallAttempt::Disconnected, CallAttempt::Replied),
            Some(reconnect) = self.reconnects.recv() => CallAttempt::Reconnected(reconnect),
            () = sleep_until(self.heard_at + starter.lease), if !starter.lease.is_zero() => CallAttempt::Disconnected,
            () = out_of_time => CallAttempt::Abandoned,
        })
    }

    fn finish_current_call(&mut self, reply: ShadowReply) {
        self.heard_at = Instant::now();
        if let Some(sender) = self.current_call.take().and_then(|call| call.reply) {
            // The caller need not be waiting for the reply.
            let _ = sender.send(reply);
        }
    }

    /// Drops the stream, and with it a call that is not worth making again.
    fn disconnect(&mut self) {
        if self.stream.take().is_some() {
            self.current_call.take_if(|call| call.reply.is_none());
        }
    }

    async fn reconnect(&mut self, reconnect: ShadowReconnect, starter: &Starter) {
        let ShadowReconnect { mut stream, ad, secrets } = reconnect;
        self.disconnect();
        // If the new connection fails too, the shadow tries again.
        let Ok(sessions) = make_call(&mut stream, &StarterCall::GetSecSessionInfo).await else { return };
        info!("the schedd has found the job in {} again", starter.slot_id);
        stream.set_timeout(SHADOW_REPLY_TIMEOUT);
        self.transfer_endpoint.send_replace(transfer_endpoint(&ad, &secrets, sessions));
        self.stream = Some(stream);
        self.heard_at = Instant::now();
    }
}

/// The first three calls are sent together, which saves two round trips.
async fn first_calls(stream: &mut Stream, starter_ad: &Ad) -> Result<(Ad, TransferEndpoint), WireError> {
    let register = StarterCall::RegisterStarterInfo(starter_ad.clone());
    stream.send_with_next(stream.message().starter_call(&StarterCall::GetJobInfo))?;
    stream.send_with_next(stream.message().starter_call(&register))?;
    stream.send(stream.message().starter_call(&StarterCall::GetSecSessionInfo)).await?;
    let ShadowReply::JobInfo { ad: job, secrets } = read_reply(stream, &StarterCall::GetJobInfo).await? else {
        return Err(WireError::Missing("the job"));
    };
    read_reply(stream, &register).await?;
    let sessions = read_reply(stream, &StarterCall::GetSecSessionInfo).await?;
    let endpoint = transfer_endpoint(&job, &secrets, sessions);
    Ok((job, endpoint))
}

async fn make_call(stream: &mut Stream, call: &StarterCall) -> Result<ShadowReply, WireError> {
    stream.send(stream.message().starter_call(call)).await?;
    if call.has_reply() { read_reply(stream, call).await } else { Ok(ShadowReply::Done) }
}

async fn read_reply(stream: &mut Stream, call: &StarterCall) -> Result<ShadowReply, WireError> {
    stream.receive().await?.shadow_reply(call)
}

/// `ad` is the job's, or the request to reconnect. A shadow that refuses to give sessions authenticates each transfer.
fn transfer_endpoint(ad: &Ad, secrets: &Secrets, sessions: ShadowReply) -> TransferEndpoint {
    TransferEndpoint {
        address: ad.string("TransferSocket").and_then(|text| Address::parse(&text).ok()),
        key: secrets.expose("TransferKey").unwrap_or_default(),
        session: match sessions {
            ShadowReply::SecSessionInfo { file_transfer, .. } => ClaimId::parse(&file_transfer.expose_claim_id()),
            _ => None,
        },
    }
}
