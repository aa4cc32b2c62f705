//! Whether an annex's instances join the pool. One that does not is held, and so are those that wait to be launched.

use std::time::Duration;

use eyrie_classad::{Ad, Value};
use eyrie_ec2::Ec2Instance;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_wire::Command;

use super::fleet::Fleet;
use super::order::LEASE_END;
use crate::job::JobId;

/// The seconds within which the job's instance must have a slot in the collector. Other jobs are not watched.
const JOIN_TIMEOUT: &str = attr::EYRIE_JOIN_TIMEOUT;
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// So many failures in a row stop an annex's launches, however many of its instances have joined.
const MAX_FAILURES: usize = 10;
/// An annex launches no more than this until one instance has joined. EC2 admits just so many at once, and saves up
/// for the next ones meanwhile, so a sound annex loses no time.
const UNPROVEN: usize = eyrie_ec2::LAUNCH_BURST as usize;
/// An instance that is launched this many seconds before its lease ends has no time to join.
const LAST_SECONDS: i64 = 120;

pub(super) struct JoinWatch {
    /// An instance may have joined unseen up to this time, as the schedd was down or the collector did not answer.
    blind_until: i64,
    is_collector_silent: bool,
    /// For each cluster, its failures since an instance last joined.
    failures: HashMap<u32, usize>,
}

impl JoinWatch {
    pub(super) fn new() -> Self {
        Self { blind_until: now(), is_collector_silent: false, failures: HashMap::default() }
    }

    /// Why an instance that has not been seen in the pool counts as failed, if it does.
    fn failure(&self, job: &Ad, launched: i64, instance: &Ec2Instance, now: i64) -> Option<String> {
        let timeout = join_timeout(job)?;
        if self.is_collector_silent || job.int(LEASE_END).is_some_and(|end| end.saturating_sub(now) < LAST_SECONDS) {
            return None;
        }
        let what = if instance.reason == "Client.InstanceInitiatedShutdown" && launched >= self.blind_until {
            "shut down before it joined the pool".into()
        } else if instance.is_up() && now - launched.max(self.blind_until) >= timeout {
            format!("did not join the pool within {timeout} s")
        } else {
            return None;
        };
        Some(format!("An instance {what}; check the image, --download, the token, and that it can reach the collector"))
    }
}

impl Fleet {
    pub(super) fn awaits_join(&self, id: JobId) -> bool {
        let (job, berth) = &self.jobs[&id];
        berth.instance.is_some() && !berth.has_joined && join_timeout(&job.ad).is_some()
    }

    /// Asks the collector about each annex that has an instance still to come.
    pub(super) async fn note_joins(&mut self) {
        let mut awaited = HashMap::<u32, Vec<JobId>>::default();
        for id in self.those(|id, _| self.awaits_join(id) && self.is_wanted(id)) {
            awaited.entry(id.cluster).or_default().push(id);
        }
        self.joins.is_collector_silent = false;
        for (cluster, ids) in awaited {
            let Some(slots) = self.slots_of_annex(&self.jobs[&ids[0]].0.ad).await else {
                self.joins.is_collector_silent = true;
                self.joins.blind_until = now();
                return;
            };
            let named = HashSet::from_iter(slots.iter().filter_map(|slot| slot.string("EC2InstanceID")));
            let is_named = |id: &JobId| self.jobs[id].1.instance.as_deref().is_some_and(|name| named.contains(name));
            // A slot that could not learn its instance's id shows only that some instance has joined.
            let nameless = slots.iter().filter(|slot| slot.string("EC2InstanceID").is_none()).count();
            let credited = self.those(|id, berth| id.cluster == cluster && berth.has_joined && !is_named(&id)).len();
            let (mut joined, others): (Vec<_>, Vec<_>) = ids.into_iter().partition(is_named);
            joined.extend(others.into_iter().take(nameless.saturating_sub(credited)));
            for id in joined {
                self.record(id, |berth| berth.has_joined = true);
                self.joins.failures.remove(&cluster);
            }
        }
    }

