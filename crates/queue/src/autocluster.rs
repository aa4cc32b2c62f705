//! Autoclusters: the idle jobs, grouped by all that a match can depend on, so that each group needs one request.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use eyrie_classad::{Ad, Attribute, Name};
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::{JobId, attr};

use crate::counts::QueueCounts;
use crate::home_pool::HomePoolVerdict;

/// Jobs with higher values go first. The attributes are compared in this order.
const PRIORITIES: [&str; 5] =
    [attr::PRE_JOB_PRIO1, attr::PRE_JOB_PRIO2, attr::JOB_PRIO, attr::POST_JOB_PRIO1, attr::POST_JOB_PRIO2];
const ALWAYS_SIGNIFICANT: [&str; 8] = [
    attr::REQUIREMENTS,
    attr::RANK,
    attr::CONCURRENCY_LIMITS,
    attr::NICE_USER,
    attr::JOB_UNIVERSE,
    attr::OWNER,
    attr::USER,
    attr::ACCOUNTING_GROUP,
];
const LONGEST_VALUE_IN_KEY: usize = 64;

/// The first is 1.
type AutoclusterId = u32;
type JobPriorities = Reverse<[i32; 5]>;

pub(crate) struct Autoclusters {
    significant: HashSet<Name>,
    by_id: HashMap<AutoclusterId, Autocluster>,
    by_key: HashMap<Arc<str>, AutoclusterId>,
    /// For each submitter, its autoclusters with their first jobs, most urgent first.
    by_submitter: HashMap<Arc<str>, BTreeSet<(JobPriorities, JobId, AutoclusterId)>>,
    /// For each cluster, the signature of a job that sets nothing significant itself.
    cluster_signatures: HashMap<u32, Arc<JobSignature>>,
    /// The autoclusters from before the significant attributes last changed. They get no new jobs.
    outdated: BTreeSet<AutoclusterId>,
    latest_id: AutoclusterId,
}

pub(crate) struct Autocluster {
    id: AutoclusterId,
    signature: Arc<JobSignature>,
    pub(crate) jobs: BTreeSet<JobId>,
    pub(crate) home_pool: HomePoolVerdict,
}

/// What the jobs of an autocluster have in common.
struct JobSignature {
    /// Each significant attribute that the jobs have, with its value, in order.
    key: Arc<str>,
    /// One of the jobs. It keeps the long values at the addresses that the key has for them.
    example: Ad,
    /// The names that those attributes refer to, beyond the significant ones.
    referred: Vec<Name>,
    submitter: Arc<str>,
    priorities: JobPriorities,
}

/// One autocluster, as a negotiator is told of it.
pub struct AutoclusterRequest {
    pub first: JobId,
    pub last: JobId,
    /// The ad of the first job.
    pub job: Ad,
    pub count: usize,
    pub autocluster_id: i64,
    signature: Arc<JobSignature>,
}

impl Default for Autoclusters {
    fn default() -> Self {
        Self {
            significant: always_significant(),
            by_id: HashMap::default(),
            by_key: HashMap::default(),
            by_submitter: HashMap::default(),
            cluster_signatures: HashMap::default(),
            outdated: BTreeSet::new(),
            latest_id: 0,
        }
    }
}

impl Autoclusters {
    pub(crate) fn insert(&mut self, id: JobId, job: &Ad, cluster: &Ad, counts: &QueueCounts) -> AutoclusterId {
        let signature = self.signature(id, job, cluster, counts);
        let number = *self.by_key.entry(signature.key.clone()).or_insert_with(|| {
            self.latest_id = self.latest_id.wrapping_add(1).max(1);
            self.latest_id
        });
        self.by_id.entry(number).or_insert_with(|| Autocluster {
            id: number,
            signature,
            jobs: BTreeSet::new(),
            home_pool: HomePoolVerdict::default(),
        });
        self.change_jobs(number, |jobs| {
            jobs.insert(id);
        });
        number
    }

    /// The autocluster stays, even if it is empty, until [`Self::prune`] is called.
    pub(crate) fn remove(&mut self, id: JobId, number: AutoclusterId) {
        self.change_jobs(number, |jobs| {
            jobs.remove(&id);
        });
    }

    /// Drops the autocluster if it is empty.
    pub(crate) fn prune(&mut self, number: AutoclusterId) {
        if self.by_id.get(&number).is_some_and(|autocluster| autocluster.jobs.is_empty())
            && let Some(autocluster) = self.by_id.remove(&number)
            // The key of an outdated autocluster may belong to its successor by now.
            && !self.outdated.remove(&number)
        {
            self.by_key.remove(&autocluster.signature.key);
        }
    }

    /// Must be called when a cluster's ad changes or the cluster leaves.
    pub(crate) fn forget_cluster(&mut self, number: u32) {
        self.cluster_signatures.remove(&number);
    }

    /// Adds significant attributes, up to `most` in all. If any is new, all autoclusters are outdated.
    pub(crate) fn add_significant(&mut self, names: Vec<Name>, most: usize) {
        let before = self.significant.len();
        for name in names {
            if self.significant.len() < most {
                self.significant.insert(name);
            }
        }
        if self.significant.len() != before {
            self.outdate();
        }
    }

    /// Forgets the significant attributes that were added, and outdates all autoclusters.
    pub(crate) fn reset_significant(&mut self) {
        self.significant = always_significant();
        // Autoclusters may now be merged, and what the pool made of a part does not hold for the whole.
        for autocluster in self.by_id.values_mut() {
            autocluster.home_pool = HomePoolVerdict::default();
        }
        self.outdate();
    }

    pub(crate) fn has_outdated(&self) -> bool {
        !self.outdated.is_empty()
    }

