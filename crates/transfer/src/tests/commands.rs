//! The jobs of `eyrie submit -- COMMAND`.

use super::*;

fn command(lines: &str) -> TestJob {
    TestJob::new(&format!(
        "EyrieCommandLayout = 1\nTransferOutput = \".eyrie-work\"\nTransferOutputRemaps = \".eyrie-work=job.7.0.files\"
        Out = \"out\"\nErr = \"err\"\n{lines}"
    ))
}

/// The name of the worker's copy of a file of the site.
fn copy(site: &TestJob, scratch: &str, name: &str) -> String {
    format!("{scratch}/.eyrie-work{}", site.path(name).display())
}

#[tokio::test]
async fn files_keep_their_paths_both_ways() {
    let site = command(
        r#"TransferInput = "a/x, b/x, ROOT/far/listed"
        EyrieCommandInputs = "ROOT/far/odd%2Cname"
        EyrieCommandOutputs = "ROOT/home/results/new,ROOT/far/made""#,
    );
    for name in ["home/a/x", "home/b/x", "home/unnamed", "far/listed", "far/odd,name", "disk/old"] {
        site.write(name, name);
    }
    site.link("home/results", "disk");
    let run = site.start("scratch").await;
    let sent =
        ["far", "far/odd,name", "home", "home/a", "home/a/x", "home/b", "home/b/x", "home/listed", "home/results"];
    assert_eq!(site.tree(&copy(&site, "scratch", "")), sent);

    let made =
        ["home/a/x", "home/new/deep/f", "home/results/new", "far/made", "far/unnamed", "home/.ssh/authorized_keys"];
    made.iter().for_each(|name| site.write(&copy(&site, "scratch", name), "made"));
    let moved = run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!((moved.files, moved.notes.len()), (6, 2));
    let spare = [
        format!("home/job.7.0.files{}", site.path("far/unnamed").display()),
        "home/job.7.0.files/.ssh/authorized_keys".into(),
    ];
    for name in ["home/a/x", "home/new/deep/f", "disk/new", "far/made", &spare[0], &spare[1]] {
        assert_eq!(site.read(name), "made", "{name}");
    }
    assert!(!site.path("far/unnamed").exists() && !site.path("home/.ssh").exists());
}

#[tokio::test]
async fn a_file_replaces_only_one_that_was_sent_and_has_not_changed() {
    let site = command("TransferInput = \"rows, edited, removed\"");
    ["rows", "edited", "removed", "unsent", "equal"].iter().for_each(|name| site.write(&format!("home/{name}"), "old"));
    let runs = [site.start("first").await, site.start("second").await];
    site.write("home/edited", "the user's");
    for (name, contents) in [("rows", "1"), ("edited", "job's"), ("unsent", "job's"), ("equal", "old")] {
        site.write(&copy(&site, "first", &format!("home/{name}")), contents);
    }
    site.write("first/_condor_stderr", "its own\n");
    fs::remove_file(site.path(&copy(&site, "first", "home/removed"))).unwrap();
    site.write(&copy(&site, "second", "home/rows"), "1");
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
    assert_eq!(site.tree("home").len(), expected.len() + 1);
    expected.iter().for_each(|(name, contents)| assert_eq!(site.read(&format!("home/{name}")), *contents, "{name}"));
    let told = site.read("home/err");
    assert!(
        told.starts_with("its own\neyrie: ") && told.lines().count() == 6 && told.contains("unsent.job.7.0"),
        "{told}"
    );
}

#[tokio::test]
async fn a_command_that_is_stopped_gives_its_streams_and_nothing_else() {
    let site = command("");
    let made = copy(&site, ".", "home/half-done");
    let moved = site.outputs(false, pieces(&[("_condor_stdout", "so far"), (&made, "x")])).await.0.unwrap();
    assert!(moved.intermediate && !site.path("spool").exists());
    assert_eq!((site.tree("home"), site.read("home/out")), (vec!["out".into()], "so far".into()));
}

#[tokio::test]
async fn inputs_that_an_htcondor_worker_sends_back_unchanged_leave_no_trace() {
    let site = command("TransferInput = \"data, ROOT/far/listed\"");
    ["home/data/a", "far/listed", "far/shared/b"].iter().for_each(|name| site.write(name, "input"));
    site.link("home/data/shared", "far/shared");
    let run = TestRun { catalog: Arc::default(), ..site.start("scratch").await };
    let before = (site.tree("home"), fs::metadata(site.path("home/data/a")).unwrap().ino());
    let moved = run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!((moved.files, moved.notes), (3, Vec::new()));
    assert_eq!((site.tree("home"), fs::metadata(site.path("home/data/a")).unwrap().ino()), before);
}

#[tokio::test]
async fn a_worker_may_bring_a_new_repository_but_not_write_in_an_old_one_and_may_send_twice() {
    let site = command("");
    site.write("home/old/.git/config", "");
    let run = site.start("scratch").await;
    site.write(&copy(&site, "scratch", "home/new/.git/hooks/a"), "");
    site.write(&copy(&site, "scratch", "home/old/.git/hooks/a"), "");
    site.write(&copy(&site, "scratch", "home/result"), "made");
    for _ in 0..2 {
        run.finish(OutputOccasion::Exit).await.unwrap();
    }
    assert!(site.path("home/result").exists() && !site.path("home/result.job.7.0").exists());
    assert_eq!(site.tree("home/old"), [".git", ".git/config"]);
    assert_eq!(site.tree("home/new/.git"), ["hooks", "hooks/a"]);
    assert!(site.path("home/job.7.0.files/old/.git/hooks/a").exists());
}
