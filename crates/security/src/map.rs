//! `CERTIFICATE_MAPFILE`: lines of `METHOD pattern user` that rename whoever has authenticated.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};
use pcre2::bytes::{Regex, RegexBuilder};

use crate::method::Method;

const KNOB: &str = "CERTIFICATE_MAPFILE";
const MAX_FILE: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct Map {
    /// By method, in upper case.
    rules: HashMap<String, Vec<Rule>>,
}

enum Rule {
    Pattern(Regex, String),
    /// A run of literal names, which may be long.
    Names(HashMap<String, String>),
}

impl Map {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        let (mut map, literal) = (Self::default(), config.boolean("CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS")?);
        // Packaged configs name a map file that is often never written, which stock takes as empty.
        if let Some(path) = config.optional::<PathBuf>(KNOB)?.filter(|path| path.try_exists().unwrap_or(true)) {
            map.add_file(&path, literal, true).map_err(|problem| config.bad(KNOB, problem))?;
        }
        Ok(map)
    }

    /// The first line that fits decides. A user without a domain gets `domain`.
    pub(crate) fn user(&self, method: Method, name: &str, domain: &str) -> Option<String> {
        let user = self.rules.get(method.name())?.iter().find_map(|rule| match rule {
            Rule::Names(names) => names.get(name).cloned(),
            Rule::Pattern(pattern, user) => {
                let groups = pattern.captures(name.as_bytes()).ok()??;
                let mut pieces = user.split('\\');
                let start = pieces.next().unwrap_or_default().to_string();
                Some(pieces.fold(
                    start,
                    |user, piece| match piece.chars().next().and_then(|digit| digit.to_digit(10)) {
                        Some(number) => {
                            let group = groups.get(number as usize).map_or(&[][..], |group| group.as_bytes());
                            user + &String::from_utf8_lossy(group) + &piece[1..]
                        }
                        None => user + "\\" + piece,
                    },
                ))
            }
        })?;
        Some(if user.contains('@') { user } else { format!("{user}@{domain}") })
    }

    fn add_file(&mut self, path: &Path, literal: bool, may_include: bool) -> Result<(), String> {
        let problem = |what: &dyn std::fmt::Display| format!("{}: {what}", path.display());
        let file = path.metadata().map_err(|error| problem(&error))?;
        if file.is_dir() && !may_include {
            let entries = path.read_dir().map_err(|error| problem(&error))?.flatten();
            let is_backup = |name: &str| name.starts_with(['.', '#']) || name.ends_with('~') || name.contains(".rpm");
            let entries = entries.filter(|entry| !is_backup(&entry.file_name().to_string_lossy()));
            let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
            files.sort();
            return files.iter().try_for_each(|file| self.add_file(file, literal, false));
        }
        if !file.is_file() || file.len() > MAX_FILE {
            return Err(problem(&"it must be a plain file of at most 64 MiB"));
        }
        let text = std::fs::read_to_string(path).map_err(|error| problem(&error))?;
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
            let added = match line.strip_prefix("@include").filter(|_| may_include) {
                Some(other) => self.add_file(&path.with_file_name("").join(field(other).0), literal, false),
                None if line.is_empty() || line.starts_with('#') => Ok(()),
                None => self.add_line(line, literal),
            };
            added.map_err(|why| problem(&format!("line {number}: {why}")))?;
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str, literal: bool) -> Result<(), String> {
        let (method, rest) = field(line);
        let slashed = literal && rest.trim_start().starts_with('/');
        let (pattern, rest) = if slashed { quoted(&rest.trim_start()[1..], '/') } else { field(rest) };
        let (flags, rest) = rest.split_at(if slashed { rest.find([' ', '\t']).unwrap_or(0) } else { 0 });
        let (user, _) = field(rest);
        if user.is_empty() {
            return Err("expected a method, a name or pattern, and a user".into());
        }
        let rules = self.rules.entry(method.to_ascii_uppercase()).or_default();
        match rules.last_mut() {
            _ if slashed || !literal => {
                let pattern = if flags.contains('U') { format!("(?U){pattern}") } else { pattern };
                let regex = RegexBuilder::new().caseless(flags.contains('i')).build(&pattern);
                rules.push(Rule::Pattern(regex.map_err(|error| error.to_string())?, user));
            }
            Some(Rule::Names(names)) => _ = names.entry(pattern).or_insert(user),
            _ => rules.push(Rule::Names([(pattern, user)].into())),
        }
        Ok(())
    }
}

/// The next word or quoted text, and what follows it.
fn field(text: &str) -> (String, &str) {
    let text = text.trim_start();
    match text.strip_prefix('"') {
        Some(inner) => quoted(inner, '"'),
        None => {
            let (word, rest) = text.split_at(text.find([' ', '\t']).unwrap_or(text.len()));
            (word.into(), rest)
        }
    }
}

fn quoted(text: &str, end: char) -> (String, &str) {
    let (mut inner, mut rest) = (String::new(), text.chars());
    while let Some(next) = rest.next().filter(|next| *next != end) {
        let escaped = rest.as_str().starts_with([end, '\\']) && next == '\\';
        inner.extend(if escaped { rest.next() } else { Some(next) });
    }
    (inner, rest.as_str())
}
