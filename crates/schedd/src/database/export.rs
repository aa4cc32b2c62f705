//! Writing a `job_queue.log` for a stock schedd to start from.
//!
//! Its last line has a checksum of the others. A stock schedd that changes anything appends to the file or rewrites it,
//! so a file whose checksum still holds has nothing new.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use eyrie_classad::Ad;
use eyrie_host::now;
use eyrie_job::{RunsOn, attr};
use eyrie_queue::{ClaimedSlot, UserRecords, status_of};

use super::log_writer::{HEADER_KEY, JOB_TYPES, LogWriter, NEXT_CLUSTER_NUM, cluster_key, replace_log};
use super::records::{QueueContents, StoredJob};

/// The attribute of the header ad that has the count of saves at which the jobs were written. A stock schedd keeps it.
pub(super) const HANDED_OVER: &str = "EyrieHandedOver";
/// The attribute of the header ad that the last line sets.
pub(super) const CHECKSUM: &str = "EyrieChecksum";

/// Replaces the file with one that has the queue as it is after `saves` saves.
pub(super) fn write_with_jobs(path: &Path, contents: &QueueContents, saves: i64) -> io::Result<()> {
    replace_log(path, |log| {
        write_start(log, contents.next_cluster, &contents.users)?;
        log.set(HEADER_KEY, HANDED_OVER, &saves.to_string())?;
        let kept_back = clusters_kept_back(contents);
        for (number, jobs) in contents.jobs_by_cluster().filter(|(number, _)| !kept_back.contains(number)) {
            let Some(cluster) = contents.clusters.get(&number) else { continue };
            log.new_ad(&cluster_key(number), JOB_TYPES, cluster.iter())?;
            for job in jobs {
                write_job(log, job, cluster)?;
            }
        }
        write_checksum(log, log.checksum())
    })?;
    Ok(())
}

pub(super) fn write_without_jobs(path: &Path, next_cluster: u32, users: &UserRecords) -> io::Result<()> {
    replace_log(path, |log| {
        write_start(log, next_cluster, users)?;
        write_checksum(log, log.checksum())
    })?;
    Ok(())
}

/// Whether the file is as one of the two functions above left it.
pub(super) fn is_untouched(file: File) -> io::Result<bool> {
    let mut reader = BufReader::new(file);
    let mut hasher = crc32fast::Hasher::new();
    let mut line = Vec::new();
    loop {
        reader.read_until(b'\n', &mut line)?;
        if reader.fill_buf()?.is_empty() {
            let mut expected = LogWriter::new(Vec::new());
            write_checksum(&mut expected, hasher.finalize())?;
            return Ok(line == expected.into_output());
        }
        hasher.update(&line);
        line.clear();
    }
}

/// The clusters that are not handed over: those with an EC2 instance, for which a stock schedd would start another.
pub(super) fn clusters_kept_back(contents: &QueueContents) -> BTreeSet<u32> {
    let launched = contents.jobs.iter().filter(|job| job.claim.is_some() && RunsOn::of(&job.ad) == RunsOn::Ec2);
    launched.map(|job| job.id.cluster).collect()
}

fn write_start(log: &mut LogWriter<impl Write>, next_cluster: u32, users: &UserRecords) -> io::Result<()> {
    log.new_ad(HEADER_KEY, JOB_TYPES, [])?;
    log.set(HEADER_KEY, NEXT_CLUSTER_NUM, &next_cluster.to_string())?;
    log.new_user_records(users)
}

fn write_job(log: &mut LogWriter<impl Write>, job: &StoredJob, cluster: &Ad) -> io::Result<()> {
    let key = job.id.to_string();
    log.new_ad(&key, JOB_TYPES, job.ad.differences_from(cluster))?;
    if status_of(&job.ad).is_running()
        && let Some(claim) = job.claim.clone().and_then(ClaimedSlot::parse)
    {
        // With these a stock schedd reconnects to the job. In its syntax only a quote is escaped.
        for (name, text) in [(attr::STARTD_IP_ADDR, claim.startd()), ("ClaimId", claim.claim_id())] {
            log.set(&key, name, &format!("\"{}\"", text.replace('"', "\\\"")))?;
        }
        log.set(&key, "LastJobLeaseRenewal", &now().to_string())?;
    }
    Ok(())
}

fn write_checksum(log: &mut LogWriter<impl Write>, checksum: u32) -> io::Result<()> {
    log.set(HEADER_KEY, CHECKSUM, &checksum.to_string())
}
