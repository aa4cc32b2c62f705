//! `eyrie annex start`: printing an annex's plan, and launching it.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use eyrie_annex::{AnnexRequest, InstanceType, MetadataService, parse_name, parse_price};
use serde_json::json;

use super::options::AnnexOptions;
use crate::duration::parse_duration;
use crate::output::{print_json, print_message};

#[derive(clap::Args)]
pub(super) struct AnnexStartArgs {
    /// Its name, which its slots show as GLIDEIN_Site
    #[arg(value_name = "ANNEX", value_parser = parse_name)]
    annex: String,
    /// How many instances
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// The types to try, cheapest first. On demand, each needs its price, as in m5.large=0.096
    #[arg(long = "type", value_name = "TYPE[=PRICE]", required = true, value_delimiter = ',', value_parser = InstanceType::parse)]
    types: Vec<InstanceType>,
    /// The most to pay for one instance itself, in dollars an hour
    #[arg(long, value_name = "PRICE", value_parser = parse_price)]
    max_price: f64,
    /// Rent on demand, and not on the spot market
    #[arg(long)]
    on_demand: bool,
    /// Let burstable types, such as t3, buy CPU credits. Otherwise steady work slows them to their baseline
    #[arg(long)]
    unlimited_credits: bool,
    /// Every instance is gone this long from now, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lease: Duration,
    /// Slots of one core on each instance [default: one partitionable slot]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    slots: Option<u32>,
    /// An instance shuts down after this long without work
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "15m")]
    idle_exit: Duration,
    /// Print the plan and its highest cost, and start nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: AnnexOptions,

    /// Such as https://ec2.us-east-1.amazonaws.com
    #[arg(long, value_name = "URL", help_heading = "EC2")]
    endpoint: String,
    /// A file with the access key's id
    #[arg(long, value_name = "FILE", help_heading = "EC2")]
    access_key_file: PathBuf,
    /// A file with the secret access key
    #[arg(long, value_name = "FILE", help_heading = "EC2")]
    secret_key_file: PathBuf,
    /// An image that runs its user data as a script
    #[arg(long, value_name = "AMI", help_heading = "EC2")]
    image: String,
    /// The subnets to launch in, best one for each zone [default: those of the default VPC]
    #[arg(long, value_name = "SUBNET", value_delimiter = ',', value_parser = parse_name, help_heading = "EC2")]
    subnet: Vec<String>,
    /// Where an instance finds its metadata service [default: AWS's address, if the endpoint is AWS's]
    #[arg(long, value_name = "URL", value_parser = MetadataService::parse, help_heading = "EC2")]
    metadata_url: Option<MetadataService>,
    /// Let jobs ask the metadata service, for the instance's role. They can then read the annex's token too
    #[arg(long, help_heading = "EC2")]
    share_metadata: bool,
    /// Another submit command, such as ec2_security_ids=sg-1
    #[arg(long, value_name = "NAME=VALUE", help_heading = "EC2")]
    set: Vec<String>,

    /// The collectors as the instances reach them, in the form of `glidein --pool` [default: COLLECTOR_HOST]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Joining the pool")]
    collector: Option<String>,
    /// An instance that has no slot in the pool after this long has failed; 0 for never
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m", help_heading = "Joining the pool")]
    join_timeout: Duration,
    /// Whom the token names
    #[arg(long, value_name = "USER", default_value = "worker", help_heading = "Joining the pool")]
    identity: String,
    /// Use this token, instead of signing one
    #[arg(long, value_name = "FILE", conflicts_with = "identity", help_heading = "Joining the pool")]
    token: Option<PathBuf>,
    /// Where to get the eyrie program, if the image lacks it
    #[arg(long, value_name = "URL", requires = "sha256", help_heading = "Joining the pool")]
    download: Option<String>,
    /// That program's digest
    #[arg(long, value_name = "HEX", requires = "download", help_heading = "Joining the pool")]
    sha256: Option<String>,
}

pub(super) async fn run(args: &AnnexStartArgs) -> anyhow::Result<()> {
    let request = args.to_request();
    let mut warn = |warning: &str| print_message("warning", warning);
    let planned = request.plan(&mut warn)?;
    let mut cluster = None;
    if !args.dry_run {
        planned.check_metadata_service()?;
        let pool = args.options.schedd.pool_client()?;
        let schedd = args.options.schedd.find(&pool).await?;
        cluster = Some(planned.launch(&pool, &schedd, &mut warn).await?);
    }
    if args.options.json {
        return Ok(print_json(&json!({ "annex": args.annex, "cluster": cluster, "plan": planned.plan }))?);
    }
    write!(io::stdout(), "{}", planned.plan)?;
    if let Some(cluster) = cluster {
        writeln!(io::stdout(), "The annex is cluster {cluster}. `eyrie annex stop {}` ends it.", args.annex)?;
    }
    Ok(())
}

impl AnnexStartArgs {
    fn to_request(&self) -> AnnexRequest {
        AnnexRequest {
            name: self.annex.clone(),
            count: self.count,
            types: self.types.clone(),
            max_price: self.max_price,
            is_spot: !self.on_demand,
            has_unlimited_credits: self.unlimited_credits,
            lease: self.lease,
            slots: self.slots,
            idle_exit: self.idle_exit,
            endpoint: self.endpoint.clone(),
            access_key_file: self.access_key_file.clone(),
            secret_key_file: self.secret_key_file.clone(),
            image: self.image.clone(),
            subnets: self.subnet.clone(),
            metadata: self.metadata_url.clone(),
            shares_metadata: self.share_metadata,
            submit_commands: self.set.clone(),
            collector: self.collector.clone(),
            join_timeout: self.join_timeout,
            identity: self.identity.clone(),
            token_file: self.token.clone(),
            download: self.download.clone().zip(self.sha256.clone()),
        }
    }
}
