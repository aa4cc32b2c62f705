//! One job, from its inputs to its outputs: what stock spends a starter process on.

mod ads;
mod disk;
mod files;
mod program;
mod report;
mod shadow;
mod urls;
mod watch;

use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use ads::describe_exit;
pub(crate) use ads::first_update;
use eyrie_classad::Ad;
use eyrie_exec::Cgroup;
use eyrie_host::Instant;
use eyrie_job::attr;
use eyrie_os_user::{OsUser, can_switch};
use eyrie_transfer::ExecuteSandbox;
use eyrie_wire::Stream;
pub(crate) use shadow::ShadowReconnect;
use shadow::{ShadowClient, ShadowConnection};
use tokio::sync::{broadcast, mpsc, watch::Sender};
use tracing::{debug, info};

use crate::claim_id::ClaimIdText;
use crate::disk::DiskError;
use crate::order::{Cause, ShutdownMode, StarterOrder, code};
use crate::process::JobProcess;
use crate::resources::Resources;
use crate::slot::SlotId;
use crate::{Startd, StartdSettings, scratch};

pub(crate) struct Starter {
    pub(crate) startd: Arc<Startd>,
    pub(crate) settings: Arc<StartdSettings>,
    pub(crate) claim_id: ClaimIdText,
    pub(crate) id: SlotId,
    pub(crate) slot: Ad,
    pub(crate) introduction: Ad,
    pub(crate) resources: Resources,
    /// Where its scratch folder is to be.
    pub(crate) folder: PathBuf,
    /// Where the claim came from, if that is known.
    pub(crate) from: Option<IpAddr>,
    /// How long the job outlasts its connection.
    pub(crate) lease: Duration,
    pub(crate) orders: Sender<StarterOrder>,
    /// What the schedd is told of the job.
    pub(crate) usage: Sender<Ad>,
}

/// A job, and its place on this machine.
struct JobSandbox<'a> {
    run: &'a Starter,
    shadow: &'a ShadowClient,
    job: &'a Ad,
    account: Arc<OsUser>,
    /// See [`JobUser::is_shared`].
    shares_account: bool,
    folder: PathBuf,
    cgroup: Option<Arc<Cgroup>>,
    /// `None` if the job uses a shared file system.
    files: Option<ExecuteSandbox>,
}

impl Starter {
    pub(crate) async fn see_through(self, stream: Stream, returns: mpsc::Receiver<ShadowReconnect>) {
        let mut has_lapsed = false;
        match Box::pin(ShadowConnection::open(&self, stream, returns)).await {
            Ok((link, shadow, job)) => (has_lapsed, ()) = tokio::join!(link.keep(&self), self.work(shadow, &job)),
            Err(why) => info!("the job for {} never came: {why}", self.id),
        }
        let eviction = has_lapsed.then(|| shadow::lapse().at(ShutdownMode::Fast));
        self.startd.with(|machine| machine.end_job(&self.claim_id, eviction));
    }

    async fn work(&self, shadow: ShadowClient, job: &Ad) {
        let outcome = match Box::pin(JobSandbox::prepare(self, &shadow, job)).await {
            Ok(site) => {
                let outcome = site.play().await;
                let JobSandbox { folder, account, cgroup, .. } = site;
                let _ = eyrie_host::spawn_blocking(move || (drop(cgroup), scratch::remove(&folder, &account))).await;
                outcome
            }
            Err(cause) => Err(cause),
        };
        let name = job.string("GlobalJobId").unwrap_or_default();
        let usage = self.usage.borrow().clone();
        match outcome {
            Ok(status) => {
                debug!("job {name:?} in {} has ended with {status}", self.id);
                shadow.report_exit(status, usage).await;
            }
            Err(cause) => {
                info!("job {name:?} leaves {}: {:?}", self.id, cause.text);
                let was_told = self.orders.borrow().cause().is_some();
                shadow.report_failure(&cause, usage, was_told).await;
            }
        }
    }

    /// Waits until the job is to be killed, or with `or_vacated` is to leave at all.
    async fn interrupted(&self, or_vacated: bool) -> Cause {
        let mut orders = self.orders.subscribe();
        let is_it =
            |order: &StarterOrder| matches!(order, StarterOrder::Kill(_)) || or_vacated && order.cause().is_some();
        // The sender is this run's own.
        let cause = orders.wait_for(is_it).await.ok().and_then(|order| order.cause().cloned());
        cause.unwrap_or_else(shadow::lapse)
    }

