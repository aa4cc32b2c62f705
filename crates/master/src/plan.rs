//! From the config to what should be running. All of it is checked before any of it takes effect.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use eyrie_config::{BadKnob, Config, ConfigFinding, ConfigSource};
use eyrie_daemon::{NetworkSettings, collectors};
use eyrie_support::{DropReason, DroppedSetting, dropped_settings, refused_knobs, with_shadow_or_starter};
use eyrie_wire::Address;

use super::daemon_list::{COLLECTOR, DaemonListEntry, MASTER, NEGOTIATOR, SCHEDD, STARTD};
use super::endpoint::{Endpoint, HostEndpoints, SharedPortSettings};
use super::process::ProcessSettings;
use super::{child_daemon, master_daemon, saved_state};

/// Which daemons this process is to be.
#[derive(Clone)]
pub enum ProcessRole {
    /// All of `DAEMON_LIST`.
    Master,
    /// One, which a master has started with these arguments.
    Child { subsystem: &'static str, arguments: Vec<String>, has_stock_master: bool },
    /// A startd with no master, on any free port.
    Glidein,
}

pub struct MasterPlan {
    /// Each collector comes before its views and before the other daemons, so that it hears them.
    pub members: Vec<DaemonSpec>,
    /// Those that run as processes of their own.
    pub(super) stock: Vec<child_daemon::ChildSettings>,
    /// Eyrie's own among those, as each will read the config.
    pub apart: Vec<DaemonSpec>,
    pub network: NetworkSettings,
    pub(super) shared: Option<SharedPortSettings>,
    pub process: ProcessSettings,
    pub(super) state: saved_state::SavedStateSettings,
    /// With the collector whose pool it shows.
    pub web: Option<(eyrie_web::WebSettings, String)>,
    /// The settings that keep a daemon from starting, each with that daemon's name. The other daemons go on.
    pub refused: Vec<(String, BadKnob)>,
    /// The settings that have no effect.
    pub dropped: Vec<DroppedSetting>,
    /// The stock programs to start, by their daemons' names.
    pub programs: Vec<(String, Option<PathBuf>)>,
    pub(super) warnings: Vec<String>,
}

/// A daemon that Eyrie plays.
pub struct DaemonSpec {
    pub name: String,
    pub config: Config,
    pub(super) place: Endpoint,
    pub(super) address_file: Option<PathBuf>,
    pub(super) log: Option<crate::log::LogFileSettings>,
    /// The daemon that turns this one on and off, as HAD does a negotiator.
    pub(super) controller: Option<String>,
    /// The collector of this process that it reports to; for a collector, the one that it is a view of.
    pub above: Option<String>,
    pub forwards_to_itself: bool,
    pub daemon: eyrie_daemon::DaemonSettings,
    pub(super) role: RoleSettings,
}

pub(super) enum RoleSettings {
    Master(master_daemon::MasterSettings),
    Collector(eyrie_collector::CollectorSettings, eyrie_broker::BrokerSettings),
    Negotiator(eyrie_negotiator::NegotiatorSettings),
    Schedd(Box<eyrie_schedd::ScheddSettings>),
    Startd(Box<eyrie_startd::StartdSettings>),
}

/// Says which daemon's settings an error is about.
#[derive(Debug)]
pub struct ForDaemon(pub String);

impl fmt::Display for ForDaemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "for {}", self.0)
    }
}

struct DaemonDraft {
    entry: DaemonListEntry,
    config: Config,
    place: Endpoint,
}

