//! Commands that arrive by UDP.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use eyrie_host::Instant;
use eyrie_host::net::UdpSocket;
use eyrie_wire::{Datagram, Reassembler};
use tokio::task::JoinSet;
use tracing::warn;

use crate::{CommandRequest, CpuActivity, Daemon, PortRouter, contain_panics, contain_panics_in};

/// How many commands may be waiting for something, such as DNS, before more are dropped.
const MAX_WAITING: usize = 1000;

pub(crate) async fn serve(socket: UdpSocket, entrance: PortRouter) {
    let mut packet = vec![0; 1 << 16];
    let mut reassembler = Reassembler::default();
    let mut waiting = JoinSet::new();
    entrance.opened().await;
    loop {
        let Ok((length, from)) = socket.recv_from(&mut packet).await else { continue };
        let Some(whole) = contain_panics_in(|| reassembler.take(&packet[..length], from, Instant::now())) else {
            reassembler = Reassembler::default();
            continue;
        };
        let whole = whole.inspect_err(|why| warn!(peer = %from, "datagram dropped: {why}")).ok().flatten();
        let Some((datagram, daemon)) = whole.zip(entrance.default_resident()) else { continue };
        // Nearly all finish at once, and so stay in order. One that does not must not hold up the rest.
        let work = contain_panics(daemon.scope(handle(datagram, from, daemon.clone())));
        let mut work = CpuActivity::Updates.watch(Box::pin(work));
        if poll_fn(|context| Poll::Ready(Pin::new(&mut work).poll(context))).await.is_pending() {
            while waiting.try_join_next().is_some() {}
            if waiting.len() < MAX_WAITING {
                waiting.spawn(work);
            } else {
                warn!(peer = %from, "datagram dropped: {MAX_WAITING} others are still waiting; check DNS");
            }
        }
    }
}

async fn handle(datagram: Datagram, from: SocketAddr, daemon: Arc<Daemon>) {
    match daemon.security().accept_datagram(datagram, from, &*daemon).await {
        Ok(accepted) => drop(daemon.handle(CommandRequest::new(accepted, None)).await),
        Err(why) => warn!(peer = %from, "datagram dropped: {why}"),
    }
}
