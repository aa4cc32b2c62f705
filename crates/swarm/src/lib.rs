//! Simulated glideins, schedds and workers that speak HTCondor's protocol on loopback sockets, to Eyrie or to HTCondor.
//!
//! - A [`Swarm`] of glideins loads a collector and its broker. An [`UpdateFeed`] sends their ads without their connections.
//! - A [`SimulatedSchedd`] loads a negotiator.
//! - [`SimulatedWorkers`] load a schedd.
//!
//! All of them take their slot ads from a [`GlideinCatalog`].

mod ads;
mod demo;
mod feed;
mod glidein;
mod jobs;
mod layout;
mod link;
mod pipe;
mod requester;
mod schedd;
mod state;
mod swarm;
mod workers;

pub use ads::{BadDump, GlideinCatalog};
pub use demo::{DEMO_MANAGER_CONFIG, run_demo};
pub use feed::UpdateFeed;
pub use glidein::dies_abruptly;
pub use layout::GlideinLayout;
pub use link::SwarmError;
pub use requester::call_back;
pub use schedd::{NegotiationProgress, SimulatedSchedd};
pub use state::{ConnectedGlidein, SwarmCounts, SwarmPlan};
pub use swarm::Swarm;
pub use workers::{SimulatedWorkers, WorkerCounts, WorkersPlan};
