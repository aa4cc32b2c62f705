//! The map file, `CERTIFICATE_MAPFILE`: lines of `METHOD pattern user` that turn an authenticated name into a user of
//! the pool. ClassAd user maps have the same format.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::SipHashMap;
use pcre2::bytes::{Captures, Regex, RegexBuilder};

use crate::key_reader::{KeyReadError, key_reader, read_public};
use crate::method::AuthMethod;
use crate::shared::SharedByKnobs;

const KNOB: &str = "CERTIFICATE_MAPFILE";

/// The parsed rules of a map file and of the files that it includes.
#[derive(Default)]
pub(crate) struct MapFile {
    /// The rules of each method, in order, by the method's name in upper case.
    rules: SipHashMap<String, Vec<MapRule>>,
    /// The files and folders from which the rules were read.
    pub(crate) paths: Vec<PathBuf>,
    /// A digest of the files' text, by which a saved session notices a change.
    pub(crate) digest: [u8; 32],
}

/// What the files say now. The text is parsed only if no daemon of this process has parsed it already.
#[derive(Default, PartialEq)]
struct MapFileText {
    /// Whether a name is a pattern only when it stands between slashes.
    literal: bool,
    /// Whether each name stands for all that start with it.
    prefixes: bool,
    paths: Vec<PathBuf>,
    sections: Vec<MapFileSection>,
}

enum MapRule {
    /// A regular expression, and the user, who may refer to its groups.
    Pattern(Regex, String),
    /// Consecutive lines of literal names. There may be very many, so they are hashed.
    Names(SipHashMap<String, String>),
    /// Consecutive lines of prefixes, of which the longest that fits decides.
    Prefixes(Vec<(String, String)>),
}

/// Consecutive lines of one file, between its `@include` lines.
#[derive(PartialEq)]
struct MapFileSection {
    file: PathBuf,
    first_line: usize,
    lines: String,
}

/// Why a map file cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum MapFileError {
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error("{}: it is not UTF-8 text", .0.display())]
    NotText(PathBuf),
    #[error("{}: line {number}: {cause}", file.display())]
    AtLine { file: PathBuf, number: usize, cause: Box<MapFileError> },
    #[error("expected a method, a name or pattern, and a user")]
    MissingField,
    #[error(transparent)]
    Pattern(#[from] pcre2::Error),
}

/// One of a daemon's ClassAd user maps, whose lines have `*` for a method.
pub struct UserMap(MapFile);

impl UserMap {
    /// Reads the map of this name, which is empty unless `<subsystem>_CLASSAD_USER_MAP_NAMES` lists it.
    pub fn read(config: &Config, subsystem: &str, name: &str) -> Result<Self, BadKnob> {
        let listed = config.list(&format!("{subsystem}_CLASSAD_USER_MAP_NAMES"))?;
        if !listed.iter().any(|listed| listed.eq_ignore_ascii_case(name)) {
            return Ok(Self(MapFile::default()));
        }
        let prefixes = config.optional(&format!("CLASSAD_USER_MAP_PREFIX_{name}"))?.unwrap_or(false);
        let mut text = MapFileText { literal: true, prefixes, ..MapFileText::default() };
        let mut knob = format!("CLASSAD_USER_MAPFILE_{name}");
        if let Some(path) = config.optional::<PathBuf>(&knob)? {
            text.add_file(&path).map_err(|problem| config.bad(&knob, problem))?;
        } else {
            knob = format!("CLASSAD_USER_MAPDATA_{name}");
            let lines = config.optional(&knob)?;
            text.sections.extend(lines.map(|lines| MapFileSection::new(Path::new("its value"), 1, lines)));
        }
        MapFile::parse(&text).map(Self).map_err(|problem| config.bad(&knob, problem))
    }

    /// What the map gives for a name.
    pub fn get(&self, name: &str) -> Option<String> {
        self.get_by_method("*", name)
    }

