//! How ads leave: by invalidation, or by not being renewed.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::now;
use eyrie_incidents::IncidentCause;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord};
use tracing::{debug, warn};

use crate::Collector;
use crate::forward::trail;
use crate::ownership::SenderAuthority;

/// Begins the trail of an invalidation that a collector made for a dead worker, so that each Eyrie parent can tell.
const DEPARTED: &str = "departed";

/// The ads that an invalidation matched, but that stay because other identities sent them.
#[derive(Default)]
pub(crate) struct SparedAds {
    count: usize,
    /// The name and the owner of the first.
    example: Option<(String, String)>,
}

#[derive(Clone, Copy)]
enum AdRemoval {
    Invalidated,
    /// A slot that expires may stay on as absent.
    Expired {
        now: i64,
    },
}

impl SparedAds {
    /// Logs one line, however many ads the query has matched.
    pub(crate) fn log(self, peer: &Peer) {
        let Some((name, owner)) = self.example else { return };
        let others = if self.count > 1 { format!("; so do {} more", self.count - 1) } else { String::new() };
        warn!(peer = %peer.socket(), user = peer.user(), "the ad named {name:?} stays, since {owner} sent it{others}");
    }
}

impl Collector {
    /// `INVALIDATE_*_ADS`: a query ad in, nothing out. The connection stays open, since updates may follow on it.
    pub(crate) async fn serve_invalidation(
        self: Arc<Self>,
        mut request: CommandRequest,
        kind: Option<AdKind>,
    ) -> Result<AfterCommand, CommandError> {
        let message = request.receive().await?;
        let peer = request.peer().clone();
        match crate::reply::read_query(message).await {
            Ok(query) => {
                // Each dynamic slot ends with an invalidation. Few need more authority, so the others are spared the
                // access lists, and the DNS lookups that those may need.
                let mut spared = self.invalidate_for_peer(kind.clone(), &query, &peer, SenderAuthority::OwnAds).await;
                if spared.count > 0 && Box::pin(self.authority_of(&peer)).await == SenderAuthority::AllAds {
                    spared = self.invalidate_for_peer(kind, &query, &peer, SenderAuthority::AllAds).await;
                }
                spared.log(&peer);
            }
            Err(why) => warn!(peer = %peer.socket(), "{} ignored: {why}", request.command()),
        }
        Ok(request.keep_open())
    }

    /// Invalidates on another thread if the query names no ad, since it must then be evaluated for each.
    async fn invalidate_for_peer(
        self: &Arc<Self>,
        kind: Option<AdKind>,
        query: &Ad,
        peer: &Peer,
        authority: SenderAuthority,
    ) -> SparedAds {
        if target(kind.clone(), query).is_some_and(|kind| kind.key(query).is_ok()) {
            return self.invalidate(kind, query, peer, authority);
        }
        let query = query.clone();
        let peer = peer.clone();
        let invalidate = move |collector: &Self| collector.invalidate(kind, &query, &peer, authority);
        self.off_thread(CpuActivity::Updates, invalidate).await.unwrap_or_default()
    }

