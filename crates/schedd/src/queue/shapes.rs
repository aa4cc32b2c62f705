//! Autoclusters: idle jobs, grouped by all that a match can depend on.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use eyrie_classad::{Ad, Attribute, Name};
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::attr;

use super::Tallies;
use crate::flock::near::Look;
use crate::job::JobId;

/// 0 is none. A number is not used again.
pub(super) type ShapeId = u32;

/// Higher values go first, in this order.
const PRIORITIES: [&str; 5] =
    [attr::PRE_JOB_PRIO1, attr::PRE_JOB_PRIO2, attr::JOB_PRIO, attr::POST_JOB_PRIO1, attr::POST_JOB_PRIO2];
const ALWAYS: [&str; 8] = [
    "Requirements",
    "Rank",
    attr::CONCURRENCY_LIMITS,
    attr::NICE_USER,
    attr::JOB_UNIVERSE,
    "Owner",
    "User",
    attr::ACCOUNTING_GROUP,
];
const LONGEST_IN_KEY: usize = 64;

pub(super) struct Shapes {
    significant: HashSet<Name>,
    shapes: HashMap<ShapeId, Shape>,
    by_key: HashMap<Arc<str>, ShapeId>,
    /// For each submitter, its autoclusters that have jobs, most urgent first.
    lines: HashMap<Arc<str>, BTreeSet<(Urgency, JobId, ShapeId)>>,
    /// What a job has that sets nothing significant itself.
    of_clusters: HashMap<u32, Arc<Pattern>>,
    latest: ShapeId,
}

type Urgency = Reverse<[i32; 5]>;

pub(super) struct Shape {
    id: ShapeId,
    pattern: Arc<Pattern>,
    pub(super) jobs: BTreeSet<JobId>,
    pub(super) look: Look,
}

struct Pattern {
    /// Each significant attribute that the job has, with its value, in order.
    key: Arc<str>,
    /// A job that has them. It keeps the long values where the key says that they are.
    example: Ad,
    /// The names that those refer to, beyond the significant ones.
    referred: Vec<Name>,
    submitter: Arc<str>,
    urgency: Urgency,
}

/// One autocluster, as a negotiator is told of it.
pub(crate) struct Demand {
    pub(crate) first: JobId,
    pub(crate) last: JobId,
    pub(crate) job: Ad,
    pub(crate) count: usize,
    pub(crate) autocluster: i64,
    pattern: Arc<Pattern>,
}

impl Default for Shapes {
    fn default() -> Self {
        let (shapes, by_key, lines, of_clusters) = Default::default();
        let significant = ALWAYS.into_iter().chain(PRIORITIES).map(Name::new).collect();
        Self { significant, shapes, by_key, lines, of_clusters, latest: 0 }
    }
}

impl Shapes {
    pub(super) fn insert(&mut self, id: JobId, job: &Ad, cluster: &Ad, tallies: &Tallies) -> ShapeId {
        let significant = &self.significant;
        let usual = self.of_clusters.entry(id.cluster);
        let usual = usual.or_insert_with(|| Pattern::of(cluster, significant, tallies).into());
        let matters = |own: &Attribute| is_significant(own.name(), significant) || usual.referred.contains(own.name());
        let is_usual = !job.beyond(cluster).iter().any(matters);
        let pattern = if is_usual { usual.clone() } else { Pattern::of(job, significant, tallies).into() };
        let number = *self.by_key.entry(pattern.key.clone()).or_insert_with(|| {
            self.latest = self.latest.wrapping_add(1).max(1);
            self.latest
        });
        self.shapes.entry(number).or_insert_with(|| Shape {
            id: number,
            pattern,
            jobs: BTreeSet::new(),
            look: Look::default(),
        });
        self.alter(number, |jobs| jobs.insert(id));
        number
    }

    pub(super) fn remove(&mut self, id: JobId, shape: ShapeId) {
        self.alter(shape, |jobs| jobs.remove(&id));
    }

    /// Drops the autocluster if it is empty.
    pub(super) fn prune(&mut self, shape: ShapeId) {
        if self.shapes.get(&shape).is_some_and(|shape| shape.jobs.is_empty()) {
            self.shapes.remove(&shape).map(|shape| self.by_key.remove(&shape.pattern.key));
        }
    }

