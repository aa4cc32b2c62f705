//! A job's inputs and outputs. Each transfer is a connection of its own to the schedd.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, bytes_from_text, text_from_os};
use eyrie_host::Instant;
use eyrie_job::attr;
use eyrie_transfer::{ExecuteSandbox, FileCatalog, OutputOccasion, OutputSet, OutsideOutput, TransferFailure};
use eyrie_wire::{Command, Stream};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use rustix::process::Signal;

use super::JobSandbox;
use super::shadow::{Answered, Contact, lapse};
use super::urls::Direction;
use crate::acting_as;
use crate::order::{Cause, code};
use crate::process::LaunchSpec;

pub(super) const JOB_AD: &str = ".job.ad";
pub(super) const MACHINE_AD: &str = ".machine.ad";
/// For outputs whose connection fails, since the job's work is lost otherwise.
const ATTEMPTS: u32 = 6;
/// How long after the inputs a stock shadow may still be busy with them.
const SETTLING: Duration = Duration::from_secs(10);
/// How long the streams of a command that was killed may take to reach the schedd.
const STREAMS_TIMEOUT: Duration = Duration::from_secs(10);
/// The outputs that one process copies, which keeps its arguments within the kernel's limit.
const COPIES_AT_ONCE: usize = 200;
/// Takes a path, the path for its copy, and whether the job names it; and so on. A copy gets its name only when it is whole.
/// The status is 1 if a named one could not be copied, and over 128 if a signal ended a copy.
const COPY_SCRIPT: &str = r#"PATH=/usr/bin:/bin:$PATH status=0
copy_tree='for it do if [ -d "$it" ]; then mkdir -p "$0/$it"; else cp "$it" "$0/$it"; fi || exit; done'
while [ $# -gt 0 ]; do
    if [ -f "$1" ] || [ "$1" -ef /dev/null ]; then mkdir -p "${2%/*}" && cp "$1" "$2.part" && mv "$2.part" "$2"
    elif [ -d "$1" ] && "$3"; then
        (cd "$1" && find -L . \( -type d -o -type f \) -exec sh -c "$copy_tree" "$2.part" {} +) && mv "$2.part" "$2"
    fi
    case $?:$3 in 0:* | ?:false) ;; 129:* | 1[3-9]?:*) exit 143 ;; *) status=1 ;; esac
    [ ! -e "$2.part" ] || rm -rf "$2.part"
    shift 3
done
exit $status"#;

