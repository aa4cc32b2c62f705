//! Starts the process of a job of the scheduler universe, and waits for its end.

use std::fmt::Display;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, bytes_from_text, path_from_text, text_from_os};
use eyrie_exec::{EVICTION_WINDOW, LaunchError, LaunchSpec, LaunchStep, Launcher, ProcessUsage, ResourceLimits, tree};
use eyrie_job::{HoldCode, JobId, StopReason, attr};
use eyrie_os_user::OsUser;
use nix::libc::{EACCES, ELOOP, ENOENT, EPERM};
use nix::sys::signal::Signal;
use tokio::sync::OnceCell;

use crate::blocking::off_thread;
use crate::settings::ScheddSettings;

/// How long a job has to exit after it was signalled along with the schedd.
const VACATE_TIME: Duration = Duration::from_secs(20);

/// Starts jobs' processes. Its helper process is started with the first job, since most schedds never run one.
#[derive(Default)]
pub(super) struct LocalLauncher(OnceCell<Launcher>);

pub(super) struct LocalProcess {
    process: eyrie_exec::JobProcess,
    ad_file: PathBuf,
    /// Whether the schedd has sent it a signal, so that the cause of its end is in no doubt.
    was_signalled: bool,
}

impl LocalLauncher {
    pub(super) async fn launch(
        &self,
        id: JobId,
        job: &Ad,
        owner: Arc<OsUser>,
        settings: &ScheddSettings,
    ) -> Result<LocalProcess, StopReason> {
        let program = job.string(attr::CMD).unwrap_or_default();
        let failure = |code, why: &dyn Display| StopReason::new(code, format!("Failed to execute '{program}': {why}"));
        if owner.uid.is_root() {
            return Err(failure(
                HoldCode::FAILED_TO_CREATE_PROCESS,
                &"no job runs as root; submit it as an ordinary user",
            ));
        }
        let launcher = self.0.get_or_try_init(|| off_thread(Launcher::start)).await;
        let launcher = launcher.map_err(|why| failure(HoldCode::JOB_SHOULD_REQUEUE, &why))?;
        let ad_file = settings.spool.join(format!("local_univ_execute/job_{}_{}/.job.ad", id.cluster, id.proc));
        let spec = launch_spec(id, job, owner.clone(), settings, &ad_file)
            .map_err(|why| failure(HoldCode::FAILED_TO_CREATE_PROCESS, &why))?;
        let streams = spec.streams.clone();

        let path = ad_file.clone();
        let ad = job.clone();
        let reason = match off_thread(move || write_ad(&path, &ad)).await {
            Ok(()) => match launcher.launch(spec).await {
                Ok(process) => return Ok(LocalProcess { process, ad_file, was_signalled: false }),
                Err(error) => stop_reason(error, &job.string(attr::OWNER).unwrap_or_default(), owner, streams).await,
            },
            Err(why) => failure(HoldCode::JOB_SHOULD_REQUEUE, &format!("cannot write {}: {why}", ad_file.display())),
        };
        remove_job_directory(ad_file).await;
        Err(reason)
    }
}

impl LocalProcess {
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
        // A signal to the whole service may reach the job a moment before it reaches the schedd.
        let doubt = if self.was_signalled {
            Duration::ZERO
        } else {
            ended.eviction_wait(EVICTION_WINDOW, &ProcessUsage::default())
        };
        let signal = process.outside_signal_within(doubt).await;
        remove_job_directory(self.ad_file.clone()).await;
        signal.is_none().then_some(ended.status)
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        self.was_signalled = true;
        match eyrie_exec::Signal::from_named_raw(signal as i32) {
            Some(eyrie_exec::Signal::KILL) | None => self.process.signal_all(eyrie_exec::Signal::KILL),
            Some(signal) => self.process.signal(signal),
        }
    }
}

fn launch_spec(
    id: JobId,
    job: &Ad,
    owner: Arc<OsUser>,
    settings: &ScheddSettings,
    ad_file: &Path,
) -> Result<LaunchSpec, &'static str> {
    let directory = Path::new("/").join(path_from_text(&job.string(attr::IWD).unwrap_or_default()));
    let path =
        |name| job.string(name).filter(|path| !path.is_empty()).map(|path| directory.join(path_from_text(&path)));
    let mut spec = LaunchSpec {
        argv0: Some(format!("condor_scheduniv_exec.{id}")),
        arguments: job.arguments()?,
        streams: [attr::IN, attr::OUT, attr::ERR].map(path),
        output_mode: 0o600,
        niceness: settings.scheduler_universe_niceness,
        limits: Some(ResourceLimits::of_job(job).or_daemons_stack()),
        exit_file: Some(ad_file.with_file_name("job.exit")),
        ..LaunchSpec::new(path(attr::CMD).unwrap_or_default(), owner, directory.clone())
    };
    let variables = &mut spec.environment;
    variables.extend(job.environment()?);
    variables.insert("CONDOR_ID".into(), id.to_string());
    let files = [
        ("_CONDOR_JOB_AD", Some(ad_file.into())),
        ("X509_USER_PROXY", path(attr::X509_USER_PROXY)),
        ("_condor_SCHEDD_ADDRESS_FILE", settings.address_file.clone()),
        ("_condor_SCHEDD_DAEMON_AD_FILE", settings.ad_file.clone()),
    ];
    variables.extend(files.into_iter().filter_map(|(name, file)| Some((name.into(), text_from_os(&file?).into()))));
    Ok(spec)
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

async fn remove_job_directory(ad_file: PathBuf) {
    // The directory is not there if the job could not be given its ad.
    let _ = off_thread(move || fs::remove_dir_all(ad_file.with_file_name(""))).await;
}

/// As in HTCondor, a job cools down and is tried again if its directory, or that of a stream, is away or closed. A stream that is
/// itself forbidden holds the job, so that its owner hears of it.
async fn stop_reason(
    error: LaunchError,
    owner_name: &str,
    owner: Arc<OsUser>,
    streams: [Option<PathBuf>; 3],
) -> StopReason {
    let errno = error.errno();
    let steps = [LaunchStep::OpenInput, LaunchStep::OpenOutput, LaunchStep::OpenError];
    let stream = steps.into_iter().zip(streams).find(|(step, _)| *step == error.step).and_then(|(_, path)| path);
    let is_lasting = match stream {
        Some(path) if errno == EACCES => {
            let is_reachable = move || owner.with_rights(|| path.with_file_name(".").exists()).unwrap_or(false);
            eyrie_os_user::on_owner_thread(owner_name, is_reachable).await
        }
        Some(_) => [EPERM, ELOOP].contains(&errno),
        None => error.step == LaunchStep::Execute && !error.is_machines_fault(),
    };
    let subcode = if is_lasting && errno == ENOENT { EACCES } else { errno };
    let code = if is_lasting { HoldCode::FAILED_TO_CREATE_PROCESS } else { HoldCode::JOB_SHOULD_REQUEUE };
    StopReason::new(code, error.to_string()).with_subcode(subcode.into())
}
