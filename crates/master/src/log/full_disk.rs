//! A full disk fails every retry in the same way, so each such message is logged once.
//!
//! The log sees only the text of an error. What it finds there decides whether a line is repeated, and nothing else.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How `ENOSPC`, `EDQUOT` and SQLite put it.
const WORDINGS: [&str; 3] = ["(os error 28)", "(os error 122)", "disk is full"];
/// A message that has not come for this long is logged again.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// When each message last came.
#[derive(Default)]
pub(super) struct FullDiskMessages(HashMap<String, Instant>);

pub(super) fn is_about_full_disk(message: &str) -> bool {
    WORDINGS.iter().any(|wording| message.contains(wording))
}

impl FullDiskMessages {
    /// Notes the message, and says whether it is the first of its kind for a while.
    pub(super) fn is_new(&mut self, message: &str, now: Instant) -> bool {
        self.0.retain(|_, last| now - *last < FORGET_AFTER);
        self.0.insert(message.into(), now).is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_logged_again_only_after_it_has_stopped_for_a_while() {
        let message = format!("cannot write a: {}", std::io::Error::from(nix::errno::Errno::ENOSPC));
        assert!(is_about_full_disk(&message));
        let mut messages = FullDiskMessages::default();
        let start = Instant::now();
        let logged = [0, 1, 2, 3, 6].map(|halves| messages.is_new(&message, start + FORGET_AFTER / 2 * halves));
        assert_eq!(logged, [true, false, false, false, true]);
    }
}
