//! Asking the manager why a job waits, why cores are idle, or why a worker is missing.

mod job_search;
mod negotiators;
mod workers;

use eyrie_why::{IdleReport, JobOrCluster, JobReport, WaitReason, WhyQuestion, explain_status};
use job_search::JobSearch;
pub use job_search::{JobSearchError, JobSearchScope};
pub use negotiators::{AskNegotiatorsError, NegotiatorReports};
pub use workers::{AskCollectorError, CollectorFailure, about_all_workers, about_worker};

use crate::pool::PoolClient;

/// Why there is no report about a job.
#[derive(Debug, thiserror::Error)]
pub enum ExplainJobError {
    #[error(transparent)]
    Search(#[from] JobSearchError),
    /// The `notes` tell what had gone wrong before, in the search for the job.
    #[error("{}{cause}", String::from_iter(.notes.iter().rev().map(|note| format!("{note}: "))))]
    Negotiators { notes: Vec<String>, cause: AskNegotiatorsError },
}

/// Asks every negotiator, or the one named, why cores are idle. `site` is an expression that gives a slot's site.
pub async fn about_idle(
    pool: &PoolClient,
    site: Option<String>,
    negotiator: Option<&str>,
) -> Result<NegotiatorReports<IdleReport>, AskNegotiatorsError> {
    let question = WhyQuestion::Idle { by: site };
    let (mut reports, failures) = negotiators::ask::<IdleReport>(pool, negotiator, &question, None).await?;
    reports.first.notes.extend(failures);
    Ok(reports)
}

/// Finds the job at its schedd. If its status does not explain it, the negotiators are asked why it waits.
pub async fn about_job(
    pool: &PoolClient,
    id: JobOrCluster,
    schedd: Option<String>,
    negotiator: Option<&str>,
    scope: JobSearchScope,
) -> Result<NegotiatorReports<JobReport>, ExplainJobError> {
    let JobSearch { schedds, job, mut notes } = job_search::search(pool, id, schedd, scope).await?;
    let id = job.as_ref().and_then(JobOrCluster::of).unwrap_or(id);
    let from_status = match &job {
        Some(job) => explain_status(id, job, eyrie_host::now()),
        None if schedds.is_empty() => Some(JobReport::new(
            id,
            WaitReason::UnknownJob,
            "There is no such job; --schedd names another schedd.".into(),
        )),
        None => None,
    };
    let schedd_of_job = if job.is_some() { schedds.first().cloned() } else { None };
    let mut reports = match from_status {
        Some(first) => NegotiatorReports { first, others: Vec::new() },
        None => match negotiators::ask(pool, negotiator, &WhyQuestion::Job { id, schedds }, job.as_ref()).await {
            Ok((reports, failures)) => {
                notes.extend(failures);
                furthest_first(reports)
            }
            Err(cause) => return Err(ExplainJobError::Negotiators { notes, cause }),
        },
    };
    reports.first.schedd = reports.first.schedd.or(schedd_of_job);
    reports.first.notes.extend(notes);
    Ok(reports)
}

/// Leads with the negotiator at which the job came closest to a slot. One that serves other jobs or other slots has
/// the least to say.
fn furthest_first(mut reports: NegotiatorReports<JobReport>) -> NegotiatorReports<JobReport> {
    let progress = |report: &JobReport| (report.slots.as_ref().is_some_and(|slots| slots.free > 0), report.reason);
    for other in &mut reports.others {
        if progress(other) > progress(&reports.first) {
            std::mem::swap(other, &mut reports.first);
        }
    }
    reports
}
