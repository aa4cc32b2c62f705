//! Which CCBID belongs to which target, so that a target gets its own again after a lost connection or a restart. It
//! proves its claim with the cookie that came with the id.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use eyrie_host::hash::SipHashMap;
use eyrie_host::{HostLocal, Instant};
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tracing::{info, warn};

use crate::reconnect_file::{self, ReconnectEntry};
use crate::settings::ReconnectFrom;

const MAX_RECORDS: usize = 1_000_000;

/// The tables of this process. Brokers that are configured with one file share a table, so that neither overwrites the
/// other's ids.
static OPEN: HostLocal<Mutex<Vec<Weak<CcbIdTable>>>> = HostLocal::new(Mutex::default);
/// The highest id that any broker of this process has given out or read.
static LAST_ID: HostLocal<AtomicU64> = HostLocal::new(AtomicU64::default);

pub(crate) struct CcbIdTable {
    path: PathBuf,
    opened: Instant,
    loaded: OnceCell<()>,
    table: Mutex<CcbIdRecords>,
    changed: Notify,
    /// Held while the file is written.
    writing: Mutex<()>,
}

#[derive(Default)]
struct CcbIdRecords {
    records: SipHashMap<u64, CcbIdRecord>,
    /// The entries that the file lacks. `None` if it has to be written anew.
    unsaved: Option<Vec<ReconnectEntry>>,
    /// How many lines of the file a later one overrules.
    outdated: usize,
}

struct CcbIdRecord {
    ip: IpAddr,
    cookie: u64,
    /// How many connections use the id. That is more than one only while a new one takes over from the old.
    connections: u32,
    /// When the latest of them ended, in seconds since the table was opened.
    left: u32,
}

/// A CCBID that is in use. Once this is dropped, the id is kept for a while for its target's return.
pub(crate) struct CcbIdLease {
    ccbids: Arc<CcbIdTable>,
    pub(crate) id: u64,
}

/// Why a target does not get its old CCBID back.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReconnectRefusal {
    #[error("that id is not known here, or the cookie is wrong")]
    Unknown,
    #[error("it was registered from {0}; set CCB_RECONNECT_ALLOWED_FROM_ANY_IP if a NAT changes its address")]
    Moved(IpAddr),
}

