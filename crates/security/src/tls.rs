//! The `AUTH_SSL_*` knobs, and the OpenSSL contexts that they describe.

pub(crate) mod known_hosts;
pub(crate) mod names;
pub(crate) mod trust;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use eyrie_config::{BadKnob, Config};
use eyrie_meter::CpuActivity;
use known_hosts::KnownHosts;
use openssl::asn1::Asn1Time;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslContext, SslMethod, SslMode, SslOptions, SslSessionCacheMode, SslVerifyMode, SslVersion};
use openssl::stack::Stack;
use openssl::x509::store::X509Store;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509StoreContext};
use tracing::warn;
use trust::TrustedCas;

use crate::key_reader::key_reader;
use crate::shared::SharedByKnobs;

/// How soon renewed files are noticed without a reconfig.
const KEEP_SECONDS: i64 = 300;
const RETRY_SECONDS: i64 = 10;

pub(crate) struct TlsSettings {
    pub(crate) server: Arc<TlsContextCache>,
    pub(crate) client: Arc<TlsContextCache>,
    pub(crate) requires_certificate: bool,
    pub(crate) requires_mapping: bool,
    pub(crate) checks_host: bool,
    pub(crate) known_hosts: Arc<KnownHosts>,
}

/// The context of one end, built when it is first needed.
pub(crate) struct TlsContextCache {
    knobs: TlsKnobs,
    /// Set by each reading of the config.
    is_stale: AtomicBool,
    loaded: tokio::sync::Mutex<Option<CachedTlsContext>>,
    /// The digest of the CAs of the latest context.
    authorities: parking_lot::Mutex<Option<[u8; 32]>>,
}

struct CachedTlsContext {
    until: i64,
    context: Result<SslContext, String>,
}

#[derive(Clone, PartialEq)]
struct TlsKnobs {
    /// `SERVER` or `CLIENT`.
    role: &'static str,
    trust: TrustedCas,
    /// Certificate and key files, to choose from.
    pairs: Vec<(PathBuf, PathBuf)>,
    needs_pair: bool,
    /// Whether the administrator named the files, so that their absence is news.
    is_configured: bool,
    allows_proxies: bool,
    ciphers: Option<String>,
}

pub(crate) struct TlsCredential {
    certificate: X509,
    chain: Vec<X509>,
    key: PKey<Private>,
}

impl TlsSettings {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let requires_certificate = config.boolean("AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE")?;
        let mut server = TlsKnobs::read(config, "SERVER", true)?;
        server.allows_proxies = config.boolean("AUTH_SSL_ALLOW_CLIENT_PROXY")?;
        let mut client = TlsKnobs::read(config, "CLIENT", requires_certificate)?;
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

    pub(crate) fn keys(&self) -> impl Iterator<Item = &PathBuf> {
        self.server.knobs.pairs.iter().chain(&self.client.knobs.pairs).map(|(_, key)| key)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let sides = [&self.server.knobs, &self.client.knobs].into_iter();
        let files = sides.flat_map(|side| side.pairs.iter().flat_map(|(a, b)| [a, b]).chain(side.trust.paths()));
        files.chain(self.known_hosts.key_reader_path())
    }
}

impl TlsContextCache {
    fn shared(knobs: TlsKnobs) -> Result<Arc<Self>, BadKnob> {
        static CACHES: SharedByKnobs<TlsKnobs, TlsContextCache> = SharedByKnobs::new();
        let new = |knobs: &TlsKnobs| {
            Ok(Self { knobs: knobs.clone(), is_stale: false.into(), loaded: None.into(), authorities: None.into() })
        };
        CACHES.find_or(knobs, new).inspect(|side| side.is_stale.store(true, SeqCst))
    }

    /// Certificate and key files.
    pub(crate) fn pairs(&self) -> &[(PathBuf, PathBuf)] {
        &self.knobs.pairs
    }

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

