//! Which names a peer may send, and where each goes. Nothing here changes a file.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use eyrie_classad::path_from_text;
use eyrie_host::hash::{SipHashMap, SipHashSet};
use eyrie_job::attr;
use rustix::io::Errno;

use crate::command;
use crate::job_files::{JobFiles, NULL_FILE, STREAMS};
use crate::outcome::{RECEIVE_FAILED, TransferError};
use crate::remaps::{CircularRemap, Remaps};
use crate::{file_name, spool};

const STARTER_LOG: &str = ".starter.log";
/// Programs obey what is in these folders, so a command's worker may write in them only if the command names them.
const GUARDED_FOLDERS: [&str; 6] = [".ssh", ".git", ".gnupg", ".config", ".local", ".condor"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReceivePurpose {
    FinalOutputs,
    IntermediateOutputs,
    /// The standard output and error of a command that was stopped. Whatever else comes is thrown away, since its next run starts afresh.
    Streams,
    SpooledInputs,
    /// A job's inputs, as they arrive on a worker.
    Inputs,
}

/// The rules of one transfer, as the job's ad gives them.
pub(crate) struct DestinationRules {
    pub(crate) purpose: ReceivePurpose,
    root: PathBuf,
    /// A job that does not list its outputs gets the files at the top of its sandbox, and no folders.
    allows_any_top_file: bool,
    /// The names that the job lists. They are allowed with whatever is in them, and an empty name allows everything.
    listed: SipHashSet<PathBuf>,
    /// The listed names, and the folders above them.
    named: SipHashSet<PathBuf>,
    /// Names that are allowed only for files, such as those of the job's streams.
    files: Vec<PathBuf>,
    /// The inputs that come back to where they were read.
    inputs: SipHashSet<PathBuf>,
    /// For a command, `listed` and `named` have absolute paths.
    is_command: bool,
    /// Whether each of the [`GUARDED_FOLDERS`] that has come up was there before this transfer.
    guarded_folders: RefCell<SipHashMap<PathBuf, bool>>,
    remaps: Remaps,
    remaps_make_folders: bool,
    fallback_folder: PathBuf,
    pub(crate) event_logs: Vec<PathBuf>,
    pub(crate) spool: PathBuf,
    pub(crate) is_in_spool: bool,
}

/// Where a file goes. The job's owner chose the first part of the path, so links in it are followed. The peer chose the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DestinationPath {
    pub(crate) owners_part: PathBuf,
    pub(crate) peers_part: PathBuf,
    /// Whether missing folders of `owners_part` are made.
    pub(crate) makes_folders: bool,
    pub(crate) is_stream: bool,
    /// The path is in the folder for outputs that cannot go where they belong.
    pub(crate) is_fallback: bool,
}

impl ReceivePurpose {
    /// What arrives is kept apart in the spool until all of it has.
    pub(crate) fn is_staged(self) -> bool {
        matches!(self, Self::IntermediateOutputs | Self::SpooledInputs)
    }
}

impl DestinationRules {
    pub(crate) fn new(job: &JobFiles, purpose: ReceivePurpose) -> Result<Self, TransferError> {
        let id = job.id();
        let mut destination = Self {
            purpose,
            root: spool::staging(&job.spool_folder),
            allows_any_top_file: false,
            listed: SipHashSet::default(),
            named: SipHashSet::default(),
            files: Vec::new(),
            inputs: SipHashSet::default(),
            is_command: false,
            guarded_folders: RefCell::default(),
            remaps: Remaps::default(),
            remaps_make_folders: job.directory_access.remaps_make_folders,
            fallback_folder: command::fallback_folder(id.cluster.into(), id.proc.into()).into(),
            event_logs: job.event_logs(),
            spool: job.spool_folder.clone(),
            is_in_spool: purpose.is_staged() || job.iwd().as_ref() == Some(&job.spool_folder),
        };
        match purpose {
            ReceivePurpose::SpooledInputs => destination.listed = SipHashSet::from_iter([PathBuf::new()]),
            ReceivePurpose::Inputs => {
                destination.root = job.iwd().unwrap_or_default();
                destination.listed = SipHashSet::from_iter([PathBuf::new()]);
            }
            ReceivePurpose::IntermediateOutputs => destination.allow_outputs(job),
            ReceivePurpose::FinalOutputs | ReceivePurpose::Streams => {
                destination.allow_outputs(job);
                destination.send_outputs_to_iwd(job)?;
            }
        }
        for listed in &destination.listed {
            for folder in listed.ancestors() {
                if !destination.named.insert(folder.to_owned()) {
                    break;
                }
            }
        }
        Ok(destination)
    }

