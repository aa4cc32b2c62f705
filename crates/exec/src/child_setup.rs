//! What a new process does before it becomes the program. All of it is prepared before, since it may not allocate.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use eyrie_classad::bytes_from_text;
use eyrie_os_user::{OsUser, can_switch_ids};
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fcntl_setfl, fstatfs, openat2};
use rustix::process::{self, Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::abilities::{IsolationAbilities, IsolationMethod};
use crate::child_calls::{c_path, leave_session_keyring, write_file};
use crate::hidden_files::HiddenFiles;
use crate::landlock::LandlockRuleset;
use crate::launch::{LaunchSpec, LaunchStep, ResourceLimits, StepFailure};
use crate::mounts::MountPlan;

/// A [`LaunchSpec`] in the form that the new process uses.
pub(crate) struct ChildSetup {
    pub(crate) program: CString,
    pub(crate) arguments: Vec<CString>,
    pub(crate) environment: Vec<CString>,
    user: Arc<OsUser>,
    working_folder: CString,
    streams: [CString; 3],
    /// If there is a pipe, it is standard output.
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
    confinement: FileConfinement,
}

/// What brings a job's view of the file system about.
#[derive(Default)]
struct FileConfinement {
    mounts: Option<MountPlan>,
    ruleset: Option<LandlockRuleset>,
}

impl ChildSetup {
    pub(crate) fn new(
        spec: &LaunchSpec,
        pipe: Option<OwnedFd>,
        abilities: &IsolationAbilities,
        hidden_files: &HiddenFiles,
    ) -> Result<Self, StepFailure> {
        let path = |path: &Path, step: LaunchStep| c_path(path).map_err(|why| step.failed(why));
        let text = |text: &str| CString::new(bytes_from_text(text)).map_err(|why| LaunchStep::Execute.failed(why));
        let stream = |index: usize, step| path(spec.streams[index].as_deref().unwrap_or("/dev/null".as_ref()), step);
        let program = path(&spec.program, LaunchStep::Execute)?;
        let mut arguments = vec![spec.argv0.as_deref().map_or(Ok(program.clone()), text)?];
        for argument in &spec.arguments {
            arguments.push(text(argument)?);
        }
        let variables = spec.environment.iter().map(|(name, value)| text(&format!("{name}={value}")));
        let is_isolated = spec.view.as_ref().is_some_and(|view| view.isolation.is_some());
        let has_outside_stream = spec.view.as_ref().is_some_and(|view| {
            !view.private.is_empty() && spec.streams.iter().flatten().any(|stream| !stream.starts_with(&view.scratch))
        });
        Ok(Self {
            confinement: FileConfinement::new(spec, abilities, hidden_files)
                .map_err(|why| LaunchStep::Confine.failed(why))?,
            program,
            arguments,
            environment: variables.collect::<Result<_, _>>()?,
            user: spec.user.clone(),
            working_folder: path(&spec.working_folder, LaunchStep::EnterFolder)?,
            streams: [
                stream(0, LaunchStep::OpenInput)?,
                stream(1, LaunchStep::OpenOutput)?,
                stream(2, LaunchStep::OpenError)?,
            ],
            pipe,
            keeps_output: spec.keeps_output,
            output_mode: Mode::from_raw_mode(spec.output_mode),
            opens_streams_first: has_outside_stream && !is_isolated,
            niceness: spec.niceness,
            limits: spec.limits,
            forbids_setuid: spec.forbids_setuid || is_isolated,
            is_isolated,
            cgroups: spec.cgroups.iter().map(|file| path(file, LaunchStep::Confine)).collect::<Result<_, _>>()?,
        })
    }

    /// The namespaces that the new process must be made with.
    pub(crate) fn namespaces(&self) -> CloneFlags {
        self.confinement.mounts.as_ref().map_or(CloneFlags::empty(), MountPlan::namespaces)
    }

    /// The descriptors that must stay open for [`Self::run`].
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        let ruleset = self.confinement.ruleset.iter().map(AsRawFd::as_raw_fd);
        self.pipe.iter().map(AsRawFd::as_raw_fd).chain(ruleset).collect()
    }

    /// Does all but the `exec`. The new process calls this.
    pub(crate) fn run(&self) -> Result<(), StepFailure> {
        let cannot_confine = |why: io::Error| LaunchStep::Confine.failed(why);
        self.leave_daemon().map_err(cannot_confine)?;
        let mut early_streams = None;
        if self.opens_streams_first {
            self.user.assume_in_new_process().map_err(cannot_confine)?;
            match self.open_streams() {
                Ok(streams) => early_streams = Some(streams),
                Err(failure) => {
                    // A stream usually lies in the working folder, and then a missing folder is the better explanation.
                    self.enter_working_folder()?;
                    return Err(failure);
                }
            }
            OsUser::from_ids(0, 0).assume_in_new_process().map_err(cannot_confine)?;
        }
        self.confine().map_err(cannot_confine)?;
        self.enter_working_folder()?;
        let [input, output, error] = early_streams.map_or_else(|| self.open_streams(), Ok)?;
        let cannot_attach = |why: Errno| LaunchStep::Start.failed(why);
        dup2_stdin(input).map_err(cannot_attach)?;
        dup2_stdout(self.pipe.as_ref().unwrap_or(&output)).map_err(cannot_attach)?;
        dup2_stderr(error).map_err(cannot_attach)
    }

    /// Leaves the daemon's session, cgroups and keyring, and covers its secrets.
    fn leave_daemon(&self) -> io::Result<()> {
        process::setsid()?;
        for members in &self.cgroups {
            write_file(members, "0")?;
        }
        match leave_session_keyring() {
            // An ordinary user has 200 keys. A job that runs as that user, and is not isolated, has its other keys anyway.
            Err(Errno::EDQUOT) if !can_switch_ids() && !self.is_isolated => {}
            left => left?,
        }
        if let Some(mounts) = &self.confinement.mounts {
            mounts.cover_secrets()?;
        }
        Ok(())
    }

    fn confine(&self) -> io::Result<()> {
        let FileConfinement { mounts, ruleset } = &self.confinement;
        let enforce_ruleset = || ruleset.as_ref().map_or(Ok(()), LandlockRuleset::enforce);
        if let Some(mounts) = mounts {
            mounts.enter()?;
        }
        if let Some(limits) = &self.limits {
            set_limits(limits)?;
        }
        if !self.forbids_setuid {
            // Only root can do this and leave setuid programs their rights.
            enforce_ruleset()?;
        }
        self.user.become_permanently()?;
        // A change of user clears this, so it comes after.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if self.forbids_setuid {
            rustix::thread::set_no_new_privs(true)?;
            enforce_ruleset()?;
        }
        if self.niceness > 0 {
            process::nice(self.niceness)?;
        }
        Ok(())
    }

    fn enter_working_folder(&self) -> Result<(), StepFailure> {
        let folder = open_for_job(&self.working_folder, OFlags::PATH, Mode::empty());
        folder.and_then(|folder| Ok(process::fchdir(folder)?)).map_err(|why| LaunchStep::EnterFolder.failed(why))
    }

    fn open_streams(&self) -> Result<[OwnedFd; 3], StepFailure> {
        let writing = OFlags::WRONLY | OFlags::CREATE | if self.keeps_output { OFlags::empty() } else { OFlags::TRUNC };
        let [input, output, error] = &self.streams;
        Ok([
            open_stream(input, OFlags::RDONLY, Mode::empty()).map_err(|why| LaunchStep::OpenInput.failed(why))?,
            open_stream(output, writing, self.output_mode).map_err(|why| LaunchStep::OpenOutput.failed(why))?,
            open_stream(error, writing, self.output_mode).map_err(|why| LaunchStep::OpenError.failed(why))?,
        ])
    }
}

