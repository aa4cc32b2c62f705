//! TCP and UDP sockets, and this host's interfaces.
//!
//! Each socket is either the kernel's or a simulation's. Code that needs more of the kernel than is offered here, such
//! as passing a descriptor, matches on the variant.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::simulated::{self, SimulatedListener, SimulatedStream, SimulatedUdpSocket};

pub enum TcpStream {
    Real(tokio::net::TcpStream),
    Simulated(Box<dyn SimulatedStream>),
}

pub enum TcpListener {
    Real(tokio::net::TcpListener),
    Simulated(Box<dyn SimulatedListener>),
}

pub enum UdpSocket {
    Real(tokio::net::UdpSocket),
    Simulated(Box<dyn SimulatedUdpSocket>),
}

/// Each address of this host, with the name of its interface.
pub fn interfaces() -> Vec<(String, IpAddr)> {
    if let Some(ip) = simulated::with(|host| host.ip()) {
        return vec![("eth0".into(), ip)];
    }
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
        let socket = interface.address?;
        let v4 = socket.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip()));
        let v6 = socket.as_sockaddr_in6().map(|socket| IpAddr::from(socket.ip()));
        Some((interface.interface_name, v4.or(v6)?))
    });
    interfaces.collect()
}

impl TcpStream {
    /// On a real machine, `prepare` first sets the socket's options and may bind it.
    pub async fn connect(
        to: SocketAddr,
        prepare: impl FnOnce(&tokio::net::TcpSocket) -> io::Result<()>,
    ) -> io::Result<Self> {
        if let Some(connecting) = simulated::with(|host| host.connect(to)) {
            return connecting.await.map(Self::Simulated);
        }
        let socket = if to.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
        prepare(&socket)?;
        socket.connect(to).await.map(Self::Real)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Real(socket) => socket.local_addr(),
            Self::Simulated(socket) => Ok(socket.local_addr()),
        }
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Real(socket) => socket.peer_addr(),
            Self::Simulated(socket) => Ok(socket.peer_addr()),
        }
    }
}

impl AsyncRead for TcpStream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Real(socket) => Pin::new(socket).poll_read(context, buffer),
            Self::Simulated(socket) => Pin::new(socket).poll_read(context, buffer),
        }
    }
}

impl AsyncWrite for TcpStream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Real(socket) => Pin::new(socket).poll_write(context, bytes),
            Self::Simulated(socket) => Pin::new(socket).poll_write(context, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Real(socket) => Pin::new(socket).poll_flush(context),
            Self::Simulated(socket) => Pin::new(socket).poll_flush(context),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Real(socket) => Pin::new(socket).poll_shutdown(context),
            Self::Simulated(socket) => Pin::new(socket).poll_shutdown(context),
        }
    }
}

impl TcpListener {
    pub async fn bind(at: SocketAddr) -> io::Result<Self> {
        match simulated::with(|host| host.listen(at.port())) {
            Some(listener) => listener.map(Self::Simulated),
            None => tokio::net::TcpListener::bind(at).await.map(Self::Real),
        }
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Real(listener) => listener.local_addr(),
            Self::Simulated(listener) => Ok(listener.local_addr()),
        }
    }

    /// The next connection, and where it comes from.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        match self {
            Self::Real(listener) => listener.accept().await.map(|(socket, from)| (TcpStream::Real(socket), from)),
            Self::Simulated(listener) => {
                let socket = poll_fn(|context| listener.poll_accept(context)).await;
                let from = socket.peer_addr();
                Ok((TcpStream::Simulated(socket), from))
            }
        }
    }
}

impl UdpSocket {
    pub async fn bind(at: SocketAddr) -> io::Result<Self> {
        match simulated::with(|host| host.bind_udp(at.port())) {
            Some(socket) => socket.map(Self::Simulated),
            None => tokio::net::UdpSocket::bind(at).await.map(Self::Real),
        }
    }

    pub async fn send_to(&self, packet: &[u8], to: SocketAddr) -> io::Result<()> {
        match self {
            Self::Real(socket) => _ = socket.send_to(packet, to).await?,
            Self::Simulated(socket) => socket.send_to(packet, to),
        }
        Ok(())
    }

    /// The length of the next packet, which is cut to fit `buffer`, and where it comes from.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        match self {
            Self::Real(socket) => socket.recv_from(buffer).await,
            Self::Simulated(socket) => {
                let (packet, from) = poll_fn(|context| socket.poll_recv_from(context)).await;
                let length = packet.len().min(buffer.len());
                buffer[..length].copy_from_slice(&packet[..length]);
                Ok((length, from))
            }
        }
    }
}
