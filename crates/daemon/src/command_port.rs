//! A listening port, which any number of daemons may share.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::net::{TcpListener, UdpSocket};
use eyrie_wire::Address;
use socket2::{Domain, Socket, Type};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tracing::warn;

use crate::fd_budget::FD_BUDGET;
use crate::inherit::InheritedSockets;
use crate::network::{Carrier, MESSAGE_TIMEOUT, NetworkSettings};
use crate::port_router::PortRouter;
use crate::{shared_port, udp};

/// How often the address of a stock shared port is read again.
const ADDRESS_FILE_INTERVAL: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// What the kernel may queue for a peer beyond what is in flight. Left alone, it takes 4 MB for a reader that never reads.
const MAX_UNSENT_BYTES: u32 = 512 << 10;

/// Accepts connections and datagrams until it is dropped. Connections that are open then stay so.
pub struct CommandPort {
    router: PortRouter,
    listeners: JoinSet<()>,
}

/// Why a port could not be bound.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {protocol} {socket}: {cause}{}", match .cause.kind() {
    io::ErrorKind::AddrInUse => "; stop what holds the port, or choose another",
    io::ErrorKind::AddrNotAvailable => "; check NETWORK_INTERFACE",
    _ => "",
})]
pub struct ListenError {
    protocol: &'static str,
    socket: SocketAddr,
    pub cause: io::Error,
}

impl CommandPort {
    /// Binds every enabled IP version; port 0 takes any that is free. Peers wait until it is [`CommandPort::open`].
    pub fn bind(network: &NetworkSettings, mut number: u16, with_udp: bool) -> Result<InheritedSockets, ListenError> {
        let mut sockets = InheritedSockets::default();
        for ip in network.ips.iter().filter_map(|&ip| network.bind_ip(ip)) {
            let socket = SocketAddr::new(ip, number);
            let (listener, socket) =
                bind_tcp(network, socket).map_err(|cause| ListenError { protocol: "TCP", socket, cause })?;
            number = socket.port();
            sockets.tcp.push(listener.into());
            if with_udp {
                let bound =
                    bind_udp(network, socket).map_err(|cause| ListenError { protocol: "UDP", socket, cause })?;
                sockets.udp.push(bound.into());
            }
        }
        Ok(sockets)
    }

    /// The port serves once a daemon is attached to it. Behind a stock shared port, `shared_port_ad` is the file that tells
    /// that port's address.
    pub fn open(
        network: &NetworkSettings,
        sockets: InheritedSockets,
        shared_port_ad: Option<&Path>,
    ) -> io::Result<Self> {
        let nonblocking = |descriptor: OwnedFd| {
            let socket = Socket::from(descriptor);
            socket.set_nonblocking(true).and_then(|()| socket.set_cloexec(true)).map(|()| socket)
        };
        let tcp = sockets.tcp.into_iter().map(|socket| tokio::net::TcpListener::from_std(nonblocking(socket)?.into()));
        let tcp = tcp.collect::<io::Result<Vec<_>>>()?;
        let behind_shared_port = sockets.shared.zip(shared_port_ad);
        let router = PortRouter::new(match (&behind_shared_port, tcp.first()) {
            (Some((_, file)), _) => address_in(file)?,
            (None, Some(listener)) => network.address(listener.local_addr()?.port()),
            (None, None) => return Err(io::Error::other("there is no socket to listen on")),
        });
        let mut listeners = JoinSet::new();
        for listener in tcp {
            // Accepted sockets inherit these options, which saves system calls on each.
            network.set_tcp_options(&listener)?;
            socket2::SockRef::from(&listener).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
            listeners.spawn(accept(TcpListener::Real(listener), router.clone()));
        }
        for socket in sockets.udp {
            let socket = tokio::net::UdpSocket::from_std(nonblocking(socket)?.into())?;
            listeners.spawn(udp::serve(UdpSocket::Real(socket), router.clone()));
        }
        if let Some(((_, socket), file)) = behind_shared_port {
            listeners.spawn(accept_passed(UnixListener::from_std(nonblocking(socket)?.into())?, router.clone()));
            listeners.spawn(follow_address_file(file.into(), router.clone()));
        }
        Ok(Self { router, listeners })
    }

