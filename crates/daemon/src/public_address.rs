//! Keeps a port registered with the brokers in `CCB_ADDRESS`, and its public address in step with what they grant.

use std::sync::Arc;

use eyrie_host::dns;
use eyrie_host::hash::SipHashMap;
use eyrie_wire::Address;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::ccb_listener::{CcbGrant, CcbListener};
use crate::dispatcher::CommandDispatcher;
use crate::port_router::PortRouter;
use crate::settings::CommonSettings;

pub(crate) struct PublicAddressKeeper {
    /// The daemon whose credentials and log the registrations use.
    daemon: Arc<CommandDispatcher>,
    port: PortRouter,
    settings: watch::Receiver<Arc<CommonSettings>>,
    tasks: JoinSet<()>,
    /// By broker.
    listeners: SipHashMap<Address, AbortHandle>,
    /// What each broker has granted.
    contacts: SipHashMap<Address, String>,
}

impl PublicAddressKeeper {
    /// It sets the port's address at once, so that the first ads and address files already name a forwarding host.
    pub(crate) fn new(
        daemon: Arc<CommandDispatcher>,
        port: PortRouter,
        settings: watch::Receiver<Arc<CommonSettings>>,
    ) -> Self {
        let keeper = Self {
            daemon,
            port,
            settings,
            tasks: JoinSet::new(),
            listeners: SipHashMap::default(),
            contacts: SipHashMap::default(),
        };
        keeper.publish();
        keeper
    }

    pub(crate) async fn run(mut self) {
        let (grants_tx, mut grants_rx) = mpsc::channel(1);
        loop {
            let settings = self.settings.borrow_and_update().clone();
            let brokers = other_brokers(settings, self.port.direct().port()).await;
            self.listen_at(brokers, &grants_tx);
            loop {
                self.contacts.retain(|broker, _| self.listeners.contains_key(broker));
                self.publish();
                tokio::select! {
                    Ok(()) = self.settings.changed() => break,
                    Some(CcbGrant { broker, contact }) = grants_rx.recv() => self.contacts.insert(broker, contact),
                };
            }
        }
    }

    /// Starts a listener for each broker that has none, and ends those of the brokers that are no longer listed.
    fn listen_at(&mut self, brokers: Vec<Address>, grants: &mpsc::Sender<CcbGrant>) {
        for (_, listener) in self.listeners.extract_if(|broker, _| !brokers.contains(broker)) {
            listener.abort();
        }
        while self.tasks.try_join_next().is_some() {}
        for broker in brokers {
            self.listeners.entry(broker.clone()).or_insert_with(|| {
                let listener = CcbListener::new(
                    self.daemon.clone(),
                    self.port.clone(),
                    self.settings.clone(),
                    broker,
                    grants.clone(),
                );
                self.tasks.spawn(self.daemon.scope(listener.run()))
            });
        }
    }

    fn publish(&self) {
        let settings = self.settings.borrow().clone();
        let mut contacts = Vec::from_iter(self.contacts.values().map(String::as_str));
        contacts.sort_unstable();
        let private_network = settings.network.private_name.as_deref();
        self.port.set_public(settings.reachability.public_address(self.port.direct(), private_network, &contacts));
    }
}

/// The brokers that are not behind this very port. Such a broker would be of no use for reaching it.
async fn other_brokers(settings: Arc<CommonSettings>, own_port: u16) -> Vec<Address> {
    if settings.reachability.brokers.is_empty() {
        return Vec::new();
    }
    let others = eyrie_host::spawn_blocking(move || {
        let reachability = &settings.reachability;
        let is_forwarding_host = |broker: &Address| {
            let mut sockets = dns::lookup(broker.host(), 0).into_iter().flatten();
            sockets.any(|socket| Some(socket.ip()) == reachability.forwarding_host)
        };
        let is_own = |broker: &Address| {
            // Port 0 stands for the collector of this host.
            [0, own_port].contains(&broker.port()) && (settings.network.is_local(broker) || is_forwarding_host(broker))
        };
        reachability.brokers.iter().filter(|broker| !is_own(broker)).cloned().collect()
    });
    others.await.unwrap_or_default()
}
