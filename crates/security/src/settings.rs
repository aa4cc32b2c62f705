//! The security knobs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_wire::Cipher;
use nix::unistd::{Uid, User};

use crate::access_list::AccessList;
use crate::bootstrap::CertificateBootstrap;
use crate::issuing::IssuingSettings;
use crate::keyring::{Keyring, create_key};
use crate::map_file::MapFile;
use crate::method::{AuthMethod, ClaimToBeSettings, FsSettings};
use crate::policy::{SecRequirement, SecurityPolicy};
use crate::tls::TlsSettings;
use crate::token::{TokenClaims, TokenRules};
use crate::{AccessDenied, AccessLevel};

/// Reading these looks up the host names in `ALLOW_*` and `DENY_*`, so it may block.
pub struct SecuritySettings {
    levels: Vec<LevelSettings>,
    pub(crate) subsystem: String,
    pub(crate) uid_domain: String,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) tokens: TokenRules,
    pub(crate) issuing: IssuingSettings,
    pub(crate) fs: FsSettings,
    pub(crate) claim_to_be: ClaimToBeSettings,
    pub(crate) tls: TlsSettings,
    /// The names by which SciTokens may address this pool.
    pub(crate) audiences: Vec<String>,
    pub(crate) map: Arc<MapFile>,
    /// What AES sessions use over UDP.
    pub(crate) udp_cipher: Cipher,
    /// How much longer than its client a server keeps a session.
    pub(crate) duration_slop: i64,
    pub(crate) remote_administration: bool,
    pub(crate) bootstrap: Option<CertificateBootstrap>,
    warnings: Vec<String>,
}

pub(crate) struct LevelSettings {
    /// A level whose settings contradict each other refuses everyone; the others carry on.
    policy: Result<SecurityPolicy, String>,
    /// The knob that lists its methods.
    pub(crate) methods_knob: String,
    pub(crate) allow: AccessList,
    pub(crate) deny: AccessList,
    pub(crate) timeout: Duration,
}

