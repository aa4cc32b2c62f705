//! The keys of each issuer, fetched once for the whole process.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value as Json;
use tokio::sync::watch;

use super::https::HttpsClient;
use super::key::PublishedKey;

/// Each has at most one fetch under way, on a thread of its own.
const MAX_ISSUERS: usize = 128;
const MAX_KEYS: usize = 64;
const REFRESH_SECONDS: i64 = 600;
/// How long keys outlive their issuer's last answer.
const KEEP_SECONDS: i64 = 4 * 86_400;
/// Tokens that name unknown keys cause no more fetches than one in this time.
const RETRY_SECONDS: i64 = 10;

static ISSUERS: Mutex<BTreeMap<String, watch::Sender<IssuerKeys>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct IssuerKeys {
    keys: Arc<[PublishedKey]>,
    fetched: i64,
    tried: i64,
    is_fetching: bool,
    problem: Option<String>,
}

/// Waits for the issuer only if the key named `id` is not at hand. `None` if the issuer has no such key.
pub(super) async fn keys(url: &str, id: &str, now: i64) -> Result<Option<Arc<[PublishedKey]>>, String> {
    let has_key =
        |issuer: &IssuerKeys| now - issuer.fetched < KEEP_SECONDS && issuer.keys.iter().any(|key| key.id == id);
    let entry = entry(url)?;
    let must_fetch = entry.send_if_modified(|issuer| {
        let is_due = !has_key(issuer) || now - issuer.fetched >= REFRESH_SECONDS;
        let starts = is_due && !issuer.is_fetching && now - issuer.tried >= RETRY_SECONDS;
        if starts {
            (issuer.is_fetching, issuer.tried) = (true, now);
        }
        starts
    });
    if must_fetch {
        let url = url.to_string();
        let shared = entry.clone();
        // Not one of tokio's threads, for which a process that is stopping would wait.
        let started = std::thread::Builder::new().spawn(move || finish(&shared, fetch(&url), now));
        started.err().into_iter().for_each(|error| finish(&entry, Err(error.to_string()), now));
    }
    let mut changes = entry.subscribe();
    let issuer = changes.wait_for(|issuer| has_key(issuer) || !issuer.is_fetching).await.map_err(|e| e.to_string())?;
    match &issuer.problem {
        _ if has_key(&issuer) => Ok(Some(issuer.keys.clone())),
        Some(why) => Err(format!("cannot fetch the keys of {url:?}: {why}")),
        None => Ok(None),
    }
}

fn entry(url: &str) -> Result<watch::Sender<IssuerKeys>, String> {
    let mut issuers = ISSUERS.lock();
    if !issuers.contains_key(url) && issuers.len() >= MAX_ISSUERS {
        let idle = issuers.iter().filter(|(_, issuer)| !issuer.borrow().is_fetching);
        let oldest = idle.min_by_key(|(_, issuer)| issuer.borrow().fetched).map(|(url, _)| url.clone());
        issuers.remove(&oldest.ok_or("too many issuers are being asked; narrow the map file's SCITOKENS lines")?);
    }
    Ok(issuers.entry(url.into()).or_default().clone())
}

fn finish(entry: &watch::Sender<IssuerKeys>, keys: Result<Arc<[PublishedKey]>, String>, now: i64) {
    entry.send_modify(|issuer| {
        (issuer.is_fetching, issuer.problem) = (false, keys.as_ref().err().cloned());
        if let Ok(keys) = keys {
            (issuer.keys, issuer.fetched) = (keys, now);
        }
    });
}

fn fetch(issuer: &str) -> Result<Arc<[PublishedKey]>, String> {
    let https = HttpsClient::new().map_err(|error| error.to_string())?;
    let get = |url: &str| {
        let body = https.get(url).map_err(|why| format!("{url:?}: {why}"))?;
        serde_json::from_slice::<Json>(&body).map_err(|_| format!("{url:?} is not JSON"))
    };
    let well_known = |name| get(&format!("{}/.well-known/{name}", issuer.trim_end_matches('/')));
    let about =
        well_known("openid-configuration").or_else(|why| well_known("oauth-authorization-server").or(Err(why)))?;
    let published = get(about["jwks_uri"].as_str().ok_or("its description has no jwks_uri")?)?;
    let keys = published["keys"].as_array().ok_or("its jwks_uri gives no list of keys")?;
    Ok(keys.iter().take(MAX_KEYS).filter_map(PublishedKey::parse).collect())
}
