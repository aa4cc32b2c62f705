//! The jobs that are not waiting for the negotiator at all.

use eyrie_classad::Ad;
use eyrie_job::attr;

use crate::report::excerpt;
use crate::{JobOrCluster, JobReport, Reason};

/// What the job's own ad explains. `None` if it waits for a match.
pub fn explain_status(id: JobOrCluster, job: &Ad, now: i64) -> Option<JobReport> {
    let detail = |lead: &str, name| {
        job.string(name).map_or(String::new(), |text| format!("{lead}{}", excerpt(text.trim_end_matches('.'), 1000)))
    };
    let (reason, explanation) = match job.int(attr::JOB_STATUS) {
        Some(2) => (Reason::Running, format!("It is running{}.", detail(" on ", "RemoteHost"))),
        Some(3) => (Reason::Removed, format!("It was removed{}.", detail(": ", "RemoveReason"))),
        Some(4) => (Reason::Completed, format!("It has completed{}.", ending(job))),
        Some(5) => (Reason::Held, format!("It is held{}. condor_release lets it run.", detail(": ", "HoldReason"))),
        Some(6) => (Reason::Running, "It has run, and is sending back its output.".into()),
        Some(7) => (Reason::Running, format!("It is suspended{}.", detail(" on ", "RemoteHost"))),
        _ => match (unmatched_universe(job), job.int(attr::JOB_COOL_DOWN_EXPIRATION).filter(|&end| end > now)) {
            (Some(universe), _) => (
                Reason::NotNegotiated,
                format!(
                    "The schedd starts jobs of the {universe} universe without the negotiator{}.",
                    Some(detail(": ", "EyrieCloudProblem"))
                        .filter(|it| !it.is_empty())
                        .unwrap_or("; see its log".into())
                ),
            ),
            (None, Some(end)) => (
                Reason::CoolingDown,
                format!("After its last attempt, the schedd keeps it back for {} s more.", end.saturating_sub(now)),
            ),
            (None, None) => return near_site_wait(id, job, now),
        },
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
    Some(JobReport { until: Some(until), ..JobReport::new(id, Reason::NearSiteWait, explanation) })
}

fn ending(job: &Ad) -> String {
    match (job.boolean("ExitBySignal"), job.int("ExitSignal"), job.int("ExitCode")) {
        (Some(true), Some(signal), _) => format!(", by signal {signal}"),
        (_, _, Some(code)) => format!(", with exit code {code}"),
        _ => String::new(),
    }
}

fn unmatched_universe(job: &Ad) -> Option<&'static str> {
    match job.int(attr::JOB_UNIVERSE)? {
        7 => Some("scheduler"),
        // One with no resource yet gets it by a match.
        9 if !job.string(attr::GRID_RESOURCE)?.contains("$$") => Some("grid"),
        12 => Some("local"),
        _ => None,
    }
}
