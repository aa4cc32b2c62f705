//! Asks a pool's collectors for ads.

use std::io;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets, peek_line};
use eyrie_host::hash::SipHashMap;
use eyrie_wire::{Address, Command, Message, Stream, WireError};
use tokio::time::timeout;

use super::{DaemonClient, DialError};
use crate::staggered::StaggeredAttempts;

/// The answer to a query is one message, however large the pool.
const MAX_ANSWER: usize = 8 << 30;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a collector may be silent before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(500);
/// How often a running query is looked at, to see whether it is getting anywhere.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

impl DaemonClient {
    /// The ads that the first collector to answer gives. The one that answered last time is asked first, and the
    /// error is that one's.
    pub async fn query(
        &self,
        collectors: &[Address],
        command: Command,
        query: &Ad,
    ) -> Result<Vec<(Ad, Secrets)>, DialError> {
        let mut order = Vec::from_iter(collectors);
        let latest = self.last_collector.lock().clone();
        order.sort_by_key(|address| Some(*address) != latest.as_ref());
        let attempts = StaggeredAttempts::new(HEAD_START);
        let queries = order.iter().map(|address| self.query_one(address, command, query, &attempts)).collect();
        let (winner, ads) = attempts.run(queries).await.map_err(|error| error.unwrap_or(DialError::NoCollector))?;
        *self.last_collector.lock() = Some(order[winner].clone());
        Ok(ads)
    }

    async fn query_one(
        &self,
        address: &Address,
        command: Command,
        query: &Ad,
        attempts: &StaggeredAttempts,
    ) -> Result<Vec<(Ad, Secrets)>, DialError> {
        let stream = self.dial(address, command, None).await?;
        let answer = timeout(ANSWER_TIMEOUT, download(stream, query, attempts)).await;
        answer
            .unwrap_or(Err(WireError::TimedOut(ANSWER_TIMEOUT.as_secs())))
            .map_err(|cause| DialError::failed(address, cause))
    }
}

/// A long answer that keeps coming counts as progress, so that a large pool is not fetched twice.
async fn download(
    mut stream: Stream,
    query: &Ad,
    attempts: &StaggeredAttempts,
) -> Result<Vec<(Ad, Secrets)>, WireError> {
    stream.send(stream.message().ad(query)).await?;
    stream.set_limit(MAX_ANSWER);
    let answer = loop {
        let before = stream.received();
        match timeout(PROGRESS_INTERVAL, stream.receive()).await {
            Ok(answer) => break answer?,
            Err(_) if stream.received() != before => attempts.note_progress(),
            Err(_) => {}
        }
    };
    let mut reading = eyrie_host::spawn_blocking(|| read_answer(answer));
    loop {
        attempts.note_progress();
        if let Ok(ads) = timeout(PROGRESS_INTERVAL, &mut reading).await {
            return ads.map_err(io::Error::other)?;
        }
    }
}

/// Each ad shares memory with the latest one from the same daemon, since one machine's slots are much alike.
fn read_answer(mut answer: Message) -> Result<Vec<(Ad, Secrets)>, WireError> {
    let mut ads: Vec<(Ad, Secrets)> = Vec::new();
    let mut latest_from = SipHashMap::default();
    while answer.int()? != 0 {
        let lines = answer.ad_lines()?;
        let address = peek_line(&lines, "MyAddress").map(String::from);
        let sibling = latest_from.get(&address).map(|&index: &usize| &ads[index].0);
        match Ad::from_lines(&lines, sibling.as_slice()) {
            Ok(ad) => {
                latest_from.insert(address, ads.len());
                ads.push(ad);
            }
            Err(why) => tracing::warn!("an ad in a collector's answer was skipped: {why}"),
        }
    }
    Ok(ads)
}
