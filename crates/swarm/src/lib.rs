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

pub use ads::{BadDump, Catalog};
pub use feed::Feed;
pub use glidein::dies_abruptly;
pub use layout::Layout;
pub use link::SwarmError;
pub use requester::call_back;
pub use schedd::{Progress, Schedd};
pub use swarm::{Plan, Presence, Swarm, Tally};
pub use workers::{Activity, Workers, Workforce};
