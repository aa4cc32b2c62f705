//! DNS lookups for the access lists that name hosts, and their caches.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::hash::SipHashMap;
use eyrie_host::{HostLocal, Instant, dns};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

const KEEP_SECONDS: i64 = 3600;
const RETRY_SECONDS: i64 = 60;
const MAX_CACHED: usize = 500_000;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Limits the lookups in progress, since the resolver blocks a thread for each.
static LOOKUPS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(64));

/// The confirmed host names of peers' addresses.
#[derive(Default)]
pub(crate) struct HostNameCache {
    known: Mutex<SipHashMap<IpAddr, CachedHostNames>>,
}

struct CachedHostNames {
    until: i64,
    names: Arc<[String]>,
}

impl HostNameCache {
    /// The names of an address, in lower case. `None` if the resolver did not answer in time.
    pub(crate) async fn names(&self, ip: IpAddr, now: i64) -> Option<Arc<[String]>> {
        if let Some(known) = self.known.lock().get(&ip).filter(|known| now < known.until) {
            return Some(known.names.clone());
        }
        let lookup = async {
            let permit = LOOKUPS.acquire().await.ok()?;
            eyrie_host::spawn_blocking(move || {
                // The permit lasts as long as the thread is busy, even after the caller has given up.
                let _permit = permit;
                confirmed_name(ip)
            })
            .await
            .ok()
        };
        let names: Arc<[String]> = tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await.ok()??.into_iter().collect();
        let mut known = self.known.lock();
        if known.len() >= MAX_CACHED {
            known.clear();
        }
        let until = now + if names.is_empty() { RETRY_SECONDS } else { KEEP_SECONDS };
        known.insert(ip, CachedHostNames { until, names: names.clone() });
        Some(names)
    }

    pub(crate) fn clear(&self) {
        self.known.lock().clear();
    }
}

/// Looks up a name, and blocks. Every level of every daemon asks for the same names, so answers are kept while a config
/// is read.
pub(crate) fn addresses_of(name: &str) -> Vec<IpAddr> {
    const PAUSE: Duration = Duration::from_secs(3);
    const OLDEST: Duration = Duration::from_secs(60);
    type Answers = BTreeMap<String, (Instant, Vec<IpAddr>)>;
    static RECENT: HostLocal<Mutex<Option<(Instant, Answers)>>> = HostLocal::new(Mutex::default);

    let mut recent = RECENT.lock();
    // The pause is timed from the last question, or one slow lookup would void all the answers before it.
    let mut answers =
        recent.take().filter(|(last, _)| last.elapsed() < PAUSE).map(|(_, kept)| kept).unwrap_or_default();
    let known = answers.remove(name).filter(|(when, _)| when.elapsed() < OLDEST);
    let (when, found) = known.unwrap_or_else(|| {
        let found = dns::lookup(name, 0).into_iter().flatten().map(|socket| socket.ip()).collect();
        (Instant::now(), found)
    });
    answers.insert(name.into(), (when, found.clone()));
    *recent = Some((Instant::now(), answers));
    found
}

/// Whoever owns an address can give it any name, so the name must lead back to the address.
fn confirmed_name(ip: IpAddr) -> Option<String> {
    let name = dns::reverse_lookup(ip)?;
    dns::lookup(&name, 0).ok()?.iter().any(|socket| socket.ip() == ip).then(|| name.to_ascii_lowercase())
}
