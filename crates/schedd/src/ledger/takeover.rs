//! Sharing a host with a stock schedd, one after the other, so that each job is in the queue of only one of them.
//!
//! At its start Eyrie takes the jobs out of `JOB_QUEUE_LOG`, and leaves a file that has none. When it stops in good order
//! it writes all its jobs there. If a stock schedd has then gone on from that file, the next start takes that queue in
//! place of Eyrie's own. Any other stock queue is added to Eyrie's.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::attr;
use eyrie_transfer::may_use_spool;
use tracing::{error, info, warn};

use super::import::{self, StockCluster, StockContents};
use super::live_log::starts_as_live_log;
use super::log_writer::sync_folder;
use super::spool_version::may_have_let_stock_start;
use super::{Changes, Contents, QueueDb, QueueDbError, Room, Row, export, lines, read_failure, tables, with_lines};
use crate::job::{JobId, Status};
use crate::users::{UserRecords, is_enabled};

/// The extension under which the latest queue that was taken over is kept.
const BACKUP: &str = "before-eyrie";
/// A stock schedd that starts after a crash of Eyrie's begins about this far past Eyrie's cluster ids.
const IDS_AHEAD: u32 = 1000;

/// Where a stock schedd keeps its queue, and what Eyrie keeps there while it runs.
#[derive(Clone, PartialEq)]
pub(crate) struct JobQueueLogSettings {
    /// `JOB_QUEUE_LOG`
    pub(crate) path: PathBuf,
    /// `EYRIE_WRITE_JOB_QUEUE_LOG`
    pub(crate) is_live: bool,
}

/// Who last wrote the `job_queue.log` that a start finds.
enum FoundLog {
    Missing,
    /// Eyrie wrote it for a stock schedd to start from, and none has changed it.
    Exported,
    /// It is the live log that a crash of Eyrie's left.
    Live,
    Stock,
}

/// `JOB_QUEUE_LOG`, and what it says while Eyrie runs.
pub(super) struct StockQueue {
    path: PathBuf,
    next_cluster: u32,
    users: UserRecords,
}

impl QueueDb {
    /// Gives the queue as it is afterwards. `is_new` says that Eyrie's own file has just been made.
    pub(super) fn take_over(
        &mut self,
        log: &JobQueueLogSettings,
        mut own: Contents,
        is_new: bool,
    ) -> Result<Contents, QueueDbError> {
        let path = log.path.as_path();
        let unreadable = |why: std::io::Error| QueueDbError::Import { path: path.into(), why: why.to_string() };
        let unwritable = |why| QueueDbError::Export { path: path.into(), why };
        let backup = path.with_added_extension(BACKUP);
        let (old_mark, imported_at) = mark_of_format_1(&self.path);
        match FoundLog::at(path, &self.path).map_err(unreadable)? {
            FoundLog::Missing if !backup.exists() && imported_at.is_none() && !log.is_live => return Ok(own),
            FoundLog::Missing | FoundLog::Live => {}
            FoundLog::Exported if !is_new => {}
            FoundLog::Exported | FoundLog::Stock => {
                let mut seen = tables::imported(&self.connection).map_err(|why| read_failure(&self.path, why))?;
                let mut stock = import::read(path)?;
                if stock.is_from_live_log && !is_new {
                    return Err(QueueDbError::Diverged { own: self.path.clone(), stock: path.into() });
                }
                let earlier = stock.clusters.iter().filter(|it| imported_at.is_some_and(|time| it.key().1 <= time));
                seen.extend(earlier.map(StockCluster::key));
                // Eyrie's own clusters are there too if it once handed them over, and has since started without them.
                seen.extend(own.clusters.iter().map(|(number, ad)| (*number, ad.int("QDate").unwrap_or(0))));
                let is_successor = stock.handed_over == Some(self.counters.saves) && !is_new;
                let imported = stock.clusters.iter().map(StockCluster::key).collect();
                if !is_successor {
                    stock.clusters.retain(|cluster| !seen.contains(&cluster.key()));
                }
                if let Some(why) = stock.obstacle() {
                    return Err(QueueDbError::Import { path: path.into(), why });
                }
                let count: usize = stock.clusters.iter().map(|cluster| cluster.jobs.len()).sum();
                self.save(&[&Changes { imported, ..merge(&own, stock, is_successor) }], Room::Free)?;
                drop(own);
                own = tables::load(&self.connection).map_err(|why| read_failure(&self.path, why))?.0;
                fs::rename(path, &backup).and_then(|()| sync_folder(path)).map_err(unwritable)?;
                info!("imports {count} jobs from {}, which is kept as {}", path.display(), backup.display());
                // It is usually not there.
                let _ = fs::remove_file(old_mark);
            }
        }
        self.stock = Some(StockQueue { path: path.into(), next_cluster: 0, users: own.users.clone() });
        Ok(own)
    }

