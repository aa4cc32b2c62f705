//! The root helper's own side: it answers the master's requests, one at a time, until the master has gone.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Component, Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use eyrie_config::{Config, ConfigSource};
use eyrie_security::{KeyReader, OwnRightsReader, SecuritySettings};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, User};
use serde_json::{Value, json};

use super::protocol::{ChildInheritance, HelperAnswer, HelperRequest};
use crate::daemon_list::{COLLECTOR, DaemonListEntry, MASTER, NEGOTIATOR, RunsAs, flag_value};
use crate::endpoint::{Endpoint, HostEndpoints};
use crate::process::set_process_name;
use crate::signals::outlive_signals;

/// How long the children get to stop once their master has gone.
const ORPHAN_STOP_TIMEOUT: Duration = Duration::from_secs(30);

struct RootHelperService {
    /// The master's `-local-name`.
    local_name: Option<String>,
    /// The files and folders that the master may have read; `None` until it has said which.
    key_paths: Option<Vec<PathBuf>>,
    /// By their names in `DAEMON_LIST`.
    children: HashMap<String, Child>,
}

/// Serves the master at the other end of standard input and output. `local_name` is that master's `-local-name`.
pub fn run_root_helper(local_name: Option<String>) -> anyhow::Result<ExitCode> {
    set_process_name("eyrie-keeper");
    outlive_signals()?;
    let mut service = RootHelperService { local_name, key_paths: None, children: HashMap::new() };
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let answer = match service.answer(&line) {
            Ok(value) => HelperAnswer::Done(value),
            Err(why) => HelperAnswer::Failed(format!("{why:#}")),
        };
        if writeln!(io::stdout(), "{}", json!(answer)).is_err() {
            break;
        }
    }
    service.stop_children()?;
    Ok(ExitCode::SUCCESS)
}

impl RootHelperService {
    fn answer(&mut self, request: &str) -> anyhow::Result<Value> {
        Ok(match serde_json::from_str(request)? {
            HelperRequest::PermitKeys(paths) => {
                ensure!(self.key_paths.is_none(), "the list of files is fixed");
                self.key_paths = Some(paths);
                Value::Null
            }
            HelperRequest::ReadKey { path, is_secret } => {
                self.check_permitted(&path)?;
                json!(OwnRightsReader.read(&path, is_secret).map_err(|why| anyhow!(why))?)
            }
            HelperRequest::ListKeys(folder) => {
                self.check_permitted(&folder)?;
                json!(OwnRightsReader.list(&folder))
            }
            HelperRequest::StartChild { name, inheritance } => {
                ensure!(!self.children.contains_key(&name), "it is running already");
                let child = spawn_child(&self.load_config(MASTER)?, &name, inheritance)?;
                json!(self.children.entry(name).or_insert(child).id())
            }
            HelperRequest::SignalChild { name, signal } => {
                kill(pid_of(self.child(&name)?), Signal::try_from(signal)?)?;
                Value::Null
            }
            HelperRequest::ReapChild(name) => json!(self.reap(&name)?.map(ExitStatus::into_raw)),
        })
    }

    fn child(&mut self, name: &str) -> anyhow::Result<&mut Child> {
        self.children.get_mut(name).context("it is not running")
    }

    fn reap(&mut self, name: &str) -> anyhow::Result<Option<ExitStatus>> {
        let child = self.child(name)?;
        let Some(status) = child.try_wait()? else { return Ok(None) };
        kill_leftovers(child);
        self.children.remove(name);
        Ok(Some(status))
    }

