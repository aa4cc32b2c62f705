//! A job's spool folder.
//!
//! What arrives goes to a folder within it, which one rename marks as whole. Its entries are then moved up. Whoever
//! finds that unfinished finishes it, so a job never starts from half of one checkpoint and half of another.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use eyrie_classad::{Ad, Value, path_from_text, text_from_os};
use eyrie_job::attr;

use crate::job_files::{JobFiles, STREAMS};
use crate::{file_name, remaps};

const ARRIVING: &str = ".eyrie-arriving";
const ARRIVED: &str = ".eyrie-arrived";
/// Spooled inputs are dated back by this, so that whole seconds tell them from outputs however soon those come.
const BACKDATING: Duration = Duration::from_secs(5);

/// Whether a job's inputs were spooled, or it may save files between runs.
pub fn may_use_spool(job: &Ad) -> bool {
    job.attribute("SUBMIT_Iwd").is_some() || saves_files(job)
}

fn saves_files(job: &Ad) -> bool {
    [attr::SUCCESS_CHECKPOINT_EXIT_CODE, attr::SUCCESS_CHECKPOINT_EXIT_SIGNAL]
        .iter()
        .any(|name| job.attribute(name).is_some())
        || job.string(attr::WHEN_TO_TRANSFER_OUTPUT).is_some_and(|when| when.eq_ignore_ascii_case("ON_EXIT_OR_EVICT"))
}

/// What to set in the ad of a job whose inputs are spooled, so that it runs from `spool_folder`.
///
/// What is changed is kept as `SUBMIT_…`, which `condor_transfer_data` puts back. A second time, it is empty.
pub fn spooled_attributes(job: &Ad, spool_folder: &Path) -> Ad {
    let mut changes = Ad::builder();
    if job.attribute("SUBMIT_Iwd").is_some() {
        return changes.build();
    }
    let job = JobFiles::new(job.clone(), spool_folder.into());
    let mut change = |attribute: &str, old: &str, new: Value| {
        changes.set(&format!("SUBMIT_{attribute}"), old).set(attribute, new);
    };
    change("Iwd", &job.ad.string(attr::IWD).unwrap_or_default(), text_from_os(spool_folder).into_owned().into());
    let stdin = job.file_attribute(attr::IN).filter(|_| job.ad.boolean(attr::TRANSFER_IN) != Some(false));
    let files = [("Cmd", job.executable()), ("In", stdin)].into_iter();
    for (attribute, path) in
        files.chain([attr::USER_LOG, "x509userproxy"].map(|attribute| (attribute, job.file_attribute(attribute))))
    {
        if let Some(path) = path.filter(|path| path.contains('/') && !file_name::is_url(path)) {
            change(attribute, &path, file_name::base(&path).into());
        }
    }
    if let Some(inputs) = job.list_attribute(attr::TRANSFER_INPUT) {
        let keeps = |entry: &str| file_name::is_url(entry) || job.preserves_paths() && !entry.starts_with('/');
        let names = inputs.iter().map(|entry| if keeps(entry) { entry } else { file_name::base(entry) });
        let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        if names != inputs {
            change(attr::TRANSFER_INPUT, &inputs.join(","), names.join(",").into());
        }
    }
    if let Some(text) = job.ad.string(attr::TRANSFER_OUTPUT_REMAPS) {
        // The worker follows those to URLs, and the tool the others.
        let to_url =
            |rule: &&str| remaps::split_once(rule, '=').is_some_and(|(_, path)| file_name::is_url(path.trim()));
        let (urls, paths): (Vec<_>, Vec<_>) = remaps::rules(&text).partition(to_url);
        change(
            attr::TRANSFER_OUTPUT_REMAPS,
            &paths.join(";"),
            if urls.is_empty() { Value::Undefined } else { urls.join(";").into() },
        );
    }
    changes.build()
}

pub(crate) fn staging(spool: &Path) -> PathBuf {
    spool.join(ARRIVING)
}

pub(crate) fn is_reserved(name: &OsStr) -> bool {
    name == ARRIVING || name == ARRIVED || file_name::is_partial_file(name)
}

pub(crate) fn begin(spool: &Path) -> io::Result<()> {
    unless_missing(move_up(spool))?;
    abandon(spool)?;
    DirBuilder::new().recursive(true).mode(0o700).create(staging(spool))
}

