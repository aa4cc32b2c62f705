//! Jobs' folders under `SPOOL`, and the commands by which `condor_submit -spool` and `condor_transfer_data` use them.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::hash::HashSet;
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_os_user::on_owner_thread;
use eyrie_os_user::{OsUser, as_root};
use eyrie_transfer::{SubmitSandbox, TransferContext, command, may_use_spool};
use eyrie_wire::{Stream, Version};
use tracing::warn;

use crate::job::{JobId, Status, code};
use crate::order::Order;
use crate::queue::{Queue, Stop};
use crate::{Schedd, off_thread};

impl Schedd {
    /// Where stock keeps it too, so that an imported job finds its files.
    pub(crate) fn spool_folder(&self, JobId { cluster, proc }: JobId) -> PathBuf {
        self.settings().spool.join(format!(
            "{}/{}/cluster{cluster}.proc{proc}.subproc0",
            cluster % 10_000,
            proc % 10_000
        ))
    }

    /// The job's files, within the limits of the config.
    pub(crate) fn sandbox(&self, id: JobId, job: &Ad, account: Arc<OsUser>) -> SubmitSandbox {
        let settings = self.settings();
        let mut ad = job.edit();
        for (name, limit) in [
            (attr::MAX_TRANSFER_INPUT_MB, &settings.max_input_mb),
            (attr::MAX_TRANSFER_OUTPUT_MB, &settings.max_output_mb),
        ] {
            let limit = limit.as_ref().and_then(|limit| limit.eval(&EvalContext::modest(now()).my(job)).as_int());
            limit.filter(|limit| *limit >= 0 && job.attribute(name).is_none()).map(|limit| ad.set(name, limit));
        }
        SubmitSandbox::new(&ad.build(), self.spool_folder(id), account).under(&settings.files)
    }

    /// For jobs that have just left the queue: removes what Eyrie put in their owners' folders. Nobody waits for that.
    pub(crate) fn tidy_users_folders(self: &Arc<Self>, jobs: &[(JobId, Ad)], queue: &Queue) {
        let mut clusters = HashSet::default();
        for (id, job) in jobs {
            // A job that completed has sent its outputs again since any crash, which removed the earlier ones.
            let may_have_parts =
                Status::of(job) == Status::Removed && job.attribute(attr::JOB_CURRENT_START_DATE).is_some();
            let is_last_command = job.attribute(command::PROGRAM).is_some()
                && queue.cluster(id.cluster).is_none()
                && clusters.insert(id.cluster);
            if may_have_parts || is_last_command {
                self.daemon.spawn(self.clone().tidy_users_folder(*id, job.clone(), is_last_command));
            }
        }
    }

    async fn tidy_users_folder(self: Arc<Self>, id: JobId, job: Ad, has_script: bool) {
        let Ok(account) = self.accounts.find(&job.string(attr::OWNER).unwrap_or_default()).await else { return };
        let sandbox = self.sandbox(id, &job, account);
        sandbox.remove_partial_outputs().await;
        // A crash could bring back a job whose leaving is not saved, but only as one that has ended.
        if has_script {
            sandbox.remove_script().await;
        }
    }

    /// It belongs to the job's owner, and the folders above it to the daemon.
    pub(crate) async fn make_spool(&self, id: JobId, job: &Ad) -> Result<(), String> {
        let folder = self.spool_folder(id);
        let account = self.accounts.find(&job.string(attr::OWNER).unwrap_or_default()).await?;
        off_thread(move || {
            let make = || {
                eyrie_host::disk::before_write(&folder)?;
                // A submission that was never saved may have left one, under a number that is now another user's.
                let owners = [account.uid.as_raw(), rustix::process::geteuid().as_raw()];
                if fs::symlink_metadata(&folder).is_ok_and(|old| !owners.contains(&old.uid())) {
                    as_root(|| fs::remove_dir_all(&folder))??;
                }
                DirBuilder::new().recursive(true).mode(0o755).create(folder.with_file_name(""))?;
                DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                as_root(|| lchown(&folder, Some(account.uid.as_raw()), None))?
            };
            // Clearing up after another job may remove a folder above this one between the two steps.
            make().or_else(|_| make()).map_err(|why| format!("cannot make {}: {why}; check SPOOL", folder.display()))
        })
        .await
    }

    pub(crate) async fn clear_spool(&self, id: JobId, job: &Ad) {
        if !may_use_spool(job) {
            return;
        }
        let folder = self.spool_folder(id);
        let account = self.accounts.find(&job.string(attr::OWNER).unwrap_or_default()).await;
        off_thread(move || {
            // The owner may empty it, and only the daemon may then remove it.
            account.iter().for_each(|account| _ = account.act(|| fs::remove_dir_all(&folder)));
            match fs::remove_dir(&folder) {
                Err(why) if why.kind() != io::ErrorKind::NotFound => warn!("cannot remove {}: {why}", folder.display()),
                _ => _ = folder.ancestors().skip(1).take(2).try_for_each(fs::remove_dir),
            }
        })
        .await;
    }

