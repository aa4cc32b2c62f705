//! Running file transfer plugins for a job's URLs, as the job's user, and judging what they report.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::{env, fs};

use eyrie_classad::{bytes_from_text, text_from_bytes, text_from_os};
use eyrie_exec::{JobProcess, LaunchSpec, ProcessUsage, ProgramExit, Signal, job_files};
use eyrie_job::{HoldCode, StopReason};
use eyrie_transfer::TransferUrl;
use eyrie_urls::http::CA_VARIABLES;
use eyrie_urls::{PluginReport, PluginRequest, PluginVerdict, judge_reports, redact, without_secrets};
use rustix::io::Errno;

use super::confinement::{confined_launch, launch_failure};
use super::sandbox::JobSandbox;
use super::signals::{evict_for_signal, eviction_within};
use crate::plugins::TransferPlugin;

/// The most files for one run of a plugin, so that its reports fit in `MAX_REPORTS_BYTES`.
const MAX_BATCH: usize = 2000;
const MAX_REPORTS_BYTES: u64 = 16 << 20;
/// A plugin's message is cut to this many bytes.
const MAX_ERROR_BYTES: usize = 1000;

/// HTCondor's subcodes for a worker whose plugin is at fault. With them a job goes back to idle, and is not held.
const PLUGIN_NOT_FOUND: i64 = -1001;
const PLUGIN_EXEC_FAILED: i64 = -1003;
const PLUGIN_NO_RESULT: i64 = -1004;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum UrlDirection {
    Input,
    Output,
}

/// Fetches or stores the URLs, with one plugin after another, and stops at the first failure.
pub(super) async fn transfer_urls(
    sandbox: &JobSandbox<'_>,
    urls: &[TransferUrl],
    direction: UrlDirection,
) -> Result<(), StopReason> {
    if urls.is_empty() {
        return Ok(());
    }
    let plugins = sandbox.starter.services.plugins.read().with_those_of(sandbox.job, sandbox.scratch);
    let mut by_plugin = BTreeMap::<_, Vec<_>>::new();
    for TransferUrl { url, file } in urls {
        let plugin = plugins.for_url(url).map_err(|why| direction.failure(&why.to_string(), PLUGIN_NOT_FOUND))?;
        by_plugin.entry(plugin).or_default().push(PluginRequest { url: url.clone(), file: text_from_os(file).into() });
    }
    for (plugin, requests) in by_plugin {
        let invocation = PluginInvocation { sandbox, plugin, direction };
        if plugin.is_multi_file {
            for batch in requests.chunks(MAX_BATCH) {
                Box::pin(invocation.transfer_batch(batch)).await?;
            }
        } else {
            for request in &requests {
                Box::pin(invocation.transfer_one(request)).await?;
            }
        }
    }
    Ok(())
}

/// One plugin, as it is used for one job in one direction.
struct PluginInvocation<'a> {
    sandbox: &'a JobSandbox<'a>,
    plugin: &'a TransferPlugin,
    direction: UrlDirection,
}

/// Why a plugin's run counts as failed.
#[derive(Debug)]
struct PluginFailure {
    details: String,
    subcode: i64,
}

