//! File transfer plugins: the programs that move files from and to URLs, and which of them knows which scheme.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, path_from_text, split_line};
use eyrie_exec::{LaunchSpec, Launcher, OWN_PROGRAM, own_environment};
use eyrie_job::attr;
use eyrie_os_user::OsUser;
use eyrie_urls::http::CA_VARIABLES;
use parking_lot::RwLock;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

/// How long a plugin may take to answer `-classad`, and how many bytes it may print.
const PLUGIN_QUERY_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_PLUGIN_AD_BYTES: u64 = 64 << 10;
/// A job's transfer must never be made with the identity of whoever started the worker.
const WORKER_CREDENTIALS: [&str; 6] =
    ["X509_USER_PROXY", "X509_USER_CERT", "X509_USER_KEY", "BEARER_TOKEN", "BEARER_TOKEN_FILE", "_CONDOR_CREDS"];
/// These tell any plugin where the job's files and credentials are.
const JOB_VARIABLES: [&str; 11] = [
    "_CONDOR_JOB_AD",
    "_CONDOR_MACHINE_AD",
    "_CONDOR_SCRATCH_DIR",
    "_CONDOR_CREDS",
    "X509_USER_PROXY",
    "BEARER_TOKEN",
    "BEARER_TOKEN_FILE",
    "HOME",
    "TMPDIR",
    "TEMP",
    "TMP",
];

/// The worker's plugins, which are replaced when the config is read again.
pub(crate) type SharedPlugins = Arc<RwLock<TransferPlugins>>;

