//! The parts of forwarding that do no I/O. `forward_sender` and `forward_receiver` are the two ends that use them.
//!
//! The `policy` says which ads go to a parent. Each parent's `link` has a `backlog` of what it has yet to be told.
//! `item` is the form in which an ad travels, marked with its `trail`; to an Eyrie parent it goes as a `delta`.

pub(crate) mod backlog;
pub(crate) mod delta;
pub(crate) mod item;
pub(crate) mod link;
pub(crate) mod policy;
#[cfg(test)]
mod tests;
pub(crate) mod trail;
