//! A simulated schedd's idle jobs, the matches that they have had, and the jobs that it only shows.

use std::collections::{HashMap, HashSet};

use eyrie_classad::{Ad, AdError, EvalContext, Name};
use eyrie_job::{JobStatus, Universe};

use crate::ads::is_claim_of;

const USERS: usize = 10;
const MAX_SHAPES: usize = 500;
/// The first cluster that is only shown. It is above those that are negotiated for.
const FIRST_SHOWN: i64 = 1001;

pub(crate) struct SimulatedQueue {
    /// A cluster's id is its index here, plus one.
    pub(crate) clusters: Vec<SimulatedCluster>,
    pub(crate) matches: Vec<RecordedMatch>,
}

/// Identical jobs of one user.
pub(crate) struct SimulatedCluster {
    pub(crate) user: String,
    pub(crate) ad: Ad,
    /// How many jobs it has, with those that have been matched. They are never claimed, so they stay in the queue.
    pub(crate) size: usize,
    pub(crate) idle: usize,
    pub(crate) is_rejected: bool,
}

pub(crate) struct RecordedMatch {
    pub(crate) claim: String,
    pub(crate) slot: Ad,
}

/// Jobs that take no part in negotiation: one running in each claimed slot, and one held for each of their users.
#[derive(Default)]
pub(crate) struct DisplayOnlyJobs {
    /// By the slot's name.
    running: HashMap<String, Ad>,
    /// Each user's held job, which is the first of their cluster, and the last process number in it.
    held: HashMap<String, (Ad, i64)>,
}

impl DisplayOnlyJobs {
    /// A job keeps its id for as long as its user keeps its slot.
    pub(crate) fn follow(&mut self, slots: &[Ad], now: i64) {
        let mut before = std::mem::take(&mut self.running);
        for slot in slots {
            let (Some(host), Some(user)) = (slot.string("Name"), slot.string("RemoteUser")) else { continue };
            let known = before.remove(&*host).filter(|job| job.string("User").as_ref() == Some(&user));
            let job = known.unwrap_or_else(|| {
                let cluster = FIRST_SHOWN + self.held.len() as i64;
                let (first, last) = self.held.entry(user.to_string()).or_insert_with(|| (held(cluster, &user, now), 0));
                *last += 1;
                let mut job = first.edit();
                job.remove("HoldReason")
                    .set("ProcId", *last)
                    .set("JobStatus", JobStatus::Running)
                    .set("RemoteHost", &*host);
                job.set("RequestCpus", slot.int("Cpus").unwrap_or(1)).set("EnteredCurrentStatus", now);
                job.set("RequestMemory", slot.int("Memory").unwrap_or(1)).build()
            });
            self.running.insert(host.into(), job);
        }
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = &Ad> {
        self.running.values().chain(self.held.values().map(|(job, _)| job))
    }

    /// How many of a user's jobs have this `JobStatus`.
    pub(crate) fn count(&self, user: &str, status: JobStatus) -> i64 {
        let counts = |job: &&Ad| JobStatus::of(job) == Some(status) && job.string("User").as_deref() == Some(user);
        self.jobs().filter(counts).count() as i64
    }
}

fn held(cluster: i64, user: &str, now: i64) -> Ad {
    let mut job = Ad::builder();
    job.set("MyType", "Job")
        .set("ClusterId", cluster)
        .set("ProcId", 0)
        .set("JobUniverse", Universe::Vanilla)
        .set("JobStatus", JobStatus::Held);
    job.set("Owner", user.split('@').next().unwrap_or_default()).set("User", user).set("JobBatchName", "production");
    job.set("RequestCpus", 1).set("RequestMemory", 2000).set("RequestDisk", 1 << 20);
    job.set("QDate", now).set("EnteredCurrentStatus", now).set("Environment", "SIMULATED_TOKEN=hush");
    job.set("HoldReason", "The simulated input file run0.dat is missing").build()
}

impl SimulatedQueue {
    /// A queue of this many small jobs, and for each user one more that no slot can hold.
    pub(crate) fn new(jobs: usize) -> Result<Self, AdError> {
        Self::of(jobs, &Vec::from_iter((0..USERS).map(|number| format!("user{number}@swarm.invalid"))))
    }

    pub(crate) fn of(jobs: usize, users: &[String]) -> Result<Self, AdError> {
        let shapes = jobs.div_ceil(2).min(MAX_SHAPES);
        let small = (0..shapes).map(|shape| (200 + shape * 7 % 1500, (jobs + shape) / shapes));
        let unmatchable = (0..shapes.max(1).min(users.len())).map(|user| (100_000_000 + user, 1));
        let clusters = small.chain(unmatchable).zip(users.iter().cycle()).enumerate();
        let clusters =
            clusters.map(|(index, ((memory, idle), user))| SimulatedCluster::new(index, user.clone(), memory, idle));
        Ok(Self { clusters: clusters.collect::<Result<_, _>>()?, matches: Vec::new() })
    }

    pub(crate) fn cluster_of(&self, slot: &Ad) -> Option<usize> {
        let index = usize::try_from(slot.int("_condor_RESOURCE_CLUSTER")?).ok()?.checked_sub(1);
        index.filter(|index| *index < self.clusters.len())
    }

