//! From the config to what should be running. All of it is checked before any of it takes effect.

use std::collections::BTreeSet;
use std::path::PathBuf;

use eyrie_config::{BadKnob, Config, Source};
use eyrie_daemon::{Network, collectors};
use eyrie_wire::Address;

use super::master;

pub(super) const MASTER: &str = "MASTER";
const COLLECTOR: &str = "COLLECTOR";
const NEGOTIATOR: &str = "NEGOTIATOR";

pub(super) struct Plan {
    /// The collector comes first, so that it hears the others.
    pub(super) members: Vec<Member>,
    /// Folders that must exist.
    pub(super) folders: Vec<PathBuf>,
    pub(super) verbose: bool,
    pub(super) warnings: Vec<String>,
}

/// One entry of `DAEMON_LIST`.
pub(super) struct Member {
    pub(super) name: String,
    pub(super) place: Place,
    pub(super) address_file: Option<PathBuf>,
    /// Whether `COLLECTOR_HOST` lists the collector of this process.
    pub(super) reports_here: bool,
    pub(super) daemon: eyrie_daemon::Settings,
    pub(super) role: Role,
}

#[expect(clippy::large_enum_variant, reason = "there is one for each daemon, and only until it starts")]
pub(super) enum Role {
    Master(master::Settings),
    Collector(eyrie_collector::Settings),
    Negotiator(eyrie_negotiator::Settings),
}

/// Where a daemon listens.
#[derive(Clone, PartialEq)]
pub(super) struct Place {
    pub(super) network: Network,
    /// 0 for any.
    pub(super) port: u16,
    /// Its name on the shared port; `None` if the port is its own.
    pub(super) sock: Option<String>,
    /// Whether it gets the port's datagrams, and the connections that name nobody.
    pub(super) is_default: bool,
}

impl Plan {
    /// It may wait for DNS, and for commands that the config includes.
    pub(super) fn read(source: &Source) -> anyhow::Result<Self> {
        let mut configs = vec![Config::load(source, MASTER, None)?];
        let mut warnings = configs[0].warnings().to_vec();
        let listed: BTreeSet<_> = configs[0].list("DAEMON_LIST")?.iter().map(|name| name.to_uppercase()).collect();
        for name in &listed {
            match name.as_str() {
                MASTER | "SHARED_PORT" => {}
                COLLECTOR | NEGOTIATOR => configs.push(Config::load(source, name, None)?),
                _ => warnings.push(format!("DAEMON_LIST has {name}, which Eyrie cannot run; start it on another host")),
            }
        }
        let (master, collector) = (&configs[0], configs.iter().find(|config| config.subsystem() == COLLECTOR));
        let collector = collector.map(|config| collector_place(master, config)).transpose()?;
        let shared_port = match &collector {
            Some(place) if place.sock.is_some() => place.port,
            // By default that is the collector's port, which the collector may have taken for itself.
            _ => master
                .optional("SHARED_PORT_PORT")?
                .filter(|&port| collector.iter().all(|its| its.port != port))
                .unwrap_or(0),
        };

        let mut members = Vec::new();
        for config in configs[1..].iter().chain([master]) {
            let name = config.subsystem();
            let place = match &collector {
                Some(place) if name == COLLECTOR => place.clone(),
                _ => other_place(master, config, shared_port)?,
            };
            let is_ours = |address: &Address| collector.as_ref().is_some_and(|place| place.is_at(address));
            let daemon = eyrie_daemon::Settings::read(config, is_ours)?;
            warnings.extend_from_slice(daemon.security.warnings());
            members.push(Member {
                name: name.into(),
                place,
                address_file: config.optional(&format!("{name}_ADDRESS_FILE"))?,
                reports_here: collectors(config, "COLLECTOR_HOST")?.iter().any(is_ours),
                daemon,
                role: match name {
                    COLLECTOR => Role::Collector(eyrie_collector::Settings::read(config, Vec::new())?),
                    NEGOTIATOR => Role::Negotiator(eyrie_negotiator::Settings::read(config)?),
                    _ => Role::Master(master::Settings::read(config)?),
                },
            });
        }
        let folders = vec![master.path("LOG")?, master.path("SPOOL")?];
        let verbose = configs.iter().try_fold(false, |any, config| is_verbose(config).map(|this| any || this))?;
        warnings.sort();
        warnings.dedup();
        warnings.extend(unread(&configs));
        Ok(Self { members, folders, verbose, warnings })
    }
}