    fn transfers_files(&self, job: &Ad) -> bool {
        let own_domain = &self.settings.jobs.filesystem_domain;
        match job.string(attr::SHOULD_TRANSFER_FILES).map(|it| it.to_uppercase()).as_deref() {
            Some("NO") => false,
            Some("YES") => true,
            _ => !job.string(attr::FILE_SYSTEM_DOMAIN).is_some_and(|domain| domain.eq_ignore_ascii_case(own_domain)),
        }
    }

    fn isolation(&self) -> Option<&eyrie_exec::Isolation> {
        let settings = &self.settings.jobs.program;
        let is_local = self.from.is_some_and(|from| self.startd.is_own_host(from));
        if is_local { settings.isolation.as_ref() } else { settings.remote_isolation.as_ref() }
    }

    async fn is_schedd_in_uid_domain(&self) -> bool {
        let jobs = &self.settings.jobs;
        let Some(from) = self.from.filter(|_| !jobs.trusts_any_host) else { return jobs.trusts_any_host };
        if jobs.trusts_own_host && self.startd.is_own_host(from) {
            return true;
        }
        let is_ours = |domain: &str| domain.eq_ignore_ascii_case(&jobs.uid_domain);
        let host = self.startd.daemon.security().host_name(from).await;
        host.is_some_and(|host| is_ours(&host) || host.match_indices('.').any(|(at, _)| is_ours(&host[at + 1..])))
    }

    /// Its owner, if the schedd's word for that can be taken; else the slot's user. Never root.
    async fn user(&self, job: &Ad) -> Result<JobUser, Cause> {
        let startd = &self.startd;
        let jobs = &self.settings.jobs;
        if !can_switch() {
            return Ok(JobUser { account: startd.own_account.clone(), is_shared: false });
        }
        let slot_user = jobs.slot_users.of(self.id);
        let is_ours = |domain: &str| domain.eq_ignore_ascii_case(&jobs.uid_domain);
        if jobs.runs_as_owner
            && job.boolean(attr::RUN_AS_OWNER) != Some(false)
            && job.string("UidDomain").is_some_and(|it| is_ours(&it))
        {
            // A schedd whose OsUser differs puts it in Owner, for a worker that does not say HasOsUser. Older schedds
            // let a job name any OsUser.
            let owner = job.string(attr::OWNER).unwrap_or_default();
            if self.is_schedd_in_uid_domain().await {
                match startd.accounts.find(&owner).await {
                    Ok(account) => return Ok(JobUser { account, is_shared: false }),
                    Err(why) if self.transfers_files(job) => {
                        debug!("the job in {} runs as {slot_user}: {why}", self.id)
                    }
                    // As another user it could not use its files, and would be held for the worker's fault.
                    Err(why) => {
                        let text = format!("The worker cannot run the job as its owner: {why}");
                        return Err(Cause::new(code::STARTER_ERROR, text));
                    }
                }
            } else {
                debug!("the job in {} runs as {slot_user}: its schedd is not known to be in UID_DOMAIN", self.id);
            }
        }
        let unusable = |why| {
            Cause::new(code::STARTER_ERROR, format!("The worker has no user for the job: {why}; set NOBODY_SLOT_USER"))
        };
        let account = jobs.slot_users.account(self.id, &startd.accounts).await.map_err(unusable)?;
        Ok(JobUser { account, is_shared: jobs.slot_users.is_shared(self.id) })
    }
}

struct JobUser {
    account: Arc<OsUser>,
    /// Whether root runs the jobs of other owners and slots under this account too.
    is_shared: bool,
}

