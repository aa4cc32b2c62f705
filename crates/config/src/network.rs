//! The host's name and interfaces, and the choice of an address among them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::OnceLock;

use dns_lookup::{AddrInfoHints, getaddrinfo};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;

use crate::limits::excerpt;
use crate::syntax::{comma_items, strip_prefix_ignore_case};

pub(crate) struct HostNetwork {
    interfaces: Vec<NetworkInterface>,
    canonical_name: OnceLock<String>,
}

struct NetworkInterface {
    name: String,
    address: IpAddr,
    up: bool,
}

/// The value of `ENABLE_IPV4` or `ENABLE_IPV6`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProtocolSetting {
    On,
    Off,
    Auto,
}

#[derive(Debug, PartialEq)]
pub(crate) struct ChosenAddresses {
    pub(crate) v4: Option<IpAddr>,
    pub(crate) v6: Option<IpAddr>,
    /// Whichever of the two reaches further.
    pub(crate) best: IpAddr,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "NETWORK_INTERFACE = {patterns} matches no address that ENABLE_IPV4 and ENABLE_IPV6 allow; this host has {}",
    .interfaces.join(", ")
)]
pub(crate) struct NoAddress {
    patterns: String,
    interfaces: Vec<String>,
}

/// From how far away an address can be reached, in stock's order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AddressScope {
    LinkV6,
    Loopback,
    LinkV4,
    Private,
    Public,
}

impl HostNetwork {
    pub(crate) fn detect() -> Self {
        let interfaces = getifaddrs().into_iter().flatten().filter_map(NetworkInterface::new).collect();
        Self { interfaces, canonical_name: OnceLock::new() }
    }

    pub(crate) fn loopback() -> Self {
        let interface = NetworkInterface { name: "lo".to_owned(), address: Ipv4Addr::LOCALHOST.into(), up: true };
        Self { interfaces: vec![interface], canonical_name: "localhost".to_owned().into() }
    }

    /// The resolver's name for this host, or else the kernel's. The first call may wait for DNS.
    pub(crate) fn canonical_name(&self) -> &str {
        self.canonical_name.get_or_init(|| {
            let name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
            let hints = AddrInfoHints { flags: nix::libc::AI_CANONNAME, ..AddrInfoHints::default() };
            let answers = getaddrinfo(Some(&name), None, Some(hints)).into_iter().flatten().flatten();
            answers.take(1).find_map(|answer| answer.canonname).unwrap_or(name)
        })
    }

    /// `patterns` is `NETWORK_INTERFACE`: one address, which is taken on trust, or interface names and addresses
    /// with wildcards.
    pub(crate) fn choose(
        &self,
        patterns: &str,
        v4: ProtocolSetting,
        v6: ProtocolSetting,
    ) -> Result<ChosenAddresses, NoAddress> {
        if let Ok(address) = patterns.trim_matches(['[', ']']).parse::<IpAddr>() {
            let v4 = address.is_ipv4().then_some(address);
            let v6 = address.is_ipv6().then_some(address);
            return Ok(ChosenAddresses { v4, v6, best: address });
        }
        let protocol = |address: IpAddr| if address.is_ipv4() { v4 } else { v6 };
        let mut candidates: Vec<_> = self.interfaces.iter().filter(|interface| interface.matches(patterns)).collect();
        candidates.retain(|interface| protocol(interface.address) != ProtocolSetting::Off);
        candidates.sort_by_key(|interface| std::cmp::Reverse((interface.up, reach(interface.address))));

        let first = |family: fn(&IpAddr) -> bool| candidates.iter().map(|interface| interface.address).find(family);
        let firsts = [first(IpAddr::is_ipv4), first(IpAddr::is_ipv6)];
        // `auto` drops a protocol that cannot leave the host or link, if the other one can.
        let routable = |address: IpAddr| reach(address) >= AddressScope::Private;
        let any_routable = firsts.into_iter().flatten().any(routable);
        let keep = |&address: &IpAddr| routable(address) || !any_routable || protocol(address) == ProtocolSetting::On;
        let [v4, v6] = firsts.map(|address| address.filter(keep));

        let best = candidates.iter().map(|interface| interface.address).find(|&best| [v4, v6].contains(&Some(best)));
        best.map(|best| ChosenAddresses { v4, v6, best }).ok_or_else(|| {
            let interfaces =
                self.interfaces.iter().map(|interface| format!("{} {}", interface.name, interface.address));
            NoAddress { patterns: excerpt(patterns), interfaces: interfaces.collect() }
        })
    }
}

