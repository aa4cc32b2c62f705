//! The changes that a tool has asked for and not yet committed. Nobody else sees them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use eyrie_classad::AdBuilder;
use eyrie_queue::{apply_change, attribute_changes};

use super::call::QueueAdKey;
use super::refusal::{MAX_AD_BYTES, MAX_ATTRIBUTES, QmgmtRefusal};
use crate::access::Caller;

/// For all open transactions together. A million jobs take about a quarter of it.
const MAX_STAGED_BYTES: usize = 1 << 30;
/// About what an entry of a transaction takes beside its text.
const ENTRY_BYTES: usize = 128;
/// What a line takes beside its name and its value.
const LINE_BYTES: usize = 4;

/// The bytes that all of a schedd's open transactions hold.
#[derive(Clone, Default)]
pub(crate) struct TransactionBudget(Arc<AtomicUsize>);

pub(super) struct QueueTransaction {
    new_clusters: BTreeMap<u32, NewCluster>,
    /// A line for each change: `Name = value`, or a bare name to remove one. Each new job and cluster has an entry.
    edits: BTreeMap<QueueAdKey, String>,
    new_jobs: i64,
    /// The first refusal that the tool did not wait to hear.
    deferred_refusal: Option<QmgmtRefusal>,
    budget: TransactionBudget,
    bytes: usize,
}

struct NewCluster {
    submitter: Caller,
    next_proc: u32,
}

/// A new cluster and its jobs, as the tool has described them.
pub(super) struct StagedCluster {
    pub(super) number: u32,
    pub(super) submitter: Caller,
    pub(super) lines: String,
    /// Each job's process id and lines.
    pub(super) jobs: Vec<(u32, String)>,
}

impl QueueTransaction {
    pub(super) fn new(budget: &TransactionBudget) -> Self {
        Self {
            new_clusters: BTreeMap::new(),
            edits: BTreeMap::new(),
            new_jobs: 0,
            deferred_refusal: None,
            budget: budget.clone(),
            bytes: 0,
        }
    }

    /// `take_id` gives the cluster's id. It is called only if there is room for the cluster.
    pub(super) fn add_cluster(
        &mut self,
        submitter: Caller,
        take_id: impl FnOnce() -> Option<u32>,
    ) -> Result<u32, QmgmtRefusal> {
        self.charge(2 * ENTRY_BYTES)?;
        let number = take_id().ok_or(QmgmtRefusal::NoClusterId)?;
        self.new_clusters.insert(number, NewCluster { submitter, next_proc: 0 });
        self.edits.insert(QueueAdKey::of_cluster(number), String::new());
        Ok(number)
    }

    /// Gives the new job's process id.
    pub(super) fn add_job(&mut self, cluster: u32) -> Result<u32, QmgmtRefusal> {
        self.charge(ENTRY_BYTES)?;
        let new_cluster = self.new_clusters.get_mut(&cluster).ok_or(QmgmtRefusal::ClusterNotOpen)?;
        let proc = new_cluster.next_proc;
        new_cluster.next_proc += 1;
        self.edits.insert(QueueAdKey { cluster, proc: Some(proc) }, String::new());
        self.new_jobs += 1;
        Ok(proc)
    }

    /// Sets an attribute, or with no value removes it. The caller has checked that it may.
    pub(super) fn add_change(&mut self, key: QueueAdKey, name: &str, value: Option<&str>) -> Result<(), QmgmtRefusal> {
        let value_bytes = value.map_or(0, str::len);
        if self.edits.get(&key).map_or(0, String::len) + value_bytes > MAX_AD_BYTES {
            return Err(QmgmtRefusal::AdTooLarge);
        }
        self.charge(name.len() + value_bytes + if self.makes_cluster(key.cluster) { LINE_BYTES } else { ENTRY_BYTES })?;
        let lines = self.edits.entry(key).or_default();
        match value {
            Some(value) => lines.extend([name, " = ", value, "\n"]),
            None => lines.extend([name, "\n"]),
        }
        Ok(())
    }

    /// Takes back a job or a cluster that this transaction made. Others are removed with `condor_rm`.
    pub(super) fn destroy(&mut self, key: QueueAdKey) -> Result<(), QmgmtRefusal> {
        if !self.makes_cluster(key.cluster) {
            return Err(QmgmtRefusal::AlreadyCommitted);
        }
        if key.proc.is_some() {
            self.edits.remove(&key);
        } else {
            self.new_clusters.remove(&key.cluster);
            self.edits.extract_if(keys_of_cluster(key.cluster), |_, _| true).for_each(drop);
        }
        Ok(())
    }

    /// Keeps a refusal for the commit to report, unless there is an earlier one.
    pub(super) fn defer_refusal(&mut self, refusal: QmgmtRefusal) {
        self.deferred_refusal.get_or_insert(refusal);
    }

    pub(super) fn makes_cluster(&self, cluster: u32) -> bool {
        self.new_clusters.contains_key(&cluster)
    }

