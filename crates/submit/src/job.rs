//! A submitted job: the ad that its cluster shares, and what the job adds to that.

use eyrie_classad::{Ad, Value};
use eyrie_job::attr;

/// A job is not of its cluster's universe.
#[derive(Debug, thiserror::Error)]
#[error("the jobs of one description must have one universe; submit these from a file of their own")]
pub(crate) struct MixedUniverses;

/// A job as a schedd keeps it.
#[derive(Clone, Debug)]
pub struct SubmittedJob {
    /// What the jobs of the cluster share.
    pub cluster: Ad,
    /// `ProcId`, `JobStatus`, and whatever differs from the cluster's ad.
    pub own: Ad,
}

impl SubmittedJob {
    /// Both ads in one.
    pub fn whole(&self) -> Ad {
        self.cluster.edit().merge(&self.own).build()
    }

    /// Splits a job's whole ad. The first job of a cluster gives it its `shared` ad.
    pub(crate) fn split(
        whole: &Ad,
        shared: &mut Option<Ad>,
        cluster: u32,
        process: u32,
    ) -> Result<Self, MixedUniverses> {
        let first = || {
            whole
                .edit()
                .set(attr::CLUSTER_ID, i64::from(cluster))
                .remove(attr::PROC_ID)
                .remove(attr::JOB_STATUS)
                .build()
        };
        let cluster = shared.get_or_insert_with(first).clone();
        if whole.int(attr::JOB_UNIVERSE) != cluster.int(attr::JOB_UNIVERSE) {
            return Err(MixedUniverses);
        }
        let mut own = Ad::builder();
        for attribute in whole.iter().filter(|attribute| !attribute.name().is(attr::CLUSTER_ID)) {
            if cluster.get(attribute.name()).is_none_or(|common| common.text() != attribute.text()) {
                own.copy(attribute.name().as_str(), attribute);
            }
        }
        // Or the job would inherit what only the first one asked for.
        for common in
            cluster.iter().filter(|common| whole.get(common.name()).is_none() && !common.name().is(attr::CLUSTER_ID))
        {
            own.set(common.name().as_str(), Value::Undefined);
        }
        Ok(Self { cluster, own: own.set(attr::PROC_ID, i64::from(process)).build() })
    }
}
