//! The options that every `eyrie annex` command has.

use crate::tool::ScheddOptions;

#[derive(clap::Args)]
pub(super) struct AnnexOptions {
    /// Print one object
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) schedd: ScheddOptions,
}
