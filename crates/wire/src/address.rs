//! Daemon addresses, which HTCondor calls sinful strings: `<host:port?key=value&key>`.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};

const MAX_LENGTH: usize = 16 * 1024;

/// Where a daemon listens, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    host: String,
    port: u16,
    params: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("not an address of the form host:port or <host:port?key=value>: {0}")]
pub struct BadAddress(&'static str);

impl Address {
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port, params: BTreeMap::new() }
    }

    /// The address of a daemon that listens at all of these sockets, best first.
    pub fn of(first: SocketAddr, others: &[SocketAddr]) -> Self {
        let one = |socket: &SocketAddr| socket.to_string().replace(':', "-");
        let all: Vec<_> = [&first].into_iter().chain(others).map(one).collect();
        Self::new(first.ip().to_string(), first.port()).with("addrs", all.join("+"))
    }

    /// Reads a sinful string, or `host:port?key=value` as config files have it.
    pub fn parse(text: &str) -> Result<Self, BadAddress> {
        Self::parse_with(text, None)
    }

    /// As [`Address::parse`], where the port may be left out.
    pub fn parse_or_port(text: &str, port: u16) -> Result<Self, BadAddress> {
        Self::parse_with(text, Some(port))
    }

    fn parse_with(text: &str, default_port: Option<u16>) -> Result<Self, BadAddress> {
        if text.len() > MAX_LENGTH {
            return Err(BadAddress("it is longer than 16 KiB"));
        }
        let text = match text.trim().strip_prefix('<') {
            Some(inner) => inner.strip_suffix('>').ok_or(BadAddress("the closing > is missing"))?,
            None => text.trim(),
        };
        let (place, query) = text.split_once('?').unwrap_or((text, ""));
        let (host, port) = match place.strip_prefix('[') {
            Some(inner) => inner.split_once(']').ok_or(BadAddress("the closing ] is missing"))?,
            None if place.parse::<IpAddr>().is_ok() => (place, ""),
            None => place.split_at(place.find(':').unwrap_or(place.len())),
        };
        let is_name = !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
        if !is_name && host.parse::<IpAddr>().is_err() {
            return Err(BadAddress("the host is neither a name nor an IP address"));
        }
        let port = match port {
            "" => default_port,
            _ => port.strip_prefix(':').and_then(|digits| digits.parse().ok()),
        };
        let mut address = Self::new(host, port.ok_or(BadAddress("the port is not a number up to 65535"))?);
        for pair in query.split(['&', ';']).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (key, value) = unescape(key).zip(unescape(value)).ok_or(BadAddress("a % escape is broken"))?;
            if !key.is_empty() {
                address.params.insert(key, value);
            }
        }
        Ok(address)
    }

    /// Sets a parameter; an empty value makes a flag, such as `noUDP`.
    pub fn with(mut self, key: &str, value: impl Into<String>) -> Self {
        self.params.insert(key.into(), value.into());
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.params.remove(key);
        self
    }

    /// Whether the daemon is reached through CCB.
    pub fn is_behind_ccb(&self) -> bool {
        self.param("CCBID").is_some_and(|contacts| !contacts.is_empty())
    }

    /// The brokers that lead to the daemon.
    pub fn ccb_contacts(&self) -> Vec<CcbContact> {
        self.param("CCBID").unwrap_or_default().split(' ').filter_map(CcbContact::parse).collect()
    }

    /// What to dial from the private network of this name: within its own, a daemon needs no broker or forwarder.
    pub fn seen_from(&self, private_network: Option<&str>) -> Self {
        if private_network.is_none() || self.param("PrivNet") != private_network {
            return self.clone();
        }
        let private = self.param("PrivAddr").and_then(|text| Self::parse(text).ok());
        let private = private.unwrap_or_else(|| self.clone()).without("CCBID");
        match (private.sock(), self.sock()) {
            (None, Some(sock)) => private.with("sock", sock),
            _ => private,
        }
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn param(&self, key: &str) -> Option<&str> {
        self.params.get(key).map(String::as_str)
    }

    /// The daemon's name behind a shared port.
    pub fn sock(&self) -> Option<&str> {
        self.param("sock")
    }

    pub fn takes_udp(&self) -> bool {
        ["noUDP", "sock", "CCBID"].iter().all(|key| !self.params.contains_key(*key))
    }

    /// Every IP address and port that the address names. Empty if the host is a name, which must be looked up.
    pub fn sockets(&self) -> Vec<SocketAddr> {
        let listed = self.param("addrs").into_iter().flat_map(|all| all.split('+'));
        let mut sockets: Vec<_> = listed.filter_map(|one| one.replace('-', ":").parse().ok()).collect();
        if sockets.is_empty() {
            sockets.extend(self.host.parse().map(|ip| SocketAddr::new(ip, self.port)));
        }
        sockets
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "<{open}{}{close}:{}", self.host, self.port)?;
        for (index, (key, value)) in self.params.iter().enumerate() {
            f.write_char(if index == 0 { '?' } else { '&' })?;
            escape(key, f)?;
            if !value.is_empty() {
                f.write_char('=')?;
                escape(value, f)?;
            }
        }
        f.write_char('>')
    }
}

/// One way to a daemon behind CCB: a broker, and the daemon's CCBID there.
#[derive(Clone, Debug, PartialEq)]
pub struct CcbContact {
    pub broker: Address,
    pub id: u64,
}

impl CcbContact {
    /// Reads `host:port?key=value#number`. A tunnel's contact, which has several numbers, is not one.
    pub fn parse(text: &str) -> Option<Self> {
        let (broker, id) = text.split_once('#')?;
        Some(Self { broker: Address::parse(broker).ok()?, id: id.parse().ok()? })
    }
}

impl fmt::Display for CcbContact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.broker.to_string().trim_matches(['<', '>']), self.id)
    }
}

fn escape(text: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let is_plain = |byte: u8| {
        byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-' | b':' | b'#' | b'[' | b']' | b'+')
    };
    if text.bytes().all(is_plain) {
        return f.write_str(text);
    }
    text.bytes().try_for_each(|byte| match is_plain(byte) {
        true => f.write_char(byte.into()),
        false => write!(f, "%{byte:02x}"),
    })
}

fn unescape(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
