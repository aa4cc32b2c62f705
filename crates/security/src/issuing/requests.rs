//! The token requests that wait at one daemon, and the rules that approve some unseen.

use std::collections::BTreeMap;
use std::net::IpAddr;

use eyrie_classad::Ad;
use ipnet::IpNet;
use tracing::info;

use super::{Refusal, Wish, field};
use crate::access::network;
use crate::crypto::{random, same};
use crate::method::Method;
use crate::peer::Proof;
use crate::{AccessLevel, Peer, SecuritySettings};

const MAX_REQUESTS: usize = 5000;
/// So that one host cannot fill the table.
const MAX_FROM_ONE_ADDRESS: usize = 500;
const MAX_RULES: usize = 1000;
/// A new rule also approves requests that are this recent.
const RULE_REACH_SECONDS: i64 = 60;
/// Polls a second, in all, that may come from another address than their request did. It stops guessing.
const MAX_STRAY_POLLS: u32 = 10;

#[derive(Default)]
pub(crate) struct Requests {
    /// By their seven-digit id.
    waiting: BTreeMap<String, Request>,
    rules: Vec<Rule>,
    /// The second in which expired ones were last dropped.
    swept: i64,
    stray_polls: u32,
}

struct Request {
    wish: Wish,
    /// Chosen by the client, which must repeat it to collect its token.
    client: String,
    requester: String,
    /// `None` if a broker relayed it, since the broker's address says nothing of the requester.
    from: Option<IpAddr>,
    made: i64,
    token: Option<String>,
}

struct Rule {
    network: IpNet,
    expires: i64,
}

/// The table, as one peer deals with it.
pub(super) struct Desk<'a> {
    table: &'a mut Requests,
    settings: &'a SecuritySettings,
    peer: &'a Peer,
    is_administrator: bool,
    now: i64,
}

impl Requests {
    pub(crate) fn forget_rules(&mut self) {
        self.rules.clear();
    }

    pub(super) fn desk<'a>(
        &'a mut self,
        settings: &'a SecuritySettings,
        peer: &'a Peer,
        is_administrator: bool,
        now: i64,
    ) -> Desk<'a> {
        if self.swept != now {
            self.waiting.retain(|_, request| now - request.made <= settings.issuing.longest_wait);
            self.rules.retain(|rule| now <= rule.expires);
            (self.swept, self.stray_polls) = (now, 0);
        }
        Desk { table: self, settings, peer, is_administrator, now }
    }
}