impl MasterPlan {
    /// It may wait for DNS, and for commands that the config includes.
    pub fn read(source: &ConfigSource, part: &ProcessRole) -> anyhow::Result<Self> {
        let master = Config::load(source, MASTER, None)?;
        let entries = match part {
            ProcessRole::Master => DaemonListEntry::all(&master)?,
            ProcessRole::Child { subsystem, arguments, .. } => vec![DaemonListEntry::child(subsystem, arguments)],
            ProcessRole::Glidein => vec![DaemonListEntry::child(STARTD, &["-p".into(), "0".into()])],
        };
        let host = HostEndpoints::read(&master, entries.iter().find(|entry| entry.name == COLLECTOR))?;
        let (played, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.is_played);
        let stock = others
            .iter()
            .map(|entry| child_daemon::ChildSettings::read(entry, &master, &host))
            .collect::<Result<_, _>>()?;
        let mut drafts = Vec::new();
        let mut refused = Vec::new();
        for entry in played {
            let config = match entry.subsystem.filter(|_| entry.name != MASTER) {
                Some(subsystem) => load(source, &entry, subsystem)?,
                None => master.clone(),
            };
            let refusals = refused_knobs(&config);
            // A schedd or a startd sees to its own refusals, since it may have jobs to finish.
            if let Some(first) = refusals.first().filter(|_| !matches!(config.subsystem(), SCHEDD | STARTD)) {
                if entry.name == MASTER || !matches!(part, ProcessRole::Master) {
                    return Err(first.clone().into());
                }
                refused.extend(refusals.into_iter().map(|refusal| (entry.name.clone(), refusal)));
                continue;
            }
            drafts.push(DaemonDraft { place: host.place(&entry, &config)?, entry, config });
        }
        check_places(&drafts)?;

        let mut warnings = master.warnings().to_vec();
        let mut members = Vec::new();
        for (draft, parent) in in_order(&drafts, &host)? {
            let member =
                draft.member(parent, &drafts, &host, &master).with_context(|| ForDaemon(draft.entry.name.clone()))?;
            warnings.extend_from_slice(member.daemon.security.warnings());
            members.push(member);
        }
        let mut apart = Vec::new();
        for entry in others.iter().filter(|entry| entry.is_apart) {
            let config = load(source, entry, entry.subsystem.unwrap_or(SCHEDD))?;
            refused.extend(refused_knobs(&config).into_iter().map(|refusal| (entry.name.clone(), refusal)));
            let draft = DaemonDraft { place: host.place(entry, &config)?, entry: entry.clone(), config };
            ProcessSettings::read(&master, &[&draft.config], &[])?;
            apart.push(draft.member(None, &[], &host, &master).with_context(|| ForDaemon(entry.name.clone()))?);
        }
        warnings.extend(refused.iter().map(|(name, why)| format!("the {} cannot start: {why}", name.to_lowercase())));
        let configs: Vec<_> = drafts.iter().map(|draft| &draft.config).collect();
        let process = ProcessSettings::read(&master, &configs, &others)?;
        let state = match (part, &drafts[..]) {
            (ProcessRole::Child { .. }, [only]) => {
                saved_state::SavedStateSettings::read(&only.config, &only.entry.name, &members)?
            }
            _ => {
                let collector = drafts.iter().find(|draft| draft.entry.name == COLLECTOR);
                saved_state::SavedStateSettings::read(
                    collector.map_or(&master, |draft| &draft.config),
                    MASTER,
                    &members,
                )?
            }
        };
        let web = match top(&members) {
            Some(top) => eyrie_web::WebSettings::read(&top.config)?.map(|settings| (settings, top.name.clone())),
            None => None,
        };
        warnings.sort();
        warnings.dedup();
        let daemons = Vec::from_iter(configs.into_iter().chain(apart.iter().map(|member| &member.config)));
        let mut dropped = dropped_settings(&daemons);
        if !matches!(part, ProcessRole::Master) {
            // This process also read the master's config, if only to find its own place.
            dropped.retain(|dropped| !master.was_read(&dropped.setting.name));
        }
        if matches!(part, ProcessRole::Child { has_stock_master: false, .. }) {
            // Its master has reported these, and knows which of them the other daemons read.
            dropped.retain(|dropped| !matches!(dropped.reason, DropReason::Unknown | DropReason::Unlisted));
        }
        let stock_entries = others.into_iter().filter(|entry| !entry.is_apart);
        let programs = stock_entries.map(|entry| (entry.name, entry.program)).collect();
        Ok(Self {
            members,
            stock,
            apart,
            network: host.network,
            shared: host.shared,
            process,
            state,
            web,
            refused,
            dropped,
            programs,
            warnings,
        })
    }

