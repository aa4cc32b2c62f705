//! How ads leave: by invalidation, or by not being renewed.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::now;
use eyrie_incidents::Cause;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord};
use tracing::{debug, warn};

use crate::Collector;
use crate::forward::trail;
use crate::ownership::SenderAuthority;

/// Starts the trail of an invalidation that no daemon sent, so that each Eyrie parent can tell.
const DEPARTED: &str = "departed";

/// The ads that an invalidation meant, and that stay since other identities sent them.
#[derive(Default)]
pub(crate) struct SparedAds {
    count: usize,
    /// The name and the owner of the first.
    example: Option<(String, String)>,
}

impl SparedAds {
    /// One line, however many ads a query has matched.
    pub(crate) fn log(self, peer: &Peer) {
        let Some((name, owner)) = self.example else { return };
        let others = if self.count > 1 { format!("; so do {} more", self.count - 1) } else { String::new() };
        warn!(peer = %peer.socket(), user = peer.user(), "the ad named {name:?} stays, since {owner} sent it{others}");
    }
}

impl Collector {
    /// A query ad in, nothing out. The connection stays open, since updates may follow on it.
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

    /// A query that names no ad must be evaluated for each, which would keep other connections waiting.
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

    /// If the query names one ad, that one goes, whatever its `Requirements` say. Otherwise all that meet them go.
    /// Those that are beyond the sender's authority stay.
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
        let Some(kind) = target(kind, query).filter(|_| !settings.ignore_invalidations) else { return spared };
        if trail::has(query, &self.mark) {
            return spared;
        }
        let is_departure = trail::has(query, DEPARTED);
        let leave = |record: &Arc<AdRecord>| {
            if let Some(owner) = authority.barred_by(record, peer.user()) {
                spared.count += 1;
                spared.example.get_or_insert_with(|| (record.key.to_string(), owner));
                return;
            }
            // A worker that died may have started again, and report to another child.
            let has_moved = is_departure && query.string("MyAddress") != record.ad.string("MyAddress");
            if !has_moved && self.retire(&kind, record, (is_departure || settings.expire_invalidated).then_some(now)) {
                self.forward_invalidation(&kind, record, query);
            }
        };
        if let Ok(key) = kind.key(query) {
            self.get(&kind, &key).inspect(leave);
        } else if let Some(requirements) = crate::query::expression(query, "Requirements") {
            let matches = |record: &&Arc<AdRecord>| requirements.eval(&EvalContext::new(now).my(&record.ad)).is_true();
            self.snapshot(&kind).iter().filter(matches).for_each(leave);
        }
        spared
    }

    pub(crate) fn expire(&self, now: i64) {
        for kind in self.store.kinds() {
            for record in self.store.expired(&kind, now) {
                debug!("the ad of {} expired", record.key);
                let was_listed = kind == AdKind::Slot && record.ad.boolean("Absent") != Some(true);
                if self.retire(&kind, &record, Some(now)) && was_listed {
                    let silence = now.saturating_sub(record.ad.int("LastHeardFrom").unwrap_or(now));
                    self.note_incident(
                        Cause::Expired,
                        &record.ad,
                        None,
                        &format!("{} was silent for {silence} s", record.key),
                    );
                }
            }
        }
    }

    /// The ad of a dead worker goes as if it had expired, but parents are told. False if a newer ad has taken its place.
    pub(crate) fn remove_departed(&self, kind: &AdKind, record: &Arc<AdRecord>) -> bool {
        let is_retired = self.retire(kind, record, Some(now()));
        if is_retired {
            self.forward_invalidation(kind, record, &Ad::builder().set(trail::ATTRIBUTE, DEPARTED).build());
        }
        is_retired
    }

    pub(crate) fn remove_where(&self, kind: &AdKind, is_unwanted: impl Fn(&AdRecord) -> bool) {
        self.snapshot(kind)
            .iter()
            .filter(|record| is_unwanted(record))
            .for_each(|record| _ = self.retire(kind, record, None));
    }

    /// A slot that `expired` may stay on as absent. False if a newer ad has taken its place.
    fn retire(&self, kind: &AdKind, record: &Arc<AdRecord>, expired: Option<i64>) -> bool {
        let absent = expired.filter(|_| *kind == AdKind::Slot).and_then(|now| self.top().as_absent(record, now));
        let has_stand_in = *kind == AdKind::Slot && crate::stamp::daemon_ad_for_old_startd(&record.ad).is_some();
        let is_retired = self.store.replace(kind, record, absent);
        if is_retired && has_stand_in {
            self.store
                .get(&AdKind::StartDaemon, &record.key)
                .filter(|daemon| daemon.ad.string("AuthenticatedIdentity") == record.ad.string("AuthenticatedIdentity"))
                .inspect(|ad| _ = self.store.replace(&AdKind::StartDaemon, ad, None));
        }
        is_retired
    }
}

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
