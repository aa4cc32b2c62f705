//! The ads and security sessions that outlive their daemons, and through a file in `SPOOL` the process.

mod contents;
mod file;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_collector::{CollectorContents, OwnAds, RestoreCounts, StartingCollector};
use eyrie_config::{BadKnob, Config};
use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_host::now;
use eyrie_store::AdKind;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Uid;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tracing::{debug, info, warn};

use crate::daemon_list::MASTER;
use contents::{AdsAndSessions, DaemonSessions};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
/// This leaves a periodic save about a tenth of a busy core, so that it delays no answer and still ends.
const PERIODIC_SAVE_NICENESS: i32 = 10;
/// By default, the pause after a save is at least this many times its CPU time, however large the pool.
const PAUSE_PER_CPU_TIME: u32 = 20;

#[derive(Clone, PartialEq)]
pub(crate) struct SavedStateSettings {
    path: PathBuf,
    interval: SaveInterval,
    /// The ads of this process's own daemons, which are not saved.
    own_ads: OwnAds,
}

/// `EYRIE_SNAPSHOT_INTERVAL`.
#[derive(Clone, Copy, PartialEq)]
enum SaveInterval {
    /// Nothing is saved or restored.
    Never,
    Fixed(Duration),
    /// The default, which grows with the cost of a save.
    Adaptive,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SaveKind {
    /// It runs at a low priority, and writes only if something has changed.
    Periodic,
    /// The one before the exit. It is always written, since the file vouches for the time at which it was.
    Last,
}

pub(crate) struct SavedState {
    settings: watch::Sender<SavedStateSettings>,
    in_memory: Mutex<AdsAndSessions>,
    /// The lock is held while the file is written.
    last_save: Mutex<LastSave>,
}

#[derive(Clone, Copy, PartialEq)]
enum LastSave {
    NoneYet,
    Written { contents_hash: u64 },
    Failed,
}

impl SavedStateSettings {
    /// `daemon` tells this process from the others that a master has started with the same `SPOOL`.
    pub(crate) fn read(config: &Config, daemon: &str, own_ad_kinds: Vec<AdKind>) -> Result<Self, BadKnob> {
        let hostname = config.get("FULL_HOSTNAME")?;
        let (file_name, machine) = match daemon {
            MASTER => ("eyrie.state".into(), hostname),
            _ => (format!("eyrie-{}.state", daemon.to_lowercase()), None),
        };
        let interval = match config.optional("EYRIE_SNAPSHOT_INTERVAL")? {
            None => SaveInterval::Adaptive,
            Some(Duration::ZERO) => SaveInterval::Never,
            Some(interval) => SaveInterval::Fixed(interval),
        };
        Ok(Self {
            path: config.path("SPOOL")?.join(file_name),
            interval,
            own_ads: OwnAds { kinds: own_ad_kinds, machine },
        })
    }

    fn pause_after(&self, cpu_time: Duration) -> Duration {
        match self.interval {
            SaveInterval::Never => Duration::MAX,
            SaveInterval::Fixed(interval) => interval,
            SaveInterval::Adaptive => DEFAULT_INTERVAL.max(cpu_time * PAUSE_PER_CPU_TIME),
        }
    }
}

impl SavedState {
    /// Reads the file for the collectors and the other daemons that are about to start, and waits for the disk.
    ///
    /// This comes before any of them starts, so it can neither overwrite an ad nor be seen in part.
    pub(crate) fn restore(
        settings: &SavedStateSettings,
        collectors: &[StartingCollector],
        daemons: &[&str],
    ) -> Arc<Self> {
        let mut restored = match settings.interval {
            SaveInterval::Never => AdsAndSessions::default(),
            _ => CpuActivity::Housekeeping.count(|| load(settings, collectors)),
        };
        restored.sessions.retain(|name, _| daemons.contains(&name.as_str()));
        Arc::new(Self::new(settings.clone(), restored))
    }

    pub(crate) fn reconfigure(&self, settings: SavedStateSettings) {
        // A change starts the pause before the next save anew.
        if *self.settings.borrow() != settings {
            self.settings.send_replace(settings);
        }
    }

    /// The ads of this collector and of its views.
    pub(crate) fn ads_of(&self, collector: &str) -> CollectorContents {
        self.in_memory.lock().ads.entry(collector.into()).or_default().clone()
    }

