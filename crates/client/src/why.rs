//! Asking the negotiators why a job waits, or why cores are idle.

mod negotiators;
mod schedds;

use eyrie_why::{IdleReport, JobOrCluster, JobReport, Reason, WhyQuestion, explain_status};
use schedds::Search;
use serde::Serialize;

use crate::tool::PoolClient;

/// Where a job may be looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum JobSearchScope {
    Queue,
    QueueAndHistory,
}

/// One report for each negotiator that answered.
#[derive(Serialize)]
pub struct NegotiatorReports<Report> {
    #[serde(flatten)]
    pub first: Report,
    pub others: Vec<Report>,
}

pub fn about_idle(
    tool: &PoolClient,
    by: Option<String>,
    negotiator: Option<&str>,
) -> anyhow::Result<NegotiatorReports<IdleReport>> {
    let (mut reports, notes) = negotiators::ask::<IdleReport>(tool, negotiator, WhyQuestion::Idle { by }, None)?;
    reports.first.notes.extend(notes);
    Ok(reports)
}

pub fn about_job(
    tool: &PoolClient,
    id: JobOrCluster,
    schedd: Option<String>,
    negotiator: Option<&str>,
    reach: JobSearchScope,
) -> anyhow::Result<NegotiatorReports<JobReport>> {
    let Search { schedds, job, mut notes } = schedds::search(tool, id, schedd, reach)?;
    let id = job.as_ref().and_then(JobOrCluster::of).unwrap_or(id);
    let settled = match &job {
        Some(job) => explain_status(id, job, eyrie_host::now()),
        None if schedds.is_empty() => {
            Some(JobReport::new(id, Reason::UnknownJob, "There is no such job; --schedd names another schedd.".into()))
        }
        None => None,
    };
    let home = schedds.first().filter(|_| job.is_some()).cloned();
    let mut reports = match settled {
        Some(first) => NegotiatorReports { first, others: Vec::new() },
        None => {
            let question = WhyQuestion::Job { id, schedds };
            let asked = negotiators::ask::<JobReport>(tool, negotiator, question, job.as_ref());
            let (reports, failures) =
                asked.map_err(|error| notes.iter().cloned().fold(error, anyhow::Error::context))?;
            notes.extend(failures);
            reports.furthest_first()
        }
    };
    reports.first.schedd = reports.first.schedd.or(home);
    reports.first.notes.extend(notes);
    Ok(reports)
}

impl NegotiatorReports<JobReport> {
    /// A negotiator that serves other jobs or other slots has the least to say.
    fn furthest_first(mut self) -> Self {
        let has_free_slot = |report: &JobReport| report.slots.as_ref().is_some_and(|slots| slots.free > 0);
        for other in &mut self.others {
            if (has_free_slot(other), other.reason) > (has_free_slot(&self.first), self.first.reason) {
                std::mem::swap(other, &mut self.first);
            }
        }
        self
    }
}
