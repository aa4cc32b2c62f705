//! The network between the simulated machines, and their kernels' share of TCP and UDP.
//!
//! TCP is modelled as a daemon sees it. Bytes arrive in order or not at all. A partition makes them wait, a lost
//! message resets its connection, and a machine that has been switched off says nothing until it is back. Writes never
//! have to wait for the reader.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;

use crate::trace::Trace;

/// How often a segment that cannot get through is sent again.
const RETRANSMIT: Duration = Duration::from_secs(3);
/// When keepalive probes find out that the other end of a silent connection is gone. It is `TCP_KEEPALIVE_INTERVAL`.
const KEEPALIVE: Duration = Duration::from_secs(360);
const FIRST_EPHEMERAL_PORT: u16 = 32768;

pub(crate) struct Network {
    rng: Rng,
    trace: Trace,
    /// What arrives when. The serial number keeps arrivals of the same moment in order.
    arrivals: BTreeMap<(Duration, u64), Arrival>,
    next_serial: u64,
    next_port: u16,
    /// The two ends of a connection are neighbours here: see [`EndId::peer`].
    ends: Vec<TcpEnd>,
    listeners: BTreeMap<SocketAddr, WaitingItems<EndId>>,
    udp_sockets: BTreeMap<SocketAddr, WaitingItems<(Vec<u8>, SocketAddr)>>,
    /// Pairs of machines between which nothing passes, each until some time.
    partitions: Vec<([IpAddr; 2], Duration)>,
    switched_off: BTreeSet<IpAddr>,
    /// These machines' firewalls drop incoming connections.
    firewalled: BTreeSet<IpAddr>,
    bad_until: Duration,
}

/// Names one end of a TCP connection.
#[derive(Clone, Copy)]
pub(crate) struct EndId(usize);

enum Arrival {
    /// The first segment that is on its way to this end is due.
    Segment(EndId),
    /// The keepalive probes of this end have gone unanswered.
    KeepaliveFailure(EndId),
    Datagram {
        from: SocketAddr,
        to: SocketAddr,
        packet: Vec<u8>,
    },
}

struct TcpEnd {
    address: SocketAddr,
    state: EndState,
    /// What is on its way to this end, each with the time at which it is due.
    in_flight: VecDeque<(Duration, Segment)>,
    received: VecDeque<u8>,
    /// How the connection has ended, which a reader learns after the received bytes.
    ending: Option<Ending>,
    /// Whether writes fail, because a reset has come.
    is_reset: bool,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum EndState {
    /// The client waits for an answer, or the server has not heard of the connection yet.
    Connecting,
    Open,
    Closed,
}

#[derive(Clone, Copy)]
enum Ending {
    Orderly,
    Error(io::ErrorKind),
}

enum Segment {
    Syn,
    SynAck,
    Data(Vec<u8>),
    Fin,
    Reset,
}

/// The connections that wait for a listener, or the packets that wait for a UDP socket.
struct WaitingItems<T> {
    items: VecDeque<T>,
    waker: Option<Waker>,
}

// What the pool does to the network.
impl Network {
    pub(crate) fn new(rng: Rng, trace: Trace, firewalled: BTreeSet<IpAddr>) -> Self {
        Self {
            rng,
            trace,
            arrivals: BTreeMap::new(),
            next_serial: 0,
            next_port: FIRST_EPHEMERAL_PORT,
            ends: Vec::new(),
            listeners: BTreeMap::new(),
            udp_sockets: BTreeMap::new(),
            partitions: Vec::new(),
            switched_off: BTreeSet::new(),
            firewalled,
            bad_until: Duration::ZERO,
        }
    }

    pub(crate) fn partition(&mut self, between: [IpAddr; 2], until: Duration) {
        self.partitions.push((between, until));
    }

    /// Makes some messages late, and loses some.
    pub(crate) fn spoil(&mut self, until: Duration) {
        self.bad_until = self.bad_until.max(until);
    }

    /// Closes all of a machine's sockets, as its kernel does when their process ends.
    pub(crate) fn close_all(&mut self, ip: IpAddr, now: Duration) {
        self.listeners.retain(|address, _| address.ip() != ip);
        self.udp_sockets.retain(|address, _| address.ip() != ip);
        for end in self.ends_of(ip) {
            self.close(end, now);
        }
    }

