//! The access point's side of a job's transfers.

use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::{Cipher, Stream, Version};
use rustix::io::Errno;

use crate::destination::Purpose;
use crate::go_ahead::{Gate, Progress};
use crate::job::Job;
use crate::link::Link;
use crate::listing::Listing;
use crate::outcome::{Failure, Fault, INPUT, Moved, OUTPUT, SENDING};
use crate::queue::Queue;
use crate::reader::Files;
use crate::receiver::{self, Expected};
use crate::rights::{self, Rights};
use crate::writer::Store;
use crate::{sender, spool};

/// Older starters want every executable under one name.
const KEEPS_EXECUTABLE_NAME: Version = Version(10, 6, 0);
const WORKER: &str = "execution point";
const TOOL: &str = "client";

/// One job's files. Making one costs no work, and a job should have one transfer at a time.
///
/// Each transfer starts at a message's boundary, and on success leaves the stream at one. Dropping it stops it.
pub struct Sandbox {
    job: Job,
    rights: Arc<dyn Rights>,
}

/// The circumstances of one transfer.
pub struct Terms<'a> {
    pub queue: &'a Queue,
    /// For a peer at a distant site.
    pub link: Option<&'a Link>,
    /// The default stands for a current one.
    pub peer_version: Version,
    /// The slot or the client, for a failure's reason.
    pub peer_name: &'a str,
    /// This host, likewise.
    pub own_name: &'a str,
    pub progress: &'a mut (dyn FnMut(Progress) + Send),
}

impl Sandbox {
    /// `spool_folder` need not exist until something is to be put in it. The owner must then be able to write it.
    pub fn new(job: &Ad, spool_folder: impl Into<PathBuf>, rights: Arc<dyn Rights>) -> Self {
        Self { job: Job { ad: job.clone(), spool: spool_folder.into() }, rights }
    }

    /// Answers command 61000 from a starter.
    pub async fn send_inputs(&self, stream: &mut Stream, terms: Terms<'_>) -> Result<Moved, Failure> {
        let is_old = terms.peer_version != Version::default() && terms.peer_version < KEEPS_EXECUTABLE_NAME;
        let is_sealed = stream.protection().is_some_and(|protection| protection.key.cipher() == Cipher::Aes);
        let job = self.job.clone();
        let list = move || {
            if !is_sealed && job.file("EncryptInputFiles").is_some() {
                let detail = "the job has encrypt_input_files, and the connection is clear";
                return Err(Fault::errno(SENDING, Errno::PERM, detail.into()).advise("let the worker use AES"));
            }
            Listing::of_inputs(&job, is_old.then_some("condor_exec.exe"))
        };
        let files = Files::list(&self.rights, self.job.max_bytes("MaxTransferInputMB"), list).await;
        self.send(stream, terms, files, INPUT, WORKER).await
    }

    /// Answers command 61001 from a starter. Intermediate outputs go to the spool folder, all of them or none.
    pub async fn receive_outputs(&self, stream: &mut Stream, terms: Terms<'_>) -> Result<Moved, Failure> {
        let max_bytes = self.job.max_bytes("MaxTransferOutputMB");
        let expected = Expected { max_bytes, proxy: false, plugins: self.job.stores_outputs_at_urls() };
        self.receive(stream, terms, expected, Purpose::FinalOutputs, OUTPUT, WORKER).await
    }

    /// Takes this job's inputs from `condor_submit -spool`, all of them or none.
    pub async fn receive_spooled(&self, stream: &mut Stream, terms: Terms<'_>) -> Result<Moved, Failure> {
        let expected = Expected { proxy: true, ..Expected::default() };
        self.receive(stream, terms, expected, Purpose::SpooledInputs, INPUT, TOOL).await
    }

    /// Gives this job's outputs in the spool folder, and its log if that is there, to `condor_transfer_data`.
    pub async fn send_spooled(&self, stream: &mut Stream, terms: Terms<'_>) -> Result<Moved, Failure> {
        let job = self.job.clone();
        let files = Files::list(&self.rights, None, move || Listing::of_spooled_outputs(&job)).await;
        self.send(stream, terms, files, OUTPUT, TOOL).await
    }

    /// `TransferIntermediate`, for the ad that a starter gets: what earlier runs left in the spool, if anything.
    ///
    /// Without it, a job that does not list its outputs loses those that its last run does not change.
    pub async fn intermediate_files(&self) -> std::io::Result<Option<String>> {
        let job = self.job.clone();
        let names = rights::act(&self.rights, move || spool::left_by_runs(&job)).await;
        let names = names.map_err(|fault| std::io::Error::other(fault.detail))??;
        let names: Vec<_> = names.iter().map(|name| name.to_string_lossy()).collect();
        Ok((!names.is_empty()).then(|| names.join(",")))
    }

    async fn send(
        &self,
        stream: &mut Stream,
        terms: Terms<'_>,
        mut files: Files,
        code: i64,
        peer: &str,
    ) -> Result<Moved, Failure> {
        let (user, mut moved) = (self.user(), Moved::default());
        let gate = Gate::new(terms.queue, &user, terms.link, terms.progress);
        match sender::send(stream, gate, code == OUTPUT, &mut files, &mut moved).await {
            Ok(()) => Ok(moved),
            Err(fault) => {
                let place = terms.place(peer, true, fault.at_peer);
                Err(fault.into_failure(code, &place, moved))
            }
        }
    }

    async fn receive(
        &self,
        stream: &mut Stream,
        terms: Terms<'_>,
        expected: Expected,
        purpose: Purpose,
        code: i64,
        peer: &str,
    ) -> Result<Moved, Failure> {
        let (user, mut moved) = (self.user(), Moved::default());
        let gate = Gate::new(terms.queue, &user, terms.link, terms.progress);
        let mut store = Store::new(&self.job, &self.rights, purpose);
        let received = receiver::receive(stream, gate, expected, &mut store, &mut moved).await;
        moved.intermediate = store.purpose == Purpose::IntermediateOutputs;
        match received {
            Ok(()) => Ok(moved),
            Err(fault) => {
                let place = terms.place(peer, false, fault.at_peer);
                Err(fault.into_failure(code, &place, moved))
            }
        }
    }

    fn user(&self) -> std::borrow::Cow<'_, str> {
        self.job.ad.string("Owner").unwrap_or_default()
    }
}

impl Terms<'_> {
    fn place(&self, peer: &str, we_send: bool, at_peer: bool) -> String {
        let (us, them) = (format!("access point {}", self.own_name), format!("{peer} {}", self.peer_name));
        let (failed, other) = if at_peer { (them, us) } else { (us, them) };
        let doing = if we_send == at_peer { "receiving files from" } else { "sending files to" };
        format!("{failed} while {doing} {other}")
    }
}
