//! Where each daemon listens.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{NetworkSettings, collectors};
use eyrie_wire::Address;

use super::daemon_list::{COLLECTOR, DaemonListEntry};

/// A daemon has a port of its own, a name on the shared port, or both.
#[derive(Clone, PartialEq)]
pub(super) struct Endpoint {
    /// 0 for any.
    pub(super) port: Option<u16>,
    pub(super) sock: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct SharedPortSettings {
    /// 0 for any.
    pub(super) port: u16,
    /// The `sock` of the daemon that gets datagrams, and the connections that name nobody.
    pub(super) default: String,
    /// Where stock daemons read its address.
    pub(super) ad_file: PathBuf,
    pub(super) socket_folder: PathBuf,
}

/// What is the same for all the daemons of this host.
pub(super) struct HostEndpoints {
    pub(super) network: NetworkSettings,
    pub(super) shared: Option<SharedPortSettings>,
    /// The main collector's.
    collector: Option<Endpoint>,
    /// Whether each name that was asked about is this host's.
    names: RefCell<HashMap<String, bool>>,
}

impl HostEndpoints {
    pub(super) fn read(master: &Config, collector: Option<&DaemonListEntry>) -> Result<Self, BadKnob> {
        let mut host =
            Self { network: NetworkSettings::read(master)?, shared: None, collector: None, names: RefCell::default() };
        let is_shared = master.boolean("USE_SHARED_PORT")?;
        let mut port = master.optional("SHARED_PORT_PORT")?.unwrap_or(0);
        let mut default = master.get("SHARED_PORT_DEFAULT_ID")?;
        if let Some(entry) = collector {
            // The entry of COLLECTOR_HOST that names this host decides, unless COLLECTOR_ARGS does.
            let listed = collectors(master, "COLLECTOR_HOST")?.into_iter().find(|address| host.is_local(address));
            let given = Endpoint::given(entry, master)?;
            host.collector =
                Some(if is_shared && given.port.is_none() && master.boolean("COLLECTOR_USES_SHARED_PORT")? {
                    let sock = given.sock.or(listed.as_ref().and_then(Address::sock).map(String::from));
                    let sock = sock.or(default.clone()).unwrap_or("collector".into());
                    (port, default) = (listed.map_or(port, |address| address.port()), default.or(Some(sock.clone())));
                    Endpoint { port: None, sock: Some(sock) }
                } else {
                    let own =
                        given.port.or(listed.map(|address| address.port())).or(master.optional("COLLECTOR_PORT")?);
                    // By default the shared port is the collector's, which the collector has now taken for itself.
                    port = if own == Some(port) { 0 } else { port };
                    Endpoint { port: own.or(Some(9618)), sock: given.sock.filter(|_| is_shared) }
                });
        }
        if is_shared {
            let folder = master.get("DAEMON_SOCKET_DIR")?.filter(|folder| folder != "auto").map(PathBuf::from);
            host.shared = Some(SharedPortSettings {
                port,
                default: default.unwrap_or("collector".into()),
                ad_file: master.path("SHARED_PORT_DAEMON_AD_FILE")?,
                socket_folder: folder.unwrap_or(master.path("LOCK")?.join("daemon_sock")),
            });
        }
        Ok(host)
    }

    /// `config` is the daemon's own, which may keep it off the shared port.
    pub(super) fn place(&self, entry: &DaemonListEntry, config: &Config) -> Result<Endpoint, BadKnob> {
        if let Some(place) = self.collector.as_ref().filter(|_| entry.name == COLLECTOR) {
            return Ok(place.clone());
        }
        let mut place = Endpoint::given(entry, config)?;
        if place.port.is_none() && entry.subsystem == Some(COLLECTOR) && entry.name.contains("VIEW") {
            // As in stock, a view server listens where the other collectors are told to find it.
            let listed = collectors(config, "CONDOR_VIEW_HOST")?.into_iter().find(|address| self.is_local(address));
            if let Some(address) =
                listed.filter(|address| !self.collector.iter().any(|main| self.leads_to(address, main)))
            {
                place.port = Some(address.port()).filter(|_| address.sock().is_none());
                place.sock = place.sock.or(address.sock().map(String::from));
            }
        }
        let is_shared = self.shared.is_some() && config.boolean("USE_SHARED_PORT")?;
        let by_name = place.port.is_none().then(|| entry.local_name().unwrap_or(&entry.name).to_lowercase());
        let sock = place.sock.or(by_name).filter(|_| is_shared);
        Ok(Endpoint { port: place.port.or(sock.is_none().then_some(0)), sock })
    }

    pub(super) fn leads_to(&self, address: &Address, place: &Endpoint) -> bool {
        let shared = self.shared.as_ref().filter(|shared| shared.port == address.port());
        let by_name =
            shared.is_some_and(|shared| place.sock.as_deref() == Some(address.sock().unwrap_or(&shared.default)));
        (by_name || place.port == Some(address.port())) && self.is_local(address)
    }

    fn is_local(&self, address: &Address) -> bool {
        *self.names.borrow_mut().entry(address.host().into()).or_insert_with(|| self.network.is_local(address))
    }
}

impl Endpoint {
    /// What its `-p` and `-sock` say.
    fn given(entry: &DaemonListEntry, config: &Config) -> Result<Self, BadKnob> {
        let port = entry.option(&["-p", "-port"]).map(str::parse).transpose();
        let port = port.map_err(|_| config.bad(&format!("{}_ARGS", entry.name), "-p needs a port number"))?;
        Ok(Self { port, sock: entry.option(&["-sock"]).map(String::from) })
    }
}
