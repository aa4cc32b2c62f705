//! Starting programs, away from the daemon's I/O threads.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use eyrie_os_user::as_root;
use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{DumpableBehavior, Pid, Signal, set_dumpable_behavior};
use tokio::net::unix::pipe;
use tokio::runtime::Handle;

use crate::abilities::IsolationAbilities;
use crate::child_setup::ChildSetup;
use crate::hidden_files::HiddenFiles;
use crate::launch::{LaunchError, LaunchSpec, LaunchStep, StepFailure};
use crate::process::JobProcess;
use crate::simulated::SimulatedMachine;
use crate::spawn::{self, SupervisorFiles};
use crate::supervised::SupervisedProcess;
use crate::{supervisor_image, tree};

/// A program that waits for a stuck disk before its `exec` is killed after this long.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How often, and how far apart, a program is tried whose file is still open for writing.
const BUSY_ATTEMPTS: u32 = 50;
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// Starts programs, each under a supervisor of its own. Its clones share their state.
#[derive(Clone)]
pub struct Launcher(LauncherKind);

#[derive(Clone)]
enum LauncherKind {
    Real(Arc<RealLauncher>),
    Simulated { machine: Arc<dyn SimulatedMachine>, abilities: Arc<IsolationAbilities> },
}

struct RealLauncher {
    supervisor_image: OwnedFd,
    abilities: IsolationAbilities,
    hidden_files: HiddenFiles,
}

/// What this machine lacks for running jobs.
#[derive(Debug, thiserror::Error)]
pub enum LauncherError {
    #[error(
        "the system call openat2 fails ({0}); jobs need Linux 5.6 or later, and no seccomp filter against that call"
    )]
    NoOpenat2(io::Error),
    #[error("cannot list a process's children ({0}); jobs need /proc, and a kernel with CONFIG_PROC_CHILDREN")]
    NoChildren(io::Error),
    #[error(
        "cannot run the jobs' supervisor from memory or from TMPDIR ({0}); set TMPDIR to a folder that allows programs"
    )]
    NoSupervisor(io::Error),
}

