//! The knobs that each authorization level has: `SEC_<level>_*`, `ALLOW_<level>` and `DENY_<level>`.

use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_wire::Cipher;

use crate::access_list::{AccessList, AccessListKind};
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::policy::{PolicyConflict, SecRequirement, SecurityPolicy};

/// The policy and the access lists of one level.
pub(crate) struct LevelSettings {
    /// A level whose settings contradict each other refuses everyone; the others carry on.
    pub(super) policy: Result<SecurityPolicy, UnusableLevel>,
    /// The knob that lists the level's authentication methods.
    pub(crate) methods_knob: String,
    pub(crate) allow: AccessList,
    pub(crate) deny: AccessList,
    /// How long a handshake may take.
    pub(crate) timeout: Duration,
}

/// A level whose knobs contradict each other.
#[derive(Debug, thiserror::Error)]
#[error("SEC_{level}_* admits nobody: {conflict}")]
pub(super) struct UnusableLevel {
    level: AccessLevel,
    conflict: PolicyConflict,
}

/// Reads the levels' knobs, and collects warnings about them.
pub(super) struct LevelKnobReader<'a> {
    config: &'a Config,
    /// Whether DAEMON's knobs fall back to WRITE's.
    legacy: bool,
    pub(super) fips: bool,
    /// Whether `condor@` and `condor_pool@` stand for each other in access lists.
    pool_alias: bool,
    pub(super) warnings: Vec<String>,
}

impl<'a> LevelKnobReader<'a> {
    pub(super) fn new(config: &'a Config) -> Result<Self, BadKnob> {
        Ok(Self {
            config,
            legacy: config.optional("LEGACY_ALLOW_SEMANTICS")?.unwrap_or(false),
            fips: config.optional("FIPS")?.unwrap_or(false),
            pool_alias: config.optional("USE_POOL_USERNAME_EQUIVALENT")?.unwrap_or(true),
            warnings: Vec::new(),
        })
    }

    pub(super) fn read(&mut self, level: AccessLevel) -> Result<LevelSettings, BadKnob> {
        let policy = self.policy(level)?.consistent().map_err(|conflict| UnusableLevel { level, conflict });
        self.warnings.extend(policy.as_ref().err().map(UnusableLevel::to_string));
        let timeout = self.number(level, "SEC_", "_AUTHENTICATION_TIMEOUT")?.filter(|seconds| *seconds > 0);
        let timeout = Duration::from_secs(timeout.unwrap_or(20).min(3600).unsigned_abs());
        let methods_knob = self.find(level, "SEC_", &["_AUTHENTICATION_METHODS"])?;
        let methods_knob = methods_knob.unwrap_or("SEC_DEFAULT_AUTHENTICATION_METHODS".into());
        Ok(LevelSettings {
            policy,
            methods_knob,
            allow: self.list(level, AccessListKind::Allow)?,
            deny: self.list(level, AccessListKind::Deny)?,
            timeout,
        })
    }

    fn policy(&mut self, level: AccessLevel) -> Result<SecurityPolicy, BadKnob> {
        let own_prefix = format!("SEC_{}_", self.config.subsystem());
        let duration = self.number(level, &own_prefix, "_SESSION_DURATION")?;
        let duration = duration.or(self.number(level, "SEC_", "_SESSION_DURATION")?);
        let authentication = self.requirement(level, "_AUTHENTICATION", SecRequirement::Optional)?;
        let mut ciphers = self.choices(level, "_CRYPTO_METHODS", "AES BLOWFISH 3DES", Cipher::parse)?;
        ciphers.retain(|cipher| !self.fips || *cipher != Cipher::Blowfish);
        let mut methods = self.choices(level, "_AUTHENTICATION_METHODS", "FS IDTOKENS", AuthMethod::parse)?;
        methods.retain(|method| level != AccessLevel::Client || *method != AuthMethod::SciToken);
        Ok(SecurityPolicy {
            negotiation: self.requirement(level, "_NEGOTIATION", SecRequirement::Preferred)?,
            authentication: if level == AccessLevel::Allow {
                authentication.min(SecRequirement::Optional)
            } else {
                authentication
            },
            encryption: self.requirement(level, "_ENCRYPTION", SecRequirement::Optional)?,
            integrity: self.requirement(level, "_INTEGRITY", SecRequirement::Optional)?,
            methods,
            ciphers,
            duration: duration.unwrap_or(if self.is_tool() { 60 } else { 86_400 }).clamp(0, i32::MAX.into()),
            lease: self.number(level, "SEC_", "_SESSION_LEASE")?.unwrap_or(3600).clamp(0, i32::MAX.into()),
        })
    }

