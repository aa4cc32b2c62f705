//! Turns matches into running jobs.
//!
//! Each claim has a task, which requests the claim from the startd, has a shadow run one job after another on it, and
//! releases it when no job suits it any more. Only the first job needs the negotiator.

mod job_picker;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_job::{JobId, attr};
use eyrie_queue::{ClaimedSlot, JobStopMode, RunEnd};
use eyrie_wire::Address;
use job_picker::JobPicker;
use tracing::{debug, info, warn};

use crate::black_holes::{BlackHoles, JobKind};
use crate::claim::{ClaimTable, GrantedClaim, ReceivedMatch, ScheddClaim};
use crate::flock::Flocking;
use crate::queue::{QueueHandle, TakenJob};
use crate::settings::SharedSettings;
use crate::shadow::Shadows;

/// The most seconds that a job's `keep_claim_idle` may ask for.
const MAX_KEEP_CLAIM_IDLE: i64 = 3600;

pub(crate) struct Dispatcher {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    claims: Arc<ClaimTable>,
    shadows: Arc<Shadows>,
    black_holes: Arc<BlackHoles>,
    flocking: Arc<Flocking>,
}

impl Dispatcher {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        claims: &Arc<ClaimTable>,
        shadows: &Arc<Shadows>,
        black_holes: &Arc<BlackHoles>,
        flocking: &Arc<Flocking>,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            claims: claims.clone(),
            shadows: shadows.clone(),
            black_holes: black_holes.clone(),
            flocking: flocking.clone(),
        })
    }

    /// Claims the slot, if a job wants it. `matched_job` is the job whose request the negotiator matched with it.
    pub(crate) fn accept_match(self: &Arc<Self>, received: ReceivedMatch, matched_job: Option<JobId>) {
        let ReceivedMatch { claim_id, preempted_claims, slot } = received;
        let Some(startd) = slot.ad.string("MyAddress").and_then(|address| Address::parse(&address).ok()) else {
            return warn!("a match is passed over, since its slot has no usable MyAddress");
        };
        let Some(claim) = ScheddClaim::open(&self.claims, &claim_id, startd, slot) else {
            return debug!("a match is passed over, since the schedd has that claim already or cannot keep it");
        };
        if let Some(job) = self.take_job_for(&claim, matched_job) {
            self.daemon.spawn(self.clone().use_claim(claim, job, preempted_claims));
        }
    }

    /// Reconnects to a job that was running when the schedd stopped. Without a claim, its run is lost.
    pub(crate) fn resume(&self, job: TakenJob, saved: Option<&ClaimedSlot>) {
        let Some(claim) = saved.and_then(|saved| ScheddClaim::reopen(&self.claims, saved)) else {
            return self.shadows.end_run(job.id, RunEnd::Lost("the schedd was restarted".into()));
        };
        let shadows = self.shadows.clone();
        self.daemon.spawn(async move {
            shadows.resume(&claim, job).await;
            // The slot's ad was not saved, so there is no telling which other job would suit it.
            Box::pin(claim.release()).await;
        });
    }

    /// Releases those claims from before a restart that no job has resumed, since their slots would idle for minutes.
    /// `saved` has each claim's row id and stored form.
    pub(crate) fn release_orphans(&self, saved: Vec<(i64, Arc<str>)>) {
        for (row, stored) in saved {
            if let Some(claim) = ClaimedSlot::parse(stored).and_then(|saved| ScheddClaim::reopen(&self.claims, &saved))
            {
                self.daemon.spawn(async move { claim.release().await });
            }
            self.claims.delete_saved(row);
        }
    }

    /// A claim's whole life. It lasts as long as its jobs, so its rarer steps are boxed to keep the task small.
    async fn use_claim(self: Arc<Self>, claim: ScheddClaim, first_job: TakenJob, preempted_claims: Vec<String>) {
        let flock_link = self.flocking.link_to_pool_of(&claim.slot.ad);
        let cancel_expected_inputs = |id| {
            if let Some(link) = &flock_link {
                link.stop_expecting_inputs(id);
            }
        };
        let claim = match Box::pin(claim.request(&first_job, preempted_claims)).await {
            Ok(GrantedClaim { claim, leftovers }) => {
                if let Some(leftovers) = leftovers {
                    self.accept_match(leftovers, None);
                }
                claim
            }
            Err(why) => {
                info!("job {} did not get its match: {why}", first_job.id);
                cancel_expected_inputs(first_job.id);
                return self.queue.end_run(first_job.id, RunEnd::NotStarted);
            }
        };

        let submitter = &*claim.slot.submitter;
        let worker = &*claim.slot.ad.string("Machine").unwrap_or_default().into_owned();
        self.black_holes.note_claimed(submitter, worker);
        let mut next_job = Some(first_job);
        while let Some(job) = next_job {
            let id = job.id;
            let kind = JobKind::of(&job.ad);
            let keep_idle = keep_claim_idle(&job.ad);
            self.black_holes.note_start(submitter, worker, kind);
            let outcome = self.shadows.run(&claim, job).await;
            cancel_expected_inputs(id);
            if let Some(health) = outcome.worker_health {
                self.black_holes.note_end(submitter, worker, kind, health);
            }
            // A startd that cannot be reached takes no further job.
            if !outcome.is_claim_reusable || !Box::pin(claim.deactivate(JobStopMode::Fast)).await.unwrap_or(false) {
                break;
            }
            next_job = Box::pin(self.wait_for_next_job(&claim, keep_idle)).await;
        }
        self.black_holes.note_released(submitter, worker);
        Box::pin(claim.release()).await;
    }

    async fn wait_for_next_job(&self, claim: &ScheddClaim, keep_idle: Duration) -> Option<TakenJob> {
        let deadline = Instant::now() + keep_idle;
        let mut is_ended = claim.is_ended.clone();
        while !*is_ended.borrow() {
            let new_idle_job = self.queue.signals().idle_job.notified();
            let job = self.take_job_for(claim, None);
            if job.is_some() || Instant::now() >= deadline {
                return job;
            }
            tokio::select! {
                _ = tokio::time::timeout_at(deadline, new_idle_job) => {}
                _ = is_ended.changed() => {}
            }
        }
        None
    }

    fn take_job_for(&self, claim: &ScheddClaim, matched_job: Option<JobId>) -> Option<TakenJob> {
        let slot = &claim.slot;
        let worker = slot.ad.string("Machine").unwrap_or_default();
        let picker = JobPicker {
            queue: &self.queue,
            slot,
            max_claims: self.settings.get().max_claims(&self.daemon),
            avoiding_kinds: self.black_holes.kinds_that_avoid(&slot.submitter, &worker),
            flock_route: match slot.ad.string(attr::REMOTE_POOL) {
                // A pool that has left `FLOCK_TO` gets no further job.
                Some(pool) => Some(self.flocking.route_to(&pool)?),
                None => None,
            },
        };
        matched_job.and_then(|id| picker.take_like_matched(id)).or_else(|| picker.take_any_that_fits())
    }
}

/// How long the job asks for its claim to be kept after it has ended, in case another job comes.
fn keep_claim_idle(job: &Ad) -> Duration {
    Duration::from_secs(job.int(attr::KEEP_CLAIM_IDLE).unwrap_or(0).clamp(0, MAX_KEEP_CLAIM_IDLE) as u64)
}
