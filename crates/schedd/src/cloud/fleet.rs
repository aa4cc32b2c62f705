//! The task that keeps one fleet's jobs and instances in step.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_account::Account;
use eyrie_classad::Value;
use eyrie_daemon::now;
use eyrie_ec2::{Cloud, Error, Instance};
use foldhash::HashMap;
use rustix::fs::OFlags;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Access, Berth, PAUSE, order};
use crate::event::Event;
use crate::job::{Hold, JobId, Status, code, one_line};
use crate::queue::{Ending, Stop, Taken};
use crate::{Schedd, off_thread, user_file};

pub(super) const TAG: &str = "EyrieFleet";
/// EC2 may take some minutes to list what it has launched. After so many seconds, what it does not list is not there.
pub(super) const SETTLED: i64 = 360;
/// Between passes, at most, while a job is on its way in or out.
const WHILE_BUSY: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// EC2's limit for user data.
const MAX_FILE: u64 = 16 << 10;

/// Each call holds a thread, which the rest of the schedd needs too.
static CALLS: Semaphore = Semaphore::const_new(32);

pub(super) struct Fleet {
    pub(super) schedd: Arc<Schedd>,
    pub(super) access: Access,
    pub(super) tag: String,
    pub(super) jobs: BTreeMap<JobId, (Taken, Berth)>,
    /// When each type of instance was last found to be sold out, and EC2's words.
    pub(super) sold_out: HashMap<String, (Instant, String)>,
}

/// A fleet's way to its account, for one pass.
#[derive(Clone)]
pub(super) struct Line {
    cloud: Arc<Cloud>,
    pub(super) owner: Arc<Account>,
}

impl Fleet {
    pub(super) fn new(schedd: Arc<Schedd>, access: Access, tag: String) -> Self {
        Self { schedd, access, tag, jobs: BTreeMap::new(), sold_out: HashMap::default() }
    }

    pub(super) async fn run(mut self, woken: Arc<Notify>) {
        let mut pause = PAUSE;
        loop {
            sleep(pause).await;
            if !self.take_arrivals() {
                return;
            }
            if let Err(why) = self.pass().await {
                self.note_failure(&why);
                pause = (pause * 2).clamp(Duration::from_secs(2), LONGEST_PAUSE);
                continue;
            }
            pause = PAUSE;
            let is_settled = self.jobs.keys().all(|id| self.status(*id) == Some(Status::Running));
            let interval = self.schedd.settings().cloud_interval;
            if !self.jobs.is_empty() {
                let _ = timeout(if is_settled { interval } else { interval.min(WHILE_BUSY) }, woken.notified()).await;
            }
        }
    }

    /// False if there is nothing left to look after.
    fn take_arrivals(&mut self) -> bool {
        let mut fleets = self.schedd.fleets.0.lock();
        let arrivals = fleets.get_mut(&self.access).into_iter().flat_map(|dock| dock.arrivals.drain(..));
        self.jobs.extend(arrivals.map(|(job, berth)| (job.id, (job, berth))));
        if self.jobs.is_empty() {
            fleets.remove(&self.access);
        }
        !self.jobs.is_empty()
    }

    async fn pass(&mut self) -> Result<(), Error> {
        let unlaunched = self.those(|id, berth| berth.launch.is_none() && !self.is_wanted(id));
        unlaunched.into_iter().for_each(|id| self.give_back(id, vacated()));
        if self.jobs.is_empty() {
            return Ok(());
        }
        let line = self.connect().await?;
        let mut instances = self.list(&line).await?;
        self.assign(instances.values());

        let (mut doomed, mut ended) = (Vec::new(), Vec::new());
        for id in self.those(|_, berth| berth.launch.is_some()) {
            let berth = &self.jobs[&id].1;
            let is_settled = berth.launch.as_ref().is_some_and(|launch| now() - launch.time >= SETTLED);
            let instance = match berth.instance.as_ref().map(|name| (name, instances.remove(name))) {
                Some((_, Some(instance))) => instance,
                Some((name, None)) if is_settled => {
                    Instance { id: name.clone(), state: "terminated".into(), ..Instance::default() }
                }
                // One that was only just launched is ended in a later pass, since EC2 may not know it yet.
                Some((_, None)) => continue,
                None => {
                    is_settled.then(|| self.record(id, |berth| berth.launch = None));
                    continue;
                }
            };
            self.show(id, &instance);
            if self.is_wanted(id) && self.status(id) == Some(Status::Idle) && instance.state != "pending" {
                self.start(&line, id, &instance).await?;
            }
            if !self.is_wanted(id) || !["pending", "running"].contains(&instance.state.as_str()) {
                doomed.extend(is_alive(&instance).then_some(instance.id));
                ended.push(id);
            }
            tokio::task::coop::consume_budget().await;
        }
        // What is left has the tag, and no job.
        let strays =
            instances.into_values().filter(|instance| is_alive(instance) && instance.launch.0.starts_with(&self.tag));
        doomed.extend(strays.map(|instance| instance.id));
        line.ask(move |cloud| cloud.terminate(&doomed)).await?;
        for id in ended {
            self.finish(&line, id).await;
        }
        self.launch_missing(&line).await
    }

