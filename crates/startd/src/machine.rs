//! The slots, and every change to them: the counterpart of HTCondor's `ResMgr`.
//!
//! The machine does no I/O and reads no clock. What others must be told collects in its `PendingUpdates`. `state` has its
//! fields, and each of the other modules adds the methods for one subject.

mod activations;
mod claims;
mod derived_attributes;
mod disk;
mod drain;
mod eval_policy;
mod job_policy;
mod requirements;
mod slot_ads;
mod state;
mod statistics;
#[cfg(test)]
mod tests;

pub(crate) use activations::ActivationRefusal;
pub(crate) use claims::{ClaimGrant, ClaimRefusal};
pub(crate) use state::Machine;
