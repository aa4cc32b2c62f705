//! The schedd under test. It is in the bench's own process, so that it can reach workers in memory, but has threads of
//! its own, as many as in `eyrie serve`.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{CommandPort, Daemon, NetworkSettings};
use eyrie_schedd::Schedd;
use eyrie_swarm::SimulatedWorkers;
use eyrie_wire::Address;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::meter;
use crate::testbed::{Testbed, pool_config};

const THREAD_NAME: &str = "schedd";
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(u32::MAX as u64);

/// Dropping it stops the schedd.
pub(crate) struct BenchSchedd {
    daemon: Arc<Daemon>,
    _port: CommandPort,
    _threads: ScheddRuntime,
    _spool: TempDir,
}

struct ScheddRuntime(Option<Runtime>);

impl BenchSchedd {
    pub(crate) fn start(
        testbed: &Testbed,
        queued: usize,
        running: usize,
        collector: Option<&Address>,
    ) -> anyhow::Result<Self> {
        let spool = tempfile::Builder::new().prefix("eyrie-schedd-").tempdir()?;
        let folder = testbed.folder.path();
        // A job's owner looks there for what an earlier run left.
        std::fs::set_permissions(&spool, PermissionsExt::from_mode(0o711))?;
        let collector = collector.map_or(String::new(), |at| format!("{}:{}", at.host(), at.port()));
        let knobs = format!(
            "\
LOCAL_DIR = {0}
SPOOL = {0}
COLLECTOR_HOST = {collector}
SCHEDD_SEND_RESCHEDULE = false
MAX_JOBS_RUNNING = {running}
MAX_JOBS_PER_OWNER = {queued}
ENABLE_HISTORY_ROTATION = false
",
            spool.path().display()
        );
        let config =
            Config::load(&ConfigSource::text(&(pool_config(folder, testbed.options) + &knobs)), "SCHEDD", None)?;

        let mut builder = tokio::runtime::Builder::new_multi_thread();
        // A thread that ended would take its CPU time along.
        builder
            .worker_threads(eyrie_daemon::io_threads())
            .thread_name(THREAD_NAME)
            .thread_keep_alive(THREAD_KEEP_ALIVE);
        let runtime = builder.enable_all().build()?;
        let handle = runtime.handle().clone();
        let threads = ScheddRuntime(Some(runtime));
        let _in_runtime = handle.enter();
        let network = NetworkSettings::read(&config)?;
        let port = CommandPort::open(&network, CommandPort::bind(&network, 0, false)?, None)?;
        let settings = eyrie_daemon::DaemonSettings::read(&config, |_| false)?;
        let control = tokio::sync::mpsc::channel(1).0;
        let daemon = Daemon::start("SCHEDD", settings, port.router(), None, control);
        Schedd::start(daemon.clone(), eyrie_schedd::ScheddSettings::read(&config)?)?;
        daemon.attach_to(port.router(), "");
        Ok(Self { daemon, _port: port, _threads: threads, _spool: spool })
    }

    pub(crate) fn address(&self) -> Address {
        self.daemon.address()
    }

    pub(crate) fn reach_in_memory(&self, workers: Arc<SimulatedWorkers>) {
        self.daemon.client().set_benchmark_connector(move |address| workers.connect_in_memory(address));
    }

    pub(crate) fn cpu() -> Duration {
        meter::cpu_of_threads(THREAD_NAME)
    }
}

impl Drop for ScheddRuntime {
    /// Waits for them, since their folders are removed next. Tokio allows that only outside a runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            let _ = std::thread::spawn(|| runtime.shutdown_timeout(Duration::from_secs(30))).join();
        }
    }
}
