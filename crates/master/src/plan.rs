//! From the config to what should be running. All of it is checked before any of it takes effect.

mod review;
mod spec;

use std::path::PathBuf;

use eyrie_config::{BadKnob, Config, ConfigSource, LoadError};
use eyrie_daemon::NetworkSettings;
use eyrie_store::AdKind;
use eyrie_support::{DropReason, DroppedSetting, dropped_settings, refused_knobs, with_shadow_or_starter};
use eyrie_web::WebSettings;

use crate::child_daemon::ChildSettings;
use crate::daemon_list::{COLLECTOR, DaemonListEntry, MASTER, RunsAs, SCHEDD, STARTD};
use crate::endpoint::{HostEndpoints, SharedPortSettings};
use crate::process::ProcessSettings;
use crate::saved_state::SavedStateSettings;
pub use spec::DaemonSpec;
pub(crate) use spec::RoleSettings;
use spec::{DaemonDraft, in_start_order};

/// Which daemons a process runs.
#[derive(Clone)]
pub enum ProcessRole {
    /// All of `DAEMON_LIST`.
    Master,
    /// One daemon, which a master has started with these arguments.
    Child { subsystem: &'static str, arguments: Vec<String>, has_stock_master: bool },
    /// A startd with no master, on any free port.
    Glidein,
}

/// All that the config asks of one process.
pub struct MasterPlan {
    /// The daemons of this process. Each collector comes before its views and before the other daemons, so that it hears
    /// them.
    pub in_process: Vec<DaemonSpec>,
    /// The daemons that run as child processes.
    pub(crate) children: Vec<ChildSettings>,
    /// Eyrie's own among the children, as each will read the config.
    pub eyrie_children: Vec<DaemonSpec>,
    /// The other children's names, and their programs.
    pub programs: Vec<(String, Option<PathBuf>)>,
    pub network: NetworkSettings,
    pub(crate) shared_port: Option<SharedPortSettings>,
    pub process: ProcessSettings,
    pub(crate) instance_lock: Option<PathBuf>,
    pub(crate) saved_state: SavedStateSettings,
    /// The dashboard's settings, and the name of the collector whose pool it shows.
    pub web: Option<(WebSettings, String)>,
    /// The settings that keep a daemon from starting, each with that daemon's name. The other daemons go on.
    pub refused: Vec<(String, BadKnob)>,
    /// The settings that have no effect.
    pub dropped: Vec<DroppedSetting>,
    warnings: Vec<String>,
}

/// Why no daemon can start on a config.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Knob(#[from] BadKnob),
    #[error("for {daemon}: {knob}")]
    DaemonKnob { daemon: String, knob: BadKnob },
    #[error(
        "for {second}: {first} and {second} would listen in the same place; give another -p or -sock in {second}_ARGS"
    )]
    SameEndpoint { first: String, second: String },
}

impl MasterPlan {
    /// Reads the config for every daemon. It may wait for DNS, and for commands that the config includes.
    pub fn read(source: &ConfigSource, role: &ProcessRole) -> Result<Self, PlanError> {
        Self::read_as(source, role, None)
    }

    /// The same for a master that was started with `-local-name`.
    pub(crate) fn read_as(
        source: &ConfigSource,
        role: &ProcessRole,
        local_name: Option<&str>,
    ) -> Result<Self, PlanError> {
        let master = Config::load(source, MASTER, local_name)?;
        let is_master = matches!(role, ProcessRole::Master);
        let entries = match role {
            ProcessRole::Master => DaemonListEntry::all(&master)?,
            ProcessRole::Child { subsystem, arguments, .. } => vec![DaemonListEntry::alone(subsystem, arguments)],
            ProcessRole::Glidein => vec![DaemonListEntry::alone(STARTD, &["-p".into(), "0".into()])],
        };
        let host = HostEndpoints::read(&master, &entries)?;
        let mut reader = PlanReader { source, master: &master, host: &host, is_master, refused: Vec::new() };
        let (own_entries, child_entries): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.runs_as == RunsAs::InProcess);

