//! Making changes durable, many in one write, and only then acting on them.
//!
//! New jobs enter the queue only once they are on disk. Any other change takes effect in memory at once; its events,
//! and whoever must be told of it, wait for the disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tracing::{error, info};

use crate::job::JobId;
use crate::ledger::{Changes, Ledger, Row};
use crate::post::Letter;
use crate::queue::Unsaved;
use crate::{Schedd, off_thread};

const RETRY: Duration = Duration::from_secs(1);
/// How long a change that nobody waits for may wait for company. A short job makes a dozen, and each write has a sync.
const LINGER: Duration = Duration::from_millis(250);
/// So many new jobs enter the queue before others get a turn at its lock.
const INSERTED_AT_ONCE: usize = 500;

/// What waits for the next write.
#[derive(Default)]
pub(crate) struct Pending {
    waiters: Vec<Answer>,
    submissions: Vec<(Changes, Answer)>,
    /// In order; `None` for one that has ended.
    claims: Vec<(i64, Option<Arc<str>>)>,
}

type Answer = oneshot::Sender<Result<(), String>>;

pub(crate) struct Saver {
    pub(crate) schedd: Arc<Schedd>,
    pub(crate) ledger: Ledger,
    /// The number of the latest letter.
    pub(crate) letters: i64,
    pub(crate) finished: mpsc::UnboundedSender<Vec<JobId>>,
}

impl Schedd {
    /// Returns once the queue, as it is now, is durable. After an error it is tried again without being asked.
    pub(crate) async fn saved(&self) -> Result<(), String> {
        self.ask_saver(|pending, answer| pending.waiters.push(answer)).await
    }

    /// Adds clusters and their jobs. After an error nothing of them is left.
    pub(crate) async fn enqueue(&self, new: Changes) -> Result<(), String> {
        self.ask_saver(|pending, answer| pending.submissions.push((new, answer))).await
    }

    /// So that a claim that has no job when the schedd crashes can be given up afterwards.
    pub(crate) fn save_claim(&self, number: i64, whereabouts: Option<Arc<str>>) {
        self.pending.lock().claims.push((number, whereabouts));
        self.signals.save.notify_one();
    }

    async fn ask_saver(&self, ask: impl FnOnce(&mut Pending, Answer)) -> Result<(), String> {
        let (answer, answered) = oneshot::channel();
        ask(&mut self.pending.lock(), answer);
        self.signals.save.notify_one();
        self.signals.save_now.notify_one();
        answered.await.unwrap_or_else(|_| Err("the schedd is stopping".into()))
    }
}

impl Saver {
    pub(crate) async fn run(mut self) {
        let mut has_failed = false;
        loop {
            // Letters that were delivered are struck off with the next write, or after this long.
            let _ = tokio::time::timeout(RETRY, self.schedd.signals.save.notified()).await;
            let _ = tokio::time::timeout(LINGER, self.schedd.signals.save_now.notified()).await;
            let outcome;
            (self, outcome) = off_thread(move || {
                let outcome = self.save();
                (self, outcome)
            })
            .await;
            match (std::mem::replace(&mut has_failed, outcome.is_err()), outcome) {
                (false, Err(why)) => error!("{why}. Until then no job is submitted, started or finished"),
                (true, Err(_)) => tokio::time::sleep(RETRY / 5).await,
                (true, Ok(())) => info!("the queue is being saved again"),
                (false, Ok(())) => {}
            }
        }
    }

