//! The way to a distant site: a cap on the transfers that share it, and a measure of its rate.

use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;
use tokio::time::sleep_until;

/// A transfer is timed from here on. Before, it mostly waits for round trips or fills buffers.
const WARM_UP: u64 = 1 << 20;
/// Older transfers count half once this many seconds of them have been timed.
const MEMORY: f64 = 600.0;

/// Both directions count as one.
#[derive(Default)]
pub struct RateLimitedLink(Mutex<State>);

#[derive(Default)]
struct State {
    /// In bytes a second.
    cap: Option<u64>,
    /// When all that has passed is paid for.
    paid: Option<Instant>,
    /// The transfers that are being timed, and when the sums were last brought up to date.
    timed: usize,
    noted: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

/// One transfer on a link.
pub(crate) struct Crossing<'a> {
    link: &'a RateLimitedLink,
    moved: u64,
}

impl RateLimitedLink {
    /// In bytes a second.
    pub fn set_cap(&self, cap: Option<u64>) {
        self.0.lock().cap = cap.filter(|cap| *cap > 0);
    }

    /// The bytes a second of all its transfers together, once there has been a large one.
    pub fn rate(&self) -> Option<f64> {
        let state = self.0.lock();
        (state.bytes >= WARM_UP as f64 && state.seconds > 0.0).then(|| state.bytes / state.seconds)
    }

    pub(crate) fn cross(&self) -> Crossing<'_> {
        Crossing { link: self, moved: 0 }
    }
}

impl Crossing<'_> {
    /// Waits until the cap has allowed these bytes.
    pub(crate) async fn pass(&mut self, bytes: usize) {
        let paid = {
            let mut state = self.link.0.lock();
            let now = Instant::now();
            let was_timed = self.moved >= WARM_UP;
            self.moved += bytes as u64;
            state.note(if was_timed { bytes } else { 0 }, now);
            state.timed += usize::from(!was_timed && self.moved >= WARM_UP);
            let price = state.cap.map(|cap| Duration::from_secs_f64(bytes as f64 / cap as f64));
            // A timer that fires late is made up for.
            let start = state.paid.filter(|paid| *paid + Duration::from_millis(50) > now).unwrap_or(now);
            state.paid = price.map(|price| start + price);
            state.paid
        };
        if let Some(paid) = paid {
            sleep_until(paid).await;
        }
    }
}

impl Drop for Crossing<'_> {
    fn drop(&mut self) {
        let mut state = self.link.0.lock();
        state.note(0, Instant::now());
        state.timed -= usize::from(self.moved >= WARM_UP);
    }
}

impl State {
    fn note(&mut self, bytes: usize, now: Instant) {
        let before = self.noted.replace(now).filter(|_| self.timed > 0);
        self.seconds += before.map_or(0.0, |before| (now - before).as_secs_f64());
        self.bytes += bytes as f64;
        if self.seconds > MEMORY {
            (self.bytes, self.seconds) = (self.bytes / 2.0, self.seconds / 2.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn send(link: &RateLimitedLink, chunks: usize) {
        let mut crossing = link.cross();
        for _ in 0..chunks {
            crossing.pass(1 << 16).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn transfers_share_the_cap_and_only_large_ones_measure_the_rate() {
        let link = RateLimitedLink::default();
        let start = Instant::now();
        link.set_cap(Some(1 << 20));
        send(&link, 16).await;
        assert_eq!((start.elapsed().as_secs(), link.rate()), (1, None));
        tokio::time::sleep(Duration::from_secs(100)).await;
        tokio::join!(send(&link, 160), send(&link, 160));
        assert_eq!(start.elapsed().as_secs(), 121);
        assert!((0.97..1.03).contains(&(link.rate().unwrap() / f64::from(1 << 20))));
    }
}
