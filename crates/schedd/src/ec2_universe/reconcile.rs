//! One listing of a fleet's instances, and what follows from it for their jobs.

use std::time::Duration;

use eyrie_classad::Value;
use eyrie_ec2::{Ec2Client, Ec2Error, Ec2Instance};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::{HoldCode, JobId, JobStatus, StopReason, attr, one_line};
use eyrie_queue::{JobEvent, RunEnd};
use tracing::warn;

use super::connection::Ec2Connection;
use super::fleet::{Ec2Job, FLEET_TAG, Fleet, LISTING_LAG_SECONDS};
use super::record::InstanceRecord;
use super::spec::{InstanceSpec, device_pairs};

/// HTCondor's hold subcode for an instance that ends abnormally.
const ABNORMAL_END_SUBCODE: i64 = 13;
/// An annex's job is held once EC2 has lost so many of its instances by its own errors.
const MAX_LOST_INSTANCES: i64 = 20;
/// How often unwanted instances are terminated while a listing takes its time.
const TERMINATE_INTERVAL: Duration = Duration::from_secs(5);
const KEY_HAS_CHANGED: &str = "The present key does not show its instance; put back the key that launched it, or end it by hand and use condor_rm -forcex";

/// A job whose instance has ended, or is about to be terminated.
struct EndingEc2Job {
    id: JobId,
    instance: Ec2Instance,
}

impl Fleet {
    pub(super) async fn reconcile(&mut self) -> Result<(), Ec2Error> {
        for id in self.jobs_where(|id, record| record.launch.is_none() && !self.is_wanted(id)) {
            self.end_run_as_vacated(id);
        }
        if self.jobs.is_empty() {
            return Ok(());
        }
        let ec2 = Ec2Connection::open(&self.account, &self.context.os_users, self.context.call_permits.clone()).await?;
        self.note_joined_instances().await;
        let listed_at = now();
        let mut instances = self.list_while_terminating_unwanted(&ec2).await?;
        self.assign_instances(instances.values());

        let mut ending = Vec::new();
        for id in self.jobs_where(|_, record| record.launch.is_some()) {
            tokio::task::coop::consume_budget().await;
            let Some(instance) = self.take_instance_of(&ec2, id, &mut instances, listed_at).await else { continue };
            self.follow_instance(&ec2, id, &instance).await;
            if !self.is_wanted(id) || !instance.is_up() {
                ending.push(EndingEc2Job { id, instance });
            }
        }
        self.halt_failing_annexes();
        // What is left of the listing has the fleet's tag, and no job.
        let strays = instances.into_values().filter(|instance| instance.launch_token.starts_with(&self.tag)).collect();
        self.terminate(&ec2, ending, strays).await?;
        self.launch_missing(&ec2).await
    }

    /// Instances whose ids are known need no listing to be terminated, so one that fails or hangs does not keep them.
    async fn list_while_terminating_unwanted(
        &mut self,
        ec2: &Ec2Connection,
    ) -> Result<HashMap<String, Ec2Instance>, Ec2Error> {
        self.terminate_unwanted(ec2).await?;
        let known = Vec::from_iter(self.jobs.values().filter_map(|job| job.record.instance_id.clone()));
        // As a task of its own the listing goes on, and gives back its permit to call EC2, while this one waits for one.
        let mut listing = tokio::spawn(list_instances(ec2.clone(), self.tag.clone(), known));
        loop {
            match tokio::time::timeout(TERMINATE_INTERVAL, &mut listing).await {
                Ok(listed) => return listed.unwrap_or_else(|why| Err(Ec2Error::Unsure(why.to_string()))),
                Err(_) => self.terminate_unwanted(ec2).await?,
            }
        }
    }

    /// What EC2 refuses to terminate is left for the listing to explain.
    async fn terminate_unwanted(&mut self, ec2: &Ec2Connection) -> Result<(), Ec2Error> {
        let has_same_key =
            |record: &InstanceRecord| record.launch.as_ref().is_some_and(|launch| launch.key_id == ec2.key_id);
        let ids = self.jobs_where(|id, record| has_same_key(record) && !self.is_wanted(id));
        let with_instance = |id| Some((id, self.jobs[&id].record.instance_id.clone()?));
        let unwanted = Vec::from_iter(ids.into_iter().filter_map(with_instance));
        if unwanted.is_empty() {
            return Ok(());
        }
        let instance_ids = Vec::from_iter(unwanted.iter().map(|(_, instance_id)| instance_id.clone()));
        let refused = ec2.call(move |client| client.terminate(&instance_ids)).await?;
        for (id, instance_id) in unwanted {
            if !refused.contains_key(&instance_id) {
                self.delete_key_pair(ec2, id).await;
                self.end_run_as_vacated(id);
            }
        }
        Ok(())
    }