    /// Lists what is wrong with the matches. `free` must include every unclaimed slot that might suit a job left idle.
    pub(crate) fn faults(&self, free: &[Ad], now: i64) -> Vec<String> {
        let mut faults = Vec::new();
        let mut taken = HashSet::new();
        for RecordedMatch { claim, slot } in &self.matches {
            let name = slot.string("Name").unwrap_or_default();
            let fault = match self.cluster_of(slot) {
                _ if !taken.insert(name.clone()) => "was handed out twice",
                None => "was given to a job that does not exist",
                _ if !is_claim_of(claim, &name) => "came with another slot's claim id",
                _ if slot.string("State").as_deref() != Some("Unclaimed") => "was handed out while claimed",
                Some(index) if !fits(&self.clusters[index].ad, slot, now) => "does not suit its job",
                Some(_) => continue,
            };
            faults.push(format!("{name} {fault}"));
        }
        for cluster in self.clusters.iter().filter(|cluster| cluster.idle > 0) {
            let mut left = free.iter().filter_map(|slot| Some((slot.string("Name")?, slot)));
            if let Some((name, _)) = left.find(|(name, slot)| !taken.contains(name) && fits(&cluster.ad, slot, now)) {
                faults.push(format!("{name} stayed free, though it suits an idle job of {}", cluster.user));
            }
        }
        faults
    }
}

impl SimulatedCluster {
    fn new(index: usize, user: String, memory: usize, idle: usize) -> Result<Self, AdError> {
        let id = index + 1;
        let owner = user.split('@').next().unwrap_or_default();
        let clause = ["true", "TARGET.HasPython =?= true", "TARGET.HasCurl =!= false", "TARGET.Cpus < 16"][index % 4];
        let text = format!(
            "MyType = \"Job\"\nTargetType = \"Machine\"\nClusterId = {id}\nProcId = 0\nAutoClusterId = {id}\n\
             Owner = \"{owner}\"\nUser = \"{user}\"\nProjectName = \"project{project}\"\nJobUniverse = 5\nJobStatus = 1\n\
             RequestCpus = 1\nRequestMemory = {memory}\nRequestDisk = {disk}\nEstimatedHours = {hours}\n\
             UNDESIRED_Sites = \"Site{site:02}\"\nWantMatchDiagnostics = 2\nRank = 0\n\
             Requirements = TARGET.Memory >= RequestMemory && TARGET.Disk >= RequestDisk && TARGET.Arch == \"X86_64\" \
             && TARGET.OpSys == \"LINUX\" && TARGET.HasFileTransfer && ({clause})",
            project = index % 60,
            disk = 100_000 + index * 1000,
            hours = 1 + index % 12,
            site = 1 + index % 42,
        );
        Ok(Self {
            ad: Ad::from_lines(&Vec::from_iter(text.lines()), &[])?.0,
            user,
            size: idle,
            idle,
            is_rejected: false,
        })
    }
}

fn fits(job: &Ad, slot: &Ad, now: i64) -> bool {
    let requirements = Name::new("Requirements");
    let accepts = |my: &Ad, target: &Ad| EvalContext::new(now).my(my).target(target).attribute(&requirements).is_true();
    accepts(job, slot) && accepts(slot, job)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ads::digest;

    fn offer(name: &str, change: &str) -> RecordedMatch {
        let text = format!(
            "Name = \"{name}\";State = \"Unclaimed\";Memory = 4000;Disk = 9000000;Arch = \"X86_64\";OpSys = \"LINUX\";\
             HasFileTransfer = true;Requirements = true;_condor_RESOURCE_CLUSTER = 1;{change}"
        );
        let slot = Ad::from_lines(&Vec::from_iter(text.split_terminator(';')), &[]).unwrap().0;
        RecordedMatch { claim: format!("{:016x}", digest(name)), slot }
    }

    #[test]
    fn each_kind_of_wrong_match_is_found() {
        let faults = |matches, free: &[Ad]| {
            SimulatedQueue { matches, ..SimulatedQueue::new(1).unwrap() }.faults(free, 0).join("; ")
        };
        assert_eq!(faults(vec![offer("a", "")], &[offer("a", "").slot]), "");
        for (matches, expected) in [
            (vec![offer("a", ""), offer("a", "")], "twice"),
            (vec![offer("a", "Memory = 1")], "does not suit"),
            (vec![offer("a", "Requirements = false")], "does not suit"),
            (vec![offer("a", "State = \"Claimed\"")], "while claimed"),
            (vec![offer("a", "Name = \"b\"")], "claim id"),
            (vec![offer("a", "_condor_RESOURCE_CLUSTER = 99")], "does not exist"),
        ] {
            assert!(faults(matches, &[]).contains(expected), "{expected}");
        }
        assert!(faults(vec![], &[offer("a", "").slot]).contains("stayed free"));
    }

    #[test]
    fn the_queue_has_the_jobs_asked_for_and_an_unmatchable_one_for_each_user() {
        for (jobs, unmatchable) in [(0, 1), (5, 3), (5003, 10)] {
            assert_eq!(
                SimulatedQueue::new(jobs).unwrap().clusters.iter().map(|one| one.idle).sum::<usize>(),
                jobs + unmatchable
            );
        }
    }
}
