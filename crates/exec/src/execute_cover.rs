//! Covering `EXECUTE`, so that a job does not find the scratch folders of other jobs of its user.

use std::collections::BTreeSet;
use std::ffi::{CString, OsString};
use std::io;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::unistd::dup2_stdin;
use rustix::fs::{CWD, FileType, Mode, fstat, mkdirat, mknodat};
use rustix::process::fchdir;

use crate::setup::c_path;
use crate::view::{NONE, STDIN_PATH, open_without_links};

/// For a job whose user also runs other people's jobs. It is kept from their folders and processes, and from nothing else.
/// It needs root, and adds nothing to an [`Isolation`](crate::Isolation).
#[derive(Clone, Default)]
pub struct SharedUser {
    /// The names of what lies beside the scratch folder and stays in sight.
    pub visible: BTreeSet<OsString>,
}

pub(crate) struct ExecuteCover {
    execute: CString,
    visible: Vec<CString>,
}

impl ExecuteCover {
    pub(crate) fn new(scratch: &Path, user: &SharedUser) -> io::Result<Option<Self>> {
        // A mount on the root folder would hide nothing.
        let Some(execute) = scratch.parent().filter(|execute| execute.parent().is_some()) else { return Ok(None) };
        let names = BTreeSet::from_iter(user.visible.iter().map(OsString::as_os_str).chain(scratch.file_name()));
        let visible = names.into_iter().map(|name| c_path(name.as_ref())).collect::<Result<_, _>>()?;
        Ok(Some(Self { execute: c_path(execute)?, visible }))
    }

    /// In the new process.
    pub(crate) fn mount(&self) -> io::Result<()> {
        let covered = open_without_links(CWD, &self.execute)?;
        fchdir(&covered)?;
        mount(Some(c"tmpfs"), c".", Some(c"tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(c"mode=755"))?;
        fchdir(open_without_links(CWD, &self.execute)?)?;
        for name in &self.visible {
            // What is missing, or is a link, is reported when the job needs it.
            let Ok(source) = open_without_links(&covered, name) else { continue };
            match FileType::from_raw_mode(fstat(&source)?.st_mode) {
                FileType::Directory => mkdirat(CWD, name, Mode::empty())?,
                _ => mknodat(CWD, name, FileType::RegularFile, Mode::empty(), 0)?,
            }
            dup2_stdin(source)?;
            mount(Some(STDIN_PATH), &**name, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
        }
        Ok(rustix::process::chdir(c"/")?)
    }
}
