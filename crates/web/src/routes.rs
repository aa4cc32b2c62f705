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

use crate::connection::Visitor;
use crate::gate::{self, Pass};
use crate::reply::{self, Problem, Response};
use crate::source::WhyQuery;
use crate::state::Site;
use crate::summary::Summary;
use crate::{changes, jobs, listing, metrics};

const FOR_A_TURN: Duration = Duration::from_secs(15);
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
struct AboutJob {
    id: String,
    schedd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AboutIdle {
    by: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AboutWorker {
    name: Option<String>,
}

pub(crate) async fn answer(site: Arc<Site>, visitor: Arc<Visitor>, request: Parts) -> Response {
    route(site, visitor, &request).await.unwrap_or_else(Problem::into_response)
}

async fn route(site: Arc<Site>, visitor: Arc<Visitor>, request: &Parts) -> Result<Response, Problem> {
    gate::check_host(&site, request)?;
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Err(Problem(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only; use GET".into()));
    }
    let path = request.uri.path();
    if let Some((_, kind, text)) = PAGES.iter().find(|(known, ..)| *known == path) {
        return Ok(reply::whole(kind, *text));
    }
    if path == "/healthz" {
        site.manager().ok_or_else(|| Problem::unavailable("the collector is off"))?;
        return Ok(reply::whole("text/plain; charset=utf-8", "ok\n"));
    }
    gate::check_origin(request)?;
    let pass = Pass::of(request, visitor.from);
    let manager = pass.admit(&site).await?;
    let why = |turns, question| {
        let manager = manager.clone();
        let answer = move || manager.explain(question).map_err(|why| Problem(StatusCode::BAD_GATEWAY, why));
        in_turn(turns, move || answer().map(|report| reply::json(&report)))
    };
    match path.strip_prefix("/api/v1/").unwrap_or(path) {
        "/metrics" => {
            Ok(reply::whole("text/plain; version=0.0.4; charset=utf-8", metrics::render(&*summary(&site).await?)))
        }
        "summary" => Ok(reply::json(&*summary(&site).await?)),
        "history" => {
            let samples = site.history.lock().select(parameters(request)?);
            Ok(reply::json(&samples))
        }
        "changes" => changes::open(site.clone(), visitor, pass, parameters(request)?),
        "groups" => {
            let wish = parameters(request)?;
            in_turn(&site.scans, move || listing::groups(manager.store(), wish)).await
        }
        "jobs" => {
            let wish = parameters(request)?;
            in_turn(&site.queues, move || jobs::page(&*manager, wish)).await
        }
        "job" => {
            let wish = parameters(request)?;
            in_turn(&site.queues, move || jobs::one(&*manager, wish)).await
        }
        "why/job" => {
            let AboutJob { id, schedd } = parameters(request)?;
            let id = id.parse().map_err(|why| Problem::bad_request(format!("id: {why}")))?;
            why(&site.questions, WhyQuery::Job { id, schedd, reach: pass.reach(&site).await }).await
        }
        "why/idle" => {
            let AboutIdle { by } = parameters(request)?;
            listing::expression("by", by.as_deref())?;
            why(&site.questions, WhyQuery::Idle { by }).await
        }
        "why/worker" => {
            let AboutWorker { name } = parameters(request)?;
            why(&site.scans, WhyQuery::Worker(name.as_deref().map(WorkerQuery::named))).await
        }
        name => {
            let nowhere = || Problem(StatusCode::NOT_FOUND, "there is nothing here; try /api/v1/summary".into());
            let list = listing::List::named(name).ok_or_else(nowhere)?;
            let wish = parameters(request)?;
            let sites = site.settings().sites.clone();
            in_turn(&site.scans, move || list.page(manager.store(), &sites, wish)).await
        }
    }
}

fn parameters<T: DeserializeOwned>(request: &Parts) -> Result<T, Problem> {
    let query = request.uri.query().unwrap_or_default();
    serde_urlencoded::from_str(query).map_err(|why| Problem::bad_request(format!("in the parameters: {why}")))
}

/// The latest summary. The first is ready a moment after the start.
async fn summary(site: &Site) -> Result<Arc<Summary>, Problem> {
    let mut summaries = site.summary.subscribe();
    let first = timeout(FOR_A_TURN, summaries.wait_for(Option::is_some)).await;
    first
        .ok()
        .and_then(|summary| summary.ok()?.clone())
        .ok_or_else(|| Problem::unavailable("the pool is still being counted"))
}

/// Waits for a permit, and runs the work off the I/O threads. The work keeps its permit even if its client leaves.
async fn in_turn(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<Response, Problem> + Send + 'static,
) -> Result<Response, Problem> {
    let busy = || Problem::unavailable("other requests are being answered; try again");
    let turn = timeout(FOR_A_TURN, turns.clone().acquire_owned()).await.map_err(|_| busy())?;
    let counted = move || {
        let _turn = turn;
        CpuActivity::Queries.count(work)
    };
    eyrie_host::spawn_blocking(counted).await.map_err(|_| busy())?
}
