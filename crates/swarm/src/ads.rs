//! Slot ads for a pool of any size, grown from a few hundred samples.
//!
//! A glidein takes its site, software and policy from one sample. What differs between most samples is drawn anew for
//! each glidein, what belongs to a job for each job, and clocks and loads for each update. Every draw is a hash of
//! its owner's number, so nothing is stored.

mod dump;
mod invented;
mod model;
mod startd;
#[cfg(test)]
mod tests;

use std::io::BufRead;

pub use dump::BadDump;
use model::Model;
pub(crate) use startd::{Startd, is_claim_of};

/// The names and value texts of one slot's ad.
type Sample = Vec<(String, String)>;

/// The kinds of glidein in a pool.
pub struct GlideinCatalog {
    /// Never empty.
    models: Vec<Model>,
    seed: u64,
    /// Whose jobs a demo's slots run. Empty for any other pool.
    users: Vec<String>,
}

impl GlideinCatalog {
    /// An invented pool of 42 sites.
    pub fn generated(seed: u64) -> Self {
        Self { models: Model::all(&invented::samples(seed)), seed, users: Vec::new() }
    }

    /// A pool like the one in the output of `condor_status -long`.
    pub fn from_dump(dump: impl BufRead, seed: u64) -> Result<Self, BadDump> {
        Ok(Self { models: Model::all(&dump::samples(dump)?), seed, users: Vec::new() })
    }

    /// For a pool that people look at: its slots say that they are simulated, and run the jobs of these users.
    pub fn for_show(self, users: Vec<String>) -> Self {
        Self { users, ..self }
    }
}

/// Scatters two numbers into one, with the finalizer of SplitMix64.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let mut x = a.rotate_left(23).wrapping_add(b.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

pub(crate) fn digest(text: &str) -> u64 {
    text.bytes().fold(0, |sum, byte| mix(sum, byte.into()))
}
