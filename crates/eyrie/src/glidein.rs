//! `eyrie glidein`: a startd for a borrowed machine. Its config and its token are only in its memory.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use eyrie_config::read_text;
use eyrie_glidein::{AddressList, GlideinConfig, GlideinSpec, GlideinToken, TempWorkFolder};

use crate::duration::parse_duration;

/// It runs the pool's jobs until its time is up, or until SIGTERM. It needs no open port.
#[derive(clap::Args)]
pub(crate) struct GlideinArgs {
    /// The collector, or several to pick from: cm:9618,cm2:9620-9639 or cm:9618?sock=collector1-40
    #[arg(long, value_name = "HOST:PORT")]
    pool: AddressList,

    /// A file with a token of the pool that allows ADVERTISE_STARTD, or - for standard input
    #[arg(long, value_name = "FILE")]
    token: PathBuf,

    /// The connection brokers to pick two from, in the form of --pool [default: the collector]
    #[arg(long, value_name = "HOST:PORT")]
    broker: Option<AddressList>,

    /// The name of this site, as GLIDEIN_Site
    #[arg(long, value_name = "NAME", value_parser = parse_site)]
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
    #[arg(long, value_name = "KNOB=VALUE", value_parser = parse_knob)]
    set: Vec<String>,
}

pub(crate) fn run(args: GlideinArgs) -> anyhow::Result<ExitCode> {
    eyrie_master::reset_umask_and_descriptors();
    let is_piped = args.token == Path::new("-");
    let token = if is_piped { read_text(io::stdin()) } else { File::open(&args.token).and_then(read_text) };
    let token = token.with_context(|| format!("cannot read the token in {}", args.token.display()))?;
    let token = GlideinToken::new(token).with_context(|| {
        format!("{} holds no token; make one on the manager with `eyrie token create`", args.token.display())
    })?;
    token.install();

    let within = args.dir.clone().unwrap_or_else(std::env::temp_dir);
    let folder = TempWorkFolder::new(&within);
    let folder = folder.with_context(|| format!("cannot make a folder in {}; give another --dir", within.display()))?;
    let token_file = args.token.canonicalize().ok().filter(|path| !is_piped && path.is_file());
    let mut config = GlideinConfig::new(GlideinSpec {
        pool: args.pool,
        brokers: args.broker,
        site: args.site,
        lifetime: args.lifetime,
        idle_exit: args.idle_exit,
        cpus: args.cpus,
        memory: args.memory,
        folder: folder.path().into(),
        token_file,
        shared: args.share,
        isolates_jobs: !args.no_isolation,
        extra_knobs: args.set,
    })?;
    eyrie_master::run_glidein(move || config.next_text())
}

fn parse_site(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.is_empty() && !text.contains(|letter: char| letter.is_control() || "$\\\"".contains(letter));
    is_plain.then(|| text.into()).ok_or("a site's name cannot be empty, or have $, \\ or \" in it")
}

fn parse_knob(text: &str) -> Result<String, &'static str> {
    (text.contains('=') && !text.contains('\n')).then(|| text.into()).ok_or("expected KNOB=VALUE, on one line")
}
