//! The items of a `queue` statement: from the description, a file, a command or a folder.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_config::{KnobOrigin, SubmitMacros, read_text};
use glob::Pattern;

use crate::SubmitError;
use crate::error::excerpt;
use crate::line::list;
use crate::notes::SubmissionNotes;
use crate::statement::{ItemSource, QueueStatement};

const MAX_ITEMS: usize = 2_000_000;
/// When an item has this character, nothing else separates its fields.
const UNIT_SEPARATOR: char = '\x1f';

/// Reads all the items, whatever the slice. A statement without items has one, which is empty.
pub(crate) fn load(
    statement: &QueueStatement,
    macros: &mut SubmitMacros,
    folder: &Path,
    at: &KnobOrigin,
    notes: &mut SubmissionNotes,
) -> Result<Vec<String>, SubmitError> {
    let Some(mode) = statement.mode else { return Ok(vec![String::new()]) };
    let text = match statement.rest.strip_prefix('(') {
        Some(rest) => in_parentheses(rest, macros, at)?,
        None if mode != ItemSource::From => statement.rest.to_owned(),
        None if statement.rest.ends_with('|') => macros.output_of(statement.rest, at)?,
        None => from_file(statement.rest, folder).map_err(|why| {
            SubmitError::at(at, format_args!("cannot read the items in {}: {why}", excerpt(statement.rest)))
        })?,
    };
    let lines = text.lines().map(str::trim_ascii).filter(|line| !line.is_empty());
    let items: Vec<_> = match mode {
        ItemSource::From => lines.take(MAX_ITEMS + 1).map(str::to_owned).collect(),
        ItemSource::In => list(&text).take(MAX_ITEMS + 1).map(str::to_owned).collect(),
        ItemSource::Matching { files, folders } => {
            let is_wanted = |name: &String| if name.ends_with('/') { folders } else { files };
            let mut items = Vec::new();
            let mut seen = HashSet::new();
            for pattern in list(&text) {
                let mut found = matches(pattern, folder, at)?.filter(is_wanted).peekable();
                if found.peek().is_none() {
                    notes.warn(at, format_args!("nothing matches {}", excerpt(pattern)));
                }
                items.extend(found.filter(|name| seen.insert(name.clone())).take(MAX_ITEMS + 1 - items.len()));
            }
            items
        }
    };
    if items.len() > MAX_ITEMS {
        return Err(SubmitError::at(at, format_args!("`queue` has more than {MAX_ITEMS} items; submit them in parts")));
    }
    Ok(items)
}

/// Splits an item into exactly `count` fields. The last has the rest of the item, and those that it lacks are empty.
pub(crate) fn fields(item: &str, count: usize) -> Vec<&str> {
    let is_explicit = item.contains(UNIT_SEPARATOR);
    let mut fields = Vec::with_capacity(count);
    let mut rest = item;
    for _ in 1..count {
        let separators: &[char] = if is_explicit { &[UNIT_SEPARATOR] } else { &[',', ' ', '\t'] };
        let (field, following) = rest.split_at(rest.find(separators).unwrap_or(rest.len()));
        fields.push(field.trim_ascii());
        // Spaces around a comma belong to it.
        let following = following.trim_ascii_start();
        rest = following.strip_prefix(separators[0]).unwrap_or(following).trim_ascii_start();
    }
    fields.push(rest);
    fields
}

fn in_parentheses(first_line: &str, macros: &mut SubmitMacros, at: &KnobOrigin) -> Result<String, SubmitError> {
    if let Some(all) = first_line.strip_suffix(')') {
        return Ok(all.to_owned());
    }
    let mut text = first_line.to_owned();
    while let Some(line) = macros.next_line() {
        if line.starts_with(')') {
            return Ok(text);
        }
        text.extend(["\n", &line]);
    }
    Err(SubmitError::at(at, "the items of this `queue` never end; put `)` on a line of its own after them"))
}

fn from_file(name: &str, folder: &Path) -> io::Result<String> {
    if name == "-" { read_text(io::stdin()) } else { read_text(File::open(folder.join(path_from_text(name)))?) }
}

/// The names that match, sorted and spelt as the pattern is. The name of a folder ends in a slash.
fn matches(pattern: &str, folder: &Path, at: &KnobOrigin) -> Result<impl Iterator<Item = String> + use<>, SubmitError> {
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default().trim_end_matches('/');
    let (start, within) = pattern.split_at(literal.rfind('/').map_or(0, |slash| slash + 1));
    let shows_hidden = within.starts_with('.') || within.contains("/.");
    let on_disk = |name: &str| folder.join(path_from_text(name));
    let mut found = vec![start.to_owned()];
    for level in within.split('/').filter(|level| !level.is_empty()) {
        // As in the shell, `**` is no more than `*`: a search has only as many levels as its pattern.
        let mut letters: Vec<_> = level.chars().collect();
        letters.dedup_by(|next, previous| *next == '*' && *previous == '*');
        let wanted = Pattern::new(&String::from_iter(letters))
            .map_err(|why| SubmitError::at(at, format_args!("{} is not a pattern: {}", excerpt(pattern), why.msg)))?;
        let mut deeper = Vec::new();
        for parent in found.iter().filter(|parent| parent.is_empty() || parent.ends_with('/')) {
            // The glob crate's own search passes over names that are not UTF-8.
            let mut names = if level.contains(['*', '?', '[']) {
                let entries = fs::read_dir(on_disk(parent)).into_iter().flatten().flatten();
                Vec::from_iter(entries.map(|entry| text_from_os(&entry.file_name()).into_owned()))
            } else {
                Vec::from_iter(on_disk(&format!("{parent}{level}")).symlink_metadata().map(|_| level.to_owned()))
            };
            names.retain(|name| wanted.matches(name) && (shows_hidden || !name.starts_with('.')));
            names.sort();
            let paths = names.iter().map(|name| format!("{parent}{name}"));
            deeper.extend(paths.map(|path| if on_disk(&path).is_dir() { path + "/" } else { path }));
        }
        found = deeper;
    }
    let is_alias =
        |path: &str| path == start || matches!(path.trim_end_matches('/').rsplit('/').next(), Some("." | ".."));
    found.retain(|path| !is_alias(path) && (path.ends_with('/') || !pattern.ends_with('/')));
    Ok(found.into_iter())
}

#[cfg(test)]
mod tests {
    use super::fields;

    #[test]
    fn the_last_field_takes_the_rest() {
        assert_eq!(fields("a  b , c d, e", 3), ["a", "b", "c d, e"]);
        assert_eq!(fields("a,,c", 3), ["a", "", "c"]);
        assert_eq!(fields("a", 3), ["a", "", ""]);
        assert_eq!(fields("a b\x1f c,d\x1fe", 3), ["a b", "c,d", "e"]);
    }
}
