//! The knobs that say how a job's program is started, confined and measured.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Context, Expr};
use eyrie_config::{BadKnob, Config};

use crate::assets::Assets;
use crate::cgroup::CgroupLimits;

pub(crate) struct ProgramSettings {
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
    pub(crate) limits_memory: bool,
    /// For how long a job outside a cgroup may use more than so many times its cores.
    pub(crate) cpu_factor: f64,
    pub(crate) cpu_overrun: Option<Duration>,
}

impl ProgramSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |knob, default| Ok(config.optional(knob)?.unwrap_or(default));
        let paths = |knob| Ok(config.list(knob)?.into_iter().map(PathBuf::from).collect());
        let mut environment = config.environment("STARTER_JOB_ENVIRONMENT")?;
        if config.boolean("JOB_INHERITS_STARTER_ENVIRONMENT")? {
            environment.splice(..0, crate::process::own_environment());
        }
        Ok(Self {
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
            limits_memory: match config.get("CGROUP_MEMORY_LIMIT_POLICY")?.map(|it| it.to_lowercase()).as_deref() {
                None | Some("none") => false,
                Some("hard") => true,
                Some(_) => return Err(config.bad("CGROUP_MEMORY_LIMIT_POLICY", "Eyrie has hard and none")),
            },
            cpu_factor: config.optional("EYRIE_CPU_OVERRUN_FACTOR")?.unwrap_or(1.5),
            cpu_overrun: Some(config.optional("EYRIE_CPU_OVERRUN_TIME")?.unwrap_or(Duration::from_secs(300)))
                .filter(|time| !time.is_zero()),
        })
    }

    /// Adds the knobs that are named after the machine's custom resources.
    pub(crate) fn with_resources(self, config: &Config, total: &Assets) -> Result<Self, BadKnob> {
        let mut id_variables = HashMap::new();
        for asset in total.custom() {
            let knob = format!("ENVIRONMENT_FOR_Assigned{}", asset.name);
            // `NAME=/pattern/text/` gives a variable the ids unchanged too.
            let names =
                config.list(&knob)?.iter().filter_map(|entry| entry.split('=').next().map(String::from)).collect();
            id_variables.insert(asset.name.clone(), names);
        }
        Ok(Self { id_variables, ..self })
    }

    pub(crate) fn cgroup_limits(&self, assets: &Assets, _slot: &Ad, _job: &Ad) -> CgroupLimits {
        CgroupLimits {
            cpus: assets.cpus(),
            memory: self.limits_memory.then(|| assets.memory().saturating_mul(1 << 20)),
        }
    }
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
