//! Which names a peer may send, and where each goes. Nothing here changes a file.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use eyrie_classad::path_from_text;
use eyrie_host::hash::{SipHashMap, SipHashSet};
use eyrie_job::attr;
use rustix::io::Errno;

use crate::command::{self, NamedPaths};
use crate::job::{Job, NULL_FILE};
use crate::outcome::{Fault, RECEIVING};
use crate::remaps::{Circular, Remaps};
use crate::{name, spool};

/// A starter renames a job's `Out` and `Err` to these.
pub(crate) const STREAMS: [(&str, &str); 2] = [("_condor_stdout", "Out"), ("_condor_stderr", "Err")];
const STARTER_LOG: &str = ".starter.log";
/// Programs obey what is in these folders, so a command's worker may write in them only if the command names them.
const GUARDED_FOLDERS: [&str; 6] = [".ssh", ".git", ".gnupg", ".config", ".local", ".condor"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    FinalOutputs,
    IntermediateOutputs,
    /// Of a command that was stopped. Whatever else comes is thrown away, since its next run starts afresh.
    Streams,
    SpooledInputs,
    /// On a worker.
    Inputs,
}

pub(crate) struct Destination {
    pub(crate) purpose: Purpose,
    root: PathBuf,
    /// A job that does not list its outputs gets the files at the top of its sandbox, and no folders.
    any_top_file: bool,
    /// These, and whatever is in them. An empty one allows everything.
    listed: SipHashSet<PathBuf>,
    /// Those, and the folders above them.
    named: SipHashSet<PathBuf>,
    /// These, if they are files.
    files: Vec<PathBuf>,
    /// The inputs that come back to where they were read.
    inputs: SipHashSet<PathBuf>,
    /// For a command, `listed` and `named` have absolute paths.
    is_command: bool,
    /// Whether each of the [`GUARDED_FOLDERS`] that has come up was there before this transfer.
    guarded_folders: RefCell<SipHashMap<PathBuf, bool>>,
    remaps: Remaps,
    remaps_make_folders: bool,
    spare_folder: PathBuf,
    pub(crate) event_logs: Vec<PathBuf>,
    pub(crate) spool: PathBuf,
    pub(crate) is_in_spool: bool,
}

/// The job's owner chose `trusted`, so links in it are followed. The peer chose `rest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) trusted: PathBuf,
    pub(crate) rest: PathBuf,
    /// Whether missing folders of `trusted` are made.
    pub(crate) makes_folders: bool,
    pub(crate) is_stream: bool,
    /// It is in the folder for outputs that cannot take their own places.
    pub(crate) is_spare: bool,
}

impl Purpose {
    /// What arrives is kept apart in the spool until all of it has.
    pub(crate) fn is_staged(self) -> bool {
        matches!(self, Self::IntermediateOutputs | Self::SpooledInputs)
    }
}