impl<'a> JobSandbox<'a> {
    async fn prepare(run: &'a Starter, shadow: &'a ShadowClient, job: &'a Ad) -> Result<Self, Cause> {
        if run.isolation().is_some() && !run.startd.launcher.has_isolation_method() {
            let text = "The worker must isolate this job, and its machine allows neither namespaces nor Landlock; allow \
                        one there, or set EYRIE_ISOLATE_JOBS = false";
            return Err(Cause::new(code::STARTER_ERROR, text));
        }
        run.check_room_for_inputs(job)?;
        let JobUser { account, is_shared } = run.user(job).await?;
        let folder = run.folder.clone();
        let startd = run.startd.clone();
        let owner = account.clone();
        let limits = run.settings.jobs.program.cgroup_limits(&run.resources, &run.slot, job);
        let make = move || {
            scratch::make(&folder, &owner)?;
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let cgroup = startd.cgroups.as_ref().map(|parent| parent.add(&name, &limits)).transpose();
            let cgroup =
                cgroup.inspect_err(|why| tracing::warn!("a job gets no cgroup, and is measured instead: {why}"));
            std::io::Result::Ok((cgroup.unwrap_or_default().map(Arc::new), folder))
        };
        let made = eyrie_host::spawn_blocking(make).await.map_err(Into::into).flatten();
        let (cgroup, folder) = match made {
            Ok(made) => made,
            Err(why) => return Err(Box::pin(run.blame_for_no_folder(&why, job, &account)).await),
        };
        let files = run.transfers_files(job).then(|| ExecuteSandbox::new(job, &folder, account.clone()));
        Ok(Self { run, shadow, job, account, shares_account: is_shared, folder, cgroup, files })
    }

    /// Gives how the program ended, if it did so by itself and its outputs have arrived.
    async fn play(&self) -> Result<ExitStatus, Cause> {
        let inputs = Box::pin(self.or_blame(self.bring_inputs())).await;
        let inputs_came = Instant::now();
        if inputs.as_ref().is_err_and(Cause::holds) {
            // A stock shadow would otherwise end before it has recorded the transfer.
            Box::pin(self.let_shadow_settle(inputs_came)).await;
        }
        let catalog = inputs?;
        let failed_writes = self.run.startd.disk.subscribe();
        let process = Box::pin(self.or_blame(self.launch())).await?;
        let begun = self.shadow.report_start();
        let (status, interruption) = Box::pin(self.attend(process, failed_writes)).await?;
        let Some(occasion) = self.occasion(status, interruption.as_ref()) else {
            return interruption.map_or(Ok(status), Err);
        };
        let sent = Box::pin(self.or_blame(self.send_outputs(begun, inputs_came, &catalog, occasion))).await;
        if interruption.is_none() && sent.as_ref().is_err_and(Cause::holds) {
            self.shadow.report_termination(self.run.usage.borrow().clone());
        }
        interruption.map_or(sent, Err).map(|()| status)
    }

    /// Watches the program to its end. It fails if the disk may have lost what the program wrote, so no output is to be sent.
    async fn attend(
        &self,
        process: JobProcess,
        mut failed_writes: broadcast::Receiver<DiskError>,
    ) -> Result<(ExitStatus, Option<Cause>), Cause> {
        let mut watching = pin!(self.watch(process));
        let (ended, disk_error) = tokio::select! {
            biased;
            ended = &mut watching => (ended, None),
            error = self.disk_fails(&mut failed_writes) => {
                // A job on a shared file system may never use its scratch folder, which shows only at its end.
                if self.files.is_some() {
                    self.run.orders.send_if_modified(|order| order.replace(StarterOrder::Kill(disk::worker_fault(&error))));
                }
                (watching.await, Some(error))
            }
            never = self.keep_update_ad() => match never {},
        };
        if self.shadow.is_stock() {
            self.shadow.report_program_exit();
        }
        let written = match disk_error {
            Some(error) => Err(error),
            None => tokio::join!(self.check_writes(failed_writes), self.note_stream_times()).0,
        };
        match (written, ended) {
            (Err(_), (_, Some(cause))) if cause.holds() => Err(cause),
            (Err(_), ended) if !self.depends_on_disk(ended.0).await => Ok(ended),
            (Err(error), _) => {
                let cause = self.blame_for_disk(&error);
                // With an order, the schedd hears of an eviction and not of an error.
                self.run.orders.send_if_modified(|order| order.replace(StarterOrder::Kill(cause.clone())));
                Err(cause)
            }
            (Ok(()), ended) => Ok(ended),
        }
    }

    async fn or_blame<T>(&self, stage: impl Future<Output = Result<T, Cause>>) -> Result<T, Cause> {
        match stage.await {
            Err(cause) => Err(self.blame_for_failure(cause).await),
            done => done,
        }
    }
}
