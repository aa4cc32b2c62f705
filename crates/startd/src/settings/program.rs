//! The knobs that say how a job's program is started, confined and measured.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, path_from_text};
use eyrie_config::{BadKnob, Config};
use eyrie_exec::{
    CgroupLimits, EVICTION_WINDOW, GpuDevices, Isolation, IsolationAbilities, own_environment, parse_path_list,
};
use eyrie_host::now;
use eyrie_os_user::can_switch_ids;

use super::resource_variables::ResourceVariables;
use crate::resources::{Resources, SlotResource};

const MOUNT_UNDER_SCRATCH: &str = "MOUNT_UNDER_SCRATCH";
const STARTER_HIDE_GPU_DEVICES: &str = "STARTER_HIDE_GPU_DEVICES";
const DEFAULT_CPU_OVERRUN_FACTOR: f64 = 1.5;
const DEFAULT_CPU_OVERRUN_TIME: Duration = Duration::from_secs(300);

pub(crate) struct ProgramSettings {
    /// The variables that every job gets, unless it sets them itself.
    pub(crate) environment: Vec<(String, String)>,
    /// The folder of HTCondor's tools.
    pub(crate) bin: Option<String>,
    pub(crate) sets_home: bool,
    /// The variables that get the slot's number of cores.
    pub(crate) thread_variables: Vec<String>,
    resource_variables: Vec<ResourceVariables>,
    pub(crate) wrapper: Option<PathBuf>,
    niceness: Option<Expr>,
    address_space_mib: Option<Expr>,
    pub(crate) forbids_setuid: bool,
    /// What jobs find empty, besides the startd's keys.
    pub(crate) hidden_paths: Vec<PathBuf>,
    /// This is empty if no device is to be hidden.
    gpu_devices: GpuDevices,
    mount_under_scratch: MountUnderScratch,
    /// Where FS authentication makes its files. It is `None` if the administrator has asked for private folders by name.
    pub(crate) fs_authentication_folder: Option<PathBuf>,
    pub(crate) has_private_shm: bool,
    /// The isolation of a job whose schedd is on this host.
    pub(crate) isolation: Option<Isolation>,
    /// The isolation of any other job.
    pub(crate) remote_isolation: Option<Isolation>,
    memory_limit_policy: MemoryLimitPolicy,
    allows_swap: bool,
    pub(crate) memory_usage_metric: Expr,
    /// A job whose cores the kernel does not limit may use this many times its slot's cores.
    pub(crate) cpu_overrun_factor: f64,
    /// For how long it may use more than that. `None` is for ever.
    pub(crate) cpu_overrun_time: Option<Duration>,
    pub(crate) eviction_window: Duration,
}

/// The folders of which each job gets its own, such as `/tmp`.
enum MountUnderScratch {
    Fixed(Vec<PathBuf>),
    OfJob(Expr),
}

/// `CGROUP_MEMORY_LIMIT_POLICY`, which also holds where there are no cgroups.
enum MemoryLimitPolicy {
    Unlimited,
    SlotsMemory,
    /// An expression that gives MiB.
    Custom(Expr),
}

