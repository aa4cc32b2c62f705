//! What every Eyrie daemon does: listen, dial, route commands and advertise itself.

mod advertiser;
mod batched_reads;
mod builtin;
mod ccb_client;
mod ccb_listener;
mod client;
mod config_val;
mod connection;
mod daemon;
mod describe;
mod fd_budget;
mod incidents;
mod inherit;
mod join_check;
mod message_budget;
mod network;
mod panics;
mod port;
mod port_router;
mod probe;
mod public_address;
mod query;
mod request;
mod reverse_connection;
mod settings;
mod shared_port;
mod staggered;
mod tokens;
mod udp;

pub use advertiser::{CollectorUpdater, LocalCollector};
pub use client::{DaemonClient, DialError};
pub use daemon::{AdminRequest, Daemon};
pub use eyrie_meter::CpuActivity;
pub use eyrie_security::{AccessLevel, ClaimId};
pub use fd_budget::lasting_connections;
pub use incidents::logbook;
pub use inherit::{Inheritance, InheritedSockets, ParentMaster};
pub use join_check::{JoinCheck, JoinStep};
pub use network::NetworkSettings;
pub use panics::{contain_panics, contain_panics_in, daemon_runtime, io_threads};
pub use port::{CommandPort, ListenError};
pub use port_router::PortRouter;
pub use probe::{BrokerPresence, LocalBroker, ProbeResult};
pub use request::{AfterCommand, CommandError, CommandRequest, ConnectionState};
pub use reverse_connection::ReverseConnection;
pub use settings::{DaemonSettings, collectors};
pub use shared_port::SharedPortForwarder;

/// How an Eyrie daemon's answer to `DC_QUERY_INSTANCE` begins. A stock one's is all hexadecimal.
pub const EYRIE_INSTANCE: &str = "Eyr1";
