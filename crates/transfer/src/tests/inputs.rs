use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;

#[tokio::test]
async fn files_of_every_awkward_size_arrive_whole_with_and_without_aes() {
    let sizes = [0, 1, CHUNK_SIZE - 1, CHUNK_SIZE, CHUNK_SIZE + 1, 3 * CHUNK_SIZE + 17];
    let mut job = TestJob::new("TransferInput = \"data/\"");
    sizes.iter().for_each(|size| job.write(&format!("home/data/{size}"), text(*size)));
    for sealed in [true, false] {
        job.sealed = sealed;
        let (sent, got) = job.inputs().await;
        let moved = sent.unwrap();
        assert_eq!((moved.files, moved.bytes), (6, sizes.iter().sum::<usize>() as u64));
        assert!(sizes.iter().all(|size| got.item(&size.to_string()).1 == text(*size).as_bytes()));
    }
}

#[tokio::test]
async fn the_ad_names_what_is_sent_and_urls_come_last() {
    let job = TestJob::new(
        r#"Cmd = "ROOT/bin/run.sh"
        In = "stdin"
        x509userproxy = "ROOT/proxy"
        TransferPlugins = "foo,bar = tools/plugin"
        TransferQueueInputList = { TransferQueue_SLOW }
        TransferQueue_SLOW = "osdf:///slow/c"
        TransferInput = "https://example.org/a?token=x/y, whole ,contents/,link""#,
    );
    for name in ["bin/run.sh", "proxy", "home/stdin", "home/tools/plugin", "home/whole/sub/x", "home/contents/y"] {
        job.write(name, name);
    }
    job.link("home/link", "proxy");
    rustix::fs::mkfifoat(rustix::fs::CWD, job.path("home/contents/pipe"), rustix::fs::Mode::RWXU).unwrap();
    set_mode(&job.path("bin/run.sh"), 0o4751);

    let (sent, got) = job.inputs().await;
    let names = ["link", "plugin", "proxy", "run.sh", "stdin", "whole", "whole/sub", "whole/sub/x", "y", "a", "c"];
    assert_eq!(got.names(), names);
    assert_eq!(got.item("run.sh"), (0o751, &b"bin/run.sh"[..]));
    assert_eq!(got.item("link").1, b"proxy");
    assert_eq!(got.item("a").1, b"https://example.org/a?token=x/y");
    assert_eq!(sent.unwrap().urls, 2);
}

#[tokio::test]
async fn relative_paths_are_kept_on_request_but_not_the_executables() {
    let job =
        TestJob::new("PreserveRelativePaths = true\nCmd = \"a/run\"\nTransferInput = \"./a/b/c, d/e/, ROOT/far/f\"");
    ["home/a/run", "home/a/b/c", "home/a/b/other", "home/d/e/g", "far/f"].iter().for_each(|name| job.write(name, ""));
    assert_eq!(job.inputs().await.1.names(), ["a", "a/b", "a/b/c", "d", "d/e", "d/e/g", "f", "run"]);
}

#[tokio::test]
async fn a_name_need_not_be_text() {
    let job = TestJob::new("TransferInput = \"./\"");
    let name = OsStr::from_bytes(b"caf\xe9");
    fs::write(job.path("home").join(name), "x").unwrap();
    assert_eq!(job.inputs().await.1.items[0].0, name);

    let mut job = job;
    let text = eyrie_classad::text_from_os(name);
    job.job = job.job.edit().set("TransferInput", &*text).set("TransferOutput", &*text).build();
    let run = job.start("scratch").await;
    fs::write(job.path("scratch").join(name), "changed").unwrap();
    run.finish(OutputOccasion::Exit).await.unwrap();
    assert_eq!(fs::read(job.path("home").join(name)).unwrap(), b"changed");
}

#[tokio::test]
async fn a_link_to_a_folder_is_followed_unless_it_leads_in_a_circle() {
    let job = TestJob::new("TransferInput = \"data\"");
    ["disk/a", "shared/b"].iter().for_each(|name| job.write(name, ""));
    let links = [("home/data", "disk"), ("disk/more", "shared"), ("disk/dead", "gone"), ("shared/back", "disk")];
    links.iter().for_each(|(link, target)| job.link(link, target));
    let (sent, got) = job.inputs().await;
    assert_eq!(got.names(), ["data", "data/a", "data/more", "data/more/b"]);
    assert!(sent.unwrap().notes[0].contains("data/more/back"));
}

#[tokio::test]
async fn a_missing_input_holds_the_job_and_the_worker_hears_why() {
    let job = TestJob::new("Cmd = \"/bin/true\"\nTransferExecutable = false\nTransferInput = \"gone\"");
    let (sent, got) = job.inputs().await;
    let failure = sent.unwrap_err();
    let heard = got.fault.unwrap();
    let details = format!("reading from file {}: (errno 2) No such file or directory", job.path("home/gone").display());
    let place = "access point ap while sending files to execution point slot1@ep";
    assert_eq!(failure.reason, format!("Transfer input files failure at {place}. Details: {details}"));
    assert_eq!((failure.code.0, failure.subcode, failure.try_again), (13, 2, false));
    assert_eq!((heard.code.0, heard.subcode, heard.try_again, heard.detail), (13, 2, false, details));
}

