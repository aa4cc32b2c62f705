//! The change stream, as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::CpuActivity;
use eyrie_host::now;
use eyrie_store::{AdRecord, AdSnapshot, AdStore};
use http_body_util::Either;
use http_body_util::channel::{Channel, Sender};
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use crate::connection::Visitor;
use crate::gate::Pass;
use crate::listing::{Columns, List};
use crate::reply::{self, Problem, Response};
use crate::state::{MOST_STREAMS, Site};

const PAUSE: Duration = Duration::from_secs(1);
const CHUNK: usize = 64 << 10;
const FOR_A_CHUNK: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wish {
    list: Option<String>,
    attributes: Option<String>,
    /// Whether to start with the ads that are there already.
    #[serde(default)]
    initial: bool,
}

struct Feed {
    list: List,
    columns: Columns,
    /// What the reader knows; `None` if it is to hear only of what changes from now on.
    seen: Option<AdSnapshot>,
    sender: Sender<Bytes>,
    visitor: Arc<Visitor>,
}

pub(crate) fn open(site: Arc<Site>, visitor: Arc<Visitor>, pass: Pass, wish: Wish) -> Result<Response, Problem> {
    let list = List::named(wish.list.as_deref().unwrap_or("slots"));
    let list = list.ok_or_else(|| Problem::bad_request("list: expected slots, schedds, submitters or the like"))?;
    let place = site.streams.clone().try_acquire_owned();
    let place = place.map_err(|_| Problem::unavailable(format!("{MOST_STREAMS} streams are open already")))?;
    let (sender, body) = Channel::new(1);
    let columns = list.columns(wish.attributes.as_deref())?;
    let seen = wish.initial.then(AdSnapshot::default);
    let mut feed = Feed { list, columns, seen, sender, visitor };
    tokio::spawn(async move {
        // A token that expires or is revoked ends its stream.
        while let Ok(manager) = pass.admit(&site).await {
            let step = move || {
                CpuActivity::Queries.count(|| {
                    feed.catch_up(manager.store())?;
                    Some(feed)
                })
            };
            let Ok(Some(kept)) = eyrie_host::spawn_blocking(step).await else { break };
            feed = kept;
            sleep(PAUSE).await;
        }
        drop(place);
    });
    Ok(reply::of("text/event-stream", Either::Right(body)))
}

impl Feed {
    /// Sends what has changed since the last call. `None` once the reader has gone, or is too slow.
    fn catch_up(&mut self, store: &AdStore) -> Option<()> {
        let latest = store.snapshot(&self.list.kind);
        let mut text = String::new();
        let seen = self.seen.replace(latest.clone()).unwrap_or_else(|| latest.clone());
        for (event, record) in events(&seen, &latest) {
            text += &match event {
                ChangeEvent::Put => {
                    format!("event: put\ndata: {}\n\n", json!({"key": record.key, "ad": self.columns.of(&record.ad)}))
                }
                ChangeEvent::Remove => format!("event: remove\ndata: {}\n\n", json!({"key": record.key})),
            };
            if text.len() >= CHUNK {
                self.send(std::mem::take(&mut text))?;
            }
        }
        self.send(text + &format!("event: sync\ndata: {}\n\n", json!({"time": now()})))
    }

    fn send(&mut self, text: String) -> Option<()> {
        Handle::current()
            .block_on(async { timeout(FOR_A_CHUNK, self.sender.send_data(text.into())).await })
            .ok()?
            .ok()?;
        self.visitor.progress.notify_one();
        Some(())
    }
}

enum ChangeEvent {
    Put,
    Remove,
}

/// A key can move to another place, and is then not reported as removed.
fn events<'a>(old: &'a AdSnapshot, new: &'a AdSnapshot) -> impl Iterator<Item = (ChangeEvent, &'a Arc<AdRecord>)> {
    let puts = || new.changes_since(old).filter_map(|[_, new]| new);
    let present = foldhash::HashSet::from_iter(puts().map(|record| &record.key));
    let removals = new.changes_since(old).filter_map(|[old, _]| old).filter(move |old| !present.contains(&old.key));
    removals.map(|record| (ChangeEvent::Remove, record)).chain(puts().map(|record| (ChangeEvent::Put, record)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::census::tests::churn;

    #[test]
    fn a_reader_that_applies_the_events_has_what_the_store_has() {
        let store = AdStore::default();
        let mut random = fastrand::Rng::with_seed(1);
        let mut seen = AdSnapshot::default();
        let mut copy = BTreeMap::new();
        for _ in 0..200 {
            let latest = churn(&store, &mut random);
            for (event, record) in events(&seen, &latest) {
                match event {
                    ChangeEvent::Put => drop(copy.insert(record.key.clone(), Arc::as_ptr(record))),
                    ChangeEvent::Remove => assert!(copy.remove(&record.key).is_some()),
                }
            }
            assert_eq!(copy, latest.iter().map(|record| (record.key.clone(), Arc::as_ptr(record))).collect());
            seen = latest;
        }
    }
}
