//! Steady streams of requests, beside whatever else a scenario does.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

/// Beyond this many that have had no answer, a stream waits.
const MAX_AT_ONCE: usize = 32;

/// Requests start on time whether or not earlier ones have ended, so a stall counts for each that it holds up.
pub(super) struct LatencyProbe {
    outcomes: Arc<Mutex<Vec<anyhow::Result<Duration>>>>,
    is_open: tokio::sync::watch::Sender<bool>,
    task: JoinSet<()>,
}

#[derive(Default, Serialize)]
pub(super) struct Latencies {
    pub(super) answered: usize,
    pub(super) failed: usize,
    pub(super) median_ms: Option<f64>,
    pub(super) p99_ms: Option<f64>,
    pub(super) worst_ms: Option<f64>,
    pub(super) first_failure: Option<String>,
}

impl LatencyProbe {
    /// A request gives how long it took, or `None` if it does not count.
    pub(super) fn start<F>(period: Duration, mut request: impl FnMut() -> F + Send + 'static) -> Self
    where
        F: Future<Output = Option<anyhow::Result<Duration>>> + Send + 'static,
    {
        let outcomes = Arc::<Mutex<Vec<_>>>::default();
        let (is_open, mut closing) = tokio::sync::watch::channel(true);
        let mut task = JoinSet::new();
        let noted = outcomes.clone();
        task.spawn(async move {
            let mut ticks = tokio::time::interval(period);
            let mut requests = JoinSet::new();
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            loop {
                tokio::select! {
                    biased;
                    Some(outcome) = requests.join_next() => noted.lock().extend(outcome.ok().flatten()),
                    _ = ticks.tick(), if requests.len() < MAX_AT_ONCE => drop(requests.spawn(request())),
                    _ = closing.changed() => break,
                }
            }
            let last = requests.join_all().await;
            noted.lock().extend(last.into_iter().flatten());
        });
        Self { outcomes, is_open, task }
    }

    /// Waits for the requests that are under way.
    pub(super) async fn finish(mut self) -> Latencies {
        self.is_open.send_replace(false);
        self.task.join_next().await;
        Latencies::of(&self.outcomes.lock())
    }
}

impl Latencies {
    pub(super) fn of(outcomes: &[anyhow::Result<Duration>]) -> Self {
        let mut times: Vec<_> = outcomes.iter().flatten().collect();
        times.sort();
        let rank = |percent: usize| {
            Some(times.get((times.len() * percent).div_ceil(100).checked_sub(1)?)?.as_secs_f64() * 1e3)
        };
        Self {
            answered: times.len(),
            failed: outcomes.len() - times.len(),
            median_ms: rank(50),
            p99_ms: rank(99),
            worst_ms: rank(100),
            first_failure: outcomes.iter().find_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?))),
        }
    }

    /// What is wrong, if any request failed or none was made.
    pub(super) fn fault(&self) -> Option<String> {
        let failure =
            self.first_failure.as_ref().map(|first| format!("{} failed, the first with: {first}", self.failed));
        failure.or_else(|| (self.answered == 0).then(|| "none was made".into()))
    }
}

#[test]
fn percentiles_are_by_nearest_rank_and_failures_are_counted_apart() {
    let times = (1..=200).rev().map(|ms| Ok(Duration::from_millis(ms)));
    let all = Latencies::of(&Vec::from_iter(times.chain([Err(anyhow::anyhow!("refused"))])));
    assert_eq!([all.median_ms, all.p99_ms, all.worst_ms].map(|ms| ms.unwrap().round()), [100.0, 198.0, 200.0]);
    assert_eq!(all.fault().unwrap(), "1 failed, the first with: refused");
    assert_eq!(Latencies::of(&[]).fault().unwrap(), "none was made");
}
