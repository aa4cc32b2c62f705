//! The knobs that say how a job's program is started, confined and measured.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Value, path_from_text};
use eyrie_config::{BadKnob, Config};
use eyrie_exec::{CgroupLimits, EVICTION_WINDOW, Isolation, IsolationAbilities, own_environment, parse_path_list};
use eyrie_host::now;
use eyrie_os_user::can_switch;

use super::gpu_devices::GpuDevices;
use super::resource_variables::{GPUS, ResourceVariables};
use crate::resources::{Resources, SlotResource};

const UNDER_SCRATCH: &str = "MOUNT_UNDER_SCRATCH";
const HIDE_GPUS: &str = "STARTER_HIDE_GPU_DEVICES";

pub(crate) struct ProgramSettings {
    /// What a job's own variables may replace.
    pub(crate) environment: Vec<(String, String)>,
    /// The folder of HTCondor's tools.
    pub(crate) tools: Option<String>,
    pub(crate) sets_home: bool,
    /// The variables that get the number of cores.
    pub(crate) thread_variables: Vec<String>,
    resource_variables: Vec<ResourceVariables>,
    pub(crate) wrapper: Option<PathBuf>,
    niceness: Option<Expr>,
    /// In MiB.
    address_space: Option<Expr>,
    pub(crate) forbids_setuid: bool,
    pub(crate) hidden: Vec<PathBuf>,
    /// Empty if none is to be hidden.
    gpu_devices: GpuDevices,
    under_scratch: UnderScratch,
    /// Where FS authentication makes its files, unless the administrator has asked for private folders by name.
    pub(crate) authentication_folder: Option<PathBuf>,
    pub(crate) has_private_shm: bool,
    /// For every job.
    pub(crate) isolation: Option<Isolation>,
    /// For a job whose schedd is not known to be on this host.
    pub(crate) remote_isolation: Option<Isolation>,
    memory_policy: MemoryPolicy,
    allows_swap: bool,
    pub(crate) memory_metric: Expr,
    /// For how long a job whose cores the kernel does not limit may use more than so many times its own.
    pub(crate) cpu_factor: f64,
    pub(crate) cpu_overrun: Option<Duration>,
    pub(crate) eviction_window: Duration,
}

enum UnderScratch {
    Fixed(Vec<PathBuf>),
    OfJob(Expr),
}

enum MemoryPolicy {
    Unlimited,
    Slot,
    /// In MiB.
    Custom(Expr),
}

