//! The jobs that are not waiting for the negotiator at all.

use eyrie_classad::Ad;
use eyrie_job::{JobStatus, Universe, attr};

use crate::{JobOrCluster, JobReport, WaitReason};
use eyrie_incidents::excerpt;

/// What the job's own ad explains. `None` if it waits for a match.
pub fn explain_status(id: JobOrCluster, job: &Ad, now: i64) -> Option<JobReport> {
    let detail = |lead: &str, name| {
        job.string(name).map_or(String::new(), |text| format!("{lead}{}", excerpt(text.trim_end_matches('.'), 1000)))
    };
    let (reason, explanation) = match JobStatus::of(job) {
        Some(JobStatus::Running) => (WaitReason::Running, format!("It is running{}.", detail(" on ", "RemoteHost"))),
        Some(JobStatus::Removed) => {
            (WaitReason::Removed, format!("It was removed{}.", detail(": ", attr::REMOVE_REASON)))
        }
        Some(JobStatus::Completed) => (WaitReason::Completed, format!("It has completed{}.", ending(job))),
        Some(JobStatus::Held) => {
            (WaitReason::Held, format!("It is held{}. condor_release lets it run.", detail(": ", "HoldReason")))
        }
        Some(JobStatus::TransferringOutput) => {
            (WaitReason::Running, "It has run, and is sending back its output.".into())
        }
        Some(JobStatus::Suspended) => {
            (WaitReason::Running, format!("It is suspended{}.", detail(" on ", "RemoteHost")))
        }
        Some(JobStatus::Idle) | None => {
            if let Some(universe) = unmatched_universe(job) {
                let problem = detail(": ", "EyrieCloudProblem");
                let problem = if problem.is_empty() { "; see its log" } else { &problem };
                let universe = universe.name();
                (
                    WaitReason::NotNegotiated,
                    format!("The schedd starts jobs of the {universe} universe without the negotiator{problem}."),
                )
            } else if let Some(end) = job.int(attr::JOB_COOL_DOWN_EXPIRATION).filter(|&end| end > now) {
                let left = end.saturating_sub(now);
                (
                    WaitReason::CoolingDown,
                    format!("After its last attempt, the schedd keeps it back for {left} s more."),
                )
            } else {
                return near_site_wait(id, job, now);
            }
        }
    };
    Some(JobReport::new(id, reason, explanation))
}

fn near_site_wait(id: JobOrCluster, job: &Ad, now: i64) -> Option<JobReport> {
    let until = job.int("EyrieWaitsUntil").filter(|&until| until > now)?;
    let explanation = format!(
        "It waits for a slot of its own pool, which should be quicker than moving its files. Another pool may have it from {}, in {} s.",
        jiff::Timestamp::from_second(until).ok()?,
        until - now
    );
    Some(JobReport { until: Some(until), ..JobReport::new(id, WaitReason::NearSiteWait, explanation) })
}

fn ending(job: &Ad) -> String {
    match (job.boolean("ExitBySignal"), job.int("ExitSignal"), job.int("ExitCode")) {
        (Some(true), Some(signal), _) => format!(", by signal {signal}"),
        (_, _, Some(code)) => format!(", with exit code {code}"),
        _ => String::new(),
    }
}

/// The job's universe, if the schedd starts such jobs without a match.
fn unmatched_universe(job: &Ad) -> Option<Universe> {
    match Universe::of(job)? {
        universe @ (Universe::Scheduler | Universe::Local) => Some(universe),
        // A grid job whose resource has a `$$` gets that from a match.
        Universe::Grid if !job.string(attr::GRID_RESOURCE)?.contains("$$") => Some(Universe::Grid),
        _ => None,
    }
}
