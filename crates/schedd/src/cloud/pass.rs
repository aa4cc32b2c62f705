//! One look at a fleet's instances, and what follows from it for their jobs.

use std::time::Duration;

use eyrie_classad::Value;
use eyrie_ec2::{Ec2Client, Ec2Error, Ec2Instance};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::attr;
use tracing::warn;

use super::fleet::{Fleet, TAG, vacated};
use super::line::Line;
use super::{Berth, order};
use crate::event::Event;
use crate::job::{Hold, JobId, Status, one_line};
use crate::queue::Ending;

/// EC2 may take some minutes to list what it has launched. After so many seconds, what it does not list is not there.
pub(super) const SETTLED: i64 = 360;
/// HTCondor's hold code and subcode for an instance that ends abnormally.
const EC2_SERVER_ERROR: i64 = 41;
const ABNORMAL_END: i64 = 13;
/// How many of a job's instances EC2 has lost by its own errors.
const LOSSES: &str = "EyrieLostInstances";
const MAX_LOSSES: i64 = 20;
/// How often unwanted instances are terminated while a listing takes its time.
const WHILE_LISTING: Duration = Duration::from_secs(5);
const OTHER_KEY: &str = "The present key does not show its instance; put back the key that launched it, or end it by hand and use condor_rm -forcex";

