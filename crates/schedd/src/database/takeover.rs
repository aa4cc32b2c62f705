//! Taking a stock schedd's jobs over at a start, so that no job is lost or in both queues.
//!
//! When Eyrie stops in good order it writes all its jobs to `JOB_QUEUE_LOG`. If a stock schedd has then gone on from
//! that file, the next start takes that queue in place of Eyrie's own. Any other stock queue is added to Eyrie's.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, AdBuilder};
use eyrie_job::{JobId, attr};
use eyrie_queue::{JobRow, is_user_enabled, status_of};
use eyrie_transfer::may_use_spool;
use tracing::{info, warn};

use super::error::QueueDbError;
use super::export;
use super::import::{self, StockCluster, StockContents};
use super::live_log::starts_as_live_log;
use super::log_writer::sync_folder;
use super::queue_file::QueueFile;
use super::records::{ClusterIdentity, QueueChanges, QueueContents, StoredJob};
use super::reserve::ReserveUse;
use super::spool_version::may_have_let_stock_start;
use crate::ad_text::{from_lines, to_lines};

/// The extension under which the latest queue that was taken over is kept.
const BACKUP_EXTENSION: &str = "before-eyrie";
/// Format 1 left a stock queue in place, and made a file with this extension when it had imported it.
const FORMAT_1_MARK_EXTENSION: &str = "imported";

/// Where a stock schedd keeps its queue, and what Eyrie keeps there while it runs.
#[derive(Clone, PartialEq)]
pub(crate) struct JobQueueLogSettings {
    /// `JOB_QUEUE_LOG`
    pub(crate) path: PathBuf,
    /// `EYRIE_WRITE_JOB_QUEUE_LOG`
    pub(crate) is_live: bool,
}

