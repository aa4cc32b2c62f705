//! Serves the commands that arrive by UDP.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use eyrie_host::Instant;
use eyrie_host::net::UdpSocket;
use eyrie_meter::CpuActivity;
use eyrie_wire::{Datagram, Reassembler};
use tokio::task::JoinSet;
use tracing::warn;

use crate::dispatcher::CommandDispatcher;
use crate::panics::{contain_panics, contain_panics_in};
use crate::port_router::PortRouter;
use crate::request::CommandRequest;

/// How many commands may be waiting for something, such as DNS, before more are dropped.
const MAX_WAITING: usize = 1000;

pub(crate) async fn serve(socket: UdpSocket, router: PortRouter) {
    let mut packet = vec![0; 1 << 16];
    let mut reassembler = Reassembler::default();
    let mut waiting = JoinSet::new();
    router.opened().await;
    loop {
        // An error concerns one packet, and says nothing about the next.
        let Ok((length, from)) = socket.recv_from(&mut packet).await else { continue };
        let Some(datagram) = reassemble(&mut reassembler, &packet[..length], from) else { continue };
        let Some(daemon) = router.default_daemon() else { continue };
        // Nearly all commands finish at their first poll, and so stay in order. One that does not must not hold up the rest.
        let command = contain_panics(daemon.scope(handle(datagram, from, daemon.clone())));
        let mut command = CpuActivity::Updates.watch(Box::pin(command));
        if poll_fn(|context| Poll::Ready(Pin::new(&mut command).poll(context))).await.is_pending() {
            while waiting.try_join_next().is_some() {}
            if waiting.len() < MAX_WAITING {
                waiting.spawn(command);
            } else {
                warn!(peer = %from, "datagram dropped: {MAX_WAITING} others are still waiting; check DNS");
            }
        }
    }
}

/// Gives the whole datagram, if this packet completes one.
fn reassemble(reassembler: &mut Reassembler, packet: &[u8], from: SocketAddr) -> Option<Datagram> {
    match contain_panics_in(|| reassembler.take(packet, from, Instant::now())) {
        Some(Ok(datagram)) => return datagram,
        Some(Err(why)) => warn!(peer = %from, "datagram dropped: {why}"),
        // After a panic, its state cannot be trusted.
        None => *reassembler = Reassembler::default(),
    }
    None
}

async fn handle(datagram: Datagram, from: SocketAddr, daemon: Arc<CommandDispatcher>) {
    match daemon.security().accept_datagram(datagram, from, &*daemon).await {
        // There is no connection to close or to keep open.
        Ok(accepted) => drop(daemon.handle(CommandRequest::new(accepted, None)).await),
        Err(why) => warn!(peer = %from, "datagram dropped: {why}"),
    }
}
