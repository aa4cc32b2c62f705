//! The significant attributes: those of a job that matching may read. Schedds group their jobs into autoclusters by
//! these, and send no others in a resource request.

use eyrie_classad::{Ad, Expr, Name, ReferenceScope};
use eyrie_host::hash::{HashMap, HashSet};

use crate::MatchPolicy;

const MAX_NAMES: usize = 4096;
const MAX_NAME_LENGTH: usize = 256;

/// Names that slots refer to without having them, but that are the negotiator's or a running job's to supply.
const NOT_FROM_JOBS: [&str; 34] = [
    "CurrentTime",
    "DSlotId",
    "DynamicSlot",
    "JobCurrentStartDate",
    "JobState",
    "KFlops",
    "LastHeardFrom",
    "MachineLastMatchTime",
    "MachineMatchCount",
    "Mips",
    "Offline",
    "PartitionableSlot",
    "PelicanPluginVersion",
    "RemoteAutoregroup",
    "RemoteGroup",
    "RemoteGroupQuota",
    "RemoteGroupResourcesInUse",
    "RemoteNegotiatingGroup",
    "RemoteOwner",
    "RemoteUser",
    "RemoteUserFloor",
    "RemoteUserPrio",
    "RemoteUserResourcesInUse",
    "SlotID",
    "SlotWeight",
    "SubmitterAutoregroup",
    "SubmitterGroup",
    "SubmitterGroupQuota",
    "SubmitterGroupResourcesInUse",
    "SubmitterNegotiatingGroup",
    "SubmitterUserPrio",
    "SubmitterUserResourcesInUse",
    "SubmittorPrio",
    "TotalJobRunTime",
];

/// Collects the significant attributes from the slots that are added to it.
pub struct SignificantAttributes<'a> {
    policy: &'a MatchPolicy,
    found: HashSet<Name>,
    /// For each expression, by address: its unscoped names that every slot so far has had. Slots share expressions.
    undecided: HashMap<*const Expr, Vec<Name>>,
}

impl<'a> SignificantAttributes<'a> {
    pub fn new(policy: &'a MatchPolicy) -> Self {
        Self { policy, found: HashSet::default(), undecided: HashMap::default() }
    }

    /// Adds a slot that this negotiator may hand out.
    pub fn add_offered(&mut self, slot: &'a Ad) {
        // A job's Requirements can lead to any attribute of the slot. Lists hold only data, and are long.
        let attributes = slot.iter().filter(|attribute| !attribute.text().starts_with('{'));
        let MatchPolicy { pre_job_rank, post_job_rank, preemption, match_exprs, .. } = self.policy;
        let preemption = preemption.iter().flat_map(|rules| [&rules.requirements, &rules.rank]);
        let ranks = [pre_job_rank, post_job_rank].into_iter().chain(preemption).flatten();
        let ranks = ranks.chain(match_exprs.iter().map(|(_, expr)| expr));
        for expr in attributes.filter_map(|attribute| attribute.expr()).chain(ranks) {
            self.scan(expr, slot);
        }
    }

    /// Adds any other slot. Its `Requirements` still matter, since a schedd fits further jobs to the slots that it holds.
    pub fn add_unavailable(&mut self, slot: &'a Ad) {
        // A dynamic slot has its parent's policy.
        if slot.boolean("DynamicSlot") != Some(true) {
            self.scan_requirements(slot);
        }
    }

    /// The significant attributes, in alphabetical order.
    pub fn into_names(self) -> Vec<Name> {
        let is_added = |name: &Name| self.policy.match_exprs.iter().any(|(added, _)| added == name);
        let from_jobs = |name: &Name| !NOT_FROM_JOBS.iter().any(|other| name.is(other)) && !is_added(name);
        let mut names: Vec<_> = self.found.into_iter().filter(from_jobs).collect();
        names.sort_by_cached_key(|name| name.as_str().to_ascii_lowercase());
        names
    }

    fn scan_requirements(&mut self, slot: &'a Ad) {
        let mut pending: Vec<_> = slot.attribute("Requirements").into_iter().collect();
        let mut seen = HashSet::default();
        while let Some(attribute) = pending.pop() {
            if let Some(expr) = attribute.expr()
                && seen.insert(attribute.name())
            {
                self.scan(expr, slot);
                pending.extend(attribute.own_references().iter().filter_map(|name| slot.get(name)));
            }
        }
    }

    fn scan(&mut self, expr: &'a Expr, slot: &Ad) {
        let found = &mut self.found;
        let undecided = self.undecided.entry(expr).or_insert_with(|| {
            let mut unscoped = HashSet::default();
            expr.references(&mut |side, name| match side {
                ReferenceScope::Target => note(found, name),
                ReferenceScope::Unscoped => {
                    unscoped.insert(name.clone());
                }
                ReferenceScope::My => {}
            });
            unscoped.into_iter().collect()
        });
        for name in undecided.extract_if(.., |name| slot.get(name).is_none()) {
            note(found, &name);
        }
    }
}

/// Adds a name, unless it could not stand in a comma-separated list or would swell that without bound.
fn note(found: &mut HashSet<Name>, name: &Name) {
    let is_plain = name.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_plain && name.as_str().len() <= MAX_NAME_LENGTH && found.len() < MAX_NAMES {
        found.insert(name.clone());
    }
}
