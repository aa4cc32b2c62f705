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

pub use advertise::{CollectorUpdater, LocalCollector};
pub use callback::ReverseConnection;
pub use client::{DaemonClient, DialError};
pub use daemon::{AdminRequest, Daemon};
pub use entrance::PortRouter;
pub use eyrie_meter::CpuActivity;
pub use eyrie_security::{AccessLevel, ClaimId};
pub use incidents::logbook;
pub use inherit::{Inheritance, InheritedSockets, ParentMaster};
pub use neighbours::SharedPortForwarder;
pub use network::NetworkSettings;
pub use panics::{contain_panics, contain_panics_in, daemon_runtime, io_threads};
pub use port::{CommandPort, ListenError};
pub use probe::{BrokerPresence, LocalBroker, ProbeResult};
pub use rehearsal::{JoinCheck, JoinStep};
pub use request::{AfterCommand, CommandError, CommandRequest, ConnectionState};
pub use room::lasting_connections;
pub use settings::{DaemonSettings, collectors};

/// How an Eyrie daemon's answer to `DC_QUERY_INSTANCE` begins. A stock one's is all hexadecimal.
pub const EYRIE_INSTANCE: &str = "Eyr1";
