//! What the machine counts of its claims and jobs, under HTCondor's names.

use std::collections::VecDeque;

use eyrie_classad::AdBuilder;

/// `Recent…` attributes cover 20 minutes, which move on in five steps.
const STEP_SECONDS: i64 = 240;
const RECENT_STEPS: i64 = 5;

#[derive(Default)]
pub(super) struct MachineStatistics {
    pub(super) claim_requests: EventSeries,
    pub(super) activation_requests: EventSeries,
    pub(super) job_starts: EventSeries,
    pub(super) preemptions: EventSeries,
    pub(super) rank_preemptions: EventSeries,
    pub(super) priority_preemptions: EventSeries,
    /// The time from each job's activation to its end.
    pub(super) busy_times: EventSeries,
    /// The time for which each job's program ran.
    pub(super) job_durations: EventSeries,
}

/// Events of one kind, counted since the startd started and for the last 20 minutes.
#[derive(Default)]
pub(super) struct EventSeries {
    lifetime: DurationSummary,
    /// The recent events by the number of their step, the oldest first.
    steps: VecDeque<(i64, DurationSummary)>,
}

#[derive(Clone, Copy, Default)]
struct DurationSummary {
    count: i64,
    sum: f64,
    min: f64,
    max: f64,
}

impl MachineStatistics {
    pub(super) fn describe(&self, now: i64, ad: &mut AdBuilder) {
        for (name, series) in [
            ("ClaimRequests", &self.claim_requests),
            ("ActivationRequests", &self.activation_requests),
            ("JobStarts", &self.job_starts),
            ("JobPreemptions", &self.preemptions),
            ("JobRankPreemptions", &self.rank_preemptions),
            ("JobUserPrioPreemptions", &self.priority_preemptions),
        ] {
            ad.set(name, series.lifetime.count).set(&format!("Recent{name}"), series.recent(now).count);
        }
        for (name, series) in [("JobBusyTime", &self.busy_times), ("JobDuration", &self.job_durations)] {
            if series.lifetime.count > 0 {
                series.lifetime.describe(name, ad);
                series.recent(now).describe(&format!("Recent{name}"), ad);
            }
        }
    }
}

impl EventSeries {
    pub(super) fn total(&self) -> i64 {
        self.lifetime.count
    }

    pub(super) fn count(&mut self, now: i64) {
        self.record(0.0, now);
    }

    pub(super) fn record(&mut self, seconds: f64, now: i64) {
        let event = DurationSummary { count: 1, sum: seconds, min: seconds, max: seconds };
        let step = now / STEP_SECONDS;
        self.lifetime = self.lifetime.plus(event);
        match self.steps.back_mut() {
            Some((last, summary)) if *last == step => *summary = summary.plus(event),
            _ => self.steps.push_back((step, event)),
        }
        if self.steps.len() > RECENT_STEPS as usize {
            self.steps.pop_front();
        }
    }

    fn recent(&self, now: i64) -> DurationSummary {
        let recent = self.steps.iter().filter(|(step, _)| now / STEP_SECONDS - step < RECENT_STEPS);
        recent.fold(DurationSummary::default(), |sum, (_, summary)| sum.plus(*summary))
    }
}

impl DurationSummary {
    fn plus(self, other: Self) -> Self {
        if self.count == 0 {
            return other;
        }
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        }
    }

    fn describe(&self, name: &str, ad: &mut AdBuilder) {
        ad.set(&format!("{name}Count"), self.count).set(&format!("{name}Avg"), self.sum / self.count.max(1) as f64);
        ad.set(&format!("{name}Min"), self.min).set(&format!("{name}Max"), self.max);
    }
}

#[cfg(test)]
mod tests {
    use eyrie_classad::Ad;

    use super::*;

    #[test]
    fn recent_figures_forget_what_is_twenty_minutes_old() {
        let mut statistics = MachineStatistics::default();
        for (seconds, now) in [(10.0, 0), (2.0, 1000), (4.0, 1300)] {
            statistics.job_durations.record(seconds, now);
        }
        let mut ad = Ad::builder();
        statistics.describe(1300, &mut ad);
        let ad = ad.build();
        let names = ["JobDurationCount", "JobDurationMax", "RecentJobDurationCount", "RecentJobDurationAvg"];
        assert_eq!(names.map(|name| ad.real(name)), [3.0, 10.0, 2.0, 3.0].map(Some));
    }
}