    pub(crate) async fn context(&self, now: i64) -> Result<SslContext, String> {
        let mut loaded = self.loaded.lock().await;
        if self.is_stale.swap(false, SeqCst) {
            *loaded = None;
        }
        if let Some(loaded) = loaded.as_ref().filter(|loaded| now < loaded.until) {
            return loaded.context.clone();
        }
        let knobs = self.knobs.clone();
        let build = move || CpuActivity::Handshakes.count(|| knobs.context(now)).map_err(|why| why.to_string());
        let built = eyrie_host::spawn_blocking(build).await;
        let context = built.unwrap_or_else(|error| Err(error.to_string()));
        if let Ok(context) = &context {
            *self.authorities.lock() = Some(trust::digest_of_cas(context.cert_store()));
        }
        let was_working = loaded.as_ref().is_none_or(|loaded| loaded.context.is_ok());
        if let Some(why) = context.as_ref().err().filter(|_| self.knobs.is_configured && was_working) {
            warn!("SSL cannot be used as a {}: {why}", self.knobs.role.to_lowercase());
        }
        let until = now + if context.is_ok() { KEEP_SECONDS } else { RETRY_SECONDS };
        loaded.insert(CachedTlsContext { until, context }).context.clone()
    }
}

impl TlsKnobs {
    fn read(config: &Config, role: &'static str, needs_pair: bool) -> Result<Self, BadKnob> {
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

    fn context(&self, now: i64) -> Result<SslContext, Box<dyn Error>> {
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
        if let Some(ciphers) = &self.ciphers {
            let set = !ciphers.contains('\0') && context.set_cipher_list(ciphers).is_ok();
            set.then_some(()).ok_or("AUTH_SSL_CIPHERLIST names no cipher that OpenSSL has")?;
        }
        if let Some(credential) = credential {
            context.set_certificate(&credential.certificate)?;
            context.set_private_key(&credential.key)?;
            credential.into_chain(&store)?.into_iter().try_for_each(|link| context.add_extra_chain_cert(link))?;
        }
        context.set_cert_store(store);
        Ok(context.build())
    }

    /// The first pair that can be used.
    fn credential(&self, now: i64) -> Result<Option<TlsCredential>, String> {
        let mut problems = Vec::new();
        for (certificate, key) in &self.pairs {
            match TlsCredential::load(certificate, key, now) {
                Ok(credential) => return Ok(Some(credential)),
                Err(why) => problems.push(why),
            }
        }
        problems.push(format!("check AUTH_SSL_{0}_CERTFILE and AUTH_SSL_{0}_KEYFILE", self.role));
        let problem = format!("there is no usable certificate: {}", problems.join("; "));
        if self.needs_pair {
            return Err(problem);
        }
        if self.is_configured && !self.pairs.is_empty() {
            warn!("calling servers anonymously, since {problem}");
        }
        Ok(None)
    }
}

impl TlsCredential {
    pub(crate) fn load(certificate_file: &Path, key_file: &Path, now: i64) -> Result<Self, String> {
        let problem = |path: &Path, what| format!("{}: {what}", path.display());
        let mut chain =
            X509::stack_from_pem(&key_reader().read(certificate_file, false)?).unwrap_or_default().into_iter();
        let certificate = chain.next().ok_or_else(|| problem(certificate_file, "it holds no PEM certificate"))?;
        // Without a passphrase, OpenSSL would ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(&key_reader().read(key_file, false)?, b"")
            .map_err(|_| problem(key_file, "it holds no PEM key, or one with a passphrase"))?;
        if !certificate.public_key().is_ok_and(|public| public.public_eq(&key)) {
            return Err(problem(key_file, "it is the key of another certificate"));
        }
        if Asn1Time::from_unix(now).is_ok_and(|now| certificate.not_after() < now) {
            return Err(problem(certificate_file, "it has expired"));
        }
        Ok(Self { certificate, chain: chain.collect(), key })
    }

    /// The file's chain, or else the one that the trusted CAs give. OpenSSL would look for that at each handshake.
    fn into_chain(self, store: &X509Store) -> Result<Vec<X509>, openssl::error::ErrorStack> {
        if !self.chain.is_empty() {
            return Ok(self.chain);
        }
        X509StoreContext::new()?.init(store, &self.certificate, &*Stack::new()?, |search| {
            search.verify_cert()?;
            Ok(search.chain().into_iter().flatten().skip(1).map(ToOwned::to_owned).collect())
        })
    }
}
