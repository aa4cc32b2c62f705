//! Reads HTCondor's journal of ads, the format of its collector's and its accountant's files.
//!
//! A line is an operation: `101 key …` makes an ad, `102 key` deletes it, `103 key Name value` sets an attribute and
//! `104 key Name` removes one. What lies between `105` and `106` counts only if the `106` is there.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

const MAX_LINE_BYTES: u64 = 8 << 20;
/// For the ads and the open transaction together.
const MAX_BYTES: usize = 2 << 30;
/// About what an ad or an attribute takes beside its text.
const OVERHEAD: usize = 128;

#[derive(Debug, Default, PartialEq)]
pub struct JournalContents {
    /// By key.
    pub ads: BTreeMap<String, JournalEntry>,
    /// The line at which a write begins that a crash cut short. Nothing from there on counts.
    pub unfinished: Option<usize>,
    bytes: usize,
}

/// One ad of a journal.
#[derive(Debug, PartialEq)]
pub struct JournalEntry {
    /// The line that made it.
    pub line: usize,
    /// Its attributes, by name in lower case.
    pub fields: BTreeMap<String, JournalField>,
}

/// One attribute, with the line that last set it.
#[derive(Debug, PartialEq)]
pub struct JournalField {
    pub line: usize,
    pub name: String,
    pub text: String,
}

#[derive(Debug, thiserror::Error)]
pub enum UnreadableJournal {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is damaged at line {line}: {why}")]
    Damaged { line: usize, why: &'static str },
    #[error("by line {line} its ads take more than 2 GiB")]
    TooLarge { line: usize },
}

/// Gives the ads as they are at the end, but only those whose keys are wanted.
pub fn read(mut source: impl BufRead, is_wanted: impl Fn(&str) -> bool) -> Result<JournalContents, UnreadableJournal> {
    let mut contents = JournalContents::default();
    let mut pending = Vec::new();
    let mut pending_bytes = 0;
    for line in 1.. {
        let mut bytes = Vec::new();
        let length = source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
        let text = eyrie_classad::text_from_bytes(&bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        match (text, bytes.ends_with(b"\n")) {
            _ if length == 0 => break,
            (_, false) if length as u64 == MAX_LINE_BYTES => {
                return Err(UnreadableJournal::Damaged { line, why: "the line is longer than 8 MiB" });
            }
            ("", _) => {}
            ("106", _) => contents.unfinished = None,
            ("105", _) | (_, false) => contents.unfinished = contents.unfinished.or(Some(line)),
            _ => {
                pending_bytes += text.len() + OVERHEAD;
                pending.push((line, text.to_owned()));
            }
        }
        if contents.bytes + pending_bytes > MAX_BYTES {
            return Err(UnreadableJournal::TooLarge { line });
        }
        if contents.unfinished.is_none() {
            pending_bytes = 0;
            for (line, text) in pending.drain(..) {
                contents.apply(line, &text, &is_wanted).map_err(|why| UnreadableJournal::Damaged { line, why })?;
            }
        }
    }
    Ok(contents)
}

impl JournalContents {
    fn apply(&mut self, line: usize, text: &str, is_wanted: impl Fn(&str) -> bool) -> Result<(), &'static str> {
        const UNKNOWN: &str = "no earlier line makes the ad that it changes";
        let (operation, rest) = word(text);
        let mut freed = 0;
        let (key, rest) = word(rest);
        let (name, value) = word(rest);
        match (operation, [key, name, value].map(|part| !part.is_empty())) {
            ("107", _) => {}
            ("101" | "102" | "103" | "104", [true, ..]) if !is_wanted(key) => {}
            ("101", [true, ..]) if self.ads.contains_key(key) => {}
            ("101", [true, ..]) => {
                self.bytes += key.len() + OVERHEAD;
                self.ads.insert(key.into(), JournalEntry { line, fields: BTreeMap::new() });
            }
            ("102", [true, false, false]) => {
                let size =
                    |entry: JournalEntry| key.len() + OVERHEAD + entry.fields.into_values().map(size).sum::<usize>();
                freed = self.ads.remove(key).map_or(0, size);
            }
            ("103", [true, true, true]) => {
                let fields = &mut self.ads.get_mut(key).ok_or(UNKNOWN)?.fields;
                self.bytes += name.len() + value.len() + OVERHEAD;
                let field = JournalField { line, name: name.into(), text: value.into() };
                freed = fields.insert(name.to_ascii_lowercase(), field).map_or(0, size);
            }
            ("104", [true, true, false]) => {
                freed = self.ads.get_mut(key).ok_or(UNKNOWN)?.fields.remove(&name.to_ascii_lowercase()).map_or(0, size);
            }
            _ => return Err("expected an operation from 101 to 107, with its arguments"),
        }
        self.bytes -= freed;
        Ok(())
    }
}

fn size(field: JournalField) -> usize {
    field.name.len() + field.text.len() + OVERHEAD
}

/// The first word, and what follows the space after it.
fn word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_ascii_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "107 1 CreationTimestamp 5\n101 a * *\n103 a Note \"x  y\"\n103 a Gone 1\n101 b * *\n\
                         105 \n104 a gone\n102 b\n106 \n";

    fn summary(text: &str) -> (Vec<String>, Option<usize>) {
        let contents = read(text.as_bytes(), |key| key != "unwanted").unwrap();
        let fields = contents.ads.iter().flat_map(|(key, entry)| entry.fields.values().map(move |field| (key, field)));
        (fields.map(|(key, field)| format!("{key}.{} = {}", field.name, field.text)).collect(), contents.unfinished)
    }

    #[test]
    fn a_file_that_an_editor_saved_reads_like_a_clean_one() {
        for text in [
            CLEAN.to_owned(),
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\n\n"),
            CLEAN.replace(" a ", "\ta  "),
            format!("\u{feff}{CLEAN}"),
            format!("{CLEAN}101 unwanted * *\n103 unwanted A 1\n  "),
            CLEAN.trim_end().to_owned(),
        ] {
            assert_eq!(summary(&text), (vec!["a.Note = \"x  y\"".to_owned()], None), "{text:?}");
        }
    }

    #[test]
    fn a_write_that_was_cut_short_is_left_out_and_pointed_to() {
        for tail in ["103 a Note 12", "105\n102 a\n", "105\n102 a\n10"] {
            assert_eq!(summary(&format!("{CLEAN}{tail}")), (summary(CLEAN).0, Some(10)), "{tail:?}");
        }
    }

    #[test]
    fn damage_is_reported_with_its_line() {
        for (tail, line) in [("nonsense\n", 10), ("103 a Note\n", 10), ("105\n103 b A 1\n106\n", 11)] {
            let error = read(format!("{CLEAN}{tail}").as_bytes(), |_| true).unwrap_err().to_string();
            assert!(error.contains(&format!("at line {line}:")), "{error}");
        }
        let endless = read(io::BufReader::new(io::repeat(b'1')), |_| true).unwrap_err().to_string();
        assert!(endless.contains("line 1: the line is longer"), "{endless}");
    }
}