    /// Where the file or folder that the peer calls `sent` goes. `None` for one that is to be thrown away.
    pub(crate) fn destination_of(
        &self,
        sent: &Path,
        is_folder: bool,
    ) -> Result<Option<DestinationPath>, TransferError> {
        let refusal =
            |why: &str| TransferError::errno(RECEIVE_FAILED, Errno::PERM, format!("refused to write {sent:?}: {why}"));
        let name = file_name::confine(sent).map_err(|why| refusal(&why.to_string()))?;
        let Some(top) = name.iter().next() else {
            return if is_folder { Ok(None) } else { Err(refusal("a file needs a name")) };
        };
        if spool::is_reserved(top) || name.iter().any(file_name::is_partial_file) {
            return Err(refusal("Eyrie keeps that name for itself; rename the file"));
        }
        let is_stream = !is_folder && STREAMS.iter().any(|(stream, _)| name == Path::new(stream));
        if self.purpose == ReceivePurpose::Streams && !is_stream {
            return Ok(None);
        }
        if self.is_command
            && let Some(path) = command::path_on_access_point(&name)
        {
            return Ok(self.destination_for_command(&path, is_folder));
        }
        if !self.allows(&name, is_folder) {
            return Err(refusal("it is not among the job's outputs; if it should be, add it to transfer_output_files"));
        }
        if self.purpose.is_staged() && self.event_logs.contains(&self.spool.join(top)) {
            // An owner who spools a whole folder may well have the log in it.
            return if self.purpose == ReceivePurpose::SpooledInputs { Ok(None) } else { Err(refusal(IS_THE_LOG)) };
        }
        match self.remaps.find(&name) {
            Err(CircularRemap) => Err(refusal("transfer_output_remaps leads it in a circle; break that")),
            Ok(None) if self.purpose != ReceivePurpose::FinalOutputs => {
                Ok(Some(DestinationPath::new(self.root.clone(), name)))
            }
            Ok(None) if !is_folder && self.inputs.contains(&name) => {
                Ok(Some(DestinationPath::new(self.root.join(name), "")))
            }
            Ok(None) => Ok(Some(self.below_nearest_named(&name))),
            Ok(Some((path, _))) if path == NULL_FILE || (is_folder && file_name::is_url(&path)) => Ok(None),
            Ok(Some((path, _))) if file_name::is_url(&path) => {
                Err(refusal("the worker should have stored it at its URL"))
            }
            Ok(Some((path, rest))) => {
                let place = DestinationPath::new(self.root.join(path_from_text(&path)), rest);
                Ok(Some(DestinationPath { makes_folders: self.remaps_make_folders, is_stream, ..place }))
            }
        }
    }

    /// Where an output goes instead, if `error` kept it from its destination and that is no reason to hold the job.
    pub(crate) fn fallback_for(
        &self,
        sent: &Path,
        place: &DestinationPath,
        error: &TransferError,
    ) -> Option<DestinationPath> {
        let name = file_name::confine(sent).ok()?;
        if self.purpose != ReceivePurpose::FinalOutputs || place.is_stream || place.is_fallback || error.try_again {
            return None;
        }
        if self.is_command {
            return Some(self.in_fallback_folder(&command::path_on_access_point(&name)?));
        }
        let is_errno = |errno: Errno| error.subcode == i64::from(errno.raw_os_error());
        // A link or a pipe that the job does not name is in the way, or an input is a link to what the owner may not write.
        let is_obstructed =
            !place.peers_part.as_os_str().is_empty() && (is_errno(Errno::NOTDIR) || is_errno(Errno::INVAL));
        let is_shared_input = self.inputs.contains(&name)
            && (is_errno(Errno::ACCESS) || is_errno(Errno::ROFS))
            && place.path().is_symlink();
        (is_obstructed || is_shared_input).then(|| self.in_fallback_folder(&name))
    }

    fn in_fallback_folder(&self, path: &Path) -> DestinationPath {
        let within = path.strip_prefix(&self.root).or(path.strip_prefix("/")).unwrap_or(path);
        DestinationPath {
            is_fallback: true,
            ..DestinationPath::new(self.root.clone(), self.fallback_folder.join(within))
        }
    }

    fn destination_for_command(&self, path: &Path, is_folder: bool) -> Option<DestinationPath> {
        let place = self.below_nearest_named(path);
        let is_guarded = self.is_guarded(&place);
        if self.is_listed(path) && !is_guarded {
            Some(place)
        } else {
            (!is_folder).then(|| self.in_fallback_folder(path))
        }
    }

