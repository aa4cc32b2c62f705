//! Real jobs through `eyrie up`, with no HTCondor, as whoever runs the tests.

use std::fs;
use std::process::{Command, Output, Stdio};

use eyrie_classad::Expr;
use eyrie_client::{EditError, JobQuery, PoolClient};
use eyrie_config::{Config, ConfigSource};
use eyrie_job::{JobId, attr};

use crate::harness::{TestPool, error_text, eyrie, wait_until};

fn run(pool: &TestPool, flags: &[&str], script: &str) -> Output {
    let mut submit = eyrie(pool.folder.path(), &[&["submit", "--wait"], flags, &["--", "sh", "-c", script]].concat());
    submit.env("PATH", "/usr/bin:/bin").current_dir(pool.folder.path()).output().unwrap()
}

#[test]
fn a_job_runs_and_its_output_and_its_failure_come_back() {
    let pool = TestPool::with_every_role("");
    fs::write(pool.folder.path().join("name"), "world").unwrap();
    let done =
        run(&pool, &["--count", "2", "--transfer", "name"], r#"test "$(id -u)" != 0 && echo "$(cat name) $(Process)""#);
    assert_eq!((done.status.code(), &*String::from_utf8_lossy(&done.stdout)), (Some(0), "world 0\nworld 1\n"));

    let failed = run(&pool, &[], "echo oops >&2; exit 7");
    let said = String::from_utf8(failed.stderr).unwrap();
    assert!(failed.status.code() == Some(3) && said.contains("oops\n2.0 failed: exit code 7"), "{said}");
}

/// Runs `script` in a new folder of the pool's, where `e` stands for `eyrie submit --wait`. Gives its output and its errors.
fn shell(pool: &TestPool, folder: &str, script: &str) -> (String, String) {
    let folder = pool.folder.path().join(folder);
    fs::create_dir(&folder).unwrap();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("e() {{ \"$EYRIE\" submit --wait \"$@\"; }}\n{script}")]).current_dir(folder);
    shell.env_clear().env("PATH", "/usr/bin:/bin").env("EYRIE", env!("CARGO_BIN_EXE_eyrie"));
    shell.env("HOME", pool.folder.path()).env("CONDOR_CONFIG", pool.folder.path().join("condor_config"));
    // An inherited pipe that stays open and idle, as under many test runners.
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _idle = shell.stdin.take();
    let done = shell.wait_with_output().unwrap();
    (String::from_utf8_lossy(&done.stdout).into(), String::from_utf8_lossy(&done.stderr).into())
}

