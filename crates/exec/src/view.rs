//! A job's own view of the file system: secrets covered, and shared folders replaced by private ones.
//!
//! A job can rename and relink what it owns while another of its programs starts, so each mount goes by a descriptor that
//! has been checked, and not by a path.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use eyrie_os_user::{OsUser, as_root, can_switch};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::dup2_stdin;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, open, openat2};
use rustix::io::Errno;
use rustix::process::fchdir;

use crate::execute_cover::ExecuteCover;
use crate::own_root::{OwnRoot, make_read_only};
use crate::setup::{c_path, write};
use crate::{Isolation, SharedUser};

/// In the scratch folder, for what stands for the shared folders.
const PRIVATE: &str = ".private";
pub(crate) const NONE: Option<&CStr> = None;
/// Standard input is set later, so until then its number is a way to name a descriptor.
pub(crate) const STDIN_PATH: &CStr = c"/proc/self/fd/0";

#[derive(Clone, Default)]
pub struct FilesystemView {
    /// Files and folders that it is to find empty.
    pub hidden: Vec<PathBuf>,
    /// Devices that it is not to use.
    pub hidden_devices: Vec<PathBuf>,
    pub scratch: PathBuf,
    /// Folders, with no link in their paths, of which it has its own within the scratch folder.
    pub private: Vec<PathBuf>,
    /// A folder within one of those that keeps its place, such as the job's `Iwd`. Its path has no link either.
    pub kept: Option<PathBuf>,
    /// The MiB of a `/dev/shm` of its own.
    pub shared_memory: Option<i64>,
    pub isolation: Option<Isolation>,
    pub shared_user: Option<SharedUser>,
}

/// All that has ever been hidden, and still exists. It stays hidden if a folder above it is renamed.
#[derive(Default)]
pub(crate) struct HiddenFiles(Mutex<Vec<File>>);

/// A view, ready to be entered without allocating.
pub(crate) struct MountPlan {
    /// Without root, mounts need a user namespace, in which the ids stay what they are.
    id_maps: Option<[String; 2]>,
    covers: Vec<HidingMount>,
    hidden_devices: Vec<CString>,
    execute_cover: Option<ExecuteCover>,
    scratch: CString,
    kept: Vec<KeptMount>,
    own_root: Option<OwnRoot>,
    binds: Vec<BindMount>,
    shared_memory: Option<CString>,
}

struct HidingMount {
    path: CString,
    is_folder: bool,
    identity: (u64, u64),
}

/// Something of a shared folder that is mounted into the private one.
struct KeptMount {
    source: CString,
    /// From the scratch folder.
    place: CString,
    is_read_only: bool,
}

struct BindMount {
    /// From the scratch folder.
    source: CString,
    place: CString,
    flags: MsFlags,
}

impl FilesystemView {
    /// The folders that must exist. The scratch folder keeps its path even if that lies in a private folder.
    pub fn folders(&self) -> Vec<PathBuf> {
        let deepest = |shared| if self.scratch.starts_with(shared) { &self.scratch } else { shared };
        self.private.iter().map(|shared| self.scratch.join(stand_in(deepest(shared)))).collect()
    }

    pub(crate) fn is_private(&self, path: &Path) -> bool {
        self.private.iter().any(|shared| path.starts_with(shared))
    }

    /// Makes the places for them, with the job's rights.
    fn prepare_kept(&self, account: &OsUser) -> io::Result<Vec<KeptMount>> {
        let mut wanted = Vec::from_iter(self.kept.iter().map(|folder| (folder.clone(), false)));
        for (path, is_read_only) in self.isolation.iter().flat_map(Isolation::shared) {
            let is_inside = |real: &PathBuf| self.is_private(real) && !self.private.contains(real);
            wanted.extend(path.canonicalize().ok().filter(is_inside).map(|real| (real, is_read_only)));
        }
        wanted.sort();
        wanted.dedup_by(|inner, outer| inner.0.starts_with(&outer.0));
        let prepare = |(source, is_read_only): (PathBuf, bool)| {
            let place = self.scratch.join(stand_in(&source));
            let is_folder = source.is_dir();
            account.act(|| {
                fs::create_dir_all(if is_folder { &place } else { place.parent().unwrap_or(&place) })?;
                if !is_folder {
                    File::options().append(true).create(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&place)?;
                }
                Ok(KeptMount { place: c_path(&stand_in(&source))?, source: c_path(&source)?, is_read_only })
            })?
        };
        wanted.into_iter().map(prepare).collect()
    }
}

fn stand_in(shared: &Path) -> PathBuf {
    Path::new(PRIVATE).join(shared.strip_prefix("/").unwrap_or(shared))
}

impl HiddenFiles {
    /// Where they are now.
    pub(crate) fn paths(&self, wanted: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
        Ok(as_root(|| self.locate(wanted))??.into_iter().map(|(path, _)| path).collect())
    }

    /// The deepest come first, while they can still be reached.
    fn covers(&self, wanted: &[PathBuf]) -> io::Result<Vec<HidingMount>> {
        let mut found = as_root(|| self.locate(wanted))??;
        found.sort_by(|a, b| b.0.cmp(&a.0));
        let cover = |(path, file): &(PathBuf, fs::Metadata)| {
            Ok(HidingMount { path: c_path(path)?, is_folder: file.is_dir(), identity: (file.dev(), file.ino()) })
        };
        found.iter().map(cover).collect()
    }

