use std::time::SystemTime;

use super::*;

#[tokio::test]
async fn a_checkpoint_replaces_the_last_and_then_the_inputs() {
    let job = TestJob::new(
        "Out = \"out\"\nTransferInput = \"state, fixed\"\nTransferOutput = \"\"\nTransferCheckpoint = \"state d\"",
    );
    ["home/state", "home/fixed"].iter().for_each(|name| job.write(name, "0"));
    assert_eq!(job.sandbox().intermediate_files().await.unwrap(), None);
    for (state, inner) in [("1", "d/old"), ("2", "d/new")] {
        let sent = pieces(&[("state", state), ("d/", ""), (inner, ""), ("_condor_stdout", "so far")]);
        assert!(job.outputs(false, sent).await.0.unwrap().intermediate);
    }
    let got = job.inputs().await.1;
    assert_eq!(got.names(), ["_condor_stdout", "d", "d/new", "fixed", "state"]);
    assert_eq!((got.item("state").1, job.read("home/state")), (&b"2"[..], "0".into()));
    assert_eq!(job.sandbox().intermediate_files().await.unwrap().unwrap(), "_condor_stdout,d,state");
}

#[tokio::test]
async fn a_checkpoint_that_fails_changes_nothing() {
    let job = TestJob::new("UserLog = \"ROOT/spool/log\"");
    job.write("spool/state", "1");
    let reported =
        ScriptedSource(pieces(&[("state", "2")]), Err(TransferError::new(HoldCode(13), 2, "no second file".into())));
    for script in [reported, pieces(&[("state", "2"), ("log", "forged")]).into()] {
        assert!(job.outputs(false, script).await.0.unwrap_err().totals.intermediate);
        assert_eq!((job.tree("spool"), job.read("spool/state")), (vec!["state".into()], "1".into()));
    }
}

#[tokio::test]
async fn after_a_crash_a_whole_checkpoint_is_used_and_half_of_one_is_not() {
    let job = TestJob::new("");
    for (name, contents) in [("a", "2"), ("b", "1"), (".eyrie-arrived/b", "2"), (".eyrie-arriving/a", "3")] {
        job.write(&format!("spool/{name}"), contents);
    }
    let got = job.inputs().await.1;
    assert_eq!((got.names(), got.item("a").1, got.item("b").1), (vec!["a", "b"], &b"2"[..], &b"2"[..]));
}

#[tokio::test]
async fn spooled_inputs_are_bounded_by_the_jobs_limit_and_by_the_room_in_the_spool() {
    let job = TestJob::new("MaxTransferInputMB = 1");
    let (mut near, far) = pair(true);
    let sandbox = job.sandbox();
    let queue = TransferQueue::new(0, 0);
    let mut ignore = drop;
    let script = pieces(&[("a", "a"), ("b", &text(1 << 20))]).into();
    let received =
        tokio::join!(sandbox.receive_spooled(&mut near, terms(&queue, &mut ignore)), play(far, false, script));
    assert!(received.0.is_err_and(|failure| failure.code.0 == 32 && failure.reason.contains("max_transfer_input_mb")));
    assert!(job.tree("spool").is_empty());

    let owner = crate::owner::FileOwner { name: "".into(), rights: job.rights.clone() };
    let job = crate::job_files::JobFiles::new(Ad::default(), job.path("spool"));
    let mut store = crate::writer::DiskSink::new(&job, &owner, crate::destination::ReceivePurpose::SpooledInputs);
    let huge = vec![TransferPiece::File { name: "huge".into(), mode: 0o644, size: 1 << 62 }];
    assert!(
        store.finish(huge, TransferEnding::Whole).await.is_err_and(|fault| fault.detail.contains("kept for the queue"))
    );
}

#[tokio::test]
async fn a_spooled_job_runs_from_the_spool_and_gives_back_only_what_it_made() {
    let mut job = TestJob::new(
        r#"Cmd = "/elsewhere/run"
        Out = "out"
        UserLog = "/elsewhere/log"
        TransferInput = "in/data, https://example.org/u"
        TransferOutputRemaps = "made = /elsewhere/made; up = https://example.org/up""#,
    );
    let changes = spooled_attributes(&job.job, &job.path("spool"));
    job.job = job.job.edit().merge(&changes).build();
    assert_eq!(job.job.string("SUBMIT_TransferOutputRemaps").unwrap(), "made = /elsewhere/made");
    assert_eq!(job.job.string("TransferOutputRemaps").unwrap().trim(), "up = https://example.org/up");
    assert_eq!(spooled_attributes(&job.job, &job.path("spool")).iter().count(), 0);

    job.write("spool/log", "events");
    let (mut near, far) = pair(true);
    let sandbox = job.sandbox();
    let queue = TransferQueue::new(0, 0);
    let mut ignore = drop;
    let script = pieces(&[("run", "r"), ("data", "d"), ("log", "stale")]).into();
    tokio::join!(sandbox.receive_spooled(&mut near, terms(&queue, &mut ignore)), play(far, false, script)).0.unwrap();
    job.set(&format!("StageInFinish = {}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()));
    assert_eq!(job.inputs().await.1.names(), ["data", "run", "u"]);
    job.outputs(true, pieces(&[("made", "m"), ("_condor_stdout", "o")])).await.0.unwrap();

    assert_eq!(job.sandbox().intermediate_files().await.unwrap(), None);
    job.set("WhenToTransferOutput = \"ON_EXIT_OR_EVICT\"");
    assert_eq!(job.sandbox().intermediate_files().await.unwrap().unwrap(), "made");

    job.write("secret", "");
    let listed = ("SpooledOutputFiles = \"data, ../secret, ROOT/secret\"", ["data", "log", "out"]);
    for (lines, names) in [("", ["log", "made", "out"]), listed] {
        job.set(lines);
        let (mut near, far) = pair(true);
        let sandbox = job.sandbox();
        let (sent, got) = tokio::join!(sandbox.send_spooled(&mut near, terms(&queue, &mut ignore)), collect(far));
        assert_eq!((sent.unwrap().files, got.names(), got.item("log").1), (3, names.into(), &b"events"[..]));
    }
}
