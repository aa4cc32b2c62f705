use super::*;

#[tokio::test]
async fn outputs_go_where_the_ad_leads_them_with_and_without_aes() {
    for sealed in [true, false] {
        let lines = r#"Out = "logs/out"
            Err = "/dev/null"
            TransferOutput = "deep/a, tree, moved, old"
            TransferOutputRemaps = "a = b; b = ROOT/far/x\;y; moved = ../there""#;
        let job = TestJob { sealed, ..TestJob::new(lines) };
        let long = text(2 * CHUNK_SIZE + 5);
        job.write("home/old", "longer than what replaces it");
        let streams = [("_condor_stdout", "out"), ("_condor_stderr", "err"), ("core.7.0", "")];
        let folders = [("tree/", ""), ("tree/sub/", ""), ("tree/sub/f", &long), ("moved/", ""), ("moved/g", "g")];
        let (here, there) =
            job.outputs(true, pieces(&[&streams[..], &folders, &[("a", "a"), ("old", "new")]].concat())).await;
        let moved = here.unwrap();
        assert!(there.is_ok() && moved.files == 7 && !moved.intermediate);
        assert_eq!(job.tree("home"), ["core.7.0", "logs", "logs/out", "old", "tree", "tree/sub", "tree/sub/f"]);
        let read = ["home/logs/out", "far/x;y", "there/g", "home/old"].map(|name| job.read(name));
        assert_eq!(read, ["out", "a", "g", "new"]);
        assert!(job.read("home/tree/sub/f") == long);
    }
}

#[tokio::test]
async fn modes_are_kept_except_for_setuid_and_its_kin() {
    let job = TestJob::new("TransferOutput = \"f, d, old\"\nOutputDirectory = \"results\"");
    job.write("home/results/old", "");
    set_mode(&job.path("home/results/old"), 0o4755);
    let file = |name: &str, mode| TransferPiece::File { name: name.into(), mode, size: 0 };
    let sent = vec![file("f", 0o6776), file("old", 0o755), TransferPiece::Folder { name: "d".into(), mode: 0o3577 }];
    job.outputs(true, sent).await.0.unwrap();
    assert_eq!(["f", "old", "d"].map(|name| job.mode(&format!("home/results/{name}"))), [0o776, 0o755, 0o777]);
}

#[tokio::test]
async fn names_that_are_not_the_jobs_outputs_are_refused_and_the_rest_is_kept() {
    let cases = [
        ("", "../escaped", "`..`"),
        ("", "ROOT/escaped", "absolute"),
        ("", ".ssh/authorized_keys", "not among"),
        ("", "folder/", "not among"),
        ("", ".eyrie-arrived", "for itself"),
        ("", "", "needs a name"),
        ("TransferOutput = \"\"", ".bashrc", "not among"),
        ("TransferOutput = \"a\"", "ab", "not among"),
        ("TransferOutput = \"a\"", "a/../../escaped", "`..`"),
        ("TransferOutput = \"a/b\"\nPreserveRelativePaths = true", "a/c", "not among"),
        ("TransferOutput = \"a/b\"\nPreserveRelativePaths = true", "a", "not among"),
        ("TransferOutput = \"a\"\nTransferCheckpoint = \"b\"", "b", "not among"),
        ("TransferOutputRemaps = \"a = b; b = a\"", "a", "circle"),
        ("TransferOutputRemaps = \"a = https://example.org/a\"", "a", "its URL"),
    ];
    for (lines, name, words) in cases {
        let job = TestJob::new(&format!("Out = \"out\"\n{lines}"));
        let name = name.replace("ROOT", job.root.path().to_str().unwrap());
        let reason = job.refusal(pieces(&[(&name, ""), ("_condor_stdout", "kept")])).await;
        assert!(reason.contains(words), "{name}: {reason}");
        assert_eq!(job.tree(""), ["home", "home/out"], "{name}");
    }
}

#[tokio::test]
async fn the_event_log_is_not_overwritten_under_any_name() {
    let job = TestJob::new("UserLog = \"ROOT/alias/job.log\"\nTransferOutputRemaps = \"mapped = job.log\"");
    job.write("home/job.log", "events");
    job.link("alias", "home");
    fs::hard_link(job.path("home/job.log"), job.path("home/hard")).unwrap();
    for name in ["job.log", "./job.log", "hard", "mapped"] {
        assert!(job.refusal(pieces(&[(name, "forged")])).await.contains("event log"));
        assert_eq!(job.read("home/job.log"), "events");
    }
}