    /// Whether the job or the cluster is new in this transaction.
    pub(super) fn makes(&self, key: QueueAdKey) -> bool {
        self.makes_cluster(key.cluster) && self.edits.contains_key(&key)
    }

    pub(super) fn submitter_of(&self, cluster: u32) -> Option<&Caller> {
        Some(&self.new_clusters.get(&cluster)?.submitter)
    }

    /// The submitter of each new cluster.
    pub(super) fn submitters(&self) -> impl Iterator<Item = &Caller> {
        self.new_clusters.values().map(|cluster| &cluster.submitter)
    }

    pub(super) fn new_jobs(&self) -> i64 {
        self.new_jobs
    }

    /// Makes the changes to the key's cluster, and then those to the key itself.
    pub(super) fn apply_to(&self, key: QueueAdKey, ad: &mut AdBuilder) {
        for lines in [QueueAdKey::of_cluster(key.cluster), key].iter().filter_map(|key| self.edits.get(key)) {
            for change in attribute_changes(lines) {
                apply_change(change, ad);
            }
        }
    }

    /// Gives the refusal that the tool has not heard, or one for an ad with too many attributes.
    pub(super) fn check_complete(&mut self) -> Result<(), QmgmtRefusal> {
        if let Some(refusal) = self.deferred_refusal.take() {
            return Err(refusal);
        }
        let count_lines = |lines: &String| memchr::memchr_iter(b'\n', lines.as_bytes()).count();
        if self.edits.values().any(|lines| count_lines(lines) > MAX_ATTRIBUTES) {
            return Err(QmgmtRefusal::TooManyAttributes);
        }
        Ok(())
    }

    /// Takes out the next new cluster, with its jobs.
    pub(super) fn take_new_cluster(&mut self) -> Option<StagedCluster> {
        let (number, NewCluster { submitter, .. }) = self.new_clusters.pop_first()?;
        let mut staged = StagedCluster { number, submitter, lines: String::new(), jobs: Vec::new() };
        for (key, lines) in self.edits.extract_if(keys_of_cluster(number), |_, _| true) {
            match key.proc {
                Some(proc) => staged.jobs.push((proc, lines)),
                None => staged.lines = lines,
            }
        }
        Some(staged)
    }

    /// Takes out what is left once the new clusters are taken: the edits of jobs and clusters that are queued.
    pub(super) fn take_edits(&mut self) -> BTreeMap<QueueAdKey, String> {
        std::mem::take(&mut self.edits)
    }

    /// Each transaction may take half of what is left, so that one cannot shut the others out.
    fn charge(&mut self, bytes: usize) -> Result<(), QmgmtRefusal> {
        let add_if_fits =
            |staged: usize| (staged + self.bytes + 2 * bytes <= MAX_STAGED_BYTES).then_some(staged + bytes);
        self.budget.0.fetch_update(Relaxed, Relaxed, add_if_fits).map_err(|_| QmgmtRefusal::OverBudget)?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for QueueTransaction {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

fn keys_of_cluster(cluster: u32) -> RangeInclusive<QueueAdKey> {
    QueueAdKey::of_cluster(cluster)..=QueueAdKey { cluster, proc: Some(u32::MAX) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_that_asks_for_too_much_is_refused_and_leaves_room_for_others() {
        let budget = TransactionBudget::default();
        let mut greedy = QueueTransaction::new(&budget);
        let mut other = QueueTransaction::new(&budget);
        let granted = (0..2000).filter(|_| greedy.charge(1 << 20).is_ok()).count();
        assert!(granted == 512 && other.charge(100 << 20).is_ok());
        drop(greedy);
        drop(other);
        assert_eq!(budget.0.load(Relaxed), 0);
    }

    #[test]
    fn new_clusters_come_out_without_their_destroyed_jobs_and_leave_the_edits_of_queued_ones() {
        let mut transaction = QueueTransaction::new(&TransactionBudget::default());
        let queued = QueueAdKey { cluster: 3, proc: Some(0) };
        let new_job = |proc| QueueAdKey { cluster: 7, proc: Some(proc) };
        transaction.add_cluster(Caller::ordinary_user("alice@here".into()), || Some(7)).unwrap();
        for proc in 0..2 {
            assert_eq!(transaction.add_job(7).unwrap(), proc);
        }
        transaction.add_change(QueueAdKey::of_cluster(7), "A", Some("1")).unwrap();
        transaction.add_change(new_job(1), "B", Some("2")).unwrap();
        transaction.add_change(queued, "C", None).unwrap();
        transaction.destroy(new_job(0)).unwrap();
        assert!(matches!(transaction.destroy(queued), Err(QmgmtRefusal::AlreadyCommitted)));

        let staged = transaction.take_new_cluster().unwrap();
        assert_eq!(staged.lines, "A = 1\n");
        assert_eq!(staged.jobs, [(1, "B = 2\n".to_owned())]);
        assert!(transaction.take_new_cluster().is_none());
        assert_eq!(transaction.take_edits(), BTreeMap::from([(queued, "C\n".to_owned())]));
    }
}
