//! What every scenario starts from: a temporary folder, a key, a config for each part, and the kinds of glidein.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use eyrie_config::{Config, ConfigSource};
use eyrie_security::{Security, TokenSpec};
use eyrie_swarm::{GlideinCatalog, GlideinLayout, Swarm, SwarmPlan};
use eyrie_wire::Address;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::options::BenchOptions;

pub(super) struct Testbed<'a> {
    pub(super) options: &'a BenchOptions,
    pub(super) folder: TempDir,
    pub(super) catalog: Arc<GlideinCatalog>,
    /// The most descriptors that a process may have.
    pub(super) descriptors: usize,
    /// Where the swarm runs.
    pub(super) runtime: Handle,
    /// Shown only on a terminal.
    pub(super) progress: ProgressBar,
}

impl<'a> Testbed<'a> {
    pub(super) fn new(options: &'a BenchOptions, runtime: Handle, descriptors: usize) -> anyhow::Result<Self> {
        let catalog = catalog(options)?;
        let folder =
            tempfile::Builder::new().prefix("eyrie-bench-").permissions(PermissionsExt::from_mode(0o700)).tempdir();
        let folder = folder.context("cannot make a temporary folder; set TMPDIR to one that you may write")?;
        let fits_a_config = folder.path().to_str().is_some_and(|text| !text.contains(['$', '\n', '\r']));
        ensure!(fits_a_config, "a config file cannot name {:?}; set TMPDIR to a plainer path", folder.path());
        let style = ProgressStyle::with_template("{elapsed:>4} [{bar:30}] {wide_msg}")?.progress_chars("=> ");
        let progress = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
        progress.enable_steady_tick(Duration::from_millis(500));
        let testbed = Self { options, folder, catalog, descriptors, runtime, progress };

        let folder = testbed.folder.path();
        eyrie_security::create_key(&folder.join("keys/POOL"))?;
        let grant = TokenSpec { user: "glidein@bench.invalid", key: "POOL", scopes: &[], seconds: None };
        let token = Security::new(testbed.security("COLLECTOR")?, eyrie_host::now).mint(&grant)?;
        fs::create_dir(folder.join("tokens"))?;
        writeln!(
            File::options().write(true).create_new(true).mode(0o600).open(folder.join("tokens/glidein"))?,
            "{token}"
        )?;
        Ok(testbed)
    }

    pub(super) fn config(&self, subsystem: &str) -> anyhow::Result<Config> {
        config(self.folder.path(), self.options, subsystem)
    }

    pub(super) fn security(&self, subsystem: &str) -> anyhow::Result<eyrie_security::SecuritySettings> {
        Ok(eyrie_security::SecuritySettings::read(&self.config(subsystem)?)?)
    }

    /// How many connections a process can hold, beside a server's reserve.
    pub(super) fn most_connections(&self) -> usize {
        self.descriptors - (self.descriptors / 2).min(1000)
    }

    /// Spreads the slots over `glideins`, or else over as many as a real pool has, if their connections fit.
    pub(super) fn layout(&self, slots: usize, glideins: Option<usize>) -> anyhow::Result<GlideinLayout> {
        let most = self.most_connections() / 2;
        let glideins = glideins.unwrap_or(slots.div_ceil(GlideinLayout::SLOTS_PER_GLIDEIN).min(most)).min(slots);
        ensure!(
            glideins <= most,
            "{glideins} glideins need more than {} descriptors; ask for at most {most}, or raise `ulimit -Hn`",
            self.descriptors
        );
        Ok(GlideinLayout::new(slots, glideins, self.options.seed))
    }

    pub(super) fn plan(&self, layout: GlideinLayout, collectors: &[Address]) -> SwarmPlan {
        SwarmPlan::quiet(self.catalog.clone(), layout, collectors.into())
    }

    pub(super) fn swarm(&self, plan: SwarmPlan) -> anyhow::Result<Swarm> {
        let _in_runtime = self.runtime.enter();
        Ok(Swarm::start(plan, self.security("STARTD")?)?)
    }

    pub(super) fn show_step(&self, what: impl Into<String>) {
        self.progress.set_message(what.into());
    }
}

pub(super) fn catalog(options: &BenchOptions) -> anyhow::Result<Arc<GlideinCatalog>> {
    let Some(path) = &options.ads else { return Ok(GlideinCatalog::generated(options.seed).into()) };
    let read = File::open(path)
        .map_err(Into::into)
        .and_then(|file| GlideinCatalog::from_dump(BufReader::new(file), options.seed));
    Ok(read.with_context(|| format!("cannot use {} for --ads", path.display()))?.into())
}

pub(super) fn config(folder: &Path, options: &BenchOptions, subsystem: &str) -> anyhow::Result<Config> {
    Ok(Config::load(&ConfigSource::text(&pool_config(folder, options)), subsystem, None)?)
}

/// What servers and clients have in common. Nothing in it leads off this host, not even to DNS.
pub(super) fn pool_config(folder: &Path, options: &BenchOptions) -> String {
    format!(
        "\
NETWORK_INTERFACE = 127.0.0.1
NETWORK_HOSTNAME = localhost
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
NO_DNS = true
DEFAULT_DOMAIN_NAME = bench.invalid
CONDOR_HOST = 127.0.0.1
UID_DOMAIN = bench.invalid
TRUST_DOMAIN = bench.invalid
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_ENCRYPTION = REQUIRED
SEC_DEFAULT_INTEGRITY = REQUIRED
SEC_DEFAULT_CRYPTO_METHODS = AES
SEC_DEFAULT_AUTHENTICATION_METHODS = PASSWORD, IDTOKENS
SEC_CLIENT_AUTHENTICATION_METHODS = PASSWORD
STARTD.SEC_CLIENT_AUTHENTICATION_METHODS = {method}
SEC_PASSWORD_DIRECTORY = {folder}/keys
SEC_PASSWORD_FILE = {folder}/keys/POOL
SEC_TOKEN_POOL_SIGNING_KEY_FILE = {folder}/keys/POOL
SEC_TOKEN_DIRECTORY = {folder}/tokens
SEC_TOKEN_SYSTEM_DIRECTORY = {folder}/tokens
ALLOW_DAEMON = condor@password, *@bench.invalid
ALLOW_READ = $(ALLOW_DAEMON)
ALLOW_WRITE = $(ALLOW_DAEMON)
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
",
        folder = folder.display(),
        method = options.method.to_uppercase(),
    )
}