impl ProgramSettings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |knob, default| Ok(config.optional(knob)?.unwrap_or(default));
        let mut environment = config.environment("STARTER_JOB_ENVIRONMENT")?;
        if config.boolean("JOB_INHERITS_STARTER_ENVIRONMENT")? {
            environment.splice(..0, own_environment());
        }
        let wrapper = config.optional::<PathBuf>("USER_JOB_WRAPPER")?;
        let fs_local_dir = config.optional::<PathBuf>("FS_LOCAL_DIR")?.unwrap_or("/tmp".into());
        let isolation = read_isolation(config, wrapper.clone())?;
        let isolates_all = config.optional::<bool>("EYRIE_ISOLATE_JOBS")?;
        let isolates_remote = flag("EYRIE_ISOLATE_REMOTE_JOBS", !can_switch_ids() && !shares_files_with_jobs(config)?)?;
        let hides_gpus = flag(STARTER_HIDE_GPU_DEVICES, true)?;
        let memory_usage_metric = config.optional("MEMORY_USAGE_METRIC")?;
        let cpu_overrun_time = config.optional("EYRIE_CPU_OVERRUN_TIME")?.unwrap_or(DEFAULT_CPU_OVERRUN_TIME);
        Ok(Self {
            environment,
            bin: config.get("BIN")?,
            sets_home: flag("STARTER_SETS_HOME_ENV", true)?,
            thread_variables: config.list("STARTER_NUM_THREADS_ENV_VARS")?,
            resource_variables: Vec::new(),
            isolation: isolates_all.unwrap_or(false).then(|| isolation.clone().without_own_home()),
            remote_isolation: isolates_all.unwrap_or(isolates_remote).then(|| isolation.without_own_home()),
            wrapper,
            niceness: config.optional("JOB_RENICE_INCREMENT")?,
            address_space_mib: config.optional("STARTER_RLIMIT_AS")?,
            forbids_setuid: flag("DISABLE_SETUID", false)?,
            hidden_paths: read_paths(config, "EYRIE_HIDE_FROM_JOBS")?,
            gpu_devices: if hides_gpus { GpuDevices::of_this_machine() } else { GpuDevices::default() },
            mount_under_scratch: MountUnderScratch::read(config)?,
            fs_authentication_folder: if config.is_set(MOUNT_UNDER_SCRATCH) {
                None
            } else {
                fs_local_dir.canonicalize().ok()
            },
            has_private_shm: flag("MOUNT_PRIVATE_DEV_SHM", true)?,
            memory_limit_policy: MemoryLimitPolicy::read(config)?,
            allows_swap: !flag("DISABLE_SWAP_FOR_JOB", true)?,
            memory_usage_metric: memory_usage_metric
                .ok_or_else(|| config.bad("MEMORY_USAGE_METRIC", "expected an expression"))?,
            cpu_overrun_factor: config.optional("EYRIE_CPU_OVERRUN_FACTOR")?.unwrap_or(DEFAULT_CPU_OVERRUN_FACTOR),
            cpu_overrun_time: (!cpu_overrun_time.is_zero()).then_some(cpu_overrun_time),
            eviction_window: config.optional("EYRIE_EVICTION_WINDOW")?.unwrap_or(EVICTION_WINDOW),
        })
    }

    /// Reads the knobs that depend on the machine's custom resources.
    pub(super) fn read_resource_knobs(&mut self, config: &Config, total: &Resources) -> Result<(), BadKnob> {
        let must_hide_gpus =
            config.is_set(STARTER_HIDE_GPU_DEVICES) && config.optional(STARTER_HIDE_GPU_DEVICES)? == Some(true);
        let can_hide =
            |gpus| self.other_devices(gpus).is_some() && IsolationAbilities::of_this_machine().mounts.is_ok();
        if must_hide_gpus && total.gpus().is_some_and(|gpus| gpus.amount > 1 && !can_hide(gpus)) {
            let problem = "Eyrie keeps a job that has GPUs from the others only by its environment, unless jobs can have \
                           mounts and each id in MACHINE_RESOURCE_GPUs is a UUID of /proc/driver/nvidia/gpus; list those, \
                           unset the knob, or add STARTD to EYRIE_STOCK_DAEMONS";
            return Err(config.bad(STARTER_HIDE_GPU_DEVICES, problem));
        }
        self.resource_variables = ResourceVariables::read_all(config, total)?;
        Ok(())
    }

    /// The variables that tell a job which units of the custom resources are its own.
    pub(crate) fn resource_variables(&self, resources: &Resources) -> impl Iterator<Item = (String, String)> {
        self.resource_variables.iter().flat_map(|variables| variables.of_job(resources))
    }

    /// The GPU devices that a job with these resources is not to open.
    pub(crate) fn hidden_devices(&self, resources: &Resources) -> Vec<PathBuf> {
        match resources.gpus() {
            // If the device of one of its GPUs is not known, any device might be the job's, so none is hidden.
            Some(gpus) if gpus.amount > 0 => self.other_devices(gpus).unwrap_or_default(),
            _ => self.gpu_devices.all().to_vec(),
        }
    }

    pub(crate) fn cgroup_limits(&self, resources: &Resources, slot: &Ad, job: &Ad) -> CgroupLimits {
        let memory_bytes = self.memory_limit_mib(resources, slot, job).map(|limit| limit.saturating_mul(1 << 20));
        CgroupLimits { cpus: resources.cpus(), memory_bytes, allows_swap: self.allows_swap }
    }

    /// The memory that a job may use. A custom limit of zero means none, and one that is no number means the slot's.
    pub(crate) fn memory_limit_mib(&self, resources: &Resources, slot: &Ad, job: &Ad) -> Option<i64> {
        let limit = match &self.memory_limit_policy {
            MemoryLimitPolicy::Unlimited => return None,
            MemoryLimitPolicy::SlotsMemory => return Some(resources.memory_mib()),
            MemoryLimitPolicy::Custom(limit) => eval_number(limit, slot, job),
        };
        let limit = limit.filter(|limit| *limit >= 0).unwrap_or(resources.memory_mib());
        (limit > 0).then_some(limit)
    }

    pub(crate) fn address_space_bytes(&self, slot: &Ad, job: &Ad) -> Option<u64> {
        let mebibytes = u64::try_from(eval_number(self.address_space_mib.as_ref()?, slot, job)?).ok()?;
        mebibytes.checked_mul(1 << 20).filter(|bytes| *bytes > 0)
    }

    /// As in HTCondor, the niceness is 10 if the knob's expression gives no number.
    pub(crate) fn niceness(&self, slot: &Ad, job: &Ad) -> i32 {
        let Some(niceness) = &self.niceness else { return 0 };
        eval_number(niceness, job, slot).unwrap_or(10).clamp(0, 19) as i32
    }

    /// Returns `None` if the knob is an expression that gives no list of absolute paths for this job.
    pub(crate) fn mount_under_scratch(&self, job: &Ad) -> Option<Vec<PathBuf>> {
        match &self.mount_under_scratch {
            MountUnderScratch::Fixed(folders) => Some(folders.clone()),
            MountUnderScratch::OfJob(expr) => {
                real_folders(expr.eval(&EvalContext::for_policy(now()).my(job)).as_str()?)
            }
        }
    }

    fn other_devices(&self, gpus: &SlotResource) -> Option<Vec<PathBuf>> {
        self.gpu_devices.other_than(gpus.ids.as_deref()?)
    }
}

