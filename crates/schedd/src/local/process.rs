//! The process of a job that runs on this host.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;

use eyrie_account::{Account, as_root};
use eyrie_classad::Ad;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::sync::oneshot;

use crate::job::{Hold, JobId, code};
use crate::settings::Settings;
use crate::user_file::open;

pub(super) struct Process {
    /// `None` once it is reaped, after which the number may be another's.
    pid: Arc<Mutex<Option<Pid>>>,
    ended: oneshot::Receiver<Option<ExitStatus>>,
}

impl Process {
    pub(super) async fn start(
        id: JobId,
        job: Ad,
        account: Arc<Account>,
        settings: Arc<Settings>,
    ) -> Result<Self, Hold> {
        let ((started, has_started), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let (pid, program) = (Arc::<Mutex<_>>::default(), job.string("Cmd").unwrap_or_default().into_owned());
        let shared = pid.clone();
        // The kernel kills the job when the thread that started it ends, so a schedd that crashes leaves none behind.
        let watch = move || {
            let ad_file = settings.spool.join(format!("local_univ_execute/job_{}_{}.ad", id.cluster, id.proc));
            match spawn(id, &job, &account, &settings, &ad_file) {
                Ok(child) => {
                    *shared.lock() = Some(Pid::from_raw(child.id() as i32));
                    let _ = started.send(Ok(()));
                    let _ = end.send(reap(child, &shared));
                }
                Err(why) => _ = started.send(Err(why)),
            }
            let _ = fs::remove_file(ad_file);
        };
        let started = match std::thread::Builder::new().name("job".into()).spawn(watch) {
            Ok(_) => has_started.await.unwrap_or_else(|_| Err(io::Error::other("its thread has ended"))),
            Err(why) => Err(why),
        };
        started.map(|()| Self { pid, ended }).map_err(|why| {
            Hold::new(code::CANNOT_START, format!("Failed to execute '{program}': {why}"))
                .with(why.raw_os_error().unwrap_or(0).into())
        })
    }

    /// Safe to cancel.
    pub(super) async fn wait(&mut self) -> Option<ExitStatus> {
        (&mut self.ended).await.ok().flatten()
    }

    pub(super) fn signal(&self, signal: Signal) {
        self.pid.lock().inspect(|pid| _ = as_root(|| kill(*pid, signal)));
    }
}

fn reap(mut child: Child, pid: &Mutex<Option<Pid>>) -> Option<ExitStatus> {
    let own = Pid::from_raw(child.id() as i32);
    while waitid(Id::Pid(own), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) == Err(nix::errno::Errno::EINTR) {}
    pid.lock().take();
    let _ = as_root(|| killpg(own, Signal::SIGKILL));
    child.wait().ok()
}

fn spawn(id: JobId, job: &Ad, account: &Arc<Account>, settings: &Settings, ad_file: &Path) -> io::Result<Child> {
    if account.uid.is_root() {
        return Err(io::Error::other("no job runs as root; submit it as an ordinary user"));
    }
    let folder = Path::new("/").join(&*job.string("Iwd").unwrap_or_default());
    let path = |name| folder.join(&*job.string(name).unwrap_or("/dev/null".into()));
    let mut command = Command::new(path("Cmd"));
    let variables = job.environment().map_err(io::Error::other)?;
    command.arg0(format!("condor_scheduniv_exec.{id}")).args(job.arguments().map_err(io::Error::other)?);
    command.env_clear().envs(variables.iter().cloned());
    command.env("CONDOR_ID", id.to_string()).env("_CONDOR_JOB_AD", ad_file);
    command.envs(job.string("x509userproxy").map(|_| ("X509_USER_PROXY", path("x509userproxy"))));
    command.envs(settings.address_file.iter().map(|file| ("_condor_SCHEDD_ADDRESS_FILE", file)));
    command.envs(settings.ad_file.iter().map(|file| ("_condor_SCHEDD_DAEMON_AD_FILE", file)));
    if !variables.iter().any(|(name, _)| name == "CONDOR_CONFIG") {
        command.envs(std::env::var_os("CONDOR_CONFIG").map(|config| ("CONDOR_CONFIG", config)));
    }
    fs::create_dir_all(ad_file.with_file_name(""))?;
    File::create(ad_file)?.write_all(job.to_string().as_bytes())?;

    let named = |path: PathBuf, flags| {
        open(&path, flags).map_err(|why| io::Error::new(why.kind(), format!("cannot open {}: {why}", path.display())))
    };
    let stream = |name, flags| {
        let file = named(path(name), flags)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        io::Result::Ok(file)
    };
    let writing = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
    let folder = account.act(|| {
        named(path("Cmd"), OFlags::PATH)?;
        command.stdin(stream("In", OFlags::RDONLY)?).stdout(stream("Out", writing)?).stderr(stream("Err", writing)?);
        named(folder.clone(), OFlags::PATH | OFlags::DIRECTORY)
    })??;
    let account = account.clone();
    let prepare = move || {
        account.become_for_good()?;
        rustix::process::fchdir(&folder)?;
        Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
    };
    #[expect(unsafe_code, reason = "ids and groups must be set between fork and exec, which std cannot do from here")]
    // SAFETY: it only makes system calls, with what was allocated before the fork.
    unsafe { command.pre_exec(prepare) }.process_group(0).spawn()
}
