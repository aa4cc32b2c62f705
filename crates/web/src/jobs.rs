//! One schedd's jobs: a page of them, or one with its attributes.

mod schedd;

use std::collections::BTreeMap;

use eyrie_classad::{Ad, Expr, is_private};
use eyrie_job::{JobId, JobStatus, attr};
use eyrie_why::JobOrCluster;
use hyper::StatusCode;
use schedd::QueueReader;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::listing::expression;
use crate::reply::{self, ErrorReply, Response};
use crate::source::DashboardSource;

const MAX_JOBS: usize = 200;
/// Each text in a page is cut to this length. A job's own route gives all of it.
const MAX_CHARACTERS: usize = 500;
/// So many jobs are asked at once of a schedd that lists them in no order.
const SAMPLE_JOBS: usize = 2000;
const MAX_SAMPLES: usize = 12;

/// `getenv` copies a user's tokens into these, and a client may be someone whom the schedd itself would not admit.
/// The last two are the copies in which `$$()` has been filled in.
const WITHHELD: [&str; 4] = [attr::ENVIRONMENT, attr::ENV, "MATCH_EXP_Environment", "MATCH_EXP_Env"];

const TEXTS: [(&str, &str); 4] = [
    ("owner", attr::OWNER),
    ("batch", attr::JOB_BATCH_NAME),
    ("host", attr::REMOTE_HOST),
    ("hold_reason", attr::HOLD_REASON),
];
const NUMBERS: [(&str, &str); 6] = [
    ("submitted", attr::Q_DATE),
    ("status_since", attr::ENTERED_CURRENT_STATUS),
    ("cpus", attr::REQUEST_CPUS),
    ("gpus", "RequestGpus"),
    ("memory", attr::REQUEST_MEMORY),
    ("disk", attr::REQUEST_DISK),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobPageParams {
    schedd: String,
    owner: Option<String>,
    status: Option<String>,
    constraint: Option<String>,
    limit: Option<usize>,
    after: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobParams {
    schedd: String,
    id: String,
}

/// Answers `/api/v1/jobs`. It blocks.
pub(crate) fn page(manager: &dyn DashboardSource, params: JobPageParams) -> Result<Response, ErrorReply> {
    let filter = params.filter()?;
    let limit = params.limit.unwrap_or(100);
    if !(1..=MAX_JOBS).contains(&limit) {
        return Err(ErrorReply::bad_request(format!("limit: expected a number from 1 to {MAX_JOBS}")));
    }
    // The job after the page shows that there is another page.
    let (mut jobs, summary) = lowest(&QueueReader::find(manager, &params.schedd)?, &filter, limit + 1)?;
    let has_more = jobs.len() > limit && jobs.pop_last().is_some();
    let next = jobs.last_key_value().filter(|_| has_more).map(|(_, job)| job["id"].clone());
    Ok(reply::json(&json!({"totals": totals(&summary), "next": next, "jobs": Json::from_iter(jobs.into_values())})))
}

/// Answers `/api/v1/job`. It blocks.
pub(crate) fn one(manager: &dyn DashboardSource, params: JobParams) -> Result<Response, ErrorReply> {
    let id = id_in("id", &params.id)?;
    let constraint = format!("ClusterId == {} && ProcId == {}", id.cluster, id.proc);
    let mut found = None;
    QueueReader::find(manager, &params.schedd)?.list(&constraint, &[], 1, |job| found = Some(job))?;
    let gone = || format!("the queue of {} has no job {id}; it may have ended", params.schedd);
    let job = found.ok_or_else(|| ErrorReply(StatusCode::NOT_FOUND, gone()))?;
    let (withheld, shown): (Vec<_>, Vec<_>) = job.iter().partition(|attribute| is_withheld(attribute.name().as_str()));
    let mut answer = row(id, &job);
    answer["ad"] = shown.iter().map(|attribute| (attribute.name().as_str(), attribute.to_json())).collect();
    answer["withheld"] = withheld.iter().map(|attribute| attribute.name().as_str()).collect();
    Ok(reply::json(&answer))
}

/// The rows of the `count` lowest ids that pass the filter, and the schedd's summary.
///
/// HTCondor's schedd walks a hash table, so its limit gives some jobs and not the first. But the first are no higher than the lowest
/// of those, so each sample narrows the next, until one is short and thus complete.
fn lowest(schedd: &QueueReader, filter: &str, count: usize) -> Result<(BTreeMap<JobId, Json>, Ad), ErrorReply> {
    let columns = TEXTS.iter().chain(&NUMBERS).map(|(_, attribute)| *attribute);
    let projection = Vec::from_iter(columns.chain([attr::CLUSTER_ID, attr::PROC_ID, attr::JOB_STATUS]));
    let most = if schedd.lists_in_order { count } else { SAMPLE_JOBS };
    let mut jobs = BTreeMap::new();
    for _ in 0..MAX_SAMPLES {
        let bound = jobs.last_key_value().map_or("true".into(), |(last, _)| beyond('<', *last));
        let mut listed = 0;
        let summary = schedd.list(&format!("{bound} && {filter}"), &projection, most, |job| {
            listed += 1;
            let Some(id) = JobId::of(&job) else { return };
            if jobs.len() < count || jobs.last_key_value().is_some_and(|(last, _)| id < *last) {
                jobs.insert(id, row(id, &job));
                if jobs.len() > count {
                    jobs.pop_last();
                }
            }
        })?;
        if schedd.lists_in_order || listed < most {
            return Ok((jobs, summary));
        }
    }
    Err(schedd.failure(format!("{MAX_SAMPLES} queries did not find its first jobs; narrow the filter")))
}

impl JobPageParams {
    fn filter(&self) -> Result<String, ErrorReply> {
        let mut clauses = vec!["true".to_string()];
        if let Some(after) = &self.after {
            clauses.push(beyond('>', id_in("after", after)?));
        }
        if let Some(owner) = &self.owner {
            if owner.contains(|letter: char| letter.is_control() || ['"', '\\'].contains(&letter)) {
                return Err(ErrorReply::bad_request("owner: expected a name such as ann or ann@example.org"));
            }
            clauses.push(format!("{} == \"{owner}\"", if owner.contains('@') { attr::USER } else { attr::OWNER }));
        }
        if let Some(status) = &self.status {
            let unknown = || {
                ErrorReply::bad_request(format!(
                    "status: expected one of {}",
                    JobStatus::ALL.map(status_word).join(", ")
                ))
            };
            let status = JobStatus::ALL
                .into_iter()
                .find(|&known| status_word(known).eq_ignore_ascii_case(status))
                .ok_or_else(unknown)?;
            clauses.push(format!("JobStatus == {}", status.number()));
        }
        if let Some(constraint) = expression("constraint", self.constraint.as_deref())? {
            check_reach(&constraint)?;
            clauses.push(format!("({constraint})"));
        }
        Ok(clauses.join(" && "))
    }
}

/// The schedd evaluates a constraint in the whole ad, where it could spell out a hidden value a letter at a time.
fn check_reach(constraint: &Expr) -> Result<(), ErrorReply> {
    let mut hidden = None;
    constraint.references(&mut |_, name| {
        if is_private(name.as_str()) || is_withheld(name.as_str()) {
            hidden = Some(name.as_str().to_string());
        }
    });
    let why = match hidden {
        Some(name) => format!("{name} is not shown here, and cannot be tested"),
        None if constraint.is_dynamic() => "name each attribute plainly, outside eval(), lists and nested ads".into(),
        None => return Ok(()),
    };
    Err(ErrorReply::bad_request(format!("constraint: {why}")))
}

fn is_withheld(name: &str) -> bool {
    WITHHELD.iter().any(|withheld| withheld.eq_ignore_ascii_case(name))
}

fn id_in(parameter: &str, text: &str) -> Result<JobId, ErrorReply> {
    match text.parse() {
        Ok(JobOrCluster { cluster, process: Some(proc) }) => Ok(JobId { cluster, proc }),
        _ => Err(ErrorReply::bad_request(format!("{parameter}: expected a job such as 12.0"))),
    }
}

/// A constraint for the jobs whose ids are on that side, `<` or `>`, of this one.
fn beyond(side: char, JobId { cluster, proc }: JobId) -> String {
    format!("(ClusterId {side} {cluster} || ClusterId == {cluster} && ProcId {side} {proc})")
}

/// Its values are evaluated, since a request is often an expression.
fn row(id: JobId, job: &Ad) -> Json {
    let mut row = json!({"id": id.to_string(), "status": JobStatus::of(job).map(status_word)});
    for (field, attribute) in TEXTS {
        row[field] = job.string(attribute).map(|text| String::from_iter(text.chars().take(MAX_CHARACTERS))).into();
    }
    for (field, attribute) in NUMBERS {
        row[field] = job.int(attribute).into();
    }
    row
}

/// The totals of the whole queue. A schedd counts the jobs of its own host's scheduler universe apart.
fn totals(summary: &Ad) -> Json {
    let count = |status| {
        let part = |prefix| summary.int(&format!("{prefix}{status}")).unwrap_or(0);
        part("Allusers").saturating_add(part("AllusersScheduler"))
    };
    ["jobs", "idle", "running", "held", "completed", "removed"].into_iter().map(|name| (name, count(name))).collect()
}

fn status_word(status: JobStatus) -> &'static str {
    match status {
        JobStatus::Idle => "idle",
        JobStatus::Running => "running",
        JobStatus::Removed => "removed",
        JobStatus::Completed => "completed",
        JobStatus::Held => "held",
        JobStatus::TransferringOutput => "transferring",
        JobStatus::Suspended => "suspended",
    }
}
