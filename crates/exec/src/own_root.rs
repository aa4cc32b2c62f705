//! A root folder of a job's own, which has only what its [`Isolation`] allows.
//!
//! It is put together on a tmpfs over `EXECUTE`, in the job's mount namespace, and then the machine's root is unmounted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{dup2_stdin, pivot_root};
use rustix::fs::{Mode, OFlags, mkdir, open, statvfs, symlink};
use rustix::process::chdir;

use crate::setup::c_path;
use crate::view::{NONE, STDIN_PATH};
use crate::{FilesystemView, Isolation, spawn};

pub(crate) struct OwnRoot {
    staging: CString,
    /// Each with its place, from the new root.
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
    /// Only the tmpfs itself, and not what is mounted in it.
    Seal,
}

/// What is to be at a path.
#[derive(Clone, PartialEq)]
enum RootEntry {
    Shared {
        is_read_only: bool,
    },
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
        let contents = contents(view, isolation);
        let relative = |path: &Path| c_path(&Path::new(".").join(path.strip_prefix("/").unwrap_or(path)));
        // A folder comes before all that is in it.
        for (path, content) in &contents {
            let around = mounted.iter().rfind(|(outer, _)| path.starts_with(outer)).map(|(_, content)| *content);
            let is_there = matches!(around, Some(RootEntry::Shared { .. } | RootEntry::Scratch));
            let is_needless = match content {
                _ if matches!(around, Some(RootEntry::Link(_))) => true,
                RootEntry::Shared { .. } => around == Some(content),
                RootEntry::Link(_) | RootEntry::Placeholder => is_there,
                RootEntry::Withheld => !is_there,
                RootEntry::Scratch => false,
            };
            if is_needless {
                continue;
            }
            if !is_there {
                let is_file = matches!(content, RootEntry::Shared { .. }) && !path.is_dir();
                let is_folder = !is_file && !matches!(content, RootEntry::Link(_));
                let folders = Vec::from_iter(path.ancestors().skip(usize::from(!is_folder)));
                for folder in folders.into_iter().rev().filter(|folder| made.insert(folder)) {
                    steps.push((relative(folder)?, RootStep::MakeFolder));
                }
                if is_file {
                    steps.push((relative(path)?, RootStep::MakeFile));
                }
            }
            let step = match content {
                RootEntry::Shared { .. } => RootStep::Bind(c_path(path)?),
                RootEntry::Link(target) => RootStep::MakeLink(c_path(target)?),
                RootEntry::Withheld => RootStep::MountEmpty,
                RootEntry::Scratch => RootStep::BindScratch,
                RootEntry::Placeholder => continue,
            };
            steps.push((relative(path)?, step));
            if *content == (RootEntry::Shared { is_read_only: true }) {
                steps.push((relative(path)?, RootStep::MakeReadOnly));
            }
            made.extend(path.ancestors());
            mounted.push((path, content));
        }
        if Path::new("/dev/pts").is_dir() {
            steps.push((c"dev/pts".into(), RootStep::MountTerminals));
        }
        for (path, _) in mounted.iter().filter(|(_, content)| **content == RootEntry::Withheld) {
            steps.push((relative(path)?, RootStep::Seal));
        }
        steps.push((c".".into(), RootStep::Seal));
        Ok(Self { staging: c_path(view.scratch.parent().unwrap_or(&view.scratch))?, steps })
    }

    /// In the new process.
    pub(crate) fn enter(&self, scratch: OwnedFd) -> io::Result<()> {
        let bind = MsFlags::MS_BIND | MsFlags::MS_REC;
        dup2_stdin(scratch)?;
        mount_empty(&self.staging)?;
        chdir(&self.staging)?;
        for (place, step) in &self.steps {
            let place = place.as_c_str();
            match step {
                RootStep::MakeFolder => mkdir(place, Mode::from_raw_mode(0o755))?,
                RootStep::MakeFile => drop(open(place, OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?),
                RootStep::MakeLink(target) => symlink(target, place)?,
                RootStep::Bind(source) => mount(Some(source.as_c_str()), place, NONE, bind, NONE)?,
                RootStep::BindScratch => mount(Some(STDIN_PATH), place, NONE, bind, NONE)?,
                RootStep::MountEmpty => mount_empty(place)?,
                // The lender's terminals belong to the job's user.
                RootStep::MountTerminals => mount(
                    Some(c"devpts"),
                    place,
                    Some(c"devpts"),
                    MsFlags::MS_NOSUID,
                    Some(c"newinstance,ptmxmode=0666"),
                )?,
                RootStep::MakeReadOnly => make_read_only(place)?,
                RootStep::Seal => remount_read_only(place)?,
            }
        }
        // The old root comes to lie over the new one, so it needs no folder of its own.
        pivot_root(c".", c".")?;
        umount2(c".", MntFlags::MNT_DETACH)?;
        Ok(chdir(c"/")?)
    }
}

fn contents(view: &FilesystemView, isolation: &Isolation) -> BTreeMap<PathBuf, RootEntry> {
    let mut contents =
        BTreeMap::from_iter(isolation.withheld_from(view).map(|path| (path.into(), RootEntry::Withheld)));
    for (path, is_read_only) in isolation.shared().chain(["/dev", "/proc"].map(|path| (Path::new(path), false))) {
        let Ok(real) = path.canonicalize() else { continue };
        if real != path {
            contents.insert(path.into(), RootEntry::Link(real.clone()));
        }
        // What lies in a private folder has been mounted there.
        if !view.is_private(&real) {
            contents.insert(real, RootEntry::Shared { is_read_only });
        }
    }
    contents.extend(view.private.iter().map(|shared| (shared.clone(), RootEntry::Placeholder)));
    contents.extend(view.scratch.parent().map(|execute| (execute.into(), RootEntry::Withheld)));
    contents.insert(view.scratch.clone(), RootEntry::Scratch);
    contents
}

fn mount_empty(place: &CStr) -> io::Result<()> {
    Ok(mount(Some(c"tmpfs"), place, Some(c"tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(c"mode=755"))?)
}

/// With the mounts below it, where the kernel can do that.
pub(crate) fn make_read_only(place: &CStr) -> io::Result<()> {
    match spawn::make_mounts_read_only(place) {
        Err(Errno::ENOSYS | Errno::EPERM) => remount_read_only(place),
        done => Ok(done?),
    }
}

fn remount_read_only(place: &CStr) -> io::Result<()> {
    // A user namespace may not drop these, and `statvfs` has the same numbers for them.
    let restrictions = MsFlags::from_bits_truncate(statvfs(place)?.f_flag.bits() as _)
        & (MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC);
    Ok(mount(NONE, place, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | restrictions, NONE)?)
}