    /// `SPOOL_JOB_FILES_WITH_PERMS`: a version and a count, the ids, and each job's files in; 1 out.
    pub(crate) async fn take_spooled(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let caller = self.settings().access.caller(request.peer());
        let mut first = request.receive().await?;
        let version = Version::parse(&first.string()?);
        let count = first.int()?;
        let mut ids = request.receive().await?;
        let mut jobs = Vec::new();
        for _ in 0..count {
            let id = JobId::new(ids.int()?, ids.int()?).unwrap_or_default();
            let awaits_files =
                |job: &Ad| Status::of(job) == Status::Held && job.int(attr::HOLD_REASON_CODE) == Some(code::SPOOLING);
            let job = self.queue.lock().job(id).map(|job| job.ad.clone());
            let job = job.filter(|job| caller.may_change(job) && awaits_files(job));
            jobs.push((
                id,
                job.ok_or_else(|| CommandError::Refused(format!("job {id} is not waiting for this user's files")))?,
            ));
        }
        let mut stream = request.into_lasting_stream()?;
        let started = now();
        for (id, job) in &jobs {
            if let Err(why) = self.move_spooled(&mut stream, (*id, job), version, true).await {
                let mut queue = self.queue.lock();
                jobs.iter().for_each(|(id, _)| queue.remove(*id, "Staging of job files failed", Stop::AtOnce));
                return Err(why);
            }
        }
        // The tool is about to be told that its files are safe.
        let spool = self.settings().spool.clone();
        let owner = jobs.first().and_then(|(_, job)| job.string(attr::OWNER)).unwrap_or_default();
        let synced = on_owner_thread(&owner, move || io::Result::Ok(rustix::fs::syncfs(fs::File::open(spool)?)?)).await;
        synced.map_err(|why| CommandError::Refused(format!("cannot save spooled files: {why}; check SPOOL's disk")))?;
        let ids = jobs.iter().map(|(id, _)| *id).collect();
        self.carry_out(Order::Spooled { ids, started, finished: now() - 1 }).await.map_err(CommandError::Refused)?;
        stream.send(stream.message().int(1)).await?;
        Ok(AfterCommand::Close)
    }

    /// `TRANSFER_DATA_WITH_PERMS`: a version and a constraint in; a count, and each job's ad and files out; 1 in.
    pub(crate) async fn give_spooled(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let caller = self.settings().access.caller(request.peer());
        let mut first = request.receive().await?;
        let version = Version::parse(&first.string()?);
        let constraint = Expr::parse(&first.string()?);
        let constraint =
            constraint.map_err(|why| CommandError::Refused(format!("its constraint does not parse: {why}")))?;
        let mut jobs = self.scan(Some(constraint)).on_behalf_of(&caller).all().await;
        jobs.retain(|job| caller.may_change(&job.ad));
        let mut stream = request.into_lasting_stream()?;
        let started = now();
        stream.send(stream.message().int(jobs.len() as i64)).await?;
        for job in &jobs {
            stream.send(stream.message().ad(&job.ad)).await?;
            self.move_spooled(&mut stream, (job.id, &job.ad), version, false).await?;
        }
        if stream.receive().await?.int()? == 1 {
            for job in jobs.iter().filter(|job| Status::of(&job.ad).is_final()) {
                self.queue
                    .lock()
                    .change(job.id, |_, ad| _ = ad.set("StageOutStart", started).set("StageOutFinish", now()));
            }
        }
        Ok(AfterCommand::Close)
    }

    async fn move_spooled(
        &self,
        stream: &mut Stream,
        (id, job): (JobId, &Ad),
        version: Option<Version>,
        is_input: bool,
    ) -> Result<(), CommandError> {
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let account = self.accounts.find(&owner).await.map_err(CommandError::Refused)?;
        let sandbox = self.sandbox(id, job, account);
        let own_name = &self.daemon.hostname();
        let peer_version = version.unwrap_or_default();
        let progress = &mut drop;
        let terms =
            TransferContext { queue: &self.transfers, link: None, peer_version, peer_name: &owner, own_name, progress };
        let moved = if is_input {
            sandbox.receive_spooled(stream, terms).await
        } else {
            sandbox.send_spooled(stream, terms).await
        };
        moved.map(drop).map_err(|failure| CommandError::Refused(format!("job {id}: {failure}")))
    }
}
