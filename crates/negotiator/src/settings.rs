//! Every knob that the negotiator honours.

mod groups;
mod limits;
mod policy;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_matchmaker::MatchPolicy;
use pcre2::bytes::{Regex, RegexBuilder};

use self::policy::period;
use crate::accountant::AccountantSettings;
use crate::pacing::CyclePacing;

pub struct NegotiatorSettings {
    pub(crate) name: Option<String>,
    pub(crate) pacing: CyclePacing,
    /// Whether changes are matched between cycles.
    pub(crate) on_change: bool,
    pub(crate) policy: Arc<MatchPolicy>,
    /// Slots for which this is not true are offered, but add nothing to the pie.
    pub(crate) pool_size_constraint: Option<Expr>,
    pub(crate) submitter_constraint: Option<Expr>,
    /// Schedds leave out the jobs for which this is not true.
    pub(crate) job_constraint: Option<Expr>,
    /// A slot whose startd will shut down within so many seconds is not offered.
    pub(crate) shutdown_margin: i64,
    /// A slot whose job is suspended is charged to nobody.
    pub(crate) discount_suspended: bool,
    pub(crate) demand_unit: DemandUnit,
    pub(crate) inform_startd: bool,
    /// How long a schedd may take over one message.
    pub(crate) timeout: Duration,
    /// How long a schedd may take to send all its requests, and again to take all its matches.
    pub(crate) time_per_schedd: Duration,
    /// Whether to use the session that a submitter ad offers.
    pub(crate) match_password: bool,
    pub(crate) insignificant: RemovedAttributes,
    pub(crate) accounting: AccountantSettings,
    pub(crate) update_interval: Duration,
    pub(crate) update_after_cycle: bool,
    /// How many cycles the negotiator ad describes.
    pub(crate) history_length: usize,
}

/// What a group's demand for quota is counted in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DemandUnit {
    Jobs,
    SlotWeight,
}

/// `REMOVE_SIGNIFICANT_ATTRIBUTES`: job attributes that do not define autoclusters, although slots refer to them.
pub(crate) struct RemovedAttributes {
    names: Vec<String>,
    pattern: Option<Regex>,
}

impl NegotiatorSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        refuse_group_prefix(config)?;
        let groups = Arc::new(groups::read(config)?);
        Ok(Self {
            name: config.optional("NEGOTIATOR_NAME")?.or(config.local_name().map(String::from)),
            pacing: CyclePacing {
                interval: period(config, "NEGOTIATOR_INTERVAL")?,
                min_interval: config.seconds("NEGOTIATOR_MIN_INTERVAL")?,
                delay: config.optional("NEGOTIATOR_CYCLE_DELAY")?.unwrap_or(Duration::from_secs(20)),
            },
            on_change: config.optional("EYRIE_NEGOTIATE_ON_CHANGE")?.unwrap_or(true),
            policy: policy::read(config, groups.clone())?.into(),
            pool_size_constraint: match config.optional("NEGOTIATOR_SLOT_POOLSIZE_CONSTRAINT")? {
                None => config.optional("GROUP_DYNAMIC_MACH_CONSTRAINT")?,
                set => set,
            },
            submitter_constraint: config.optional("NEGOTIATOR_SUBMITTER_CONSTRAINT")?,
            job_constraint: config.optional("NEGOTIATOR_JOB_CONSTRAINT")?,
            shutdown_margin: config.integer("NEGOTIATOR_TRIM_SHUTDOWN_THRESHOLD")?,
            discount_suspended: config.boolean("NEGOTIATOR_DISCOUNT_SUSPENDED_RESOURCES")?,
            demand_unit: if config.boolean("NEGOTIATOR_USE_WEIGHTED_DEMAND")? {
                DemandUnit::SlotWeight
            } else {
                DemandUnit::Jobs
            },
            inform_startd: config.boolean("NEGOTIATOR_INFORM_STARTD")?,
            timeout: period(config, "NEGOTIATOR_TIMEOUT")?,
            time_per_schedd: period(config, "NEGOTIATOR_MAX_TIME_PER_SCHEDD")?,
            match_password: config.boolean("SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION")?,
            insignificant: RemovedAttributes {
                names: config.list("REMOVE_SIGNIFICANT_ATTRIBUTES")?,
                pattern: pattern(config, "REMOVE_SIGNIFICANT_ATTRIBUTES_REGEX")?,
            },
            accounting: AccountantSettings::read(config, groups)?,
            update_interval: period(config, "NEGOTIATOR_UPDATE_INTERVAL")?,
            update_after_cycle: config.boolean("NEGOTIATOR_UPDATE_AFTER_CYCLE")?,
            history_length: config.integer("NEGOTIATION_CYCLE_STATS_LENGTH")?.clamp(0, 100) as usize,
        })
    }
}

impl RemovedAttributes {
    pub(crate) fn contains(&self, name: &Name) -> bool {
        let matches = |pattern: &Regex| pattern.is_match(name.as_str().as_bytes()).unwrap_or(false);
        self.names.iter().any(|listed| name.is(listed)) || self.pattern.as_ref().is_some_and(matches)
    }
}

/// Refuses the user map `GROUP_PREFIX`. With it HTCondor puts submitters into groups by their domain, and so under
/// quotas that Eyrie would not apply.
fn refuse_group_prefix(config: &Config) -> Result<(), BadKnob> {
    const KNOB: &str = "NEGOTIATOR_CLASSAD_USER_MAP_NAMES";
    if !config.list(KNOB)?.iter().any(|name| name == "GROUP_PREFIX") {
        return Ok(());
    }
    let problem = "Eyrie cannot put submitters into groups by the map GROUP_PREFIX. Take it off this list, or add \
                   NEGOTIATOR to EYRIE_STOCK_DAEMONS";
    Err(config.bad(KNOB, problem))
}

fn pattern(config: &Config, name: &str) -> Result<Option<Regex>, BadKnob> {
    let compile = |text: String| RegexBuilder::new().caseless(true).build(&text);
    config.optional(name)?.map(compile).transpose().map_err(|error| config.bad(name, error))
}

#[cfg(test)]
pub(crate) mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    pub(crate) fn settings(text: &str) -> Result<NegotiatorSettings, BadKnob> {
        NegotiatorSettings::read(
            &Config::load(&ConfigSource::text(&format!("SPOOL = /spool\n{text}")), "NEGOTIATOR", None).unwrap(),
        )
    }

    #[test]
    fn of_the_user_maps_only_that_which_renames_submitters_is_refused() {
        assert!(settings("NEGOTIATOR_CLASSAD_USER_MAP_NAMES = Bans").is_ok());
        let error = settings("NEGOTIATOR_CLASSAD_USER_MAP_NAMES = Bans, GROUP_PREFIX").err().unwrap().to_string();
        assert!(error.contains("EYRIE_STOCK_DAEMONS"), "{error}");
    }

    #[test]
    fn values_that_would_break_the_arithmetic_are_refused_by_name() {
        assert_eq!(settings("").unwrap().accounting.file, std::path::PathBuf::from("/spool/Accounts.sqlite"));
        for (name, value) in [
            ("PRIORITY_HALFLIFE", "0"),
            ("DEFAULT_PRIO_FACTOR", "-1"),
            ("NEGOTIATOR_INTERVAL", "0"),
            ("NEGOTIATOR_PRE_JOB_RANK", "1 +"),
            ("REMOVE_SIGNIFICANT_ATTRIBUTES_REGEX", "("),
        ] {
            let error = settings(&format!("{name} = {value}")).err().unwrap().to_string();
            assert!(error.starts_with(name), "{error}");
        }
    }
}
