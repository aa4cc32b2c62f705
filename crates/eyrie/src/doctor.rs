//! `eyrie doctor`: what is wrong with a config, found without starting it.

mod report;

use std::process::ExitCode;

use eyrie_config::{ConfigSource, Severity};
use eyrie_doctor::{Diagnosis, DoctorOptions, diagnose};

/// It reads CONDOR_CONFIG, and changes nothing. Exit status: 1 if a daemon would not start, or on another error.
#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// On a worker: also try each step of joining the pool
    #[arg(long)]
    connect: bool,

    /// How many workers the collector should have room for
    #[arg(long, value_name = "N")]
    workers: Option<u32>,

    /// Print one object, with the lists `findings` and `steps`
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let options = DoctorOptions { workers: args.workers, tries_to_join: args.connect };
    let Diagnosis { findings, steps } = diagnose(&ConfigSource::from_process(), options);
    report::print(&findings, &steps, args.json)?;
    Ok(if findings.iter().any(|finding| finding.severity == Severity::Error) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}
