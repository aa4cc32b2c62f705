//! A job's id: its cluster, and its process within the cluster.

use std::fmt;
use std::str::FromStr;

use eyrie_classad::Ad;

use crate::attr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId {
    pub cluster: u32,
    pub proc: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a job's id; write one like 12.0")]
pub struct BadJobId(String);

impl JobId {
    /// `None` if a number is negative, or too large for HTCondor's 32-bit ids.
    pub fn new(cluster: i64, proc: i64) -> Option<Self> {
        let number = |number| i32::try_from(number).ok()?.try_into().ok();
        Some(Self { cluster: number(cluster)?, proc: number(proc)? })
    }

    /// From the ad's `ClusterId` and `ProcId`.
    pub fn of(job: &Ad) -> Option<Self> {
        Self::new(job.int(attr::CLUSTER_ID)?, job.int(attr::PROC_ID)?)
    }
}

impl FromStr for JobId {
    type Err = BadJobId;

    fn from_str(text: &str) -> Result<Self, BadJobId> {
        let numbers = text.split_once('.').and_then(|(cluster, proc)| cluster.parse().ok().zip(proc.parse().ok()));
        numbers.and_then(|(cluster, proc)| Self::new(cluster, proc)).ok_or_else(|| BadJobId(text.into()))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.cluster, self.proc)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_as_it_prints_and_has_two_numbers_of_31_bits() {
        assert_eq!("12.3".parse::<JobId>().unwrap().to_string(), "12.3");
        for text in ["12", "12.", "12.-1", "2147483648.0", "1.2.3", ""] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
    }
}
