//! Covering `EXECUTE`, so that a job does not find the scratch folders of other jobs of its user.

use std::collections::BTreeSet;
use std::ffi::{CString, OsString};
use std::io;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::unistd::dup2_stdin;
use rustix::fs::{CWD, FileType, Mode, fstat, mkdirat, mknodat};
use rustix::process::{chdir, fchdir};

use crate::child_calls::{NONE, STDIN_PATH, c_path, mount_empty_folder, open_without_links};
use crate::view::SharedUser;

/// An empty folder over `EXECUTE`, into which the entries that stay in sight are mounted.
pub(crate) struct ExecuteCover {
    execute: CString,
    visible: Vec<CString>,
}

impl ExecuteCover {
    /// Returns `None` if `EXECUTE` is the root folder, since a mount on that would hide nothing.
    pub(crate) fn new(scratch: &Path, user: &SharedUser) -> io::Result<Option<Self>> {
        let Some(execute) = scratch.parent().filter(|execute| execute.parent().is_some()) else { return Ok(None) };
        let names = BTreeSet::from_iter(user.visible.iter().map(OsString::as_os_str).chain(scratch.file_name()));
        let visible = names.into_iter().map(|name| c_path(name.as_ref())).collect::<Result<_, _>>()?;
        Ok(Some(Self { execute: c_path(execute)?, visible }))
    }

    /// The new process calls this.
    pub(crate) fn mount(&self) -> io::Result<()> {
        let covered = open_without_links(CWD, &self.execute)?;
        fchdir(&covered)?;
        mount_empty_folder(c".")?;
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
        Ok(chdir(c"/")?)
    }
}