    /// Gives a daemon that is starting the sessions that it had.
    pub(crate) fn restore_sessions_of(&self, daemon: &Arc<Daemon>) {
        let name = daemon.list_name();
        let earlier = self.in_memory.lock().sessions.get(name).cloned();
        if let Some(DaemonSessions::Stopped(saved)) = earlier
            && self.settings.borrow().interval != SaveInterval::Never
        {
            let (restored, refused) = daemon.security().restore_sessions(saved);
            let left_out = String::from_iter(refused.iter().map(|(why, count)| format!("; left out {count} {why}")));
            if restored > 0 || !refused.is_empty() {
                info!(log = name, "{name} has {restored} of its sessions back{left_out}");
            }
        }
        self.in_memory.lock().sessions.insert(name.into(), DaemonSessions::Running(daemon.clone()));
    }

    /// Keeps the sessions of a daemon that has stopped.
    pub(crate) fn keep_sessions_of(&self, daemon: &Daemon) {
        let saved = daemon.security().save_sessions();
        self.in_memory.lock().sessions.insert(daemon.list_name().into(), DaemonSessions::Stopped(saved));
    }

    pub(crate) async fn keep_saving(self: Arc<Self>) {
        let mut settings = self.settings.subscribe();
        let mut cpu_time = Duration::ZERO;
        loop {
            let pause = settings.borrow_and_update().pause_after(cpu_time);
            if tokio::time::timeout(pause, settings.changed()).await.is_err() {
                cpu_time = self.save(SaveKind::Periodic).await;
            }
        }
    }

    /// Writes the file, and gives the CPU time that this took.
    pub(crate) async fn save(self: &Arc<Self>, kind: SaveKind) -> Duration {
        let state = self.clone();
        let (cpu_time_sender, cpu_time) = oneshot::channel();
        // Each save has a thread of its own, since a priority that is given up cannot be had again.
        let spawned = std::thread::Builder::new().name("saving".into()).spawn(move || {
            if kind == SaveKind::Periodic {
                // At the usual priority it is only less considerate.
                let _ = rustix::process::nice(PERIODIC_SAVE_NICENESS);
            }
            CpuActivity::Housekeeping.count(|| state.write(kind));
            cpu_time_sender.send(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from))
        });
        if let Err(why) = spawned {
            warn!("cannot start a thread to save the ads and sessions: {why}; raise `ulimit -u`");
        }
        cpu_time.await.unwrap_or_default()
    }

    fn new(settings: SavedStateSettings, restored: AdsAndSessions) -> Self {
        Self {
            settings: watch::Sender::new(settings),
            in_memory: Mutex::new(restored),
            last_save: Mutex::new(LastSave::NoneYet),
        }
    }

    fn write(&self, kind: SaveKind) {
        let mut last_save = self.last_save.lock();
        let started = Instant::now();
        let SavedStateSettings { path, interval, own_ads } = self.settings.borrow().clone();
        if interval == SaveInterval::Never {
            return;
        }
        let in_memory = self.in_memory.lock().clone();
        let contents = in_memory.into_file_contents(&own_ads, now());
        let this_save =
            LastSave::Written { contents_hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(&contents) };
        if kind == SaveKind::Periodic && *last_save == this_save && path.exists() {
            return;
        }
        let outcome = file::replace(&path, |sink| contents.write(sink));
        let path = path.display();
        match (&outcome, *last_save) {
            (Ok(()), LastSave::Failed) => info!("{path} is being saved again"),
            (Ok(()), _) => debug!("saved {path} in {:.3} s", started.elapsed().as_secs_f64()),
            (Err(_), LastSave::Failed) => {}
            (Err(why), _) => warn!(
                "cannot save {path}: {why}; a restart would lose the newer ads and sessions. Check SPOOL and its \
                 free space, or set EYRIE_SNAPSHOT_INTERVAL = 0"
            ),
        }
        *last_save = if outcome.is_ok() { this_save } else { LastSave::Failed };
    }
}

/// What the file holds, or nothing if it is missing or cannot be used. The log says which.
fn load(settings: &SavedStateSettings, collectors: &[StartingCollector]) -> AdsAndSessions {
    const EFFECT: &str = "daemons come back with their next update, but not those whose token has expired";
    let started = Instant::now();
    let path = settings.path.display();
    let opened = file::open(&settings.path, Uid::effective());
    match opened.and_then(|mut source| Ok(AdsAndSessions::read(&mut source, collectors, now())?)) {
        Ok((restored, RestoreCounts { ads, expired, refused })) => {
            let seconds = started.elapsed().as_secs_f64();
            info!(
                "restored {ads} ads from {path} in {seconds:.2} s; {expired} had expired, and the config refuses {refused}"
            );
            return restored;
        }
        Err(file::StateFileError::Io(why)) if why.kind() == io::ErrorKind::NotFound => {
            info!("starting cold, as there is no {path}: {EFFECT}");
        }
        Err(why) => warn!("starting cold, as {path} cannot be used: {why}. It will be replaced; {EFFECT}"),
    }
    AdsAndSessions::default()
}
