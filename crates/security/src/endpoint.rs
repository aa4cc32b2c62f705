//! The two ends of a connection, as the caller of a handshake describes them.

use std::net::SocketAddr;

use eyrie_wire::Address;

/// The daemon that a client has dialled.
pub struct DialTarget<'a> {
    pub address: &'a Address,
    pub socket: SocketAddr,
    /// A broker carries the connection, so `socket` is the broker's.
    pub is_relayed: bool,
    /// Where that daemon can reach the client, if the client listens.
    pub reply_to: Option<&'a Address>,
}

/// Where a connection arrived at a server.
pub struct LocalEndpoint<'a> {
    pub socket: SocketAddr,
    /// The shared-port name that the client asked for.
    pub sock: Option<&'a str>,
    pub address: &'a Address,
    /// A broker carries the connection, so it comes from the broker's address.
    pub is_relayed: bool,
}
