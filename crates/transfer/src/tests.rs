//! Senders against receivers, over streams in memory and in temporary folders.

mod commands;
mod framing;
mod inputs;
mod names;
mod outputs;
mod queueing;
mod replacing;
mod scratch;
mod spooling;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_job::HoldCode;
use eyrie_wire::{Cipher, Protection, SessionKey, Stream, Version};
use tempfile::TempDir;

use crate::framing::TransferPiece;
use crate::go_ahead::GoAhead;
use crate::limits::CHUNK_SIZE;
use crate::outcome::TransferError;
use crate::receiver::{self, PieceSink, ReceiveLimits, TransferEnding};
use crate::sender::{self, PieceBatch, PieceSource};
use crate::*;

const STREAM_TIMEOUT: Duration = Duration::from_secs(20);

/// Our own rights, counting their uses.
#[derive(Default)]
struct CountedRights(AtomicUsize);

impl OwnerRights for CountedRights {
    fn act(&self, work: &mut dyn FnMut()) -> std::io::Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        work();
        Ok(())
    }
}

/// A folder with the job's `home` and `spool` in it, and the job.
struct TestJob {
    root: TempDir,
    job: Ad,
    rights: Arc<CountedRights>,
    sealed: bool,
    policy: DirectoryAccess,
}

impl TestJob {
    /// `lines` are the job's attributes, with `ROOT` for the folder.
    fn new(lines: &str) -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("home")).unwrap();
        let mut job =
            Self { root, job: Ad::default(), rights: Arc::default(), sealed: true, policy: DirectoryAccess::default() };
        job.set("Iwd = \"ROOT/home\"\nClusterId = 7\nProcId = 0\nStreamOut = false\nStreamErr = false");
        job.set(lines);
        job
    }

    fn set(&mut self, lines: &str) {
        let lines = lines.replace("ROOT", self.root.path().to_str().unwrap());
        let lines: Vec<_> = lines.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        self.job = self.job.edit().merge(&Ad::from_lines(&lines, &[]).unwrap().0).build();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(self.path(target), self.path(name)).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().mode() & 0o7777
    }

    /// Every name under the folder, without following links.
    fn tree(&self, folder: &str) -> Vec<String> {
        let top = self.path(folder);
        let mut names = Vec::new();
        let mut folders = vec![top.clone()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
                names.push(entry.path().strip_prefix(&top).unwrap().to_string_lossy().into_owned());
                folders.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            }
        }
        names.sort();
        names
    }

    fn sandbox(&self) -> SubmitSandbox {
        SubmitSandbox::new(&self.job, self.path("spool"), self.rights.clone()).with_directory_access(&self.policy)
    }

    /// Sends the inputs into a new folder `scratch`, as a run of the job begins.
    async fn start(&self, scratch: &str) -> TestRun {
        fs::create_dir(self.path(scratch)).unwrap();
        let sandbox = self.sandbox();
        let mut job = self.job.edit();
        sandbox.ask_for_streams(&mut job);
        let scratch = ExecuteSandbox::new(&job.build(), &self.path(scratch), self.rights.clone());
        let (mut near, mut far) = pair(true);
        let queue = TransferQueue::new(0, 0);
        let mut ignore = drop;
        let (sent, got) =
            tokio::join!(sandbox.send_inputs(&mut near, terms(&queue, &mut ignore)), scratch.receive_inputs(&mut far));
        sent.unwrap();
        assert!(got.unwrap().is_empty());
        TestRun { catalog: scratch.catalog().into(), sandbox, scratch }
    }

    /// How sending the inputs ended, and what a worker got.
    async fn inputs(&self) -> (Result<TransferTotals, TransferFailure>, RecordingSink) {
        let (mut near, far) = pair(self.sealed);
        let sandbox = self.sandbox();
        tokio::join!(
            async move { sandbox.send_inputs(&mut near, terms(&TransferQueue::new(0, 0), &mut drop)).await },
            collect(far)
        )
    }

    /// How receiving the outputs ended, here and at the worker.
    async fn outputs(
        &self,
        is_final: bool,
        script: impl Into<ScriptedSource>,
    ) -> (Result<TransferTotals, TransferFailure>, Result<(), TransferError>) {
        let (mut near, far) = pair(self.sealed);
        let sandbox = self.sandbox();
        let receive =
            async move { sandbox.receive_outputs(&mut near, terms(&TransferQueue::new(0, 0), &mut drop)).await };
        tokio::join!(receive, play(far, is_final, script.into()))
    }

    /// The reason for which the job is held after these final outputs.
    async fn refusal(&self, pieces: Vec<TransferPiece>) -> String {
        let (here, there) = self.outputs(true, pieces).await;
        let failure = here.unwrap_err();
        assert_eq!((failure.code.0, failure.try_again), (12, false), "{failure}");
        assert!(there.is_err_and(|fault| fault.is_at_peer && !fault.try_again));
        failure.reason
    }
}

/// Both ends of a job that is running.
struct TestRun {
    sandbox: SubmitSandbox,
    scratch: ExecuteSandbox,
    catalog: Arc<FileCatalog>,
}