impl PluginInvocation<'_> {
    /// Runs a plugin of the old kind, which has only its exit status to report by.
    async fn transfer_one(&self, request: &PluginRequest) -> Result<(), StopReason> {
        let PluginRequest { url, file } = request.clone();
        let arguments = match self.direction {
            UrlDirection::Input => vec![url, file],
            UrlDirection::Output => vec![file, url],
        };
        let (process, exit) = self.run(arguments).await?;
        if !exit.status.success() {
            let url = without_secrets(&request.url);
            let details = format!("{} ended with {} for {url}", self.plugin.name(), exit.status);
            return Err(self
                .stop_reason(&process, PluginFailure { details, subcode: exit_subcode(exit.status) })
                .await);
        }
        // A plugin that traps a signal may exit with 0 and half a file.
        let wait =
            exit.eviction_wait(self.sandbox.starter.program_settings().eviction_window, &ProcessUsage::default());
        match process.outside_signal_within(wait).await {
            Some(signal) => Err(evict_for_signal(self.sandbox, signal)),
            None => Ok(()),
        }
    }

    /// Runs a plugin that reads its requests from one file, and writes a report on each to another.
    async fn transfer_batch(&self, requests: &[PluginRequest]) -> Result<(), StopReason> {
        let name = format!(".plugin.{:x}", fastrand::u64(..));
        let infile = self.sandbox.scratch.join(format!("{name}.in"));
        let outfile = self.sandbox.scratch.join(format!("{name}.out"));
        let mut arguments = vec!["-infile".into(), text_from_os(&infile).into()];
        arguments.extend(["-outfile".into(), text_from_os(&outfile).into()]);
        if self.direction == UrlDirection::Output {
            arguments.push("-upload".into());
        }

        // The list holds the URLs' secrets, so only the job's user may read it.
        let list = String::from_iter(requests.iter().map(PluginRequest::to_string));
        let files = [(infile.clone(), list), (outfile.clone(), String::new())];
        let create =
            move || files.iter().try_for_each(|(path, text)| job_files::create_private(path, &bytes_from_text(text)));
        if let Err(why) = self.sandbox.as_job_user(create).await {
            let errno = why.raw_os_error().unwrap_or(0).into();
            return Err(self.direction.failure(&format!("cannot write the list for a plugin: {why}"), errno));
        }

        let ran = self.run(arguments).await;
        let reports = self.sandbox.as_job_user(move || take_reports(&infile, &outfile)).await.unwrap_or_default();
        let (process, exit) = ran?;
        match find_failure(&self.plugin.name(), exit.status, requests, &reports) {
            Some(failure) => Err(self.stop_reason(&process, failure).await),
            None => Ok(()),
        }
    }

    /// A signal for all of the worker's processes may make a plugin fail in any way before it reaches the supervisor. So a
    /// failure counts only if no eviction follows it.
    async fn stop_reason(&self, process: &JobProcess, failure: PluginFailure) -> StopReason {
        let window = self.sandbox.starter.program_settings().eviction_window;
        let eviction = eviction_within(self.sandbox, process, window).await;
        eviction.unwrap_or_else(|| self.direction.failure(&failure.details, failure.subcode))
    }

    /// Runs the plugin to its own end. This fails if it cannot be started, or has to be killed.
    async fn run(&self, arguments: Vec<String>) -> Result<(JobProcess, ProgramExit), StopReason> {
        let starter = self.sandbox.starter;
        let launched = starter.services.launcher.launch(self.launch_spec(arguments)?).await;
        let mut process = launched.map_err(|error| self.cannot_launch(launch_failure(&error)))?;
        // A job that is vacating may still store its outputs.
        let told_to_stop = async {
            match self.direction {
                UrlDirection::Input => starter.told_to_leave().await,
                UrlDirection::Output => starter.told_to_die().await,
            }
        };
        let interruption = tokio::select! {
            () = process.exited_or_signalled() => {
                process.outside_signal().map(|signal| evict_for_signal(self.sandbox, signal))
            }
            reason = told_to_stop => Some(reason),
            () = tokio::time::sleep(starter.settings.starter.plugin_timeout) => {
                let details = format!("{} timed out: it outlasted MAX_FILE_TRANSFER_PLUGIN_LIFETIME", self.plugin.name());
                Some(self.direction.failure(&details, Errno::TIME.raw_os_error().into()))
            }
        };
        if let Some(reason) = interruption {
            process.signal_all(Signal::KILL);
            process.wait().await;
            return Err(reason);
        }
        let exit = process.wait().await;
        Ok((process, exit))
    }

    /// A plugin is confined as its job is. One of the worker's own can also read itself and the worker's CA certificates.
    fn launch_spec(&self, arguments: Vec<String>) -> Result<LaunchSpec, StopReason> {
        let mut spec = confined_launch(self.sandbox)?;
        self.plugin.set_command(&mut spec, arguments);
        let is_jobs_own = self.plugin.program.starts_with(self.sandbox.scratch);
        if !is_jobs_own && let Some(view) = &mut spec.view {
            // Only the worker's own variables may widen what a plugin sees.
            for paths in CA_VARIABLES.iter().filter_map(env::var_os) {
                for path in env::split_paths(&paths).filter(|path| path.is_absolute()) {
                    view.allow_reading(path);
                }
            }
            view.allow_reading(self.plugin.program.clone());
        }
        Ok(spec)
    }

    fn cannot_launch(&self, reason: StopReason) -> StopReason {
        // A job that has spoilt its own folder would do so on any worker.
        let path_errors = [Errno::ACCESS, Errno::LOOP, Errno::NOENT, Errno::NOTDIR];
        let is_jobs_fault = self.direction == UrlDirection::Output
            && reason.code != HoldCode::FAILED_TO_CREATE_PROCESS
            && path_errors.iter().any(|errno| i64::from(errno.raw_os_error()) == reason.subcode);
        self.direction.failure(&reason.message, if is_jobs_fault { reason.subcode } else { PLUGIN_EXEC_FAILED })
    }
}

