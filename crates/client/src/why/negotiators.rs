//! Finding the pool's negotiators, and putting a question to each.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{DaemonClient, DialError, contain_panics};
use eyrie_why::{WhyAnswer, WhyQuestion};
use eyrie_wire::{Address, BadAddress, Command, WireError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pool::PoolClient;

const MAX_NEGOTIATORS: usize = 100;
/// The negotiator may have other questions to answer first, and a pool to download.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// This is well within what a daemon takes from a peer that may only read.
const MAX_JOB_BYTES: usize = 768 << 10;

/// One report for each negotiator that answered.
#[derive(Serialize)]
pub struct NegotiatorReports<Report> {
    #[serde(flatten)]
    pub first: Report,
    pub others: Vec<Report>,
}

/// Why no negotiator gave a report.
#[derive(Debug, thiserror::Error)]
pub enum AskNegotiatorsError {
    #[error("cannot find the negotiator: {0}")]
    Collector(DialError),
    #[error("the collector knows of no negotiator, so no job is matched; add NEGOTIATOR to DAEMON_LIST")]
    NoNegotiator,
    #[error("no negotiator is named {wanted}; the pool has {}", .known.join(", "))]
    Unknown { wanted: String, known: Vec<String> },
    #[error("the pool has {0} negotiators; name one with --negotiator")]
    TooMany(usize),
    #[error(transparent)]
    Question(#[from] serde_json::Error),
    #[error("asking a negotiator failed inside Eyrie; see the log")]
    Panicked,
    /// It has a line for each negotiator.
    #[error("{}", .0.join("\n"))]
    AllFailed(Vec<String>),
}

/// Why one negotiator gave no report.
#[derive(Debug, thiserror::Error)]
enum NegotiatorFailure {
    #[error(
        "it is HTCondor's own, which does not give its reasons; use condor_q -better-analyze, or let Eyrie negotiate"
    )]
    NotEyrie,
    #[error("its MyAddress is {0}")]
    Address(BadAddress),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("its answer is not understood; use its version of Eyrie, {version}: {cause}")]
    NotUnderstood { version: String, cause: serde_json::Error },
    #[error("{0}")]
    Refused(String),
}

/// Asks all at once. Gives the reports, and a note for each negotiator that gave none.
pub(super) async fn ask<Report: DeserializeOwned + Send + 'static>(
    pool: &PoolClient,
    name: Option<&str>,
    question: &WhyQuestion,
    job: Option<&Ad>,
) -> Result<(NegotiatorReports<Report>, Vec<String>), AskNegotiatorsError> {
    let question = serde_json::to_string(question)?;
    let job = job.map(trimmed);
    let mut tasks = Vec::new();
    for negotiator in find(pool, name).await? {
        let name = name_of(&negotiator);
        let client = pool.client.clone();
        let question = question.clone();
        let job = job.clone();
        let asking = async move { ask_one(&client, &negotiator, &question, job).await };
        tasks.push((name, tokio::spawn(contain_panics(asking))));
    }
    let mut reports = Vec::new();
    let mut failures = Vec::new();
    for (name, task) in tasks {
        match task.await.ok().flatten().ok_or(AskNegotiatorsError::Panicked)? {
            Ok(report) => reports.push(report),
            Err(failure) => failures.push(format!("cannot ask the negotiator {name}: {failure}")),
        }
    }
    if reports.is_empty() {
        return Err(AskNegotiatorsError::AllFailed(failures));
    }
    Ok((NegotiatorReports { first: reports.remove(0), others: reports }, failures))
}

/// Gives the ads of one or more negotiators, in the order of their names.
async fn find(pool: &PoolClient, wanted: Option<&str>) -> Result<Vec<Ad>, AskNegotiatorsError> {
    let listed = pool.list("Negotiator", &["Name", "MyAddress", "EyrieVersion"]).await;
    let mut negotiators = listed.map_err(AskNegotiatorsError::Collector)?;
    if negotiators.is_empty() {
        return Err(AskNegotiatorsError::NoNegotiator);
    }
    negotiators.sort_by_cached_key(name_of);
    if let Some(wanted) = wanted {
        let known = negotiators.iter().take(MAX_NEGOTIATORS).map(name_of).collect();
        let is_wanted = |name: &str| name.eq_ignore_ascii_case(wanted);
        negotiators.retain(|negotiator| {
            let name = name_of(negotiator);
            is_wanted(&name) || name.split_once('@').is_some_and(|(local_name, _)| is_wanted(local_name))
        });
        if negotiators.is_empty() {
            return Err(AskNegotiatorsError::Unknown { wanted: wanted.into(), known });
        }
    }
    if negotiators.len() > MAX_NEGOTIATORS {
        return Err(AskNegotiatorsError::TooMany(negotiators.len()));
    }
    Ok(negotiators)
}

fn name_of(negotiator: &Ad) -> String {
    negotiator.string("Name").unwrap_or_default().into_owned()
}

async fn ask_one<Report: DeserializeOwned>(
    client: &DaemonClient,
    negotiator: &Ad,
    question: &str,
    job: Option<Ad>,
) -> Result<Report, NegotiatorFailure> {
    let version = negotiator.string("EyrieVersion").ok_or(NegotiatorFailure::NotEyrie)?;
    let address =
        Address::parse(&negotiator.string("MyAddress").unwrap_or_default()).map_err(NegotiatorFailure::Address)?;
    let mut stream = client.dial(&address, Command::EYRIE_WHY, None).await?;
    let mut message = stream.message();
    message.string(question);
    if let Some(job) = job {
        message.ad(&job);
    }
    stream.send(&mut message).await?;
    stream.set_timeout(ANSWER_TIMEOUT);
    match serde_json::from_slice(stream.receive().await?.blob()?) {
        Ok(WhyAnswer::Report(report)) => Ok(report),
        Ok(WhyAnswer::Error(reason)) => Err(NegotiatorFailure::Refused(reason)),
        Err(cause) => Err(NegotiatorFailure::NotUnderstood { version: version.into_owned(), cause }),
    }
}

/// Leaves out the longest attributes of an outsize job. Those are its environment and its lists of files.
fn trimmed(job: &Ad) -> Ad {
    /// The `=`, the length and the end of a line on the wire.
    const FRAMING: usize = 12;
    let mut sizes: Vec<_> = job
        .iter()
        .map(|attribute| (attribute.name().as_str().len() + attribute.text().len() + FRAMING, attribute.name()))
        .collect();
    sizes.sort_by_key(|(size, _)| *size);
    let mut trimmed = job.edit();
    let mut total = 0;
    for (size, name) in sizes {
        total += size;
        if total > MAX_JOB_BYTES {
            trimmed.remove(name.as_str());
        }
    }
    trimmed.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outsize_job_loses_only_its_longest_attributes() {
        let long = |bytes| "x".repeat(bytes);
        let job =
            Ad::builder().set("Environment", long(600_000)).set("Args", long(500_000)).set("Owner", "ann").build();
        let kept: Vec<_> = trimmed(&job).iter().map(|attribute| attribute.name().to_string()).collect();
        assert_eq!(kept, ["Args", "Owner"]);
    }
}
