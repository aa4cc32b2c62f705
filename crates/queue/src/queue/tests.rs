//! Autoclusters, and what must hold of the whole queue after any sequence of events.

use eyrie_classad::Name;
use eyrie_job::{HoldCode, StopReason, UserLogEvent};
use fastrand::Rng;

use super::*;
use crate::testing::{FIRST, SUBMITTER, TestQueue, on_slot, settings};
use crate::{
    ALL_JOBS, AdEdit, HomePoolEvent, JobState, PolicyVerdict, QueueAction, QueueDriver, RunEnd, SavedRequest,
    UserChange,
};

fn queue_of(clusters: &[(&str, u32)]) -> TestQueue {
    TestQueue::empty(settings("")).with_clusters(clusters)
}

fn significant(name: &str) -> QueueEvent<'static> {
    QueueEvent::SignificantAttributes { names: vec![Name::new(name)], most: 99 }
}

fn edit(cluster: u32, proc: Option<u32>, lines: &str) -> UserChange {
    UserChange::Edit(vec![AdEdit { cluster, proc, lines: lines.into() }])
}

#[test]
fn jobs_ask_together_until_something_that_a_match_reads_tells_them_apart() {
    let mut queue = queue_of(&[
        ("Requirements = Size > 1; Size = 2; Site = 1", 2),
        ("Requirements = Size > 1; Size = 2; Site = 2", 1),
    ]);
    assert_eq!(queue.requests(), ["1.0 x3"]);
    queue.apply(significant("site"));
    queue.regroup();
    assert_eq!(queue.requests(), ["1.0 x2", "2.0 x1"]);
    queue.change(edit(1, Some(1), "Size = 3\nJobPrio = 1\n"));
    assert_eq!(queue.requests(), ["1.1 x1", "1.0 x1", "2.0 x1"]);
    queue.apply(QueueEvent::Reconfigured(settings("")));
    queue.regroup();
    assert_eq!(queue.requests(), ["1.1 x1", "1.0 x2"]);
}

#[test]
fn long_values_tell_jobs_apart_as_short_ones_do() {
    let long = |end| format!("Requirements = {}{end}", "1 + ".repeat(99));
    let queue = queue_of(&[(&long(1), 1), (&long(2), 1), (&long(1), 1)]);
    assert_eq!(queue.requests(), ["1.0 x2", "2.0 x1"]);
    let last = queue.queue.resource_requests(SUBMITTER).last().unwrap();
    assert!(last.attributes().any(|attribute| long(2).ends_with(attribute.text())));
}

#[test]
fn regrouping_takes_bounded_steps_between_which_every_job_still_asks_for_a_slot() {
    let mut queue = queue_of(&[("Site = 1", 700), ("Site = 2", 400)]);
    queue.apply(QueueEvent::HomePool(FIRST, HomePoolEvent::Surveyed { fits: false }));
    queue.apply(significant("Site"));
    queue.apply(QueueEvent::Regroup);
    assert_eq!(queue.requests(), ["1.0 x500", "1.500 x600"]);
    assert!(queue.queue.is_regrouping());
    queue.regroup();
    assert_eq!(queue.requests(), ["1.0 x700", "2.0 x400"]);
    assert!(queue.queue.home_pool_verdict(JobId { cluster: 2, proc: 0 }).unwrap().survey.is_some());
}

#[test]
fn a_job_inherits_an_edit_of_its_cluster_unless_it_has_a_value_of_its_own() {
    let mut queue = queue_of(&[("A = 1; B = 1; C = 1", 1)]);
    queue.change(edit(1, Some(0), "A = 2\nC\n"));
    queue.change(edit(1, None, "A = 3\nB = 3\n"));
    assert_eq!(queue.shown("A B C"), "2 3 undefined");
}

/// Shadows, users, policy, a disk that fails and crashes, in any order.
#[test]
fn the_invariants_hold_after_any_sequence_of_events() {
    let settings = settings("");
    let mut archived = 0;
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let clusters = [("RequestCpus = 2; Rank = A", 3), ("A = 1; Rank = A", 3), ("JobUniverse = 7", 1)];
        let mut queue = TestQueue::empty(settings.clone()).with_clusters(&clusters);
        let mut disk = TestDisk::of(&queue.queue);
        for step in 0..150 {
            match random.u8(..20) {
                0..3 => disk.save(&mut queue, random.u8(..4) == 0),
                3 if random.u8(..4) == 0 => queue = disk.restart(&queue),
                _ => random_event(&mut queue, &mut random),
            }
            check_jobs(&queue, &format!("seed {seed}, step {step}"));
        }
        disk.save(&mut queue, false);
        disk.check_logs(seed);
        check_autoclusters(&mut queue, seed);
        archived += disk.archived.len();
    }
    assert!(archived > 100, "only {archived} jobs got to the end of their lives");
}

