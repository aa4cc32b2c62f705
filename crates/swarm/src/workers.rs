//! Workers for a real schedd to claim.
//!
//! The simulated `negotiator` offers their partitionable slots, or their `adverts` bring a real negotiator to do so. A
//! `startd` carves a core out of a slot for each job. A `starter` makes the job's calls and moves its files, but runs no
//! program.

mod adverts;
mod negotiator;
mod startd;
mod starter;

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use eyrie_host::now;
use eyrie_job::JobId;
use eyrie_security::Security;
use eyrie_wire::{Address, Stream, Transport};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use crate::ads::SimulatedStartd;
use crate::link::IO_TIMEOUT;
use crate::pipe::MemoryPipe;
use crate::{GlideinCatalog, SwarmError};

/// How many workers there are, and how fast they take jobs.
pub struct WorkersPlan {
    pub catalog: Arc<GlideinCatalog>,
    /// The cores of all workers together. Each runs one job.
    pub cores: usize,
    pub cores_each: usize,
    /// The most jobs between their match and their execution, or between their end and their exit. Each may hold
    /// sockets for a transfer.
    pub at_once: usize,
}

/// Startds behind one shared port, which accept claims and pretend to run jobs.
pub struct SimulatedWorkers {
    plan: WorkersPlan,
    security: Security,
    runtime: Handle,
    /// The shared port of them all.
    address: Address,
    epoch: i64,
    /// What every claim id's secret starts with.
    secret: String,
    claims: Mutex<HashMap<startd::WorkerCore, startd::SimulatedClaimState>>,
    /// The permits of [`WorkersPlan::at_once`].
    job_permits: Semaphore,
    /// A permit for each job that is to end.
    ends: Semaphore,
    /// For each worker, if they advertise: told when its last core is claimed.
    filled: OnceLock<Vec<Notify>>,
    counts: Mutex<WorkerCounts>,
    /// The id of each job that a starter was given.
    started: Mutex<Vec<JobId>>,
}

/// What the workers have done so far.
#[derive(Clone, Default)]
pub struct WorkerCounts {
    /// Jobs that have their inputs, and have begun and reported once.
    pub executed: usize,
    pub input_bytes: u64,
    /// Jobs whose exit the schedd has acknowledged.
    pub exited: usize,
    pub released: usize,
    /// The first thing that went wrong.
    pub fault: Option<String>,
}

impl SimulatedWorkers {
    /// What each job writes to its standard output.
    pub const OUTPUT: &str = "slept\n";

    /// Starts the workers. They live as long as the current runtime.
    pub fn start(plan: WorkersPlan, security: eyrie_security::SecuritySettings) -> Result<Arc<Self>, SwarmError> {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(4096)?;
        let workers = Arc::new(Self {
            security: Security::new(security, now),
            runtime: Handle::current(),
            address: Address::of(listener.local_addr()?, &[]),
            epoch: now(),
            secret: eyrie_security::new_secret()?,
            claims: Mutex::default(),
            job_permits: Semaphore::new(plan.at_once.max(plan.cores_each)),
            ends: Semaphore::new(0),
            filled: OnceLock::new(),
            counts: Mutex::default(),
            started: Mutex::default(),
            plan,
        });
        workers.spawn(workers.clone().listen(listener));
        Ok(workers)
    }

    /// A connection to their port that takes no descriptor. `None` for any other address.
    pub fn connect_in_memory(self: &Arc<Self>, to: &Address) -> Option<Box<dyn Transport>> {
        if (to.host(), to.port()) != (self.address.host(), self.address.port()) {
            return None;
        }
        let (near, far) = MemoryPipe::pair();
        self.spawn(self.clone().serve(Stream::new(far, IO_TIMEOUT)));
        Some(Box::new(near))
    }

    /// Ends so many jobs, the oldest first. Their claims then take no other.
    pub fn finish(&self, jobs: usize) {
        self.ends.add_permits(jobs);
    }

    pub fn counts(&self) -> WorkerCounts {
        self.counts.lock().clone()
    }

    /// The id of each job, as often as it was started.
    pub fn started(&self) -> Vec<JobId> {
        self.started.lock().clone()
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) -> Result<(), SwarmError> {
        loop {
            let (socket, _) = listener.accept().await?;
            socket.set_nodelay(true)?;
            self.spawn(self.clone().serve(Stream::new(socket, IO_TIMEOUT)));
        }
    }

    fn spawn(self: &Arc<Self>, work: impl Future<Output = Result<(), SwarmError>> + Send + 'static) {
        // Unboxed, the task would have room for it twice.
        let workers = self.clone();
        let work = Box::pin(work);
        self.runtime.spawn(async move {
            if let Err(why) = work.await {
                workers.counts.lock().fault.get_or_insert(why.to_string());
            }
        });
    }

    /// Takes permits that whoever finishes the step gives back by hand.
    async fn take_permits(semaphore: &Semaphore, count: usize) {
        // The semaphores are never closed.
        if let Ok(permits) = semaphore.acquire_many(count as u32).await {
            permits.forget();
        }
    }

    /// The last worker may have fewer than the others.
    fn cores_of(&self, worker: usize) -> usize {
        (self.plan.cores - worker * self.plan.cores_each).min(self.plan.cores_each)
    }

    /// The worker, when so many of its cores are claimed.
    fn machine(&self, worker: usize, claimed: usize) -> SimulatedStartd<'_> {
        SimulatedStartd::new(&self.plan.catalog, worker as u64, 1 + claimed, self.address.port(), self.epoch)
            .for_jobs(self.cores_of(worker) - claimed)
    }
}