impl JobSandbox<'_> {
    /// Gives what the scratch folder then holds.
    pub(super) async fn bring_inputs(&self) -> Result<Arc<FileCatalog>, Cause> {
        let received = async {
            let Some(files) = &self.files else { return Ok(Vec::new()) };
            files.receive_inputs(&mut self.dial(Command::FILETRANS_UPLOAD).await?).await.map_err(cause)
        };
        let urls = tokio::select! {
            biased;
            cause = self.run.interrupted(true) => return Err(cause),
            urls = received => urls?,
        };
        if !urls.is_empty() {
            // Plugins read the two ads.
            self.furnish().await?;
            self.move_urls(&urls, Direction::In).await?;
            if let Some(files) = &self.files {
                files.count_urls(&urls, true).await;
            }
        }
        self.furnish().await
    }

    /// Which outputs are sent once the program has ended so, if any are.
    pub(super) fn occasion(&self, status: ExitStatus, interruption: Option<&Cause>) -> Option<OutputOccasion> {
        let is_set_to =
            |when: &str| self.job.string(attr::WHEN_TO_TRANSFER_OUTPUT).is_some_and(|it| it.eq_ignore_ascii_case(when));
        let has_succeeded = status.code().map(i64::from) == self.job.int(attr::JOB_SUCCESS_EXIT_CODE).or(Some(0));
        // HTCondor takes `success_exit_code` for ON_SUCCESS, so a run that is to be retried is not held for a missing output.
        let names_success = self.job.int(attr::JOB_SUCCESS_EXIT_CODE).is_some() && !self.files.as_ref()?.is_command();
        Some(match interruption {
            Some(_) if self.files.as_ref()?.is_command() => OutputOccasion::Streams,
            Some(cause) if !is_set_to("ON_EXIT_OR_EVICT") || cause.holds() => return None,
            Some(_) if self.job.boolean(attr::SPOOL_ON_EVICT) == Some(false) => OutputOccasion::FinalEviction,
            Some(_) => OutputOccasion::Eviction,
            None if (is_set_to("ON_SUCCESS") || names_success) && !has_succeeded => {
                let has_streams = self.files.as_ref()?.streams().iter().any(Option::is_some);
                (has_streams || self.job.attribute("FailureFiles").is_some()).then_some(OutputOccasion::Failure)?
            }
            None => OutputOccasion::Exit,
        })
    }

    pub(super) async fn send_outputs(
        &self,
        mut ready: Answered,
        inputs_came: Instant,
        catalog: &Arc<FileCatalog>,
        occasion: OutputOccasion,
    ) -> Result<(), Cause> {
        let Some(files) = &self.files else { return Ok(()) };
        let mut attempt = 1;
        let mut stored = None;
        loop {
            let outputs = self.list_outputs(files, catalog, occasion).await?;
            if stored.is_none() {
                let moved = self.move_urls(&outputs.urls, Direction::Out).await;
                // The job will run again, and must not find this run's outputs in place of its inputs.
                if occasion == OutputOccasion::Exit && moved.as_ref().is_err_and(|cause| cause.code == code::SHUTDOWN) {
                    return moved;
                }
                if moved.is_ok() && !outputs.urls.is_empty() {
                    files.count_urls(&outputs.urls, false).await;
                }
                stored = Some(moved);
            }
            let top_names = outputs.top_names(&files.streams());
            let interrupted = async {
                let cause = self.run.interrupted(false).await;
                // They are small, and they may say why the job had to be killed.
                if occasion == OutputOccasion::Streams {
                    tokio::time::sleep(STREAMS_TIMEOUT).await;
                }
                cause
            };
            let sent = async {
                // A schedd that has restarted has a new key for the transfer.
                ready.await.map_err(|_| lapse())?;
                self.let_shadow_settle(inputs_came).await;
                files.send_outputs(&mut self.dial(Command::FILETRANS_DOWNLOAD).await?, outputs).await.map_err(cause)
            };
            let outcome = tokio::select! {
                biased;
                cause = interrupted => return Err(cause),
                outcome = sent => outcome,
            };
            if let Some(top_names) = top_names.filter(|_| outcome.is_ok()) {
                self.run.usage.send_modify(|usage| *usage = usage.edit().set("SpooledOutputFiles", top_names).build());
            }
            match outcome {
                Err(cause) if cause.code == code::REQUEUE && attempt < ATTEMPTS => {}
                outcome => return stored.unwrap_or(Ok(())).and(outcome.map(drop)),
            }
            tokio::select! {
                cause = self.run.interrupted(false) => return Err(cause),
                () = tokio::time::sleep(Duration::from_millis(250 << attempt)) => attempt += 1,
            }
            ready = self.shadow.report_usage(self.run.usage.borrow().clone());
        }
    }

    /// The worker's rights may reach files that are hidden from the job. So an output that leads out of the scratch folder is
    /// first copied into it, by a process that sees exactly what the job did.
    async fn list_outputs(
        &self,
        files: &ExecuteSandbox,
        catalog: &Arc<FileCatalog>,
        occasion: OutputOccasion,
    ) -> Result<OutputSet, Cause> {
        let outputs = files.list_outputs(catalog, occasion).await;
        if outputs.borrowed.is_empty() {
            return Ok(outputs);
        }
        let mut are_copied = true;
        for batch in outputs.borrowed.chunks(COPIES_AT_ONCE) {
            are_copied &= Box::pin(self.copy_as_job(batch)).await?;
        }
        let mut outputs = files.list_outputs(catalog, occasion).await;
        if let Some(lost) = outputs.borrowed.iter().find(|it| !are_copied && it.is_named) {
            let path = lost.path.display();
            outputs.fail(format!("cannot copy what {path} leads to; have the job copy it into its scratch folder"));
        }
        Ok(outputs)
    }

    /// False if one that the job names could not be copied.
    async fn copy_as_job(&self, outputs: &[OutsideOutput]) -> Result<bool, Cause> {
        let mut launch = LaunchSpec { program: "/bin/sh".into(), ..self.confined()? };
        launch.arguments.extend(["-c", COPY_SCRIPT, "sh"].map(Into::into));
        for OutsideOutput { path, copy, is_named } in outputs {
            launch.arguments.extend([text_from_os(path).into(), text_from_os(copy).into(), is_named.to_string()]);
        }
        let mut process = match self.run.startd.launcher.launch(launch).await {
            Err(cause) if cause.holds() => return Ok(false),
            launched => launched?,
        };
        let interruption = tokio::select! {
            () = process.exited() => None,
            cause = self.run.interrupted(false) => Some(cause),
        };
        if interruption.is_some() {
            process.signal_all(Signal::KILL);
        }
        match (process.wait().await.status.code(), interruption) {
            (_, Some(cause)) => Err(cause),
            (Some(status @ 0..128), None) => Ok(status == 0),
            _ => Err(Cause::new(code::REQUEUE, "A signal ended the worker's copying of the job's outputs")),
        }
    }

    /// A stock shadow dies, and the job runs again, if outputs come before it has reaped the process that sent the inputs.
    pub(super) async fn let_shadow_settle(&self, inputs_came: Instant) {
        let is_stock = !self.job.string("ShadowVersion").is_some_and(|it| it.contains("BuildID: eyrie-"));
        let mut pause = Duration::from_millis(2);
        while is_stock
            && inputs_came.elapsed() < SETTLING
            && self.shadow.ask_for_job().await.is_some_and(|job| job.boolean("TransferringInput") != Some(false))
        {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    async fn dial(&self, command: Command) -> Result<Stream, Cause> {
        let Contact { address, key, session } = self.shadow.contact.borrow().clone();
        let failed = |why: String| {
            Cause::new(code::REQUEUE, format!("The worker cannot reach the schedd for the job's files: {why}"))
        };
        let address = address.ok_or_else(|| failed("it gave no TransferSocket".into()))?;
        let mut stream = self
            .run
            .startd
            .daemon
            .dial(&address, command, session.as_ref())
            .await
            .map_err(|why| failed(why.to_string()))?;
        stream.send(stream.message().secret(&key)).await.map_err(|why| failed(why.to_string()))?;
        Ok(stream)
    }

    /// Writes the two ads, and lets the programs that came be run.
    async fn furnish(&self) -> Result<Arc<FileCatalog>, Cause> {
        let folder = self.folder.clone();
        let files = self.files.clone();
        let slot = self.run.slot.clone();
        let job = self.job_ad_for_file();
        let plugins = self.job.string(attr::TRANSFER_PLUGINS).unwrap_or_default();
        let plugins = plugins.split(';').filter_map(|entry| Some(self.arrived(entry.split_once('=')?.1.trim())));
        let programs = Vec::from_iter(plugins.chain([self.program()]).filter(|it| it.parent() == Some(&folder)));
        let private = if self.run.startd.launcher.can_isolate() { self.view().folders() } else { Vec::new() };
        let furnish = move || {
            write_ad(&folder.join(JOB_AD), &job)?;
            write_ad(&folder.join(MACHINE_AD), &slot)?;
            // One that is missing is reported when it is run.
            let opened = programs
                .iter()
                .flat_map(|it| File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(it));
            let files_only = opened.filter(|file| file.metadata().is_ok_and(|it| it.is_file()));
            files_only.for_each(|file| _ = file.set_permissions(PermissionsExt::from_mode(0o755)));
            private.iter().try_for_each(fs::create_dir_all)?;
            Ok(files.map(|files| files.catalog()).unwrap_or_default().into())
        };
        let furnished = acting_as(&self.account, furnish).await;
        furnished.map_err(|why| {
            Cause::new(code::NO_SCRATCH, format!("The worker cannot write in the job's scratch folder: {why}"))
        })
    }
}

/// In place of whatever has that name, which could be a link.
fn write_ad(path: &Path, ad: &Ad) -> io::Result<()> {
    let mut file = File::create_new(path).or_else(|_| fs::remove_file(path).and_then(|()| File::create_new(path)))?;
    file.write_all(&bytes_from_text(&ad.to_string()))
}

fn cause(failure: TransferFailure) -> Cause {
    Cause::new(if failure.try_again { code::REQUEUE } else { failure.code }, failure.reason).with(failure.subcode)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_copy_is_whole_or_absent_and_a_dead_link_does_not_spoil_a_folder() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().join(name);
        fs::create_dir_all(path("tree/sub")).unwrap();
        fs::write(path("tree/sub/file"), "a").unwrap();
        symlink("gone", path("tree/dead")).unwrap();
        let copy = |from: &str, to: &str, is_named: &str| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", COPY_SCRIPT, "sh"]).args([path(from), path(to)]).arg(is_named);
            (shell.output().unwrap().status.code(), path(to).exists())
        };
        assert_eq!(copy("tree", "copies/tree", "true"), (Some(0), true));
        assert_eq!(fs::read_to_string(path("copies/tree/sub/file")).unwrap(), "a");
        assert_eq!(copy("tree/sub/file", "copies/file", "false"), (Some(0), true));
        assert_eq!(copy("tree", "copies/unnamed", "false"), (Some(0), false));
        assert_eq!(copy("tree/dead", "copies/dead", "true"), (Some(0), false));
        assert_eq!(copy("tree/sub/file", "copies/file/blocked", "true"), (Some(1), false));
        assert_eq!(copy("tree/sub/file", "copies/file/blocked", "false"), (Some(0), false));
    }
}
