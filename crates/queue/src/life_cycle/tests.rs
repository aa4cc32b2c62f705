//! The expected attributes and events are those that HTCondor 25.14 leaves after the same steps.

use eyrie_job::TransferDirection;

use super::*;
use crate::testing::{FIRST, TestQueue, on_slot, settings};
use crate::{QueueDriver, QueueEvent, TransferAmounts, TransferStep};

const TERMINATED: u8 = 5;
const EVICTED: u8 = 4;
const ABORTED: u8 = 9;
const HELD: u8 = 12;
const RELEASED: u8 = 13;

fn executing(attributes: &str) -> TestQueue {
    let mut queue = TestQueue::with_job(attributes);
    queue.execute();
    queue
}

fn failed(code: HoldCode, message: &str) -> RunEnd {
    RunEnd::Failed(StopReason::new(code, message))
}

fn obey(queue: &mut TestQueue, verdict: PolicyVerdict) -> bool {
    queue.send(JobEvent::Policy { judged: &queue.ad(), verdict })
}

/// A job in the state of this name, as the table at the top of `life_cycle.rs` writes it.
fn in_state(name: &str) -> TestQueue {
    let mut queue = TestQueue::with_job("LeaveJobInQueue = true");
    match name {
        "Idle" => {}
        "CoolingDown" => assert!(queue.send(JobEvent::Edit(&mut |job| job.set(attr::JOB_COOL_DOWN_EXPIRATION, 5000)))),
        "Starting" => assert!(queue.send(JobEvent::Taken)),
        "Held" => assert!(queue.send(JobEvent::Hold(StopReason::new(HoldCode::JOB_POLICY, "")))),
        _ => queue.execute(),
    }
    match name {
        "Suspended" => assert!(queue.send(JobEvent::Suspended)),
        "Stopping(Held)" | "Stopping(Idle)" => queue.act(QueueAction::Hold),
        "Stopping(Removed)" => queue.act(QueueAction::Remove),
        "Finished" | "Leaving" => queue.end(RunEnd::Exited),
        _ => {}
    }
    match name {
        "Stopping(Idle)" => queue.act(QueueAction::Release),
        "Leaving" => queue.act(QueueAction::Remove),
        _ => {}
    }
    assert_eq!(state_name(&queue), name);
    queue
}

