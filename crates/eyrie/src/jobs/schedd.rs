//! The schedd that a command speaks to, and the two ways to ask it for jobs.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::DialError;
use eyrie_job::attr;
use eyrie_wire::{Address, Command, Stream};
use tokio::time::timeout;

use super::record::{ATTRIBUTES, Record};
use eyrie_client::schedds;
use eyrie_client::tool::{PoolClient, PoolOption};

/// In one answer.
const MOST_JOBS: usize = 2_000_000;
/// For one answer. A search of a long history may be silent for most of it.
pub(super) const PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(mut_arg("pool", |pool| pool.requires("name")))]
pub(super) struct Choice {
    /// Use this schedd of the pool, instead of this host's
    #[arg(long, alias = "schedd", value_name = "SCHEDD")]
    name: Option<String>,

    #[command(flatten)]
    pub(super) pool: PoolOption,
}

pub(super) struct Schedd<'a> {
    pub(super) tool: &'a PoolClient,
    pub(super) name: String,
    pub(super) address: Address,
}

impl Choice {
    /// Whether the paths in its jobs' ads are this host's.
    pub(super) fn is_local(&self, tool: &PoolClient) -> bool {
        self.name.is_none() && !tool.config.is_set("SCHEDD_HOST")
    }

    pub(super) fn find<'a>(&self, tool: &'a PoolClient) -> anyhow::Result<Schedd<'a>> {
        let (name, address) = match self.name.clone().or(tool.config.optional("SCHEDD_HOST")?) {
            Some(wanted) => {
                let known =
                    schedds::advertised(tool).with_context(|| format!("cannot look for the schedd {wanted}"))?;
                match &schedds::named(known, &wanted)?[..] {
                    [one] => (one.name.clone(), one.address.clone()),
                    many => bail!(
                        "{wanted} could be {}; give the whole name",
                        schedds::listed(many.iter().map(|it| &*it.name))
                    ),
                }
            }
            None => {
                let Some(address) = schedds::local_address(tool)? else {
                    let file = tool.config.get("SCHEDD_ADDRESS_FILE")?.unwrap_or_default();
                    bail!(
                        "no schedd runs on this host (there is no address in {file}); start one, or choose one with --name"
                    );
                };
                (schedds::local_name(tool)?.unwrap_or_else(|| "this host".into()), address)
            }
        };
        let address =
            Address::parse(&address).map_err(|why| anyhow!("the address of the schedd on {name} is {why}"))?;
        Ok(Schedd { tool, name, address })
    }
}

impl Schedd<'_> {
    /// If `only_own`, the schedd keeps to the jobs of whoever it authenticates.
    pub(super) async fn queue(
        &self,
        wanted: &Expr,
        only_own: bool,
        mut visit: impl FnMut(Record),
    ) -> anyhow::Result<()> {
        self.ads(wanted, &ATTRIBUTES, only_own, |ad| Record::of(ad).into_iter().for_each(&mut visit)).await
    }

    /// As [`ScheddLocation::queue`], for other attributes.
    pub(super) async fn ads(
        &self,
        wanted: &Expr,
        attributes: &[&str],
        only_own: bool,
        visit: impl FnMut(&Ad),
    ) -> anyhow::Result<()> {
        let mut query = query(wanted, attributes);
        let client = &self.tool.client;
        let ask = async {
            let mut stream = None;
            if only_own {
                query.set("Me", user(self.tool)?).set("MyJobs", "(Owner == Me)");
                // Where readers cannot authenticate, the schedd takes their word for who they are.
                stream = match client.dial(&self.address, Command::QUERY_JOB_ADS_WITH_AUTH, None).await {
                    Err(DialError::Failed { .. }) => None,
                    dialled => Some(dialled?),
                };
            }
            let stream = match stream {
                Some(stream) => stream,
                None => client.dial(&self.address, Command::QUERY_JOB_ADS, None).await?,
            };
            exchange(stream, &query.build(), visit).await
        };
        ask.await.with_context(|| format!("cannot read the queue of {}", self.name))
    }

    /// The latest first. Without `most`, the schedd reads its whole history.
    pub(super) async fn history(
        &self,
        wanted: &Expr,
        most: Option<u32>,
        mut visit: impl FnMut(Record),
    ) -> anyhow::Result<()> {
        let visit = |ad: &Ad| Record::of(ad).into_iter().for_each(&mut visit);
        let query = query(wanted, &ATTRIBUTES)
            .set("NumJobMatches", most.map_or(-1, i64::from))
            .set("StreamResults", true)
            .build();
        let ask = async {
            exchange(self.tool.client.dial(&self.address, Command::QUERY_SCHEDD_HISTORY, None).await?, &query, visit)
                .await
        };
        ask.await.with_context(|| format!("cannot read the history of {}", self.name))
    }
}

pub(super) fn user(tool: &PoolClient) -> anyhow::Result<String> {
    tool.config.get("USERNAME")?.context("this user id has no name; choose jobs with --user or --all")
}

fn query(wanted: &Expr, attributes: &[&str]) -> AdBuilder {
    let mut query = Ad::builder();
    query.set_expr(attr::REQUIREMENTS, wanted).set("Projection", attributes.join(","));
    query
}

/// Each job comes in a message of its own, and the list ends with an ad whose `Owner` is 0.
async fn exchange(mut stream: Stream, query: &Ad, mut visit: impl FnMut(&Ad)) -> anyhow::Result<()> {
    stream.set_timeout(PATIENCE);
    let read = async {
        stream.send(stream.message().ad(query)).await?;
        for _ in 0..MOST_JOBS {
            let ad = stream.receive().await?.ad()?;
            if ad.int(attr::OWNER) == Some(0) {
                let failure = ad.string("ErrorString").unwrap_or("it reports an error".into());
                ensure!(ad.int("ErrorCode").unwrap_or(0) == 0, "{failure}");
                return Ok(());
            }
            visit(&ad);
        }
        bail!("it lists more than {MOST_JOBS} jobs; ask for fewer")
    };
    timeout(PATIENCE, read).await.map_err(|_| anyhow!("it did not finish in {} s", PATIENCE.as_secs()))?
}
