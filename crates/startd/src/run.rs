//! One job, from its inputs to its outputs: what stock spends a starter process on.

mod files;
mod program;
mod shadow;
mod urls;
mod watch;

use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use eyrie_account::{Account, can_switch};
use eyrie_classad::Ad;
use eyrie_daemon::now;
use eyrie_transfer::{Occasion, Scratch};
use eyrie_wire::Stream;
pub(crate) use shadow::Return;
use shadow::{Link, Shadow};
use tokio::sync::{mpsc, watch::Sender};
use tokio::time::Instant;
use tracing::{debug, info};

use crate::assets::Assets;
use crate::cgroup::Cgroup;
use crate::order::{Cause, Order, Pace, code};
use crate::slot::SlotId;
use crate::ticket::Id;
use crate::{Settings, Startd, scratch};

pub(crate) struct Run {
    pub(crate) startd: Arc<Startd>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) ticket: Id,
    pub(crate) id: SlotId,
    pub(crate) slot: Ad,
    pub(crate) introduction: Ad,
    pub(crate) assets: Assets,
    /// Where the claim came from.
    pub(crate) from: IpAddr,
    /// How long the job outlasts its connection.
    pub(crate) lease: Duration,
    pub(crate) orders: Sender<Order>,
    /// What the schedd is told of the job.
    pub(crate) usage: Sender<Ad>,
}

/// A job, and its place on this machine.
struct Site<'a> {
    run: &'a Run,
    shadow: &'a Shadow,
    job: &'a Ad,
    account: Arc<Account>,
    folder: PathBuf,
    cgroup: Option<Arc<Cgroup>>,
    /// `None` if the job uses a shared file system.
    files: Option<Scratch>,
}

impl Run {
    pub(crate) async fn see_through(self, stream: Stream, returns: mpsc::Receiver<Return>) {
        let mut has_lapsed = false;
        match Box::pin(Link::open(&self, stream, returns)).await {
            Ok((link, shadow, job)) => (has_lapsed, ()) = tokio::join!(link.keep(&self), self.work(shadow, &job)),
            Err(why) => info!("the job for {} never came: {why}", self.id),
        }
        self.startd.with(|machine| {
            machine.with_claim(&self.ticket, |claim| {
                (claim.run, claim.renewed) = (None, now());
                if has_lapsed {
                    shadow::lapse().at(Pace::Fast).join(&mut claim.eviction);
                }
            })
        });
    }

    async fn work(&self, shadow: Shadow, job: &Ad) {
        let outcome = match Box::pin(Site::prepare(self, &shadow, job)).await {
            Ok(site) => {
                let outcome = site.play().await;
                let Site { folder, account, cgroup, .. } = site;
                let _ = tokio::task::spawn_blocking(move || (drop(cgroup), scratch::remove(&folder, &account))).await;
                outcome
            }
            Err(cause) => Err(cause),
        };
        let (name, usage) = (job.string("GlobalJobId").unwrap_or_default(), self.usage.borrow().clone());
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
        let is_it = |order: &Order| matches!(order, Order::Kill(_)) || or_vacated && order.cause().is_some();
        // The sender is this run's own.
        let cause = orders.wait_for(is_it).await.ok().and_then(|order| order.cause().cloned());
        cause.unwrap_or_else(shadow::lapse)
    }

    /// Its owner, if the schedd's word for that can be taken; else the slot's user. Never root.
    async fn account(&self, job: &Ad) -> Result<Arc<Account>, Cause> {
        let (startd, jobs) = (&self.startd, &self.settings.jobs);
        if !can_switch() {
            return Ok(startd.own_account.clone());
        }
        let slot_user = jobs.slot_users.of(self.id);
        let is_ours = |domain: &str| domain.eq_ignore_ascii_case(&jobs.uid_domain);
        if jobs.runs_as_owner
            && job.boolean("RunAsOwner") != Some(false)
            && job.string("UidDomain").is_some_and(|it| is_ours(&it))
        {
            let is_local = self.from.is_loopback()
                || startd.daemon.direct_address().sockets().iter().any(|own| own.ip() == self.from);
            let is_trusted = jobs.trusts_any_host
                || jobs.trusts_own_host && is_local
                || startd.daemon.security().host_name(self.from).await.is_some_and(|host| {
                    is_ours(&host) || host.match_indices('.').any(|(at, _)| is_ours(&host[at + 1..]))
                });
            let owner = job.string("OsUser").or(job.string("Owner")).unwrap_or_default();
            match if is_trusted {
                startd.accounts.find(&owner).await
            } else {
                Err(format!("{} is not in UID_DOMAIN", self.from))
            } {
                Ok(account) => return Ok(account),
                Err(why) => debug!("the job in {} runs as {slot_user}: {why}", self.id),
            }
        }
        let unusable = |why| {
            Cause::new(code::STARTER_ERROR, format!("The worker has no user for the job: {why}; set NOBODY_SLOT_USER"))
        };
        jobs.slot_users.account(self.id, &startd.accounts).await.map_err(unusable)
    }
}

