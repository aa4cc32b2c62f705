//! Putting other people's text on a terminal or in a log.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

/// A longer cell is printed whole, but does not widen its column.
const MAX_COLUMN_WIDTH: usize = 100;

/// The colours of the output, by their ANSI codes.
#[derive(Clone, Copy)]
pub enum Colour {
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Blue = 34,
}

/// Colours the text, if standard output is a terminal that wants colour.
pub fn paint(text: &str, colour: Colour) -> String {
    static IS_WANTED: LazyLock<bool> = LazyLock::new(|| {
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        io::stdout().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
    });
    if *IS_WANTED { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.into() }
}

/// The colour of a word that tells how a slot, a job or a step is doing.
fn colour_of(word: &str) -> Option<Colour> {
    match word {
        "Claimed" | "Busy" | "running" => Some(Colour::Blue),
        "Unclaimed" | "ok" | "completed" => Some(Colour::Green),
        "Matched" | "Preempting" | "Drained" | "Owner" | "Retiring" | "Suspended" | "held" => Some(Colour::Yellow),
        "failed" => Some(Colour::Red),
        _ => None,
    }
}

/// Spells out control characters, so that text cannot move the cursor or forge a line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for next in text.chars() {
        if is_control_or_bidi(next) {
            safe.extend(next.escape_default());
        } else {
            safe.push(next);
        }
    }
    safe
}

/// As [`printable`], for JSON, which by itself escapes only the controls of ASCII.
pub fn printable_json(json: &str) -> String {
    let escape = |next: char| {
        if is_control_or_bidi(next) && next > '~' { format!("\\u{:04x}", u32::from(next)) } else { next.into() }
    };
    json.chars().map(escape).collect()
}

/// Whether the character controls a terminal, or the direction of text.
fn is_control_or_bidi(next: char) -> bool {
    next.is_control() || matches!(next, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes a table whose columns are as wide as their widest cells. Every cell is made [`printable`].
pub fn table(out: &mut impl Write, headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> io::Result<()> {
    let headings = headings.iter().map(|heading| heading.to_string()).collect();
    let rows: Vec<Vec<_>> =
        [headings].into_iter().chain(rows).map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_COLUMN_WIDTH);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for (number, row) in rows.iter().enumerate() {
        let padded = |(cell, width): (&String, &usize)| {
            let colour = if number == 0 { Some(Colour::Bold) } else { colour_of(cell) };
            let padding = " ".repeat(width.saturating_sub(cell.chars().count()));
            colour.map_or_else(|| cell.clone(), |colour| paint(cell, colour)) + &padding
        };
        let cells: Vec<_> = row.iter().zip(&widths).map(padded).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_keeps_its_meaning_and_its_lines_but_cannot_steer_a_terminal() {
        let value = serde_json::json!(["\u{9b}2J\u{202e}é"]);
        let printed = super::printable_json(&format!("{value:#}"));
        assert_eq!(printed, "[\n  \"\\u009b2J\\u202eé\"\n]");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&printed).unwrap(), value);
    }
}