#[tokio::test]
async fn links_are_followed_only_where_the_ad_names_them_and_others_cost_no_output() {
    let job = TestJob::new("Out = \"out\"\nTransferOutput = \"file, results, tree\"");
    ["far/out", "far/file", "far/secret", "home/tree/run/old"].iter().for_each(|name| job.write(name, "untouched"));
    fs::create_dir(job.path("disk")).unwrap();
    let named = [("home/out", "far/out"), ("home/file", "far/file"), ("home/results", "disk")];
    let others = [("home/tree/away", "far"), ("home/tree/alias", "far/secret"), ("home/tree/latest", "home/tree/run")];
    named.iter().chain(&others).for_each(|(link, target)| job.link(link, target));
    let names = ["_condor_stdout", "file", "results/a", "tree/away/secret", "tree/alias", "tree/latest/b"];
    let folders = pieces(&[("results/", ""), ("tree/", ""), ("tree/away/", ""), ("tree/latest/", "")]);
    let sent = Vec::from_iter(folders.into_iter().chain(pieces(&names.map(|name| (name, "new")))));
    let moved = job.outputs(true, sent).await.0.unwrap();

    let kept = "home/job.7.0.files/tree/away/secret";
    for name in ["far/out", "far/file", "disk/a", kept, "home/tree/alias", "home/tree/run/b"] {
        assert_eq!(job.read(name), "new", "{name}");
    }
    assert_eq!((job.tree("far").len(), job.read("far/secret")), (3, "untouched".into()));
    assert!(named.iter().all(|(link, _)| job.path(link).is_symlink()));
    assert!(moved.notes.len() == 1 && moved.notes[0].ends_with(kept), "{:?}", moved.notes);
}

#[tokio::test]
async fn a_pipe_in_the_way_does_not_block_and_the_null_device_is_not_replaced() {
    let job = TestJob::new("Out = \"pipe\"\nErr = \"quiet\"");
    rustix::fs::mkfifoat(rustix::fs::CWD, job.path("home/pipe"), rustix::fs::Mode::RWXU).unwrap();
    job.link("home/quiet", "/dev/null");
    assert!(job.refusal(pieces(&[("_condor_stdout", "x")])).await.contains("pipe or a device"));
    job.outputs(true, pieces(&[("pipe", "x"), ("_condor_stderr", "x")])).await.0.unwrap();
    assert_eq!(job.tree("home"), ["job.7.0.files", "job.7.0.files/pipe", "pipe", "quiet"]);
    assert!(job.path("home/quiet").is_symlink());
}

#[tokio::test]
async fn only_the_allowed_folders_are_read_and_written() {
    let mut job = TestJob::new(r#"TransferOutputRemaps = "a = ../homely/new/a; b = link/new/b; c = ROOT/job-1/d/c""#);
    job.policy.allowed_folders = ["home", "job-*"].map(|name| job.path(name).display().to_string()).into();
    ["home/in", "homely/in", "job-1/in"].iter().for_each(|name| job.write(name, "x"));
    job.link("home/link", "homely");
    for name in ["a", "b"] {
        assert!(job.refusal(pieces(&[(name, "x")])).await.contains("LIMIT_DIRECTORY_ACCESS"), "{name}");
    }
    assert_eq!(job.tree("homely"), ["in"]);
    job.outputs(true, pieces(&[("c", "x"), ("_condor_stdout", "")])).await.0.unwrap();

    let inputs = [("in, ../job-1", true), ("../homely/in", false), ("link/in", false), ("link/", false), ("./", false)];
    for (list, is_allowed) in inputs {
        job.set(&format!("TransferInput = {list:?}\nLimitDirectoryAccess = \"/\""));
        let sent = job.inputs().await.0;
        assert_eq!(
            sent.err().map(|failure| (failure.code.0, failure.subcode)),
            (!is_allowed).then_some((13, 13)),
            "{list}"
        );
    }
    job.policy = DirectoryAccess::default();
    job.set("TransferInput = \"in\"\nLimitDirectoryAccess = \"ROOT/job-1\"");
    assert!(job.inputs().await.0.is_err());
}

#[tokio::test]
async fn an_administrator_may_keep_remaps_from_making_folders() {
    let mut job = TestJob::new("TransferOutputRemaps = \"a = new/a\"");
    job.policy.remaps_make_folders = false;
    assert!(job.refusal(pieces(&[("a", "x")])).await.contains("errno 2"));
    assert!(job.tree("home").is_empty());
}

#[tokio::test]
async fn a_worker_cannot_have_us_fetch_a_url() {
    let job = TestJob::new("");
    assert!(
        job.refusal(vec![TransferPiece::Url { name: "a".into(), url: "file:///a".into() }])
            .await
            .contains("only workers")
    );
}

#[tokio::test]
async fn too_much_output_holds_the_job() {
    let job = TestJob::new("MaxTransferOutputMB = 1");
    let (here, there) = job.outputs(true, pieces(&[("a", &text(1 << 20)), ("b", "x")])).await;
    assert!(here.is_err_and(|failure| failure.code.0 == 33 && !failure.try_again));
    assert_eq!((there.unwrap_err().code.0, job.tree("home")), (33, vec!["a".into()]));
}

#[tokio::test]
async fn a_workers_failure_is_passed_on_but_it_picks_neither_the_code_nor_a_second_line() {
    let job = TestJob::new("");
    let fault = TransferError::new(HoldCode(1), 2, format!("reading from file b\n...\n005 {}", "x".repeat(9000)));
    let failure = job.outputs(true, ScriptedSource(pieces(&[("a", "a")]), Err(fault))).await.0.unwrap_err();
    let start = "Transfer output files failure at execution point slot1@ep while sending files to access point ap";
    assert!(failure.reason.starts_with(start) && !failure.reason.contains('\n') && failure.reason.len() < 2200);
    assert_eq!((failure.code.0, failure.subcode, failure.try_again, failure.totals.files), (12, 2, false, 1));
    assert_eq!(job.read("home/a"), "a");
}
