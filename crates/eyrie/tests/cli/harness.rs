//! A running `eyrie up`, and the ways to reach it.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use eyrie_classad::{Ad, Secrets};
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, NetworkSettings, collectors};
use eyrie_wire::{Address, Command as Wire};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

const MANAGER: &str = "DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR\n";

pub(crate) struct TestPool {
    pub(crate) folder: TempDir,
    pub(crate) process: Child,
    log: Lines<BufReader<ChildStderr>>,
    pub(crate) runtime: tokio::runtime::Runtime,
    pub(crate) client: DaemonClient,
    pub(crate) address: Address,
    /// `HOST:PORT`
    pub(crate) dashboard: String,
}

pub(crate) fn eyrie(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    command.env_clear().env("CONDOR_CONFIG", folder.join("condor_config")).env("HOME", folder).args(arguments);
    command
}

/// The standard error of a command that must have failed.
pub(crate) fn error_text(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

pub(crate) fn slot(name: &str) -> Ad {
    Ad::builder().set("MyType", "Machine").set("Name", name).set("State", "Unclaimed").set("Cpus", 4).build()
}

impl TestPool {
    /// Starts a pool with neither a schedd nor a startd. `local` is the text of its `local.conf`.
    pub(crate) fn manager_only(local: &str) -> Self {
        Self::with_every_role(&format!("{MANAGER}{local}"))
    }

    pub(crate) fn with_every_role(local: &str) -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("local.conf"), local).unwrap();
        let mut up = eyrie(folder.path(), &["up", "--port", "0", "--dir", folder.path().to_str().unwrap()]);
        let mut process = up.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut printed = BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let dashboard = printed.find_map(|line| Some(line.split_once("http://")?.1.trim_end_matches('/').to_string()));
        assert!(printed.any(|line| line.contains("export CONDOR_CONFIG=")), "it did not come up");
        let config = Config::load(&ConfigSource::file(folder.path().join("condor_config")), "TOOL", None).unwrap();
        Self {
            log: BufReader::new(process.stderr.take().unwrap()).lines(),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            client: DaemonClient::new(
                eyrie_security::SecuritySettings::read(&config).unwrap(),
                NetworkSettings::read(&config).unwrap(),
            ),
            address: collectors(&config, "COLLECTOR_HOST").unwrap().remove(0),
            dashboard: dashboard.unwrap(),
            folder,
            process,
        }
    }

    /// Sends a slot ad, and says whether the collector took it.
    pub(crate) fn advertise(&self, ad: &Ad) -> bool {
        self.runtime.block_on(async {
            let mut stream = self.client.dial(&self.address, Wire::UPDATE_STARTD_AD_WITH_ACK, None).await.unwrap();
            stream.send(stream.message().ad_with_secrets(ad, &Secrets::of("ClaimId", "hush"))).await.unwrap();
            stream.receive().await.is_ok()
        })
    }

    pub(crate) fn query(&self, command: Wire, lines: &[&str]) -> Vec<(Ad, Secrets)> {
        let query = Ad::from_lines(lines, &[]).unwrap().0;
        let pool = [self.address.clone()];
        self.runtime.block_on(self.client.query(&pool, command, &query)).unwrap()
    }

    pub(crate) fn status(&self, arguments: &[&str]) -> String {
        self.run(&[&["status"], arguments].concat())
    }

    pub(crate) fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat())).unwrap()
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> String {
        let output = eyrie(self.folder.path(), arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id() as i32), signal).unwrap();
    }

    /// The next line of the log that has this text.
    pub(crate) fn logged(&mut self, text: &str) -> String {
        self.log.by_ref().map(Result::unwrap).find(|line| line.contains(text)).unwrap()
    }

    pub(crate) fn reconfigure(&mut self, local: &str) -> String {
        std::fs::write(self.folder.path().join("local.conf"), format!("{MANAGER}{local}")).unwrap();
        self.signal(Signal::SIGHUP);
        self.logged("in force")
    }
}

impl Drop for TestPool {
    fn drop(&mut self) {
        // A test may have stopped it already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Polls for a minute at most.
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..600 {
        if condition() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    panic!("it never came true");
}
