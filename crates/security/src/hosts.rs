//! The host names of an address, for access lists that name hosts.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

const KEEP_SECONDS: i64 = 3600;
const RETRY_SECONDS: i64 = 60;
const MAX_KEPT: usize = 500_000;
const PATIENCE: Duration = Duration::from_secs(10);

/// The resolver blocks a thread for each question.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

#[derive(Default)]
pub(crate) struct Hosts {
    known: Mutex<HashMap<IpAddr, Known>>,
}

struct Known {
    until: i64,
    names: Arc<[String]>,
}

impl Hosts {
    /// In lower case. `None` if the resolver did not answer in time.
    pub(crate) async fn names(&self, ip: IpAddr, now: i64) -> Option<Arc<[String]>> {
        if let Some(known) = self.known.lock().get(&ip).filter(|known| now < known.until) {
            return Some(known.names.clone());
        }
        let lookup = async {
            let turn = LOOKUPS.acquire().await.ok()?;
            tokio::task::spawn_blocking(move || (confirmed_name(ip), turn).0).await.ok()
        };
        let names: Arc<[String]> = tokio::time::timeout(PATIENCE, lookup).await.ok()??.into_iter().collect();
        let mut known = self.known.lock();
        if known.len() >= MAX_KEPT {
            known.clear();
        }
        let until = now + if names.is_empty() { RETRY_SECONDS } else { KEEP_SECONDS };
        known.insert(ip, Known { until, names: names.clone() });
        Some(names)
    }

    pub(crate) fn clear(&self) {
        self.known.lock().clear();
    }
}

/// Whoever owns an address can give it any name, so the name must lead back to the address.
fn confirmed_name(ip: IpAddr) -> Option<String> {
    let name = dns_lookup::lookup_addr(&ip).ok()?;
    dns_lookup::lookup_host(&name).ok()?.any(|address| address == ip).then(|| name.to_ascii_lowercase())
}