    /// The machine forgets its sockets without a word, and what it was sending is lost.
    pub(crate) fn switch_off(&mut self, ip: IpAddr, now: Duration) {
        self.switched_off.insert(ip);
        for end in self.ends_of(ip) {
            self.ends[end.0].state = EndState::Closed;
            self.ends[end.peer().0].in_flight.clear();
            self.schedule(now + KEEPALIVE, Arrival::KeepaliveFailure(end.peer()));
        }
        self.close_all(ip, now);
    }

    pub(crate) fn switch_on(&mut self, ip: IpAddr) {
        self.switched_off.remove(&ip);
    }

    /// When the next arrival is due.
    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        self.arrivals.first_key_value().map(|((due, _), _)| *due)
    }

    /// Takes the next arrival off the wire. The result is `None` if it cannot get through now.
    pub(crate) fn take_arrival(&mut self, now: Duration) -> Option<Delivery> {
        let (_, arrival) = self.arrivals.pop_first()?;
        let to = match &arrival {
            Arrival::Datagram { from, to, .. } if self.is_cut(from.ip(), to.ip(), now) => return None,
            Arrival::Datagram { to, .. } => *to,
            Arrival::KeepaliveFailure(end) => self.ends[end.0].address,
            Arrival::Segment(end) if self.can_deliver(*end, now) => self.ends[end.0].address,
            Arrival::Segment(_) => return None,
        };
        Some(Delivery { to: to.ip(), arrival })
    }

    /// Hands an arrival to its machine's kernel, which wakes whoever waits for it.
    pub(crate) fn deliver(&mut self, delivery: Delivery, now: Duration) {
        if self.switched_off.contains(&delivery.to) {
            // The machine went down while its process caught up with the clock.
            if let Arrival::Segment(end) = delivery.arrival {
                self.schedule(now + RETRANSMIT, Arrival::Segment(end));
            }
            return;
        }
        match delivery.arrival {
            Arrival::Datagram { from, to, packet } => {
                self.trace.detail(now, format_args!("{from} > {to} datagram of {}", packet.len()));
                if let Some(socket) = self.udp_sockets.get_mut(&to) {
                    socket.push((packet, from));
                }
            }
            Arrival::KeepaliveFailure(end) => self.ends[end.0].fail(io::ErrorKind::TimedOut),
            Arrival::Segment(end) => {
                while let Some((_, segment)) = self.ends[end.0].in_flight.pop_front_if(|(due, _)| *due <= now) {
                    self.receive(end, segment, now);
                }
                if let Some(&(due, _)) = self.ends[end.0].in_flight.front() {
                    self.schedule(due, Arrival::Segment(end));
                }
            }
        }
    }

    /// If the first segment for `end` is held up, this also arranges for another try.
    fn can_deliver(&mut self, end: EndId, now: Duration) -> bool {
        let Some((_, segment)) = self.ends[end.0].in_flight.front() else { return false };
        let is_syn = matches!(segment, Segment::Syn);
        let sender = &self.ends[end.peer().0];
        let to = self.ends[end.0].address.ip();
        if is_syn && (sender.state == EndState::Closed || self.firewalled.contains(&to) && sender.address.ip() != to) {
            return false;
        }
        let is_cut = self.is_cut(sender.address.ip(), to, now);
        if is_cut {
            self.schedule(now + RETRANSMIT, Arrival::Segment(end));
        }
        !is_cut
    }

    fn is_cut(&self, from: IpAddr, to: IpAddr, now: Duration) -> bool {
        let is_between = |pair: &[IpAddr; 2]| from != to && pair.contains(&from) && pair.contains(&to);
        self.switched_off.contains(&to) || self.partitions.iter().any(|(pair, until)| now < *until && is_between(pair))
    }

