//! `EYRIE_WHY`: a question in JSON, and perhaps a job's ad, in; an answer in JSON out.

mod pool_view;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, SyntaxError};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest};
use eyrie_host::Instant;
use eyrie_why::{WhyAnswer, WhyQuestion, explain_idle, explain_job};
use eyrie_wire::{Command, Message, WireError};
use serde::Serialize;
use tokio::sync::{Mutex, Semaphore};

use crate::Negotiator;
use crate::pool::{PoolAds, PoolDownloadError};

const MAX_WAITING: usize = 16;
/// How long a download of the pool serves further questions.
const DOWNLOAD_LIFETIME: Duration = Duration::from_secs(10);

struct WhyService {
    negotiator: Arc<Negotiator>,
    /// One permit for the question that is being answered, and one for each that may wait.
    permits: Semaphore,
    /// The latest download of the pool, and when it ended. Its lock also makes the analyses run one at a time.
    download: Mutex<Option<(Instant, Arc<PoolAds>)>>,
}

/// Why a question gets no report. The tool prints it.
#[derive(Debug, thiserror::Error)]
enum WhyError {
    #[error("{MAX_WAITING} questions are waiting already; try again")]
    Busy,
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("the question is not understood ({0}); use Eyrie {version}", version = env!("CARGO_PKG_VERSION"))]
    BadQuestion(#[from] serde_json::Error),
    #[error("it cannot read the pool: {0}")]
    PoolAds(#[from] PoolDownloadError),
    #[error("the job's ad is refused: {0}")]
    BadJobAd(WireError),
    #[error("--by is no expression: {0}")]
    BadSiteExpression(#[from] SyntaxError),
}

pub(crate) fn route(negotiator: &Arc<Negotiator>) {
    let service = Arc::new(WhyService {
        negotiator: negotiator.clone(),
        permits: Semaphore::new(1 + MAX_WAITING),
        download: Mutex::default(),
    });
    negotiator.daemon.route(&[Command::EYRIE_WHY], &[AccessLevel::Read], move |request| service.clone().serve(request));
}

impl WhyService {
    async fn serve(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        request.stream()?;
        let message = request.receive().await?;
        let answer = self.answer(message).await.unwrap_or_else(|why| encode(&WhyAnswer::<()>::Error(why.to_string())));
        let stream = request.stream()?;
        stream.send(stream.message().blob(&answer)).await?;
        Ok(AfterCommand::Close)
    }

    async fn answer(self: &Arc<Self>, mut message: Message) -> Result<Vec<u8>, WhyError> {
        let _permit = self.permits.try_acquire().map_err(|_| WhyError::Busy)?;
        let question: WhyQuestion = serde_json::from_str(&message.string()?)?;
        let mut download = self.download.lock().await;
        let pool = self.pool(&mut download).await?;
        self.negotiator.off_thread(move |negotiator| analyse(negotiator, &pool, question, message)).await
    }

    async fn pool(self: &Arc<Self>, kept: &mut Option<(Instant, Arc<PoolAds>)>) -> Result<Arc<PoolAds>, WhyError> {
        if let Some((_, pool)) = kept.as_ref().filter(|(since, _)| since.elapsed() < DOWNLOAD_LIFETIME) {
            return Ok(pool.clone());
        }
        let pool = Arc::new(self.negotiator.whole_pool().await?);
        if self.negotiator.store.lock().is_none() {
            *kept = Some((Instant::now(), pool.clone()));
            self.negotiator.daemon.spawn(self.clone().forget_later());
        }
        Ok(pool)
    }

    /// Frees a download once it is too old to use. A large pool takes gigabytes, which should not wait for the next
    /// question.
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
) -> Result<Vec<u8>, WhyError> {
    let settings = negotiator.settings();
    let last_round = negotiator.last_round();
    let name = Some(negotiator.name.to_string());
    let last_cycle = (last_round.time > 0).then_some(last_round.time);
    Ok(match question {
        WhyQuestion::Job { id, schedds } => {
            let job: Option<Ad> = if rest.is_finished() { None } else { Some(rest.ad().map_err(WhyError::BadJobAd)?) };
            let mut report =
                pool_view::with(pool, &last_round, &settings, |view| explain_job(view, id, &schedds, job.as_ref()));
            report.negotiator = name;
            report.last_cycle = last_cycle;
            encode(&WhyAnswer::Report(report))
        }
        WhyQuestion::Idle { by } => {
            let by = by.as_deref().map(Expr::parse).transpose()?;
            let by = by.as_ref().or(settings.policy.partition_by.as_ref());
            let mut report = pool_view::with(pool, &last_round, &settings, |view| explain_idle(view, by));
            report.negotiator = name;
            report.last_cycle = last_cycle;
            encode(&WhyAnswer::Report(report))
        }
    })
}

fn encode(answer: &WhyAnswer<impl Serialize>) -> Vec<u8> {
    // Only a map whose keys are not strings could fail, and reports have none.
    serde_json::to_vec(answer).unwrap_or_default()
}
