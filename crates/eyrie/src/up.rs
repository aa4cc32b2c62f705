//! `eyrie up`: a pool with no config. It writes one, and then does what `eyrie serve` does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use eyrie_config::{Config, ConfigSource};
use eyrie_security::{AccessLevel, Security, TokenSpec};
use nix::unistd::{Uid, User};

use crate::workspace::Workspace;

pub(crate) const DOMAIN: &str = "eyrie.local";
const HTTP_PORT: u16 = 9680;
/// Root may submit. Its jobs run as another user, who cannot reach its files, so those are always transferred.
const FOR_ROOT: &str = "\
CONDOR_IDS = 0.0
FS_ROOT_TO_CONDOR = false
EYRIE_ROOT_MAY_SUBMIT = true
STARTD.FILESYSTEM_DOMAIN = jobs.invalid
";
/// Without root the pool is its owner's alone. Other users of the host get no name in it, unless they have a token.
const FOR_ONE_USER: &str = "\
CERTIFICATE_MAPFILE = $(LOCAL_DIR)/local-users.map
CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS = true
EYRIE_HTTP_OWNER_ONLY = true
EYRIE_ISOLATE_REMOTE_JOBS = true
";

/// It is the manager, the schedd and a worker, and stays in the foreground until Ctrl-C.
#[derive(clap::Args)]
pub(crate) struct Args {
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

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    eyrie_master::reset_umask_and_descriptors();
    let folder = state_folder(args.dir, args.demo)?;
    let lock = File::open(&folder)?;
    lock.try_lock().map_err(|_| anyhow!("another `eyrie up` is using {}; stop it, or give --dir", folder.display()))?;
    ensure!(!args.listen.is_unspecified(), "--listen needs the one address at which other machines reach this one");
    let taken = || {
        format!(
            "cannot listen on port {} of {}; choose another with --port, or any with --port 0",
            args.port, args.listen
        )
    };
    let port = TcpListener::bind((args.listen, args.port)).with_context(taken)?.local_addr()?.port();
    let place = SocketAddrV4::new(args.listen, port);

    let config = folder.join("condor_config");
    let worker = worker_config(&folder, place);
    let write = |path: &Path, text| fs::write(path, text).with_context(|| format!("cannot write {}", path.display()));
    let usual_is_free = args.port != 0 && TcpListener::bind((Ipv4Addr::LOCALHOST, HTTP_PORT)).is_ok();
    let mut knobs = format!(
        "EYRIE_HTTP_ADDRESS = 127.0.0.1:{}\n",
        args.http_port.unwrap_or(if usual_is_free { HTTP_PORT } else { 0 })
    );
    // The jobs' user cannot enter root's home.
    let workspace = Uid::current().is_root().then(|| Workspace::new(&std::env::temp_dir())).transpose();
    let workspace = workspace.context("cannot make a folder for jobs; set TMPDIR to one that anyone may enter")?;
    knobs.extend(workspace.iter().map(|it| format!("{FOR_ROOT}EXECUTE = {}\n", it.execute().display())));
    if workspace.is_none() {
        knobs.push_str(FOR_ONE_USER);
        write(&folder.join("local-users.map"), local_users())?;
        // Under root, other users need the schedd's address and their spooled files from there.
        make_private(&folder.join("spool"))?;
    }
    // The logs tell of every user's jobs.
    make_private(&folder.join("log"))?;
    // Only what exists when a job starts can be hidden from it.
    make_private(&folder.join("annexes"))?;
    if args.demo {
        knobs.extend(["DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR\n", crate::demo::MANAGER_CONFIG]);
    }
    write(&config, manager_config(&folder, place, &knobs))?;
    write(&folder.join("worker.conf"), worker)?;
    let source = ConfigSource::file(&config);
    let token = folder.join("glidein.token");
    make_credentials(&source, &folder.join("worker-tokens/worker"), &token)?;
    let schedd = schedd_address_file(&source)?;
    schedd.iter().for_each(|stale| _ = fs::remove_file(stale));

    let mut demo = None;
    eyrie_master::run_personal_pool(config.clone(), |dashboard| {
        demo = args.demo.then(|| crate::demo::start(&config)).transpose()?;
        // So that a submit may follow the greeting at once.
        let deadline = Instant::now() + Duration::from_secs(30);
        while schedd.as_ref().is_some_and(|file| !file.exists()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        if schedd.as_ref().is_some_and(|file| !file.exists()) {
            tracing::error!("the schedd has not started, so no job can be submitted yet; the lines above say why");
        }
        let kind = if args.demo { ", with simulated glideins and jobs" } else { "" };
        let dashboard = dashboard.map_or(String::new(), |address| format!("Its dashboard is at http://{address}/\n\n"));
        let quoted = |path: &Path| shell_words::quote(&path.to_string_lossy()).into_owned();
        let first = if args.demo { "eyrie status" } else { "eyrie submit --wait -- echo hello" };
        let join = match place.ip().is_loopback() {
            true => {
                "To let other machines join, start it with --listen and this one's address. A glidein here can join with"
            }
            false => "To add a machine, copy the token to it and run",
        };
        Ok(writeln!(
            io::stdout(),
            "\nEyrie is up on {place}{kind}. Ctrl-C stops it.\n\n{dashboard}\
             To use it, in another terminal:\n\n    export CONDOR_CONFIG={}\n    {first}\n\n\
             {join}:\n\n    eyrie glidein --pool {place} --token {}\n\n\
             An HTCondor worker can join with the config in {}\n",
            quoted(&config),
            quoted(&token),
            folder.join("worker.conf").display()
        )?)
    })
}

/// `None` if `local.conf` has taken the schedd away.
fn schedd_address_file(source: &ConfigSource) -> anyhow::Result<Option<PathBuf>> {
    let config = Config::load(source, "MASTER", None)?;
    let is_listed = config.list("DAEMON_LIST")?.iter().any(|name| name.eq_ignore_ascii_case("SCHEDD"));
    Ok(config.optional("SCHEDD_ADDRESS_FILE")?.filter(|_| is_listed))
}

fn state_folder(chosen: Option<PathBuf>, is_demo: bool) -> anyhow::Result<PathBuf> {
    let folder = std::path::absolute(
        chosen
            .or_else(eyrie_client::default_state_folder)
            .context("there is no home folder to keep state in; give --dir")?,
    )?;
    let folder = if is_demo { folder.join("demo") } else { folder };
    let fits_a_config =
        folder.to_str().is_some_and(|text| !text.contains(['$', '"', '\n', '\r']) && !text.ends_with([' ', '\\']));
    ensure!(
        fits_a_config,
        "a config file cannot name {folder:?}; give a --dir without $, double quotes or line breaks"
    );
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}; give another --dir", folder.display()))?;
    Ok(folder)
}

