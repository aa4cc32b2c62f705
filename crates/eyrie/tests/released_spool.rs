//! What a released Eyrie left in `SPOOL` opens whole.
//!
//! `spool-98bb7ce` is a copy of the `SPOOL` of that commit's `eyrie up`, taken while it ran, so it is what a crash leaves. Its
//! user, alice, had submitted a job that was running, two idle ones, a held one and one with `-spool`. She had set bob's
//! priority factor and advertised a slot. The pool listened on a loopback port that nothing uses, and its keys are gone.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, NetworkSettings};
use eyrie_security::SecuritySettings;
use eyrie_wire::Address;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

struct UpgradedPool<'a> {
    folder: &'a Path,
    process: Child,
}

#[test]
fn the_spool_of_98bb7ce_opens_with_all_its_jobs_accounts_and_ads() {
    let folder = tempfile::tempdir().unwrap();
    let spool = folder.path().join("spool");
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/spool-98bb7ce");
    // Eyrie does not trust saved state that others can write to, whatever modes the checkout has.
    let mut copy = Command::new("sh");
    assert!(copy.args(["-c", r#"umask 077 && cp -R "$0" "$1""#]).args([&released, &spool]).status().unwrap().success());
    fs::write(folder.path().join("local.conf"), "DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD").unwrap();

    // The second start reads what the first has migrated and saved.
    for _ in 0..2 {
        let pool = UpgradedPool::start(folder.path());
        // The running job's startd is gone, so the job waits again, and its time so far is counted.
        pool.wait_for_jobs("JobStatus == 1 && NumJobStarts == 1 && RemoteWallClockTime > 0", &["1.0"]);
        pool.wait_for_jobs(r#"Owner == "alice" && Cmd =!= undefined"#, &["1.0", "2.0", "2.1", "3.0", "4.0"]);
        pool.wait_for_jobs("JobStatus == 1 && Seed == ProcId", &["2.0", "2.1"]);
        pool.wait_for_jobs(r#"JobStatus == 5 && HoldReason == "by its owner (by user alice)""#, &["3.0"]);
        pool.wait_for_jobs("JobStatus == 1 && StageInFinish > 0", &["4.0"]);
        assert_eq!(fs::read_to_string(spool.join("4/0/cluster4.proc0.subproc0/data")).unwrap(), "spooled input\n");

        let slots = pool.json(&["status", "--constraint", r#"Name == "slot1@far.example""#]);
        assert_eq!(slots["slots"][0]["Cpus"], 12);

        let priorities = pool.priorities();
        let account = |name: &str, attribute: &str| {
            let number = (1..=3).find(|number| priorities.string(&format!("Name{number}")).unwrap() == name).unwrap();
            priorities.real(&format!("{attribute}{number}")).unwrap()
        };
        assert_eq!(account("bob@eyrie.local", "PriorityFactor").round(), 2500.0);
        assert_eq!(account("alice@eyrie.local", "BeginUsageTime"), 1_798_765_528.0);
        assert!(account("alice@eyrie.local", "WeightedAccumulatedUsage") >= 3.0);
        pool.stop();
    }
}

impl<'a> UpgradedPool<'a> {
    fn start(folder: &'a Path) -> Self {
        let mut up = eyrie(folder);
        let mut process = up
            .args(["up", "--port", "0", "--dir"])
            .arg(folder)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut printed = BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        assert!(printed.any(|line| line.contains("export CONDOR_CONFIG=")), "it did not come up");
        Self { folder, process }
    }

    fn json(&self, arguments: &[&str]) -> Value {
        let output = eyrie(self.folder).args(arguments).arg("--json").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn wait_for_jobs(&self, constraint: &str, expected: &[&str]) {
        let listed = || {
            let queue = self.json(&["q", "--all", "--jobs", "--constraint", constraint]);
            Value::from_iter(queue["jobs"].as_array().unwrap().iter().map(|job| job["id"].clone()))
        };
        wait_for(listed, json!(expected), constraint);
    }

    /// What `condor_userprio` gets from the negotiator.
    fn priorities(&self) -> Ad {
        let config = Config::load(&ConfigSource::file(self.folder.join("condor_config")), "TOOL", None).unwrap();
        let client =
            DaemonClient::new(SecuritySettings::read(&config).unwrap(), NetworkSettings::read(&config).unwrap());
        let collector = config.get("COLLECTOR_HOST").unwrap().unwrap();
        let negotiator = Address::parse(&format!("<{collector}?sock=negotiator>")).unwrap();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let mut stream = client.dial(&negotiator, eyrie_wire::Command::GET_PRIORITY, None).await.unwrap();
            stream.send(&mut stream.message()).await.unwrap();
            stream.receive().await.unwrap().ad().unwrap()
        })
    }

    fn stop(mut self) {
        kill(Pid::from_raw(self.process.id() as i32), Signal::SIGTERM).unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for UpgradedPool<'_> {
    fn drop(&mut self) {
        // It has ended already, unless the test has failed.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn eyrie(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    command.env_clear().env("CONDOR_CONFIG", folder.join("condor_config")).env("HOME", folder);
    command
}

/// Polls for a minute at most.
fn wait_for(probe: impl Fn() -> Value, expected: Value, subject: &str) {
    for _ in 0..600 {
        if probe() == expected {
            return;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(probe(), expected, "{subject}");
}