/// The plugin for each URL scheme.
#[derive(Clone)]
pub(crate) struct TransferPlugins(BTreeMap<String, TransferPlugin>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransferPlugin {
    pub(crate) program: PathBuf,
    source: PluginSource,
    /// `MultipleFileSupport`: whether it takes a file that lists transfers, rather than one transfer as its arguments.
    pub(crate) is_multi_file: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PluginSource {
    /// The `eyrie` program is a plugin itself.
    BuiltIn,
    /// The administrator has listed it in `FILETRANSFER_PLUGINS`.
    Site,
    /// The job has brought it, with `transfer_plugins`.
    Job,
}

#[derive(Debug, thiserror::Error)]
#[error("no plugin knows {0}:// URLs")]
pub(crate) struct UnknownScheme(String);

impl Default for TransferPlugins {
    fn default() -> Self {
        let own = TransferPlugin { program: OWN_PROGRAM.into(), source: PluginSource::BuiltIn, is_multi_file: true };
        Self(["http", "https"].map(|scheme| (scheme.into(), own.clone())).into())
    }
}

impl TransferPlugins {
    /// Asks each of `programs` that is installed what it can do. The built-in plugin keeps the schemes that none takes.
    pub(crate) async fn discover(programs: &[PathBuf], launcher: &Launcher, user: &Arc<OsUser>) -> Self {
        let mut plugins = Self::default();
        for program in programs.iter().filter(|program| program.exists()) {
            let answer = timeout(PLUGIN_QUERY_TIMEOUT, query_plugin(program, launcher, user)).await;
            let ad = answer.ok().flatten().unwrap_or_default();
            let Some(schemes) = ad.string("SupportedMethods") else {
                tracing::info!("{} is passed over, since `-classad` gave no SupportedMethods", program.display());
                continue;
            };
            let is_multi_file = ad.boolean("MultipleFileSupport") == Some(true);
            let plugin = TransferPlugin { program: program.clone(), source: PluginSource::Site, is_multi_file };
            plugins.add(&schemes, plugin);
        }
        plugins
    }

    /// The value of `HasFileTransferPluginMethods`.
    pub(crate) fn methods(&self) -> String {
        Vec::from_iter(self.0.keys().map(String::as_str)).join(",")
    }

    /// These plugins, and those that the job has brought to its scratch folder.
    pub(crate) fn with_those_of(&self, job: &Ad, scratch: &Path) -> Self {
        let mut all = self.clone();
        let listed = job.string(attr::TRANSFER_PLUGINS).unwrap_or_default();
        for (schemes, path) in listed.split(';').filter_map(|entry| entry.split_once('=')) {
            let program = scratch.join(path_from_text(path.trim()).file_name().unwrap_or_default());
            all.add(schemes, TransferPlugin { program, source: PluginSource::Job, is_multi_file: true });
        }
        all
    }

    pub(crate) fn for_url(&self, url: &str) -> Result<&TransferPlugin, UnknownScheme> {
        // What comes before a `+` in the scheme names a credential.
        let scheme = url.split("://").next().and_then(|scheme| scheme.rsplit('+').next());
        let scheme = scheme.unwrap_or_default().to_lowercase();
        self.0.get(&scheme).ok_or(UnknownScheme(scheme))
    }

    fn add(&mut self, schemes: &str, plugin: TransferPlugin) {
        let schemes = schemes.split(',').map(str::trim).filter(|scheme| !scheme.is_empty());
        self.0.extend(schemes.map(|scheme| (scheme.to_lowercase(), plugin.clone())));
    }
}

impl TransferPlugin {
    /// The plugin's name in messages.
    pub(crate) fn name(&self) -> String {
        match self.source {
            PluginSource::BuiltIn => "Eyrie's HTTP plugin".into(),
            _ => self.program.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// Makes a launch that has the job's environment run this plugin with these arguments.
    pub(crate) fn set_command(&self, spec: &mut LaunchSpec, arguments: Vec<String>) {
        spec.program.clone_from(&self.program);
        spec.arguments = arguments;
        spec.environment = self.environment(std::mem::take(&mut spec.environment), own_environment());
        if self.source == PluginSource::BuiltIn {
            // The path of the running program says nothing in `ps`.
            spec.argv0 = Some("eyrie".into());
            spec.arguments.insert(0, "http-plugin".into());
        }
    }

    /// Combines the job's variables with the worker's.
    ///
    /// A site's plugin gets nearly all of the worker's, so the job may not steer it with such variables as `LD_PRELOAD`.
    /// Any other plugin gets only the worker's settings for the network.
    fn environment(
        &self,
        job: BTreeMap<String, String>,
        worker: impl Iterator<Item = (String, String)>,
    ) -> BTreeMap<String, String> {
        let prefix = self.variable_prefix();
        let is_for_plugin = |name: &str| name.to_uppercase().starts_with(&prefix);
        let is_inherited = |name: &str| match self.source {
            PluginSource::Site => !WORKER_CREDENTIALS.contains(&name),
            PluginSource::BuiltIn => {
                is_network_setting(name) || is_for_plugin(name) || name.starts_with("CONDOR_CURL_")
            }
            PluginSource::Job => is_network_setting(name) || name == "PATH",
        };
        let mut all = BTreeMap::from_iter(worker.filter(|(name, _)| is_inherited(name)));
        for (name, value) in job {
            if self.source == PluginSource::Job || is_for_plugin(&name) || JOB_VARIABLES.contains(&&*name) {
                all.insert(name, value);
            } else if CA_VARIABLES.contains(&&*name) {
                all.entry(name).or_insert(value);
            }
        }
        all
    }

    /// As in HTCondor, a job can pass `PELICAN_*` to `pelican_plugin`. The built-in plugin stands in for `curl_plugin`.
    fn variable_prefix(&self) -> String {
        let name = if self.source == PluginSource::BuiltIn { "curl".into() } else { self.name() };
        let stem = name.split_once("_plugin").or(name.rsplit_once('.')).map_or(&*name, |(stem, _)| stem);
        format!("{}_", stem.to_uppercase())
    }
}

/// Runs `program -classad`, and reads the ad that it prints.
async fn query_plugin(program: &Path, launcher: &Launcher, user: &Arc<OsUser>) -> Option<Ad> {
    let mut spec = LaunchSpec::new(program.into(), user.clone(), "/".into());
    spec.arguments.push("-classad".into());
    spec.environment.extend(own_environment());
    let (mut process, output) = launcher.launch_with_output(spec).await.ok()?;
    let mut output = output.take(MAX_PLUGIN_AD_BYTES);
    let mut text = String::new();
    let (read, _exit) = tokio::join!(output.read_to_string(&mut text), process.wait());
    read.ok()?;
    let mut ad = Ad::builder();
    for (name, value) in text.lines().filter_map(split_line) {
        ad.set_text(name, value);
    }
    Some(ad.build())
}

fn is_network_setting(name: &str) -> bool {
    let is_proxy = name.to_lowercase().ends_with("_proxy") && !WORKER_CREDENTIALS.contains(&name);
    is_proxy || CA_VARIABLES.contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_gets_the_sites_network_settings_and_never_its_credentials() {
        let variables =
            |names: &'static str, value: &'static str| names.split(' ').map(|name| (name.into(), value.into()));
        let worker = "X509_CERT_DIR X509_USER_PROXY BEARER_TOKEN http_proxy OTHER";
        let job = "X509_CERT_DIR SSL_CERT_FILE http_proxy LD_PRELOAD PELICAN_DEBUG";
        for (source, expected) in [
            (PluginSource::BuiltIn, "SSL_CERT_FILE=job X509_CERT_DIR=site http_proxy=site"),
            (PluginSource::Site, "OTHER=site PELICAN_DEBUG=job SSL_CERT_FILE=job X509_CERT_DIR=site http_proxy=site"),
            (PluginSource::Job, "LD_PRELOAD=job PELICAN_DEBUG=job SSL_CERT_FILE=job X509_CERT_DIR=job http_proxy=job"),
        ] {
            let plugin = TransferPlugin { program: "/lib/pelican_plugin".into(), source, is_multi_file: true };
            let all = plugin.environment(variables(job, "job").collect(), variables(worker, "site"));
            assert_eq!(Vec::from_iter(all.iter().map(|(name, value)| format!("{name}={value}"))).join(" "), expected);
        }
    }
}
