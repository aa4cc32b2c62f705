//! What the negotiator last made of each submitter, kept for `eyrie why`.

use std::sync::Arc;

use eyrie_host::hash::HashSet;
use eyrie_matchmaker::{IpProtocols, RejectReason, ResourceRequest};

#[derive(Default)]
pub(crate) struct LastRound {
    /// When matching last ran, in Unix time. Zero before the first cycle.
    pub(crate) time: i64,
    /// Every submitter ad with idle jobs.
    pub(crate) submitters: Vec<SubmitterReport>,
    /// The keys of the slots whose claim ids are with a schedd, though the collector does not show it yet.
    pub(crate) handed_out: HashSet<Box<str>>,
    /// The job attributes that schedds are asked for, separated by commas.
    pub(crate) significant: String,
}

pub(crate) struct SubmitterReport {
    /// The submitter ad's `Name`, such as `physics.ann@example.org`.
    pub(crate) user: String,
    pub(crate) schedd_name: String,
    pub(crate) idle_jobs: usize,
    pub(crate) protocols: IpProtocols,
    pub(crate) contact: ScheddContact,
    /// The effective priority.
    pub(crate) priority: f64,
    /// The weight that the user holds.
    pub(crate) usage: f64,
    /// An index into the policy's groups.
    pub(crate) group: usize,
    /// What would keep the user from one more slot, were one free: `Ceiling`, `Quota` or `Share`.
    pub(crate) bound: Option<RejectReason>,
    /// As the schedd last sent them. A count is of the jobs that are not matched yet.
    pub(crate) requests: Arc<Vec<ResourceRequest>>,
    /// For each request, why it got no more slots. `None` if it got all, or was not reached.
    pub(crate) reasons: Vec<Option<RejectReason>>,
    /// A time limit cut the submitter's turn short.
    pub(crate) out_of_time: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ScheddContact {
    /// The schedd's first answer is still to come.
    Awaited,
    Answered,
    /// With what went wrong, which may be that the schedd is silent.
    Failed(String),
    /// By `NEGOTIATOR_SUBMITTER_CONSTRAINT`.
    Excluded,
    /// By the `SkipMatchmaking` of its ad.
    Skipped,
}
