//! The secrets on this host: the pool password, the signing keys and the tokens.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_config::{BadKnob, Config};
use eyrie_host::HostLocal;
use nix::unistd::Uid;
use parking_lot::Mutex;
use pcre2::bytes::Regex;

use crate::crypto::{hkdf, random_hex};
use crate::key_reader::{KeyReadError, key_reader};
use crate::shared::SharedByKnobs;

/// Reads this host's secrets from their files, and keeps the keys for a moment.
pub(crate) struct Keyring {
    pub(crate) locations: SecretLocations,
    /// Matches the names of files to skip, such as editors' backups.
    excluded: Option<Regex>,
    /// The keys, and when they were read. They are read again in each second in which they are needed, so that a new or
    /// deleted key needs no reconfig.
    loaded: Mutex<Option<(i64, Arc<LoadedKeys>)>>,
    /// Lets one task at a time read the keys, so that the others find them cached.
    reading: tokio::sync::Mutex<()>,
}

/// The files and folders that the knobs name.
#[derive(Clone, PartialEq)]
pub(crate) struct SecretLocations {
    pub(crate) password: Option<PathBuf>,
    pub(crate) pool_key: Option<PathBuf>,
    pool_key_is_password: bool,
    pub(crate) key_folder: Option<PathBuf>,
    pub(crate) token_folder: Option<PathBuf>,
}

/// Each secret, or why it cannot be used.
pub(crate) struct LoadedKeys {
    pub(crate) password: Result<Vec<u8>, PoolPasswordError>,
    /// The keys that sign IDTOKENS, by name.
    pub(crate) signing: BTreeMap<String, Result<[u8; 32], KeyReadError>>,
}

/// Why this host has no pool password.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum PoolPasswordError {
    #[error("SEC_PASSWORD_FILE is not set")]
    NotSet,
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error("the password in SEC_PASSWORD_FILE is empty")]
    Empty,
}

impl Keyring {
    /// Daemons of one process whose knobs agree share a keyring.
    pub(crate) fn read(config: &Config) -> Result<Arc<Self>, BadKnob> {
        static KEYRINGS: HostLocal<SharedByKnobs<(SecretLocations, Option<String>), Keyring>> =
            HostLocal::new(SharedByKnobs::new);
        const EXCLUDE: &str = "LOCAL_CONFIG_DIR_EXCLUDE_REGEXP";
        let home = std::env::home_dir().filter(|_| config.subsystem() == "TOOL" && !Uid::current().is_root());
        let token_folder = config.optional("SEC_TOKEN_DIRECTORY")?.or(home.map(|home| home.join(".condor/tokens.d")));
        let locations = SecretLocations {
            password: config.optional("SEC_PASSWORD_FILE")?,
            pool_key: config.optional("SEC_TOKEN_POOL_SIGNING_KEY_FILE")?,
            pool_key_is_password: config.optional("SEC_TOKEN_POOL_SIGNING_KEY_IS_PASSWORD")?.unwrap_or(false),
            key_folder: config.optional("SEC_PASSWORD_DIRECTORY")?,
            token_folder: token_folder.or(config.optional("SEC_TOKEN_SYSTEM_DIRECTORY")?),
        };
        let keyring = KEYRINGS.find_or((locations, config.get(EXCLUDE)?), |(locations, excluded)| {
            let excluded = excluded.as_deref().map(Regex::new).transpose().map_err(|why| config.bad(EXCLUDE, why))?;
            Ok(Self { locations: locations.clone(), excluded, loaded: Mutex::default(), reading: ().into() })
        })?;
        *keyring.loaded.lock() = None;
        Ok(keyring)
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let SecretLocations { password, pool_key, key_folder, token_folder, .. } = &self.locations;
        [password, pool_key, key_folder, token_folder].into_iter().flatten()
    }

    /// The keys as they are now. This blocks if they must be read.
    pub(crate) fn keys(&self, now: i64) -> Arc<LoadedKeys> {
        self.cached(now).unwrap_or_else(|| {
            let keys = Arc::new(self.load());
            *self.loaded.lock() = Some((now, keys.clone()));
            keys
        })
    }

