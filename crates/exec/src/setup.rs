//! What a new process does before it becomes the program. All of it is prepared before, since it may not allocate.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use eyrie_classad::bytes_from_text;
use eyrie_os_user::{OsUser, can_switch};
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fcntl_setfl, fstatfs, open, openat2};
use rustix::process::{self, Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::landlock::LandlockRuleset;
use crate::view::{HiddenFiles, MountPlan};
use crate::{IsolationAbilities, IsolationMethod, LaunchSpec, LaunchStep, ResourceLimits, spawn};

pub(crate) type StepFailure = (LaunchStep, io::Error);

pub(crate) struct ChildSetup {
    pub(crate) program: CString,
    pub(crate) arguments: Vec<CString>,
    pub(crate) environment: Vec<CString>,
    account: Arc<OsUser>,
    folder: CString,
    streams: [CString; 3],
    /// In place of the second stream.
    pipe: Option<OwnedFd>,
    keeps_output: bool,
    output_mode: Mode,
    /// Streams in the machine's /tmp are opened before the job gets its own, as in HTCondor, or its output would be lost.
    opens_streams_first: bool,
    niceness: i32,
    limits: Option<ResourceLimits>,
    forbids_setuid: bool,
    is_isolated: bool,
    cgroups: Vec<CString>,
    mounts: Option<MountPlan>,
    ruleset: Option<LandlockRuleset>,
}

impl ChildSetup {
    pub(crate) fn new(
        launch: &LaunchSpec,
        pipe: Option<OwnedFd>,
        abilities: &IsolationAbilities,
        hidden_files: &HiddenFiles,
    ) -> Result<Self, StepFailure> {
        let path = |path: &Path, step| c_path(path).map_err(at(step));
        let text = |text: &str| CString::new(bytes_from_text(text)).map_err(|why| (LaunchStep::Execute, why.into()));
        let stream = |at: usize, step| path(launch.streams[at].as_deref().unwrap_or("/dev/null".as_ref()), step);
        let program = path(&launch.program, LaunchStep::Execute)?;
        let name = launch.name.as_deref().map_or(Ok(program.clone()), text);
        let variables = launch.environment.iter().map(|(name, value)| text(&format!("{name}={value}")));
        let is_isolated = launch.view.as_ref().is_some_and(|view| view.isolation.is_some());
        let (mounts, ruleset) = confinement(launch, abilities, hidden_files).map_err(at(LaunchStep::Confine))?;
        let is_outside = |stream: &Path| {
            launch.view.as_ref().is_some_and(|it| !it.private.is_empty() && !stream.starts_with(&it.scratch))
        };
        Ok(Self {
            arguments: [name]
                .into_iter()
                .chain(launch.arguments.iter().map(|word| text(word)))
                .collect::<Result<_, _>>()?,
            environment: variables.collect::<Result<_, _>>()?,
            program,
            account: launch.account.clone(),
            folder: path(&launch.folder, LaunchStep::EnterFolder)?,
            streams: [
                stream(0, LaunchStep::OpenInput)?,
                stream(1, LaunchStep::OpenOutput)?,
                stream(2, LaunchStep::OpenError)?,
            ],
            pipe,
            keeps_output: launch.keeps_output,
            output_mode: Mode::from_raw_mode(launch.output_mode),
            opens_streams_first: !is_isolated && launch.streams.iter().flatten().any(|stream| is_outside(stream)),
            niceness: launch.niceness,
            limits: launch.limits,
            forbids_setuid: launch.forbids_setuid || is_isolated,
            is_isolated,
            cgroups: launch.cgroups.iter().map(|file| path(file, LaunchStep::Confine)).collect::<Result<_, _>>()?,
            mounts,
            ruleset,
        })
    }

    pub(crate) fn namespaces(&self) -> CloneFlags {
        self.mounts.as_ref().map_or(CloneFlags::empty(), MountPlan::namespaces)
    }

    /// Those that [`Self::run`] needs.
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        self.pipe.iter().map(AsRawFd::as_raw_fd).chain(self.ruleset.iter().map(AsRawFd::as_raw_fd)).collect()
    }

    /// In the new process.
    pub(crate) fn run(&self) -> Result<(), StepFailure> {
        let confining = at(LaunchStep::Confine);
        self.begin().map_err(confining)?;
        let mut streams = None;
        if self.opens_streams_first {
            self.account.assume_in_new_process().map_err(confining)?;
            streams = self.open_streams().map(Some).or_else(|why| self.enter_folder().and(Err(why)))?;
            OsUser::bare(0, 0).assume_in_new_process().map_err(confining)?;
        }
        self.confine().map_err(confining)?;
        self.enter_folder()?;
        let [input, output, error] = streams.map_or_else(|| self.open_streams(), Ok)?;
        let attached =
            dup2_stdin(input).and(dup2_stdout(self.pipe.as_ref().unwrap_or(&output))).and(dup2_stderr(error));
        attached.map_err(|why| (LaunchStep::Start, why.into()))
    }

    fn begin(&self) -> io::Result<()> {
        process::setsid()?;
        for members in &self.cgroups {
            write(members, "0")?;
        }
        match spawn::leave_session_keyring() {
            // An ordinary user has 200 keys. A job that runs as that user, and is not isolated, has its other keys anyway.
            Err(Errno::EDQUOT) if !can_switch() && !self.is_isolated => {}
            left => left?,
        }
        self.mounts.iter().try_for_each(MountPlan::cover_secrets)
    }

    fn confine(&self) -> io::Result<()> {
        self.mounts.iter().try_for_each(MountPlan::enter)?;
        self.limits.iter().try_for_each(set_limits)?;
        if !self.forbids_setuid {
            // Only root can do this and leave setuid programs their rights.
            self.ruleset.iter().try_for_each(LandlockRuleset::enforce)?;
        }
        self.account.become_for_good()?;
        // A change of user clears this, so it comes after.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if self.forbids_setuid {
            rustix::thread::set_no_new_privs(true)?;
            self.ruleset.iter().try_for_each(LandlockRuleset::enforce)?;
        }
        if self.niceness > 0 {
            process::nice(self.niceness)?;
        }
        Ok(())
    }

    fn enter_folder(&self) -> Result<(), StepFailure> {
        let entered =
            open_for_job(&self.folder, OFlags::PATH, Mode::empty()).and_then(|folder| Ok(process::fchdir(folder)?));
        entered.map_err(at(LaunchStep::EnterFolder))
    }

    fn open_streams(&self) -> Result<[OwnedFd; 3], StepFailure> {
        let writing = OFlags::WRONLY | OFlags::CREATE | if self.keeps_output { OFlags::empty() } else { OFlags::TRUNC };
        let [input, output, error] = &self.streams;
        Ok([
            open_stream(input, OFlags::RDONLY, Mode::empty()).map_err(at(LaunchStep::OpenInput))?,
            open_stream(output, writing, self.output_mode).map_err(at(LaunchStep::OpenOutput))?,
            open_stream(error, writing, self.output_mode).map_err(at(LaunchStep::OpenError))?,
        ])
    }
}

