use std::collections::BTreeMap;

use eyrie_classad::Value;

use super::*;
use crate::job::Hold;
use crate::ledger::with_lines;
use crate::policy::Policy;

/// From assignments with `;` between them.
pub(crate) fn ad(text: &str) -> Ad {
    with_lines(None, &text.replace(';', "\n"))
}

pub(crate) fn queue_of(clusters: &[(&str, u32)]) -> Queue {
    let mut queue = Queue::new(1, "here", Arc::default());
    for (number, (text, jobs)) in (1..).zip(clusters) {
        let cluster = ad(&format!("User = \"alice@here\"; JobUniverse = 5; UserLog = \"/log\"; {text}"));
        queue.insert_cluster(number, cluster.clone(), *jobs as usize);
        for proc in 0..*jobs {
            let job = cluster.edit().set("ProcId", i64::from(proc)).set("JobStatus", 1).build();
            queue.insert(JobId { cluster: number, proc }, job, None);
        }
    }
    queue
}

fn demands(queue: &Queue) -> Vec<(String, usize)> {
    queue.demands("alice@here").map(|demand| (demand.first.to_string(), demand.count)).collect()
}

fn events(queue: &mut Queue) -> Vec<String> {
    queue.unsaved.letters.drain(..).map(|letter| letter.text[..3].to_owned()).collect()
}

const FIRST: JobId = JobId { cluster: 1, proc: 0 };

#[test]
fn jobs_ask_together_until_something_that_a_match_reads_tells_them_apart() {
    let mut queue = queue_of(&[
        ("Requirements = Size > 1; Size = 2; Site = 1", 2),
        ("Requirements = Size > 1; Size = 2; Site = 2", 1),
    ]);
    assert_eq!(demands(&queue), [("1.0".into(), 3)]);
    queue.distinguish_by([Name::new("site")], 99);
    assert_eq!(demands(&queue), [("1.0".into(), 2), ("2.0".into(), 1)]);
    queue.change(JobId { cluster: 1, proc: 1 }, |_, ad| _ = ad.set("Size", 3).set("JobPrio", 1));
    assert_eq!(demands(&queue), [("1.1".into(), 1), ("1.0".into(), 1), ("2.0".into(), 1)]);
    queue.stop_distinguishing();
    assert_eq!(demands(&queue), [("1.1".into(), 1), ("1.0".into(), 2)]);
}

#[test]
fn long_values_tell_jobs_apart_as_short_ones_do() {
    let [one, other] = ["1", "2"].map(|end| format!("Requirements = {}{end}", "1 + ".repeat(99)));
    let queue = queue_of(&[(&one, 1), (&other, 1), (&one, 1)]);
    assert_eq!(demands(&queue), [("1.0".into(), 2), ("2.0".into(), 1)]);
    let last = queue.demands("alice@here").last().unwrap();
    assert!(last.attributes().any(|attribute| other.ends_with(attribute.text())));
}

#[test]
fn a_job_that_is_released_while_it_is_still_stopping_waits_for_that() {
    let mut queue = queue_of(&[("", 1)]);
    let taken = queue.take(FIRST).unwrap();
    assert!(queue.start(FIRST, "claim".into(), |_, _| {}));
    queue.hold(FIRST, &Hold::new(1, "why"));
    queue.release(FIRST, "so");
    assert_eq!((*taken.stop.borrow(), demands(&queue).len()), (Stop::Gently, 0));
    queue.end(FIRST, Ending::Exited, &Policy::default());
    assert_eq!((demands(&queue).len(), events(&mut queue)), (1, ["004", "012", "013"].map(String::from).into()));
}

#[test]
fn a_running_job_is_aborted_once_and_only_when_it_has_stopped() {
    let mut queue = queue_of(&[("", 1)]);
    let _taken = queue.take(FIRST);
    queue.start(FIRST, "claim".into(), |_, _| {});
    (0..2).for_each(|_| queue.remove(FIRST, "why", Stop::Gently));
    assert_eq!((events(&mut queue), queue.unsaved.finished.len()), (vec![], 0));
    queue.end(FIRST, Ending::Exited, &Policy::default());
    assert_eq!((events(&mut queue), &queue.unsaved.finished[..]), (vec!["004".into(), "009".into()], &[FIRST][..]));
}

/// The sums and the autoclusters that are kept up, against those worked out afresh.
#[test]
fn any_sequence_of_changes_leaves_the_indexes_as_a_recount_would() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut queue = queue_of(&[("RequestCpus = 2; Rank = A", 4), ("A = 1; Rank = A", 4)]);
        let mut taken = Vec::new();
        for _ in 0..60 {
            let id = JobId { cluster: random.u32(1..3), proc: random.u32(0..4) };
            let name = *random.choice(&["A", "B", "RequestCpus", "JobPrio"]).unwrap();
            let number = random.i64(0..3);
            match random.u8(0..11) {
                0 => queue.hold(id, &Hold::new(1, "")),
                1 => queue.release(id, ""),
                2 if random.u8(..4) == 0 => queue.remove(id, "", Stop::Gently),
                3 | 4 => taken.extend(queue.take(id)),
                5 => _ = queue.start(id, "claim".into(), |_, _| {}),
                6 => queue.end(id, if random.bool() { Ending::Exited } else { Ending::Unused }, &Policy::default()),
                7 => _ = queue.change(id, |_, ad| _ = ad.set(name, number)),
                8 => {
                    let changes = [(name, Some(["0", "1", "2"][number as usize]))];
                    let old = queue.change_cluster(id.cluster, &changes).unwrap_or_default();
                    (0..4).for_each(|proc| queue.inherit(JobId { proc, ..id }, &old, &changes));
                }
                9 => queue.distinguish_by([Name::new("B")], 99),
                _ => std::mem::take(&mut queue.unsaved.finished).into_iter().for_each(|id| queue.forget(id)),
            }
        }
        queue.distinguish_by([Name::new("B")], 99);
        let mut tallies = Tallies::new("here");
        let mut groups = BTreeMap::<_, (JobId, usize)>::new();
        for (id, job) in &queue.jobs {
            tallies.count(&job.ad, Status::of(&job.ad), 1);
            let values =
                ["JobPrio", "A", "B", "RequestCpus"].map(|name| job.ad.value(name)).map(|it| Value::to_string(&it));
            job.is_available().then(|| groups.entry(values).or_insert((*id, 0)).1 += 1);
        }
        let mut expected = Vec::from_iter(groups.values().map(|(id, count)| (id.to_string(), *count)));
        let mut found = demands(&queue);
        expected.sort();
        found.sort();
        assert_eq!(
            (&queue.tallies, &found, queue.autoclusters()),
            (&tallies, &expected, expected.len()),
            "seed {seed}"
        );
        assert_eq!(queue.claimed, queue.jobs.values().filter(|job| job.keeper.is_some()).count());
    }
}
