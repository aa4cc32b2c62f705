//! Where each daemon listens: on a port of its own, under a name on the shared port, or both.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{NetworkSettings, collectors};
use eyrie_wire::Address;

use crate::daemon_list::{COLLECTOR, DaemonListEntry, flag_value};

const DEFAULT_COLLECTOR_PORT: u16 = 9618;
const DEFAULT_COLLECTOR_SOCK: &str = "collector";

/// Where one daemon listens.
#[derive(Clone, PartialEq)]
pub(crate) struct Endpoint {
    /// A port of its own; 0 stands for any that is free.
    pub(crate) port: Option<u16>,
    /// Its name on the shared port, which is the `sock` of its address.
    pub(crate) sock: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct SharedPortSettings {
    /// 0 stands for any that is free.
    pub(crate) port: u16,
    /// The `sock` of the daemon that gets datagrams, and the connections that name nobody.
    pub(crate) default_sock: String,
    /// The file in which child daemons read the port's address.
    pub(crate) ad_file: PathBuf,
    pub(crate) socket_folder: PathBuf,
}

/// The settings from which the endpoints of all this host's daemons follow.
pub(crate) struct HostEndpoints {
    pub(crate) network: NetworkSettings,
    pub(crate) shared_port: Option<SharedPortSettings>,
    main_collector: Option<Endpoint>,
    /// Whether each host name that was asked about is this host's, since finding out may wait for DNS.
    local_names: RefCell<HashMap<String, bool>>,
}

impl HostEndpoints {
    pub(crate) fn read(master: &Config, entries: &[DaemonListEntry]) -> Result<Self, BadKnob> {
        let network = NetworkSettings::read(master)?;
        let mut host = Self { network, shared_port: None, main_collector: None, local_names: RefCell::default() };
        let uses_shared_port = master.boolean("USE_SHARED_PORT")?;
        let mut shared_port = master.optional("SHARED_PORT_PORT")?.unwrap_or(0);
        let mut default_sock = master.get("SHARED_PORT_DEFAULT_ID")?;

        if let Some(collector) = entries.iter().find(|entry| entry.name == COLLECTOR) {
            // The entry of COLLECTOR_HOST that names this host decides, unless COLLECTOR_ARGS does.
            let listed = host.first_local(master, "COLLECTOR_HOST")?;
            let listed_port = listed.as_ref().map(Address::port);
            let given = Endpoint::from_arguments(collector, master)?;
            if uses_shared_port && given.port.is_none() && master.boolean("COLLECTOR_USES_SHARED_PORT")? {
                let listed_sock = listed.as_ref().and_then(Address::sock).map(String::from);
                let sock = given.sock.or(listed_sock).or(default_sock.clone()).unwrap_or(DEFAULT_COLLECTOR_SOCK.into());
                shared_port = listed_port.unwrap_or(shared_port);
                default_sock.get_or_insert(sock.clone());
                host.main_collector = Some(Endpoint { port: None, sock: Some(sock) });
            } else {
                let port = given.port.or(listed_port).or(master.optional("COLLECTOR_PORT")?);
                // By default the shared port is the collector's, which the collector has now taken for itself.
                if port == Some(shared_port) {
                    shared_port = 0;
                }
                let sock = if uses_shared_port { given.sock } else { None };
                host.main_collector = Some(Endpoint { port: port.or(Some(DEFAULT_COLLECTOR_PORT)), sock });
            }
        }
        if uses_shared_port {
            let socket_folder = master.get("DAEMON_SOCKET_DIR")?.filter(|folder| folder != "auto").map(PathBuf::from);
            host.shared_port = Some(SharedPortSettings {
                port: shared_port,
                default_sock: default_sock.unwrap_or(DEFAULT_COLLECTOR_SOCK.into()),
                ad_file: master.path("SHARED_PORT_DAEMON_AD_FILE")?,
                socket_folder: socket_folder.unwrap_or(master.path("LOCK")?.join("daemon_sock")),
            });
        }
        Ok(host)
    }

    /// `config` is the daemon's own, which may keep it off the shared port.
    pub(crate) fn endpoint_of(&self, entry: &DaemonListEntry, config: &Config) -> Result<Endpoint, BadKnob> {
        if let Some(endpoint) = &self.main_collector
            && entry.name == COLLECTOR
        {
            return Ok(endpoint.clone());
        }
        let Endpoint { mut port, mut sock } = Endpoint::from_arguments(entry, config)?;
        // As in HTCondor, a view server listens where the other collectors are told to find it.
        let is_view_server = entry.subsystem == Some(COLLECTOR) && entry.name.contains("VIEW");
        if is_view_server
            && port.is_none()
            && let Some(address) = self.first_local(config, "CONDOR_VIEW_HOST")?
            && !self.main_collector.as_ref().is_some_and(|main| self.leads_to(&address, main))
        {
            match address.sock() {
                Some(listed_sock) => sock = sock.or(Some(listed_sock.into())),
                None => port = Some(address.port()),
            }
        }
        if self.shared_port.is_none() || !config.boolean("USE_SHARED_PORT")? {
            return Ok(Endpoint { port: port.or(Some(0)), sock: None });
        }
        if port.is_none() && sock.is_none() {
            sock = Some(entry.local_name().unwrap_or(&entry.name).to_lowercase());
        }
        Ok(Endpoint { port, sock })
    }

    /// Whether a peer that dials the address reaches the daemon at this endpoint.
    pub(crate) fn leads_to(&self, address: &Address, endpoint: &Endpoint) -> bool {
        let is_by_shared_port = self.shared_port.as_ref().is_some_and(|shared| {
            let sock = address.sock().unwrap_or(&shared.default_sock);
            shared.port == address.port() && endpoint.sock.as_deref() == Some(sock)
        });
        (is_by_shared_port || endpoint.port == Some(address.port())) && self.is_local(address)
    }

    /// The first collector in a knob's list that is on this host.
    fn first_local(&self, config: &Config, knob: &str) -> Result<Option<Address>, BadKnob> {
        Ok(collectors(config, knob)?.into_iter().find(|address| self.is_local(address)))
    }

    fn is_local(&self, address: &Address) -> bool {
        *self.local_names.borrow_mut().entry(address.host().into()).or_insert_with(|| self.network.is_local(address))
    }
}

impl Endpoint {
    /// Whether two daemons with these endpoints would get each other's connections.
    pub(crate) fn clashes_with(&self, other: &Self) -> bool {
        let has_same_port = self.port.is_some_and(|port| port != 0) && self.port == other.port;
        let has_same_sock = self.sock.is_some() && self.sock == other.sock;
        has_same_port || has_same_sock
    }

    /// What the daemon's `-p` and `-sock` say.
    fn from_arguments(entry: &DaemonListEntry, config: &Config) -> Result<Self, BadKnob> {
        let port = flag_value(&entry.arguments, &["-p", "-port"]).map(str::parse).transpose();
        let port = port.map_err(|_| config.bad(&format!("{}_ARGS", entry.name), "-p needs a port number"))?;
        Ok(Self { port, sock: flag_value(&entry.arguments, &["-sock"]).map(String::from) })
    }
}
