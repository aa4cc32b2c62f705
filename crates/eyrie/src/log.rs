//! The log: one line an event, on standard error and in its daemon's file, at a rate that no peer can drive up.

mod file;
mod full_disk;

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use eyrie_daemon::Daemon;
use file::LogFile;
pub(crate) use file::Settings as FileSettings;
use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::terminal::printable;

const MAX_FIELD: usize = 2000;
/// For each kind of message: lines at once, and lines a second after that.
const FOR_ALL: Rate = Rate { burst: 500.0, per_second: 5.0 };
/// The share of one host, so that it cannot hide the same trouble at another.
const FOR_EACH_HOST: Rate = Rate { burst: 20.0, per_second: 0.1 };
const MAX_BUCKETS: usize = 10_000;

static VERBOSE: AtomicBool = AtomicBool::new(false);
static FILES: LazyLock<Mutex<Files>> = LazyLock::new(Mutex::default);

pub(crate) fn start() {
    let _ = tracing::subscriber::set_global_default(Log::default());
}

/// `files` are by entry of `DAEMON_LIST`. The last also takes the lines that concern no daemon in particular.
pub(crate) fn configure(verbose: bool, files: Vec<(String, FileSettings)>) {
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
            let _ = writeln!(
                std::io::stderr(),
                "cannot write {}: {why}; the log goes on here",
                file.settings.path.display()
            );
        }
    }
}

#[derive(Default)]
struct Log {
    buckets: Mutex<HashMap<(Identifier, Option<IpAddr>), Bucket>>,
    complaints: Mutex<full_disk::Complaints>,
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

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
    host: Option<IpAddr>,
    /// From the field `log`: whose log it belongs in, if the running task does not tell.
    daemon: Option<String>,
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
        let mut line = Line::default();
        event.record(&mut line);
        let Some(skipped) = self.admit(event.metadata().callsite(), line.host, Instant::now()) else { return };
        // What peers say may quote anything, and must not hide a line.
        if line.host.is_none()
            && full_disk::is_complaint(&line.message)
            && !self.complaints.lock().is_news(&line.message, Instant::now())
        {
            return;
        }
        let (time, level) = (jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S"), event.metadata().level());
        let more = if skipped > 0 { format!(" (and {skipped} more like this)") } else { String::new() };
        let text = format!("{time} {level:5} {}{}{more}\n", line.message, line.fields);
        let _ = std::io::stderr().write_all(text.as_bytes());
        // Work that was moved off its task's thread is known only by its crate.
        let by_crate =
            || event.metadata().target().trim_start_matches("eyrie_").split(':').next().unwrap_or("").to_uppercase();
        FILES.lock().write(
            &line.daemon.or_else(|| Daemon::current().map(|name| name.to_string())).unwrap_or_else(by_crate),
            &text,
        );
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

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        let text = printable(&text[..text.floor_char_boundary(MAX_FIELD)]);
        if field.name() == "peer" {
            self.host = text
                .trim_start_matches('<')
                .split(['?', '>'])
                .next()
                .and_then(|socket| socket.parse().ok())
                .map(|socket: SocketAddr| socket.ip());
        }
        match field.name() {
            "message" => self.message = text,
            "log" => self.daemon = Some(text.trim_matches('"').into()),
            name => _ = write!(self.fields, " {name}={text}"),
        }
    }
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
