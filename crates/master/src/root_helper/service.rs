//! The keeper's own side.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Component, Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use eyrie_config::{Config, ConfigSource};
use eyrie_security::{KeyReader, OwnRightsReader};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, User};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::HelperRequest;
use crate::daemon_list::{COLLECTOR, DaemonListEntry, MASTER, NEGOTIATOR};
use crate::endpoint::HostEndpoints;
use crate::process::WARNING_SIGNALS;

/// How long daemons get to stop once their master has gone.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct RootHelperService {
    permitted: Option<Vec<PathBuf>>,
    children: HashMap<String, Child>,
}

pub fn run() -> anyhow::Result<ExitCode> {
    outlive_signals()?;
    let mut service = RootHelperService::default();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let answer = serde_json::from_str(&line).map_err(Into::into).and_then(|request| service.answer(request));
        if writeln!(io::stdout(), "{}", json!(answer.map_err(|why| format!("{why:#}")))).is_err() {
            break;
        }
    }
    service.children.values().for_each(|child| _ = kill(pid(child), Signal::SIGQUIT));
    let deadline = Instant::now() + GRACE;
    for child in service.children.values_mut() {
        while child.try_wait()?.is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }
        let _ = killpg(pid(child), Signal::SIGKILL);
    }
    Ok(ExitCode::SUCCESS)
}

impl RootHelperService {
    fn answer(&mut self, request: HelperRequest) -> anyhow::Result<Value> {
        Ok(match request {
            HelperRequest::Permit(paths) => {
                ensure!(self.permitted.is_none(), "the list of files is fixed");
                self.permitted = Some(paths);
                json!(())
            }
            HelperRequest::Read { path, is_secret } => {
                json!(OwnRightsReader.read(self.check(&path)?, is_secret).map_err(|why| anyhow!(why))?)
            }
            HelperRequest::List(folder) => json!(OwnRightsReader.list(self.check(&folder)?)),
            HelperRequest::Start { name, inherit, family, cookie } => {
                ensure!(!self.children.contains_key(&name), "it is running already");
                let child = start(&name, inherit, family, cookie)?;
                json!(self.children.entry(name).or_insert(child).id())
            }
            HelperRequest::Signal { name, signal } => json!(kill(pid(self.child(&name)?), Signal::try_from(signal)?)?),
            HelperRequest::Poll(name) => {
                let status = self.child(&name)?.try_wait()?;
                if let Some(child) = status.and_then(|_| self.children.remove(&name)) {
                    // What it left behind, such as its procd, would get in the way of the next.
                    let _ = killpg(pid(&child), Signal::SIGKILL);
                }
                json!(status.map(ExitStatusExt::into_raw))
            }
        })
    }

    fn child(&mut self, name: &str) -> anyhow::Result<&mut Child> {
        self.children.get_mut(name).context("it is not running")
    }

    fn check<'a>(&mut self, path: &'a Path) -> anyhow::Result<&'a Path> {
        let is_within = |permitted: &PathBuf| {
            path.strip_prefix(permitted)
                .is_ok_and(|rest| rest.components().all(|part| matches!(part, Component::Normal(_))))
        };
        let permitted = self.permitted.get_or_insert_default();
        if !permitted.iter().any(is_within) {
            // A reconfig may have named it.
            let source = ConfigSource::from_process();
            for subsystem in [MASTER, COLLECTOR, NEGOTIATOR] {
                permitted.extend(
                    eyrie_security::SecuritySettings::read(&Config::load(&source, subsystem, None)?)?.vault_paths(),
                );
            }
            permitted.sort();
            permitted.dedup();
        }
        ensure!(
            permitted.iter().any(is_within),
            "{} was not in the config when Eyrie started; restart it",
            path.display()
        );
        Ok(path)
    }
}

fn start(name: &str, inherit: String, family: Option<String>, cookie: String) -> anyhow::Result<Child> {
    let master = Config::load(&ConfigSource::from_process(), MASTER, None)?;
    let entries = DaemonListEntry::all(&master)?;
    let entry =
        entries.iter().find(|entry| entry.name == name && !entry.is_played).context("it is not in DAEMON_LIST")?;
    let program =
        entry.program.as_ref().with_context(|| format!("the knob {name} must give the path of its program"))?;

    let program = if entry.is_apart { Path::new("/proc/self/exe") } else { program };
    let mut command = Command::new(program);
    match entry.is_apart {
        true => command.arg0("eyrie").arg(entry.subsystem.unwrap_or_default().to_lowercase()),
        false => command.arg0(program.file_name().unwrap_or_default()),
    };
    command.envs(entry.environment.iter().cloned());
    if entry.is_condor {
        let host = HostEndpoints::read(&master, entries.iter().find(|entry| entry.name == COLLECTOR))?;
        let place = host.place(entry, &master)?;
        let lacks = |flag| entry.option(&[flag]).is_none();
        command.arg("-f");
        command.args(
            entry.local_name().filter(|_| lacks("-local-name")).into_iter().flat_map(|name| ["-local-name", name]),
        );
        command.args(place.sock.iter().filter(|_| lacks("-sock")).flat_map(|sock| ["-sock", sock]));
        if let Some(port) = place.port.filter(|port| *port != 0 && place.sock.is_none()) {
            command.args(["-p", &port.to_string()]).env("_CONDOR_USE_SHARED_PORT", "false");
        }
        command.env("CONDOR_INHERIT", inherit).env("CONDOR_PRIVATE_SHARED_PORT_COOKIE", cookie);
        command.envs(family.map(|claim| ("CONDOR_PRIVATE_INHERIT", format!("FamilySessionKey:{claim}"))));
    }
    if let Some(user) = master.get(&format!("{name}_USERID"))? {
        let user = User::from_name(&user)?.with_context(|| format!("{name}_USERID names no user"))?;
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command.args(&entry.arguments).stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
    command
        .spawn()
        .with_context(|| format!("cannot run {}; install it, or take {name} out of DAEMON_LIST", program.display()))
}

fn pid(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

/// A service manager signals every process, and the master needs this one to stop in good order.
/// The signals are caught and not ignored, since stock daemons would inherit that.
fn outlive_signals() -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _inside = runtime.enter();
    let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()];
    kinds.into_iter().chain(WARNING_SIGNALS).try_for_each(|kind| signal(kind).map(drop))
}
