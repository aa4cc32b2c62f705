//! Jobs' files on the submit host: their directories under `SPOOL`, and what Eyrie leaves in their owners' directories.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext};
use eyrie_host::now;
use eyrie_job::{JobId, attr};
use eyrie_os_user::{OsUser, OsUserCache, UserLookupError, as_root, on_owner_thread};
use eyrie_transfer::{SubmitSandbox, may_use_spool};
use tracing::warn;

use crate::blocking::off_thread;
use crate::settings::SharedSettings;

/// HTCondor spreads jobs' directories over two levels of at most so many directories.
const DIRECTORIES_PER_LEVEL: u32 = 10_000;

#[derive(Clone)]
pub(crate) struct Spool {
    settings: SharedSettings,
    os_users: Arc<OsUserCache>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SpoolError {
    #[error(transparent)]
    Owner(#[from] UserLookupError),
    #[error("cannot make {}: {why}; check SPOOL", .directory.display())]
    Create { directory: PathBuf, why: io::Error },
    #[error("cannot save spooled files: {0}; check SPOOL's disk")]
    Sync(io::Error),
}

impl Spool {
    pub(crate) fn new(settings: &SharedSettings, os_users: &Arc<OsUserCache>) -> Self {
        Self { settings: settings.clone(), os_users: os_users.clone() }
    }

    /// The job's directory. It is where HTCondor keeps it too, so that an imported job finds its files.
    pub(crate) fn job_directory(&self, JobId { cluster, proc }: JobId) -> PathBuf {
        let outer = cluster % DIRECTORIES_PER_LEVEL;
        let inner = proc % DIRECTORIES_PER_LEVEL;
        self.settings.get().spool.join(format!("{outer}/{inner}/cluster{cluster}.proc{proc}.subproc0"))
    }

    /// The job's files, within the limits of the config.
    pub(crate) fn sandbox(&self, id: JobId, job: &Ad, owner: Arc<OsUser>) -> SubmitSandbox {
        let settings = self.settings.get();
        let mut ad = job.edit();
        for (name, limit) in [
            (attr::MAX_TRANSFER_INPUT_MB, &settings.max_input_mb),
            (attr::MAX_TRANSFER_OUTPUT_MB, &settings.max_output_mb),
        ] {
            if job.attribute(name).is_none()
                && let Some(limit) = limit
                && let Some(megabytes @ 0..) = limit.eval(&EvalContext::for_policy(now()).my(job)).as_int()
            {
                ad.set(name, megabytes);
            }
        }
        SubmitSandbox::new(&ad.build(), self.job_directory(id), owner).with_directory_access(&settings.directory_access)
    }

    /// As [`Self::sandbox`], for a caller who has not looked up the job's owner.
    pub(crate) async fn owners_sandbox(&self, id: JobId, job: &Ad) -> Result<SubmitSandbox, UserLookupError> {
        Ok(self.sandbox(id, job, self.owner_of(job).await?))
    }

    /// Makes the job's directory. It belongs to the job's owner, and those above it to the daemon.
    pub(crate) async fn create(&self, id: JobId, job: &Ad) -> Result<(), SpoolError> {
        let directory = self.job_directory(id);
        let owner = self.owner_of(job).await?;
        off_thread(move || {
            // Clearing up after another job may remove a directory above this one between two steps, so it tries twice.
            let created = create_directory(&directory, &owner).or_else(|_| create_directory(&directory, &owner));
            created.map_err(|why| SpoolError::Create { directory, why })
        })
        .await
    }

    /// Makes all that has been written to `SPOOL` durable. The wait is charged to `owner`.
    pub(crate) async fn sync(&self, owner: &str) -> Result<(), SpoolError> {
        let spool = self.settings.get().spool.clone();
        let sync = move || {
            eyrie_host::disk::before_write(&spool)?;
            Ok(rustix::fs::syncfs(fs::File::open(spool)?)?)
        };
        on_owner_thread(owner, sync).await.map_err(SpoolError::Sync)
    }

    /// Removes the job's directory, if it has one. A failure is logged.
    pub(crate) async fn remove(&self, id: JobId, job: &Ad) {
        if may_use_spool(job) {
            let directory = self.job_directory(id);
            let owner = self.owner_of(job).await.ok();
            off_thread(move || remove_directory(&directory, owner.as_deref())).await;
        }
    }

    async fn owner_of(&self, job: &Ad) -> Result<Arc<OsUser>, UserLookupError> {
        self.os_users.look_up(&job.string(attr::OWNER).unwrap_or_default()).await
    }
}

fn create_directory(directory: &Path, owner: &OsUser) -> io::Result<()> {
    eyrie_host::disk::before_write(directory)?;
    // A submission that was never saved may have left one, under a number that is now another user's.
    let rightful_uids = [owner.uid.as_raw(), rustix::process::geteuid().as_raw()];
    if fs::symlink_metadata(directory).is_ok_and(|old| !rightful_uids.contains(&old.uid())) {
        as_root(|| fs::remove_dir_all(directory))??;
    }
    DirBuilder::new().recursive(true).mode(0o755).create(directory.with_file_name(""))?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    as_root(|| lchown(directory, Some(owner.uid.as_raw()), None))?
}

fn remove_directory(directory: &Path, owner: Option<&OsUser>) {
    if let Some(owner) = owner {
        // The owner may empty it, and only the daemon may then remove it. So this fails at its last step.
        let _ = owner.with_rights(|| fs::remove_dir_all(directory));
    }
    match fs::remove_dir(directory) {
        Err(why) if why.kind() != ErrorKind::NotFound => warn!("cannot remove {}: {why}", directory.display()),
        // The two levels above it stay if other jobs have directories there.
        _ => drop(directory.ancestors().skip(1).take(2).try_for_each(fs::remove_dir)),
    }
}
