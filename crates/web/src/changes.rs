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

use crate::access::RequestCredentials;
use crate::connection::HttpConnection;
use crate::listing::{AdListRoute, ShownAttributes};
use crate::reply::{self, ErrorReply, Response};
use crate::state::{MAX_STREAMS, WebState};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const CHUNK_BYTES: usize = 64 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ChangesParams {
    list: Option<String>,
    attributes: Option<String>,
    /// Whether to start with the ads that are there already.
    #[serde(default)]
    initial: bool,
}

struct ChangeStream {
    list: AdListRoute,
    columns: ShownAttributes,
    /// What the reader knows; `None` if it is to hear only of what changes from now on.
    seen: Option<AdSnapshot>,
    sender: Sender<Bytes>,
    connection: Arc<HttpConnection>,
}

pub(crate) fn open(
    state: Arc<WebState>,
    connection: Arc<HttpConnection>,
    credentials: RequestCredentials,
    params: ChangesParams,
) -> Result<Response, ErrorReply> {
    let list = AdListRoute::named(params.list.as_deref().unwrap_or("slots"));
    let list = list.ok_or_else(|| ErrorReply::bad_request("list: expected slots, schedds, submitters or the like"))?;
    let permit = state.streams.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ErrorReply::unavailable(format!("{MAX_STREAMS} streams are open already")))?;
    let (sender, body) = Channel::new(1);
    let columns = list.columns(params.attributes.as_deref())?;
    let seen = params.initial.then(AdSnapshot::default);
    let mut stream = ChangeStream { list, columns, seen, sender, connection };
    tokio::spawn(async move {
        // A token that expires or is revoked ends its stream.
        while let Ok(manager) = credentials.admit(&state).await {
            let step = move || {
                CpuActivity::Queries.count(|| {
                    stream.catch_up(manager.store())?;
                    Some(stream)
                })
            };
            let Ok(Some(kept)) = eyrie_host::spawn_blocking(step).await else { break };
            stream = kept;
            sleep(POLL_INTERVAL).await;
        }
        drop(permit);
    });
    Ok(reply::of("text/event-stream", Either::Right(body)))
}

impl ChangeStream {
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
            if text.len() >= CHUNK_BYTES {
                self.send(std::mem::take(&mut text))?;
            }
        }
        self.send(text + &format!("event: sync\ndata: {}\n\n", json!({"time": now()})))
    }

    fn send(&mut self, text: String) -> Option<()> {
        Handle::current()
            .block_on(async { timeout(SEND_TIMEOUT, self.sender.send_data(text.into())).await })
            .ok()?
            .ok()?;
        self.connection.progress.notify_one();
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
    use crate::slot_counts::tests::churn;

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