        let children = child_entries.iter().map(|entry| ChildSettings::read(entry, &master, &host));
        let children = children.collect::<Result<_, _>>()?;
        let in_process = reader.read_in_process(own_entries)?;
        let eyrie_children = reader.read_eyrie_children(&child_entries)?;
        let refused = reader.refused;
        let process = ProcessSettings::read(&master, &configs_of(&in_process), &child_entries)?;
        let instance_lock = if is_master { master.optional("MASTER_INSTANCE_LOCK")? } else { None };
        let saved_state = saved_state_settings(role, &master, &in_process)?;
        let web = web_settings(&in_process)?;
        let programs = child_entries.into_iter().filter(|entry| entry.runs_as == RunsAs::Program);

        Ok(Self {
            warnings: warnings(&master, &in_process, &refused),
            // A setting counts as dropped if nothing has read it, so this comes after all the reading.
            dropped: dropped(role, &master, &[configs_of(&in_process), configs_of(&eyrie_children)].concat()),
            programs: programs.map(|entry| (entry.name, entry.program)).collect(),
            network: host.network,
            shared_port: host.shared_port,
            in_process,
            children,
            eyrie_children,
            process,
            instance_lock,
            saved_state,
            web,
            refused,
        })
    }

    /// The name of every daemon, and that of its controller if it has one.
    pub(crate) fn controllers(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let in_process = self.in_process.iter().map(|spec| (spec.name.as_str(), spec.controller.as_deref()));
        in_process.chain(self.children.iter().map(|child| (child.name.as_str(), child.controller.as_deref())))
    }
}

impl PlanError {
    /// The setting that is to blame, if one is.
    pub fn knob(&self) -> Option<&BadKnob> {
        match self {
            Self::Knob(knob) | Self::DaemonKnob { knob, .. } => Some(knob),
            Self::Load(_) | Self::SameEndpoint { .. } => None,
        }
    }

    /// The daemon without which the config might be good.
    pub fn daemon(&self) -> Option<&str> {
        match self {
            Self::DaemonKnob { daemon, .. } | Self::SameEndpoint { second: daemon, .. } => Some(daemon),
            Self::Load(_) | Self::Knob(_) => None,
        }
    }
}

/// Reads each daemon's own config, and gathers the settings that the daemons refuse.
struct PlanReader<'a> {
    source: &'a ConfigSource,
    master: &'a Config,
    host: &'a HostEndpoints,
    is_master: bool,
    refused: Vec<(String, BadKnob)>,
}

impl PlanReader<'_> {
    fn read_in_process(&mut self, entries: Vec<DaemonListEntry>) -> Result<Vec<DaemonSpec>, PlanError> {
        let mut drafts = Vec::<DaemonDraft>::new();
        for entry in entries {
            let config = self.load(&entry)?;
            let mut refusals = refused_knobs(&config);
            // A schedd or a startd sees to its own refusals, since it may have jobs to finish.
            if !refusals.is_empty() && !matches!(config.subsystem(), SCHEDD | STARTD) {
                if entry.name == MASTER || !self.is_master {
                    return Err(refusals.remove(0).into());
                }
                self.note_refusals(&entry, refusals);
                continue;
            }
            let endpoint = self.host.endpoint_of(&entry, &config)?;
            if let Some(first) = drafts.iter().find(|earlier| earlier.endpoint.clashes_with(&endpoint)) {
                return Err(PlanError::SameEndpoint { first: first.entry.name.clone(), second: entry.name });
            }
            drafts.push(DaemonDraft { entry, config, endpoint });
        }
        let ordered = in_start_order(&drafts, self.host)?;
        ordered.into_iter().map(|(draft, parent)| self.finish(draft, parent, &drafts)).collect()
    }

    /// Each of these reads the config itself. The master does so first, so that a mistake is found before anything starts.
    fn read_eyrie_children(&mut self, entries: &[DaemonListEntry]) -> Result<Vec<DaemonSpec>, PlanError> {
        let mut specs = Vec::new();
        for entry in entries.iter().filter(|entry| entry.runs_as == RunsAs::EyrieChild) {
            let config = self.load(entry)?;
            self.note_refusals(entry, refused_knobs(&config));
            let endpoint = self.host.endpoint_of(entry, &config)?;
            ProcessSettings::read(self.master, &[&config], &[])?;
            specs.push(self.finish(&DaemonDraft { entry: entry.clone(), config, endpoint }, None, &[])?);
        }
        Ok(specs)
    }

    fn load(&self, entry: &DaemonListEntry) -> Result<Config, LoadError> {
        let Some(subsystem) = entry.subsystem.filter(|_| entry.name != MASTER) else { return Ok(self.master.clone()) };
        let source = self.source.with_variables(&entry.environment);
        with_shadow_or_starter(Config::load(&source, subsystem, entry.local_name())?)
    }

    fn note_refusals(&mut self, entry: &DaemonListEntry, refusals: Vec<BadKnob>) {
        self.refused.extend(refusals.into_iter().map(|knob| (entry.name.clone(), knob)));
    }

    fn finish(
        &self,
        draft: &DaemonDraft,
        parent: Option<&DaemonDraft>,
        neighbours: &[DaemonDraft],
    ) -> Result<DaemonSpec, PlanError> {
        let spec = draft.to_spec(parent, neighbours, self.host, self.master);
        spec.map_err(|knob| PlanError::DaemonKnob { daemon: draft.entry.name.clone(), knob })
    }
}

