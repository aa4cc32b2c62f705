//! The live `job_queue.log`: a copy of the queue in HTCondor's format, for programs that follow that file.
//!
//! Each save of the database appends one transaction. The copy has no claim ids, and is not synced, so it is no queue to
//! start from: Eyrie never imports it, and `spool_version` keeps a stock schedd from starting while it is there.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_classad::{Ad, Attribute, is_private};
use eyrie_host::Instant;
use eyrie_job::{JobId, attr};
use eyrie_queue::UserRecords;
use tracing::{error, info};

use super::log_writer::{HEADER_KEY, JOB_TYPES, LogWriter, NEXT_CLUSTER_NUM, cluster_key, replace_log};
use super::records::{QueueChanges, QueueContents};

/// The attribute of the header ad that marks a live log. A stock schedd would keep it.
pub(super) const LIVE_LOG_MARK: &str = "EyrieLiveLog";
/// The log is compacted once more has been appended than this, and than it had after its last compaction.
const MIN_BYTES_BEFORE_COMPACTION: u64 = 32 << 20;
/// How long after a failure the log is written anew.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct LiveLog {
    path: PathBuf,
    queue: LoggedQueue,
    state: LiveLogState,
}

enum LiveLogState {
    Unwritten,
    UpToDate {
        file: File,
        bytes_until_compaction: u64,
    },
    /// The file lacks a transaction, so nothing more may be appended to it.
    Behind {
        retry_at: Instant,
    },
}

/// The queue as of the latest save. Its ads share their storage with those of the queue itself.
struct LoggedQueue {
    next_cluster: u32,
    users: UserRecords,
    clusters: BTreeMap<u32, Ad>,
    jobs: BTreeMap<JobId, Ad>,
}

/// Whether the file starts as a live log does. That part is synced, so no crash can garble it.
pub(super) fn starts_as_live_log(file: File) -> io::Result<bool> {
    let mut start = BufReader::new(file.take(200));
    start.skip_until(b'\n')?;
    let mut expected = LogWriter::new(Vec::new());
    write_mark(&mut expected)?;
    Ok(start.fill_buf()?.starts_with(&expected.into_output()))
}

impl LiveLog {
    /// Writes nothing until [`Self::rewrite`] is called.
    pub(super) fn new(path: &Path, contents: &QueueContents) -> Self {
        let queue = LoggedQueue {
            next_cluster: contents.next_cluster,
            users: contents.users.clone(),
            clusters: contents.clusters.clone(),
            jobs: contents.jobs.iter().map(|job| (job.id, job.ad.clone())).collect(),
        };
        Self { path: path.into(), queue, state: LiveLogState::Unwritten }
    }

    /// Appends the changes of one save, as one transaction.
    pub(super) fn append(&mut self, saved: &[&QueueChanges]) {
        let transaction = self.queue.apply(saved);
        let LiveLogState::UpToDate { file, bytes_until_compaction } = &mut self.state else { return };
        let appended = transaction.and_then(|transaction| {
            eyrie_host::disk::before_write(&self.path)?;
            *bytes_until_compaction = bytes_until_compaction.saturating_sub(transaction.len() as u64);
            file.write_all(&transaction)
        });
        if let Err(why) = appended {
            self.fall_behind(&why);
        }
    }

    pub(super) fn is_up_to_date(&self) -> bool {
        matches!(self.state, LiveLogState::UpToDate { .. })
    }

    /// Whether the file is due to be compacted, or to catch up after a failure.
    pub(super) fn needs_rewrite(&self) -> bool {
        match self.state {
            LiveLogState::Unwritten => true,
            LiveLogState::UpToDate { bytes_until_compaction, .. } => bytes_until_compaction == 0,
            LiveLogState::Behind { retry_at } => Instant::now() >= retry_at,
        }
    }

    /// Replaces the file with one that holds the queue as it is now.
    pub(super) fn rewrite(&mut self) -> io::Result<()> {
        let file = replace_log(&self.path, |log| self.queue.write_whole(log))?;
        let bytes_until_compaction = file.metadata()?.len().max(MIN_BYTES_BEFORE_COMPACTION);
        if matches!(self.state, LiveLogState::Behind { .. }) {
            info!("{} is up to date again", self.path.display());
        }
        self.state = LiveLogState::UpToDate { file, bytes_until_compaction };
        Ok(())
    }

    /// Stops appending, until a later [`Self::rewrite`] succeeds.
    pub(super) fn fall_behind(&mut self, why: &io::Error) {
        if !matches!(self.state, LiveLogState::Behind { .. }) {
            error!("cannot write {}: {why}; its readers see no changes until the disk is mended", self.path.display());
        }
        self.state = LiveLogState::Behind { retry_at: Instant::now() + RETRY_INTERVAL };
    }
}

