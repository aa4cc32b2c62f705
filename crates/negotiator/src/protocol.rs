//! The messages of the `NEGOTIATE` command, between the negotiator and a schedd.
//!
//! Each submitter gets two exchanges on the schedd's connection: one in which all its resource requests are read, and a
//! later one in which it is told the outcome. The schedd is free to do other work in between.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, AdError, Expr};
use eyrie_job::attr;
use eyrie_matchmaker::{MatchPolicy, RejectReason, ResourceRequest};
use eyrie_store::AdRecord;
use eyrie_wire::{Command, OutgoingMessage, Stream, WireError};

/// How many outcomes are sent in one write, which is about 400 kB of real slot ads.
const MESSAGES_PER_WRITE: usize = 16;

/// The ad that opens an exchange for one submitter.
pub(crate) struct NegotiateHeader<'a> {
    pub(crate) user: &'a str,
    pub(crate) tag: &'a str,
    pub(crate) significant: &'a str,
    pub(crate) negotiator: &'a str,
    pub(crate) constraint: Option<&'a Expr>,
}

/// How much of one submitter's list of requests is kept.
#[derive(Clone, Copy)]
pub(crate) struct RequestListLimit {
    pub(crate) requests: usize,
    pub(crate) bytes: usize,
}

/// The answer to one resource request, with that request's ad.
pub(crate) enum RequestOutcome {
    Match(Ad, Box<SlotMatch>),
    Rejection(Ad, RejectReason),
}

/// A slot and its claim id, on their way to a schedd. It holds secrets, so it cannot be printed.
pub(crate) struct SlotMatch {
    pub(crate) slot: Arc<AdRecord>,
    pub(crate) claim: String,
    /// The claim ids of the dynamic slots that must make room.
    pub(crate) victims: Vec<String>,
    pub(crate) limits: Option<String>,
    pub(crate) policy: Arc<MatchPolicy>,
    /// The submitter's group.
    pub(crate) group: usize,
    /// The group that was negotiating when the match was made.
    pub(crate) negotiating_group: usize,
}

#[derive(Debug, thiserror::Error)]
enum BadResourceRequest {
    #[error(transparent)]
    Ad(#[from] AdError),
    #[error("it has no ClusterId and ProcId")]
    NoJobId,
}

/// Whether an exchange is the first on its connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConnectionUse {
    /// The handshake has already named the command.
    First,
    Later,
}

impl NegotiateHeader<'_> {
    pub(crate) async fn send(&self, stream: &mut Stream, connection: ConnectionUse) -> Result<(), WireError> {
        let mut ad = Ad::builder();
        ad.set("Owner", self.user).set("SubmitterTag", self.tag);
        ad.set("AutoClusterAttrs", self.significant).set("NegotiatorName", self.negotiator);
        if let Some(constraint) = self.constraint {
            ad.set_expr("NegotiatorJobConstraint", constraint);
        }
        let mut message = stream.message();
        if connection == ConnectionUse::Later {
            message.command(Command::NEGOTIATE);
        }
        stream.send(message.ad(&ad.build())).await
    }
}

/// Reads the submitter's requests, and ends the exchange.
///
/// They are asked for in one go, because the schedd applies its own limits on matches afresh to each list.
pub(crate) async fn fetch(stream: &mut Stream, limit: RequestListLimit) -> Result<Vec<ResourceRequest>, WireError> {
    stream.send(stream.message().command(Command::SEND_RESOURCE_REQUEST_LIST).int(limit.requests as i64)).await?;
    let mut requests = Vec::<ResourceRequest>::new();
    let mut bytes = 0;
    for received in 0..limit.requests {
        let mut message = stream.receive().await?;
        match message.command()? {
            Command::JOB_INFO => bytes += message.remaining(),
            // After an empty list, and only then, the schedd has ended the exchange by itself.
            Command::NO_MORE_JOBS if received == 0 => return Ok(requests),
            Command::NO_MORE_JOBS => break,
            _ => return Err(WireError::Malformed("neither a request nor the end of the list")),
        }
        if bytes <= limit.bytes {
            match request(&message.ad_lines()?, requests.last()) {
                Ok(request) => requests.push(request),
                Err(why) => tracing::warn!("skipping a job that a schedd sent: {why}"),
            }
        }
    }
    if bytes > limit.bytes {
        tracing::warn!(
            "a submitter's requests exceed {} bytes, so only the first {} are considered; REMOVE_SIGNIFICANT_ATTRIBUTES \
             can make them fewer",
            limit.bytes,
            requests.len()
        );
    }
    stream.send(stream.message().command(Command::END_NEGOTIATE)).await?;
    Ok(requests)
}

