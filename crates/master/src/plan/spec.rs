//! The settings of one of Eyrie's own daemons, and how the collectors of one process form a tree.

use std::collections::HashSet;
use std::path::PathBuf;

use eyrie_broker::BrokerSettings;
use eyrie_collector::{CollectorSettings, StartingCollector};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{DaemonSettings, collectors};
use eyrie_negotiator::NegotiatorSettings;
use eyrie_schedd::ScheddSettings;
use eyrie_startd::StartdSettings;
use eyrie_wire::Address;

use crate::address_file::address_file_path;
use crate::daemon_list::{COLLECTOR, DaemonListEntry, NEGOTIATOR, SCHEDD, STARTD, controller_of};
use crate::endpoint::{Endpoint, HostEndpoints};
use crate::log::LogFileSettings;
use crate::master_daemon::MasterSettings;

/// All that is needed to start one of Eyrie's own daemons.
pub struct DaemonSpec {
    /// Its name in `DAEMON_LIST`.
    pub name: String,
    pub config: Config,
    pub(crate) endpoint: Endpoint,
    pub(crate) address_files: Vec<PathBuf>,
    pub(crate) log: Option<LogFileSettings>,
    /// The daemon that turns this one on and off, as HAD does a negotiator.
    pub(crate) controller: Option<String>,
    /// The collector of this process that it reports to; for a collector, the one that it is a view of.
    pub local_collector: Option<String>,
    /// Whether it is a collector whose `CONDOR_VIEW_HOST` names itself.
    pub forwards_to_itself: bool,
    pub daemon: DaemonSettings,
    pub(crate) role: RoleSettings,
}

pub(crate) enum RoleSettings {
    Master(MasterSettings),
    Collector(CollectorSettings, BrokerSettings),
    Negotiator(NegotiatorSettings),
    Schedd(Box<ScheddSettings>),
    Startd(Box<StartdSettings>),
}

/// A daemon whose endpoint is known. Its settings depend on the endpoints of the others, so they are read afterwards.
pub(super) struct DaemonDraft {
    pub(super) entry: DaemonListEntry,
    pub(super) config: Config,
    pub(super) endpoint: Endpoint,
}

impl DaemonSpec {
    pub fn is_collector(&self) -> bool {
        matches!(self.role, RoleSettings::Collector(..))
    }

    /// What on this host would keep it from starting, as far as its role can tell without changing anything.
    pub fn check_host(&self) -> Vec<anyhow::Error> {
        match &self.role {
            RoleSettings::Schedd(settings) => settings.check_host(&self.config).into_iter().map(Into::into).collect(),
            RoleSettings::Startd(settings) => Vec::from_iter(settings.check_kernel().err().map(Into::into)),
            _ => Vec::new(),
        }
    }

    pub(crate) fn acts_for_users(&self) -> bool {
        matches!(self.role, RoleSettings::Schedd(_) | RoleSettings::Startd(_))
    }

    pub(crate) fn as_starting_collector(&self) -> Option<StartingCollector<'_>> {
        let RoleSettings::Collector(settings, _) = &self.role else { return None };
        Some(StartingCollector { name: &self.name, parent: self.local_collector.as_deref(), settings })
    }
}

impl DaemonDraft {
    /// `neighbours` are the daemons of the same process, and `parent` is the collector among them that this is a view of.
    pub(super) fn to_spec(
        &self,
        parent: Option<&Self>,
        neighbours: &[Self],
        host: &HostEndpoints,
        master: &Config,
    ) -> Result<DaemonSpec, BadKnob> {
        let config = &self.config;
        let collector_at = |address: &Address| neighbours.iter().find(|other| other.is_collector_at(address, host));
        let daemon = DaemonSettings::read(config, |address| collector_at(address).is_some())?;
        let mut local_collector = collectors(config, "COLLECTOR_HOST")?.iter().find_map(collector_at);
        let mut forwards_to_itself = false;
        let role = match config.subsystem() {
            COLLECTOR => {
                let mut view_hosts = collectors(config, "CONDOR_VIEW_HOST")?;
                local_collector = parent;
                forwards_to_itself = view_hosts.iter().any(|address| self.is_collector_at(address, host));
                // A view shares its parent's store, so it has nothing to forward there.
                view_hosts.retain(|address| {
                    !self.is_collector_at(address, host)
                        && !parent.is_some_and(|parent| parent.is_collector_at(address, host))
                });
                RoleSettings::Collector(CollectorSettings::read(config, view_hosts)?, BrokerSettings::read(config)?)
            }
            NEGOTIATOR => RoleSettings::Negotiator(NegotiatorSettings::read(config)?),
            SCHEDD => RoleSettings::Schedd(ScheddSettings::read(config)?.into()),
            STARTD => RoleSettings::Startd(StartdSettings::read(config)?.into()),
            _ => RoleSettings::Master(MasterSettings::read(config)?),
        };
        Ok(DaemonSpec {
            name: self.entry.name.clone(),
            config: config.clone(),
            endpoint: self.endpoint.clone(),
            address_files: self.address_files()?,
            log: LogFileSettings::read(config, master)?,
            controller: controller_of(master, &self.entry.name)?,
            local_collector: local_collector.map(|collector| collector.entry.name.clone()),
            forwards_to_itself,
            daemon,
            role,
        })
    }

    fn address_files(&self) -> Result<Vec<PathBuf>, BadKnob> {
        let local_name = self.config.local_name();
        let mut files = Vec::from_iter(address_file_path(&self.config, self.config.subsystem(), local_name)?);
        if self.is_collector() {
            // HTCondor's tools look for a collector on port 0 in this file alone when root runs them.
            files.extend(address_file_path(&self.config, "COLLECTOR_SUPER", local_name)?);
        }
        Ok(files)
    }

    fn is_collector(&self) -> bool {
        self.config.subsystem() == COLLECTOR
    }

    fn is_collector_at(&self, address: &Address, host: &HostEndpoints) -> bool {
        self.is_collector() && host.leads_to(address, &self.endpoint)
    }
}

/// Each daemon, and with a sub-collector that forwards to a collector of this process, that parent.
///
/// Parents come before their views, and collectors before the other daemons.
pub(super) fn in_start_order<'a>(
    drafts: &'a [DaemonDraft],
    host: &HostEndpoints,
) -> Result<Vec<(&'a DaemonDraft, Option<&'a DaemonDraft>)>, BadKnob> {
    let mut waiting = Vec::new();
    for collector in drafts.iter().filter(|draft| draft.is_collector()) {
        let other_collector_at = |address: &Address| {
            drafts.iter().find(|other| other.entry.name != collector.entry.name && other.is_collector_at(address, host))
        };
        let parent = collectors(&collector.config, "CONDOR_VIEW_HOST")?.iter().find_map(other_collector_at);
        // The main collector is never a view, since the negotiator must see its ads and no others.
        waiting.push((collector, if collector.entry.name == COLLECTOR { None } else { parent }));
    }
    let mut ordered = Vec::new();
    let mut started = HashSet::new();
    while !waiting.is_empty() {
        let can_start =
            |parent: &Option<&DaemonDraft>| parent.is_none_or(|parent| started.contains(&parent.entry.name));
        let (collector, parent) = match waiting.iter().position(|(_, parent)| can_start(parent)) {
            Some(next) => waiting.remove(next),
            // In a ring, one collector has to forward as it would to another host.
            None => (waiting.remove(0).0, None),
        };
        started.insert(&collector.entry.name);
        ordered.push((collector, parent));
    }
    ordered.extend(drafts.iter().filter(|draft| !draft.is_collector()).map(|draft| (draft, None)));
    Ok(ordered)
}
