//! What a tool has asked to be done to jobs that are in the queue.
//!
//! An order is saved first and carried out afterwards, so one that cannot be saved has no effect. The write that saves its
//! effects also strikes it off; until then, a restart carries it out again. Its JSON is part of the queue's format.

use eyrie_classad::Ad;
use eyrie_job::attr;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use crate::Schedd;
use crate::actions::Action;
use crate::job::{JobId, Status, code};
use crate::qmgmt::changes;
use crate::queue::{self, Queue, whole};

/// So many jobs or attributes are changed before others get a turn at the queue's lock.
const AT_ONCE: usize = 500;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Order {
    Act {
        action: Action,
        reason: String,
        subcode: i64,
        ids: JobSet,
    },
    Edit(Vec<Edit>),
    /// The jobs' input files are in the spool, so they are released.
    Spooled {
        ids: JobSet,
        started: i64,
        finished: i64,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Edit {
    pub(crate) cluster: u32,
    /// `None` for the cluster's own ad.
    pub(crate) proc: Option<u32>,
    /// A line for each change: `Name = value`, or a bare name to remove one.
    pub(crate) lines: String,
}

/// Job ids as runs of a cluster, a first and a last process. The removal of a large cluster then fits on a full disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobSet(Vec<[u32; 3]>);

impl Order {
    /// Whether it only stops jobs. That is how users make room, so it may use all the room that is kept in reserve.
    pub(crate) fn stops_jobs(&self) -> bool {
        matches!(self, Self::Act { action, .. } if *action != Action::Release)
    }
}

impl Schedd {
    /// Changes the queue in memory. Whoever gave the order was allowed to; jobs that it no longer suits are passed over.
    pub(crate) fn apply_order(&self, order: &Order) {
        let removal = self.settings().removal;
        match order {
            Order::Act { action, reason, subcode, ids } => {
                self.change_each(ids, |queue, id| action.apply(queue, id, reason, *subcode, removal));
            }
            Order::Edit(edits) => self.edit(edits),
            Order::Spooled { ids, started, finished } => self.change_each(ids, |queue, id| {
                let awaits_files = |job: &Ad| {
                    Status::of(job) == Status::Held && job.int(attr::HOLD_REASON_CODE) == Some(code::SPOOLING)
                };
                if queue.job(id).is_some_and(|job| awaits_files(&job.ad)) {
                    queue.change(id, |_, ad| _ = ad.set("StageInStart", *started).set("StageInFinish", *finished));
                    queue.release(id, "Data files spooled");
                }
            }),
        }
    }

    fn change_each(&self, ids: &JobSet, change: impl Fn(&mut Queue, JobId)) {
        let mut queue = self.queue.lock();
        for (count, id) in (1..).zip(ids.iter()) {
            change(&mut queue, id);
            if count % AT_ONCE == 0 {
                MutexGuard::bump(&mut queue);
            }
        }
    }

    fn edit(&self, edits: &[Edit]) {
        let mut queue = self.queue.lock();
        let mut done = 0;
        for edit in edits {
            let changes = Vec::from_iter(changes(&edit.lines));
            let job = edit.proc.map(|proc| JobId { cluster: edit.cluster, proc });
            let cluster = match job {
                Some(_) => queue.cluster(edit.cluster).cloned(),
                None => queue.change_cluster(edit.cluster, &changes),
            };
            let Some(cluster) = cluster else { continue };
            let ids = Vec::from_iter(queue.range(job.map_or(whole(edit.cluster), |id| id..=id)).map(|(id, _)| id));
            for id in ids {
                // A job cannot lack what its cluster has.
                let kept = |name| cluster.attribute(name).map(|_| "undefined");
                let own =
                    |ad: &mut _| changes.iter().for_each(|(name, text)| queue::apply((name, text.or(kept(name))), ad));
                match job {
                    Some(_) => _ = queue.change(id, |_, ad| own(ad)),
                    None => queue.inherit(id, &cluster, &changes),
                }
                done += changes.len();
                if done >= AT_ONCE {
                    done = 0;
                    MutexGuard::bump(&mut queue);
                }
            }
        }
    }
}

impl JobSet {
    pub(crate) fn iter(&self) -> impl Iterator<Item = JobId> {
        self.0.iter().flat_map(|&[cluster, first, last]| (first..=last).map(move |proc| JobId { cluster, proc }))
    }
}

impl FromIterator<JobId> for JobSet {
    fn from_iter<I: IntoIterator<Item = JobId>>(ids: I) -> Self {
        let mut runs = Vec::<[u32; 3]>::new();
        for id in ids {
            match runs.last_mut() {
                Some([cluster, _, last]) if *cluster == id.cluster && last.checked_add(1) == Some(id.proc) => {
                    *last += 1
                }
                _ => runs.push([id.cluster, id.proc, id.proc]),
            }
        }
        Self(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_stored_in_the_documented_form_and_names_the_same_jobs() {
        let ids = ["3.0", "3.1", "3.2", "3.7", "4.8"].map(|id| JobId::parse(id).unwrap());
        let set = JobSet::from_iter(ids);
        assert_eq!(Vec::from_iter(set.iter()), ids);
        let stored = r#"{"Act":{"action":"Remove","reason":"why","subcode":0,"ids":[[3,0,2],[3,7,7],[4,8,8]]}}"#;
        let order = Order::Act { action: Action::Remove, reason: "why".into(), subcode: 0, ids: set };
        assert_eq!(serde_json::from_str::<Order>(stored).unwrap(), order);
    }
}
