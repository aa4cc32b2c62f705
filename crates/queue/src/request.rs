//! What users have asked for, once it is on disk, as a sequence of small events.
//!
//! A [`UserChange`] is saved first and applied afterwards, so one that cannot be saved has no effect. The write that
//! saves its results also deletes it. Until then a restart applies it again.

use eyrie_classad::Ad;
use eyrie_job::JobId;
use serde::{Deserialize, Serialize};

use crate::action::QueueAction;
use crate::ad_edit::attribute_changes;
use crate::event::{JobEvent, QueueEvent};
use crate::job::SavedJob;
use crate::queue::JobQueue;
use crate::users::UserRecords;

/// A tool's request that has just been saved, or all that the database has when the schedd starts.
#[derive(Default)]
pub struct SavedRequest {
    pub clusters: Vec<(u32, Ad)>,
    pub jobs: Vec<SavedJob>,
    /// All the records, if any has changed.
    pub users: Option<UserRecords>,
    pub changes: Vec<UserChange>,
}

/// A change to jobs that are in the queue already. Its JSON is part of the database's format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum UserChange {
    Act {
        action: QueueAction,
        reason: String,
        subcode: i64,
        ids: JobIdRanges,
    },
    Edit(Vec<AdEdit>),
    /// The jobs' input files are in the spool, so the jobs are released.
    Spooled {
        ids: JobIdRanges,
        started: i64,
        finished: i64,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct AdEdit {
    pub cluster: u32,
    /// `None` for the cluster's own ad.
    pub proc: Option<u32>,
    /// A line for each change: `Name = value`, or a bare name to remove an attribute.
    pub lines: String,
}

/// Job ids as ranges of a cluster, a first and a last process. The removal of a large cluster then fits on a full disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobIdRanges(Vec<[u32; 3]>);

/// Whoever has a queue, applies events to it and carries out their effects. It may let others in between two events.
pub trait QueueDriver {
    fn queue(&self) -> &JobQueue;

    fn apply(&mut self, event: QueueEvent);
}

impl SavedRequest {
    /// Whoever made the request was allowed to. Jobs that a change no longer suits are passed over.
    pub fn apply_to(self, driver: &mut impl QueueDriver) {
        if let Some(users) = self.users {
            driver.apply(QueueEvent::UsersSaved(users));
        }
        for (number, ad) in &self.clusters {
            driver.apply(QueueEvent::ClusterSaved(*number, ad.clone()));
        }
        for job in self.jobs {
            driver.apply(QueueEvent::JobSaved(job));
        }
        for (number, _) in self.clusters {
            driver.apply(QueueEvent::ClusterClosed(number));
        }
        for change in &self.changes {
            change.apply_to(driver);
        }
    }
}

impl UserChange {
    /// Whether it only stops jobs. That is how users make room, so it may use all the disk that is kept in reserve.
    pub fn stops_jobs(&self) -> bool {
        matches!(self, Self::Act { action, .. } if *action != QueueAction::Release)
    }

    fn apply_to(&self, driver: &mut impl QueueDriver) {
        match self {
            Self::Act { action, reason, subcode, ids } => {
                for id in ids.iter() {
                    driver.apply(QueueEvent::Job(id, JobEvent::Action { action: *action, reason, subcode: *subcode }));
                }
            }
            Self::Edit(edits) => {
                for edit in edits {
                    edit.apply_to(driver);
                }
            }
            Self::Spooled { ids, started, finished } => {
                for id in ids.iter() {
                    driver.apply(QueueEvent::Job(id, JobEvent::Spooled { started: *started, finished: *finished }));
                }
            }
        }
    }
}

impl AdEdit {
    fn apply_to(&self, driver: &mut impl QueueDriver) {
        let cluster = self.cluster;
        let changes = &Vec::from_iter(attribute_changes(&self.lines));
        if let Some(proc) = self.proc {
            return driver.apply(QueueEvent::Job(JobId { cluster, proc }, JobEvent::Edited(changes)));
        }
        let Some(old_cluster) = &driver.queue().cluster_ad(cluster).cloned() else { return };
        driver.apply(QueueEvent::ClusterEdited(cluster, changes));
        for id in Vec::from_iter(driver.queue().jobs_of_cluster(cluster).map(|(id, _)| id)) {
            driver.apply(QueueEvent::Job(id, JobEvent::ClusterEdited { old_cluster, changes }));
        }
    }
}

impl JobIdRanges {
    pub fn iter(&self) -> impl Iterator<Item = JobId> {
        self.0.iter().flat_map(|&[cluster, first, last]| (first..=last).map(move |proc| JobId { cluster, proc }))
    }
}

impl FromIterator<JobId> for JobIdRanges {
    fn from_iter<I: IntoIterator<Item = JobId>>(ids: I) -> Self {
        let mut ranges = Vec::<[u32; 3]>::new();
        for id in ids {
            match ranges.last_mut() {
                Some([cluster, _, last]) if *cluster == id.cluster && last.checked_add(1) == Some(id.proc) => {
                    *last += 1
                }
                _ => ranges.push([id.cluster, id.proc, id.proc]),
            }
        }
        Self(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_stored_in_the_documented_form_and_names_the_same_jobs() {
        let ids = ["3.0", "3.1", "3.2", "3.7", "4.8"].map(|id| id.parse::<JobId>().unwrap());
        let ranges = JobIdRanges::from_iter(ids);
        assert_eq!(Vec::from_iter(ranges.iter()), ids);
        let stored = r#"{"Act":{"action":"Remove","reason":"why","subcode":0,"ids":[[3,0,2],[3,7,7],[4,8,8]]}}"#;
        let change = UserChange::Act { action: QueueAction::Remove, reason: "why".into(), subcode: 0, ids: ranges };
        assert_eq!(serde_json::from_str::<UserChange>(stored).unwrap(), change);
    }
}
