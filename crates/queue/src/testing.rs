//! A queue for tests, with a clock of its own and a record of what it has asked for.

use std::sync::Arc;

use eyrie_classad::{Ad, split_line};
use eyrie_config::{Config, ConfigSource};
use eyrie_job::{JobId, attr};

use crate::{
    ClaimedSlot, Effect, JobEvent, JobIdRanges, JobQueue, JobState, Placement, QueueAction, QueueDriver, QueueEvent,
    QueueSettings, RunEnd, SavedJob, SavedRequest, UserChange,
};

/// The first job of the first cluster, which the methods without an id work on.
pub(crate) const FIRST: JobId = JobId { cluster: 1, proc: 0 };
pub(crate) const SUBMITTER: &str = "alice@here";

pub(crate) struct TestQueue {
    pub(crate) queue: JobQueue,
    pub(crate) now: i64,
    pub(crate) effects: Vec<Effect>,
}

/// Makes an ad from assignments with `;` between them.
pub(crate) fn ad(text: &str) -> Ad {
    let mut ad = Ad::builder();
    for (name, value) in text.split([';', '\n']).filter_map(split_line) {
        ad.set_text(name, value);
    }
    ad.build()
}

pub(crate) fn settings(config: &str) -> Arc<QueueSettings> {
    QueueSettings::read(&Config::load(&ConfigSource::text(config), "SCHEDD", None).unwrap()).unwrap().into()
}

pub(crate) fn on_slot() -> Placement {
    Placement::slot(ClaimedSlot::new("<worker>", "claim"))
}

impl TestQueue {
    pub(crate) fn empty(settings: Arc<QueueSettings>) -> Self {
        Self { queue: JobQueue::new(1, "here", settings), now: 1000, effects: Vec::new() }
    }

    /// One idle job with these attributes.
    pub(crate) fn with_job(attributes: &str) -> Self {
        Self::empty(settings("")).with_clusters(&[(attributes, 1)])
    }

    /// Adds clusters from 1 on, each with these attributes and so many idle jobs.
    pub(crate) fn with_clusters(mut self, clusters: &[(&str, u32)]) -> Self {
        let mut request = SavedRequest::default();
        for (number, (attributes, jobs)) in (1..).zip(clusters) {
            let cluster = ad(&format!("User = \"{SUBMITTER}\"; JobUniverse = 5; UserLog = \"/log\"; {attributes}"));
            for proc in 0..*jobs {
                let ad = cluster.edit().set(attr::PROC_ID, i64::from(proc)).set(attr::JOB_STATUS, 1).build();
                request.jobs.push(SavedJob { id: JobId { cluster: number, proc }, ad, placement: None });
            }
            request.clusters.push((number, cluster));
        }
        request.apply_to(&mut self);
        self.effects.clear();
        self
    }

    /// Gives whether the event applied.
    pub(crate) fn try_apply(&mut self, event: QueueEvent) -> bool {
        let Some(effects) = self.queue.apply(event, self.now) else { return false };
        self.effects.extend(effects);
        true
    }

    pub(crate) fn send(&mut self, event: JobEvent) -> bool {
        self.try_apply(QueueEvent::Job(FIRST, event))
    }

    pub(crate) fn act(&mut self, action: QueueAction) {
        let ids = JobIdRanges::from_iter([FIRST]);
        self.change(UserChange::Act { action, reason: "why".into(), subcode: 0, ids });
    }

    pub(crate) fn change(&mut self, change: UserChange) {
        SavedRequest { changes: vec![change], ..SavedRequest::default() }.apply_to(self);
    }

    pub(crate) fn start(&mut self) {
        assert!(self.send(JobEvent::Taken));
        assert!(self.send(JobEvent::Started(on_slot(), &mut |job| job.set(attr::REMOTE_HOST, "slot1@worker"))));
    }

    /// Starts the job's program, and forgets the events so far.
    pub(crate) fn execute(&mut self) {
        self.start();
        assert!(self.send(JobEvent::Executing { host: "<worker>".into(), scratch: None }));
        self.logged();
    }

    /// Gives the job back, with the policy's verdict if it has exited.
    pub(crate) fn end(&mut self, how: RunEnd) {
        let policy = &self.queue.settings().policy;
        let verdict = matches!(how, RunEnd::Exited).then(|| policy.at_exit(&self.ad(), self.now)).flatten();
        assert!(self.send(JobEvent::Ended { how, verdict }));
    }

    /// Saves the queue, and gives the numbers of the events that were logged since the last save.
    pub(crate) fn logged(&mut self) -> Vec<u8> {
        let batch = self.queue.begin_save();
        self.apply(QueueEvent::Saved);
        batch.log_entries.iter().map(|entry| entry.event.number()).collect()
    }

    pub(crate) fn ad(&self) -> Ad {
        self.queue.job(FIRST).unwrap().ad().clone()
    }

    pub(crate) fn state(&self) -> &JobState {
        self.queue.job(FIRST).unwrap().state()
    }

    /// The texts of these attributes of the job, with `-` for one that it lacks.
    pub(crate) fn shown(&self, names: &str) -> String {
        let ad = self.ad();
        Vec::from_iter(names.split(' ').map(|name| ad.attribute(name).map_or("-", |found| found.text()))).join(" ")
    }

    /// The first job and the size of each autocluster, most urgent first.
    pub(crate) fn requests(&self) -> Vec<String> {
        self.queue.resource_requests(SUBMITTER).map(|request| format!("{} x{}", request.first, request.count)).collect()
    }

    pub(crate) fn regroup(&mut self) {
        while self.try_apply(QueueEvent::Regroup) {}
    }
}

impl QueueDriver for TestQueue {
    fn queue(&self) -> &JobQueue {
        &self.queue
    }

    fn apply(&mut self, event: QueueEvent) {
        self.try_apply(event);
    }
}
