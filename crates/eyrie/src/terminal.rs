//! Putting other people's text on a terminal or in a log.

use std::io::{self, Write};

/// Control characters are spelt out, so that text cannot move the cursor or forge a line.
pub(crate) fn printable(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, next| {
        if steers(next) {
            safe.extend(next.escape_default())
        } else {
            safe.push(next)
        }
        safe
    })
}

/// JSON escapes only the controls of ASCII by itself.
pub(crate) fn printable_json(json: &str) -> String {
    let escape =
        |next: char| if steers(next) && next > '~' { format!("\\u{:04x}", u32::from(next)) } else { next.into() };
    json.chars().map(escape).collect()
}

fn steers(next: char) -> bool {
    next.is_control() || matches!(next, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Columns as wide as their widest cell, within reason.
pub(crate) fn table(
    out: &mut impl Write,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    let headings = headings.iter().map(|heading| heading.to_string()).collect();
    let rows: Vec<Vec<_>> =
        [headings].into_iter().chain(rows).map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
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
