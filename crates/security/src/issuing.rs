//! Tokens that peers ask for: at once for the name that they have proved, or for any name once that is approved.

mod requests;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_wire::{Command, Message, WireError};
pub(crate) use requests::TokenRequests;
use tracing::info;

use crate::access_list::matches_wildcard;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::policy::{list_items, read_security_ad};
use crate::token::TokenClaims;
use crate::{AccessLevel, Peer, Security, SecuritySettings, TokenSpec};

const MAX_FIELD: usize = 256;

pub(crate) struct IssuingSettings {
    takes_requests: bool,
    allows_fetch: bool,
    pub(crate) key: String,
    /// The keys that a fetch may name.
    fetch_keys: Vec<String>,
    /// The scopes that a request may have; none means no limit.
    limits: Vec<AccessLevel>,
    pub(crate) max_token_lifetime: Option<i64>,
    max_request_lifetime: i64,
    max_rule_lifetime: i64,
}

/// What a token is to say, before it is signed.
#[derive(Clone, Debug)]
struct TokenGrant {
    user: String,
    scopes: Vec<AccessLevel>,
    seconds: Option<i64>,
}

/// The peer is told these.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum TokenCommandError {
    #[error("{0} is off on this daemon")]
    Disabled(&'static str),
    #[error("the request lacks a usable {0}")]
    Missing(&'static str),
    #[error("this needs {0}; check SEC_CLIENT_* and its credentials")]
    Needs(&'static str),
    #[error("{0} allows none of the scopes that were asked for")]
    NoScope(&'static str),
    #[error("the key is not in SEC_TOKEN_FETCH_ALLOWED_SIGNING_KEYS")]
    KeyForbidden,
    #[error("the token that opened this session has expired")]
    Expired,
    #[error("the daemon cannot use its signing key; its log says why")]
    NoKey,
    #[error("too many {0} are waiting; try again later")]
    Full(&'static str),
    #[error("there is no such request; it may have expired, or the daemon have restarted")]
    Unknown,
    #[error("only an administrator may approve a token for another user, or one that outdoes the approver's own")]
    NotYours,
}

impl IssuingSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        const LIMITS: &str = "SEC_TOKEN_REQUEST_LIMITS";
        let level =
            |name: &String| AccessLevel::parse(name).ok_or_else(|| config.bad(LIMITS, format!("{name} is no level")));
        Ok(Self {
            takes_requests: config.boolean("SEC_ENABLE_TOKEN_REQUEST")?,
            allows_fetch: config.boolean("SEC_ENABLE_TOKEN_FETCH")?,
            key: config.text("SEC_TOKEN_ISSUER_KEY")?,
            fetch_keys: config.list("SEC_TOKEN_FETCH_ALLOWED_SIGNING_KEYS")?,
            limits: config.list(LIMITS)?.iter().map(level).collect::<Result<_, _>>()?,
            max_token_lifetime: config.optional("SEC_ISSUED_TOKEN_EXPIRATION")?.filter(|seconds| *seconds > 0),
            max_request_lifetime: config.optional("SEC_TOKEN_REQUEST_LIFETIME")?.unwrap_or(3600),
            max_rule_lifetime: config.optional("TOKEN_REQUEST_AUTO_APPROVE_MAX_LIFETIME")?.unwrap_or(3600),
        })
    }

    /// What `asked` wants, cut down to `limits` if there are any.
    fn grant_for(
        &self,
        request_ad: &Ad,
        user: String,
        limits: Option<&[AccessLevel]>,
        limited_by: &'static str,
    ) -> Result<TokenGrant, TokenCommandError> {
        let named = request_ad.string("LimitAuthorization").unwrap_or_default();
        let named: Option<Vec<_>> = list_items(&named).map(AccessLevel::parse).collect();
        let named = named.ok_or(TokenCommandError::Missing("list of scopes"))?;
        let is_wanted = |level: &AccessLevel| match limits {
            Some(limits) => limits.contains(level) && (named.is_empty() || named.contains(level)),
            None => named.contains(level),
        };
        let scopes: Vec<_> = AccessLevel::ALL.into_iter().filter(is_wanted).collect();
        // A token with no scopes has no limit.
        if scopes.is_empty() && limits.is_some() {
            return Err(TokenCommandError::NoScope(limited_by));
        }
        let seconds = request_ad.int("TokenLifetime").filter(|seconds| *seconds >= 0);
        Ok(TokenGrant { user, scopes, seconds: seconds.into_iter().chain(self.max_token_lifetime).min() })
    }
}

impl Security {
    /// The ads that answer one of the `DC_*_TOKEN*` commands, a message each. They may hold a token.
    pub async fn answer_token_command(
        &self,
        command: Command,
        mut payload: Message,
        peer: &Peer,
    ) -> Result<Vec<Ad>, WireError> {
        let request_ad = read_security_ad(&mut payload)?;
        let mut last = Ad::builder();
        match self.token_answers(command, &request_ad, peer).await {
            Ok(answers) => return Ok(answers),
            Err(why) => {
                info!(peer = %peer.socket, user = peer.user(), "{command} refused: {why}");
                last.set("ErrorCode", why.code()).set("ErrorString", why.to_string());
            }
        }
        Ok(vec![last.set("Owner", 0).build()])
    }

    pub(crate) async fn token_answers(
        &self,
        command: Command,
        request_ad: &Ad,
        peer: &Peer,
    ) -> Result<Vec<Ad>, TokenCommandError> {
        let settings = self.settings();
        let now = (self.clock)();
        // Anyone may ask, but only over a connection that is as strong as DAEMON's policy demands.
        if command != Command::DC_AUTO_APPROVE_TOKEN_REQUEST
            && settings.check_policy(peer, AccessLevel::Daemon).is_err()
        {
            return Err(TokenCommandError::Needs("the authentication and encryption of SEC_DAEMON_*"));
        }
        if command == Command::DC_GET_SESSION_TOKEN {
            return Ok(vec![Ad::builder().set("Token", settings.fetch(request_ad, peer, now)?).build()]);
        }
        if !settings.issuing.takes_requests {
            return Err(TokenCommandError::Disabled("SEC_ENABLE_TOKEN_REQUEST"));
        }
        let is_public = [Command::DC_START_TOKEN_REQUEST, Command::DC_FINISH_TOKEN_REQUEST].contains(&command);
        if !is_public && command != Command::DC_AUTO_APPROVE_TOKEN_REQUEST && peer.identity.is_anonymous() {
            return Err(TokenCommandError::Needs("a login that maps to a user"));
        }
        let is_administrator = !is_public && self.authorize(peer, &[AccessLevel::Administrator]).await.is_ok();
        let mut requests = self.requests.lock();
        let mut handler = requests.handler(&settings, peer, is_administrator, now);
        // An owner of 0 ends a list.
        let mut done = Ad::builder();
        let done = done.set("ErrorCode", 0).set("Owner", 0).build();
        Ok(match command {
            Command::DC_START_TOKEN_REQUEST => vec![handler.start(request_ad)?],
            Command::DC_FINISH_TOKEN_REQUEST => vec![handler.finish(request_ad)?],
            Command::DC_LIST_TOKEN_REQUEST => handler.list(request_ad).chain([done]).collect(),
            Command::DC_APPROVE_TOKEN_REQUEST => handler.approve(request_ad).map(|()| vec![done])?,
            _ => handler.add_rule(request_ad).map(|()| vec![done])?,
        })
    }
}

impl SecuritySettings {
    /// A token that can do no more, and for no longer, than the login that asks for it.
    fn fetch(&self, request_ad: &Ad, peer: &Peer, now: i64) -> Result<String, TokenCommandError> {
        let issuing = &self.issuing;
        let identity = &*peer.identity;
        if !issuing.allows_fetch {
            return Err(TokenCommandError::Disabled("SEC_ENABLE_TOKEN_FETCH"));
        }
        if identity.is_anonymous() || !matches!(identity.proof, IdentityProof::Method(_)) || !peer.encrypted {
            return Err(TokenCommandError::Needs("encryption, and a login that maps to a user"));
        }
        let key = request_ad.string("RequestedKey");
        if key.as_ref().is_some_and(|key| !issuing.fetch_keys.iter().any(|allowed| matches_wildcard(allowed, key))) {
            return Err(TokenCommandError::KeyForbidden);
        }
        let left = seconds_left(identity, now);
        if left.is_some_and(|left| left <= 0) {
            return Err(TokenCommandError::Expired);
        }
        let mut grant =
            issuing.grant_for(request_ad, identity.user.clone(), scopes_of(identity).as_deref(), "your own token")?;
        grant.seconds = grant.seconds.into_iter().chain(left).min();
        let token = self.issue(&grant, key.as_deref().unwrap_or(&issuing.key), now)?;
        info!(peer = %peer.socket, "{} fetched a token for {grant}", peer.user());
        Ok(token)
    }

    fn issue(&self, grant: &TokenGrant, key: &str, now: i64) -> Result<String, TokenCommandError> {
        let spec = TokenSpec { user: &grant.user, key, scopes: &grant.scopes, seconds: grant.seconds };
        self.tokens.mint(&spec, &self.keyring.keys(now), now).map_err(|why| {
            tracing::warn!("cannot issue a token: {why}");
            TokenCommandError::NoKey
        })
    }
}

impl TokenGrant {
    fn scope_list(&self) -> String {
        self.scopes.iter().map(|level| level.name()).collect::<Vec<_>>().join(",")
    }

    /// Whether it asks for nothing that this login lacks.
    fn is_within(&self, identity: &PeerIdentity, now: i64) -> bool {
        let covers =
            |held: Vec<AccessLevel>| !self.scopes.is_empty() && self.scopes.iter().all(|one| held.contains(one));
        self.user == identity.user
            && scopes_of(identity).is_none_or(covers)
            && seconds_left(identity, now).is_none_or(|left| self.seconds.is_some_and(|seconds| seconds <= left))
    }
}

impl std::fmt::Display for TokenGrant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scopes = if self.scopes.is_empty() { "no limit".into() } else { self.scope_list() };
        write!(f, "{:?} ({scopes})", self.user)
    }
}

