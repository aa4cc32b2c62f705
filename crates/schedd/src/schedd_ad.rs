//! The schedd's own ad, and the ads of its submitters.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::JobStatus::{self, Held, Idle, Removed, Running};
use eyrie_job::attr;
use eyrie_queue::{JobCounts, QueueCounts};
use eyrie_store::Projection;
use eyrie_transfer::TransferQueue;
use eyrie_wire::{Command, PLATFORM, VERSION};
use tracing::warn;

use crate::blocking::off_thread;
use crate::query_ad::expression;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

/// The name of the schedd's own pool, where other pools have their entries in `FLOCK_TO`.
pub(crate) const HOME_POOL: &str = "";
// In the reply to a query, one of these comes before each ad and the other after the last.
const MORE: i64 = 1;
const DONE: i64 = 0;

/// Makes the ads that describe this schedd.
pub(crate) struct ScheddAds {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    transfer_queue: Arc<TransferQueue>,
    name: Arc<str>,
}

/// What one pool is told of one submitter.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct SubmitterCounts {
    pub(crate) idle: WeightedJobs,
    /// The idle jobs that may flock to this pool now. It is not in the ad, but a change has the ad sent.
    pub(crate) ready_to_flock: usize,
    running: WeightedJobs,
    running_in_other_pools: i64,
    held: i64,
    scheduler_universe_idle: i64,
    scheduler_universe_running: i64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct WeightedJobs {
    pub(crate) jobs: i64,
    cores: i64,
}

