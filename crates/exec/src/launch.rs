//! What a program is to be run with, and why it could not be.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::{Ad, text_from_os};
use eyrie_os_user::OsUser;
use nix::errno::Errno;
use nix::libc;
use rustix::process::{Resource, getrlimit};

use crate::view::FilesystemView;

/// The path by which the running program can be started again, even after its file has been replaced.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// All that a program is started with.
///
/// Arguments and variables are text as ads hold it, in which a byte that is not UTF-8 stands for itself.
pub struct LaunchSpec {
    pub program: PathBuf,
    /// The program's `argv[0]`, if that is not its path.
    pub argv0: Option<String>,
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// Whom the program runs as.
    pub user: Arc<OsUser>,
    /// The working directory.
    pub working_folder: PathBuf,
    /// Standard input, output and error. They are opened with the program's own rights.
    pub streams: [Option<PathBuf>; 3],
    /// Whether what the output and error files already hold stays.
    pub keeps_output: bool,
    /// The mode of those files, if they are new. The umask is 022.
    pub output_mode: u32,
    pub niceness: i32,
    /// With `None` the program has the daemon's own limits.
    pub limits: Option<ResourceLimits>,
    pub forbids_setuid: bool,
    /// The `cgroup.procs` files of the cgroups that the program is to join.
    pub cgroups: Vec<PathBuf>,
    /// On a machine that allows no mounts, only the view's isolation has an effect.
    pub view: Option<FilesystemView>,
    /// Where the supervisor records the exit. It keeps the file locked, so a launch waits for an earlier one of the same file.
    pub exit_file: Option<PathBuf>,
}

/// A program's rlimits in bytes, of which `None` is unlimited.
///
/// The soft limits on CPU time, data and the size of files are lifted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResourceLimits {
    /// A soft limit, which the job may raise.
    pub stack: Option<u64>,
    pub core: Option<u64>,
    pub address_space: Option<u64>,
}

/// The part of a launch that has failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchStep {
    /// Making the process or its supervisor.
    Start,
    /// Giving the process its cgroups, mounts, limits and user.
    Confine,
    EnterFolder,
    OpenInput,
    OpenOutput,
    OpenError,
    Execute,
}

#[derive(Debug, thiserror::Error)]
#[error("Failed to {what}: {}", describe_error(.why))]
pub struct LaunchError {
    pub step: LaunchStep,
    what: String,
    why: io::Error,
}

/// A failed step. It has no text, so a new process that may not allocate can make one.
pub(crate) struct StepFailure {
    pub(crate) step: LaunchStep,
    pub(crate) why: io::Error,
}

impl LaunchStep {
    pub(crate) fn failed(self, why: impl Into<io::Error>) -> StepFailure {
        StepFailure { step: self, why: why.into() }
    }
}

impl LaunchSpec {
    /// A launch with no arguments, variables or confinement, whose streams are `/dev/null`.
    pub fn new(program: PathBuf, account: Arc<OsUser>, folder: PathBuf) -> Self {
        Self {
            program,
            argv0: None,
            arguments: Vec::new(),
            environment: BTreeMap::new(),
            user: account,
            working_folder: folder,
            streams: [None, None, None],
            keeps_output: false,
            output_mode: 0o666,
            niceness: 0,
            limits: None,
            forbids_setuid: false,
            cgroups: Vec::new(),
            view: None,
            exit_file: None,
        }
    }

    pub(crate) fn error(&self, StepFailure { step, why }: StepFailure) -> LaunchError {
        let open = |index: usize, role| {
            let path = self.streams[index].clone().unwrap_or("/dev/null".into());
            format!("open '{}' as standard {role}", text_from_os(&path))
        };
        let what = match step {
            LaunchStep::Start => return LaunchError::cannot_start(why),
            LaunchStep::Confine => "confine the job".into(),
            LaunchStep::EnterFolder => format!("enter the working directory '{}'", text_from_os(&self.working_folder)),
            LaunchStep::OpenInput => open(0, "input"),
            LaunchStep::OpenOutput => open(1, "output"),
            LaunchStep::OpenError => open(2, "error"),
            LaunchStep::Execute => format!("execute '{}'", text_from_os(&self.program)),
        };
        LaunchError { step, what, why }
    }
}

impl ResourceLimits {
    /// Reads the job's `StackSize` and `CoreSize`.
    ///
    /// As in HTCondor, a job that sets neither has no limit on its stack, and no core file.
    pub fn of_job(job: &Ad) -> Self {
        let bytes = |name| job.int(name).or(job.real(name).map(|size| size as i64)).unwrap_or(0);
        Self {
            stack: u64::try_from(bytes("StackSize")).ok().filter(|size| *size > 0),
            core: u64::try_from(bytes("CoreSize")).ok(),
            address_space: None,
        }
    }

    /// In the scheduler universe, the stack is as large as the daemon's unless the job sets its size.
    pub fn or_daemons_stack(self) -> Self {
        Self { stack: self.stack.or(getrlimit(Resource::Stack).current), ..self }
    }
}

impl LaunchError {
    pub(crate) fn cannot_start(why: io::Error) -> Self {
        Self { step: LaunchStep::Start, what: "start a process".into(), why }
    }

    /// The errno, or zero if no system call failed.
    pub fn errno(&self) -> i32 {
        self.why.raw_os_error().unwrap_or(0)
    }

    /// Whether the machine is at fault, which says nothing about the job.
    pub fn is_machines_fault(&self) -> bool {
        matches!(self.step, LaunchStep::Start | LaunchStep::Confine)
            || [libc::EAGAIN, libc::ENOMEM, libc::EMFILE, libc::ENFILE].contains(&self.errno())
    }
}

fn describe_error(why: &io::Error) -> String {
    match why.raw_os_error() {
        Some(errno) => format!("{} (errno {errno})", Errno::from_raw(errno).desc()),
        None => why.to_string(),
    }
}

/// The daemon's variables, less what a master tells its daemons, which includes their sessions.
pub fn own_environment() -> impl Iterator<Item = (String, String)> {
    let variables = std::env::vars_os().map(|(name, value)| (text_from_os(&name).into(), text_from_os(&value).into()));
    variables.filter(|(name, _): &(String, String)| name != "CONDOR_INHERIT" && !name.starts_with("CONDOR_PRIVATE_"))
}
