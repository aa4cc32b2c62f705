//! What every Eyrie daemon does: listen, dial, route commands and advertise itself. HTCondor calls this DaemonCore.
//!
//! A role starts a [`Daemon`], and gives it a handler for each of its commands. A command comes in this way:
//!
//! 1. A `command_port` accepts the connection, once the `fd_budget` has a descriptor for it.
//! 2. The port's `routing_table` finds the daemon that the peer asks for, or passes the connection to a stock daemon
//!    behind the same `shared_port`.
//! 3. `connection` runs the security handshake, and the daemon's `dispatcher` calls the handler with a `request`.
//!
//! A daemon or a tool calls others through a `client`. The `advertiser` sends a daemon's ads to its collectors. A port
//! behind a firewall gets its `public_address` from the brokers at which its `ccb_listener`s are registered.

mod advertiser;
mod batched_reads;
mod budgeted_socket;
mod builtin;
mod ccb_listener;
mod client;
mod collector_updater;
mod command_port;
mod config_val;
mod connection;
mod daemon;
mod dispatcher;
mod fd_budget;
mod incidents;
mod inherit;
mod log_name;
mod message_budget;
mod network;
mod panics;
mod port_router;
mod public_address;
mod reachability;
mod request;
mod reverse_connection;
mod routing_table;
mod self_monitor;
mod settings;
mod shared_port;
mod staggered;
mod tokens;
mod udp;

pub use advertiser::LocalCollector;
pub use builtin::{AdminRequest, EYRIE_INSTANCE};
pub use client::{BrokerPresence, DaemonClient, DialError, JoinCheck, JoinStep, LocalBroker, ProbeResult};
pub use collector_updater::CollectorUpdater;
pub use command_port::{CommandPort, ListenError};
pub use daemon::Daemon;
pub use eyrie_meter::CpuActivity;
pub use eyrie_security::{AccessLevel, ClaimId};
pub use fd_budget::max_lasting_connections;
pub use incidents::incident_log;
pub use inherit::{Inheritance, InheritedSockets, ParentMaster};
pub use network::NetworkSettings;
pub use panics::{contain_panics, contain_panics_in, daemon_runtime, io_threads};
pub use port_router::PortRouter;
pub use request::{AfterCommand, CommandError, CommandRequest, ConnectionState};
pub use reverse_connection::ReverseConnection;
pub use settings::{DaemonSettings, collectors};
pub use shared_port::SharedPortForwarder;