    pub(crate) fn get_by_method(&self, method: &str, name: &str) -> Option<String> {
        self.0.find(&method.to_ascii_uppercase(), name)
    }
}

impl MapFile {
    pub(crate) fn read(config: &Config) -> Result<Arc<Self>, BadKnob> {
        static MAPS: SharedByKnobs<MapFileText, MapFile> = SharedByKnobs::new();
        let mut text =
            MapFileText { literal: config.boolean("CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS")?, ..MapFileText::default() };
        let path = config.optional::<PathBuf>(KNOB)?;
        text.paths.extend(path.clone());
        // Packaged configs name a map file that is often never written, which stock takes as empty.
        if let Some(path) = path.filter(|path| path.try_exists().unwrap_or(true)) {
            text.add_file(&path).map_err(|problem| config.bad(KNOB, problem))?;
        }
        MAPS.find_or(text, Self::parse).map_err(|problem| config.bad(KNOB, problem))
    }

    /// Maps an authenticated name. A user without a domain gets `domain`.
    pub(crate) fn user(&self, method: AuthMethod, name: &str, domain: &str) -> Option<String> {
        let user = self.find(method.name(), name)?;
        Some(if user.contains('@') { user } else { format!("{user}@{domain}") })
    }

    /// The first line that fits decides.
    fn find(&self, method: &str, name: &str) -> Option<String> {
        self.rules.get(method)?.iter().find_map(|rule| match rule {
            MapRule::Names(names) => names.get(name).cloned(),
            MapRule::Prefixes(prefixes) => {
                let fitting = prefixes.iter().rev().filter(|(prefix, _)| name.starts_with(prefix));
                fitting.max_by_key(|(prefix, _)| prefix.len()).map(|(_, user)| user.clone())
            }
            MapRule::Pattern(pattern, user) => {
                let groups = pattern.captures(name.as_bytes()).ok()??;
                Some(substitute_groups(user, &groups))
            }
        })
    }

    fn parse(text: &MapFileText) -> Result<Self, MapFileError> {
        let mut map = Self { paths: text.paths.clone(), digest: text.digest(), ..Self::default() };
        for MapFileSection { file, first_line, lines } in &text.sections {
            let lines = (*first_line..).zip(lines.lines().map(str::trim));
            for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
                map.add_line(line, text).map_err(|why| why.at_line(file, number))?;
            }
        }
        Ok(map)
    }

    fn add_line(
        &mut self,
        line: &str,
        &MapFileText { literal, prefixes, .. }: &MapFileText,
    ) -> Result<(), MapFileError> {
        let (method, rest) = next_field(line);
        let slashed = literal && !prefixes && rest.trim_start().starts_with('/');
        let (pattern, rest) = if slashed { quoted(&rest.trim_start()[1..], '/') } else { next_field(rest) };
        let (flags, rest) = rest.split_at(if slashed { rest.find([' ', '\t']).unwrap_or(0) } else { 0 });
        let (user, _) = next_field(rest);
        if user.is_empty() {
            return Err(MapFileError::MissingField);
        }
        let rules = self.rules.entry(method.to_ascii_uppercase()).or_default();
        match rules.last_mut() {
            _ if slashed || !literal => {
                let pattern = if flags.contains('U') { format!("(?U){pattern}") } else { pattern };
                let regex = RegexBuilder::new().caseless(flags.contains('i')).build(&pattern);
                rules.push(MapRule::Pattern(regex?, user));
            }
            Some(MapRule::Prefixes(run)) => run.push((pattern, user)),
            _ if prefixes => rules.push(MapRule::Prefixes(vec![(pattern, user)])),
            Some(MapRule::Names(names)) => {
                names.entry(pattern).or_insert(user);
            }
            _ => rules.push(MapRule::Names(SipHashMap::from_iter([(pattern, user)]))),
        }
        Ok(())
    }
}