impl CcbIdTable {
    /// The table for the reconnect file at `path`. It is not read yet.
    pub(crate) fn at(path: PathBuf) -> Arc<Self> {
        let mut open = OPEN.lock();
        open.retain(|ccbids| ccbids.strong_count() > 0);
        open.iter().filter_map(Weak::upgrade).find(|ccbids| ccbids.path == path).unwrap_or_else(|| {
            let ccbids = Arc::new(Self {
                path,
                opened: Instant::now(),
                loaded: OnceCell::new(),
                table: Mutex::default(),
                changed: Notify::new(),
                writing: Mutex::default(),
            });
            open.push(Arc::downgrade(&ccbids));
            ccbids
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until there is something to save.
    pub(crate) fn changed(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }

    pub(crate) fn len(&self) -> usize {
        self.table.lock().records.len()
    }

    /// Gives out a new CCBID. `None` if the table is full of targets that are connected.
    pub(crate) fn assign(self: &Arc<Self>, ip: IpAddr, cookie: u64) -> Option<CcbIdLease> {
        let mut table = self.table.lock();
        if table.records.len() >= MAX_RECORDS {
            table.forget(|_| true);
        }
        if table.records.len() >= MAX_RECORDS {
            return None;
        }
        // Counting on from the clock keeps ids apart even when the file, or its last lines, were lost.
        LAST_ID.fetch_max(
            eyrie_host::system_time().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64),
            Relaxed,
        );
        let id = LAST_ID.fetch_add(1, Relaxed) + 1;
        table.records.insert(id, CcbIdRecord { ip, cookie, connections: 1, left: 0 });
        self.note(&mut table, ReconnectEntry { ip, id, cookie });
        Some(CcbIdLease { ccbids: self.clone(), id })
    }

    /// Gives a returning target its old CCBID.
    pub(crate) fn reclaim(
        self: &Arc<Self>,
        entry: ReconnectEntry,
        allowed: ReconnectFrom,
    ) -> Result<CcbIdLease, ReconnectRefusal> {
        let mut table = self.table.lock();
        let record = table.records.get_mut(&entry.id).filter(|record| record.cookie == entry.cookie);
        let record = record.ok_or(ReconnectRefusal::Unknown)?;
        if record.ip != entry.ip && allowed == ReconnectFrom::SameIp {
            return Err(ReconnectRefusal::Moved(record.ip));
        }
        record.connections += 1;
        if std::mem::replace(&mut record.ip, entry.ip) != entry.ip {
            table.outdated += 1;
            self.note(&mut table, entry);
        }
        Ok(CcbIdLease { ccbids: self.clone(), id: entry.id })
    }

    /// Brings the file up to date, and says whether that worked.
    pub(crate) async fn save(self: &Arc<Self>) -> bool {
        self.load().await;
        let ccbids = self.clone();
        let saved = eyrie_host::spawn_blocking(move || ccbids.write()).await.map_err(std::io::Error::other).flatten();
        let path = self.path.display();
        saved.inspect_err(|why| warn!("cannot write {path}, so a restart would change CCB addresses: {why}")).is_ok()
    }

    fn write(&self) -> std::io::Result<()> {
        let _turn = self.writing.lock();
        let mut table = self.table.lock();
        let written = match table.unsaved.replace(Vec::new()) {
            Some(entries) if entries.is_empty() => return Ok(()),
            Some(entries) => {
                drop(table);
                reconnect_file::append(&self.path, &entries)
            }
            None => {
                let all = table.records.iter().map(|(&id, &CcbIdRecord { ip, cookie, .. })| ReconnectEntry {
                    ip,
                    id,
                    cookie,
                });
                let entries: Vec<_> = all.collect();
                table.outdated = 0;
                drop(table);
                reconnect_file::replace(&self.path, &entries)
            }
        };
        written.inspect_err(|_| self.table.lock().unsaved = None)
    }

    /// Reads the file, the first time that it is called.
    pub(crate) async fn load(self: &Arc<Self>) {
        let read = async || {
            let path = self.path.clone();
            let mut records = SipHashMap::default();
            let reading = eyrie_host::spawn_blocking(move || {
                let skipped = reconnect_file::read(&path, |ReconnectEntry { ip, id, cookie }| {
                    LAST_ID.fetch_max(id, Relaxed);
                    if records.len() < MAX_RECORDS {
                        records.insert(id, CcbIdRecord { ip, cookie, connections: 0, left: 0 });
                    }
                });
                skipped.map(|skipped| (records, skipped))
            });
            let path = self.path.display();
            match reading.await.map_err(std::io::Error::other).flatten() {
                Ok((records, skipped)) => {
                    info!("read {} CCB ids from {path}, and skipped {skipped} malformed lines", records.len());
                    self.table.lock().records = records;
                }
                Err(why) if why.kind() == ErrorKind::NotFound => {}
                Err(why) => warn!("cannot read {path}, so hidden daemons get new addresses: {why}"),
            }
        };
        self.loaded.get_or_init(read).await;
    }

    /// Forgets the targets that have been away for longer than `keep`.
    pub(crate) fn sweep(&self, keep: Duration) {
        let now = self.now();
        self.table.lock().forget(|record| u64::from(now.saturating_sub(record.left)) > keep.as_secs());
    }

    /// Queues an entry for the file. Once appending would make the file about twice as long as it need be, it is
    /// rewritten.
    fn note(&self, table: &mut CcbIdRecords, entry: ReconnectEntry) {
        let most = table.records.len() + 1000;
        match &mut table.unsaved {
            Some(unsaved) if unsaved.len().max(table.outdated) < most => unsaved.push(entry),
            unsaved => *unsaved = None,
        }
        self.changed.notify_one();
    }

    fn now(&self) -> u32 {
        self.opened.elapsed().as_secs() as u32
    }
}

impl CcbIdRecords {
    /// Forgets those of the targets that are not connected for which `is_due` holds.
    fn forget(&mut self, is_due: impl Fn(&CcbIdRecord) -> bool) {
        if self.records.extract_if(|_, record| record.connections == 0 && is_due(record)).count() > 0 {
            self.records.shrink_to(2 * self.records.len());
            self.unsaved = None;
        }
    }
}

impl Drop for CcbIdLease {
    fn drop(&mut self) {
        if let Some(record) = self.ccbids.table.lock().records.get_mut(&self.id) {
            record.connections -= 1;
            record.left = self.ccbids.now();
        }
    }
}
