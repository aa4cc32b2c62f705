//! `DRAIN_JOBS` and `CANCEL_DRAIN_JOBS`, from `condor_drain` and `condor_defrag`. Each request and reply is one ad.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};

use crate::drain::{AfterDrain, DrainError, DrainRequest};
use crate::eviction::ShutdownMode;
use crate::shared_machine::SharedMachine;

const MAX_REASON_CHARS: usize = 1000;

pub(super) async fn drain_jobs(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let ad = request.receive().await?.ad()?;
    let expr = |name| ad.attribute(name).and_then(|attribute| Expr::parse(attribute.text()).ok());
    let start = expr("StartExpr").or_else(|| machine.settings().draining_start.clone());
    let drain = DrainRequest {
        id: fastrand::u32(..1 << 30).to_string(),
        reason: ad.string("DrainReason").unwrap_or("by command".into()).chars().take(MAX_REASON_CHARS).collect(),
        mode: match ad.int("HowFast").unwrap_or(0) {
            ..10 => ShutdownMode::Graceful,
            10..20 => ShutdownMode::Quick,
            _ => ShutdownMode::Fast,
        },
        // A `START` that is plainly false is the same as none.
        start: start.filter(|start| start.as_literal().is_none_or(|value| value.is_true())),
        afterwards: match ad.int("ResumeOnCompletion") {
            Some(1) => AfterDrain::Resume,
            Some(2) => AfterDrain::Exit,
            Some(3) => AfterDrain::Restart,
            Some(4) => AfterDrain::Reconfigure,
            _ => AfterDrain::Stay,
        },
        has_older_claims: true,
    };
    let mut reply = Ad::builder();
    reply.set("RequestID", drain.id.as_str());
    let outcome = machine.update(|machine| machine.begin_drain(drain, expr("CheckExpr").as_ref()));
    send_outcome(request, reply, outcome).await
}

pub(super) async fn cancel_drain_jobs(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let ad = request.receive().await?.ad()?;
    let outcome = machine.update(|machine| machine.cancel_drain(&ad.string("RequestID").unwrap_or_default()));
    send_outcome(request, Ad::builder(), outcome).await
}

async fn send_outcome(
    mut request: CommandRequest,
    mut reply: AdBuilder,
    outcome: Result<(), DrainError>,
) -> Result<AfterCommand, CommandError> {
    reply.set("Result", outcome.is_ok());
    if let Err(why) = outcome {
        reply.set("ErrorString", why.to_string()).set("ErrorCode", 1);
    }
    let stream = request.stream()?;
    stream.send(stream.message().ad(&reply.build())).await?;
    Ok(AfterCommand::Close)
}
