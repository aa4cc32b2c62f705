//! What `eyrie why` asks, and what it is told. These travel as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::JobOrCluster;

/// What the tool sends to the negotiator.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "about", rename_all = "snake_case")]
pub enum WhyQuestion {
    /// The job's ad follows, if one of the `schedds` gave it.
    Job { id: JobOrCluster, schedds: Vec<String> },
    /// `by` is an expression that gives a slot's site.
    Idle { by: Option<String> },
}

/// What the negotiator sends back.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WhyAnswer<Report> {
    Report(Report),
    Error(String),
}

macro_rules! reasons {
    ($($variant:ident = $name:literal,)*) => {
        /// Why a job waits, or why a core is idle. Of two reasons for a job, the later has got further on the way to a
        /// slot.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
        pub enum WaitReason {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Display for WaitReason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

reasons! {
    UnknownJob = "unknown_job",
    Running = "running",
    Held = "held",
    Completed = "completed",
    Removed = "removed",
    NotNegotiated = "not_negotiated",
    CoolingDown = "cooling_down",
    NearSiteWait = "near_site_wait",
    Skipped = "skipped",
    SubmitterConstraint = "submitter_constraint",
    JobConstraint = "job_constraint",
    ScheddUnreachable = "schedd_unreachable",
    NotYetConsidered = "not_yet_considered",
    NotExamined = "not_examined",
    NoSlots = "no_slots",
    JobRequirements = "job_requirements",
    SlotRequirements = "slot_requirements",
    SlotConstraint = "slot_constraint",
    IpVersion = "ip_version",
    ConcurrencyLimit = "concurrency_limit",
    Ceiling = "ceiling",
    Quota = "quota",
    Priority = "priority",
    Offline = "offline",
    AllBusy = "all_busy",
    OutOfTime = "out_of_time",
    NotOffered = "not_offered",
    Matched = "matched",
    // The rest are reasons only for idle cores.
    ClaimedIdle = "claimed_idle",
    Retiring = "retiring",
    NoIdleJobs = "no_idle_jobs",
    ShortOfMemory = "short_of_memory",
    ShortOfDisk = "short_of_disk",
    ShortOfCpus = "short_of_cpus",
}

/// Why one job is not running.
#[derive(Debug, Deserialize, Serialize)]
pub struct JobReport {
    pub job: String,
    pub reason: WaitReason,
    pub explanation: String,
    pub schedd: Option<String>,
    pub submitter: Option<String>,
    pub negotiator: Option<String>,
    /// When the negotiator last ran matching, in Unix time.
    pub last_cycle: Option<i64>,
    /// The concurrency limit that is used up.
    pub limit: Option<String>,
    /// The Unix time until which the job waits for a slot of its own pool.
    pub until: Option<i64>,
    /// `None` if the job was not compared with the slots.
    pub slots: Option<SlotCounts>,
    /// All of the job's clauses, in their order.
    pub job_clauses: Vec<ClauseCount>,
    /// The clauses of slots' `Requirements` that remove the most slots.
    pub slot_clauses: Vec<ClauseCount>,
    /// Changes with which the job would match, the smallest first.
    pub suggestions: Vec<Suggestion>,
    /// A time limit ended the analysis early.
    pub cut_short: bool,
    pub notes: Vec<String>,
}

/// How far the job gets with the slots. A partitionable slot counts once, and is judged by what it has when empty.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct SlotCounts {
    pub total: usize,
    pub examined: usize,
    pub accepted_by_job: usize,
    /// Those that accept the job too. Each is in one of the counts below.
    pub matching: usize,
    /// Those that `NEGOTIATOR_SLOT_CONSTRAINT` leaves out.
    pub excluded: usize,
    pub other_ip_version: usize,
    pub offline: usize,
    pub busy: usize,
    pub free: usize,
}

/// One clause of a `Requirements`, and how many slots it keeps from the job.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ClauseCount {
    pub clause: String,
    /// The attribute in which it stands, such as `START`.
    pub within: String,
    pub removes: usize,
    /// How many slots this clause alone removes.
    pub alone: usize,
    /// The job's attributes that it read when it first refused.
    pub job_values: BTreeMap<String, String>,
}

/// A change to the job with which it would match some slots.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Suggestion {
    /// Such as `request_memory 3900 would match 412 slots`.
    pub text: String,
    /// The edits, which must all be made.
    pub changes: Vec<SuggestedChange>,
    pub slots: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SuggestedChange {
    Set { attribute: String, value: i64 },
    Replace { clause: String, with: String },
    Drop { clause: String },
}

/// Why cores are idle, in the whole pool and at each site.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct IdleReport {
    pub negotiator: Option<String>,
    /// When the negotiator last ran matching, in Unix time.
    pub last_cycle: Option<i64>,
    /// The expression that gave the sites.
    pub by: String,
    pub total_cores: f64,
    pub idle_cores: f64,
    pub causes: BTreeMap<WaitReason, f64>,
    /// The site with the most idle cores comes first.
    pub sites: Vec<SiteIdleReport>,
    pub idle_jobs: usize,
    /// How many of the idle jobs the schedds' requests stand for.
    pub offered_jobs: usize,
    pub requests: usize,
    pub multipliers: Vec<RequestMultiplier>,
    /// A limit on time or size ended the analysis early.
    pub cut_short: bool,
    pub notes: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct SiteIdleReport {
    pub site: String,
    pub idle_cores: f64,
    pub causes: BTreeMap<WaitReason, f64>,
}

/// Significant attributes that split what could be a few autoclusters into many.
#[derive(Debug, Deserialize, Serialize)]
pub struct RequestMultiplier {
    pub attributes: Vec<String>,
    /// How many requests the affected submitters have now.
    pub requests: usize,
    /// How many they would have without these attributes.
    pub without: usize,
    /// Those submitters' jobs, of which the requests may cover only the first.
    pub idle_jobs: usize,
    /// The names of the first few, the most affected in front.
    pub submitters: Vec<String>,
    /// How many slots refer to one of the attributes, and the names of the first few.
    pub slots: usize,
    pub example_slots: Vec<String>,
    /// The knobs that refer to one of the attributes.
    pub knobs: Vec<String>,
    pub advice: String,
}

impl JobReport {
    /// A report that says nothing about slots.
    pub fn new(job: JobOrCluster, reason: WaitReason, explanation: String) -> Self {
        Self {
            job: job.to_string(),
            reason,
            explanation,
            schedd: None,
            submitter: None,
            negotiator: None,
            last_cycle: None,
            limit: None,
            until: None,
            slots: None,
            job_clauses: Vec::new(),
            slot_clauses: Vec::new(),
            suggestions: Vec::new(),
            cut_short: false,
            notes: Vec::new(),
        }
    }
}

impl Display for SuggestedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set { attribute, value } => {
                let word = attribute.to_ascii_lowercase().replacen("request", "request_", 1);
                // In a submit file a bare number of disk is in KiB too, but few would guess it.
                write!(f, "{word} {value}{}", if word == "request_disk" { "K" } else { "" })
            }
            Self::Replace { clause, with } => write!(f, "{with} in place of {clause}"),
            Self::Drop { clause } => write!(f, "dropping {clause}"),
        }
    }
}

/// `1 slot`, `2 slots`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
