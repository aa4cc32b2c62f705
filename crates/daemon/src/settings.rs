//! The knobs that every daemon has.

use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};
use eyrie_security::DaemonUserTables;
use eyrie_wire::Address;

use crate::NetworkSettings;
use crate::public_address::ReachabilitySettings;

/// Reading these may wait for DNS.
pub struct DaemonSettings {
    pub security: eyrie_security::SecuritySettings,
    pub(crate) general: CommonSettings,
    pub(crate) user_tables: DaemonUserTables,
}

pub(crate) struct CommonSettings {
    /// For `condor_config_val` to ask about.
    pub(crate) config: Config,
    pub(crate) network: NetworkSettings,
    pub(crate) reach: ReachabilitySettings,
    /// The collectors outside this process.
    pub(crate) collectors: Vec<Address>,
    pub(crate) update_by_tcp: bool,
    /// What `<SUBSYS>_ATTRS` and the host add to the daemon's ad.
    pub(crate) attributes: Ad,
    /// The name of a daemon that is given none.
    pub(crate) default_name: String,
}

impl DaemonSettings {
    /// `is_ours` picks out the entry of `COLLECTOR_HOST` that this process serves.
    pub fn read(config: &Config, is_ours: impl Fn(&Address) -> bool) -> Result<Self, BadKnob> {
        let network = NetworkSettings::read(config)?;
        let user = nix::unistd::User::from_uid(nix::unistd::Uid::current()).ok().flatten();
        let user = user.filter(|user| !user.uid.is_root() && user.name != "condor");
        let general = CommonSettings {
            config: config.clone(),
            reach: ReachabilitySettings::read(config)?,
            collectors: collectors(config, "COLLECTOR_HOST")?.into_iter().filter(|one| !is_ours(one)).collect(),
            update_by_tcp: config.boolean("UPDATE_COLLECTOR_WITH_TCP")?,
            attributes: attributes(config)?,
            default_name: user.map(|user| format!("{}@", user.name)).unwrap_or_default() + &network.hostname,
            network,
        };
        Ok(Self {
            security: eyrie_security::SecuritySettings::read(config)?,
            general,
            user_tables: DaemonUserTables::read(config)?,
        })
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
