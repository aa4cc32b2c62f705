//! The startd's knobs.
//!
//! Those of the slots' sizes are read in `layout`, and those of their policy in `policy`.

mod cron;
mod program;
mod resource_variables;
mod slot_users;
mod starter;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use cron::{CronJobSettings, CronMode};
use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};
use eyrie_exec::SimulatedMachine;
pub(crate) use program::ProgramSettings;
pub(crate) use starter::StarterSettings;

use crate::host_facts;
use crate::keyboard::KeyboardSettings;
use crate::layout::MachineLayout;
use crate::policy::{SlotConfig, SlotPolicy};
use crate::resources::STANDARD_RESOURCES;

/// All that the config says to a startd. Times that are plain numbers are in seconds.
pub struct StartdSettings {
    pub(crate) name: Option<String>,
    pub(crate) layout: MachineLayout,
    /// One for each slot of the layout.
    pub(crate) slot_configs: Vec<Arc<SlotConfig>>,
    pub(crate) host_facts: Ad,
    pub(crate) cron_jobs: Vec<CronJobSettings>,
    /// The attributes of a running job that its slot shows.
    pub(crate) job_attributes: Vec<String>,
    /// The attributes whose changes each slot notes.
    pub(crate) latch_names: Vec<String>,
    /// The attributes of each slot that all slots show.
    pub(crate) cross_slot_attributes: Vec<String>,
    pub(crate) evaluates_cross_slot_attributes: bool,
    /// What else a partitionable slot lists of its dynamic slots.
    pub(crate) child_attributes: Vec<String>,
    pub(crate) keyboard: KeyboardSettings,
    /// The `START` of a request to drain that has none of its own.
    pub(crate) draining_start: Option<Expr>,
    /// How a job's request is rounded up, for each of the standard resources.
    pub(crate) request_modifiers: Vec<Option<Expr>>,
    pub(crate) update_interval: Duration,
    pub(crate) polling_interval: Duration,
    /// Whether a claim id carries a security session.
    pub(crate) has_match_sessions: bool,
    pub(crate) has_broker: bool,
    /// Whether a schedd that claims part of a partitionable slot is offered the rest.
    pub(crate) gives_leftovers: bool,
    pub(crate) max_alives_missed: i64,
    pub(crate) match_timeout: i64,
    pub(crate) unused_claim_timeout: Option<i64>,
    pub(crate) noclaim_shutdown: Option<i64>,
    pub(crate) lifetime: Option<i64>,
    /// How long before the end of its lifetime the startd stops taking jobs.
    pub(crate) retirement: Option<i64>,
    /// The Unix time at which a master that was given `-r` will stop the startd.
    pub(crate) death_time: Option<i64>,
    /// When no collector or no broker has been reached for this long, the config is read again.
    pub(crate) rejoin_after: Option<Duration>,
    pub(crate) starter: StarterSettings,
    pub(crate) simulated_machine: Option<Arc<dyn SimulatedMachine>>,
    obstacle: Option<BadKnob>,
}

impl StartdSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut starter = StarterSettings::read(config)?;
        let layout = MachineLayout::read(config, eyrie_exec::free_disk_kib(&starter.execute))?;
        starter.program.read_resource_knobs(config, &layout.total)?;
        let positive_time = |knob| Ok(config.optional::<Duration>(knob)?.filter(|time| !time.is_zero()));
        let positive_seconds = |knob| Ok(positive_time(knob)?.map(|time| time.as_secs() as i64));
        let modifiers = STANDARD_RESOURCES.map(|name| config.optional(&format!("MODIFY_REQUEST_EXPR_REQUEST{name}")));
        Ok(Self {
            name: config.get("STARTD_NAME")?,
            slot_configs: read_slot_configs(config, &layout)?,
            layout,
            host_facts: host_facts::fixed_attributes(config)?,
            cron_jobs: CronJobSettings::read_all(config)?,
            job_attributes: [config.list("SYSTEM_STARTD_JOB_ATTRS")?, config.list("STARTD_JOB_ATTRS")?].concat(),
            latch_names: config.list("STARTD_LATCH_EXPRS")?,
            cross_slot_attributes: config.list("STARTD_SLOT_ATTRS")?,
            evaluates_cross_slot_attributes: config.optional("STARTD_EVAL_SLOT_ATTRS")?.unwrap_or(false),
            child_attributes: config.list("STARTD_PARTITIONABLE_SLOT_ATTRS")?,
            keyboard: KeyboardSettings::read(config)?,
            draining_start: config.optional("DEFAULT_DRAINING_START_EXPR")?,
            request_modifiers: modifiers.into_iter().collect::<Result<_, _>>()?,
            update_interval: config.seconds("UPDATE_INTERVAL")?.max(Duration::from_secs(1)),
            polling_interval: config.seconds("POLLING_INTERVAL")?.max(Duration::from_secs(1)),
            has_match_sessions: config.boolean("SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION")?,
            has_broker: !config.list("CCB_ADDRESS")?.is_empty(),
            gives_leftovers: config.boolean("CLAIM_PARTITIONABLE_LEFTOVERS")?,
            max_alives_missed: config.integer("MAX_CLAIM_ALIVES_MISSED")?.max(1),
            match_timeout: positive_seconds("MATCH_TIMEOUT")?.unwrap_or(0),
            unused_claim_timeout: positive_seconds("UNUSED_CLAIM_TIMEOUT")?,
            noclaim_shutdown: positive_seconds("STARTD_NOCLAIM_SHUTDOWN")?,
            lifetime: positive_seconds("EYRIE_STARTD_LIFETIME")?,
            retirement: positive_seconds("EYRIE_STARTD_RETIREMENT")?,
            death_time: std::env::var("DAEMON_DEATHTIME").ok().and_then(|time| time.parse().ok()),
            rejoin_after: positive_time("EYRIE_STARTD_REJOIN_AFTER")?,
            starter,
            simulated_machine: None,
            obstacle: eyrie_support::refused_knobs(config).into_iter().next(),
        })
    }

    /// The settings of a startd whose programs run on `machine`. It has no cgroups, isolation or installed plugins.
    pub fn read_simulated(config: &Config, machine: Arc<dyn SimulatedMachine>) -> Result<Self, BadKnob> {
        let mut settings = Self::read(config)?;
        settings.simulated_machine = Some(machine);
        settings.starter.base_cgroup = None;
        settings.starter.plugins.clear();
        settings.starter.program.remote_isolation = None;
        Ok(settings)
    }

    /// A way of confining jobs that the config asks for and Eyrie lacks. No job runs until it is gone.
    pub fn obstacle(&self) -> Option<&BadKnob> {
        self.obstacle.as_ref()
    }
}

/// Slots of one type share their policy.
fn read_slot_configs(config: &Config, layout: &MachineLayout) -> Result<Vec<Arc<SlotConfig>>, BadKnob> {
    let mut policies = BTreeMap::new();
    let mut configs = Vec::new();
    for (number, slot) in (1..).zip(&layout.slots) {
        let policy = match policies.entry(slot.slot_type) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Arc::new(SlotPolicy::read(config, slot.slot_type)?)),
        };
        configs.push(Arc::new(SlotConfig::read(config, number, slot.slot_type, policy.clone())?));
    }
    Ok(configs)
}