    /// Takes up to `most` jobs out of the outdated autoclusters, to be inserted again. Each comes with what the home
    /// pool made of it. Gives `None` when there are none left.
    pub(crate) fn take_outdated(&mut self, most: usize) -> Option<Vec<(JobId, HomePoolVerdict)>> {
        let mut taken = Vec::new();
        while taken.len() < most
            && let Some(&number) = self.outdated.first()
        {
            let home_pool = self.by_id[&number].home_pool;
            self.change_jobs(number, |jobs| {
                let room = most - taken.len();
                taken.extend(std::iter::from_fn(|| jobs.pop_first()).take(room).map(|id| (id, home_pool)));
            });
            self.prune(number);
        }
        (!taken.is_empty()).then_some(taken)
    }

    /// The submitter's autoclusters, each with its first job, most urgent first.
    pub(crate) fn of_submitter<'a>(
        &'a self,
        submitter: &str,
    ) -> impl Iterator<Item = (&'a Autocluster, JobId)> + use<'a> {
        let ordered = self.by_submitter.get(submitter).into_iter().flatten();
        ordered.filter_map(|(_, first, number)| Some((self.by_id.get(number)?, *first)))
    }

    pub(crate) fn get(&self, number: AutoclusterId) -> Option<&Autocluster> {
        self.by_id.get(&number)
    }

    pub(crate) fn get_mut(&mut self, number: AutoclusterId) -> Option<&mut Autocluster> {
        self.by_id.get_mut(&number)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Most jobs set nothing significant themselves, and share their cluster's signature at little cost.
    fn signature(&mut self, id: JobId, job: &Ad, cluster: &Ad, counts: &QueueCounts) -> Arc<JobSignature> {
        let significant = &self.significant;
        let shared = self.cluster_signatures.entry(id.cluster);
        let shared = shared.or_insert_with(|| JobSignature::of(cluster, significant, counts).into());
        let matters = |own: &Attribute| is_significant(own.name(), significant) || shared.referred.contains(own.name());
        if job.differences_from(cluster).iter().any(matters) {
            JobSignature::of(job, significant, counts).into()
        } else {
            shared.clone()
        }
    }

    fn outdate(&mut self) {
        self.by_key.clear();
        self.cluster_signatures.clear();
        self.outdated = self.by_id.keys().copied().collect();
    }

    /// Changes an autocluster's jobs, and keeps up its place among its submitter's.
    fn change_jobs(&mut self, number: AutoclusterId, change: impl FnOnce(&mut BTreeSet<JobId>)) {
        let Some(Autocluster { signature, jobs, .. }) = self.by_id.get_mut(&number) else { return };
        let old_first = jobs.first().copied();
        change(jobs);
        let new_first = jobs.first().copied();
        if new_first == old_first {
            return;
        }
        let ordered = self.by_submitter.entry(signature.submitter.clone()).or_default();
        if let Some(first) = old_first {
            ordered.remove(&(signature.priorities, first, number));
        }
        if let Some(first) = new_first {
            ordered.insert((signature.priorities, first, number));
        }
        if ordered.is_empty() {
            self.by_submitter.remove(&signature.submitter);
        }
    }
}

impl Autocluster {
    pub(crate) fn request(&self, first: JobId, job: Ad) -> AutoclusterRequest {
        AutoclusterRequest {
            first,
            last: self.jobs.last().copied().unwrap_or(first),
            job,
            count: self.jobs.len(),
            autocluster_id: self.id.into(),
            signature: self.signature.clone(),
        }
    }
}

impl AutoclusterRequest {
    /// The attributes that all of its jobs have in common and that a match can depend on.
    pub fn attributes(&self) -> impl Iterator<Item = Attribute<'_>> {
        let JobSignature { key, example, .. } = &*self.signature;
        key.split_terminator('\0').step_by(2).filter_map(|name| example.attribute(name))
    }
}

impl JobSignature {
    fn of(job: &Ad, significant: &HashSet<Name>, counts: &QueueCounts) -> Self {
        let mut found = Vec::from_iter(job.iter().filter(|attribute| is_significant(attribute.name(), significant)));
        let mut referred = HashSet::default();
        let mut next = 0;
        while let Some(attribute) = found.get(next).copied() {
            for name in attribute.own_references() {
                if !is_significant(name, significant) && referred.insert(name.clone()) {
                    found.extend(job.get(name));
                }
            }
            next += 1;
        }
        found.sort_unstable_by_key(|attribute| attribute.name().as_str());
        let mut key = String::new();
        for attribute in found {
            // A long value is stored once, so its address stands for it, and each job need not pay for its length.
            // Writing to a string cannot fail.
            let _ = match (attribute.name(), attribute.text()) {
                (name, text) if text.len() > LONGEST_VALUE_IN_KEY => write!(key, "{name}\0@{:p}\0", text.as_ptr()),
                (name, text) => write!(key, "{name}\0{text}\0"),
            };
        }
        let priority = |name| job.int(name).unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        Self {
            key: key.into(),
            example: job.clone(),
            referred: referred.into_iter().collect(),
            submitter: counts.submitter(job).into(),
            priorities: Reverse(PRIORITIES.map(priority)),
        }
    }
}

fn always_significant() -> HashSet<Name> {
    ALWAYS_SIGNIFICANT.into_iter().chain(PRIORITIES).map(Name::new).collect()
}

/// Every `Request<Name>` is significant, since a slot may have resources of any name and is carved by those requests.
fn is_significant(name: &Name, significant: &HashSet<Name>) -> bool {
    significant.contains(name) || name.as_str().get(..7).is_some_and(|start| start.eq_ignore_ascii_case("Request"))
}