impl UrlDirection {
    fn failure(self, details: &str, subcode: i64) -> StopReason {
        let (code, summary) = match self {
            Self::Input => (HoldCode::TRANSFER_INPUT_ERROR, "Transfer input files failure"),
            Self::Output => (HoldCode::TRANSFER_OUTPUT_ERROR, "Transfer output files failure"),
        };
        StopReason::new(code, format!("{summary} at the execution point. Details: {details}")).with_subcode(subcode)
    }
}

/// Reads a plugin's reports. It removes both files, so that neither becomes an output.
fn take_reports(infile: &Path, outfile: &Path) -> io::Result<Vec<PluginReport>> {
    let file = job_files::open(outfile);
    for path in [infile, outfile] {
        // The plugin may have removed it itself.
        let _ = fs::remove_file(path);
    }
    let mut bytes = Vec::new();
    file?.take(MAX_REPORTS_BYTES).read_to_end(&mut bytes)?;
    Ok(PluginReport::read_all(&text_from_bytes(&bytes)))
}

/// A plugin has failed unless it both exited with 0 and reported success for every file.
fn find_failure(
    plugin: &str,
    status: ExitStatus,
    requests: &[PluginRequest],
    reports: &[PluginReport],
) -> Option<PluginFailure> {
    let url = |index: usize| without_secrets(&requests[index].url);
    let unreported = |index| format!("{plugin} ended with {status}, and reported no result for {}", url(index));
    let details = match judge_reports(requests, reports) {
        PluginVerdict::AllMoved if status.success() => return None,
        PluginVerdict::AllMoved => format!("{plugin} ended with {status}"),
        PluginVerdict::NoReports => {
            let subcode = status.signal().map_or(PLUGIN_NO_RESULT, i64::from);
            return Some(PluginFailure { details: unreported(0), subcode });
        }
        PluginVerdict::Unreported { transfer } => unreported(transfer),
        PluginVerdict::Failed { transfer, error } => {
            let error = error.unwrap_or("it did not report TransferSuccess = true".into());
            // The first cut bounds the work of redacting.
            let error = &error[..error.floor_char_boundary(8 * MAX_ERROR_BYTES)];
            let mut error = redact(error, requests.iter().map(|request| &*request.url));
            error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
            match transfer.map(url) {
                Some(url) if !error.contains(&url) => format!("{plugin} failed for {url}: {error}"),
                _ => format!("{plugin} failed: {error}"),
            }
        }
    };
    Some(PluginFailure { details, subcode: exit_subcode(status) })
}

/// As in HTCondor, the subcode is the signal, or the exit code times 256.
fn exit_subcode(status: ExitStatus) -> i64 {
    status.signal().unwrap_or(status.code().unwrap_or(0) << 8).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subcode_follows_the_exit_and_the_reports_and_the_reason_has_no_secret() {
        const GOOD: &str = "[ TransferSuccess = true ]";
        const BAD: &str = r#"[ TransferSuccess = false; TransferError = "no x://me:hushed@host/f?token=hushed" ]"#;
        let transfer = PluginRequest { url: "x://me:hushed@host/f?token=hushed".into(), file: "f".into() };
        for (wait_status, reports, expected) in [
            (0, [GOOD, GOOD], None),
            (0, [GOOD, BAD], Some(0)),
            (0, [GOOD, ""], Some(0)),
            (0, ["", ""], Some(PLUGIN_NO_RESULT)),
            (1 << 8, ["garbage", ""], Some(PLUGIN_NO_RESULT)),
            (32 << 8, [GOOD, GOOD], Some(32 << 8)),
            (1 << 8, [BAD, ""], Some(1 << 8)),
            (9, ["", ""], Some(9)),
            (11 | 0x80, [GOOD, GOOD], Some(11)),
        ] {
            let transfers = [transfer.clone(), transfer.clone()];
            let reports = PluginReport::read_all(&reports.concat());
            let failure = find_failure("plugin", ExitStatus::from_raw(wait_status), &transfers, &reports);
            assert_eq!(failure.as_ref().map(|failure| failure.subcode), expected, "{failure:?}");
            assert!(failure.is_none_or(|failure| !failure.details.contains("hushed")));
        }
    }
}
