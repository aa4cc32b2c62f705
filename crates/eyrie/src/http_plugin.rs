//! `eyrie http-plugin`, the file transfer plugin for HTTP. The startd runs it as the job's user.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, bail};
use eyrie_classad::{bytes_from_text, text_from_bytes};
use eyrie_urls::http::{self, PluginEnvironment};
use eyrie_urls::{PluginReport, PluginRequest};

/// HTCondor's plugins take long options with one dash.
#[derive(clap::Args)]
pub(crate) struct HttpPluginArgs {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<String>,
}

pub(crate) fn run(HttpPluginArgs { words }: HttpPluginArgs) -> anyhow::Result<ExitCode> {
    let after = |flag| words.windows(2).find(|pair| pair[0] == flag).map(|pair| &pair[1]);
    let Some((infile, outfile)) = after("-infile").zip(after("-outfile")) else {
        bail!("expected -infile FILE -outfile FILE")
    };
    let variables = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let environment = PluginEnvironment::from_iter(variables);
    let changes = environment.changes_for_openssl();
    if !changes.is_empty() {
        // Starting again is the one safe way for a process to change its own environment.
        let failure = Command::new("/proc/self/exe").args(env::args_os().skip(1)).envs(changes).exec();
        return Err(failure).context("cannot start again with the site's CAs");
    }

    let listed = fs::read(infile).with_context(|| format!("cannot read {infile}"))?;
    let transfers = PluginRequest::read_all(&text_from_bytes(&listed))
        .with_context(|| format!("{infile} is no list of ClassAds"))?;
    let reports = http::run(&transfers, words.iter().any(|word| word == "-upload"), environment);
    let text = String::from_iter(reports.iter().map(PluginReport::to_string));
    fs::write(outfile, bytes_from_text(&text)).with_context(|| format!("cannot write {outfile}"))?;
    Ok(if reports.iter().all(|report| report.succeeded) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
