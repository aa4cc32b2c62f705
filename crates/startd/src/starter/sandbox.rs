//! A job together with its place on this machine, and where its files are.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, path_from_text};
use eyrie_exec::Cgroup;
use eyrie_job::attr;
use eyrie_os_user::OsUser;
use eyrie_transfer::ExecuteSandbox;

use super::context::Starter;
use super::shadow_client::ShadowClient;

/// What the stages of a run work on, from `create_sandbox` to `remove_sandbox`.
pub(super) struct JobSandbox<'a> {
    pub(super) starter: &'a Starter,
    pub(super) shadow: &'a ShadowClient,
    pub(super) job: &'a Ad,
    pub(super) user: JobUser,
    pub(super) scratch: &'a Path,
    pub(super) cgroup: Option<Arc<Cgroup>>,
    /// `None` if the job uses a shared file system.
    pub(super) transfer: Option<ExecuteSandbox>,
}

/// Whom a job runs as.
pub(super) struct JobUser {
    pub(super) account: Arc<OsUser>,
    /// Whether root runs the jobs of other owners and slots under this account too.
    pub(super) is_shared: bool,
}

impl JobSandbox<'_> {
    pub(super) fn transfers_files(&self) -> bool {
        self.transfer.is_some()
    }

    /// The folder that holds the job's files: its scratch folder, or its `Iwd` on a shared file system.
    pub(super) fn iwd(&self) -> PathBuf {
        if self.transfers_files() {
            self.scratch.into()
        } else {
            Path::new("/").join(path_from_text(&self.job.string(attr::IWD).unwrap_or_default()))
        }
    }

    /// The folder in which the program starts, which `remote_initialdir` may make another than [`Self::iwd`].
    pub(super) fn working_folder(&self) -> PathBuf {
        match self.job.string(attr::REMOTE_IWD) {
            Some(folder) if !folder.is_empty() => self.scratch.join(path_from_text(&folder)),
            _ => self.iwd(),
        }
    }

    /// The path of the job's executable on this machine.
    pub(super) fn executable(&self) -> PathBuf {
        let cmd = self.job.string(attr::CMD).unwrap_or_default();
        let is_transferred = self.job.boolean(attr::TRANSFER_EXECUTABLE) != Some(false);
        if is_transferred && self.transfers_files() {
            match cmd.split_once('?') {
                // A URL's query is no part of the file's name.
                Some((url, _query)) if cmd.contains("://") => self.transferred_path(url),
                _ => self.transferred_path(&cmd),
            }
        } else if !is_transferred && self.job.boolean(attr::PRESERVE_RELATIVE_EXECUTABLE) == Some(true) {
            path_from_text(&cmd)
        } else {
            self.working_folder().join(path_from_text(&cmd))
        }
    }

    /// Where a file of the schedd's host is once it has been transferred.
    pub(super) fn transferred_path(&self, path: &str) -> PathBuf {
        self.scratch.join(path_from_text(path).file_name().unwrap_or_default())
    }

    /// Runs work that waits for the disk away from the I/O threads, with the rights of the job's user.
    pub(super) async fn as_job_user<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let account = self.user.account.clone();
        eyrie_host::spawn_blocking(move || account.with_rights(work)?).await?
    }
}
