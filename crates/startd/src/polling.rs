//! What happens because time passes: the policy, leases, and the end of the startd's life.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eyrie_daemon::{AdminRequest, ClaimId};
use eyrie_host::{Instant, now, spawn_blocking};
use eyrie_wire::{Address, Command};
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::claim_id::ClaimIdText;
use crate::machine::AfterDrain;
use crate::order::ShutdownMode;
use crate::slot::SlotClaim;
use crate::{Startd, StartdSettings, host};

const TICK: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);

/// The times at which a startd with a lifetime takes no more jobs, asks them to leave, kills them, and is gone.
struct End {
    retire: i64,
    vacate: i64,
    kill: i64,
    die: i64,
}

impl End {
    fn of(settings: &StartdSettings, started: i64) -> Option<Self> {
        let lifetime = settings.lifetime?;
        let die = started + lifetime;
        let margin = settings.retirement.unwrap_or(lifetime / 5).min(lifetime);
        Some(Self { retire: die - margin, vacate: die - (margin / 2).min(60), kill: die - (margin / 4).min(10), die })
    }
}

impl Startd {
    pub(crate) async fn keep_up(self: Arc<Self>) {
        let mut polled = Instant::now();
        let mut rejoined = Instant::now();
        let kill_strays = || {
            let launcher = self.launcher.clone();
            spawn_blocking(move || launcher.0.kill_strays())
        };
        let mut sweep = kill_strays();
        let mut reachable = Instant::now();
        loop {
            sleep(TICK).await;
            let settings = self.settings();
            let is_poll = polled.elapsed() >= settings.polling_interval;
            if is_poll {
                polled = Instant::now();
                self.describe_host();
                if sweep.is_finished() {
                    sweep = kill_strays();
                }
            }
            self.with(|machine| machine.review_all(!is_poll));
            self.renew_leases(&settings);
            let patience = settings.rejoin.unwrap_or(Duration::MAX);
            if !settings.has_broker || self.daemon.address().is_hidden() {
                reachable = Instant::now();
            }
            let lost_for = self.daemon.unheard_for().max(reachable.elapsed()).min(rejoined.elapsed());
            // Claims know it by its present broker.
            if lost_for > patience && self.machine.lock().is_vacant() {
                info!("no collector or no broker has been reached for {} s, so others are tried", patience.as_secs());
                rejoined = Instant::now();
                let _ = self.control.send(AdminRequest::Reconfigure).await;
            }
            if let Some(control) = self.review_life(&settings) {
                let _ = self.control.send(control).await;
            }
        }
    }

    pub(crate) fn describe_host(self: &Arc<Self>) {
        let mut ad = self.daemon.describe();
        let started = self.daemon.start_time();
        let clock = eyrie_host::local_time();
        ad.set("ClockMin", i64::from(clock.hour()) * 60 + i64::from(clock.minute()));
        ad.set("ClockDay", i64::from(clock.weekday().to_sunday_zero_offset()));
        let settings = self.settings();
        let end = End::of(&settings, started);
        ad.set("TimeToLive", end.as_ref().map_or(i32::MAX.into(), |end| end.die - now()));
        end.map(|end| ad.set("GLIDEIN_ToRetire", end.retire).set("GLIDEIN_ToDie", end.die));
        ad.set("HasFileTransferPluginMethods", self.plugins.read().methods());
        ad.set("EyrieHasCgroups", self.cgroups.is_some());
        self.launcher.describe(&self.settings().jobs.program, &mut ad);
        let load = host::load();
        let input = (settings.keyboard.is_watched() && !eyrie_host::is_simulated())
            .then(|| self.console.lock().read(&settings.keyboard, now()));
        self.with(|machine| {
            machine.last_input = input.unwrap_or_default();
            machine.describe_host(ad, load);
        });
    }

