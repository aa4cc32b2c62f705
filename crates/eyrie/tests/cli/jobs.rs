//! The job commands, against a scripted schedd. `tests/pools/test_job_commands.py` has a real one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_job::QueueCall;
use eyrie_wire::{Stream, WireError};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::harness::{error_text, eyrie};

struct ScriptedSchedd {
    folder: TempDir,
    _runtime: Runtime,
}

/// What the schedd does with one connection.
enum ScriptedReply {
    List(Vec<Ad>),
    HangUp,
    /// It takes one job, and hangs up at the commit.
    HangUpAtCommit,
}

impl ScriptedSchedd {
    fn start(replies: Vec<ScriptedReply>) -> Self {
        let folder = TempDir::new().unwrap();
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let file = folder.path().join("address");
        fs::write(&file, format!("<{}>\n", listener.local_addr().unwrap())).unwrap();
        let config = format!(
            "SCHEDD_ADDRESS_FILE = {}\nLOCAL_DIR = {}\nNETWORK_INTERFACE = 127.0.0.1\nSEC_DEFAULT_NEGOTIATION = NEVER",
            file.display(),
            folder.path().display()
        );
        fs::write(folder.path().join("condor_config"), config).unwrap();
        runtime.spawn(async move {
            for reply in replies {
                let stream = Stream::new(listener.accept().await.unwrap().0, Duration::from_secs(60));
                reply.give(stream).await.unwrap();
            }
        });
        Self { folder, _runtime: runtime }
    }

    fn eyrie(&self, arguments: &[&str]) -> Command {
        eyrie(self.folder.path(), arguments)
    }
}

impl ScriptedReply {
    async fn give(self, mut stream: Stream) -> Result<(), WireError> {
        stream.receive().await?;
        match self {
            Self::List(jobs) => {
                for ad in jobs.iter().chain([&Ad::builder().set("Owner", 0).build()]) {
                    stream.send(stream.message().ad(ad)).await?;
                }
            }
            Self::HangUp => {}
            Self::HangUpAtCommit => {
                stream.send_all(&mut [12, 0].map(|number| std::mem::take(stream.message().int(number)))).await?;
                while stream.receive().await?.int()? != QueueCall::CommitTransactionNoFlags.number() {}
            }
        }
        Ok(())
    }
}

/// A job of cluster 12, which began with four.
fn job(process: i64, status: i64, more: &[&str]) -> Ad {
    let mut job = Ad::from_lines(more, &[]).unwrap().0.edit();
    job.set("ClusterId", 12).set("ProcId", process).set("JobStatus", status).set("TotalSubmitProcs", 4);
    job.set("Owner", "alice").set("Cmd", "/bin/sim").build()
}

#[test]
fn a_watch_shows_progress_through_a_restart_to_the_end() {
    let schedd = ScriptedSchedd::start(vec![
        ScriptedReply::List(vec![job(2, 2, &[]), job(3, 1, &[])]),
        ScriptedReply::HangUp,
        ScriptedReply::List(vec![]),
    ]);
    let mut watch = schedd.eyrie(&["q", "--all", "--watch=1"]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.filter(|line| line.starts_with("12 ") || line.starts_with("error")).take(3).collect();
    watch.kill().and_then(|()| watch.wait()).unwrap();
    assert!(lines[0].ends_with("[##########>>>>>.....] 50%"), "{lines:?}");
    assert!(lines[1].starts_with("error: cannot read the queue of this host"), "{lines:?}");
    assert!(lines[2].ends_with("[####################] 100%"), "{lines:?}");
}

#[test]
fn a_job_cannot_steer_a_terminal_or_break_the_table() {
    let odd = ["HoldReason = \"a\x1b[2Jb\"", "QDate = 9223372036854775807", "RemoteWallClockTime = -1e300"];
    let listing = || ScriptedReply::List(vec![job(0, 5, &odd), job(-1, 1, &[]), Ad::default()]);
    let schedd = ScriptedSchedd::start(vec![listing(), listing(), listing(), listing()]);
    for arguments in [&["q"][..], &["q", "--jobs"], &["history"], &["wait", "12.0"]] {
        let printed = String::from_utf8(schedd.eyrie(arguments).output().unwrap().stdout).unwrap();
        assert!(printed.contains("a\\u{1b}[2Jb") && !printed.contains('\x1b'), "{printed}");
    }
}

#[test]
fn a_wait_outlasts_a_restart_and_reads_the_ends_from_the_history() {
    let ends = [
        &["ExitCode = 0"][..],
        &["ExitCode = 2", "JobSuccessExitCode = 2"],
        &["ExitBySignal = true", "ExitSignal = 9"],
        &["ExitCode = 0"],
    ];
    let mut early = Vec::from_iter(ends.iter().zip(0..).map(|(end, process)| job(process, 4, end)));
    // By the time that the last job ends, the others have left the history.
    let late = early.split_off(3);
    let running = ScriptedReply::List(vec![job(3, 2, &[])]);
    let schedd = ScriptedSchedd::start(vec![
        running,
        ScriptedReply::List(early),
        ScriptedReply::HangUp,
        ScriptedReply::List(vec![]),
        ScriptedReply::List(late),
    ]);
    let output = schedd.eyrie(&["wait", "12"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "12.2 failed: signal 9\n4 jobs: 3 completed, 1 failed.\n");
    assert_eq!(output.status.code(), Some(3));
}

#[test]
fn a_wait_does_not_vouch_for_jobs_that_the_history_has_lost() {
    let history = || ScriptedReply::List(vec![job(3, 4, &["ExitCode = 0"])]);
    let schedd = ScriptedSchedd::start(vec![ScriptedReply::List(vec![]), history(), history(), history()]);
    assert!(error_text(schedd.eyrie(&["wait", "12"]).output().unwrap()).contains("lacks 3 jobs of cluster 12"));
}

#[test]
fn a_lost_submission_says_whether_it_may_have_been_stored() {
    let schedd = ScriptedSchedd::start(vec![ScriptedReply::HangUp, ScriptedReply::HangUpAtCommit]);
    let submit =
        || error_text(schedd.eyrie(&["submit", "--", "/bin/sh"]).current_dir(schedd.folder.path()).output().unwrap());
    assert!(submit().contains("no job was submitted"));
    assert!(submit().contains("while it stored cluster 12; look in the queue"));
}

#[test]
fn an_action_needs_to_be_told_its_jobs() {
    let schedd = ScriptedSchedd::start(vec![]);
    for arguments in
        [&["rm"][..], &["hold", "--all", "12"], &["release", "12", "--reason", "a\nb"], &["q", "--pool", "localhost"]]
    {
        assert_eq!(schedd.eyrie(arguments).output().unwrap().status.code(), Some(2), "{arguments:?}");
    }
}
