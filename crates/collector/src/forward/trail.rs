//! `EyrieForwardedBy`, the list of the collectors that have forwarded an ad. By it a collector knows an ad that has
//! come back to it in a circle.

use std::hash::BuildHasher;

use eyrie_classad::Ad;
use eyrie_host::hash::SipState;

pub(crate) const ATTRIBUTE: &str = "EyrieForwardedBy";

/// Stands for one tree of collectors in a trail. No other tree anywhere has the same.
#[derive(Clone, Copy)]
pub(crate) struct ForwardMark(u64);

impl Default for ForwardMark {
    /// A new random mark.
    fn default() -> Self {
        Self(SipState::default().hash_one(ATTRIBUTE))
    }
}

impl ForwardMark {
    pub(crate) fn text(self) -> String {
        format!("{:016x}", self.0)
    }
}

pub(crate) fn has(ad: &Ad, mark: &str) -> bool {
    ad.string(ATTRIBUTE).is_some_and(|trail| trail.contains(mark))
}

/// Whether a forwarded ad is older than the `stored` one. A child that catches up may send what it last heard from a
/// daemon that has since moved to another child.
pub(crate) fn is_overtaken(ad: &Ad, stored: &Ad) -> bool {
    let age = |ad: &Ad| Some((ad.int("LastHeardFrom")?, (ad.int("DaemonStartTime")?, ad.int("UpdateSequenceNumber")?)));
    // The children's clocks and the daemon's own count must agree, since either alone can go back.
    ad.attribute(ATTRIBUTE).is_some()
        && age(ad).zip(age(stored)).is_some_and(|(ad, stored)| ad.0 < stored.0 && ad.1 < stored.1)
}

/// The ad's trail with `mark` added.
pub(crate) fn extended(ad: &Ad, mark: &str) -> String {
    ad.string(ATTRIBUTE).map_or_else(|| mark.into(), |trail| format!("{trail},{mark}"))
}
