//! The network link to a distant site: a cap on the rate of the transfers that share it, and a measure of that rate.

use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;
use tokio::time::sleep_until;

/// A transfer is timed once it has moved this much. Before that, it mostly waits for round trips or fills buffers.
const UNTIMED_BYTES: u64 = 1 << 20;
/// Older transfers count half once this many seconds of them have been timed.
const RATE_HALF_LIFE_SECONDS: f64 = 600.0;

/// Uploads and downloads share the one cap.
#[derive(Default)]
pub struct RateLimitedLink(Mutex<LinkState>);

#[derive(Default)]
struct LinkState {
    /// In bytes a second.
    cap: Option<u64>,
    /// When the bytes that have been sent so far would have passed, at the capped rate.
    busy_until: Option<Instant>,
    /// The transfers that are being timed, and when the sums were last brought up to date.
    timed_transfers: usize,
    updated: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

/// One transfer on a link.
pub(crate) struct LinkUse<'a> {
    link: &'a RateLimitedLink,
    moved: u64,
}

impl RateLimitedLink {
    /// Caps the link, in bytes a second.
    pub fn set_cap(&self, cap: Option<u64>) {
        self.0.lock().cap = cap.filter(|cap| *cap > 0);
    }

    /// The bytes a second of all its transfers together, once there has been a large one.
    pub fn rate(&self) -> Option<f64> {
        let state = self.0.lock();
        (state.bytes >= UNTIMED_BYTES as f64 && state.seconds > 0.0).then(|| state.bytes / state.seconds)
    }

    pub(crate) fn start_transfer(&self) -> LinkUse<'_> {
        LinkUse { link: self, moved: 0 }
    }
}

impl LinkUse<'_> {
    /// Waits until the cap has allowed these bytes.
    pub(crate) async fn throttle(&mut self, bytes: usize) {
        let busy_until = {
            let mut state = self.link.0.lock();
            let now = Instant::now();
            let was_timed = self.moved >= UNTIMED_BYTES;
            self.moved += bytes as u64;
            state.count(if was_timed { bytes } else { 0 }, now);
            state.timed_transfers += usize::from(!was_timed && self.moved >= UNTIMED_BYTES);
            let duration = state.cap.map(|cap| Duration::from_secs_f64(bytes as f64 / cap as f64));
            // A timer that fires late is made up for.
            let start =
                state.busy_until.filter(|busy_until| *busy_until + Duration::from_millis(50) > now).unwrap_or(now);
            state.busy_until = duration.map(|duration| start + duration);
            state.busy_until
        };
        if let Some(busy_until) = busy_until {
            sleep_until(busy_until).await;
        }
    }
}

impl Drop for LinkUse<'_> {
    fn drop(&mut self) {
        let mut state = self.link.0.lock();
        state.count(0, Instant::now());
        state.timed_transfers -= usize::from(self.moved >= UNTIMED_BYTES);
    }
}

impl LinkState {
    fn count(&mut self, bytes: usize, now: Instant) {
        let before = self.updated.replace(now).filter(|_| self.timed_transfers > 0);
        self.seconds += before.map_or(0.0, |before| (now - before).as_secs_f64());
        self.bytes += bytes as f64;
        if self.seconds > RATE_HALF_LIFE_SECONDS {
            self.bytes /= 2.0;
            self.seconds /= 2.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn send(link: &RateLimitedLink, chunks: usize) {
        let mut link_use = link.start_transfer();
        for _ in 0..chunks {
            link_use.throttle(1 << 16).await;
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
