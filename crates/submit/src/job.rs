//! One job's ad, from the commands that are in force at its `queue` statement.

mod accounting;
mod container;
mod ec2;
mod environment;
mod files;
mod plain;
mod policy;
mod program;
mod requirements;
mod resources;
mod transfer;
mod unsupported;

use eyrie_classad::{Ad, Value, is_private};
use eyrie_config::SubmitMacros;
use eyrie_job::{JobStatus, attr};
use eyrie_wire::{PLATFORM, VERSION};
use program::Universe;

use crate::draft::Draft;
use crate::line::{after, is_identifier};
use crate::{SubmitError, SubmitSettings};

const MOST_OWN_ATTRIBUTES: usize = 10_000;
const LONGEST_NAME: usize = 256;

/// What a job has counted when it is new.
const COUNTERS: [&str; 16] = [
    "CommittedSlotTime",
    "CommittedSuspensionTime",
    "CommittedTime",
    "CumulativeSlotTime",
    "CumulativeSuspensionTime",
    attr::CURRENT_HOSTS,
    "ExitStatus",
    attr::JOB_NOTIFICATION,
    attr::JOB_PRIO,
    attr::LAST_SUSPENSION_TIME,
    "NumCkpts",
    attr::NUM_JOB_COMPLETIONS,
    "NumJobStarts",
    "NumRestarts",
    "NumSystemHolds",
    "TotalSuspensions",
];
const CLOCKS: [&str; 5] = [
    "CumulativeRemoteSysCpu",
    "CumulativeRemoteUserCpu",
    "RemoteSysCpu",
    attr::REMOTE_USER_CPU,
    attr::REMOTE_WALL_CLOCK_TIME,
];

/// A job as a schedd keeps it.
#[derive(Clone, Debug)]
pub struct SubmittedJob {
    /// What the jobs of the cluster share.
    pub cluster: Ad,
    /// `ProcId`, `JobStatus`, and whatever differs from the cluster's ad.
    pub own: Ad,
}

impl SubmittedJob {
    /// Both ads in one.
    pub fn whole(&self) -> Ad {
        self.cluster.edit().merge(&self.own).build()
    }

    /// The first job of a cluster gives it its ad.
    pub(crate) fn split(whole: &Ad, shared: &mut Option<Ad>, cluster: u32, process: u32) -> Result<Self, &'static str> {
        let first = || {
            whole
                .edit()
                .set(attr::CLUSTER_ID, i64::from(cluster))
                .remove(attr::PROC_ID)
                .remove(attr::JOB_STATUS)
                .build()
        };
        let cluster = shared.get_or_insert_with(first).clone();
        if whole.int(attr::JOB_UNIVERSE) != cluster.int(attr::JOB_UNIVERSE) {
            return Err("the jobs of one description must have one universe; submit these from a file of their own");
        }
        let mut own = Ad::builder();
        for attribute in whole.iter().filter(|attribute| !attribute.name().is(attr::CLUSTER_ID)) {
            if cluster.get(attribute.name()).is_none_or(|common| common.text() != attribute.text()) {
                own.copy(attribute.name().as_str(), attribute);
            }
        }
        // Or the job would inherit what only the first one asked for.
        for common in
            cluster.iter().filter(|common| whole.get(common.name()).is_none() && !common.name().is(attr::CLUSTER_ID))
        {
            own.set(common.name().as_str(), Value::Undefined);
        }
        Ok(Self { cluster, own: own.set(attr::PROC_ID, i64::from(process)).build() })
    }
}

/// The assigned names that are found by their form, not looked up. Each list is sorted.
#[derive(Default)]
pub(crate) struct Names {
    /// `MY.Name`
    attributes: Vec<String>,
    /// `request_name`
    requests: Vec<String>,
    /// `ec2_tag_name`
    tags: Vec<String>,
    unsupported: Vec<String>,
}

