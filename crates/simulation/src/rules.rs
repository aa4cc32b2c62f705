//! What must hold in every pool, whatever goes wrong.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_job::{JobId, JobStatus, attr};

use crate::programs::SLOWEST_EXIT;
use crate::record::{PoolRecord, ProgramRun, ToolVerdict};
use crate::scenario::{LEASE, Scenario};
use crate::user_log::{self, ABORTED, LoggedEvent, LoggedState, TERMINATED};
use crate::users::{USER_LOG, output_file};

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum PoolRule {
    #[error("no daemon panics, or fails to start on a sound machine")]
    DaemonsSurvive,
    #[error("no acknowledged job is lost")]
    NoJobIsLost,
    #[error("what a tool reports is what stands")]
    ToolsTellTheTruth,
    #[error("no job ends twice")]
    JobsEndOnce,
    #[error("no job runs twice at once beyond its lease")]
    RunsKeepToTheLease,
    #[error("events are in order")]
    EventsAreInOrder,
    #[error("no slot is overbooked")]
    SlotsAreNotOverbooked,
    #[error("no concurrency limit is overbooked")]
    LimitsAreNotOverbooked,
    #[error("the pool drains once the faults are over")]
    PoolDrains,
}

#[derive(Debug, thiserror::Error)]
#[error("it breaks the rule that {rule}: {evidence}")]
pub(crate) struct Violation {
    pub(crate) rule: PoolRule,
    evidence: String,
}

impl PoolRule {
    pub(crate) fn broken<T>(self, evidence: impl Into<String>) -> Result<T, Violation> {
        Err(Violation { rule: self, evidence: evidence.into() })
    }
}

/// Judges a simulation that has ended. `home` is the users' folder.
pub(crate) fn check(scenario: &Scenario, record: &PoolRecord, home: &Path) -> Result<(), Violation> {
    if let Some(failure) = &record.start_failure {
        return PoolRule::DaemonsSurvive.broken(failure);
    }
    let log = fs::read_to_string(home.join(USER_LOG)).unwrap_or_default();
    let events = user_log::parse(&log).or_else(|text| PoolRule::EventsAreInOrder.broken(format!("torn: {text:?}")))?;
    check_only_submitted_jobs_exist(record, &events)?;
    let endings = check_event_order(&events)?;
    check_leases(&record.runs)?;
    check_slots(scenario, record)?;
    let Some(history) = &record.history else {
        return PoolRule::PoolDrains.broken(&record.undrained);
    };
    if let Some(run) = record.runs.iter().find(|run| run.ended.is_none()) {
        return PoolRule::PoolDrains.broken(format!("the queue is empty, and {run} goes on"));
    }
    let history = check_history_has_jobs_once(history)?;
    check_no_job_is_lost(record, &endings, &history, home)?;
    check_edits(record, &history)?;
    check_limits(scenario, record)
}

fn check_only_submitted_jobs_exist(record: &PoolRecord, events: &[LoggedEvent]) -> Result<(), Violation> {
    if let Some(id) = record.reused_ids.first() {
        return PoolRule::NoJobIsLost.broken(format!("the id {id} was acknowledged for two jobs"));
    }
    let mut seen = events.iter().map(|event| event.job).chain(record.runs.iter().map(|run| run.job));
    match seen.find(|id| !record.jobs.contains_key(id)) {
        Some(id) => PoolRule::ToolsTellTheTruth.broken(format!("{id} exists, and its submission failed")),
        None => Ok(()),
    }
}

/// Gives the number of each job's last event.
fn check_event_order(events: &[LoggedEvent]) -> Result<BTreeMap<JobId, u8>, Violation> {
    let mut jobs = BTreeMap::<JobId, (LoggedState, &LoggedEvent)>::new();
    for event in events {
        let LoggedEvent { number, job, time, .. } = event;
        let (state, previous) = jobs.get(job).copied().unwrap_or((LoggedState::Unknown, event));
        if state == LoggedState::Ended && [TERMINATED, ABORTED].contains(number) {
            return PoolRule::JobsEndOnce.broken(format!("the user log ends {job} again at {time}"));
        }
        let Some(next) = state.after(event).filter(|_| *time >= previous.time) else {
            let numbers = events.iter().filter(|event| event.job == *job).map(|event| event.number);
            return PoolRule::EventsAreInOrder.broken(format!(
                "{job} gets the event {number} at {time}, when it is {state:?} since {}; its events are {:?}",
                previous.time,
                Vec::from_iter(numbers)
            ));
        };
        jobs.insert(*job, (next, event));
    }
    Ok(jobs.into_iter().map(|(job, (_, last))| (job, last.number)).collect())
}

