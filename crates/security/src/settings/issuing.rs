//! The knobs that limit the tokens which a daemon issues to its peers.

use eyrie_config::{BadKnob, Config};

use crate::level::AccessLevel;

pub(crate) struct IssuingSettings {
    pub(crate) takes_requests: bool,
    pub(crate) allows_fetch: bool,
    /// The name of the signing key for new tokens.
    pub(crate) key: String,
    /// The signing keys that a fetch may name.
    pub(crate) fetch_keys: Vec<String>,
    /// The scopes that a request may have. An empty list means no limit.
    pub(crate) limits: Vec<AccessLevel>,
    pub(crate) max_token_lifetime: Option<i64>,
    /// How many seconds a request waits for approval.
    pub(crate) max_request_lifetime: i64,
    /// The most seconds that an auto-approval rule may last.
    pub(crate) max_rule_lifetime: i64,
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
}
