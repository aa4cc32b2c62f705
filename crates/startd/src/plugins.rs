//! The programs that move files from and to URLs, and which of them knows which scheme.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, split_line};
use tokio::io::AsyncReadExt;

use crate::Startd;
use crate::process::{Launch, own_environment};

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_DESCRIPTION: u64 = 64 << 10;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Plugin {
    pub(crate) program: PathBuf,
    /// It comes before the plugin's own arguments.
    pub(crate) command: Option<&'static str>,
    /// Whether it takes a file of transfers, rather than one on its command line.
    pub(crate) takes_many: bool,
}

/// By scheme.
#[derive(Clone)]
pub(crate) struct Plugins(BTreeMap<String, Plugin>);

impl Default for Plugins {
    /// The `eyrie` program is one itself.
    fn default() -> Self {
        let own = Plugin { program: "/proc/self/exe".into(), command: Some("http-plugin"), takes_many: true };
        Self(["http", "https"].map(|scheme| (scheme.into(), own.clone())).into())
    }
}

impl Plugins {
    pub(crate) fn methods(&self) -> String {
        Vec::from_iter(self.0.keys().map(String::as_str)).join(",")
    }

    /// With those that the job has brought to its `folder`.
    pub(crate) fn and_those_of(&self, job: &Ad, folder: &Path) -> Self {
        let (mut all, own) = (self.clone(), job.string("TransferPlugins").unwrap_or_default());
        for (schemes, path) in own.split(';').filter_map(|entry| entry.split_once('=')) {
            let program = folder.join(Path::new(path.trim()).file_name().unwrap_or_default());
            all.add(schemes, Plugin { program, command: None, takes_many: true });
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
                Some(schemes) => plugins.add(&schemes, Plugin { program: program.clone(), command: None, takes_many }),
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
        let mut launch = Launch::new(program.into(), self.own_account.clone(), "/".into());
        launch.arguments.push("-classad".into());
        launch.environment.extend(own_environment());
        let (mut process, output) = self.launcher.launch_with_output(launch).await.ok()?;
        let (mut text, mut output, mut ad) = (String::new(), output.take(MAX_DESCRIPTION), Ad::builder());
        tokio::join!(output.read_to_string(&mut text), process.wait()).0.ok()?;
        text.lines().filter_map(split_line).for_each(|(name, value)| _ = ad.set_text(name, value));
        Some(ad.build())
    }
}
