//! `TransferOutputRemaps`: `name = path; name = path`, where a backslash escapes the separator that is next due.

use std::ffi::OsString;
use std::path::Path;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_host::hash::SipHashMap;

use crate::file_name::is_url;
use crate::limits::MAX_REMAPS;

#[derive(Default)]
pub(crate) struct Remaps(SipHashMap<OsString, String>);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CircularRemap;

impl Remaps {
    pub(crate) fn parse(text: &str) -> Self {
        let rule = |rule| {
            let (name, path) = split_once(rule, '=')?;
            let tidy =
                |text: &str, escaped, plain| text.replace(['\t', '\n'], "").replace(escaped, plain).trim().to_owned();
            Some((tidy(name, "\\=", "="), tidy(path, "\\;", ";")))
        };
        let mut remaps = Self::default();
        for (name, path) in rules(text).filter_map(rule) {
            remaps.0.entry(path_from_text(&name).into()).or_insert(path);
        }
        remaps
    }

    /// A rule that counts only if no earlier one has the name.
    pub(crate) fn add(&mut self, name: &str, path: &str) {
        if name != path {
            self.0.entry(name.into()).or_insert_with(|| path.into());
        }
    }

    /// Where the rules lead the name, or the nearest folder of it that has one; and what is left of the name.
    ///
    /// The first comes wholly from the rules. Where a rule leads is looked up again.
    pub(crate) fn find<'a>(&self, name: &'a Path) -> Result<Option<(String, &'a Path)>, CircularRemap> {
        let Some((path, rest)) = self.step(name) else { return Ok(None) };
        let mut path = path.to_owned();
        for _ in 0..MAX_REMAPS {
            path = match self.step(&path_from_text(&path)) {
                None => return Ok(Some((path, rest))),
                Some((next, below)) if below.as_os_str().is_empty() => next.into(),
                Some((next, below)) => format!("{next}/{}", text_from_os(below)),
            };
        }
        Err(CircularRemap)
    }

    /// The URL to which the rules lead this very name.
    pub(crate) fn url_of(&self, name: &Path) -> Option<String> {
        let (url, rest) = self.find(name).ok()??;
        (rest.as_os_str().is_empty() && is_url(&url)).then_some(url)
    }

    fn step<'a>(&self, name: &'a Path) -> Option<(&str, &'a Path)> {
        name.ancestors().filter(|part| !part.as_os_str().is_empty()).find_map(|part| {
            let path = self.0.get(part.as_os_str())?;
            Some((path.as_str(), name.strip_prefix(part).ok()?))
        })
    }
}

/// Each rule as it was written.
pub(crate) fn rules(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let split = split_once(text, ';');
        rest = split.map(|(_, rest)| rest);
        Some(split.map_or(text, |(rule, _)| rule))
    })
}

pub(crate) fn split_once(text: &str, separator: char) -> Option<(&str, &str)> {
    let (at, _) = text.match_indices(separator).find(|(at, _)| !text[..*at].ends_with('\\'))?;
    Some((&text[..at], &text[at + 1..]))
}
