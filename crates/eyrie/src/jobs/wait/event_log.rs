//! How jobs ended, by their event log, for when the history does not say.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use crate::jobs::record::Ending;

const LONGEST_LINE: u64 = 1 << 20;

/// By process, for one cluster. A log that cannot be read, or is not in the usual text format, tells nothing.
pub(super) fn endings(log: &Path, cluster: u32) -> BTreeMap<u32, Ending> {
    let file = Some(log).filter(|log| log.is_file()).and_then(|log| File::open(log).ok());
    file.map(|file| read(BufReader::new(file), cluster)).unwrap_or_default()
}

fn read(mut log: impl BufRead, cluster: u32) -> BTreeMap<u32, Ending> {
    let mut endings = BTreeMap::new();
    let mut terminated = None;
    let mut bytes = Vec::new();
    while log.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).is_ok_and(|length| length > 0) {
        let line = String::from_utf8_lossy(&bytes);
        if let Some(process) = terminated.take() {
            endings.extend(termination(&line).map(|ending| (process, ending)));
        }
        match heading(&line).filter(|&(_, of, _)| of == cluster) {
            // An earlier queue may have given the same id to another job.
            Some(("000", _, process)) => drop(endings.remove(&process)),
            Some(("005", _, process)) => terminated = Some(process),
            Some(("009", _, process)) => drop(endings.insert(process, Ending::Removed)),
            _ => {}
        }
        bytes.clear();
    }
    endings
}

/// The event's number, the cluster and the process in `005 (012.003.000) ...`.
fn heading(line: &str) -> Option<(&str, u32, u32)> {
    let (event, rest) = line.split_once(" (")?;
    let mut numbers = rest.split('.').map(|digits| digits.parse().ok());
    Some((event, numbers.next()??, numbers.next()??))
}

fn termination(line: &str) -> Option<Ending> {
    let number_after = |start| line.trim().strip_prefix(start)?.strip_suffix(')')?.parse().ok();
    let exit_code = number_after("(1) Normal termination (return value ").map(Ending::ExitCode);
    exit_code.or_else(|| number_after("(0) Abnormal termination (signal ").map(Ending::Signal))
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
        let expected = [(0, Ending::ExitCode(7)), (1, Ending::Signal(9)), (2, Ending::Removed)];
        assert_eq!(read(log.as_bytes(), 12), expected.into());
    }
}