impl SecuritySettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let flag = |name, default| config.optional(name).map(|set| set.unwrap_or(default));
        let mut reader = LevelKnobReader {
            config,
            legacy: flag("LEGACY_ALLOW_SEMANTICS", false)?,
            fips: flag("FIPS", false)?,
            pool_alias: flag("USE_POOL_USERNAME_EQUIVALENT", true)?,
            warnings: Vec::new(),
        };
        let levels = AccessLevel::ALL.into_iter().map(|level| reader.rules(level)).collect::<Result<_, _>>()?;
        reader.warnings.sort();
        reader.warnings.dedup();
        Ok(Self {
            levels,
            subsystem: config.subsystem().into(),
            uid_domain: config.text("UID_DOMAIN")?,
            keyring: Keyring::read(config)?,
            tokens: TokenRules::read(config)?,
            issuing: IssuingSettings::read(config)?,
            fs: FsSettings {
                folder: config.optional("FS_LOCAL_DIR")?.unwrap_or_else(|| PathBuf::from("/tmp")),
                root_is: if flag("FS_ROOT_TO_CONDOR", true)? { condor_user(config)? } else { None },
                must_bind: config
                    .optional("SEC_FS_ENFORCE_CHANNEL_BINDING")?
                    .filter(|_| config.is_set("SEC_FS_ENFORCE_CHANNEL_BINDING")),
            },
            claim_to_be: ClaimToBeSettings {
                user: config.get("SEC_CLAIMTOBE_USER")?,
                with_domain: config.boolean("SEC_CLAIMTOBE_INCLUDE_DOMAIN")?,
            },
            tls: TlsSettings::read(config)?,
            audiences: config.list("SCITOKENS_SERVER_AUDIENCE")?,
            map: MapFile::read(config)?,
            udp_cipher: if reader.fips { Cipher::TripleDes } else { Cipher::Blowfish },
            duration_slop: config.integer("SEC_SESSION_DURATION_SLOP")?,
            remote_administration: config.boolean("SEC_ENABLE_REMOTE_ADMINISTRATION")?,
            bootstrap: CertificateBootstrap::read(config)?,
            warnings: reader.warnings,
        })
    }

    /// Settings that were skipped, or that shut everyone out.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The file of the signing key named `POOL`.
    pub fn pool_key_file(&self) -> Option<&std::path::Path> {
        self.keyring.locations.pool_key.as_deref()
    }

    /// The name of the key that signs new tokens.
    pub fn issuer_key(&self) -> &str {
        &self.issuing.key
    }

    /// The most seconds that a new token may last.
    pub fn longest_token(&self) -> Option<i64> {
        self.issuing.max_token_lifetime
    }

    /// The user, at `UID_DOMAIN` unless it has a domain.
    pub fn qualified(&self, user: &str) -> String {
        if user.contains('@') { user.into() } else { format!("{user}@{}", self.uid_domain) }
    }

    /// The claims of each token in the token directory, with its `kid` and `file`; or what is wrong with it.
    pub fn held_tokens(&self) -> Vec<Result<Ad, String>> {
        let files = self.keyring.token_files().into_iter();
        let described = files.flat_map(|(path, tokens)| {
            let describe = |token: String| match TokenClaims::describe(&token) {
                Some(mut claims) => Ok(claims.set("file", path.display().to_string()).build()),
                None => Err(format!("{}: a line is not a token", path.display())),
            };
            tokens.map_or_else(|why| vec![Err(why)], |tokens| tokens.into_iter().map(describe).collect())
        });
        described.collect()
    }

    /// Makes what a new collector needs in order to issue tokens: the `POOL` key, a CA and a host certificate.
    /// It writes with this process's own rights, leaves existing files alone, and gives lines for the log.
    pub fn create_missing_credentials(&self) -> Vec<String> {
        let missing_key = self.pool_key_file().filter(|path| matches!(path.try_exists(), Ok(false)));
        let key = missing_key.map(|path| match create_key(path) {
            Ok(_) => format!("made the signing key {}", path.display()),
            Err(error) => format!("cannot make the signing key {}: {error}; no token can be issued", path.display()),
        });
        key.into_iter().chain(self.bootstrap.as_ref().and_then(CertificateBootstrap::create)).collect()
    }

    /// The files and folders that it will ask the [`Vault`](crate::Vault) for.
    pub fn vault_paths(&self) -> Vec<PathBuf> {
        self.keyring.paths().chain(self.tls.paths()).chain(&self.map.paths).cloned().collect()
    }

    pub(crate) fn rules(&self, level: AccessLevel) -> &LevelSettings {
        &self.levels[level as usize]
    }

    pub(crate) fn policy(&self, level: AccessLevel) -> Result<&SecurityPolicy, AccessDenied> {
        self.rules(level).policy.as_ref().map_err(|why| AccessDenied::Misconfigured(why.clone()))
    }
}

struct LevelKnobReader<'a> {
    config: &'a Config,
    legacy: bool,
    fips: bool,
    pool_alias: bool,
    warnings: Vec<String>,
}

