//! The ports that are open, and the file that tells stock daemons about the shared one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use eyrie_classad::Ad;
use eyrie_daemon::{CommandPort, Daemon, InheritedSockets, NetworkSettings, PortRouter, SharedPortForwarder};
use tokio::task::JoinSet;

use super::address_file::AddressFile;
use super::endpoint::{Endpoint, SharedPortSettings};
use super::plan::MasterPlan;

/// Stock's cleaner removes the file unless it is touched this often.
const REFRESH: Duration = Duration::from_secs(300);

pub(super) struct OpenPorts {
    /// Fixed at the start, so that every daemon has the same idea of this host's addresses.
    pub(super) network: NetworkSettings,
    pub(super) shared: Option<SharedPortSettings>,
    cookie: Arc<str>,
    /// By the daemon whose own it is; the shared port has no name.
    open: HashMap<Option<String>, CommandPort>,
    bound: HashMap<Option<String>, InheritedSockets>,
    /// Whether a stock master passed the sockets on, which then cannot be bound again.
    is_inherited: bool,
    publisher: JoinSet<()>,
}

impl OpenPorts {
    /// Binds what the plan needs, which may take root. `inherited` are the sockets of its only daemon.
    pub(super) fn bind(
        plan: &MasterPlan,
        cookie: Arc<str>,
        inherited: Option<InheritedSockets>,
    ) -> anyhow::Result<Self> {
        let network = plan.network.clone();
        let shared = plan.shared.clone();
        let is_inherited = inherited.is_some();
        let (open, bound, publisher) = Default::default();
        let mut ports = Self { network, shared, cookie, open, bound, is_inherited, publisher };
        if let Some(mut sockets) = inherited {
            // Eyrie's master passes none on, and leaves its daemons to listen where their arguments say.
            if let Some(place) = plan.members.first().map(|only| &only.place).filter(|_| sockets.is_empty()) {
                sockets = match place.sock.as_ref().zip(ports.shared.as_ref()) {
                    Some((sock, shared)) => InheritedSockets::behind_shared_port(sock, &shared.socket_folder)
                        .with_context(|| format!("cannot listen behind the shared port as {sock}"))?,
                    None => CommandPort::bind(&ports.network, place.port.unwrap_or(0), true)?,
                };
            }
            ports.bound.insert(None, sockets);
            return Ok(ports);
        }
        if let Some(shared) = &ports.shared {
            let takes_udp = plan.members.iter().any(|member| member.place.sock.as_ref() == Some(&shared.default));
            ports.bound.insert(None, CommandPort::bind(&ports.network, shared.port, takes_udp)?);
        }
        for (name, port) in plan.members.iter().filter_map(|member| Some((&member.name, member.place.port?))) {
            ports.bound.insert(
                Some(name.clone()),
                CommandPort::bind(&ports.network, port, true).with_context(|| format!("for {name}"))?,
            );
        }
        Ok(ports)
    }

    /// The entrances of a daemon, each with its name there. The first gives its address.
    pub(super) fn entrances(
        &mut self,
        name: &str,
        place: &Endpoint,
    ) -> anyhow::Result<Vec<(PortRouter, Option<String>)>> {
        if self.is_inherited {
            let sock = self.bound.get(&None).and_then(InheritedSockets::sock).map(String::from);
            return Ok(vec![(self.entrance(None, 0)?, sock)]);
        }
        let mut entrances = Vec::new();
        if let Some(sock) = &place.sock {
            anyhow::ensure!(self.shared.is_some(), "the shared port opens only when Eyrie starts");
            entrances.push((self.entrance(None, 0)?, Some(sock.clone())));
        }
        if let Some(port) = place.port {
            entrances.push((self.entrance(Some(name.into()), port)?, None));
        }
        Ok(entrances)
    }

    pub(super) fn let_peers_in(&self) {
        self.open.values().for_each(|port| port.entrance().open());
    }

    pub(super) async fn leave(&mut self, name: &str, daemon: &Arc<Daemon>) {
        self.open.values().for_each(|port| port.entrance().detach(daemon));
        if let Some(port) = self.open.remove(&Some(name.into())) {
            port.close().await;
        }
    }

    /// Removes the shared port's file.
    pub(super) async fn close(mut self) {
        self.publisher.shutdown().await;
    }

    fn entrance(&mut self, owner: Option<String>, number: u16) -> anyhow::Result<PortRouter> {
        if let Some(port) = self.open.get(&owner) {
            return Ok(port.entrance().clone());
        }
        let sockets = self.bound.remove(&owner).map_or_else(|| CommandPort::bind(&self.network, number, true), Ok)?;
        let port =
            CommandPort::open(&self.network, sockets, self.shared.as_ref().map(|shared| shared.ad_file.as_path()))?;
        let entrance = port.entrance().clone();
        if let Some(shared) = self.shared.as_ref().filter(|_| owner.is_none() && !self.is_inherited) {
            entrance.share(
                &shared.default,
                SharedPortForwarder { cookie: self.cookie.clone(), folder: shared.socket_folder.clone().into() },
            );
            self.publisher.spawn(publish(&entrance, shared));
        }
        self.open.insert(owner, port);
        Ok(entrance)
    }
}

/// Writes the file at once, for a stock daemon cannot start without it, and then whenever the address changes.
fn publish(entrance: &PortRouter, shared: &SharedPortSettings) -> impl Future<Output = ()> + use<> {
    let mut address = entrance.public();
    let path = shared.ad_file.clone();
    let text = |address: &eyrie_wire::Address| {
        Ad::builder().set("MyAddress", address.clone().with("noUDP", "").to_string()).build().to_string()
    };
    let file = AddressFile::new(path);
    file.write(&text(&address.borrow_and_update()));
    async move {
        while tokio::time::timeout(REFRESH, address.changed()).await.map_or(true, |changed| changed.is_ok()) {
            file.write(&text(&address.borrow_and_update()));
        }
    }
}
