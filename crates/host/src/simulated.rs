//! How a simulation stands in for the machine.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

thread_local! {
    /// Whether `CURRENT` holds a host. Reading this flag is all that the real machine's path pays.
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Arc<dyn SimulatedHost>>> = const { RefCell::new(None) };
}

/// The machine of one simulated process. All of that process's work runs on the thread that has [`enter`]ed it.
pub trait SimulatedHost: Send + Sync {
    fn system_time(&self) -> SystemTime;
    fn process_id(&self) -> u32;
    fn hash_seed(&self) -> u64;
    fn fill_secret(&self, bytes: &mut [u8]);
    /// This process's value of the [`HostLocal`](crate::HostLocal) with this key, once it has been set.
    fn local(&self, key: usize) -> Option<LocalValue>;
    fn set_local(&self, key: usize, value: LocalValue);
    /// Completes when a piece of blocking work may begin.
    fn wait_for_thread(&self) -> Pin<Box<dyn Future<Output = ()> + Send>>;

    /// See [`crate::disk::before_write`].
    fn before_write(&self, path: &Path) -> io::Result<()>;
    fn disk_total_bytes(&self) -> u64;
    fn disk_free_bytes(&self) -> u64;

    fn ip(&self) -> IpAddr;
    fn ip_of(&self, name: &str) -> Option<IpAddr>;
    fn name_of(&self, ip: IpAddr) -> Option<String>;
    /// Port 0 stands for any free port.
    fn listen(&self, port: u16) -> io::Result<Box<dyn SimulatedListener>>;
    fn connect(&self, to: SocketAddr) -> Connecting;
    /// Port 0 stands for any free port.
    fn bind_udp(&self, port: u16) -> io::Result<Box<dyn SimulatedUdpSocket>>;
}

pub type LocalValue = &'static (dyn Any + Send + Sync);
pub type Connecting = Pin<Box<dyn Future<Output = io::Result<Box<dyn SimulatedStream>>> + Send>>;

/// What is behind a [`TcpStream`](crate::net::TcpStream) of a simulated host.
pub trait SimulatedStream: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn local_addr(&self) -> SocketAddr;
    fn peer_addr(&self) -> SocketAddr;
    /// Copies the bytes that have come, without taking them, once they fill `buffer` or the peer has closed its end.
    fn poll_peek(&self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>>;
}

/// What is behind a [`TcpListener`](crate::net::TcpListener) of a simulated host.
pub trait SimulatedListener: Send + Sync {
    fn local_addr(&self) -> SocketAddr;
    fn poll_accept(&self, context: &mut Context) -> Poll<Box<dyn SimulatedStream>>;
}

/// What is behind a [`UdpSocket`](crate::net::UdpSocket) of a simulated host.
pub trait SimulatedUdpSocket: Send + Sync {
    fn send_to(&self, packet: &[u8], to: SocketAddr);
    fn poll_recv_from(&self, context: &mut Context) -> Poll<(Vec<u8>, SocketAddr)>;
}

/// Gives the thread its earlier host back when it is dropped.
pub struct EnteredHost {
    earlier: Option<Arc<dyn SimulatedHost>>,
}

/// Makes `host` the machine of all that this thread does, until the result is dropped.
#[must_use]
pub fn enter(host: Arc<dyn SimulatedHost>) -> EnteredHost {
    IS_SIMULATED.set(true);
    EnteredHost { earlier: CURRENT.replace(Some(host)) }
}

impl Drop for EnteredHost {
    fn drop(&mut self) {
        IS_SIMULATED.set(self.earlier.is_some());
        CURRENT.set(self.earlier.take());
    }
}

/// Whether the calling thread works for a simulated process.
#[inline]
pub fn is_simulated() -> bool {
    IS_SIMULATED.get()
}

/// Asks the simulated host. The result is `None` on a real machine.
#[inline]
pub(crate) fn with<T>(ask: impl FnOnce(&dyn SimulatedHost) -> T) -> Option<T> {
    if is_simulated() { current().map(|host| ask(&*host)) } else { None }
}

#[cold]
fn current() -> Option<Arc<dyn SimulatedHost>> {
    CURRENT.with_borrow(Clone::clone)
}