fn random_event(queue: &mut TestQueue, random: &mut Rng) {
    let id = JobId { cluster: random.u32(1..4), proc: random.u32(..3) };
    let ad = queue.queue.job(id).map(|job| job.ad.clone()).unwrap_or_default();
    let name = *random.choice(&["A", "B", "RequestCpus", "JobPrio", "JobStatus"]).unwrap();
    let line = format!("{name} = {}\n", random.u8(..3));
    let reason = StopReason::new(HoldCode(*random.choice(&[12, 1007]).unwrap()), "why");
    let action = |action| JobEvent::Action { action, reason: "why", subcode: 0 };
    let ended = |how, verdict| JobEvent::Ended { how, verdict };
    let describe = &mut |_: &mut crate::JobAdEdit| {};
    let event = match random.u8(..28) {
        0..4 => JobEvent::Taken,
        4..8 => JobEvent::Started(if id.cluster == 3 { Placement::Local } else { on_slot() }, describe),
        8 => JobEvent::Executing { host: "<worker>".into(), scratch: None },
        9 => JobEvent::Suspended,
        10 => JobEvent::Unsuspended,
        11 => ended(RunEnd::Exited, None),
        12 => ended(RunEnd::Exited, Some(PolicyVerdict::Rerun("why".into()))),
        13 => ended(RunEnd::Failed(reason), None),
        14 => ended(if random.bool() { RunEnd::Refused(reason) } else { RunEnd::NotStarted }, None),
        15 => action(QueueAction::Hold),
        16..19 => action(QueueAction::Release),
        19 => action(*random.choice(&[QueueAction::Remove, QueueAction::Force, QueueAction::Vacate]).unwrap()),
        20 => JobEvent::Policy { judged: &ad, verdict: PolicyVerdict::Hold(reason) },
        21 => JobEvent::Policy { judged: &ad, verdict: PolicyVerdict::Vacate(reason) },
        22 => return queue.change(edit(id.cluster, Some(id.proc), &line)),
        23 => return queue.change(edit(id.cluster, None, &line)),
        24 => return queue.apply(significant("B")),
        25 => return queue.apply(QueueEvent::Regroup),
        26 => JobEvent::Edit(&mut |job| job.set("JobCoolDownExpiration", job.now + 3)),
        _ => {
            queue.now += 4;
            return queue.apply(QueueEvent::TimePassed);
        }
    };
    let effects = queue.effects.len();
    if !queue.try_apply(QueueEvent::Job(id, event)) {
        assert!(queue.effects.len() == effects && queue.queue.effects.is_empty());
        assert!(queue.queue.job(id).is_none_or(|job| job.ad.is(&ad)));
    }
}

/// Each ad shows its job's state, and the index is as a recount would leave it.
fn check_jobs(queue: &TestQueue, when: &str) {
    let queue = &queue.queue;
    let mut recount = JobIndex::new("here");
    for (id, job) in queue.jobs(ALL_JOBS) {
        assert_eq!(JobStatus::of(&job.ad), Some(job.status()), "{when}: job {id}");
        assert!(!job.status().is_running() || job.placement().is_some(), "{when}: job {id}");
        if let JobState::Stopping(run, _) = &job.state {
            assert!(run.stop.is_some(), "{when}: the shadow of job {id} was not told to stop");
        }
        recount.counts.count(&job.ad, job.status(), 1);
        recount.claimed += usize::from(job.runs_on == RunsOn::Slot && job.state.run().is_some());
        recount.leaving += usize::from(job.is_leaving());
        if let JobState::CoolingDown { until } = job.state {
            recount.cooling.insert((until, id));
        } else if job.state == JobState::Idle && job.runs_on == RunsOn::Schedd {
            recount.idle_local.insert(id);
        }
    }
    let lists = |index: &JobIndex| (index.claimed, index.leaving, index.cooling.clone(), index.idle_local.clone());
    assert_eq!(lists(&queue.index), lists(&recount), "{when}");
    assert_eq!(queue.index.counts, recount.counts, "{when}");
}

