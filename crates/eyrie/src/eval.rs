//! `eyrie eval`: what an expression comes to, alone or between two ads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, anyhow, bail, ensure};
use eyrie_classad::{Ad, AdError, EvalContext, Expr, MAX_ATTRIBUTES, Name, split_line};
use eyrie_config::read_text;
use serde_json::json;

/// Exit status: 0 if every expression parsed, whatever its value; 1 if one did not, or if a file is unusable.
#[derive(clap::Args)]
pub(crate) struct EvalArgs {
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

pub(crate) fn run(args: EvalArgs) -> anyhow::Result<ExitCode> {
    // Expressions may start with `-`, so clap takes everything after the first for another. `--json` would parse.
    let is_option = |word: &&String| matches!(word.split('=').next(), Some("--json" | "--my" | "--target" | "--file"));
    if let Some(option) = args.expressions.iter().find(is_option) {
        bail!("{option} must come before the expressions");
    }
    let my = args.my.as_deref().map(read_ad).transpose()?;
    let target = args.target.as_deref().map(read_ad).transpose()?;
    let context = EvalContext::new(eyrie_host::now());
    let context = my.as_ref().map_or(context, |ad| context.my(ad));
    let context = target.as_ref().map_or(context, |ad| context.target(ad));

    let file = args.file.as_deref().map(read_file).transpose()?;
    let sources: Vec<&str> = match &file {
        Some(text) => text.lines().collect(),
        None => args.expressions.iter().map(String::as_str).collect(),
    };
    Ok(report(&sources, &context, &args, &mut BufWriter::new(io::stdout().lock()))?)
}

fn report(sources: &[&str], context: &EvalContext<'_>, args: &EvalArgs, out: &mut impl Write) -> io::Result<ExitCode> {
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

fn read_file(path: &Path) -> anyhow::Result<String> {
    File::open(path).and_then(read_text).with_context(|| format!("cannot read {}", path.display()))
}

fn read_ad(path: &Path) -> anyhow::Result<Ad> {
    let text = read_file(path)?;
    // Comments become blank lines, so that errors still name the right one.
    let lines: Vec<_> = text.lines().map(|line| if is_comment(line) { "" } else { line }).collect();
    let bare = lines.join("\n");
    let attributes = if bare.trim_start().starts_with('[') { parse_bracketed(&bare) } else { parse_long(&text) };
    attributes
        .and_then(|attributes| build(&attributes))
        .with_context(|| format!("cannot read an ad from {}", path.display()))
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

fn parse_bracketed(text: &str) -> anyhow::Result<Vec<(Name, Expr)>> {
    let expr = Expr::parse_new(text).map_err(|error| anyhow!("{}\n{}", error.without_text(), error.pointer(text)))?;
    Ok(expr.as_record().context("expected nothing after the closing `]`")?.to_vec())
}

fn parse_long(text: &str) -> anyhow::Result<Vec<(Name, Expr)>> {
    let mut attributes = Vec::new();
    let mut paragraph_of = HashMap::new();
    let mut paragraph = 0;
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !is_comment(line)) {
        if line.trim().is_empty() {
            paragraph = number;
            continue;
        }
        let (name, source) = split_line(line)
            .filter(|(name, _)| !name.contains(char::is_whitespace))
            .with_context(|| format!("line {number} is not of the form `Name = expression`"))?;
        let expr = Expr::parse(source).map_err(|error| {
            anyhow!("line {number}, in the value of {name}: {}\n{}", error.without_text(), error.pointer(source))
        })?;
        // A blank line is also what parts the ads of `condor_status -long`, and merging them would mislead.
        if paragraph_of.insert(Name::new(name), paragraph).is_some_and(|earlier| earlier != paragraph) {
            bail!("line {number} sets {name} again after a blank line; the file must hold one ad");
        }
        attributes.push((Name::new(name), expr));
    }
    Ok(attributes)
}

fn build(attributes: &[(Name, Expr)]) -> anyhow::Result<Ad> {
    ensure!(attributes.len() <= MAX_ATTRIBUTES, AdError::TooManyAttributes(attributes.len()));
    let mut ad = Ad::builder();
    for (name, expr) in attributes {
        ad.set_expr(name.as_str(), expr);
    }
    Ok(ad.build())
}