fn configs_of(specs: &[DaemonSpec]) -> Vec<&Config> {
    specs.iter().map(|spec| &spec.config).collect()
}

fn saved_state_settings(
    role: &ProcessRole,
    master: &Config,
    specs: &[DaemonSpec],
) -> Result<SavedStateSettings, BadKnob> {
    let own_ad_kinds = specs.iter().flat_map(|spec| match spec.role {
        RoleSettings::Master(_) => vec![AdKind::Master],
        RoleSettings::Collector(..) => vec![AdKind::Collector],
        RoleSettings::Negotiator(_) => vec![AdKind::Negotiator, AdKind::Accounting],
        RoleSettings::Schedd(_) | RoleSettings::Startd(_) => Vec::new(),
    });
    if let (ProcessRole::Child { .. }, [only]) = (role, specs) {
        return SavedStateSettings::read(&only.config, &only.name, own_ad_kinds.collect());
    }
    let collector = specs.iter().find(|spec| spec.name == COLLECTOR);
    SavedStateSettings::read(collector.map_or(master, |spec| &spec.config), MASTER, own_ad_kinds.collect())
}

/// The dashboard shows the main collector, or else the first that has a store of its own.
fn web_settings(specs: &[DaemonSpec]) -> Result<Option<(WebSettings, String)>, BadKnob> {
    let with_own_store = specs.iter().filter(|spec| spec.is_collector() && spec.local_collector.is_none());
    let Some(collector) = with_own_store.min_by_key(|spec| spec.name != COLLECTOR) else { return Ok(None) };
    Ok(WebSettings::read(&collector.config)?.map(|settings| (settings, collector.name.clone())))
}

fn warnings(master: &Config, specs: &[DaemonSpec], refused: &[(String, BadKnob)]) -> Vec<String> {
    let mut warnings = master.warnings().to_vec();
    for spec in specs {
        warnings.extend_from_slice(spec.daemon.security.warnings());
    }
    for (daemon, knob) in refused {
        warnings.push(format!("the {} cannot start: {knob}", daemon.to_lowercase()));
    }
    warnings.sort();
    warnings.dedup();
    warnings
}

/// The settings without effect that are this process's to report.
fn dropped(role: &ProcessRole, master: &Config, daemons: &[&Config]) -> Vec<DroppedSetting> {
    let mut dropped = dropped_settings(daemons);
    if !matches!(role, ProcessRole::Master) {
        // This process also read the master's config, if only to find its own endpoint.
        dropped.retain(|dropped| !master.was_read(&dropped.setting.name));
    }
    if matches!(role, ProcessRole::Child { has_stock_master: false, .. }) {
        // Its master has reported these, and knows which of them the other daemons read.
        dropped.retain(|dropped| !matches!(dropped.reason, DropReason::Unknown | DropReason::Unlisted));
    }
    dropped
}