    fn stop_children(mut self) -> io::Result<()> {
        for child in self.children.values() {
            // A child that cannot be signalled is killed below, or has exited already.
            let _ = kill(pid_of(child), Signal::SIGQUIT);
        }
        let deadline = Instant::now() + ORPHAN_STOP_TIMEOUT;
        for child in self.children.values_mut() {
            while child.try_wait()?.is_none() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(50));
            }
            kill_leftovers(child);
        }
        Ok(())
    }

    /// Fails unless the path is a key's by the config as it was at the start, or as it is now.
    fn check_permitted(&mut self, path: &Path) -> anyhow::Result<()> {
        let leads_to_path = |permitted: &PathBuf| {
            let rest = path.strip_prefix(permitted);
            rest.is_ok_and(|rest| rest.components().all(|component| matches!(component, Component::Normal(_))))
        };
        if self.key_paths.get_or_insert_default().iter().any(leads_to_path) {
            return Ok(());
        }
        // A reconfig may have named it.
        let mut configured = Vec::new();
        for subsystem in [MASTER, COLLECTOR, NEGOTIATOR] {
            configured.extend(SecuritySettings::read(&self.load_config(subsystem)?)?.key_reader_paths());
        }
        let key_paths = self.key_paths.get_or_insert_default();
        key_paths.extend(configured);
        key_paths.sort();
        key_paths.dedup();
        let is_permitted = key_paths.iter().any(leads_to_path);
        ensure!(is_permitted, "{} was not in the config when Eyrie started; restart it", path.display());
        Ok(())
    }

    fn load_config(&self, subsystem: &str) -> anyhow::Result<Config> {
        let local_name = if subsystem == MASTER { self.local_name.as_deref() } else { None };
        Ok(Config::load(&ConfigSource::from_process(), subsystem, local_name)?)
    }
}

fn spawn_child(master: &Config, name: &str, inheritance: ChildInheritance) -> anyhow::Result<Child> {
    let entries = DaemonListEntry::all(master)?;
    let entry = entries.iter().find(|entry| entry.name == name && entry.runs_as != RunsAs::InProcess);
    let entry = entry.context("it is not in DAEMON_LIST")?;
    let program =
        entry.program.as_ref().with_context(|| format!("the knob {name} must give the path of its program"))?;

    let mut command;
    if entry.runs_as == RunsAs::EyrieChild {
        command = Command::new("/proc/self/exe");
        command.arg0("eyrie").arg(entry.subsystem.unwrap_or_default().to_lowercase());
    } else {
        command = Command::new(program);
        command.arg0(program.file_name().unwrap_or_default());
    }
    command.envs(entry.environment.iter().cloned());
    if entry.uses_daemon_core {
        let endpoint = HostEndpoints::read(master, &entries)?.endpoint_of(entry, master)?;
        add_daemon_core_flags(&mut command, entry, &endpoint);
        command.env("CONDOR_INHERIT", inheritance.condor_inherit);
        command.env("CONDOR_PRIVATE_SHARED_PORT_COOKIE", inheritance.shared_port_cookie);
        if let Some(claim) = inheritance.family_session {
            command.env("CONDOR_PRIVATE_INHERIT", format!("FamilySessionKey:{claim}"));
        }
    }
    if let Some(user) = master.get(&format!("{name}_USERID"))? {
        let user = User::from_name(&user)?.with_context(|| format!("{name}_USERID names no user"))?;
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    // Standard output is the pipe to the master, which no child may write into.
    command.args(&entry.arguments).stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
    command.spawn().with_context(|| {
        format!("cannot run {}; install it, or take {name} out of DAEMON_LIST", command.get_program().display())
    })
}

/// Tells the child to stay in the foreground, and its name and endpoint unless its `_ARGS` do.
fn add_daemon_core_flags(command: &mut Command, entry: &DaemonListEntry, endpoint: &Endpoint) {
    command.arg("-f");
    for (flag, value) in [("-local-name", entry.local_name()), ("-sock", endpoint.sock.as_deref())] {
        if let Some(value) = value
            && flag_value(&entry.arguments, &[flag]).is_none()
        {
            command.args([flag, value]);
        }
    }
    if let Endpoint { port: Some(port @ 1..), sock: None } = endpoint {
        command.args(["-p", &port.to_string()]).env("_CONDOR_USE_SHARED_PORT", "false");
    }
}

/// Kills the child's process group. What it left behind, such as its procd, would get in the way of the next.
fn kill_leftovers(child: &Child) {
    // Usually the group is empty, which is an error to the kernel.
    let _ = killpg(pid_of(child), Signal::SIGKILL);
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}
