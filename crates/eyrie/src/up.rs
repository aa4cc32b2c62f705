//! `eyrie up`: a pool with no config. It writes one, and then does what `eyrie serve` does.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_personal_pool::{PersonalPool, PersonalPoolSpec};

/// It is the manager, the schedd and a worker, and stays in the foreground until Ctrl-C.
#[derive(clap::Args)]
pub(crate) struct UpArgs {
    /// Where to keep the config, the key, the queue and the accounts [default: ~/.local/state/eyrie]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,

    /// Listen on this address of the machine, so that other machines can join
    #[arg(long, value_name = "IP", default_value = "127.0.0.1", conflicts_with = "demo")]
    listen: Ipv4Addr,

    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 9618)]
    port: u16,

    /// The dashboard's port [default: 9680 if that is free, or else any]
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,

    /// Fill the pool with simulated glideins and jobs; its state is kept apart, in the subfolder `demo`
    #[arg(long)]
    demo: bool,
}

pub(crate) fn run(args: UpArgs) -> anyhow::Result<ExitCode> {
    eyrie_master::reset_umask_and_descriptors();
    let folder = args
        .dir
        .or_else(eyrie_client::default_state_folder)
        .context("there is no home folder to keep state in; give --dir")?;
    let pool = PersonalPool::prepare(PersonalPoolSpec {
        folder: if args.demo { folder.join("demo") } else { folder },
        listen: args.listen,
        port: args.port,
        http_port: args.http_port,
        extra_knobs: if args.demo { eyrie_swarm::DEMO_MANAGER_CONFIG } else { "" },
    })?;
    // The demo ends when its process's handle is dropped.
    let mut demo = None;
    eyrie_master::run_personal_pool(pool.config_file(), |dashboard| {
        if args.demo {
            demo = Some(crate::demo::start(&pool.config_file())?);
        }
        // A submit may follow the greeting at once.
        if !pool.wait_for_schedd() {
            tracing::error!("the schedd has not started, so no job can be submitted yet; the lines above say why");
        }
        Ok(greet(&pool, dashboard, demo.is_some())?)
    })
}

fn greet(pool: &PersonalPool, dashboard: Option<SocketAddr>, is_demo: bool) -> io::Result<()> {
    let address = pool.address();
    let kind = if is_demo { ", with simulated glideins and jobs" } else { "" };
    let dashboard = dashboard.map_or(String::new(), |address| format!("Its dashboard is at http://{address}/\n\n"));
    let quoted = |path: &Path| shell_words::quote(&path.to_string_lossy()).into_owned();
    let first = if is_demo { "eyrie status" } else { "eyrie submit --wait -- echo hello" };
    let join = match address.ip().is_loopback() {
        true => {
            "To let other machines join, start it with --listen and this one's address. A glidein here can join with"
        }
        false => "To add a machine, copy the token to it and run",
    };
    writeln!(
        io::stdout(),
        "\nEyrie is up on {address}{kind}. Ctrl-C stops it.\n\n{dashboard}\
         To use it, in another terminal:\n\n    export CONDOR_CONFIG={}\n    {first}\n\n\
         {join}:\n\n    eyrie glidein --pool {address} --token {}\n\n\
         An HTCondor worker can join with the config in {}\n",
        quoted(&pool.config_file()),
        quoted(&pool.glidein_token_file()),
        pool.worker_config_file().display()
    )
}
