//! `ACT_ON_JOBS`, which `condor_hold`, `condor_release`, `condor_rm` and `condor_vacate_job` send.
//!
//! An ad with the action and its jobs in; an ad with what would become of each job out. The tool confirms, and is told
//! once the change is durable.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::{JobId, attr, one_line};
use eyrie_queue::{QueueAction, QueueActionOutcome, UserChange};

use crate::access::Caller;
use crate::blocking::while_connected;
use crate::commit::Committer;
use crate::query_ad::expression;
use crate::queue::QueueHandle;
use crate::scan::QueueScanner;
use crate::settings::SharedSettings;
use crate::user_log::UserLogWriter;

/// How long a reply waits for the save that comes before the action's events. HTCondor's tools give up after 20 s.
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The values of `ActionResultType`: a result for each job, or a total for each result.
const RESULT_PER_JOB: i64 = 1;
const RESULT_TOTALS: i64 = 2;
/// The highest number of an [`QueueActionOutcome`]. The totals run from 0 to this.
const LAST_OUTCOME: i64 = QueueActionOutcome::LimitExceeded as i64;
/// What the tool sends to go ahead, and what it gets once the change is made.
const CONFIRMED: i64 = 1;

pub(crate) struct ActOnJobsHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) scanner: QueueScanner,
    pub(crate) committer: Committer,
    pub(crate) user_log: UserLogWriter,
}

struct ActionRequest {
    /// The protocol's number for `action`, which the reply repeats.
    number: i64,
    action: QueueAction,
    caller: Caller,
    targets: ActionTargets,
    reason: String,
    hold_subcode: i64,
    wants_result_per_job: bool,
}

enum ActionTargets {
    Constraint(Expr),
    Listed(BTreeSet<ListedTarget>),
}

/// A job, or with no `proc` a whole cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ListedTarget {
    cluster: u32,
    proc: Option<u32>,
}

/// What an action would do.
#[derive(Default)]
struct ActionPreview {
    outcomes: Vec<(JobId, QueueActionOutcome)>,
    /// The owners of the jobs that it would change.
    owners: BTreeSet<String>,
}

impl ActOnJobsHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let ad = request.receive().await?.ad()?;
        let asked = ActionRequest::decode(&ad, self.settings.get().access.caller(request.peer()))?;
        let stream = request.stream()?;

        let preview = while_connected(stream, self.preview(&asked)).await?;
        stream.send(stream.message().ad(&self.describe(&asked, &preview))).await?;
        if preview.successes().next().is_none() || stream.receive().await?.int()? != CONFIRMED {
            return Ok(AfterCommand::Close);
        }

        let change = UserChange::Act {
            action: asked.action,
            reason: asked.reason,
            subcode: asked.hold_subcode,
            ids: preview.successes().collect(),
        };
        // HTCondor's tools take any number for a confirmation. Only a closed connection tells them of a failure.
        let committed = while_connected(stream, self.committer.commit_change(change)).await?;
        committed.map_err(|why| CommandError::Refused(why.to_string()))?;
        // The change stands. This only lets the tool's user find its events in the logs.
        if let Ok(Ok(())) = tokio::time::timeout(EVENT_TIMEOUT, self.committer.saved()).await {
            self.user_log.wait_until_written(preview.owners).await;
        }
        stream.send(stream.message().int(CONFIRMED)).await?;
        Ok(AfterCommand::Close)
    }

    async fn preview(&self, asked: &ActionRequest) -> ActionPreview {
        let mut preview = ActionPreview::default();
        match &asked.targets {
            ActionTargets::Constraint(constraint) => {
                self.preview_matches(asked, constraint.clone(), &mut preview).await;
                // A constraint means only the jobs that the action suits.
                preview.outcomes.retain(|(_, outcome)| {
                    matches!(
                        outcome,
                        QueueActionOutcome::Success | QueueActionOutcome::Denied | QueueActionOutcome::LimitExceeded
                    )
                });
            }
            ActionTargets::Listed(targets) => {
                for &ListedTarget { cluster, proc } in targets {
                    match proc {
                        Some(proc) => self.preview_job(asked, JobId { cluster, proc }, &mut preview),
                        None => self.preview_cluster(asked, cluster, &mut preview).await,
                    }
                }
            }
        }
        preview
    }

    fn preview_job(&self, asked: &ActionRequest, id: JobId, preview: &mut ActionPreview) {
        match self.queue.ad(id) {
            Some(job) => preview.add(id, &job, self.outcome(asked, &job)),
            None => preview.outcomes.push((id, QueueActionOutcome::NotFound)),
        }
    }

    async fn preview_cluster(&self, asked: &ActionRequest, cluster: u32, preview: &mut ActionPreview) {
        if self.queue.read(|queue| queue.cluster_ad(cluster).is_some())
            && let Ok(constraint) = Expr::parse(&format!("ClusterId == {cluster}"))
        {
            self.preview_matches(asked, constraint, preview).await;
        }
    }

    async fn preview_matches(&self, asked: &ActionRequest, constraint: Expr, preview: &mut ActionPreview) {
        let mut scan = self.scanner.scan_for(&asked.caller, Some(constraint));
        while let Some(page) = scan.page(|page| page).await {
            for job in page {
                preview.add(job.id, &job.ad, self.outcome(asked, &job.ad));
            }
        }
    }

    /// Whether the action suits the job, and whether the caller may take it.
    fn outcome(&self, asked: &ActionRequest, job: &Ad) -> QueueActionOutcome {
        let is_over_release_limit = || {
            asked.action == QueueAction::Release
                && !asked.caller.is_superuser
                && !self.settings.get().queue.policy.may_release(job)
        };
        match asked.action.outcome(job) {
            QueueActionOutcome::Success if !asked.caller.may_change(job) => QueueActionOutcome::Denied,
            QueueActionOutcome::Success if is_over_release_limit() => QueueActionOutcome::LimitExceeded,
            outcome => outcome,
        }
    }

    /// The first reply, which says what would become of the jobs.
    fn describe(&self, asked: &ActionRequest, preview: &ActionPreview) -> Ad {
        let mut reply = Ad::builder();
        reply.set("JobAction", asked.number).set("ActionResult", i64::from(preview.successes().next().is_some()));
        reply.set("IsQueueSuperUser", asked.caller.is_superuser);
        reply.set("TotalJobAds", self.queue.read(|queue| queue.counts().all.total()));
        if asked.wants_result_per_job {
            preview.add_result_per_job(&mut reply);
        } else {
            preview.add_totals(&mut reply);
        }
        reply.build()
    }
}

