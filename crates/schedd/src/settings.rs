//! The schedd's knobs.

pub(crate) mod flocking;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::Daemon;
use eyrie_queue::QueueSettings;
use flocking::FlockSettings;
use parking_lot::RwLock;

use crate::access::QueueAccess;
use crate::database::{JobQueueLogSettings, QUEUE_FILE, import_obstacle};
use crate::history::HistoryFile;
use crate::throttle::ThrottleRate;
use crate::user_file::read_directory_access;

/// The settings in force, which a reconfig replaces. Each part of the schedd has a clone.
#[derive(Clone)]
pub(crate) struct SharedSettings(Arc<RwLock<Arc<ScheddSettings>>>);

/// The knobs of the schedd and of its shadows. [`ScheddSettings::read`] names the knob behind each field.
pub struct ScheddSettings {
    pub(crate) name: Option<String>,
    pub(crate) spool: PathBuf,
    pub(crate) directory_access: eyrie_transfer::DirectoryAccess,
    /// `None` if `JOB_QUEUE_LOG` is set to nothing.
    pub(crate) job_queue_log: Option<JobQueueLogSettings>,
    pub(crate) history: Option<HistoryFile>,
    /// Jobs of the scheduler universe are told of these.
    pub(crate) address_file: Option<PathBuf>,
    pub(crate) ad_file: Option<PathBuf>,
    pub(crate) scheduler_universe_niceness: i32,
    /// Where tools that root runs look for the address.
    pub(crate) super_address_file: Option<PathBuf>,
    /// What the `Requirements` of the scheduler universe read of this host.
    pub(crate) host_ad: Ad,
    pub(crate) uid_domain: String,
    pub(crate) accounting_domain: String,
    pub(crate) access: QueueAccess,
    /// Admission, policy and rounding.
    pub(crate) queue: Arc<QueueSettings>,
    /// `None` to never look at idle and held jobs.
    pub(crate) policy_interval: Option<Duration>,
    pub(crate) only_my_jobs: bool,
    pub(crate) user_log_sync: UserLogSync,

    pub(crate) update_interval: Duration,
    pub(crate) min_interval: Duration,
    pub(crate) send_reschedule: bool,
    pub(crate) added_significant: Vec<Name>,
    pub(crate) removed_significant: Vec<Name>,
    pub(crate) match_password: bool,
    pub(crate) admits_root: bool,
    pub(crate) flock: FlockSettings,
    /// Between two looks at the instances of EC2 jobs.
    pub(crate) ec2_probe_interval: Duration,

    pub(crate) max_running: usize,
    pub(crate) job_start_rate: ThrottleRate,
    pub(crate) job_stop_rate: ThrottleRate,
    pub(crate) claim_leftovers: bool,
    pub(crate) claim_timeout: Duration,
    pub(crate) contact_timeout: Duration,
    pub(crate) alive_interval: Duration,
    pub(crate) default_lease: i64,
    /// The slot's attributes that a job keeps as `MachineAttr<Name>0`, and for how many runs.
    pub(crate) machine_attributes: Vec<String>,
    pub(crate) machine_history: i64,
    /// How many quick failures in a row set a worker aside; 0 for never.
    pub(crate) set_aside_after: usize,
    pub(crate) set_aside_for: Duration,

    pub(crate) max_uploads: usize,
    pub(crate) max_downloads: usize,
    pub(crate) bytes_to_queue: Option<u64>,
    pub(crate) max_input_mb: Option<Expr>,
    pub(crate) max_output_mb: Option<Expr>,

    pub(crate) start_scheduler_universe: Option<Expr>,
    pub(crate) max_scheduler_jobs_per_owner: i64,
    /// Why this config cannot be served. Only the schedd's own start fails for it.
    pub(crate) obstacle: Option<BadKnob>,
}

/// `ENABLE_USERLOG_FSYNC`
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UserLogSync {
    Never,
    EachWrite,
}

impl SharedSettings {
    pub(crate) fn new(settings: ScheddSettings) -> Self {
        Self(Arc::new(RwLock::new(settings.into())))
    }

