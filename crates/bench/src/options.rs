//! The options of every scenario, and the ranges of their numbers.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

#[derive(clap::Args)]
#[command(next_help_heading = "For every scenario")]
pub(crate) struct BenchOptions {
    /// Where to write the JSON and the charts
    #[arg(long, global = true, value_name = "FOLDER", default_value = "bench-results")]
    pub(crate) out: PathBuf,
    /// Print the report as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Grow the pool from this output of `condor_status -long`
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) ads: Option<PathBuf>,
    /// The same seed gives the same pool
    #[arg(long, global = true, default_value_t = 1)]
    pub(crate) seed: u64,
    /// How glideins authenticate
    #[arg(long, global = true, default_value = "password", value_parser = ["password", "idtokens"])]
    pub(crate) method: String,
}

pub(crate) fn count() -> RangedU64ValueParser<usize> {
    (1..=10_000_000).into()
}

pub(crate) fn seconds() -> RangedU64ValueParser<u64> {
    (1..=1_000_000).into()
}

pub(crate) fn milliseconds() -> RangedU64ValueParser<u64> {
    (0..=2000).into()
}
