//! What a shadow knows during a run, and what it tells the starter of the job and of itself.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Name};
use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_job::{JobId, JobStatus, StopReason, UserLogEvent, attr, view};
use eyrie_queue::{JobStopMode, is_executing};
use tokio::sync::{Semaphore, watch};

use crate::claim::ScheddClaim;
use crate::job_transfers::{JobTransfers, TransferKey, TransferServer};
use crate::queue::{QueueHandle, TakenJob};
use crate::settings::SharedSettings;
use crate::throttle::Throttle;

/// How long a starter may be silent before it has said how often it reports.
const FIRST_MAX_SILENCE: Duration = Duration::from_secs(86_400);

/// What all shadows share.
pub(super) struct ShadowContext {
    pub(super) daemon: Arc<Daemon>,
    pub(super) settings: SharedSettings,
    pub(super) queue: QueueHandle,
    pub(super) transfers: Arc<TransferServer>,
    pub(super) stop_throttle: Throttle,
    pub(super) reconnect_permits: Semaphore,
}

/// The submit side of one run of one job.
pub(super) struct Shadow<'a> {
    pub(super) context: &'a ShadowContext,
    pub(super) claim: &'a ScheddClaim,
    pub(super) id: JobId,
    /// How the queue wants the job stopped, if it does. It only ever becomes more urgent.
    pub(super) stop_requested: watch::Receiver<Option<JobStopMode>>,
    /// How the startd has been told to stop the job, if it has.
    pub(super) stop_sent: Option<JobStopMode>,
    pub(super) transfer_key: TransferKey,
    /// Whether the job's program has begun.
    pub(super) is_executing: bool,
    /// The `MATCH_*` attributes that this match has added to the job. HTCondor's starters do not get them.
    pub(super) new_expansions: Vec<Name>,
    /// The job's scratch directory, from when the starter names it until the execute event does.
    pub(super) scratch_directory: Option<String>,
    /// The starter's latest update, if that says how the program ended.
    pub(super) exit_report: Option<Ad>,
    pub(super) last_contact: Instant,
    /// After so long without a call, the connection counts as lost.
    pub(super) max_silence: Duration,
}

impl<'a> Shadow<'a> {
    pub(super) async fn new(
        context: &'a ShadowContext,
        claim: &'a ScheddClaim,
        job: TakenJob,
    ) -> Result<Self, StopReason> {
        Ok(Self {
            context,
            claim,
            id: job.id,
            transfer_key: context.transfers.issue_key(job.id, &view::as_matched(&job.ad).build()).await?,
            stop_requested: job.stop,
            stop_sent: None,
            is_executing: is_executing(&job.ad),
            new_expansions: Vec::new(),
            scratch_directory: None,
            exit_report: None,
            last_contact: Instant::now(),
            max_silence: FIRST_MAX_SILENCE,
        })
    }

    /// The job's ad as the queue has it now.
    pub(super) fn job_ad(&self) -> Ad {
        self.context.queue.ad(self.id).unwrap_or_default()
    }

    /// False once the job has been held, removed or vacated.
    pub(super) fn is_job_wanted(&self) -> bool {
        self.stop_requested.borrow().is_none() && self.context.queue.status(self.id).is_some_and(JobStatus::is_running)
    }

    pub(super) fn transfers(&self) -> &Arc<JobTransfers> {
        self.transfer_key.transfers()
    }

    /// Adds an event that the worker has caused to the job's log.
    pub(super) fn log_worker_event(&self, event: UserLogEvent) {
        self.context.queue.update(|queue| self.transfers().log_worker_event(queue, event));
    }

    pub(super) fn ad_for_starter(&self) -> AdBuilder {
        let job = self.job_ad();
        let slot = &self.claim.slot.ad;
        let default_lease = self.context.settings.get().default_lease;
        let mut ad = view::as_matched(&job);
        if job.attribute(attr::JOB_LEASE_DURATION).is_none() && default_lease > 0 {
            ad.set(attr::JOB_LEASE_DURATION, default_lease);
        }
        // The startd has these from the request for the claim, and must not hear others from the job.
        for name in [attr::REMOTE_GROUP, attr::REMOTE_NEGOTIATING_GROUP, attr::REMOTE_AUTOREGROUP, attr::SCHEDD_NAME] {
            ad.remove(name);
        }
        ad.remove(attr::EYRIE_IS_EXECUTING);
        for name in job.iter().map(|attribute| attribute.name().as_str()) {
            let name = name.strip_prefix(view::EXPANDED_PREFIX).unwrap_or(name);
            if name.starts_with(view::NEGOTIATOR_PREFIX) && slot.attribute(name).is_none() {
                ad.remove(name);
            }
        }
        if let Some(resources) = slot.attribute("MachineResources") {
            ad.copy(attr::PROVISIONED_RESOURCES, resources);
        }
        for name in &self.new_expansions {
            ad.remove(name.as_str());
        }
        ad.set(attr::OS_USER, job.value(attr::OWNER));
        self.add_shadow_attributes(&mut ad);
        ad
    }

    /// Adds what a starter must know of its shadow.
    pub(super) fn add_shadow_attributes(&self, ad: &mut AdBuilder) {
        let address = self.context.daemon.address().to_string();
        for name in [attr::SHADOW_IP_ADDR, attr::TRANSFER_SOCKET, "MyAddress"] {
            ad.set(name, address.as_str());
        }
        ad.set(attr::SHADOW_VERSION, eyrie_wire::VERSION);
        ad.set(attr::UID_DOMAIN, self.context.settings.get().uid_domain.as_str());
    }
}
