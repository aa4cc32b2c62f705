//! `eyrie annex`. An annex is one cluster of EC2 jobs, so the schedd keeps it, and this command keeps only its user data.

mod boot;
mod plan;
mod start;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use eyrie_classad::{Ad, Expr, Value};
use eyrie_ec2::InstanceMetadata;
use eyrie_job::attr;
use serde::Serialize;
use serde_json::json;

use crate::duration::parse_duration;
use crate::output::print_json;
use crate::tool::ScheddOptions;
use eyrie_client::{JobAction, JobQuery, PoolClient, ScheddClient};
use eyrie_terminal::{printable, table};

/// How often AWS recommends to look for a spot notice.
const NOTICE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct AnnexArgs {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start instances, and keep up their number until the lease ends
    Start(Box<start::Args>),
    /// Show your annexes, or one
    Status {
        #[arg(value_name = "ANNEX", value_parser = name)]
        annex: Option<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Terminate an annex's instances, and wait until that is done
    Stop {
        #[arg(value_name = "ANNEX", value_parser = name)]
        annex: String,
        /// The schedd goes on trying after this
        #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m")]
        timeout: Duration,
        #[command(flatten)]
        options: Options,
    },
    /// On an instance: print its id, as the metadata service at this URL gives it
    #[command(hide = true)]
    InstanceId { url: String },
    /// On an instance: return once the metadata service at this URL announces its interruption
    #[command(hide = true)]
    AwaitSpotNotice { url: String },
}

#[derive(clap::Args)]
struct Options {
    /// Print one object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    schedd: ScheddOptions,
}

#[derive(Default, Serialize)]
struct Annex {
    lease_end: Option<i64>,
    /// Its jobs, by the state of their instances.
    states: BTreeMap<String, usize>,
    types: BTreeMap<String, usize>,
    /// `None` if the collector does not answer.
    slots: Option<usize>,
    problems: BTreeSet<String>,
    #[serde(skip)]
    user_data: PathBuf,
}

pub(super) async fn run(args: AnnexArgs) -> anyhow::Result<ExitCode> {
    match args.action {
        Action::Start(args) => start::run(&args).await?,
        Action::Status { annex, options } => status(annex.as_deref(), &options).await?,
        Action::Stop { annex, timeout, options } => stop(&annex, timeout, &options).await?,
        Action::InstanceId { url } => {
            let id = InstanceMetadata::new(&url).instance_id().with_context(|| format!("{url} gave no instance id"))?;
            writeln!(io::stdout(), "{id}")?;
        }
        Action::AwaitSpotNotice { url } => {
            let metadata = InstanceMetadata::new(&url);
            while !metadata.has_spot_notice() {
                std::thread::sleep(NOTICE_INTERVAL);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn status(name: Option<&str>, options: &Options) -> anyhow::Result<()> {
    let tool = options.schedd.pool_client()?;
    let mut annexes = find(&tool, &options.schedd.find(&tool).await?, name).await?;
    for (name, annex) in &mut annexes {
        let wanted = format!("GLIDEIN_Site == {} && DynamicSlot =!= true", Value::from(name.as_str()));
        annex.slots = tool
            .query(Ad::builder().set_text(attr::REQUIREMENTS, &wanted), "Machine", &["Name"])
            .await
            .ok()
            .map(|ads| ads.len());
    }
    if options.json {
        return Ok(print_json(&json!({ "annexes": annexes }))?);
    } else if annexes.is_empty() {
        return Ok(writeln!(io::stdout(), "No annex.")?);
    }
    let counts = |counts: &BTreeMap<String, usize>| {
        Vec::from_iter(counts.iter().map(|(what, count)| format!("{count} {what}"))).join(", ")
    };
    let row = |(name, annex): (&String, &Annex)| {
        let end = annex.lease_end.and_then(|end| jiff::Timestamp::from_second(end).ok()).map(|end| end.to_string());
        let slots = annex.slots.map_or("?".into(), |slots| slots.to_string());
        vec![name.clone(), counts(&annex.states), counts(&annex.types), slots, end.unwrap_or_default()]
    };
    table(&mut io::stdout(), &["Annex", "Instances", "Types", "Slots", "Lease ends"], annexes.iter().map(row))?;
    for (name, annex) in &annexes {
        annex
            .problems
            .iter()
            .try_for_each(|problem| writeln!(io::stdout(), "{}", printable(&format!("{name}: {problem}"))))?;
    }
    Ok(())
}

async fn stop(name: &str, timeout: Duration, options: &Options) -> anyhow::Result<()> {
    let tool = options.schedd.pool_client()?;
    let began = Instant::now();
    let schedd = options.schedd.find(&tool).await?;
    let annex = find(&tool, &schedd, Some(name)).await?.remove(name);
    let user_data = annex.with_context(|| format!("you have no annex {name}; see `eyrie annex status`"))?.user_data;
    schedd
        .act_on_matching(JobAction::Remove, &jobs_of(&tool, Some(name))?, "via eyrie annex stop")
        .await
        .with_context(|| format!("cannot change jobs at {}", schedd.name))?;
    while let Some(annex) = find(&tool, &schedd, Some(name)).await?.remove(name) {
        if began.elapsed() >= timeout {
            let problem = annex.problems.first().map_or(String::new(), |problem| format!(": {problem}"));
            bail!(
                "{} instances may still run, and the schedd goes on trying{problem}",
                annex.states.values().sum::<usize>()
            );
        }
        std::thread::sleep(Duration::from_millis(500));
    }
    let _ = std::fs::remove_file(user_data_folder()?.join(user_data.file_name().unwrap_or_default()));
    Ok(if options.json {
        print_json(&json!({ "stopped": name }))
    } else {
        writeln!(io::stdout(), "The instances of {name} are terminated.")
    }?)
}

async fn find(tool: &PoolClient, schedd: &ScheddClient, name: Option<&str>) -> anyhow::Result<BTreeMap<String, Annex>> {
    const ATTRIBUTES: [&str; 8] = [
        "EyrieAnnex",
        "EyrieLeaseEnd",
        attr::EC2_USER_DATA_FILE,
        attr::JOB_STATUS,
        "GridJobStatus",
        "EyrieInstanceType",
        "EyrieCloudProblem",
        "HoldReason",
    ];
    let mut annexes = BTreeMap::<String, Annex>::new();
    let count = |job: Ad| {
        let annex = annexes.entry(job.string("EyrieAnnex").unwrap_or_default().into()).or_default();
        let state = job.string("GridJobStatus");
        annex.user_data = job.string(attr::EC2_USER_DATA_FILE).unwrap_or_default().as_ref().into();
        annex.lease_end = job.int("EyrieLeaseEnd");
        if let Some(kind) = job.string("EyrieInstanceType").filter(|_| state.is_some()) {
            *annex.types.entry(kind.into()).or_default() += 1;
        }
        let state = match job.int(attr::JOB_STATUS) {
            Some(3) => "stopping".into(),
            Some(5) => "held".into(),
            _ => state.unwrap_or("waiting".into()),
        };
        *annex.states.entry(state.into()).or_default() += 1;
        let problem = job.string("HoldReason").or(job.string("EyrieCloudProblem"));
        annex.problems.extend(problem.filter(|_| annex.problems.len() < 10).map(String::from));
    };
    schedd.queue(JobQuery { constraint: &jobs_of(tool, name)?, projection: &ATTRIBUTES, limit: None }, count).await?;
    Ok(annexes)
}

fn jobs_of(tool: &PoolClient, name: Option<&str>) -> anyhow::Result<Expr> {
    let which = name.map_or("isString(EyrieAnnex)".into(), |name| format!("EyrieAnnex =?= {}", Value::from(name)));
    Ok(Expr::parse(&format!("{which} && Owner == {}", Value::from(tool.user_name()?)))?)
}

fn user_data_folder() -> anyhow::Result<PathBuf> {
    Ok(eyrie_client::default_state_folder()
        .context("there is no home folder for the user data; set XDG_STATE_HOME")?
        .join("annexes"))
}

/// It goes into a path, a submit description and a script as it is.
fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_fit = is_plain && text.len() <= 64 && text.starts_with(|letter: char| letter.is_ascii_alphanumeric());
    is_fit.then(|| text.into()).ok_or("expected up to 64 letters, digits, `-`, `_` and `.`")
}