#[tokio::test]
async fn what_cannot_be_sent_holds_the_job() {
    let cases = [
        ("TransferInput = \"link\"", true, 13, "No such file"),
        ("TransferInput = \"/proc/self/status\"", true, 13, "Permission denied"),
        ("TransferInput = \"/proc/self/fd/\"", true, 13, "Permission denied"),
        ("TransferInput = \"deep\"", true, 13, "more than 64 parts"),
        ("TransferInput = \"../home/big\"\nPreserveRelativePaths = true", true, 13, "has `..` in it"),
        ("TransferInput = \"big\"\nMaxTransferInputMB = 1", true, 32, "max=1 MB"),
        ("TransferInput = \"https://example.org/a\"", false, 13, "use AES"),
        ("EncryptInputFiles = \"*\"", false, 13, "use AES"),
        ("EncryptOutputFiles = \"*\"", false, 13, "use AES"),
        ("Iwd = \"home\"", true, 13, "not an absolute path"),
    ];
    for (lines, sealed, code, words) in cases {
        let job = TestJob { sealed, ..TestJob::new(lines) };
        job.write("home/big", vec![0; (1 << 20) + 1]);
        job.write(&format!("home/deep/{}x", "d/".repeat(64)), "");
        job.link("home/link", "gone");
        let (sent, got) = job.inputs().await;
        let failure = sent.unwrap_err();
        assert!(failure.code.0 == code && !failure.try_again && failure.reason.contains(words), "{lines}: {failure:?}");
        assert!(got.items.is_empty() && got.fault.is_some());
    }
}

#[tokio::test]
async fn a_worker_that_goes_away_is_worth_another_try() {
    let job = TestJob::new("Cmd = \"run\"");
    job.write("home/run", "");
    let (mut near, _) = pair(true);
    let failure = job.sandbox().send_inputs(&mut near, terms(&TransferQueue::new(0, 0), &mut drop)).await.unwrap_err();
    assert!(failure.try_again, "{failure}");
}

#[tokio::test]
async fn a_file_that_shrinks_on_the_way_is_not_passed_off_as_whole() {
    let job = TestJob::new("Cmd = \"run\"");
    job.write("home/run", text(2 * CHUNK_SIZE));
    let (mut near, far) = pair(true);
    let sandbox = job.sandbox();
    let path = job.path("home/run");
    let mut shrink = move |_| fs::write(&path, "short").unwrap();
    let send = async move { sandbox.send_inputs(&mut near, terms(&TransferQueue::new(0, 0), &mut shrink)).await };
    let (sent, got) = tokio::join!(send, collect(far));
    assert!(sent.is_err_and(|failure| failure.try_again && failure.reason.contains("shrank")));
    assert!(got.fault.is_some());
}

#[tokio::test]
async fn without_the_owners_rights_nothing_is_read() {
    struct Denied;
    impl OwnerRights for Denied {
        fn act(&self, _: &mut dyn FnMut()) -> std::io::Result<()> {
            Err(rustix::io::Errno::PERM.into())
        }
    }
    let job = TestJob::new("Cmd = \"run\"");
    job.write("home/run", "");
    let (mut near, far) = pair(true);
    let queue = TransferQueue::new(0, 0);
    let sandbox = SubmitSandbox::new(&job.job, job.path("spool"), Arc::new(Denied));
    let mut ignore = drop;
    let (sent, got) = tokio::join!(sandbox.send_inputs(&mut near, terms(&queue, &mut ignore)), collect(far));
    assert!(sent.unwrap_err().reason.contains("taking the rights of the job's owner"));
    assert!(got.items.is_empty());
}

#[tokio::test]
async fn a_small_job_changes_thread_once_each_way_and_runs_in_a_task() {
    let job = TestJob::new("Cmd = \"run\"\nOut = \"out\"\nErr = \"err\"");
    job.write("home/run", "#!/bin/sh\n");
    let (mut near, mut far) = pair(true);
    let sandbox = job.sandbox();
    let schedd = tokio::spawn(async move {
        let queue = TransferQueue::new(1, 1);
        let mut told = Vec::new();
        sandbox.send_inputs(&mut near, terms(&queue, &mut |step| told.push(step))).await.unwrap();
        sandbox.receive_outputs(&mut near, terms(&queue, &mut |step| told.push(step))).await.unwrap();
        (told, near.timeout())
    });
    let worker = tokio::spawn(async move {
        assert_eq!(simulated_worker::discard_inputs(&mut far).await.unwrap().bytes, 10);
        simulated_worker::send_outputs(&mut far, &[("_condor_stdout", b"hello"), ("_condor_stderr", b"")])
            .await
            .unwrap();
    });
    worker.await.unwrap();
    assert_eq!(schedd.await.unwrap(), (vec![TransferProgress::Started; 2], STREAM_TIMEOUT));
    assert_eq!((job.read("home/out"), job.read("home/err")), ("hello".into(), "".into()));
    assert_eq!(job.rights.0.load(Ordering::Relaxed), 2);
}
