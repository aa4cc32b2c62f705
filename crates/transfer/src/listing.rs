//! What to send: a job's lists, with their folders opened.
//!
//! A link stands for what it leads to, whether that is a file or a folder. One that leads nowhere, or to a folder above
//! itself, is left out, as are pipes and sockets.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::path_from_text;
use eyrie_host::hash::SipHashMap;
use eyrie_job::attr;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::command::{self, NamedPaths, PROGRAM, SCRIPT_PREFIX, SentFiles};
use crate::directory_access::AllowedFolders;
use crate::file_name::{self, BadFileName};
use crate::file_stamp::FileStamp;
use crate::framing::PERMISSIONS;
use crate::job_files::JobFiles;
use crate::limits::{MAX_ITEMS, MAX_LISTING, MAX_NOTES};
use crate::open::open_as_user;
use crate::outcome::{SEND_FAILED, TransferError};
use crate::spool;

/// The folder in a job's scratch folder for the copies of [`OutsideOutput`] outputs.
pub(crate) const COPIES: &str = ".eyrie-copies";

pub(crate) enum ListedItem {
    File { path: PathBuf, stamp: FileStamp },
    Folder { mode: u32 },
    Url(String),
}

/// Whose files are listed.
pub(crate) enum ListingSide {
    AccessPoint(AllowedFolders),
    /// The worker's rights may reach files that are hidden from the job, so it reads nothing outside `scratch`.
    Worker {
        scratch: PathBuf,
    },
}

/// An output that is, or leads, outside the scratch folder. It is sent once a process of the job has made a copy.
pub struct OutsideOutput {
    pub path: PathBuf,
    pub copy: PathBuf,
    /// Whether the job lists it. Only then is a folder worth copying, and a failure to copy worth a hold.
    pub is_named: bool,
}

/// The files, folders and URLs to send, by the names under which they travel.
pub(crate) struct FileListing {
    pub(crate) side: ListingSide,
    pub(crate) items: SipHashMap<PathBuf, ListedItem>,
    path_bytes: usize,
    /// A failure to report once the rest is sent.
    pub(crate) deferred_error: Option<TransferError>,
    /// Where to note each file as it is read.
    pub(crate) sent: Option<Arc<SentFiles>>,
    /// The outputs outside the scratch folder that have no copy yet.
    pub(crate) outside_outputs: Vec<OutsideOutput>,
    /// What was left out that the job's owner may miss.
    pub(crate) notes: Vec<String>,
    /// Whether the owner may miss even a link that the job does not name.
    pub(crate) notes_every_link: bool,
    /// The real paths of the folders that are being listed.
    open_folders: Vec<PathBuf>,
}

/// How a path came to be listed.
#[derive(Clone, Copy, PartialEq)]
enum HowListed {
    Named,
    Found,
}

impl FileListing {
    pub(crate) fn new(side: ListingSide) -> Self {
        Self {
            side,
            items: SipHashMap::default(),
            path_bytes: 0,
            deferred_error: None,
            sent: None,
            outside_outputs: Vec::new(),
            notes: Vec::new(),
            notes_every_link: false,
            open_folders: Vec::new(),
        }
    }

    /// A job's inputs. What an earlier run left in the spool takes the place of inputs of the same name.
    pub(crate) fn of_inputs(job: &JobFiles, executable_name: Option<&str>) -> Result<Self, TransferError> {
        let folder = job
            .iwd()
            .ok_or_else(|| TransferError::new(SEND_FAILED, 0, "the job's Iwd is not an absolute path".into()))?;
        let mut listing = Self::new(ListingSide::AccessPoint(job.allowed_folders()));
        // Listed first, since that finishes an interrupted move into the spool, where a spooled job's inputs are.
        let spooled = match spool::entries(&job.spool_folder) {
            // An admin may close `SPOOL` to users, which is nothing to a job that keeps no files there.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !spool::may_use_spool(&job.ad) => Vec::new(),
            entries => entries.map_err(|error| TransferError::reading(&job.spool_folder, error))?,
        };
        if job.is_command() {
            listing.add_for_command(job, &folder)?;
        } else {
            for entry in job.inputs() {
                listing.add_entry(&folder, &entry, job.preserves_paths())?;
            }
        }
        if let Some(executable) = job.executable() {
            let name = path_from_text(executable_name.unwrap_or(file_name::base(&executable)));
            if file_name::is_url(&executable) {
                listing.insert(name, ListedItem::Url(executable.to_string()))?;
            } else {
                listing.add(folder.join(path_from_text(&executable)), name)?;
            }
        }
        let logs = job.event_logs();
        for name in spooled {
            let path = job.spool_folder.join(&name);
            if !logs.contains(&path) {
                listing.add(path, name)?;
            }
        }
        Ok(listing)
    }

