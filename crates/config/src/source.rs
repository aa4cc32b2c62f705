//! Where config comes from.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use crate::KnobOrigin;
use crate::network::HostNetwork;
use crate::platform::HostPlatform;

/// Where config comes from. Cheap to clone; clones share what was detected about the host.
#[derive(Clone)]
pub struct ConfigSource(Arc<SourceState>);

#[derive(Clone)]
struct SourceState {
    root: RootConfig,
    environment: BTreeMap<String, String>,
    platform: Arc<OnceLock<HostPlatform>>,
    network: Arc<OnceLock<HostNetwork>>,
    asked: Option<Arc<Mutex<BTreeSet<String>>>>,
    /// By upper-case name. `None` leaves the knob unset.
    replaced: BTreeMap<String, Option<String>>,
    skipped: Vec<KnobOrigin>,
}

#[derive(Clone)]
pub(crate) enum RootConfig {
    /// `CONDOR_CONFIG` or the usual places, then the user's file and the `_CONDOR_` variables.
    Process,
    File(PathBuf),
    Text(String),
}

impl ConfigSource {
    /// What a stock daemon would read if it were started in this process's present environment.
    pub fn from_process() -> Self {
        Self::new(RootConfig::Process, process_environment())
    }

    /// One root file and the files that it names, without the user's file or `_CONDOR_` overrides.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::new(RootConfig::File(path.into()), process_environment())
    }

    /// `text` as the root file, with an empty environment, on a host named `localhost` that has only 127.0.0.1.
    pub fn text(text: &str) -> Self {
        Self::new(RootConfig::Text(text.to_owned()), BTreeMap::new())
    }

    /// `text` as the root file, on this host and in this process's environment.
    pub fn generated(text: &str) -> Self {
        let source = Self::new(RootConfig::Text(text.to_owned()), process_environment());
        source.0.network.get_or_init(HostNetwork::detect);
        source
    }

    /// The same source, for a daemon that is started with these variables added to its environment.
    pub fn with_variables(&self, variables: &[(String, String)]) -> Self {
        let mut shared = SourceState::clone(&self.0);
        shared.environment.extend(variables.iter().cloned());
        Self(Arc::new(shared))
    }

    /// The same source, but with this value for the knob wherever it is set, or with none.
    ///
    /// With this and [`skipping`](Self::skipping), a checker can look past one mistake for the next.
    pub fn replacing(&self, name: &str, value: Option<&str>) -> Self {
        let mut shared = SourceState::clone(&self.0);
        shared.replaced.insert(name.to_ascii_uppercase(), value.map(str::to_owned));
        Self(Arc::new(shared))
    }

    /// The same source, without one line. If that is a condition, it counts as false.
    pub fn skipping(&self, line: KnobOrigin) -> Self {
        let mut shared = SourceState::clone(&self.0);
        shared.skipped.push(line);
        Self(Arc::new(shared))
    }

    /// The names, in upper case, of all the knobs that `reader` asks for, whether or not they are set.
    pub fn knobs_asked_by(&self, reader: impl FnOnce(&Self)) -> BTreeSet<String> {
        let asked = Arc::<Mutex<BTreeSet<_>>>::default();
        reader(&Self(Arc::new(SourceState { asked: Some(asked.clone()), ..SourceState::clone(&self.0) })));
        asked.lock().map(|asked| asked.clone()).unwrap_or_default()
    }

    fn new(root: RootConfig, environment: BTreeMap<String, String>) -> Self {
        Self(Arc::new(SourceState {
            root,
            environment,
            platform: Arc::default(),
            network: Arc::default(),
            asked: None,
            replaced: BTreeMap::new(),
            skipped: Vec::new(),
        }))
    }

    pub(crate) fn note_asked(&self, name: &str) {
        if let Some(Ok(mut asked)) = self.0.asked.as_deref().map(Mutex::lock) {
            asked.insert(name.to_ascii_uppercase());
        }
    }

    pub(crate) fn replaced(&self) -> &BTreeMap<String, Option<String>> {
        &self.0.replaced
    }

    pub(crate) fn skips(&self, line: &KnobOrigin) -> bool {
        self.0.skipped.contains(line)
    }

    pub(crate) fn root(&self) -> &RootConfig {
        &self.0.root
    }

    pub(crate) fn environment(&self) -> &BTreeMap<String, String> {
        &self.0.environment
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.0.environment.get(name).map(String::as_str)
    }

    pub(crate) fn platform(&self) -> &HostPlatform {
        self.0.platform.get_or_init(HostPlatform::detect)
    }

    pub(crate) fn network(&self) -> &HostNetwork {
        self.0.network.get_or_init(|| match self.root() {
            RootConfig::Text(_) => HostNetwork::loopback(),
            RootConfig::Process | RootConfig::File(_) => HostNetwork::detect(),
        })
    }
}

// The environment may hold secrets, so it is left out.
impl fmt::Debug for ConfigSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.root() {
            RootConfig::Process => f.debug_tuple("Process").field(&self.variable("CONDOR_CONFIG")).finish(),
            RootConfig::File(path) => f.debug_tuple("File").field(path).finish(),
            RootConfig::Text(_) => f.write_str("Text"),
        }
    }
}

fn process_environment() -> BTreeMap<String, String> {
    let text = |os: &OsStr| eyrie_classad::text_from_os(os).into_owned();
    std::env::vars_os().map(|(name, value)| (text(&name), text(&value))).collect()
}
