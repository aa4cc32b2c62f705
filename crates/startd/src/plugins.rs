//! The programs that move files from and to URLs, and which of them knows which scheme.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, path_from_text, split_line};
use eyrie_job::attr;
use eyrie_urls::http::CA_VARIABLES;
use tokio::io::AsyncReadExt;

use crate::Startd;
use crate::process::{LaunchSpec, own_environment};

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_DESCRIPTION: u64 = 64 << 10;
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

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Plugin {
    pub(crate) program: PathBuf,
    source: PluginSource,
    /// Whether it takes a file of transfers, rather than one on its command line.
    pub(crate) takes_many: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PluginSource {
    /// The `eyrie` program is a plugin itself.
    BuiltIn,
    /// `FILETRANSFER_PLUGINS`
    Site,
    /// `transfer_plugins`
    Job,
}

type Variables = BTreeMap<String, String>;

impl Plugin {
    /// The word that comes before the plugin's own arguments.
    pub(crate) fn command(&self) -> Option<&'static str> {
        (self.source == PluginSource::BuiltIn).then_some("http-plugin")
    }

    pub(crate) fn name(&self) -> String {
        match self.source {
            PluginSource::BuiltIn => "Eyrie's HTTP plugin".into(),
            _ => self.program.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// From the job's environment and the worker's. A site's plugin gets all of the worker's, so the job may not steer it
    /// with such variables as `LD_PRELOAD`. Any other gets only the worker's settings for the network.
    pub(crate) fn environment(&self, job: Variables, worker: impl Iterator<Item = (String, String)>) -> Variables {
        let prefix = self.variable_prefix();
        let is_addressed = |name: &str| name.to_uppercase().starts_with(&prefix);
        let is_shown = |name: &str| match self.source {
            PluginSource::Site => !WORKER_CREDENTIALS.contains(&name),
            PluginSource::BuiltIn => is_network_setting(name) || is_addressed(name) || name.starts_with("CONDOR_CURL_"),
            PluginSource::Job => is_network_setting(name) || name == "PATH",
        };
        let mut all = Variables::from_iter(worker.filter(|(name, _)| is_shown(name)));
        for (name, value) in job {
            if self.source == PluginSource::Job || is_addressed(&name) || JOB_VARIABLES.contains(&&*name) {
                all.insert(name, value);
            } else if CA_VARIABLES.contains(&&*name) {
                all.entry(name).or_insert(value);
            }
        }
        all
    }

    /// As in HTCondor, a job can pass `PELICAN_*` to `pelican_plugin`. The built-in one stands in for `curl_plugin`.
    fn variable_prefix(&self) -> String {
        let name = if self.source == PluginSource::BuiltIn { "curl".into() } else { self.name() };
        let stem = name.split_once("_plugin").or(name.rsplit_once('.')).map_or(&*name, |(stem, _)| stem);
        format!("{}_", stem.to_uppercase())
    }
}

fn is_network_setting(name: &str) -> bool {
    let is_proxy = name.to_lowercase().ends_with("_proxy") && !WORKER_CREDENTIALS.contains(&name);
    is_proxy || CA_VARIABLES.contains(&name)
}

/// By scheme.
#[derive(Clone)]
pub(crate) struct Plugins(BTreeMap<String, Plugin>);

impl Default for Plugins {
    fn default() -> Self {
        let own = Plugin { program: "/proc/self/exe".into(), source: PluginSource::BuiltIn, takes_many: true };
        Self(["http", "https"].map(|scheme| (scheme.into(), own.clone())).into())
    }
}

impl Plugins {
    pub(crate) fn methods(&self) -> String {
        Vec::from_iter(self.0.keys().map(String::as_str)).join(",")
    }

    /// With those that the job has brought to its `folder`.
    pub(crate) fn and_those_of(&self, job: &Ad, folder: &Path) -> Self {
        let mut all = self.clone();
        let own = job.string(attr::TRANSFER_PLUGINS).unwrap_or_default();
        for (schemes, path) in own.split(';').filter_map(|entry| entry.split_once('=')) {
            let program = folder.join(path_from_text(path.trim()).file_name().unwrap_or_default());
            all.add(schemes, Plugin { program, source: PluginSource::Job, takes_many: true });
        }
        all
    }

    /// The error is the scheme. What comes before a `+` in it names a credential.
    pub(crate) fn find(&self, url: &str) -> Result<&Plugin, String> {
        let scheme =
            url.split("://").next().and_then(|scheme| scheme.rsplit('+').next()).unwrap_or_default().to_lowercase();
        self.0.get(&scheme).ok_or(scheme)
    }

    fn add(&mut self, schemes: &str, plugin: Plugin) {
        let schemes = schemes.split(',').map(str::trim).filter(|scheme| !scheme.is_empty());
        self.0.extend(schemes.map(|scheme| (scheme.to_lowercase(), plugin.clone())));
    }
}

impl Startd {
    /// Asks each plugin that is installed what it can do.
    pub(crate) async fn find_plugins(self: Arc<Self>) {
        let mut plugins = Plugins::default();
        for program in self.settings().jobs.plugins.iter().filter(|program| program.exists()) {
            let ad = tokio::time::timeout(PATIENCE, self.ask_plugin(program)).await.ok().flatten().unwrap_or_default();
            let takes_many = ad.boolean("MultipleFileSupport") == Some(true);
            match ad.string("SupportedMethods") {
                Some(schemes) => {
                    plugins.add(&schemes, Plugin { program: program.clone(), source: PluginSource::Site, takes_many })
                }
                None => {
                    tracing::info!("{} is passed over, since `-classad` gave no SupportedMethods", program.display())
                }
            }
        }
        *self.plugins.write() = plugins.into();
        self.describe_host();
        self.with(|machine| machine.touch_all());
    }

    async fn ask_plugin(&self, program: &Path) -> Option<Ad> {
        let mut launch = LaunchSpec::new(program.into(), self.own_account.clone(), "/".into());
        launch.arguments.push("-classad".into());
        launch.environment.extend(own_environment());
        let (mut process, output) = self.launcher.launch_with_output(launch).await.ok()?;
        let mut text = String::new();
        let mut output = output.take(MAX_DESCRIPTION);
        let mut ad = Ad::builder();
        tokio::join!(output.read_to_string(&mut text), process.wait()).0.ok()?;
        text.lines().filter_map(split_line).for_each(|(name, value)| _ = ad.set_text(name, value));
        Some(ad.build())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_gets_the_sites_network_settings_and_never_its_credentials() {
        let variables = |names: &'static str, value: &'static str| names.split(' ').map(|it| (it.into(), value.into()));
        let worker = "X509_CERT_DIR X509_USER_PROXY BEARER_TOKEN http_proxy OTHER";
        let job = "X509_CERT_DIR SSL_CERT_FILE http_proxy LD_PRELOAD PELICAN_DEBUG";
        for (source, expected) in [
            (PluginSource::BuiltIn, "SSL_CERT_FILE=job X509_CERT_DIR=site http_proxy=site"),
            (PluginSource::Site, "OTHER=site PELICAN_DEBUG=job SSL_CERT_FILE=job X509_CERT_DIR=site http_proxy=site"),
            (PluginSource::Job, "LD_PRELOAD=job PELICAN_DEBUG=job SSL_CERT_FILE=job X509_CERT_DIR=job http_proxy=job"),
        ] {
            let plugin = Plugin { program: "/lib/pelican_plugin".into(), source, takes_many: true };
            let all = plugin.environment(variables(job, "job").collect(), variables(worker, "site"));
            assert_eq!(Vec::from_iter(all.iter().map(|(name, value)| format!("{name}={value}"))).join(" "), expected);
        }
    }
}
