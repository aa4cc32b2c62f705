//! Eyrie through a link named `condor_master`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, NetworkSettings};
use eyrie_security::SecuritySettings;
use eyrie_wire::{Address, Command as WireCommand};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getgid, getsid, getuid};
use tempfile::TempDir;

/// A folder with the link, and with a config whose collector takes any free port on loopback.
struct PersonalCondor(TempDir);

impl PersonalCondor {
    fn new(knobs: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let config = format!(
            "LOCAL_DIR = {folder}\nETC = {folder}\nLOCAL_CONFIG_FILE =\nLOCAL_CONFIG_DIR =\nCONDOR_IDS = {uid}.{gid}\n\
             NETWORK_INTERFACE = 127.0.0.1\nBIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\n\
             COLLECTOR_HOST = 127.0.0.1:0\nSHARED_PORT_PORT = 0\nDAEMON_LIST = MASTER COLLECTOR\nALLOW_READ = *\n{knobs}\n",
            folder = folder.path().display(),
            uid = getuid(),
            gid = getgid(),
        );
        fs::write(folder.path().join("condor_config"), config).unwrap();
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_eyrie"), folder.path().join("condor_master")).unwrap();
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs the link in the folder, and waits until it has exited and has closed its output.
    fn condor_master(&self, flags: &str) -> Output {
        let mut command = Command::new(self.path("condor_master"));
        command.env_clear().current_dir(&self.0).arg("-c").arg(self.path("condor_config"));
        command.args(flags.split_whitespace()).output().unwrap()
    }

    /// The process id in the file of `-pidfile pid`.
    fn pid(&self) -> Option<Pid> {
        Some(Pid::from_raw(fs::read_to_string(self.path("pid")).ok()?.trim().parse().ok()?))
    }

    fn stop(&self) {
        assert!(self.condor_master(&format!("-k {}", self.path("pid").display())).status.success());
    }

    fn ask<T>(&self, question: impl AsyncFnOnce(DaemonClient) -> T) -> T {
        let config = Config::load(&ConfigSource::file(self.path("condor_config")), "TOOL", None).unwrap();
        let client =
            DaemonClient::new(SecuritySettings::read(&config).unwrap(), NetworkSettings::read(&config).unwrap());
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(question(client))
    }
}

impl Drop for PersonalCondor {
    fn drop(&mut self) {
        // The file is still there only if a test has failed before it stopped the master.
        if let Some(pid) = self.pid() {
            kill(pid, Signal::SIGKILL).unwrap_or_else(|why| eprintln!("the master is left running: {why}"));
        }
    }
}

fn address_in(file: &Path) -> Address {
    Address::parse(fs::read_to_string(file).unwrap().lines().next().unwrap()).unwrap()
}

fn stderr_of(output: &Output) -> &str {
    str::from_utf8(&output.stderr).unwrap()
}

#[test]
fn it_returns_once_it_runs_in_the_background_and_a_second_master_is_refused() {
    let condor = PersonalCondor::new("");
    let started = condor.condor_master("-pidfile pid");
    assert_eq!((started.status.code(), stderr_of(&started)), (Some(0), ""));
    let pid = condor.pid().unwrap();
    assert_eq!(getsid(Some(pid)), Ok(pid));
    assert_eq!(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap(), "condor_master\n");

    let second = condor.condor_master("-pidfile pid");
    assert_eq!(second.status.code(), Some(1));
    assert!(stderr_of(&second).starts_with("error: another master holds "), "{}", stderr_of(&second));
    assert_eq!(condor.pid(), Some(pid));

    condor.stop();
    assert!(!condor.path("pid").exists() && !condor.path("log/.master_address").exists());
    let log = fs::read_to_string(condor.path("log/MasterLog")).unwrap();
    assert!(log.contains(" is starting\n") && log.contains("MASTER has stopped\n"), "{log}");
}

#[test]
fn it_answers_for_its_daemons_and_a_collector_on_port_0_is_found() {
    let condor = PersonalCondor::new("DAEMON_LIST = MASTER COLLECTOR MISSING\nMISSING = /no/such/program");
    assert!(condor.condor_master("-pidfile pid -n mine@here").status.success());
    let master = address_in(&condor.path("log/.master_address"));
    let answer = condor.ask(async |client| {
        let query = ["WaitTimeout = 600", "WantAddrs = true", "ReadyRequirements = MISSING == \"Dead\""];
        let mut stream = client.dial(&master, WireCommand::DC_QUERY_READY, None).await.unwrap();
        stream.send(stream.message().ad(&Ad::from_lines(&query, &[]).unwrap().0)).await.unwrap();
        stream.receive().await.unwrap().ad().unwrap()
    });
    assert_eq!(["MASTER", "COLLECTOR", "MISSING"].map(|name| answer.string(name).unwrap()), ["Alive", "Alive", "Dead"]);
    assert_eq!(answer.boolean("IsReady"), Some(false));
    assert_eq!(answer.int("COLLECTOR_PID"), condor.pid().map(|pid| pid.as_raw().into()));
    assert_eq!(answer.string("MASTER_Addr").unwrap(), master.to_string());

    let collector = [Address::new("127.0.0.1", 0)];
    let query = Ad::builder().set("TargetType", "DaemonMaster").set("Requirements", true).build();
    crate::harness::wait_until(|| {
        let ads =
            condor.ask(async |client| client.query(&collector, WireCommand::QUERY_MASTER_ADS, &query).await.unwrap());
        ads.iter().any(|(ad, _)| ad.string("Name").unwrap() == "mine@here")
    });
    condor.stop();
}

#[test]
fn l_and_a_move_the_masters_own_files_and_a_local_name_picks_its_knobs() {
    let condor = PersonalCondor::new(
        "MINE.DAEMON_LIST = MASTER COLLECTOR ECHO\nMINE.ECHO = /bin/sh\n\
                                      ECHO_ARGS = \"-c 'echo $DAEMON_DEATHTIME >new; /bin/mv new deadline; exit 99'\"",
    );
    assert!(condor.condor_master("-pidfile pid -l elsewhere -a one").status.success());
    assert!(condor.path("elsewhere/.master_address").exists() && condor.path("log/.collector_address").exists());
    condor.stop();
    assert!(condor.path("elsewhere/MasterLog.one").exists() && !condor.path("log/MasterLog").exists());
    assert!(!condor.path("deadline").exists());

    let before = eyrie_host::now();
    assert!(condor.condor_master("-pidfile pid -local-name MINE -r 60").status.success());
    crate::harness::wait_until(|| condor.path("deadline").exists());
    let deadline: i64 = fs::read_to_string(condor.path("deadline")).unwrap().trim().parse().unwrap();
    assert!((before..=eyrie_host::now()).contains(&(deadline - 3600)));
    condor.stop();
    assert!(condor.path("log/MineLog").exists());
}

#[test]
fn d_gives_a_master_folders_of_its_own() {
    let condor = PersonalCondor::new("");
    assert!(condor.condor_master("-pidfile pid -d").status.success());
    let suffix = format!("127.0.0.1-{}", condor.pid().unwrap());
    condor.stop();
    assert!(condor.path(&format!("log.{suffix}/MasterLog")).exists());
    assert!(condor.path(&format!("spool.{suffix}/eyrie.state")).exists());
}

#[test]
fn what_keeps_it_from_starting_is_said_on_the_terminal() {
    let condor = PersonalCondor::new("MASTER_UPDATE_INTERVAL = often");
    fs::write(condor.path("zero"), "0\n").unwrap();
    for (flags, expected) in [
        ("", "MASTER_UPDATE_INTERVAL"),
        ("-t", "MASTER_UPDATE_INTERVAL"),
        ("-http 80", "Eyrie does not take -http"),
        (&format!("-k {}", condor.path("zero").display()), "holds no process id"),
    ] {
        let output = condor.condor_master(flags);
        assert_eq!(output.status.code(), Some(1));
        assert_eq!(
            stderr_of(&output).lines().filter(|line| line.contains(expected)).count(),
            1,
            "{}",
            stderr_of(&output)
        );
    }
    assert!(condor.condor_master("-v").stdout.starts_with(b"$CondorVersion: "));
}
