//! A listening port, which any number of daemons may share.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;
use tracing::warn;

use crate::{Daemon, Network};

/// Stops listening when dropped. Connections that are open stay so.
pub struct Port {
    number: u16,
    residents: Arc<Residents>,
    listeners: JoinSet<()>,
}

/// The daemons behind a port, by shared-port name. The one named "" gets whatever names no other.
#[derive(Default)]
pub(crate) struct Residents(RwLock<HashMap<String, Arc<Daemon>>>);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {protocol} {socket}: {cause}{}", match .cause.kind() {
    io::ErrorKind::AddrInUse => "; stop what holds the port, or choose another",
    io::ErrorKind::AddrNotAvailable => "; check NETWORK_INTERFACE",
    _ => "",
})]
pub struct ListenError {
    protocol: &'static str,
    socket: SocketAddr,
    cause: io::Error,
}

impl Port {
    /// Listens on every enabled IP version. Port 0 takes any that is free.
    pub fn listen(network: &Network, mut number: u16, udp: bool) -> Result<Self, ListenError> {
        let (residents, mut listeners) = (Arc::new(Residents::default()), JoinSet::new());
        for ip in network.ips.iter().filter_map(|&ip| network.bind_ip(ip)) {
            let socket = SocketAddr::new(ip, number);
            let (listener, socket) =
                tcp(network, socket).map_err(|cause| ListenError { protocol: "TCP", socket, cause })?;
            number = socket.port();
            listeners.spawn(accept(listener, residents.clone()));
            if udp {
                let bound =
                    datagram(network, socket).map_err(|cause| ListenError { protocol: "UDP", socket, cause })?;
                listeners.spawn(crate::udp::serve(bound, residents.clone()));
            }
        }
        Ok(Self { number, residents, listeners })
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// Leads connections for `sock` to a daemon. With "", also datagrams and connections that name nobody.
    pub fn attach(&self, sock: &str, daemon: &Arc<Daemon>) {
        self.residents.0.write().insert(sock.into(), daemon.clone());
    }

    pub fn is_vacant(&self) -> bool {
        self.residents.0.read().is_empty()
    }

    /// Returns once the number is free again.
    pub async fn close(mut self) {
        self.listeners.shutdown().await;
    }

    pub fn detach(&self, daemon: &Arc<Daemon>) {
        self.residents.0.write().retain(|_, resident| !Arc::ptr_eq(resident, daemon));
    }
}

impl Residents {
    pub(crate) fn find(&self, sock: &str) -> Option<Arc<Daemon>> {
        self.0.read().get(sock).cloned()
    }
}

async fn accept(listener: TcpListener, residents: Arc<Residents>) {
    loop {
        match listener.accept().await {
            Ok((socket, from)) => drop(tokio::spawn(crate::connection::serve(socket, from, residents.clone()))),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn!("cannot accept a connection: {error}; if descriptors ran out, raise the hard limit (ulimit -Hn)");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn tcp(network: &Network, at: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = unbound(at, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these, which saves system calls on each.
    tune(network, &socket)?;
    socket.bind(&at.into())?;
    socket.listen(network.backlog)?;
    let listener = TcpListener::from_std(socket.into())?;
    listener.local_addr().map(|bound| (listener, bound))
}

fn datagram(network: &Network, at: SocketAddr) -> io::Result<UdpSocket> {
    let socket = unbound(at, Type::DGRAM)?;
    socket.set_recv_buffer_size(network.udp_buffer)?;
    socket.bind(&at.into())?;
    UdpSocket::from_std(socket.into())
}

fn unbound(at: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(at), kind.nonblocking(), None)?;
    if at.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

pub(crate) fn tune(network: &Network, socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_interval(Duration::from_secs(5)).with_retries(5);
    network.keepalive.map_or(Ok(()), |idle| socket.set_tcp_keepalive(&probes.with_time(idle)))
}
