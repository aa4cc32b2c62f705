//! `eyrie annex start`

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use eyrie_config::read_text;
use eyrie_ec2::{Ec2Client, Ec2Error};
use eyrie_host::now;
use eyrie_security::{AccessLevel, Security, TokenSpec};
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings};
use serde_json::json;

use super::boot::{Boot, MetadataService};
use super::plan::{Kind, Market, Plan, Terms, price};
use super::{Options, find, name, user_data_folder};
use crate::duration::parse_duration;
use crate::output::{print_json, print_message};
use eyrie_client::{PoolClient, load_tool_config};

const LONGEST_LEASE: Duration = Duration::from_secs(30 * 86_400);
/// EC2 refuses a lower spot bid.
const LOWEST_BID: f64 = 0.001;
/// An instance that EC2 took away is replaced, unless that keeps happening. One that shut itself down is not.
const ON_EXIT_REMOVE: &str = r#"substr(EC2StatusReasonCode, 0, 7) =!= "Server." || NumJobStarts >= 20"#;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Its name, which its slots show as GLIDEIN_Site
    #[arg(value_name = "ANNEX", value_parser = name)]
    annex: String,
    /// How many instances
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
    /// The types to try, cheapest first. On demand, each needs its price, as in m5.large=0.096
    #[arg(long = "type", value_name = "TYPE[=PRICE]", required = true, value_delimiter = ',', value_parser = Kind::parse)]
    types: Vec<Kind>,
    /// The most to pay for one instance itself, in dollars an hour
    #[arg(long, value_name = "PRICE", value_parser = price)]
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
    options: Options,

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
    #[arg(long, value_name = "SUBNET", value_delimiter = ',', value_parser = name, help_heading = "EC2")]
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

pub(super) async fn run(args: &Args) -> anyhow::Result<()> {
    ensure!(
        (Duration::from_secs(1)..=LONGEST_LEASE).contains(&args.lease),
        "--lease must be between a second and 30 days"
    );
    ensure!(args.on_demand || args.max_price > LOWEST_BID, "EC2 takes only a --max-price above {LOWEST_BID}");
    let terms = terms(args)?;
    let plan = Plan::new(&terms, &survey(args, &terms)?);
    ensure!(!plan.types.is_empty(), "{plan}No type can be had at that price; raise --max-price, or name others");
    let cluster = if args.dry_run { None } else { Some(launch(args, &terms, &plan).await?) };
    if args.options.json {
        return Ok(print_json(&json!({ "annex": args.annex, "cluster": cluster, "plan": plan }))?);
    }
    write!(io::stdout(), "{plan}")?;
    if let Some(cluster) = cluster {
        writeln!(io::stdout(), "The annex is cluster {cluster}. `eyrie annex stop {}` ends it.", args.annex)?;
    }
    Ok(())
}

fn terms(args: &Args) -> anyhow::Result<Terms> {
    ensure!(
        !args.set.iter().any(|word| word.to_lowercase().contains("creditspecification")),
        "the plan would not count credits that come by --set; give --unlimited-credits"
    );
    // The last `--set` of a command is the one that counts.
    let listed = |command: &str| {
        let mut pairs = args.set.iter().filter_map(|word| word.split_once('='));
        let value = pairs.rfind(|(name, _)| name.trim().eq_ignore_ascii_case(command)).map_or("", |(_, value)| value);
        Vec::from_iter(value.split([',', ' ']).filter(|item| !item.is_empty()).map(String::from))
    };
    Ok(Terms {
        kinds: args.types.clone(),
        max_price: args.max_price,
        is_spot: !args.on_demand,
        has_unlimited_credits: args.unlimited_credits,
        count: args.count,
        slots: args.slots,
        lease_s: args.lease.as_secs(),
        subnets: [args.subnet.clone(), listed("ec2_vpc_subnet")].concat(),
        zones: listed("ec2_availability_zone"),
    })
}

/// EC2's own API has only the spot prices. If each type has a stated price, EC2 is not asked at all.
fn survey(args: &Args, terms: &Terms) -> anyhow::Result<Market> {
    let unpriced = Vec::from_iter(args.types.iter().filter(|kind| kind.price.is_none()).map(|kind| kind.name.clone()));
    let Some(first) = unpriced.first() else { return Ok(Market::default()) };
    ensure!(!args.on_demand, "on demand, each type needs its price, as in --type {first}=0.096");
    let cloud = Ec2Client::new(&args.endpoint, &secret(&args.access_key_file)?, &secret(&args.secret_key_file)?);
    let prices = cloud
        .spot_prices(&unpriced, &jiff::Timestamp::from_second(now())?.to_string())
        .context("cannot get the spot prices")?;
    let subnets = match cloud.subnets(&terms.subnets) {
        Ok(subnets) => subnets,
        Err(Ec2Error::Refused(why)) => {
            print_message("warning", &format!("each type is ranked by its dearest zone, since {why}"));
            return Ok(Market { prices, subnets: None });
        }
        Err(why) => return Err(why).context("cannot list the subnets"),
    };
    if let Some(unknown) = terms.subnets.iter().find(|id| subnets.iter().all(|subnet| subnet.id != **id)) {
        bail!("this account has no subnet {unknown} at {}", args.endpoint);
    }
    ensure!(!subnets.is_empty(), "this account has no default VPC at {}; give --subnet", args.endpoint);
    Ok(Market { prices, subnets: Some(subnets) })
}