impl MountUnderScratch {
    /// The knob is a list of folders, or an expression that gives one.
    fn read(config: &Config) -> Result<Self, BadKnob> {
        let text = config.get(MOUNT_UNDER_SCRATCH)?.unwrap_or_default();
        let folders = match Expr::parse(&text) {
            Ok(expr) => match expr.as_literal() {
                Some(list) => list.as_str().and_then(real_folders),
                None => return Ok(Self::OfJob(expr)),
            },
            Err(_) => real_folders(&text),
        };
        folders.map(Self::Fixed).ok_or_else(|| config.bad(MOUNT_UNDER_SCRATCH, "expected absolute paths"))
    }
}

impl MemoryLimitPolicy {
    fn read(config: &Config) -> Result<Self, BadKnob> {
        const KNOB: &str = "CGROUP_MEMORY_LIMIT_POLICY";
        let custom = config.optional("CGROUP_HARD_MEMORY_LIMIT_EXPR")?;
        match config.get(KNOB)?.map(|policy| policy.to_lowercase()).as_deref() {
            None | Some("none") => Ok(Self::Unlimited),
            Some("hard") => Ok(Self::SlotsMemory),
            Some("custom") => Ok(custom.map_or(Self::Unlimited, Self::Custom)),
            Some(_) => Err(config.bad(KNOB, "expected hard, custom or none")),
        }
    }
}

