//! The knobs for running a job, most of which HTCondor's starter reads.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};

use super::program::ProgramSettings;
use super::slot_users::SlotUsers;

const DEFAULT_UPDATE_INTERVAL: Duration = Duration::from_secs(300);

pub(crate) struct StarterSettings {
    /// The folder that holds the jobs' scratch folders.
    pub(crate) execute: PathBuf,
    pub(crate) uid_domain: String,
    pub(crate) filesystem_domain: String,
    pub(crate) slot_users: SlotUsers,
    pub(crate) allows_run_as_owner: bool,
    /// Whether any schedd that names this `UID_DOMAIN` is believed.
    pub(crate) trusts_uid_domain: bool,
    /// Whether a schedd on this host that names this `UID_DOMAIN` is believed.
    pub(crate) trusts_local_uid_domain: bool,
    pub(crate) program: ProgramSettings,
    pub(crate) plugins: Vec<PathBuf>,
    pub(crate) plugin_timeout: Duration,
    /// How soon a shadow first hears what its job has used, and how often after that.
    pub(crate) initial_update_interval: Duration,
    pub(crate) update_interval: Duration,
    pub(crate) base_cgroup: Option<String>,
    pub(crate) enforces_disk_limits: bool,
}

impl StarterSettings {
    pub(super) fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |knob, default| Ok(config.optional(knob)?.unwrap_or(default));
        let base_cgroup = config.get("BASE_CGROUP")?;
        if base_cgroup.as_ref().is_some_and(|name| name.contains(['/', '.'])) {
            let problem = "it must be one plain name; Eyrie makes it within the startd's own cgroup";
            return Err(config.bad("BASE_CGROUP", problem));
        }
        let update_interval = config.optional::<Duration>("STARTER_UPDATE_INTERVAL")?.filter(|time| !time.is_zero());
        Ok(Self {
            execute: std::path::absolute(config.path("EXECUTE")?).map_err(|why| config.bad("EXECUTE", why))?,
            uid_domain: config.text("UID_DOMAIN")?,
            filesystem_domain: config.text("FILESYSTEM_DOMAIN")?,
            slot_users: SlotUsers::read(config)?,
            allows_run_as_owner: flag("STARTER_ALLOW_RUNAS_OWNER", true)?,
            trusts_uid_domain: flag("TRUST_UID_DOMAIN", false)?,
            trusts_local_uid_domain: flag("TRUST_LOCAL_UID_DOMAIN", true)?,
            program: ProgramSettings::read(config)?,
            plugins: config.list("FILETRANSFER_PLUGINS")?.into_iter().map(PathBuf::from).collect(),
            plugin_timeout: config.seconds("MAX_FILE_TRANSFER_PLUGIN_LIFETIME")?,
            initial_update_interval: config.seconds("STARTER_INITIAL_UPDATE_INTERVAL")?,
            update_interval: update_interval.unwrap_or(DEFAULT_UPDATE_INTERVAL),
            base_cgroup,
            enforces_disk_limits: flag("STARTD_ENFORCE_DISK_LIMITS", false)?,
        })
    }
}
