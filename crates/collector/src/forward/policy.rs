//! Which ads are forwarded, and when.

use std::borrow::Cow;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use eyrie_classad::{Ad, Expr, Name, Secrets};
use eyrie_store::{AdKind, AdRecord};

#[derive(Default, PartialEq)]
pub(crate) struct ForwardPolicy {
    /// `CONDOR_VIEW_CLASSAD_TYPES`: the values of `MyType` to forward. With none, startds' and submitters' ads go.
    pub(crate) types: Vec<String>,
    /// `None` unless `COLLECTOR_FORWARD_FILTERING` is true.
    pub(crate) filter: Option<ForwardFilter>,
    /// `COLLECTOR_FORWARD_PROJECTION`, which gives within each ad the list of its attributes to send.
    pub(crate) projection: Option<Expr>,
    /// Whether the private ad of a claimed slot is sent too.
    pub(crate) claimed_private_ads: bool,
    /// Whether an Eyrie parent gets only what has changed.
    pub(crate) sends_changes: bool,
}

/// An update is forwarded only if it changes a `watched` attribute, or is the first in an interval.
#[derive(PartialEq)]
pub(crate) struct ForwardFilter {
    pub(crate) watched: Vec<Name>,
    /// In seconds.
    pub(crate) interval: i64,
}

impl ForwardPolicy {
    /// Whether ads of this type are forwarded at all.
    pub(crate) fn covers(&self, kind: &AdKind, ad: &Ad) -> bool {
        if self.types.is_empty() {
            return matches!(kind, AdKind::Slot | AdKind::StartDaemon | AdKind::Submitter);
        }
        let is_listed = |name: &str| self.types.iter().any(|listed| listed.eq_ignore_ascii_case(name));
        ad.string("MyType")
            .is_some_and(|name| is_listed(&name) || name.eq_ignore_ascii_case("Slot") && is_listed("Machine"))
    }

    /// Whether this update passes the filter.
    pub(crate) fn is_news(&self, kind: &AdKind, previous: Option<&AdRecord>, record: &AdRecord) -> bool {
        let Some(ForwardFilter { watched, interval }) = &self.filter else { return true };
        let Some(previous) = previous else { return true };
        if !matches!(kind, AdKind::Slot | AdKind::Submitter) {
            return true;
        }
        // Fixed intervals need no memory of what was sent. Each ad has its own phase, so they do not all go at once.
        let phase = i64::from(BuildHasherDefault::<DefaultHasher>::default().hash_one(&record.key) as u32);
        let period = |of: &AdRecord| of.ad.int("LastHeardFrom")?.saturating_add(phase).checked_div(*interval);
        period(record).is_none()
            || period(record) != period(previous)
            || previous.ad.boolean("Absent") == Some(true)
            || watched.iter().any(|name| values(previous, name) != values(record, name))
    }
}

/// The attribute's text in each place where a record may have it.
fn values<'a>(record: &'a AdRecord, name: &Name) -> [Option<Cow<'a, str>>; 4] {
    let public = |ad: &'a Ad| ad.get(name).map(|attribute| attribute.text().into());
    let secret = |secrets: &'a Secrets| secrets.expose_all().find(|(own, _)| *own == name).map(|(_, text)| text);
    let private = record.private.as_ref();
    [
        public(&record.ad),
        secret(&record.secrets),
        private.and_then(|private| public(private.rest.as_ref()?)),
        private.and_then(|private| secret(&private.secrets)),
    ]
}
