//! One event, as it waits in the queue and as a line of text or of JSON.

use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use eyrie_daemon::Daemon;
use eyrie_terminal::printable;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use super::settings::LogFormat;

/// A longer message or field is cut, since it may quote a peer.
const MAX_VALUE_BYTES: usize = 2000;
/// Room for a usual message, or for all the fields of a line, so that each takes one allocation.
const USUAL_BYTES: usize = 128;

pub(super) struct LogLine {
    time: Timestamp,
    level: Level,
    pub(super) message: String,
    /// Each field as `name=value` and a newline. A value has no newline of its own, since those are escaped.
    fields: String,
    /// The host in the field `peer`.
    pub(super) peer_host: Option<IpAddr>,
    /// The daemon that the field `log` names, or else the one that the task works for.
    daemon: Option<Arc<str>>,
    /// The module that logged it.
    target: &'static str,
    /// How many lines like it the rate limit left out before it.
    pub(super) skipped: u64,
}

/// Turns lines into text.
#[derive(Default)]
pub(super) struct LineRenderer {
    pub(super) format: LogFormat,
    /// The second of the last line, and its local time as text, which most lines share with the one before.
    last_second: Option<i64>,
    local_time: String,
}

impl LogLine {
    pub(super) fn of(event: &Event<'_>) -> Self {
        let metadata = event.metadata();
        let mut line = Self::empty(*metadata.level(), metadata.target());
        line.daemon = Daemon::current();
        event.record(&mut line);
        line
    }

    /// A warning that the log writes about itself.
    pub(super) fn notice(message: String) -> Self {
        Self { message, ..Self::empty(Level::WARN, "") }
    }

    /// The name in `DAEMON_LIST` of the daemon whose log it belongs in.
    pub(super) fn daemon(&self) -> Arc<str> {
        // Work that was moved off its task's thread is known only by its crate.
        let crate_name = self.target.trim_start_matches("eyrie_").split(':').next().unwrap_or_default();
        self.daemon.clone().unwrap_or_else(|| crate_name.to_uppercase().into())
    }

    /// The memory that it takes in the queue.
    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + self.message.capacity() + self.fields.capacity()
    }

    fn empty(level: Level, target: &'static str) -> Self {
        Self {
            time: Timestamp::now(),
            level,
            message: String::new(),
            fields: String::new(),
            peer_host: None,
            daemon: None,
            target,
            skipped: 0,
        }
    }
}

impl Visit for LogLine {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => {
                self.message.reserve(USUAL_BYTES);
                append_value(&mut self.message, value);
            }
            "log" => self.daemon = Some(append_value(&mut String::new(), value).trim_matches('"').into()),
            name => {
                if self.fields.is_empty() {
                    self.fields.reserve(USUAL_BYTES);
                }
                self.fields.extend([name, "="]);
                let text = append_value(&mut self.fields, value);
                if name == "peer" {
                    self.peer_host = host_of(text);
                }
                self.fields.push('\n');
            }
        }
    }
}

/// Appends the value, cut to length and with control characters spelt out, and gives what it appended.
fn append_value<'a>(text: &'a mut String, value: &dyn fmt::Debug) -> &'a str {
    let start = text.len();
    // Only a faulty `Debug` fails, and what it wrote until then is still worth logging.
    let _ = write!(text, "{value:?}");
    text.truncate(text.floor_char_boundary(start + MAX_VALUE_BYTES));
    if !text[start..].bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        let escaped = printable(&text[start..]);
        text.replace_range(start.., &escaped);
    }
    &text[start..]
}

/// `peer` is either `1.2.3.4:5` or a daemon's address, such as `<1.2.3.4:5?sock=schedd>`.
fn host_of(peer: &str) -> Option<IpAddr> {
    let socket: SocketAddr = peer.trim_start_matches('<').split(['?', '>']).next()?.parse().ok()?;
    Some(socket.ip())
}

impl LineRenderer {
    /// The line, with its newline.
    pub(super) fn render(&mut self, line: &LogLine) -> String {
        match self.format {
            LogFormat::Text => self.text(line),
            LogFormat::Json => json_text(line),
        }
    }

    fn text(&mut self, line: &LogLine) -> String {
        let second = Some(line.time.as_second());
        if self.last_second != second {
            self.last_second = second;
            self.local_time = line.time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string();
        }
        let mut text = format!("{} {:5} {}", self.local_time, line.level, line.message);
        for field in line.fields.lines() {
            text.extend([" ", field]);
        }
        if line.skipped > 0 {
            text += &format!(" (and {} more like this)", line.skipped);
        }
        text + "\n"
    }
}

fn json_text(line: &LogLine) -> String {
    let mut object = json!({
        "time": format!("{:.3}", line.time),
        "level": line.level.as_str().to_lowercase(),
        "daemon": line.daemon(),
        "message": line.message,
    });
    for (name, value) in line.fields.lines().filter_map(|field| field.split_once('=')) {
        object[name] = value.trim_matches('"').into();
    }
    if line.skipped > 0 {
        object["skipped"] = line.skipped.into();
    }
    format!("{object}\n")
}