impl Names {
    pub(crate) fn sort(script: &SubmitMacros) -> Self {
        let those = |test: fn(&str) -> bool| {
            let mut names: Vec<_> = script.names().filter(|name| test(name)).map(str::to_owned).collect();
            names.sort();
            names
        };
        Self {
            attributes: those(|name| after(name, "MY.").is_some()),
            requests: those(resources::is_custom),
            tags: those(ec2::is_tag),
            unsupported: those(unsupported::is_command),
        }
    }
}

/// What a job has before any of its commands is read.
pub(crate) fn base(settings: &SubmitSettings, now: i64) -> Result<Ad, SubmitError> {
    let mut ad = Ad::builder();
    ad.set("MyType", "Job").set("TargetType", "Machine").set("CondorVersion", VERSION).set("CondorPlatform", PLATFORM);
    // The schedd fills in the owner that it has authenticated.
    ad.set(attr::OWNER, Value::Undefined)
        .set("QDate", now)
        .set("EnteredCurrentStatus", now)
        .set(attr::JOB_STATUS, JobStatus::Idle);
    ad.set(attr::MIN_HOSTS, 1).set(attr::MAX_HOSTS, 1).set("ExitBySignal", false).set(attr::LEAVE_JOB_IN_QUEUE, false);
    COUNTERS.iter().for_each(|name| _ = ad.set(name, 0));
    CLOCKS.iter().for_each(|name| _ = ad.set(name, 0.0));
    resources::defaults(&mut ad, settings)?;
    policy::defaults(&mut ad, settings)?;
    settings.attributes.iter().for_each(|(name, expr)| _ = ad.set_expr(name, expr));
    Ok(ad.build())
}

pub(crate) fn make(mut draft: Draft, names: &Names) -> Result<Ad, SubmitError> {
    let draft = &mut draft;
    if names.attributes.len() + names.requests.len() + names.tags.len() > MOST_OWN_ATTRIBUTES {
        return Err(draft.fault(format_args!("a job may have at most {MOST_OWN_ATTRIBUTES} attributes of its own")));
    }
    let universe = program::universe(draft)?;
    unsupported::refuse(draft, &names.unsupported)?;
    files::folder(draft)?;
    let container = container::read(draft, universe)?;
    let executable_size = match universe {
        Universe::Grid => ec2::read(draft, &names.tags).map(|()| 0)?,
        _ => program::executable(draft, container.is_some())?,
    };
    environment::read(draft)?;
    let input_size = files::streams(draft)?;
    transfer::read(draft, container.as_ref(), executable_size + input_size)?;
    resources::read(draft, &names.requests)?;
    accounting::read(draft)?;
    policy::read(draft, universe)?;
    plain::read(draft)?;
    own_attributes(draft, &names.attributes)?;
    let ad = requirements::add(draft, universe, container.as_ref())?;
    // A schedd's journal has one attribute on each line.
    if let Some(broken) = ad.iter().find(|attribute| attribute.text().contains(['\n', '\r'])) {
        return Err(draft.fault(format_args!("{} has a line break, which no job ad can hold", broken.name())));
    }
    Ok(ad)
}

fn own_attributes(draft: &mut Draft, names: &[String]) -> Result<(), SubmitError> {
    draft.settings.forced_attributes.iter().for_each(|(name, expr)| _ = draft.ad.set_expr(name, expr));
    for name in names {
        let attribute = &name["MY.".len()..];
        if !is_attribute(attribute) {
            let problem =
                format!("a job cannot have an attribute {}; choose another name", crate::error::excerpt(name));
            return Err(draft
                .script
                .origin(name)
                .map_or_else(|| draft.fault(&problem), |at| SubmitError::at(at, &problem)));
        }
        match draft.named(name)? {
            Some(line) => draft.ad.set_expr(attribute, &line.expr()?),
            None => draft.ad.set(attribute, Value::Undefined),
        };
    }
    Ok(())
}

fn is_attribute(name: &str) -> bool {
    is_identifier(name) && name.len() <= LONGEST_NAME && !is_private(name)
}
