//! What a new process does before its `exec`. All of it is prepared before, since it may not allocate.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use eyrie_account::{Account, as_root};
use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fcntl_setfl, fstatfs, open, openat2};
use rustix::process::{self, Pid, Signal};

use super::Launch;
use super::spawn::{close_others, spawn};
use super::view::{Mounts, Secrets, View};
use crate::order::{Cause, code};

/// Only an errno comes back from the new process, so the step that failed is put in its upper bits.
const STEP: i32 = 1 << 16;
const CONFINING: i32 = STEP;
const ENTERING: i32 = 2 * STEP;
/// And the next two, for output and error.
const OPENING: i32 = 3 * STEP;

struct Setup {
    account: Arc<Account>,
    folder: CString,
    streams: [CString; 3],
    /// In place of the second stream.
    pipe: Option<OwnedFd>,
    niceness: i32,
    forbids_setuid: bool,
    cgroups: Vec<CString>,
    mounts: Option<Mounts>,
}

/// `begun` has the process's number for as long as that has yet to reach its program.
pub(super) fn start(
    launch: &Launch,
    pipe: Option<OwnedFd>,
    secrets: &Secrets,
    begun: &AtomicI32,
) -> Result<Pid, Cause> {
    let attempts = || {
        let (setup, program) = (Setup::new(launch, pipe, secrets)?, text(&launch.program)?);
        let run = || {
            begun.store(process::getpid().as_raw_pid(), SeqCst);
            setup.run()
        };
        let arguments = launch.arguments.iter().map(|word| CString::new(word.as_str()));
        let arguments = [Ok(program.clone())].into_iter().chain(arguments).collect::<Result<Vec<_>, _>>()?;
        let variables = launch.environment.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
        let environment = variables.collect::<Result<Vec<_>, _>>()?;
        // Another thread's new process holds this one's files open until its own `exec`, perhaps a program just written.
        for _ in 0..50 {
            let started = setup.launch(&run, &program, &arguments, &environment);
            begun.store(0, SeqCst);
            match started {
                Err(why) if why.raw_os_error() == Some(libc::ETXTBSY) => std::thread::sleep(Duration::from_millis(20)),
                started => return started,
            }
        }
        Err(Errno::ETXTBSY.into())
    };
    attempts().map_err(|why| explain(launch, &why))
}

/// Whether this machine lets a job have mounts of its own. No program is run.
pub(super) fn try_isolation(own: &Arc<Account>) -> io::Result<()> {
    let view = View { scratch: "/".into(), shared_memory: Some(1), ..View::default() };
    let launch = Launch { view: Some(view), ..Launch::new("/".into(), own.clone(), "/".into()) };
    let setup = Setup::new(&launch, None, &Secrets::default())?;
    match setup.launch(&|| setup.confine().and(Err(io::Error::from_raw_os_error(STEP))), c"/", &[], &[]) {
        Err(why) if why.raw_os_error() != Some(STEP) => Err(why),
        _ => Ok(()),
    }
}