impl Destination {
    pub(crate) fn new(job: &Job, purpose: Purpose) -> Result<Self, Fault> {
        let (cluster, process) = job.id();
        let mut destination = Self {
            purpose,
            root: spool::staging(&job.spool),
            any_top_file: false,
            listed: SipHashSet::default(),
            named: SipHashSet::default(),
            files: Vec::new(),
            inputs: SipHashSet::default(),
            is_command: false,
            guarded_folders: RefCell::default(),
            remaps: Remaps::default(),
            remaps_make_folders: job.policy.remaps_make_folders,
            spare_folder: command::spare_folder(cluster, process).into(),
            event_logs: job.event_logs(),
            spool: job.spool.clone(),
            is_in_spool: purpose.is_staged() || job.folder().as_ref() == Some(&job.spool),
        };
        match purpose {
            Purpose::SpooledInputs => destination.listed = SipHashSet::from_iter([PathBuf::new()]),
            Purpose::Inputs => {
                destination.root = job.folder().unwrap_or_default();
                destination.listed = SipHashSet::from_iter([PathBuf::new()]);
            }
            Purpose::IntermediateOutputs => destination.allow_outputs(job),
            Purpose::FinalOutputs | Purpose::Streams => {
                destination.allow_outputs(job);
                destination.lead_home(job)?;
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

    /// `None` is for what is to be thrown away.
    pub(crate) fn place(&self, sent: &Path, is_folder: bool) -> Result<Option<Place>, Fault> {
        let refusal = |why: &str| Fault::errno(RECEIVING, Errno::PERM, format!("refused to write {sent:?}: {why}"));
        let name = name::confined(sent).map_err(|why| refusal(&why.to_string()))?;
        let Some(top) = name.iter().next() else {
            return if is_folder { Ok(None) } else { Err(refusal("a file needs a name")) };
        };
        if spool::is_reserved(top) || name.iter().any(name::is_part) {
            return Err(refusal("Eyrie keeps that name for itself; rename the file"));
        }
        let is_stream = !is_folder && STREAMS.iter().any(|(stream, _)| name == Path::new(stream));
        if self.purpose == Purpose::Streams && !is_stream {
            return Ok(None);
        }
        if self.is_command
            && let Some(path) = command::path_at_home(&name)
        {
            return Ok(self.place_for_command(&path, is_folder));
        }
        if !self.allows(&name, is_folder) {
            return Err(refusal("it is not among the job's outputs; if it should be, add it to transfer_output_files"));
        }
        if self.purpose.is_staged() && self.event_logs.contains(&self.spool.join(top)) {
            // An owner who spools a whole folder may well have the log in it.
            return if self.purpose == Purpose::SpooledInputs { Ok(None) } else { Err(refusal(IS_THE_LOG)) };
        }
        match self.remaps.find(&name) {
            Err(Circular) => Err(refusal("transfer_output_remaps leads it in a circle; break that")),
            Ok(None) if self.purpose != Purpose::FinalOutputs => Ok(Some(Place::new(self.root.clone(), name))),
            Ok(None) if !is_folder && self.inputs.contains(&name) => Ok(Some(Place::new(self.root.join(name), ""))),
            Ok(None) => Ok(Some(self.place_by_nearest_named(&name))),
            Ok(Some((path, _))) if path == NULL_FILE || (is_folder && name::is_url(&path)) => Ok(None),
            Ok(Some((path, _))) if name::is_url(&path) => Err(refusal("the worker should have stored it at its URL")),
            Ok(Some((path, rest))) => {
                let place = Place::new(self.root.join(path_from_text(&path)), rest);
                Ok(Some(Place { makes_folders: self.remaps_make_folders, is_stream, ..place }))
            }
        }
    }

    /// Where an output goes instead, if `fault` kept it from its place and that is no reason to hold the job.
    pub(crate) fn spare_place(&self, sent: &Path, place: &Place, fault: &Fault) -> Option<Place> {
        let name = name::confined(sent).ok()?;
        if self.purpose != Purpose::FinalOutputs || place.is_stream || place.is_spare || fault.try_again {
            return None;
        }
        if self.is_command {
            return Some(self.spare(&command::path_at_home(&name)?));
        }
        let is_errno = |errno: Errno| fault.subcode == i64::from(errno.raw_os_error());
        // A link or a pipe that the job does not name is in the way, or an input is a link to what the owner may not write.
        let is_obstructed = !place.rest.as_os_str().is_empty() && (is_errno(Errno::NOTDIR) || is_errno(Errno::INVAL));
        let is_shared_input = self.inputs.contains(&name)
            && (is_errno(Errno::ACCESS) || is_errno(Errno::ROFS))
            && place.path().is_symlink();
        (is_obstructed || is_shared_input).then(|| self.spare(&name))
    }

    fn spare(&self, path: &Path) -> Place {
        let within = path.strip_prefix(&self.root).or(path.strip_prefix("/")).unwrap_or(path);
        Place { is_spare: true, ..Place::new(self.root.clone(), self.spare_folder.join(within)) }
    }

    fn place_for_command(&self, path: &Path, is_folder: bool) -> Option<Place> {
        let place = self.place_by_nearest_named(path);
        let is_guarded = self.is_guarded(&place);
        if self.is_listed(path) && !is_guarded { Some(place) } else { (!is_folder).then(|| self.spare(path)) }
    }

    /// Deeper down, a guarded folder that the command itself makes or was sent, as by `git clone`, is an output like any other.
    fn is_guarded(&self, place: &Place) -> bool {
        let was_sent = place.trusted != self.root && self.listed.contains(&place.trusted);
        let has_guarded_name = |folder: &&Path| GUARDED_FOLDERS.iter().any(|name| folder.ends_with(name));
        place.rest.ancestors().filter(has_guarded_name).any(|folder| {
            let mut existed = self.guarded_folders.borrow_mut();
            let existed = existed.entry(place.trusted.join(folder));
            !was_sent && (folder.iter().count() == 1 || *existed.or_insert_with_key(|path| path.exists()))
        })
    }

    fn place_by_nearest_named(&self, name: &Path) -> Place {
        let named = name.ancestors().find(|above| self.named.contains(*above)).unwrap_or(Path::new(""));
        let trusted = self.root.join(named).components().collect();
        Place::new(trusted, name.strip_prefix(named).unwrap_or(name))
    }

    fn is_listed(&self, name: &Path) -> bool {
        name.ancestors().any(|above| self.listed.contains(above))
    }

    fn allows(&self, name: &Path, is_folder: bool) -> bool {
        match is_folder {
            _ if self.is_listed(name) => true,
            true => self.named.contains(name),
            false => self.files.iter().any(|file| file == name) || self.any_top_file && name.iter().count() == 1,
        }
    }

    fn allow_outputs(&mut self, job: &Job) {
        let outputs = job.list(attr::TRANSFER_OUTPUT);
        self.any_top_file = outputs.is_none();
        let mut entries = outputs.unwrap_or_default();
        entries.extend(job.list("FailureFiles").unwrap_or_default());
        if self.purpose == Purpose::IntermediateOutputs {
            // Stock splits this list at spaces too.
            let checkpoint = job.list(attr::TRANSFER_CHECKPOINT).unwrap_or_default();
            entries.extend(checkpoint.iter().flat_map(|entry| entry.split_whitespace()).map(String::from));
        }
        let (cluster, process) = job.id();
        match job.file(attr::MANIFEST_DIR) {
            Some(folder) => entries.push(folder.into()),
            None if job.ad.boolean(attr::MANIFEST_DESIRED) == Some(true) => {
                entries.push(format!("{cluster}_{process}_manifest"))
            }
            None => {}
        }
        self.listed = entries.iter().filter_map(|entry| name::on_arrival(entry, job.preserves_paths()).ok()).collect();

        self.files.push(format!("core.{cluster}.{process}").into());
        self.files.extend(job.file(attr::JOB_STARTER_LOG).map(|_| STARTER_LOG.into()));
        for (renamed, attribute) in STREAMS {
            self.files.push(renamed.into());
            // A starter does the renaming only if the ad says whether to stream.
            if job.ad.boolean(&format!("Stream{attribute}")).is_none() {
                self.files.extend(job.file(attribute).map(|path| path_from_text(name::base(&path))));
            }
        }
    }

    fn lead_home(&mut self, job: &Job) -> Result<(), Fault> {
        self.root =
            job.folder().ok_or_else(|| Fault::new(RECEIVING, 0, "the job's Iwd is not an absolute path".into()))?;
        self.is_command = job.is_command();
        if self.is_command {
            // Its remap is for a schedd that cannot tell which files may be replaced.
            self.listed.extend(NamedPaths::of(job, &self.root).into_areas(&self.root));
        } else {
            self.root.extend(job.file(attr::OUTPUT_DIRECTORY).as_deref().map(path_from_text));
            self.remaps = job.remaps();
            let inputs = job.list(attr::TRANSFER_INPUT).unwrap_or_default();
            self.inputs = inputs.iter().filter_map(|entry| name::confined(&path_from_text(entry)).ok()).collect();
        }
        for (name, attribute) in STREAMS {
            self.remaps.add(name, job.file(attribute).as_deref().unwrap_or(NULL_FILE));
        }
        if let Some(path) = job.file(attr::JOB_STARTER_LOG) {
            self.remaps.add(STARTER_LOG, &path);
        }
        Ok(())
    }
}

pub(crate) const IS_THE_LOG: &str = "it is the job's event log; give the log or the output another name";

impl Place {
    fn new(trusted: PathBuf, rest: impl Into<PathBuf>) -> Self {
        Self { trusted, rest: rest.into(), makes_folders: true, is_stream: false, is_spare: false }
    }

    pub(crate) fn path(&self) -> PathBuf {
        if self.rest.as_os_str().is_empty() { self.trusted.clone() } else { self.trusted.join(&self.rest) }
    }
}