impl TokenCommandError {
    /// Clients only need it not to be 0, and print it.
    fn code(&self) -> i64 {
        match self {
            Self::NoKey => 1,
            Self::Missing(_) => 2,
            Self::NoScope(_) | Self::KeyForbidden | Self::Expired | Self::Full(_) => 3,
            Self::Unknown => 5,
            Self::NotYours => 6,
            Self::Needs(_) => 7,
            Self::Disabled(_) => 44,
        }
    }
}

/// `None` means no limit.
fn scopes_of(identity: &PeerIdentity) -> Option<Vec<AccessLevel>> {
    let scopes = identity.token.as_ref()?.scopes?;
    Some(AccessLevel::ALL.into_iter().filter(|level| scopes.contains(*level)).collect())
}

fn seconds_left(identity: &PeerIdentity, now: i64) -> Option<i64> {
    identity.token.as_ref().and_then(TokenClaims::expires).map(|expires| expires.saturating_sub(now))
}

/// Strangers write these, and administrators' terminals show them.
fn printable_field(request_ad: &Ad, name: &'static str) -> Result<String, TokenCommandError> {
    let is_plain = |text: &String| (1..=MAX_FIELD).contains(&text.len()) && !text.contains(char::is_control);
    request_ad.string(name).map(String::from).filter(is_plain).ok_or(TokenCommandError::Missing(name))
}
