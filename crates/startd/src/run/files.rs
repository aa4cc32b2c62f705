//! A job's inputs and outputs. Each transfer is a connection of its own to the schedd.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_transfer::{Catalog, Failure, Occasion};
use eyrie_wire::{Command, Stream};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tokio::time::Instant;

use super::Site;
use super::shadow::{Answered, Contact, lapse};
use super::urls::Direction;
use crate::acting_as;
use crate::order::{Cause, code};

pub(super) const JOB_AD: &str = ".job.ad";
pub(super) const MACHINE_AD: &str = ".machine.ad";
/// For outputs whose connection fails, since the job's work is lost otherwise.
const ATTEMPTS: u32 = 6;
/// How long after the inputs a stock shadow may still be busy with them.
const SETTLING: Duration = Duration::from_secs(10);

impl Site<'_> {
    /// Gives what the scratch folder then holds.
    pub(super) async fn bring_inputs(&self) -> Result<Arc<Catalog>, Cause> {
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
        }
        self.furnish().await
    }

    pub(super) async fn send_outputs(
        &self,
        mut ready: Answered,
        inputs_came: Instant,
        catalog: &Arc<Catalog>,
        occasion: Occasion,
    ) -> Result<(), Cause> {
        let Some(files) = &self.files else { return Ok(()) };
        let (mut attempt, mut stored) = (1, None);
        loop {
            let outputs = files.list_outputs(catalog, occasion).await;
            if stored.is_none() {
                stored = Some(self.move_urls(&outputs.urls, Direction::Out).await);
            }
            let sent = async {
                // A schedd that has restarted has a new key for the transfer.
                ready.await.map_err(|_| lapse())?;
                self.let_shadow_settle(inputs_came).await;
                files.send_outputs(&mut self.dial(Command::FILETRANS_DOWNLOAD).await?, outputs).await.map_err(cause)
            };
            let outcome = tokio::select! {
                biased;
                cause = self.run.interrupted(false) => return Err(cause),
                outcome = sent => outcome,
            };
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

    /// A stock shadow dies, and the job runs again, if outputs come before it has reaped the process that sent the inputs.
    async fn let_shadow_settle(&self, inputs_came: Instant) {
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
    async fn furnish(&self) -> Result<Arc<Catalog>, Cause> {
        let (folder, files, slot, job) =
            (self.folder.clone(), self.files.clone(), self.run.slot.clone(), self.job_ad_for_file());
        let plugins = self.job.string("TransferPlugins").unwrap_or_default();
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
    file.write_all(ad.to_string().as_bytes())
}

fn cause(failure: Failure) -> Cause {
    Cause::new(if failure.try_again { code::REQUEUE } else { failure.code }, failure.reason).with(failure.subcode)
}
