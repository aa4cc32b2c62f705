//! A job's own view of the file system: secrets covered, and shared folders replaced by private ones.
//!
//! A job can rename and relink what it owns while another of its programs starts, so each mount goes by a descriptor that
//! has been checked, and not by a path.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_account::{Account, as_root, can_switch};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::dup2_stdin;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, open, openat2};
use rustix::io::Errno;

use super::setup::{text, write};

/// In the scratch folder, for what stands for the shared folders.
const PRIVATE: &str = ".private";
const NONE: Option<&CStr> = None;
/// Standard input is set later, so until then its number is a way to name a descriptor.
const HELD: &CStr = c"/proc/self/fd/0";

#[derive(Clone, Default)]
pub(crate) struct View {
    /// Files and folders that it is to find empty.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) scratch: PathBuf,
    /// Folders, with no link in their paths, of which it has its own within the scratch folder.
    pub(crate) private: Vec<PathBuf>,
    /// The MiB of a `/dev/shm` of its own.
    pub(crate) shared_memory: Option<i64>,
}

/// All that has ever been hidden, and still exists. It stays hidden if a folder above it is renamed.
#[derive(Default)]
pub(super) struct Secrets(Mutex<Vec<File>>);

/// A view, ready to be entered without allocating.
pub(super) struct Mounts {
    /// Without root, mounts need a user namespace, in which the ids stay what they are.
    id_maps: Option<[String; 2]>,
    covers: Vec<Cover>,
    scratch: CString,
    /// Each source, from the scratch folder, and its place.
    binds: Vec<(CString, CString)>,
    shared_memory: Option<CString>,
}

struct Cover {
    path: CString,
    is_folder: bool,
    identity: (u64, u64),
}

impl View {
    /// The folders that must exist. The scratch folder keeps its path even if that lies in a private folder.
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        let deepest = |shared| if self.scratch.starts_with(shared) { &self.scratch } else { shared };
        self.private.iter().map(|shared| self.scratch.join(stand_in(deepest(shared)))).collect()
    }
}

fn stand_in(shared: &Path) -> PathBuf {
    Path::new(PRIVATE).join(shared.strip_prefix("/").unwrap_or(shared))
}

impl Secrets {
    /// The deepest come first, while they can still be reached.
    fn covers(&self, wanted: &[PathBuf]) -> io::Result<Vec<Cover>> {
        let (mut files, mut covers) = (self.0.lock(), Vec::<Cover>::new());
        let opened = wanted.iter().filter_map(|path| open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok());
        for file in std::mem::take(&mut *files).into_iter().chain(opened.map(File::from)) {
            let Ok(found) = file.metadata() else { continue };
            let (identity, is_folder) = ((found.dev(), found.ino()), found.is_dir());
            if found.nlink() > 0 && (is_folder || found.is_file()) && covers.iter().all(|it| it.identity != identity) {
                let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
                files.push(file);
                covers.push(Cover { path: text(&path?)?, is_folder, identity });
            }
        }
        covers.sort_by(|a, b| b.path.cmp(&a.path));
        Ok(covers)
    }
}

impl Mounts {
    pub(super) fn new(view: &View, account: &Account, secrets: &Secrets) -> io::Result<Self> {
        let mut binds = Vec::new();
        for shared in &view.private {
            binds.push((text(&stand_in(shared))?, text(shared)?));
            if view.scratch.starts_with(shared) {
                binds.push((c".".into(), text(&view.scratch)?));
            }
        }
        let size = view.shared_memory.filter(|_| Path::new("/dev/shm").is_dir());
        Ok(Self {
            id_maps: (!can_switch())
                .then(|| [account.uid.as_raw(), account.gid.as_raw()].map(|id| format!("{id} {id} 1"))),
            covers: as_root(|| secrets.covers(&view.hidden))??,
            scratch: text(&view.scratch)?,
            binds,
            shared_memory: size.map(|size| CString::new(format!("size={size}m"))).transpose()?,
        })
    }

    pub(super) fn namespaces(&self) -> CloneFlags {
        CloneFlags::CLONE_NEWNS | if self.id_maps.is_some() { CloneFlags::CLONE_NEWUSER } else { CloneFlags::empty() }
    }

    /// In the new process.
    pub(super) fn enter(&self) -> io::Result<()> {
        if let Some([users, groups]) = &self.id_maps {
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", users)?;
            write(c"/proc/self/gid_map", groups)?;
        }
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        for Cover { path, is_folder, identity } in &self.covers {
            let place = reach(CWD, path)?;
            fstat(&place)
                .and_then(|it| if (it.st_dev, it.st_ino) == *identity { Ok(()) } else { Err(Errno::STALE) })?;
            dup2_stdin(place)?;
            match is_folder {
                true => mount(Some(c"tmpfs"), HELD, Some(c"tmpfs"), MsFlags::MS_RDONLY, NONE)?,
                false => mount(Some(c"/dev/null"), HELD, NONE, MsFlags::MS_BIND, NONE)?,
            }
        }
        let scratch = reach(CWD, &self.scratch)?;
        for (source, place) in &self.binds {
            dup2_stdin(reach(&scratch, source)?)?;
            rustix::process::fchdir(reach(CWD, place)?)?;
            mount(Some(HELD), c".", NONE, MsFlags::MS_BIND, NONE)?;
        }
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        Ok(self
            .shared_memory
            .iter()
            .try_for_each(|size| mount(Some(c"tmpfs"), c"/dev/shm", Some(c"tmpfs"), flags, Some(&**size)))?)
    }
}

fn reach(folder: impl AsFd, path: &CStr) -> io::Result<OwnedFd> {
    Ok(openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}