impl MapFileText {
    fn digest(&self) -> [u8; 32] {
        let mut digest = openssl::sha::Sha256::new();
        digest.update(&[self.literal.into()]);
        for section in &self.sections {
            digest.update(section.lines.as_bytes());
        }
        digest.finish()
    }

    /// Adds a file, and the files that its `@include` lines name. Those cannot include others.
    fn add_file(&mut self, path: &Path) -> Result<(), MapFileError> {
        let text = read_text(path)?;
        let mut section = MapFileSection::new(path, 1, String::new());
        if !text.contains("@include") {
            self.sections.push(MapFileSection { lines: text, ..section });
            return Ok(());
        }
        for (number, line) in (1..).zip(text.split_inclusive('\n')) {
            let Some(other) = line.trim().strip_prefix("@include") else {
                section.lines += line;
                continue;
            };
            self.sections.push(section);
            section = MapFileSection::new(path, number + 1, String::new());
            let included = self.include(path.with_file_name("").join(next_field(other).0));
            included.map_err(|why| why.at_line(path, number))?;
        }
        self.sections.push(section);
        Ok(())
    }

    /// Adds one file, or the files of a folder in the order of their names.
    fn include(&mut self, path: PathBuf) -> Result<(), MapFileError> {
        self.paths.push(path.clone());
        let mut names = key_reader().list(&path);
        if names.is_empty() && !path.is_dir() {
            self.sections.push(MapFileSection::whole_file(&path)?);
            return Ok(());
        }
        names.retain(|name| !(name.starts_with(['.', '#']) || name.ends_with('~') || name.contains(".rpm")));
        names.sort();
        for name in names {
            self.sections.push(MapFileSection::whole_file(&path.join(name))?);
        }
        Ok(())
    }
}

impl MapFileSection {
    fn new(file: &Path, first_line: usize, lines: String) -> Self {
        Self { file: file.into(), first_line, lines }
    }

    fn whole_file(file: &Path) -> Result<Self, MapFileError> {
        Ok(Self::new(file, 1, read_text(file)?))
    }
}

impl MapFileError {
    fn at_line(self, file: &Path, number: usize) -> Self {
        Self::AtLine { file: file.into(), number, cause: Box::new(self) }
    }
}

/// The text of a file, without the byte order mark that Windows editors add.
fn read_text(path: &Path) -> Result<String, MapFileError> {
    let text = String::from_utf8(read_public(path)?).map_err(|_| MapFileError::NotText(path.into()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Replaces `\0` to `\9` in a rule's user with the groups that its pattern captured.
fn substitute_groups(template: &str, groups: &Captures) -> String {
    let mut pieces = template.split('\\');
    let mut user = pieces.next().unwrap_or_default().to_string();
    for piece in pieces {
        match piece.chars().next().and_then(|digit| digit.to_digit(10)) {
            Some(number) => {
                let group = groups.get(number as usize).map_or(&[][..], |group| group.as_bytes());
                user += &String::from_utf8_lossy(group);
                user += &piece[1..];
            }
            None => {
                user.push('\\');
                user += piece;
            }
        }
    }
    user
}

/// The next word or quoted text, and what follows it.
fn next_field(text: &str) -> (String, &str) {
    let text = text.trim_start();
    match text.strip_prefix('"') {
        Some(inner) => quoted(inner, '"'),
        None => {
            let (word, rest) = text.split_at(text.find([' ', '\t']).unwrap_or(text.len()));
            (word.into(), rest)
        }
    }
}

/// The text up to the closing `end`, with its escapes undone, and what follows it.
fn quoted(text: &str, end: char) -> (String, &str) {
    let mut inner = String::new();
    let mut rest = text.chars();
    while let Some(next) = rest.next().filter(|next| *next != end) {
        let escaped = rest.as_str().starts_with([end, '\\']) && next == '\\';
        inner.extend(if escaped { rest.next() } else { Some(next) });
    }
    (inner, rest.as_str())
}
