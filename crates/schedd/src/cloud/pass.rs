//! One look at a fleet's instances, and what follows from it for their jobs.

use eyrie_classad::Value;
use eyrie_daemon::now;
use eyrie_ec2::{Cloud, Error, Instance};
use foldhash::HashMap;
use tracing::warn;

use super::fleet::{Fleet, TAG, vacated};
use super::line::Line;
use super::order;
use crate::event::Event;
use crate::job::{JobId, Status, one_line};
use crate::queue::Ending;

/// EC2 may take some minutes to list what it has launched. After so many seconds, what it does not list is not there.
pub(super) const SETTLED: i64 = 360;
const OTHER_KEY: &str = "The present key does not show its instance; put back the key that launched it, or end it by hand and use condor_rm -forcex";

impl Fleet {
    pub(super) async fn pass(&mut self) -> Result<(), Error> {
        let unlaunched = self.those(|id, berth| berth.launch.is_none() && !self.is_wanted(id));
        unlaunched.into_iter().for_each(|id| self.give_back(id, vacated()));
        if self.jobs.is_empty() {
            return Ok(());
        }
        let (line, listed) = (Line::open(&self.access, &self.schedd.accounts).await?, now());
        let mut instances = self.list(&line).await?;
        self.assign(instances.values());

        let (mut doomed, mut ended) = (Vec::new(), Vec::new());
        for id in self.those(|_, berth| berth.launch.is_some()) {
            tokio::task::coop::consume_budget().await;
            let Some(instance) = self.find(&line, id, &mut instances, listed).await else { continue };
            self.show(id, &instance);
            if self.is_wanted(id) && self.status(id) == Some(Status::Idle) && instance.state != "pending" {
                self.start(&line, id, &instance).await;
            }
            if !self.is_wanted(id) || !["pending", "running"].contains(&instance.state.as_str()) {
                doomed.extend(is_alive(&instance).then(|| instance.id.clone()));
                ended.push((id, instance.id));
            }
        }
        // What is left has the tag, and no job.
        let strays =
            instances.into_values().filter(|instance| is_alive(instance) && instance.launch.0.starts_with(&self.tag));
        doomed.extend(strays.map(|instance| instance.id));
        let mut spared = HashMap::from_iter(line.ask(move |cloud| cloud.terminate(&doomed)).await?);
        for (id, instance) in ended {
            match spared.remove(&instance) {
                Some(why) => self.note_problem(id, &why),
                None => self.finish(&line, id).await,
            }
        }
        spared.iter().for_each(|(instance, why)| warn!("the instance {instance:?} has no job, and runs on: {why:?}"));
        self.launch_missing(&line).await
    }

    /// Takes the job's instance out of those that were `listed` then. `None` if it has none, or it is too soon to tell.
    async fn find(
        &mut self,
        line: &Line,
        id: JobId,
        instances: &mut HashMap<String, Instance>,
        listed: i64,
    ) -> Option<Instance> {
        let berth = &self.jobs[&id].1;
        let (name, launch) = (berth.instance.clone(), berth.launch.as_ref()?);
        let (is_settled, has_same_key) = (listed - launch.sent >= SETTLED, launch.key_id == line.key_id);
        if let Some(instance) = name.as_ref().and_then(|name| instances.remove(name)) {
            if !has_same_key {
                self.record(id, |berth| {
                    berth.launch.iter_mut().for_each(|launch| launch.key_id.clone_from(&line.key_id))
                });
            }
            return Some(instance);
        }
        match name {
            _ if !has_same_key => self.note_problem(id, OTHER_KEY),
            _ if !is_settled => {}
            Some(id) => return Some(Instance { id, state: "terminated".into(), ..Instance::default() }),
            None => {
                self.delete_key_pair(line, id).await;
                self.record(id, |berth| berth.launch = None);
            }
        }
        None
    }

    /// By id. Those that have lost the tag are asked for by name.
    async fn list(&self, line: &Line) -> Result<HashMap<String, Instance>, Error> {
        let (tag, by_id) = (self.tag.clone(), |instance: Instance| (instance.id.clone(), instance));
        let tagged = line.ask(move |cloud| cloud.instances(&format!("tag:{TAG}"), &[tag])).await?;
        let mut all = HashMap::from_iter(tagged.into_iter().map(by_id));
        let known = self.jobs.values().filter_map(|(_, berth)| berth.instance.as_ref());
        let missing = Vec::from_iter(known.filter(|name| !all.contains_key(*name)).cloned());
        let asked = missing.clone();
        let found = line.ask(move |cloud| cloud.instances("instance-id", &asked)).await?;
        // A service that passed over the filter must not make strays of the account's other instances.
        let mut found = HashMap::from_iter(found.into_iter().map(by_id));
        all.extend(missing.iter().filter_map(|name| found.remove_entry(name)));
        Ok(all)
    }

