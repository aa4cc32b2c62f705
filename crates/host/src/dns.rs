//! Looking up hosts' names and addresses. Every function here blocks.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use crate::simulated;

/// The addresses of a host, which is given by its name or by an IP address.
pub fn lookup(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    match simulated::with(|simulated| host.parse().ok().or_else(|| simulated.ip_of(host))) {
        None => Ok((host, port).to_socket_addrs()?.collect()),
        Some(Some(ip)) => Ok(vec![SocketAddr::new(ip, port)]),
        Some(None) => Err(io::Error::new(io::ErrorKind::NotFound, "no simulated host has that name")),
    }
}

/// The name that the owner of an address has given it.
pub fn reverse_lookup(ip: IpAddr) -> Option<String> {
    simulated::with(|host| host.name_of(ip)).unwrap_or_else(|| dns_lookup::lookup_addr(&ip).ok())
}