fn eval_number(expr: &Expr, my: &Ad, target: &Ad) -> Option<i64> {
    let value = expr.eval(&EvalContext::for_policy(now()).my(my).target(target));
    value.as_int().or(value.as_real().map(|real| real as i64))
}

/// The listed folders that exist, with their links resolved, less those that lie within another of them.
/// Returns `None` if one is not absolute.
fn real_folders(list: &str) -> Option<Vec<PathBuf>> {
    let named = Vec::from_iter(list.split([',', ' ']).filter(|folder| !folder.is_empty()).map(path_from_text));
    if !named.iter().all(|folder| folder.is_absolute()) {
        return None;
    }
    let real = named.iter().filter_map(|folder| folder.canonicalize().ok()).filter(|folder| folder.is_dir());
    let mut folders = Vec::from_iter(BTreeSet::from_iter(real));
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    Some(folders)
}

fn read_paths(config: &Config, knob: &str) -> Result<Vec<PathBuf>, BadKnob> {
    parse_path_list(&config.get(knob)?.unwrap_or_default()).map_err(|why| config.bad(knob, why))
}

fn read_isolation(config: &Config, wrapper: Option<PathBuf>) -> Result<Isolation, BadKnob> {
    let shared_paths = |knob| {
        let paths = read_paths(config, knob)?;
        if paths.iter().any(|path| path.canonicalize().is_ok_and(|real| real.parent().is_none())) {
            let problem = "an isolated job cannot be given all of /; name the folders, or turn isolation off";
            return Err(config.bad(knob, problem));
        }
        Ok(paths)
    };
    let mut isolation = Isolation::with_system_folders();
    isolation.readable.extend(shared_paths("EYRIE_JOBS_MAY_READ")?.into_iter().chain(wrapper));
    isolation.writable = shared_paths("EYRIE_JOBS_MAY_WRITE")?;
    Ok(isolation)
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
    use crate::resources::GPUS;

    #[test]
    fn remote_jobs_are_isolated_without_root_unless_the_config_shares_files_with_them() {
        for (text, expected) in [
            ("", (false, !can_switch_ids())),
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
        let total = Resources { all: vec![gpus; 4] };
        for (text, is_accepted) in [("", true), ("STARTER_HIDE_GPU_DEVICES = True", false)] {
            let config = Config::load(&ConfigSource::text(text), "STARTD", None).unwrap();
            assert_eq!(
                ProgramSettings::read(&config).unwrap().read_resource_knobs(&config, &total).is_ok(),
                is_accepted
            );
        }
    }

    #[test]
    fn limits_may_be_expressions_of_the_slot_and_the_job() {
        let text = "CGROUP_MEMORY_LIMIT_POLICY = custom\nCGROUP_HARD_MEMORY_LIMIT_EXPR = Memory * TARGET.Factor\n\
                    STARTER_RLIMIT_AS = Memory + TARGET.Factor\nJOB_RENICE_INCREMENT = Factor * 20\n\
                    MOUNT_UNDER_SCRATCH = ifThenElse(Factor > 1, \"/usr/bin,/usr,/absent\", \"\")";
        let settings =
            ProgramSettings::read(&Config::load(&ConfigSource::text(text), "STARTD", None).unwrap()).unwrap();
        let resources = Resources { all: vec![SlotResource { name: "".into(), amount: 100, ids: None }; 3] };
        let slot = Ad::builder().set("Memory", 100).build();
        let limits = |job: &Ad| {
            (
                settings.memory_limit_mib(&resources, &slot, job),
                settings.address_space_bytes(&slot, job),
                settings.niceness(&slot, job),
            )
        };
        let job = Ad::builder().set("Factor", 1.5).build();
        assert_eq!(limits(&job), (Some(150), Some(101 << 20), 19));
        assert_eq!(settings.mount_under_scratch(&job), Some(vec!["/usr".into()]));
        assert_eq!(limits(&Ad::default()), (Some(100), None, 10));
        assert_eq!(settings.mount_under_scratch(&Ad::default()), None);
    }
}