    /// Takes the job's instance out of the listing. `None` if the job has none, or if it is too soon to tell.
    async fn take_instance_of(
        &mut self,
        ec2: &Ec2Connection,
        id: JobId,
        listing: &mut HashMap<String, Ec2Instance>,
        listed_at: i64,
    ) -> Option<Ec2Instance> {
        let record = &self.jobs[&id].record;
        let instance_id = record.instance_id.clone();
        let launch = record.launch.as_ref()?;
        let would_be_listed = listed_at - launch.last_sent >= LISTING_LAG_SECONDS;
        let has_same_key = launch.key_id == ec2.key_id;
        if let Some(instance) = instance_id.as_ref().and_then(|instance_id| listing.remove(instance_id)) {
            if !has_same_key {
                self.update_record(id, |record| {
                    if let Some(launch) = &mut record.launch {
                        launch.key_id.clone_from(&ec2.key_id);
                    }
                });
            }
            return Some(instance);
        }
        match instance_id {
            _ if !has_same_key => self.note_problem(id, KEY_HAS_CHANGED),
            _ if !would_be_listed => {}
            // EC2 forgets an instance some time after its end.
            Some(id) => return Some(Ec2Instance { id, state: "terminated".into(), ..Ec2Instance::default() }),
            // The launch never took effect, so the job is free for another.
            None => {
                self.delete_key_pair(ec2, id).await;
                self.update_record(id, |record| record.launch = None);
            }
        }
        None
    }

    /// Brings the job's ad and status into line with its instance.
    async fn follow_instance(&mut self, ec2: &Ec2Connection, id: JobId, instance: &Ec2Instance) {
        self.show_instance(id, instance);
        if self.is_wanted(id) {
            if has_ended_abnormally(instance) {
                self.note_abnormal_end(id, &instance.reason);
            } else if self.status(id) == Some(JobStatus::Idle) && instance.state != "pending" {
                self.mark_running(ec2, id, instance).await;
            }
        }
        self.hold_if_failed_to_join(id, instance);
    }

    fn show_instance(&self, id: JobId, instance: &Ec2Instance) {
        let attributes = [
            (attr::GRID_JOB_STATUS, &instance.state),
            (attr::EC2_STATUS_REASON_CODE, &instance.reason),
            (attr::EC2_REMOTE_VIRTUAL_MACHINE_NAME, &instance.host),
        ];
        self.context.queue.update(|queue| {
            for (name, value) in attributes.into_iter().filter(|(_, value)| !value.is_empty()) {
                let value = one_line(value);
                if queue.job(id).is_some_and(|job| job.ad().string(name).as_deref() != Some(&value)) {
                    queue.annotate(id, |job| {
                        job.ad.set(name, value).set(attr::EYRIE_CLOUD_PROBLEM, Value::Undefined);
                    });
                }
            }
        });
    }

    /// A running instance is first given its elastic address and its volumes.
    async fn mark_running(&self, ec2: &Ec2Connection, id: JobId, instance: &Ec2Instance) {
        let Ec2Job { taken, record } = &self.jobs[&id];
        let address = taken.ad.string(attr::EC2_ELASTIC_IP).map(String::from);
        // A list that does not parse has held the job before its launch.
        let mut volumes = device_pairs(&taken.ad, attr::EC2_ELASTIC_BLOCK_STORAGE_VOLUMES).unwrap_or_default();
        volumes.retain(|(volume, _)| !instance.volumes.contains(volume));
        if instance.state == "running" && (address.is_some() || !volumes.is_empty()) {
            let instance_id = instance.id.clone();
            let attach = move |client: &Ec2Client| {
                if let Some(address) = address {
                    client.associate_address(&instance_id, &address)?;
                }
                volumes.iter().try_for_each(|(volume, device)| client.attach_volume(&instance_id, volume, device))
            };
            match ec2.call(attach).await {
                Err(why) if why.is_final() => return self.hold(id, &why.to_string()),
                Err(why) => return self.note_problem(id, &why.to_string()),
                Ok(()) => {}
            }
        }
        self.context.queue.update(|queue| {
            if queue.start(id, record.to_placement(), |_| {}) {
                queue.send(id, JobEvent::Executing { host: format!("ec2 {}", self.account.url), scratch: None });
            }
        });
    }

