//! This host's addresses, a daemon's address on it, and how its sockets are set up.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_host::dns;
use eyrie_host::net::interfaces;
use eyrie_wire::Address;
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::watch;

/// How long a peer may take over one message.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

/// The knobs that choose this host's name and IP addresses, and its sockets' options.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkSettings {
    pub(crate) hostname: String,
    /// One for each enabled IP version, the preferred one first. Never empty.
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) binds_all_interfaces: bool,
    pub(crate) prefers_outbound_ipv4: bool,
    pub(crate) backlog: i32,
    /// How long a connection may be silent before the kernel asks whether its peer is still there.
    pub(crate) keepalive: Option<Duration>,
    /// The size of the buffer that holds the fragments that arrive while the daemon is busy.
    pub(crate) udp_buffer: usize,
    /// Daemons that name the same private network are dialled without their brokers.
    pub(crate) private_name: Option<String>,
    /// Whether a broker may be asked to carry a connection.
    pub(crate) may_relay: bool,
    /// Where a collector that the config gives port 0 writes the address that it got.
    pub(crate) collector_address_file: Option<PathBuf>,
}

/// How a connection's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Carrier {
    Direct,
    /// A broker relays them, so the other end of the socket is not the peer.
    Broker,
}

/// Where one daemon listens: at a port, and under a name of its own if the port is shared.
#[derive(Clone)]
pub(crate) struct DaemonAddress {
    /// The address for programs on the same host, which need no broker.
    pub(crate) direct: Address,
    public_port: watch::Receiver<Address>,
    sock: Option<String>,
}

impl NetworkSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut ips = Vec::new();
        for knob in ["IP_ADDRESS", "IPV4_ADDRESS", "IPV6_ADDRESS"] {
            let Some(text) = config.get(knob)? else { continue };
            let ip: IpAddr = text.parse().map_err(|_| config.bad(knob, "it is not an IP address"))?;
            if ips.iter().all(|known: &IpAddr| known.is_ipv4() != ip.is_ipv4()) {
                ips.push(ip);
            }
        }
        if ips.is_empty() {
            return Err(config.bad("NETWORK_INTERFACE", "no interface of an enabled IP version matches it"));
        }
        let keepalive = config.optional::<i64>("TCP_KEEPALIVE_INTERVAL")?.unwrap_or(360);
        let backlog = config.optional::<i64>("SOCKET_LISTEN_BACKLOG")?.unwrap_or(4096);
        Ok(Self {
            hostname: config.text("FULL_HOSTNAME")?,
            ips,
            binds_all_interfaces: config.boolean("BIND_ALL_INTERFACES")?,
            prefers_outbound_ipv4: config.optional("PREFER_OUTBOUND_IPV4")?.unwrap_or(true),
            backlog: backlog.clamp(1, i32::MAX.into()) as i32,
            // The kernel takes no more than about nine hours, and 0 asks for its default of two.
            keepalive: (keepalive >= 0)
                .then(|| Duration::from_secs(if keepalive == 0 { 7200 } else { keepalive.min(32_767) as u64 })),
            udp_buffer: config.bytes("COLLECTOR_SOCKET_BUFSIZE")?.unwrap_or(10 << 20).min(1 << 30) as usize,
            private_name: config.optional("PRIVATE_NETWORK_NAME")?,
            may_relay: config.boolean("CCB_CLIENT_STREAMING")?,
            collector_address_file: config.optional("COLLECTOR_ADDRESS_FILE")?,
        })
    }

    /// The address to advertise for this port.
    pub fn address(&self, port: u16) -> Address {
        let sockets: Vec<_> = self.ips.iter().map(|&ip| SocketAddr::new(ip, port)).collect();
        Address::of(sockets[0], &sockets[1..]).with("alias", self.hostname.as_str())
    }

    /// Whether the address's host is this one. It may wait for DNS.
    pub fn is_local(&self, address: &Address) -> bool {
        let others = interfaces().into_iter().map(|(_, ip)| ip).filter(|_| self.binds_all_interfaces);
        let own: Vec<_> = others.chain(self.ips.iter().copied()).collect();
        let is_own =
            |socket: SocketAddr| own.contains(&socket.ip()) || self.binds_all_interfaces && socket.ip().is_loopback();
        address.host().eq_ignore_ascii_case(&self.hostname)
            || dns::lookup(address.host(), 0).is_ok_and(|sockets| sockets.into_iter().any(is_own))
    }

    /// Sets the options that every TCP socket has. Accepted sockets inherit them from their listener.
    pub(crate) fn set_tcp_options(&self, socket: &impl AsFd) -> io::Result<()> {
        let socket = SockRef::from(socket);
        socket.set_tcp_nodelay(true)?;
        if let Some(idle) = self.keepalive {
            let probes = TcpKeepalive::new().with_time(idle).with_interval(Duration::from_secs(5)).with_retries(5);
            socket.set_tcp_keepalive(&probes)?;
        }
        Ok(())
    }

    /// Where to bind a socket of `ip`'s version; `None` if that version is off.
    pub(crate) fn bind_ip(&self, ip: IpAddr) -> Option<IpAddr> {
        let own = self.ips.iter().find(|own| own.is_ipv4() == ip.is_ipv4())?;
        Some(match own {
            _ if !self.binds_all_interfaces => *own,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }
}

impl DaemonAddress {
    pub(crate) fn new(direct_port: &Address, public_port: watch::Receiver<Address>, sock: Option<&str>) -> Self {
        Self { direct: with_sock(direct_port.clone(), sock), public_port, sock: sock.map(String::from) }
    }

    /// The address to advertise, which changes with the brokers that the port is registered at.
    pub(crate) fn public(&self) -> Address {
        let port = self.public_port.borrow().clone();
        with_sock(port, self.sock.as_deref())
    }
}

/// The address of the daemon that goes by `sock` behind a shared port.
fn with_sock(mut port: Address, sock: Option<&str>) -> Address {
    let Some(sock) = sock else { return port };
    if let Some(private) = port.param("PrivAddr").and_then(|text| Address::parse(text).ok()) {
        port = port.with("PrivAddr", private.with("sock", sock).to_string());
    }
    port.with("noUDP", "").with("sock", sock)
}

/// The IP address that a knob means by an address, or by a list of interface names and addresses with a `*` in each.
pub(crate) fn find_interface(patterns: &str) -> Option<IpAddr> {
    let matches = |text: &str| {
        patterns.split([',', ' ']).any(|pattern| match pattern.split_once('*') {
            Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => text == pattern,
        })
    };
    patterns.trim_matches(['[', ']']).parse().ok().or_else(|| {
        let found = interfaces().into_iter().filter(|(name, ip)| matches(name) || matches(&ip.to_string()));
        found.map(|(_, ip)| ip).min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
    })
}