impl Desk<'_> {
    pub(super) fn start(&mut self, asked: &Ad) -> Result<Ad, Refusal> {
        let issuing = &self.settings.issuing;
        let peer = self.peer;
        let from = self.peer.ip();
        let limits = Some(&issuing.limits[..]).filter(|limits| !limits.is_empty());
        let wish = issuing.wish(asked, field(asked, "User")?, limits, "SEC_TOKEN_REQUEST_LIMITS")?;
        let client = field(asked, "ClientId")?;
        let requester = peer.user().into();
        let request = Request { wish, client, requester, from, made: self.now, token: None };
        // A rule trusts its network outright, so there the connection need not be private.
        if let Some(rule) = self.table.rules.iter().find(|rule| rule.approves(&request)) {
            let token = self.settings.issue(&request.wish, &issuing.key, self.now)?;
            info!(peer = %peer.socket, "the rule for {} approved a token for {}", rule.network, request.wish);
            return Ok(Ad::builder().set("Token", token).build());
        }
        if !peer.encrypted || matches!(peer.identity.proof, Proof::None | Proof::Method(Method::Anonymous)) {
            return Err(Refusal::Needs("encryption, and a method other than ANONYMOUS, such as SSL"));
        }
        let waiting = &mut self.table.waiting;
        let from_there = waiting.values().filter(|other| other.from == from).count();
        if waiting.len() >= MAX_REQUESTS || from_there >= MAX_FROM_ONE_ADDRESS {
            return Err(Refusal::Full("requests"));
        }
        let ids = (0..10).filter_map(|_| random().ok());
        let mut ids = ids.map(|bytes| format!("{:07}", u64::from_ne_bytes(bytes) % 10_000_000));
        let id = ids.find(|id| !waiting.contains_key(id)).ok_or(Refusal::Full("requests"))?;
        info!(peer = %peer.socket, user = peer.user(), "token request {id}, for {}, awaits approval", request.wish);
        waiting.insert(id.clone(), request);
        Ok(Ad::builder().set("RequestId", id).build())
    }

    /// An empty token tells the client to ask again.
    pub(super) fn finish(&mut self, asked: &Ad) -> Result<Ad, Refusal> {
        if !self.peer.encrypted {
            return Err(Refusal::Needs("encryption"));
        }
        let from = self.peer.ip();
        let answer = |token: String| Ad::builder().set("Token", token).build();
        let found = self.find(asked).map(|(id, request)| (id, request.from, request.token.clone()));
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

    pub(super) fn list(&self, asked: &Ad) -> impl Iterator<Item = Ad> {
        let only = field(asked, "RequestId").ok();
        let shown = self.table.waiting.iter().filter(move |(id, request)| {
            // Whoever sees a request can collect its token, so only those who could approve it do.
            let may_see = self.is_administrator || request.wish.is_within(&self.peer.identity, self.now);
            may_see && request.token.is_none() && only.as_ref().is_none_or(|only| only == *id)
        });
        shown.map(|(id, request)| {
            let mut ad = Ad::builder();
            ad.set("RequestId", id.as_str()).set("ClientId", request.client.as_str());
            let location = request.from.map_or("unknown (relayed by a broker)".into(), |ip| ip.to_string());
            ad.set("AuthenticatedIdentity", request.requester.as_str()).set("PeerLocation", location);
            if !request.wish.scopes.is_empty() {
                ad.set("LimitAuthorization", request.wish.scope_list());
            }
            if let Some(seconds) = request.wish.seconds {
                ad.set("TokenLifetime", seconds);
            }
            ad.set("RequestedIdentity", request.wish.user.as_str()).build()
        })
    }

    pub(super) fn approve(&mut self, asked: &Ad) -> Result<(), Refusal> {
        let Self { settings, peer, is_administrator, now, .. } = *self;
        let (id, request) = self.find(asked).ok().filter(|(_, found)| found.token.is_none()).ok_or(Refusal::Unknown)?;
        if !is_administrator && !request.wish.is_within(&peer.identity, now) {
            return Err(Refusal::NotYours);
        }
        request.token = Some(settings.issue(&request.wish, &settings.issuing.key, now)?);
        info!(peer = %peer.socket, "{} approved token request {id}, for {}", peer.user(), request.wish);
        Ok(())
    }

    pub(super) fn add_rule(&mut self, asked: &Ad) -> Result<(), Refusal> {
        let issuing = &self.settings.issuing;
        let now = self.now;
        let network = network(&field(asked, "Subnet")?).ok_or(Refusal::Missing("Subnet"))?;
        let seconds = asked.int("Lifetime").map(|seconds| seconds.min(issuing.longest_rule));
        let seconds = seconds.filter(|seconds| *seconds > 0).ok_or(Refusal::Missing("Lifetime"))?;
        if !self.is_administrator {
            return Err(Refusal::NotYours);
        }
        if self.table.rules.len() >= MAX_RULES {
            return Err(Refusal::Full("rules"));
        }
        let rule = Rule { network, expires: now.saturating_add(seconds) };
        for (id, request) in &mut self.table.waiting {
            if request.token.is_none() && now - request.made <= RULE_REACH_SECONDS && rule.approves(request) {
                request.token = Some(self.settings.issue(&request.wish, &issuing.key, now)?);
                info!("the rule for {network} approved token request {id}, for {}", request.wish);
            }
        }
        info!(peer = %self.peer.socket, "{} lets daemons in {network} have tokens for {seconds} s", self.peer.user());
        self.table.rules.push(rule);
        Ok(())
    }

    fn find(&mut self, asked: &Ad) -> Result<(String, &mut Request), Refusal> {
        let id = field(asked, "RequestId")?;
        let client = field(asked, "ClientId")?;
        let request = self.table.waiting.get_mut(&id).filter(|found| same(found.client.as_bytes(), client.as_bytes()));
        Ok((id, request.ok_or(Refusal::Unknown)?))
    }
}

impl Rule {
    /// Only what a daemon asks for by itself: to advertise, as the condor user.
    fn approves(&self, request: &Request) -> bool {
        use AccessLevel::{AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd};
        let Wish { user, scopes, .. } = &request.wish;
        request.from.is_some_and(|ip| self.network.contains(&ip))
            && user.starts_with("condor@")
            && !scopes.is_empty()
            && scopes.iter().all(|scope| matches!(scope, AdvertiseMaster | AdvertiseSchedd | AdvertiseStartd))
    }
}
