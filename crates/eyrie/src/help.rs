//! Shell completions and man pages, made from the command line's own description.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

/// For bash, put `source <(eyrie completions bash)` in ~/.bashrc.
#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManArgs {
    folder: PathBuf,
}

pub(crate) fn completions(args: CompletionsArgs, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "eyrie", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn man(ManArgs { folder }: ManArgs, command: clap::Command) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(command, &folder).with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
