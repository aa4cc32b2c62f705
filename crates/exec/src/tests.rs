//! Real programs under real supervisors. What needs namespaces or Landlock is tried only where the machine has them.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_classad::text_from_bytes;
use eyrie_os_user::OsUser;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::usage::number_after;
use crate::*;

fn shell(script: &str) -> LaunchSpec {
    let arguments = vec!["-c".into(), script.into()];
    LaunchSpec { arguments, ..LaunchSpec::new("/bin/sh".into(), Arc::new(OsUser::own()), "/".into()) }
}

async fn output_of(launcher: &Launcher, launch: LaunchSpec) -> String {
    let (mut process, mut pipe) = launcher.launch_with_output(launch).await.unwrap();
    let mut output = String::new();
    tokio::join!(pipe.read_to_string(&mut output), process.wait()).0.unwrap();
    output
}

/// Starts a script that prints a line of pids, once it is ready.
async fn start(launch: LaunchSpec) -> (JobProcess, Vec<Pid>) {
    let (process, pipe) = Launcher::start().unwrap().launch_with_output(launch).await.unwrap();
    let line = BufReader::new(pipe).lines().next_line().await.unwrap().unwrap();
    (process, line.split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect())
}

fn exists(pid: Pid) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

#[tokio::test]
async fn a_small_supervisor_kills_what_the_program_leaves_and_records_the_exit() {
    let folder = TempDir::new().unwrap();
    let record = folder.path().join("exit");
    let script = "trap 'exit 7' USR1; setsid sleep 600 >/dev/null & echo $PPID $!; wait";
    let (mut process, pids) = start(LaunchSpec { exit_file: Some(record.clone()), ..shell(script) }).await;
    process.signal(Signal::USR1);
    assert_eq!(process.wait().await.status.code(), Some(7));
    assert!(!exists(pids[1]) && process.outside_signal().is_none());
    assert!(fs::read_to_string(record).unwrap().starts_with("exit 1 1792 "));
    let status = fs::read_to_string(format!("/proc/{}/status", pids[0])).unwrap();
    assert!(number_after(&status, "RssAnon:").unwrap() + number_after(&status, "RssShmem:").unwrap() < 200, "{status}");
}

