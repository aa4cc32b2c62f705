//! The keys of each issuer, fetched once for the whole process.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use openssl::error::ErrorStack;
use parking_lot::Mutex;
use serde_json::Value as Json;
use tokio::sync::watch;

use crate::scitoken::https::{HttpsClient, HttpsError};
use crate::scitoken::key::PublishedKey;

/// How many issuers are remembered. Each has at most one fetch under way, on a thread of its own.
const MAX_ISSUERS: usize = 128;
const MAX_KEYS: usize = 64;
const REFRESH_SECONDS: i64 = 600;
/// How long keys outlive their issuer's last answer.
const KEEP_SECONDS: i64 = 4 * 86_400;
/// Tokens that name unknown keys cause no more fetches than one in this time.
const RETRY_SECONDS: i64 = 10;

static ISSUERS: Mutex<BTreeMap<String, watch::Sender<IssuerKeys>>> = Mutex::new(BTreeMap::new());

/// What is known of one issuer.
#[derive(Default)]
struct IssuerKeys {
    keys: Arc<[PublishedKey]>,
    /// When a fetch last succeeded.
    fetched: i64,
    /// When a fetch last began.
    tried: i64,
    is_fetching: bool,
    problem: Option<Arc<KeyFetchError>>,
}

/// Why an issuer's keys are not at hand.
#[derive(Debug, thiserror::Error)]
pub(crate) enum IssuerError {
    #[error("cannot fetch the keys of {issuer:?}: {cause}")]
    Fetch { issuer: String, cause: Arc<KeyFetchError> },
    #[error("too many issuers are being asked; narrow the map file's SCITOKENS lines")]
    TooManyIssuers,
    #[error(transparent)]
    Abandoned(#[from] watch::error::RecvError),
}

/// Why one fetch of an issuer's keys failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum KeyFetchError {
    #[error("{url:?}: {cause}")]
    Request { url: String, cause: HttpsError },
    #[error("{0:?} is not JSON")]
    NotJson(String),
    #[error("its description has no jwks_uri")]
    NoJwksUri,
    #[error("its jwks_uri gives no list of keys")]
    NoKeyList,
    #[error(transparent)]
    NoThread(io::Error),
    #[error(transparent)]
    OpenSsl(#[from] ErrorStack),
}

/// The issuer's keys, or `None` if it has no key named `id`. This waits for the issuer only if that key is not at hand.
pub(super) async fn keys(url: &str, id: &str, now: i64) -> Result<Option<Arc<[PublishedKey]>>, IssuerError> {
    let has_key =
        |issuer: &IssuerKeys| now - issuer.fetched < KEEP_SECONDS && issuer.keys.iter().any(|key| key.id == id);
    let entry = entry(url)?;
    let must_fetch = entry.send_if_modified(|issuer| {
        let is_due = !has_key(issuer) || now - issuer.fetched >= REFRESH_SECONDS;
        let starts = is_due && !issuer.is_fetching && now - issuer.tried >= RETRY_SECONDS;
        if starts {
            issuer.is_fetching = true;
            issuer.tried = now;
        }
        starts
    });
    if must_fetch {
        let url = url.to_string();
        let shared = entry.clone();
        // This is not one of tokio's threads, since a process that is stopping would wait for those.
        let started = std::thread::Builder::new().spawn(move || finish(&shared, fetch(&url), now));
        if let Err(error) = started {
            finish(&entry, Err(KeyFetchError::NoThread(error)), now);
        }
    }
    let mut changes = entry.subscribe();
    let issuer = changes.wait_for(|issuer| has_key(issuer) || !issuer.is_fetching).await?;
    match &issuer.problem {
        _ if has_key(&issuer) => Ok(Some(issuer.keys.clone())),
        Some(cause) => Err(IssuerError::Fetch { issuer: url.into(), cause: cause.clone() }),
        None => Ok(None),
    }
}

/// Finds or adds the issuer's entry. In a full table it takes the place of the one that was fetched longest ago.
fn entry(url: &str) -> Result<watch::Sender<IssuerKeys>, IssuerError> {
    let mut issuers = ISSUERS.lock();
    if !issuers.contains_key(url) && issuers.len() >= MAX_ISSUERS {
        let idle = issuers.iter().filter(|(_, issuer)| !issuer.borrow().is_fetching);
        let oldest = idle.min_by_key(|(_, issuer)| issuer.borrow().fetched).map(|(url, _)| url.clone());
        issuers.remove(&oldest.ok_or(IssuerError::TooManyIssuers)?);
    }
    Ok(issuers.entry(url.into()).or_default().clone())
}

fn finish(entry: &watch::Sender<IssuerKeys>, keys: Result<Arc<[PublishedKey]>, KeyFetchError>, now: i64) {
    entry.send_modify(|issuer| {
        issuer.is_fetching = false;
        match keys {
            Ok(keys) => {
                issuer.keys = keys;
                issuer.fetched = now;
                issuer.problem = None;
            }
            Err(why) => issuer.problem = Some(Arc::new(why)),
        }
    });
}

/// Finds the issuer's `jwks_uri` in its well-known description, and fetches the keys from there. It blocks.
fn fetch(issuer: &str) -> Result<Arc<[PublishedKey]>, KeyFetchError> {
    let https = HttpsClient::new()?;
    let get = |url: &str| {
        let body = https.get(url).map_err(|cause| KeyFetchError::Request { url: url.into(), cause })?;
        serde_json::from_slice::<Json>(&body).map_err(|_| KeyFetchError::NotJson(url.into()))
    };
    let well_known = |name| get(&format!("{}/.well-known/{name}", issuer.trim_end_matches('/')));
    let about =
        well_known("openid-configuration").or_else(|why| well_known("oauth-authorization-server").or(Err(why)))?;
    let published = get(about["jwks_uri"].as_str().ok_or(KeyFetchError::NoJwksUri)?)?;
    let keys = published["keys"].as_array().ok_or(KeyFetchError::NoKeyList)?;
    Ok(keys.iter().take(MAX_KEYS).filter_map(PublishedKey::parse).collect())
}
