//! Checks that an annex's instances join the pool, so that a broken image does not run up a bill.
//!
//! An annex is a cluster of EC2 jobs whose instances start a startd. A job whose instance does not join is held, and
//! after several of those so are the jobs that wait to be launched.

use std::time::Duration;

use eyrie_classad::{Ad, Value};
use eyrie_ec2::Ec2Instance;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_host::now;
use eyrie_job::{JobId, attr};
use eyrie_wire::Command;

use super::fleet::{Ec2Job, Fleet};
use super::join_watch::join_timeout;

const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// So many failures in a row stop an annex's launches, however many of its instances have joined.
const MAX_FAILURES: usize = 10;
/// An annex launches no more than this until one instance has joined. EC2 admits just so many at once, and saves up
/// for the next ones meanwhile, so a sound annex loses no time.
const MAX_UNPROVEN_LAUNCHES: usize = eyrie_ec2::LAUNCH_BURST as usize;
const SLOT_INSTANCE_ID: &str = "EC2InstanceID";

impl Fleet {
    /// Asks the collector about each annex that has an instance still to come.
    pub(super) async fn note_joined_instances(&mut self) {
        let mut awaited = HashMap::<u32, Vec<JobId>>::default();
        for id in self.jobs_where(|id, _| self.awaits_join(id) && self.is_wanted(id)) {
            awaited.entry(id.cluster).or_default().push(id);
        }
        self.joins.is_collector_silent = false;
        for (cluster, ids) in awaited {
            let Some(slots) = self.query_annex_slots(&self.jobs[&ids[0]].taken.ad).await else {
                self.joins.is_collector_silent = true;
                self.joins.blind_until = now();
                return;
            };
            for id in self.jobs_shown_by(&slots, cluster, ids) {
                self.update_record(id, |record| record.has_joined = true);
                self.joins.failures.remove(&cluster);
            }
        }
    }

    pub(super) fn hold_if_failed_to_join(&mut self, id: JobId, instance: &Ec2Instance) {
        let Ec2Job { taken, record } = &self.jobs[&id];
        if let Some(launch) = &record.launch
            && !record.has_joined
            && self.is_wanted(id)
            && let Some(why) = self.joins.failure(&taken.ad, launch.first_sent, instance, now())
        {
            self.hold(id, &why);
            *self.joins.failures.entry(id.cluster).or_default() += 1;
        }
    }

    /// Holds the waiting jobs of each annex whose instances keep failing. Releasing them tries again.
    pub(super) fn halt_failing_annexes(&mut self) {
        for (cluster, failures) in std::mem::take(&mut self.joins.failures) {
            let joined = self.jobs_where(|id, record| id.cluster == cluster && record.has_joined).len();
            if failures <= joined && failures < MAX_FAILURES {
                self.joins.failures.insert(cluster, failures);
                continue;
            }
            for id in self.jobs_where(|id, record| id.cluster == cluster && record.launch.is_none()) {
                self.hold(id, "It is not launched, since other instances failed to join; release it to try again");
            }
        }
    }

    /// Takes out of `ids` the jobs that must wait until an instance of their annex has joined.
    pub(super) fn limit_unproven_annexes(&self, ids: &mut Vec<JobId>) {
        let mut launched = HashMap::<u32, usize>::default();
        let mut proven = HashSet::default();
        for (id, job) in &self.jobs {
            if job.record.launch.is_some() {
                *launched.entry(id.cluster).or_default() += 1;
            }
            if job.record.has_joined {
                proven.insert(id.cluster);
            }
        }
        ids.retain(|id| {
            if self.is_launched(*id) || proven.contains(&id.cluster) || join_timeout(&self.jobs[id].taken.ad).is_none()
            {
                return true;
            }
            let count = launched.entry(id.cluster).or_default();
            *count += 1;
            if *count == MAX_UNPROVEN_LAUNCHES + 1 {
                self.note_problem(*id, "More are launched once the collector shows that an instance has joined");
            }
            *count <= MAX_UNPROVEN_LAUNCHES
        });
    }

    /// Gives one slot for each instance of the job's annex. `None` if the collector does not answer.
    async fn query_annex_slots(&self, job: &Ad) -> Option<Vec<Ad>> {
        let annex = job.string(attr::EYRIE_ANNEX).unwrap_or_default();
        let requirements = format!("GLIDEIN_Site =?= {} && SlotID =?= 1 && DynamicSlot =!= true", Value::from(&*annex));
        let query = Ad::builder()
            .set("MyType", "Query")
            .set("TargetType", "Machine")
            .set("Projection", format!("Name {SLOT_INSTANCE_ID}"))
            .set_text(attr::REQUIREMENTS, &requirements)
            .build();
        let reply = self.context.daemon.query(Command::QUERY_STARTD_ADS, &query);
        let slots = tokio::time::timeout(QUERY_TIMEOUT, reply).await.ok()?.ok()?;
        Some(slots.into_iter().map(|(slot, _)| slot).collect())
    }

    /// Those of a cluster's `awaited` jobs whose instances have joined, going by its annex's slots.
    fn jobs_shown_by(&self, slots: &[Ad], cluster: u32, awaited: Vec<JobId>) -> Vec<JobId> {
        let named = HashSet::from_iter(slots.iter().filter_map(|slot| slot.string(SLOT_INSTANCE_ID)));
        let is_named =
            |id: &JobId| self.jobs[id].record.instance_id.as_deref().is_some_and(|name| named.contains(name));
        // A slot that could not learn its instance's id shows only that some instance has joined.
        let nameless = slots.iter().filter(|slot| slot.string(SLOT_INSTANCE_ID).is_none()).count();
        let credited = self.jobs_where(|id, record| id.cluster == cluster && record.has_joined && !is_named(&id)).len();
        let (mut joined, others): (Vec<_>, Vec<_>) = awaited.into_iter().partition(is_named);
        joined.extend(others.into_iter().take(nameless.saturating_sub(credited)));
        joined
    }
}
