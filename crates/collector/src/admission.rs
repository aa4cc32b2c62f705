//! `COLLECTOR_REQUIREMENTS`, and the other reasons for which an ad is refused.

use eyrie_classad::{Ad, EvalContext};
use eyrie_store::AdKind;
use eyrie_wire::WireError;

use crate::CollectorSettings;

/// Why an update is not stored.
#[derive(Debug, thiserror::Error)]
pub(crate) enum UpdateRefusal {
    #[error("the ad named {name} is malformed: {cause}")]
    Malformed { name: String, cause: WireError },
    #[error("the ad needs {0}")]
    Nameless(&'static str),
    #[error("COLLECTOR_REQUIREMENTS is not true for {0:?}")]
    Requirements(String),
    #[error("MyAddress and {1} of {0:?} differ, which COLLECTOR_REQUIREMENTS forbids")]
    TwoAddresses(String, &'static str),
    #[error("{0:?} is another user's submitter ad")]
    NotOwn(String),
    #[error(
        "the ad named {name:?} was sent by {owner}, and is theirs until it expires; give the sender another name, or \
         remove that ad as an administrator, or grant DAEMON to a collector that forwards"
    )]
    AnothersAd { name: String, owner: String },
    #[error(
        "the MyType of {name:?} is {my_type:.80}; it must be a plain string, and no type that takes another command"
    )]
    WrongType { name: String, my_type: String },
    #[error("{0:?} is the name of a collector higher up this tree; give the sender its own COLLECTOR_NAME")]
    NameOfAncestor(String),
    #[error("there is no slot {0:?} to merge into")]
    NothingToMerge(String),
    #[error(transparent)]
    Full(#[from] eyrie_store::StoreFull),
}

/// Tests an ad against one collector's `COLLECTOR_REQUIREMENTS`.
pub(crate) fn admit(
    settings: &CollectorSettings,
    kind: &AdKind,
    key: &str,
    ad: &Ad,
    now: i64,
) -> Result<(), UpdateRefusal> {
    let Some(requirements) = &settings.admit else { return Ok(()) };
    // The expression may test either address, so both must be the same.
    let other = match kind {
        AdKind::Slot | AdKind::StartDaemon => "StartdIpAddr",
        AdKind::Schedd | AdKind::Submitter => "ScheddIpAddr",
        AdKind::Master => "MasterIpAddr",
        AdKind::Negotiator => "NegotiatorIpAddr",
        AdKind::Collector => "CollectorIpAddr",
        _ => "MyAddress",
    };
    if ad.string(other).is_some_and(|address| Some(address) != ad.string("MyAddress")) {
        return Err(UpdateRefusal::TwoAddresses(key.into(), other));
    }
    let nothing = Ad::default();
    let admitted = requirements.eval(&EvalContext::new(now).my(&nothing).target(ad)).is_true();
    if admitted { Ok(()) } else { Err(UpdateRefusal::Requirements(key.into())) }
}
