//! A root folder of a job's own, which has only what its [`Isolation`] allows.
//!
//! It is put together on a tmpfs over `EXECUTE`, in the job's mount namespace, and then the machine's root is unmounted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{dup2_stdin, pivot_root};
use rustix::fs::{Mode, OFlags, mkdir, open, symlink};
use rustix::process::chdir;

use crate::child_calls::{NONE, STDIN_PATH, c_path, make_read_only, mount_empty_folder, remount_read_only};
use crate::view::{FilesystemView, Isolation, PathAccess};

/// The steps that build the root folder, prepared so that a new process can take them without allocating.
pub(crate) struct OwnRoot {
    /// Where the new root is put together.
    staging: CString,
    /// Each step has the path that it acts on, relative to the new root.
    steps: Vec<(CString, RootStep)>,
}

enum RootStep {
    MakeFolder,
    MakeFile,
    MakeLink(CString),
    Bind(CString),
    BindScratch,
    MountEmpty,
    MountTerminals,
    MakeReadOnly,
    /// Makes a tmpfs read-only, and not what is mounted in it.
    Seal,
}

/// What is to be at a path.
#[derive(Clone, PartialEq)]
enum RootEntry {
    Shared(PathAccess),
    Link(PathBuf),
    Withheld,
    Scratch,
    /// A private folder will be mounted there.
    Placeholder,
}

impl OwnRoot {
    pub(crate) fn new(view: &FilesystemView, isolation: &Isolation) -> io::Result<Self> {
        let mut steps = Vec::new();
        let mut made = BTreeSet::from([Path::new("/")]);
        let mut mounted = Vec::<(&Path, &RootEntry)>::new();
        let entries = entries(view, isolation);
        let relative = |path: &Path| c_path(&Path::new(".").join(path.strip_prefix("/").unwrap_or(path)));
        // A folder comes before all that is in it.
        for (path, entry) in &entries {
            let enclosing = mounted.iter().rfind(|(outer, _)| path.starts_with(outer)).map(|(_, entry)| *entry);
            let is_within_machines_mount = matches!(enclosing, Some(RootEntry::Shared(_) | RootEntry::Scratch));
            let is_needless = match entry {
                _ if matches!(enclosing, Some(RootEntry::Link(_))) => true,
                RootEntry::Shared(_) => enclosing == Some(entry),
                RootEntry::Link(_) | RootEntry::Placeholder => is_within_machines_mount,
                RootEntry::Withheld => !is_within_machines_mount,
                RootEntry::Scratch => false,
            };
            if is_needless {
                continue;
            }
            if !is_within_machines_mount {
                let is_file = matches!(entry, RootEntry::Shared(_)) && !path.is_dir();
                let is_folder = !is_file && !matches!(entry, RootEntry::Link(_));
                let folders = Vec::from_iter(path.ancestors().skip(usize::from(!is_folder)));
                for folder in folders.into_iter().rev().filter(|folder| made.insert(folder)) {
                    steps.push((relative(folder)?, RootStep::MakeFolder));
                }
                if is_file {
                    steps.push((relative(path)?, RootStep::MakeFile));
                }
            }
            let step = match entry {
                RootEntry::Shared(_) => RootStep::Bind(c_path(path)?),
                RootEntry::Link(target) => RootStep::MakeLink(c_path(target)?),
                RootEntry::Withheld => RootStep::MountEmpty,
                RootEntry::Scratch => RootStep::BindScratch,
                RootEntry::Placeholder => continue,
            };
            steps.push((relative(path)?, step));
            if *entry == RootEntry::Shared(PathAccess::ReadOnly) {
                steps.push((relative(path)?, RootStep::MakeReadOnly));
            }
            made.extend(path.ancestors());
            mounted.push((path, entry));
        }
        if Path::new("/dev/pts").is_dir() {
            steps.push((c"dev/pts".into(), RootStep::MountTerminals));
        }
        for (path, _) in mounted.iter().filter(|(_, entry)| **entry == RootEntry::Withheld) {
            steps.push((relative(path)?, RootStep::Seal));
        }
        steps.push((c".".into(), RootStep::Seal));
        Ok(Self { staging: c_path(view.scratch.parent().unwrap_or(&view.scratch))?, steps })
    }

    /// Builds the root folder, and changes to it. The new process calls this.
    pub(crate) fn enter(&self, scratch: OwnedFd) -> io::Result<()> {
        let bind = MsFlags::MS_BIND | MsFlags::MS_REC;
        dup2_stdin(scratch)?;
        mount_empty_folder(&self.staging)?;
        chdir(&self.staging)?;
        for (path, step) in &self.steps {
            let path = path.as_c_str();
            match step {
                RootStep::MakeFolder => mkdir(path, Mode::from_raw_mode(0o755))?,
                RootStep::MakeFile => drop(open(path, OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?),
                RootStep::MakeLink(target) => symlink(target, path)?,
                RootStep::Bind(source) => mount(Some(source.as_c_str()), path, NONE, bind, NONE)?,
                RootStep::BindScratch => mount(Some(STDIN_PATH), path, NONE, bind, NONE)?,
                RootStep::MountEmpty => mount_empty_folder(path)?,
                // The machine's own terminals may belong to the job's user, so the job gets new ones.
                RootStep::MountTerminals => mount(
                    Some(c"devpts"),
                    path,
                    Some(c"devpts"),
                    MsFlags::MS_NOSUID,
                    Some(c"newinstance,ptmxmode=0666"),
                )?,
                RootStep::MakeReadOnly => make_read_only(path)?,
                RootStep::Seal => remount_read_only(path)?,
            }
        }
        // The old root comes to lie over the new one, so it needs no folder of its own.
        pivot_root(c".", c".")?;
        umount2(c".", MntFlags::MNT_DETACH)?;
        Ok(chdir(c"/")?)
    }
}

/// All that the new root folder is to have, by path.
fn entries(view: &FilesystemView, isolation: &Isolation) -> BTreeMap<PathBuf, RootEntry> {
    let mut entries = BTreeMap::from_iter(isolation.withheld_from(view).map(|path| (path.into(), RootEntry::Withheld)));
    for (path, access) in
        isolation.shared_paths().chain(["/dev", "/proc"].map(|path| (Path::new(path), PathAccess::ReadWrite)))
    {
        let Ok(real) = path.canonicalize() else { continue };
        if real != path {
            entries.insert(path.into(), RootEntry::Link(real.clone()));
        }
        // What lies in a private folder has been mounted there.
        if !view.is_private(&real) {
            entries.insert(real, RootEntry::Shared(access));
        }
    }
    entries.extend(view.private.iter().map(|shared| (shared.clone(), RootEntry::Placeholder)));
    entries.extend(view.scratch.parent().map(|execute| (execute.into(), RootEntry::Withheld)));
    entries.insert(view.scratch.clone(), RootEntry::Scratch);
    entries
}
