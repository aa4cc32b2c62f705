//! The access point's side of a job's transfers.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, path_from_text, text_from_os};
use eyrie_job::{HoldCode, attr};
use eyrie_wire::{Stream, Version};
use rustix::fs::{CWD, Mode, OFlags};

use crate::command::{SCRIPT_PREFIX, STDIN_SUFFIX};
use crate::destination::ReceivePurpose;
use crate::directory_access::DirectoryAccess;
use crate::go_ahead::{GoAhead, TransferProgress};
use crate::job_files::{JobFiles, STREAMS};
use crate::limits::MAX_NOTES;
use crate::listing::FileListing;
use crate::open::open_as_user;
use crate::outcome::{SandboxKind, TransferError, TransferFailure, TransferTotals, one_line};
use crate::owner::{FileOwner, OwnerRights};
use crate::rate_limit::RateLimitedLink;
use crate::reader::DiskSource;
use crate::receiver::{self, ReceiveLimits};
use crate::transfer_queue::TransferQueue;
use crate::writer::DiskSink;
use crate::{partial_files, sender, spool};

/// Older starters want every executable under one name.
const KEEPS_EXECUTABLE_NAME: Version = Version(10, 6, 0);
const WORKER: &str = "execution point";
const TOOL: &str = "client";

/// One job's files on the access point. Making one costs no work, and a job should have one transfer at a time.
///
/// Each transfer starts at a message's boundary, and on success leaves the stream at one. Dropping it stops it.
pub struct SubmitSandbox {
    job: JobFiles,
    owner: FileOwner,
}

/// The circumstances of one transfer.
pub struct TransferContext<'a> {
    pub queue: &'a TransferQueue,
    /// The link that the transfer shares with others, if the peer is at a distant site.
    pub link: Option<&'a RateLimitedLink>,
    /// The default stands for a current release.
    pub peer_version: Version,
    /// The slot or the client, for a failure's reason.
    pub peer_name: &'a str,
    /// This host, for a failure's reason.
    pub own_name: &'a str,
    pub progress: &'a mut (dyn FnMut(TransferProgress) + Send),
}

impl SubmitSandbox {
    /// `spool_folder` need not exist until something is to be put in it. The owner must then be able to write it.
    pub fn new(job: &Ad, spool_folder: impl Into<PathBuf>, rights: Arc<dyn OwnerRights>) -> Self {
        let job = JobFiles::new(job.clone(), spool_folder.into());
        Self { owner: FileOwner { name: job.owner().into(), rights }, job }
    }

    /// Limits the job's files to the folders that the administrator allows.
    pub fn with_directory_access(mut self, policy: &DirectoryAccess) -> Self {
        self.job.directory_access = policy.clone();
        self
    }

    /// Changes the ad that a starter gets, so that it sends the streams of a command that is stopped.
    ///
    /// The queue's ad cannot ask for that, since any other schedd would start the next run from what this one left.
    pub fn ask_for_streams(&self, ad: &mut AdBuilder) {
        if self.job.is_command() {
            ad.set(attr::WHEN_TO_TRANSFER_OUTPUT, "ON_EXIT_OR_EVICT").remove(attr::TRANSFER_OUTPUT_REMAPS);
        }
    }

    /// Answers `FILETRANS_UPLOAD` from a starter.
    pub async fn send_inputs(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
    ) -> Result<TransferTotals, TransferFailure> {
        let is_old = context.peer_version != Version::default() && context.peer_version < KEEPS_EXECUTABLE_NAME;
        // A job whose outputs could not come back should not run.
        let allowed = self.job.check_encryption(stream, &[attr::ENCRYPT_INPUT_FILES, attr::ENCRYPT_OUTPUT_FILES]);
        let job = self.job.clone();
        let list = move || allowed.and_then(|()| FileListing::of_inputs(&job, is_old.then_some("condor_exec.exe")));
        let source = DiskSource::list(&self.owner, self.job.max_bytes(attr::MAX_TRANSFER_INPUT_MB), list).await;
        self.send(stream, context, source, SandboxKind::Input, WORKER).await
    }

    /// Answers `FILETRANS_DOWNLOAD` from a starter. Intermediate outputs go to the spool folder, all of them or none.
    pub async fn receive_outputs(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
    ) -> Result<TransferTotals, TransferFailure> {
        let max_bytes = self.job.max_bytes(attr::MAX_TRANSFER_OUTPUT_MB);
        let limits =
            ReceiveLimits { max_bytes, accepts_proxy: false, peer_runs_plugins: self.job.stores_outputs_at_urls() };
        let moved =
            self.receive(stream, context, limits, ReceivePurpose::FinalOutputs, SandboxKind::Output, WORKER).await?;
        if self.job.is_command() && !moved.notes.is_empty() {
            let job = self.job.clone();
            let notes = moved.notes.clone();
            // The caller puts the notes in the job's ad and log too.
            let _ = self.owner.act(move || append_to_errors(&job, &notes)).await;
        }
        Ok(moved)
    }

    /// Takes this job's inputs from `condor_submit -spool`, all of them or none.
    pub async fn receive_spooled(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
    ) -> Result<TransferTotals, TransferFailure> {
        let max_bytes = self.job.max_bytes(attr::MAX_TRANSFER_INPUT_MB);
        let limits = ReceiveLimits { max_bytes, accepts_proxy: true, ..ReceiveLimits::default() };
        let received =
            self.receive(stream, context, limits, ReceivePurpose::SpooledInputs, SandboxKind::Input, TOOL).await;
        received.map_err(|failure| match failure.code {
            HoldCode::MAX_TRANSFER_OUTPUT_SIZE_EXCEEDED => {
                let error = TransferError::too_large(SandboxKind::Input, max_bytes.unwrap_or(0));
                error.into_failure(SandboxKind::Input, "the access point", failure.totals)
            }
            _ => failure,
        })
    }