/// Gives the cluster.
async fn launch(args: &Args, terms: &Terms, plan: &Plan) -> anyhow::Result<u32> {
    let metadata = args.metadata_url.clone().or(MetadataService::of_endpoint(&args.endpoint));
    ensure!(
        metadata.is_some() || args.share_metadata,
        "the endpoint is not AWS's, so the instances' metadata service is unknown, and jobs could read the annex's \
         token from it; give --metadata-url to have it closed, or --share-metadata"
    );
    let tool = args.options.schedd.pool_client()?;
    let annex = &args.annex;
    let schedd = args.options.schedd.find(&tool).await?;
    let lease_end = now() + args.lease.as_secs() as i64;
    ensure!(
        find(&tool, &schedd, Some(annex)).await?.is_empty(),
        "you have an annex {annex} already; stop it, or choose another name"
    );
    // Another schedd may have an annex of this name.
    let file = user_data_folder()?.join(format!("{annex}-{:08x}.sh", fastrand::u32(..)));
    let boot = Boot {
        lease_end,
        download: args.download.as_deref().zip(args.sha256.as_deref()),
        arguments: &glidein_arguments(args, &tool)?,
        token: &token(args, &tool)?,
        metadata,
        shares_metadata: args.share_metadata,
    };
    if boot.metadata.is_none() {
        print_message("warning", "the endpoint is not AWS's, so without --metadata-url instances read no spot notice");
    }
    let script = boot.script();
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(file.with_file_name(""))?;
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&file)?.write_all(script.as_bytes())
    };
    write().with_context(|| format!("cannot write {}", file.display()))?;

    let description = describe(args, terms, plan, lease_end, &file)?;
    let settings = SubmitSettings::read(&load_tool_config("SUBMIT")?)?;
    let mut submission = Submission::new(&description, &settings)?;
    let receipt = schedd.submit(|cluster| submission.next_job(cluster)).await?;
    submission.warnings().iter().chain(&receipt.warning).for_each(|warning| print_message("warning", warning));
    Ok(receipt.cluster)
}

fn describe(
    args: &Args,
    terms: &Terms,
    plan: &Plan,
    lease_end: i64,
    user_data: &Path,
) -> anyhow::Result<SubmitDescription> {
    let annex = &args.annex;
    let text = format!(
        "\
universe = grid
executable = {annex}
batch_name = annex-{annex}
MY.EyrieAnnex = \"{annex}\"
MY.EyrieLeaseEnd = {lease_end}
MY.EyrieJoinTimeout = {}
MY.EyrieCpuCredits = \"{}\"
periodic_remove = time() >= EyrieLeaseEnd
on_exit_remove = {ON_EXIT_REMOVE} || time() >= EyrieLeaseEnd
queue {}",
        args.join_timeout.as_secs_f64().ceil() as i64,
        terms.cpu_credits(),
        args.count
    );
    let mut description = SubmitDescription::new("the annex", &text, std::env::current_dir()?);
    for word in &args.set {
        let (name, value) = word.split_once('=').with_context(|| format!("--set {word}: expected NAME=VALUE"))?;
        description.set(name, value);
    }
    let own = [
        ("SUBMIT_FILE", String::new()),
        ("grid_resource", format!("ec2 {}", args.endpoint)),
        ("ec2_ami_id", args.image.clone()),
        ("ec2_access_key_id", args.access_key_file.display().to_string()),
        ("ec2_secret_access_key", args.secret_key_file.display().to_string()),
        ("ec2_user_data_file", user_data.display().to_string()),
        ("ec2_instance_type", plan.placements()),
        ("ec2_vpc_subnet", terms.subnets.join(",")),
        ("ec2_spot_price", if args.on_demand { String::new() } else { args.max_price.to_string() }),
    ];
    own.iter().for_each(|(name, value)| description.set(name, &value.replace('$', "$(DOLLAR)")));
    Ok(description)
}

fn glidein_arguments(args: &Args, tool: &PoolClient) -> anyhow::Result<Vec<String>> {
    let place = |at: &eyrie_wire::Address| {
        let host = if at.host().contains(':') { format!("[{}]", at.host()) } else { at.host().into() };
        format!("{host}:{}{}", at.port(), at.sock().map_or(String::new(), |sock| format!("?sock={sock}")))
    };
    let pool = args.collector.clone().unwrap_or_else(|| Vec::from_iter(tool.collectors.iter().map(place)).join(","));
    let places = pool.parse::<crate::glidein::Places>().map_err(|why| anyhow::anyhow!("--collector {pool}: {why}"))?;
    ensure!(
        args.collector.is_some() || !places.is_loopback(),
        "no instance could reach {pool}; give --collector, and a pool that listens there"
    );
    let mut words = vec![
        format!("--pool={pool}"),
        format!("--site={}", args.annex),
        format!("--idle-exit={}", args.idle_exit.as_secs_f64()),
    ];
    if let Some(slots) = args.slots {
        words.extend([format!("--cpus={slots}"), format!("--set=NUM_SLOTS={slots}")]);
        words.push("--set=SLOT_TYPE_0_PARTITIONABLE=false".into());
    }
    Ok(words)
}

/// It allows only what a glidein needs, and ends with the lease.
fn token(args: &Args, tool: &PoolClient) -> anyhow::Result<String> {
    if let Some(file) = &args.token {
        return secret(file);
    }
    let settings = eyrie_security::SecuritySettings::read(&tool.config)?;
    let user = settings.qualified(&args.identity);
    let key = settings.issuer_key().to_owned();
    let seconds = [args.lease.as_secs() as i64].into_iter().chain(settings.longest_token()).min();
    let token = Security::new(settings, now).mint(&TokenSpec {
        user: &user,
        key: &key,
        scopes: &[AccessLevel::AdvertiseStartd],
        seconds,
    });
    token.context(
        "cannot sign a token; get one of `eyrie token create --scope ADVERTISE_STARTD --lifetime SECONDS`, for --token",
    )
}

fn secret(file: &Path) -> anyhow::Result<String> {
    let text = File::open(file).and_then(read_text).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.trim().into())
}
