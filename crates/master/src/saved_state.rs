//! The ads and sessions that outlive their daemons, and through a file in `SPOOL` the process.

mod file;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_classad::{ArchiveReader, ArchiveWriter};
use eyrie_collector::{CollectorContents, OwnAds, RestoreCounts, SavedAds, StartingCollector};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_host::now;
use eyrie_security::SavedSessions;
use eyrie_store::AdKind;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Uid;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tracing::{debug, info, warn};

use super::daemon_list::MASTER;
use super::plan::{DaemonSpec, RoleSettings};

/// Leaves a save about a tenth of a busy core, so that it delays no answer and still ends.
const COURTESY: i32 = 10;
/// Keeps saving to a twentieth of a core, however large the pool.
const REST: u32 = 20;

/// What a part of the file holds.
const END: usize = 0;
const ADS: usize = 1;
const SESSIONS: usize = 2;

#[derive(Clone, PartialEq)]
pub(super) struct SavedStateSettings {
    path: PathBuf,
    /// `None` if nothing is saved or restored.
    interval: Option<Duration>,
    /// The interval is the default, and grows with the cost of a save.
    is_elastic: bool,
    own: OwnAds,
}

pub(super) struct SavedState {
    settings: watch::Sender<SavedStateSettings>,
    kept: Mutex<AdsAndSessions>,
    /// Held while the file is written.
    latest: Mutex<LastSave>,
}

#[derive(Clone, Default)]
struct AdsAndSessions {
    /// By the collector at the top of each tree.
    ads: BTreeMap<String, CollectorContents>,
    /// By daemon.
    sessions: BTreeMap<String, DaemonSessions>,
}

#[derive(Clone)]
enum DaemonSessions {
    Live(Arc<Daemon>),
    Waiting(SavedSessions),
}

/// All that goes into the file.
#[derive(Hash)]
struct StateFileContents {
    ads: Vec<(String, SavedAds)>,
    sessions: Vec<(String, SavedSessions)>,
}

#[derive(Clone, Copy, PartialEq)]
enum LastSave {
    Untried,
    /// With the hash of its contents.
    Written(u64),
    Failed,
}

impl SavedStateSettings {
    /// `entry` tells this process from others that a stock master has started with the same `SPOOL`.
    pub(super) fn read(config: &Config, entry: &str, members: &[DaemonSpec]) -> Result<Self, BadKnob> {
        let name = if entry == MASTER { "eyrie.state".into() } else { format!("eyrie-{}.state", entry.to_lowercase()) };
        let chosen = config.optional("EYRIE_SNAPSHOT_INTERVAL")?;
        let interval = chosen.unwrap_or(Duration::from_secs(60));
        let kinds = |member: &DaemonSpec| match member.role {
            RoleSettings::Master(_) => vec![AdKind::Master],
            RoleSettings::Collector(..) => vec![AdKind::Collector],
            RoleSettings::Negotiator(_) => vec![AdKind::Negotiator, AdKind::Accounting],
            RoleSettings::Schedd(_) | RoleSettings::Startd(_) => Vec::new(),
        };
        Ok(Self {
            path: config.path("SPOOL")?.join(name),
            interval: Some(interval).filter(|interval| !interval.is_zero()),
            is_elastic: chosen.is_none(),
            own: OwnAds {
                kinds: members.iter().flat_map(kinds).collect(),
                machine: config.get("FULL_HOSTNAME")?.filter(|_| entry == MASTER),
            },
        })
    }

    fn pause_after(&self, cost: Duration) -> Duration {
        let least = if self.is_elastic { cost * REST } else { Duration::ZERO };
        self.interval.unwrap_or(Duration::MAX).max(least)
    }
}

impl SavedState {
    /// It waits for the disk. Done before any daemon starts, it can neither overwrite an ad nor be seen in part.
    pub(super) fn restore(settings: &SavedStateSettings, members: &[DaemonSpec]) -> Arc<Self> {
        let heirs = members.iter().filter_map(|DaemonSpec { name, above, role, .. }| match role {
            RoleSettings::Collector(settings, _) => {
                Some(StartingCollector { name, parent: above.as_deref(), settings })
            }
            _ => None,
        });
        let kept = settings
            .interval
            .map(|_| CpuActivity::Housekeeping.count(|| AdsAndSessions::load(settings, heirs.collect())));
        let mut kept = kept.unwrap_or_default();
        kept.sessions.retain(|name, _| members.iter().any(|member| member.name == *name));
        Arc::new(Self::new(settings.clone(), kept))
    }

    pub(super) fn reconfigure(&self, settings: SavedStateSettings) {
        self.settings.send_if_modified(|old| std::mem::replace(old, settings.clone()) != settings);
    }

    /// Those of the tree under this collector.
    pub(super) fn ads(&self, top: &str) -> CollectorContents {
        self.kept.lock().ads.entry(top.into()).or_default().clone()
    }

    /// Gives a daemon that is starting the sessions that it had.
    pub(super) fn welcome(&self, daemon: &Arc<Daemon>) {
        let name = daemon.entry();
        let waiting = self.kept.lock().sessions.get(name).cloned();
        if let Some(DaemonSessions::Waiting(saved)) = waiting.filter(|_| self.settings.borrow().interval.is_some()) {
            let (restored, refused) = daemon.security().restore_sessions(saved);
            let others: String = refused.iter().map(|(why, count)| format!("; left out {count} {why}")).collect();
            if restored > 0 || !refused.is_empty() {
                info!(log = name, "{name} has {restored} of its sessions back{others}");
            }
        }
        self.kept.lock().sessions.insert(name.into(), DaemonSessions::Live(daemon.clone()));
    }

