//! The log: one line an event, on standard error and in its daemon's file, at a rate that no peer can drive up.

mod file;
mod full_disk;
mod line;

use std::collections::HashMap;
use std::io::Write as _;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use file::LogFile;
pub(crate) use file::LogFileSettings;
use line::LogLine;
use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// For each kind of message: lines at once, and lines a second after that.
const FOR_ALL: Rate = Rate { burst: 500.0, per_second: 5.0 };
/// The share of one host, so that it cannot hide the same trouble at another.
const FOR_EACH_HOST: Rate = Rate { burst: 20.0, per_second: 0.1 };
const MAX_BUCKETS: usize = 10_000;

static VERBOSE: AtomicBool = AtomicBool::new(false);
static AS_JSON: AtomicBool = AtomicBool::new(false);
/// The lines that wait for the config to say which format they are to have.
static EARLY: Mutex<Option<Vec<LogLine>>> = Mutex::new(None);
static FILES: LazyLock<Mutex<Files>> = LazyLock::new(Mutex::default);

/// Nothing is written before [`set_format`] or [`release`].
pub(crate) fn start() {
    *EARLY.lock() = Some(Vec::new());
    let _ = tracing::subscriber::set_global_default(Log::default());
}

pub(crate) fn set_format(as_json: bool) {
    AS_JSON.store(as_json, Relaxed);
    release();
}

pub(crate) fn release() {
    EARLY.lock().take().iter().flatten().for_each(write);
}

/// Does `work`, and gives the warnings that it would have logged.
pub fn capture<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let captured = Arc::<Mutex<Vec<_>>>::default();
    let done = tracing::subscriber::with_default(Log { captured: Some(captured.clone()), ..Log::default() }, work);
    (done, std::mem::take(&mut captured.lock()))
}

fn write(line: &LogLine) {
    let text = render(line);
    let _ = std::io::stderr().write_all(text.as_bytes());
    FILES.lock().write(&line.daemon, &text);
}

fn render(line: &LogLine) -> String {
    if AS_JSON.load(Relaxed) { line.json() } else { line.text() }
}

/// A line that the log writes about itself.
fn remark(message: String) -> String {
    render(&LogLine::new(Level::WARN, message))
}

/// `files` are by entry of `DAEMON_LIST`. The last also takes the lines that concern no daemon in particular.
pub(crate) fn configure(verbose: bool, files: Vec<(String, LogFileSettings)>) {
    VERBOSE.store(verbose, Relaxed);
    let mut all = Files::default();
    for (name, settings) in files {
        // Two daemons may name one file, which must then be rotated only once.
        let known = all.files.iter().position(|file| file.settings.path == settings.path);
        all.general = known.unwrap_or(all.files.len());
        all.files.extend(known.is_none().then(|| LogFile::new(settings)));
        all.by_daemon.insert(name, all.general);
    }
    *FILES.lock() = all;
}

#[derive(Default)]
struct Files {
    files: Vec<LogFile>,
    by_daemon: HashMap<String, usize>,
    general: usize,
}

impl Files {
    fn write(&mut self, daemon: &str, line: &str) {
        let Some(file) = self.files.get_mut(self.by_daemon.get(daemon).copied().unwrap_or(self.general)) else {
            return;
        };
        if let Err(why) = file.write(line)
            && file.lost == 1
        {
            let complaint =
                remark(format!("cannot write {}: {why}; the log goes on here", file.settings.path.display()));
            let _ = std::io::stderr().write_all(complaint.as_bytes());
        }
    }
}

#[derive(Default)]
struct Log {
    buckets: Mutex<HashMap<(Identifier, Option<IpAddr>), Bucket>>,
    complaints: Mutex<full_disk::Complaints>,
    captured: Option<Arc<Mutex<Vec<String>>>>,
}

#[derive(Clone, Copy)]
struct Rate {
    burst: f64,
    per_second: f64,
}

struct Bucket {
    lines: f64,
    at: Instant,
    skipped: u64,
}

impl Log {
    /// How many like it were left out since the last, or `None` if this one is left out too.
    fn admit(&self, kind: Identifier, host: Option<IpAddr>, now: Instant) -> Option<u64> {
        let mut buckets = self.buckets.lock();
        if buckets.len() > MAX_BUCKETS {
            buckets.retain(|(_, host), _| host.is_none());
        }
        let mut take = |host, rate: Rate| {
            let full = Bucket { lines: rate.burst, at: now, skipped: 0 };
            buckets.entry((kind.clone(), host)).or_insert(full).take(rate, now)
        };
        let own = if host.is_some() { take(host, FOR_EACH_HOST)? } else { 0 };
        Some(own + take(None, FOR_ALL)?)
    }
}

impl Bucket {
    fn take(&mut self, rate: Rate, now: Instant) -> Option<u64> {
        self.lines = rate.burst.min(self.lines + (now - self.at).as_secs_f64() * rate.per_second);
        self.at = now;
        if self.lines < 1.0 {
            self.skipped += 1;
            return None;
        }
        self.lines -= 1.0;
        Some(std::mem::take(&mut self.skipped))
    }
}

impl Subscriber for Log {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if *metadata.level() <= Level::INFO { Interest::always() } else { Interest::sometimes() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::INFO || VERBOSE.load(Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = LogLine::of(event);
        if let Some(captured) = &self.captured {
            return captured.lock().extend((line.level <= Level::WARN).then_some(line.message));
        }
        let Some(skipped) = self.admit(event.metadata().callsite(), line.host, Instant::now()) else { return };
        // What peers say may quote anything, and must not hide a line.
        if line.host.is_none()
            && full_disk::is_complaint(&line.message)
            && !self.complaints.lock().is_news(&line.message, Instant::now())
        {
            return;
        }
        line.skipped = skipped;
        if let Some(early) = &mut *EARLY.lock() {
            return early.push(line);
        }
        write(&line);
    }

    // Eyrie has no spans.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_flood_is_cut_to_the_rate_and_counted() {
        let start = Instant::now();
        let mut bucket = Bucket { lines: FOR_EACH_HOST.burst, at: start, skipped: 0 };
        assert_eq!((0..1000).filter_map(|_| bucket.take(FOR_EACH_HOST, start)).count(), 20);
        assert_eq!(bucket.take(FOR_EACH_HOST, start + Duration::from_secs(11)), Some(980));
    }
}
