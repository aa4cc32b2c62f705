//! Activation plugins for a job's URLs, as the job's user, and judging what they report.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use eyrie_classad::{bytes_from_text, text_from_bytes, text_from_os};
use eyrie_exec::{ProcessUsage, ProgramExit};
use eyrie_transfer::TransferUrl;
use eyrie_urls::http::CA_VARIABLES;
use eyrie_urls::{PluginReport, PluginRequest, PluginVerdict, judge, redact, without_secrets};
use nix::libc::{EACCES, ELOOP, ENOENT, ENOTDIR, ETIME, O_NOFOLLOW, O_NONBLOCK};
use rustix::process::Signal;

use super::JobSandbox;
use crate::acting_as;
use crate::order::{Cause, code};
use crate::plugins::Plugin;
use crate::process::{JobProcess, own_environment};

/// The most files for one call of a plugin, so that its reports fit in `MAX_REPORTS` bytes.
const MAX_BATCH: usize = 2000;
const MAX_REPORTS: u64 = 16 << 20;
/// A plugin's message is cut to this many bytes.
const MAX_REASON: usize = 1000;

/// HTCondor's subcodes for a worker whose plugin is at fault. With them a job goes back to idle, and is not held.
const PLUGIN_NOT_FOUND: i64 = -1001;
const PLUGIN_EXEC_FAILED: i64 = -1003;
const PLUGIN_NO_RESULT: i64 = -1004;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    In,
    Out,
}

impl JobSandbox<'_> {
    pub(super) async fn move_urls(&self, urls: &[TransferUrl], direction: Direction) -> Result<(), Cause> {
        if urls.is_empty() {
            return Ok(());
        }
        let plugins = self.run.startd.plugins.read().and_those_of(self.job, &self.folder);
        let mut by_plugin = BTreeMap::<_, Vec<_>>::new();
        for TransferUrl { url, file } in urls {
            let missing = |scheme| failure(direction, &format!("no plugin knows {scheme}:// URLs"), PLUGIN_NOT_FOUND);
            let plugin = plugins.find(url).map_err(missing)?;
            let file = text_from_os(file).into();
            by_plugin.entry(plugin).or_default().push(PluginRequest { url: url.clone(), file });
        }
        for (plugin, transfers) in by_plugin {
            if plugin.takes_many {
                for batch in transfers.chunks(MAX_BATCH) {
                    Box::pin(self.move_many(plugin, batch, direction)).await?;
                }
            } else {
                for transfer in &transfers {
                    Box::pin(self.move_one(plugin, transfer, direction)).await?;
                }
            }
        }
        Ok(())
    }

    /// With a plugin of the old kind, which has only its exit status to report by.
    async fn move_one(&self, plugin: &Plugin, transfer: &PluginRequest, direction: Direction) -> Result<(), Cause> {
        let PluginRequest { url, file } = transfer.clone();
        let arguments = if direction == Direction::In { vec![url, file] } else { vec![file, url] };
        let (process, ended) = self.run_plugin(plugin, arguments, direction).await?;
        let status = ended.status;
        if status.success() {
            // A plugin that traps a signal may exit with 0 and half a file.
            let doubt = ended.doubt(self.run.settings.jobs.program.eviction_window, &ProcessUsage::default());
            return process.outside_signal_within(doubt).await.map_or(Ok(()), |signal| Err(self.evict(signal)));
        }
        let why = format!("{} ended with {status} for {}", plugin.name(), without_secrets(&transfer.url));
        Err(self.unless_evicted(&process, failure(direction, &why, subcode(status))).await)
    }

    async fn move_many(&self, plugin: &Plugin, transfers: &[PluginRequest], direction: Direction) -> Result<(), Cause> {
        let name = format!(".plugin.{:x}", fastrand::u64(..));
        let [infile, outfile] = ["in", "out"].map(|end| self.folder.join(format!("{name}.{end}")));
        let mut arguments = Vec::from_iter(plugin.command().map(String::from));
        arguments.extend(["-infile".into(), text_from_os(&infile).into()]);
        arguments.extend(["-outfile".into(), text_from_os(&outfile).into()]);
        arguments.extend((direction == Direction::Out).then(|| "-upload".into()));

        let list = String::from_iter(transfers.iter().map(PluginRequest::to_string));
        let files = [(infile.clone(), list), (outfile.clone(), String::new())];
        let written = acting_as(&self.account, move || files.iter().try_for_each(|(path, text)| create(path, text)));
        written.await.map_err(|why| {
            let errno = why.raw_os_error().unwrap_or(0).into();
            failure(direction, &format!("cannot write the list for a plugin: {why}"), errno)
        })?;

        let ended = self.run_plugin(plugin, arguments, direction).await;
        let reports = acting_as(&self.account, move || take_reports(infile, outfile)).await.unwrap_or_default();
        let (process, ended) = ended?;
        match explain(&plugin.name(), ended.status, transfers, &reports) {
            Some((why, subcode)) => Err(self.unless_evicted(&process, failure(direction, &why, subcode)).await),
            None => Ok(()),
        }
    }

    /// A signal for all of the worker's processes may make a plugin fail in any way before it reaches the supervisor.
    async fn unless_evicted(&self, process: &JobProcess, failure: Cause) -> Cause {
        self.eviction_within(process, self.run.settings.jobs.program.eviction_window).await.unwrap_or(failure)
    }

    async fn run_plugin(
        &self,
        plugin: &Plugin,
        arguments: Vec<String>,
        way: Direction,
    ) -> Result<(JobProcess, ProgramExit), Cause> {
        // Only the worker's own variables may widen what a plugin sees.
        let named = CA_VARIABLES.iter().filter_map(std::env::var_os);
        let trusted = named.flat_map(|paths| Vec::from_iter(std::env::split_paths(&paths)));
        let readable = Vec::from_iter(trusted.filter(|path| path.is_absolute()));
        let mut launch = self.confined_plugin(&plugin.program, &readable)?;
        launch.arguments = arguments;
        launch.environment = plugin.environment(std::mem::take(&mut launch.environment), own_environment());
        let mut process = self.run.startd.launcher.launch(launch).await.map_err(|cause| {
            // A job that has spoilt its own folder would do so on any worker.
            let is_jobs_fault = way == Direction::Out
                && cause.code != code::CANNOT_START
                && [EACCES, ELOOP, ENOENT, ENOTDIR].map(i64::from).contains(&cause.subcode);
            failure(way, &cause.text, if is_jobs_fault { cause.subcode } else { PLUGIN_EXEC_FAILED })
        })?;
        let interruption = tokio::select! {
            () = process.exited_or_signalled() => process.outside_signal().map(|signal| self.evict(signal)),
            cause = self.run.interrupted(way == Direction::In) => Some(cause),
            () = tokio::time::sleep(self.run.settings.jobs.plugin_timeout) => {
                let why = format!("{} timed out: it outlasted MAX_FILE_TRANSFER_PLUGIN_LIFETIME", plugin.name());
                Some(failure(way, &why, ETIME.into()))
            }
        };
        if interruption.is_some() {
            process.signal_all(Signal::KILL);
        }
        let ended = process.wait().await;
        interruption.map_or(Ok((process, ended)), Err)
    }
}

