//! Who may ask: the checks of host name and origin, and of tokens and local users.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use eyrie_client::why::JobSearchScope;
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use tracing::warn;

use crate::reply::ErrorReply;
use crate::source::DashboardSource;
use crate::state::WebState;

/// What a request shows of who sent it.
pub(crate) struct RequestCredentials {
    token: Option<String>,
    from: SocketAddr,
}

/// Refuses a request for an unknown host name. A page elsewhere can point a name of its own at this host, and would then
/// be let in as if it were the dashboard.
pub(crate) fn check_host(state: &WebState, request: &Parts) -> Result<(), ErrorReply> {
    let mut named = request.headers.get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()));
    let (Some(Ok(authority)), None) = (named.next(), named.next()) else {
        return Err(ErrorReply::bad_request("the request needs one Host header"));
    };
    let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
    if host.parse::<IpAddr>().is_ok() || state.settings().hosts.iter().any(|known| known.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    Err(ErrorReply(StatusCode::FORBIDDEN, "this server does not go by that name; add it to EYRIE_HTTP_HOSTS".into()))
}

/// Refuses a request from another site's page. It cannot read the answers, but it could keep the manager busy with them.
pub(crate) fn check_origin(request: &Parts) -> Result<(), ErrorReply> {
    match request.headers.get("sec-fetch-site").map(|origin| origin.as_bytes()) {
        None | Some(b"same-origin" | b"none") => Ok(()),
        Some(_) => Err(ErrorReply(StatusCode::FORBIDDEN, "pages from other sites may not ask".into())),
    }
}

impl RequestCredentials {
    pub(crate) fn of(request: &Parts, from: SocketAddr) -> Self {
        let shown = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token =
            shown.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer")).map(|(_, token)| token.trim().into());
        Self { token, from }
    }

    async fn is_from_owner(&self, state: &WebState) -> bool {
        let from = self.from;
        let port = state.address.port();
        let look_up = move || crate::local_user::owner_of(from, port);
        let user = eyrie_host::spawn_blocking(look_up).await.ok().flatten();
        user.is_some_and(|user| user == 0 || user == nix::unistd::geteuid().as_raw())
    }

    /// A schedd is asked with the collector's credentials, so it cannot keep its history from a client by itself.
    pub(crate) async fn reach(&self, state: &WebState) -> JobSearchScope {
        if state.settings().has_private_jobs && !self.is_from_owner(state).await {
            JobSearchScope::Queue
        } else {
            JobSearchScope::QueueAndHistory
        }
    }

    /// Gives the pool if the request may read it. The log gets the reason for a refusal; the client does not.
    pub(crate) async fn admit(&self, state: &WebState) -> Result<Arc<dyn DashboardSource>, ErrorReply> {
        let manager = state.manager().ok_or_else(|| ErrorReply::unavailable("the collector is off"))?;
        if !state.settings().demands_token && (!state.settings().is_owner_only || self.is_from_owner(state).await) {
            return Ok(manager);
        }
        let Some(token) = &self.token else {
            let advice = "send an IDTOKEN with READ as `Authorization: Bearer TOKEN`";
            return Err(ErrorReply(StatusCode::UNAUTHORIZED, advice.into()));
        };
        let Err(why) = manager.daemon().security().authorize_bearer_read(token, self.from).await else {
            return Ok(manager);
        };
        warn!(peer = %self.from, log = "COLLECTOR", "HTTP request refused: {why}");
        let status = if why.is_about_rights() { StatusCode::FORBIDDEN } else { StatusCode::UNAUTHORIZED };
        Err(ErrorReply(status, "that token may not read this pool; the manager's log says why".into()))
    }
}
