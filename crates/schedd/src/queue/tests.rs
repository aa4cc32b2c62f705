//! Tests of the handle, and the ads and queues that the schedd's other tests are built from.

use eyrie_classad::split_line;
use eyrie_config::{Config, ConfigSource};
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_queue::{ClaimedSlot, SavedJob};

use super::*;

const FIRST: JobId = JobId { cluster: 1, proc: 0 };

/// Makes an ad from assignments with `;` between them.
pub(crate) fn ad(text: &str) -> Ad {
    let mut ad = Ad::builder();
    for (name, value) in text.split([';', '\n']).filter_map(split_line) {
        ad.set_text(name, value);
    }
    ad.build()
}

/// A queue with clusters from 1 on, each with these attributes and so many idle jobs of `alice@here`.
pub(crate) fn queue_of(clusters: &[(&str, u32)]) -> QueueHandle {
    let config = Config::load(&ConfigSource::text(""), "SCHEDD", None).unwrap();
    let queue = QueueHandle::new(1, "here", QueueSettings::read(&config).unwrap().into());
    let mut request = SavedRequest::default();
    for (number, (attributes, jobs)) in (1..).zip(clusters) {
        let cluster = ad(&format!("User = \"alice@here\"; JobUniverse = 5; UserLog = \"/log\"; {attributes}"));
        for proc in 0..*jobs {
            let ad = cluster.edit().set(attr::PROC_ID, i64::from(proc)).set(attr::JOB_STATUS, 1).build();
            request.jobs.push(SavedJob { id: JobId { cluster: number, proc }, ad, placement: None });
        }
        request.clusters.push((number, cluster));
    }
    queue.apply_saved(request);
    queue
}

fn on_slot() -> Placement {
    Placement::slot(ClaimedSlot::new("<worker>", "claim"))
}

fn start_first(queue: &QueueHandle) -> TakenJob {
    queue.update(|queue| {
        let taken = queue.take(FIRST).unwrap();
        assert!(queue.take(FIRST).is_none() && queue.start(FIRST, on_slot(), |_| {}));
        taken
    })
}

#[test]
fn a_shadow_hears_of_a_hold_and_its_channel_closes_with_the_run() {
    let queue = queue_of(&[("", 1)]);
    let taken = start_first(&queue);
    queue.send(FIRST, JobEvent::Hold(StopReason::new(HoldCode::SYSTEM_POLICY, "why")));
    assert_eq!(*taken.stop.borrow(), Some(JobStopMode::Graceful));
    queue.end_run(FIRST, RunEnd::vacated());
    assert!(taken.stop.has_changed().is_err());
}

#[test]
fn the_shadow_of_a_restored_job_hears_of_a_stop_from_before_it_took_the_job() {
    let queue = queue_of(&[]);
    let job = SavedJob { id: FIRST, ad: ad("JobStatus = 2"), placement: Some(on_slot()) };
    queue.apply_saved(SavedRequest { clusters: vec![(1, Ad::default())], jobs: vec![job], ..SavedRequest::default() });
    queue.send(FIRST, JobEvent::Remove { reason: "why", mode: JobStopMode::Fast });
    let [(taken, placement)] = &queue.take_restored()[..] else { panic!("one job was running") };
    assert_eq!((*taken.stop.borrow(), placement), (Some(JobStopMode::Fast), &on_slot()));
}

#[tokio::test]
async fn a_job_that_exits_is_due_for_the_history_once_it_is_saved() {
    let queue = queue_of(&[("", 1)]);
    start_first(&queue);
    queue.end_run(FIRST, RunEnd::Exited);
    queue.begin_save();
    queue.apply(QueueEvent::Saved);
    assert_eq!(queue.next_finished().await, [FIRST]);
}