impl TestRun {
    /// How receiving its outputs ended.
    async fn finish(&self, occasion: OutputOccasion) -> Result<TransferTotals, TransferFailure> {
        let outputs = self.scratch.list_outputs(&self.catalog, occasion).await;
        let (mut near, mut far) = pair(true);
        let queue = TransferQueue::new(0, 0);
        let mut ignore = drop;
        let receive = self.sandbox.receive_outputs(&mut near, terms(&queue, &mut ignore));
        tokio::join!(receive, self.scratch.send_outputs(&mut far, outputs)).0
    }
}

fn terms<'a>(queue: &'a TransferQueue, progress: &'a mut (dyn FnMut(TransferProgress) + Send)) -> TransferContext<'a> {
    TransferContext {
        queue,
        link: None,
        peer_version: Version(25, 14, 0),
        peer_name: "slot1@ep",
        own_name: "ap",
        progress,
    }
}

fn pair(sealed: bool) -> (Stream, Stream) {
    let (near, far) = tokio::io::duplex(64 << 10);
    let mut near = Stream::new(near, STREAM_TIMEOUT);
    let mut far = Stream::new(far, STREAM_TIMEOUT);
    if sealed {
        let key = SessionKey::new(Cipher::Aes, b"thirty-two bytes of key material");
        let protection = Protection { key, encrypt: true, sign: true };
        near.protect(protection.clone()).unwrap();
        far.protect(protection).unwrap();
    }
    (near, far)
}

/// What a sender is to send, right or wrong, and the failure that it then reports.
struct ScriptedSource(Vec<TransferPiece>, Result<(), TransferError>);

impl From<Vec<TransferPiece>> for ScriptedSource {
    fn from(pieces: Vec<TransferPiece>) -> Self {
        Self(pieces, Ok(()))
    }
}

impl PieceSource for ScriptedSource {
    fn size(&self) -> u64 {
        self.0.iter().map(|piece| if let TransferPiece::File { size, .. } = piece { *size } else { 0 }).sum()
    }

    async fn next(&mut self) -> PieceBatch {
        PieceBatch { pieces: std::mem::take(&mut self.0), end: Some(self.1.clone()) }
    }
}

async fn play(mut stream: Stream, is_final: bool, mut script: ScriptedSource) -> Result<(), TransferError> {
    sender::send(&mut stream, GoAhead::without_queue(), is_final, &mut script, &mut TransferTotals::default()).await
}

/// Names and contents. A name with a slash at its end is a folder.
fn pieces(entries: &[(&str, &str)]) -> Vec<TransferPiece> {
    let mut pieces = Vec::new();
    for (name, contents) in entries {
        pieces.push(match name.strip_suffix('/') {
            Some(name) => TransferPiece::Folder { name: name.into(), mode: 0o755 },
            None => TransferPiece::File { name: name.into(), mode: 0o644, size: contents.len() as u64 },
        });
        pieces.extend(contents.as_bytes().chunks(CHUNK_SIZE).map(|chunk| TransferPiece::Data(chunk.into())));
    }
    pieces
}

/// What a receiver got, in order: names, modes, and contents or URLs.
#[derive(Default)]
struct RecordingSink {
    items: Vec<(PathBuf, u32, Vec<u8>)>,
    fault: Option<TransferError>,
}

impl RecordingSink {
    fn names(&self) -> Vec<&str> {
        self.items.iter().map(|(name, ..)| name.to_str().unwrap()).collect()
    }

    fn item(&self, name: &str) -> (u32, &[u8]) {
        let (_, mode, contents) = self.items.iter().find(|item| item.0 == Path::new(name)).unwrap();
        (*mode, contents)
    }
}

impl PieceSink for RecordingSink {
    fn begin(&mut self, _: bool) {}

    async fn take(&mut self, pieces: Vec<TransferPiece>) {
        for piece in pieces {
            match piece {
                TransferPiece::File { name, mode, .. } | TransferPiece::Folder { name, mode } => {
                    self.items.push((name, mode, vec![]))
                }
                TransferPiece::Url { name, url } => self.items.push((name, 0, url.into())),
                TransferPiece::Data(bytes) => self.items.last_mut().unwrap().2.extend(bytes),
            }
        }
    }

    async fn finish(&mut self, pieces: Vec<TransferPiece>, _: TransferEnding) -> Result<(), TransferError> {
        self.take(pieces).await;
        Ok(())
    }
}

async fn collect(mut stream: Stream) -> RecordingSink {
    let mut got = RecordingSink::default();
    let moved = &mut TransferTotals::default();
    got.fault =
        receiver::receive(&mut stream, GoAhead::without_queue(), ReceiveLimits::default(), &mut got, moved).await.err();
    got
}

/// Text in which a chunk that is out of place would show.
fn text(length: usize) -> String {
    let mut text: String = (0..length / 4 + 1).map(|number| format!("{number:>4}")).collect();
    text.truncate(length);
    text
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}
