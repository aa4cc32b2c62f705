//! What the schedd has learnt of its links to other pools, and of how much its jobs send over them.

use std::hash::BuildHasher;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::{JobId, attr};
use eyrie_transfer::RateLimitedLink;
use foldhash::fast::FixedState;
use parking_lot::Mutex;

use crate::settings::flocking::FlockPool;

pub(super) const MIB: f64 = (1 << 20) as f64;
/// When the output sizes of so many programs are known, all are forgotten.
const MAX_PROGRAMS: usize = 10_000;

#[derive(Default)]
pub(super) struct FlockStats {
    /// By the pool's name.
    links: Mutex<HashMap<String, Arc<FlockLink>>>,
    /// The bytes that a program last sent back, by [`program_key`].
    output_sizes: Mutex<HashMap<u64, u64>>,
}

/// The network link to one other pool.
#[derive(Default)]
pub(crate) struct FlockLink {
    /// It measures the transfers' rate, and caps it.
    pub(crate) limiter: RateLimitedLink,
    expected: Mutex<ExpectedInputs>,
}

/// The bytes of the inputs of the jobs that are on their way to a pool, and do not have them yet.
#[derive(Default)]
struct ExpectedInputs {
    by_job: HashMap<JobId, u64>,
    total: u128,
}

impl FlockStats {
    pub(super) fn link(&self, pool: &str) -> Option<Arc<FlockLink>> {
        self.links.lock().get(pool).cloned()
    }

    /// What is known of the pools that were listed before is kept.
    pub(super) fn set_pools(&self, pools: &[FlockPool]) {
        let mut links = self.links.lock();
        links.retain(|name, _| pools.iter().any(|pool| pool.name == *name));
        for pool in pools {
            links.entry(pool.name.clone()).or_default().limiter.set_cap(pool.max_rate);
        }
    }

    pub(super) fn note_output_size(&self, job: &Ad, bytes: u64) {
        let mut sizes = self.output_sizes.lock();
        if sizes.len() >= MAX_PROGRAMS {
            sizes.clear();
        }
        sizes.insert(program_key(job), bytes);
    }

    /// The bytes of the job's inputs and outputs, less the one MiB to which a small input is rounded up.
    pub(super) fn transfer_bytes(&self, job: &Ad) -> f64 {
        let stated = |name| job.real(name).map(|mebibytes| mebibytes.clamp(0.0, 1e9) * MIB);
        let last_output = || self.output_sizes.lock().get(&program_key(job)).map(|bytes| *bytes as f64);
        let inputs = stated(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0.0);
        let outputs = stated(attr::EYRIE_OUTPUT_MB).or_else(last_output).unwrap_or(0.0);
        (inputs + outputs - MIB).max(0.0)
    }
}

impl FlockLink {
    /// The job has its inputs, or will not need them.
    pub(crate) fn stop_expecting_inputs(&self, id: JobId) {
        let ExpectedInputs { by_job, total } = &mut *self.expected.lock();
        *total -= u128::from(by_job.remove(&id).unwrap_or(0));
    }

    pub(super) fn expect_inputs(&self, id: JobId, bytes: u64) {
        let ExpectedInputs { by_job, total } = &mut *self.expected.lock();
        *total += u128::from(bytes);
        *total -= u128::from(by_job.insert(id, bytes).unwrap_or(0));
    }

    pub(super) fn expected_bytes(&self) -> u128 {
        self.expected.lock().total
    }
}

/// A hash of the job's program and its owner.
fn program_key(job: &Ad) -> u64 {
    FixedState::default().hash_one([attr::OWNER, attr::CMD].map(|name| job.string(name)))
}