impl ProgramSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |knob, default| Ok(config.optional(knob)?.unwrap_or(default));
        let mut environment = config.environment("STARTER_JOB_ENVIRONMENT")?;
        if config.boolean("JOB_INHERITS_STARTER_ENVIRONMENT")? {
            environment.splice(..0, own_environment());
        }
        let wrapper = config.optional::<PathBuf>("USER_JOB_WRAPPER")?;
        let authentication_folder = config.optional::<PathBuf>("FS_LOCAL_DIR")?.unwrap_or("/tmp".into());
        let isolation = isolation(config, wrapper.clone())?;
        let isolates_all = config.optional::<bool>("EYRIE_ISOLATE_JOBS")?;
        let isolates_remote = flag("EYRIE_ISOLATE_REMOTE_JOBS", !can_switch() && !shares_files_with_jobs(config)?)?;
        let metric = "MEMORY_USAGE_METRIC";
        Ok(Self {
            environment,
            tools: config.get("BIN")?,
            sets_home: flag("STARTER_SETS_HOME_ENV", true)?,
            thread_variables: config.list("STARTER_NUM_THREADS_ENV_VARS")?,
            resource_variables: Vec::new(),
            isolation: isolates_all.unwrap_or(false).then(|| without_home(isolation.clone())),
            remote_isolation: isolates_all.unwrap_or(isolates_remote).then(|| without_home(isolation)),
            wrapper,
            niceness: config.optional("JOB_RENICE_INCREMENT")?,
            address_space: config.optional("STARTER_RLIMIT_AS")?,
            forbids_setuid: flag("DISABLE_SETUID", false)?,
            hidden: paths(config, "EYRIE_HIDE_FROM_JOBS")?,
            gpu_devices: if flag(HIDE_GPUS, true)? { GpuDevices::find("/".as_ref()) } else { GpuDevices::default() },
            under_scratch: UnderScratch::read(config)?,
            authentication_folder: authentication_folder.canonicalize().ok().filter(|_| !config.is_set(UNDER_SCRATCH)),
            has_private_shm: flag("MOUNT_PRIVATE_DEV_SHM", true)?,
            memory_policy: MemoryPolicy::read(config)?,
            allows_swap: !flag("DISABLE_SWAP_FOR_JOB", true)?,
            memory_metric: config.optional(metric)?.ok_or_else(|| config.bad(metric, "expected an expression"))?,
            cpu_factor: config.optional("EYRIE_CPU_OVERRUN_FACTOR")?.unwrap_or(1.5),
            cpu_overrun: Some(config.optional("EYRIE_CPU_OVERRUN_TIME")?.unwrap_or(Duration::from_secs(300)))
                .filter(|time| !time.is_zero()),
            eviction_window: config.optional("EYRIE_EVICTION_WINDOW")?.unwrap_or(EVICTION_WINDOW),
        })
    }

    /// Adds the knobs that are named after the machine's custom resources.
    pub(crate) fn with_resources(self, config: &Config, total: &Resources) -> Result<Self, BadKnob> {
        let is_demanded = config.is_set(HIDE_GPUS) && config.optional(HIDE_GPUS)? == Some(true);
        let can_hide = |gpus| self.gpu_devices.knows(gpus) && IsolationAbilities::of_this_machine().mounts.is_ok();
        if is_demanded && gpus(total).is_some_and(|gpus| gpus.amount > 1 && !can_hide(gpus)) {
            let problem = "Eyrie keeps a job that has GPUs from the others only by its environment, unless jobs can have \
                           mounts and each id in MACHINE_RESOURCE_GPUs is a UUID of /proc/driver/nvidia/gpus; list those, \
                           unset the knob, or add STARTD to EYRIE_STOCK_DAEMONS";
            return Err(config.bad(HIDE_GPUS, problem));
        }
        Ok(Self { resource_variables: ResourceVariables::read_all(config, total)?, ..self })
    }

    pub(crate) fn resource_variables(&self, resources: &Resources) -> impl Iterator<Item = (String, String)> {
        self.resource_variables.iter().flat_map(|resource| resource.of_job(resources))
    }

    pub(crate) fn hidden_devices(&self, resources: &Resources) -> Vec<PathBuf> {
        self.gpu_devices.hidden_from(gpus(resources))
    }

    pub(crate) fn cgroup_limits(&self, resources: &Resources, slot: &Ad, job: &Ad) -> CgroupLimits {
        let memory = self.memory_limit(resources, slot, job).map(|limit| limit.saturating_mul(1 << 20));
        CgroupLimits { cpus: resources.cpus(), memory, allows_swap: self.allows_swap }
    }

    /// In MiB. An expression that gives no number leaves the slot's size in force, and zero lifts the limit.
    pub(crate) fn memory_limit(&self, resources: &Resources, slot: &Ad, job: &Ad) -> Option<i64> {
        match &self.memory_policy {
            MemoryPolicy::Unlimited => None,
            MemoryPolicy::Slot => Some(resources.memory()),
            MemoryPolicy::Custom(limit) => {
                Some(number(limit, slot, job).filter(|size| *size >= 0).unwrap_or(resources.memory()))
                    .filter(|size| *size > 0)
            }
        }
    }

    /// In bytes.
    pub(crate) fn address_space(&self, slot: &Ad, job: &Ad) -> Option<u64> {
        let megabytes = u64::try_from(number(self.address_space.as_ref()?, slot, job)?).ok()?;
        megabytes.checked_mul(1 << 20).filter(|bytes| *bytes > 0)
    }

    /// As in HTCondor, it is 10 if the expression gives no number.
    pub(crate) fn niceness(&self, slot: &Ad, job: &Ad) -> i32 {
        self.niceness.as_ref().map_or(0, |niceness| number(niceness, job, slot).unwrap_or(10).clamp(0, 19) as i32)
    }

    /// `None` if the knob is an expression that gives no list of absolute paths for this job.
    pub(crate) fn under_scratch(&self, job: &Ad) -> Option<Vec<PathBuf>> {
        match &self.under_scratch {
            UnderScratch::Fixed(folders) => Some(folders.clone()),
            UnderScratch::OfJob(expr) => real_folders(expr.eval(&EvalContext::modest(now()).my(job)).as_str()?),
        }
    }
}

