//! The commands of `condor_status -direct`, `condor_vacate`, `condor_drain` and `condor_off`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use eyrie_classad::{Ad, EvalContext, Name, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_wire::Command as C;
use tracing::info;

use crate::Startd;
use crate::machine::{AfterDrain, Drain};
use crate::order::{Cause, ShutdownMode, code};

impl Startd {
    /// A query in; the ads out, as a collector gives them.
    pub(crate) async fn show_ads(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let types = query.string("TargetType").unwrap_or_default().to_lowercase();
        let wants = |kind| types.split(',').any(|wanted| [kind, "any"].contains(&wanted.trim()));
        self.with(|machine| machine.describe_totals());
        let mut ads = Vec::from_iter(wants("startd").then(|| self.machine.lock().daemon_ad()));
        if wants("machine") || wants("slot") || ads.is_empty() {
            ads.extend(
                self.with(|machine| {
                    Vec::from_iter(machine.slots.keys().filter_map(|id| Some(machine.whole_ad(*id)?.0)))
                }),
            );
        }
        let stream = request.stream()?;
        let mut reply = stream.message();
        let write = move || {
            let constraint = query.attribute("Requirements");
            let names = query.string("Projection").unwrap_or_default();
            let names = Vec::from_iter(names.split([' ', ',', '\n']).filter(|name| !name.is_empty()).map(Name::new));
            let is_wanted = |ad: &&Ad| match constraint.map(|it| (it.expr(), it.text())) {
                Some((Some(expr), _)) => expr.eval(&EvalContext::modest(now()).my(*ad)).is_true(),
                other => other.is_none_or(|(_, text)| text.eq_ignore_ascii_case("true")),
            };
            for ad in ads.iter().filter(is_wanted) {
                let shown = ad.iter().filter(|it| names.is_empty() || names.contains(it.name()));
                reply.int(1).attributes(shown, &Secrets::default());
            }
            reply
        };
        let mut reply =
            eyrie_host::spawn_blocking(write).await.map_err(|why| CommandError::Refused(why.to_string()))?;
        stream.send(reply.int(0)).await?;
        Ok(AfterCommand::Close)
    }

    /// Ends every claim, or that of the slot whose name follows.
    pub(crate) async fn vacate(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = note(&request);
        let name = match command {
            C::VACATE_CLAIM | C::VACATE_CLAIM_FAST => Some(request.receive().await?.string()?),
            _ => None,
        };
        let pace = if matches!(command, C::VACATE_CLAIM_FAST | C::VACATE_ALL_FAST) {
            ShutdownMode::Fast
        } else {
            ShutdownMode::Graceful
        };
        self.with(|machine| {
            let meant = machine
                .slots
                .iter()
                .filter(|(_, slot)| name.as_ref().is_none_or(|name| slot.name.eq_ignore_ascii_case(name)));
            let ids = Vec::from_iter(meant.map(|(id, _)| *id));
            let eviction = Cause::new(code::VACATED, "Claim vacated by the administrator").at(pace);
            ids.iter().for_each(|id| machine.evict(*id, eviction.clone()));
            if ids.is_empty() {
                Err(CommandError::Refused(format!("there is no slot named {:?}", name.unwrap_or_default())))
            } else {
                Ok(AfterCommand::Close)
            }
        })
    }

    /// `DRAIN_JOBS` and `CANCEL_DRAIN_JOBS`: an ad each way.
    pub(crate) async fn drain(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = note(&request);
        let ad = request.receive().await?.ad()?;
        let mut answer = Ad::builder();
        let expr = |name| ad.attribute(name).and_then(|it| eyrie_classad::Expr::parse(it.text()).ok());
        let outcome = if command == C::CANCEL_DRAIN_JOBS {
            self.with(|machine| machine.cancel_drain(&ad.string("RequestID").unwrap_or_default()))
        } else {
            use AfterDrain::{Exit, Reconfigure, Restart, Resume, Stay};
            let afterwards =
                [Stay, Resume, Exit, Restart, Reconfigure].get(ad.int("ResumeOnCompletion").unwrap_or(0) as usize);
            let drain = Drain {
                id: fastrand::u32(..1 << 30).to_string(),
                reason: ad.string("DrainReason").unwrap_or("by command".into()).chars().take(1000).collect(),
                pace: match ad.int("HowFast").unwrap_or(0) {
                    ..10 => ShutdownMode::Graceful,
                    10..20 => ShutdownMode::Quick,
                    _ => ShutdownMode::Fast,
                },
                start: expr("StartExpr")
                    .or_else(|| self.settings().draining_start.clone())
                    .filter(|start| start.as_literal().is_none_or(|value| value.is_true())),
                afterwards: afterwards.copied().unwrap_or(Stay),
                is_waiting: true,
            };
            answer.set("RequestID", drain.id.as_str());
            self.with(|machine| machine.begin_drain(drain, expr("CheckExpr").as_ref()))
        };
        answer.set("Result", outcome.is_ok());
        outcome.err().map(|why| answer.set("ErrorString", why).set("ErrorCode", 1));
        let stream = request.stream()?;
        stream.send(stream.message().ad(&answer.build())).await?;
        Ok(AfterCommand::Close)
    }

    /// `X_EVENT_NOTIFICATION`: nothing in or out. `condor_kbdd` has seen the owner at work.
    pub(crate) async fn hear_of_input(self: Arc<Self>, request: CommandRequest) -> Result<AfterCommand, CommandError> {
        if !request.peer().ip().is_some_and(|ip| self.is_own_host(ip)) {
            return Err(CommandError::Refused("only this machine's condor_kbdd may report its keyboard".into()));
        }
        self.console.lock().note_event(now());
        Ok(AfterCommand::Close)
    }

    pub(crate) async fn turn_off(self: Arc<Self>, request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = note(&request);
        if !matches!(command, C::DC_OFF_GRACEFUL | C::DC_OFF_FAST) {
            self.is_peaceful.store(matches!(command, C::DC_OFF_PEACEFUL | C::DC_SET_PEACEFUL_SHUTDOWN), Relaxed);
        }
        if !matches!(command, C::DC_SET_PEACEFUL_SHUTDOWN | C::DC_SET_FORCE_SHUTDOWN) {
            self.leave(if command == C::DC_OFF_FAST { ShutdownMode::Fast } else { ShutdownMode::Graceful });
        }
        Ok(AfterCommand::Close)
    }
}

fn note(request: &CommandRequest) -> C {
    info!(peer = %request.peer().socket(), user = request.peer().user(), "the startd got {}", request.command());
    request.command()
}