    fn save(&mut self) -> Result<(), String> {
        // Taken first, so that all that they wait for is among the changes.
        let Pending { waiters, mut submissions, claims } = std::mem::take(&mut *self.schedd.pending.lock());
        let (changes, finished) = self.collect(claims);
        for (new, _) in &mut submissions {
            new.letters = self.bundle(new.letters.drain(..).map(|(_, letter)| letter));
        }
        let all = Vec::from_iter([&changes].into_iter().chain(submissions.iter().map(|(new, _)| new)));
        let is_idle = all.iter().all(|changes| changes.is_empty());
        let mut outcome = if is_idle { Ok(()) } else { self.ledger.save(&all).map_err(|why| why.to_string()) };
        if let Some(why) = outcome.clone().err().filter(|_| !submissions.is_empty()) {
            submissions.drain(..).for_each(|(_, answer)| _ = answer.send(Err(why.clone())));
            // There may be room for the rest.
            outcome = self.ledger.save(&[&changes]).map_err(|why| why.to_string());
        }
        if outcome.is_ok() {
            self.schedd.send_letters(changes.letters, false);
            for (new, answer) in submissions {
                self.admit(new);
                let _ = answer.send(Ok(()));
            }
            if !finished.is_empty() {
                let _ = self.finished.send(finished);
            }
        } else {
            self.put_back(changes, finished);
        }
        waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
        outcome
    }

    fn collect(&mut self, claims: Vec<(i64, Option<Arc<str>>)>) -> (Changes, Vec<JobId>) {
        let mut queue = self.schedd.queue.lock();
        let Unsaved { clusters, jobs, letters, finished } = std::mem::take(&mut queue.unsaved);
        let row = |id: JobId| {
            let (job, cluster) = queue.job(id).zip(queue.cluster(id.cluster))?;
            Some(Row { ad: job.ad.clone(), cluster: cluster.clone(), claim: job.claim.clone() })
        };
        let mut jobs = Vec::from_iter(jobs.into_iter().map(|id| (id, row(id))));
        let clusters = clusters.into_iter().map(|number| (number, queue.cluster(number).cloned())).collect();
        drop(queue);
        jobs.sort_unstable_by_key(|(id, _)| *id);
        let delivered = std::mem::take(&mut *self.schedd.post.delivered.lock());
        (Changes { next_cluster: 0, clusters, jobs, claims, letters: self.bundle(letters), delivered }, finished)
    }

    /// One numbered letter for each log.
    fn bundle(&mut self, letters: impl IntoIterator<Item = Letter>) -> Vec<(i64, Letter)> {
        let mut texts = BTreeMap::<_, String>::new();
        for Letter { owner, path, text } in letters {
            *texts.entry((owner, path)).or_default() += &text;
        }
        let numbered = texts.into_iter().map(|((owner, path), text)| {
            self.letters += 1;
            (self.letters, Letter { owner, path, text })
        });
        numbered.collect()
    }

    fn admit(&self, new: Changes) {
        self.schedd.send_letters(new.letters, false);
        let mut counts = BTreeMap::new();
        new.jobs.iter().for_each(|(id, _)| *counts.entry(id.cluster).or_insert(0) += 1);
        let mut queue = self.schedd.queue.lock();
        for (number, ad) in new.clusters {
            queue.insert_cluster(number, ad.unwrap_or_default(), counts.get(&number).copied().unwrap_or(0));
        }
        for (count, (id, row)) in (1..).zip(new.jobs) {
            row.map(|row| queue.insert(id, row.ad, None));
            if count % INSERTED_AT_ONCE == 0 {
                parking_lot::MutexGuard::bump(&mut queue);
            }
        }
    }

    fn put_back(&self, changes: Changes, finished: Vec<JobId>) {
        self.schedd.post.delivered.lock().extend(changes.delivered);
        self.schedd.pending.lock().claims.splice(..0, changes.claims);
        let unsaved = &mut self.schedd.queue.lock().unsaved;
        unsaved.clusters.extend(changes.clusters.into_iter().map(|(number, _)| number));
        unsaved.jobs.extend(changes.jobs.into_iter().map(|(id, _)| id));
        unsaved.letters.splice(..0, changes.letters.into_iter().map(|(_, letter)| letter));
        unsaved.finished.splice(..0, finished);
    }
}
