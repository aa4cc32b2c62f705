//! `eyrie glidein`: a startd for a borrowed machine. Its config and its token are only in its memory.

mod isolation;
mod places;
mod size;

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use eyrie_classad::Value;
use eyrie_config::read_text;
use eyrie_exec::quote_path;
use eyrie_security::KeyReader;
pub(crate) use places::Places;
use size::Size;

use crate::duration::parse_duration;
use crate::workspace::Workspace;

/// It names no real folder.
const TOKENS: &str = "/proc/self/eyrie-tokens";

/// It runs the pool's jobs until its time is up, or until SIGTERM. It needs no open port.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The collector, or several to pick from: cm:9618,cm2:9620-9639 or cm:9618?sock=collector1-40
    #[arg(long, value_name = "HOST:PORT")]
    pool: Places,

    /// A file with a token of the pool that allows ADVERTISE_STARTD, or - for standard input
    #[arg(long, value_name = "FILE")]
    token: PathBuf,

    /// The connection brokers to pick two from, in the form of --pool [default: the collector]
    #[arg(long, value_name = "HOST:PORT")]
    broker: Option<Places>,

    /// The name of this site, as GLIDEIN_Site
    #[arg(long, value_name = "NAME", value_parser = site)]
    site: Option<String>,

    /// Be gone after this long, such as 12h; no job starts in the last fifth [default: the batch job's time, if known]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lifetime: Option<Duration>,

    /// Leave after this long without work; 0 for never
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "20m")]
    idle_exit: Duration,

    /// [default: the batch job's, or else the machine's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,

    /// [default: the batch job's, or else the machine's]
    #[arg(long, value_name = "MB", value_parser = clap::value_parser!(u32).range(1..))]
    memory: Option<u32>,

    /// Where to make its working folder [default: $TMPDIR, or /tmp]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,

    /// Let jobs read this folder or file too. They can read the system's own, and none of yours
    #[arg(long, value_name = "PATH")]
    share: Vec<PathBuf>,

    /// Let jobs reach all that their user can. It is needed where the machine has no way to isolate them
    #[arg(long, conflicts_with = "share")]
    no_isolation: bool,

    /// Set a knob of the startd, such as START
    #[arg(long, value_name = "KNOB=VALUE", value_parser = knob)]
    set: Vec<String>,
}

/// The one secret that it has.
struct HeldToken(String);

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    eyrie_master::reset_umask_and_descriptors();
    let is_piped = args.token == Path::new("-");
    let token = if is_piped { read_text(io::stdin()) } else { File::open(&args.token).and_then(read_text) };
    let token = token.with_context(|| format!("cannot read the token in {}", args.token.display()))?;
    ensure!(
        token.lines().any(|line| line.trim().starts_with("eyJ") && line.split('.').count() == 3),
        "{} holds no token; make one on the manager with `eyrie token create`",
        args.token.display()
    );
    eyrie_security::use_vault(Box::new(HeldToken(token)));

    let within = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let folder = Workspace::new(&within);
    let folder = folder.with_context(|| format!("cannot make a folder in {}; give another --dir", within.display()))?;
    let token_file = args.token.canonicalize().ok().filter(|path| !is_piped && path.is_file());
    let knobs = knobs(&args, folder.path(), token_file.as_deref())?;
    let mut pool = args.pool.in_turn();
    let mut brokers = args.broker.map(Places::in_turn);
    eyrie_master::run_glidein(move || {
        let collector = pool.next().unwrap_or_default();
        let brokers = brokers.as_mut().map_or(collector.clone(), |brokers| Vec::from_iter(brokers.take(2)).join(" "));
        format!("COLLECTOR_HOST = {collector}\nCCB_ADDRESS = {brokers}\n{knobs}")
    })
}

