//! Starting a program, and being sure that all of it has ended.
//!
//! Each program is made a subreaper, so whatever it starts stays below it, however that forks or changes its session. When
//! the program ends, what is left falls to the startd's first thread. Nothing else does, since other threads start the
//! programs; so all children of that thread are strays, and are killed. So is any other child that they did not start.

mod settings;
mod setup;
mod spawn;
pub(crate) mod tree;
mod view;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use eyrie_account::Account;
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, waitpid};
pub(crate) use settings::ProgramSettings;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
pub(crate) use view::View;

use crate::order::{Cause, code};

/// A program that waits for a stuck disk holds one up, until it is killed after this long.
const THREADS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Launch {
    pub(crate) program: PathBuf,
    pub(crate) arguments: Vec<String>,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) account: Arc<Account>,
    pub(crate) folder: PathBuf,
    /// Standard input, output and error. They are opened with the program's own rights.
    pub(crate) streams: [Option<PathBuf>; 3],
    pub(crate) niceness: i32,
    pub(crate) forbids_setuid: bool,
    /// The files that make it a member of its cgroups.
    pub(crate) cgroups: Vec<PathBuf>,
    /// It has no effect where mounts cannot be had.
    pub(crate) view: Option<View>,
}

/// The kernel kills a program when the thread that started it ends, so these threads last as long as the startd.
pub(crate) struct Launcher {
    work: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    can_isolate: bool,
    secrets: Arc<view::Secrets>,
}

/// Dropping it kills it.
pub(crate) struct Process {
    /// `None` once it is reaped, after which its number may be another's.
    pid: Option<Pid>,
    /// It becomes readable at the exit.
    exit: pipe::Receiver,
}

pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) usage: tree::Usage,
}

impl Launch {
    pub(crate) fn new(program: PathBuf, account: Arc<Account>, folder: PathBuf) -> Self {
        let (arguments, environment, streams, niceness, forbids_setuid, cgroups, view) = Default::default();
        Self { program, arguments, environment, account, folder, streams, niceness, forbids_setuid, cgroups, view }
    }
}

impl Launcher {
    pub(crate) fn start(own: &Arc<Account>, _settings: &ProgramSettings) -> io::Result<Self> {
        tree::adopt_orphans()?;
        let (work, waiting) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let waiting = Arc::new(Mutex::new(waiting));
        for _ in 0..THREADS {
            let waiting = waiting.clone();
            let next = move || waiting.lock().recv().ok();
            std::thread::Builder::new()
                .name("launcher".into())
                .spawn(|| std::iter::from_fn(next).for_each(|work| work()))?;
        }
        let isolation = setup::try_isolation(own);
        if let Err(why) = &isolation {
            // No namespace then keeps a job of the same user from reading this process's memory.
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
            let loss = match eyrie_account::can_switch() {
                true => "they share this machine's /tmp",
                false => "they can read every file that the startd's user can, keys and tokens included",
            };
            tracing::warn!("jobs cannot have mounts of their own here ({why}), so {loss}");
        }
        Ok(Self { work, can_isolate: isolation.is_ok(), secrets: Arc::default() })
    }

    pub(crate) fn can_isolate(&self) -> bool {
        self.can_isolate
    }

    /// Whether jobs are kept from the startd's keys by more than the files' modes.
    pub(crate) fn hides_keys(&self) -> bool {
        self.can_isolate
    }

    pub(crate) async fn launch(&self, launch: Launch) -> Result<Process, Cause> {
        self.spawn(launch, None).await
    }

    pub(crate) async fn launch_with_output(&self, launch: Launch) -> Result<(Process, pipe::Receiver), Cause> {
        let (writer, reader) =
            pipe::pipe().and_then(|(writer, reader)| Ok((writer.into_blocking_fd()?, reader))).map_err(short)?;
        Ok((self.spawn(launch, Some(writer)).await?, reader))
    }

    async fn spawn(&self, mut launch: Launch, output: Option<OwnedFd>) -> Result<Process, Cause> {
        launch.view.take_if(|_| !self.can_isolate);
        let ((started, mut has_started), runtime) = (oneshot::channel(), tokio::runtime::Handle::current());
        let (secrets, begun) = (self.secrets.clone(), Arc::new(AtomicI32::new(0)));
        let noted = begun.clone();
        let _ = self.work.send(Box::new(move || {
            let _inside = runtime.enter();
            let _ =
                started.send(tree::enlist(|| setup::start(&launch, output, &secrets, &noted)).and_then(Process::watch));
        }));
        loop {
            let before = begun.load(SeqCst);
            if let Ok(started) = tokio::time::timeout(PATIENCE, &mut has_started).await {
                return started.map_err(|_| short(io::Error::other("its thread has ended")))?;
            }
            if let Some(pid) = Pid::from_raw(begun.load(SeqCst)).filter(|pid| pid.as_raw_pid() == before) {
                tree::signal(&[pid], Signal::KILL);
                return Err(short(io::Error::other(
                    "its program, folder or streams are on a disk that does not answer",
                )));
            }
        }
    }
}

impl Process {
    fn watch(pid: Pid) -> Result<Self, Cause> {
        let opened = pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from);
        match opened.and_then(pipe::Receiver::from_owned_fd_unchecked) {
            Ok(exit) => Ok(Self { pid: Some(pid), exit }),
            Err(why) => {
                bury(pid);
                Err(short(why))
            }
        }
    }

    pub(crate) fn pid(&self) -> Option<Pid> {
        self.pid
    }

    /// Safe to cancel.
    pub(crate) async fn exited(&self) {
        let _ = self.exit.readable().await;
    }

    /// Returns once nothing of it is left.
    pub(crate) async fn wait(&mut self) -> Ended {
        self.exited().await;
        let usage = self.pid().map(tree::usage).unwrap_or_default();
        let status = self.pid.take().and_then(reap);
        if tree::has_strays() {
            let _ = tokio::task::spawn_blocking(tree::kill_strays).await;
        }
        Ended { status: status.unwrap_or(ExitStatus::from_raw(Signal::KILL.as_raw())), usage }
    }

    /// To the program alone, which may pass it on.
    pub(crate) fn signal(&self, signal: Signal) {
        self.pid().inspect(|pid| tree::signal(&[*pid], signal));
    }

    pub(crate) fn signal_all(&self, signal: Signal) {
        self.pid().inspect(|pid| tree::signal(&tree::family(*pid), signal));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.pid.take().into_iter().for_each(bury);
    }
}

fn bury(pid: Pid) {
    tree::signal(&tree::family(pid), Signal::KILL);
    let _ = std::thread::Builder::new().spawn(move || reap(pid).map(|_| tree::kill_strays()));
}

fn reap(pid: Pid) -> Option<ExitStatus> {
    let reaped = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
    tree::discharge(pid);
    Some(ExitStatus::from_raw(reaped.ok()??.1.as_raw()))
}

/// This machine is short of something, which says nothing about the job.
fn short(why: io::Error) -> Cause {
    Cause::new(code::STARTER_ERROR, format!("The worker cannot start a process: {why}"))
}

/// Removes the file in which the supervisor of the job in this scratch folder has recorded its exit.
pub(crate) fn remove_exit_record(scratch: &std::path::Path) {
    let _ = eyrie_account::as_root(|| std::fs::remove_file(scratch.with_extension("exit")));
}

/// Less what a master tells its daemons, which includes their sessions.
pub(crate) fn own_environment() -> impl Iterator<Item = (String, String)> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    variables.filter(|(name, _)| name != "CONDOR_INHERIT" && !name.starts_with("CONDOR_PRIVATE_"))
}
