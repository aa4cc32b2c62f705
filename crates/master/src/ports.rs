//! The ports that this process listens on, and the file that tells child daemons about the shared one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use eyrie_classad::Ad;
use eyrie_daemon::{CommandPort, Daemon, InheritedSockets, NetworkSettings, PortRouter, SharedPortForwarder};
use eyrie_wire::Address;
use tokio::task::JoinSet;

use crate::address_file::AddressFile;
use crate::endpoint::{Endpoint, SharedPortSettings};
use crate::plan::MasterPlan;

/// `condor_preen` removes the shared port's file unless it is written this often.
const AD_FILE_REFRESH_INTERVAL: Duration = Duration::from_secs(300);

pub(crate) struct OpenPorts {
    /// These two are fixed at the start, so that every daemon has the same idea of this host's addresses.
    network: NetworkSettings,
    shared_port: Option<SharedPortSettings>,
    shared_port_cookie: Arc<str>,
    /// Sockets that were bound while the process was still root, and that no daemon has started on yet.
    bound: HashMap<PortOwner, InheritedSockets>,
    open: HashMap<PortOwner, CommandPort>,
    /// Whether this process is a master's child, whose one daemon keeps the sockets that it started with.
    is_child: bool,
    ad_file_writer: JoinSet<()>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum PortOwner {
    /// The shared port, or the only port of a child.
    Process,
    /// The daemon with this name in `DAEMON_LIST`.
    Daemon(String),
}

/// A port on which a daemon takes connections.
pub(crate) struct DaemonPort {
    pub(crate) router: PortRouter,
    /// The daemon's name there, if it is a shared port or behind one.
    pub(crate) sock: Option<String>,
}

impl OpenPorts {
    /// Binds what the plan needs, which may take root. `inherited` are the sockets that a child got from its master.
    pub(crate) fn bind(
        plan: &MasterPlan,
        shared_port_cookie: Arc<str>,
        inherited: Option<InheritedSockets>,
    ) -> anyhow::Result<Self> {
        let is_child = inherited.is_some();
        let bound = match inherited {
            Some(sockets) => HashMap::from([(PortOwner::Process, bind_for_child(plan, sockets)?)]),
            None => bind_for_master(plan)?,
        };
        Ok(Self {
            network: plan.network.clone(),
            shared_port: plan.shared_port.clone(),
            shared_port_cookie,
            bound,
            open: HashMap::new(),
            is_child,
            ad_file_writer: JoinSet::new(),
        })
    }

    /// Whether the plan asks for the addresses and the shared port that the process has.
    pub(crate) fn suit(&self, plan: &MasterPlan) -> bool {
        plan.network == self.network && plan.shared_port == self.shared_port
    }

    /// Opens the ports of a daemon that is starting. The first gives its address.
    pub(crate) fn open_for(&mut self, name: &str, endpoint: &Endpoint) -> anyhow::Result<Vec<DaemonPort>> {
        if self.is_child {
            let sock = self.bound.get(&PortOwner::Process).and_then(InheritedSockets::sock).map(String::from);
            return Ok(vec![DaemonPort { router: self.router(PortOwner::Process, 0)?, sock }]);
        }
        let mut ports = Vec::new();
        if endpoint.sock.is_some() {
            ensure!(self.shared_port.is_some(), "the shared port opens only when Eyrie starts");
            ports.push(DaemonPort { router: self.router(PortOwner::Process, 0)?, sock: endpoint.sock.clone() });
        }
        if let Some(number) = endpoint.port {
            ports.push(DaemonPort { router: self.router(PortOwner::Daemon(name.into()), number)?, sock: None });
        }
        Ok(ports)
    }

    /// Opens the shared port for the children, even if every daemon of this process has a port of its own.
    pub(crate) fn open_shared_port(&mut self) -> anyhow::Result<()> {
        if self.shared_port.is_some() {
            self.router(PortOwner::Process, 0)?;
        }
        Ok(())
    }

    pub(crate) fn has_shared_port(&self) -> bool {
        self.shared_port.is_some() && self.open.contains_key(&PortOwner::Process)
    }

