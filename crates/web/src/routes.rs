//! Which path leads where.

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::CpuActivity;
use eyrie_incidents::WorkerQuery;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::access::{self, RequestCredentials};
use crate::connection::HttpConnection;
use crate::reply::{self, ErrorReply, Response};
use crate::source::WhyQuery;
use crate::state::WebState;
use crate::summary::PoolSummary;
use crate::{changes, jobs, listing, metrics};

const PERMIT_TIMEOUT: Duration = Duration::from_secs(15);
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The dashboard's files. They say nothing of the pool, so they need no token.
const PAGES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../dashboard/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("../dashboard/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("../dashboard/icon.svg")),
    ("/app.js", SCRIPT, include_str!("../dashboard/app.js")),
    ("/chart.js", SCRIPT, include_str!("../dashboard/chart.js")),
    ("/elements.js", SCRIPT, include_str!("../dashboard/elements.js")),
    ("/overview.js", SCRIPT, include_str!("../dashboard/overview.js")),
    ("/queue.js", SCRIPT, include_str!("../dashboard/queue.js")),
    ("/slots.js", SCRIPT, include_str!("../dashboard/slots.js")),
    ("/why.js", SCRIPT, include_str!("../dashboard/why.js")),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WhyJobParams {
    id: String,
    schedd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WhyIdleParams {
    by: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WhyWorkerParams {
    name: Option<String>,
}

pub(crate) async fn answer(state: Arc<WebState>, connection: Arc<HttpConnection>, request: Parts) -> Response {
    route(state, connection, &request).await.unwrap_or_else(ErrorReply::into_response)
}

async fn route(state: Arc<WebState>, connection: Arc<HttpConnection>, request: &Parts) -> Result<Response, ErrorReply> {
    access::check_host(&state, request)?;
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Err(ErrorReply(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only; use GET".into()));
    }
    let path = request.uri.path();
    if let Some((_, kind, text)) = PAGES.iter().find(|(known, ..)| *known == path) {
        return Ok(reply::whole(kind, *text));
    }
    if path == "/healthz" {
        state.manager().ok_or_else(|| ErrorReply::unavailable("the collector is off"))?;
        return Ok(reply::whole("text/plain; charset=utf-8", "ok\n"));
    }
    access::check_origin(request)?;
    let credentials = RequestCredentials::of(request, connection.from);
    let manager = credentials.admit(&state).await?;
    let why = |permits, question| {
        let manager = manager.clone();
        let answer = move || manager.explain(question).map_err(|why| ErrorReply(StatusCode::BAD_GATEWAY, why));
        run_with_permit(permits, move || answer().map(|report| reply::json(&report)))
    };
    match path.strip_prefix("/api/v1/").unwrap_or(path) {
        "/metrics" => {
            Ok(reply::whole("text/plain; version=0.0.4; charset=utf-8", metrics::render(&*summary(&state).await?)))
        }
        "summary" => Ok(reply::json(&*summary(&state).await?)),
        "history" => {
            let samples = state.history.lock().select(parameters(request)?);
            Ok(reply::json(&samples))
        }
        "changes" => changes::open(state.clone(), connection, credentials, parameters(request)?),
        "groups" => {
            let params = parameters(request)?;
            run_with_permit(&state.scans, move || listing::groups(manager.store(), params)).await
        }
        "jobs" => {
            let params = parameters(request)?;
            run_with_permit(&state.queues, move || jobs::page(&*manager, params)).await
        }
        "job" => {
            let params = parameters(request)?;
            run_with_permit(&state.queues, move || jobs::one(&*manager, params)).await
        }
        "why/job" => {
            let WhyJobParams { id, schedd } = parameters(request)?;
            let id = id.parse().map_err(|why| ErrorReply::bad_request(format!("id: {why}")))?;
            why(&state.questions, WhyQuery::Job { id, schedd, reach: credentials.reach(&state).await }).await
        }
        "why/idle" => {
            let WhyIdleParams { by } = parameters(request)?;
            listing::expression("by", by.as_deref())?;
            why(&state.questions, WhyQuery::Idle { by }).await
        }
        "why/worker" => {
            let WhyWorkerParams { name } = parameters(request)?;
            why(&state.scans, WhyQuery::Worker(name.as_deref().map(WorkerQuery::named))).await
        }
        name => {
            let nowhere = || ErrorReply(StatusCode::NOT_FOUND, "there is nothing here; try /api/v1/summary".into());
            let list = listing::AdListRoute::named(name).ok_or_else(nowhere)?;
            let params = parameters(request)?;
            let sites = state.settings().sites.clone();
            run_with_permit(&state.scans, move || list.page(manager.store(), &sites, params)).await
        }
    }
}

fn parameters<T: DeserializeOwned>(request: &Parts) -> Result<T, ErrorReply> {
    let query = request.uri.query().unwrap_or_default();
    serde_urlencoded::from_str(query).map_err(|why| ErrorReply::bad_request(format!("in the parameters: {why}")))
}

/// The latest summary. The first is ready a moment after the start.
async fn summary(state: &WebState) -> Result<Arc<PoolSummary>, ErrorReply> {
    let mut summaries = state.summary.subscribe();
    let first = timeout(PERMIT_TIMEOUT, summaries.wait_for(Option::is_some)).await;
    first
        .ok()
        .and_then(|summary| summary.ok()?.clone())
        .ok_or_else(|| ErrorReply::unavailable("the pool is still being counted"))
}

/// Waits for a permit, and runs the work off the I/O threads. The work keeps its permit even if its client leaves.
async fn run_with_permit(
    permits: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<Response, ErrorReply> + Send + 'static,
) -> Result<Response, ErrorReply> {
    let busy = || ErrorReply::unavailable("other requests are being answered; try again");
    let permit = timeout(PERMIT_TIMEOUT, permits.clone().acquire_owned()).await.map_err(|_| busy())?;
    let counted = move || {
        let _permit = permit;
        CpuActivity::Queries.count(work)
    };
    eyrie_host::spawn_blocking(counted).await.map_err(|_| busy())?
}
