//! The slots of more glideins than there are descriptors for, sent over a few connections.

use std::sync::Arc;

use eyrie_host::now;
use eyrie_security::Security;
use eyrie_wire::{Address, Command, Stream};
use tokio::task::JoinSet;

use crate::ads::SimulatedStartd;
use crate::link::{ClosedPort, PeerLocation};
use crate::{GlideinCatalog, GlideinLayout, SwarmError};

const CONNECTIONS: usize = 4;

/// Sends rounds of slot updates to one collector. It keeps four bytes for each glidein, and nothing for a slot.
pub struct UpdateFeed {
    source: Arc<UpdateSource>,
    streams: Vec<Option<Stream>>,
    rounds: u32,
}

struct UpdateSource {
    catalog: Arc<GlideinCatalog>,
    layout: GlideinLayout,
    collector: Address,
    security: Security,
    port: ClosedPort,
    epoch: i64,
}

impl UpdateFeed {
    pub fn new(
        catalog: Arc<GlideinCatalog>,
        layout: GlideinLayout,
        collector: Address,
        security: eyrie_security::SecuritySettings,
    ) -> Result<Self, SwarmError> {
        let security = Security::new(security, now);
        let port = ClosedPort::reserve()?;
        let source = Arc::new(UpdateSource { catalog, layout, collector, security, port, epoch: now() });
        Ok(Self { source, streams: Vec::new(), rounds: 0 })
    }

    /// Sends every slot once, and gives the `UpdateSequenceNumber` that they had.
    pub async fn round(&mut self) -> Result<u32, SwarmError> {
        self.rounds += 1;
        let part = |part| self.source.clone().send(part, self.streams.pop().flatten(), self.rounds);
        let mut parts: JoinSet<_> = (0..CONNECTIONS).map(part).collect();
        while let Some(stream) = parts.join_next().await {
            self.streams.push(stream.map_err(std::io::Error::other)??);
        }
        Ok(self.rounds)
    }
}

impl UpdateSource {
    /// Sends the slots of one part of the glideins, and gives the connection back for the next round.
    async fn send(
        self: Arc<Self>,
        part: usize,
        mut open: Option<Stream>,
        round: u32,
    ) -> Result<Option<Stream>, SwarmError> {
        for (number, &slots) in (0..).zip(&self.layout.0).skip(part).step_by(CONNECTIONS) {
            let mut startd = SimulatedStartd::new(&self.catalog, number, slots as usize, self.port.number, self.epoch);
            startd.sequence = round;
            for slot in 0..startd.slots() {
                let is_new = open.is_none();
                let stream = match &mut open {
                    Some(stream) => stream,
                    None => open.insert(
                        PeerLocation::NEARBY.dial(&self.security, &self.collector, Command::UPDATE_STARTD_AD).await?,
                    ),
                };
                let mut message = stream.message();
                if !is_new {
                    message.command(Command::UPDATE_STARTD_AD);
                }
                startd.write_update(slot, now(), &mut message);
                stream.send(&mut message).await?;
            }
        }
        Ok(open)
    }
}