    /// Binds and opens a port of a simulated host, whose sockets have no descriptors and no options.
    pub async fn open_simulated(network: &NetworkSettings, number: u16) -> io::Result<Self> {
        let listener = TcpListener::bind(SocketAddr::new(network.ips[0], number)).await?;
        let bound = listener.local_addr()?;
        let router = PortRouter::new(network.address(bound.port()));
        let mut listeners = JoinSet::new();
        listeners.spawn(accept(listener, router.clone()));
        listeners.spawn(udp::serve(UdpSocket::bind(bound).await?, router.clone()));
        Ok(Self { router, listeners })
    }

    /// The way to attach daemons to the port.
    pub fn router(&self) -> &PortRouter {
        &self.router
    }

    /// Returns once the number is free again.
    pub async fn close(mut self) {
        self.listeners.shutdown().await;
    }
}

async fn accept(listener: TcpListener, router: PortRouter) {
    router.opened().await;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                // Meanwhile the others wait in the kernel's queue, where they take no descriptor.
                FD_BUDGET.make_room().await;
                router.serve(socket, Carrier::Direct);
            }
            Err(error) => pause_after(error).await,
        }
    }
}

/// Takes the connections that another process's shared port passes on.
async fn accept_passed(listener: UnixListener, router: PortRouter) {
    router.opened().await;
    loop {
        match listener.accept().await {
            Ok((shared_port, _)) => {
                FD_BUDGET.make_room().await;
                tokio::spawn(serve_passed(shared_port, router.clone()));
            }
            Err(error) => pause_after(error).await,
        }
    }
}

async fn serve_passed(shared_port: UnixStream, router: PortRouter) {
    let received = tokio::time::timeout(MESSAGE_TIMEOUT, shared_port::receive_connection(shared_port)).await;
    match received.map_err(io::Error::from).flatten() {
        Ok((socket, carrier)) => {
            let carrier = carrier.unwrap_or_else(|| router.infer_carrier(&socket));
            router.serve(socket, carrier);
        }
        Err(why) => warn!("a connection from the shared port was lost: {why}"),
    }
}

async fn pause_after(error: io::Error) {
    if error.kind() != io::ErrorKind::ConnectionAborted {
        warn!("cannot accept a connection: {error}; if descriptors ran out, raise COLLECTOR_MAX_FILE_DESCRIPTORS");
        FD_BUDGET.shed_overdue();
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}

/// A stock shared port's address changes when it registers with a broker.
async fn follow_address_file(file: PathBuf, router: PortRouter) {
    loop {
        tokio::time::sleep(ADDRESS_FILE_INTERVAL).await;
        let file = file.clone();
        // While the shared port restarts, its file may be missing. Its last address is then the best guess.
        if let Ok(Ok(address)) = eyrie_host::spawn_blocking(move || address_in(&file)).await {
            router.set_public(address);
        }
    }
}

fn address_in(file: &Path) -> io::Result<Address> {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with("MyAddress")).collect();
    let address = Ad::from_lines(&lines, &[]).ok().and_then(|(ad, _)| Address::parse(&ad.string("MyAddress")?).ok());
    address.ok_or_else(|| io::Error::other(format!("{} does not give the shared port's address", file.display())))
}

fn bind_tcp(network: &NetworkSettings, at: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = unbound(at, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&at.into())?;
    socket.listen(network.backlog)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(at);
    Ok((socket, bound))
}

fn bind_udp(network: &NetworkSettings, at: SocketAddr) -> io::Result<Socket> {
    let socket = unbound(at, Type::DGRAM)?;
    socket.set_recv_buffer_size(network.udp_buffer)?;
    socket.bind(&at.into())?;
    Ok(socket)
}

fn unbound(at: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(at), kind.nonblocking(), None)?;
    if at.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}
