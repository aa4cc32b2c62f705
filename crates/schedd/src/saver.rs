//! Making changes durable, many in one write, and only then acting on them.
//!
//! What a tool asks for, be it new jobs or an [`Order`], reaches the queue only once it is on disk. What the schedd does by
//! itself takes effect in memory at once; its events, and whoever must be told of it, wait for the disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::DedicatedThread;
use tokio::sync::{mpsc, oneshot};
use tracing::{error, info};

use crate::Schedd;
use crate::job::JobId;
use crate::ledger::{Changes, QueueDb, Room, Row};
use crate::order::Order;
use crate::post::Letter;
use crate::queue::Unsaved;

const RETRY: Duration = Duration::from_secs(1);
/// How long a change that nobody waits for may wait for company. A short job makes a dozen, and each write has a sync.
const LINGER: Duration = Duration::from_millis(250);
/// So many new jobs enter the queue before others get a turn at its lock.
const INSERTED_AT_ONCE: usize = 500;

/// What waits for the next write.
#[derive(Default)]
pub(crate) struct Pending {
    waiters: Vec<Answer>,
    requests: Vec<(Changes, Answer)>,
    /// In order; `None` for one that has ended.
    claims: Vec<(i64, Option<Arc<str>>)>,
    /// The next write is to be the last.
    close: Option<Answer>,
    /// The last write failed, or left the reserve less than whole.
    is_short_of_room: bool,
}

type Answer = oneshot::Sender<Result<(), String>>;

pub(crate) struct Saver {
    pub(crate) schedd: Arc<Schedd>,
    pub(crate) ledger: QueueDb,
    /// The number of the latest letter or order.
    pub(crate) latest_row: i64,
    /// The orders whose effects are in memory, and are not saved yet.
    pub(crate) carried_out: Vec<i64>,
    pub(crate) finished: mpsc::UnboundedSender<Vec<JobId>>,
}

impl Schedd {
    /// Returns once the queue, as it is now, is durable. After an error it is tried again without being asked.
    pub(crate) async fn saved(&self) -> Result<(), String> {
        self.ask_saver(|pending, answer| pending.waiters.push(answer)).await
    }

    /// Adds clusters and their jobs, and carries out orders. After an error nothing has changed.
    pub(crate) async fn enqueue(&self, new: Changes) -> Result<(), String> {
        self.ask_saver(|pending, answer| pending.requests.push((new, answer))).await
    }

    /// Returns once the order is durable, and the queue shows it. After an error nothing has changed.
    pub(crate) async fn carry_out(&self, order: Order) -> Result<(), String> {
        self.enqueue(Changes { orders: vec![(0, order)], ..Changes::default() }).await
    }

    /// After this succeeds, a small order can be saved even if the disk has filled meanwhile.
    pub(crate) async fn check_room(&self) -> Result<(), String> {
        let is_short = self.pending.lock().is_short_of_room;
        if is_short { self.enqueue(Changes::default()).await } else { Ok(()) }
    }

    /// So that a claim that has no job when the schedd crashes can be given up afterwards.
    pub(crate) fn save_claim(&self, number: i64, whereabouts: Option<Arc<str>>) {
        self.pending.lock().claims.push((number, whereabouts));
        self.signals.save.notify_one();
    }

