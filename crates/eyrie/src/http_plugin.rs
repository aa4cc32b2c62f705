//! A file transfer plugin for HTTP, so that a worker needs none of HTCondor's. The startd runs it as the job's user.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use backon::{BlockingRetryable, ExponentialBuilder};
use eyrie_classad::{Ad, Expr};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

const RETRIES: usize = 2;
/// For connecting, and for the start of an answer.
const PATIENCE: Duration = Duration::from_secs(300);

/// HTCondor's plugins take long options with one dash.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<String>,
}

pub(crate) fn run(Args { words }: Args) -> anyhow::Result<ExitCode> {
    let after = |flag| words.windows(2).find(|pair| pair[0] == flag).map(|pair| PathBuf::from(&pair[1]));
    let (Some(wanted), Some(results)) = (after("-infile"), after("-outfile")) else {
        bail!("expected -infile FILE -outfile FILE")
    };
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
    let agent =
        Agent::config_builder().tls_config(tls).timeout_connect(Some(PATIENCE)).timeout_recv_response(Some(PATIENCE));
    let (agent, is_upload) = (agent.build().new_agent(), words.iter().any(|word| word == "-upload"));
    for line in fs::read_to_string(wanted)?.lines() {
        let ad = Expr::parse_new(line)?;
        let field =
            |name| ad.as_record()?.iter().find(|(own, _)| own.is(name))?.1.as_literal()?.as_str().map(String::from);
        let (url, file) =
            field("Url").zip(field("LocalFileName")).context("a transfer lacks its Url or its LocalFileName")?;
        let pauses = ExponentialBuilder::new().with_max_times(RETRIES).with_jitter();
        if let Err(why) = (|| transfer(&agent, &url, &file, is_upload)).retry(pauses).when(may_pass).call() {
            fs::write(results, Ad::builder().set("TransferError", format!("{url} : {why}")).build().to_string())?;
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A server's refusal is final.
fn may_pass(why: &ureq::Error) -> bool {
    matches!(why, ureq::Error::StatusCode(429 | 500..) | ureq::Error::Io(_) | ureq::Error::Timeout(_))
}

fn transfer(agent: &Agent, url: &str, file: &str, is_upload: bool) -> Result<(), ureq::Error> {
    if is_upload {
        return agent.put(url).send(File::open(file)?).map(drop);
    }
    let mut body = agent.get(url).call()?.into_body().into_reader();
    Ok(io::copy(&mut body, &mut File::create(file)?).map(drop)?)
}