    pub(crate) fn get(&self) -> Arc<ScheddSettings> {
        self.0.read().clone()
    }

    pub(crate) fn replace(&self, settings: ScheddSettings) {
        *self.0.write() = settings.into();
    }
}

impl ScheddSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let count = |knob| config.integer(knob).map(|count| count.max(0) as usize);
        let positive = |knob, default| positive_duration(config, knob, default);
        let names = |knob| config.list(knob).map(|names| names.iter().map(|name| Name::new(name)).collect());
        let update_interval = positive("SCHEDD_INTERVAL", 300)?;
        Ok(Self {
            name: config.optional("SCHEDD_NAME")?,
            spool: config.path("SPOOL")?,
            directory_access: read_directory_access(config)?,
            job_queue_log: job_queue_log(config)?,
            history: HistoryFile::read(config)?,
            address_file: config.optional("SCHEDD_ADDRESS_FILE")?,
            scheduler_universe_niceness: config
                .optional::<i64>("SCHED_UNIV_RENICE_INCREMENT")?
                .unwrap_or(0)
                .clamp(0, 19) as i32,
            ad_file: config.optional("SCHEDD_DAEMON_AD_FILE")?,
            super_address_file: config.optional("SCHEDD_SUPER_ADDRESS_FILE")?,
            host_ad: host_ad(config)?,
            uid_domain: config.text("UID_DOMAIN")?,
            accounting_domain: config.text("ACCOUNTING_DOMAIN")?,
            access: QueueAccess::read(config)?,
            queue: Arc::new(QueueSettings::read(config)?),
            policy_interval: Some(config.seconds("PERIODIC_EXPR_INTERVAL")?).filter(|interval| !interval.is_zero()),
            only_my_jobs: config.boolean("CONDOR_Q_ONLY_MY_JOBS")?,
            user_log_sync: if config.boolean("ENABLE_USERLOG_FSYNC")? {
                UserLogSync::EachWrite
            } else {
                UserLogSync::Never
            },

            update_interval,
            flock: FlockSettings::read(config, update_interval)?,
            ec2_probe_interval: positive("GRIDMANAGER_JOB_PROBE_INTERVAL", 60)?,
            min_interval: config.seconds("SCHEDD_MIN_INTERVAL")?.max(Duration::from_millis(100)),
            send_reschedule: config.boolean("SCHEDD_SEND_RESCHEDULE")?,
            added_significant: names("ADD_SIGNIFICANT_ATTRIBUTES")?,
            removed_significant: names("REMOVE_SIGNIFICANT_ATTRIBUTES")?,
            admits_root: config.optional("EYRIE_ROOT_MAY_SUBMIT")?.unwrap_or(false),
            match_password: config.boolean("SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION")?,

            max_running: count("MAX_JOBS_RUNNING")?,
            job_start_rate: throttle_rate(config, "JOB_START_COUNT", "JOB_START_DELAY")?,
            job_stop_rate: throttle_rate(config, "JOB_STOP_COUNT", "JOB_STOP_DELAY")?,
            claim_leftovers: config.boolean("CLAIM_PARTITIONABLE_LEFTOVERS")?,
            claim_timeout: positive("REQUEST_CLAIM_TIMEOUT", 1800)?,
            contact_timeout: positive("STARTD_CONTACT_TIMEOUT", 45)?,
            alive_interval: positive("ALIVE_INTERVAL", 300)?,
            default_lease: config.optional("JOB_DEFAULT_LEASE_DURATION")?.unwrap_or(0),
            machine_attributes: config.list("SYSTEM_JOB_MACHINE_ATTRS")?,
            machine_history: config.integer("SYSTEM_JOB_MACHINE_ATTRS_HISTORY_LENGTH")?,
            set_aside_after: config.optional("EYRIE_SET_ASIDE_AFTER")?.unwrap_or(5),
            set_aside_for: positive("EYRIE_SET_ASIDE_FOR", 600)?,

            max_uploads: count("MAX_CONCURRENT_UPLOADS")?,
            max_downloads: count("MAX_CONCURRENT_DOWNLOADS")?,
            bytes_to_queue: config.bytes("BYTES_REQUIRED_TO_QUEUE_FOR_TRANSFER")?,
            max_input_mb: config.optional("MAX_TRANSFER_INPUT_MB")?,
            max_output_mb: config.optional("MAX_TRANSFER_OUTPUT_MB")?,

            start_scheduler_universe: config.optional("START_SCHEDULER_UNIVERSE")?,
            max_scheduler_jobs_per_owner: config.integer("MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER")?,
            obstacle: eyrie_support::refused_knobs(config).into_iter().next(),
        })
    }

    /// What keeps a schedd from starting with this config.
    pub fn obstacle(&self) -> Option<&BadKnob> {
        self.obstacle.as_ref()
    }

    /// What on this host would keep the schedd from starting. It reads a stock schedd's queue, and changes nothing.
    pub fn check_host(&self, config: &Config) -> Vec<BadKnob> {
        let own = self.spool.join(QUEUE_FILE);
        let obstacle = self.job_queue_log.as_ref().and_then(|log| import_obstacle(&own, &log.path));
        Vec::from_iter(obstacle.map(|why| config.bad("JOB_QUEUE_LOG", why)))
    }

    /// The most claims that the schedd holds at once. Each running job takes a file descriptor.
    pub(crate) fn max_claims(&self, daemon: &Daemon) -> usize {
        self.max_running.min(daemon.client().max_connections())
    }
}

