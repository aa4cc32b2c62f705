//! Slot ads for a pool of any size, grown from a few hundred samples.
//!
//! A glidein takes its site, software and policy from one sample. What differs between most samples is drawn anew for
//! each glidein, what belongs to a job for each job, and clocks and loads for each update. Every draw is a hash of
//! its owner's number, so nothing is stored.

mod dump;
mod hash;
mod invented;
mod startd;
mod template;
#[cfg(test)]
mod tests;

use std::io::BufRead;

pub use dump::BadDump;
pub(crate) use hash::{digest, mix};
pub(crate) use startd::{SimulatedStartd, is_claim_of};
use template::AdTemplate;

/// The kinds of glidein in a pool.
pub struct GlideinCatalog {
    /// Never empty.
    templates: Vec<AdTemplate>,
    seed: u64,
    /// Whose jobs a demo's slots run. Empty for any other pool.
    users: Vec<String>,
}

impl GlideinCatalog {
    /// An invented pool of 42 sites.
    pub fn generated(seed: u64) -> Self {
        Self { templates: AdTemplate::all(&invented::samples(seed)), seed, users: Vec::new() }
    }

    /// A pool like the one in the output of `condor_status -long`.
    pub fn from_dump(dump: impl BufRead, seed: u64) -> Result<Self, BadDump> {
        Ok(Self { templates: AdTemplate::all(&dump::samples(dump)?), seed, users: Vec::new() })
    }

    /// For a pool that people look at: its slots say that they are simulated, and run the jobs of these users.
    pub fn for_demo(self, users: Vec<String>) -> Self {
        Self { users, ..self }
    }
}
