//! A whole pool in one test: the real collector, broker, negotiator, schedd and startds, in virtual time, from a seed.
//!
//! A seed gives a `scenario`: the machines, what the users do, and the faults. `pool` plays it, one event at a time on
//! one thread. Each machine runs one `process`, which is a paused tokio runtime with a simulated `host`. The hosts'
//! `sockets` meet in the `network`. The `daemons` and the `users`' tools are Eyrie's own, and only the jobs' `programs`
//! are imagined. What the users were told and what really ran goes into the `record`, which the `rules` then judge.
//!
//! `docs/simulation.md` says how to run seeds and how to follow up a failure.
#![cfg(test)]

mod bypasses;
mod daemons;
mod host;
mod lifeline;
mod machine;
mod network;
mod pool;
mod process;
mod programs;
mod record;
mod rules;
mod runner;
mod scenario;
mod sockets;
mod tests;
mod trace;
mod user_log;
mod users;
