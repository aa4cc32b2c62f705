//! The `AUTH_SSL_*` knobs, and the OpenSSL contexts that they describe.

pub(crate) mod credential;
pub(crate) mod known_hosts;
pub(crate) mod names;
pub(crate) mod trust;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use eyrie_config::{BadKnob, Config};
use eyrie_meter::CpuActivity;
use openssl::error::ErrorStack;
use openssl::ssl::{SslContext, SslMethod, SslMode, SslOptions, SslSessionCacheMode, SslVerifyMode, SslVersion};
use openssl::x509::verify::X509VerifyFlags;
use tracing::warn;

use crate::shared::SharedByKnobs;
use crate::tls::credential::{TlsCredential, TlsCredentialError};
use crate::tls::known_hosts::KnownHosts;
use crate::tls::trust::TrustedCas;

/// How soon renewed files are noticed without a reconfig.
const KEEP_SECONDS: i64 = 300;
const RETRY_SECONDS: i64 = 10;

/// The `AUTH_SSL_*` knobs of both roles.
pub(crate) struct TlsSettings {
    pub(crate) server: Arc<TlsContextCache>,
    pub(crate) client: Arc<TlsContextCache>,
    pub(crate) requires_certificate: bool,
    pub(crate) requires_mapping: bool,
    pub(crate) checks_host: bool,
    pub(crate) known_hosts: Arc<KnownHosts>,
}

/// The OpenSSL context of one role, which is built when it is first needed.
pub(crate) struct TlsContextCache {
    knobs: TlsKnobs,
    /// Each reading of the config sets this, so that a reconfig reloads the files.
    is_stale: AtomicBool,
    loaded: tokio::sync::Mutex<Option<CachedTlsContext>>,
    /// The digest of the CAs of the latest context.
    authorities: parking_lot::Mutex<Option<[u8; 32]>>,
}

struct CachedTlsContext {
    until: i64,
    context: Result<SslContext, TlsContextError>,
}

/// The `AUTH_SSL_SERVER_*` or the `AUTH_SSL_CLIENT_*` knobs.
#[derive(Clone, PartialEq)]
struct TlsKnobs {
    role: TlsRole,
    trust: TrustedCas,
    /// Pairs of a certificate file and its key file. The first usable pair counts.
    pairs: Vec<(PathBuf, PathBuf)>,
    /// Whether this role cannot work without a certificate.
    needs_pair: bool,
    /// Whether the administrator named the files, so that their absence deserves a warning.
    is_configured: bool,
    allows_proxies: bool,
    ciphers: Option<String>,
}

/// Which end of a connection a context is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TlsRole {
    Server,
    Client,
}

/// Why this host cannot play one role in TLS.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum TlsContextError {
    #[error(
        "there is no usable certificate: {}check AUTH_SSL_{role}_CERTFILE and AUTH_SSL_{role}_KEYFILE",
        each_with_semicolon(problems)
    )]
    NoCertificate { role: TlsRole, problems: Vec<TlsCredentialError> },
    #[error("AUTH_SSL_CIPHERLIST names no cipher that OpenSSL has")]
    NoCipher,
    #[error(transparent)]
    OpenSsl(#[from] ErrorStack),
    /// The thread that was loading the files did not finish.
    #[error("{0}")]
    Interrupted(String),
}

impl TlsSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let requires_certificate = config.boolean("AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE")?;
        let mut server = TlsKnobs::read(config, TlsRole::Server, true)?;
        server.allows_proxies = config.boolean("AUTH_SSL_ALLOW_CLIENT_PROXY")?;
        let mut client = TlsKnobs::read(config, TlsRole::Client, requires_certificate)?;
        if config.boolean("AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR")?
            && let Some(proxy) = std::env::var_os("X509_USER_PROXY")
        {
            client.pairs = vec![(proxy.clone().into(), proxy.into())];
        }
        Ok(Self {
            server: TlsContextCache::shared(server)?,
            client: TlsContextCache::shared(client)?,
            requires_certificate,
            requires_mapping: config.boolean("AUTH_SSL_REQUIRE_CLIENT_MAPPING")?,
            checks_host: !config.boolean("SSL_SKIP_HOST_CHECK")?,
            known_hosts: Arc::new(KnownHosts::read(config)?),
        })
    }

    /// The files of private keys.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &PathBuf> {
        self.server.knobs.pairs.iter().chain(&self.client.knobs.pairs).map(|(_, key)| key)
    }

    /// Every file and folder that TLS reads through the key reader.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let roles = [&self.server.knobs, &self.client.knobs].into_iter();
        let files = roles.flat_map(|knobs| {
            knobs.pairs.iter().flat_map(|(certificate, key)| [certificate, key]).chain(knobs.trust.paths())
        });
        files.chain(self.known_hosts.key_reader_path())
    }
}

impl TlsContextCache {
    fn shared(knobs: TlsKnobs) -> Result<Arc<Self>, BadKnob> {
        static CACHES: SharedByKnobs<TlsKnobs, TlsContextCache> = SharedByKnobs::new();
        let new = |knobs: &TlsKnobs| {
            Ok(Self { knobs: knobs.clone(), is_stale: false.into(), loaded: None.into(), authorities: None.into() })
        };
        let cache = CACHES.find_or::<BadKnob>(knobs, new)?;
        cache.is_stale.store(true, SeqCst);
        Ok(cache)
    }

    /// Certificate and key files.
    pub(crate) fn pairs(&self) -> &[(PathBuf, PathBuf)] {
        &self.knobs.pairs
    }