impl LoggedQueue {
    fn write_whole(&self, log: &mut LogWriter<impl Write>) -> io::Result<()> {
        write_mark(log)?;
        log.set(HEADER_KEY, NEXT_CLUSTER_NUM, &self.next_cluster.to_string())?;
        log.new_user_records(&self.users)?;
        for (number, cluster) in &self.clusters {
            log.new_ad(&cluster_key(*number), JOB_TYPES, cluster.iter().filter(is_public))?;
        }
        for (id, job) in &self.jobs {
            write_new_job(log, *id, job, self.clusters.get(&id.cluster))?;
        }
        Ok(())
    }

    /// Takes in the changes, and gives them as a transaction, which is empty if they touch no ad.
    fn apply(&mut self, saved: &[&QueueChanges]) -> io::Result<Vec<u8>> {
        let mut operations = LogWriter::new(Vec::new());
        for changes in saved {
            self.apply_changes(changes, &mut operations)?;
        }
        let operations = operations.into_output();
        let mut transaction = Vec::new();
        if !operations.is_empty() {
            LogWriter::new(&mut transaction).begin_transaction()?;
            transaction.extend(operations);
            LogWriter::new(&mut transaction).end_transaction()?;
        }
        Ok(transaction)
    }

    fn apply_changes(&mut self, changes: &QueueChanges, log: &mut LogWriter<Vec<u8>>) -> io::Result<()> {
        if changes.next_cluster > self.next_cluster {
            self.next_cluster = changes.next_cluster;
            log.set(HEADER_KEY, NEXT_CLUSTER_NUM, &self.next_cluster.to_string())?;
        }
        if let Some(users) = &changes.users {
            log.destroy_user_records(&self.users)?;
            log.new_user_records(users)?;
            self.users = users.clone();
        }
        let mut edited_clusters = BTreeMap::new();
        for (number, cluster) in &changes.clusters {
            let Some(cluster) = cluster else { continue };
            let key = cluster_key(*number);
            match self.clusters.insert(*number, cluster.clone()) {
                None => log.new_ad(&key, JOB_TYPES, cluster.iter().filter(is_public))?,
                Some(old) => {
                    write_differences(log, &key, &old, cluster)?;
                    edited_clusters.insert(*number, old);
                }
            }
        }
        for (id, job) in &changes.status_changes {
            self.update_job(*id, job, log)?;
        }
        for (id, row) in &changes.jobs {
            let Some(row) = row else {
                if self.jobs.remove(id).is_some() {
                    log.destroy_ad(&id.to_string())?;
                }
                continue;
            };
            self.update_job(*id, &row.ad, log)?;
            if let Some(old_cluster) = edited_clusters.get(&id.cluster) {
                // A reader would take the cluster's new value for a job that has kept the old one.
                let kept = row
                    .cluster
                    .differences_from(old_cluster)
                    .into_iter()
                    .filter_map(|edited| row.ad.get(edited.name()).filter(|own| own.text() != edited.text()));
                write_attributes(log, &id.to_string(), kept.collect())?;
            }
        }
        for (number, cluster) in &changes.clusters {
            if cluster.is_none() && self.clusters.remove(number).is_some() {
                log.destroy_ad(&cluster_key(*number))?;
            }
        }
        Ok(())
    }

    fn update_job(&mut self, id: JobId, job: &Ad, log: &mut LogWriter<Vec<u8>>) -> io::Result<()> {
        match self.jobs.insert(id, job.clone()) {
            None => write_new_job(log, id, job, self.clusters.get(&id.cluster)),
            Some(old) if old.is(job) => Ok(()),
            Some(old) => write_differences(log, &id.to_string(), &old, job),
        }
    }
}

fn write_mark(log: &mut LogWriter<impl Write>) -> io::Result<()> {
    log.new_ad(HEADER_KEY, JOB_TYPES, [])?;
    log.set(HEADER_KEY, LIVE_LOG_MARK, "true")
}

fn write_new_job(log: &mut LogWriter<impl Write>, id: JobId, job: &Ad, cluster: Option<&Ad>) -> io::Result<()> {
    let key = id.to_string();
    log.new_ad(&key, JOB_TYPES, [])?;
    write_attributes(log, &key, cluster.map_or_else(|| job.iter().collect(), |cluster| job.differences_from(cluster)))
}

fn write_differences(log: &mut LogWriter<impl Write>, key: &str, old: &Ad, new: &Ad) -> io::Result<()> {
    for removed in old.iter().filter(|attribute| new.get(attribute.name()).is_none()) {
        log.delete(key, removed.name().as_str())?;
    }
    write_attributes(log, key, new.differences_from(old))
}

/// `JobStatus` comes last, so that a reader who waits for it has seen all that goes with it.
fn write_attributes(log: &mut LogWriter<impl Write>, key: &str, mut attributes: Vec<Attribute>) -> io::Result<()> {
    attributes.sort_by_key(|attribute| attribute.name().is(attr::JOB_STATUS));
    for attribute in attributes.into_iter().filter(is_public) {
        log.set(key, attribute.name().as_str(), attribute.text())?;
    }
    Ok(())
}

fn is_public(attribute: &Attribute) -> bool {
    !is_private(attribute.name().as_str())
}
