//! Workers that join a real collector, each with a connection and an authentication of its own.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets};
use eyrie_host::now;
use eyrie_wire::{Address, Command};
use tokio::sync::{Notify, Semaphore};

use super::SimulatedWorkers;
use super::startd::WorkerCore;
use crate::SwarmError;
use crate::link::PeerLocation;

/// Only so many join at once, since they share the CPU with the collector.
const JOINING_AT_ONCE: usize = 200;

impl SimulatedWorkers {
    /// Joins a collector, in place of [`SimulatedWorkers::offer`]. Each worker sends its empty partitionable slot, and
    /// all its slots once it is full.
    pub fn advertise(self: &Arc<Self>, collector: &Address) {
        let workers = self.plan.cores.div_ceil(self.plan.cores_each);
        let join_permits = Arc::new(Semaphore::new(JOINING_AT_ONCE));
        self.filled.get_or_init(|| (0..workers).map(|_| Notify::new()).collect());
        for worker in 0..workers {
            self.spawn(self.clone().join(worker, collector.clone(), join_permits.clone()));
        }
    }

    async fn join(
        self: Arc<Self>,
        worker: usize,
        collector: Address,
        join_permits: Arc<Semaphore>,
    ) -> Result<(), SwarmError> {
        let permit = join_permits.acquire().await;
        let empty = self.machine(worker, 0);
        let from = PeerLocation { ip: empty.ip, round_trip: Duration::ZERO };
        let mut stream = Box::pin(from.dial(&self.security, &collector, Command::UPDATE_STARTD_AD)).await?;
        let mut message = stream.message();
        let mut private = Ad::builder();
        empty.write_ad(0, now(), &[], &mut message);
        private.set("MyType", "Machine").set("Name", empty.slot_name(0)).set("MyAddress", empty.address());
        let claim = Secrets::of("ClaimId", &self.issue(&empty, WorkerCore { worker, index: 0 })?);
        stream.send(message.ad_with_secrets(&private.build(), &claim)).await?;
        drop((permit, message));

        if let Some(filled) = self.filled.get() {
            filled[worker].notified().await;
        }
        let mut full = self.machine(worker, self.cores_of(worker));
        full.sequence = 1;
        for slot in 0..full.slots() {
            let mut message = stream.message();
            full.write_update(slot, now(), message.command(Command::UPDATE_STARTD_AD));
            stream.send(&mut message).await?;
        }
        Ok(stream.readable().await?)
    }
}
