//! The schedd's knobs.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::collectors;
use eyrie_wire::Address;

use crate::access::Access;
use crate::admission::Rules;
use crate::flock;
use crate::flock::near::Preferences;
use crate::history::HistoryFile;
use crate::ledger::JobQueueLogSettings;
use crate::pace::Rate;
use crate::policy::Policy;
use crate::queue::Stop;

pub struct ScheddSettings {
    pub(crate) name: Option<String>,
    pub(crate) spool: PathBuf,
    pub(crate) files: eyrie_transfer::DirectoryAccess,
    /// A stock schedd's queue, which is imported when there is none of Eyrie's.
    pub(crate) stock_queue: Option<JobQueueLogSettings>,
    pub(crate) history: Option<HistoryFile>,
    /// Jobs of the scheduler universe are told of these.
    pub(crate) address_file: Option<PathBuf>,
    pub(crate) ad_file: Option<PathBuf>,
    pub(crate) scheduler_universe_niceness: i32,
    /// Where tools that root runs look for the address.
    pub(crate) super_address_file: Option<PathBuf>,
    /// What the `Requirements` of the scheduler universe read of this host.
    pub(crate) host: Ad,
    pub(crate) uid_domain: String,
    pub(crate) accounting_domain: String,
    pub(crate) access: Access,
    pub(crate) admission: Rules,
    pub(crate) policy: Policy,
    /// `None` to never look at idle and held jobs.
    pub(crate) policy_interval: Option<Duration>,
    pub(crate) removal: Stop,
    pub(crate) only_my_jobs: bool,
    pub(crate) sync_event_logs: bool,

    pub(crate) update_interval: Duration,
    pub(crate) min_interval: Duration,
    pub(crate) send_reschedule: bool,
    pub(crate) significant: Vec<Name>,
    pub(crate) insignificant: Vec<Name>,
    pub(crate) match_password: bool,
    pub(crate) admits_root: bool,
    /// Each collector as it is written, which is its name in ads.
    pub(crate) flock_to: Vec<(String, Address)>,
    pub(crate) flocking: flock::Terms,
    pub(crate) preferences: Preferences,
    /// Between two looks at the instances of EC2 jobs.
    pub(crate) cloud_interval: Duration,

    pub(crate) max_running: usize,
    pub(crate) starts: Rate,
    pub(crate) stops: Rate,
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

    pub(crate) start_here: Option<Expr>,
    pub(crate) max_here_per_owner: i64,
    /// Why this config cannot be served. Only the schedd's own start fails for it.
    pub(crate) obstacle: Option<BadKnob>,
}

impl ScheddSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let count = |knob| config.integer(knob).map(|count| count.max(0) as usize);
        let seconds = |knob, usual| config.optional(knob).map(|set| set.unwrap_or(Duration::from_secs(usual)));
        let positive = |knob, usual| seconds(knob, usual).map(|time| time.max(Duration::from_secs(1)));
        let names = |knob| config.list(knob).map(|names| names.iter().map(|name| Name::new(name)).collect());
        let rate = |what| {
            let count = config.optional::<usize>(&format!("JOB_{what}_COUNT"))?.unwrap_or(1).max(1);
            Ok::<_, BadKnob>(Rate { count, every: config.optional(&format!("JOB_{what}_DELAY"))?.unwrap_or_default() })
        };
        let far = config.list("FLOCK_COLLECTOR_HOSTS")?.into_iter().zip(collectors(config, "FLOCK_COLLECTOR_HOSTS")?);
        let flock_to = Vec::from_iter(far.take(if config.boolean("FLOCK_BY_DEFAULT")? { usize::MAX } else { 0 }));
        let update_interval = positive("SCHEDD_INTERVAL", 300)?;
        let preferences = Preferences::read(config, &flock_to)?;
        // Offers can be compared only if every pool is asked.
        let least_step = if preferences.rank.is_some() { flock_to.len() } else { 1 };
        Ok(Self {
            name: config.optional("SCHEDD_NAME")?,
            spool: config.path("SPOOL")?,
            files: crate::user_file::read_policy(config)?,
            stock_queue: job_queue_log(config)?,
            history: HistoryFile::read(config)?,
            address_file: config.optional("SCHEDD_ADDRESS_FILE")?,
            scheduler_universe_niceness: config
                .optional::<i64>("SCHED_UNIV_RENICE_INCREMENT")?
                .unwrap_or(0)
                .clamp(0, 19) as i32,
            ad_file: config.optional("SCHEDD_DAEMON_AD_FILE")?,
            super_address_file: config.optional("SCHEDD_SUPER_ADDRESS_FILE")?,
            host: host(config)?,
            uid_domain: config.text("UID_DOMAIN")?,
            accounting_domain: config.text("ACCOUNTING_DOMAIN")?,
            access: Access::read(config)?,
            admission: Rules::read(config)?,
            policy: Policy::read(config)?,
            policy_interval: Some(config.seconds("PERIODIC_EXPR_INTERVAL")?).filter(|interval| !interval.is_zero()),
            removal: if config.boolean("GRACEFULLY_REMOVE_JOBS")? { Stop::Gently } else { Stop::AtOnce },
            only_my_jobs: config.boolean("CONDOR_Q_ONLY_MY_JOBS")?,
            sync_event_logs: config.boolean("ENABLE_USERLOG_FSYNC")?,

            update_interval,
            flocking: flock::Terms {
                pools: flock_to.len(),
                least: count("MIN_FLOCK_LEVEL")?,
                step: count("FLOCK_INCREMENT")?.max(least_step),
                patience: update_interval.saturating_mul(2),
            },
            flock_to,
            preferences,
            cloud_interval: positive("GRIDMANAGER_JOB_PROBE_INTERVAL", 60)?,
            min_interval: config.seconds("SCHEDD_MIN_INTERVAL")?.max(Duration::from_millis(100)),
            send_reschedule: config.boolean("SCHEDD_SEND_RESCHEDULE")?,
            significant: names("ADD_SIGNIFICANT_ATTRIBUTES")?,
            insignificant: names("REMOVE_SIGNIFICANT_ATTRIBUTES")?,
            admits_root: config.optional("EYRIE_ROOT_MAY_SUBMIT")?.unwrap_or(false),
            match_password: config.boolean("SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION")?,

            max_running: count("MAX_JOBS_RUNNING")?,
            starts: rate("START")?,
            stops: rate("STOP")?,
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

            start_here: config.optional("START_SCHEDULER_UNIVERSE")?,
            max_here_per_owner: config.integer("MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER")?,
            obstacle: eyrie_support::refused_knobs(config).into_iter().next(),
        })
    }

    /// What keeps a schedd from starting with this config.
    pub fn obstacle(&self) -> Option<&BadKnob> {
        self.obstacle.as_ref()
    }

    /// What on this host would keep the schedd from starting. It reads a stock schedd's queue, and changes nothing.
    pub fn check_host(&self, config: &Config) -> Vec<BadKnob> {
        let own = self.spool.join(crate::QUEUE_FILE);
        let obstacle = self.stock_queue.as_ref().and_then(|stock| crate::ledger::import_obstacle(&own, &stock.path));
        Vec::from_iter(obstacle.map(|why| config.bad("JOB_QUEUE_LOG", why)))
    }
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

fn host(config: &Config) -> Result<Ad, BadKnob> {
    let mut ad = Ad::builder();
    ad.set("Arch", config.text("ARCH")?).set("OpSys", config.text("OPSYS")?);
    ad.set("Cpus", config.integer("DETECTED_CPUS")?).set("Memory", config.integer("DETECTED_MEMORY")?);
    Ok(ad.build())
}