    /// Gives what the supervisor is to do.
    fn review_life(self: &Arc<Self>, settings: &StartdSettings) -> Option<AdminRequest> {
        let (afterwards, idle) =
            self.with(|machine| (machine.review_drain(), machine.is_vacant().then_some(now() - machine.idle_since)));
        let retire = |pace, why: &str| {
            if !self.is_retiring.swap(true, Relaxed) {
                info!("the startd retires, since {why}");
            }
            if self.machine.lock().leaving.as_ref().is_none_or(|leaving| leaving.pace < pace) {
                self.leave(pace);
            }
        };
        match End::of(settings, self.daemon.start_time()) {
            Some(end) if now() >= end.kill => retire(ShutdownMode::Fast, "its lifetime is over"),
            Some(end) if now() >= end.vacate => retire(ShutdownMode::Quick, "its lifetime is nearly over"),
            Some(end) if now() >= end.retire => retire(ShutdownMode::Peaceful, "its lifetime is nearly over"),
            _ => {}
        }
        if let Some((idle, _)) = idle.zip(settings.idle_exit).filter(|(idle, most)| idle >= most) {
            retire(ShutdownMode::Graceful, &format!("it has had no claim for {idle} s"));
        }
        match afterwards {
            Some(AfterDrain::Exit) => retire(ShutdownMode::Graceful, "it is drained"),
            Some(AfterDrain::Restart) => _ = self.leave(ShutdownMode::Graceful),
            Some(AfterDrain::Reconfigure) => return Some(AdminRequest::Reconfigure),
            _ => {}
        }
        let machine = self.machine.lock();
        let exit = if self.is_retiring.load(Relaxed) {
            AdminRequest::Retire
        } else {
            AdminRequest::Exit(self.daemon.entry().into())
        };
        (machine.leaving.is_some() && machine.is_vacant()).then_some(exit)
    }

    /// Asks after claims that have no job. A running job's own calls show that its schedd is there.
    fn renew_leases(self: &Arc<Self>, settings: &StartdSettings) {
        let now = now();
        for claim in self.machine.lock().slots.values_mut().filter_map(|slot| slot.claim.as_mut()) {
            let pause = claim.lease(settings.alives_missed) / 3;
            if claim.run.is_none() && now - claim.renewed >= pause && now - claim.asked >= pause.min(30) {
                claim.asked = now;
                let startd = self.clone();
                let call = Call::about(claim);
                self.daemon.spawn(async move {
                    match call.make(&startd, Command::ALIVE).await {
                        Some(-1) => startd.with(|machine| machine.release(&call.claim_id)),
                        Some(_) => {
                            _ = startd.with(|machine| machine.with_claim(&call.claim_id, |claim| claim.renewed = now))
                        }
                        None => {}
                    }
                });
            }
        }
    }

    /// Tells a schedd that its claim has ended.
    pub(crate) fn send_release(self: &Arc<Self>, claim: SlotClaim) {
        let startd = self.clone();
        let call = Call::about(&claim);
        let mut release_tasks = self.release_tasks.lock();
        while release_tasks.try_join_next().is_some() {}
        release_tasks.spawn(async move { _ = call.make(&startd, Command::RELEASE_CLAIM).await });
    }
}

/// To a schedd, about one claim.
struct Call {
    schedd: Address,
    claim_id: ClaimIdText,
    session: Option<ClaimId>,
}

impl Call {
    fn about(claim: &SlotClaim) -> Self {
        let schedd = claim.application.schedd.clone();
        let claim_id = &claim.claim_id;
        Self { schedd, claim_id: claim_id.id.clone(), session: claim_id.session.clone() }
    }

    /// Gives the answer, if the command has one.
    async fn make(&self, startd: &Startd, command: Command) -> Option<i64> {
        let call = async {
            let mut stream = startd.daemon.dial(&self.schedd, command, self.session.as_ref()).await?;
            stream.send(stream.message().secret(self.claim_id.expose())).await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(if command == Command::ALIVE {
                stream.receive().await?.int()?
            } else {
                0
            })
        };
        timeout(PATIENCE, call).await.ok()?.inspect_err(|why| debug!("{command} did not reach the schedd: {why}")).ok()
    }
}
