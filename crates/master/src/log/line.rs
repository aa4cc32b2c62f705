//! One event, as a line of text or of JSON.

use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};

use eyrie_daemon::Daemon;
use jiff::Zoned;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use eyrie_terminal::printable;

const MAX_FIELD: usize = 2000;

pub(super) struct LogLine {
    time: Zoned,
    pub(super) level: Level,
    pub(super) message: String,
    fields: Vec<(&'static str, String)>,
    pub(super) host: Option<IpAddr>,
    /// Whose log it belongs in.
    pub(super) daemon: String,
    /// How many like it were left out before it.
    pub(super) skipped: u64,
}

impl LogLine {
    pub(super) fn new(level: Level, message: String) -> Self {
        Self { time: Zoned::now(), level, message, fields: Vec::new(), host: None, daemon: String::new(), skipped: 0 }
    }

    pub(super) fn of(event: &Event<'_>) -> Self {
        let mut line = Self::new(*event.metadata().level(), String::new());
        // Work that was moved off its task's thread is known only by its crate.
        let by_crate = || event.metadata().target().trim_start_matches("eyrie_").split(':').next().unwrap_or("");
        line.daemon = Daemon::current().map_or_else(|| by_crate().to_uppercase(), |name| name.to_string());
        event.record(&mut line);
        line
    }

    pub(super) fn text(&self) -> String {
        let mut text = format!("{} {:5} {}", self.time.strftime("%Y-%m-%d %H:%M:%S"), self.level, self.message);
        self.fields.iter().for_each(|(name, value)| _ = write!(text, " {name}={value}"));
        if self.skipped > 0 {
            _ = write!(text, " (and {} more like this)", self.skipped);
        }
        text + "\n"
    }

    pub(super) fn json(&self) -> String {
        let time = format!("{:.3}", self.time.timestamp());
        let level = self.level.as_str().to_lowercase();
        let mut line = json!({"time": time, "level": level, "daemon": self.daemon, "message": self.message});
        self.fields.iter().for_each(|(name, value)| line[*name] = value.trim_matches('"').into());
        if self.skipped > 0 {
            line["skipped"] = self.skipped.into();
        }
        format!("{line}\n")
    }
}

impl Visit for LogLine {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        let text = printable(&text[..text.floor_char_boundary(MAX_FIELD)]);
        if field.name() == "peer" {
            let socket = text.trim_start_matches('<').split(['?', '>']).next().and_then(|socket| socket.parse().ok());
            self.host = socket.map(|socket: SocketAddr| socket.ip());
        }
        match field.name() {
            "message" => self.message = text,
            "log" => self.daemon = text.trim_matches('"').into(),
            name => self.fields.push((name, text)),
        }
    }
}
