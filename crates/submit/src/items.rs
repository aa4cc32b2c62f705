//! The items of a `queue` statement: from the description, a file, a command or a folder.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;

use eyrie_config::{Origin, Script, read_text};
use glob::{MatchOptions, Pattern};

use crate::SubmitError;
use crate::error::excerpt;
use crate::line::list;
use crate::notes::Notes;
use crate::statement::{Mode, Statement};

const MOST_ITEMS: usize = 2_000_000;
/// When an item has this character, nothing else separates its fields.
const UNIT_SEPARATOR: char = '\x1f';

/// All of them, whatever the slice. A statement without items has one, which is empty.
pub(crate) fn load(
    statement: &Statement,
    script: &mut Script,
    folder: &Path,
    at: &Origin,
    notes: &mut Notes,
) -> Result<Vec<String>, SubmitError> {
    let Some(mode) = statement.mode else { return Ok(vec![String::new()]) };
    let text = match statement.rest.strip_prefix('(') {
        Some(rest) => in_parentheses(rest, script, at)?,
        None if mode != Mode::From => statement.rest.to_owned(),
        None if statement.rest.ends_with('|') => script.output_of(statement.rest, at)?,
        None => from_file(statement.rest, folder).map_err(|why| {
            SubmitError::at(at, format_args!("cannot read the items in {}: {why}", excerpt(statement.rest)))
        })?,
    };
    let lines = text.lines().map(str::trim_ascii).filter(|line| !line.is_empty());
    let items: Vec<_> = match mode {
        Mode::From => lines.take(MOST_ITEMS + 1).map(str::to_owned).collect(),
        Mode::In => list(&text).take(MOST_ITEMS + 1).map(str::to_owned).collect(),
        Mode::Matching { files, folders } => {
            let is_wanted = |name: &String| if name.ends_with('/') { folders } else { files };
            let (mut items, mut seen) = (Vec::new(), HashSet::new());
            for pattern in list(&text) {
                let mut found = matches(pattern, folder, at)?.filter(is_wanted).peekable();
                if found.peek().is_none() {
                    notes.warn(at, format_args!("nothing matches {}", excerpt(pattern)));
                }
                items.extend(found.filter(|name| seen.insert(name.clone())).take(MOST_ITEMS + 1 - items.len()));
            }
            items
        }
    };
    if items.len() > MOST_ITEMS {
        return Err(SubmitError::at(
            at,
            format_args!("`queue` has more than {MOST_ITEMS} items; submit them in parts"),
        ));
    }
    Ok(items)
}

/// Exactly `count` fields. The last has the rest of the item, and those that it lacks are empty.
pub(crate) fn fields(item: &str, count: usize) -> Vec<&str> {
    let is_explicit = item.contains(UNIT_SEPARATOR);
    let (mut fields, mut rest) = (Vec::with_capacity(count), item);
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

fn in_parentheses(first_line: &str, script: &mut Script, at: &Origin) -> Result<String, SubmitError> {
    if let Some(all) = first_line.strip_suffix(')') {
        return Ok(all.to_owned());
    }
    let mut text = first_line.to_owned();
    while let Some(line) = script.next_line() {
        if line.starts_with(')') {
            return Ok(text);
        }
        text.extend(["\n", &line]);
    }
    Err(SubmitError::at(at, "the items of this `queue` never end; put `)` on a line of its own after them"))
}

fn from_file(name: &str, folder: &Path) -> io::Result<String> {
    if name == "-" { read_text(io::stdin()) } else { read_text(File::open(folder.join(name))?) }
}

/// Sorted, and spelt as the pattern is. The name of a folder ends in a slash.
fn matches(pattern: &str, folder: &Path, at: &Origin) -> Result<impl Iterator<Item = String> + use<>, SubmitError> {
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default().trim_end_matches('/');
    let (start, within) = pattern.split_at(literal.rfind('/').map_or(0, |slash| slash + 1));
    let (start, base) = (start.to_owned(), folder.join(start));
    // As in the shell, `**` is no more than `*`: a search has only as many levels as its pattern.
    let mut letters: Vec<_> = within.chars().collect();
    letters.dedup_by(|next, previous| *next == '*' && *previous == '*');
    let whole = Path::new(&Pattern::escape(&base.to_string_lossy())).join(String::from_iter(letters));
    let found = glob::glob_with(&whole.to_string_lossy(), MatchOptions::new())
        .map_err(|why| SubmitError::at(at, format_args!("{} is not a pattern: {}", excerpt(pattern), why.msg)))?;
    let shows_hidden = within.starts_with('.') || within.contains("/.");
    Ok(found.flatten().filter_map(move |path| {
        let name = path.strip_prefix(&base).unwrap_or(&path).to_string_lossy();
        let is_hidden = name.starts_with('.') || name.contains("/.");
        let is_alias = name.is_empty() || name.ends_with("..");
        let slash = if path.is_dir() { "/" } else { "" };
        (!is_alias && (shows_hidden || !is_hidden)).then(|| format!("{start}{}{slash}", name.trim_end_matches('/')))
    }))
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
