//! Real jobs through `eyrie up`, with no HTCondor, as whoever runs the tests.

use std::fs;
use std::process::{Output, Stdio};

use crate::rig::{Pool, errors, eyrie, until};

fn run(pool: &Pool, flags: &[&str], script: &str) -> Output {
    let mut submit = eyrie(pool.folder.path(), &[&["submit", "--wait"], flags, &["--", "sh", "-c", script]].concat());
    submit.env("PATH", "/usr/bin:/bin").current_dir(pool.folder.path()).output().unwrap()
}

#[test]
fn a_job_runs_and_its_output_and_its_failure_come_back() {
    let pool = Pool::whole("");
    fs::write(pool.folder.path().join("name"), "world").unwrap();
    let done =
        run(&pool, &["--count", "2", "--transfer", "name"], r#"test "$(id -u)" != 0 && echo "$(cat name) $(Process)""#);
    assert_eq!((done.status.code(), &*String::from_utf8_lossy(&done.stdout)), (Some(0), "world 0\nworld 1\n"));

    let failed = run(&pool, &[], "echo oops >&2; exit 7");
    let said = String::from_utf8(failed.stderr).unwrap();
    assert!(failed.status.code() == Some(3) && said.contains("oops\n2.0 failed: exit code 7"), "{said}");
}

#[test]
fn a_glidein_joins_runs_a_job_and_leaves_when_it_is_idle() {
    let pool = Pool::whole("DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD");
    let (place, token) = (format!("127.0.0.1:{}", pool.address.port()), pool.folder.path().join("glidein.token"));
    let join = |token: &str| {
        eyrie(
            pool.folder.path(),
            &["glidein", "--pool", &place, "--token", token, "--site", "annex", "--idle-exit", "10"],
        )
    };
    assert!(errors(join("/dev/null").output().unwrap()).contains("holds no token"));

    let mut glidein = join("-").stdin(fs::File::open(token).unwrap()).stderr(Stdio::null()).spawn().unwrap();
    let done = run(&pool, &["--memory", "64"], "grep GLIDEIN_Site .machine.ad");
    assert_eq!(String::from_utf8_lossy(&done.stdout), "GLIDEIN_Site = \"annex\"\n");
    assert!(glidein.wait().unwrap().success());
    until(|| !pool.status(&[]).contains("glidein_"));
}
