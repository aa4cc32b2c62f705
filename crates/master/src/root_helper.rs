//! The keeper: a second process, which stays root so that the one that faces the network need not.
//!
//! It reads key files, and starts and signals stock daemons. It takes no orders about what those are: it reads
//! the config itself, so whoever took over the other process could still run nothing else as root.

mod service;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;

use eyrie_security::KeyReader;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use service::run;

/// One a line, in JSON. Each is answered with one line that holds a `Result`.
#[derive(Serialize, Deserialize)]
pub(super) enum HelperRequest {
    /// Sent first, while the sender is still root: the files and folders that it may read later.
    Permit(Vec<PathBuf>),
    Read {
        path: PathBuf,
        is_secret: bool,
    },
    List(PathBuf),
    /// Gives the process id. The rest is what a master passes to its children in their environment.
    Start {
        name: String,
        inherit: String,
        family: Option<String>,
        cookie: String,
    },
    Signal {
        name: String,
        signal: i32,
    },
    /// Gives the wait status, once the daemon has exited.
    Poll(String),
}

/// The keeper stops its daemons and exits when the last clone is dropped, or this process dies.
#[derive(Clone)]
pub(super) struct RootHelper(Arc<Mutex<HelperPipes>>);

struct HelperPipes {
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl RootHelper {
    /// `config` overrides `CONDOR_CONFIG`.
    pub(super) fn start(config: Option<&Path>, permitted: Vec<PathBuf>) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("eyrie").arg("keeper").envs(config.map(|file| ("CONDOR_CONFIG", file)));
        command.env_remove("CONDOR_INHERIT").env_remove("CONDOR_PRIVATE_INHERIT");
        // In a group of its own, so that Ctrl-C leaves the order of stopping to the master.
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let (requests, answers) = process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let keeper = Self(Arc::new(Mutex::new(HelperPipes { requests, answers: BufReader::new(answers) })));
        let users = Arc::downgrade(&keeper.0);
        // Without it nobody can authenticate, and only a fresh start brings root back.
        std::thread::Builder::new().name("keeper".into()).spawn(move || {
            if let Some(status) = process.wait().ok().filter(|_| users.strong_count() > 0) {
                tracing::error!("Eyrie stops, since its keeper process has ended ({status}); start Eyrie again");
                std::process::exit(1);
            }
        })?;
        keeper.ask::<()>(&HelperRequest::Permit(permitted)).map_err(io::Error::other)?;
        Ok(keeper)
    }

    /// It waits for the answer.
    pub(super) fn ask<T: DeserializeOwned>(&self, request: &HelperRequest) -> Result<T, String> {
        let mut pipes = self.0.lock();
        let mut answer = String::new();
        let line = serde_json::to_string(request).map_err(|error| error.to_string())? + "\n";
        let exchanged = pipes.requests.write_all(line.as_bytes()).and_then(|()| pipes.answers.read_line(&mut answer));
        let answer = exchanged.ok().and_then(|_| serde_json::from_str(&answer).ok());
        answer.unwrap_or(Err("Eyrie's keeper process has gone; restart Eyrie".into()))
    }
}

impl KeyReader for RootHelper {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String> {
        self.ask(&HelperRequest::Read { path: path.into(), is_secret })
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        self.ask(&HelperRequest::List(folder.into())).unwrap_or_default()
    }
}