impl FileConfinement {
    fn new(spec: &LaunchSpec, abilities: &IsolationAbilities, hidden_files: &HiddenFiles) -> io::Result<Self> {
        let Some(view) = &spec.view else { return Ok(Self::default()) };
        let mounts = || MountPlan::new(view, &spec.user, hidden_files).map(Some);
        let landlock = abilities.landlock_version;
        let Some(isolation) = &view.isolation else {
            if abilities.mounts.is_err() {
                return Ok(Self::default());
            }
            let ruleset = if view.shared_user.is_some() { LandlockRuleset::for_shared_user(landlock)? } else { None };
            return Ok(Self { mounts: mounts()?, ruleset });
        };
        match abilities.isolation_method() {
            Some(IsolationMethod::Namespaces) => {
                Ok(Self { mounts: mounts()?, ruleset: LandlockRuleset::for_processes(landlock)? })
            }
            Some(IsolationMethod::Landlock) => {
                let secrets =
                    Vec::from_iter(hidden_files.add_and_locate(&view.hidden)?.into_iter().map(|file| file.path));
                Ok(Self {
                    mounts: None,
                    ruleset: Some(LandlockRuleset::for_files(landlock, view, isolation, &secrets)?),
                })
            }
            None => Err(io::Error::other("this machine allows neither namespaces nor Landlock")),
        }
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

/// Opening does not wait for the other end of a pipe. Output is appended, so that two streams may share a file.
fn open_stream(path: &CStr, access: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let file = open_for_job(path, access | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}