fn check_autoclusters(queue: &mut TestQueue, seed: u64) {
    queue.apply(significant("B"));
    queue.regroup();
    let mut groups = BTreeMap::<_, (JobId, usize)>::new();
    for (id, job) in queue.queue.jobs(ALL_JOBS) {
        if job.state == JobState::Idle && job.runs_on == RunsOn::Slot {
            let values = ["JobPrio", "A", "B", "RequestCpus"].map(|name| job.ad.value(name).to_string());
            groups.entry(values).or_insert((id, 0)).1 += 1;
        }
    }
    let mut expected = Vec::from_iter(groups.values().map(|(first, count)| format!("{first} x{count}")));
    let mut found = queue.requests();
    expected.sort();
    found.sort();
    assert_eq!(found, expected, "seed {seed}");
    assert_eq!(queue.queue.autocluster_count(), expected.len(), "seed {seed}");
}

/// What has been saved: the rows, the events in the user logs, and the history.
#[derive(Default)]
struct TestDisk {
    clusters: BTreeMap<u32, Ad>,
    jobs: BTreeMap<JobId, (Ad, Option<Arc<str>>)>,
    logs: BTreeMap<JobId, Vec<UserLogEvent>>,
    /// The events of the batches that failed.
    unwritten: Vec<eyrie_job::UserLogEntry>,
    archived: Vec<JobId>,
}

impl TestDisk {
    fn of(queue: &JobQueue) -> Self {
        Self {
            clusters: queue.clusters.iter().map(|(number, cluster)| (*number, cluster.ad.clone())).collect(),
            jobs: queue.jobs(ALL_JOBS).map(|(id, job)| (id, (job.ad.clone(), None))).collect(),
            ..Self::default()
        }
    }

    fn save(&mut self, queue: &mut TestQueue, is_full: bool) {
        let batch = queue.queue.begin_save();
        self.unwritten.extend(batch.log_entries);
        if is_full {
            return queue.apply(QueueEvent::NotSaved);
        }
        for (number, ad) in batch.clusters {
            match ad {
                Some(ad) => self.clusters.insert(number, ad),
                None => self.clusters.remove(&number),
            };
        }
        for (id, row) in batch.jobs {
            match row {
                Some(row) => self.jobs.insert(id, (row.ad, row.claim)),
                None => self.jobs.remove(&id),
            };
        }
        for entry in self.unwritten.drain(..) {
            self.logs.entry(entry.id).or_default().push(entry.event);
        }
        let is_saved = |(id, job): (JobId, &QueuedJob)| self.jobs[&id].0.to_string() == job.ad.to_string();
        assert!(queue.queue.jobs(ALL_JOBS).all(is_saved));
        queue.apply(QueueEvent::Saved);
        for effect in std::mem::take(&mut queue.effects) {
            let Effect::Archive(ids) = effect else { continue };
            for id in ids {
                assert!(JobStatus::of(&self.jobs[&id].0).unwrap().is_final());
                assert!(queue.try_apply(QueueEvent::Job(id, JobEvent::Archived)));
                self.archived.push(id);
            }
        }
    }

    /// The queue that a schedd has after a crash.
    fn restart(&mut self, crashed: &TestQueue) -> TestQueue {
        self.unwritten.clear();
        let mut queue = TestQueue { now: crashed.now, ..TestQueue::empty(crashed.queue.settings.clone()) };
        let jobs = self.jobs.iter().map(|(id, (ad, claim))| SavedJob {
            id: *id,
            ad: ad.clone(),
            placement: claim.clone().map(|claim| Placement::from_stored(ad, claim)),
        });
        let clusters = self.clusters.clone().into_iter().collect();
        SavedRequest { clusters, jobs: jobs.collect(), ..SavedRequest::default() }.apply_to(&mut queue);
        queue
    }

    /// A job's log ends with its only terminated or aborted event, and has no release without a hold before it.
    fn check_logs(&self, seed: u64) {
        let is_end = |event: &UserLogEvent| matches!(event, UserLogEvent::Terminated | UserLogEvent::Aborted(_));
        for (id, log) in &self.logs {
            let mut is_held = false;
            for (position, event) in log.iter().enumerate() {
                assert!(!is_end(event) || position + 1 == log.len(), "seed {seed}: job {id} has {log:?}");
                match event {
                    UserLogEvent::Held(_) => is_held = true,
                    UserLogEvent::Released(_) => assert!(std::mem::take(&mut is_held), "seed {seed}: {id} has {log:?}"),
                    _ => {}
                }
            }
        }
        for id in &self.archived {
            assert!(self.logs[id].last().is_some_and(is_end), "seed {seed}: job {id} has left without an event");
        }
    }
}
