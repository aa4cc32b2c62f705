//! The text of a glidein's config.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_classad::Value;
use eyrie_exec::quote_path;

use crate::addresses::AddressList;
use crate::isolation::{self, NoIsolation};
use crate::size::GlideinSize;
use crate::token::TOKEN_DIRECTORY;

/// What the user has asked of a glidein. A size or a lifetime that is `None` is taken from the batch job around it.
pub struct GlideinSpec {
    /// The collectors to pick one from.
    pub pool: AddressList,
    /// The connection brokers to pick two from. Without any, the collector is the broker.
    pub brokers: Option<AddressList>,
    /// The value of `GLIDEIN_Site`.
    pub site: Option<String>,
    pub lifetime: Option<Duration>,
    /// It leaves after this long without work, unless this is zero.
    pub idle_exit: Duration,
    pub cpus: Option<u32>,
    /// In MiB.
    pub memory: Option<u32>,
    /// Its `LOCAL_DIR`, which has an `execute` subfolder.
    pub folder: PathBuf,
    /// The file that the token came from, which is hidden from jobs.
    pub token_file: Option<PathBuf>,
    /// What jobs may read besides the system's own files.
    pub shared: Vec<PathBuf>,
    pub isolates_jobs: bool,
    /// Lines of the form `KNOB=VALUE`, which override the rest.
    pub extra_knobs: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum GlideinConfigError {
    #[error("a config cannot name {0:?}; use a path without $ or line breaks")]
    UnfitPath(PathBuf),
    #[error("cannot share {}: {cause}", .path.display())]
    Share { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Isolation(#[from] NoIsolation),
}

/// The config of a glidein's startd, for each of its attempts to join the pool.
pub struct GlideinConfig {
    collectors: AddressRotation,
    brokers: Option<AddressRotation>,
    fixed_knobs: String,
}

type AddressRotation = Box<dyn Iterator<Item = String> + Send>;

impl GlideinConfig {
    pub fn new(spec: GlideinSpec) -> Result<Self, GlideinConfigError> {
        Ok(Self {
            fixed_knobs: fixed_knobs(&spec)?,
            collectors: Box::new(spec.pool.rotation()),
            brokers: spec.brokers.map(|brokers| Box::new(brokers.rotation()) as AddressRotation),
        })
    }

    /// Each call names the next collector and the next two brokers.
    pub fn next_text(&mut self) -> String {
        let collector = self.collectors.next().unwrap_or_default();
        let brokers = match &mut self.brokers {
            Some(brokers) => Vec::from_iter(brokers.take(2)).join(" "),
            None => collector.clone(),
        };
        format!("COLLECTOR_HOST = {collector}\nCCB_ADDRESS = {brokers}\n{}", self.fixed_knobs)
    }
}

fn fixed_knobs(spec: &GlideinSpec) -> Result<String, GlideinConfigError> {
    let mut text = format!(
        "\
LOCAL_DIR = {folder}
LOG = $(LOCAL_DIR)
SPOOL = $(LOCAL_DIR)
EXECUTE = $(LOCAL_DIR)/execute
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
CONDOR_IDS = 0.0
STARTD_LOG = 2>
STARTD_ADDRESS_FILE =
STARTD_NAME = glidein_{name:08x}
USE_SHARED_PORT = false
FILESYSTEM_DOMAIN = $(STARTD_NAME).invalid
STARTER_ALLOW_RUNAS_OWNER = false
MachineMaxVacateTime = 20
STARTD_NOCLAIM_SHUTDOWN = {idle}
SEC_TOKEN_DIRECTORY = {TOKEN_DIRECTORY}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
SEC_READ_AUTHENTICATION = OPTIONAL
SEC_USE_FAMILY_SESSION = false
ALLOW_READ = *
EYRIE_SNAPSHOT_INTERVAL = 0
EYRIE_HIDE_FROM_JOBS = {hidden}
EYRIE_JOBS_MAY_READ = {shared}
{isolation}",
        folder = config_path(&spec.folder)?,
        name = fastrand::u32(..),
        idle = spec.idle_exit.as_secs_f64().ceil(),
        hidden = spec.token_file.as_deref().map(config_path).transpose()?.map(quote_path).unwrap_or_default(),
        shared = shared_paths(&spec.shared)?,
        isolation = if spec.isolates_jobs { isolation::knobs()? } else { String::new() },
    );
    let given = GlideinSize::of_this_process();
    let has_alternatives = spec.pool.has_several() || spec.brokers.as_ref().is_some_and(AddressList::has_several);
    let numbers = [
        ("NUM_CPUS", spec.cpus.map(u64::from).or(given.cpus)),
        ("MEMORY", spec.memory.map(u64::from).or(given.memory)),
        ("DISK", given.disk),
        ("EYRIE_STARTD_LIFETIME", spec.lifetime.map(|time| time.as_secs().max(1)).or(given.seconds)),
        ("EYRIE_STARTD_REJOIN_AFTER", has_alternatives.then(|| fastrand::u64(15..30))),
    ];
    for (knob, value) in numbers {
        if let Some(value) = value {
            text += &format!("{knob} = {value}\n");
        }
    }
    if let Some(site) = &spec.site {
        text += &format!("GLIDEIN_Site = {}\nSTARTD_ATTRS = GLIDEIN_Site\n", Value::from(site.as_str()));
    }
    if spec.pool.is_loopback() {
        text += "NETWORK_INTERFACE = 127.0.0.1\nBIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\n";
    }
    Ok(text + &spec.extra_knobs.join("\n"))
}

fn shared_paths(paths: &[PathBuf]) -> Result<String, GlideinConfigError> {
    let mut quoted = Vec::new();
    for path in paths {
        let absolute = path.metadata().and_then(|_| std::path::absolute(path));
        let absolute = absolute.map_err(|cause| GlideinConfigError::Share { path: path.clone(), cause })?;
        quoted.push(quote_path(config_path(&absolute)?));
    }
    Ok(quoted.join(", "))
}

/// The path as text that a config's reader leaves as it is.
fn config_path(path: &Path) -> Result<&str, GlideinConfigError> {
    let text = path.to_str().filter(|text| !text.contains(['$', '\n', '\r']));
    text.ok_or_else(|| GlideinConfigError::UnfitPath(path.into()))
}
