//! The address under which the pool can reach a port: through a forwarder, a private network or brokers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_host::dns;
use eyrie_host::hash::SipHashMap;
use eyrie_wire::Address;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::Daemon;
use crate::ccb_listener::CcbListener;

/// HTCondor's brokers expect no more than this of a target.
const MIN_HEARTBEAT: Duration = Duration::from_secs(30);

pub(crate) struct ReachabilitySettings {
    brokers: Vec<Address>,
    /// How long a link to a broker may be silent before it is tested.
    pub(crate) heartbeat: Option<Duration>,
    /// The longest pause between two tries to register.
    pub(crate) reconnect: Duration,
    forwarder: Option<IpAddr>,
    private_ip: Option<IpAddr>,
}

impl ReachabilitySettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let heartbeat = config.seconds("CCB_HEARTBEAT_INTERVAL")?;
        let resolve = |host: String| {
            let found = dns::lookup(host.trim_matches(['[', ']']), 0).into_iter().flatten();
            let ip = found.map(|socket| socket.ip()).min_by_key(IpAddr::is_ipv6);
            ip.ok_or_else(|| config.bad("TCP_FORWARDING_HOST", "it is neither an IP address nor a name that resolves"))
        };
        let choose = |pattern: String| {
            crate::network::interface(&pattern)
                .ok_or_else(|| config.bad("PRIVATE_NETWORK_INTERFACE", "no interface of this host matches it"))
        };
        Ok(Self {
            brokers: crate::collectors(config, "CCB_ADDRESS")?,
            heartbeat: (!heartbeat.is_zero()).then(|| heartbeat.max(MIN_HEARTBEAT)),
            reconnect: config.optional("CCB_RECONNECT_TIME")?.unwrap_or(Duration::from_secs(60)),
            forwarder: config.optional("TCP_FORWARDING_HOST")?.map(resolve).transpose()?,
            private_ip: config.optional("PRIVATE_NETWORK_INTERFACE")?.map(choose).transpose()?,
        })
    }

    fn address(&self, direct: &Address, private_network: Option<&str>, contacts: &[&str]) -> Address {
        let at = |ip| Address::of(SocketAddr::new(ip, direct.port()), &[]);
        let mut public = match self.forwarder {
            Some(ip) => at(ip).with("noUDP", "").with("alias", direct.param("alias").unwrap_or(direct.host())),
            None => direct.clone(),
        };
        if !contacts.is_empty() {
            public = public.with("CCBID", contacts.join(" "));
        }
        let Some(name) = private_network else { return public };
        match self.private_ip.map(at).filter(|private| private.host() != public.host()) {
            Some(private) => public.with("PrivAddr", private.to_string()).with("PrivNet", name),
            None if public.is_hidden() => public.with("PrivNet", name),
            None => public,
        }
    }
}

impl Daemon {
    /// Keeps its port registered with the brokers in `CCB_ADDRESS`, and the port's address up to date, until it
    /// stops. Call it on one daemon of each port.
    pub fn stay_reachable(self: &Arc<Self>) {
        // At once, so that the first ads and address files already name a forwarder.
        self.publish(&SipHashMap::default());
        self.spawn(self.clone().keep_registrations());
    }

    async fn keep_registrations(self: Arc<Self>) {
        let mut reconfigured = self.monitor.reconfigurations();
        let (news, mut registered) = mpsc::channel(1);
        let mut tasks = JoinSet::new();
        let mut links = SipHashMap::<Address, AbortHandle>::default();
        let mut contacts = SipHashMap::default();
        loop {
            let brokers = self.other_brokers().await;
            links.extract_if(|broker, _| !brokers.contains(broker)).for_each(|(_, link)| link.abort());
            while tasks.try_join_next().is_some() {}
            for broker in brokers {
                links.entry(broker.clone()).or_insert_with(|| {
                    tasks.spawn(self.scope(CcbListener::new(self.clone(), broker, news.clone()).keep()))
                });
            }
            loop {
                contacts.retain(|broker, _| links.contains_key(broker));
                self.publish(&contacts);
                tokio::select! {
                    _ = reconfigured.changed() => break,
                    Some((broker, contact)) = registered.recv() => contacts.insert(broker, contact),
                };
            }
        }
    }

    /// A broker behind this very port is of no use for reaching it.
    async fn other_brokers(&self) -> Vec<Address> {
        let general = self.general();
        let port = self.entrance.direct().port();
        if general.reach.brokers.is_empty() {
            return Vec::new();
        }
        let others = eyrie_host::spawn_blocking(move || {
            let is_forwarder = |broker: &Address| {
                let sockets = dns::lookup(broker.host(), 0).into_iter().flatten();
                sockets.map(|socket| socket.ip()).any(|ip| Some(ip) == general.reach.forwarder)
            };
            let is_own =
                |broker: &Address| broker.port() == port && (general.network.is_local(broker) || is_forwarder(broker));
            general.reach.brokers.iter().filter(|broker| !is_own(broker)).cloned().collect()
        });
        others.await.unwrap_or_default()
    }

    fn publish(&self, contacts: &SipHashMap<Address, String>) {
        let general = self.general();
        let mut contacts = Vec::from_iter(contacts.values().map(String::as_str));
        contacts.sort_unstable();
        let private_network = general.network.private_name.as_deref();
        self.entrance.publish(general.reach.address(self.entrance.direct(), private_network, &contacts));
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn address(config: &str, contacts: &[&str]) -> String {
        let reach =
            ReachabilitySettings::read(&Config::load(&ConfigSource::text(config), "MASTER", None).unwrap()).unwrap();
        reach.address(&Address::new("10.0.0.1", 9618).with("alias", "cm"), Some("lab"), contacts).to_string()
    }

    #[test]
    fn the_private_network_is_named_only_when_it_offers_a_shorter_way() {
        assert_eq!(address("", &[]), "<10.0.0.1:9618?alias=cm>");
        assert_eq!(address("PRIVATE_NETWORK_INTERFACE = 10.0.0.1", &[]), "<10.0.0.1:9618?alias=cm>");
        assert_eq!(address("", &["a:1#2", "b:1#3"]), "<10.0.0.1:9618?CCBID=a:1#2%20b:1#3&PrivNet=lab&alias=cm>");
    }

    #[test]
    fn a_forwarder_takes_the_place_of_the_host_which_stays_as_the_private_address() {
        let both = address("TCP_FORWARDING_HOST = 192.0.2.1\nPRIVATE_NETWORK_INTERFACE = 10.0.0.1", &[]);
        let both = Address::parse(&both).unwrap();
        assert_eq!((both.sockets(), both.takes_udp()), (vec!["192.0.2.1:9618".parse().unwrap()], false));
        assert_eq!(both.seen_from(Some("lab")).host(), "10.0.0.1");
        assert_eq!(both.seen_from(Some("elsewhere")).host(), "192.0.2.1");
    }
}
