//! How a user names jobs on the command line.

use std::fmt::{self, Display};
use std::str::FromStr;

use eyrie_classad::Ad;
use eyrie_job::JobId;
use serde::{Deserialize, Serialize};

/// One job, written `12.0`, or all the jobs of a cluster, written `12`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct JobOrCluster {
    pub cluster: u32,
    /// `None` for the whole cluster.
    pub process: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("expected a job such as 12.0, or a cluster such as 12")]
pub struct BadJobOrCluster;

impl JobOrCluster {
    /// The job that an ad describes.
    pub fn of(job: &Ad) -> Option<Self> {
        JobId::of(job).map(Self::from)
    }
}

impl From<JobId> for JobOrCluster {
    fn from(id: JobId) -> Self {
        Self { cluster: id.cluster, process: Some(id.proc) }
    }
}

impl FromStr for JobOrCluster {
    type Err = BadJobOrCluster;

    fn from_str(text: &str) -> Result<Self, BadJobOrCluster> {
        let number = |text: &str| text.parse().map_err(|_| BadJobOrCluster);
        match text.split_once('.') {
            Some((cluster, process)) => Ok(Self { cluster: number(cluster)?, process: Some(number(process)?) }),
            None => Ok(Self { cluster: number(text)?, process: None }),
        }
    }
}

impl Display for JobOrCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cluster)?;
        self.process.map_or(Ok(()), |process| write!(f, ".{process}"))
    }
}
