//! The expected attributes and events are those that HTCondor 25.14 leaves after the same steps.

use eyrie_config::{Config, ConfigSource};

use super::*;
use crate::job::transfers::{Direction, TransferStep};
use crate::queue::tests::queue_of;

const ID: JobId = JobId { cluster: 1, proc: 0 };

fn policy(text: &str) -> Policy {
    Policy::read(&Config::load(&ConfigSource::text(text), "SCHEDD", None).unwrap()).unwrap()
}

fn start(queue: &mut Queue) {
    queue.take(ID).unwrap();
    assert!(queue.start(ID, "claim".into(), |_, ad| _ = ad.set("RemoteHost", "slot1@worker")));
}

fn executing(job: &str) -> Queue {
    let mut queue = queue_of(&[(job, 1)]);
    start(&mut queue);
    queue.note_execution(ID, "<worker>");
    queue.unsaved.letters.clear();
    queue
}

fn events(queue: &mut Queue) -> String {
    Vec::from_iter(queue.unsaved.letters.drain(..).map(|letter| letter.text[..3].to_owned())).join(" ")
}

/// The texts of these attributes, with `-` for one that is absent.
fn shown(queue: &Queue, names: &str) -> String {
    let ad = &queue.job(ID).unwrap().ad;
    Vec::from_iter(names.split(' ').map(|name| ad.attribute(name).map_or("-", |it| it.text()))).join(" ")
}

#[test]
fn a_failed_transfer_is_an_eviction_and_then_a_hold_and_both_are_counted_by_reason() {
    let mut queue = queue_of(&[("", 1)]);
    for reason in ["no such file", "cannot fetch osdf://host/file"] {
        queue.release(ID, "again");
        start(&mut queue);
        queue.end(ID, Ending::Failed(Hold::new(code::INPUT_TRANSFER, reason)), &policy(""));
    }
    assert_eq!(events(&mut queue), "004 012 013 004 012");
    assert_eq!(shown(&queue, "NumHolds NumHoldsByReason NumSystemHolds"), "2 [ TransferInputError = 2 ] 0");
    let by_reason = "[ TransferInputError = 2; TransferInputErrorCedar = 1; TransferInputErrorPelican = 1 ]";
    assert_eq!(shown(&queue, "NumVacatesPreExecution NumVacatesByReason"), format!("2 {by_reason}"));
    assert_eq!(shown(&queue, "RemoteHost LastRemoteHost EyrieIsExecuting"), r#"- "slot1@worker" -"#);
}

#[test]
fn a_job_that_its_worker_sends_back_is_idle_and_its_next_start_clears_the_reason() {
    for (code, subcode) in [(1024, 0), (code::STARTER_ERROR, 0), (code::INPUT_TRANSFER, -1001)] {
        let mut queue = executing("");
        queue.end(ID, Ending::Failed(Hold::new(code, "why").with(subcode)), &policy(""));
        assert_eq!(events(&mut queue), "004");
        let names = "JobStatus VacateReasonCode NumVacates NumVacatesPreExecution NumHolds";
        assert_eq!(shown(&queue, names), format!("1 {code} 1 - -"));
        start(&mut queue);
        assert_eq!(shown(&queue, names), "2 - 1 - -");
    }
}

#[test]
fn a_users_hold_logs_an_eviction_and_a_policys_does_not_and_its_release_waits_for_the_end_of_the_run() {
    let mut queue = executing("");
    queue.hold(ID, &Hold::new(code::USER_REQUEST, "via condor_hold"));
    assert!(events(&mut queue).is_empty() && queue.logs_run(ID));
    queue.end(ID, crate::run::vacated(), &policy(""));
    assert_eq!(events(&mut queue), "004 012");
    assert_eq!(shown(&queue, "NumVacatesByReason"), "[ UserRequest = 1 ]");

    let mut queue = executing("");
    queue.obey(ID, &Verdict::Hold(Hold::new(code::JOB_POLICY, "why")), Stop::Gently);
    queue.obey(ID, &Verdict::Release("why".into()), Stop::Gently);
    queue.end(ID, crate::run::vacated(), &policy(""));
    assert_eq!(events(&mut queue), "012");
    assert_eq!(shown(&queue, "JobStatus NumVacatesByReason"), "5 [ ClaimDeactivated = 1 ]");
}

#[test]
fn only_the_run_that_completes_a_job_is_committed_and_its_suspensions_with_it() {
    let mut queue = executing("OnExitRemove = NumJobCompletions > 1");
    let suspend_for = |queue: &mut Queue, seconds: i64| {
        queue.edit_job(ID, |job| job.suspend());
        assert_eq!(shown(queue, "JobStatus"), "7");
        queue.edit_job(ID, |job| {
            job.now = job.old.int("LastSuspensionTime").unwrap() + seconds;
            job.resume();
        });
    };
    suspend_for(&mut queue, 30);
    queue.end(ID, Ending::Exited, &policy(""));
    let names = "JobStatus TotalSuspensions CumulativeSuspensionTime CommittedSuspensionTime NumJobCompletions";
    assert_eq!(shown(&queue, names), "1 1 30 - 1");
    assert_eq!(shown(&queue, "CommittedTime NumVacates"), "- -");
    start(&mut queue);
    suspend_for(&mut queue, 5);
    queue.end(ID, Ending::Exited, &policy(""));
    assert_eq!(shown(&queue, names), "4 2 35 5 2");
    assert!(!queue.job(ID).unwrap().ad.to_string().contains("Eyrie"));
}

#[test]
fn a_cool_down_after_a_vacate_takes_the_place_of_a_hold() {
    let mut queue = executing("");
    let policy = policy("SYSTEM_ON_VACATE_COOL_DOWN = VacateReasonCode == 12 ? 500 : 0");
    queue.end(ID, Ending::Failed(Hold::new(code::OUTPUT_TRANSFER, "why")), &policy);
    assert_eq!(shown(&queue, "JobStatus NumJobCoolDowns"), "1 1");
    assert!(queue.take(ID).is_none() && queue.end_cool_downs() > Some(now() + 400));
}

#[test]
fn transfers_are_counted_as_the_job_sees_them_for_the_last_run_and_in_all() {
    let mut queue = queue_of(&[(r#"Cmd = "a"; TransferInput = "b, c/, token+https://host/d""#, 1)]);
    for bytes in [100, 20] {
        start(&mut queue);
        let moved = eyrie_transfer::TransferTotals { files: 2, bytes, ..Default::default() };
        for step in [TransferStep::Started, TransferStep::Finished(&moved)] {
            queue.annotate_job(ID, |job| job.note_transfer(Direction::Input, step));
        }
        queue.end(ID, crate::run::vacated(), &policy(""));
    }
    assert_eq!(shown(&queue, "BytesRecvd BytesSent NumInputTransferStarts TransferringInput"), "120.0 0.0 2 -");
    assert_eq!(shown(&queue, "TransferInputFileCounts"), "[ CEDAR = 3; HTTPS = 1 ]");
    let statistics = "[ CedarFilesCountLastRun = 2; CedarFilesCountTotal = 4; CedarSizeBytesLastRun = 20; CedarSizeBytesTotal = 120 ]";
    assert_eq!(shown(&queue, "TransferInputStats"), statistics);
}