    /// Removes the ad that the query names, whatever its `Requirements` say, or else all that meet them. Those beyond
    /// the sender's authority stay.
    pub(crate) fn invalidate(
        &self,
        kind: Option<AdKind>,
        query: &Ad,
        peer: &Peer,
        authority: SenderAuthority,
    ) -> SparedAds {
        let settings = self.settings();
        let now = now();
        let mut spared = SparedAds::default();
        let Some(kind) = target(kind, query) else { return spared };
        if settings.ignore_invalidations || trail::has(query, &self.mark) {
            return spared;
        }
        let is_departure = trail::has(query, DEPARTED);
        let removal = if is_departure || settings.expire_invalidated {
            AdRemoval::Expired { now }
        } else {
            AdRemoval::Invalidated
        };
        let mut leave = |record: &Arc<AdRecord>| {
            if let Some(owner) = authority.barred_by(record, peer.user()) {
                spared.count += 1;
                spared.example.get_or_insert_with(|| (record.key.to_string(), owner));
                return;
            }
            // A worker that died may have started again, and report to another child.
            let has_moved = is_departure && query.string("MyAddress") != record.ad.string("MyAddress");
            if !has_moved && self.retire(&kind, record, removal) {
                self.forward_invalidation(&kind, record, query);
            }
        };
        if let Ok(key) = kind.key(query) {
            if let Some(record) = self.get(&kind, &key) {
                leave(&record);
            }
        } else if let Some(requirements) = crate::query::expression(query, "Requirements") {
            let matches = |record: &&Arc<AdRecord>| requirements.eval(&EvalContext::new(now).my(&record.ad)).is_true();
            for record in self.snapshot(&kind).iter().filter(matches) {
                leave(record);
            }
        }
        spared
    }

    /// Removes the ads whose lifetime has passed.
    pub(crate) fn expire(&self, now: i64) {
        for kind in self.store.kinds() {
            for record in self.store.expired(&kind, now) {
                debug!("the ad of {} expired", record.key);
                let was_listed = kind == AdKind::Slot && record.ad.boolean("Absent") != Some(true);
                if self.retire(&kind, &record, AdRemoval::Expired { now }) && was_listed {
                    let silence = now.saturating_sub(record.ad.int("LastHeardFrom").unwrap_or(now));
                    self.note_incident(
                        IncidentCause::Expired,
                        &record.ad,
                        None,
                        &format!("{} was silent for {silence} s", record.key),
                    );
                }
            }
        }
    }

    /// Removes the ad of a dead worker as if it had expired, but also tells the parents. False if a newer ad has taken
    /// its place.
    pub(crate) fn remove_departed(&self, kind: &AdKind, record: &Arc<AdRecord>) -> bool {
        let is_retired = self.retire(kind, record, AdRemoval::Expired { now: now() });
        if is_retired {
            self.forward_invalidation(kind, record, &Ad::builder().set(trail::ATTRIBUTE, DEPARTED).build());
        }
        is_retired
    }

    pub(crate) fn remove_where(&self, kind: &AdKind, is_unwanted: impl Fn(&AdRecord) -> bool) {
        for record in self.snapshot(kind).iter().filter(|record| is_unwanted(record)) {
            self.retire(kind, record, AdRemoval::Invalidated);
        }
    }

    /// Removes one ad, with the startd ad that stood in for it. False if a newer ad has taken its place.
    fn retire(&self, kind: &AdKind, record: &Arc<AdRecord>, removal: AdRemoval) -> bool {
        let absent = match (kind, removal) {
            (AdKind::Slot, AdRemoval::Expired { now }) => self.top().as_absent(record, now),
            _ => None,
        };
        let has_stand_in = *kind == AdKind::Slot && crate::stamp::daemon_ad_for_old_startd(&record.ad).is_some();
        let is_retired = self.store.replace(kind, record, absent);
        if is_retired
            && has_stand_in
            && let Some(daemon) = self.store.get(&AdKind::StartDaemon, &record.key)
            && daemon.ad.string("AuthenticatedIdentity") == record.ad.string("AuthenticatedIdentity")
        {
            self.store.replace(&AdKind::StartDaemon, &daemon, None);
        }
        is_retired
    }
}

/// The kind of ad that an invalidation is about, given its command's kind.
fn target(kind: Option<AdKind>, query: &Ad) -> Option<AdKind> {
    let named = query.string("TargetType");
    match kind {
        Some(AdKind::Slot) if named.as_deref().map(AdKind::named) == Some(AdKind::StartDaemon) => {
            Some(AdKind::StartDaemon)
        }
        Some(kind) => Some(kind),
        None => Some(AdKind::Generic(Name::new(&named?))),
    }
}
