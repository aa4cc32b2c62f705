//! `eyrie token`: making IDTOKENS, listing them, and approving requests for them.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, bail};
use eyrie_classad::Ad;
use eyrie_host::now;
use eyrie_security::{AccessLevel, Security, SecuritySettings, TokenSpec};
use eyrie_wire::{Address, Command};
use serde_json::{Value as Json, json};

use eyrie_client::tool::{self, PoolClient, PoolOption};
use eyrie_terminal::{printable, table};

/// Headings, and the attributes under them.
const TOKEN: [(&str, &str); 7] = [
    ("Identity", "sub"),
    ("Issuer", "iss"),
    ("Key", "kid"),
    ("Scopes", "scope"),
    ("Expires", "exp"),
    ("Id", "jti"),
    ("File", "file"),
];
const REQUEST: [(&str, &str); 7] = [
    ("Request", "RequestId"),
    ("Identity", "RequestedIdentity"),
    ("Scopes", "LimitAuthorization"),
    ("Lifetime", "TokenLifetime"),
    ("From", "PeerLocation"),
    ("Requester", "AuthenticatedIdentity"),
    ("Client", "ClientId"),
];
const MAX_REQUESTS: usize = 100_000;

/// It finds the pool, its keys and its tokens through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Sign a token with one of this host's keys, and print it
    Create {
        /// Whom it names: USER@DOMAIN, or a user at UID_DOMAIN
        identity: String,
        /// Limit it to these levels, such as ADVERTISE_STARTD,ADVERTISE_MASTER
        #[arg(long = "scope", value_name = "LEVEL", value_delimiter = ',', value_parser = level)]
        scopes: Vec<AccessLevel>,
        /// Make it expire; by default only SEC_ISSUED_TOKEN_EXPIRATION does
        #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(i64).range(1..))]
        lifetime: Option<i64>,
        /// Sign with this key instead of SEC_TOKEN_ISSUER_KEY
        #[arg(long, value_name = "NAME")]
        key: Option<String>,
    },
    /// Show what the tokens in the token directory say, without their secrets
    List {
        /// Show the requests that wait at the collector instead
        #[arg(long)]
        requests: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Grant a request that waits at the collector
    Approve {
        /// The id that the requester was given
        request: String,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(clap::Args)]
struct Report {
    #[command(flatten)]
    pool: PoolOption,

    /// Print a list of objects
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let settings = || anyhow::Ok(SecuritySettings::read(&tool::config()?)?);
    match args.action {
        Action::Create { identity, scopes, lifetime, key } => {
            let settings = settings()?;
            let user = settings.qualified(&identity);
            let key = key.unwrap_or_else(|| settings.issuer_key().into());
            let seconds = lifetime.into_iter().chain(settings.longest_token()).min();
            let token =
                Security::new(settings, now).mint(&TokenSpec { user: &user, key: &key, scopes: &scopes, seconds });
            writeln!(io::stdout(), "{}", token.context("cannot sign a token")?)?;
        }
        Action::List { requests: false, report } => {
            let mut tokens = Vec::new();
            for held in settings()?.held_tokens() {
                match held {
                    Ok(token) => tokens.push(token),
                    Err(why) => writeln!(io::stderr(), "warning: {}", printable(&why))?,
                }
            }
            report.print(&TOKEN, &tokens, "No tokens.")?;
        }
        Action::List { requests: true, report } => {
            let requests = Desk::at(&report.pool)?.ask(Command::DC_LIST_TOKEN_REQUEST, &Ad::default());
            report.print(&REQUEST, &requests.context("cannot list the requests")?, "No requests are waiting.")?;
        }
        Action::Approve { request, report } => {
            let approved = Desk::at(&report.pool)?.approve(&request);
            report.print(&REQUEST, &[approved.with_context(|| format!("cannot approve {request}"))?], "")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn print(&self, columns: &[(&str, &str)], ads: &[Ad], if_none: &str) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            let object = |ad: &Ad| columns.iter().map(|&(_, name)| (name, ad.value(name).to_json())).collect();
            return writeln!(out, "{:#}", json!(ads.iter().map(object).collect::<Vec<Json>>()));
        }
        if ads.is_empty() {
            return writeln!(out, "{if_none}");
        }
        let cell = |ad: &Ad, name| match (name, ad.int(name), ad.string(name)) {
            ("exp", Some(time), _) => jiff::Timestamp::from_second(time).map_or(time.to_string(), |at| at.to_string()),
            (_, Some(seconds), _) => format!("{seconds} s"),
            (_, _, Some(text)) => text.replace("condor:/", ""),
            _ => "no limit".into(),
        };
        let headings: Vec<_> = columns.iter().map(|(heading, _)| *heading).collect();
        table(&mut out, &headings, ads.iter().map(|ad| columns.iter().map(|(_, name)| cell(ad, name)).collect()))
    }
}

/// The daemon at which requests wait.
struct Desk {
    address: Address,
    tool: PoolClient,
}

impl Desk {
    fn at(pool: &PoolOption) -> anyhow::Result<Self> {
        let tool = PoolClient::new(pool)?;
        let address = tool.collectors.first().context("COLLECTOR_HOST names no collector; use --pool")?.clone();
        Ok(Self { address, tool })
    }

    fn approve(&self, id: &str) -> anyhow::Result<Ad> {
        let found = self.ask(Command::DC_LIST_TOKEN_REQUEST, &Ad::builder().set("RequestId", id).build())?;
        let request = found.into_iter().find(|request| request.string("RequestId").as_deref() == Some(id));
        let request =
            request.context("it is not waiting, or is not yours to see; try `eyrie token list --requests`")?;
        self.ask(Command::DC_APPROVE_TOKEN_REQUEST, &request)?;
        Ok(request)
    }

    /// The ads that come before the one with the verdict.
    fn ask(&self, command: Command, question: &Ad) -> anyhow::Result<Vec<Ad>> {
        self.tool.runtime.block_on(async {
            let mut stream = self.tool.client.dial(&self.address, command, None).await?;
            let mut ads = Vec::new();
            stream.send(stream.message().ad(question)).await?;
            while ads.len() < MAX_REQUESTS {
                let ad = stream.receive().await?.ad()?;
                match ad.int("ErrorCode") {
                    None => ads.push(ad),
                    Some(0) => return Ok(ads),
                    Some(_) => bail!("{}: {}", self.address, ad.string("ErrorString").unwrap_or_default()),
                }
            }
            bail!("{} lists more than {MAX_REQUESTS} requests", self.address)
        })
    }
}

fn level(name: &str) -> Result<AccessLevel, &'static str> {
    AccessLevel::parse(name)
        .ok_or("use READ, WRITE, DAEMON, NEGOTIATOR, ADMINISTRATOR, CONFIG or ADVERTISE_STARTD, _SCHEDD, _MASTER")
}