    /// What `condor_transfer_data` fetches.
    pub(crate) fn of_spooled_outputs(job: &JobFiles) -> Result<Self, TransferError> {
        let mut listing = Self::new(ListingSide::AccessPoint(AllowedFolders::default()));
        for name in spool::outputs(job).map_err(|error| TransferError::reading(&job.spool_folder, error))? {
            listing.add(job.spool_folder.join(&name), name)?;
        }
        Ok(listing)
    }

    fn add_for_command(&mut self, job: &JobFiles, folder: &Path) -> Result<(), TransferError> {
        self.sent = Some(job.sent_files.clone());
        let NamedPaths { inputs, outputs } = job.named_paths(folder);
        let on_worker =
            |path: &Path| file_name::confine(&command::name_on_worker(path)).map_err(|why| bad_name_error(path, &why));
        let working_folder = on_worker(folder)?;
        for path in &inputs {
            self.add(path.clone(), on_worker(path)?)?;
        }
        let parents = inputs.iter().chain(&outputs).filter_map(|path| path.parent());
        for path in parents.chain([folder]).flat_map(Path::ancestors) {
            if let Ok(found) = fs::metadata(path) {
                self.items.entry(on_worker(path)?).or_insert(ListedItem::Folder { mode: found.mode() & PERMISSIONS });
            }
        }
        let mut others = Self::new(ListingSide::AccessPoint(job.allowed_folders()));
        let listed = job.list_attribute(attr::TRANSFER_INPUT).unwrap_or_default();
        let is_sent =
            |entry: &str| command::keeps_its_path(entry) || job.file_attribute(PROGRAM).as_deref() == Some(entry);
        for entry in listed.iter().filter(|entry| !is_sent(entry)) {
            others.add_entry(folder, entry, false)?;
        }
        for (name, item) in others.items {
            self.insert(working_folder.join(name), item)?;
        }
        // A worker looks for the standard input, the proxy and the plugins at the top.
        let rest = JobFiles::new(job.ad.edit().remove(attr::TRANSFER_INPUT).build(), PathBuf::new());
        rest.inputs().iter().try_for_each(|entry| self.add_entry(folder, entry, false))
    }

    pub(crate) fn size(&self) -> u64 {
        let size = |item: &ListedItem| if let ListedItem::File { stamp, .. } = item { stamp.size } else { 0 };
        self.items.values().map(size).fold(0, u64::saturating_add)
    }

    /// The items in the order to send them: a folder before what is in it, and URLs last, so that
    /// the plugins and the proxy are there before them.
    pub(crate) fn take_items(&mut self) -> Vec<(PathBuf, ListedItem)> {
        let mut items = Vec::from_iter(std::mem::take(&mut self.items));
        items.sort_unstable_by(|a, b| {
            (matches!(a.1, ListedItem::Url(_)), &a.0).cmp(&(matches!(b.1, ListedItem::Url(_)), &b.0))
        });
        items
    }

