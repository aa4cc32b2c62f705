//! Keeping the collectors up to date.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_wire::Command;
use tokio::time::{sleep, sleep_until, timeout};

use crate::Startd;

/// Between two rounds of updates.
const REST: Duration = Duration::from_millis(200);
/// How long a change that no match depends on may wait.
const LEISURE: Duration = Duration::from_secs(2);
const REGISTERING: Duration = Duration::from_secs(5);
const FIRST_REJOIN: Duration = Duration::from_secs(2);

impl Startd {
    pub(crate) async fn keep_advertising(self: Arc<Self>) {
        let mut moves = self.daemon.moves();
        let mut refresh = Instant::now();
        let mut rejoin = FIRST_REJOIN;
        let mut hung_up = Instant::now();
        if self.settings().has_broker {
            // A match at an address without its broker would only fail.
            let _ = timeout(REGISTERING, async { moves.wait_for(|address| address.is_hidden()).await.is_ok() }).await;
            self.describe_host();
            self.with(|machine| machine.renew_offers());
        }
        loop {
            let interval = self.settings().update_interval;
            let is_whole = Instant::now() >= refresh;
            refresh = if is_whole { Instant::now() + interval } else { refresh.min(Instant::now() + interval) };
            self.advertise(is_whole);
            sleep(REST).await;
            tokio::select! {
                () = self.urgent.notified() => {}
                () = sleep_until(refresh.min(Instant::now() + LEISURE)) => {}
                Ok(()) = moves.changed() => {
                    self.describe_host();
                    self.with(|machine| machine.renew_offers());
                    refresh = Instant::now();
                }
                // It may have restarted, or be shedding load, which all its workers should not answer at once.
                () = self.daemon.collector_hung_up() => {
                    rejoin = if hung_up.elapsed() > 2 * interval { FIRST_REJOIN } else { (rejoin * 2).min(interval) };
                    hung_up = Instant::now();
                    refresh = refresh.min(hung_up + rejoin.mul_f64(0.25 + fastrand::f64() * 0.75));
                }
            }
        }
    }

    pub(crate) fn withdraw(&self) {
        let mut machine = self.machine.lock();
        let gone = std::mem::take(&mut machine.pending.gone);
        let slots = std::mem::take(&mut machine.slots);
        gone.iter().chain(slots.values().map(|slot| &slot.name)).for_each(|name| self.invalidate("Machine", name));
        self.invalidate("StartD", &machine.name);
    }

    fn advertise(self: &Arc<Self>, is_whole: bool) {
        self.with(|machine| {
            if is_whole {
                machine.touch_all();
            }
            if !machine.pending.changed.is_empty() {
                machine.describe_totals();
            }
            // It has no slots once it has withdrawn.
            if std::mem::take(&mut machine.pending.concerns_daemon) && !machine.slots.is_empty() {
                self.daemon.advertise(Command::UPDATE_STARTD_AD, machine.daemon_ad());
            }
            machine.pending.is_urgent = false;
            std::mem::take(&mut machine.pending.gone).iter().for_each(|name| self.invalidate("Machine", name));
            // A partitionable slot goes after those carved from it, so that a negotiator never misses what they use.
            for id in std::mem::take(&mut machine.pending.changed).into_iter().rev() {
                machine
                    .whole_ad(id)
                    .into_iter()
                    .for_each(|(ad, secrets)| self.daemon.advertise_with(Command::UPDATE_STARTD_AD, ad, secrets));
            }
        });
    }

    fn invalidate(&self, kind: &str, name: &str) {
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", kind).set("Name", name).set("Requirements", false);
        self.daemon.advertise(
            Command::INVALIDATE_STARTD_ADS,
            query.set("MyAddress", self.daemon.address().to_string()).build(),
        );
    }
}
