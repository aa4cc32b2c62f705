//! `CCB_REQUEST`: an ad with a target's id in; an ad with the outcome out.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_wire::ccb::{CcbMessage, MAX_NOTE};
use eyrie_wire::{Address, Stream, WireError};
use tracing::{debug, info};

use crate::Broker;
use crate::line::{Line, Unanswered};
use crate::stats::Count;

const MAX_CONNECT_ID: usize = 256;

/// Told to the requester, and logged.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("this collector is not a broker, since its ENABLE_CCB_SERVER is false")]
    Off,
    #[error("the request lacks {0}")]
    Incomplete(&'static str),
    #[error("the daemon is behind a tunnel of brokers, which Eyrie does not support")]
    Tunnel,
    #[error("no daemon is connected with the CCB id {0}; it may have exited, or have a new address")]
    NotFound(u64),
    #[error(transparent)]
    Unanswered(#[from] Unanswered),
    #[error("the daemon did not answer within {} s", .0.as_secs())]
    Late(Duration),
    #[error("both ends are hidden, and the broker's CCB_SERVER_STREAMING is false")]
    NoRelay,
    #[error("the broker has reached its {0}")]
    Limit(&'static str),
    #[error("the requester has gone")]
    Abandoned,
    #[error(transparent)]
    Wire(#[from] WireError),
}

impl Broker {
    pub(crate) async fn request(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        request.stream()?.set_limit(MAX_NOTE);
        let mut note = CcbMessage::read(&mut request.receive().await?)?;
        let socket = request.peer().socket();
        note.name = format!("{} at {socket}", note.name);
        self.stats.add(Count::Requests, 1);
        let outcome = match self.line_for(&note) {
            Ok(line) if note.wants_relay => match self.meet(line, &note, request.stream()?).await {
                Ok(_) if !request.stay() => Err(Refusal::Limit("COLLECTOR_MAX_FILE_DESCRIPTORS")),
                Ok(meeting) => {
                    let requester = request.into_stream()?;
                    self.daemon.spawn_for_peer(CpuActivity::Ccb.watch(Box::pin(meeting.relay(requester))));
                    return Ok(AfterCommand::Close);
                }
                Err(why) => Err(why),
            },
            Ok(line) => self.reverse(line, &note, request.stream()?).await,
            Err(why) => Err(why),
        };
        match &outcome {
            // A requester leaves as soon as the target has reached it.
            Err(Refusal::Abandoned) => return Ok(AfterCommand::Close),
            Err(why) => {
                info!(peer = %socket, "a CCB request failed: {why}");
                match why {
                    Refusal::NotFound(_) => self.stats.add(Count::NotFound, 1),
                    // What a target reports is counted as it comes.
                    Refusal::Unanswered(Unanswered::Failed(_)) => {}
                    _ => self.stats.add(Count::Failed, 1),
                }
            }
            Ok(()) => {}
        }
        let answer = CcbMessage::outcome(outcome.map_err(|why| why.to_string()));
        let requester = request.stream()?;
        if let Err(why) = requester.send(answer.write(&mut requester.message())).await {
            debug!(peer = %socket, "a CCB requester did not take its answer: {why}");
        }
        Ok(AfterCommand::Close)
    }

    fn line_for(&self, note: &CcbMessage) -> Result<Arc<Line>, Refusal> {
        if !note.route.is_empty() || note.ccbid.contains('#') {
            return Err(Refusal::Tunnel);
        }
        // A stock target exits when it is sent a request without one.
        if !(1..=MAX_CONNECT_ID).contains(&note.secret.len()) || !note.secret.bytes().all(|b| b.is_ascii_alphanumeric())
        {
            return Err(Refusal::Incomplete("a connect id of at most 256 letters and digits"));
        }
        let id = note.ccbid.parse().map_err(|_| Refusal::Incomplete("a CCB id that is a number"))?;
        self.lines.lock().as_ref().ok_or(Refusal::Off)?.get(&id).cloned().ok_or(Refusal::NotFound(id))
    }

    async fn reverse(&self, line: Arc<Line>, note: &CcbMessage, requester: &mut Stream) -> Result<(), Refusal> {
        // A stock target does nothing else while it looks a name up.
        let address = Address::parse(&note.address).ok().filter(|address| !address.sockets().is_empty());
        let address = address.map(|address| address.to_string()).filter(|text| text.len() <= 4096);
        let address = address.ok_or(Refusal::Incomplete("an IP address and port to connect to, in at most 4 KiB"))?;
        let mut call = line.place(address, &note.secret, note.name.clone())?;
        while_waiting(requester, self.settings().request_timeout, async { Ok(call.report().await?) }).await
    }
}

/// Gives up on `work` when the time is up or the requester leaves. A requester that waits has nothing to say.
pub(crate) async fn while_waiting<T>(
    requester: &mut Stream,
    patience: Duration,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    tokio::select! {
        done = tokio::time::timeout(patience, work) => done.unwrap_or(Err(Refusal::Late(patience))),
        _ = requester.readable() => Err(Refusal::Abandoned),
    }
}