    /// One for each instance. `None` if the collector does not answer.
    async fn slots_of_annex(&self, job: &Ad) -> Option<Vec<Ad>> {
        let annex = job.string("EyrieAnnex").unwrap_or_default();
        let wanted = format!("GLIDEIN_Site =?= {} && SlotID =?= 1 && DynamicSlot =!= true", Value::from(&*annex));
        let mut query = Ad::builder();
        query.set("MyType", "Query").set("TargetType", "Machine").set("Projection", "Name EC2InstanceID");
        let query = query.set_text(attr::REQUIREMENTS, &wanted).build();
        let asked = self.schedd.daemon.query(Command::QUERY_STARTD_ADS, &query);
        let slots = tokio::time::timeout(QUERY_TIMEOUT, asked).await.ok()?.ok()?;
        Some(slots.into_iter().map(|(slot, _)| slot).collect())
    }

    /// Holds the job if its instance has failed to join.
    pub(super) fn judge_join(&mut self, id: JobId, instance: &Ec2Instance) {
        let (job, berth) = &self.jobs[&id];
        let launched = berth.launch.as_ref().filter(|_| !berth.has_joined && self.is_wanted(id)).map(|it| it.time);
        let Some(why) = launched.and_then(|time| self.joins.failure(&job.ad, time, instance, now())) else { return };
        self.hold(id, &why);
        *self.joins.failures.entry(id.cluster).or_default() += 1;
    }

    /// Holds the waiting jobs of each annex whose instances keep failing. Releasing them tries again.
    pub(super) fn halt_failing_annexes(&mut self) {
        for (cluster, failures) in std::mem::take(&mut self.joins.failures) {
            let joined = self.those(|id, berth| id.cluster == cluster && berth.has_joined).len();
            if failures <= joined && failures < MAX_FAILURES {
                self.joins.failures.insert(cluster, failures);
                continue;
            }
            for id in self.those(|id, berth| id.cluster == cluster && berth.launch.is_none()) {
                self.hold(id, "It is not launched, since other instances failed to join; release it to try again");
            }
        }
    }

    /// Leaves in `ids` the jobs that may be launched before any instance of their annex has joined.
    pub(super) fn limit_unproven(&self, ids: &mut Vec<JobId>) {
        let mut launched = HashMap::<u32, usize>::default();
        let mut proven = HashSet::default();
        for (id, (_, berth)) in &self.jobs {
            *launched.entry(id.cluster).or_default() += usize::from(berth.launch.is_some());
            proven.extend(berth.has_joined.then_some(id.cluster));
        }
        ids.retain(|id| {
            let (job, berth) = &self.jobs[id];
            let is_free = berth.launch.is_some() || proven.contains(&id.cluster) || join_timeout(&job.ad).is_none();
            let count = launched.entry(id.cluster).or_default();
            *count += usize::from(!is_free);
            if !is_free && *count == UNPROVEN + 1 {
                self.note_problem(*id, "More are launched once the collector shows that an instance has joined");
            }
            is_free || *count <= UNPROVEN
        });
    }
}

fn join_timeout(job: &Ad) -> Option<i64> {
    job.int(JOIN_TIMEOUT).filter(|seconds| *seconds > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    #[test]
    fn an_instance_fails_only_if_it_could_have_been_seen_to_join() {
        const OFF: &str = "Client.InstanceInitiatedShutdown";
        let job = ad("EyrieJoinTimeout = 600; EyrieLeaseEnd = 5000");
        for (blind_until, state, reason, now, expected) in [
            (0, "running", "", 699, None),
            (0, "running", "", 700, Some("within 600 s")),
            (0, "pending", "", 700, Some("within 600 s")),
            (500, "running", "", 700, None),
            (500, "running", "", 1100, Some("within 600 s")),
            (0, "terminated", OFF, 130, Some("shut down before")),
            (120, "terminated", OFF, 130, None),
            (0, "terminated", OFF, 4990, None),
            (0, "terminated", "Server.SpotInstanceTermination", 700, None),
        ] {
            let watch = JoinWatch { blind_until, ..JoinWatch::new() };
            let instance = Ec2Instance { state: state.into(), reason: reason.into(), ..Ec2Instance::default() };
            let failure = watch.failure(&job, 100, &instance, now);
            assert_eq!(failure.is_some(), expected.is_some(), "{state} at {now}");
            assert!(failure.unwrap_or_default().contains(expected.unwrap_or_default()));
            assert_eq!(watch.failure(&ad("EyrieLeaseEnd = 5000"), 100, &instance, now), None);
        }
    }
}