fn knobs(args: &Args, folder: &Path, token_file: Option<&Path>) -> anyhow::Result<String> {
    let plain = |path: &Path| {
        let text = path.to_str().filter(|text| !text.contains(['$', '\n', '\r']));
        text.map(String::from)
            .with_context(|| format!("a config cannot name {path:?}; use a path without $ or line breaks"))
    };
    let shared = args.share.iter().map(|path| {
        let whole = path.metadata().and_then(|_| std::path::absolute(path));
        Ok(quote_path(&plain(&whole.with_context(|| format!("cannot share {}", path.display()))?)?))
    });
    let mut text = format!(
        "\
LOCAL_DIR = {folder}
LOG = $(LOCAL_DIR)
SPOOL = $(LOCAL_DIR)
EXECUTE = $(LOCAL_DIR)/execute
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
CONDOR_IDS = 0.0
STARTD_LOG = 2>
STARTD_ADDRESS_FILE =
STARTD_NAME = glidein_{name:08x}
USE_SHARED_PORT = false
FILESYSTEM_DOMAIN = $(STARTD_NAME).invalid
STARTER_ALLOW_RUNAS_OWNER = false
MachineMaxVacateTime = 20
STARTD_NOCLAIM_SHUTDOWN = {idle}
SEC_TOKEN_DIRECTORY = {TOKENS}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS
SEC_READ_AUTHENTICATION = OPTIONAL
SEC_USE_FAMILY_SESSION = false
ALLOW_READ = *
EYRIE_SNAPSHOT_INTERVAL = 0
EYRIE_HIDE_FROM_JOBS = {hidden}
EYRIE_JOBS_MAY_READ = {shared}
{isolation}",
        folder = plain(folder)?,
        name = fastrand::u32(..),
        idle = args.idle_exit.as_secs_f64().ceil(),
        hidden = token_file.map(plain).transpose()?.as_deref().map(quote_path).unwrap_or_default(),
        shared = shared.collect::<anyhow::Result<Vec<_>>>()?.join(", "),
        isolation = if args.no_isolation { String::new() } else { isolation::knobs()? },
    );
    let given = Size::of_this_process();
    let sizes = [
        ("NUM_CPUS", args.cpus.map(u64::from).or(given.cpus)),
        ("MEMORY", args.memory.map(u64::from).or(given.memory)),
        ("DISK", given.disk),
        ("EYRIE_STARTD_LIFETIME", args.lifetime.map(|time| time.as_secs().max(1)).or(given.seconds)),
        (
            "EYRIE_STARTD_REJOIN_AFTER",
            args.broker.iter().chain([&args.pool]).any(Places::has_several).then(|| fastrand::u64(15..30)),
        ),
    ];
    sizes.iter().try_for_each(|(knob, value)| value.map_or(Ok(()), |value| writeln!(text, "{knob} = {value}")))?;
    if let Some(site) = &args.site {
        writeln!(text, "GLIDEIN_Site = {}\nSTARTD_ATTRS = GLIDEIN_Site", Value::from(site.as_str()))?;
    }
    if args.pool.is_loopback() {
        text += "NETWORK_INTERFACE = 127.0.0.1\nBIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\n";
    }
    Ok(text + &args.set.join("\n"))
}

fn site(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.is_empty() && !text.contains(|letter: char| letter.is_control() || "$\\\"".contains(letter));
    is_plain.then(|| text.into()).ok_or("a site's name cannot be empty, or have $, \\ or \" in it")
}

fn knob(text: &str) -> Result<String, &'static str> {
    (text.contains('=') && !text.contains('\n')).then(|| text.into()).ok_or("expected KNOB=VALUE, on one line")
}

impl KeyReader for HeldToken {
    fn read(&self, path: &Path, _: bool) -> Result<Vec<u8>, String> {
        path.starts_with(TOKENS)
            .then(|| self.0.clone().into())
            .ok_or_else(|| format!("{}: a glidein has only its token", path.display()))
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        Vec::from_iter((folder == Path::new(TOKENS)).then(|| "token".into()))
    }
}
