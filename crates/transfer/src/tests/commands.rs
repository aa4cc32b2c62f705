//! The jobs of `eyrie submit -- COMMAND`.

use super::*;

fn command(lines: &str) -> TestJob {
    TestJob::new(&format!(
        "EyrieCommandLayout = 1\nTransferOutput = \".eyrie-work\"\nTransferOutputRemaps = \".eyrie-work=job.7.0.files\"
        Out = \"out\"\nErr = \"err\"\n{lines}"
    ))
}

/// The name of the worker's copy of a file of the job.
fn copy(job: &TestJob, scratch: &str, name: &str) -> String {
    format!("{scratch}/.eyrie-work{}", job.path(name).display())
}

#[tokio::test]
async fn files_keep_their_paths_both_ways() {
    let job = command(
        r#"TransferInput = "a/x, b/x, ROOT/far/listed"
        EyrieCommandInputs = "ROOT/far/odd%2Cname"
        EyrieCommandOutputs = "ROOT/home/results/new,ROOT/far/made""#,
    );
    for name in ["home/a/x", "home/b/x", "home/unnamed", "far/listed", "far/odd,name", "disk/old"] {
        job.write(name, name);
    }
    job.link("home/results", "disk");
    let run = job.start("scratch").await;
    let sent =
        ["far", "far/odd,name", "home", "home/a", "home/a/x", "home/b", "home/b/x", "home/listed", "home/results"];
    assert_eq!(job.tree(&copy(&job, "scratch", "")), sent);

    let made =
        ["home/a/x", "home/new/deep/f", "home/results/new", "far/made", "far/unnamed", "home/.ssh/authorized_keys"];
    made.iter().for_each(|name| job.write(&copy(&job, "scratch", name), "made"));
    let moved = run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!((moved.files, moved.notes.len()), (6, 2));
    let spare = [
        format!("home/job.7.0.files{}", job.path("far/unnamed").display()),
        "home/job.7.0.files/.ssh/authorized_keys".into(),
    ];
    for name in ["home/a/x", "home/new/deep/f", "disk/new", "far/made", &spare[0], &spare[1]] {
        assert_eq!(job.read(name), "made", "{name}");
    }
    assert!(!job.path("far/unnamed").exists() && !job.path("home/.ssh").exists());
}

#[tokio::test]
async fn a_file_replaces_only_one_that_was_sent_and_has_not_changed() {
    let job = command("TransferInput = \"rows, edited, removed\"");
    ["rows", "edited", "removed", "unsent", "equal"].iter().for_each(|name| job.write(&format!("home/{name}"), "old"));
    let runs = [job.start("first").await, job.start("second").await];
    job.write("home/edited", "the user's");
    for (name, contents) in [("rows", "1"), ("edited", "job's"), ("unsent", "job's"), ("equal", "old")] {
        job.write(&copy(&job, "first", &format!("home/{name}")), contents);
    }
    job.write("first/_condor_stderr", "its own\n");
    fs::remove_file(job.path(&copy(&job, "first", "home/removed"))).unwrap();
    job.write(&copy(&job, "second", "home/rows"), "1");
    for run in &runs {
        run.finish(OutputOccasion::Exit).await.unwrap();
    }

    let expected = [
        ("edited", "the user's"),
        ("edited.job.7.0", "job's"),
        ("equal", "old"),
        ("equal.job.7.0", "old"),
        ("removed", "old"),
        ("rows", "1"),
        ("rows.job.7.0", "1"),
        ("unsent", "old"),
        ("unsent.job.7.0", "job's"),
    ];
    assert_eq!(job.tree("home").len(), expected.len() + 1);
    expected.iter().for_each(|(name, contents)| assert_eq!(job.read(&format!("home/{name}")), *contents, "{name}"));
    let told = job.read("home/err");
    assert!(
        told.starts_with("its own\neyrie: ") && told.lines().count() == 6 && told.contains("unsent.job.7.0"),
        "{told}"
    );
}

#[tokio::test]
async fn a_command_that_is_stopped_gives_its_streams_and_nothing_else() {
    let job = command("");
    let made = copy(&job, ".", "home/half-done");
    let moved = job.outputs(false, pieces(&[("_condor_stdout", "so far"), (&made, "x")])).await.0.unwrap();
    assert!(moved.intermediate && !job.path("spool").exists());
    assert_eq!((job.tree("home"), job.read("home/out")), (vec!["out".into()], "so far".into()));
}

#[tokio::test]
async fn inputs_that_an_htcondor_worker_sends_back_unchanged_leave_no_trace() {
    let job = command("TransferInput = \"data, ROOT/far/listed\"");
    ["home/data/a", "far/listed", "far/shared/b"].iter().for_each(|name| job.write(name, "input"));
    job.link("home/data/shared", "far/shared");
    let run = TestRun { catalog: Arc::default(), ..job.start("scratch").await };
    let before = (job.tree("home"), fs::metadata(job.path("home/data/a")).unwrap().ino());
    let moved = run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!((moved.files, moved.notes), (3, Vec::new()));
    assert_eq!((job.tree("home"), fs::metadata(job.path("home/data/a")).unwrap().ino()), before);
}

#[tokio::test]
async fn a_worker_may_bring_a_new_repository_but_not_write_in_an_old_one_and_may_send_twice() {
    let job = command("");
    job.write("home/old/.git/config", "");
    let run = job.start("scratch").await;
    job.write(&copy(&job, "scratch", "home/new/.git/hooks/a"), "");
    job.write(&copy(&job, "scratch", "home/old/.git/hooks/a"), "");
    job.write(&copy(&job, "scratch", "home/result"), "made");
    for _ in 0..2 {
        run.finish(OutputOccasion::Exit).await.unwrap();
    }
    assert!(job.path("home/result").exists() && !job.path("home/result.job.7.0").exists());
    assert_eq!(job.tree("home/old"), [".git", ".git/config"]);
    assert_eq!(job.tree("home/new/.git"), ["hooks", "hooks/a"]);
    assert!(job.path("home/job.7.0.files/old/.git/hooks/a").exists());
}