    async fn connect(&self) -> Result<Line, Error> {
        let Access { owner, url, keys } = self.access.clone();
        let owner = self.schedd.accounts.find(&owner).await.map_err(Error::Refused)?;
        let mut texts = Vec::new();
        for path in keys {
            let text = eyrie_config::read_text(&read(&owner, path.clone()).await?[..]).unwrap_or_default();
            let text = text.trim_start_matches('\u{feff}').trim().to_owned();
            if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Error::Refused(format!("{path} must hold a key and nothing else")));
            }
            texts.push(text);
        }
        Ok(Line { cloud: Cloud::new(&url, &texts[0], &texts[1]).into(), owner })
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
    async fn start(&self, line: &Line, id: JobId, instance: &Instance) -> Result<(), Error> {
        let ((job, berth), name) = (&self.jobs[&id], instance.id.clone());
        let address = job.ad.string("EC2ElasticIp").map(String::from);
        let volumes = order::pairs(&job.ad, order::VOLUMES).unwrap_or_default();
        if instance.state == "running" && (address.is_some() || !volumes.is_empty()) {
            let equip = move |cloud: &Cloud| {
                address.iter().try_for_each(|address| cloud.associate_address(&name, address))?;
                volumes.iter().try_for_each(|(volume, device)| cloud.attach_volume(&name, volume, device))
            };
            match line.ask(equip).await {
                Err(Error::Refused(why)) => self.hold(id, &why),
                outcome => outcome?,
            }
        }
        let mut queue = self.schedd.queue.lock();
        if queue.start(id, berth.text(), |_, _| {}) {
            queue.note_execution(id, &format!("ec2 {}", self.access.url));
        }
        Ok(())
    }

    /// For a job whose instance has ended.
    async fn finish(&mut self, line: &Line, id: JobId) {
        if self.jobs[&id].0.ad.attribute("EC2KeyPairFile").is_some() {
            let name = self.key_name(id);
            let deleted = line.ask(move |cloud| cloud.delete_key_pair(&name)).await;
            deleted.unwrap_or_else(|why| warn!("the key pair {} is left behind: {why}", self.key_name(id)));
        }
        if !self.is_wanted(id) {
            return self.give_back(id, vacated());
        }
        self.schedd.queue.lock().change(id, |_, ad| _ = ad.set("ExitCode", 0).set("ExitBySignal", false));
        self.give_back(id, Ending::Exited);
    }

    /// Jobs that may have an instance stay, unless they are removed by force.
    fn note_failure(&mut self, why: &Error) {
        let (Access { owner, url, .. }, text) = (&self.access, why.to_string());
        warn!("the instances of {owner} at {url:?} will be looked after later: {text:?}");
        let is_gentle = self.schedd.settings().removal == Stop::Gently;
        for id in self.those(|_, _| true) {
            let (job, berth) = &self.jobs[&id];
            if berth.launch.is_none() && matches!(why, Error::Refused(_)) {
                self.hold(id, &text);
                self.give_back(id, Ending::Unused);
            } else if is_gentle && *job.stop.borrow() == Stop::AtOnce && self.status(id) == Some(Status::Removed) {
                warn!("job {id} is removed by force; end the instances whose tag {TAG} is {} by hand", self.tag);
                self.give_back(id, vacated());
            } else if !self.is_wanted(id) || self.status(id) != Some(Status::Running) {
                self.note_problem(id, &text);
            }
        }
    }

    pub(super) fn those(&self, test: impl Fn(JobId, &Berth) -> bool) -> Vec<JobId> {
        self.jobs.iter().filter(|(id, (_, berth))| test(**id, berth)).map(|(id, _)| *id).collect()
    }

    pub(super) fn is_wanted(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|(job, _)| *job.stop.borrow() == Stop::No)
            && matches!(self.status(id), Some(Status::Idle | Status::Running))
    }

    pub(super) fn record(&mut self, id: JobId, change: impl FnOnce(&mut Berth)) {
        let Some((_, berth)) = self.jobs.get_mut(&id) else { return };
        change(berth);
        self.schedd.queue.lock().set_claim(id, berth.text());
    }

    pub(super) fn hold(&self, id: JobId, why: &str) {
        if self.is_wanted(id) {
            self.schedd.queue.lock().hold(id, &Hold::new(code::CANNOT_START, why));
        }
    }

    pub(super) fn note_problem(&self, id: JobId, why: &str) {
        self.schedd.queue.lock().annotate(id, |_, ad| _ = ad.set("EyrieCloudProblem", one_line(why)));
    }

    pub(super) fn key_name(&self, id: JobId) -> String {
        format!("eyrie-{}-{id}", self.tag)
    }

    fn status(&self, id: JobId) -> Option<Status> {
        Some(self.schedd.queue.lock().job(id)?.status)
    }

    fn give_back(&mut self, id: JobId, ending: Ending) {
        self.jobs.remove(&id);
        self.schedd.queue.lock().end(id, ending, &self.schedd.settings().policy);
    }
}

impl Line {
    pub(super) async fn ask<T: Send + 'static>(&self, call: impl FnOnce(&Cloud) -> T + Send + 'static) -> T {
        let (cloud, _turn) = (self.cloud.clone(), CALLS.acquire().await);
        off_thread(move || call(&cloud)).await
    }
}

/// With the owner's rights.
pub(super) async fn read(owner: &Arc<Account>, path: String) -> Result<Vec<u8>, Error> {
    let (owner, mut bytes) = (owner.clone(), Vec::new());
    off_thread(move || {
        let read =
            owner.act(|| user_file::open(Path::new(&path), OFlags::RDONLY)?.take(MAX_FILE + 1).read_to_end(&mut bytes));
        match read.flatten() {
            Ok(size) if size as u64 > MAX_FILE => {
                Err(Error::Refused(format!("{path} is larger than EC2 allows, {MAX_FILE} bytes")))
            }
            Ok(_) => Ok(bytes),
            Err(why) => Err(Error::Refused(format!("cannot read {path}: {why}"))),
        }
    })
    .await
}

/// One that is only stopped is still paid for, by its disks.
fn is_alive(instance: &Instance) -> bool {
    !["shutting-down", "terminated"].contains(&instance.state.as_str())
}

fn vacated() -> Ending {
    Ending::Failed(Hold::new(code::USER_VACATE, "Its instance was terminated"))
}