    /// Whether its collectors admit no worker, or everyone.
    pub fn review_access(&self) -> Vec<ConfigFinding> {
        let has_own_worker = self.stock.iter().any(|daemon| daemon.name == "STARTD");
        // Workers may come in by the sub-collectors alone.
        let is_entrance = |member: &DaemonSpec| {
            self.members.iter().all(|view| !view.is_collector() || view.above.as_ref() != Some(&member.name))
        };
        let review = |member: &DaemonSpec| {
            let mut findings = member.daemon.security.review_access(&member.config, has_own_worker);
            findings.retain(|finding| finding.check != "admits_no_worker" || is_entrance(member));
            findings
        };
        let mut findings = Vec::from_iter(self.members.iter().filter(|member| member.is_collector()).flat_map(review));
        findings.sort_by(|a, b| a.message.cmp(&b.message));
        findings.dedup();
        findings
    }

    /// The TCP ports that the config fixes for daemons, each with the knob that moves it.
    pub fn fixed_ports(&self) -> Vec<(String, u16)> {
        let shared = self.shared.iter().map(|shared| ("SHARED_PORT_PORT".to_owned(), shared.port));
        let members = self.members.iter().chain(&self.apart);
        let own = members.filter_map(|member| Some((format!("{}_ARGS", member.name), member.place.port?)));
        shared.chain(own).filter(|(_, port)| *port != 0).collect()
    }

    /// All that the log should say of this config.
    pub(super) fn remarks(&self) -> impl Iterator<Item = String> {
        let access = self.review_access().into_iter().map(|finding| format!("{} {}", finding.message, finding.fix));
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for dropped in self.dropped.iter().filter(|dropped| dropped.reason.is_loss()) {
            by_reason.entry(dropped.reason.clause()).or_default().push(dropped.setting.name.as_str());
        }
        let mut dropped = Vec::new();
        for (clause, names) in by_reason {
            let why = clause.map(|clause| format!(" ({clause})")).unwrap_or_default();
            let line = |names: &[&str]| format!("Eyrie does not act on these knobs{why}: {}", names.join(" "));
            dropped.extend(names.chunks(30).map(line));
        }
        self.warnings.iter().cloned().chain(access).chain(dropped)
    }

    /// Every entry, and the daemon that turns it on and off, if there is one.
    pub(super) fn controllers(&self) -> impl Iterator<Item = (&String, &Option<String>)> {
        let played = self.members.iter().map(|member| (&member.name, &member.controller));
        played.chain(self.stock.iter().map(|settings| (&settings.name, &settings.controller)))
    }
}

impl DaemonSpec {
    pub(super) fn acts_for_users(&self) -> bool {
        matches!(self.role, RoleSettings::Schedd(_) | RoleSettings::Startd(_))
    }

    /// What on this host would keep it from starting, as far as its role can tell without changing anything.
    pub fn check_host(&self) -> Vec<anyhow::Error> {
        match &self.role {
            RoleSettings::Schedd(settings) => settings.check_host(&self.config).into_iter().map(Into::into).collect(),
            RoleSettings::Startd(settings) => Vec::from_iter(settings.check_kernel().err().map(Into::into)),
            _ => Vec::new(),
        }
    }

    pub fn is_collector(&self) -> bool {
        matches!(self.role, RoleSettings::Collector(..))
    }
}

fn load(source: &ConfigSource, entry: &DaemonListEntry, subsystem: &str) -> anyhow::Result<Config> {
    let config = Config::load(&source.with_variables(&entry.environment), subsystem, entry.local_name())?;
    Ok(with_shadow_or_starter(config)?)
}

/// The main collector, or else the first that has a store of its own.
fn top(members: &[DaemonSpec]) -> Option<&DaemonSpec> {
    let tops = members.iter().filter(|member| member.is_collector() && member.above.is_none());
    tops.min_by_key(|member| member.name != COLLECTOR)
}

