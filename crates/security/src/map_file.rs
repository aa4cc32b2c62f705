//! `CERTIFICATE_MAPFILE`: lines of `METHOD pattern user` that rename whoever has authenticated.
//! ClassAd user maps have the same format.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::SipHashMap;
use pcre2::bytes::{Regex, RegexBuilder};

use crate::key_reader::{key_reader, read_public};
use crate::method::AuthMethod;
use crate::shared::SharedByKnobs;

const KNOB: &str = "CERTIFICATE_MAPFILE";

#[derive(Default)]
pub(crate) struct MapFile {
    /// By method, in upper case.
    rules: SipHashMap<String, Vec<MapRule>>,
    /// The files and folders that it was read from.
    pub(crate) paths: Vec<PathBuf>,
    /// Of all that the files say.
    pub(crate) digest: [u8; 32],
}

/// What the files say now. Only if that is new are they parsed.
#[derive(Default, PartialEq)]
struct MapFileText {
    literal: bool,
    /// Whether each name stands for all that start with it.
    prefixes: bool,
    paths: Vec<PathBuf>,
    /// Runs of lines between includes: the file, the first line's number, and the lines.
    runs: Vec<(PathBuf, usize, String)>,
}

enum MapRule {
    Pattern(Regex, String),
    /// A run of literal names, which may be long.
    Names(SipHashMap<String, String>),
    /// A run of prefixes, of which the longest that fits decides.
    Prefixes(Vec<(String, String)>),
}

/// One of a daemon's ClassAd user maps, whose lines have `*` for a method.
pub struct UserMap(MapFile);

impl UserMap {
    /// It is empty unless `<subsystem>_CLASSAD_USER_MAP_NAMES` lists it.
    pub fn read(config: &Config, subsystem: &str, name: &str) -> Result<Self, BadKnob> {
        if !config
            .list(&format!("{subsystem}_CLASSAD_USER_MAP_NAMES"))?
            .iter()
            .any(|listed| listed.eq_ignore_ascii_case(name))
        {
            return Ok(Self(MapFile::default()));
        }
        let prefixes = config.optional(&format!("CLASSAD_USER_MAP_PREFIX_{name}"))?.unwrap_or(false);
        let mut text = MapFileText { literal: true, prefixes, ..MapFileText::default() };
        let mut knob = format!("CLASSAD_USER_MAPFILE_{name}");
        if let Some(path) = config.optional::<PathBuf>(&knob)? {
            text.add_file(&path, true).map_err(|problem| config.bad(&knob, problem))?;
        } else {
            knob = format!("CLASSAD_USER_MAPDATA_{name}");
            text.runs.extend(config.optional(&knob)?.map(|lines| ("its value".into(), 1, lines)));
        }
        MapFile::parse(&text).map(Self).map_err(|problem| config.bad(&knob, problem))
    }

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
            text.add_file(&path, true).map_err(|problem| config.bad(KNOB, problem))?;
        }
        MAPS.find_or(text, Self::parse).map_err(|problem| config.bad(KNOB, problem))
    }

    /// A user without a domain gets `domain`.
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
        })
    }

    fn parse(text: &MapFileText) -> Result<Self, String> {
        let mut map = Self { paths: text.paths.clone(), digest: text.digest(), ..Self::default() };
        for (path, first, lines) in &text.runs {
            let lines = (*first..).zip(lines.lines().map(str::trim));
            for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
                map.add_line(line, text).map_err(|why| format!("{}: line {number}: {why}", path.display()))?;
            }
        }
        Ok(map)
    }

    fn add_line(&mut self, line: &str, &MapFileText { literal, prefixes, .. }: &MapFileText) -> Result<(), String> {
        let (method, rest) = next_field(line);
        let slashed = literal && !prefixes && rest.trim_start().starts_with('/');
        let (pattern, rest) = if slashed { quoted(&rest.trim_start()[1..], '/') } else { next_field(rest) };
        let (flags, rest) = rest.split_at(if slashed { rest.find([' ', '\t']).unwrap_or(0) } else { 0 });
        let (user, _) = next_field(rest);
        if user.is_empty() {
            return Err("expected a method, a name or pattern, and a user".into());
        }
        let rules = self.rules.entry(method.to_ascii_uppercase()).or_default();
        match rules.last_mut() {
            _ if slashed || !literal => {
                let pattern = if flags.contains('U') { format!("(?U){pattern}") } else { pattern };
                let regex = RegexBuilder::new().caseless(flags.contains('i')).build(&pattern);
                rules.push(MapRule::Pattern(regex.map_err(|error| error.to_string())?, user));
            }
            Some(MapRule::Prefixes(run)) => run.push((pattern, user)),
            _ if prefixes => rules.push(MapRule::Prefixes(vec![(pattern, user)])),
            Some(MapRule::Names(names)) => _ = names.entry(pattern).or_insert(user),
            _ => rules.push(MapRule::Names(SipHashMap::from_iter([(pattern, user)]))),
        }
        Ok(())
    }
}

impl MapFileText {
    fn digest(&self) -> [u8; 32] {
        let mut digest = openssl::sha::Sha256::new();
        digest.update(&[self.literal.into()]);
        self.runs.iter().for_each(|(.., lines)| digest.update(lines.as_bytes()));
        digest.finish()
    }

    fn add_file(&mut self, path: &Path, may_include: bool) -> Result<(), String> {
        let text = String::from_utf8(read_public(path)?);
        let text = text.map_err(|_| format!("{}: it is not UTF-8 text", path.display()))?;
        let text = text.trim_start_matches('\u{feff}');
        if !may_include || !text.contains("@include") {
            self.runs.push((path.into(), 1, text.into()));
            return Ok(());
        }
        let mut run = (path.into(), 1, String::new());
        for (number, line) in (1..).zip(text.split_inclusive('\n')) {
            let Some(other) = line.trim().strip_prefix("@include") else {
                run.2 += line;
                continue;
            };
            self.runs.push(std::mem::replace(&mut run, (path.into(), number + 1, String::new())));
            let included = self.include(path.with_file_name("").join(next_field(other).0));
            included.map_err(|why| format!("{}: line {number}: {why}", path.display()))?;
        }
        self.runs.push(run);
        Ok(())
    }

    fn include(&mut self, path: PathBuf) -> Result<(), String> {
        self.paths.push(path.clone());
        let mut names = key_reader().list(&path);
        if names.is_empty() && !path.is_dir() {
            return self.add_file(&path, false);
        }
        names.retain(|name| !(name.starts_with(['.', '#']) || name.ends_with('~') || name.contains(".rpm")));
        names.sort();
        names.iter().try_for_each(|name| self.add_file(&path.join(name), false))
    }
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

fn quoted(text: &str, end: char) -> (String, &str) {
    let mut inner = String::new();
    let mut rest = text.chars();
    while let Some(next) = rest.next().filter(|next| *next != end) {
        let escaped = rest.as_str().starts_with([end, '\\']) && next == '\\';
        inner.extend(if escaped { rest.next() } else { Some(next) });
    }
    (inner, rest.as_str())
}