    /// As in HTCondor the job is held. But an annex is to keep up its size, so it replaces what EC2's own trouble ends.
    fn note_abnormal_end(&mut self, id: JobId, reason: &str) {
        let what = if self.status(id) == Some(JobStatus::Idle) { "did not start" } else { "ended abnormally" };
        let message = format!("Its instance {what}: {reason}");
        let Ec2Job { taken, record } = &self.jobs[&id];
        let is_annex = taken.ad.string(attr::EYRIE_ANNEX).is_some();
        let mut lost = taken.ad.int(attr::EYRIE_LOST_INSTANCES).unwrap_or(0);
        if reason != "Server.InsufficientInstanceCapacity" {
            lost = lost.saturating_add(1);
        } else if let Some(launch) = &record.launch
            && let Ok(spec) = InstanceSpec::of(&taken.ad, self.key_pair_name(id))
        {
            // EC2 took the request, and then found no room for it.
            self.note_shortage(spec.capacity_pool(&launch.choice()), message.clone());
        }
        if is_annex && reason.starts_with("Server.") && lost < MAX_LOST_INSTANCES {
            self.context.queue.edit(id, |job| {
                job.ad.set(attr::EYRIE_LOST_INSTANCES, lost).set(attr::EYRIE_CLOUD_PROBLEM, one_line(&message));
            });
        } else {
            let hold = StopReason::new(HoldCode::EC2_SERVER_ERROR, message).with_subcode(ABNORMAL_END_SUBCODE);
            self.context.queue.send(id, JobEvent::Hold(hold));
        }
    }

    /// Terminates those of the instances that still exist, and gives back each job whose instance is then gone.
    async fn terminate(
        &mut self,
        ec2: &Ec2Connection,
        ending: Vec<EndingEc2Job>,
        strays: Vec<Ec2Instance>,
    ) -> Result<(), Ec2Error> {
        let instances = ending.iter().map(|job| &job.instance).chain(&strays);
        let instance_ids = Vec::from_iter(
            instances.filter(|instance| needs_terminating(instance)).map(|instance| instance.id.clone()),
        );
        let mut refused = ec2.call(move |client| client.terminate(&instance_ids)).await?;
        for EndingEc2Job { id, instance } in ending {
            if let Some(why) = refused.remove(&instance.id) {
                self.note_problem(id, &why);
                continue;
            }
            self.delete_key_pair(ec2, id).await;
            if has_ended_abnormally(&instance) || !self.is_wanted(id) {
                self.end_run_as_vacated(id);
            } else {
                self.context.queue.edit(id, |job| {
                    job.ad.set(attr::EXIT_CODE, 0).set(attr::EXIT_BY_SIGNAL, false);
                });
                self.end_run(id, RunEnd::Exited);
            }
        }
        for (instance_id, why) in refused {
            warn!("the instance {instance_id:?} has no job, and runs on: {why:?}");
        }
        Ok(())
    }
}

/// The instances that carry the tag, by id. Those of the `known` that have lost it are asked for by their ids.
async fn list_instances(
    ec2: Ec2Connection,
    tag: String,
    mut known: Vec<String>,
) -> Result<HashMap<String, Ec2Instance>, Ec2Error> {
    let by_id = |instances: Vec<Ec2Instance>| {
        HashMap::from_iter(instances.into_iter().map(|instance| (instance.id.clone(), instance)))
    };
    let mut listing = by_id(ec2.call(move |client| client.instances(&format!("tag:{FLEET_TAG}"), &[tag])).await?);
    known.retain(|instance_id| !listing.contains_key(instance_id));
    let untagged = known.clone();
    let mut found = by_id(ec2.call(move |client| client.instances("instance-id", &untagged)).await?);
    // A service that ignores the filter must not make strays of the account's other instances.
    listing.extend(known.iter().filter_map(|instance_id| found.remove_entry(instance_id)));
    Ok(listing)
}

/// As in HTCondor, a spot instance that is taken away ends normally, so that `on_exit_remove` can ask for another.
fn has_ended_abnormally(instance: &Ec2Instance) -> bool {
    let reason = &instance.reason;
    let is_normal = reason.ends_with("InitiatedShutdown") || reason == "Server.SpotInstanceTermination";
    !instance.is_up() && !is_normal && (reason.starts_with("Server.") || reason.starts_with("Client."))
}

/// An instance that is only stopped is still paid for, by its disks.
fn needs_terminating(instance: &Ec2Instance) -> bool {
    !["shutting-down", "terminated"].contains(&instance.state.as_str())
}
