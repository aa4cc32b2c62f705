//! The startd's knobs.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Context, Expr};
use eyrie_config::{BadKnob, Config};

use crate::assets::STANDARD;
use crate::layout::Layout;
use crate::policy::{Policy, Terms};
use crate::slot_users::SlotUsers;
use crate::{cron, host};

pub struct Settings {
    pub(crate) name: Option<String>,
    pub(crate) layout: Layout,
    /// For each slot of the layout.
    pub(crate) terms: Vec<Arc<Terms>>,
    /// What the config knows of the host, as attributes.
    pub(crate) facts: Ad,
    pub(crate) cron: Vec<cron::Job>,
    /// The attributes of a running job that its slot shows.
    pub(crate) job_attributes: Vec<String>,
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
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) sets_home: bool,
    /// The variables that get the number of cores.
    pub(crate) thread_variables: Vec<String>,
    /// For each custom resource, the variables that get the ids of a job's units.
    pub(crate) id_variables: HashMap<Arc<str>, Vec<String>>,
    pub(crate) wrapper: Option<PathBuf>,
    pub(crate) niceness: Option<Expr>,
    pub(crate) forbids_setuid: bool,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) under_scratch: Vec<PathBuf>,
    pub(crate) has_private_shm: bool,
    pub(crate) plugins: Vec<PathBuf>,
    pub(crate) plugin_timeout: Duration,
    pub(crate) first_report: Duration,
    pub(crate) report_interval: Duration,
    pub(crate) cgroup: Option<String>,
    pub(crate) limits_memory: bool,
    pub(crate) limits_disk: bool,
    /// For how long a job outside a cgroup may use more than so many times its cores.
    pub(crate) cpu_factor: f64,
    pub(crate) cpu_overrun: Option<Duration>,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let jobs = Jobs::read(config)?;
        let layout = Layout::read(config, host::free_disk(&jobs.execute))?;
        let (mut policies, mut terms) = (HashMap::new(), Vec::new());
        for (number, plan) in (1..).zip(&layout.slots) {
            let known =
                policies.remove(&plan.kind).map_or_else(|| Policy::read(config, plan.kind).map(Arc::new), Ok)?;
            let policy = policies.entry(plan.kind).or_insert(known).clone();
            terms.push(Terms::read(config, number, plan.kind, policy)?.into());
        }
        let mut id_variables = HashMap::new();
        for asset in layout.total.custom() {
            let knob = format!("ENVIRONMENT_FOR_Assigned{}", asset.name);
            // `NAME=/pattern/text/` gives a variable the ids unchanged too.
            let names =
                config.list(&knob)?.iter().filter_map(|entry| entry.split('=').next().map(String::from)).collect();
            id_variables.insert(asset.name.clone(), names);
        }
        let seconds = |knob| Ok(positive(config, knob)?.map(|time| time.as_secs() as i64));
        let rounding = STANDARD.map(|name| config.optional(&format!("MODIFY_REQUEST_EXPR_REQUEST{name}")));
        Ok(Self {
            name: config.get("STARTD_NAME")?,
            facts: host::facts(config)?,
            cron: cron::Job::read_all(config)?,
            job_attributes: [config.list("SYSTEM_STARTD_JOB_ATTRS")?, config.list("STARTD_JOB_ATTRS")?].concat(),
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
            jobs: Jobs { id_variables, ..jobs },
            obstacle: obstacle(config)?,
            layout,
            terms,
        })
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
        let mut environment = config.environment("STARTER_JOB_ENVIRONMENT")?;
        if config.boolean("JOB_INHERITS_STARTER_ENVIRONMENT")? {
            environment.splice(..0, crate::process::own_environment());
        }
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
            environment,
            sets_home: flag("STARTER_SETS_HOME_ENV", true)?,
            thread_variables: config.list("STARTER_NUM_THREADS_ENV_VARS")?,
            id_variables: HashMap::new(),
            wrapper: config.optional("USER_JOB_WRAPPER")?,
            niceness: config.optional("JOB_RENICE_INCREMENT")?,
            forbids_setuid: flag("DISABLE_SETUID", false)?,
            hidden: paths("EYRIE_HIDE_FROM_JOBS")?,
            under_scratch: under_scratch(config)?,
            has_private_shm: flag("MOUNT_PRIVATE_DEV_SHM", true)?,
            plugins: paths("FILETRANSFER_PLUGINS")?,
            plugin_timeout: config.seconds("MAX_FILE_TRANSFER_PLUGIN_LIFETIME")?,
            first_report: config.seconds("STARTER_INITIAL_UPDATE_INTERVAL")?,
            report_interval: positive(config, "STARTER_UPDATE_INTERVAL")?.unwrap_or(Duration::from_secs(300)),
            cgroup,
            limits_memory: match config.get("CGROUP_MEMORY_LIMIT_POLICY")?.map(|it| it.to_lowercase()).as_deref() {
                None | Some("none") => false,
                Some("hard") => true,
                Some(_) => return Err(config.bad("CGROUP_MEMORY_LIMIT_POLICY", "Eyrie has hard and none")),
            },
            limits_disk: flag("STARTD_ENFORCE_DISK_LIMITS", false)?,
            cpu_factor: config.optional("EYRIE_CPU_OVERRUN_FACTOR")?.unwrap_or(1.5),
            cpu_overrun: Some(config.optional("EYRIE_CPU_OVERRUN_TIME")?.unwrap_or(Duration::from_secs(300)))
                .filter(|time| !time.is_zero()),
        })
    }
}

fn obstacle(config: &Config) -> Result<Option<BadKnob>, BadKnob> {
    for (knob, harmless) in [
        ("ENCRYPT_EXECUTE_DIRECTORY", "false"),
        ("USE_PID_NAMESPACES", "false"),
        ("NO_JOB_NETWORKING", "false"),
        ("SINGULARITY_JOB", "false"),
        ("USE_DEFAULT_CONTAINER", "false"),
        ("STARTER_DISABLE_USER_SUPPLIED_TRANSFER_PLUGINS", "false"),
        ("ENABLE_URL_TRANSFERS", "true"),
    ] {
        if config.get(knob)?.is_some_and(|value| !value.eq_ignore_ascii_case(harmless)) {
            return Ok(Some(
                config.bad(knob, "Eyrie cannot confine jobs so; unset it, or add STARTD to EYRIE_STOCK_DAEMONS"),
            ));
        }
    }
    Ok(None)
}

fn positive(config: &Config, knob: &str) -> Result<Option<Duration>, BadKnob> {
    Ok(config.optional::<Duration>(knob)?.filter(|time| !time.is_zero()))
}

/// It is a list of folders, or an expression that gives one.
fn under_scratch(config: &Config) -> Result<Vec<PathBuf>, BadKnob> {
    const KNOB: &str = "MOUNT_UNDER_SCRATCH";
    let text = config.get(KNOB)?.unwrap_or_default();
    let evaluated = Expr::parse(&text).ok().and_then(|expr| expr.eval(&Context::new(0)).as_str().map(String::from));
    let folders =
        Vec::from_iter(evaluated.unwrap_or(text).split([',', ' ']).filter(|it| !it.is_empty()).map(PathBuf::from));
    match folders.iter().all(|folder| folder.is_absolute()) {
        true => Ok(BTreeSet::from_iter(folders.iter().filter_map(|folder| folder.canonicalize().ok()))
            .into_iter()
            .collect()),
        false => Err(config.bad(KNOB, "expected absolute paths, which cannot depend on the job")),
    }
}