impl Launcher {
    /// Finds out what the machine allows.
    ///
    /// From now on the process adopts the orphans of a supervisor that is killed, and kills them.
    pub fn start() -> Result<Self, LauncherError> {
        openat2(CWD, c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            .map_err(|why| LauncherError::NoOpenat2(why.into()))?;
        tree::adopt_orphans().map_err(LauncherError::NoChildren)?;
        spawn::keep_inherited_files_from_programs();
        let supervisor_image = supervisor_image::open().map_err(LauncherError::NoSupervisor)?;
        let abilities = IsolationAbilities::of_this_machine();
        if abilities.mounts.is_err() {
            // No namespace then keeps a job of the same user from reading this process's memory. The call cannot fail.
            let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        }
        let launcher = RealLauncher { supervisor_image, abilities, hidden_files: HiddenFiles::default() };
        Ok(Self(LauncherKind::Real(Arc::new(launcher))))
    }

    /// A launcher that starts no process and changes nothing in this one.
    pub fn simulated(machine: Arc<dyn SimulatedMachine>) -> Self {
        Self(LauncherKind::Simulated { machine, abilities: Arc::new(IsolationAbilities::none()) })
    }

    /// Kills the processes that killed supervisors have left to this one, and blocks until they are gone.
    pub fn kill_strays(&self) {
        if let LauncherKind::Real(_) = self.0 {
            tree::kill_strays();
        }
    }

    /// Makes the launcher behave as on a machine that allows no namespaces.
    #[cfg(test)]
    pub(crate) fn without_namespaces(self) -> Self {
        let LauncherKind::Real(real) = self.0 else { return self };
        let real = Arc::into_inner(real).unwrap();
        let abilities = IsolationAbilities {
            mounts: Err(io::ErrorKind::Unsupported.into()),
            can_change_root: false,
            ..real.abilities
        };
        Self(LauncherKind::Real(Arc::new(RealLauncher { abilities, ..real })))
    }

    pub fn abilities(&self) -> &IsolationAbilities {
        match &self.0 {
            LauncherKind::Real(real) => &real.abilities,
            LauncherKind::Simulated { abilities, .. } => abilities,
        }
    }

    /// Whether jobs can have mounts of their own, and so private folders.
    pub fn has_mounts(&self) -> bool {
        self.abilities().mounts.is_ok()
    }

    /// Returns once the program has reached its `exec`.
    pub async fn launch(&self, spec: LaunchSpec) -> Result<JobProcess, LaunchError> {
        self.spawn(spec, None).await
    }

    /// As [`Self::launch`], with a pipe for the program's standard output.
    pub async fn launch_with_output(&self, spec: LaunchSpec) -> Result<(JobProcess, pipe::Receiver), LaunchError> {
        let (writer, reader) = pipe::pipe().map_err(LaunchError::cannot_start)?;
        let writer = writer.into_blocking_fd().map_err(LaunchError::cannot_start)?;
        Ok((self.spawn(spec, Some(writer)).await?, reader))
    }

    async fn spawn(&self, spec: LaunchSpec, output: Option<OwnedFd>) -> Result<JobProcess, LaunchError> {
        let real = match &self.0 {
            LauncherKind::Real(real) => real.clone(),
            LauncherKind::Simulated { machine, .. } => {
                let program = machine.launch(&spec).map_err(|why| spec.error(LaunchStep::Execute.failed(why)))?;
                return Ok(JobProcess::simulated(program));
            }
        };
        let user = format!("uid {}", spec.user.uid.as_raw());
        let setting_up = Arc::new(AtomicI32::new(0));
        let work = {
            let setting_up = setting_up.clone();
            let runtime = Handle::current();
            move || real.start(&spec, output, &setting_up, runtime)
        };
        let mut started = Box::pin(eyrie_os_user::on_owner_thread(&user, work));
        loop {
            let before = setting_up.load(SeqCst);
            if let Ok(started) = tokio::time::timeout(SETUP_TIMEOUT, &mut started).await {
                return started;
            }
            // Until it has a process, the launch is only waiting for one of its user's threads.
            if setting_up.load(SeqCst) == before
                && let Some(pid) = Pid::from_raw(before)
            {
                tree::signal(&[pid], Signal::KILL);
                let why = io::Error::other("its program, folder or streams are on a disk that does not answer");
                return Err(LaunchError::cannot_start(why));
            }
        }
    }
}

impl RealLauncher {
    /// `setting_up` has the program's pid for as long as that has yet to reach its `exec`.
    fn start(
        &self,
        spec: &LaunchSpec,
        output: Option<OwnedFd>,
        setting_up: &AtomicI32,
        runtime: Handle,
    ) -> Result<JobProcess, LaunchError> {
        let failed = |failure| spec.error(failure);
        let setup = ChildSetup::new(spec, output, &self.abilities, &self.hidden_files).map_err(failed)?;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
            .map_err(|why| LaunchError::cannot_start(why.into()))?;
        let exit_file = spec.exit_file.as_deref().map(open_exit_file).transpose().map_err(LaunchError::cannot_start)?;
        let files = SupervisorFiles {
            image: self.supervisor_image.as_fd(),
            socket: theirs.as_fd(),
            exit_file: exit_file.as_ref().map(AsFd::as_fd),
        };
        let mut attempt = 1;
        let pids = loop {
            match spawn::spawn(&setup, &files, setting_up) {
                // Another thread's new process holds this one's files open for a moment, perhaps a program just written.
                Err(StepFailure { step: LaunchStep::Execute, why })
                    if why.raw_os_error() == Some(libc::ETXTBSY) && attempt < BUSY_ATTEMPTS =>
                {
                    attempt += 1;
                    std::thread::sleep(BUSY_PAUSE);
                }
                started => break started.map_err(failed)?,
            }
        };
        SupervisedProcess::new(pids, ours, runtime).map(JobProcess::supervised).map_err(LaunchError::cannot_start)
    }
}

/// Opens the file empty, and locked. The lock passes to the supervisor, so this waits for that of an earlier run.
fn open_exit_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let file = as_root(|| options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path))??;
    let deadline = Instant::now() + SETUP_TIMEOUT;
    // Any other error means that the file system has no locks.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() > deadline {
            return Err(io::Error::other("the supervisor of its last run is still there"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    if file.metadata()?.len() > 0 {
        file.set_len(0)?;
    }
    Ok(file)
}