impl<'a> Site<'a> {
    async fn prepare(run: &'a Run, shadow: &'a Shadow, job: &'a Ad) -> Result<Self, Cause> {
        let account = run.account(job).await?;
        let (startd, owner) = (run.startd.clone(), account.clone());
        let limits = run.settings.jobs.program.cgroup_limits(&run.assets, &run.slot, job);
        let make = move || {
            let folder = scratch::make(&startd.execute, &owner)?;
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            let cgroup = startd.cgroups.as_ref().map(|parent| parent.add(&name, &limits)).transpose();
            let cgroup =
                cgroup.inspect_err(|why| tracing::warn!("a job gets no cgroup, and is measured instead: {why}"));
            std::io::Result::Ok((cgroup.unwrap_or_default().map(Arc::new), folder))
        };
        let made = tokio::task::spawn_blocking(make).await.map_err(Into::into).flatten();
        let (cgroup, folder) = made
            .map_err(|why| Cause::new(code::NO_SCRATCH, format!("The worker cannot make a scratch folder: {why}")))?;
        let is_shared = job
            .string("FileSystemDomain")
            .is_some_and(|it| it.eq_ignore_ascii_case(&run.settings.jobs.filesystem_domain));
        let transfers = match job.string("ShouldTransferFiles").map(|it| it.to_uppercase()).as_deref() {
            Some("NO") => false,
            Some("YES") => true,
            _ => !is_shared,
        };
        let files = transfers.then(|| Scratch::new(job, &folder, account.clone()));
        Ok(Self { run, shadow, job, account, folder, cgroup, files })
    }

    /// Gives how the program ended, if it did so by itself and its outputs have arrived.
    async fn play(&self) -> Result<ExitStatus, Cause> {
        let catalog = Box::pin(self.bring_inputs()).await?;
        let inputs_came = Instant::now();
        let process = Box::pin(self.launch()).await?;
        let begun = self.shadow.report_start();
        let (status, interruption) = self.watch(process).await;
        let is_set_to =
            |when: &str| self.job.string("WhenToTransferOutput").is_some_and(|it| it.eq_ignore_ascii_case(when));
        let occasion = match &interruption {
            Some(cause) if !is_set_to("ON_EXIT_OR_EVICT") || cause.holds() => return Err(cause.clone()),
            Some(_) if self.job.boolean("SpoolOnEvict") != Some(false) => Occasion::Eviction,
            None if is_set_to("ON_SUCCESS")
                && status.code().map(i64::from) != self.job.int("JobSuccessExitCode").or(Some(0)) =>
            {
                Occasion::Failure
            }
            _ => Occasion::Exit,
        };
        let sent = Box::pin(self.send_outputs(begun, inputs_came, &catalog, occasion)).await;
        interruption.map_or(sent, Err).map(|()| status)
    }
}

/// The attributes in which a schedd learns how a program ended.
fn describe_exit(status: ExitStatus, ad: &mut eyrie_classad::AdBuilder) {
    ad.set("JobState", "Exited").set("NumPids", 0).set("ExitBySignal", status.signal().is_some());
    match status.signal() {
        Some(signal) => ad.set("ExitSignal", i64::from(signal)).set("ExitReason", format!("died on signal {signal}")),
        None => ad.set("ExitCode", i64::from(status.code().unwrap_or(0))),
    };
}