impl ActionRequest {
    fn decode(ad: &Ad, caller: Caller) -> Result<Self, CommandError> {
        let number = ad.int("JobAction").unwrap_or(0);
        let (action, reason) = match number {
            1 => (QueueAction::Hold, ad.string(attr::HOLD_REASON)),
            2 => (QueueAction::Release, ad.string(attr::RELEASE_REASON)),
            3 => (QueueAction::Remove, ad.string(attr::REMOVE_REASON)),
            4 => (QueueAction::Force, ad.string(attr::REMOVE_REASON)),
            5 => (QueueAction::Vacate, None),
            6 => (QueueAction::VacateFast, None),
            8 | 9 => return Err(CommandError::Refused("Eyrie's schedd cannot suspend or continue jobs".into())),
            _ => return Err(CommandError::Refused(format!("Eyrie's schedd does not have the job action {number}"))),
        };
        let targets = match expression(ad, "ActionConstraint") {
            Some(constraint) => ActionTargets::Constraint(constraint),
            None => {
                let words = ad.string("ActionIds").unwrap_or_default();
                ActionTargets::Listed(words.split([',', ' ']).filter_map(ListedTarget::parse).collect())
            }
        };
        Ok(Self {
            number,
            action,
            targets,
            reason: reason.map(|reason| one_line(&format!("{reason} (by user {})", caller.name()))).unwrap_or_default(),
            hold_subcode: ad.int(attr::HOLD_REASON_SUB_CODE).unwrap_or(0),
            wants_result_per_job: ad.int("ActionResultType") == Some(RESULT_PER_JOB),
            caller,
        })
    }
}

impl ListedTarget {
    /// Reads `12.0`, or for a cluster `12` or `12.-1`.
    fn parse(word: &str) -> Option<Self> {
        Some(match word.parse::<JobId>() {
            Ok(id) => Self { cluster: id.cluster, proc: Some(id.proc) },
            Err(_) => Self { cluster: word.trim_end_matches(".-1").parse().ok()?, proc: None },
        })
    }
}

impl ActionPreview {
    fn add(&mut self, id: JobId, job: &Ad, outcome: QueueActionOutcome) {
        self.outcomes.push((id, outcome));
        if outcome == QueueActionOutcome::Success
            && let Some(owner) = job.string(attr::OWNER)
            && !self.owners.contains(&*owner)
        {
            self.owners.insert(owner.into());
        }
    }

    fn successes(&self) -> impl Iterator<Item = JobId> {
        self.outcomes.iter().filter(|(_, outcome)| *outcome == QueueActionOutcome::Success).map(|(id, _)| *id)
    }

    fn add_result_per_job(&self, reply: &mut AdBuilder) {
        for (id, outcome) in &self.outcomes {
            reply.set(&format!("job_{}_{}", id.cluster, id.proc), *outcome as i64);
        }
        reply.set("ActionResultType", RESULT_PER_JOB);
    }

    fn add_totals(&self, reply: &mut AdBuilder) {
        for number in 0..=LAST_OUTCOME {
            let total = self.outcomes.iter().filter(|(_, outcome)| *outcome as i64 == number).count();
            reply.set(&format!("result_total_{number}"), total as i64);
        }
        reply.set("ActionResultType", RESULT_TOTALS);
    }
}