    /// Leaves no job in `JOB_QUEUE_LOG` that a stock schedd could start, since they are about to run here.
    pub(super) fn replace_stock_queue(&mut self, next_cluster: u32) -> Result<(), QueueDbError> {
        let Some(stock) = &mut self.stock else { return Ok(()) };
        let path = stock.path.clone();
        let written = match self.live_log {
            Some(_) => self.rewrite_live_log().map_err(|why| QueueDbError::Export { path: path.clone(), why }),
            None => stock.write_without_jobs(next_cluster),
        };
        let Err(why) = written else { return Ok(()) };
        error!("{why}");
        // A removal needs no room.
        match fs::remove_file(&path).and_then(|()| sync_folder(&path)) {
            Err(why) if why.kind() != ErrorKind::NotFound => Err(QueueDbError::Export { path, why }),
            _ => Ok(()),
        }
    }
}

impl FoundLog {
    /// `own` is the file of Eyrie's own queue.
    fn at(path: &Path, own: &Path) -> std::io::Result<Self> {
        let file = match File::open(path) {
            Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Self::Missing),
            file => file?,
        };
        // A crash may leave any end to a live log, so its contents cannot tell whether a stock schedd has added to it.
        if starts_as_live_log(file)? && !may_have_let_stock_start(own) {
            return Ok(Self::Live);
        }
        Ok(if export::is_untouched(File::open(path)?)? { Self::Exported } else { Self::Stock })
    }
}

/// Why a schedd whose own queue is in `own` would refuse to import the one in `stock`. It changes nothing.
pub(crate) fn import_obstacle(own: &Path, stock: &Path) -> Option<QueueDbError> {
    // A file that this process may not read says nothing about the daemon.
    if !matches!(FoundLog::at(stock, own).ok()?, FoundLog::Stock) {
        return None;
    }
    let mut contents = match import::read(stock) {
        Ok(contents) => contents,
        Err(why) => return Some(why),
    };
    if contents.is_from_live_log && own.exists() {
        return Some(QueueDbError::Diverged { own: own.into(), stock: stock.into() });
    }
    let (_, imported_at) = mark_of_format_1(own);
    contents.clusters.retain(|cluster| imported_at.is_none_or(|time| cluster.key().1 > time));
    contents.obstacle().map(|why| QueueDbError::Import { path: stock.into(), why })
}

/// Format 1 left a stock queue in place, and made this file when it had imported it. With the time of that, if it did.
fn mark_of_format_1(own: &Path) -> (PathBuf, Option<i64>) {
    let mark = own.with_added_extension("imported");
    let made = mark.metadata().ok().map(|found| found.mtime());
    (mark, made)
}

impl StockQueue {
    /// Keeps the file's next cluster id ahead of Eyrie's, and its users the same, in case of a crash.
    pub(super) fn keep_up(&mut self, next_cluster: u32, users: Option<&UserRecords>) {
        if let Some(users) = users {
            self.users = users.clone();
        }
        if (users.is_some() || next_cluster > self.next_cluster)
            && let Err(why) = self.write_without_jobs(next_cluster)
        {
            error!("{why}");
        }
    }