    /// As [`Keyring::keys`], but it reads off the I/O threads, so that a slow disk holds up only those who need the
    /// keys.
    pub(crate) async fn fresh_keys(self: &Arc<Self>, now: i64) -> Arc<LoadedKeys> {
        if let Some(keys) = self.cached(now) {
            return keys;
        }
        let _reading = self.reading.lock().await;
        let keyring = self.clone();
        eyrie_host::spawn_blocking(move || keyring.keys(now)).await.unwrap_or_else(|_| self.keys(now))
    }

    /// A handshake keeps the time at which it began, so later keys serve it too, unless the clock was set back.
    fn cached(&self, now: i64) -> Option<Arc<LoadedKeys>> {
        self.loaded.lock().clone().filter(|(when, _)| (now..now + 60).contains(when)).map(|(_, keys)| keys)
    }

    /// The lines of the token files, in order.
    pub(crate) fn tokens(&self) -> Vec<String> {
        self.token_files().into_iter().filter_map(|(_, tokens)| tokens.ok()).flatten().collect()
    }

    /// Each file's tokens, or why it cannot be used.
    pub(crate) fn token_files(&self) -> Vec<(PathBuf, Result<Vec<String>, KeyReadError>)> {
        let tokens = |bytes: Vec<u8>| {
            let text = String::from_utf8_lossy(&bytes);
            let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
            lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
        };
        let files = self.files(self.locations.token_folder.as_deref()).into_values();
        files.map(|path| (path.clone(), read_private(&path).map(tokens))).collect()
    }

    fn load(&self) -> LoadedKeys {
        let password = self.load_password();
        let mut files = self.files(self.locations.key_folder.as_deref());
        files.remove("POOL");
        files.extend(self.locations.pool_key.clone().map(|path| ("POOL".into(), path)));
        let signing = files.into_iter().map(|(name, path)| {
            let master = read_private(&path).map(|bytes| match name.as_str() {
                "POOL" if self.locations.pool_key_is_password => as_password(bytes).repeat(2),
                "POOL" => scramble(bytes).repeat(2),
                _ => scramble(bytes),
            });
            (name, master.map(|master| hkdf(&master, b"htcondor", b"master jwt")))
        });
        LoadedKeys { password, signing: signing.collect() }
    }

    fn load_password(&self) -> Result<Vec<u8>, PoolPasswordError> {
        let path = self.locations.password.as_deref().ok_or(PoolPasswordError::NotSet)?;
        let password = as_password(read_private(path)?);
        if password.is_empty() { Err(PoolPasswordError::Empty) } else { Ok(password) }
    }

    /// The files of a folder that are not excluded, by name.
    pub(crate) fn files(&self, folder: Option<&Path>) -> BTreeMap<String, PathBuf> {
        let Some(folder) = folder else { return BTreeMap::new() };
        let is_excluded = |name: &str| {
            self.excluded.as_ref().is_some_and(|pattern| pattern.is_match(name.as_bytes()).unwrap_or(true))
        };
        let names = key_reader().list(folder).into_iter().filter(|name| !is_excluded(name));
        names.map(|name| (name.clone(), folder.join(name))).collect()
    }
}

impl LoadedKeys {
    /// The names of the signing keys that can be used.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.signing.iter().filter(|(_, key)| key.is_ok()).map(|(name, _)| name.as_str())
    }
}

/// Writes a new random signing key, which also serves as a pool password. It gives false, and changes nothing, if the
/// file exists.
pub fn create_key(path: &Path) -> io::Result<bool> {
    if let Some(folder) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    // A password ends at a NUL before or after scrambling; hex digits give neither.
    let key = scramble(random_hex::<32>()?.into_bytes());
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Ok(mut file) => {
            file.write_all(&key)?;
            Ok(true)
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

fn read_private(path: &Path) -> Result<Vec<u8>, KeyReadError> {
    key_reader().read(path, true)
}

/// HTCondor's encoding of key files, which is its own inverse. It only keeps a key from being read at a glance.
fn scramble(bytes: Vec<u8>) -> Vec<u8> {
    bytes.into_iter().zip([0xde, 0xad, 0xbe, 0xef].into_iter().cycle()).map(|(byte, mask)| byte ^ mask).collect()
}

/// A password ends at the first NUL, both before and after it is unscrambled.
fn as_password(file: Vec<u8>) -> Vec<u8> {
    let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|byte| *byte != 0).collect();
    until_nul(scramble(until_nul(file)))
}
