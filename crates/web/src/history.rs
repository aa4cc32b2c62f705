//! The last day of summaries, in memory: the older, the fewer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::summary::{PoolSummary, SlotsByState, SummaryJobCounts};

/// How many seconds each tier spans, and how many at least lie between its samples.
const TIERS: [(i64, i64); 3] = [(900, 2), (3 * 3600, 30), (24 * 3600, 240)];
const MAX_SITES: usize = 20;

#[derive(Default)]
pub(crate) struct SummaryHistory([VecDeque<Arc<HistorySample>>; TIERS.len()]);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HistoryParams {
    /// In seconds.
    span: Option<u32>,
    after: Option<i64>,
}

#[derive(Serialize)]
pub(crate) struct HistoryPage {
    step: i64,
    samples: Vec<Arc<HistorySample>>,
}

/// Counters are totals since the start, so that a sample can be left out.
#[derive(Serialize)]
struct HistorySample {
    time: i64,
    slots: u64,
    states: SlotsByState,
    sites: BTreeMap<String, u64>,
    joins: u64,
    departures: u64,
    jobs: SummaryJobCounts,
    cycle_seconds: Option<f64>,
    cpu_seconds: BTreeMap<String, f64>,
    updates: i64,
    refusals: u64,
}

impl SummaryHistory {
    pub(crate) fn add(&mut self, summary: &PoolSummary) {
        let sample = Arc::new(HistorySample {
            time: summary.time,
            slots: summary.slots,
            states: summary.states.clone(),
            sites: summary.sites.iter().take(MAX_SITES).map(|site| (site.site.clone(), site.slots)).collect(),
            joins: summary.joins,
            departures: summary.departures,
            jobs: summary.jobs,
            cycle_seconds: summary.cycle.map(|cycle| cycle.seconds),
            cpu_seconds: summary.cpu_seconds.clone(),
            updates: summary.updates,
            refusals: summary.incidents.iter().filter(|(cause, _)| cause.is_refusal()).map(|(_, count)| count).sum(),
        });
        for (tier, (span, step)) in self.0.iter_mut().zip(TIERS) {
            // The clock may have been set back.
            tier.retain(|old| (sample.time - span..=sample.time).contains(&old.time));
            if tier.back().is_none_or(|last| last.time + step <= sample.time) {
                tier.push_back(sample.clone());
            }
        }
    }

    /// Gives samples from the finest tier that covers the span.
    pub(crate) fn select(&self, params: HistoryParams) -> HistoryPage {
        let span = params.span.map_or(TIERS[0].0, i64::from);
        let tier = TIERS.iter().position(|(covered, _)| span <= *covered).unwrap_or(TIERS.len() - 1);
        let start = self.0[0].back().map_or(0, |latest| latest.time - span);
        let wanted = self.0[tier].iter().filter(|sample| sample.time >= start && Some(sample.time) > params.after);
        HistoryPage { step: TIERS[tier].1, samples: wanted.cloned().collect() }
    }
}

#[test]
fn a_longer_span_has_coarser_samples_and_nothing_grows_past_a_day() {
    let mut history = SummaryHistory::default();
    for time in (0..200_000).step_by(10) {
        history.add(&PoolSummary { time, ..PoolSummary::default() });
    }
    let count =
        |history: &SummaryHistory, span, after| history.select(HistoryParams { span: Some(span), after }).samples.len();
    assert_eq!([60, 900, 3600, 999_999].map(|span| count(&history, span, None)), [7, 91, 120, 360]);
    assert_eq!(count(&history, 900, Some(199_970)), 2);
    history.add(&PoolSummary { time: 5, ..PoolSummary::default() });
    assert_eq!(count(&history, 999_999, None), 1);
}
