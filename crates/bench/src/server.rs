//! One `eyrie serve` or `condor_master`, with all that it starts.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use eyrie_wire::Address;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Gid, Pid, Uid};
use tempfile::TempDir;
use tokio::time::sleep;

use super::meter;
use super::testbed::{Testbed, pool_config};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A server that uses under a twentieth of a core for this long has worked off its backlog.
const IDLE_TIME: Duration = Duration::from_millis(300);

pub(super) enum ManagerProgram<'a> {
    Eyrie,
    Stock { master: &'a Path, children: usize },
}

/// A manager under test. Dropping it kills its processes and removes its folder.
pub(super) struct BenchServer {
    command: Command,
    process: Child,
    pub(super) address: Address,
    /// Where glideins report.
    pub(super) collectors: Vec<Address>,
    folder: TempDir,
}

impl BenchServer {
    /// `knobs` are added to its config.
    pub(super) fn start(testbed: &Testbed, program: &ManagerProgram, knobs: &str) -> anyhow::Result<Self> {
        let folder = TempDir::new_in(testbed.folder.path())?;
        let port = free_port()?;
        let local = folder.path();
        let address = Address::new("127.0.0.1", port);
        for name in ["log", "spool", "execute", "lock"] {
            fs::create_dir(local.join(name))?;
        }
        let mut config =
            pool_config(testbed.folder.path(), testbed.options) + &manager_config(local, port, testbed.descriptors);
        let mut collectors = Vec::new();
        let (path, argument) = match *program {
            ManagerProgram::Eyrie => (std::env::current_exe()?, "serve"),
            ManagerProgram::Stock { master, children } => {
                config += &stock_config(master);
                for child in 1..=children {
                    config += &child_config(child);
                    collectors.push(address.clone().with("sock", format!("collector{child}")));
                }
                (master.into(), "-f")
            }
        };
        if collectors.is_empty() {
            collectors.push(address.clone());
        }
        fs::write(local.join("condor_config"), config + knobs + "\n")?;

        let mut command = Command::new(&path);
        let output = File::create(local.join("output"))?;
        let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
        command.arg(argument).env_clear().envs(kept).env("CONDOR_CONFIG", local.join("condor_config"));
        // In a group of its own, so that Ctrl-C reaches only the bench, which then ends it.
        command.current_dir(local).process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let process = command.spawn().with_context(|| format!("cannot run {}", path.display()))?;
        Ok(Self { command, process, address, collectors, folder })
    }

    /// Fails, with the last lines of its log, if it has exited.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        if meter::is_running(self.pid()) {
            return Ok(());
        }
        let read = |name| fs::read_to_string(self.folder.path().join(name)).unwrap_or_default();
        let said = read("log/MasterLog") + &read("output");
        let lines = Vec::from_iter(said.lines());
        let program = Path::new(self.command.get_program());
        bail!("{} exited, saying:\n{}", program.display(), lines[lines.len().saturating_sub(8)..].join("\n"))
    }

    /// Waits until something is true, for as long as the server lives.
    pub(super) async fn until(&self, mut is_done: impl AsyncFnMut() -> bool) -> anyhow::Result<()> {
        while !is_done().await {
            self.check()?;
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Waits until it has nothing left to do, and gives the moment from which that was so.
    pub(super) async fn quiet(&self) -> anyhow::Result<Instant> {
        let mut since = Instant::now();
        let mut before = self.cpu();
        let is_quiet = async || {
            let cpu = self.cpu();
            if cpu.abs_diff(before) > IDLE_TIME / 20 {
                since = Instant::now();
                before = cpu;
            }
            since.elapsed() >= IDLE_TIME
        };
        self.until(is_quiet).await?;
        Ok(since)
    }

    pub(super) fn cpu(&self) -> Duration {
        meter::cpu(self.pid())
    }

    pub(super) fn memory(&self) -> f64 {
        meter::memory(self.pid())
    }

    pub(super) fn peak_memory(&self) -> f64 {
        meter::tree(self.pid()).into_iter().filter_map(meter::peak_memory).sum()
    }

    pub(super) fn descriptors(&self) -> usize {
        meter::descriptors(self.pid())
    }

    /// Sends SIGTERM, and waits for its exit.
    pub(super) async fn terminate(&mut self) -> anyhow::Result<()> {
        kill(self.pid(), Signal::SIGTERM)?;
        while self.process.try_wait()?.is_none() {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        // Once it has been waited for, its id may be another's.
        if !matches!(self.process.try_wait(), Ok(None)) {
            return;
        }
        // Stopped first, so that none starts a child that the second list lacks. A signal fails only if its
        // process has ended already.
        for pid in meter::tree(self.pid()) {
            let _ = kill(pid, Signal::SIGSTOP);
        }
        let tree = meter::tree(self.pid());
        let began = Instant::now();
        for &pid in tree.iter().rev() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let _ = self.process.wait();
        while tree.iter().any(|&pid| meter::is_running(pid)) && began.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Removes all that it has saved.
    pub(super) fn clear_spool(&self) -> anyhow::Result<()> {
        let spool = self.folder.path().join("spool");
        Ok(fs::remove_dir_all(&spool).and_then(|()| fs::create_dir(&spool))?)
    }

    /// After [`BenchServer::kill`] or [`BenchServer::terminate`].
    pub(super) fn start_again(&mut self) -> anyhow::Result<()> {
        self.process = self.command.spawn()?;
        Ok(())
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }
}

impl Drop for BenchServer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A port below those that the kernel hands out, so that it stays free through a restart.
fn free_port() -> anyhow::Result<u16> {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).take(200);
    ports.find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).context("no loopback port is free")
}

fn manager_config(local: &Path, port: u16, descriptors: usize) -> String {
    format!(
        "\
LOCAL_DIR = {local}
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCK)
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
USER_CONFIG_FILE =
CONDOR_IDS = {uid}.{gid}
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR
COLLECTOR_HOST = 127.0.0.1:{port}
SHARED_PORT_PORT = {port}
COLLECTOR_MAX_FILE_DESCRIPTORS = {descriptors}
SHARED_PORT_MAX_FILE_DESCRIPTORS = {descriptors}
NEGOTIATOR_CONSIDER_PREEMPTION = false
",
        local = local.display(),
        uid = Uid::current(),
        gid = Gid::current(),
    )
}

fn stock_config(master: &Path) -> String {
    let prefix = master.ancestors().nth(2).unwrap_or(master);
    let places = ["libexec/condor", "lib/condor/libexec", "libexec"].map(|place| prefix.join(place));
    let libexec = places.iter().find(|place| place.join("condor_shared_port").exists()).unwrap_or(&places[2]);
    format!(
        "\
RELEASE_DIR = {prefix}
LIBEXEC = {libexec}
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
SENDMAIL =
PREEN =
USE_PROCD = false
CREATE_LOCKS_ON_LOCAL_DISK = false
COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE = false
UPDATE_VIEW_COLLECTOR_WITH_TCP = true
",
        prefix = prefix.display(),
        libexec = libexec.display(),
    )
}

fn child_config(number: usize) -> String {
    let name = format!("COLLECTOR{number}");
    format!(
        "\
{name} = $(COLLECTOR)
{name}_ARGS = -f -local-name {name} -sock collector{number}
{name}.CONDOR_VIEW_HOST = $(COLLECTOR_HOST)
DAEMON_LIST = $(DAEMON_LIST), {name}
"
    )
}

/// `condor_master`, if it is on the PATH.
pub(super) fn find_stock() -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join("condor_master"))
        .find(|path| path.is_file())
}