pub(crate) fn abandon(spool: &Path) -> io::Result<()> {
    unless_missing(fs::remove_dir_all(staging(spool)))
}

pub(crate) fn commit(spool: &Path, are_inputs: bool) -> io::Result<()> {
    if are_inputs {
        let then = eyrie_host::system_time() - BACKDATING;
        let then = rustix::fs::Timespec::try_from(then.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let then = then.map_err(io::Error::other)?;
        let times = rustix::fs::Timestamps { last_access: then, last_modification: then };
        for entry in fs::read_dir(staging(spool))? {
            rustix::fs::utimensat(rustix::fs::CWD, entry?.path(), &times, rustix::fs::AtFlags::SYMLINK_NOFOLLOW)?;
        }
    }
    fs::rename(staging(spool), spool.join(ARRIVED))?;
    if are_inputs {
        return move_up(spool);
    }
    // No part of the last checkpoint may go before the whole of this one is on the disk, and the worker is about to hear so.
    let folder = fs::File::open(spool)?;
    folder.sync_all()?;
    move_up(spool)?;
    folder.sync_all()
}

/// The names at the top of the folder, which need not exist.
pub(crate) fn entries(spool: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = unless_missing(names_in(spool))?;
    if names.iter().any(|name| name.as_os_str() == ARRIVED) {
        move_up(spool)?;
        names = names_in(spool)?;
    }
    names.retain(|name| !is_reserved(name.as_os_str()));
    names.sort_unstable();
    Ok(names)
}

/// The entries that an earlier run saved, which the next must send back even if it does not change them.
pub(crate) fn saved_by_runs(job: &JobFiles) -> io::Result<Vec<PathBuf>> {
    let is_spooled = job.iwd().as_ref() == Some(&job.spool_folder);
    if is_spooled && !saves_files(&job.ad) {
        return Ok(Vec::new());
    }
    // The final streams of a spooled job that is run again would come back over those of the new run.
    let streams = STREAMS.iter().filter_map(|(_, attribute)| job.file_attribute(attribute)).filter(|_| is_spooled);
    let streams = Vec::from_iter(streams.map(|path| path_from_text(file_name::base(&path))));
    let mut names = left_by_runs(job)?;
    names.retain(|name| !streams.contains(name));
    Ok(names)
}

/// The entries that a run of the job left.
fn left_by_runs(job: &JobFiles) -> io::Result<Vec<PathBuf>> {
    // Stock dates the end of spooling a second early, and the disk's clock may lag by a tick.
    let since = job.ad.int("StageInFinish").unwrap_or(0).saturating_sub(1);
    let logs = job.event_logs();
    let mut names = entries(&job.spool_folder)?;
    names.retain(|name| {
        let path = job.spool_folder.join(name);
        !logs.contains(&path) && fs::symlink_metadata(path).is_ok_and(|entry| entry.mtime() >= since)
    });
    Ok(names)
}

/// The entries that the job's owner wants back: its outputs, its streams and its log.
pub(crate) fn outputs(job: &JobFiles) -> io::Result<Vec<PathBuf>> {
    let mut wanted = match job.list_attribute("SpooledOutputFiles") {
        Some(names) => names.iter().map(|name| path_from_text(name)).collect(),
        None => left_by_runs(job)?,
    };
    let streams = STREAMS.iter().filter_map(|(_, attribute)| job.file_attribute(attribute));
    wanted.extend(streams.map(|path| path_from_text(file_name::base(&path))));
    wanted
        .extend(job.event_logs().iter().filter_map(|log| log.strip_prefix(&job.spool_folder).ok().map(PathBuf::from)));
    wanted.sort_unstable();
    // A worker wrote `SpooledOutputFiles`, so it may only choose among what is there.
    let mut names = entries(&job.spool_folder)?;
    names.retain(|name| wanted.binary_search(name).is_ok());
    Ok(names)
}

fn move_up(spool: &Path) -> io::Result<()> {
    let arrived = spool.join(ARRIVED);
    for name in names_in(&arrived)? {
        let from = arrived.join(&name);
        let to = spool.join(&name);
        match fs::symlink_metadata(&to) {
            Ok(old) if old.is_dir() => fs::remove_dir_all(&to)?,
            Ok(_) => fs::remove_file(&to)?,
            Err(_) => {}
        }
        fs::rename(from, to)?;
    }
    fs::remove_dir(arrived)
}

fn names_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into())).collect()
}

fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