#[tokio::test]
async fn a_job_dies_with_its_daemons_handle_or_with_its_supervisor() {
    let script = "setsid sleep 600 >/dev/null & echo $PPID $! $$; wait";
    let (process, pids) = start(shell(script)).await;
    drop(process);
    let deadline = Instant::now() + Duration::from_secs(300);
    while pids.iter().copied().any(exists) {
        assert!(Instant::now() < deadline, "{pids:?} are not all gone");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let (mut process, pids) = start(shell(script)).await;
    kill_process(pids[0], Signal::KILL).unwrap();
    process.wait().await;
    assert!(!pids.iter().copied().any(exists) && process.outside_signal() == Some(Signal::KILL));
}

#[tokio::test]
async fn a_signal_for_the_supervisor_is_heard_even_after_the_program_has_trapped_its_own() {
    let (mut process, pids) = start(shell("trap 'exit 0' HUP; echo $PPID $$; while :; do sleep 0.01; done")).await;
    kill_process(pids[1], Signal::HUP).unwrap();
    let ended = process.wait().await;
    assert!(ended.status.success() && ended.usage.traps_stop_signals && process.outside_signal().is_none());
    kill_process(pids[0], Signal::HUP).unwrap();
    assert_eq!(process.outside_signal_within(Duration::from_secs(600)).await, Some(Signal::HUP));

    let mut process = Launcher::start().unwrap().launch(shell("kill 0")).await.unwrap();
    assert_eq!((process.wait().await.status.signal(), process.outside_signal()), (Some(15), None));
}

#[tokio::test]
async fn a_program_gets_its_bytes_and_limits_and_nothing_of_the_daemons() {
    let inherited = rustix::io::dup(std::io::stderr()).unwrap();
    let mut launch = shell(
        "printf %s \"$0$X\" | od -An -tx1; ulimit -s; ulimit -c; umask; ls /proc/$$/fd; exec grep '^Sig[BI]' /proc/self/status",
    );
    launch.arguments.push(text_from_bytes(b"\xe9").into());
    launch.environment.insert("X".into(), text_from_bytes(b"\xff").into());
    launch.limits = Some(ResourceLimits { stack: Some(1 << 20), core: Some(0), address_space: None });
    let output = output_of(&Launcher::start().unwrap(), launch).await;
    let none = "0000000000000000";
    let expected = ["e9", "ff", "1024", "0", "0022", "0", "1", "2", "SigBlk:", none, "SigIgn:", none];
    assert_eq!(Vec::from_iter(output.split_whitespace()), expected);
    drop(inherited);
}

#[tokio::test]
async fn a_failure_names_its_step() {
    let launcher = Launcher::start().unwrap();
    let input = |path: &str| LaunchSpec { streams: [Some(path.into()), None, None], ..shell("") };
    for (launch, step) in [
        (LaunchSpec { program: "/absent".into(), ..shell("") }, LaunchStep::Execute),
        (LaunchSpec { working_folder: "/absent".into(), ..shell("") }, LaunchStep::EnterFolder),
        (input("/absent"), LaunchStep::OpenInput),
        (input("/proc/self/environ"), LaunchStep::OpenInput),
        (shell("\0"), LaunchStep::Execute),
    ] {
        let error = launcher.launch(launch).await.err().unwrap();
        assert!(error.step == step && !error.is_machines_fault(), "{error}");
    }
}

/// A folder of files that each hold their own name, and a view of it whose scratch folder is `shared/execute/mine`.
fn machine() -> (TempDir, FilesystemView) {
    let top = TempDir::new().unwrap();
    for name in [
        "private",
        "shared/data",
        "shared/my token",
        "shared/home/key",
        "shared/execute/other/result",
        "tmp/own/in",
        "tmp/x",
    ] {
        fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
        fs::write(top.path().join(name), format!("{name}\n")).unwrap();
    }
    let path = |name| top.path().canonicalize().unwrap().join(name);
    let view = FilesystemView {
        hidden: vec![path("shared/my token")],
        scratch: path("shared/execute/mine"),
        private: vec![path("tmp")],
        ..FilesystemView::default()
    };
    for folder in view.backing_folders() {
        fs::create_dir_all(folder).unwrap();
    }
    (top, view)
}

#[tokio::test]
async fn a_private_folder_shows_only_what_is_kept_and_streams_still_reach_the_real_one() {
    let launcher = Launcher::start().unwrap();
    let (top, mut view) = machine();
    view.kept = Some(view.private[0].join("own"));
    let launch = LaunchSpec {
        working_folder: top.path().into(),
        streams: [None, Some(view.private[0].join("out")), None],
        view: Some(view),
        ..shell("cat tmp/x tmp/own/../x tmp/own/in 'shared/my token'")
    };
    launcher.launch(launch).await.unwrap().wait().await;
    let expected = if launcher.abilities().mounts.is_ok() {
        "tmp/own/in\n"
    } else {
        "tmp/x\ntmp/x\ntmp/own/in\nshared/my token\n"
    };
    assert_eq!(fs::read_to_string(top.path().join("tmp/out")).unwrap(), expected);
}

#[tokio::test]
async fn an_isolated_job_reads_only_what_is_shared_and_writes_only_its_own() {
    for launcher in [Launcher::start().unwrap(), Launcher::start().unwrap().without_namespaces()] {
        let (_top, mut view) = machine();
        let top = view.private[0].parent().unwrap().to_owned();
        let mut isolation = Isolation::with_system_folders();
        isolation.readable.extend([top.join("shared"), top.join("tmp/own/in")]);
        isolation.withheld.push(top.join("shared/home"));
        view.isolation = Some(isolation);
        let mut launch = shell(
            "mkdir a; echo mine >f; mv f a/; cat a/f; echo changed >>$0/shared/data; \
             cat $0/private $0/shared/data \"$0/shared/my token\" $0/shared/home/key ../other/result $0/tmp/x $0/tmp/own/in",
        );
        launch.arguments.push(top.display().to_string());
        launch.working_folder = view.scratch.clone();
        launch.view = Some(view);
        match launcher.abilities().isolation_method() {
            Some(method) => {
                assert_eq!(output_of(&launcher, launch).await, "mine\nshared/data\ntmp/own/in\n", "{method:?}")
            }
            None => assert!(launcher.launch(launch).await.is_err_and(|error| error.step == LaunchStep::Confine)),
        }
    }
}
