//! What to send: a job's lists, with their folders opened.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::job::Job;
use crate::limits::{MAX_ITEMS, MAX_LISTING};
use crate::line::PERMISSIONS;
use crate::name::{self, BadName};
use crate::outcome::{Fault, SENDING};
use crate::spool;

pub(crate) enum Item {
    File { path: PathBuf, size: u64 },
    Folder { mode: u32 },
    Url(String),
}

/// Each name once, and a folder before what is in it.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) items: HashMap<PathBuf, Item>,
    weight: usize,
    /// To be reported once the rest is sent.
    pub(crate) fault: Option<Fault>,
    /// Its paths have no links in them, and none may have appeared since.
    pub(crate) is_resolved: bool,
}

impl Listing {
    /// What a worker needs. What an earlier run left in the spool takes the place of inputs of the same name.
    pub(crate) fn of_inputs(job: &Job, executable_name: Option<&str>) -> Result<Self, Fault> {
        let folder =
            job.folder().ok_or_else(|| Fault::new(SENDING, 0, "the job's Iwd is not an absolute path".into()))?;
        let mut listing = Self::default();
        // Listed first, since that finishes an interrupted move into the spool, where a spooled job's inputs are.
        let spooled = match spool::entries(&job.spool) {
            // An admin may close `SPOOL` to users, which is nothing to a job that keeps no files there.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !spool::may_use_spool(&job.ad) => Vec::new(),
            entries => entries.map_err(|error| Fault::reading(&job.spool, error))?,
        };
        for entry in job.inputs() {
            listing.add_entry(&folder, &entry, job.preserves_paths())?;
        }
        if let Some(executable) = job.executable() {
            let name = executable_name.unwrap_or(name::base(&executable));
            if name::is_url(&executable) {
                listing.insert(name.into(), Item::Url(executable.to_string()))?;
            } else {
                listing.add(folder.join(&*executable), name.into())?;
            }
        }
        let logs = job.event_logs();
        for name in spooled {
            let path = job.spool.join(&name);
            if !logs.contains(&path) {
                listing.add(path, name)?;
            }
        }
        Ok(listing)
    }

    /// What `condor_transfer_data` fetches.
    pub(crate) fn of_spooled_outputs(job: &Job) -> Result<Self, Fault> {
        let mut listing = Self::default();
        for name in spool::outputs(job).map_err(|error| Fault::reading(&job.spool, error))? {
            listing.add(job.spool.join(&name), name)?;
        }
        Ok(listing)
    }

    pub(crate) fn size(&self) -> u64 {
        let size = |item: &Item| if let Item::File { size, .. } = item { *size } else { 0 };
        self.items.values().map(size).fold(0, u64::saturating_add)
    }

    /// URLs come last, so that the plugins and the proxy are there before them.
    pub(crate) fn into_items(self) -> Vec<(PathBuf, Item)> {
        let mut items: Vec<_> = self.items.into_iter().collect();
        items.sort_unstable_by(|a, b| (matches!(a.1, Item::Url(_)), &a.0).cmp(&(matches!(b.1, Item::Url(_)), &b.0)));
        items
    }

    pub(crate) fn add_entry(&mut self, folder: &Path, entry: &str, preserve_paths: bool) -> Result<(), Fault> {
        if name::is_url(entry) {
            let without_query = entry.split('?').next().unwrap_or_default();
            return self.insert(name::base(without_query).into(), Item::Url(entry.into()));
        }
        let path = folder.join(entry);
        let name = name::on_arrival(entry, preserve_paths).map_err(|why| misnamed(&path, &why))?;
        self.add(path, name.clone())?;
        for parent in name.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            if !self.items.contains_key(parent) {
                let path = folder.join(parent);
                let metadata = fs::metadata(&path).map_err(|error| Fault::reading(&path, error))?;
                self.insert(parent.into(), Item::Folder { mode: metadata.mode() & PERMISSIONS })?;
            }
        }
        Ok(())
    }

    /// With an empty name, only the contents of the folder.
    pub(crate) fn add(&mut self, path: PathBuf, name: PathBuf) -> Result<(), Fault> {
        let metadata = examine(&path)?;
        if metadata.file_type().is_socket() || metadata.file_type().is_fifo() {
            return Ok(());
        }
        if !metadata.is_dir() {
            return self.insert(name, Item::File { path, size: metadata.len() });
        }
        if !name.as_os_str().is_empty() {
            self.insert(name.clone(), Item::Folder { mode: metadata.mode() & PERMISSIONS })?;
        }
        for entry in fs::read_dir(&path).map_err(|error| Fault::reading(&path, error))? {
            let entry = entry.map_err(|error| Fault::reading(&path, error))?;
            // This bounds the recursion too.
            let name = name::confined(&name.join(entry.file_name())).map_err(|why| misnamed(&entry.path(), &why))?;
            self.add(entry.path(), name)?;
        }
        Ok(())
    }

    fn insert(&mut self, name: PathBuf, item: Item) -> Result<(), Fault> {
        self.weight += name.as_os_str().len();
        self.weight += if let Item::File { path, .. } = &item { path.as_os_str().len() } else { 0 };
        self.items.insert(name, item);
        if self.items.len() as u64 > MAX_ITEMS || self.weight > MAX_LISTING {
            let detail = format!("there are over {MAX_ITEMS} files and folders, or {} MiB of paths", MAX_LISTING >> 20);
            return Err(Fault::errno(SENDING, Errno::TOOBIG, detail).advise("put them in an archive"));
        }
        Ok(())
    }
}

/// A link to a file stands for the file. One to a folder is followed only if a slash comes after it, as in stock.
fn examine(path: &Path) -> Result<Metadata, Fault> {
    let own = fs::symlink_metadata(path).map_err(|error| Fault::reading(path, error))?;
    if !own.is_symlink() {
        return Ok(own);
    }
    let target = fs::metadata(path).map_err(|error| Fault::reading(path, error))?;
    if target.is_dir() {
        let advice = "a symbolic link to a directory is not transferred; list it with a slash at its end";
        return Err(Fault::reading(path, Errno::ISDIR).advise(advice));
    }
    Ok(target)
}

fn misnamed(path: &Path, why: &BadName) -> Fault {
    let detail = format!("{} cannot keep its name in the job's sandbox: {why}", path.display());
    Fault::errno(SENDING, Errno::PERM, detail).advise("list it by an absolute path, or put it in an archive")
}