/// The list holds the URLs' secrets, so only the job's user may read it.
fn create(path: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(&bytes_from_text(text))
}

/// Removes both files, so that neither becomes an output.
fn take_reports(infile: PathBuf, outfile: PathBuf) -> io::Result<Vec<PluginReport>> {
    let file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&outfile);
    // The plugin may have removed them itself.
    let _ = (fs::remove_file(infile), fs::remove_file(outfile));
    let mut text = Vec::new();
    file?.take(MAX_REPORTS).read_to_end(&mut text)?;
    Ok(PluginReport::read_all(&text_from_bytes(&text)))
}

/// The reason and the subcode, unless the plugin both exited with 0 and reported success for every file.
fn explain(
    plugin: &str,
    status: ExitStatus,
    transfers: &[PluginRequest],
    reports: &[PluginReport],
) -> Option<(String, i64)> {
    let url = |index: usize| without_secrets(&transfers[index].url);
    let why = match judge(transfers, reports) {
        PluginVerdict::AllMoved if status.success() => return None,
        PluginVerdict::AllMoved => format!("{plugin} ended with {status}"),
        PluginVerdict::NoReports => {
            let subcode = status.signal().map_or(PLUGIN_NO_RESULT, i64::from);
            return Some((format!("{plugin} ended with {status}, and reported no result for {}", url(0)), subcode));
        }
        PluginVerdict::Unreported { transfer } => {
            format!("{plugin} ended with {status}, and reported no result for {}", url(transfer))
        }
        PluginVerdict::Failed { transfer, error } => {
            let error = error.unwrap_or("it did not report TransferSuccess = true".into());
            let error = &error[..error.floor_char_boundary(8 * MAX_REASON)];
            let mut error = redact(error, transfers.iter().map(|transfer| &*transfer.url));
            error.truncate(error.floor_char_boundary(MAX_REASON));
            match transfer.map(url).filter(|url| !error.contains(url)) {
                Some(url) => format!("{plugin} failed for {url}: {error}"),
                None => format!("{plugin} failed: {error}"),
            }
        }
    };
    Some((why, subcode(status)))
}

/// As in HTCondor, the signal, or the exit code times 256.
fn subcode(status: ExitStatus) -> i64 {
    status.signal().unwrap_or(status.code().unwrap_or(0) << 8).into()
}

fn failure(direction: Direction, why: &str, subcode: i64) -> Cause {
    let (code, files) =
        if direction == Direction::In { (code::INPUT_TRANSFER, "input") } else { (code::OUTPUT_TRANSFER, "output") };
    Cause::new(code, format!("Transfer {files} files failure at the execution point. Details: {why}")).with(subcode)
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
            let explained = explain("plugin", ExitStatus::from_raw(wait_status), &transfers, &reports);
            assert_eq!(explained.as_ref().map(|(_, subcode)| *subcode), expected, "{explained:?}");
            assert!(explained.is_none_or(|(why, _)| !why.contains("hushed")));
        }
    }
}
