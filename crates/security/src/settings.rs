//! The security knobs of one daemon or tool, read once for each config.

pub(crate) mod issuing;
mod levels;
pub(crate) mod methods;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_config::{BadKnob, Config};
use eyrie_wire::Cipher;

use crate::bootstrap::CertificateBootstrap;
use crate::error::AccessDenied;
use crate::idtoken::TokenRules;
use crate::key_reader::KeyReadError;
use crate::keyring::{Keyring, create_key};
use crate::level::AccessLevel;
use crate::map_file::MapFile;
use crate::policy::SecurityPolicy;
use crate::settings::issuing::IssuingSettings;
use crate::settings::levels::{LevelKnobReader, LevelSettings};
use crate::settings::methods::{ClaimToBeSettings, FsSettings};
use crate::tls::TlsSettings;
use crate::token_claims::TokenClaims;

/// All the security knobs. Reading them looks up the host names in `ALLOW_*` and `DENY_*`, so it may block.
pub struct SecuritySettings {
    /// The settings of each level, in the order of `AccessLevel::ALL`.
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
    /// The cipher that AES sessions use over UDP.
    pub(crate) udp_cipher: Cipher,
    /// How many seconds longer than its client a server keeps a session.
    pub(crate) duration_slop: i64,
    pub(crate) remote_administration: bool,
    pub(crate) bootstrap: Option<CertificateBootstrap>,
    warnings: Vec<String>,
}

/// Why a file or a line in the token directory gives no token.
#[derive(Debug, thiserror::Error)]
pub enum HeldTokenError {
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error("{}: a line is not a token", .0.display())]
    NotAToken(PathBuf),
}

impl SecuritySettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        let mut reader = LevelKnobReader::new(config)?;
        let levels = AccessLevel::ALL.into_iter().map(|level| reader.read(level)).collect::<Result<_, _>>()?;
        reader.warnings.sort();
        reader.warnings.dedup();
        Ok(Self {
            levels,
            subsystem: config.subsystem().into(),
            uid_domain: config.text("UID_DOMAIN")?,
            keyring: Keyring::read(config)?,
            tokens: TokenRules::read(config)?,
            issuing: IssuingSettings::read(config)?,
            fs: FsSettings::read(config)?,
            claim_to_be: ClaimToBeSettings::read(config)?,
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
    pub fn pool_key_file(&self) -> Option<&Path> {
        self.keyring.locations.pool_key.as_deref()
    }

    /// The name of the key that signs new tokens.
    pub fn issuer_key(&self) -> &str {
        &self.issuing.key
    }

    /// The most seconds that a new token may last.
    pub fn max_token_lifetime(&self) -> Option<i64> {
        self.issuing.max_token_lifetime
    }

    /// The user, at `UID_DOMAIN` unless it has a domain.
    pub fn qualified(&self, user: &str) -> String {
        if user.contains('@') { user.into() } else { format!("{user}@{}", self.uid_domain) }
    }

    /// The claims of each token in the token directory, with its `kid` and `file`; or what is wrong with it.
    pub fn held_tokens(&self) -> Vec<Result<Ad, HeldTokenError>> {
        let mut held = Vec::new();
        for (path, tokens) in self.keyring.token_files() {
            match tokens {
                Ok(tokens) => held.extend(tokens.iter().map(|token| describe_token(token, &path))),
                Err(why) => held.push(Err(why.into())),
            }
        }
        held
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

    /// The files and folders that these settings will ask the [`KeyReader`](crate::KeyReader) for.
    pub fn key_reader_paths(&self) -> Vec<PathBuf> {
        self.keyring.paths().chain(self.tls.paths()).chain(&self.map.paths).cloned().collect()
    }

    pub(crate) fn rules(&self, level: AccessLevel) -> &LevelSettings {
        &self.levels[level as usize]
    }

    /// The level's policy, unless its knobs contradict each other.
    pub(crate) fn policy(&self, level: AccessLevel) -> Result<&SecurityPolicy, AccessDenied> {
        self.rules(level).policy.as_ref().map_err(|why| AccessDenied::Misconfigured(why.to_string()))
    }
}

fn describe_token(token: &str, file: &Path) -> Result<Ad, HeldTokenError> {
    let mut claims = TokenClaims::describe(token).ok_or_else(|| HeldTokenError::NotAToken(file.into()))?;
    Ok(claims.set("file", file.display().to_string()).build())
}