    fn locate(&self, wanted: &[PathBuf]) -> io::Result<Vec<(PathBuf, fs::Metadata)>> {
        let mut files = self.0.lock();
        for path in wanted {
            match open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                Ok(file) => files.push(file.into()),
                // What the daemon cannot reach, a job cannot either.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP) => {}
                Err(why) => return Err(why.into()),
            }
        }
        let mut found = Vec::<fs::Metadata>::new();
        files.retain(|file| {
            let is_new = |new: &fs::Metadata| found.iter().all(|old| (old.dev(), old.ino()) != (new.dev(), new.ino()));
            let kept = file.metadata().ok().filter(|it| it.nlink() > 0 && (it.is_dir() || it.is_file()) && is_new(it));
            kept.map(|metadata| found.push(metadata)).is_some()
        });
        let paths = files.iter().map(|file| fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())));
        paths.zip(found).map(|(path, metadata)| Ok((path?, metadata))).collect()
    }
}

impl MountPlan {
    pub(crate) fn new(view: &FilesystemView, account: &OsUser, hidden_files: &HiddenFiles) -> io::Result<Self> {
        let mut binds = Vec::new();
        for shared in &view.private {
            binds.push(BindMount {
                source: c_path(&stand_in(shared))?,
                place: c_path(shared)?,
                flags: MsFlags::MS_REC,
            });
            if view.scratch.starts_with(shared) {
                binds.push(BindMount { source: c".".into(), place: c_path(&view.scratch)?, flags: MsFlags::empty() });
            }
        }
        let size = view.shared_memory.filter(|_| Path::new("/dev/shm").is_dir());
        let shared_user = view.shared_user.as_ref().filter(|_| view.isolation.is_none());
        Ok(Self {
            id_maps: (!can_switch())
                .then(|| [account.uid.as_raw(), account.gid.as_raw()].map(|id| format!("{id} {id} 1"))),
            covers: hidden_files.covers(&view.hidden)?,
            hidden_devices: view.hidden_devices.iter().map(|device| c_path(device)).collect::<Result<_, _>>()?,
            execute_cover: shared_user.map(|user| ExecuteCover::new(&view.scratch, user)).transpose()?.flatten(),
            scratch: c_path(&view.scratch)?,
            kept: view.prepare_kept(account)?,
            own_root: view.isolation.as_ref().map(|isolation| OwnRoot::new(view, isolation)).transpose()?,
            binds,
            shared_memory: size.map(|size| CString::new(format!("size={size}m"))).transpose()?,
        })
    }

    pub(crate) fn namespaces(&self) -> CloneFlags {
        CloneFlags::CLONE_NEWNS | if self.id_maps.is_some() { CloneFlags::CLONE_NEWUSER } else { CloneFlags::empty() }
    }

    /// In the new process, first.
    pub(crate) fn cover_secrets(&self) -> io::Result<()> {
        if let Some([users, groups]) = &self.id_maps {
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", users)?;
            write(c"/proc/self/gid_map", groups)?;
        }
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        for HidingMount { path, is_folder, identity } in &self.covers {
            let place = open_without_links(CWD, path)?;
            fstat(&place)
                .and_then(|it| if (it.st_dev, it.st_ino) == *identity { Ok(()) } else { Err(Errno::STALE) })?;
            dup2_stdin(place)?;
            match is_folder {
                true => mount(Some(c"tmpfs"), STDIN_PATH, Some(c"tmpfs"), MsFlags::MS_RDONLY, NONE)?,
                false => mount(Some(c"/dev/null"), STDIN_PATH, NONE, MsFlags::MS_BIND, NONE)?,
            }
        }
        for device in &self.hidden_devices {
            match mount(Some(c"/dev/null"), &**device, NONE, MsFlags::MS_BIND, NONE) {
                Err(nix::Error::ENOENT) => continue,
                covered => covered?,
            }
            // Opening it must be refused, as by HTCondor's cgroup, so that a driver's library does not take it for a GPU.
            let closed = MsFlags::MS_NODEV | MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC | MsFlags::MS_RDONLY;
            mount(NONE, &**device, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | closed, NONE)?;
        }
        // The standard streams may be opened next, and must not be files of another job.
        self.execute_cover.iter().try_for_each(ExecuteCover::mount)
    }

    /// In the new process, after [`Self::cover_secrets`].
    pub(crate) fn enter(&self) -> io::Result<()> {
        let mut scratch = open_without_links(CWD, &self.scratch)?;
        for KeptMount { source, place, is_read_only } in &self.kept {
            // Standard output is set later too.
            nix::unistd::dup2_stdout(open_without_links(CWD, source)?)?;
            dup2_stdin(open_without_links(&scratch, place)?)?;
            mount(Some(c"/proc/self/fd/1"), STDIN_PATH, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
            if *is_read_only {
                dup2_stdin(open_without_links(&scratch, place)?)?;
                make_read_only(STDIN_PATH)?;
            }
        }
        if let Some(root) = &self.own_root {
            root.enter(scratch)?;
            scratch = open_without_links(CWD, &self.scratch)?;
        }
        for BindMount { source, place, flags } in &self.binds {
            dup2_stdin(open_without_links(&scratch, source)?)?;
            fchdir(open_without_links(CWD, place)?)?;
            mount(Some(STDIN_PATH), c".", NONE, MsFlags::MS_BIND | *flags, NONE)?;
        }
        if let Some(size) = &self.shared_memory {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            mount(Some(c"tmpfs"), c"/dev/shm", Some(c"tmpfs"), flags, Some(&**size))?;
        }
        Ok(())
    }
}

pub(crate) fn open_without_links(folder: impl AsFd, path: &CStr) -> io::Result<OwnedFd> {
    Ok(openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}