impl DaemonDraft {
    fn member(
        &self,
        parent: Option<&Self>,
        all: &[Self],
        host: &HostEndpoints,
        master: &Config,
    ) -> Result<DaemonSpec, BadKnob> {
        let Self { entry, config, place } = self;
        let subsystem = self.config.subsystem();
        let collector_at = |address: &Address| all.iter().find(|other| other.is_collector_at(address, host));
        let daemon = eyrie_daemon::DaemonSettings::read(config, |address| collector_at(address).is_some())?;
        let mut forwards_to_itself = false;
        let (role, above) = match subsystem {
            COLLECTOR => {
                let mut elsewhere = collectors(config, "CONDOR_VIEW_HOST")?;
                forwards_to_itself = elsewhere.iter().any(|address| self.is_collector_at(address, host));
                elsewhere.retain(|address| {
                    !parent.into_iter().chain([self]).any(|known| known.is_collector_at(address, host))
                });
                let settings = eyrie_collector::CollectorSettings::read(config, elsewhere)?;
                (RoleSettings::Collector(settings, eyrie_broker::BrokerSettings::read(config)?), parent)
            }
            NEGOTIATOR => (RoleSettings::Negotiator(eyrie_negotiator::NegotiatorSettings::read(config)?), None),
            SCHEDD => (RoleSettings::Schedd(eyrie_schedd::ScheddSettings::read(config)?.into()), None),
            STARTD => (RoleSettings::Startd(eyrie_startd::StartdSettings::read(config)?.into()), None),
            _ => (RoleSettings::Master(master_daemon::MasterSettings::read(config)?), None),
        };
        let reports_to = collectors(config, "COLLECTOR_HOST")?.iter().find_map(collector_at);
        let prefix = config.local_name().map(|name| format!("{name}.")).unwrap_or_default();
        Ok(DaemonSpec {
            name: entry.name.clone(),
            config: config.clone(),
            forwards_to_itself,
            place: place.clone(),
            address_file: config.optional(&format!("{prefix}{subsystem}_ADDRESS_FILE"))?,
            log: crate::log::LogFileSettings::read(config, master)?,
            controller: child_daemon::controller(master, &entry.name)?,
            above: if subsystem == COLLECTOR { above } else { reports_to }.map(|draft| draft.entry.name.clone()),
            daemon,
            role,
        })
    }

    fn is_collector_at(&self, address: &Address, host: &HostEndpoints) -> bool {
        self.config.subsystem() == COLLECTOR && host.leads_to(address, &self.place)
    }
}

/// Each daemon, and for a sub-collector that forwards to a collector of this process, that one.
///
/// The main collector is never a view, since the negotiator must see its ads and no others.
fn in_order<'a>(
    drafts: &'a [DaemonDraft],
    host: &HostEndpoints,
) -> Result<Vec<(&'a DaemonDraft, Option<&'a DaemonDraft>)>, BadKnob> {
    let mut waiting = Vec::new();
    let mut others = Vec::new();
    for draft in drafts {
        if draft.config.subsystem() != COLLECTOR {
            others.push((draft, None));
            continue;
        }
        let at = |address: &Address| {
            drafts.iter().find(|other| !std::ptr::eq(*other, draft) && other.is_collector_at(address, host))
        };
        let parent = collectors(&draft.config, "CONDOR_VIEW_HOST")?.iter().find_map(at);
        waiting.push((draft, parent.filter(|_| draft.entry.name != COLLECTOR)));
    }
    let mut ordered = Vec::new();
    let mut placed = HashSet::new();
    while !waiting.is_empty() {
        let is_ready =
            |(_, parent): &(_, Option<&DaemonDraft>)| parent.is_none_or(|parent| placed.contains(&parent.entry.name));
        // In a ring, one has to forward as it would to another host.
        let next = waiting.iter().position(is_ready).map_or((0, false), |at| (at, true));
        let (draft, parent) = waiting.remove(next.0);
        placed.insert(&draft.entry.name);
        ordered.push((draft, parent.filter(|_| next.1)));
    }
    ordered.extend(others);
    Ok(ordered)
}

fn check_places(drafts: &[DaemonDraft]) -> anyhow::Result<()> {
    for (at, DaemonDraft { entry, place, .. }) in drafts.iter().enumerate() {
        let clashes = |other: &&DaemonDraft| {
            place.port.is_some_and(|port| port != 0 && other.place.port == Some(port))
                || place.sock.is_some() && other.place.sock == place.sock
        };
        if let Some(other) = drafts[..at].iter().find(clashes) {
            let first = &other.entry.name;
            let second = &entry.name;
            let why = anyhow!(
                "{first} and {second} would listen in the same place; give another -p or -sock in {second}_ARGS"
            );
            return Err(why.context(ForDaemon(second.clone())));
        }
    }
    Ok(())
}
