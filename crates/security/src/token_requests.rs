//! The token requests that wait at one daemon, and the auto-approval rules that grant some without an administrator.

use std::collections::BTreeMap;
use std::net::IpAddr;

use eyrie_classad::Ad;
use ipnet::IpNet;
use tracing::info;

use crate::access_list::parse_network;
use crate::crypto::{constant_time_eq, random};
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, Peer};
use crate::settings::SecuritySettings;
use crate::token_grant::{TokenCommandError, TokenGrant, printable_field};

const MAX_REQUESTS: usize = 5000;
/// This limit keeps one host from filling the table.
const MAX_FROM_ONE_ADDRESS: usize = 500;
const MAX_RULES: usize = 1000;
/// A new rule also approves requests that are this recent.
const RULE_REACH_SECONDS: i64 = 60;
/// How many polls a second, in all, may come from another address than their request did. The limit stops the guessing
/// of ids.
const MAX_STRAY_POLLS: u32 = 10;

#[derive(Default)]
pub(crate) struct TokenRequestTable {
    /// The requests, by their seven-digit ids.
    waiting: BTreeMap<String, TokenRequest>,
    rules: Vec<AutoApprovalRule>,
    /// The second in which expired requests and rules were last dropped.
    swept: i64,
    stray_polls: u32,
}

struct TokenRequest {
    grant: TokenGrant,
    /// An id that the client chose, and must repeat in order to collect its token.
    client: String,
    requester: String,
    /// `None` if a broker relayed it, since the broker's address says nothing of the requester.
    from: Option<IpAddr>,
    made: i64,
    /// The signed token, once the request is approved.
    token: Option<String>,
}

struct AutoApprovalRule {
    network: IpNet,
    expires: i64,
}

/// Answers one command of one peer.
pub(crate) struct TokenRequestHandler<'a> {
    table: &'a mut TokenRequestTable,
    settings: &'a SecuritySettings,
    peer: &'a Peer,
    is_administrator: bool,
    now: i64,
}

impl TokenRequestTable {
    pub(crate) fn forget_rules(&mut self) {
        self.rules.clear();
    }

    /// Drops what has expired, and gives the handler for a peer's command.
    pub(crate) fn handler<'a>(
        &'a mut self,
        settings: &'a SecuritySettings,
        peer: &'a Peer,
        is_administrator: bool,
        now: i64,
    ) -> TokenRequestHandler<'a> {
        if self.swept != now {
            self.waiting.retain(|_, request| now - request.made <= settings.issuing.max_request_lifetime);
            self.rules.retain(|rule| now <= rule.expires);
            self.swept = now;
            self.stray_polls = 0;
        }
        TokenRequestHandler { table: self, settings, peer, is_administrator, now }
    }
}

