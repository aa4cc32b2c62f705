//! The pool of `eyrie up`: a manager, a schedd and a worker on one machine, for which nobody writes a config.
//!
//! [`PersonalPool::prepare`] fills a folder with a config, a signing key and tokens. The master then runs that config.

mod config;

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use config::DOMAIN;
use eyrie_config::{BadKnob, Config, ConfigSource, LoadError};
use eyrie_glidein::TempWorkFolder;
use eyrie_security::{AccessLevel, Security, SecuritySettings, TokenError, TokenSpec};
use nix::unistd::Uid;

const DEFAULT_HTTP_PORT: u16 = 9680;
const SCHEDD_START_TIMEOUT: Duration = Duration::from_secs(30);

/// What the user has asked of the pool.
pub struct PersonalPoolSpec {
    /// Where the config, the key, the queue and the accounts are kept.
    pub folder: PathBuf,
    pub listen: Ipv4Addr,
    /// 0 picks a free port.
    pub port: u16,
    /// The dashboard's port. Without one it is 9680 if that is free, or else any.
    pub http_port: Option<u16>,
    /// Whole lines to add to the config.
    pub extra_knobs: &'static str,
}

/// A prepared folder. No other `eyrie up` can use it for as long as this lives.
pub struct PersonalPool {
    folder: PathBuf,
    address: SocketAddrV4,
    /// `None` if `local.conf` has taken the schedd away.
    schedd_address_file: Option<PathBuf>,
    /// Where jobs run if root runs the pool, since their user cannot enter root's home.
    execute_for_root: Option<TempWorkFolder>,
    _lock: File,
}

/// Why a pool could not be prepared.
#[derive(Debug, thiserror::Error)]
pub enum PersonalPoolError {
    #[error("a config file cannot name {0:?}; give a --dir without $, double quotes or line breaks")]
    UnfitFolder(PathBuf),
    #[error("cannot make {}; give another --dir: {cause}", .path.display())]
    CreateFolder { path: PathBuf, cause: io::Error },
    #[error("another `eyrie up` is using {}; stop it, or give --dir", .0.display())]
    InUse(PathBuf),
    #[error("--listen needs the one address at which other machines reach this one")]
    UnspecifiedAddress,
    #[error("cannot listen on port {port} of {ip}; choose another with --port, or any with --port 0: {cause}")]
    Listen { ip: Ipv4Addr, port: u16, cause: io::Error },
    #[error("cannot make a folder for jobs; set TMPDIR to one that anyone may enter: {0}")]
    ExecuteFolder(io::Error),
    #[error("cannot make {} private; give another --dir: {cause}", .path.display())]
    MakePrivate { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", .path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("SEC_TOKEN_POOL_SIGNING_KEY_FILE is empty")]
    NoKeyFile,
    #[error("cannot make the key {}: {cause}", .path.display())]
    CreateKey { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Knob(#[from] BadKnob),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl PersonalPool {
    /// Writes the config and the tokens anew. The key, the queue and the accounts stay from one start to the next.
    pub fn prepare(spec: PersonalPoolSpec) -> Result<Self, PersonalPoolError> {
        let folder = create_folder(&spec.folder)?;
        let lock = File::open(&folder)?;
        lock.try_lock().map_err(|_| PersonalPoolError::InUse(folder.clone()))?;
        let address = free_address(spec.listen, spec.port)?;
        let mut pool = Self { folder, address, schedd_address_file: None, execute_for_root: None, _lock: lock };
        if Uid::current().is_root() {
            let execute = TempWorkFolder::new(&std::env::temp_dir()).map_err(PersonalPoolError::ExecuteFolder)?;
            pool.execute_for_root = Some(execute);
        }
        pool.write_config(&spec)?;
        let source = ConfigSource::file(pool.config_file());
        pool.write_credentials(&source)?;
        pool.schedd_address_file = schedd_address_file(&source)?;
        if let Some(stale) = &pool.schedd_address_file {
            // There is none after a clean stop.
            let _ = fs::remove_file(stale);
        }
        Ok(pool)
    }

    /// Where the collector listens.
    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.join("condor_config")
    }

    /// The config with which an HTCondor worker can join.
    pub fn worker_config_file(&self) -> PathBuf {
        self.folder.join("worker.conf")
    }

    pub fn glidein_token_file(&self) -> PathBuf {
        self.folder.join("glidein.token")
    }

    /// Blocks until the schedd, if the pool has one, has written its address. False if it has not done so in time.
    pub fn wait_for_schedd(&self) -> bool {
        let Some(file) = &self.schedd_address_file else { return true };
        let began = Instant::now();
        while !file.exists() && began.elapsed() < SCHEDD_START_TIMEOUT {
            std::thread::sleep(Duration::from_millis(20));
        }
        file.exists()
    }

    fn write_config(&self, spec: &PersonalPoolSpec) -> Result<(), PersonalPoolError> {
        let default_is_free = spec.port != 0 && TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_HTTP_PORT)).is_ok();
        let http_port = spec.http_port.unwrap_or(if default_is_free { DEFAULT_HTTP_PORT } else { 0 });
        let mut knobs = format!("EYRIE_HTTP_ADDRESS = 127.0.0.1:{http_port}\n");
        if let Some(folder) = &self.execute_for_root {
            knobs += &format!("{}EXECUTE = {}\n", config::FOR_ROOT, folder.execute().display());
        } else {
            knobs += config::FOR_ONE_USER;
            write_file(self.folder.join("local-users.map"), &config::local_users())?;
            // Under root it stays open, since other users need the schedd's address and their spooled files from there.
            make_private(self.folder.join("spool"))?;
        }
        // The logs tell of every user's jobs.
        make_private(self.folder.join("log"))?;
        // Only what exists when a job starts can be hidden from it.
        make_private(self.folder.join("annexes"))?;
        knobs += spec.extra_knobs;
        write_file(self.config_file(), &config::manager_config(&self.folder, self.address, &knobs))?;
        write_file(self.worker_config_file(), &config::worker_config(&self.folder, self.address))
    }