/// Sends the matches and rejections, and ends the exchange. Those left in `outcomes` after an error were never sent.
pub(crate) async fn deliver(stream: &mut Stream, outcomes: &mut Vec<RequestOutcome>) -> Result<(), WireError> {
    while !outcomes.is_empty() {
        let batch = outcomes.drain(..outcomes.len().min(MESSAGES_PER_WRITE));
        let mut messages: Vec<_> = batch.map(|outcome| outcome.encode(stream.message())).collect();
        stream.send_all(&mut messages).await?;
    }
    stream.send(stream.message().command(Command::END_NEGOTIATE)).await
}

/// Parses one request. It shares storage with the `previous` one, which is usually much like it.
fn request(lines: &[&[u8]], previous: Option<&ResourceRequest>) -> Result<ResourceRequest, BadResourceRequest> {
    let relative = previous.map(|previous| &previous.ad);
    let (ad, _) = Ad::from_lines(lines, relative.as_slice())?;
    if number(&ad, attr::CLUSTER_ID).is_none() || number(&ad, attr::PROC_ID).is_none() {
        return Err(BadResourceRequest::NoJobId);
    }
    let count = number(&ad, "_condor_RESOURCE_COUNT").unwrap_or(1).clamp(1, 1 << 31) as usize;
    Ok(ResourceRequest { ad, count, only_new: false })
}

/// An attribute that is a literal integer. This runs on an I/O thread, where nothing that a peer wrote is evaluated.
fn number(job: &Ad, name: &str) -> Option<i64> {
    job.attribute(name)?.text().parse().ok()
}

impl RequestOutcome {
    fn encode(&self, mut message: OutgoingMessage) -> OutgoingMessage {
        let (Self::Match(job, _) | Self::Rejection(job, _)) = self;
        let cluster = number(job, attr::CLUSTER_ID).unwrap_or(-1);
        let process = number(job, attr::PROC_ID).unwrap_or(-1);
        let autocluster = number(job, "AutoClusterId").unwrap_or(-1);
        match self {
            Self::Match(_, slot_match) => {
                let mut ad = slot_match.describe();
                ad.set("_condor_RESOURCE_CLUSTER", cluster).set("_condor_RESOURCE_PROC", process);
                let claims = match slot_match.victims.join(" ").as_str() {
                    "" => slot_match.claim.clone(),
                    // The schedd drops a victim that no space follows.
                    victims => format!("{} {victims} ", slot_match.claim),
                };
                message.command(Command::PERMISSION_AND_AD).secret(&claims).ad(&ad.build());
            }
            Self::Rejection(_, reason) => {
                let reason = match reason {
                    RejectReason::NoMatch | RejectReason::Network => "no match found",
                    RejectReason::PreemptionRefused => "PREEMPTION_REQUIREMENTS == False",
                    RejectReason::ConcurrencyLimit(name) => &format!("concurrency limit {name} reached"),
                    RejectReason::Share => "submitter limit exceeded",
                    RejectReason::Quota => "group quota exceeded",
                    RejectReason::Ceiling => "submitter ceiling exceeded",
                };
                message
                    .command(Command::REJECTED_WITH_REASON)
                    .string(&format!("{reason} |{autocluster}|{cluster}.{process}|"));
            }
        }
        message
    }
}

impl SlotMatch {
    /// The slot's ad, for the schedd. An `Ad` cannot hold a private attribute, so no secret is in it.
    fn describe(&self) -> AdBuilder {
        let mut ad = self.slot.ad.edit();
        let groups = self.policy.groups.all();
        for (name, expr) in self.policy.match_exprs.iter() {
            ad.set_expr(name.as_str(), expr);
        }
        ad.remove("RemoteGroup").remove("MatchedConcurrencyLimits");
        ad.set("RemoteNegotiatingGroup", groups[self.negotiating_group].name.as_str());
        ad.set("RemoteAutoregroup", self.negotiating_group == 0 && groups[0].autoregroup);
        if self.policy.has_groups() {
            ad.set("RemoteGroup", groups[self.group].name.as_str());
        }
        // The schedd reuses a claim only for jobs with the same limits.
        if let Some(limits) = &self.limits {
            ad.set("MatchedConcurrencyLimits", limits.as_str());
        }
        ad
    }
}
