//! The state of each daemon, as `condor_who -quick` shows it and `condor_who -wait` waits for it.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::Instant;
use eyrie_wire::Address;
use tokio::sync::watch;

use crate::address_file::read_address_file;
use crate::order::StopMode;

/// The longest that a query may wait, whatever its `WaitTimeout`.
const MAX_WAIT_SECONDS: i64 = 86_400;

/// What the master knows of one daemon.
#[derive(Clone, PartialEq)]
pub(crate) struct DaemonStatus {
    /// Its name in `DAEMON_LIST`.
    pub(crate) name: String,
    pub(crate) state: DaemonState,
    /// `None` unless it is running.
    pub(crate) process: Option<DaemonInstance>,
    /// What it last said with `DC_SET_READY`.
    pub(crate) ready_state: Option<String>,
    pub(crate) locator: DaemonLocator,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DaemonState {
    /// It is about to start, or has yet to report to the master.
    Startup,
    Alive,
    Shutdown(StopMode),
    /// It has been turned off, or waits for its controller to turn it on.
    Hold,
    /// It has failed, or could not start.
    Dead,
}

/// One run of a daemon. The collectors and the negotiator have the process id of their master.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DaemonInstance {
    pub(crate) pid: u32,
    /// When the daemon started, in Unix time.
    pub(crate) start_time: i64,
}

/// The ways to a daemon's address.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct DaemonLocator {
    pub(crate) address_file: Option<PathBuf>,
    /// The address that it was told to listen at, for a daemon that writes no file.
    pub(crate) assigned: Option<Address>,
}

/// `DC_QUERY_READY`: a query in; an ad with every daemon's state out.
///
/// The answer waits, for at most `WaitTimeout` seconds, until the query's `ReadyRequirements` is true of that ad, or
/// without one until `IsReady` is.
pub(crate) async fn answer_ready_query(
    mut request: CommandRequest,
    mut statuses: watch::Receiver<Vec<DaemonStatus>>,
) -> Result<AfterCommand, CommandError> {
    let query = request.receive().await?.ad()?;
    let wait_seconds = query.int("WaitTimeout").unwrap_or(0).clamp(0, MAX_WAIT_SECONDS);
    let deadline = Instant::now() + Duration::from_secs(wait_seconds.unsigned_abs());
    let stream = request.stream()?;
    let reply = loop {
        let query = query.clone();
        let current = statuses.borrow_and_update().clone();
        let reply = eyrie_host::spawn_blocking(move || ReadyReply::to(&query, &current)).await;
        let reply = reply.map_err(|why| CommandError::Refused(why.to_string()))?;
        if !reply.should_wait {
            break reply;
        }
        tokio::select! {
            Ok(()) = statuses.changed() => {}
            () = tokio::time::sleep_until(deadline) => break reply,
            // The tool sends nothing more, so it has gone.
            _ = stream.readable() => return Ok(AfterCommand::Close),
        }
    };
    stream.send(stream.message().ad(&reply.ad)).await?;
    Ok(AfterCommand::Close)
}

struct ReadyReply {
    ad: Ad,
    /// Whether what the query asks for may yet come about.
    should_wait: bool,
}

impl ReadyReply {
    /// This reads address files and evaluates a peer's expression, so it runs off the I/O threads.
    fn to(query: &Ad, statuses: &[DaemonStatus]) -> Self {
        let ad = ready_ad(statuses, query);
        let Some(requirements) = query.attribute("ReadyRequirements") else {
            return Self { should_wait: ad.boolean("IsReady") != Some(true), ad };
        };
        let requirements = Expr::parse(requirements.text()).ok();
        let is_met =
            requirements.and_then(|expr| expr.eval(&EvalContext::for_policy(eyrie_host::now()).my(&ad)).as_bool());
        match is_met {
            Some(is_met) => Self { ad, should_wait: !is_met },
            None => {
                let error = "ReadyRequirements does not evaluate to a bool or equivalent";
                Self { ad: ad.edit().set("Error", error).build(), should_wait: false }
            }
        }
    }
}

