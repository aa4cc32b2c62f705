//! What a new process does between `fork` and `exec`. All of it is prepared before, since it may not allocate.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use eyrie_account::{Account, can_switch};
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{Mode, OFlags, fcntl_setfl, open};
use rustix::process::{self, DumpableBehavior, Signal, Uid};

use super::Launch;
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
    streams: [Option<CString>; 3],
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

pub(super) fn spawn(launch: &Launch, output: Option<OwnedFd>) -> Result<Child, Cause> {
    let mut command = Command::new(&launch.program);
    command.args(&launch.arguments).env_clear().envs(&launch.environment);
    command.stdin(Stdio::null()).stdout(output.map_or_else(Stdio::null, Stdio::from)).stderr(Stdio::null());
    let setup = Setup::new(launch, false).map_err(|why| explain(launch, &why))?;
    before_exec(&mut command, move || setup.run());
    // Another thread's new process holds this one's files open until its own `exec`, perhaps a program just written.
    for _ in 0..50 {
        match command.spawn() {
            Err(why) if why.raw_os_error() == Some(libc::ETXTBSY) => std::thread::sleep(Duration::from_millis(20)),
            spawned => return spawned.map_err(|why| explain(launch, &why)),
        }
    }
    Err(explain(launch, &Errno::ETXTBSY.into()))
}

/// Whether this machine lets a job have mounts of its own. No program is run.
pub(super) fn try_isolation(own: &Arc<Account>) -> io::Result<()> {
    let launch = Launch { hidden: vec!["/proc".into()], ..Launch::new("/".into(), own.clone(), "/".into()) };
    let (setup, mut command) = (Setup::new(&launch, true)?, Command::new("/"));
    before_exec(&mut command, move || setup.confine().and(Err(io::Error::from_raw_os_error(STEP))));
    match command.spawn() {
        Err(why) if why.raw_os_error() != Some(STEP) => Err(why),
        _ => Ok(()),
    }
}

#[expect(unsafe_code, reason = "ids, mounts and descriptors must be set between fork and exec, which std cannot do")]
fn before_exec(command: &mut Command, setup: impl Fn() -> io::Result<()> + Send + Sync + 'static) {
    let prepare = move || {
        // Whoever started the startd may have left it descriptors. Kernels before 5.11 lack this call.
        // SAFETY: it only marks descriptors, and touches no memory.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        setup()
    };
    // SAFETY: it only makes system calls, with what was allocated before the fork.
    unsafe { command.pre_exec(prepare) };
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
    fn new(launch: &Launch, must_isolate: bool) -> io::Result<Self> {
        let text = |path: &Path| io::Result::Ok(CString::new(path.as_os_str().as_bytes())?);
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
        let [input, output, error] = launch.streams.each_ref().map(|path| path.as_deref().map(text).transpose());
        Ok(Self {
            account: launch.account.clone(),
            folder: text(&launch.folder)?,
            streams: [input?, output?, error?],
            niceness: launch.niceness,
            forbids_setuid: launch.forbids_setuid,
            cgroups: launch.cgroups.iter().map(|path| text(path)).collect::<Result<_, _>>()?,
            isolation: (must_isolate || hidden.len() + mounts.len() > 0).then_some(Isolation {
                id_maps,
                hidden,
                mounts,
            }),
        })
    }

    fn run(&self) -> io::Result<()> {
        let at = |step: i32| move |why: io::Error| io::Error::from_raw_os_error(step + why.raw_os_error().unwrap_or(0));
        self.confine().map_err(at(CONFINING))?;
        process::chdir(&self.folder).map_err(io::Error::from).map_err(at(ENTERING))?;
        for (number, path) in (0..).zip(&self.streams) {
            path.iter().try_for_each(|path| open_stream(number, path)).map_err(at(OPENING + number * STEP))?;
        }
        Ok(())
    }

    fn confine(&self) -> io::Result<()> {
        process::setsid()?;
        if can_switch() {
            rustix::thread::set_thread_res_uid(None, Uid::ROOT, None)?;
        }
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
        unshare(if self.id_maps.is_some() {
            CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS
        } else {
            CloneFlags::CLONE_NEWNS
        })?;
        if let Some([users, groups]) = &self.id_maps {
            // The maps are closed until this. Other jobs, each in a namespace of its own, still cannot look in.
            process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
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
