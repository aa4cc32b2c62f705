//! What the machine counts of its claims and jobs, under HTCondor's names.

use std::collections::VecDeque;

use eyrie_classad::AdBuilder;

/// `Recent…` attributes cover 20 minutes, which move on in five steps.
const STEP_SECONDS: i64 = 240;
const RECENT_STEPS: i64 = 5;

#[derive(Default)]
pub(crate) struct Statistics {
    pub(super) claim_requests: Series,
    pub(super) activation_requests: Series,
    pub(super) job_starts: Series,
    pub(super) preemptions: Series,
    pub(super) rank_preemptions: Series,
    pub(super) priority_preemptions: Series,
    /// From a job's activation to its end.
    pub(super) busy_times: Series,
    /// Of its program alone.
    pub(super) job_durations: Series,
}

/// Events of one kind, since the start and of late.
#[derive(Default)]
pub(super) struct Series {
    ever: Summary,
    /// By the number of the step, the oldest first.
    steps: VecDeque<(i64, Summary)>,
}

#[derive(Clone, Copy, Default)]
struct Summary {
    count: i64,
    sum: f64,
    least: f64,
    most: f64,
}

impl Statistics {
    pub(super) fn describe(&self, now: i64, ad: &mut AdBuilder) {
        for (name, series) in [
            ("ClaimRequests", &self.claim_requests),
            ("ActivationRequests", &self.activation_requests),
            ("JobStarts", &self.job_starts),
            ("JobPreemptions", &self.preemptions),
            ("JobRankPreemptions", &self.rank_preemptions),
            ("JobUserPrioPreemptions", &self.priority_preemptions),
        ] {
            ad.set(name, series.ever.count).set(&format!("Recent{name}"), series.recent(now).count);
        }
        for (name, series) in [("JobBusyTime", &self.busy_times), ("JobDuration", &self.job_durations)] {
            if series.ever.count > 0 {
                series.ever.describe(name, ad);
                series.recent(now).describe(&format!("Recent{name}"), ad);
            }
        }
    }
}

impl Series {
    pub(super) fn total(&self) -> i64 {
        self.ever.count
    }

    pub(super) fn count(&mut self, now: i64) {
        self.record(0.0, now);
    }

    pub(super) fn record(&mut self, seconds: f64, now: i64) {
        let event = Summary { count: 1, sum: seconds, least: seconds, most: seconds };
        let step = now / STEP_SECONDS;
        self.ever = self.ever.plus(event);
        match self.steps.back_mut() {
            Some((last, summary)) if *last == step => *summary = summary.plus(event),
            _ => self.steps.push_back((step, event)),
        }
        if self.steps.len() > RECENT_STEPS as usize {
            self.steps.pop_front();
        }
    }

    fn recent(&self, now: i64) -> Summary {
        let recent = self.steps.iter().filter(|(step, _)| now / STEP_SECONDS - step < RECENT_STEPS);
        recent.fold(Summary::default(), |sum, (_, summary)| sum.plus(*summary))
    }
}

impl Summary {
    fn plus(self, other: Self) -> Self {
        if self.count == 0 {
            return other;
        }
        Self {
            count: self.count + other.count,
            sum: self.sum + other.sum,
            least: self.least.min(other.least),
            most: self.most.max(other.most),
        }
    }

    fn describe(&self, name: &str, ad: &mut AdBuilder) {
        ad.set(&format!("{name}Count"), self.count).set(&format!("{name}Avg"), self.sum / self.count.max(1) as f64);
        ad.set(&format!("{name}Min"), self.least).set(&format!("{name}Max"), self.most);
    }
}

#[cfg(test)]
mod tests {
    use eyrie_classad::Ad;

    use super::*;

    #[test]
    fn recent_figures_forget_what_is_twenty_minutes_old() {
        let mut statistics = Statistics::default();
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