impl UnderScratch {
    /// It is a list of folders, or an expression that gives one.
    fn read(config: &Config) -> Result<Self, BadKnob> {
        let text = config.get(UNDER_SCRATCH)?.unwrap_or_default();
        let folders = match Expr::parse(&text) {
            Ok(expr) => match expr.as_literal() {
                Some(list) => list.as_str().and_then(real_folders),
                None => return Ok(Self::OfJob(expr)),
            },
            Err(_) => real_folders(&text),
        };
        folders.map(Self::Fixed).ok_or_else(|| config.bad(UNDER_SCRATCH, "expected absolute paths"))
    }
}

impl MemoryPolicy {
    fn read(config: &Config) -> Result<Self, BadKnob> {
        const KNOB: &str = "CGROUP_MEMORY_LIMIT_POLICY";
        let custom = config.optional("CGROUP_HARD_MEMORY_LIMIT_EXPR")?;
        match config.get(KNOB)?.map(|policy| policy.to_lowercase()).as_deref() {
            None | Some("none") => Ok(Self::Unlimited),
            Some("hard") => Ok(Self::Slot),
            Some("custom") => Ok(custom.map_or(Self::Unlimited, Self::Custom)),
            Some(_) => Err(config.bad(KNOB, "expected hard, custom or none")),
        }
    }
}

fn gpus(resources: &Resources) -> Option<&SlotResource> {
    resources.custom().iter().find(|resource| resource.name.eq_ignore_ascii_case(GPUS))
}

fn number(expr: &Expr, my: &Ad, target: &Ad) -> Option<i64> {
    let value: Value = expr.eval(&EvalContext::modest(now()).my(my).target(target));
    value.as_int().or(value.as_real().map(|real| real as i64))
}

/// Those that exist, without links, and without those that lie within another.
fn real_folders(list: &str) -> Option<Vec<PathBuf>> {
    let named = Vec::from_iter(list.split([',', ' ']).filter(|folder| !folder.is_empty()).map(path_from_text));
    let real = named.iter().filter_map(|folder| folder.canonicalize().ok()).filter(|folder| folder.is_dir());
    let mut folders = Vec::from_iter(BTreeSet::from_iter(real));
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    named.iter().all(|folder| folder.is_absolute()).then_some(folders)
}

fn paths(config: &Config, knob: &str) -> Result<Vec<PathBuf>, BadKnob> {
    parse_path_list(&config.get(knob)?.unwrap_or_default()).map_err(|why| config.bad(knob, why))
}

fn isolation(config: &Config, wrapper: Option<PathBuf>) -> Result<Isolation, BadKnob> {
    let mut isolation = Isolation::with_system_folders();
    let shared = |knob| match paths(config, knob)? {
        paths if paths.iter().any(|path| path.canonicalize().is_ok_and(|real| real.parent().is_none())) => {
            Err(config.bad(knob, "an isolated job cannot be given all of /; name the folders, or turn isolation off"))
        }
        paths => Ok(paths),
    };
    isolation.readable.extend(shared("EYRIE_JOBS_MAY_READ")?.into_iter().chain(wrapper));
    isolation.writable = shared("EYRIE_JOBS_MAY_WRITE")?;
    Ok(isolation)
}

