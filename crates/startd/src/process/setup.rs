//! What a new process does before its `exec`. All of it is prepared before, since it may not allocate.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_account::{Account, as_root, can_switch};
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{Mode, OFlags, fcntl_setfl, open};
use rustix::process::{self, Pid, Signal};

use super::Launch;
use super::spawn::spawn;
use crate::order::{Cause, code};

/// Only an errno comes back from the new process, so the step that failed is put in its upper bits.
const STEP: i32 = 1 << 16;
const CONFINING: i32 = STEP;
const ENTERING: i32 = 2 * STEP;
/// And the next two, for output and error.
const OPENING: i32 = 3 * STEP;
const NONE: Option<&CStr> = None;

struct Setup {
    account: Arc<Account>,
    folder: CString,
    streams: [CString; 3],
    /// In place of the second stream.
    pipe: Option<OwnedFd>,
    niceness: i32,
    forbids_setuid: bool,
    cgroups: Vec<CString>,
    isolation: Option<Isolation>,
}

struct Isolation {
    /// Without root, mounts need a user namespace, in which the ids stay what they are.
    id_maps: Option<[String; 2]>,
    /// Each with whether it is a folder.
    hidden: Vec<(CString, bool)>,
    mounts: Vec<(CString, CString)>,
}

pub(super) fn start(launch: &Launch, pipe: Option<OwnedFd>) -> Result<Pid, Cause> {
    let attempts = || {
        let (setup, program) = (Setup::new(launch, pipe)?, text(&launch.program)?);
        let arguments = launch.arguments.iter().map(|word| CString::new(word.as_str()));
        let arguments = [Ok(program.clone())].into_iter().chain(arguments).collect::<Result<Vec<_>, _>>()?;
        let variables = launch.environment.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
        let environment = variables.collect::<Result<Vec<_>, _>>()?;
        // Another thread's new process holds this one's files open until its own `exec`, perhaps a program just written.
        for _ in 0..50 {
            match setup.launch(&|| setup.run(), &program, &arguments, &environment) {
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
    let launch =
        Launch { is_isolated: true, hidden: vec!["/proc".into()], ..Launch::new("/".into(), own.clone(), "/".into()) };
    let setup = Setup::new(&launch, None)?;
    match setup.launch(&|| setup.confine().and(Err(io::Error::from_raw_os_error(STEP))), c"/", &[], &[]) {
        Err(why) if why.raw_os_error() != Some(STEP) => Err(why),
        _ => Ok(()),
    }
}

fn text(path: &Path) -> io::Result<CString> {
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
    fn new(launch: &Launch, pipe: Option<OwnedFd>) -> io::Result<Self> {
        let mut hidden = Vec::new();
        for path in &launch.hidden {
            let found = launch.account.act(|| path.metadata())?;
            hidden.extend(
                found
                    .ok()
                    .map(|found| found.is_dir())
                    .map(|is_folder| text(path).map(|path| (path, is_folder)))
                    .transpose()?,
            );
        }
        let mounts =
            launch.mounts.iter().map(|(from, to)| Ok((text(from)?, text(to)?))).collect::<io::Result<Vec<_>>>()?;
        let ids = [launch.account.uid.as_raw(), launch.account.gid.as_raw()];
        let id_maps = (!can_switch()).then(|| ids.map(|id| format!("{id} {id} 1")));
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
            isolation: launch.is_isolated.then_some(Isolation { id_maps, hidden, mounts }),
        })
    }

    fn launch(
        &self,
        setup: &dyn Fn() -> io::Result<()>,
        program: &CStr,
        arguments: &[CString],
        environment: &[CString],
    ) -> io::Result<Pid> {
        let namespaces = match &self.isolation {
            None => CloneFlags::empty(),
            Some(Isolation { id_maps: None, .. }) => CloneFlags::CLONE_NEWNS,
            Some(_) => CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS,
        };
        as_root(|| spawn(namespaces, setup, program, arguments, environment))?
    }

    fn run(&self) -> io::Result<()> {
        let at = |step: i32| move |why: io::Error| io::Error::from_raw_os_error(step + why.raw_os_error().unwrap_or(0));
        self.confine().map_err(at(CONFINING))?;
        process::chdir(&self.folder).map_err(io::Error::from).map_err(at(ENTERING))?;
        for (number, path) in (0..).zip(&self.streams) {
            open_stream(number, path).map_err(at(OPENING + number * STEP))?;
        }
        Ok(self.pipe.iter().try_for_each(dup2_stdout)?)
    }

    fn confine(&self) -> io::Result<()> {
        process::setsid()?;
        self.cgroups.iter().try_for_each(|members| write(members, "0"))?;
        self.isolation.iter().try_for_each(Isolation::enter)?;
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

impl Isolation {
    fn enter(&self) -> io::Result<()> {
        if let Some([users, groups]) = &self.id_maps {
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", users)?;
            write(c"/proc/self/gid_map", groups)?;
        }
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        for (path, is_folder) in &self.hidden {
            let covered = match is_folder {
                true => mount(Some(c"tmpfs"), &**path, Some(c"tmpfs"), MsFlags::MS_RDONLY, NONE),
                false => mount(Some(c"/dev/null"), &**path, NONE, MsFlags::MS_BIND, NONE),
            };
            // It may lie in a folder that is hidden already.
            covered.or_else(|why| if why == Errno::ENOENT { Ok(()) } else { Err(why) })?;
        }
        Ok(self.mounts.iter().try_for_each(|(from, to)| mount(Some(&**from), &**to, NONE, MsFlags::MS_BIND, NONE))?)
    }
}

/// It does not wait for the other end of a pipe. Output is appended, so that two streams may share a file.
fn open_stream(number: i32, path: &CStr) -> io::Result<()> {
    let access = if number == 0 { OFlags::RDONLY } else { OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC };
    let file = open(path, access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::from_raw_mode(0o666))?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok([dup2_stdin, dup2_stdout, dup2_stderr][number as usize](file)?)
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    Ok(rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text.as_bytes()).map(drop)?)
}
