//! What the negotiator last made of each submitter, kept for `eyrie why`.

use std::sync::Arc;

use eyrie_host::hash::HashSet;
use eyrie_matchmaker::{IpProtocols, RejectReason, ResourceRequest};
use eyrie_why::ScheddContact;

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
    /// Its requests as the schedd last sent them. Each count is of the jobs that are not matched yet.
    pub(crate) requests: Arc<Vec<ResourceRequest>>,
    /// For each request, why it got no more slots. `None` if it got all, or was not reached.
    pub(crate) reasons: Vec<Option<RejectReason>>,
    /// Whether a time limit cut the submitter's turn short.
    pub(crate) out_of_time: bool,
}
