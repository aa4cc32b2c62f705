//! A simulated process's sockets. Each hands its calls to the network, for as long as the process lives.

use std::future::poll_fn;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use eyrie_host::simulated::{SimulatedListener, SimulatedStream, SimulatedUdpSocket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::lifeline::Lifeline;
use crate::network::EndId;

pub(crate) struct VirtualStream {
    process: Arc<Lifeline>,
    end: EndId,
}

pub(crate) struct VirtualListener {
    process: Arc<Lifeline>,
    address: SocketAddr,
}

pub(crate) struct VirtualUdpSocket {
    process: Arc<Lifeline>,
    address: SocketAddr,
}

impl VirtualStream {
    pub(crate) async fn connect(process: Arc<Lifeline>, to: SocketAddr) -> io::Result<Box<dyn SimulatedStream>> {
        if !process.is_alive() {
            return std::future::pending().await;
        }
        let end = process.network.lock().connect(process.machine.ip, to, process.now());
        let stream = Self { process, end };
        poll_fn(|context| stream.process.network.lock().poll_connected(end, context)).await?;
        Ok(Box::new(stream))
    }
}

impl SimulatedStream for VirtualStream {
    fn local_addr(&self) -> SocketAddr {
        self.process.network.lock().address_of(self.end)
    }

    fn peer_addr(&self) -> SocketAddr {
        self.process.network.lock().address_of(self.end.peer())
    }

    fn poll_peek(&self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut network = self.process.network.lock();
        let received = ready!(network.poll_received(self.end, buffer.remaining(), context))?.make_contiguous();
        buffer.put_slice(&received[..received.len().min(buffer.remaining())]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for VirtualStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut network = self.process.network.lock();
        let received = ready!(network.poll_received(self.end, 1, context))?;
        let length = received.read(buffer.initialize_unfilled_to(received.len().min(buffer.remaining())))?;
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for VirtualStream {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !self.process.survives_step() {
            return Poll::Pending;
        }
        Poll::Ready(self.process.network.lock().write(self.end, bytes, self.process.now()).map(|()| bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        if self.process.is_alive() {
            self.process.network.lock().shut_down(self.end, self.process.now());
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for VirtualStream {
    fn drop(&mut self) {
        if self.process.is_alive() {
            self.process.network.lock().close(self.end, self.process.now());
        }
    }
}

impl VirtualListener {
    pub(crate) fn bind(process: Arc<Lifeline>, port: u16) -> io::Result<Self> {
        let address = process.network.lock().listen(address_while_alive(&process, port)?)?;
        Ok(Self { process, address })
    }
}

impl SimulatedListener for VirtualListener {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn poll_accept(&self, context: &mut Context) -> Poll<Box<dyn SimulatedStream>> {
        let end = ready!(self.process.network.lock().poll_accept(self.address, context));
        Poll::Ready(Box::new(VirtualStream { process: self.process.clone(), end }))
    }
}

impl Drop for VirtualListener {
    fn drop(&mut self) {
        if self.process.is_alive() {
            self.process.network.lock().stop_listening(self.address, self.process.now());
        }
    }
}

impl VirtualUdpSocket {
    pub(crate) fn bind(process: Arc<Lifeline>, port: u16) -> io::Result<Self> {
        let address = process.network.lock().bind_udp(address_while_alive(&process, port)?)?;
        Ok(Self { process, address })
    }
}

impl SimulatedUdpSocket for VirtualUdpSocket {
    fn send_to(&self, packet: &[u8], to: SocketAddr) {
        if self.process.survives_step() {
            self.process.network.lock().send_datagram(self.address, to, packet, self.process.now());
        }
    }

    fn poll_recv_from(&self, context: &mut Context) -> Poll<(Vec<u8>, SocketAddr)> {
        self.process.network.lock().poll_datagram(self.address, context)
    }
}

impl Drop for VirtualUdpSocket {
    fn drop(&mut self) {
        if self.process.is_alive() {
            self.process.network.lock().close_udp(self.address);
        }
    }
}

/// A dead process must not take a port that its successor needs.
fn address_while_alive(process: &Lifeline, port: u16) -> io::Result<SocketAddr> {
    match process.is_alive() {
        true => Ok(SocketAddr::new(process.machine.ip, port)),
        false => Err(io::ErrorKind::NetworkDown.into()),
    }
}