    /// Gives each job that waits for its launch the instance with its index.
    pub(super) fn assign<'a>(&mut self, instances: impl Iterator<Item = &'a Instance>) {
        let by_launch = HashMap::from_iter(instances.map(|instance| (&instance.launch, instance)));
        for id in self.those(|_, berth| berth.instance.is_none()) {
            let Some(launch) = self.jobs[&id].1.launch.clone() else { continue };
            let Some(instance) = by_launch.get(&(launch.token.clone(), launch.index)) else { continue };
            self.record(id, |berth| berth.instance = Some(instance.id.clone()));
            let (name, mut queue) = (one_line(&instance.id), self.schedd.queue.lock());
            queue.change(id, |_, ad| {
                ad.set("GridJobId", format!("ec2 {} {} {name}", self.access.url, launch.token))
                    .set("EC2InstanceName", name);
                ad.set("GridJobStatus", "pending")
                    .set("EyrieInstanceType", launch.kind)
                    .set("EyrieCloudProblem", Value::Undefined);
            });
            queue.tell(id, &Event::GridSubmit);
        }
    }

    fn show(&self, id: JobId, instance: &Instance) {
        let facts = [
            ("GridJobStatus", &instance.state),
            ("EC2StatusReasonCode", &instance.reason),
            ("EC2RemoteVirtualMachineName", &instance.host),
        ];
        let mut queue = self.schedd.queue.lock();
        for (name, text) in
            facts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| (name, one_line(text)))
        {
            if queue.job(id).is_some_and(|job| job.ad.string(name).as_deref() != Some(&text)) {
                queue.annotate(id, |_, ad| _ = ad.set(name, text).set("EyrieCloudProblem", Value::Undefined));
            }
        }
    }

    /// Also gives a running instance its address and its volumes.
    async fn start(&self, line: &Line, id: JobId, instance: &Instance) {
        if instance.reason.starts_with("Client.") && !instance.reason.ends_with("InitiatedShutdown") {
            return self.hold(id, &format!("Its instance did not start: {}", instance.reason));
        }
        let ((job, berth), name) = (&self.jobs[&id], instance.id.clone());
        let address = job.ad.string("EC2ElasticIp").map(String::from);
        let mut volumes = order::pairs(&job.ad, order::VOLUMES).unwrap_or_default();
        volumes.retain(|(volume, _)| !instance.volumes.contains(volume));
        if instance.state == "running" && (address.is_some() || !volumes.is_empty()) {
            let equip = move |cloud: &Cloud| {
                address.iter().try_for_each(|address| cloud.associate_address(&name, address))?;
                volumes.iter().try_for_each(|(volume, device)| cloud.attach_volume(&name, volume, device))
            };
            match line.ask(equip).await {
                Err(Error::Refused(why)) => return self.hold(id, &why),
                Err(why) => return self.note_problem(id, &why.to_string()),
                Ok(()) => {}
            }
        }
        let mut queue = self.schedd.queue.lock();
        if queue.start(id, berth.text(), |_, _| {}) {
            queue.note_execution(id, &format!("ec2 {}", self.access.url));
        }
    }

    /// For a job whose instance has ended.
    async fn finish(&mut self, line: &Line, id: JobId) {
        self.delete_key_pair(line, id).await;
        if !self.is_wanted(id) {
            return self.give_back(id, vacated());
        }
        self.schedd.queue.lock().change(id, |_, ad| _ = ad.set("ExitCode", 0).set("ExitBySignal", false));
        self.give_back(id, Ending::Exited);
    }

    pub(super) async fn delete_key_pair(&self, line: &Line, id: JobId) {
        if self.jobs[&id].0.ad.attribute("EC2KeyPairFile").is_some() {
            let name = self.key_name(id);
            let deleted = line.ask(move |cloud| cloud.delete_key_pair(&name)).await;
            deleted.unwrap_or_else(|why| {
                warn!("the key pair {} is left behind: {:?}", self.key_name(id), why.to_string())
            });
        }
    }
}

/// One that is only stopped is still paid for, by its disks.
fn is_alive(instance: &Instance) -> bool {
    !["shutting-down", "terminated"].contains(&instance.state.as_str())
}