#[test]
fn a_command_gives_what_the_shell_would_on_a_worker_that_cannot_see_its_files() {
    let pool = TestPool::with_every_role("STARTD.FILESYSTEM_DOMAIN = elsewhere.invalid");
    let cases = [
        (r"mkdir in; echo A >in/a; echo B >../b; echo C >c; e -- cat in/a ../b $PWD/c", "A\nB\nC\n", ""),
        (r"printf '#!/bin/sh\ncat ${1#*=}' >run; chmod +x run; echo A >a,b; e -- ./run --in=a,b", "A\n", ""),
        ("mkdir old; e -- sh -c 'mkdir -p new/d\necho A >new/d/a; echo B >old/b'; cat new/d/a old/b", "A\nB\n", ""),
        (r"echo 1 >all; e -- sh -c 'echo 2 >>all'; cat all", "1\n2\n", ""),
        (r"echo 1 >all; e -- sh -c 'n=al; echo 2 >>${n}l'; cat all all.job.*", "1\n2\n", "all was not replaced"),
        (r"for n in 0 1; do echo $n >in$n; done; e --count 2 -- cat 'in$(Process)'", "0\n1\n", ""),
        (
            r#"export A="it's" MY_TOKEN=x B_TOKEN=y; e --env B_TOKEN -- sh -c 'echo $A$MY_TOKEN$B_TOKEN'"#,
            "it'sy\n",
            "MY_TOKEN",
        ),
        (
            r"export A=needle; e -- sh -c 'grep -c ne[e]dle $_CONDOR_JOB_AD; echo $A $PATH'",
            "0\nneedle /usr/bin:/bin\n",
            "",
        ),
        (r"seq 3 >n; e -- wc -l <n; seq 4 | e -- wc -l; seq 20000 | e -- wc -l", "3\n4\n20000\n", ""),
        (r"seq 2 | while read n; do e -- echo $n; done", "1\n2\n", ""),
        (r"echo A >~/at-home; e -- sh -c 'cat ~/at-home >${HOME}/from-job'; cat ~/from-job", "A\n", ""),
        (r"e -- cat; echo $?", "3\n", "a pipe with nothing in it"),
        (r#"n=$(printf 'caf\351'); echo A >$n; e -- cp $n $n.2; cat $n.2"#, "A\n", ""),
    ];
    std::thread::scope(|threads| {
        for (number, (script, output, errors)) in cases.into_iter().enumerate() {
            let pool = &pool;
            threads.spawn(move || {
                let done = shell(pool, &format!("case{number}"), script);
                assert!(done.0 == output && done.1.contains(errors), "{script}\n{}{}", done.0, done.1);
            });
        }
    });
    let is_script = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(".eyrie-");
    let folders = (0..cases.len()).map(|number| pool.folder.path().join(format!("case{number}")));
    wait_until(|| !folders.clone().flat_map(|folder| fs::read_dir(folder).unwrap().flatten()).any(is_script));
}

#[test]
fn the_streams_of_a_command_that_is_held_or_removed_come_back() {
    let pool = TestPool::with_every_role("STARTD.FILESYSTEM_DOMAIN = elsewhere.invalid");
    for action in ["hold", "rm"] {
        let script = format!(
            r#"id=$("$EYRIE" submit --terse -- sh -c 'echo so far; touch half; exec sleep 6000.'$$)
            for try in $(seq 600); do grep -aqs "^sleep.6000.$$" /proc/[0-9]*/cmdline && break; sleep 0.1; done
            "$EYRIE" {action} $id >/dev/null; "$EYRIE" wait $id >/dev/null; cat job.*.out; ls | grep half"#
        );
        assert_eq!(shell(&pool, action, &script).0, "so far\n", "{action}");
    }
}

#[test]
fn a_glidein_joins_runs_a_job_and_leaves_when_it_is_idle() {
    let pool = TestPool::with_every_role("DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD");
    let place = format!("127.0.0.1:{}", pool.address.port());
    let token = pool.folder.path().join("glidein.token");
    let join = |token: &str| {
        eyrie(
            pool.folder.path(),
            &["glidein", "--pool", &place, "--token", token, "--site", "annex", "--idle-exit", "10"],
        )
    };
    assert!(error_text(join("/dev/null").output().unwrap()).contains("holds no token"));

    let mut glidein = join("-").stdin(fs::File::open(token).unwrap()).stderr(Stdio::null()).spawn().unwrap();
    let done = run(&pool, &["--memory", "64"], "grep GLIDEIN_Site $_CONDOR_MACHINE_AD");
    assert_eq!(String::from_utf8_lossy(&done.stdout), "GLIDEIN_Site = \"annex\"\n");
    assert!(glidein.wait().unwrap().success());
    wait_until(|| !pool.status(&[]).contains("glidein_"));
}

#[test]
fn the_client_edits_a_job_and_is_refused_for_one_that_does_not_exist() {
    let pool = TestPool::with_every_role("");
    let mut submit = eyrie(pool.folder.path(), &["submit", "--hold", "--", "/bin/sh"]);
    assert!(submit.current_dir(pool.folder.path()).output().unwrap().status.success());
    let config = Config::load(&ConfigSource::file(pool.folder.path().join("condor_config")), "TOOL", None).unwrap();
    pool.runtime.block_on(async {
        let schedd = PoolClient::new(config, None).unwrap().find_schedd(None).await.unwrap();
        let seven = Expr::parse("7").unwrap();
        schedd.edit(JobId { cluster: 1, proc: 0 }, attr::JOB_PRIO, &seven).await.unwrap();
        let refused = schedd.edit(JobId { cluster: 2, proc: 0 }, attr::JOB_PRIO, &seven).await;
        assert!(matches!(refused, Err(EditError::Refused(_))), "{refused:?}");

        let query = JobQuery { constraint: &Expr::parse("true").unwrap(), projection: &[attr::JOB_PRIO], limit: None };
        let mut priorities = Vec::new();
        schedd.queue(query, |job| priorities.push(job.int(attr::JOB_PRIO))).await.unwrap();
        assert_eq!(priorities, [Some(7)]);
    });
}