/// Whether the host has ever had a `JOB_QUEUE_LOG`. Only then are the jobs handed over at a stop.
#[derive(Clone, Copy)]
pub(super) enum StockHistory {
    NeverHadLog,
    HadLog,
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

/// How a stock schedd's queue relates to Eyrie's.
#[derive(Clone, Copy, PartialEq)]
enum QueueLineage {
    /// The stock schedd went on from Eyrie's queue as it is now, so its queue replaces Eyrie's.
    Successor,
    Unrelated,
}

/// Saves the jobs that a stock schedd has left in `log` to `file`, and updates `contents` to match.
pub(super) fn take_over(
    log: &Path,
    file: &mut QueueFile,
    contents: &mut QueueContents,
) -> Result<StockHistory, QueueDbError> {
    let was_imported =
        log.with_added_extension(BACKUP_EXTENSION).exists() || format_1_import_time(file.path()).is_some();
    match FoundLog::at(log, file.path()).map_err(|why| QueueDbError::import(log, why))? {
        FoundLog::Missing if !was_imported => return Ok(StockHistory::NeverHadLog),
        FoundLog::Missing | FoundLog::Live => {}
        FoundLog::Exported if !file.is_new() => {}
        FoundLog::Exported | FoundLog::Stock => import_jobs(log, file, contents)?,
    }
    Ok(StockHistory::HadLog)
}

/// Why a schedd whose own queue is in `own` would refuse to import the one in `log`. It changes nothing.
pub(crate) fn import_obstacle(own: &Path, log: &Path) -> Option<QueueDbError> {
    // A file that this process may not read says nothing about the daemon.
    let FoundLog::Stock = FoundLog::at(log, own).ok()? else { return None };
    let mut stock = match import::read(log) {
        Ok(stock) => stock,
        Err(why) => return Some(QueueDbError::import(log, why)),
    };
    if stock.is_from_live_log && own.exists() {
        return Some(QueueDbError::Diverged { own: own.into(), stock: log.into() });
    }
    if let Some(imported_at) = format_1_import_time(own) {
        stock.clusters.retain(|cluster| cluster.identity().submitted > imported_at);
    }
    stock.check().err().map(|why| QueueDbError::import(log, why))
}

fn import_jobs(log: &Path, file: &mut QueueFile, own: &mut QueueContents) -> Result<(), QueueDbError> {
    let mut stock = import::read(log).map_err(|why| QueueDbError::import(log, why))?;
    if stock.is_from_live_log && !file.is_new() {
        return Err(QueueDbError::Diverged { own: file.path().into(), stock: log.into() });
    }
    let is_successor = stock.handed_over == Some(file.counters().saves) && !file.is_new();
    let lineage = if is_successor { QueueLineage::Successor } else { QueueLineage::Unrelated };
    let imported = stock.clusters.iter().map(StockCluster::identity).collect();
    if lineage == QueueLineage::Unrelated {
        drop_known_clusters(&mut stock, file, own)?;
    }
    stock.check().map_err(|why| QueueDbError::import(log, why))?;
    let count: usize = stock.clusters.iter().map(|cluster| cluster.jobs.len()).sum();
    // The old contents are freed before the new ones are read, since either may be large.
    let changes = QueueChanges { imported, ..merge(&std::mem::take(own), stock, lineage) };
    file.save(&[&changes], ReserveUse::None)?;
    drop(changes);
    *own = file.load()?;

    let backup = log.with_added_extension(BACKUP_EXTENSION);
    fs::rename(log, &backup).and_then(|()| sync_folder(log)).map_err(|why| QueueDbError::export(log, why))?;
    info!("imports {count} jobs from {}, which is kept as {}", log.display(), backup.display());
    // It is usually not there.
    let _ = fs::remove_file(file.path().with_added_extension(FORMAT_1_MARK_EXTENSION));
    Ok(())
}

/// Leaves out the clusters that Eyrie has, or has had.
fn drop_known_clusters(stock: &mut StockContents, file: &QueueFile, own: &QueueContents) -> Result<(), QueueDbError> {
    let mut known = file.imported_clusters()?;
    // Eyrie's own clusters are there too if it once handed them over, and has since started without them.
    known.extend(own.clusters.iter().map(|(number, ad)| ClusterIdentity::of(*number, ad)));
    let format_1_time = format_1_import_time(file.path());
    stock.clusters.retain(|cluster| {
        let identity = cluster.identity();
        !known.contains(&identity) && format_1_time.is_none_or(|time| identity.submitted > time)
    });
    Ok(())
}

fn format_1_import_time(own: &Path) -> Option<i64> {
    Some(own.with_added_extension(FORMAT_1_MARK_EXTENSION).metadata().ok()?.mtime())
}

/// The changes that make one queue of the two.
fn merge(own: &QueueContents, stock: StockContents, lineage: QueueLineage) -> QueueChanges {
    let is_successor = lineage == QueueLineage::Successor;
    let mut changes =
        QueueChanges { next_cluster: own.next_cluster.max(stock.next_cluster), ..QueueChanges::default() };
    let kept_back = export::clusters_kept_back(own);
    let stock_ids: BTreeSet<u32> = stock.clusters.iter().map(|cluster| cluster.number).collect();
    for (number, jobs) in own.jobs_by_cluster() {
        let is_replaced = is_successor && !kept_back.contains(&number);
        if !is_replaced && !stock_ids.contains(&number) {
            continue;
        }
        changes.clusters.push((number, None));
        changes.jobs.extend(jobs.iter().map(|job| (job.id, None)));
        if !is_replaced && let Some(cluster) = own.clusters.get(&number) {
            renumber(number, cluster, jobs, &mut changes);
        }
    }
    for cluster in stock.clusters {
        let handed_over = own.clusters.get(&cluster.number).filter(|_| is_successor);
        cluster.add_to(&mut changes, handed_over);
    }
    // A queue that does not come from Eyrie's knows nothing of whom Eyrie has disabled.
    let disabled = own.users.iter().filter(|record| !stock.is_from_eyrie && !is_user_enabled(record));
    changes.users = Some(own.users.iter().chain(stock.users.iter()).chain(disabled).cloned().collect());
    changes
}

/// Gives a new id to a cluster of Eyrie's whose id a stock schedd has given out again. The stock schedd's cluster keeps it,
/// since that is the one that may be running, and that its user has last been told of.
fn renumber(former: u32, old_cluster: &Ad, jobs: &[StoredJob], changes: &mut QueueChanges) {
    let number = changes.next_cluster;
    changes.next_cluster += 1;
    warn!("a stock schedd has given out the cluster id {former} again, so Eyrie's cluster {former} is now {number}");
    let with_new_id = |mut ad: AdBuilder| {
        ad.set(attr::CLUSTER_ID, i64::from(number)).set("EyrieFormerClusterId", i64::from(former)).build()
    };
    let cluster = with_new_id(old_cluster.edit());
    for job in jobs {
        let mut ad = from_lines(Some(&cluster), &to_lines(job.ad.differences_from(old_cluster))).edit();
        let mut claim = job.claim.clone();
        if may_use_spool(&job.ad) && !status_of(&job.ad).is_final() {
            let id = job.id;
            let why = format!("It was job {id}, whose id and folder in SPOOL a stock schedd has given to another job");
            import::hold(&mut ad, &why);
            claim = None;
        }
        let row = JobRow { ad: with_new_id(ad), cluster: cluster.clone(), claim };
        changes.jobs.push((JobId { cluster: number, proc: job.id.proc }, Some(row)));
    }
    changes.clusters.push((number, Some(cluster)));
}

impl FoundLog {
    /// `own` is the file of Eyrie's own queue.
    fn at(log: &Path, own: &Path) -> io::Result<Self> {
        let file = match File::open(log) {
            Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Self::Missing),
            file => file?,
        };
        // A crash may leave any end to a live log, so its contents cannot tell whether a stock schedd has added to it.
        if starts_as_live_log(file)? && !may_have_let_stock_start(own) {
            return Ok(Self::Live);
        }
        Ok(if export::is_untouched(File::open(log)?)? { Self::Exported } else { Self::Stock })
    }
}
