//! The process of a job that runs on this host.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use eyrie_classad::{Ad, bytes_from_text, path_from_text, text_from_os};
use eyrie_exec::{EVICTION_WINDOW, LaunchError, LaunchSpec, LaunchStep, Launcher, ProcessUsage, ResourceLimits, tree};
use eyrie_job::attr;
use eyrie_os_user::OsUser;
use nix::libc::{EACCES, ELOOP, ENOENT, EPERM};
use nix::sys::signal::Signal;
use tokio::sync::OnceCell;

use crate::job::{Hold, JobId, code};
use crate::off_thread;
use crate::settings::ScheddSettings;

/// How long a job has to leave after it was signalled along with the schedd.
const VACATE_TIME: Duration = Duration::from_secs(20);

pub(super) struct Process {
    process: eyrie_exec::JobProcess,
    ad_file: PathBuf,
    /// Whether the schedd has sent it a signal, so that its end is in no doubt.
    was_told: AtomicBool,
}

impl Process {
    pub(super) async fn start(
        id: JobId,
        job: Ad,
        account: Arc<OsUser>,
        settings: Arc<ScheddSettings>,
    ) -> Result<Self, Hold> {
        /// Most schedds never run a job themselves.
        static LAUNCHER: OnceCell<Launcher> = OnceCell::const_new();
        let program = job.string(attr::CMD).unwrap_or_default().into_owned();
        let failure =
            |code, why: &dyn std::fmt::Display| Hold::new(code, format!("Failed to execute '{program}': {why}"));
        if account.uid.is_root() {
            return Err(failure(code::CANNOT_START, &"no job runs as root; submit it as an ordinary user"));
        }
        let launcher = LAUNCHER.get_or_try_init(|| off_thread(Launcher::start)).await;
        let launcher = launcher.map_err(|why| failure(code::SHOULD_REQUEUE, &why))?;
        let ad_file = settings.spool.join(format!("local_univ_execute/job_{}_{}/.job.ad", id.cluster, id.proc));
        let launch = describe(id, &job, account.clone(), &settings, &ad_file)
            .map_err(|why| failure(code::CANNOT_START, &why))?;
        let streams = launch.streams.clone();
        let owner = job.string(attr::OWNER).unwrap_or_default().into_owned();
        let path = ad_file.clone();
        let started = match off_thread(move || write_ad(&path, &job)).await {
            Ok(()) => match launcher.launch(launch).await {
                Ok(process) => Ok(process),
                Err(error) => Err(hold(error, &owner, streams, account).await),
            },
            Err(why) => Err(failure(code::SHOULD_REQUEUE, &format!("cannot write {}: {why}", ad_file.display()))),
        };
        match started {
            Ok(process) => Ok(Self { process, ad_file, was_told: AtomicBool::new(false) }),
            Err(hold) => {
                remove_files(ad_file).await;
                Err(hold)
            }
        }
    }

    /// `None` if it was signalled along with the schedd, so that it has to run again. Safe to cancel.
    pub(super) async fn wait(&mut self) -> Option<ExitStatus> {
        let process = &mut self.process;
        process.exited_or_signalled().await;
        if !process.has_exited() {
            process.signal(eyrie_exec::Signal::TERM);
            if tokio::time::timeout(VACATE_TIME, process.exited()).await.is_err() {
                process.signal_all(eyrie_exec::Signal::KILL);
            }
        }
        let ended = process.wait().await;
        let doubt = if self.was_told.load(Relaxed) {
            Duration::ZERO
        } else {
            ended.doubt(EVICTION_WINDOW, &ProcessUsage::default())
        };
        let signal = process.outside_signal_within(doubt).await;
        remove_files(self.ad_file.clone()).await;
        signal.is_none().then_some(ended.status)
    }

    pub(super) fn signal(&self, signal: Signal) {
        self.was_told.store(true, Relaxed);
        match eyrie_exec::Signal::from_named_raw(signal as i32) {
            Some(eyrie_exec::Signal::KILL) | None => self.process.signal_all(eyrie_exec::Signal::KILL),
            Some(signal) => self.process.signal(signal),
        }
    }
}

fn describe(
    id: JobId,
    job: &Ad,
    account: Arc<OsUser>,
    settings: &ScheddSettings,
    ad_file: &Path,
) -> Result<LaunchSpec, &'static str> {
    let folder = Path::new("/").join(path_from_text(&job.string(attr::IWD).unwrap_or_default()));
    let path = |name| job.string(name).filter(|path| !path.is_empty()).map(|path| folder.join(path_from_text(&path)));
    let mut launch = LaunchSpec {
        name: Some(format!("condor_scheduniv_exec.{id}")),
        arguments: job.arguments()?,
        streams: ["In", "Out", "Err"].map(path),
        output_mode: 0o600,
        niceness: settings.scheduler_universe_niceness,
        limits: Some(ResourceLimits::of_job(job).or_daemons_stack()),
        exit_file: Some(exit_file(ad_file)),
        ..LaunchSpec::new(path("Cmd").unwrap_or_default(), account, folder.clone())
    };
    let variables = &mut launch.environment;
    variables.extend(job.environment()?);
    variables.insert("CONDOR_ID".into(), id.to_string());
    let files = [
        ("_CONDOR_JOB_AD", Some(ad_file.into())),
        ("X509_USER_PROXY", path("x509userproxy")),
        ("_condor_SCHEDD_ADDRESS_FILE", settings.address_file.clone()),
        ("_condor_SCHEDD_DAEMON_AD_FILE", settings.ad_file.clone()),
    ];
    variables.extend(files.into_iter().filter_map(|(name, file)| Some((name.into(), text_from_os(&file?).into()))));
    Ok(launch)
}

/// A file that is there already is that of a run which a crash cut short. Its supervisor has killed that run, unless the
/// supervisor was killed too.
fn write_ad(path: &Path, job: &Ad) -> io::Result<()> {
    if path.exists() {
        tree::kill_marked(&[format!("_CONDOR_JOB_AD={}", text_from_os(path))]);
    }
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, bytes_from_text(&job.to_string()))
}

fn exit_file(ad_file: &Path) -> PathBuf {
    ad_file.with_file_name("job.exit")
}

/// With their folder, which is not there if the job could not be given its ad.
async fn remove_files(ad_file: PathBuf) {
    let _ = off_thread(move || fs::remove_dir_all(ad_file.with_file_name(""))).await;
}

/// As in HTCondor, a job cools down and is tried again if its folder, or that of a stream, is away or closed. A stream that is
/// itself forbidden holds the job, so that its owner hears of it.
async fn hold(error: LaunchError, owner: &str, streams: [Option<PathBuf>; 3], account: Arc<OsUser>) -> Hold {
    let errno = error.errno();
    let steps = [LaunchStep::OpenInput, LaunchStep::OpenOutput, LaunchStep::OpenError];
    let stream = steps.into_iter().zip(streams).find(|(step, _)| *step == error.step).and_then(|(_, path)| path);
    let is_lasting = match stream {
        Some(path) if errno == EACCES => {
            let is_reachable = move || account.act(|| path.with_file_name(".").exists()).unwrap_or(false);
            eyrie_os_user::on_owner_thread(owner, is_reachable).await
        }
        Some(_) => [EPERM, ELOOP].contains(&errno),
        None => error.step == LaunchStep::Execute && !error.is_machines_fault(),
    };
    let subcode = if is_lasting && errno == ENOENT { EACCES } else { errno };
    Hold::new(if is_lasting { code::CANNOT_START } else { code::SHOULD_REQUEUE }, error.to_string())
        .with(subcode.into())
}