/// At least a second.
fn positive_duration(config: &Config, knob: &str, default_seconds: u64) -> Result<Duration, BadKnob> {
    Ok(config.optional(knob)?.unwrap_or(Duration::from_secs(default_seconds)).max(Duration::from_secs(1)))
}

fn throttle_rate(config: &Config, count_knob: &str, delay_knob: &str) -> Result<ThrottleRate, BadKnob> {
    let count = config.optional::<usize>(count_knob)?.unwrap_or(1).max(1);
    Ok(ThrottleRate { count, delay: config.optional(delay_knob)?.unwrap_or_default() })
}

fn job_queue_log(config: &Config) -> Result<Option<JobQueueLogSettings>, BadKnob> {
    const KNOB: &str = "EYRIE_WRITE_JOB_QUEUE_LOG";
    let is_wanted: Option<bool> = config.optional(KNOB)?;
    let has_router = config.list("DAEMON_LIST")?.iter().any(|daemon| daemon.eq_ignore_ascii_case("JOB_ROUTER"));
    match config.optional("JOB_QUEUE_LOG")? {
        Some(path) => Ok(Some(JobQueueLogSettings { path, is_live: is_wanted.unwrap_or(has_router) })),
        None if is_wanted == Some(true) => {
            Err(config.bad(KNOB, "JOB_QUEUE_LOG is empty, so there is no file to write"))
        }
        None => Ok(None),
    }
}

fn host_ad(config: &Config) -> Result<Ad, BadKnob> {
    let mut ad = Ad::builder();
    ad.set("Arch", config.text("ARCH")?).set("OpSys", config.text("OPSYS")?);
    ad.set("Cpus", config.integer("DETECTED_CPUS")?).set("Memory", config.integer("DETECTED_MEMORY")?);
    Ok(ad.build())
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn the_live_log_is_on_when_asked_for_or_with_a_job_router_and_needs_a_file() {
        let is_live = |text: &str| {
            let config = Config::load(&ConfigSource::text(text), "SCHEDD", None).unwrap();
            job_queue_log(&config).map(|log| log.is_some_and(|log| log.is_live)).ok()
        };
        assert_eq!(is_live("DAEMON_LIST = SCHEDD"), Some(false));
        assert_eq!(is_live("EYRIE_WRITE_JOB_QUEUE_LOG = true"), Some(true));
        assert_eq!(is_live("DAEMON_LIST = SCHEDD, job_router"), Some(true));
        assert_eq!(is_live("DAEMON_LIST = JOB_ROUTER\nEYRIE_WRITE_JOB_QUEUE_LOG = false"), Some(false));
        assert_eq!(is_live("EYRIE_WRITE_JOB_QUEUE_LOG = true\nJOB_QUEUE_LOG ="), None);
    }
}