    /// Accepts the connections that have been waiting for the daemons to start.
    pub(crate) fn let_peers_in(&self) {
        for port in self.open.values() {
            port.router().open();
        }
    }

    /// Takes a daemon off the shared port, and closes its own.
    pub(crate) async fn close_for(&mut self, name: &str, daemon: &Arc<Daemon>) {
        for port in self.open.values() {
            daemon.detach_from(port.router());
        }
        if let Some(port) = self.open.remove(&PortOwner::Daemon(name.into())) {
            port.close().await;
        }
    }

    /// Closes every port, and removes the shared port's file.
    pub(crate) async fn close(mut self) {
        self.ad_file_writer.shutdown().await;
    }

    /// The router of the owner's port, which is opened, and bound at `number`, if it has not been yet.
    fn router(&mut self, owner: PortOwner, number: u16) -> anyhow::Result<PortRouter> {
        if let Some(port) = self.open.get(&owner) {
            return Ok(port.router().clone());
        }
        let sockets = match self.bound.remove(&owner) {
            Some(sockets) => sockets,
            None => CommandPort::bind(&self.network, number, true)?,
        };
        let ad_file = self.shared_port.as_ref().map(|shared| shared.ad_file.as_path());
        let port = CommandPort::open(&self.network, sockets, ad_file)?;
        let router = port.router().clone();
        if let Some(shared) = &self.shared_port
            && owner == PortOwner::Process
            && !self.is_child
        {
            let cookie = self.shared_port_cookie.clone();
            router.share(
                &shared.default_sock,
                SharedPortForwarder { cookie, folder: shared.socket_folder.clone().into() },
            );
            self.ad_file_writer.spawn(keep_ad_file(&router, AddressFile::new(shared.ad_file.clone())));
        }
        self.open.insert(owner, port);
        Ok(router)
    }
}

fn bind_for_master(plan: &MasterPlan) -> anyhow::Result<HashMap<PortOwner, InheritedSockets>> {
    let mut bound = HashMap::new();
    if let Some(shared) = &plan.shared_port {
        let takes_udp = plan.in_process.iter().any(|spec| spec.endpoint.sock.as_ref() == Some(&shared.default_sock));
        bound.insert(PortOwner::Process, CommandPort::bind(&plan.network, shared.port, takes_udp)?);
    }
    for spec in &plan.in_process {
        if let Some(number) = spec.endpoint.port {
            let sockets =
                CommandPort::bind(&plan.network, number, true).with_context(|| format!("for {}", spec.name))?;
            bound.insert(PortOwner::Daemon(spec.name.clone()), sockets);
        }
    }
    Ok(bound)
}

/// HTCondor's master passes sockets on. Eyrie's passes none, and leaves its children to listen where their flags say.
fn bind_for_child(plan: &MasterPlan, inherited: InheritedSockets) -> anyhow::Result<InheritedSockets> {
    let Some(only) = plan.in_process.first() else { return Ok(inherited) };
    match (&only.endpoint.sock, &plan.shared_port) {
        _ if !inherited.is_empty() => Ok(inherited),
        (Some(sock), Some(shared)) => InheritedSockets::behind_shared_port(sock, &shared.socket_folder)
            .with_context(|| format!("cannot listen behind the shared port as {sock}")),
        _ => Ok(CommandPort::bind(&plan.network, only.endpoint.port.unwrap_or(0), true)?),
    }
}

/// Writes `SHARED_PORT_DAEMON_AD_FILE` at once, since no child can start without it. The future keeps it up to date.
fn keep_ad_file(router: &PortRouter, file: AddressFile) -> impl Future<Output = ()> + use<> {
    let ad_text = |address: &Address| {
        Ad::builder().set("MyAddress", address.clone().with("noUDP", "").to_string()).build().to_string()
    };
    let mut address = router.public();
    file.write(&ad_text(&address.borrow_and_update()));
    async move {
        loop {
            tokio::select! {
                Ok(()) = address.changed() => {}
                () = tokio::time::sleep(AD_FILE_REFRESH_INTERVAL) => {}
            }
            file.write(&ad_text(&address.borrow_and_update()));
        }
    }
}