pub(super) fn text(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn explain(launch: &Launch, why: &io::Error) -> Cause {
    let number = why.raw_os_error().unwrap_or(0);
    let (step, errno) = (number - number % STEP, number % STEP);
    let why = if number == 0 { why.to_string() } else { format!("{} (errno {errno})", Errno::from_raw(errno).desc()) };
    let is_passing = [libc::EAGAIN, libc::ENOMEM, libc::EMFILE, libc::ENFILE].contains(&errno);
    let (code, what) = match step {
        CONFINING => (code::STARTER_ERROR, "confine the job".into()),
        0 => (code::CANNOT_START, format!("execute '{}'", launch.program.display())),
        ENTERING => (code::NO_FOLDER, format!("enter the working directory '{}'", launch.folder.display())),
        _ => {
            let at = ((step - OPENING) / STEP).clamp(0, 2) as usize;
            let (path, role) = (launch.streams[at].clone().unwrap_or_default(), ["input", "output", "error"][at]);
            (
                if at == 0 { code::NO_INPUT } else { code::NO_OUTPUT },
                format!("open '{}' as standard {role}", path.display()),
            )
        }
    };
    Cause::new(if is_passing { code::STARTER_ERROR } else { code }, format!("Failed to {what}: {why}"))
        .with(errno.into())
}

impl Setup {
    fn new(launch: &Launch, pipe: Option<OwnedFd>, secrets: &Secrets) -> io::Result<Self> {
        let [input, output, error] =
            launch.streams.each_ref().map(|path| text(path.as_deref().unwrap_or("/dev/null".as_ref())));
        Ok(Self {
            account: launch.account.clone(),
            folder: text(&launch.folder)?,
            streams: [input?, output?, error?],
            pipe,
            niceness: launch.niceness,
            forbids_setuid: launch.forbids_setuid,
            cgroups: launch.cgroups.iter().map(|path| text(path)).collect::<Result<_, _>>()?,
            mounts: launch.view.as_ref().map(|view| Mounts::new(view, &launch.account, secrets)).transpose()?,
        })
    }

    fn launch(
        &self,
        setup: &dyn Fn() -> io::Result<()>,
        program: &CStr,
        arguments: &[CString],
        environment: &[CString],
    ) -> io::Result<Pid> {
        let namespaces = self.mounts.as_ref().map_or(CloneFlags::empty(), Mounts::namespaces);
        as_root(|| spawn(namespaces, setup, program, arguments, environment))?
    }

    fn run(&self) -> io::Result<()> {
        let at = |step: i32| move |why: io::Error| io::Error::from_raw_os_error(step + why.raw_os_error().unwrap_or(0));
        self.pipe.iter().try_for_each(dup2_stdout)?;
        close_others();
        self.confine().map_err(at(CONFINING))?;
        open_for_job(&self.folder, OFlags::PATH)
            .and_then(|folder| Ok(process::fchdir(folder)?))
            .map_err(at(ENTERING))?;
        for (number, path) in (0..).zip(&self.streams).filter(|(number, _)| *number != 1 || self.pipe.is_none()) {
            open_stream(number, path).map_err(at(OPENING + number * STEP))?;
        }
        Ok(())
    }

    fn confine(&self) -> io::Result<()> {
        process::setsid()?;
        self.cgroups.iter().try_for_each(|members| write(members, "0"))?;
        self.mounts.iter().try_for_each(Mounts::enter)?;
        self.account.become_for_good()?;
        process::set_child_subreaper(Some(process::getpid()))?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        process::umask(Mode::from_raw_mode(0o022));
        if self.forbids_setuid {
            rustix::thread::set_no_new_privs(true)?;
        }
        if self.niceness > 0 {
            process::nice(self.niceness)?;
        }
        Ok(())
    }
}

/// Until its `exec`, `/proc/self` would show the new process the startd's own memory and streams.
fn open_for_job(path: &CStr, flags: OFlags) -> io::Result<OwnedFd> {
    let mode = Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { 0o666 } else { 0 });
    let file = openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)?;
    if fstatfs(&file)?.f_type == PROC_SUPER_MAGIC { Err(Errno::EACCES.into()) } else { Ok(file) }
}

/// It does not wait for the other end of a pipe. Output is appended, so that two streams may share a file.
fn open_stream(number: i32, path: &CStr) -> io::Result<()> {
    let access = if number == 0 { OFlags::RDONLY } else { OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC };
    let file = open_for_job(path, access | OFlags::NONBLOCK | OFlags::NOCTTY)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok([dup2_stdin, dup2_stdout, dup2_stderr][number as usize](file)?)
}

pub(super) fn write(path: &CStr, text: &str) -> io::Result<()> {
    Ok(rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text.as_bytes()).map(drop)?)
}
