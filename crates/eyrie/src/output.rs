//! What the commands' output has in common: JSON, messages on standard error, times, and the pages of `--watch`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use eyrie_terminal::{printable, printable_json};
use serde_json::{Value as Json, json};

pub(crate) fn print_json(object: &Json) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable_json(&format!("{object:#}")))
}

/// Writes a line such as `warning: ...` to standard error.
pub(crate) fn print_message(kind: &str, message: &str) {
    // A closed standard error is no reason to stop.
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(message));
}

/// Formats a Unix time in the local zone. `None` if it is beyond the calendar.
pub(crate) fn local_time(unix: i64, format: &str) -> Option<String> {
    let time = jiff::Timestamp::from_second(unix).ok()?;
    Some(time.to_zoned(jiff::tz::TimeZone::system()).strftime(format).to_string())
}

/// Rounds to at most two decimals.
pub(crate) fn rounded(amount: f64) -> String {
    ((amount * 100.0).round() / 100.0).to_string()
}

/// How a command that has `--json` and `--watch` shows its pages.
#[derive(Clone, Copy)]
pub(crate) struct PageStyle {
    pub(crate) json: bool,
    /// The seconds between the pages of a watch.
    pub(crate) watch: Option<u32>,
}

impl PageStyle {
    /// A watch prints each object on one line.
    pub(crate) fn json_page(self, object: &Json) -> Vec<u8> {
        let text = if self.watch.is_some() { object.to_string() } else { format!("{object:#}") };
        (printable_json(&text) + "\n").into()
    }

    /// A watch goes on after a failure, since the daemon may only be restarting.
    pub(crate) fn error_page(self, error: &anyhow::Error) -> Vec<u8> {
        let message = printable(&format!("{error:#}"));
        if self.json { format!("{}\n", json!({"error": message})) } else { format!("error: {message}\n") }.into()
    }

    /// Prints a page. In a watch it replaces the last one, and this returns when the next is due.
    pub(crate) async fn show(self, page: &[u8]) -> io::Result<()> {
        let mut out = io::stdout();
        let Some(seconds) = self.watch else { return out.write_all(page) };
        if !self.json {
            let clear = if out.is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
            writeln!(out, "{clear}{}, every {seconds} s\n", jiff::Zoned::now().strftime("%H:%M:%S"))?;
        }
        out.write_all(page)?;
        out.flush()?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
        Ok(())
    }
}
