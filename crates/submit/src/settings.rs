//! What the pool's config says about new jobs.

use eyrie_classad::Expr;
use eyrie_config::{BadKnob, Config, Severity};
use eyrie_job::attr;
use eyrie_support::{DropReason, DroppedSetting, dropped_settings};

/// Knobs that a description can use as macros.
const MACROS: [&str; 7] = ["ARCH", "OPSYS", "OPSYSANDVER", "OPSYSMAJORVER", "OPSYSVER", "SPOOL", "IsLinux"];

/// The attribute that each knob gives its default to.
const DEFAULTS: [(&str, &str); 4] = [
    (attr::REQUEST_CPUS, "JOB_DEFAULT_REQUESTCPUS"),
    (attr::REQUEST_MEMORY, "JOB_DEFAULT_REQUESTMEMORY"),
    (attr::REQUEST_DISK, "JOB_DEFAULT_REQUESTDISK"),
    (attr::REQUEST_GPUS, "JOB_DEFAULT_REQUESTGPUS"),
];

/// The knobs that `condor_submit` reads.
pub struct SubmitSettings {
    pub(crate) user: String,
    pub(crate) arch: String,
    pub(crate) opsys: String,
    pub(crate) macros: Vec<(&'static str, String)>,
    /// For each request, the knob's text, which may have a unit.
    pub(crate) requests: Vec<(&'static str, String)>,
    pub(crate) lease: Option<Expr>,
    pub(crate) universe: Option<String>,
    pub(crate) notification: Option<String>,
    pub(crate) should_transfer: Option<String>,
    pub(crate) max_retries: i64,
    pub(crate) nice_group: String,
    pub(crate) file_system_domain: Option<String>,
    /// Images under these folders are on every worker.
    pub(crate) shared_images: Vec<String>,
    pub(crate) allows_getenv: bool,
    /// Whether a missing file is an error, rather than a warning.
    pub(crate) insists_on_files: bool,
    /// What a size without a unit is: an error, a warning, or neither.
    pub(crate) missing_units: Option<Severity>,
    pub(crate) requires_custom_resources: bool,
    /// `SUBMIT_ATTRS`, which a submit command overrides.
    pub(crate) attributes: Vec<(String, Expr)>,
    /// `SUBMIT_ATTRS` with a `+`, which only a `+Attribute` overrides.
    pub(crate) forced_attributes: Vec<(String, Expr)>,
    pub(crate) vanilla: UniverseAdditions,
    pub(crate) other: UniverseAdditions,
    /// Warnings about the settings that `condor_submit` would act on, and Eyrie does not.
    pub(crate) warnings: Vec<String>,
}

/// What the administrator adds to the jobs of a universe.
pub(crate) struct UniverseAdditions {
    pub(crate) requirements: Option<Expr>,
    pub(crate) default_rank: Option<Expr>,
    pub(crate) rank: Option<Expr>,
}

impl SubmitSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        if let Some(refusal) = eyrie_support::refused_knobs(config).into_iter().next() {
            return Err(refusal);
        }
        let mut attributes = Vec::new();
        let mut forced_attributes = Vec::new();
        for list in ["SUBMIT_ATTRS", "SUBMIT_EXPRS", "SYSTEM_SUBMIT_ATTRS"] {
            for entry in config.list(list)? {
                let forced = entry.strip_prefix('+').or_else(|| crate::line::strip_prefix_any_case(&entry, "MY."));
                let (name, into) = forced.map_or((&*entry, &mut attributes), |name| (name, &mut forced_attributes));
                into.extend(config.optional(name)?.map(|expr| (name.to_owned(), expr)));
            }
        }
        let values = |(name, knob)| config.get(knob).map(|value| Some((name, value?))).transpose();
        let either =
            |first, second| config.optional(first)?.map_or_else(|| config.optional(second), |expr| Ok(Some(expr)));
        Ok(Self {
            user: config.get("USERNAME")?.unwrap_or_default(),
            arch: config.text("ARCH")?,
            opsys: config.text("OPSYS")?,
            macros: MACROS.into_iter().map(|name| (name, name)).filter_map(values).collect::<Result<_, _>>()?,
            requests: DEFAULTS.into_iter().filter_map(values).collect::<Result<_, _>>()?,
            lease: config.optional("JOB_DEFAULT_LEASE_DURATION")?,
            universe: config.get("DEFAULT_UNIVERSE")?,
            notification: config.get("JOB_DEFAULT_NOTIFICATION")?,
            should_transfer: config.get("SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES")?,
            max_retries: config.integer("DEFAULT_JOB_MAX_RETRIES")?,
            nice_group: config.text("NICE_USER_ACCOUNTING_GROUP_NAME")?,
            file_system_domain: config.get("FILESYSTEM_DOMAIN")?,
            shared_images: config.list("CONTAINER_SHARED_FS")?,
            allows_getenv: config.boolean("SUBMIT_ALLOW_GETENV")?,
            insists_on_files: !config.boolean("SUBMIT_SKIP_FILECHECKS")?,
            missing_units: config
                .get("SUBMIT_REQUEST_MISSING_UNITS")?
                .map(|how| if how.eq_ignore_ascii_case("error") { Severity::Error } else { Severity::Warning }),
            requires_custom_resources: config.boolean("SUBMIT_GENERATE_CUSTOM_RESOURCE_REQUIREMENTS")?,
            attributes,
            forced_attributes,
            vanilla: UniverseAdditions {
                requirements: either("APPEND_REQ_VANILLA", "APPEND_REQUIREMENTS")?,
                default_rank: either("DEFAULT_RANK_VANILLA", "DEFAULT_RANK")?,
                rank: either("APPEND_RANK_VANILLA", "APPEND_RANK")?,
            },
            other: UniverseAdditions {
                requirements: config.optional("APPEND_REQUIREMENTS")?,
                default_rank: config.optional("DEFAULT_RANK")?,
                rank: config.optional("APPEND_RANK")?,
            },
            warnings: dropped_settings(&[config]).iter().filter_map(warning).collect(),
        })
    }
}

fn warning(DroppedSetting { setting, reason }: &DroppedSetting) -> Option<String> {
    let DropReason::Lacking(clause) = reason else { return None };
    let why = clause.map(|clause| format!(": {clause}")).unwrap_or_default();
    Some(format!("{}: `eyrie submit` does not act on {}{why}", setting.origin, setting.name))
}