    fn receive(&mut self, id: EndId, segment: Segment, now: Duration) {
        let from = self.ends[id.peer().0].address;
        let end = &mut self.ends[id.0];
        self.trace.detail(now, format_args!("{from} > {} {segment}", end.address));
        match (segment, end.state) {
            (Segment::Syn, _) => match self.listeners.get_mut(&end.address) {
                Some(listener) => {
                    end.state = EndState::Open;
                    listener.push(id);
                    self.transmit(id, Segment::SynAck, now);
                }
                None => {
                    end.state = EndState::Closed;
                    self.transmit(id, Segment::Reset, now);
                }
            },
            (Segment::Data(_) | Segment::SynAck, EndState::Closed) => self.transmit(id, Segment::Reset, now),
            (_, EndState::Closed) => {}
            (Segment::SynAck, _) => {
                end.state = EndState::Open;
                end.wake();
            }
            (Segment::Data(bytes), _) if end.ending.is_none() => {
                end.received.extend(bytes);
                end.wake();
            }
            (Segment::Data(_), _) => {}
            (Segment::Fin, _) => {
                end.ending.get_or_insert(Ending::Orderly);
                end.wake();
            }
            (Segment::Reset, EndState::Connecting) => end.fail(io::ErrorKind::ConnectionRefused),
            (Segment::Reset, EndState::Open) => end.fail(io::ErrorKind::ConnectionReset),
        }
    }

    /// Sends a segment from one end to the other.
    fn transmit(&mut self, from: EndId, segment: Segment, now: Duration) {
        let due = now + self.latency(now);
        let in_flight = &mut self.ends[from.peer().0].in_flight;
        in_flight.push_back((due, segment));
        if in_flight.len() == 1 {
            self.schedule(due, Arrival::Segment(from.peer()));
        }
    }

    fn latency(&mut self, now: Duration) -> Duration {
        let is_late = now < self.bad_until && self.rng.u8(..16) == 0;
        let longest = if self.rng.u8(..8) == 0 { 45_000 } else { 3000 };
        Duration::from_millis(self.rng.u64(1..=if is_late { longest } else { 4 }))
    }

    fn is_lost(&mut self, now: Duration) -> bool {
        now < self.bad_until && self.rng.u8(..32) == 0
    }

    fn schedule(&mut self, due: Duration, arrival: Arrival) {
        self.next_serial += 1;
        self.arrivals.insert((due, self.next_serial), arrival);
    }

    /// The ends that exist on a machine. The server's end does not until its SYN has come.
    fn ends_of(&self, ip: IpAddr) -> Vec<EndId> {
        let exists = |id: &EndId| match self.ends[id.0].state {
            EndState::Connecting => id.is_client(),
            EndState::Open => true,
            EndState::Closed => false,
        };
        (0..self.ends.len()).map(EndId).filter(|id| self.ends[id.0].address.ip() == ip).filter(exists).collect()
    }
}

/// An arrival that has got through to its machine.
pub(crate) struct Delivery {
    pub(crate) to: IpAddr,
    arrival: Arrival,
}

// What a process does with its sockets.
impl Network {
    pub(crate) fn listen(&mut self, at: SocketAddr) -> io::Result<SocketAddr> {
        let at = self.with_port(at);
        WaitingItems::bind(&mut self.listeners, at)
    }

    pub(crate) fn poll_accept(&mut self, at: SocketAddr, context: &mut Context) -> Poll<EndId> {
        self.listeners.get_mut(&at).map_or(Poll::Pending, |listener| listener.poll_pop(context))
    }

    pub(crate) fn stop_listening(&mut self, at: SocketAddr, now: Duration) {
        for end in self.listeners.remove(&at).into_iter().flat_map(|listener| listener.items) {
            self.close(end, now);
        }
    }

    pub(crate) fn connect(&mut self, from: IpAddr, to: SocketAddr, now: Duration) -> EndId {
        let client = EndId(self.ends.len());
        let from = self.with_port(SocketAddr::new(from, 0));
        self.ends.extend([from, to].map(TcpEnd::new));
        self.transmit(client, Segment::Syn, now);
        client
    }

    pub(crate) fn poll_connected(&mut self, id: EndId, context: &mut Context) -> Poll<io::Result<()>> {
        let end = &mut self.ends[id.0];
        match (end.state, end.ending) {
            (EndState::Connecting, Some(Ending::Error(kind))) => Poll::Ready(Err(kind.into())),
            (EndState::Connecting, _) => end.wait(context),
            _ => Poll::Ready(Ok(())),
        }
    }

    pub(crate) fn address_of(&self, end: EndId) -> SocketAddr {
        self.ends[end.0].address
    }

    /// The received bytes, once there are `least` of them or the connection has ended.
    pub(crate) fn poll_received(
        &mut self,
        id: EndId,
        least: usize,
        context: &mut Context,
    ) -> Poll<io::Result<&mut VecDeque<u8>>> {
        let end = &mut self.ends[id.0];
        match end.ending {
            None if end.received.len() < least => end.wait(context),
            Some(Ending::Error(kind)) if end.received.is_empty() => Poll::Ready(Err(kind.into())),
            _ => Poll::Ready(Ok(&mut end.received)),
        }
    }