fn ready_ad(statuses: &[DaemonStatus], query: &Ad) -> Ad {
    let wants_addresses = query.boolean("WantAddrs") == Some(true);
    let mut ad = Ad::builder();
    for DaemonStatus { name, state, process, ready_state, locator } in statuses {
        ad.set(name, state.name());
        ad.set(&format!("{name}_PID"), process.map_or(0, |process| i64::from(process.pid)));
        if let Some(ready_state) = ready_state {
            ad.set(&format!("{name}_State"), ready_state.as_str());
        }
        if wants_addresses
            && process.is_some()
            && let Some(address) = locator.address()
        {
            ad.set(&format!("{name}_Addr"), address.to_string());
        }
    }
    let count = |state| statuses.iter().filter(|status| status.state == state).count() as i64;
    let all = statuses.len() as i64;
    ad.set("NumDaemons", all)
        .set("NumAlive", count(DaemonState::Alive))
        .set("NumStartup", count(DaemonState::Startup))
        .set("NumHold", count(DaemonState::Hold))
        .set("NumDead", count(DaemonState::Dead))
        // A child that misses its deadline is killed at once, so none is ever seen to hang.
        .set("NumHung", 0)
        .set("IsReady", count(DaemonState::Alive) + count(DaemonState::Hold) == all)
        .build()
}

impl DaemonStatus {
    /// The status of a daemon that has no process.
    pub(crate) fn not_running(name: &str, state: DaemonState) -> Self {
        Self { name: name.into(), state, process: None, ready_state: None, locator: DaemonLocator::default() }
    }
}

impl DaemonState {
    /// HTCondor's word for it.
    fn name(self) -> &'static str {
        match self {
            Self::Startup => "Startup",
            Self::Alive => "Alive",
            Self::Shutdown(StopMode::Peaceful) => "Shutdown,Peaceful",
            Self::Shutdown(StopMode::Graceful) => "Shutdown,Graceful",
            Self::Shutdown(StopMode::Fast) => "Shutdown,Fast",
            Self::Shutdown(StopMode::Kill) => "Shutdown,Hard",
            Self::Hold => "Hold",
            Self::Dead => "Dead",
        }
    }
}

impl DaemonLocator {
    /// It may wait for the disk.
    pub(crate) fn address(&self) -> Option<Address> {
        self.address_file.as_deref().and_then(read_address_file).or_else(|| self.assigned.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(query: &[&str], startd: DaemonState) -> ReadyReply {
        let statuses =
            [DaemonStatus::not_running("MASTER", DaemonState::Alive), DaemonStatus::not_running("STARTD", startd)];
        ReadyReply::to(&Ad::from_lines(query, &[]).unwrap().0, &statuses)
    }

    #[test]
    fn a_query_waits_until_every_daemon_that_is_not_on_hold_is_alive() {
        for (startd, should_wait) in [
            (DaemonState::Startup, true),
            (DaemonState::Dead, true),
            (DaemonState::Shutdown(StopMode::Graceful), true),
            (DaemonState::Alive, false),
            (DaemonState::Hold, false),
        ] {
            assert_eq!(reply(&[], startd).should_wait, should_wait, "{startd:?}");
        }
    }

    #[test]
    fn requirements_replace_is_ready_and_those_that_are_no_condition_are_answered_at_once() {
        let query = ["ReadyRequirements = STARTD == \"Dead\""];
        assert!(reply(&query, DaemonState::Alive).should_wait);
        assert!(!reply(&query, DaemonState::Dead).should_wait);

        let undefined = reply(&["ReadyRequirements = NoSuchDaemon == \"Alive\""], DaemonState::Startup);
        assert!(!undefined.should_wait && undefined.ad.string("Error").is_some());
    }
}
