//! Finding the pool's negotiators, and putting a question to each.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use eyrie_classad::Ad;
use eyrie_daemon::DaemonClient;
use eyrie_why::{WhyAnswer, WhyQuestion};
use eyrie_wire::{Address, Command};
use serde::de::DeserializeOwned;

use super::NegotiatorReports;
use crate::tool::PoolClient;

const MOST_NEGOTIATORS: usize = 100;
/// The negotiator may have other questions to answer first, and a pool to download.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// Well within what a daemon takes from a peer that may only read.
const LARGEST_JOB: usize = 768 << 10;

/// The reports, and a note for each negotiator that gave none. It is an error if none did.
pub(super) fn ask<Report: DeserializeOwned + Send + 'static>(
    tool: &PoolClient,
    name: Option<&str>,
    question: WhyQuestion,
    job: Option<&Ad>,
) -> anyhow::Result<(NegotiatorReports<Report>, Vec<String>)> {
    let question = serde_json::to_string(&question)?;
    let job = job.map(trimmed);
    let start = |(name, ad): (String, Ad)| {
        let client = tool.client.clone();
        let question = question.clone();
        let job = job.clone();
        tool.runtime.spawn(eyrie_daemon::contain_panics(async move {
            converse(&client, &ad, &question, job).await.with_context(|| format!("cannot ask the negotiator {name}"))
        }))
    };
    let mut reports = Vec::new();
    let mut failures = Vec::new();
    for asking in find(tool, name)?.into_iter().map(start).collect::<Vec<_>>() {
        match tool.runtime.block_on(asking)?.context("asking a negotiator failed inside Eyrie; see the log")? {
            Ok(report) => reports.push(report),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    ensure!(!reports.is_empty(), "{}", failures.join("\n"));
    Ok((NegotiatorReports { first: reports.remove(0), others: reports }, failures))
}

/// By name. Never empty.
fn find(tool: &PoolClient, wanted: Option<&str>) -> anyhow::Result<Vec<(String, Ad)>> {
    let ads = tool.list("Negotiator", &["Name", "MyAddress", "EyrieVersion"]).context("cannot find the negotiator")?;
    let mut found: Vec<_> =
        ads.into_iter().map(|ad| (ad.string("Name").unwrap_or_default().into_owned(), ad)).collect();
    found.sort_by(|a, b| a.0.cmp(&b.0));
    ensure!(
        !found.is_empty(),
        "the collector knows of no negotiator, so no job is matched; add NEGOTIATOR to DAEMON_LIST"
    );
    if let Some(wanted) = wanted {
        let names: Vec<_> = found.iter().take(MOST_NEGOTIATORS).map(|(name, _)| name.clone()).collect();
        let is_named = |name: &str| name.eq_ignore_ascii_case(wanted);
        found.retain(|(name, _)| is_named(name) || name.split_once('@').is_some_and(|(own, _)| is_named(own)));
        ensure!(!found.is_empty(), "no negotiator is named {wanted}; the pool has {}", names.join(", "));
    }
    ensure!(found.len() <= MOST_NEGOTIATORS, "the pool has {} negotiators; name one with --negotiator", found.len());
    Ok(found)
}

async fn converse<Report: DeserializeOwned>(
    client: &DaemonClient,
    negotiator: &Ad,
    question: &str,
    job: Option<Ad>,
) -> anyhow::Result<Report> {
    let Some(version) = negotiator.string("EyrieVersion") else {
        bail!(
            "it is HTCondor's own, which does not give its reasons; use condor_q -better-analyze, or let Eyrie negotiate"
        );
    };
    let address = Address::parse(&negotiator.string("MyAddress").unwrap_or_default());
    let mut stream =
        client.dial(&address.map_err(|why| anyhow!("its MyAddress is {why}"))?, Command::EYRIE_WHY, None).await?;
    let mut message = stream.message();
    message.string(question);
    if let Some(job) = job {
        message.ad(&job);
    }
    stream.send(&mut message).await?;
    stream.set_timeout(ANSWER_TIMEOUT);
    let answer = serde_json::from_slice(stream.receive().await?.blob()?);
    match answer.with_context(|| format!("its answer is not understood; use its version of Eyrie, {version}"))? {
        WhyAnswer::Report(report) => Ok(report),
        WhyAnswer::Error(why) => bail!("{why}"),
    }
}

/// Leaves out the longest attributes of an outsize job. Those are its environment and its lists of files.
fn trimmed(job: &Ad) -> Ad {
    /// The `=`, the length and the end of a line on the wire.
    const FRAMING: usize = 12;
    let mut sizes: Vec<_> =
        job.iter().map(|own| (own.name().as_str().len() + own.text().len() + FRAMING, own.name())).collect();
    sizes.sort_by_key(|(size, _)| *size);
    let mut trimmed = job.edit();
    let mut total = 0;
    for (size, name) in sizes {
        total += size;
        if total > LARGEST_JOB {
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