    pub(crate) fn add_entry(&mut self, folder: &Path, entry: &str, preserve_paths: bool) -> Result<(), TransferError> {
        if file_name::is_url(entry) {
            let without_query = entry.split('?').next().unwrap_or_default();
            return self.insert(path_from_text(file_name::base(without_query)), ListedItem::Url(entry.into()));
        }
        let path = folder.join(path_from_text(entry));
        let name = file_name::name_on_arrival(entry, preserve_paths).map_err(|why| bad_name_error(&path, &why))?;
        self.add(path, name.clone())?;
        for parent in name.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            if !self.items.contains_key(parent) {
                let path = folder.join(parent);
                let metadata = fs::metadata(&path).map_err(|error| TransferError::reading(&path, error))?;
                self.insert(parent.into(), ListedItem::Folder { mode: metadata.mode() & PERMISSIONS })?;
            }
        }
        Ok(())
    }

    /// Adds a path that the job names. With an empty name, it adds only the contents of the folder.
    pub(crate) fn add(&mut self, path: PathBuf, name: PathBuf) -> Result<(), TransferError> {
        self.follow(path, name, HowListed::Named)
    }

    /// Adds a file at the top of the scratch folder, which the job does not name. A folder is passed over.
    pub(crate) fn add_top_file(
        &mut self,
        path: PathBuf,
        name: PathBuf,
        metadata: &Metadata,
    ) -> Result<(), TransferError> {
        match metadata.is_symlink() {
            true if path.is_dir() => Ok(()),
            true => self.follow(path, name, HowListed::Found),
            false if metadata.is_file() => self.insert(name, ListedItem::File { path, stamp: FileStamp::of(metadata) }),
            false => Ok(()),
        }
    }

    pub(crate) fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES {
            self.notes.push(note);
        }
    }

    /// Adds a path that may have links in it.
    fn follow(&mut self, path: PathBuf, name: PathBuf, how: HowListed) -> Result<(), TransferError> {
        let unreadable = |error| TransferError::reading(&path, error);
        let real = match &self.side {
            ListingSide::Worker { scratch } => match path.canonicalize() {
                Ok(real) if real.starts_with(scratch) => real,
                Err(error) if path.starts_with(scratch) && !path.ancestors().any(Path::is_symlink) => {
                    return Err(unreadable(error));
                }
                _ => return self.add_outside_output(scratch.clone(), path, name, how),
            },
            ListingSide::AccessPoint(_) => match fs::metadata(&path) {
                Ok(found) if found.is_dir() => path.canonicalize().map_err(unreadable)?,
                Ok(found) => return self.add_found(path, name, &found),
                Err(error) if how == HowListed::Found && leads_nowhere(&error) => return Ok(()),
                Err(error) => return Err(unreadable(error)),
            },
        };
        let found = fs::metadata(&real).map_err(unreadable)?;
        if found.is_dir() && self.open_folders.iter().any(|open| open.starts_with(&real)) {
            self.note(format!("the link {} was left out, as it leads to a folder above itself", name_for_owner(&name)));
            return Ok(());
        }
        self.add_found(real, name, &found)
    }

    fn add_outside_output(
        &mut self,
        scratch: PathBuf,
        path: PathBuf,
        name: PathBuf,
        how: HowListed,
    ) -> Result<(), TransferError> {
        let mut hasher = DefaultHasher::new();
        path.hash(&mut hasher);
        let copy = scratch.join(COPIES).join(format!("{:016x}", hasher.finish()));
        if copy.canonicalize().is_ok_and(|real| real == copy) {
            let found = fs::metadata(&copy).map_err(|error| TransferError::reading(&path, error))?;
            return self.add_found(copy, name, &found);
        }
        let is_link = path.components().as_path().is_symlink();
        if how == HowListed::Named || self.notes_every_link || path.exists() {
            self.note(format!(
                "the link {} was left out, as it leads to no file that the job can copy",
                name_for_owner(&name)
            ));
        }
        let missing = TransferError::reading(&path, Errno::NOENT);
        if self.outside_outputs.len() < MAX_ITEMS as usize {
            self.outside_outputs.push(OutsideOutput { path, copy, is_named: how == HowListed::Named });
        }
        if is_link { Ok(()) } else { Err(missing) }
    }

    /// `path` is that of a folder only if it has no links in it.
    fn add_found(&mut self, path: PathBuf, name: PathBuf, found: &Metadata) -> Result<(), TransferError> {
        if found.file_type().is_socket() || found.file_type().is_fifo() {
            return Ok(());
        }
        if !found.is_dir() {
            return self.insert(name, ListedItem::File { path, stamp: FileStamp::of(found) });
        }
        if let ListingSide::AccessPoint(allowed) = &self.side {
            let folder = open_as_user(CWD, &path, OFlags::PATH, Mode::empty()).map_err(io::Error::from);
            folder
                .and_then(|folder| allowed.check(folder, None))
                .map_err(|error| TransferError::reading(&path, error))?;
        }
        if !name.as_os_str().is_empty() {
            self.insert(name.clone(), ListedItem::Folder { mode: found.mode() & PERMISSIONS })?;
        }
        self.open_folders.push(path.clone());
        let added = self.add_contents(&path, &name);
        self.open_folders.pop();
        added
    }

    fn add_contents(&mut self, folder: &Path, name: &Path) -> Result<(), TransferError> {
        let is_scratch = matches!(&self.side, ListingSide::Worker { scratch } if scratch == folder);
        for entry in fs::read_dir(folder).map_err(|error| TransferError::reading(folder, error))? {
            let entry = entry.map_err(|error| TransferError::reading(folder, error))?;
            let own_name = entry.file_name();
            let is_script = own_name.as_bytes().starts_with(SCRIPT_PREFIX.as_bytes());
            if is_script || file_name::is_partial_file(&own_name) || is_scratch && is_starters_file(&own_name) {
                continue;
            }
            match self.add_child(&entry, &name.join(own_name)) {
                // One output that cannot be listed must not cost the others.
                Err(error) if matches!(self.side, ListingSide::Worker { .. }) && !self.is_full() => {
                    self.deferred_error.get_or_insert(error);
                }
                added => added?,
            }
        }
        Ok(())
    }

    fn add_child(&mut self, entry: &fs::DirEntry, name: &Path) -> Result<(), TransferError> {
        let path = entry.path();
        // This bounds the recursion too.
        let name = file_name::confine(name).map_err(|why| bad_name_error(&path, &why))?;
        match entry.metadata() {
            Ok(metadata) if metadata.is_symlink() => self.follow(path, name, HowListed::Found),
            Ok(metadata) => self.add_found(path, name, &metadata),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(TransferError::reading(&path, error)),
        }
    }

    fn insert(&mut self, name: PathBuf, item: ListedItem) -> Result<(), TransferError> {
        if self.is_full() {
            let detail = format!("there are over {MAX_ITEMS} files and folders, or {} MiB of paths", MAX_LISTING >> 20);
            return Err(TransferError::errno(SEND_FAILED, Errno::TOOBIG, detail).with_advice("put them in an archive"));
        }
        self.path_bytes += name.as_os_str().len();
        self.path_bytes += if let ListedItem::File { path, .. } = &item { path.as_os_str().len() } else { 0 };
        self.items.insert(name, item);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.items.len() as u64 >= MAX_ITEMS || self.path_bytes > MAX_LISTING
    }
}

/// Whether the worker itself keeps a file of this name at the top of the scratch folder.
pub(crate) fn is_starters_file(name: &OsStr) -> bool {
    [".job.ad", ".machine.ad", ".update.ad", ".update.ad.tmp", COPIES].iter().any(|metadata| name == *metadata)
}

fn leads_nowhere(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::LOOP | Errno::NOTDIR))
}

/// A name as the job's owner knows it.
pub(crate) fn name_for_owner(name: &Path) -> String {
    command::path_on_access_point(name).as_deref().unwrap_or(name).display().to_string()
}

fn bad_name_error(path: &Path, why: &BadFileName) -> TransferError {
    let detail = format!("{} cannot keep its name in the job's sandbox: {why}", path.display());
    TransferError::errno(SEND_FAILED, Errno::PERM, detail)
        .with_advice("list it by an absolute path, or put it in an archive")
}
