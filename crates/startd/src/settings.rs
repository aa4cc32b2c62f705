//! The startd's knobs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};
use eyrie_exec::SimulatedMachine;
use eyrie_host::hash::HashMap;

use crate::keyboard::KeyboardSettings;
use crate::layout::SlotLayout;
use crate::policy::{SlotConfig, SlotPolicy};
use crate::process::ProgramSettings;
use crate::resources::STANDARD;
use crate::slot_users::SlotUsers;
use crate::{cron, host};

pub struct StartdSettings {
    pub(crate) name: Option<String>,
    pub(crate) layout: SlotLayout,
    /// For each slot of the layout.
    pub(crate) terms: Vec<Arc<SlotConfig>>,
    /// What the config knows of the host, as attributes.
    pub(crate) facts: Ad,
    pub(crate) cron: Vec<cron::Job>,
    /// The attributes of a running job that its slot shows.
    pub(crate) job_attributes: Vec<String>,
    /// The names whose changes each slot notes.
    pub(crate) latches: Vec<String>,
    /// The attributes of each slot that all slots show, and whether as values.
    pub(crate) shared_attributes: Vec<String>,
    pub(crate) shares_values: bool,
    /// What else a partitionable slot lists of the slots that are carved from it.
    pub(crate) child_attributes: Vec<String>,
    pub(crate) keyboard: KeyboardSettings,
    /// For a request to drain that has no `START` of its own.
    pub(crate) draining_start: Option<Expr>,
    /// How a request for cores, memory and disk is rounded up.
    pub(crate) rounding: Vec<Option<Expr>>,
    pub(crate) update_interval: Duration,
    pub(crate) polling_interval: Duration,
    pub(crate) match_password: bool,
    pub(crate) has_broker: bool,
    pub(crate) gives_leftovers: bool,
    pub(crate) alives_missed: i64,
    /// These times are in seconds.
    pub(crate) match_timeout: i64,
    pub(crate) unused_timeout: Option<i64>,
    pub(crate) idle_exit: Option<i64>,
    pub(crate) lifetime: Option<i64>,
    /// How much of the end of its life it takes no new job in.
    pub(crate) retirement: Option<i64>,
    /// When no collector or no broker has been reached for this long, the config is read again.
    pub(crate) rejoin: Option<Duration>,
    pub(crate) jobs: Jobs,
    pub(crate) obstacle: Option<BadKnob>,
    pub(crate) simulated_machine: Option<Arc<dyn SimulatedMachine>>,
}

/// What running a job needs.
pub(crate) struct Jobs {
    pub(crate) execute: PathBuf,
    pub(crate) uid_domain: String,
    pub(crate) filesystem_domain: String,
    pub(crate) slot_users: SlotUsers,
    pub(crate) runs_as_owner: bool,
    pub(crate) trusts_any_host: bool,
    pub(crate) trusts_own_host: bool,
    pub(crate) program: ProgramSettings,
    pub(crate) plugins: Vec<PathBuf>,
    pub(crate) plugin_timeout: Duration,
    pub(crate) first_report: Duration,
    pub(crate) report_interval: Duration,
    pub(crate) cgroup: Option<String>,
    pub(crate) limits_disk: bool,
}

