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

use crate::setup::ChildSetup;
use crate::simulated::SimulatedMachine;
use crate::spawn::{self, SupervisorFiles};
use crate::supervised::SupervisedProcess;
use crate::view::HiddenFiles;
use crate::{IsolationAbilities, JobProcess, LaunchError, LaunchSpec, LaunchStep, supervisor_image, tree};

/// A program that waits for a stuck disk before its `exec` is killed after this long.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
const BUSY_ATTEMPTS: u32 = 50;

#[derive(Clone)]
pub struct Launcher(LauncherKind);

#[derive(Clone)]
enum LauncherKind {
    Real(Arc<RealLauncher>),
    Simulated(Arc<dyn SimulatedMachine>, Arc<IsolationAbilities>),
}

struct RealLauncher {
    supervisor: OwnedFd,
    abilities: IsolationAbilities,
    hidden_files: HiddenFiles,
}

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
    /// From now on the process adopts the orphans of a supervisor that is killed, and kills them.
    pub fn start() -> Result<Self, LauncherError> {
        openat2(CWD, c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            .map_err(|why| LauncherError::NoOpenat2(why.into()))?;
        tree::adopt_orphans().map_err(LauncherError::NoChildren)?;
        spawn::keep_inherited_files_from_programs();
        let supervisor = supervisor_image::open().map_err(LauncherError::NoSupervisor)?;
        let abilities = IsolationAbilities::of_this_machine();
        if abilities.mounts.is_err() {
            // No namespace then keeps a job of the same user from reading this process's memory. The call cannot fail.
            let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        }
        Ok(Self(LauncherKind::Real(Arc::new(RealLauncher {
            supervisor,
            abilities,
            hidden_files: HiddenFiles::default(),
        }))))
    }

    /// A launcher that starts no process and changes nothing in this one.
    pub fn simulated(machine: Arc<dyn SimulatedMachine>) -> Self {
        Self(LauncherKind::Simulated(machine, Arc::new(IsolationAbilities::none())))
    }

    /// Kills the processes that killed supervisors have left to this one, and blocks until they are gone.
    pub fn kill_strays(&self) {
        if let LauncherKind::Real(_) = self.0 {
            tree::kill_strays();
        }
    }

    /// As on a machine that allows no namespaces.
    #[cfg(test)]
    pub(crate) fn without_namespaces(self) -> Self {
        let LauncherKind::Real(shared) = self.0 else { return self };
        let shared = Arc::into_inner(shared).unwrap();
        let abilities = IsolationAbilities {
            mounts: Err(io::ErrorKind::Unsupported.into()),
            can_change_root: false,
            ..shared.abilities
        };
        Self(LauncherKind::Real(Arc::new(RealLauncher { abilities, ..shared })))
    }

    pub fn abilities(&self) -> &IsolationAbilities {
        match &self.0 {
            LauncherKind::Real(shared) => &shared.abilities,
            LauncherKind::Simulated(_, abilities) => abilities,
        }
    }

    pub async fn launch(&self, launch: LaunchSpec) -> Result<JobProcess, LaunchError> {
        self.spawn(launch, None).await
    }

    /// The pipe is the program's standard output.
    pub async fn launch_with_output(&self, launch: LaunchSpec) -> Result<(JobProcess, pipe::Receiver), LaunchError> {
        let (writer, reader) = pipe::pipe().map_err(LaunchError::cannot_start)?;
        let writer = writer.into_blocking_fd().map_err(LaunchError::cannot_start)?;
        Ok((self.spawn(launch, Some(writer)).await?, reader))
    }

    async fn spawn(&self, launch: LaunchSpec, output: Option<OwnedFd>) -> Result<JobProcess, LaunchError> {
        let shared = match &self.0 {
            LauncherKind::Real(shared) => shared.clone(),
            LauncherKind::Simulated(machine, _) => {
                let program = machine.launch(&launch).map_err(|why| launch.error(LaunchStep::Execute, why))?;
                return Ok(JobProcess::simulated(program));
            }
        };
        let user = format!("uid {}", launch.account.uid.as_raw());
        let setting_up = Arc::new(AtomicI32::new(0));
        let work = {
            let setting_up = setting_up.clone();
            let runtime = Handle::current();
            move || shared.start(&launch, output, &setting_up, runtime)
        };
        let mut started = Box::pin(eyrie_os_user::on_owner_thread(&user, work));
        loop {
            let before = setting_up.load(SeqCst);
            if let Ok(started) = tokio::time::timeout(SETUP_TIMEOUT, &mut started).await {
                return started;
            }
            if let Some(pid) = Pid::from_raw(setting_up.load(SeqCst)).filter(|pid| pid.as_raw_pid() == before) {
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
        launch: &LaunchSpec,
        output: Option<OwnedFd>,
        setting_up: &AtomicI32,
        runtime: Handle,
    ) -> Result<JobProcess, LaunchError> {
        let failed = |(step, why)| launch.error(step, why);
        let setup = ChildSetup::new(launch, output, &self.abilities, &self.hidden_files).map_err(failed)?;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
            .map_err(|why| LaunchError::cannot_start(why.into()))?;
        let exit_file =
            launch.exit_file.as_deref().map(open_exit_file).transpose().map_err(LaunchError::cannot_start)?;
        let files = SupervisorFiles {
            image: self.supervisor.as_fd(),
            socket: theirs.as_fd(),
            exit_file: exit_file.as_ref().map(AsFd::as_fd),
        };
        let mut attempt = 1;
        let pids = loop {
            match spawn::spawn(&setup, &files, setting_up) {
                // Another thread's new process holds this one's files open for a moment, perhaps a program just written.
                Err((LaunchStep::Execute, why))
                    if why.raw_os_error() == Some(libc::ETXTBSY) && attempt < BUSY_ATTEMPTS =>
                {
                    attempt += 1;
                    std::thread::sleep(Duration::from_millis(20));
                }
                started => break started.map_err(failed)?,
            }
        };
        SupervisedProcess::new(pids, ours, runtime).map(JobProcess::supervised).map_err(LaunchError::cannot_start)
    }
}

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
