//! The knobs that say how the pool reaches a port: through a forwarding host, a private network or brokers.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_host::dns;
use eyrie_wire::Address;

/// HTCondor's brokers expect heartbeats no more often than this.
const MIN_HEARTBEAT: Duration = Duration::from_secs(30);

pub(crate) struct ReachabilitySettings {
    pub(crate) brokers: Vec<Address>,
    /// How long the connection to a broker may be silent before it is tested.
    pub(crate) heartbeat_interval: Option<Duration>,
    /// The longest pause between two tries to register.
    pub(crate) max_reconnect_delay: Duration,
    /// `TCP_FORWARDING_HOST`, which is advertised in place of this host.
    pub(crate) forwarding_host: Option<IpAddr>,
    private_ip: Option<IpAddr>,
}

impl ReachabilitySettings {
    pub(crate) fn read(config: &Config, brokers: Vec<Address>) -> Result<Self, BadKnob> {
        let heartbeat = config.seconds("CCB_HEARTBEAT_INTERVAL")?;
        let resolve = |host: String| {
            let found = dns::lookup(host.trim_matches(['[', ']']), 0).into_iter().flatten();
            let ip = found.map(|socket| socket.ip()).min_by_key(IpAddr::is_ipv6);
            ip.ok_or_else(|| config.bad("TCP_FORWARDING_HOST", "it is neither an IP address nor a name that resolves"))
        };
        let choose = |pattern: String| {
            crate::network::find_interface(&pattern)
                .ok_or_else(|| config.bad("PRIVATE_NETWORK_INTERFACE", "no interface of this host matches it"))
        };
        Ok(Self {
            brokers,
            heartbeat_interval: (!heartbeat.is_zero()).then(|| heartbeat.max(MIN_HEARTBEAT)),
            max_reconnect_delay: config.optional("CCB_RECONNECT_TIME")?.unwrap_or(Duration::from_secs(60)),
            forwarding_host: config.optional("TCP_FORWARDING_HOST")?.map(resolve).transpose()?,
            private_ip: config.optional("PRIVATE_NETWORK_INTERFACE")?.map(choose).transpose()?,
        })
    }

    /// The address to advertise for the port at `direct`, given the contacts that its brokers have granted.
    pub(crate) fn public_address(&self, direct: &Address, private_network: Option<&str>, contacts: &[&str]) -> Address {
        let at = |ip| Address::of(SocketAddr::new(ip, direct.port()), &[]);
        let mut public = match self.forwarding_host {
            Some(ip) => at(ip).with("noUDP", "").with("alias", direct.param("alias").unwrap_or(direct.host())),
            None => direct.clone(),
        };
        if !contacts.is_empty() {
            public = public.with("CCBID", contacts.join(" "));
        }
        let Some(name) = private_network else { return public };
        match self.private_ip.map(at).filter(|private| private.host() != public.host()) {
            Some(private) => public.with("PrivAddr", private.to_string()).with("PrivNet", name),
            None if public.is_behind_ccb() => public.with("PrivNet", name),
            None => public,
        }
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn address(config: &str, contacts: &[&str]) -> String {
        let config = Config::load(&ConfigSource::text(config), "MASTER", None).unwrap();
        let settings = ReachabilitySettings::read(&config, Vec::new()).unwrap();
        settings.public_address(&Address::new("10.0.0.1", 9618).with("alias", "cm"), Some("lab"), contacts).to_string()
    }

    #[test]
    fn the_private_network_is_named_only_when_it_offers_a_shorter_way() {
        assert_eq!(address("", &[]), "<10.0.0.1:9618?alias=cm>");
        assert_eq!(address("PRIVATE_NETWORK_INTERFACE = 10.0.0.1", &[]), "<10.0.0.1:9618?alias=cm>");
        assert_eq!(address("", &["a:1#2", "b:1#3"]), "<10.0.0.1:9618?CCBID=a:1#2%20b:1#3&PrivNet=lab&alias=cm>");
    }

    #[test]
    fn a_forwarding_host_takes_the_place_of_the_host_which_stays_as_the_private_address() {
        let both = address("TCP_FORWARDING_HOST = 192.0.2.1\nPRIVATE_NETWORK_INTERFACE = 10.0.0.1", &[]);
        let both = Address::parse(&both).unwrap();
        assert_eq!((both.sockets(), both.takes_udp()), (vec!["192.0.2.1:9618".parse().unwrap()], false));
        assert_eq!(both.seen_from(Some("lab")).host(), "10.0.0.1");
        assert_eq!(both.seen_from(Some("elsewhere")).host(), "192.0.2.1");
    }
}