    /// The CA file that counts, which is the last that exists.
    pub(crate) fn authority_file(&self) -> Option<&Path> {
        self.knobs.trust.files.iter().rev().map(PathBuf::as_path).find(|path| path.is_file())
    }

    /// The digest of the CAs by which peers were last checked.
    pub(crate) fn authorities(&self) -> Option<[u8; 32]> {
        *self.authorities.lock()
    }

    /// Brings [`Self::authorities`] up to date without a handshake. It blocks.
    pub(crate) fn read_authorities(&self) {
        let digest = self.knobs.trust.store().ok().map(|store| trust::digest_of_cas(&store));
        *self.authorities.lock() = digest;
    }

    /// The context, which is built again off the I/O threads once it is old or stale.
    pub(crate) async fn context(&self, now: i64) -> Result<SslContext, TlsContextError> {
        let mut loaded = self.loaded.lock().await;
        if self.is_stale.swap(false, SeqCst) {
            *loaded = None;
        }
        if let Some(loaded) = loaded.as_ref().filter(|loaded| now < loaded.until) {
            return loaded.context.clone();
        }
        let knobs = self.knobs.clone();
        let build = move || CpuActivity::Handshakes.count(|| knobs.context(now));
        let built = eyrie_host::spawn_blocking(build).await;
        let context = built.unwrap_or_else(|error| Err(TlsContextError::Interrupted(error.to_string())));
        if let Ok(context) = &context {
            *self.authorities.lock() = Some(trust::digest_of_cas(context.cert_store()));
        }
        let was_working = loaded.as_ref().is_none_or(|loaded| loaded.context.is_ok());
        if let Err(why) = &context
            && self.knobs.is_configured
            && was_working
        {
            warn!("SSL cannot be used as a {}: {why}", self.knobs.role.to_string().to_lowercase());
        }
        let until = now + if context.is_ok() { KEEP_SECONDS } else { RETRY_SECONDS };
        loaded.insert(CachedTlsContext { until, context }).context.clone()
    }
}

impl TlsKnobs {
    fn read(config: &Config, role: TlsRole, needs_pair: bool) -> Result<Self, BadKnob> {
        let knob = |name| format!("AUTH_SSL_{role}_{name}");
        let paths = |name| {
            let list = config.get(&knob(name))?.unwrap_or_default();
            let paths = list.split(',').map(str::trim).filter(|path| !path.is_empty());
            Ok::<Vec<_>, BadKnob>(paths.map(PathBuf::from).collect())
        };
        Ok(Self {
            role,
            trust: TrustedCas {
                files: paths("CAFILE")?,
                folders: config.get(&knob("CADIR"))?.iter().flat_map(std::env::split_paths).collect(),
                system: config.boolean(&knob("USE_DEFAULT_CAS"))?,
            },
            pairs: paths("CERTFILE")?.into_iter().zip(paths("KEYFILE")?).collect(),
            needs_pair,
            is_configured: config.is_set(&knob("CERTFILE")),
            allows_proxies: false,
            ciphers: config.get("AUTH_SSL_CIPHERLIST")?,
        })
    }

    fn context(&self, now: i64) -> Result<SslContext, TlsContextError> {
        let credential = self.credential(now)?;
        let store = self.trust.store()?;
        let mut context = SslContext::builder(SslMethod::tls())?;
        context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
        // TLS is dropped once it has named the peer, so nothing is ever resumed.
        context.set_session_cache_mode(SslSessionCacheMode::OFF);
        context.set_options(SslOptions::NO_TICKET | SslOptions::NO_RENEGOTIATION);
        context.set_num_tickets(0)?;
        // Cheapest first: the session's key is agreed outside TLS. Each group after the slash costs more than the
        // rest of a handshake, so a client that has guessed one is asked to try again if it can.
        context.set_groups_list("X25519:P-256:X25519MLKEM768/P-384:P-521")?;
        context.set_ciphersuites("TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256")?;
        context.set_options(SslOptions::CIPHER_SERVER_PREFERENCE);
        context.set_mode(SslMode::NO_AUTO_CHAIN);
        context.set_verify(SslVerifyMode::PEER);
        if self.allows_proxies {
            context.verify_param_mut().set_flags(X509VerifyFlags::ALLOW_PROXY_CERTS)?;
        }
        if let Some(ciphers) = &self.ciphers
            && (ciphers.contains('\0') || context.set_cipher_list(ciphers).is_err())
        {
            return Err(TlsContextError::NoCipher);
        }
        if let Some(credential) = credential {
            context.set_certificate(&credential.certificate)?;
            context.set_private_key(&credential.key)?;
            for link in credential.into_chain(&store)? {
                context.add_extra_chain_cert(link)?;
            }
        }
        context.set_cert_store(store);
        Ok(context.build())
    }

    /// The first pair that can be used.
    fn credential(&self, now: i64) -> Result<Option<TlsCredential>, TlsContextError> {
        let mut problems = Vec::new();
        for (certificate, key) in &self.pairs {
            match TlsCredential::load(certificate, key, now) {
                Ok(credential) => return Ok(Some(credential)),
                Err(why) => problems.push(why),
            }
        }
        let problem = TlsContextError::NoCertificate { role: self.role, problems };
        if self.needs_pair {
            return Err(problem);
        }
        if self.is_configured && !self.pairs.is_empty() {
            warn!("calling servers anonymously, since {problem}");
        }
        Ok(None)
    }
}

/// The role as the names of the knobs spell it.
impl fmt::Display for TlsRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "SERVER",
            Self::Client => "CLIENT",
        })
    }
}

fn each_with_semicolon(problems: &[TlsCredentialError]) -> String {
    problems.iter().map(|problem| format!("{problem}; ")).collect()
}
