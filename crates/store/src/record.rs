//! An ad, with all that the collector keeps beside it.

use eyrie_classad::{Ad, Secrets};

use crate::origin::CollectorOrigin;

/// One daemon's or slot's latest ad.
#[derive(Clone, Debug)]
pub struct AdRecord {
    /// What identifies the ad within its kind, as [`AdKind::key`](crate::AdKind::key) makes it.
    pub key: Box<str>,
    pub ad: Ad,
    /// The private attributes that came in the ad itself.
    pub secrets: Secrets,
    /// The second ad that a startd sends with a slot, which holds its claim ids.
    pub private: Option<PrivateAd>,
    /// The last second, in Unix time, in which the ad is alive.
    pub expires: i64,
    /// The collector of the tree by which it came in.
    pub origin: CollectorOrigin,
}

/// The private ad of a slot.
#[derive(Clone, Debug)]
pub struct PrivateAd {
    /// Its ordinary attributes, without those that the slot's own ad has too.
    pub rest: Option<Ad>,
    pub secrets: Secrets,
}