impl Place {
    fn is_at(&self, address: &Address) -> bool {
        let by_name = address.sock().is_none_or(|sock| Some(sock) == self.sock.as_deref());
        address.port() == self.port && by_name && self.network.is_local(address)
    }
}

/// The entry of `COLLECTOR_HOST` that names this host gives the port, unless `COLLECTOR_ARGS` does.
fn collector_place(master: &Config, config: &Config) -> Result<Place, BadKnob> {
    let network = Network::read(config)?;
    let listed = collectors(config, "COLLECTOR_HOST")?.into_iter().find(|address| network.is_local(address));
    let (port, sock) = arguments(master, COLLECTOR)?;
    let is_shared =
        port.is_none() && config.boolean("USE_SHARED_PORT")? && config.boolean("COLLECTOR_USES_SHARED_PORT")?;
    let usual = config.optional(if is_shared { "SHARED_PORT_PORT" } else { "COLLECTOR_PORT" })?.unwrap_or(9618);
    let sock = sock.or(listed.as_ref().and_then(Address::sock).map(String::from)).unwrap_or("collector".into());
    let port = port.or(listed.map(|address| address.port())).unwrap_or(usual);
    Ok(Place { network, port, sock: is_shared.then_some(sock), is_default: true })
}

fn other_place(master: &Config, config: &Config, shared_port: u16) -> Result<Place, BadKnob> {
    let (network, (port, sock)) = (Network::read(config)?, arguments(master, config.subsystem())?);
    Ok(if port.is_none() && config.boolean("USE_SHARED_PORT")? {
        Place { network, port: shared_port, sock: sock.or(Some(config.subsystem().to_lowercase())), is_default: false }
    } else {
        Place { network, port: port.unwrap_or(0), sock: None, is_default: true }
    })
}

/// The `-p` and `-sock` in `<NAME>_ARGS`.
fn arguments(master: &Config, name: &str) -> Result<(Option<u16>, Option<String>), BadKnob> {
    let knob = format!("{name}_ARGS");
    let words = master.list(&knob)?;
    let after =
        |flags: &[&str]| words.windows(2).find(|pair| flags.contains(&pair[0].as_str())).map(|pair| pair[1].clone());
    let port = after(&["-p", "-port"]).map(|digits| digits.parse()).transpose();
    Ok((port.map_err(|_| master.bad(&knob, "-p needs a port number"))?, after(&["-sock"])))
}

fn is_verbose(config: &Config) -> Result<bool, BadKnob> {
    let flags = [config.list("ALL_DEBUG")?, config.list(&format!("{}_DEBUG", config.subsystem()))?].concat();
    Ok(flags.iter().any(|flag| ["D_FULLDEBUG", "D_ALL", "D_ALWAYS:2"].contains(&flag.to_uppercase().as_str())))
}

/// A few lines that name every knob that was set and that no daemon here reads.
fn unread(configs: &[Config]) -> Vec<String> {
    let names = |config: &Config| config.unread().into_iter().map(|setting| setting.name).collect::<BTreeSet<_>>();
    let unread: Vec<_> = configs.iter().map(names).reduce(|all, one| &all & &one).into_iter().flatten().collect();
    let line = |names: &[String]| format!("these knobs are set, but Eyrie does not act on them: {}", names.join(" "));
    unread.chunks(30).map(line).collect()
}