fn state_name(queue: &TestQueue) -> String {
    match queue.state() {
        JobState::Stopping(_, next) => format!("Stopping({next:?})"),
        state => format!("{state:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    }
}

#[test]
fn each_state_answers_a_hold_a_release_a_removal_and_an_eviction_as_the_table_says() {
    let table = [
        ("Idle", ["Held", "Idle", "Finished", "Idle"]),
        ("CoolingDown", ["Held", "CoolingDown", "Finished", "CoolingDown"]),
        ("Starting", ["Stopping(Held)", "Starting", "Stopping(Removed)", "Idle"]),
        ("Running", ["Stopping(Held)", "Running", "Stopping(Removed)", "Idle"]),
        ("Suspended", ["Stopping(Held)", "Suspended", "Stopping(Removed)", "Idle"]),
        ("Stopping(Idle)", ["Stopping(Held)", "Stopping(Idle)", "Stopping(Removed)", "Idle"]),
        ("Stopping(Held)", ["Stopping(Held)", "Stopping(Idle)", "Stopping(Removed)", "Held"]),
        ("Stopping(Removed)", ["Stopping(Removed)", "Stopping(Removed)", "Stopping(Removed)", "Finished"]),
        ("Held", ["Held", "Idle", "Finished", "Held"]),
        ("Finished", ["Finished", "Finished", "Leaving", "Finished"]),
        ("Leaving", ["Leaving"; 4]),
    ];
    for (state, expected) in table {
        let action = |action| JobEvent::Action { action, reason: "", subcode: 0 };
        let ended = JobEvent::Ended { how: RunEnd::vacated(), verdict: None };
        let events = [action(QueueAction::Hold), action(QueueAction::Release), action(QueueAction::Remove), ended];
        let next = events.map(|event| {
            let mut queue = in_state(state);
            queue.send(event);
            state_name(&queue)
        });
        assert_eq!(next, expected, "from {state}");
    }
}

#[test]
fn a_job_that_exits_is_archived_only_once_its_end_is_saved() {
    let mut queue = executing("");
    queue.end(RunEnd::Exited);
    let is_archived = |queue: &TestQueue| queue.effects.iter().any(|effect| matches!(effect, Effect::Archive(_)));
    assert_eq!(queue.queue.begin_save().log_entries[0].event.number(), TERMINATED);
    queue.apply(QueueEvent::NotSaved);
    assert!(!is_archived(&queue));
    assert_eq!(queue.queue.begin_save().jobs.len(), 1);
    queue.apply(QueueEvent::Saved);
    assert!(is_archived(&queue) && queue.send(JobEvent::Archived));
    let batch = queue.queue.begin_save();
    assert!(matches!((&batch.jobs[..], &batch.clusters[..]), ([(FIRST, None)], [(1, None)])));
}

#[test]
fn a_failed_transfer_is_an_eviction_and_then_a_hold_and_both_are_counted_by_reason() {
    let mut queue = TestQueue::with_job("");
    for reason in ["no such file", "cannot fetch osdf://host/file"] {
        queue.act(QueueAction::Release);
        queue.start();
        queue.end(failed(HoldCode::TRANSFER_INPUT_ERROR, reason));
    }
    assert_eq!(queue.logged(), [EVICTED, HELD, RELEASED, EVICTED, HELD]);
    assert_eq!(queue.shown("NumHolds NumHoldsByReason NumSystemHolds"), "2 [ TransferInputError = 2 ] 0");
    let by_reason = "[ TransferInputError = 2; TransferInputErrorCedar = 1; TransferInputErrorPelican = 1 ]";
    assert_eq!(queue.shown("NumVacatesPreExecution NumVacatesByReason"), format!("2 {by_reason}"));
    assert_eq!(queue.shown("RemoteHost LastRemoteHost EyrieIsExecuting"), r#"- "slot1@worker" -"#);
}

#[test]
fn a_job_that_its_worker_sends_back_is_idle_and_its_next_start_clears_the_reason() {
    for (code, subcode) in [(1024, 0), (1007, 0), (13, -1001)] {
        let mut queue = executing("");
        queue.end(RunEnd::Failed(StopReason::new(HoldCode(code), "why").with_subcode(subcode)));
        assert_eq!(queue.logged(), [EVICTED]);
        let names = "JobStatus VacateReasonCode NumVacates NumVacatesPreExecution NumHolds";
        assert_eq!(queue.shown(names), format!("1 {code} 1 - -"));
        queue.start();
        assert_eq!(queue.shown(names), "2 - 1 - -");
    }
}

#[test]
fn a_users_hold_logs_an_eviction_when_the_run_has_ended() {
    let mut queue = executing("");
    queue.act(QueueAction::Hold);
    assert!(queue.logged().is_empty() && queue.queue.job(FIRST).unwrap().logs_worker_events());
    queue.end(RunEnd::vacated());
    assert_eq!(queue.logged(), [EVICTED, HELD]);
    assert_eq!(queue.shown("NumVacatesByReason"), "[ UserRequest = 1 ]");
}

#[test]
fn a_policys_hold_logs_no_eviction_and_its_release_waits_for_the_end_of_the_run() {
    let mut queue = executing("");
    assert!(obey(&mut queue, PolicyVerdict::Hold(StopReason::new(HoldCode::JOB_POLICY, "why"))));
    assert!(!obey(&mut queue, PolicyVerdict::Release("why".into())));
    queue.end(RunEnd::vacated());
    assert_eq!(queue.logged(), [HELD]);
    assert_eq!(queue.shown("JobStatus NumVacatesByReason"), "5 [ ClaimDeactivated = 1 ]");
}

#[test]
fn a_verdict_is_void_if_the_job_has_changed_since_it_was_judged() {
    let mut queue = TestQueue::with_job("");
    let judged = &queue.ad();
    queue.send(JobEvent::Edited(&[("A", Some("1"))]));
    assert!(!queue.send(JobEvent::Policy { judged, verdict: PolicyVerdict::Remove("why".into()) }));
}

#[test]
fn a_job_that_is_released_while_it_is_still_stopping_waits_for_that() {
    let mut queue = executing("");
    queue.act(QueueAction::Hold);
    queue.act(QueueAction::Release);
    assert_eq!(queue.state().run().unwrap().stop, Some(JobStopMode::Graceful));
    assert!(queue.requests().is_empty() && !queue.send(JobEvent::Started(on_slot(), &mut |_| {})));
    queue.end(RunEnd::Exited);
    assert_eq!(queue.requests(), ["1.0 x1"]);
    assert_eq!(queue.logged(), [EVICTED, HELD, RELEASED]);
}

#[test]
fn a_running_job_is_aborted_once_and_only_when_it_has_stopped() {
    let mut queue = executing("");
    queue.act(QueueAction::Remove);
    queue.send(JobEvent::Remove { reason: "again", mode: JobStopMode::Graceful });
    assert!(queue.logged().is_empty() && !queue.queue.has_jobs_leaving());
    queue.end(RunEnd::Exited);
    assert_eq!(queue.logged(), [EVICTED, ABORTED]);
    assert_eq!(*queue.state(), JobState::Leaving(FinalStatus::Removed));
}

#[test]
fn only_the_run_that_completes_a_job_is_committed_and_its_suspensions_with_it() {
    let mut queue = executing("OnExitRemove = NumJobCompletions > 1");
    let suspend_for = |queue: &mut TestQueue, seconds: i64| {
        queue.send(JobEvent::Suspended);
        assert_eq!(queue.shown("JobStatus"), "7");
        queue.now += seconds;
        queue.send(JobEvent::Unsuspended);
    };
    suspend_for(&mut queue, 30);
    queue.end(RunEnd::Exited);
    let names = "JobStatus TotalSuspensions CumulativeSuspensionTime CommittedSuspensionTime NumJobCompletions";
    assert_eq!(queue.shown(names), "1 1 30 - 1");
    assert_eq!(queue.shown("CommittedTime NumVacates"), "- -");
    queue.start();
    suspend_for(&mut queue, 5);
    queue.end(RunEnd::Exited);
    assert_eq!(queue.shown(names), "4 2 35 5 2");
    assert!(!queue.ad().to_string().contains("Eyrie"));
}

#[test]
fn a_cool_down_after_a_vacate_takes_the_place_of_a_hold_and_ends_on_time() {
    let settings = settings("SYSTEM_ON_VACATE_COOL_DOWN = VacateReasonCode == 12 ? 500 : 0");
    let mut queue = TestQueue::empty(settings).with_clusters(&[("", 1)]);
    queue.execute();
    queue.end(failed(HoldCode::TRANSFER_OUTPUT_ERROR, "why"));
    assert_eq!(queue.shown("JobStatus NumJobCoolDowns"), "1 1");
    assert_eq!(queue.queue.next_cool_down_end(), Some(queue.now + 500));
    queue.now += 499;
    queue.apply(QueueEvent::TimePassed);
    assert!(queue.requests().is_empty() && !queue.send(JobEvent::Taken));
    queue.now += 1;
    queue.apply(QueueEvent::TimePassed);
    assert_eq!(queue.requests(), ["1.0 x1"]);
}

#[test]
fn an_edit_ends_a_cool_down_and_cannot_change_the_status() {
    let mut queue = TestQueue::with_job("JobCoolDownExpiration = 5000");
    queue.send(JobEvent::Edited(&[("JobCoolDownExpiration", Some("1")), ("JobStatus", Some("4"))]));
    assert_eq!(*queue.state(), JobState::Idle);
    assert_eq!(queue.shown("JobStatus"), "1");
}

#[test]
fn a_finished_job_that_may_stay_waits_for_a_verdict_and_has_its_dependents_removed_meanwhile() {
    let mut queue = executing("LeaveJobInQueue = Fetched =!= true; OtherJobRemoveRequirements = \"true\"");
    queue.end(RunEnd::Exited);
    assert_eq!(*queue.state(), JobState::Finished(FinalStatus::Completed));
    assert!(queue.effects.iter().any(|effect| matches!(effect, Effect::EvaluateLeaveInQueue(FIRST))));
    assert!(queue.effects.iter().any(|effect| matches!(effect, Effect::RemoveDependents(FIRST))));
    assert!(queue.send(JobEvent::DependentsRemoved) && !has_dependents(&queue.ad()));
    assert!(obey(&mut queue, PolicyVerdict::Leave) && queue.queue.has_jobs_leaving());
}

#[test]
fn transfers_are_counted_as_the_job_sees_them_for_the_last_run_and_in_all() {
    let mut queue = TestQueue::with_job(r#"Cmd = "a"; TransferInput = "b, c/, token+https://host/d""#);
    let none = &Ad::default();
    for bytes in [100, 20] {
        queue.start();
        let moved = TransferAmounts { files: 2, bytes, folders: 0, peer_stats: none, peer_input_stats: none };
        for step in [TransferStep::Started, TransferStep::Finished(moved)] {
            queue.send(JobEvent::Annotate(&mut |job| job.note_transfer(TransferDirection::Input, step)));
        }
        queue.end(RunEnd::vacated());
    }
    assert_eq!(queue.shown("BytesRecvd BytesSent NumInputTransferStarts TransferringInput"), "120.0 0.0 2 -");
    assert_eq!(queue.shown("TransferInputFileCounts"), "[ CEDAR = 3; HTTPS = 1 ]");
    let statistics = "[ CedarFilesCountLastRun = 2; CedarFilesCountTotal = 4; \
                      CedarSizeBytesLastRun = 20; CedarSizeBytesTotal = 120 ]";
    assert_eq!(queue.shown("TransferInputStats"), statistics);
}
