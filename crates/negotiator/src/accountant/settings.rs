//! The accountant's knobs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_matchmaker::GroupTree;
use eyrie_security::UserMap;

use super::edit::WORST_PRIORITY;

pub(crate) struct AccountantSettings {
    /// The accountant's database.
    pub(crate) file: PathBuf,
    /// `ACCOUNTANT_DATABASE_FILE`, which is HTCondor's own. It is imported when there is no database yet.
    pub(super) htcondor_file: Option<PathBuf>,
    /// Whether `htcondor_file` is this negotiator's alone. It is then kept up to date, and read whenever it is the newer.
    pub(super) owns_htcondor_file: bool,
    /// Whether `condor_replication` carries `htcondor_file` to other central managers.
    pub(super) is_replicated: bool,
    pub(crate) half_life: Duration,
    pub(crate) advertise: bool,
    pub(super) groups: Arc<GroupTree>,
    default_factor: f64,
    nice_factor: f64,
    remote_factor: f64,
    /// Users of any other domain are remote.
    local_domain: Option<String>,
    /// `PRIORITY_FACTOR_AUTHORIZATION`, which maps a user to the prefixes of the names whose factors they may set.
    factor_setters: UserMap,
}

impl AccountantSettings {
    pub(crate) fn read(config: &Config, groups: Arc<GroupTree>) -> Result<Self, BadKnob> {
        let spool = || config.path("SPOOL").map(|spool| spool.join("Accounts.sqlite"));
        let is_replicated = config.optional("HAD_USE_REPLICATION")?.unwrap_or(false);
        Ok(Self {
            file: config.optional("EYRIE_ACCOUNTS_FILE")?.map_or_else(spool, Ok)?,
            htcondor_file: config.optional("ACCOUNTANT_DATABASE_FILE")?,
            owns_htcondor_file: !config.is_set("EYRIE_ACCOUNTS_FILE")
                || config.is_set("ACCOUNTANT_DATABASE_FILE")
                || is_replicated,
            is_replicated,
            half_life: Duration::from_secs_f64(positive(config, "PRIORITY_HALFLIFE")?),
            advertise: config.optional("NEGOTIATOR_ADVERTISE_ACCOUNTING")?.unwrap_or(true),
            groups,
            default_factor: positive(config, "DEFAULT_PRIO_FACTOR")?,
            nice_factor: positive(config, "NICE_USER_PRIO_FACTOR")?,
            remote_factor: positive(config, "REMOTE_PRIO_FACTOR")?,
            local_domain: config.optional("ACCOUNTANT_LOCAL_DOMAIN")?,
            factor_setters: UserMap::read(config, "NEGOTIATOR", "PRIORITY_FACTOR_AUTHORIZATION")?,
        })
    }

    pub(crate) fn group_names(&self) -> impl Iterator<Item = &str> {
        self.groups.all().iter().map(|group| group.name.as_str())
    }

    /// Whether `asker` may set the priority factor of `user` without being an administrator.
    pub(crate) fn may_set_factor(&self, asker: &str, user: &str) -> bool {
        let prefixes = self.factor_setters.get(asker).unwrap_or_default();
        prefixes.split(',').map(str::trim).any(|prefix| !prefix.is_empty() && user.starts_with(prefix))
    }

    /// The priority factor of a user whose factor no administrator has set.
    pub(super) fn factor(&self, name: &str) -> f64 {
        let domain = name.rsplit_once('@').map_or("", |(_, domain)| domain);
        let group = self.groups.named(name).unwrap_or_else(|| self.groups.of(name));
        match (self.groups.all()[group].factor, &self.local_domain) {
            _ if name.starts_with("nice-user") => self.nice_factor,
            (Some(factor), _) => factor,
            (_, Some(local)) if local != domain => self.remote_factor,
            _ => self.default_factor,
        }
    }
}

fn positive(config: &Config, name: &str) -> Result<f64, BadKnob> {
    let number = config.real(name)?;
    if (1e-6..=WORST_PRIORITY).contains(&number) {
        Ok(number)
    } else {
        Err(config.bad(name, "expected a number from 1e-6 to 1e18"))
    }
}
