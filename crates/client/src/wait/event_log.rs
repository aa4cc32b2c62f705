//! How jobs ended, by their event log, for when the history does not say.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use eyrie_job::JobId;

use crate::summary::JobEnding;

const MAX_LINE_BYTES: u64 = 1 << 20;

const SUBMIT_EVENT: &str = "000";
const TERMINATED_EVENT: &str = "005";
const ABORTED_EVENT: &str = "009";

/// How the jobs of one cluster ended, by their process numbers. A log that cannot be read, or is not in the usual text
/// format, tells nothing.
pub(super) fn endings(log: &Path, cluster: u32) -> BTreeMap<u32, JobEnding> {
    // Opening a named pipe would block.
    if !log.is_file() {
        return BTreeMap::new();
    }
    File::open(log).map(|file| read(BufReader::new(file), cluster)).unwrap_or_default()
}

fn read(mut log: impl BufRead, cluster: u32) -> BTreeMap<u32, JobEnding> {
    let mut endings = BTreeMap::new();
    let mut terminated = None;
    let mut bytes = Vec::new();
    while log.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|length| length > 0) {
        let line = String::from_utf8_lossy(&bytes);
        if let Some(process) = terminated.take() {
            endings.extend(termination(&line).map(|ending| (process, ending)));
        }
        match heading(&line) {
            // An earlier queue may have given the same id to another job.
            Some((SUBMIT_EVENT, id)) if id.cluster == cluster => {
                endings.remove(&id.proc);
            }
            Some((TERMINATED_EVENT, id)) if id.cluster == cluster => terminated = Some(id.proc),
            Some((ABORTED_EVENT, id)) if id.cluster == cluster => {
                endings.insert(id.proc, JobEnding::Removed);
            }
            _ => {}
        }
        bytes.clear();
    }
    endings
}

/// Reads the event's number and the job's id from `005 (012.003.000) ...`.
fn heading(line: &str) -> Option<(&str, JobId)> {
    let (event, rest) = line.split_once(" (")?;
    let mut numbers = rest.split('.').map(|digits| digits.parse().ok());
    Some((event, JobId { cluster: numbers.next()??, proc: numbers.next()?? }))
}

fn termination(line: &str) -> Option<JobEnding> {
    let number_after = |start| line.trim().strip_prefix(start)?.strip_suffix(')')?.parse().ok();
    let exit_code = number_after("(1) Normal termination (return value ").map(JobEnding::ExitCode);
    exit_code.or_else(|| number_after("(0) Abnormal termination (signal ").map(JobEnding::Signal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_job_of_an_id_counts() {
        let log = "\
005 (012.003.000) 2026-01-01 10:00:00 Job terminated.\n\t(1) Normal termination (return value 0)\n...
000 (012.003.000) 2026-01-02 10:00:00 Job submitted from host: <10.0.0.1:9618>\n...
004 (012.003.000) 2026-01-02 10:00:01 Job was evicted.\n\t(1) Normal termination (return value 0)\n...
005 (012.000.000) 2026-01-02 10:00:02 Job terminated.\n\t(1) Normal termination (return value 7)\n...
005 (012.001.000) 2026-01-02 10:00:02 Job terminated.\n\t(0) Abnormal termination (signal 9)\n...
009 (012.002.000) 2026-01-02 10:00:03 Job was aborted.\n...
009 (013.000.000) 2026-01-02 10:00:03 Job was aborted.\n...
";
        let expected = [(0, JobEnding::ExitCode(7)), (1, JobEnding::Signal(9)), (2, JobEnding::Removed)];
        assert_eq!(read(log.as_bytes(), 12), expected.into());
    }
}