impl ChosenAddresses {
    /// The name that `NO_DNS` makes from an address, such as `10-0-0-1.example.org`.
    pub(crate) fn as_host_name(&self, domain: &str) -> Option<String> {
        let label = self.best.to_string().replace(['.', ':'], "-");
        let lead = if label.starts_with('-') { "0" } else { "" };
        (!domain.is_empty()).then(|| format!("{lead}{label}.{domain}"))
    }
}

impl NetworkInterface {
    fn new(found: InterfaceAddress) -> Option<Self> {
        let socket = found.address?;
        let v4 = socket.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip()));
        let address = v4.or_else(|| Some(socket.as_sockaddr_in6()?.ip().into()))?;
        Some(Self { name: found.interface_name, address, up: found.flags.contains(InterfaceFlags::IFF_UP) })
    }

    fn matches(&self, patterns: &str) -> bool {
        let address = self.address.to_string();
        comma_items(patterns).any(|pattern| glob(pattern, &self.name) || glob(pattern, &address))
    }
}

/// One `*` anywhere, and perhaps another at the end. Case is ignored.
fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern.eq_ignore_ascii_case(text) };
    strip_prefix_ignore_case(text, head).is_some_and(|rest| {
        let rest = rest.to_ascii_lowercase();
        let tail = tail.to_ascii_lowercase();
        tail.strip_suffix('*').map_or_else(|| rest.ends_with(&tail), |middle| rest.contains(middle))
    })
}

fn reach(address: IpAddr) -> AddressScope {
    match address {
        _ if address.is_loopback() => AddressScope::Loopback,
        IpAddr::V4(v4) if v4.is_link_local() => AddressScope::LinkV4,
        IpAddr::V6(v6) if v6.is_unicast_link_local() => AddressScope::LinkV6,
        IpAddr::V4(v4) if v4.is_private() => AddressScope::Private,
        IpAddr::V6(v6) if v6.is_unique_local() => AddressScope::Private,
        _ => AddressScope::Public,
    }
}

#[cfg(test)]
mod tests {
    use super::ProtocolSetting::{Auto, Off, On};
    use super::*;

    fn chosen(patterns: &str, v4: ProtocolSetting, v6: ProtocolSetting) -> Result<String, NoAddress> {
        let interfaces = [
            ("lo", "127.0.0.1", true),
            ("old0", "198.51.100.1", false),
            ("eth0", "10.0.0.5", true),
            ("eth1", "203.0.113.7", true),
            ("eth2", "203.0.113.8", true),
            ("lo", "::1", true),
            ("eth0", "fe80::5", true),
            ("eth1", "2001:db8::7", true),
        ]
        .map(|(name, address, up)| NetworkInterface {
            name: name.to_owned(),
            address: address.parse().unwrap(),
            up,
        });
        let network = HostNetwork { interfaces: interfaces.into(), canonical_name: OnceLock::new() };
        let ChosenAddresses { v4, v6, .. } = network.choose(patterns, v4, v6)?;
        Ok([v4, v6].into_iter().flatten().map(|address| address.to_string()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_first_of_the_widest_reaching_addresses_that_match_wins() {
        for (patterns, expected) in [
            ("*", "203.0.113.7 2001:db8::7"),
            ("LO", "127.0.0.1 ::1"),
            ("127.*, 10.*", "10.0.0.5"),
            ("*.8", "203.0.113.8"),
            ("*db8*", "2001:db8::7"),
            ("192.0.2.9", "192.0.2.9"),
        ] {
            assert_eq!(chosen(patterns, Auto, Auto).unwrap(), expected, "{patterns}");
        }
    }

    #[test]
    fn a_link_local_protocol_is_used_only_on_request() {
        assert_eq!(chosen("eth0", Auto, Auto).unwrap(), "10.0.0.5");
        assert_eq!(chosen("eth0", Auto, On).unwrap(), "10.0.0.5 fe80::5");
    }

    #[test]
    fn no_match_lists_the_interfaces() {
        assert!(chosen("eth2", Off, Auto).unwrap_err().to_string().contains("eth0 10.0.0.5"));
    }
}