fn without_home(mut isolation: Isolation) -> Isolation {
    // Some accounts have a folder of the system for a home, such as /usr/sbin.
    let user = rustix::process::getuid();
    let is_own = |home: &PathBuf| !user.is_root() && home.metadata().is_ok_and(|found| found.uid() == user.as_raw());
    let homes = std::env::home_dir().into_iter().chain([eyrie_os_user::OsUser::own().home]);
    isolation.withheld = homes.filter_map(|home| home.canonicalize().ok()).filter(is_own).collect();
    isolation
}

/// Whether the administrator has arranged for jobs to use this machine's files, by a shared file system or a wrapper.
fn shares_files_with_jobs(config: &Config) -> Result<bool, BadKnob> {
    let domain = config.optional::<String>("FILESYSTEM_DOMAIN")?;
    let has_shared_file_system = domain.is_some() && domain != config.optional("FULL_HOSTNAME")?;
    Ok(has_shared_file_system || config.optional::<PathBuf>("USER_JOB_WRAPPER")?.is_some())
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn remote_jobs_are_isolated_without_root_unless_the_config_shares_files_with_them() {
        for (text, expected) in [
            ("", (false, !can_switch())),
            ("FILESYSTEM_DOMAIN = site.example", (false, false)),
            ("USER_JOB_WRAPPER = /bin/sh", (false, false)),
            ("EYRIE_ISOLATE_REMOTE_JOBS = false", (false, false)),
            ("EYRIE_ISOLATE_JOBS = true", (true, true)),
            ("EYRIE_ISOLATE_REMOTE_JOBS = true", (false, true)),
            ("EYRIE_ISOLATE_REMOTE_JOBS = true\nEYRIE_ISOLATE_JOBS = false", (false, false)),
        ] {
            let settings =
                ProgramSettings::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
            assert_eq!((settings.isolation.is_some(), settings.remote_isolation.is_some()), expected, "{text}");
        }
    }

    #[test]
    fn hiding_gpus_whose_devices_are_unknown_is_refused_only_if_it_is_demanded() {
        let gpus = SlotResource { name: GPUS.into(), amount: 2, ids: Some(vec!["CUDA0".into(), "CUDA1".into()]) };
        let total = Resources(vec![gpus; 4]);
        for (text, is_accepted) in [("", true), ("STARTER_HIDE_GPU_DEVICES = True", false)] {
            let config = Config::load(&ConfigSource::text(text), "STARTD", None).unwrap();
            assert_eq!(ProgramSettings::read(&config).unwrap().with_resources(&config, &total).is_ok(), is_accepted);
        }
    }

    #[test]
    fn limits_may_be_expressions_of_the_slot_and_the_job() {
        let text = "CGROUP_MEMORY_LIMIT_POLICY = custom\nCGROUP_HARD_MEMORY_LIMIT_EXPR = Memory * TARGET.Factor\n\
                    STARTER_RLIMIT_AS = Memory + TARGET.Factor\nJOB_RENICE_INCREMENT = Factor * 20\n\
                    MOUNT_UNDER_SCRATCH = ifThenElse(Factor > 1, \"/usr/bin,/usr,/absent\", \"\")";
        let settings =
            ProgramSettings::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        let resources = Resources(vec![SlotResource { name: "".into(), amount: 100, ids: None }; 3]);
        let slot = Ad::builder().set("Memory", 100).build();
        let limits = |job: &Ad| {
            (
                settings.memory_limit(&resources, &slot, job),
                settings.address_space(&slot, job),
                settings.niceness(&slot, job),
            )
        };
        let job = Ad::builder().set("Factor", 1.5).build();
        assert_eq!(limits(&job), (Some(150), Some(101 << 20), 19));
        assert_eq!(settings.under_scratch(&job), Some(vec!["/usr".into()]));
        assert_eq!(limits(&Ad::default()), (Some(100), None, 10));
        assert_eq!(settings.under_scratch(&Ad::default()), None);
    }
}
