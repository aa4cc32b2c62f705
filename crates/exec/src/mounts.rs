//! The mounts that give a job its [`FilesystemView`], in a mount namespace of its own.
//!
//! A job can rename and relink what it owns while another of its programs starts, so each mount goes by a descriptor that
//! has been checked, and not by a path.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use eyrie_os_user::{OsUser, can_switch_ids};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::unistd::{dup2_stdin, dup2_stdout};
use rustix::fs::{CWD, fstat};
use rustix::io::Errno;
use rustix::process::fchdir;

use crate::child_calls::{NONE, STDIN_PATH, STDOUT_PATH, c_path, make_read_only, open_without_links, write_file};
use crate::execute_cover::ExecuteCover;
use crate::hidden_files::{HiddenFiles, InodeId};
use crate::own_root::OwnRoot;
use crate::view::{FilesystemView, Isolation, PathAccess, backing_path};

/// A view that has been prepared, so that a new process can enter it without allocating.
pub(crate) struct MountPlan {
    /// Without root, mounts need a user namespace, in which the ids stay what they are.
    id_maps: Option<IdMaps>,
    hiding_mounts: Vec<HidingMount>,
    hidden_devices: Vec<CString>,
    execute_cover: Option<ExecuteCover>,
    scratch: CString,
    kept_mounts: Vec<KeptMount>,
    own_root: Option<OwnRoot>,
    private_mounts: Vec<BindMount>,
    /// The options of the job's own `/dev/shm`.
    shm_options: Option<CString>,
}

/// The texts for `uid_map` and `gid_map`.
struct IdMaps {
    users: String,
    groups: String,
}

/// Covers a secret with an empty file or folder.
struct HidingMount {
    path: CString,
    is_folder: bool,
    inode: InodeId,
}

/// Brings something of a shared folder into the private folder that replaces it.
struct KeptMount {
    source: CString,
    /// This path is relative to the scratch folder.
    target: CString,
    access: PathAccess,
}

struct BindMount {
    /// This path is relative to the scratch folder.
    source: CString,
    target: CString,
    flags: MsFlags,
}

impl MountPlan {
    pub(crate) fn new(view: &FilesystemView, user: &OsUser, hidden_files: &HiddenFiles) -> io::Result<Self> {
        let identity_map = |id: u32| format!("{id} {id} 1");
        let execute_cover = match &view.shared_user {
            Some(shared_user) if view.isolation.is_none() => ExecuteCover::new(&view.scratch, shared_user)?,
            _ => None,
        };
        let shm_mib = view.shm_mib.filter(|_| Path::new("/dev/shm").is_dir());
        Ok(Self {
            id_maps: (!can_switch_ids())
                .then(|| IdMaps { users: identity_map(user.uid.as_raw()), groups: identity_map(user.gid.as_raw()) }),
            hiding_mounts: hiding_mounts(view, hidden_files)?,
            hidden_devices: view.hidden_devices.iter().map(|device| c_path(device)).collect::<Result<_, _>>()?,
            execute_cover,
            scratch: c_path(&view.scratch)?,
            kept_mounts: kept_mounts(view, user)?,
            own_root: view.isolation.as_ref().map(|isolation| OwnRoot::new(view, isolation)).transpose()?,
            private_mounts: private_mounts(view)?,
            shm_options: shm_mib.map(|size| CString::new(format!("size={size}m"))).transpose()?,
        })
    }

    /// The namespaces that the new process needs.
    pub(crate) fn namespaces(&self) -> CloneFlags {
        CloneFlags::CLONE_NEWNS | if self.id_maps.is_some() { CloneFlags::CLONE_NEWUSER } else { CloneFlags::empty() }
    }

