//! `CCB_REGISTER`, and the life of a target's connection from there on.

use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity, incident_log};
use eyrie_host::{Instant, now};
use eyrie_incidents::{Incident, IncidentCause};
use eyrie_security::Peer;
use eyrie_wire::ccb::{CcbContact, CcbMessage, MAX_CCB_MESSAGE, random_cookie};
use eyrie_wire::{Address, Command, Stream, WireError};
use tracing::{debug, info, warn};

use crate::Broker;
use crate::ccbid_table::CcbIdLease;
use crate::reconnect_file::ReconnectEntry;
use crate::request_queue::{RequestQueue, TargetStep};
use crate::stats::{BrokerCounter, BrokerGauge};

/// Requests are numbered from 1, so this marks one that only tests the target.
const PROBE: &str = "0";

struct CcbTarget {
    broker: Arc<Broker>,
    lease: CcbIdLease,
    queue: Arc<RequestQueue>,
    stream: Stream,
    socket: SocketAddr,
    peer: Peer,
    /// Its host name, as it gave it.
    host: Option<Box<str>>,
    /// When it last spoke, or was probed.
    quiet_since: Instant,
    is_probed: bool,
}

impl Broker {
    /// `CCB_REGISTER`: an ad in, with the old CCBID and cookie if the target has had one; an ad with the contact and
    /// cookie out.
    ///
    /// HTCondor's daemons exit on a reply that has no contact, so a target is refused by hanging up.
    pub(crate) async fn register(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let off = || CommandError::Refused("ENABLE_CCB_SERVER is false here, or the broker is stopping".into());
        request.stream()?.set_limit(MAX_CCB_MESSAGE);
        let message = CcbMessage::read(&mut request.receive().await?)?;
        let socket = request.peer().socket();
        if self.targets.lock().is_none() {
            return Err(off());
        }
        if !request.try_make_lasting() {
            return Ok(AfterCommand::Close);
        }
        let (lease, cookie) = self.assign_ccbid(&message, socket).await?;
        let peer = request.peer().clone();
        let id = lease.id;
        let queue = Arc::<RequestQueue>::default();
        let stream = request.into_stream()?;
        let replaced = self.targets.lock().as_mut().ok_or_else(off)?.insert(id, queue.clone());
        if let Some(old) = replaced {
            old.close();
        }
        self.hang_ups.lock().remove(id);
        self.stats.rise(BrokerGauge::Targets);
        let broker = self.clone();
        let host = host_in(&message.name);
        let quiet_since = Instant::now();
        let mut target =
            Box::new(CcbTarget { broker, lease, queue, stream, socket, peer, host, quiet_since, is_probed: false });

        let ccbid = CcbContact { broker: self.address(), id }.to_string();
        let secret = cookie.to_string();
        target.send(&CcbMessage { ccbid, secret, ..CcbMessage::of(Command::CCB_REGISTER) }).await?;
        debug!(peer = %socket, "{} registered as CCB id {id}", message.name);
        // The target gets a task of its own, so that the memory of the handshake is freed.
        self.daemon.spawn_for_peer(async move {
            let ended = CpuActivity::Ccb.watch(std::pin::pin!(target.serve())).await;
            if matches!(ended, Err(WireError::Closed)) {
                target.broker.hang_ups.lock().add(id);
            }
            if let Err(why) = &ended {
                target.note_loss(why);
            }
            match ended {
                Err(why @ WireError::TimedOut(_)) => info!(peer = %target.socket, "CCB id {id} was dropped: {why}"),
                Err(why) => debug!(peer = %target.socket, "CCB id {id} has gone: {why}"),
                Ok(()) => {}
            }
        });
        Ok(AfterCommand::Close)
    }

    /// Gives the target its old CCBID if it can prove that, and else a new one. Returns the cookie as well.
    async fn assign_ccbid(
        self: &Arc<Self>,
        message: &CcbMessage,
        socket: SocketAddr,
    ) -> Result<(CcbIdLease, u64), CommandError> {
        let ccbids = self.ccbids().await;
        let ip = socket.ip();
        let old_id = message.ccbid.rsplit_once('#').and_then(|(_, id)| id.parse().ok());
        if let Some((id, cookie)) = old_id.zip(message.secret.parse().ok()) {
            match ccbids.reclaim(ReconnectEntry { ip, id, cookie }, self.settings().reconnect_from) {
                Ok(lease) => {
                    self.stats.add(BrokerCounter::Reconnects, 1);
                    return Ok((lease, cookie));
                }
                Err(why) => warn!(peer = %socket, "{} gets a new CCB id in place of {id}: {why}", message.name),
            }
        }
        let cookie = random_cookie()?;
        let full = || CommandError::Refused("this broker has as many targets as it can; add another".into());
        Ok((ccbids.assign(ip, cookie).ok_or_else(full)?, cookie))
    }
}

