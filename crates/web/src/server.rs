//! Connections: how many there may be, and how long each may last.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::connection::HttpConnection;
use crate::state::WebState;

const MAX_CONNECTIONS: usize = 128;
const MAX_FROM_ONE_HOST: usize = 48;
const MAX_HEAD_BYTES: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// A negotiator may take two minutes over a question.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(150);

pub(crate) async fn serve(listener: TcpListener, state: Arc<WebState>) {
    let mut tasks = JoinSet::new();
    let mut hosts = HashMap::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(ended) = tasks.join_next_with_id() => {
                hosts.remove(&ended.map_or_else(|error| error.id(), |(id, _)| id));
                continue;
            }
            accepted = listener.accept(), if tasks.len() < MAX_CONNECTIONS => accepted,
        };
        let Ok((socket, from)) = accepted else {
            // Descriptors have run out, and the pool needs them more.
            sleep(Duration::from_millis(200)).await;
            continue;
        };
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        if !from.ip().is_loopback() && hosts.values().filter(|host| **host == from.ip()).count() >= MAX_FROM_ONE_HOST {
            warn!(peer = %from, "HTTP connection dropped: its host has {MAX_FROM_ONE_HOST} open already");
            continue;
        }
        hosts.insert(
            tasks.spawn(eyrie_daemon::contain_panics(serve_connection(socket, from, state.clone()))).id(),
            from.ip(),
        );
    }
}

/// Serves one connection, and drops it if it makes no progress in time.
async fn serve_connection(socket: TcpStream, from: SocketAddr, state: Arc<WebState>) {
    let connection = Arc::new(HttpConnection { from, progress: Notify::new() });
    let service = service_fn(|request: hyper::Request<_>| {
        let state = state.clone();
        let connection = connection.clone();
        async move { Ok::<_, Infallible>(crate::routes::answer(state, connection, request.into_parts().0).await) }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    tokio::select! {
        _ = http.serve_connection(TokioIo::new(socket), service) => {}
        () = async { while timeout(ANSWER_TIMEOUT, connection.progress.notified()).await.is_ok() {} } => {}
    }
}
