//! Keeps a peer from filling the log: each kind of message has a rate, and each host a share of that.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Instant;

use tracing::callsite::Identifier;

const RATE_OF_KIND: LineRate = LineRate { burst: 500.0, per_second: 5.0 };
/// The share of one host, so that it cannot hide the same trouble at another.
const RATE_OF_HOST: LineRate = LineRate { burst: 20.0, per_second: 0.1 };
/// Beyond this many, the hosts' buckets are forgotten.
const MAX_BUCKETS: usize = 10_000;

/// A token bucket for each place in the code that logs, and one for each host that such a place has logged about.
#[derive(Default)]
pub(super) struct LogRateLimiter(HashMap<(Identifier, Option<IpAddr>), LineBucket>);

#[derive(Clone, Copy)]
struct LineRate {
    /// How many lines may come at once.
    burst: f64,
    /// How many may come each second after that.
    per_second: f64,
}

struct LineBucket {
    lines_left: f64,
    refilled: Instant,
    skipped: u64,
}

impl LogRateLimiter {
    /// Gives the number of such lines that were left out since the last one, or `None` if this one is left out too.
    pub(super) fn admit(&mut self, kind: Identifier, host: Option<IpAddr>, now: Instant) -> Option<u64> {
        if self.0.len() > MAX_BUCKETS {
            self.0.retain(|(_, host), _| host.is_none());
        }
        let mut take =
            |host, rate| self.0.entry((kind.clone(), host)).or_insert(LineBucket::full(rate, now)).take(rate, now);
        let skipped_for_host = if host.is_some() { take(host, RATE_OF_HOST)? } else { 0 };
        Some(skipped_for_host + take(None, RATE_OF_KIND)?)
    }
}

impl LineBucket {
    fn full(rate: LineRate, now: Instant) -> Self {
        Self { lines_left: rate.burst, refilled: now, skipped: 0 }
    }

    fn take(&mut self, rate: LineRate, now: Instant) -> Option<u64> {
        self.lines_left = rate.burst.min(self.lines_left + (now - self.refilled).as_secs_f64() * rate.per_second);
        self.refilled = now;
        if self.lines_left < 1.0 {
            self.skipped += 1;
            return None;
        }
        self.lines_left -= 1.0;
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_flood_is_cut_to_the_rate_and_counted() {
        let start = Instant::now();
        let mut bucket = LineBucket::full(RATE_OF_HOST, start);
        assert_eq!((0..1000).filter_map(|_| bucket.take(RATE_OF_HOST, start)).count(), 20);
        assert_eq!(bucket.take(RATE_OF_HOST, start + Duration::from_secs(11)), Some(980));
    }
}
