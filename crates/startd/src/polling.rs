//! What happens because time passes: the policy is evaluated, leases are renewed, and the startd's life may end.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{AdminRequest, Daemon};
use eyrie_exec::Launcher;
use eyrie_host::{Instant, now, spawn_blocking};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::info;

use crate::host_monitor::HostMonitor;
use crate::lifetime::ExitPolicy;
use crate::machine::Machine;
use crate::schedd_calls::{AliveReply, ScheddCall};
use crate::shared_machine::SharedMachine;

/// How often deadlines are checked. The whole policy is evaluated only every `POLLING_INTERVAL`.
const TICK: Duration = Duration::from_secs(1);
/// The longest pause, in seconds, before a schedd that has not answered an `ALIVE` is asked again.
const MAX_ALIVE_RETRY: i64 = 30;

pub(crate) struct Poller {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) machine: Arc<SharedMachine>,
    pub(crate) host: Arc<HostMonitor>,
    pub(crate) launcher: Launcher,
    /// Leads to the master.
    pub(crate) control: mpsc::Sender<AdminRequest>,
}

impl Poller {
    pub(crate) async fn run(self) {
        let kill_strays = || {
            let launcher = self.launcher.clone();
            spawn_blocking(move || launcher.kill_strays())
        };
        let mut stray_sweep = kill_strays();
        let mut exit_policy = ExitPolicy::new(&self.daemon);
        let mut polled_at = Instant::now();
        let mut rejoined_at = Instant::now();
        let mut had_broker_at = Instant::now();
        loop {
            sleep(TICK).await;
            let settings = self.machine.settings();
            if polled_at.elapsed() >= settings.polling_interval {
                polled_at = Instant::now();
                self.host.refresh();
                if stray_sweep.is_finished() {
                    stray_sweep = kill_strays();
                }
                self.machine.update(Machine::evaluate_all);
            } else {
                self.machine.update(Machine::evaluate_evictions);
            }
            self.renew_leases(settings.max_alives_missed);

            if !settings.has_broker || self.daemon.address().is_behind_ccb() {
                had_broker_at = Instant::now();
            }
            let cut_off_for = self.daemon.updates_failing_for().max(had_broker_at.elapsed()).min(rejoined_at.elapsed());
            // The schedds of its claims know the startd by its present broker, so it moves only when it has none.
            if let Some(limit) = settings.rejoin_after
                && cut_off_for > limit
                && self.machine.lock().has_no_claims()
            {
                info!("no collector or no broker has been reached for {} s, so others are tried", limit.as_secs());
                rejoined_at = Instant::now();
                self.ask_master(AdminRequest::Reconfigure).await;
            }

            if let Some(request) = self.machine.update(|machine| exit_policy.apply(machine)) {
                self.ask_master(request).await;
            }
        }
    }

    async fn ask_master(&self, request: AdminRequest) {
        // The master stops listening only when it is stopping the startd.
        let _ = self.control.send(request).await;
    }

    /// Sends `ALIVE` for the claims that have no job. A running job's own calls show that its schedd is there.
    fn renew_leases(&self, max_alives_missed: i64) {
        let now = now();
        for claim in self.machine.lock().slots.values_mut().filter_map(|slot| slot.claim.as_mut()) {
            let interval = claim.lease_duration(max_alives_missed) / 3;
            let is_due = now - claim.renewed_at >= interval && now - claim.asked_at >= interval.min(MAX_ALIVE_RETRY);
            if claim.activation.is_some() || !is_due {
                continue;
            }
            claim.asked_at = now;
            let call = ScheddCall::about(claim, &self.daemon);
            let machine = self.machine.clone();
            self.daemon.spawn(async move {
                match call.alive().await {
                    Some(AliveReply::HasClaim) => machine.update(|machine| machine.renew_lease(&call.claim_id, now)),
                    Some(AliveReply::HasNoClaim) => machine.update(|machine| machine.release_claim(&call.claim_id)),
                    None => {}
                }
            });
        }
    }
}