    pub(super) fn forget_cluster(&mut self, number: u32) {
        self.of_clusters.remove(&number);
    }

    /// Adds significant attributes, up to `most` in all. If any is new, it gives all the jobs back, to be inserted again.
    pub(super) fn widen(&mut self, names: impl IntoIterator<Item = Name>, most: usize) -> Vec<(JobId, Look)> {
        let before = self.significant.len();
        for name in names {
            if self.significant.len() < most {
                self.significant.insert(name);
            }
        }
        if self.significant.len() == before { Vec::new() } else { self.clear() }
    }

    /// Forgets the attributes that were added, and gives all the jobs back.
    pub(super) fn narrow(&mut self) -> Vec<(JobId, Look)> {
        self.significant = Self::default().significant;
        self.clear()
    }

    fn clear(&mut self) -> Vec<(JobId, Look)> {
        (self.by_key, self.lines, self.of_clusters) = Default::default();
        self.shapes
            .drain()
            .flat_map(|(_, Shape { jobs, look, .. })| jobs.into_iter().map(move |id| (id, look)))
            .collect()
    }

    /// The submitter's autoclusters, each with its first job.
    pub(super) fn of<'a>(&'a self, submitter: &str) -> impl Iterator<Item = (&'a Shape, JobId)> + use<'a> {
        let line = self.lines.get(submitter).into_iter().flatten();
        line.filter_map(|(_, first, shape)| Some((self.shapes.get(shape)?, *first)))
    }

    pub(super) fn first(&self, shape: ShapeId) -> Option<JobId> {
        self.shapes.get(&shape)?.jobs.first().copied()
    }

    pub(super) fn get(&self, shape: ShapeId) -> Option<&Shape> {
        self.shapes.get(&shape)
    }

    pub(super) fn look(&mut self, shape: ShapeId) -> Option<&mut Look> {
        Some(&mut self.shapes.get_mut(&shape)?.look)
    }

    pub(super) fn len(&self) -> usize {
        self.shapes.len()
    }

    fn alter(&mut self, number: ShapeId, change: impl FnOnce(&mut BTreeSet<JobId>) -> bool) {
        let Some(Shape { pattern, jobs, .. }) = self.shapes.get_mut(&number) else { return };
        let before = jobs.first().copied();
        change(jobs);
        if jobs.first() != before.as_ref() {
            let line = self.lines.entry(pattern.submitter.clone()).or_default();
            before.map(|first| line.remove(&(pattern.urgency, first, number)));
            line.extend(jobs.first().map(|first| (pattern.urgency, *first, number)));
            if line.is_empty() {
                self.lines.remove(&pattern.submitter);
            }
        }
    }
}

impl Shape {
    pub(super) fn demand(&self, first: JobId, job: Ad) -> Demand {
        let last = self.jobs.last().copied().unwrap_or(first);
        Demand { first, last, job, count: self.jobs.len(), autocluster: self.id.into(), pattern: self.pattern.clone() }
    }
}

impl Demand {
    /// The attributes that all of its jobs have in common and that a match can depend on.
    pub(crate) fn attributes(&self) -> impl Iterator<Item = Attribute<'_>> {
        self.pattern.key.split_terminator('\0').step_by(2).filter_map(|name| self.pattern.example.attribute(name))
    }
}

impl Pattern {
    fn of(job: &Ad, significant: &HashSet<Name>, tallies: &Tallies) -> Self {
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
            // A long value is stored once, so its place stands for it, and each job need not pay for its length.
            let _ = match (attribute.name(), attribute.text()) {
                (name, text) if text.len() > LONGEST_IN_KEY => write!(key, "{name}\0@{:p}\0", text.as_ptr()),
                (name, text) => write!(key, "{name}\0{text}\0"),
            };
        }
        let priority = |name| job.int(name).unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        Self {
            key: key.into(),
            example: job.clone(),
            referred: referred.into_iter().collect(),
            submitter: tallies.submitter(job).into(),
            urgency: Reverse(PRIORITIES.map(priority)),
        }
    }
}

/// A slot may have resources of any name, and is carved by what `Request<Name>` says.
fn is_significant(name: &Name, significant: &HashSet<Name>) -> bool {
    significant.contains(name) || name.as_str().get(..7).is_some_and(|start| start.eq_ignore_ascii_case("Request"))
}
