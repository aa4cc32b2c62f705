//! The log: one line for each event, in its daemon's file and on standard error.
//!
//! The thread that logs only formats the message and puts it in a bounded queue. A thread of the log's own does all
//! the writing, so a slow disk or a terminal that nobody reads delays no daemon.
//!
//! `tracing` macros → `QueueLayer`, with `rate_limit` and `full_disk` → `queue` → `writer` → `file`

mod file;
mod full_disk;
mod line;
mod queue;
mod rate_limit;
mod settings;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use full_disk::FullDiskMessages;
use line::LogLine;
use queue::LogQueue;
use rate_limit::LogRateLimiter;
pub(crate) use settings::{LogFileSettings, LogFormat, LogOutputs, StderrUse, log_level, log_path};
use writer::DaemonLogWriter;

/// How long an exit waits for the last lines, if the disk or the reader of standard error hangs.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

static QUEUE: LogQueue = LogQueue::new();
static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

/// Makes this the log of the process. Lines wait in the queue until [`configure`] says where they go, or [`flush`].
pub(crate) fn start() -> io::Result<()> {
    let (level_filter, level) = reload::Layer::new(LevelFilter::INFO);
    let subscriber = tracing_subscriber::registry().with(level_filter).with(QueueLayer::default());
    tracing::subscriber::set_global_default(subscriber).map_err(io::Error::other)?;
    LEVEL.get_or_init(|| level);
    std::thread::Builder::new().name("log".into()).spawn(|| DaemonLogWriter::default().run(&QUEUE))?;
    flush_at_exit();
    Ok(())
}

/// Sets the format before the files can be opened, so that a start that fails is logged in it too.
pub(crate) fn set_format(format: LogFormat) {
    QUEUE.set_format(format);
}

/// Applies new settings. The files are opened with the rights that the process has from now on.
pub(crate) fn configure(level: LevelFilter, outputs: LogOutputs) {
    if let Some(Err(why)) = LEVEL.get().map(|handle| handle.reload(level)) {
        tracing::warn!("the log's level stays as it was: {why}");
    }
    QUEUE.set_outputs(outputs);
}

/// Whether lines go to the daemons' files yet.
pub(crate) fn is_configured() -> bool {
    QUEUE.is_open()
}

/// Waits until every line that has been logged is written.
pub(crate) fn flush() {
    QUEUE.flush(FLUSH_TIMEOUT);
}

/// Does `work`, and gives the warnings that it would have logged.
pub fn capture<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let warnings = Arc::default();
    let subscriber = tracing_subscriber::registry().with(CaptureLayer(Arc::clone(&warnings)));
    let outcome = tracing::subscriber::with_default(subscriber, work);
    (outcome, std::mem::take(&mut warnings.lock()))
}

/// A panic ends the process with `std::process::exit`, from any thread, and the line about it must not be lost.
fn flush_at_exit() {
    extern "C" fn at_exit() {
        flush();
    }
    #[expect(unsafe_code, reason = "only the C library can run code when another thread calls exit")]
    // SAFETY: the function lives as long as the program, and neither unwinds nor calls exit.
    unsafe {
        nix::libc::atexit(at_exit)
    };
}

/// Queues each event that is not part of a flood.
#[derive(Default)]
struct QueueLayer {
    rate_limiter: Mutex<LogRateLimiter>,
    full_disk_messages: Mutex<FullDiskMessages>,
}

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = LogLine::of(event);
        if !is_job_event(event.metadata()) {
            let now = Instant::now();
            let Some(skipped) = self.rate_limiter.lock().admit(event.metadata().callsite(), line.peer_host, now) else {
                return;
            };
            // A line about a peer may quote anything that the peer sent, which must not hide the line.
            let is_about_own_disk = line.peer_host.is_none() && full_disk::is_about_full_disk(&line.message);
            if is_about_own_disk && !self.full_disk_messages.lock().is_new(&line.message, now) {
                return;
            }
            line.skipped = skipped;
        }
        QUEUE.push(line);
    }
}

/// The lines about each job's start and end are a record that an administrator searches, so they have no rate limit.
fn is_job_event(metadata: &Metadata<'_>) -> bool {
    *metadata.level() == Level::INFO && metadata.fields().field("job").is_some()
}

/// Keeps the messages of warnings and errors.
struct CaptureLayer(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for CaptureLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            let message = LogLine::of(event).message;
            self.0.lock().push(message);
        }
    }
}