    pub(crate) fn write(&mut self, end: EndId, bytes: &[u8], now: Duration) -> io::Result<()> {
        if self.ends[end.0].is_reset {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if self.is_lost(now) {
            let [from, to] = [end, end.peer()].map(|end| self.address_of(end));
            self.trace.event(now, format_args!("a message from {from} to {to} is lost, and its connection reset"));
            self.transmit(end, Segment::Reset, now);
            self.transmit(end.peer(), Segment::Reset, now);
        } else {
            self.transmit(end, Segment::Data(bytes.into()), now);
        }
        Ok(())
    }

    pub(crate) fn shut_down(&mut self, end: EndId, now: Duration) {
        self.transmit(end, Segment::Fin, now);
    }

    pub(crate) fn close(&mut self, id: EndId, now: Duration) {
        let end = &mut self.ends[id.0];
        let has_unread = !std::mem::take(&mut end.received).is_empty();
        end.waker = None;
        if std::mem::replace(&mut end.state, EndState::Closed) == EndState::Open {
            self.transmit(id, if has_unread { Segment::Reset } else { Segment::Fin }, now);
        }
    }

    pub(crate) fn bind_udp(&mut self, at: SocketAddr) -> io::Result<SocketAddr> {
        let at = self.with_port(at);
        WaitingItems::bind(&mut self.udp_sockets, at)
    }

    /// On a bad network a datagram may be lost, or arrive twice.
    pub(crate) fn send_datagram(&mut self, from: SocketAddr, to: SocketAddr, packet: &[u8], now: Duration) {
        let copies = if now < self.bad_until { self.rng.u8(..=2) } else { 1 };
        for _ in 0..copies {
            let due = now + self.latency(now);
            self.schedule(due, Arrival::Datagram { from, to, packet: packet.into() });
        }
    }

    pub(crate) fn poll_datagram(&mut self, at: SocketAddr, context: &mut Context) -> Poll<(Vec<u8>, SocketAddr)> {
        self.udp_sockets.get_mut(&at).map_or(Poll::Pending, |socket| socket.poll_pop(context))
    }

    pub(crate) fn close_udp(&mut self, at: SocketAddr) {
        self.udp_sockets.remove(&at);
    }

    /// Chooses a port in place of port 0.
    fn with_port(&mut self, mut at: SocketAddr) -> SocketAddr {
        if at.port() == 0 {
            at.set_port(self.next_port);
            self.next_port = self.next_port.checked_add(1).unwrap_or(FIRST_EPHEMERAL_PORT);
        }
        at
    }
}

impl EndId {
    pub(crate) fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }

    fn is_client(self) -> bool {
        self.0.is_multiple_of(2)
    }
}

impl TcpEnd {
    fn new(address: SocketAddr) -> Self {
        Self {
            address,
            state: EndState::Connecting,
            in_flight: VecDeque::new(),
            received: VecDeque::new(),
            ending: None,
            is_reset: false,
            waker: None,
        }
    }

    fn fail(&mut self, kind: io::ErrorKind) {
        self.ending.get_or_insert(Ending::Error(kind));
        self.is_reset = true;
        self.wake();
    }

    fn wait<T>(&mut self, context: &Context) -> Poll<T> {
        self.waker = Some(context.waker().clone());
        Poll::Pending
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl<T> WaitingItems<T> {
    fn bind(sockets: &mut BTreeMap<SocketAddr, Self>, at: SocketAddr) -> io::Result<SocketAddr> {
        if sockets.contains_key(&at) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        sockets.insert(at, Self { items: VecDeque::new(), waker: None });
        Ok(at)
    }

    fn push(&mut self, item: T) {
        self.items.push_back(item);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn poll_pop(&mut self, context: &Context) -> Poll<T> {
        self.waker = Some(context.waker().clone());
        self.items.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

impl std::fmt::Display for Segment {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Syn => out.write_str("SYN"),
            Self::SynAck => out.write_str("SYN-ACK"),
            Self::Data(bytes) => write!(out, "{} bytes", bytes.len()),
            Self::Fin => out.write_str("FIN"),
            Self::Reset => out.write_str("RST"),
        }
    }
}
