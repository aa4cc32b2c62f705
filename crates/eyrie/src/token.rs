//! `eyrie token`: making IDTOKENS, listing them, and approving requests for them.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_classad::Ad;
use eyrie_client::{TokenRequests, load_tool_config};
use eyrie_host::now;
use eyrie_security::{AccessLevel, Security, SecuritySettings, TokenSpec};
use eyrie_terminal::{printable, table};
use serde_json::{Value as Json, json};

use crate::tool::{PoolOption, block_on};

/// Each column has a heading and an attribute.
const TOKEN_COLUMNS: [(&str, &str); 7] = [
    ("Identity", "sub"),
    ("Issuer", "iss"),
    ("Key", "kid"),
    ("Scopes", "scope"),
    ("Expires", "exp"),
    ("Id", "jti"),
    ("File", "file"),
];
const REQUEST_COLUMNS: [(&str, &str); 7] = [
    ("Request", "RequestId"),
    ("Identity", "RequestedIdentity"),
    ("Scopes", "LimitAuthorization"),
    ("Lifetime", "TokenLifetime"),
    ("From", "PeerLocation"),
    ("Requester", "AuthenticatedIdentity"),
    ("Client", "ClientId"),
];

/// It finds the pool, its keys and its tokens through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct TokenArgs {
    #[command(subcommand)]
    action: TokenCommand,
}

#[derive(clap::Subcommand)]
enum TokenCommand {
    /// Sign a token with one of this host's keys, and print it
    Create {
        /// Whom it names: USER@DOMAIN, or a user at UID_DOMAIN
        identity: String,
        /// Limit it to these levels, such as ADVERTISE_STARTD,ADVERTISE_MASTER
        #[arg(long = "scope", value_name = "LEVEL", value_delimiter = ',', value_parser = parse_level)]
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
        options: TokenListOptions,
    },
    /// Grant a request that waits at the collector
    Approve {
        /// The id that the requester was given
        request: String,
        #[command(flatten)]
        options: TokenListOptions,
    },
}

#[derive(clap::Args)]
struct TokenListOptions {
    #[command(flatten)]
    pool: PoolOption,

    /// Print a list of objects
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: TokenArgs) -> anyhow::Result<ExitCode> {
    let settings = || anyhow::Ok(SecuritySettings::read(&load_tool_config("TOOL")?)?);
    match args.action {
        TokenCommand::Create { identity, scopes, lifetime, key } => {
            let settings = settings()?;
            let user = settings.qualified(&identity);
            let key = key.unwrap_or_else(|| settings.issuer_key().into());
            let seconds = lifetime.into_iter().chain(settings.max_token_lifetime()).min();
            let token =
                Security::new(settings, now).mint(&TokenSpec { user: &user, key: &key, scopes: &scopes, seconds });
            writeln!(io::stdout(), "{}", token.context("cannot sign a token")?)?;
        }
        TokenCommand::List { requests: false, options } => {
            let mut tokens = Vec::new();
            for held in settings()?.held_tokens() {
                match held {
                    Ok(token) => tokens.push(token),
                    Err(why) => writeln!(io::stderr(), "warning: {}", printable(&why.to_string()))?,
                }
            }
            options.print(&TOKEN_COLUMNS, &tokens, "No tokens.")?;
        }
        TokenCommand::List { requests: true, options } => {
            let pool = options.pool.client()?;
            let requests =
                block_on(async { TokenRequests::of(&pool)?.list().await.context("cannot list the requests") })?;
            options.print(&REQUEST_COLUMNS, &requests, "No requests are waiting.")?;
        }
        TokenCommand::Approve { request, options } => {
            let pool = options.pool.client()?;
            let approved = block_on(async {
                TokenRequests::of(&pool)?.approve(&request).await.with_context(|| format!("cannot approve {request}"))
            })?;
            options.print(&REQUEST_COLUMNS, &[approved], "")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl TokenListOptions {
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

fn parse_level(name: &str) -> Result<AccessLevel, &'static str> {
    AccessLevel::parse(name)
        .ok_or("use READ, WRITE, DAEMON, NEGOTIATOR, ADMINISTRATOR, CONFIG or ADVERTISE_STARTD, _SCHEDD, _MASTER")
}
