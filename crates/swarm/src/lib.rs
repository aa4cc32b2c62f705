//! Simulated glideins, schedds and workers that speak HTCondor's protocol on loopback sockets, to Eyrie or to stock.

mod ads;
mod feed;
mod glidein;
mod jobs;
mod layout;
mod link;
mod pipe;
mod requester;
mod schedd;
mod swarm;
mod workers;

pub use ads::{BadDump, GlideinCatalog};
pub use feed::UpdateFeed;
pub use glidein::dies_abruptly;
pub use layout::SlotLayout;
pub use link::SwarmError;
pub use requester::call_back;
pub use schedd::{NegotiationProgress, SimulatedSchedd};
pub use swarm::{ConnectedGlidein, Swarm, SwarmCounts, SwarmPlan};
pub use workers::{SimulatedWorkers, WorkerCounts, WorkersPlan};
