//! What the commands that ask a pool start from: the tools' config, the pool's collectors, and a client.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{Config, ConfigSource, LoadError};
use eyrie_daemon::{Daemon, DaemonClient, DialError, NetworkSettings, collectors};
use eyrie_wire::{Address, Command};
use tokio::runtime::{Handle, Runtime};

#[derive(clap::Args)]
pub struct PoolOption {
    /// Ask this collector instead of COLLECTOR_HOST
    #[arg(long, value_name = "HOST[:PORT]", value_parser = |text: &str| Address::parse_or_port(text, 9618))]
    pool: Option<Address>,
}

pub struct PoolClient {
    pub config: Config,
    pub collectors: Vec<Address>,
    pub client: Arc<DaemonClient>,
    pub runtime: Handle,
    _own_runtime: Option<Runtime>,
}

/// From `CONDOR_CONFIG`, as HTCondor's own tools see it. Where there is none, that of `eyrie up`.
pub fn config() -> Result<Config, LoadError> {
    config_of("TOOL")
}

pub fn config_of(subsystem: &str) -> Result<Config, LoadError> {
    Config::load(&ConfigSource::from_process(), subsystem, None).or_else(|why| {
        let own = crate::up::usual_config().filter(|_| why.is_absence()).ok_or(why)?;
        Config::load(&ConfigSource::file(own), subsystem, None)
    })
}

impl PoolClient {
    pub fn new(pool: &PoolOption) -> anyhow::Result<Self> {
        let config = config()?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self {
            client: DaemonClient::new(
                eyrie_security::SecuritySettings::read(&config)?,
                NetworkSettings::read(&config)?,
            )
            .into(),
            collectors: pool.pool.clone().map_or_else(|| collectors(&config, "COLLECTOR_HOST"), |one| Ok(vec![one]))?,
            runtime: runtime.handle().clone(),
            _own_runtime: Some(runtime),
            config,
        })
    }

    /// It asks the collector `daemon`, as that daemon. Use it only off the runtime's own threads.
    pub fn within(daemon: &Daemon, config: Config, runtime: Handle) -> Self {
        let client = daemon.client().clone();
        let collectors = vec![daemon.direct_address()];
        Self { config, collectors, client, runtime, _own_runtime: None }
    }

    /// Some attributes of every ad of the `types`, which are separated by commas.
    pub fn list(&self, types: &str, attributes: &[&str]) -> Result<Vec<Ad>, DialError> {
        self.query(&mut Ad::builder(), types, attributes)
    }

    /// As [`PoolClient::list`], with what else `query` demands.
    pub fn query(&self, query: &mut AdBuilder, types: &str, attributes: &[&str]) -> Result<Vec<Ad>, DialError> {
        query.set("MyType", "Query").set("TargetType", types).set("Projection", attributes.join(" "));
        let ads =
            self.runtime.block_on(self.client.query(&self.collectors, Command::QUERY_MULTIPLE_ADS, &query.build()))?;
        Ok(ads.into_iter().map(|(ad, _)| ad).collect())
    }
}
