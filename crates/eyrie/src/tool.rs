//! What the commands that talk to a pool share: the options that choose a pool and a schedd, and a runtime.

use eyrie_client::{PoolClient, ScheddClient, load_tool_config};
use eyrie_wire::Address;

const COLLECTOR_PORT: u16 = 9618;

#[derive(clap::Args)]
pub(crate) struct PoolOption {
    /// Ask this collector instead of COLLECTOR_HOST
    #[arg(long, value_name = "HOST[:PORT]", value_parser = |text: &str| Address::parse_or_port(text, COLLECTOR_PORT))]
    pool: Option<Address>,
}

#[derive(clap::Args)]
#[command(mut_arg("pool", |pool| pool.requires("name")))]
pub(crate) struct ScheddOptions {
    /// Use this schedd of the pool, instead of this host's
    #[arg(long, alias = "schedd", value_name = "SCHEDD")]
    pub(crate) name: Option<String>,

    #[command(flatten)]
    pool: PoolOption,
}

/// Runs a command that talks to a pool. The command itself stays on this thread, where it may block.
pub(crate) fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?.block_on(command)
}

impl PoolOption {
    pub(crate) fn client(&self) -> anyhow::Result<PoolClient> {
        Ok(PoolClient::new(load_tool_config("TOOL")?, self.pool.clone())?)
    }
}

impl ScheddOptions {
    pub(crate) fn pool_client(&self) -> anyhow::Result<PoolClient> {
        self.pool.client()
    }

    pub(crate) async fn find(&self, pool: &PoolClient) -> anyhow::Result<ScheddClient> {
        Ok(pool.find_schedd(self.name.as_deref()).await?)
    }
}
