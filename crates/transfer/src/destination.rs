//! Which names a peer may send, and where each goes. Nothing here touches a file.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::job::{Job, NULL_FILE};
use crate::name;
use crate::outcome::{Fault, RECEIVING};
use crate::remaps::{Circular, Remaps};
use crate::spool;

/// A starter renames a job's `Out` and `Err` to these.
pub(crate) const STREAMS: [(&str, &str); 2] = [("_condor_stdout", "Out"), ("_condor_stderr", "Err")];
const STARTER_LOG: &str = ".starter.log";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    FinalOutputs,
    IntermediateOutputs,
    SpooledInputs,
    /// On a worker.
    Inputs,
}

pub(crate) struct Destination {
    purpose: Purpose,
    root: PathBuf,
    /// A job that does not list its outputs gets the files at the top of its sandbox, and no folders.
    any_top_file: bool,
    /// These, and whatever is in them. An empty one allows everything.
    listed: Vec<PathBuf>,
    /// These, if they are files.
    files: Vec<PathBuf>,
    remaps: Remaps,
    pub(crate) event_logs: Vec<PathBuf>,
    pub(crate) spool: PathBuf,
}

/// The job's owner chose `trusted`, so links in it are followed. The peer chose `rest`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) trusted: PathBuf,
    pub(crate) rest: PathBuf,
}

impl Destination {
    pub(crate) fn new(job: &Job, purpose: Purpose) -> Result<Self, Fault> {
        let mut destination = Self {
            purpose,
            root: spool::staging(&job.spool),
            any_top_file: false,
            listed: Vec::new(),
            files: Vec::new(),
            remaps: Remaps::default(),
            event_logs: job.event_logs(),
            spool: job.spool.clone(),
        };
        match purpose {
            Purpose::SpooledInputs => destination.listed.push(PathBuf::new()),
            Purpose::Inputs => {
                (destination.root, destination.event_logs) = (job.folder().unwrap_or_default(), Vec::new());
                destination.listed.push(PathBuf::new());
            }
            Purpose::IntermediateOutputs => destination.allow_outputs(job),
            Purpose::FinalOutputs => {
                destination.allow_outputs(job);
                destination.lead_home(job)?;
            }
        }
        Ok(destination)
    }

    /// What arrives is kept apart until all of it has.
    pub(crate) fn is_staged(&self) -> bool {
        matches!(self.purpose, Purpose::IntermediateOutputs | Purpose::SpooledInputs)
    }

    /// `None` is for what is to be thrown away.
    pub(crate) fn place(&self, sent: &Path, is_folder: bool) -> Result<Option<Place>, Fault> {
        let refusal = |why: &str| Fault::errno(RECEIVING, Errno::PERM, format!("refused to write {sent:?}: {why}"));
        let name = name::confined(sent).map_err(|why| refusal(&why.to_string()))?;
        let Some(top) = name.iter().next() else {
            return if is_folder { Ok(None) } else { Err(refusal("a file needs a name")) };
        };
        if spool::is_reserved(top) {
            return Err(refusal("Eyrie keeps that name for itself; rename the file"));
        }
        if !self.allows(&name, is_folder) {
            return Err(refusal("it is not among the job's outputs; if it should be, add it to transfer_output_files"));
        }
        if self.is_staged() && self.event_logs.contains(&self.spool.join(top)) {
            // An owner who spools a whole folder may well have the log in it.
            return if self.purpose == Purpose::SpooledInputs { Ok(None) } else { Err(refusal(IS_THE_LOG)) };
        }
        match self.remaps.find(&name) {
            Err(Circular) => Err(refusal("transfer_output_remaps leads it in a circle; break that")),
            Ok(None) => Ok(Some(Place { trusted: self.root.clone(), rest: name })),
            Ok(Some((path, _))) if path == NULL_FILE || (is_folder && name::is_url(&path)) => Ok(None),
            Ok(Some((path, _))) if name::is_url(&path) => Err(refusal("the worker should have stored it at its URL")),
            Ok(Some((path, rest))) => Ok(Some(Place { trusted: self.root.join(path), rest: rest.into() })),
        }
    }

    fn allows(&self, name: &Path, is_folder: bool) -> bool {
        self.listed.iter().any(|listed| name.starts_with(listed) || (is_folder && listed.starts_with(name)))
            || !is_folder
                && (self.files.iter().any(|file| file == name) || self.any_top_file && name.iter().count() == 1)
    }

    fn allow_outputs(&mut self, job: &Job) {
        let outputs = job.list("TransferOutput");
        self.any_top_file = outputs.is_none();
        let mut entries = outputs.unwrap_or_default();
        entries.extend(job.list("FailureFiles").unwrap_or_default());
        if self.purpose == Purpose::IntermediateOutputs {
            // Stock splits this list at spaces too.
            let checkpoint = job.list("TransferCheckpoint").unwrap_or_default();
            entries.extend(checkpoint.iter().flat_map(|entry| entry.split_whitespace()).map(String::from));
        }
        let (cluster, process) = (job.ad.int("ClusterId").unwrap_or(0), job.ad.int("ProcId").unwrap_or(0));
        match job.file("ManifestDir") {
            Some(folder) => entries.push(folder.into()),
            None if job.ad.boolean("ManifestDesired") == Some(true) => {
                entries.push(format!("{cluster}_{process}_manifest"))
            }
            None => {}
        }
        self.listed = entries.iter().filter_map(|entry| name::on_arrival(entry, job.preserves_paths()).ok()).collect();

        self.files.push(format!("core.{cluster}.{process}").into());
        self.files.extend(job.file("JobStarterLog").map(|_| STARTER_LOG.into()));
        for (renamed, attribute) in STREAMS {
            self.files.push(renamed.into());
            // A starter does the renaming only if the ad says whether to stream.
            if job.ad.boolean(&format!("Stream{attribute}")).is_none() {
                self.files.extend(job.file(attribute).map(|path| name::base(&path).into()));
            }
        }
    }

    fn lead_home(&mut self, job: &Job) -> Result<(), Fault> {
        self.root =
            job.folder().ok_or_else(|| Fault::new(RECEIVING, 0, "the job's Iwd is not an absolute path".into()))?;
        self.root.extend(job.file("OutputDirectory").as_deref());
        self.remaps = Remaps::parse(&job.ad.string("TransferOutputRemaps").unwrap_or_default());
        for (name, attribute) in STREAMS {
            self.remaps.add(name, job.file(attribute).as_deref().unwrap_or(NULL_FILE));
        }
        if let Some(path) = job.file("JobStarterLog") {
            self.remaps.add(STARTER_LOG, &path);
        }
        Ok(())
    }
}

pub(crate) const IS_THE_LOG: &str = "it is the job's event log; give the log or the output another name";

impl Place {
    pub(crate) fn path(&self) -> PathBuf {
        if self.rest.as_os_str().is_empty() { self.trusted.clone() } else { self.trusted.join(&self.rest) }
    }
}