    /// Keeps the sessions of a daemon that has stopped.
    pub(super) fn dismiss(&self, daemon: &Daemon) {
        let saved = daemon.security().save_sessions();
        self.kept.lock().sessions.insert(daemon.entry().into(), DaemonSessions::Waiting(saved));
    }

    pub(super) async fn keep_saving(self: Arc<Self>) {
        let mut settings = self.settings.subscribe();
        let mut cost = Duration::ZERO;
        loop {
            let interval = settings.borrow_and_update().pause_after(cost);
            if tokio::time::timeout(interval, settings.changed()).await.is_err() {
                cost = self.save(false).await;
            }
        }
    }

    /// The last one is written even if nothing has changed, for the time that it vouches for. Gives its CPU time.
    pub(super) async fn save(self: &Arc<Self>, is_last: bool) -> Duration {
        let state = self.clone();
        let (done, finished) = oneshot::channel();
        // A thread of its own, since a priority that is given up cannot be had again.
        let started = std::thread::Builder::new().name("saving".into()).spawn(move || {
            let _ = rustix::process::nice(if is_last { 0 } else { COURTESY });
            CpuActivity::Housekeeping.count(|| state.write(is_last));
            let _ = done.send(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from));
        });
        if let Err(why) = started {
            warn!("cannot start a thread to save the ads and sessions: {why}; raise `ulimit -u`");
        }
        finished.await.unwrap_or_default()
    }

    fn new(settings: SavedStateSettings, kept: AdsAndSessions) -> Self {
        Self { settings: watch::Sender::new(settings), kept: Mutex::new(kept), latest: Mutex::new(LastSave::Untried) }
    }

    fn write(&self, is_last: bool) {
        let mut latest = self.latest.lock();
        let started = Instant::now();
        let SavedStateSettings { path, interval: Some(_), own, .. } = self.settings.borrow().clone() else { return };
        let kept = self.kept.lock().clone();
        let contents = kept.contents(&own, now());
        let written = LastSave::Written(BuildHasherDefault::<DefaultHasher>::default().hash_one(&contents));
        if *latest == written && !is_last && path.exists() {
            return;
        }
        let outcome = file::replace(&path, |out| contents.write(out));
        let path = path.display();
        match (&outcome, *latest) {
            (Ok(()), LastSave::Failed) => info!("{path} is being saved again"),
            (Ok(()), _) => debug!("saved {path} in {:.3} s", started.elapsed().as_secs_f64()),
            (Err(_), LastSave::Failed) => {}
            (Err(why), _) => warn!(
                "cannot save {path}: {why}; a restart would lose the newer ads and sessions. Check SPOOL and its \
                 free space, or set EYRIE_SNAPSHOT_INTERVAL = 0"
            ),
        }
        *latest = if outcome.is_ok() { written } else { LastSave::Failed };
    }
}

impl AdsAndSessions {
    fn load(settings: &SavedStateSettings, heirs: Vec<StartingCollector>) -> Self {
        const COLD: &str = "daemons come back with their next update, but not those whose token has expired";
        let started = Instant::now();
        let path = settings.path.display();
        match file::open(&settings.path, Uid::effective()).and_then(|mut file| Self::read(&mut file, &heirs, now())) {
            Ok((kept, RestoreCounts { ads, expired, refused })) => {
                let seconds = started.elapsed().as_secs_f64();
                info!(
                    "restored {ads} ads from {path} in {seconds:.2} s; {expired} had expired, and the config refuses \
                     {refused}"
                );
                return kept;
            }
            Err(why) if why.kind() == io::ErrorKind::NotFound => info!("starting cold, as there is no {path}: {COLD}"),
            Err(why) => warn!("starting cold, as {path} cannot be used: {why}. It will be replaced; {COLD}"),
        }
        Self::default()
    }

    fn read(source: &mut dyn Read, heirs: &[StartingCollector], now: i64) -> io::Result<(Self, RestoreCounts)> {
        let mut input = ArchiveReader::new(source);
        let mut kept = Self::default();
        let mut tally = RestoreCounts::default();
        while let part @ (ADS | SESSIONS) = input.at_most(SESSIONS)? {
            let name = input.text()?.to_owned();
            if part == SESSIONS {
                kept.sessions.insert(name, DaemonSessions::Waiting(SavedSessions::read(&mut input)?));
                continue;
            }
            let holdings = CollectorContents::restore(&mut input, &name, heirs, now, &mut tally)?;
            if heirs.iter().any(|heir| heir.name == name && heir.parent.is_none()) {
                kept.ads.insert(name, holdings);
            }
        }
        input.finish().map(|()| (kept, tally))
    }

    fn contents(self, own: &OwnAds, now: i64) -> StateFileContents {
        let saved = |sessions| match sessions {
            DaemonSessions::Live(daemon) => daemon.security().save_sessions(),
            DaemonSessions::Waiting(saved) => saved,
        };
        StateFileContents {
            ads: self.ads.into_iter().map(|(name, holdings)| (name, holdings.save(own, now))).collect(),
            sessions: self.sessions.into_iter().map(|(name, sessions)| (name, saved(sessions))).collect(),
        }
    }
}

impl StateFileContents {
    fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        let mut out = ArchiveWriter::new(sink);
        self.ads.iter().for_each(|(name, ads)| ads.write(out.number(ADS as u64).text(name)));
        self.sessions.iter().for_each(|(name, sessions)| sessions.write(out.number(SESSIONS as u64).text(name)));
        out.number(END as u64);
        out.finish()
    }
}