impl TokenRequestHandler<'_> {
    /// `DC_START_TOKEN_REQUEST`: gives the token if a rule approves it, and otherwise the id of the waiting request.
    pub(crate) fn start(&mut self, request_ad: &Ad) -> Result<Ad, TokenCommandError> {
        let issuing = &self.settings.issuing;
        let peer = self.peer;
        let from = self.peer.ip();
        let limits = (!issuing.limits.is_empty()).then_some(&issuing.limits[..]);
        let grant =
            issuing.grant_for(request_ad, printable_field(request_ad, "User")?, limits, "SEC_TOKEN_REQUEST_LIMITS")?;
        let client = printable_field(request_ad, "ClientId")?;
        let requester = peer.user().into();
        let request = TokenRequest { grant, client, requester, from, made: self.now, token: None };
        // A rule trusts its network outright, so there the connection need not be private.
        if let Some(rule) = self.table.rules.iter().find(|rule| rule.approves(&request)) {
            let token = self.settings.issue(&request.grant, &issuing.key, self.now)?;
            info!(peer = %peer.socket, "the rule for {} approved a token for {}", rule.network, request.grant);
            return Ok(Ad::builder().set("Token", token).build());
        }
        if !peer.encrypted
            || matches!(peer.identity.proof, IdentityProof::None | IdentityProof::Method(AuthMethod::Anonymous))
        {
            return Err(TokenCommandError::Needs("encryption, and a method other than ANONYMOUS, such as SSL"));
        }
        let waiting = &mut self.table.waiting;
        let from_there = waiting.values().filter(|other| other.from == from).count();
        if waiting.len() >= MAX_REQUESTS || from_there >= MAX_FROM_ONE_ADDRESS {
            return Err(TokenCommandError::Full("requests"));
        }
        let ids = (0..10).filter_map(|_| random().ok());
        let mut ids = ids.map(|bytes| format!("{:07}", u64::from_ne_bytes(bytes) % 10_000_000));
        let id = ids.find(|id| !waiting.contains_key(id)).ok_or(TokenCommandError::Full("requests"))?;
        info!(peer = %peer.socket, user = peer.user(), "token request {id}, for {}, awaits approval", request.grant);
        waiting.insert(id.clone(), request);
        Ok(Ad::builder().set("RequestId", id).build())
    }

    /// `DC_FINISH_TOKEN_REQUEST`: gives the token if it is approved. An empty token tells the client to ask again.
    pub(crate) fn finish(&mut self, request_ad: &Ad) -> Result<Ad, TokenCommandError> {
        if !self.peer.encrypted {
            return Err(TokenCommandError::Needs("encryption"));
        }
        let from = self.peer.ip();
        let answer = |token: String| Ad::builder().set("Token", token).build();
        let found = self.find(request_ad).map(|(id, request)| (id, request.from, request.token.clone()));
        if !found.as_ref().is_ok_and(|(_, origin, _)| *origin == from) {
            if self.table.stray_polls >= MAX_STRAY_POLLS {
                return Ok(answer(String::new()));
            }
            self.table.stray_polls += 1;
        }
        let (id, _, token) = found?;
        if token.is_some() {
            self.table.waiting.remove(&id);
        }
        Ok(answer(token.unwrap_or_default()))
    }

    /// `DC_LIST_TOKEN_REQUEST`: an ad for each waiting request that the peer could approve.
    pub(crate) fn list(&self, request_ad: &Ad) -> impl Iterator<Item = Ad> {
        let only = printable_field(request_ad, "RequestId").ok();
        let shown = self.table.waiting.iter().filter(move |(id, request)| {
            // Whoever sees a request can collect its token, so only those who could approve it do.
            let may_see = self.is_administrator || request.grant.is_within(&self.peer.identity, self.now);
            may_see && request.token.is_none() && only.as_ref().is_none_or(|only| only == *id)
        });
        shown.map(|(id, request)| {
            let mut ad = Ad::builder();
            ad.set("RequestId", id.as_str()).set("ClientId", request.client.as_str());
            let location = request.from.map_or("unknown (relayed by a broker)".into(), |ip| ip.to_string());
            ad.set("AuthenticatedIdentity", request.requester.as_str()).set("PeerLocation", location);
            if !request.grant.scopes.is_empty() {
                ad.set("LimitAuthorization", request.grant.scope_list());
            }
            if let Some(seconds) = request.grant.seconds {
                ad.set("TokenLifetime", seconds);
            }
            ad.set("RequestedIdentity", request.grant.user.as_str()).build()
        })
    }

    /// `DC_APPROVE_TOKEN_REQUEST`: signs the token, which its requester can then collect.
    pub(crate) fn approve(&mut self, request_ad: &Ad) -> Result<(), TokenCommandError> {
        let Self { settings, peer, is_administrator, now, .. } = *self;
        let (id, request) =
            self.find(request_ad).ok().filter(|(_, found)| found.token.is_none()).ok_or(TokenCommandError::Unknown)?;
        if !is_administrator && !request.grant.is_within(&peer.identity, now) {
            return Err(TokenCommandError::NotYours);
        }
        request.token = Some(settings.issue(&request.grant, &settings.issuing.key, now)?);
        info!(peer = %peer.socket, "{} approved token request {id}, for {}", peer.user(), request.grant);
        Ok(())
    }

    /// `DC_AUTO_APPROVE_TOKEN_REQUEST`: approves the requests of daemons in a network for a time.
    pub(crate) fn add_rule(&mut self, request_ad: &Ad) -> Result<(), TokenCommandError> {
        let issuing = &self.settings.issuing;
        let now = self.now;
        let network =
            parse_network(&printable_field(request_ad, "Subnet")?).ok_or(TokenCommandError::Missing("Subnet"))?;
        let seconds = request_ad.int("Lifetime").map(|seconds| seconds.min(issuing.max_rule_lifetime));
        let seconds = seconds.filter(|seconds| *seconds > 0).ok_or(TokenCommandError::Missing("Lifetime"))?;
        if !self.is_administrator {
            return Err(TokenCommandError::NotYours);
        }
        if self.table.rules.len() >= MAX_RULES {
            return Err(TokenCommandError::Full("rules"));
        }
        let rule = AutoApprovalRule { network, expires: now.saturating_add(seconds) };
        for (id, request) in &mut self.table.waiting {
            if request.token.is_none() && now - request.made <= RULE_REACH_SECONDS && rule.approves(request) {
                request.token = Some(self.settings.issue(&request.grant, &issuing.key, now)?);
                info!("the rule for {network} approved token request {id}, for {}", request.grant);
            }
        }
        info!(peer = %self.peer.socket, "{} lets daemons in {network} have tokens for {seconds} s", self.peer.user());
        self.table.rules.push(rule);
        Ok(())
    }

    fn find(&mut self, request_ad: &Ad) -> Result<(String, &mut TokenRequest), TokenCommandError> {
        let id = printable_field(request_ad, "RequestId")?;
        let client = printable_field(request_ad, "ClientId")?;
        let request = self
            .table
            .waiting
            .get_mut(&id)
            .filter(|found| constant_time_eq(found.client.as_bytes(), client.as_bytes()));
        Ok((id, request.ok_or(TokenCommandError::Unknown)?))
    }
}

impl AutoApprovalRule {
    /// A rule approves only what a daemon asks for by itself: to advertise, as the condor user.
    fn approves(&self, request: &TokenRequest) -> bool {
        use AccessLevel::{AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd};
        let TokenGrant { user, scopes, .. } = &request.grant;
        request.from.is_some_and(|ip| self.network.contains(&ip))
            && user.starts_with("condor@")
            && !scopes.is_empty()
            && scopes.iter().all(|scope| matches!(scope, AdvertiseMaster | AdvertiseSchedd | AdvertiseStartd))
    }
}
