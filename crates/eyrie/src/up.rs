//! `eyrie up`: a central manager with no config. It writes one, and then does what `eyrie serve` does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use eyrie_config::{Config, Source};
use eyrie_security::{Grant, Level, Security};
use nix::unistd::{Uid, User};

pub(crate) const DOMAIN: &str = "eyrie.local";
const HTTP_PORT: u16 = 9680;

/// It listens on loopback only, and stays in the foreground until Ctrl-C.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to keep the config, the key and the accounts [default: ~/.local/state/eyrie]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,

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

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = state_folder(args.dir, args.demo)?;
    let lock = File::open(&folder)?;
    lock.try_lock().map_err(|_| anyhow!("another `eyrie up` is using {}; stop it, or give --dir", folder.display()))?;
    let taken = || format!("cannot listen on port {}; choose another with --port, or any with --port 0", args.port);
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).with_context(taken)?.local_addr()?.port();

    let (config, worker) = (folder.join("condor_config"), worker_config(&folder, port));
    let write = |path: &Path, text| fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    let usual_is_free = args.port != 0 && TcpListener::bind((Ipv4Addr::LOCALHOST, HTTP_PORT)).is_ok();
    let mut knobs = format!(
        "EYRIE_HTTP_ADDRESS = 127.0.0.1:{}\n",
        args.http_port.unwrap_or(if usual_is_free { HTTP_PORT } else { 0 })
    );
    if args.demo {
        knobs += crate::demo::MANAGER_CONFIG;
    }
    write(&config, manager_config(&folder, port, &knobs))?;
    write(&folder.join("worker.conf"), worker.clone())?;
    make_credentials(&Source::file(&config), &folder.join("worker-tokens"))?;

    let mut demo = None;
    crate::serve::run_own(config.clone(), |dashboard| {
        demo = args.demo.then(|| crate::demo::start(&config)).transpose()?;
        let kind = if args.demo { ", with simulated glideins and jobs" } else { "" };
        let dashboard = dashboard.map_or(String::new(), |address| format!("Its dashboard is at http://{address}/\n\n"));
        let quoted = config.display().to_string().replace('\'', r"'\''");
        let indented: String = worker.lines().map(|line| format!("    {line}\n")).collect();
        Ok(writeln!(
            io::stdout(),
            "\nEyrie is up on 127.0.0.1:{port}{kind}. Ctrl-C stops it.\n\n{dashboard}\
             To reach it with `eyrie status` or `condor_status`, in another terminal:\n\n    \
             export CONDOR_CONFIG='{quoted}'\n\n\
             To join an HTCondor worker on this machine, add this to its config (it is also in {}):\n\n{indented}",
            folder.join("worker.conf").display()
        )?)
    })
}

fn state_folder(chosen: Option<PathBuf>, is_demo: bool) -> anyhow::Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let usual = state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).map(|state| state.join("eyrie"));
    let folder =
        std::path::absolute(chosen.or(usual).context("there is no home folder to keep state in; give --dir")?)?;
    let folder = if is_demo { folder.join("demo") } else { folder };
    let fits_a_config =
        folder.to_str().is_some_and(|text| !text.contains(['$', '\n', '\r']) && !text.ends_with([' ', '\\']));
    ensure!(fits_a_config, "a config file cannot name {folder:?}; give a --dir without $ or line breaks");
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}; give another --dir", folder.display()))?;
    Ok(folder)
}

fn manager_config(folder: &Path, port: u16, knobs: &str) -> String {
    let owner = User::from_uid(Uid::current()).ok().flatten().map_or("condor".into(), |user| user.name);
    format!(
        "\
# `eyrie up` writes this file at each start. Put your own settings in local.conf, beside it.
LOCAL_DIR = {folder}
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR
CONDOR_HOST = 127.0.0.1
BIND_ALL_INTERFACES = false
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/keys
{pool}\
ALLOW_WRITE = *@{DOMAIN}
ALLOW_ADMINISTRATOR = {owner}@{DOMAIN}, condor@{DOMAIN}, condor@password
ALLOW_NEGOTIATOR = $(ALLOW_ADMINISTRATOR)
ALLOW_DAEMON = $(ALLOW_ADMINISTRATOR), worker@{DOMAIN}
NEGOTIATOR_CYCLE_DELAY = 1
{knobs}\
include ifexist : $(LOCAL_DIR)/local.conf
",
        folder = folder.display(),
        pool = pool_config(port),
    )
}

fn worker_config(folder: &Path, port: u16) -> String {
    format!(
        "\
DAEMON_LIST = MASTER, STARTD, SCHEDD
SHARED_PORT_PORT = 0
{pool}\
ALLOW_WRITE = *@{DOMAIN}
# The token must belong to the user who starts condor_master: copy it if that is someone else.
SEC_TOKEN_DIRECTORY = {folder}/worker-tokens
",
        folder = folder.display(),
        pool = pool_config(port),
    )
}

/// What the manager and its workers have in common.
fn pool_config(port: u16) -> String {
    format!(
        "\
COLLECTOR_HOST = 127.0.0.1:{port}
NETWORK_INTERFACE = 127.0.0.1
ENABLE_IPV6 = false
UID_DOMAIN = {DOMAIN}
TRUST_DOMAIN = {DOMAIN}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS, FS
SEC_READ_AUTHENTICATION = OPTIONAL
SEC_CLIENT_AUTHENTICATION = OPTIONAL
ALLOW_READ = *
"
    )
}

/// The pool's signing key, which stays from one start to the next, and a token for workers.
fn make_credentials(source: &Source, tokens: &Path) -> anyhow::Result<()> {
    let settings = eyrie_security::Settings::read(&Config::load(source, "COLLECTOR", None)?)?;
    let key = settings.pool_key_file().context("SEC_TOKEN_POOL_SIGNING_KEY_FILE is empty")?;
    eyrie_security::create_key(key).with_context(|| format!("cannot make the key {}", key.display()))?;
    let scopes = [Level::AdvertiseMaster, Level::AdvertiseStartd, Level::AdvertiseSchedd];
    let grant = Grant { user: &format!("worker@{DOMAIN}"), key: "POOL", scopes: &scopes, seconds: None };
    let token = Security::new(settings, eyrie_daemon::now).mint(&grant)?;
    fs::create_dir_all(tokens)?;
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(tokens.join("worker"));
    file.and_then(|mut file| writeln!(file, "{token}"))
        .with_context(|| format!("cannot write a token in {}", tokens.display()))
}
