//! What the schedd's own pool makes of an autocluster. Flocking reads it to decide which jobs may go to another pool.

use eyrie_job::JobId;

/// HTCondor's negotiator does not always say no. One that asks again after so many seconds has passed the jobs over.
const FAIR_CHANCE_SECONDS: i64 = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct HomePoolVerdict {
    latest_request: Option<RequestMark>,
    /// The oldest request that may still be answered.
    open_request: Option<RequestMark>,
    /// The latest request that got no match.
    pub passed_over: Option<RequestMark>,
    pub survey: Option<HomePoolSurvey>,
}

/// A request to the negotiator. It stands for the jobs up to `last` that were idle at that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestMark {
    pub time: i64,
    pub last: JobId,
}

/// Whether any slot of the pool would run these jobs if it were empty, and when that was found out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HomePoolSurvey {
    pub fits: bool,
    pub time: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum HomePoolEvent {
    /// The negotiator has been told of the jobs up to `last`.
    Requested {
        last: JobId,
    },
    /// The negotiator has found no match for the latest request.
    Rejected,
    Surveyed {
        fits: bool,
    },
}

impl HomePoolVerdict {
    pub fn note(&mut self, event: HomePoolEvent, now: i64) {
        match event {
            HomePoolEvent::Requested { last } => {
                let unanswered = self.open_request.take_if(|open| now - open.time >= FAIR_CHANCE_SECONDS);
                self.passed_over = self.passed_over.max(unanswered);
                self.latest_request = Some(RequestMark { time: now, last });
                self.open_request = self.open_request.or(self.latest_request);
            }
            HomePoolEvent::Rejected => self.passed_over = self.passed_over.max(self.latest_request),
            HomePoolEvent::Surveyed { fits } => self.survey = Some(HomePoolSurvey { fits, time: now }),
        }
    }
}
