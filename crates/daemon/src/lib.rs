//! What every Eyrie daemon does: listen, dial, route commands and advertise itself.

mod advertise;
mod builtin;
mod callback;
mod client;
mod connection;
mod daemon;
mod describe;
mod entrance;
mod hidden;
mod incidents;
mod inherit;
mod intake;
mod knobs;
mod neighbours;
mod network;
mod paced;
mod panics;
mod port;
mod probe;
mod query;
mod race;
mod reachable;
mod registration;
mod rehearsal;
mod request;
mod room;
mod settings;
mod tokens;
mod udp;

pub use advertise::{Bulletin, LocalCollector};
pub use callback::Callback;
pub use client::{Client, DialError};
pub use daemon::{Control, Daemon};
pub use entrance::Entrance;
pub use eyrie_meter::Activity;
pub use eyrie_security::{ClaimId, Level};
pub use incidents::logbook;
pub use inherit::{Inheritance, Parent, Sockets};
pub use neighbours::Neighbours;
pub use network::Network;
pub use panics::{contain_panics, contain_panics_in, daemon_runtime, io_threads};
pub use port::{ListenError, Port};
pub use probe::{Finding, LocalBroker, Presence};
pub use rehearsal::{Rehearsal, Step};
pub use request::{CommandError, Follower, Request, Then};
pub use room::lasting_connections;
pub use settings::{Settings, collectors};

/// How an Eyrie daemon's answer to `DC_QUERY_INSTANCE` begins. A stock one's is all hexadecimal.
pub const EYRIE_INSTANCE: &str = "Eyr1";
