//! One schedd: what it is doing, and when it may be asked again.

use std::collections::BTreeMap;
use std::time::Duration;

use eyrie_classad::Name;
use eyrie_host::Instant;
use eyrie_host::hash::HashSet;

use super::{ListFreshness, SubmitterState};
use crate::schedds::{FetchedRequests, ScheddConnection, WaitingSubmitter};

/// Between cycles a schedd rests this many times as long as it worked, within these bounds.
const REST_FACTOR: u32 = 3;
const REST: (Duration, Duration) = (Duration::from_millis(400), Duration::from_secs(20));
/// Its users' share is kept while it is silent for this long, or for three times as long as it took before.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ScheddState {
    /// By the submitter's name.
    pub(crate) submitters: BTreeMap<String, SubmitterState>,
    /// The connection on which it answered, kept for the outcome.
    pub(crate) connection: Option<ScheddConnection>,
    /// When the conversation under way began.
    busy_since: Option<Instant>,
    /// How long it took over its last list.
    took: Duration,
    rests_until: Option<Instant>,
}

impl ScheddState {
    pub(crate) fn busy_since(&self) -> Option<Instant> {
        self.busy_since
    }

    pub(crate) fn begin(&mut self, now: Instant) {
        self.busy_since = Some(now);
    }

    /// The submitters to ask for now. A cycle asks whether or not the schedd has rested.
    pub(crate) fn ask(&mut self, is_cycle: bool, now: Instant) -> Vec<WaitingSubmitter> {
        let is_resting = self.connection.is_some() || self.rests_until.is_some_and(|until| now < until);
        if self.busy_since.is_some() || (is_resting && !is_cycle) {
            return Vec::new();
        }
        let is_ready = |submitter: &SubmitterState| {
            submitter.is_due && (is_cycle || submitter.backoff.is_none_or(|(_, until)| until <= now))
        };
        let ask = |(user, submitter): (&String, &mut SubmitterState)| {
            (submitter.is_due, submitter.freshness) = (false, ListFreshness::BeingRead);
            WaitingSubmitter { user: user.clone(), record: submitter.record.clone() }
        };
        let mut ready: Vec<_> = self.submitters.iter_mut().filter(|(_, submitter)| is_ready(submitter)).collect();
        // Or a schedd that runs out of time would always fail the same users.
        ready.sort_by_key(|(_, submitter)| !submitter.has_failed());
        ready.into_iter().map(ask).collect()
    }

    /// A list that lacks an attribute which is `significant` by now must be read again.
    pub(crate) fn answered(&mut self, answer: FetchedRequests, significant: &HashSet<Name>, now: Instant) {
        self.took = self.end(now);
        let is_complete = significant.is_subset(&answer.connection.significant);
        for (waiting, requests) in answer.submitters {
            let Some(submitter) = self.submitters.get_mut(&waiting.user) else { continue };
            if submitter.is_barred() {
                submitter.freshness = ListFreshness::Old;
                continue;
            }
            match requests {
                Ok(requests) => submitter.answered(requests),
                Err(why) => submitter.failed(&why, now),
            }
            submitter.freshness =
                if is_complete && !submitter.has_failed() { ListFreshness::Fresh } else { ListFreshness::Old };
            submitter.is_due |= !is_complete;
        }
        self.connection = Some(answer.connection);
    }

    /// Ends a conversation of any kind, and says how long it took.
    pub(crate) fn end(&mut self, now: Instant) -> Duration {
        let took = self.busy_since.take().map_or(Duration::ZERO, |since| now - since);
        self.rests_until = self.rests_until.max(Some(now + (took * REST_FACTOR).clamp(REST.0, REST.1)));
        took
    }

    /// For how long, if it has been silent for too long to keep a share for.
    pub(crate) fn silence(&self, now: Instant) -> Option<Duration> {
        self.busy_since.map(|since| now - since).filter(|&silence| silence > SILENCE_TIMEOUT.max(self.took * 3))
    }

    /// Whether lists are still to come that a plan should wait for.
    pub(crate) fn is_expected(&self, now: Instant, is_wanted: impl Fn(&SubmitterState) -> bool) -> bool {
        let is_coming = |submitter: &SubmitterState| {
            submitter.freshness == ListFreshness::BeingRead || (submitter.is_due && self.connection.is_none())
        };
        self.busy_since.is_some()
            && self.silence(now).is_none()
            && self
                .submitters
                .values()
                .any(|submitter| is_coming(submitter) && !submitter.has_failed() && is_wanted(submitter))
    }
}