    /// Hides the secrets, the devices and the other jobs' folders. The new process calls this first.
    pub(crate) fn cover_secrets(&self) -> io::Result<()> {
        if let Some(IdMaps { users, groups }) = &self.id_maps {
            write_file(c"/proc/self/setgroups", "deny")?;
            write_file(c"/proc/self/uid_map", users)?;
            write_file(c"/proc/self/gid_map", groups)?;
        }
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        for HidingMount { path, is_folder, inode } in &self.hiding_mounts {
            let target = open_without_links(CWD, path)?;
            let found = fstat(&target)?;
            if found.st_dev != inode.device || found.st_ino != inode.number {
                return Err(Errno::STALE.into());
            }
            dup2_stdin(target)?;
            if *is_folder {
                mount(Some(c"tmpfs"), STDIN_PATH, Some(c"tmpfs"), MsFlags::MS_RDONLY, NONE)?;
            } else {
                mount(Some(c"/dev/null"), STDIN_PATH, NONE, MsFlags::MS_BIND, NONE)?;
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
        if let Some(cover) = &self.execute_cover {
            cover.mount()?;
        }
        Ok(())
    }

    /// Mounts the private folders, within a root folder of the job's own if it is isolated. The new process calls this
    /// after [`Self::cover_secrets`].
    pub(crate) fn enter(&self) -> io::Result<()> {
        let mut scratch = open_without_links(CWD, &self.scratch)?;
        for KeptMount { source, target, access } in &self.kept_mounts {
            dup2_stdout(open_without_links(CWD, source)?)?;
            dup2_stdin(open_without_links(&scratch, target)?)?;
            mount(Some(STDOUT_PATH), STDIN_PATH, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
            if *access == PathAccess::ReadOnly {
                // The first descriptor still leads to what lies under the new mount.
                dup2_stdin(open_without_links(&scratch, target)?)?;
                make_read_only(STDIN_PATH)?;
            }
        }
        if let Some(root) = &self.own_root {
            root.enter(scratch)?;
            scratch = open_without_links(CWD, &self.scratch)?;
        }
        for BindMount { source, target, flags } in &self.private_mounts {
            dup2_stdin(open_without_links(&scratch, source)?)?;
            fchdir(open_without_links(CWD, target)?)?;
            mount(Some(STDIN_PATH), c".", NONE, MsFlags::MS_BIND | *flags, NONE)?;
        }
        if let Some(options) = &self.shm_options {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            mount(Some(c"tmpfs"), c"/dev/shm", Some(c"tmpfs"), flags, Some(&**options))?;
        }
        Ok(())
    }
}

/// The deepest secrets come first, while they can still be reached.
fn hiding_mounts(view: &FilesystemView, hidden_files: &HiddenFiles) -> io::Result<Vec<HidingMount>> {
    let mut files = hidden_files.add_and_locate(&view.hidden)?;
    files.sort_by(|one, other| other.path.cmp(&one.path));
    let mut mounts = Vec::new();
    for file in files {
        mounts.push(HidingMount { path: c_path(&file.path)?, is_folder: file.is_folder, inode: file.inode });
    }
    Ok(mounts)
}

fn private_mounts(view: &FilesystemView) -> io::Result<Vec<BindMount>> {
    let mut mounts = Vec::new();
    for folder in &view.private {
        mounts.push(BindMount {
            source: c_path(&backing_path(folder))?,
            target: c_path(folder)?,
            flags: MsFlags::MS_REC,
        });
        if view.scratch.starts_with(folder) {
            mounts.push(BindMount { source: c".".into(), target: c_path(&view.scratch)?, flags: MsFlags::empty() });
        }
    }
    Ok(mounts)
}

/// Lists what must stay in sight within the private folders, and makes a mount point for each with the job's rights.
fn kept_mounts(view: &FilesystemView, user: &OsUser) -> io::Result<Vec<KeptMount>> {
    let mut wanted: Vec<(PathBuf, PathAccess)> =
        view.kept.iter().map(|folder| (folder.clone(), PathAccess::ReadWrite)).collect();
    for (path, access) in view.isolation.iter().flat_map(Isolation::shared_paths) {
        if let Ok(real) = path.canonicalize()
            && view.is_private(&real)
            && !view.private.contains(&real)
        {
            wanted.push((real, access));
        }
    }
    wanted.sort();
    wanted.dedup_by(|(inner, _), (outer, _)| inner.starts_with(outer));

    let mut mounts = Vec::new();
    for (source, access) in wanted {
        let target = backing_path(&source);
        let mount_point = view.scratch.join(&target);
        let create = if source.is_dir() { |path: &Path| fs::create_dir_all(path) } else { create_empty_file };
        user.with_rights(|| create(&mount_point))??;
        mounts.push(KeptMount { source: c_path(&source)?, target: c_path(&target)?, access });
    }
    Ok(mounts)
}

fn create_empty_file(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options().append(true).create(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    Ok(())
}