    /// Saves the queue for the last time. Whoever then waits for a save is never answered.
    pub(crate) async fn close_queue(&self) -> Result<(), String> {
        self.ask_saver(|pending, answer| pending.close = Some(answer)).await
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
    pub(crate) async fn run(mut self, thread: DedicatedThread) {
        let mut has_failed = false;
        loop {
            // Letters that were delivered are struck off with the next write, or after this long.
            let _ = tokio::time::timeout(RETRY, self.schedd.signals.save.notified()).await;
            let _ = tokio::time::timeout(LINGER, self.schedd.signals.save_now.notified()).await;
            let close = self.schedd.pending.lock().close.take();
            if let Some(answer) = close {
                let _ = answer.send(thread.run(move || self.close()).await);
                return;
            }
            let outcome;
            (self, outcome) = thread
                .run(move || {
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

    fn close(mut self) -> Result<(), String> {
        self.schedd.pending.lock().requests.clear();
        self.save()?;
        if !self.carried_out.is_empty() {
            self.save()?;
        }
        self.ledger.close().map_err(|why| why.to_string())
    }

    /// The outcome is that of the queue's own changes. Each request is told its own.
    fn save(&mut self) -> Result<(), String> {
        // Taken first, so that all that they wait for is among the changes.
        let (waiters, mut requests, claims) = {
            let pending = &mut *self.schedd.pending.lock();
            (std::mem::take(&mut pending.waiters), std::mem::take(&mut pending.requests), pending.claims.split_off(0))
        };
        // A tool that has given up waiting has told its user of a failure.
        requests.retain(|(_, answer)| !answer.is_closed());
        let (changes, finished) = self.collect(claims);
        for (new, _) in &mut requests {
            new.letters = self.bundle(new.letters.drain(..).map(|(_, letter)| letter));
            for (number, _) in &mut new.orders {
                self.latest_row += 1;
                *number = self.latest_row;
            }
        }
        let (outcome, answers) = self.write(&changes, &Vec::from_iter(requests.iter().map(|(new, _)| new)));
        self.schedd.pending.lock().is_short_of_room = outcome.is_err() || !self.ledger.has_whole_reserve();
        if outcome.is_ok() {
            self.schedd.send_letters(changes.letters, false);
            if !finished.is_empty() {
                let _ = self.finished.send(finished);
            }
        } else {
            self.put_back(changes, finished);
        }
        waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
        for ((new, answer), written) in requests.into_iter().zip(answers) {
            let _ = answer.send(written.map(|()| self.admit(new)));
        }
        outcome
    }

    /// Writes all in one transaction. If that fails, it writes as much as there is room for.
    fn write(&mut self, changes: &Changes, requests: &[&Changes]) -> (Result<(), String>, Vec<Result<(), String>>) {
        let mut save = |all: &[&Changes], room| self.ledger.save(all, room).map_err(|why| why.to_string());
        let own_room = if changes.carried_out.is_empty() { Room::Free } else { Room::HalfOfReserve };
        if requests.is_empty() {
            return (save(&[changes], own_room), Vec::new());
        }
        if save(&[&[changes], requests].concat(), Room::BesideReserve).is_ok() {
            return (Ok(()), vec![Ok(()); requests.len()]);
        }
        let outcome = save(&[changes], own_room);
        let answers = requests.iter().map(|request| {
            if request.orders.is_empty() || !request.jobs.is_empty() {
                outcome.clone().and_then(|()| save(&[request], Room::BesideReserve))
            } else if request.orders.iter().all(|(_, order)| order.stops_jobs()) {
                save(&[request], Room::AllOfReserve)
            } else {
                save(&[request], Room::HalfOfReserve)
            }
        });
        let answers = answers.collect();
        (outcome, answers)
    }

    fn collect(&mut self, claims: Vec<(i64, Option<Arc<str>>)>) -> (Changes, Vec<JobId>) {
        let mut queue = self.schedd.queue.lock();
        let Unsaved { clusters, jobs, status_changes, letters, finished } = std::mem::take(&mut queue.unsaved);
        let row = |id: JobId| {
            let (job, cluster) = queue.job(id).zip(queue.cluster(id.cluster))?;
            Some(Row { ad: job.ad.clone(), cluster: cluster.clone(), claim: job.claim.clone() })
        };
        let mut jobs = Vec::from_iter(jobs.into_iter().map(|id| (id, row(id))));
        let clusters = clusters.into_iter().map(|number| (number, queue.cluster(number).cloned())).collect();
        drop(queue);
        jobs.sort_unstable_by_key(|(id, _)| *id);
        let delivered = std::mem::take(&mut *self.schedd.post.delivered.lock());
        let carried_out = std::mem::take(&mut self.carried_out);
        let letters = self.bundle(letters);
        (
            Changes { clusters, jobs, status_changes, claims, letters, delivered, carried_out, ..Changes::default() },
            finished,
        )
    }

    /// One numbered letter for each log.
    fn bundle(&mut self, letters: impl IntoIterator<Item = Letter>) -> Vec<(i64, Letter)> {
        let mut texts = BTreeMap::<_, String>::new();
        for Letter { owner, path, text } in letters {
            *texts.entry((owner, path)).or_default() += &text;
        }
        let numbered = texts.into_iter().map(|((owner, path), text)| {
            self.latest_row += 1;
            (self.latest_row, Letter { owner, path, text })
        });
        numbered.collect()
    }

    /// Since this happens between two writes, no write has only a part of an order's effects.
    fn admit(&mut self, new: Changes) {
        self.schedd.send_letters(new.letters, false);
        if let Some(users) = new.users {
            *self.schedd.users.lock() = users;
        }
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
        drop(queue);
        for (number, order) in new.orders {
            self.schedd.apply_order(&order);
            self.carried_out.push(number);
        }
    }

    fn put_back(&mut self, changes: Changes, finished: Vec<JobId>) {
        self.carried_out = changes.carried_out;
        self.schedd.post.delivered.lock().extend(changes.delivered);
        self.schedd.pending.lock().claims.splice(..0, changes.claims);
        let unsaved = &mut self.schedd.queue.lock().unsaved;
        unsaved.clusters.extend(changes.clusters.into_iter().map(|(number, _)| number));
        unsaved.jobs.extend(changes.jobs.into_iter().map(|(id, _)| id));
        unsaved.status_changes.splice(..0, changes.status_changes);
        unsaved.letters.splice(..0, changes.letters.into_iter().map(|(_, letter)| letter));
        unsaved.finished.splice(..0, finished);
    }
}
