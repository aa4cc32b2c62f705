//! A full disk fails every retry in the same way, so each such message is logged once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How `ENOSPC`, `EDQUOT` and SQLite put it.
const SIGNS: [&str; 3] = ["(os error 28)", "(os error 122)", "disk is full"];
/// A message that has not come for this long is news again.
const MEMORY: Duration = Duration::from_secs(600);

/// When each message last came.
#[derive(Default)]
pub(super) struct Complaints(HashMap<String, Instant>);

pub(super) fn is_complaint(message: &str) -> bool {
    SIGNS.iter().any(|sign| message.contains(sign))
}

impl Complaints {
    pub(super) fn is_news(&mut self, message: &str, now: Instant) -> bool {
        self.0.retain(|_, last| now - *last < MEMORY);
        self.0.insert(message.into(), now).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_is_news_only_after_it_has_stopped_for_a_while() {
        let message = format!("cannot write a: {}", std::io::Error::from(nix::errno::Errno::ENOSPC));
        assert!(is_complaint(&message));
        let mut complaints = Complaints::default();
        let start = Instant::now();
        let news = [0, 1, 2, 3, 6].map(|halves| complaints.is_news(&message, start + MEMORY / 2 * halves));
        assert_eq!(news, [true, false, false, false, true]);
    }
}
