//! The submit commands: how those in force at a `queue` statement become one job's ad.
//!
//! | Module | Commands |
//! |---|---|
//! | `one_attribute` | Every command that sets one attribute and nothing else, such as `priority` or `periodic_hold` |
//! | `program` | `universe`, `executable`, `shell`, `arguments` |
//! | `files` | `initialdir`, `input`, `output`, `error`, `log` |
//! | `transfer` | `should_transfer_files`, `transfer_input_files`, `transfer_output_files` |
//! | `environment` | `environment`, `getenv` |
//! | `resources` | `request_*`, `require_gpus`, `gpus_*` |
//! | `requirements` | `requirements`, `rank` |
//! | `policy` | `hold`, `max_retries`, `on_exit_remove`, `kill_sig`, `job_lease_duration` |
//! | `accounting` | `accounting_group`, `nice_user`, `concurrency_limits` |
//! | `container` | `container_image`, `docker_image` |
//! | `ec2` | `grid_resource`, `ec2_*` |
//! | `unsupported` | Those that Eyrie refuses |

mod accounting;
mod container;
mod ec2;
mod environment;
mod files;
mod one_attribute;
mod policy;
mod program;
mod requirements;
mod resources;
mod transfer;
mod unsupported;

use eyrie_classad::{Ad, Value};
use eyrie_config::SubmitMacros;
use eyrie_job::{JobStatus, attr};
use eyrie_wire::{PLATFORM, VERSION};
use program::SubmitUniverse;

use crate::draft::JobDraft;
use crate::line::{is_attribute, strip_prefix_any_case};
use crate::{SubmitError, SubmitSettings};

const MAX_OWN_ATTRIBUTES: usize = 10_000;

/// The counts that are 0 in a new job.
const COUNTERS: [&str; 16] = [
    attr::COMMITTED_SLOT_TIME,
    attr::COMMITTED_SUSPENSION_TIME,
    attr::COMMITTED_TIME,
    attr::CUMULATIVE_SLOT_TIME,
    attr::CUMULATIVE_SUSPENSION_TIME,
    attr::CURRENT_HOSTS,
    attr::EXIT_STATUS,
    attr::JOB_NOTIFICATION,
    attr::JOB_PRIO,
    attr::LAST_SUSPENSION_TIME,
    attr::NUM_CKPTS,
    attr::NUM_JOB_COMPLETIONS,
    attr::NUM_JOB_STARTS,
    attr::NUM_RESTARTS,
    attr::NUM_SYSTEM_HOLDS,
    attr::TOTAL_SUSPENSIONS,
];
/// The times that are 0 in a new job.
const CLOCKS: [&str; 5] = [
    attr::CUMULATIVE_REMOTE_SYS_CPU,
    attr::CUMULATIVE_REMOTE_USER_CPU,
    attr::REMOTE_SYS_CPU,
    attr::REMOTE_USER_CPU,
    attr::REMOTE_WALL_CLOCK_TIME,
];

/// The assigned names that are found by their form, not looked up. Each list is sorted.
#[derive(Default)]
pub(crate) struct PatternCommands {
    /// `MY.Name`
    attributes: Vec<String>,
    /// `request_name`
    requests: Vec<String>,
    /// `ec2_tag_name`
    tags: Vec<String>,
    unsupported: Vec<String>,
}

impl PatternCommands {
    pub(crate) fn sort(macros: &SubmitMacros) -> Self {
        let those = |test: fn(&str) -> bool| {
            let mut names: Vec<_> = macros.names().filter(|name| test(name)).map(str::to_owned).collect();
            names.sort();
            names
        };
        Self {
            attributes: those(|name| strip_prefix_any_case(name, "MY.").is_some()),
            requests: those(resources::is_custom),
            tags: those(ec2::is_tag),
            unsupported: those(unsupported::is_command),
        }
    }
}

/// What a job has before any of its commands is read.
pub(crate) fn base(settings: &SubmitSettings, now: i64) -> Result<Ad, SubmitError> {
    let mut ad = Ad::builder();
    ad.set(attr::MY_TYPE, "Job")
        .set(attr::TARGET_TYPE, "Machine")
        .set("CondorVersion", VERSION)
        .set("CondorPlatform", PLATFORM);
    // The schedd fills in the owner that it has authenticated.
    ad.set(attr::OWNER, Value::Undefined)
        .set(attr::Q_DATE, now)
        .set(attr::ENTERED_CURRENT_STATUS, now)
        .set(attr::JOB_STATUS, JobStatus::Idle);
    ad.set(attr::MIN_HOSTS, 1)
        .set(attr::MAX_HOSTS, 1)
        .set(attr::EXIT_BY_SIGNAL, false)
        .set(attr::LEAVE_JOB_IN_QUEUE, false);
    for name in COUNTERS {
        ad.set(name, 0);
    }
    for name in CLOCKS {
        ad.set(name, 0.0);
    }
    resources::defaults(&mut ad, settings)?;
    policy::defaults(&mut ad, settings)?;
    for (name, expr) in &settings.attributes {
        ad.set_expr(name, expr);
    }
    Ok(ad.build())
}

/// Reads every command into the draft, and gives the whole ad of the job.
pub(crate) fn make(mut draft: JobDraft, names: &PatternCommands) -> Result<Ad, SubmitError> {
    let draft = &mut draft;
    if names.attributes.len() + names.requests.len() + names.tags.len() > MAX_OWN_ATTRIBUTES {
        return Err(draft.error(format_args!("a job may have at most {MAX_OWN_ATTRIBUTES} attributes of its own")));
    }
    let universe = program::universe(draft)?;
    unsupported::refuse(draft, &names.unsupported)?;
    files::folder(draft)?;
    let container = container::read(draft, universe)?;
    let executable_size = match universe {
        SubmitUniverse::Grid => {
            ec2::read(draft, &names.tags)?;
            0
        }
        _ => program::executable(draft, container.is_some())?,
    };
    environment::read(draft)?;
    let input_size = files::streams(draft)?;
    transfer::read(draft, container.as_ref(), executable_size + input_size)?;
    resources::read(draft, &names.requests)?;
    accounting::read(draft)?;
    policy::read(draft, universe)?;
    one_attribute::read(draft)?;
    own_attributes(draft, &names.attributes)?;
    let ad = requirements::add(draft, universe, container.as_ref())?;
    // A schedd's journal has one attribute on each line.
    if let Some(broken) = ad.iter().find(|attribute| attribute.text().contains(['\n', '\r'])) {
        return Err(draft.error(format_args!("{} has a line break, which no job ad can hold", broken.name())));
    }
    Ok(ad)
}

/// Reads the `+Name` and `MY.Name` lines.
fn own_attributes(draft: &mut JobDraft, names: &[String]) -> Result<(), SubmitError> {
    for (name, expr) in &draft.settings.forced_attributes {
        draft.ad.set_expr(name, expr);
    }
    for name in names {
        let attribute = &name["MY.".len()..];
        if !is_attribute(attribute) {
            let problem =
                format!("a job cannot have an attribute {}; choose another name", crate::error::excerpt(name));
            return Err(draft
                .macros
                .origin(name)
                .map_or_else(|| draft.error(&problem), |at| SubmitError::at(at, &problem)));
        }
        match draft.named(name)? {
            Some(line) => draft.ad.set_expr(attribute, &line.expr()?),
            None => draft.ad.set(attribute, Value::Undefined),
        };
    }
    Ok(())
}