/// The host in a target's name, which is its subsystem and its address.
fn host_in(name: &str) -> Option<Box<str>> {
    Address::parse(name.rsplit(' ').next()?).ok()?.param("alias").filter(|host| host.len() < 256).map(Into::into)
}

impl CcbTarget {
    fn note_loss(&self, why: &WireError) {
        let cause = if matches!(why, WireError::Closed) { IncidentCause::CcbClosed } else { IncidentCause::CcbLost };
        let address = Some(self.socket.ip());
        let detail = &format!("the link of CCB id {} ended: {why}", self.lease.id);
        incident_log().note(Incident { cause, address, host: self.host.as_deref(), site: None, detail }, now());
    }

    /// Sends the target its requests and reads its reports, until the connection ends.
    ///
    /// The steps are boxed, so that a target that is only waiting holds none of their state.
    async fn serve(&mut self) -> Result<(), WireError> {
        loop {
            if self.broker.daemon.security().is_revoked(&self.peer) {
                info!(peer = %self.socket, "CCB id {} was dropped: its token is revoked", self.lease.id);
                return Ok(());
            }
            let request = match self.queue.next() {
                TargetStep::Send(request) => Some(request),
                TargetStep::Wait => None,
                TargetStep::HangUp => return Ok(()),
            };
            let silence = self.broker.settings().heartbeat.map(|beat| if self.is_probed { beat } else { 2 * beat });
            let deadline = self.quiet_since + silence.unwrap_or_default();
            if let Some(request) = request {
                Box::pin(self.send(&request)).await?;
                // Its reports are read between requests, or each side could end up waiting for the other to read.
                self.queue.wake();
            }
            let has_spoken = tokio::select! {
                biased;
                readable = self.stream.readable() => readable.map(|()| true)?,
                () = tokio::time::sleep_until(deadline), if silence.is_some() => false,
                () = self.queue.woken() => continue,
            };
            match (has_spoken, self.is_probed) {
                (true, _) => Box::pin(self.listen()).await?,
                (false, false) => Box::pin(self.probe()).await?,
                (false, true) => return Err(WireError::TimedOut(3 * silence.unwrap_or_default().as_secs())),
            }
            self.quiet_since = Instant::now();
            self.is_probed = !has_spoken;
        }
    }

    /// Reads one heartbeat or report.
    async fn listen(&mut self) -> Result<(), WireError> {
        let message = CcbMessage::read(&mut self.stream.receive().await?)?;
        // Messages that were read in one go would otherwise keep this thread from other connections.
        tokio::task::consume_budget().await;
        match message.result {
            _ if message.command == Some(Command::ALIVE) => self.send(&CcbMessage::of(Command::ALIVE)).await?,
            None => return Err(WireError::Malformed("neither a heartbeat nor a result")),
            Some(_) if message.request == PROBE => {}
            Some(succeeded) => {
                self.broker.stats.add(if succeeded { BrokerCounter::Succeeded } else { BrokerCounter::Failed }, 1);
                self.queue.pass_report(message);
            }
        }
        Ok(())
    }

    /// Tests a silent target, whose heartbeat may be slower than ours, or off. Every target answers a request, so it is
    /// asked to connect to the broker.
    async fn probe(&mut self) -> Result<(), WireError> {
        let address = self.broker.address().to_string();
        let name = "the broker, to test the connection".into();
        let request = PROBE.into();
        let secret = PROBE.into();
        self.send(&CcbMessage { address, name, request, secret, ..CcbMessage::of(Command::CCB_REQUEST) }).await
    }

    async fn send(&mut self, message: &CcbMessage) -> Result<(), WireError> {
        self.stream.send(message.write(&mut self.stream.message())).await
    }
}

impl Drop for CcbTarget {
    fn drop(&mut self) {
        self.queue.close();
        if let Some(targets) = &mut *self.broker.targets.lock()
            && targets.get(&self.lease.id).is_some_and(|queue| Arc::ptr_eq(queue, &self.queue))
        {
            targets.remove(&self.lease.id);
            if targets.len() < targets.capacity() / 8 {
                targets.shrink_to_fit();
            }
        }
        self.broker.stats.fall(BrokerGauge::Targets);
    }
}