impl Fleet {
    pub(super) async fn pass(&mut self) -> Result<(), Ec2Error> {
        let unlaunched = self.those(|id, berth| berth.launch.is_none() && !self.is_wanted(id));
        unlaunched.into_iter().for_each(|id| self.give_back(id, vacated()));
        if self.jobs.is_empty() {
            return Ok(());
        }
        let line = Line::open(&self.access, &self.schedd.accounts).await?;
        self.note_joins().await;
        let listed = now();
        let mut instances = self.list_while_ending_unwanted(&line).await?;
        self.assign(instances.values());

        let mut doomed = Vec::new();
        let mut ended = Vec::new();
        for id in self.those(|_, berth| berth.launch.is_some()) {
            tokio::task::coop::consume_budget().await;
            let Some(instance) = self.find(&line, id, &mut instances, listed).await else { continue };
            self.show(id, &instance);
            let is_broken = !instance.is_up() && is_abnormal(&instance.reason);
            if is_broken {
                self.note_abnormal_end(id, &instance.reason);
            } else if self.is_wanted(id) && self.status(id) == Some(Status::Idle) && instance.state != "pending" {
                self.start(&line, id, &instance).await;
            }
            self.judge_join(id, &instance);
            if !self.is_wanted(id) || !instance.is_up() {
                doomed.extend(is_alive(&instance).then(|| instance.id.clone()));
                ended.push((id, instance.id, is_broken));
            }
        }
        self.halt_failing_annexes();
        // What is left has the tag, and no job.
        let strays =
            instances.into_values().filter(|instance| is_alive(instance) && instance.launch.0.starts_with(&self.tag));
        doomed.extend(strays.map(|instance| instance.id));
        let mut spared = HashMap::from_iter(line.ask(move |cloud| cloud.terminate(&doomed)).await?);
        for (id, instance, is_broken) in ended {
            match spared.remove(&instance) {
                Some(why) => self.note_problem(id, &why),
                None => self.finish(&line, id, is_broken).await,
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
        instances: &mut HashMap<String, Ec2Instance>,
        listed: i64,
    ) -> Option<Ec2Instance> {
        let berth = &self.jobs[&id].1;
        let name = berth.instance.clone();
        let launch = berth.launch.as_ref()?;
        let is_settled = listed - launch.sent >= SETTLED;
        let has_same_key = launch.key_id == line.key_id;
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
            Some(id) => return Some(Ec2Instance { id, state: "terminated".into(), ..Ec2Instance::default() }),
            None => {
                self.delete_key_pair(line, id).await;
                self.record(id, |berth| berth.launch = None);
            }
        }
        None
    }

    /// Instances whose ids are known need no listing to be terminated, so one that fails or hangs does not keep them.
    async fn list_while_ending_unwanted(&mut self, line: &Line) -> Result<HashMap<String, Ec2Instance>, Ec2Error> {
        self.end_unwanted(line).await?;
        let known = Vec::from_iter(self.jobs.values().filter_map(|(_, berth)| berth.instance.clone()));
        let tag = self.tag.clone();
        let own_line = line.clone();
        // A task of its own goes on, and gives back its turn to call EC2, while this one waits for a turn.
        let mut listing = tokio::spawn(async move { list(&own_line, tag, known).await });
        loop {
            match tokio::time::timeout(WHILE_LISTING, &mut listing).await {
                Ok(listed) => return listed.unwrap_or_else(|why| Err(Ec2Error::Unsure(why.to_string()))),
                Err(_) => self.end_unwanted(line).await?,
            }
        }
    }

    /// What EC2 refuses to end is left for the listing to explain.
    async fn end_unwanted(&mut self, line: &Line) -> Result<(), Ec2Error> {
        let has_same_key = |berth: &Berth| berth.launch.as_ref().is_some_and(|launch| launch.key_id == line.key_id);
        let ids = self.those(|id, berth| has_same_key(berth) && !self.is_wanted(id));
        let doomed = Vec::from_iter(ids.into_iter().filter_map(|id| Some((id, self.jobs[&id].1.instance.clone()?))));
        if doomed.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(doomed.iter().map(|(_, name)| name.clone()));
        let spared = HashMap::from_iter(line.ask(move |cloud| cloud.terminate(&names)).await?);
        for (id, _) in doomed.into_iter().filter(|(_, name)| !spared.contains_key(name)) {
            self.finish(line, id, false).await;
        }
        Ok(())
    }

    /// Gives each job that waits for its launch the instance with its index.
    pub(super) fn assign<'a>(&mut self, instances: impl Iterator<Item = &'a Ec2Instance>) {
        let by_launch = HashMap::from_iter(instances.map(|instance| (&instance.launch, instance)));
        for id in self.those(|_, berth| berth.instance.is_none()) {
            let Some(launch) = self.jobs[&id].1.launch.clone() else { continue };
            let Some(instance) = by_launch.get(&(launch.token.clone(), launch.index)) else { continue };
            self.record(id, |berth| berth.instance = Some(instance.id.clone()));
            let name = one_line(&instance.id);
            let mut queue = self.schedd.queue.lock();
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

    fn show(&self, id: JobId, instance: &Ec2Instance) {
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
    async fn start(&self, line: &Line, id: JobId, instance: &Ec2Instance) {
        let (job, berth) = &self.jobs[&id];
        let name = instance.id.clone();
        let address = job.ad.string(attr::EC2_ELASTIC_IP).map(String::from);
        let mut volumes = order::pairs(&job.ad, order::VOLUMES).unwrap_or_default();
        volumes.retain(|(volume, _)| !instance.volumes.contains(volume));
        if instance.state == "running" && (address.is_some() || !volumes.is_empty()) {
            let equip = move |cloud: &Ec2Client| {
                address.iter().try_for_each(|address| cloud.associate_address(&name, address))?;
                volumes.iter().try_for_each(|(volume, device)| cloud.attach_volume(&name, volume, device))
            };
            match line.ask(equip).await {
                Err(why) if why.is_final() => return self.hold(id, &why.to_string()),
                Err(why) => return self.note_problem(id, &why.to_string()),
                Ok(()) => {}
            }
        }
        let mut queue = self.schedd.queue.lock();
        if queue.start(id, berth.text(), |_, _| {}) {
            queue.note_execution(id, &format!("ec2 {}", self.access.url));
        }
    }

    /// As in HTCondor the job is held. An annex is to keep up its number, so it replaces what EC2's own trouble ends.
    fn note_abnormal_end(&mut self, id: JobId, reason: &str) {
        if !self.is_wanted(id) {
            return;
        }
        let what = if self.status(id) == Some(Status::Idle) { "did not start" } else { "ended abnormally" };
        let why = format!("Its instance {what}: {reason}");
        let is_sold_out = reason == "Server.InsufficientInstanceCapacity";
        if is_sold_out {
            self.note_sold_out(id, &why);
        }
        let job = &self.jobs[&id].0.ad;
        let losses = job.int(LOSSES).unwrap_or(0).saturating_add(i64::from(!is_sold_out));
        let mut queue = self.schedd.queue.lock();
        if reason.starts_with("Server.") && job.string("EyrieAnnex").is_some() && losses < MAX_LOSSES {
            queue.change(id, |_, ad| _ = ad.set(LOSSES, losses).set("EyrieCloudProblem", one_line(&why)));
        } else {
            queue.hold(id, &Hold::new(EC2_SERVER_ERROR, why).with(ABNORMAL_END));
        }
    }

    /// For a job whose instance has ended. One that `is_broken` never completes.
    async fn finish(&mut self, line: &Line, id: JobId, is_broken: bool) {
        self.delete_key_pair(line, id).await;
        if is_broken || !self.is_wanted(id) {
            return self.give_back(id, vacated());
        }
        self.schedd.queue.lock().change(id, |_, ad| _ = ad.set("ExitCode", 0).set("ExitBySignal", false));
        self.give_back(id, Ending::Exited);
    }

    pub(super) async fn delete_key_pair(&self, line: &Line, id: JobId) {
        if self.jobs[&id].0.ad.attribute(attr::EC2_KEY_PAIR_FILE).is_some() {
            let name = self.key_name(id);
            let deleted = line.ask(move |cloud| cloud.delete_key_pair(&name)).await;
            deleted.unwrap_or_else(|why| {
                warn!("the key pair {} is left behind: {:?}", self.key_name(id), why.to_string())
            });
        }
    }
}

/// As in HTCondor, a spot instance that is taken away ends normally, so that `on_exit_remove` can ask for another.
fn is_abnormal(reason: &str) -> bool {
    let is_normal = reason.ends_with("InitiatedShutdown") || reason == "Server.SpotInstanceTermination";
    !is_normal && (reason.starts_with("Server.") || reason.starts_with("Client."))
}

/// By id. Those of the `known` that have lost the tag are asked for by name.
async fn list(line: &Line, tag: String, mut known: Vec<String>) -> Result<HashMap<String, Ec2Instance>, Ec2Error> {
    let by_id = |instance: Ec2Instance| (instance.id.clone(), instance);
    let tagged = line.ask(move |cloud| cloud.instances(&format!("tag:{TAG}"), &[tag])).await?;
    let mut all = HashMap::from_iter(tagged.into_iter().map(by_id));
    known.retain(|name| !all.contains_key(name));
    let asked = known.clone();
    let found = line.ask(move |cloud| cloud.instances("instance-id", &asked)).await?;
    // A service that passed over the filter must not make strays of the account's other instances.
    let mut found = HashMap::from_iter(found.into_iter().map(by_id));
    all.extend(known.iter().filter_map(|name| found.remove_entry(name)));
    Ok(all)
}

/// One that is only stopped is still paid for, by its disks.
fn is_alive(instance: &Ec2Instance) -> bool {
    !["shutting-down", "terminated"].contains(&instance.state.as_str())
}