impl LevelKnobReader<'_> {
    fn rules(&mut self, level: AccessLevel) -> Result<LevelSettings, BadKnob> {
        let policy = self.policy(level)?.consistent().map_err(|why| format!("SEC_{level}_* admits nobody: {why}"));
        self.warnings.extend(policy.as_ref().err().cloned());
        let timeout = self.number(level, "SEC_", "_AUTHENTICATION_TIMEOUT")?.filter(|seconds| *seconds > 0);
        let timeout = Duration::from_secs(timeout.unwrap_or(20).min(3600).unsigned_abs());
        let methods_knob = self.find(level, "SEC_", &["_AUTHENTICATION_METHODS"])?;
        let methods_knob = methods_knob.unwrap_or("SEC_DEFAULT_AUTHENTICATION_METHODS".into());
        Ok(LevelSettings {
            policy,
            methods_knob,
            allow: self.list(level, "ALLOW_")?,
            deny: self.list(level, "DENY_")?,
            timeout,
        })
    }

    fn policy(&mut self, level: AccessLevel) -> Result<SecurityPolicy, BadKnob> {
        let own_prefix = format!("SEC_{}_", self.config.subsystem());
        let duration = self.number(level, &own_prefix, "_SESSION_DURATION")?;
        let duration = duration.or(self.number(level, "SEC_", "_SESSION_DURATION")?);
        let authentication = self.need(level, "_AUTHENTICATION", SecRequirement::Optional)?;
        let mut ciphers = self.choices(level, "_CRYPTO_METHODS", "AES BLOWFISH 3DES", Cipher::parse)?;
        ciphers.retain(|cipher| !self.fips || *cipher != Cipher::Blowfish);
        let mut methods = self.choices(level, "_AUTHENTICATION_METHODS", "FS IDTOKENS", AuthMethod::parse)?;
        methods.retain(|method| level != AccessLevel::Client || *method != AuthMethod::SciToken);
        Ok(SecurityPolicy {
            negotiation: self.need(level, "_NEGOTIATION", SecRequirement::Preferred)?,
            authentication: if level == AccessLevel::Allow {
                authentication.min(SecRequirement::Optional)
            } else {
                authentication
            },
            encryption: self.need(level, "_ENCRYPTION", SecRequirement::Optional)?,
            integrity: self.need(level, "_INTEGRITY", SecRequirement::Optional)?,
            methods,
            ciphers,
            duration: duration.unwrap_or(if self.is_tool() { 60 } else { 86_400 }).clamp(0, i32::MAX.into()),
            lease: self.number(level, "SEC_", "_SESSION_LEASE")?.unwrap_or(3600).clamp(0, i32::MAX.into()),
        })
    }

    fn list(&mut self, level: AccessLevel, prefix: &str) -> Result<AccessList, BadKnob> {
        let own = format!("_{}", self.config.subsystem());
        let knob = self.find(level, prefix, &[&own, ""])?.filter(|_| level == AccessLevel::Client || !self.is_tool());
        let Some(knob) = knob else { return Ok(AccessList::unset(format!("{prefix}{level}"))) };
        let denies = prefix == "DENY_";
        let (list, problems) = AccessList::parse(&knob, &self.config.list(&knob)?, denies, self.pool_alias);
        match problems.first() {
            Some(problem) if denies => return Err(self.config.bad(&knob, problem)),
            _ => self.warnings.extend(problems.iter().map(|problem| format!("{knob}: {problem}; it admits nobody"))),
        }
        Ok(list)
    }

    fn need(&self, level: AccessLevel, suffix: &str, default: SecRequirement) -> Result<SecRequirement, BadKnob> {
        let Some(knob) = self.find(level, "SEC_", &[suffix])? else { return Ok(default) };
        SecRequirement::parse(&self.config.text(&knob)?)
            .ok_or_else(|| self.config.bad(&knob, "use REQUIRED, PREFERRED, OPTIONAL or NEVER"))
    }

    fn number(&self, level: AccessLevel, prefix: &str, suffix: &str) -> Result<Option<i64>, BadKnob> {
        self.find(level, prefix, &[suffix])?.map(|knob| self.config.integer(&knob)).transpose()
    }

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

/// The account that stock daemons would run as.
fn condor_user(config: &Config) -> Result<Option<String>, BadKnob> {
    let ids = config.get("CONDOR_IDS")?.and_then(|ids| ids.split('.').next()?.parse().ok().map(Uid::from_raw));
    let user = match Some(Uid::current()).filter(|uid| !uid.is_root()).or(ids) {
        Some(uid) => User::from_uid(uid),
        None => User::from_name("condor"),
    };
    Ok(user.ok().flatten().map(|user| user.name))
}
