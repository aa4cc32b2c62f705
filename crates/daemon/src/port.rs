//! A listening port, which any number of daemons may share.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::net::{TcpListener, UdpSocket};
use eyrie_wire::Address;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tracing::warn;

use crate::connection::{Carrier, MESSAGE_TIMEOUT};
use crate::fd_budget::FD_BUDGET;
use crate::{InheritedSockets, NetworkSettings, PortRouter};

/// What the kernel may queue for a peer beyond what is in flight. Left alone, it takes 4 MB for a reader that never reads.
const MAX_UNSENT: u32 = 512 << 10;

/// Stops listening when dropped. Connections that are open stay so.
pub struct CommandPort {
    entrance: PortRouter,
    listeners: JoinSet<()>,
}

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
    pub fn bind(network: &NetworkSettings, mut number: u16, udp: bool) -> Result<InheritedSockets, ListenError> {
        let mut sockets = InheritedSockets::default();
        for ip in network.ips.iter().filter_map(|&ip| network.bind_ip(ip)) {
            let socket = SocketAddr::new(ip, number);
            let (listener, socket) =
                tcp(network, socket).map_err(|cause| ListenError { protocol: "TCP", socket, cause })?;
            number = socket.port();
            sockets.tcp.push(listener.into());
            if udp {
                let bound =
                    datagram(network, socket).map_err(|cause| ListenError { protocol: "UDP", socket, cause })?;
                sockets.udp.push(bound.into());
            }
        }
        Ok(sockets)
    }

    /// Serves once its entrance has a daemon. Behind a stock shared port, `shared_port_ad` is the file that tells its address.
    pub fn open(
        network: &NetworkSettings,
        sockets: InheritedSockets,
        shared_port_ad: Option<&Path>,
    ) -> io::Result<Self> {
        let ready = |descriptor: OwnedFd| {
            let socket = Socket::from(descriptor);
            socket.set_nonblocking(true).and_then(|()| socket.set_cloexec(true)).map(|()| socket)
        };
        let tcp = sockets.tcp.into_iter().map(|socket| tokio::net::TcpListener::from_std(ready(socket)?.into()));
        let tcp = tcp.collect::<io::Result<Vec<_>>>()?;
        let behind = sockets.shared.zip(shared_port_ad);
        let entrance = PortRouter::new(match (&behind, tcp.first()) {
            (Some((_, file)), _) => address_in(file)?,
            (None, Some(listener)) => network.address(listener.local_addr()?.port()),
            (None, None) => return Err(io::Error::other("there is no socket to listen on")),
        });
        let mut listeners = JoinSet::new();
        for listener in tcp {
            // Accepted sockets inherit these, which saves system calls on each.
            tune(network, &socket2::SockRef::from(&listener))?;
            socket2::SockRef::from(&listener).set_tcp_notsent_lowat(MAX_UNSENT)?;
            listeners.spawn(accept(TcpListener::Real(listener), entrance.clone()));
        }
        for socket in sockets.udp {
            let socket = tokio::net::UdpSocket::from_std(ready(socket)?.into())?;
            listeners.spawn(crate::udp::serve(UdpSocket::Real(socket), entrance.clone()));
        }
        if let Some(((_, socket), file)) = behind {
            listeners.spawn(take_over(UnixListener::from_std(ready(socket)?.into())?, entrance.clone()));
            listeners.spawn(follow(file.into(), entrance.clone()));
        }
        Ok(Self { entrance, listeners })
    }

    /// Binds and opens a port of a simulated host, whose sockets have no descriptors and no options.
    pub async fn open_simulated(network: &NetworkSettings, number: u16) -> io::Result<Self> {
        let listener = TcpListener::bind(SocketAddr::new(network.ips[0], number)).await?;
        let bound = listener.local_addr()?;
        let entrance = PortRouter::new(network.address(bound.port()));
        let mut listeners = JoinSet::new();
        listeners.spawn(accept(listener, entrance.clone()));
        listeners.spawn(crate::udp::serve(UdpSocket::bind(bound).await?, entrance.clone()));
        Ok(Self { entrance, listeners })
    }

    pub fn entrance(&self) -> &PortRouter {
        &self.entrance
    }

    /// Returns once the number is free again.
    pub async fn close(mut self) {
        self.listeners.shutdown().await;
    }
}

async fn accept(listener: TcpListener, entrance: PortRouter) {
    entrance.opened().await;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                // Meanwhile the others wait in the kernel's queue, where they take no descriptor.
                FD_BUDGET.make_room().await;
                entrance.admit(socket, Carrier::Direct);
            }
            Err(error) => pause_after(error).await,
        }
    }
}

async fn take_over(listener: UnixListener, entrance: PortRouter) {
    entrance.opened().await;
    loop {
        let (shared_port, entrance) = match listener.accept().await {
            Ok((shared_port, _)) => (shared_port, entrance.clone()),
            Err(error) => {
                pause_after(error).await;
                continue;
            }
        };
        FD_BUDGET.make_room().await;
        tokio::spawn(async move {
            match tokio::time::timeout(MESSAGE_TIMEOUT, crate::shared_port::take_over(shared_port))
                .await
                .map_err(io::Error::from)
                .flatten()
            {
                Ok((socket, carrier)) => {
                    let carrier = carrier.unwrap_or_else(|| entrance.infer_carrier(&socket));
                    entrance.admit(socket, carrier);
                }
                Err(why) => warn!("a connection from the shared port was lost: {why}"),
            }
        });
    }
}

async fn pause_after(error: io::Error) {
    if error.kind() != io::ErrorKind::ConnectionAborted {
        warn!("cannot accept a connection: {error}; if descriptors ran out, raise COLLECTOR_MAX_FILE_DESCRIPTORS");
        FD_BUDGET.shed();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A stock shared port's address changes when it registers with a broker.
async fn follow(file: PathBuf, entrance: PortRouter) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        address_in(&file).into_iter().for_each(|address| entrance.publish(address));
    }
}

fn address_in(file: &Path) -> io::Result<Address> {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with("MyAddress")).collect();
    let address = Ad::from_lines(&lines, &[]).ok().and_then(|(ad, _)| Address::parse(&ad.string("MyAddress")?).ok());
    address.ok_or_else(|| io::Error::other(format!("{} does not give the shared port's address", file.display())))
}

fn tcp(network: &NetworkSettings, at: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = unbound(at, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&at.into())?;
    socket.listen(network.backlog)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(at);
    Ok((socket, bound))
}

fn datagram(network: &NetworkSettings, at: SocketAddr) -> io::Result<Socket> {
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

pub(crate) fn tune(network: &NetworkSettings, socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_interval(Duration::from_secs(5)).with_retries(5);
    network.keepalive.map_or(Ok(()), |idle| socket.set_tcp_keepalive(&probes.with_time(idle)))
}