impl StartdSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        Self::read_for(config, None)
    }

    /// The settings of a startd that runs its jobs on `machine`, and reads nothing of the real one but its `EXECUTE` folder.
    pub fn read_simulated(config: &Config, machine: Arc<dyn SimulatedMachine>) -> Result<Self, BadKnob> {
        Self::read_for(config, Some(machine))
    }

    fn read_for(config: &Config, simulated_machine: Option<Arc<dyn SimulatedMachine>>) -> Result<Self, BadKnob> {
        let mut jobs = Jobs::read(config)?;
        if simulated_machine.is_some() {
            jobs.cgroup = None;
            jobs.plugins.clear();
            jobs.program.remote_isolation = None;
        }
        let mut facts = host::facts(config)?;
        host::describe_hardware(&mut facts);
        let layout = SlotLayout::read(config, host::free_disk(&jobs.execute))?;
        let mut policies = HashMap::default();
        let mut terms = Vec::new();
        for (number, plan) in (1..).zip(&layout.slots) {
            let known =
                policies.remove(&plan.kind).map_or_else(|| SlotPolicy::read(config, plan.kind).map(Arc::new), Ok)?;
            let policy = policies.entry(plan.kind).or_insert(known).clone();
            terms.push(SlotConfig::read(config, number, plan.kind, policy)?.into());
        }
        let seconds = |knob| Ok(positive(config, knob)?.map(|time| time.as_secs() as i64));
        let rounding = STANDARD.map(|name| config.optional(&format!("MODIFY_REQUEST_EXPR_REQUEST{name}")));
        Ok(Self {
            name: config.get("STARTD_NAME")?,
            facts: facts.build(),
            simulated_machine,
            cron: cron::Job::read_all(config)?,
            job_attributes: [config.list("SYSTEM_STARTD_JOB_ATTRS")?, config.list("STARTD_JOB_ATTRS")?].concat(),
            latches: config.list("STARTD_LATCH_EXPRS")?,
            shared_attributes: config.list("STARTD_SLOT_ATTRS")?,
            shares_values: config.optional("STARTD_EVAL_SLOT_ATTRS")?.unwrap_or(false),
            child_attributes: config.list("STARTD_PARTITIONABLE_SLOT_ATTRS")?,
            keyboard: KeyboardSettings::read(config)?,
            draining_start: config.optional("DEFAULT_DRAINING_START_EXPR")?,
            rounding: rounding.into_iter().collect::<Result<_, _>>()?,
            update_interval: config.seconds("UPDATE_INTERVAL")?.max(Duration::from_secs(1)),
            polling_interval: config.seconds("POLLING_INTERVAL")?.max(Duration::from_secs(1)),
            match_password: config.boolean("SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION")?,
            has_broker: !config.list("CCB_ADDRESS")?.is_empty(),
            gives_leftovers: config.boolean("CLAIM_PARTITIONABLE_LEFTOVERS")?,
            alives_missed: config.integer("MAX_CLAIM_ALIVES_MISSED")?.max(1),
            match_timeout: seconds("MATCH_TIMEOUT")?.unwrap_or(0),
            unused_timeout: seconds("UNUSED_CLAIM_TIMEOUT")?,
            idle_exit: seconds("STARTD_NOCLAIM_SHUTDOWN")?,
            lifetime: seconds("EYRIE_STARTD_LIFETIME")?,
            retirement: seconds("EYRIE_STARTD_RETIREMENT")?,
            rejoin: positive(config, "EYRIE_STARTD_REJOIN_AFTER")?,
            jobs: Jobs { program: jobs.program.with_resources(config, &layout.total)?, ..jobs },
            obstacle: eyrie_support::refused_knobs(config).into_iter().next(),
            layout,
            terms,
        })
    }

    /// Fails where the kernel lacks what a startd needs. It changes only the calling process.
    pub fn check_kernel(&self) -> Result<(), crate::StartdStartError> {
        crate::process::Launcher::start(&self.jobs.program)?;
        Ok(())
    }

    /// A way of confining jobs that the config asks for and Eyrie lacks. No job runs until it is gone.
    pub fn obstacle(&self) -> Option<&BadKnob> {
        self.obstacle.as_ref()
    }
}

impl Jobs {
    fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |knob, default| Ok(config.optional(knob)?.unwrap_or(default));
        let paths = |knob| Ok(config.list(knob)?.into_iter().map(PathBuf::from).collect());
        let cgroup = config.get("BASE_CGROUP")?;
        if cgroup.as_ref().is_some_and(|name| name.contains(['/', '.'])) {
            return Err(
                config.bad("BASE_CGROUP", "it must be one plain name; Eyrie makes it within the startd's own cgroup")
            );
        }
        Ok(Self {
            execute: std::path::absolute(config.path("EXECUTE")?).map_err(|why| config.bad("EXECUTE", why))?,
            uid_domain: config.text("UID_DOMAIN")?,
            filesystem_domain: config.text("FILESYSTEM_DOMAIN")?,
            slot_users: SlotUsers::read(config)?,
            runs_as_owner: flag("STARTER_ALLOW_RUNAS_OWNER", true)?,
            trusts_any_host: flag("TRUST_UID_DOMAIN", false)?,
            trusts_own_host: flag("TRUST_LOCAL_UID_DOMAIN", true)?,
            program: ProgramSettings::read(config)?,
            plugins: paths("FILETRANSFER_PLUGINS")?,
            plugin_timeout: config.seconds("MAX_FILE_TRANSFER_PLUGIN_LIFETIME")?,
            first_report: config.seconds("STARTER_INITIAL_UPDATE_INTERVAL")?,
            report_interval: positive(config, "STARTER_UPDATE_INTERVAL")?.unwrap_or(Duration::from_secs(300)),
            cgroup,
            limits_disk: flag("STARTD_ENFORCE_DISK_LIMITS", false)?,
        })
    }
}

fn positive(config: &Config, knob: &str) -> Result<Option<Duration>, BadKnob> {
    Ok(config.optional::<Duration>(knob)?.filter(|time| !time.is_zero()))
}
