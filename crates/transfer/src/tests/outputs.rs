use super::*;

#[tokio::test]
async fn outputs_go_where_the_ad_leads_them_with_and_without_aes() {
    for sealed in [true, false] {
        let lines = r#"Out = "logs/out"
            Err = "/dev/null"
            TransferOutput = "deep/a, tree, moved, old"
            TransferOutputRemaps = "a = b; b = ROOT/far/x\;y; moved = ../there""#;
        let (site, long) = (Site { sealed, ..Site::new(lines) }, text(2 * CHUNK + 5));
        site.write("home/old", "longer than what replaces it");
        let streams = [("_condor_stdout", "out"), ("_condor_stderr", "err"), ("core.7.0", "")];
        let folders = [("tree/", ""), ("tree/sub/", ""), ("tree/sub/f", &long), ("moved/", ""), ("moved/g", "g")];
        let (here, there) =
            site.outputs(true, pieces(&[&streams[..], &folders, &[("a", "a"), ("old", "new")]].concat())).await;
        let moved = here.unwrap();
        assert!(there.is_ok() && moved.files == 7 && !moved.intermediate);
        assert_eq!(site.tree("home"), ["core.7.0", "logs", "logs/out", "old", "tree", "tree/sub", "tree/sub/f"]);
        let read = ["home/logs/out", "far/x;y", "there/g", "home/old"].map(|name| site.read(name));
        assert_eq!(read, ["out", "a", "g", "new"]);
        assert!(site.read("home/tree/sub/f") == long);
    }
}

#[tokio::test]
async fn modes_are_kept_except_for_setuid_and_its_kin() {
    let site = Site::new("TransferOutput = \"f, d, old\"\nOutputDirectory = \"results\"");
    site.write("home/results/old", "");
    set_mode(&site.path("home/results/old"), 0o4755);
    let file = |name: &str, mode| Piece::File { name: name.into(), mode, size: 0 };
    let sent = vec![file("f", 0o6776), file("old", 0o755), Piece::Folder { name: "d".into(), mode: 0o3577 }];
    site.outputs(true, sent).await.0.unwrap();
    assert_eq!(["f", "old", "d"].map(|name| site.mode(&format!("home/results/{name}"))), [0o776, 0o755, 0o777]);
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
        let site = Site::new(&format!("Out = \"out\"\n{lines}"));
        let name = name.replace("ROOT", site.root.path().to_str().unwrap());
        let reason = site.refusal(pieces(&[(&name, ""), ("_condor_stdout", "kept")])).await;
        assert!(reason.contains(words), "{name}: {reason}");
        assert_eq!(site.tree(""), ["home", "home/out"], "{name}");
    }
}

#[tokio::test]
async fn the_event_log_is_not_overwritten_under_any_name() {
    let site = Site::new("UserLog = \"ROOT/alias/job.log\"\nTransferOutputRemaps = \"mapped = job.log\"");
    site.write("home/job.log", "events");
    site.link("alias", "home");
    fs::hard_link(site.path("home/job.log"), site.path("home/hard")).unwrap();
    for name in ["job.log", "./job.log", "hard", "mapped"] {
        assert!(site.refusal(pieces(&[(name, "forged")])).await.contains("event log"));
        assert_eq!(site.read("home/job.log"), "events");
    }
}

#[tokio::test]
async fn links_are_followed_only_where_the_ad_names_them() {
    let site =
        Site::new("Out = \"file\"\nTransferOutput = \"file, folder, tree\"\nTransferOutputRemaps = \"tree = real\"");
    site.write("far/secret", "untouched");
    site.write("home/real/f", "");
    [("home/file", "far/secret"), ("home/folder", "far"), ("home/real/in", "far")]
        .iter()
        .for_each(|(a, b)| site.link(a, b));
    for name in ["file", "folder/", "folder/secret", "folder/new/x", "tree/in/secret"] {
        assert!(site.refusal(pieces(&[(name, "")])).await.contains("symbolic link"), "{name}");
        assert_eq!((site.tree("far"), site.read("far/secret")), (vec!["secret".into()], "untouched".into()));
    }
    site.outputs(true, pieces(&[("_condor_stdout", "asked for")])).await.0.unwrap();
    assert_eq!(site.read("far/secret"), "asked for");
}

#[tokio::test]
async fn a_pipe_in_the_way_does_not_block() {
    let site = Site::new("");
    rustix::fs::mkfifoat(rustix::fs::CWD, site.path("home/pipe"), rustix::fs::Mode::RWXU).unwrap();
    assert!(site.refusal(pieces(&[("pipe", "x")])).await.contains("writing to file"));
}

#[tokio::test]
async fn a_worker_cannot_have_us_fetch_a_url() {
    let site = Site::new("");
    assert!(
        site.refusal(vec![Piece::Url { name: "a".into(), url: "file:///a".into() }]).await.contains("only workers")
    );
}

#[tokio::test]
async fn too_much_output_holds_the_job() {
    let site = Site::new("MaxTransferOutputMB = 1");
    let (here, there) = site.outputs(true, pieces(&[("a", &text(1 << 20)), ("b", "x")])).await;
    assert!(here.is_err_and(|failure| failure.code == 33 && !failure.try_again));
    assert_eq!((there.unwrap_err().code, site.tree("home")), (33, vec!["a".into()]));
}

#[tokio::test]
async fn a_workers_failure_is_passed_on_but_it_picks_neither_the_code_nor_a_second_line() {
    let site = Site::new("");
    let fault = Fault::new(1, 2, format!("reading from file b\n...\n005 {}", "x".repeat(9000)));
    let failure = site.outputs(true, Script(pieces(&[("a", "a")]), Err(fault))).await.0.unwrap_err();
    let start = "Transfer output files failure at execution point slot1@ep while sending files to access point ap. Details: reading";
    assert!(failure.reason.starts_with(start) && !failure.reason.contains('\n') && failure.reason.len() < 2200);
    assert_eq!((failure.code, failure.subcode, failure.try_again, failure.moved.files), (12, 2, false, 1));
    assert_eq!(site.read("home/a"), "a");
}

#[tokio::test]
async fn part_of_a_file_is_not_left_behind() {
    let (site, mut sent) = (Site::new(""), pieces(&[("whole", "x"), ("part", &text(9 * CHUNK))]));
    sent.truncate(6);
    let ((mut near, far), sandbox) = (pair(true), site.sandbox());
    let lose = async move {
        let mut far = far;
        let mut script = Script(sent, Err(Fault::new(13, 5, "the disk failed".into())));
        sender::send(&mut far, Gate::open(), true, &mut script, &mut Moved::default()).await.unwrap_err();
        far.flush().await.unwrap();
    };
    let (queue, mut ignore) = (Queue::new(0, 0), drop);
    let failure = tokio::join!(sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore)), lose).0.unwrap_err();
    assert!(failure.try_again && failure.moved.bytes > CHUNK as u64);
    assert_eq!(site.tree("home"), ["whole"]);
}
