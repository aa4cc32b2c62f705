//! Holding, releasing and removing jobs, which are all `ACT_ON_JOBS`.
//!
//! The schedd answers a request with what it would do. If that changes anything, it waits for the client to agree, and
//! then confirms that the change is saved.

use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::DialError;
use eyrie_job::{JobId, attr};
use eyrie_wire::{Command, WireError};

use crate::schedd::ScheddClient;

/// The values of `ActionResultType`.
const RESULT_FOR_EACH_JOB: i64 = 1;
const RESULT_TOTALS: i64 = 2;
/// It stands for yes in each step of the exchange.
const OK: i64 = 1;

/// The values of a request's `JobAction`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobAction {
    Hold = 1,
    Release = 2,
    Remove = 3,
}

/// What an action did to one job, by its number in the answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActionOutcome {
    Error = 0,
    Success = 1,
    NotFound = 2,
    BadStatus = 3,
    AlreadyDone = 4,
    PermissionDenied = 5,
    /// The job has been released `SYSTEM_MAX_RELEASES` times.
    LimitExceeded = 6,
}

/// How many jobs had each outcome.
pub struct ActionTotals(Ad);

#[derive(Debug, thiserror::Error)]
pub enum ActError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("it did not confirm the change; look in the queue")]
    NotConfirmed,
}

impl ScheddClient {
    /// The most ids that [`ScheddClient::act_on_jobs`] should be given, since its answer is one ad with an attribute
    /// for each.
    pub const MAX_IDS_IN_ACTION: usize = 10_000;

    /// Gives the outcome for each of the `ids`, in their order.
    pub async fn act_on_jobs(
        &self,
        action: JobAction,
        ids: &[JobId],
        reason: &str,
    ) -> Result<Vec<ActionOutcome>, ActError> {
        let list: Vec<_> = ids.iter().map(JobId::to_string).collect();
        let mut request = Ad::builder();
        request.set("ActionIds", list.join(",")).set("ActionResultType", RESULT_FOR_EACH_JOB);
        let answer = self.act(action, request, reason).await?;
        let outcome = |id: &JobId| ActionOutcome::from_number(answer.int(&format!("job_{}_{}", id.cluster, id.proc)));
        Ok(ids.iter().map(outcome).collect())
    }

    /// Acts on every job for which the `constraint` is true.
    pub async fn act_on_matching(
        &self,
        action: JobAction,
        constraint: &Expr,
        reason: &str,
    ) -> Result<ActionTotals, ActError> {
        let mut request = Ad::builder();
        request.set_expr("ActionConstraint", constraint).set("ActionResultType", RESULT_TOTALS);
        Ok(ActionTotals(self.act(action, request, reason).await?))
    }

    async fn act(&self, action: JobAction, mut request: AdBuilder, reason: &str) -> Result<Ad, ActError> {
        let request = request.set("JobAction", action as i64).set(action.reason_attribute(), reason).build();
        let mut stream = self.connect(Command::ACT_ON_JOBS).await?;
        stream.send(stream.message().ad(&request)).await?;
        let answer = stream.receive().await?.ad()?;
        if answer.int("ActionResult") == Some(OK) {
            stream.send(stream.message().int(OK)).await?;
            if stream.receive().await?.int()? != OK {
                return Err(ActError::NotConfirmed);
            }
        }
        Ok(answer)
    }
}

impl JobAction {
    fn reason_attribute(self) -> &'static str {
        match self {
            Self::Hold => attr::HOLD_REASON,
            Self::Release => attr::RELEASE_REASON,
            Self::Remove => attr::REMOVE_REASON,
        }
    }
}

impl ActionOutcome {
    fn from_number(number: Option<i64>) -> Self {
        [Self::Success, Self::NotFound, Self::BadStatus, Self::AlreadyDone, Self::PermissionDenied, Self::LimitExceeded]
            .into_iter()
            .find(|outcome| number == Some(*outcome as i64))
            .unwrap_or(Self::Error)
    }
}

impl ActionTotals {
    pub fn count(&self, outcome: ActionOutcome) -> u64 {
        self.0.int(&format!("result_total_{}", outcome as i64)).unwrap_or(0).max(0).cast_unsigned()
    }
}
