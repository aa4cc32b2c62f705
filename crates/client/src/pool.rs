//! A pool as a tool sees it: a config, the collectors to query, and the credentials to connect with.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{Daemon, DaemonClient, DialError, NetworkSettings, collectors};
use eyrie_security::SecuritySettings;
use eyrie_wire::{Address, Command};

/// Queries a pool's collectors, and finds its other daemons through them.
pub struct PoolClient {
    pub config: Config,
    /// They are asked in this order, until one answers.
    pub collectors: Vec<Address>,
    pub(crate) client: Arc<DaemonClient>,
}

/// Why the user who runs the tool cannot be named.
#[derive(Debug, thiserror::Error)]
pub enum UnnamedUser {
    #[error(transparent)]
    Config(#[from] BadKnob),
    #[error("this user id has no name; choose jobs with --user or --all")]
    NoAccount,
}

impl PoolClient {
    /// If a `collector` is given, it is asked in place of those of `COLLECTOR_HOST`.
    pub fn new(config: Config, collector: Option<Address>) -> Result<Self, BadKnob> {
        let client = Arc::new(DaemonClient::new(SecuritySettings::read(&config)?, NetworkSettings::read(&config)?));
        let collectors = match collector {
            Some(collector) => vec![collector],
            None => collectors(&config, "COLLECTOR_HOST")?,
        };
        Ok(Self { config, collectors, client })
    }

    /// A client that runs inside a collector. It queries that collector, and connects with its credentials.
    pub fn of_daemon(collector: &Daemon, config: Config) -> Self {
        Self { config, collectors: vec![collector.direct_address()], client: collector.client().clone() }
    }

    /// Gives some attributes of every ad of the `ad_types`, which have commas between them.
    pub async fn list(&self, ad_types: &str, projection: &[&str]) -> Result<Vec<Ad>, DialError> {
        self.query(&mut Ad::builder(), ad_types, projection).await
    }

    /// As [`PoolClient::list`], with whatever else the `query` ad asks for, such as `Requirements`.
    pub async fn query(
        &self,
        query: &mut AdBuilder,
        ad_types: &str,
        projection: &[&str],
    ) -> Result<Vec<Ad>, DialError> {
        query.set("MyType", "Query").set("TargetType", ad_types).set("Projection", projection.join(" "));
        let ads = self.client.query(&self.collectors, Command::QUERY_MULTIPLE_ADS, &query.build()).await?;
        Ok(ads.into_iter().map(|(ad, _)| ad).collect())
    }

    /// The name that is the `Owner` of this user's jobs.
    pub fn user_name(&self) -> Result<String, UnnamedUser> {
        self.config.get("USERNAME")?.ok_or(UnnamedUser::NoAccount)
    }
}
