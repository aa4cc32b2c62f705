//! What one parent has yet to be told, and what it may have missed.
//!
//! Updates are not acknowledged, and HTCondor's collector hangs up on an ad that it refuses, losing those behind it. So
//! items go in batches, and are kept until the parent has answered a question that followed them. A batch that fails
//! goes again in halves, until the refused item is alone.

use std::collections::BTreeMap;

use eyrie_classad::Ad;
use eyrie_host::hash::{SipHashMap, SipHashSet};
use eyrie_store::AdKind;

/// The most invalidations that may wait. As many updates may, or more in a larger pool.
pub(crate) const MAX_WAITING: usize = 100_000;
const MAX_BATCH: usize = 1024;
const MAX_FAILED_ALONE: usize = 10_000;

pub(crate) type AdId = (AdKind, Box<str>);

/// An ad to send as it now is, or to invalidate with this query.
pub(crate) type BacklogItem = (AdId, Option<Ad>);

pub(crate) struct ForwardBacklog {
    updates: AdQueue<()>,
    invalidations: AdQueue<Ad>,
    /// Whether the parent needs every ad, so that there is no point in listing the updates.
    is_behind: bool,
    max_updates: usize,
    /// The items that were sent, and are not yet known to have been taken.
    batch: Vec<BacklogItem>,
    batch_size: usize,
    /// The ads that have failed on their own. Each goes in a batch by itself, where it harms no other.
    failed_alone: SipHashSet<AdId>,
}

/// A queue in which each ad has at most one position.
struct AdQueue<T> {
    items: BTreeMap<i64, (AdId, T)>,
    positions: SipHashMap<AdId, i64>,
}

impl Default for ForwardBacklog {
    fn default() -> Self {
        Self {
            updates: AdQueue::new(),
            invalidations: AdQueue::new(),
            is_behind: true,
            max_updates: MAX_WAITING,
            batch: Vec::new(),
            batch_size: MAX_BATCH,
            failed_alone: SipHashSet::default(),
        }
    }
}

impl ForwardBacklog {
    pub(crate) fn update(&mut self, id: AdId) {
        self.invalidations.remove(&id);
        self.is_behind |= self.updates.items.len() >= self.max_updates;
        if !self.is_behind {
            self.updates.push_back(id, ());
        }
    }

    pub(crate) fn invalidate(&mut self, id: AdId, query: Ad) {
        self.updates.remove(&id);
        self.invalidations.push_back(id, query);
        // The oldest is the nearest to expiring by itself.
        if self.invalidations.items.len() > MAX_WAITING {
            self.invalidations.pop_front();
        }
    }

    /// Has every ad sent again.
    pub(crate) fn fall_behind(&mut self) {
        self.is_behind = true;
    }

    /// Forgets what the parent was told, because it is away or has restarted.
    pub(crate) fn start_over(&mut self) {
        self.take_back();
        self.updates = AdQueue::new();
        self.is_behind = true;
        self.batch_size = MAX_BATCH;
    }

    /// If true, the caller must list every ad for [`ForwardBacklog::catch_up`]. Later updates are noted again.
    pub(crate) fn begin_catch_up(&mut self) -> bool {
        self.updates.items.is_empty() && std::mem::take(&mut self.is_behind)
    }

    pub(crate) fn catch_up(&mut self, ids: impl IntoIterator<Item = AdId>) {
        for id in ids {
            self.updates.push_back(id, ());
        }
        self.max_updates = MAX_WAITING.max(2 * self.updates.items.len());
    }

    /// Whether anything waits for a parent that is keeping up.
    pub(crate) fn has_work(&self) -> bool {
        !self.is_behind && self.first().is_some()
    }

    /// Moves the next item into the batch, unless there is none or the batch must be confirmed first.
    pub(crate) fn next(&mut self) -> Option<BacklogItem> {
        if self.needs_confirming() {
            return None;
        }
        let invalidation = self.invalidations.pop_front().map(|(id, query)| (id, Some(query)));
        let item = invalidation.or_else(|| Some((self.updates.pop_front()?.0, None)))?;
        self.batch.push(item.clone());
        Some(item)
    }

    /// Whether the parent must confirm the batch before more is sent.
    pub(crate) fn needs_confirming(&self) -> bool {
        let Some((first, _)) = self.batch.first() else { return false };
        self.batch.len() >= self.batch_size
            || [Some(first), self.first()].into_iter().flatten().any(|id| self.failed_alone.contains(id))
    }

    /// Notes that the parent has taken the whole batch, and lets batches grow again.
    pub(crate) fn confirm(&mut self) {
        for (id, _) in self.batch.drain(..) {
            self.failed_alone.remove(&id);
        }
        self.batch_size = MAX_BATCH.min(self.batch_size + self.batch_size.div_ceil(2));
    }

    /// Notes that the parent hung up without restarting. Returns the ad that it refuses, once that is certain.
    pub(crate) fn fail(&mut self) -> Option<AdId> {
        match &self.batch[..] {
            [] => {}
            [(id, _)] if self.failed_alone.contains(id) => return self.batch.pop().map(|(id, _)| id),
            // A firewall may have cut the connection, so it gets a second chance.
            [(id, _)] => {
                if self.failed_alone.len() >= MAX_FAILED_ALONE {
                    self.failed_alone.clear();
                }
                self.failed_alone.insert(id.clone());
            }
            several => self.batch_size = several.len() / 2,
        }
        self.take_back();
        None
    }

    fn first(&self) -> Option<&AdId> {
        self.invalidations.first().or_else(|| self.updates.first())
    }

    /// Puts the batch back into the queues. The order does not matter, since invalidations go first, and an update
    /// sends only what is in the store.
    fn take_back(&mut self) {
        while let Some((id, query)) = self.batch.pop() {
            match query {
                Some(_) if self.invalidations.items.len() >= MAX_WAITING => {}
                Some(query) => self.invalidations.push_front(id, query),
                None => self.updates.push_front(id, ()),
            }
        }
    }
}

impl<T> AdQueue<T> {
    fn new() -> Self {
        Self { items: BTreeMap::new(), positions: SipHashMap::default() }
    }

    fn first(&self) -> Option<&AdId> {
        self.items.values().next().map(|(id, _)| id)
    }

    fn push_back(&mut self, id: AdId, item: T) {
        self.insert(self.items.last_key_value().map_or(0, |(last, _)| last + 1), id, item);
    }

    fn push_front(&mut self, id: AdId, item: T) {
        self.insert(self.items.first_key_value().map_or(0, |(first, _)| first - 1), id, item);
    }

    /// An ad that is in the queue already keeps its position, so that one which changes often is not put off for ever.
    fn insert(&mut self, position: i64, id: AdId, item: T) {
        let position = *self.positions.entry(id.clone()).or_insert(position);
        self.items.insert(position, (id, item));
    }

    fn pop_front(&mut self) -> Option<(AdId, T)> {
        let (_, (id, item)) = self.items.pop_first()?;
        self.positions.remove(&id);
        Some((id, item))
    }

    fn remove(&mut self, id: &AdId) {
        if let Some(position) = self.positions.remove(id) {
            self.items.remove(&position);
        }
    }
}
