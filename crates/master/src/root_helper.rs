//! The root helper: a second process, which stays root so that the one that faces the network need not.
//!
//! It reads key files, and starts and signals the master's children. It takes no orders about what those are: it reads
//! the config itself, so whoever took over the master could still run nothing else as root. `ps` shows it as
//! `eyrie keeper`.

mod protocol;
mod service;

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::Arc;

use eyrie_security::{KeyReadError, KeyReader};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tracing::error;

use crate::log::StderrUse;
pub(crate) use protocol::ChildInheritance;
use protocol::{HelperAnswer, HelperRequest};
pub use service::run_root_helper;

/// The master's side of the root helper, which stops its children and exits when the last clone is dropped or the
/// master dies.
#[derive(Clone)]
pub(crate) struct RootHelper(Arc<Mutex<HelperPipes>>);

struct HelperPipes {
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

/// What the root helper must share with the master, so that it and the children read the same config and log alike.
#[derive(Clone, Default)]
pub(crate) struct RootHelperSetup {
    /// Added to the environment of the root helper, and so of every child.
    pub(crate) variables: Vec<(String, OsString)>,
    /// The master's `-local-name`.
    pub(crate) local_name: Option<String>,
    pub(crate) stderr: StderrUse,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RootHelperError {
    #[error("Eyrie's root helper, `eyrie keeper`, has gone; restart Eyrie")]
    Gone,
    /// The root helper's own words for why it did not do what it was asked.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Encoding(#[from] serde_json::Error),
}

impl RootHelper {
    /// `key_paths` are the files and folders that it may be asked to read.
    pub(crate) fn start(setup: &RootHelperSetup, key_paths: Vec<PathBuf>) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("eyrie").arg("keeper").envs(setup.variables.iter().cloned());
        if let Some(local_name) = &setup.local_name {
            command.arg(format!("--local-name={local_name}"));
        }
        command.env_remove("CONDOR_INHERIT").env_remove("CONDOR_PRIVATE_INHERIT");
        if setup.stderr == StderrUse::LinesWithoutFile {
            command.stderr(Stdio::null());
        }
        // It gets a process group of its own, so that Ctrl-C leaves the order of stopping to the master.
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let (requests, answers) = process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let helper = Self(Arc::new(Mutex::new(HelperPipes { requests, answers: BufReader::new(answers) })));

        // Without the root helper nobody can authenticate, and only a fresh start brings root back.
        let handles = Arc::downgrade(&helper.0);
        std::thread::Builder::new().name("root-helper".into()).spawn(move || {
            if let Ok(status) = process.wait()
                && handles.strong_count() > 0
            {
                error!("Eyrie stops, since its keeper process has ended ({status}); start Eyrie again");
                std::process::exit(1);
            }
        })?;
        helper.ask_blocking::<()>(&HelperRequest::PermitKeys(key_paths)).map_err(io::Error::other)?;
        Ok(helper)
    }

    /// Starts the daemon of this name in `DAEMON_LIST`, and gives its process id.
    pub(crate) async fn start_child(&self, name: &str, inheritance: ChildInheritance) -> Result<u32, RootHelperError> {
        self.ask(HelperRequest::StartChild { name: name.into(), inheritance }).await
    }

    pub(crate) async fn signal_child(&self, name: &str, signal: Signal) -> Result<(), RootHelperError> {
        self.ask(HelperRequest::SignalChild { name: name.into(), signal: signal as i32 }).await
    }

    /// Gives the child's exit status, or `None` while it runs.
    pub(crate) async fn reap_child(&self, name: &str) -> Result<Option<ExitStatus>, RootHelperError> {
        let wait_status: Option<i32> = self.ask(HelperRequest::ReapChild(name.into())).await?;
        Ok(wait_status.map(ExitStatus::from_raw))
    }

    async fn ask<T: DeserializeOwned + Send + 'static>(&self, request: HelperRequest) -> Result<T, RootHelperError> {
        let helper = self.clone();
        eyrie_host::spawn_blocking(move || helper.ask_blocking(&request)).await.unwrap_or(Err(RootHelperError::Gone))
    }

    fn ask_blocking<T: DeserializeOwned>(&self, request: &HelperRequest) -> Result<T, RootHelperError> {
        let question = serde_json::to_string(request)? + "\n";
        let mut line = String::new();
        let mut pipes = self.0.lock();
        pipes.requests.write_all(question.as_bytes()).map_err(|_| RootHelperError::Gone)?;
        pipes.answers.read_line(&mut line).map_err(|_| RootHelperError::Gone)?;
        match serde_json::from_str(&line) {
            Ok(HelperAnswer::Done(value)) => Ok(value),
            Ok(HelperAnswer::Failed(why)) => Err(RootHelperError::Failed(why)),
            Err(_) => Err(RootHelperError::Gone),
        }
    }
}

impl KeyReader for RootHelper {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, KeyReadError> {
        self.ask_blocking(&HelperRequest::ReadKey { path: path.into(), is_secret })
            .map_err(|why| KeyReadError::Other(why.to_string()))
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        self.ask_blocking(&HelperRequest::ListKeys(folder.into())).unwrap_or_default()
    }
}