    /// Deeper down, a guarded folder that the command itself makes or was sent, as by `git clone`, is an output like any other.
    fn is_guarded(&self, place: &DestinationPath) -> bool {
        let was_sent = place.owners_part != self.root && self.listed.contains(&place.owners_part);
        let has_guarded_name = |folder: &&Path| GUARDED_FOLDERS.iter().any(|name| folder.ends_with(name));
        place.peers_part.ancestors().filter(has_guarded_name).any(|folder| {
            let mut existed = self.guarded_folders.borrow_mut();
            let existed = existed.entry(place.owners_part.join(folder));
            !was_sent && (folder.iter().count() == 1 || *existed.or_insert_with_key(|path| path.exists()))
        })
    }

    fn below_nearest_named(&self, name: &Path) -> DestinationPath {
        let named = name.ancestors().find(|above| self.named.contains(*above)).unwrap_or(Path::new(""));
        let owners_part = self.root.join(named).components().collect();
        DestinationPath::new(owners_part, name.strip_prefix(named).unwrap_or(name))
    }

    fn is_listed(&self, name: &Path) -> bool {
        name.ancestors().any(|above| self.listed.contains(above))
    }

    fn allows(&self, name: &Path, is_folder: bool) -> bool {
        match is_folder {
            _ if self.is_listed(name) => true,
            true => self.named.contains(name),
            false => self.files.iter().any(|file| file == name) || self.allows_any_top_file && name.iter().count() == 1,
        }
    }

    fn allow_outputs(&mut self, job: &JobFiles) {
        let outputs = job.list_attribute(attr::TRANSFER_OUTPUT);
        self.allows_any_top_file = outputs.is_none();
        let mut entries = outputs.unwrap_or_default();
        entries.extend(job.list_attribute("FailureFiles").unwrap_or_default());
        if self.purpose == ReceivePurpose::IntermediateOutputs {
            // Stock splits this list at spaces too.
            let checkpoint = job.list_attribute(attr::TRANSFER_CHECKPOINT).unwrap_or_default();
            entries.extend(checkpoint.iter().flat_map(|entry| entry.split_whitespace()).map(String::from));
        }
        let id = job.id();
        match job.file_attribute(attr::MANIFEST_DIR) {
            Some(folder) => entries.push(folder.into()),
            None if job.ad.boolean(attr::MANIFEST_DESIRED) == Some(true) => {
                entries.push(format!("{}_{}_manifest", id.cluster, id.proc))
            }
            None => {}
        }
        self.listed =
            entries.iter().filter_map(|entry| file_name::name_on_arrival(entry, job.preserves_paths()).ok()).collect();

        self.files.push(format!("core.{id}").into());
        self.files.extend(job.file_attribute(attr::JOB_STARTER_LOG).map(|_| STARTER_LOG.into()));
        for (renamed, attribute) in STREAMS {
            self.files.push(renamed.into());
            // A starter does the renaming only if the ad says whether to stream.
            if job.ad.boolean(&format!("Stream{attribute}")).is_none() {
                self.files.extend(job.file_attribute(attribute).map(|path| path_from_text(file_name::base(&path))));
            }
        }
    }

    fn send_outputs_to_iwd(&mut self, job: &JobFiles) -> Result<(), TransferError> {
        self.root = job
            .iwd()
            .ok_or_else(|| TransferError::new(RECEIVE_FAILED, 0, "the job's Iwd is not an absolute path".into()))?;
        self.is_command = job.is_command();
        if self.is_command {
            // Its remap is for a schedd that cannot tell which files may be replaced.
            self.listed.extend(job.named_paths(&self.root).into_writable_paths(&self.root));
        } else {
            self.root.extend(job.file_attribute(attr::OUTPUT_DIRECTORY).as_deref().map(path_from_text));
            self.remaps = job.remaps();
            let inputs = job.list_attribute(attr::TRANSFER_INPUT).unwrap_or_default();
            self.inputs = inputs.iter().filter_map(|entry| file_name::confine(&path_from_text(entry)).ok()).collect();
        }
        for (name, attribute) in STREAMS {
            self.remaps.add(name, job.file_attribute(attribute).as_deref().unwrap_or(NULL_FILE));
        }
        if let Some(path) = job.file_attribute(attr::JOB_STARTER_LOG) {
            self.remaps.add(STARTER_LOG, &path);
        }
        Ok(())
    }
}

pub(crate) const IS_THE_LOG: &str = "it is the job's event log; give the log or the output another name";

impl DestinationPath {
    fn new(owners_part: PathBuf, rest: impl Into<PathBuf>) -> Self {
        Self { owners_part, peers_part: rest.into(), makes_folders: true, is_stream: false, is_fallback: false }
    }

    pub(crate) fn path(&self) -> PathBuf {
        if self.peers_part.as_os_str().is_empty() {
            self.owners_part.clone()
        } else {
            self.owners_part.join(&self.peers_part)
        }
    }
}
