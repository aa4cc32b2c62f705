//! Whether the collector's view of the pool is complete, so that a daemon which it does not list can be taken for dead.
//!
//! After a start that is not so until every daemon has had time to report. The collector's ad says this in
//! `EyrieViewComplete` and its kin.

use eyrie_classad::AdBuilder;
use parking_lot::Mutex;

/// What the collectors of one store may have missed while they were not listening.
#[derive(Default)]
pub(crate) struct ViewCompleteness(Mutex<CompletenessState>);

#[derive(Default)]
struct CompletenessState {
    /// Every living daemon that first reported before this time is listed. Zero promises nothing.
    before: i64,
    /// When every living daemon will have reported. `None` while the top collector is not running.
    complete_at: Option<i64>,
    /// How many ads came from the saved state.
    restored: usize,
}

/// However long ads may live, no daemon is expected to report more seldom than this.
const MAX_SILENCE: i64 = 3600;

impl ViewCompleteness {
    pub(crate) fn restored(before: i64, restored: usize) -> Self {
        Self(Mutex::new(CompletenessState { before, complete_at: None, restored }))
    }

    /// Notes that a collector of the tree starts to listen. The view is complete after one ad `lifetime`, since a
    /// daemon that is silent for so long would be missing anyway.
    pub(crate) fn open(&self, now: i64, lifetime: i64) {
        let mut state = self.0.lock();
        let span = lifetime.min(MAX_SILENCE);
        // A daemon reports three times in a lifetime, and loses one update on the connection that was closed. So after
        // a gap of more than a third of a lifetime, its restored ad may expire before the next one arrives.
        if !(now - span / 3..=now).contains(&state.before) {
            state.before = 0;
        }
        state.complete_at = state.complete_at.max(Some(now + span));
    }

    /// Notes that a sub-collector stops listening.
    pub(crate) fn close_view(&self, now: i64) {
        let mut state = self.0.lock();
        state.before = state.before(now);
    }

    /// Notes that the top collector stops listening. Time does not count until it is back.
    pub(crate) fn close_top(&self, now: i64) {
        let mut state = self.0.lock();
        state.before = state.before(now);
        state.complete_at = None;
    }

    pub(crate) fn before(&self, now: i64) -> i64 {
        self.0.lock().before(now)
    }

    pub(crate) fn describe(&self, ad: &mut AdBuilder, now: i64) {
        let state = self.0.lock();
        ad.set("EyrieViewComplete", state.is_complete(now)).set("EyrieViewCompleteBefore", state.before(now));
        ad.set("EyrieViewCompleteTime", state.complete_at.unwrap_or(i64::MAX));
        ad.set("EyrieRestoredAds", state.restored as i64);
    }
}

impl CompletenessState {
    fn is_complete(&self, now: i64) -> bool {
        self.complete_at.is_some_and(|time| time <= now)
    }

    fn before(&self, now: i64) -> i64 {
        if self.is_complete(now) { now } else { self.before }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(completeness: &ViewCompleteness, now: i64) -> (bool, i64, i64) {
        let mut ad = AdBuilder::default();
        completeness.describe(&mut ad, now);
        let ad = ad.build();
        let time = |name| ad.int(name).unwrap();
        (ad.boolean("EyrieViewComplete").unwrap(), time("EyrieViewCompleteBefore"), time("EyrieViewCompleteTime"))
    }

    fn started(before: i64, now: i64) -> ViewCompleteness {
        let completeness = ViewCompleteness::restored(before, 0);
        completeness.open(now, 900);
        completeness
    }

    #[test]
    fn a_cold_start_promises_nothing_for_one_lifetime() {
        assert_eq!(said(&started(0, 5000), 5899), (false, 0, 5900));
        assert_eq!(said(&started(0, 5000), 5900), (true, 5900, 5900));
    }

    #[test]
    fn a_restart_vouches_for_what_was_saved_unless_that_is_too_old_or_yet_to_come() {
        assert_eq!(said(&started(4940, 5000), 5010), (false, 4940, 5900));
        assert_eq!(said(&started(4600, 5000), 5010).1, 0);
        assert_eq!(said(&started(5005, 5000), 5010).1, 0);
    }

    #[test]
    fn time_does_not_count_while_the_collector_is_off() {
        let completeness = started(0, 5000);
        completeness.close_top(6000);
        assert_eq!(completeness.before(9000), 6000);
        completeness.open(6010, 900);
        assert_eq!(said(&completeness, 6020), (false, 6000, 6910));
    }
}
