//! Keeping the collectors up to date: `UPDATE_STARTD_AD` and `INVALIDATE_STARTD_ADS`.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_wire::Command;
use tokio::time::{sleep, sleep_until, timeout};

use crate::host_monitor::HostMonitor;
use crate::machine::Machine;
use crate::shared_machine::SharedMachine;

/// The shortest pause between two rounds of updates.
const MIN_UPDATE_PAUSE: Duration = Duration::from_millis(200);
/// How long a change that no match depends on may wait to be sent.
const MAX_UPDATE_DELAY: Duration = Duration::from_secs(2);
/// How long the first update waits for the startd to be registered at its CCB broker.
const CCB_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest pause before all ads are sent again to a collector that has hung up for the first time.
const FIRST_RESEND_DELAY: Duration = Duration::from_secs(2);

/// Sends the ads that have changed, and all of them every `UPDATE_INTERVAL`.
pub(crate) async fn run(daemon: Arc<Daemon>, machine: Arc<SharedMachine>, host: Arc<HostMonitor>) {
    let adopt_new_address = || {
        host.refresh();
        machine.update(Machine::renew_all_claim_ids);
    };
    let mut address = daemon.address_changes();
    let mut full_update_at = Instant::now();
    let mut resend_delay = FIRST_RESEND_DELAY;
    let mut hung_up_at = Instant::now();
    if machine.settings().has_broker {
        // A match at an address without its broker would only fail. After the timeout that address is the best there is.
        let registered = async { address.wait_for(|address| address.is_behind_ccb()).await.is_ok() };
        let _ = timeout(CCB_REGISTRATION_TIMEOUT, registered).await;
        adopt_new_address();
    }
    loop {
        let interval = machine.settings().update_interval;
        let is_full_update = Instant::now() >= full_update_at;
        if is_full_update || full_update_at > Instant::now() + interval {
            full_update_at = Instant::now() + interval;
        }
        machine.update(|machine| {
            if is_full_update {
                machine.mark_all_changed();
            }
            send_pending_updates(&daemon, machine);
        });
        sleep(MIN_UPDATE_PAUSE).await;
        tokio::select! {
            () = machine.urgent_change() => {}
            () = sleep_until(full_update_at.min(Instant::now() + MAX_UPDATE_DELAY)) => {}
            Ok(()) = address.changed() => {
                adopt_new_address();
                full_update_at = Instant::now();
            }
            // The collector may have restarted or be shedding load, so its workers should not all answer at once.
            () = daemon.collector_hung_up() => {
                let is_first = hung_up_at.elapsed() > 2 * interval;
                resend_delay = if is_first { FIRST_RESEND_DELAY } else { (resend_delay * 2).min(interval) };
                hung_up_at = Instant::now();
                full_update_at = full_update_at.min(hung_up_at + resend_delay.mul_f64(0.25 + fastrand::f64() * 0.75));
            }
        }
    }
}

/// Removes all slots from the machine and from the collectors.
pub(crate) fn withdraw(daemon: &Daemon, machine: &SharedMachine) {
    let mut machine = machine.lock();
    let removed = take(&mut machine.pending.removed_slots);
    let slots = take(&mut machine.slots);
    for name in removed.iter().chain(slots.values().map(|slot| &slot.name)) {
        invalidate(daemon, "Machine", name);
    }
    invalidate(daemon, "StartD", &machine.name);
}

fn send_pending_updates(daemon: &Daemon, machine: &mut Machine) {
    if !machine.pending.changed_slots.is_empty() {
        machine.describe_totals();
    }
    let has_withdrawn = machine.slots.is_empty();
    if take(&mut machine.pending.has_daemon_ad_changed) && !has_withdrawn {
        daemon.advertise(Command::UPDATE_STARTD_AD, machine.daemon_ad());
    }
    machine.pending.is_urgent = false;
    for name in take(&mut machine.pending.removed_slots) {
        invalidate(daemon, "Machine", &name);
    }
    // A partitionable slot goes after its dynamic slots, so that a negotiator never misses what they use.
    for id in take(&mut machine.pending.changed_slots).into_iter().rev() {
        if let Some((ad, claim_ids)) = machine.ad_for_collector(id) {
            daemon.advertise_with(Command::UPDATE_STARTD_AD, ad, claim_ids);
        }
    }
}

fn invalidate(daemon: &Daemon, ad_type: &str, name: &str) {
    let mut query = Ad::builder();
    query.set("MyType", "Query").set("TargetType", ad_type).set("Name", name).set("Requirements", false);
    query.set("MyAddress", daemon.address().to_string());
    daemon.advertise(Command::INVALIDATE_STARTD_ADS, query.build());
}