    /// Gives this job's outputs in the spool folder, and its log if that is there, to `condor_transfer_data`.
    pub async fn send_spooled(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
    ) -> Result<TransferTotals, TransferFailure> {
        let job = self.job.clone();
        let source = DiskSource::list(&self.owner, None, move || FileListing::of_spooled_outputs(&job)).await;
        self.send(stream, context, source, SandboxKind::Output, TOOL).await
    }

    /// `TransferIntermediate`, for the ad that a starter gets: what earlier runs left in the spool, if anything.
    ///
    /// Without it, a job that does not list its outputs loses those that its last run does not change.
    pub async fn intermediate_files(&self) -> std::io::Result<Option<String>> {
        let job = self.job.clone();
        let names = self.owner.act(move || spool::saved_by_runs(&job)).await;
        let names = names.map_err(|error| std::io::Error::other(error.detail))??;
        let names: Vec<_> = names.iter().map(text_from_os).collect();
        Ok((!names.is_empty()).then(|| names.join(",")))
    }

    /// For a job that has left the queue: removes the parts of outputs that a crash of the schedd left in its folders.
    pub async fn remove_partial_outputs(&self) {
        let job = self.job.clone();
        let Some(folder) = job.iwd() else { return };
        let streams = STREAMS.iter().filter_map(|(_, attribute)| job.file_attribute(attribute));
        let streams = streams.filter_map(|path| Some(folder.join(path_from_text(&path)).parent()?.to_owned()));
        let folders = Vec::from_iter(streams.chain([folder.clone()]));
        // Without the owner's rights, nothing was written either.
        let _ = self.owner.act(move || partial_files::remove_partial_files(&job, folders)).await;
    }

    /// For the last job of a command's cluster: removes the script that started it, and the copy of its standard input.
    pub async fn remove_script(&self) {
        let script = path_from_text(&self.job.file_attribute(attr::CMD).unwrap_or_default());
        let is_ours = script.file_name().is_some_and(|name| name.as_bytes().starts_with(SCRIPT_PREFIX.as_bytes()));
        if is_ours && script.is_absolute() {
            let mut stdin = script.clone().into_os_string();
            stdin.push(STDIN_SUFFIX);
            // The owner may have removed them already.
            let _ = self.owner.act(move || (fs::remove_file(script), fs::remove_file(stdin))).await;
        }
    }

    async fn send(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
        mut source: DiskSource,
        kind: SandboxKind,
        peer: &str,
    ) -> Result<TransferTotals, TransferFailure> {
        let mut moved = TransferTotals::default();
        let go_ahead = GoAhead::new(context.queue, &self.owner.name, context.link, context.progress);
        match sender::send(stream, go_ahead, kind == SandboxKind::Output, &mut source, &mut moved).await {
            Ok(()) => Ok(TransferTotals { notes: source.notes.iter().map(|note| one_line(note)).collect(), ..moved }),
            Err(error) => {
                let place = context.place(peer, true, error.is_at_peer);
                Err(error.into_failure(kind, &place, moved))
            }
        }
    }

    async fn receive(
        &self,
        stream: &mut Stream,
        context: TransferContext<'_>,
        limits: ReceiveLimits,
        purpose: ReceivePurpose,
        kind: SandboxKind,
        peer: &str,
    ) -> Result<TransferTotals, TransferFailure> {
        let mut moved = TransferTotals::default();
        let go_ahead = GoAhead::new(context.queue, &self.owner.name, context.link, context.progress);
        let mut sink = DiskSink::new(&self.job, &self.owner, purpose);
        let received = receiver::receive(stream, go_ahead, limits, &mut sink, &mut moved).await;
        moved.intermediate = matches!(sink.purpose, ReceivePurpose::IntermediateOutputs | ReceivePurpose::Streams);
        moved.notes.splice(..0, sink.notes.iter().take(MAX_NOTES).map(|note| one_line(note)));
        if sink.notes.len() > MAX_NOTES {
            moved.notes.push("more outputs were kept under other names".into());
        }
        match received {
            Ok(()) => Ok(moved),
            Err(error) => {
                let place = context.place(peer, false, error.is_at_peer);
                Err(error.into_failure(kind, &place, moved))
            }
        }
    }
}

/// Adds the notes to the job's standard error, where a shell would have complained.
fn append_to_errors(job: &JobFiles, notes: &[String]) -> io::Result<()> {
    let Some((folder, errors)) = job.iwd().zip(job.file_attribute(attr::ERR)) else { return Ok(()) };
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY;
    let mut file = File::from(open_as_user(CWD, folder.join(path_from_text(&errors)), flags, Mode::empty())?);
    job.allowed_folders().check(&file, None)?;
    file.write_all(String::from_iter(notes.iter().map(|note| format!("eyrie: {note}\n"))).as_bytes())
}

impl TransferContext<'_> {
    /// Words for a failure's reason, such as "access point A while sending files to execution point B".
    fn place(&self, peer: &str, we_send: bool, at_peer: bool) -> String {
        let us = format!("access point {}", self.own_name);
        let them = format!("{peer} {}", self.peer_name);
        let (failed, other) = if at_peer { (them, us) } else { (us, them) };
        let doing = if we_send == at_peer { "receiving files from" } else { "sending files to" };
        format!("{failed} while {doing} {other}")
    }
}