    pub(super) fn hand_over(&self, contents: &Contents, saves: i64) -> Result<(), QueueDbError> {
        for number in export::kept_back(contents) {
            warn!("cluster {number} has EC2 instances, so a stock schedd would not get it; it waits in Eyrie's queue");
        }
        export::write(&self.path, contents.next_cluster, &contents.users, Some((contents, saves)))
            .map_err(|why| QueueDbError::Export { path: self.path.clone(), why })
    }

    fn write_without_jobs(&mut self, next_cluster: u32) -> Result<(), QueueDbError> {
        self.next_cluster = next_cluster.saturating_add(IDS_AHEAD);
        export::write(&self.path, self.next_cluster, &self.users, None)
            .map_err(|why| QueueDbError::Export { path: self.path.clone(), why })
    }
}

/// What makes one queue of the two. `is_successor` says that the stock schedd went on from Eyrie's queue as it is.
fn merge(own: &Contents, stock: StockContents, is_successor: bool) -> Changes {
    let mut changes = Changes { next_cluster: own.next_cluster.max(stock.next_cluster), ..Changes::default() };
    let kept_back = export::kept_back(own);
    let taken = BTreeSet::from_iter(stock.clusters.iter().map(|cluster| cluster.number));
    for jobs in own.jobs.chunk_by(|a, b| a.0.cluster == b.0.cluster) {
        let number = jobs[0].0.cluster;
        let is_replaced = is_successor && !kept_back.contains(&number);
        if is_replaced || taken.contains(&number) {
            changes.clusters.push((number, None));
            changes.jobs.extend(jobs.iter().map(|(id, ..)| (*id, None)));
        }
        if let Some(cluster) = own.clusters.get(&number).filter(|_| !is_replaced && taken.contains(&number)) {
            renumber(cluster, jobs, &mut changes);
        }
    }
    for cluster in stock.clusters {
        let known = own.clusters.get(&cluster.number).filter(|_| is_successor);
        cluster.add_to(&mut changes, known);
    }
    // A queue that does not come from Eyrie's knows nothing of whom Eyrie has disabled.
    let disabled = own.users.iter().filter(|record| !stock.is_from_eyrie && !is_enabled(record));
    changes.users = Some(own.users.iter().chain(stock.users.iter()).chain(disabled).cloned().collect());
    changes
}

/// Gives a new id to a cluster of Eyrie's whose id a stock schedd has given out again. The stock schedd's cluster keeps it,
/// since that is the one that may be running, and that its user has last been told of.
fn renumber(old: &Ad, jobs: &[(JobId, Ad, Option<std::sync::Arc<str>>)], changes: &mut Changes) {
    let former = jobs[0].0.cluster;
    let number = changes.next_cluster;
    changes.next_cluster += 1;
    warn!("a stock schedd has given out the cluster id {former} again, so Eyrie's cluster {former} is now {number}");
    let stamp = |ad: &mut AdBuilder| {
        ad.set(attr::CLUSTER_ID, i64::from(number)).set("EyrieFormerClusterId", i64::from(former)).build()
    };
    let cluster = stamp(&mut old.edit());
    for (id, job, claim) in jobs {
        let mut ad = with_lines(Some(&cluster), &lines(job.beyond(old))).edit();
        let mut claim = claim.clone();
        if may_use_spool(job) && !Status::of(job).is_final() {
            let why = format!("It was job {id}, whose id and folder in SPOOL a stock schedd has given to another job");
            import::hold(&mut ad, &why);
            claim = None;
        }
        let row = Row { ad: stamp(&mut ad), cluster: cluster.clone(), claim };
        changes.jobs.push((JobId { cluster: number, proc: id.proc }, Some(row)));
    }
    changes.clusters.push((number, Some(cluster)));
}
