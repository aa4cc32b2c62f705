//! Final outputs and the files that were there before.

use super::*;

const OLD: [&str; 2] = ["big", "small"];

fn site_with_old_files() -> TestJob {
    let job = TestJob::new("");
    OLD.iter().for_each(|name| job.write(&format!("home/{name}"), "old"));
    job
}

/// The first file whole, and the start of the second.
fn cut_short() -> ScriptedSource {
    let mut sent = pieces(&[("small", "new"), ("big", &text(9 * CHUNK_SIZE))]);
    sent.truncate(6);
    ScriptedSource(sent, Err(TransferError::new(HoldCode(13), 5, "the disk failed".into())))
}

fn assert_untouched(job: &TestJob) {
    assert_eq!(job.tree("home"), OLD);
    assert_eq!([job.read("home/big"), job.read("home/small")], ["old"; 2]);
}

#[tokio::test]
async fn a_transfer_that_breaks_changes_no_file_and_leaves_none() {
    let job = site_with_old_files();
    let (mut near, mut far) = pair(true);
    let sandbox = job.sandbox();
    let queue = TransferQueue::new(0, 0);
    let mut ignore = drop;
    let lose = async move {
        sender::send(&mut far, GoAhead::without_queue(), true, &mut cut_short(), &mut TransferTotals::default())
            .await
            .unwrap_err();
        far.flush().await.unwrap();
    };
    let failure = tokio::join!(sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore)), lose).0.unwrap_err();
    assert!(failure.try_again && failure.totals.bytes > CHUNK_SIZE as u64);
    assert_untouched(&job);
}

#[tokio::test]
async fn nor_does_one_that_is_given_up() {
    let job = site_with_old_files();
    let (mut near, mut far) = pair(true);
    let sandbox = job.sandbox();
    let queue = TransferQueue::new(0, 0);
    let mut ignore = drop;
    let has_entries = async |count| {
        while job.tree("home").len() != count {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let stall = async {
        sender::send(&mut far, GoAhead::without_queue(), true, &mut cut_short(), &mut TransferTotals::default())
            .await
            .unwrap_err();
        far.flush().await.unwrap();
        has_entries(4).await;
    };
    tokio::select! {
        _ = sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore)) => panic!("the transfer ended"),
        () = stall => {}
    }
    tokio::time::timeout(STREAM_TIMEOUT, has_entries(2)).await.unwrap();
    assert_untouched(&job);
}

#[tokio::test]
async fn what_a_crash_left_goes_with_the_next_transfer_or_with_the_job() {
    let job = TestJob::new("QDate = 5");
    let crash = || (0..3).for_each(|number| job.write(&format!("home/.eyrie-part.7.0.5.{number}"), "part"));
    job.write("home/.eyrie-part.8.0.5.0", "another job's");
    crash();
    job.outputs(true, pieces(&[("a", "a")])).await.0.unwrap();
    assert_eq!(job.tree("home"), [".eyrie-part.8.0.5.0", "a"]);
    crash();
    job.sandbox().remove_partial_outputs().await;
    assert_eq!(job.tree("home"), [".eyrie-part.8.0.5.0", "a"]);
    assert!(job.refusal(pieces(&[(".eyrie-part.8.0.5.0", "")])).await.contains("for itself"));
}

#[tokio::test]
async fn the_empty_file_that_stands_for_an_unreadable_one_replaces_nothing() {
    let job = site_with_old_files();
    let failed = ScriptedSource(
        pieces(&[("big", ""), ("small", "new")]),
        Err(TransferError::new(HoldCode(13), 13, "cannot read big".into())),
    );
    job.outputs(true, failed).await.0.unwrap_err();
    assert_eq!([job.read("home/big"), job.read("home/small")], ["old", "new"]);
    job.outputs(true, pieces(&[("big", "")])).await.0.unwrap();
    assert_eq!((job.read("home/big"), job.tree("home").len()), ("".into(), 2));
}

#[tokio::test]
async fn a_hard_link_and_a_linked_input_stay_links() {
    let job = TestJob::new("TransferInput = \"database\"");
    ["home/hard", "far/database"].iter().for_each(|name| job.write(name, "longer than the new"));
    fs::hard_link(job.path("home/hard"), job.path("far/hard")).unwrap();
    job.link("home/database", "far/database");
    job.outputs(true, pieces(&[("hard", "new"), ("database", "new")])).await.0.unwrap();
    assert_eq!([job.read("far/hard"), job.read("far/database")], ["new"; 2]);
    assert_eq!([job.tree("home"), job.tree("far")], [["database", "hard"]; 2]);
}

#[tokio::test]
async fn a_files_own_mode_says_whether_it_may_be_replaced() {
    let job = site_with_old_files();
    set_mode(&job.path("home/big"), 0o444);
    set_mode(&job.path("home"), 0o555);
    let is_protected = fs::File::options().append(true).open(job.path("home/big")).is_err();
    let stored = job.outputs(true, pieces(&[("big", "new"), ("small", "new")])).await.0;
    set_mode(&job.path("home"), 0o755);
    assert_eq!(stored.is_err(), is_protected);
    assert_eq!([job.read("home/big"), job.read("home/small")], [if is_protected { "old" } else { "new" }, "new"]);
}

#[tokio::test]
async fn more_outputs_than_there_are_descriptors_for_all_arrive() {
    let names = Vec::from_iter((0..1100).map(|number| format!("d/{number}/f")));
    let job = TestJob::new("TransferOutput = \"d\"");
    job.outputs(true, pieces(&Vec::from_iter(names.iter().map(|name| (&**name, ""))))).await.0.unwrap();
    assert_eq!(job.tree("home/d").len(), 2 * names.len());
}
