//! The `CCB*` statistics in the collector's ad.

use std::collections::VecDeque;
use std::time::Duration;

use eyrie_classad::AdBuilder;
use eyrie_host::Instant;
use parking_lot::Mutex;

/// The recent window moves in this many steps.
const STEPS: u32 = 5;

#[derive(Clone, Copy)]
pub(crate) enum BrokerCounter {
    Reconnects,
    Requests,
    NotFound,
    Succeeded,
    Failed,
    RelayRequests,
    Relays,
    RelaysFailed,
    RelayBytes,
}

/// The attribute of each [`BrokerCounter`], in that order.
const COUNTS: [&str; 9] = [
    "CCBReconnects",
    "CCBRequests",
    "CCBRequestsNotFound",
    "CCBRequestsSucceeded",
    "CCBRequestsFailed",
    "CCBStreamingRequests",
    "CCBStreamingSessions",
    "CCBStreamingFailed",
    "CCBStreamingBytes",
];

#[derive(Clone, Copy)]
pub(crate) enum BrokerGauge {
    Targets,
    Handshakes,
    Relays,
    Ids,
}

/// The attribute of each [`BrokerGauge`], in that order.
const GAUGES: [&str; 4] =
    ["CCBEndpointsConnected", "CCBStreamingHandshakesActive", "CCBStreamingActive", "CCBEndpointsRegistered"];

pub(crate) struct BrokerStats(Mutex<BrokerFigures>);

#[derive(Default)]
struct BrokerFigures {
    window: Duration,
    total: [usize; COUNTS.len()],
    recent: VecDeque<(Instant, [usize; COUNTS.len()])>,
    levels: [usize; GAUGES.len()],
    peaks: [usize; GAUGES.len()],
}

impl BrokerStats {
    pub(crate) fn new(window: Duration) -> Self {
        Self(Mutex::new(BrokerFigures { window, ..BrokerFigures::default() }))
    }

    pub(crate) fn set_window(&self, window: Duration) {
        self.0.lock().window = window;
    }

    pub(crate) fn add(&self, count: BrokerCounter, amount: usize) {
        self.0.lock().add(count, amount);
    }

    pub(crate) fn rise(&self, gauge: BrokerGauge) {
        self.0.lock().shift(gauge, 1);
    }

    pub(crate) fn fall(&self, gauge: BrokerGauge) {
        self.0.lock().shift(gauge, -1);
    }

    /// Counts one more handshake, and returns the handshakes and the relays of that same moment.
    pub(crate) fn rise_for_handshake(&self) -> (usize, usize) {
        let mut figures = self.0.lock();
        figures.shift(BrokerGauge::Handshakes, 1);
        (figures.levels[BrokerGauge::Handshakes as usize], figures.levels[BrokerGauge::Relays as usize])
    }

    /// Turns a handshake into a relay in one step, so that their sum is always right.
    pub(crate) fn begin_relay(&self) {
        let mut figures = self.0.lock();
        figures.shift(BrokerGauge::Handshakes, -1);
        figures.shift(BrokerGauge::Relays, 1);
        figures.add(BrokerCounter::Relays, 1);
    }

    pub(crate) fn write(&self, ad: &mut AdBuilder, ids: usize) {
        let mut figures = self.0.lock();
        figures.age();
        figures.set(BrokerGauge::Ids, ids);
        for (at, name) in COUNTS.into_iter().enumerate() {
            let recent: usize = figures.recent.iter().map(|(_, counts)| counts[at]).sum();
            ad.set(name, figures.total[at] as i64).set(&format!("Recent{name}"), recent as i64);
        }
        for (at, name) in GAUGES.into_iter().enumerate() {
            ad.set(name, figures.levels[at] as i64).set(&format!("{name}Peak"), figures.peaks[at] as i64);
        }
    }
}

impl BrokerFigures {
    fn add(&mut self, count: BrokerCounter, amount: usize) {
        self.age();
        if self.recent.back().is_none_or(|(start, _)| start.elapsed() >= self.window / STEPS) {
            self.recent.push_back((Instant::now(), Default::default()));
        }
        if let Some((_, latest)) = self.recent.back_mut() {
            latest[count as usize] += amount;
        }
        self.total[count as usize] += amount;
    }

    fn age(&mut self) {
        while self.recent.pop_front_if(|(start, _)| start.elapsed() >= self.window).is_some() {}
    }

    fn shift(&mut self, gauge: BrokerGauge, by: isize) {
        self.set(gauge, self.levels[gauge as usize].saturating_add_signed(by));
    }

    fn set(&mut self, gauge: BrokerGauge, level: usize) {
        let at = gauge as usize;
        self.levels[at] = level;
        self.peaks[at] = self.peaks[at].max(level);
    }
}
