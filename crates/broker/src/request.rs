//! `CCB_REQUEST`: an ad with a target's CCBID in; an ad with the outcome out.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_wire::ccb::{CcbMessage, MAX_CCB_MESSAGE};
use eyrie_wire::{Address, Stream};
use tracing::{debug, info};

use crate::Broker;
use crate::refusal::{CcbRefusal, while_waiting};
use crate::request_queue::{RequestQueue, TargetFailure};
use crate::stats::BrokerCounter;

const MAX_CONNECT_ID: usize = 256;

impl Broker {
    pub(crate) async fn request(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        request.stream()?.set_limit(MAX_CCB_MESSAGE);
        let mut message = CcbMessage::read(&mut request.receive().await?)?;
        let socket = request.peer().socket();
        message.name = format!("{} at {socket}", message.name);
        self.stats.add(BrokerCounter::Requests, 1);
        let outcome = match self.queue_for(&message) {
            Ok(queue) if message.wants_relay => match self.await_target(queue, &message, request.stream()?).await {
                Ok(_) if !request.try_make_lasting() => Err(CcbRefusal::Limit("COLLECTOR_MAX_FILE_DESCRIPTORS")),
                Ok(relay) => {
                    let requester = request.into_stream()?;
                    self.daemon.spawn_for_peer(CpuActivity::Ccb.watch(Box::pin(relay.relay(requester))));
                    return Ok(AfterCommand::Close);
                }
                Err(why) => Err(why),
            },
            Ok(queue) => self.reverse(queue, &message, request.stream()?).await,
            Err(why) => Err(why),
        };
        match &outcome {
            // A requester leaves as soon as the target has reached it.
            Err(CcbRefusal::Abandoned) => return Ok(AfterCommand::Close),
            Err(why) => {
                info!(peer = %socket, "a CCB request failed: {why}");
                match why {
                    CcbRefusal::NotFound(_) => self.stats.add(BrokerCounter::NotFound, 1),
                    // What a target reports is counted as it comes.
                    CcbRefusal::TargetFailure(TargetFailure::Failed(_)) => {}
                    _ => self.stats.add(BrokerCounter::Failed, 1),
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

    /// Checks a request, and finds its target.
    fn queue_for(&self, message: &CcbMessage) -> Result<Arc<RequestQueue>, CcbRefusal> {
        if !message.route.is_empty() || message.ccbid.contains('#') {
            return Err(CcbRefusal::Tunnel);
        }
        // HTCondor's daemons exit when they are sent a request without a connect id.
        if !(1..=MAX_CONNECT_ID).contains(&message.secret.len())
            || !message.secret.bytes().all(|byte| byte.is_ascii_alphanumeric())
        {
            return Err(CcbRefusal::Incomplete("a connect id of at most 256 letters and digits"));
        }
        let id = message.ccbid.parse().map_err(|_| CcbRefusal::Incomplete("a CCB id that is a number"))?;
        self.targets.lock().as_ref().ok_or(CcbRefusal::Off)?.get(&id).cloned().ok_or(CcbRefusal::NotFound(id))
    }

    /// Has the target connect to the requester, and waits for its report.
    async fn reverse(
        &self,
        queue: Arc<RequestQueue>,
        message: &CcbMessage,
        requester: &mut Stream,
    ) -> Result<(), CcbRefusal> {
        // Only an IP address is passed on, since HTCondor's daemons do nothing else while they look a name up.
        let address = Address::parse(&message.address).ok().filter(|address| !address.sockets().is_empty());
        let address = address.map(|address| address.to_string()).filter(|text| text.len() <= 4096);
        let address =
            address.ok_or(CcbRefusal::Incomplete("an IP address and port to connect to, in at most 4 KiB"))?;
        let mut pending = queue.push(address, &message.secret, message.name.clone())?;
        while_waiting(requester, self.settings().request_timeout, async { Ok(pending.report().await?) }).await
    }
}