fn make_private(folder: &Path) -> anyhow::Result<()> {
    let made = fs::create_dir_all(folder).and_then(|()| fs::set_permissions(folder, PermissionsExt::from_mode(0o700)));
    made.with_context(|| format!("cannot make {} private; give another --dir", folder.display()))
}

fn owner() -> String {
    User::from_uid(Uid::current()).ok().flatten().map_or("condor".into(), |user| user.name)
}

/// The map file for users who prove their name through the file system. Root does so as `condor`, or as the owner.
fn local_users() -> String {
    let known = [owner(), "condor".into()].map(|name| format!("FS \"{name}\" \"{name}\"\n"));
    known.concat() + "FS /(.*)/ \\1@unmapped\n"
}

fn manager_config(folder: &Path, place: SocketAddrV4, knobs: &str) -> String {
    let owner = owner();
    format!(
        "\
# `eyrie up` writes this file at each start. Put your own settings in local.conf, beside it.
LOCAL_DIR = {folder}
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD, STARTD
CONDOR_HOST = {ip}
NETWORK_INTERFACE = {ip}
BIND_ALL_INTERFACES = false
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/keys
{pool}\
ALLOW_WRITE = *@{DOMAIN}
ALLOW_ADMINISTRATOR = {owner}@{DOMAIN}, condor@{DOMAIN}, condor@password
ALLOW_NEGOTIATOR = $(ALLOW_ADMINISTRATOR)
ALLOW_DAEMON = $(ALLOW_ADMINISTRATOR), worker@{DOMAIN}
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD.SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SCHEDD.DENY_READ = worker@{DOMAIN}
EYRIE_PRIVATE_JOBS = true
MachineMaxVacateTime = 20
FILETRANSFER_PLUGINS =
EYRIE_HIDE_FROM_JOBS = \"$(LOCAL_DIR)/worker-tokens\", \"$(LOCAL_DIR)/glidein.token\", \"$(LOCAL_DIR)/annexes\"
{knobs}\
include ifexist : $(LOCAL_DIR)/local.conf
",
        folder = folder.display(),
        ip = place.ip(),
        pool = pool_config(place),
    )
}

fn worker_config(folder: &Path, place: SocketAddrV4) -> String {
    format!(
        "\
DAEMON_LIST = MASTER, STARTD, SCHEDD
SHARED_PORT_PORT = 0
{interface}{pool}\
ALLOW_WRITE = *@{DOMAIN}
# The token must belong to the user who starts condor_master: copy it if that is someone else.
SEC_TOKEN_DIRECTORY = {folder}/worker-tokens
",
        folder = folder.display(),
        interface = if place.ip().is_loopback() { "NETWORK_INTERFACE = 127.0.0.1\n" } else { "" },
        pool = pool_config(place),
    )
}

/// What the manager and its workers have in common.
fn pool_config(place: SocketAddrV4) -> String {
    format!(
        "\
COLLECTOR_HOST = {place}
ENABLE_IPV6 = false
UID_DOMAIN = {DOMAIN}
TRUST_DOMAIN = {DOMAIN}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS, FS
SEC_READ_AUTHENTICATION = REQUIRED
SEC_CLIENT_AUTHENTICATION = OPTIONAL
ALLOW_READ = *@{DOMAIN}, condor@password
"
    )
}

/// The pool's signing key, which stays from one start to the next, and tokens for HTCondor's workers and for glideins.
fn make_credentials(source: &ConfigSource, worker: &Path, glidein: &Path) -> anyhow::Result<()> {
    let settings = eyrie_security::SecuritySettings::read(&Config::load(source, "COLLECTOR", None)?)?;
    let key = settings.pool_key_file().context("SEC_TOKEN_POOL_SIGNING_KEY_FILE is empty")?;
    eyrie_security::create_key(key).with_context(|| format!("cannot make the key {}", key.display()))?;
    let security = Security::new(settings, eyrie_host::now);
    let all = [AccessLevel::AdvertiseStartd, AccessLevel::AdvertiseMaster, AccessLevel::AdvertiseSchedd];
    for (path, scopes) in [(worker, &all[..]), (glidein, &all[..1])] {
        let token =
            security.mint(&TokenSpec { user: &format!("worker@{DOMAIN}"), key: "POOL", scopes, seconds: None })?;
        let file = fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| File::options().write(true).create(true).truncate(true).mode(0o600).open(path));
        file.and_then(|mut file| writeln!(file, "{token}"))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
