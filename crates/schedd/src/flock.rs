//! Flocking: which pools a submitter asks for slots.
//!
//! Pool 0 is its own, and the rest are `FLOCK_TO` in order. A submitter goes one pool further when the furthest so far
//! rejects a job, stays silent or is out of reach, and comes home when none of its jobs is idle. Which of its jobs may
//! then go is for `near` to say, and `offers` compares what several pools give.

pub(crate) mod near;
pub(crate) mod offers;
mod survey;
pub(crate) mod watch;

use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;

/// How long another pool may ignore idle jobs, at most.
const FAR_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// How many pools there are beside its own.
    pub(crate) pools: usize,
    /// So many of them are always asked.
    pub(crate) least: usize,
    pub(crate) step: usize,
    /// How long a pool may ignore idle jobs.
    pub(crate) patience: Duration,
}

/// For each submitter with idle jobs: its furthest pool, and when that was added or last heard from.
#[derive(Default)]
pub(crate) struct Reach(HashMap<String, (usize, Instant)>);

impl Reach {
    pub(crate) fn furthest(&self, submitter: &str, terms: Terms) -> usize {
        self.0.get(submitter).map_or(0, |(pool, _)| *pool).max(terms.least).min(terms.pools)
    }

    /// A pool has negotiated. True if the submitter now goes further.
    pub(crate) fn note_round(
        &mut self,
        submitter: &str,
        pool: usize,
        has_rejected: bool,
        terms: Terms,
        now: Instant,
    ) -> bool {
        let furthest = self.furthest(submitter, terms);
        let goes_on = has_rejected && pool == furthest && furthest < terms.pools;
        if let Some(reach) = self.0.get_mut(submitter).filter(|_| pool == furthest) {
            *reach = (if goes_on { furthest.saturating_add(terms.step) } else { furthest }, now);
        }
        goes_on
    }

    /// Takes in who has idle jobs. True if any of them now goes further.
    pub(crate) fn review<'a>(
        &mut self,
        waiting: impl Iterator<Item = &'a String>,
        is_away: impl Fn(usize) -> bool,
        terms: Terms,
        now: Instant,
    ) -> bool {
        let mut has_grown = false;
        let next = |submitter: &String| {
            let furthest = self.furthest(submitter, terms);
            let heard = self.0.get(submitter).map_or(now, |(_, heard)| *heard);
            let patience = if furthest == 0 { terms.patience } else { terms.patience.min(FAR_PATIENCE) };
            let is_ignored = (now - heard >= patience || is_away(furthest)) && furthest < terms.pools;
            has_grown |= is_ignored;
            (submitter.clone(), if is_ignored { (furthest.saturating_add(terms.step), now) } else { (furthest, heard) })
        };
        self.0 = waiting.map(next).collect();
        has_grown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_or_silence_leads_one_pool_on_and_an_empty_queue_leads_home() {
        let terms = Terms { pools: 3, least: 0, step: 1, patience: Duration::from_secs(10) };
        let mut reach = Reach::default();
        let now = Instant::now();
        let alice = ["alice".to_owned()];
        reach.review(alice.iter(), |_| false, terms, now);
        let rounds = [(0, false), (0, true), (0, true), (2, true)];
        assert_eq!(
            rounds.map(|(pool, rejects)| reach.note_round("alice", pool, rejects, terms, now)),
            [false, true, false, false]
        );
        assert!(
            !reach.review(alice.iter(), |_| false, terms, now + terms.patience / 2)
                && reach.review(alice.iter(), |_| false, terms, now + terms.patience)
        );
        assert_eq!(reach.furthest("alice", terms), 2);
        reach.review([].iter(), |_| false, terms, now);
        assert_eq!((reach.furthest("alice", terms), reach.furthest("alice", Terms { least: 9, ..terms })), (0, 3));
        assert_eq!([0; 3].map(|_| reach.review(alice.iter(), |pool| pool < 2, terms, now)), [true, true, false]);
    }
}