    /// An entry that cannot be checked is a warning in an ALLOW list. In a DENY list it is an error, since skipping it
    /// would let someone in.
    fn list(&mut self, level: AccessLevel, kind: AccessListKind) -> Result<AccessList, BadKnob> {
        let prefix = match kind {
            AccessListKind::Allow => "ALLOW_",
            AccessListKind::Deny => "DENY_",
        };
        let own = format!("_{}", self.config.subsystem());
        let knob = self.find(level, prefix, &[&own, ""])?.filter(|_| level == AccessLevel::Client || !self.is_tool());
        let Some(knob) = knob else { return Ok(AccessList::unset(format!("{prefix}{level}"))) };
        let (list, problems) = AccessList::parse(&knob, &self.config.list(&knob)?, kind, self.pool_alias);
        match problems.first() {
            Some(problem) if kind == AccessListKind::Deny => return Err(self.config.bad(&knob, problem)),
            _ => self.warnings.extend(problems.iter().map(|problem| format!("{knob}: {problem}; it admits nobody"))),
        }
        Ok(list)
    }

    fn requirement(
        &self,
        level: AccessLevel,
        suffix: &str,
        default: SecRequirement,
    ) -> Result<SecRequirement, BadKnob> {
        let Some(knob) = self.find(level, "SEC_", &[suffix])? else { return Ok(default) };
        SecRequirement::parse(&self.config.text(&knob)?)
            .ok_or_else(|| self.config.bad(&knob, "use REQUIRED, PREFERRED, OPTIONAL or NEVER"))
    }

    fn number(&self, level: AccessLevel, prefix: &str, suffix: &str) -> Result<Option<i64>, BadKnob> {
        self.find(level, prefix, &[suffix])?.map(|knob| self.config.integer(&knob)).transpose()
    }

    /// Reads a list of methods or ciphers, and warns of those that Eyrie lacks.
    fn choices<T: PartialEq>(
        &mut self,
        level: AccessLevel,
        suffix: &str,
        default: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Vec<T>, BadKnob> {
        let Some(knob) = self.find(level, "SEC_", &[suffix])? else {
            return Ok(default.split(' ').filter_map(parse).collect());
        };
        let mut choices = Vec::new();
        for word in self.config.list(&knob)? {
            match parse(&word) {
                Some(choice) if !choices.contains(&choice) => choices.push(choice),
                None if word.eq_ignore_ascii_case("GSI") => self.warnings.push(format!(
                    "{knob}: GSI is skipped, as HTCondor has dropped it; for X.509 proxies list SSL, set \
                     AUTH_SSL_ALLOW_CLIENT_PROXY, and change GSI to SSL in the map file"
                )),
                None if self.config.is_set(&knob) => {
                    self.warnings.push(format!("{knob}: Eyrie does not have {word}, and will not offer or accept it"));
                }
                _ => {}
            }
        }
        Ok(choices)
    }

    /// The first knob with a value, among this level's and those that it falls back to.
    fn find(&self, level: AccessLevel, prefix: &str, suffixes: &[&str]) -> Result<Option<String>, BadKnob> {
        let mut found = None;
        // All are read, so that none is reported as unknown just because another overrides it.
        for name in level.setting_names(self.legacy) {
            for knob in suffixes.iter().map(|suffix| format!("{prefix}{name}{suffix}")) {
                found = found.or(self.config.get(&knob)?.map(|_| knob));
            }
        }
        Ok(found)
    }

    fn is_tool(&self) -> bool {
        matches!(self.config.subsystem(), "TOOL" | "SUBMIT")
    }
}