    /// Makes the signing key if there is none, and a token each for HTCondor's workers and for glideins.
    fn write_credentials(&self, source: &ConfigSource) -> Result<(), PersonalPoolError> {
        let settings = SecuritySettings::read(&Config::load(source, "COLLECTOR", None)?)?;
        let key = settings.pool_key_file().ok_or(PersonalPoolError::NoKeyFile)?;
        eyrie_security::create_key(key).map_err(|cause| PersonalPoolError::CreateKey { path: key.into(), cause })?;
        let security = Security::new(settings, eyrie_host::now);
        let for_workers = [AccessLevel::AdvertiseStartd, AccessLevel::AdvertiseMaster, AccessLevel::AdvertiseSchedd];
        let tokens: [(PathBuf, &[AccessLevel]); 2] = [
            (self.folder.join("worker-tokens/worker"), &for_workers),
            (self.glidein_token_file(), &[AccessLevel::AdvertiseStartd]),
        ];
        for (path, scopes) in tokens {
            let token =
                security.mint(&TokenSpec { user: &format!("worker@{DOMAIN}"), key: "POOL", scopes, seconds: None })?;
            write_secret(&path, &token).map_err(|cause| PersonalPoolError::Write { path, cause })?;
        }
        Ok(())
    }
}

/// Gives the folder's absolute path.
fn create_folder(folder: &Path) -> Result<PathBuf, PersonalPoolError> {
    let path = std::path::absolute(folder)?;
    if !path.to_str().is_some_and(|text| !text.contains(['$', '"', '\n', '\r']) && !text.ends_with([' ', '\\'])) {
        return Err(PersonalPoolError::UnfitFolder(path));
    }
    fs::create_dir_all(&path).map_err(|cause| PersonalPoolError::CreateFolder { path: path.clone(), cause })?;
    Ok(path)
}

/// Checks that the port is free, or picks one if it is 0.
fn free_address(ip: Ipv4Addr, port: u16) -> Result<SocketAddrV4, PersonalPoolError> {
    if ip.is_unspecified() {
        return Err(PersonalPoolError::UnspecifiedAddress);
    }
    let listener = TcpListener::bind((ip, port)).map_err(|cause| PersonalPoolError::Listen { ip, port, cause })?;
    Ok(SocketAddrV4::new(ip, listener.local_addr()?.port()))
}

fn schedd_address_file(source: &ConfigSource) -> Result<Option<PathBuf>, PersonalPoolError> {
    let config = Config::load(source, "MASTER", None)?;
    let is_listed = config.list("DAEMON_LIST")?.iter().any(|name| name.eq_ignore_ascii_case("SCHEDD"));
    Ok(config.optional("SCHEDD_ADDRESS_FILE")?.filter(|_| is_listed))
}

fn make_private(path: PathBuf) -> Result<(), PersonalPoolError> {
    let made = fs::create_dir_all(&path).and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o700)));
    made.map_err(|cause| PersonalPoolError::MakePrivate { path, cause })
}

fn write_file(path: PathBuf, text: &str) -> Result<(), PersonalPoolError> {
    fs::write(&path, text).map_err(|cause| PersonalPoolError::Write { path, cause })
}

fn write_secret(path: &Path, secret: &str) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    writeln!(File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?, "{secret}")
}