/// A schedd starts a job again only when it has given up the earlier run. That run's worker then hears no more from it,
/// and must end the run within the lease.
fn check_leases(runs: &[ProgramRun]) -> Result<(), Violation> {
    const LONGEST_OVERLAP: Duration = LEASE.saturating_add(SLOWEST_EXIT);
    for (index, first) in runs.iter().enumerate() {
        for second in runs[index + 1..].iter().filter(|run| run.job == first.job) {
            let too_late = first.started.max(second.started) + LONGEST_OVERLAP;
            if first.is_running_at(too_late) && second.is_running_at(too_late) {
                return PoolRule::RunsKeepToTheLease.broken(format!("{first} goes on beside {second}"));
            }
        }
    }
    Ok(())
}

fn check_slots(scenario: &Scenario, record: &PoolRecord) -> Result<(), Violation> {
    for run in &record.runs {
        let on_worker = record.runs.iter().filter(|other| other.worker == run.worker);
        let running = Vec::from_iter(on_worker.filter(|other| other.is_running_at(run.started)));
        if running.iter().filter(|other| other.slot == run.slot).count() > 1 {
            return PoolRule::SlotsAreNotOverbooked.broken(format!("{run} shares its slot"));
        }
        let cpus: u32 = running.iter().map(|other| record.jobs[&other.job].plan.cpus).sum();
        let total = scenario.workers[run.worker].cpus;
        if cpus > total {
            return PoolRule::SlotsAreNotOverbooked.broken(format!("with {run}, jobs have {cpus} CPUs of {total}"));
        }
    }
    Ok(())
}

/// As in HTCondor, the negotiator counts a limit's users among the slots that the collector lists. A collector that has
/// restarted lists no slot until its worker reports again, so each run that spans a restart may go uncounted once.
fn check_limits(scenario: &Scenario, record: &PoolRecord) -> Result<(), Violation> {
    let needs_license = |run: &&ProgramRun| record.jobs[&run.job].plan.needs_license;
    let licensed_at = |time| record.runs.iter().filter(needs_license).filter(|run| run.is_running_at(time)).count();
    for run in record.runs.iter().filter(needs_license) {
        let restarts = record.collector_starts.iter().filter(|start| **start <= run.started);
        let uncounted: usize = restarts.map(|start| licensed_at(*start)).sum();
        let used = licensed_at(run.started);
        if used > scenario.licenses as usize + uncounted {
            let evidence = format!("with {run}, jobs use {used} licenses of {}", scenario.licenses);
            return PoolRule::LimitsAreNotOverbooked.broken(evidence);
        }
    }
    Ok(())
}

fn check_history_has_jobs_once(history: &[Ad]) -> Result<BTreeMap<JobId, &Ad>, Violation> {
    let mut jobs = BTreeMap::new();
    for job in history {
        let id = JobId::of(job).expect("every job has an id");
        if jobs.insert(id, job).is_some() {
            return PoolRule::JobsEndOnce.broken(format!("the history has {id} twice"));
        }
    }
    Ok(jobs)
}

/// Each job has ended alike in the user log and in the history: removed by its user, or complete with its output.
fn check_no_job_is_lost(
    record: &PoolRecord,
    last_events: &BTreeMap<JobId, u8>,
    history: &BTreeMap<JobId, &Ad>,
    home: &Path,
) -> Result<(), Violation> {
    for (id, job) in &record.jobs {
        let last_event = last_events.get(id).copied();
        let status = history.get(id).and_then(|ad| JobStatus::of(ad));
        match (last_event, status) {
            (None, None) if job.submission == ToolVerdict::InDoubt => {}
            (Some(ABORTED), Some(JobStatus::Removed)) if job.may_be_removed => {}
            (Some(TERMINATED), Some(JobStatus::Completed)) => {
                let output = fs::read_to_string(home.join(output_file(*id))).unwrap_or_default();
                if !record.runs.iter().any(|run| run.job == *id && run.is_complete && run.output() == output) {
                    return PoolRule::NoJobIsLost.broken(format!("{id} has completed with the output {output:?}"));
                }
                let exit_code = history[id].int(attr::EXIT_CODE);
                if exit_code != Some(job.plan.exit_code.into()) {
                    return PoolRule::NoJobIsLost.broken(format!("{id} has the wrong exit code, {exit_code:?}"));
                }
            }
            _ => {
                let evidence =
                    format!("the last event of {id} is {last_event:?}, and the history has it as {status:?}");
                return PoolRule::NoJobIsLost.broken(evidence);
            }
        }
    }
    Ok(())
}

fn check_edits(record: &PoolRecord, history: &BTreeMap<JobId, &Ad>) -> Result<(), Violation> {
    for edit in &record.edits {
        let is_set = history.get(&edit.job).is_some_and(|job| job.boolean(&edit.attribute) == Some(true));
        let evidence = match (edit.verdict, is_set) {
            (ToolVerdict::Acknowledged, false) => "was acknowledged, and is not in the history",
            (ToolVerdict::Failed, true) => "failed, and is in the history",
            _ => continue,
        };
        return PoolRule::ToolsTellTheTruth.broken(format!("the edit {} of {} {evidence}", edit.attribute, edit.job));
    }
    Ok(())
}
