//! One schedd: whether an exchange with it is under way, and when it may be asked again.

use std::collections::BTreeMap;
use std::time::Duration;

use eyrie_classad::Name;
use eyrie_host::Instant;
use eyrie_host::hash::HashSet;
use eyrie_matchmaker::RoundKind;

use super::submitter_state::{ListFreshness, SubmitterState};
use crate::schedds::{FetchedRequests, ScheddConnection, WaitingSubmitter};

/// Between cycles, a schedd is left alone for this many times as long as its last exchange took, within these bounds.
const REST_FACTOR: u32 = 3;
const MIN_REST: Duration = Duration::from_millis(400);
const MAX_REST: Duration = Duration::from_secs(20);
/// The shares of a silent schedd's submitters are kept free for this long, or for three times as long as its last
/// answer took.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ScheddState {
    /// Its submitters, by name.
    pub(crate) submitters: BTreeMap<String, SubmitterState>,
    /// The connection on which it sent its requests, kept for sending the outcome.
    pub(crate) connection: Option<ScheddConnection>,
    /// When the exchange under way began.
    busy_since: Option<Instant>,
    /// How long it took to send its last requests.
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

    /// The submitters whose requests should be fetched now, which are marked as being read. A cycle asks even a schedd
    /// that has not rested.
    pub(crate) fn ask(&mut self, round: RoundKind, now: Instant) -> Vec<WaitingSubmitter> {
        let is_cycle = round == RoundKind::Cycle;
        let is_resting = self.connection.is_some() || self.rests_until.is_some_and(|until| now < until);
        if self.busy_since.is_some() || (is_resting && !is_cycle) {
            return Vec::new();
        }
        let is_ready = |submitter: &SubmitterState| {
            submitter.is_due && (is_cycle || submitter.backoff.is_none_or(|backoff| backoff.until <= now))
        };
        let ask = |(user, submitter): (&String, &mut SubmitterState)| {
            submitter.is_due = false;
            submitter.freshness = ListFreshness::BeingRead;
            WaitingSubmitter { user: user.clone(), record: submitter.record.clone() }
        };
        let mut ready: Vec<_> = self.submitters.iter_mut().filter(|(_, submitter)| is_ready(submitter)).collect();
        // Those that failed go first, since a schedd that runs out of time would otherwise always fail the same ones.
        ready.sort_by_key(|(_, submitter)| !submitter.has_failed());
        ready.into_iter().map(ask).collect()
    }

    /// Takes in the requests that the schedd sent. If an attribute has become `significant` meanwhile, they must be
    /// read again.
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
                Err(why) => submitter.failed(&why.to_string(), now),
            }
            submitter.freshness =
                if is_complete && !submitter.has_failed() { ListFreshness::Fresh } else { ListFreshness::Old };
            submitter.is_due |= !is_complete;
        }
        self.connection = Some(answer.connection);
    }

    /// Ends an exchange of either kind, and says how long it took.
    pub(crate) fn end(&mut self, now: Instant) -> Duration {
        let took = self.busy_since.take().map_or(Duration::ZERO, |since| now - since);
        self.rests_until = self.rests_until.max(Some(now + (took * REST_FACTOR).clamp(MIN_REST, MAX_REST)));
        took
    }

    /// How long the schedd has been silent, if that is too long to keep its submitters' shares free.
    pub(crate) fn silence(&self, now: Instant) -> Option<Duration> {
        self.busy_since.map(|since| now - since).filter(|&silence| silence > SILENCE_TIMEOUT.max(self.took * 3))
    }

    /// Whether the requests of a submitter that `is_wanted` are on their way, so that a plan should wait for them.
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