fn at(step: LaunchStep) -> impl Fn(io::Error) -> StepFailure + Copy {
    move |why| (step, why)
}

fn confinement(
    launch: &LaunchSpec,
    abilities: &IsolationAbilities,
    hidden_files: &HiddenFiles,
) -> io::Result<(Option<MountPlan>, Option<LandlockRuleset>)> {
    let Some(view) = &launch.view else { return Ok((None, None)) };
    let mounts = || MountPlan::new(view, &launch.account, hidden_files);
    let Some(isolation) = &view.isolation else {
        if abilities.mounts.is_err() {
            return Ok((None, None));
        }
        let ruleset = view.shared_user.as_ref().map(|_| LandlockRuleset::for_shared_user(abilities.landlock_version));
        return Ok((Some(mounts()?), ruleset.transpose()?.flatten()));
    };
    match abilities.isolation_method() {
        Some(IsolationMethod::Namespaces) => {
            Ok((Some(mounts()?), LandlockRuleset::for_processes(abilities.landlock_version)?))
        }
        Some(IsolationMethod::Landlock) => {
            let ruleset = LandlockRuleset::for_files(
                abilities.landlock_version,
                view,
                isolation,
                &hidden_files.paths(&view.hidden)?,
            )?;
            Ok((None, Some(ruleset)))
        }
        None => Err(io::Error::other("this machine allows neither namespaces nor Landlock")),
    }
}

fn set_limits(limits: &ResourceLimits) -> io::Result<()> {
    let soft =
        [(Resource::Stack, limits.stack), (Resource::Cpu, None), (Resource::Data, None), (Resource::Fsize, None)];
    for (resource, wanted) in soft {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: wanted.into_iter().chain(maximum).min(), maximum })?;
    }
    let address_space = limits.address_space.map(|bytes| (Resource::As, Some(bytes)));
    for (resource, wanted) in [(Resource::Core, limits.core)].into_iter().chain(address_space) {
        // The daemon's own hard limit is the administrator's word, so a job does not get more.
        let limit = wanted.into_iter().chain(getrlimit(resource).maximum).min();
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

/// Until its `exec`, `/proc/self` would show the new process the daemon's own memory and streams. So a file of `/proc` gives
/// EPERM, even one that could not be opened anyway, and one of its links gives ELOOP.
fn open_for_job(path: &CStr, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let open = |flags, mode| openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS);
    let is_of_proc = |file: &OwnedFd| fstatfs(file).map(|disk| disk.f_type == PROC_SUPER_MAGIC);
    match open(flags, mode) {
        Ok(file) if !is_of_proc(&file)? => Ok(file),
        Err(why) if !open(OFlags::PATH, Mode::empty()).is_ok_and(|file| is_of_proc(&file) == Ok(true)) => {
            Err(why.into())
        }
        _ => Err(Errno::EPERM.into()),
    }
}

/// It does not wait for the other end of a pipe. Output is appended, so that two streams may share a file.
fn open_stream(path: &CStr, access: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let file = open_for_job(path, access | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

pub(crate) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub(crate) fn write(path: &CStr, text: &str) -> io::Result<()> {
    Ok(rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text.as_bytes()).map(drop)?)
}
