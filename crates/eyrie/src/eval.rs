//! `eyrie eval`: what an expression comes to, alone or between two ads.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context as _, anyhow, bail};
use eyrie_classad::{Binding, Context, Expr, Name, Scope};
use serde_json::json;

/// Exit status: 0 if every expression parsed, whatever its value; 1 if one did not, or if a file is unusable.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Expressions in the daemons' syntax, after the options
    #[arg(value_name = "EXPR", required_unless_present = "file", allow_hyphen_values = true)]
    expressions: Vec<String>,

    /// Read the expressions from this file, one a line
    #[arg(long, value_name = "EXPRS", conflicts_with = "expressions")]
    file: Option<PathBuf>,

    /// The ad that is MY, as `condor_status -long` prints it or as `[ a = 1; b = 2 ]`
    #[arg(long, value_name = "FILE")]
    my: Option<PathBuf>,

    /// The ad that is TARGET
    #[arg(long, value_name = "FILE")]
    target: Option<PathBuf>,

    /// Print an array with one object for each expression
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Expressions may start with `-`, so clap takes everything after the first for another. `--json` would parse.
    let is_option = |word: &&String| matches!(word.split('=').next(), Some("--json" | "--my" | "--target" | "--file"));
    if let Some(option) = args.expressions.iter().find(is_option) {
        bail!("{option} must come before the expressions");
    }
    let my = args.my.as_deref().map(read_ad).transpose()?;
    let target = args.target.as_deref().map(read_ad).transpose()?;
    let context = Context::new(SystemTime::UNIX_EPOCH.elapsed()?.as_secs().try_into()?);
    let context = my.as_ref().map_or(context, |ad| context.my(ad));
    let context = target.as_ref().map_or(context, |ad| context.target(ad));

    let file = args.file.as_deref().map(read_text).transpose()?;
    let sources: Vec<&str> = match &file {
        Some(text) => text.lines().collect(),
        None => args.expressions.iter().map(String::as_str).collect(),
    };
    match report(&sources, &context, &args, &mut BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        status => Ok(status?),
    }
}

fn report(sources: &[&str], context: &Context<'_>, args: &Args, out: &mut impl Write) -> io::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let mut objects = Vec::new();
    for (source, number) in sources.iter().zip(1..) {
        match Expr::parse(source) {
            Ok(expr) if args.json => objects.push(json!({"expression": source, "value": expr.eval(context).to_json()})),
            // Wire syntax has no escape for a newline, but each value must keep to its line.
            Ok(expr) => writeln!(out, "{}", expr.eval(context).to_string().replace('\n', "\\n"))?,
            Err(error) => {
                status = ExitCode::FAILURE;
                match args.json {
                    true => objects.push(json!({"expression": source, "error": error.without_text()})),
                    false => writeln!(out, "parse error").and_then(|()| out.flush())?,
                }
                let place = match &args.file {
                    Some(path) => format!("{}:{number}", path.display()),
                    None => format!("expression {number}"),
                };
                // A closed standard error is no reason to stop.
                let _ = writeln!(io::stderr(), "{place}: {}\n{}", error.without_text(), error.pointer(source));
            }
        }
    }
    if args.json {
        writeln!(out, "{:#}", serde_json::Value::Array(objects))?;
    }
    out.flush()?;
    Ok(status)
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())
}

struct Ad(HashMap<Name, Expr>);

impl Scope for Ad {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.0.get(name).map(Binding::Expr)
    }

    fn names(&self) -> Vec<Name> {
        self.0.keys().cloned().collect()
    }
}

fn read_ad(path: &Path) -> anyhow::Result<Ad> {
    let text = read_text(path)?;
    // Comments become blank lines, so that errors still name the right one.
    let lines: Vec<&str> =
        text.lines().map(|line| if line.trim_start().starts_with('#') { "" } else { line }).collect();
    let text = lines.join("\n");
    let ad = if text.trim_start().starts_with('[') { parse_bracketed(&text) } else { parse_long(&text) };
    ad.with_context(|| format!("cannot read an ad from {}", path.display()))
}

fn parse_bracketed(text: &str) -> anyhow::Result<Ad> {
    let expr = Expr::parse_new(text).map_err(|error| anyhow!("{}\n{}", error.without_text(), error.pointer(text)))?;
    let fields = expr.as_record().context("expected nothing after the closing `]`")?;
    Ok(Ad(fields.iter().cloned().collect()))
}

fn parse_long(text: &str) -> anyhow::Result<Ad> {
    let mut ad = HashMap::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let (name, source) = line.split_once('=').with_context(|| format!("line {number}: expected `Name = value`"))?;
        let expr = Expr::parse(source.trim()).map_err(|error| anyhow!("line {number}: {error}"))?;
        ad.insert(Name::new(name.trim()), expr);
    }
    Ok(Ad(ad))
}