impl ScheddAds {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        transfer_queue: &Arc<TransferQueue>,
        name: &Arc<str>,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            transfer_queue: transfer_queue.clone(),
            name: name.clone(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// `QUERY_SCHEDD_ADS` and `QUERY_SUBMITTOR_ADS`, from `condor_status -direct`: a query ad in; one message with the
    /// ads that meet it out.
    pub(crate) async fn answer_query(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let command = request.command();
        let projection = Projection::parse(&query.string("Projection").unwrap_or_default());
        let select = move || {
            let mut ads =
                if command == Command::QUERY_SCHEDD_ADS { vec![self.schedd_ad()] } else { self.home_submitter_ads() };
            if let Some(requirements) = expression(&query, attr::REQUIREMENTS) {
                ads.retain(|ad| requirements.eval(&EvalContext::new(now()).my(ad)).is_true());
            }
            ads
        };
        let ads = off_thread(select).await;

        let stream = request.stream()?;
        let mut reply = stream.message();
        for ad in &ads {
            reply.int(MORE).attributes(projection.of(ad), &Secrets::default());
        }
        stream.send(reply.int(DONE)).await?;
        Ok(AfterCommand::Close)
    }

    pub(crate) fn schedd_ad(&self) -> Ad {
        let settings = self.settings.get();
        let mut ad = self.daemon.describe();
        ad.merge(&settings.host_ad)
            .set("MyType", "Scheduler")
            .set("Name", self.name())
            .set("UidDomain", settings.uid_domain.as_str())
            .set("ScheddIpAddr", self.daemon.address().to_string())
            .set("JobQueueBirthdate", self.daemon.start_time());
        let all = self.queue.read(|queue| {
            let counts = queue.counts();
            ad.set("NumUsers", counts.submitters.len() as i64)
                .set("NumOwners", counts.users.len() as i64)
                .set("Autoclusters", queue.autocluster_count() as i64)
                .set("TotalFlockedJobs", counts.flocked.values().map(JobCounts::total).sum::<i64>());
            counts.all
        });
        let uploads = self.transfer_queue.uploads();
        let downloads = self.transfer_queue.downloads();
        ad.set("TotalJobAds", all.total())
            .set("MaxJobsRunning", settings.max_claims(&self.daemon) as i64)
            .set("TotalIdleJobs", all.on_slots(Idle))
            .set("TotalSchedulerJobsIdle", all.local(Idle))
            .set("TotalLocalJobsIdle", 0)
            .set("TotalRunningJobs", all.on_slots(Running))
            .set("TotalSchedulerJobsRunning", all.local(Running))
            .set("TotalLocalJobsRunning", 0)
            .set("TotalHeldJobs", all.remote(Held) + all.local(Held))
            .set("TotalRemovedJobs", all.remote(Removed) + all.local(Removed))
            .set("TransferQueueNumUploading", uploads.running as i64)
            .set("TransferQueueNumWaitingToUpload", uploads.waiting as i64)
            .set("TransferQueueNumDownloading", downloads.running as i64)
            .set("TransferQueueNumWaitingToDownload", downloads.waiting as i64)
            .build()
    }

    pub(crate) fn submitter_ad(&self, submitter: &str, pool: &str, counts: &SubmitterCounts) -> Ad {
        let address = self.daemon.address().to_string();
        Ad::builder()
            .set("MyType", "Submitter")
            .set("Name", submitter)
            .set("ScheddName", self.name())
            .set("SubmitterTag", pool)
            .set("MyAddress", address.as_str())
            .set("ScheddIpAddr", address.as_str())
            .set("Machine", self.daemon.hostname())
            .set("CondorVersion", VERSION)
            .set("CondorPlatform", PLATFORM)
            .set("IdleJobs", counts.idle.jobs)
            .set("WeightedIdleJobs", counts.idle.cores)
            .set("SchedulerJobsIdle", counts.scheduler_universe_idle)
            .set("LocalJobsIdle", 0)
            .set("RunningJobs", counts.running.jobs)
            .set("WeightedRunningJobs", counts.running.cores)
            .set("SchedulerJobsRunning", counts.scheduler_universe_running)
            .set("LocalJobsRunning", 0)
            .set("HeldJobs", counts.held)
            .set("FlockedJobs", counts.running_in_other_pools)
            .build()
    }

    /// Writes the files by which tools on this host find the schedd. It blocks.
    pub(crate) fn write_ad_files(&self) {
        let settings = self.settings.get();
        let address = self.daemon.direct_address().to_string();
        if let Some(path) = &settings.ad_file {
            let ad = self.schedd_ad().edit().set("MyAddress", &*address).set("ScheddIpAddr", &*address).build();
            replace_file(path, &ad.to_string());
        }
        if let Some(path) = &settings.super_address_file {
            replace_file(path, &format!("{address}\n{VERSION}\n{PLATFORM}\n"));
        }
    }

    pub(crate) fn remove_ad_files(&self) {
        let settings = self.settings.get();
        for path in settings.ad_file.iter().chain(&settings.super_address_file) {
            // A file that stays only sends tools to an address where nobody answers.
            let _ = fs::remove_file(path);
        }
    }

    fn home_submitter_ads(&self) -> Vec<Ad> {
        let submitters = self.queue.read(|queue| SubmitterCounts::for_pool(queue.counts(), HOME_POOL, |_| true));
        submitters.iter().map(|(submitter, counts)| self.submitter_ad(submitter, HOME_POOL, counts)).collect()
    }
}

impl SubmitterCounts {
    /// By submitter. Another pool hears only of those who ask it for slots, or who run jobs on some of its slots.
    pub(crate) fn for_pool(queue: &QueueCounts, pool: &str, asks_pool: impl Fn(&str) -> bool) -> HashMap<String, Self> {
        let is_home = pool == HOME_POOL;
        let mut by_submitter = HashMap::default();
        for (submitter, jobs) in &queue.submitters {
            let counts = Self {
                idle: if asks_pool(submitter) { WeightedJobs::of(jobs, Idle) } else { WeightedJobs::default() },
                ready_to_flock: 0,
                // All running jobs are first counted at home. The next loop moves those that have flocked.
                running: if is_home { WeightedJobs::of(jobs, Running) } else { WeightedJobs::default() },
                running_in_other_pools: if is_home { 0 } else { jobs.on_slots(Running) },
                held: jobs.remote(Held) + jobs.local(Held),
                scheduler_universe_idle: jobs.local(Idle),
                scheduler_universe_running: jobs.local(Running),
            };
            by_submitter.insert(submitter.clone(), counts);
        }
        for ((submitter, flocked_to), jobs) in &queue.flocked {
            let Some(counts) = by_submitter.get_mut(submitter) else { continue };
            let flocked = WeightedJobs::of(jobs, Running);
            if is_home {
                counts.running.jobs -= flocked.jobs;
                counts.running.cores -= flocked.cores;
                counts.running_in_other_pools += flocked.jobs;
            } else if flocked_to == pool {
                counts.running = flocked;
                counts.running_in_other_pools -= flocked.jobs;
            }
        }
        by_submitter.retain(|_, counts| is_home || counts.idle.jobs + counts.running.jobs > 0);
        by_submitter
    }
}

impl WeightedJobs {
    fn of(counts: &JobCounts, status: JobStatus) -> Self {
        Self { jobs: counts.on_slots(status), cores: counts.cores(status) }
    }
}

fn replace_file(path: &Path, text: &str) {
    let new = path.with_added_extension("new");
    if let Err(why) = fs::write(&new, text).and_then(|()| fs::rename(new, path)) {
        warn!(
            "cannot write {}: {why}; tools on this host may have to ask the collector for the schedd",
            path.display()
        );
    }
}
