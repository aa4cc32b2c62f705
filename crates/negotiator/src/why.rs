//! `EYRIE_WHY`: a question in JSON, and perhaps a job's ad, in; an answer in JSON out.

mod pool_view;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest};
use eyrie_host::Instant;
use eyrie_why::{WhyAnswer, WhyQuestion, explain_idle, explain_job};
use eyrie_wire::{Command, Message};
use serde::Serialize;
use tokio::sync::{Mutex, Semaphore};

use crate::Negotiator;
use crate::pool::PoolAds;

const MOST_WAITING: usize = 16;
/// How long a download of the pool serves further questions.
const DOWNLOAD_LIFETIME: Duration = Duration::from_secs(10);

struct WhyService {
    negotiator: Arc<Negotiator>,
    permits: Semaphore,
    /// The latest download, and when it ended. Whoever holds the lock has the one turn at analysing.
    download: Mutex<Option<(Instant, Arc<PoolAds>)>>,
}

pub(crate) fn route(negotiator: &Arc<Negotiator>) {
    let service = Arc::new(WhyService {
        negotiator: negotiator.clone(),
        permits: Semaphore::new(1 + MOST_WAITING),
        download: Mutex::default(),
    });
    negotiator.daemon.route(&[Command::EYRIE_WHY], &[AccessLevel::Read], move |request| service.clone().serve(request));
}

impl WhyService {
    async fn serve(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        request.stream()?;
        let message = request.receive().await?;
        let answer = self.answer(message).await.unwrap_or_else(|why| encode(&WhyAnswer::<()>::Error(why)));
        let stream = request.stream()?;
        stream.send(stream.message().blob(&answer)).await?;
        Ok(AfterCommand::Close)
    }

    async fn answer(self: &Arc<Self>, mut message: Message) -> Result<Vec<u8>, String> {
        let _permit = self
            .permits
            .try_acquire()
            .map_err(|_| format!("{MOST_WAITING} questions are waiting already; try again"))?;
        let question = message.string().map_err(|error| error.to_string())?;
        let question: WhyQuestion = serde_json::from_str(&question).map_err(|error| {
            format!("the question is not understood ({error}); use Eyrie {}", env!("CARGO_PKG_VERSION"))
        })?;
        let mut download = self.download.lock().await;
        let pool = self.pool(&mut download).await?;
        self.negotiator.off_thread(move |negotiator| analyse(negotiator, &pool, question, message)).await
    }

    async fn pool(self: &Arc<Self>, kept: &mut Option<(Instant, Arc<PoolAds>)>) -> Result<Arc<PoolAds>, String> {
        if let Some((_, pool)) = kept.as_ref().filter(|(since, _)| since.elapsed() < DOWNLOAD_LIFETIME) {
            return Ok(pool.clone());
        }
        let pool =
            Arc::new(self.negotiator.whole_pool().await.map_err(|why| format!("it cannot read the pool: {why}"))?);
        if self.negotiator.store.lock().is_none() {
            *kept = Some((Instant::now(), pool.clone()));
            self.negotiator.daemon.spawn(self.clone().forget_later());
        }
        Ok(pool)
    }

    /// A large pool takes gigabytes, which should not wait for the next question to be freed.
    async fn forget_later(self: Arc<Self>) {
        tokio::time::sleep(DOWNLOAD_LIFETIME).await;
        let stale = self.download.lock().await.take_if(|(since, _)| since.elapsed() >= DOWNLOAD_LIFETIME);
        self.negotiator.off_thread(|_| drop(stale)).await;
    }
}

fn analyse(
    negotiator: &Negotiator,
    pool: &PoolAds,
    question: WhyQuestion,
    mut rest: Message,
) -> Result<Vec<u8>, String> {
    let settings = negotiator.settings();
    let last_round = negotiator.last_round();
    let name = Some(negotiator.name.clone());
    let last_cycle = Some(last_round.time).filter(|&time| time > 0);
    Ok(match question {
        WhyQuestion::Job { id, schedds } => {
            let job: Option<Ad> = (!rest.is_finished())
                .then(|| rest.ad())
                .transpose()
                .map_err(|why| format!("the job's ad is refused: {why}"))?;
            let mut report =
                pool_view::with(pool, &last_round, &settings, |view| explain_job(view, id, &schedds, job.as_ref()));
            (report.negotiator, report.last_cycle) = (name, last_cycle);
            encode(&WhyAnswer::Report(report))
        }
        WhyQuestion::Idle { by } => {
            let by =
                by.as_deref().map(Expr::parse).transpose().map_err(|why| format!("--by is no expression: {why}"))?;
            let by = by.as_ref().or(settings.policy.partition_by.as_ref());
            let mut report = pool_view::with(pool, &last_round, &settings, |view| explain_idle(view, by));
            (report.negotiator, report.last_cycle) = (name, last_cycle);
            encode(&WhyAnswer::Report(report))
        }
    })
}

fn encode(answer: &WhyAnswer<impl Serialize>) -> Vec<u8> {
    // Only a map whose keys are not strings could fail, and reports have none.
    serde_json::to_vec(answer).unwrap_or_default()
}
