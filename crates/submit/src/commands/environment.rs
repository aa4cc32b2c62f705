//! `environment` and `getenv`. Values may be secrets, so no message quotes one.

use std::collections::BTreeMap;

use eyrie_job::attr;
use glob::{MatchOptions, Pattern};

use crate::draft::JobDraft;
use crate::line::{SubmitLine, list};
use crate::{SubmitError, words};

pub(super) fn read(draft: &mut JobDraft) -> Result<(), SubmitError> {
    let mut variables = BTreeMap::new();
    if let Some(line) = draft.find(&["getenv", "get_env"])? {
        let is_wanted = filter(&line, draft.settings.allows_getenv)?;
        // A job ad cannot hold a line break, which the shell's exported functions have.
        let fit = draft.macros.environment().filter(|(name, value)| is_wanted(name) && !value.contains(['\n', '\r']));
        variables.extend(fit.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    if let Some(line) = draft.find(&["environment", "env"])? {
        let entries = match line.value.starts_with('"') {
            true => words::split_quoted(&line.value).map_err(|why| line.error_without_value(why))?,
            false => line.value.split(';').map(|entry| entry.trim_ascii_start().to_owned()).collect(),
        };
        for (number, entry) in (1..).zip(entries).filter(|(_, entry)| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or_else(|| {
                line.error_without_value(format_args!("entry {number} is not NAME=value; write \"A=1 B='two words'\""))
            })?;
            variables.insert(name.to_owned(), value.to_owned());
        }
    }
    draft.ad.set(attr::ENVIRONMENT, words::join(variables.iter().map(|(name, value)| format!("{name}={value}"))));
    Ok(())
}

/// True, false, or names with `*` in them, of which those after a `!` are left out.
fn filter(line: &SubmitLine, allows_all: bool) -> Result<impl Fn(&str) -> bool + use<>, SubmitError> {
    let patterns = match line.boolean() {
        Ok(true) if !allows_all => {
            return Err(line.error("SUBMIT_ALLOW_GETENV forbids this; list the variables, as in `getenv = PATH, LANG`"));
        }
        Ok(true) => "*",
        Ok(false) => "!*",
        Err(_) => &line.value,
    };
    let mut wanted = Vec::new();
    let mut unwanted = Vec::new();
    for written in list(patterns) {
        let (text, into) = written.strip_prefix('!').map_or((written, &mut wanted), |text| (text, &mut unwanted));
        into.push(Pattern::new(text).map_err(|why| line.error(why.msg))?);
    }
    Ok(move |name: &str| {
        let is_match = |pattern: &Pattern| {
            pattern.matches_with(name, MatchOptions { case_sensitive: false, ..MatchOptions::new() })
        };
        (wanted.is_empty() || wanted.iter().any(is_match)) && !unwanted.iter().any(is_match)
    })
}
