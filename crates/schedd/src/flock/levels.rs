//! Flock levels: how many pools beyond its own each submitter asks for slots.
//!
//! A submitter's level rises when the furthest pool so far rejects a job, stays silent or is out of reach. It falls back
//! when none of the submitter's jobs is idle.

use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;

use crate::settings::flocking::FlockLevelRules;

/// The longest that a pool other than the schedd's own may ignore idle jobs.
const MAX_REMOTE_SILENCE: Duration = Duration::from_secs(60);

/// The level of each submitter that has idle jobs.
#[derive(Default)]
pub(super) struct FlockLevels(HashMap<String, FlockLevel>);

struct FlockLevel {
    level: usize,
    /// When the furthest pool was added, or last negotiated.
    heard: Instant,
}

/// How a pool has answered a submitter's requests in one round of negotiation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RoundResult {
    NoRejection,
    Rejected,
}

impl FlockLevels {
    pub(super) fn level(&self, submitter: &str, rules: FlockLevelRules) -> usize {
        self.0.get(submitter).map_or(0, |known| known.level).max(rules.min).min(rules.max)
    }

    /// Takes in a round with the pool of `pool_level`. True if the submitter's level rises.
    pub(super) fn note_round(
        &mut self,
        submitter: &str,
        pool_level: usize,
        result: RoundResult,
        rules: FlockLevelRules,
        now: Instant,
    ) -> bool {
        let level = self.level(submitter, rules);
        if pool_level != level {
            return false;
        }
        let rises = result == RoundResult::Rejected && level < rules.max;
        if let Some(known) = self.0.get_mut(submitter) {
            *known =
                FlockLevel { level: if rises { level.saturating_add(rules.increment) } else { level }, heard: now };
        }
        rises
    }

    /// Keeps only the submitters that have idle jobs, and raises the levels of those whose furthest pool ignores them.
    /// True if any level rises.
    pub(super) fn update<'a>(
        &mut self,
        with_idle_jobs: impl Iterator<Item = &'a String>,
        is_unreachable: impl Fn(usize) -> bool,
        rules: FlockLevelRules,
        now: Instant,
    ) -> bool {
        let mut has_risen = false;
        let mut levels = HashMap::default();
        for submitter in with_idle_jobs {
            let level = self.level(submitter, rules);
            let heard = self.0.get(submitter).map_or(now, |known| known.heard);
            let timeout =
                if level == 0 { rules.silence_timeout } else { rules.silence_timeout.min(MAX_REMOTE_SILENCE) };
            let mut next = FlockLevel { level, heard };
            if level < rules.max && (now - heard >= timeout || is_unreachable(level)) {
                next = FlockLevel { level: level.saturating_add(rules.increment), heard: now };
                has_risen = true;
            }
            levels.insert(submitter.clone(), next);
        }
        self.0 = levels;
        has_risen
    }
}

#[cfg(test)]
mod tests {
    use super::RoundResult::{NoRejection, Rejected};
    use super::*;

    #[test]
    fn a_rejection_or_silence_leads_one_pool_on_and_an_empty_queue_leads_home() {
        let rules = FlockLevelRules { min: 0, max: 3, increment: 1, silence_timeout: Duration::from_secs(10) };
        let mut levels = FlockLevels::default();
        let now = Instant::now();
        let alice = ["alice".to_owned()];
        levels.update(alice.iter(), |_| false, rules, now);
        for (pool, result, rises) in
            [(0, NoRejection, false), (0, Rejected, true), (0, Rejected, false), (2, Rejected, false)]
        {
            assert_eq!(levels.note_round("alice", pool, result, rules, now), rises);
        }

        assert!(!levels.update(alice.iter(), |_| false, rules, now + rules.silence_timeout / 2));
        assert!(levels.update(alice.iter(), |_| false, rules, now + rules.silence_timeout));
        assert_eq!(levels.level("alice", rules), 2);

        levels.update([].iter(), |_| false, rules, now);
        assert_eq!(levels.level("alice", rules), 0);
        assert_eq!(levels.level("alice", FlockLevelRules { min: 9, ..rules }), 3);
        for rises in [true, true, false] {
            assert_eq!(levels.update(alice.iter(), |pool| pool < 2, rules, now), rises);
        }
    }
}
