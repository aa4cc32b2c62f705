//! The knobs that every daemon has.

use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};
use eyrie_security::DaemonUserTables;
use eyrie_wire::Address;

use crate::collector_updater::UpdateProtocol;
use crate::network::NetworkSettings;
use crate::reachability::ReachabilitySettings;

/// The settings that every daemon has. Reading them may wait for DNS.
pub struct DaemonSettings {
    pub security: eyrie_security::SecuritySettings,
    pub(crate) common: CommonSettings,
    pub(crate) user_tables: DaemonUserTables,
}

/// The part of the settings that the daemon keeps, and replaces at a reconfig.
pub(crate) struct CommonSettings {
    /// The whole config, which `condor_config_val` may ask about.
    pub(crate) config: Config,
    pub(crate) network: NetworkSettings,
    pub(crate) reachability: ReachabilitySettings,
    /// The collectors outside this process.
    pub(crate) collectors: Vec<Address>,
    update_by_tcp: bool,
    /// What `<SUBSYS>_ATTRS` and the host add to the daemon's ad.
    pub(crate) attributes: Ad,
    /// The name of a daemon that is given none.
    default_name: String,
}

impl DaemonSettings {
    /// `is_ours` picks out the entry of `COLLECTOR_HOST` that this process serves.
    pub fn read(config: &Config, is_ours: impl Fn(&Address) -> bool) -> Result<Self, BadKnob> {
        let network = NetworkSettings::read(config)?;
        let user = nix::unistd::User::from_uid(nix::unistd::Uid::current()).ok().flatten();
        let user = user.filter(|user| !user.uid.is_root() && user.name != "condor");
        let common = CommonSettings {
            config: config.clone(),
            reachability: ReachabilitySettings::read(config, collectors(config, "CCB_ADDRESS")?)?,
            collectors: collectors(config, "COLLECTOR_HOST")?
                .into_iter()
                .filter(|collector| !is_ours(collector))
                .collect(),
            update_by_tcp: config.boolean("UPDATE_COLLECTOR_WITH_TCP")?,
            attributes: attributes(config)?,
            default_name: user.map(|user| format!("{}@", user.name)).unwrap_or_default() + &network.hostname,
            network,
        };
        Ok(Self {
            security: eyrie_security::SecuritySettings::read(config)?,
            common,
            user_tables: DaemonUserTables::read(config)?,
        })
    }
}

impl CommonSettings {
    /// The `Name` for the daemon's ad, given the value of a knob such as `MASTER_NAME`.
    pub(crate) fn daemon_name(&self, configured: Option<&str>) -> String {
        let host = &self.network.hostname;
        let short_host = host.split('.').next().unwrap_or(host);
        match configured {
            None => self.default_name.clone(),
            Some(name) if name.contains('@') => name.into(),
            Some(name) if name.eq_ignore_ascii_case(host) || name.eq_ignore_ascii_case(short_host) => host.clone(),
            Some(name) => format!("{name}@{host}"),
        }
    }

    pub(crate) fn update_protocol(&self, collector: &Address) -> UpdateProtocol {
        if !self.update_by_tcp && collector.takes_udp() { UpdateProtocol::Udp } else { UpdateProtocol::Tcp }
    }
}

/// The collectors that a knob lists.
pub fn collectors(config: &Config, knob: &str) -> Result<Vec<Address>, BadKnob> {
    let port = config.optional("COLLECTOR_PORT")?.unwrap_or(9618);
    let parse =
        |word: &String| Address::parse_or_port(word, port).map_err(|why| config.bad(knob, format!("{word} is {why}")));
    config.list(knob)?.iter().map(parse).collect()
}

fn attributes(config: &Config) -> Result<Ad, BadKnob> {
    let mut ad = Ad::builder();
    let subsystem = config.subsystem();
    for (name, knob) in [("DetectedCpus", "DETECTED_CPUS"), ("DetectedMemory", "DETECTED_MEMORY")] {
        ad.set(name, config.optional::<i64>(knob)?.unwrap_or(0));
    }
    for list in [format!("SYSTEM_{subsystem}_ATTRS"), format!("{subsystem}_ATTRS"), format!("{subsystem}_EXPRS")] {
        for name in config.list(&list)? {
            if let Some(expr) = config.optional::<Expr>(&name)? {
                ad.set_expr(&name, &expr);
            }
        }
    }
    Ok(ad.build())
}
