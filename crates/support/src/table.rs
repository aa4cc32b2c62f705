//! The rows of `table.txt`, and finding the one that a name belongs to.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::LazyLock;

/// What each daemon does with a config knob.
pub static KNOBS: LazyLock<TableSection> = LazyLock::new(|| TableSection::parse("[knobs]"));
/// What `eyrie submit` does with a command. One that it passes on for another to judge is named by its attribute.
pub static COMMANDS: LazyLock<TableSection> = LazyLock::new(|| TableSection::parse("[commands]"));
/// What the schedd and the workers do with an attribute of a job's ad.
pub static ATTRIBUTES: LazyLock<TableSection> = LazyLock::new(|| TableSection::parse("[attributes]"));
/// The ClassAd functions that only some of HTCondor's daemons have.
pub static FUNCTIONS: LazyLock<TableSection> = LazyLock::new(|| TableSection::parse("[functions]"));

const TABLE: &str = include_str!("../table.txt");
/// What `<DAEMON>`, `<PART>` and `<LEVEL>` stand for in a name.
const DAEMONS: [&str; 5] = ["MASTER", "COLLECTOR", "NEGOTIATOR", "SCHEDD", "STARTD"];
const PARTS: [&str; 3] = ["SHADOW", "STARTER", "SHARED_PORT"];
const LEVELS: [&str; 12] = [
    "DEFAULT",
    "ALLOW",
    "READ",
    "WRITE",
    "ADMINISTRATOR",
    "CONFIG",
    "DAEMON",
    "NEGOTIATOR",
    "CLIENT",
    "ADVERTISE_STARTD",
    "ADVERTISE_SCHEDD",
    "ADVERTISE_MASTER",
];

/// What Eyrie does with a name, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SupportStatus {
    /// Eyrie acts on it.
    Honoured,
    /// Nothing is lost without it.
    Needless,
    /// It has no effect, and Eyrie says so.
    Reported,
    /// Eyrie will not go on as if it had not been asked for.
    Refused,
}

/// Who acts on a name in HTCondor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameReader {
    /// Every daemon, shadow and starter.
    All,
    Master,
    Collector,
    Negotiator,
    Schedd,
    Shadow,
    Startd,
    Starter,
    Submit,
    /// Nobody, but other knobs take their values from it.
    Macro,
    /// A program that Eyrie does not replace.
    Other,
}

/// What the table says of a group of names.
#[derive(Debug)]
pub struct TableRow {
    pub status: SupportStatus,
    pub readers: Vec<NameReader>,
    /// For a knob, a clause about Eyrie. For a command or an attribute, the name of the feature.
    pub reason: Option<&'static str>,
    /// The values that ask for nothing that Eyrie does not do.
    pub harmless: Vec<&'static str>,
    /// If there is one, a value asks for something only by listing this word.
    pub listing: Option<&'static str>,
    /// The knob confines something, so a prefix that Eyrie cannot apply to it is refused.
    pub is_guard: bool,
    /// HTCondor itself no longer acts on the knob.
    pub is_obsolete: bool,
    /// The attribute asks for something only when it is true.
    pub is_boolean: bool,
    /// The names, as the table has them.
    pub forms: Vec<&'static str>,
}

/// One of a row's names, with its daemon and level filled in. It may still have `*`.
#[derive(Clone, Copy, Debug)]
pub struct TableEntry<'a> {
    pub row: &'a TableRow,
    /// The name as the table has it, such as `MAX_<DAEMON>_LOG`.
    pub form: &'static str,
    /// The name in upper case, such as `MAX_SCHEDD_LOG`.
    pub name: &'a str,
    /// The daemon that was filled in, which is then the only reader.
    pub daemon: Option<NameReader>,
}

/// The knobs, the commands, the attributes or the ClassAd functions.
pub struct TableSection {
    rows: Vec<TableRow>,
    /// The names without `*`, in upper case.
    exact: HashMap<String, TablePosition>,
    /// The names with `*`, the most exact first.
    patterns: Vec<(String, TablePosition)>,
}

/// Where in the table a name comes from.
#[derive(Clone, Copy)]
struct TablePosition {
    row: usize,
    form: &'static str,
    daemon: Option<NameReader>,
}

impl TableSection {
    pub fn rows(&self) -> &[TableRow] {
        &self.rows
    }

    /// The entry that a name, in any case and without a prefix, falls under.
    pub fn find(&self, name: &str) -> Option<TableEntry<'_>> {
        let name = name.to_ascii_uppercase();
        if let Some((name, position)) = self.exact.get_key_value(&name) {
            return Some(self.entry(name, position));
        }
        let (pattern, position) = self.patterns.iter().find(|(pattern, _)| fits(pattern, &name))?;
        Some(self.entry(pattern, position))
    }

    /// Every name of the section, in no order.
    pub fn entries(&self) -> impl Iterator<Item = TableEntry<'_>> {
        let patterns = self.patterns.iter().map(|(pattern, position)| (pattern, position));
        self.exact.iter().chain(patterns).map(|(name, position)| self.entry(name, position))
    }

    fn entry<'a>(&'a self, name: &'a str, position: &TablePosition) -> TableEntry<'a> {
        TableEntry { row: &self.rows[position.row], form: position.form, name, daemon: position.daemon }
    }

    /// The table is part of the program, and a test reads all of it, so a fault in it panics.
    fn parse(title: &str) -> Self {
        let lines = TABLE.lines().skip_while(|line| *line != title).skip(1).take_while(|line| !line.starts_with('['));
        let mut rows = Vec::<TableRow>::new();
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match line.strip_prefix(' ') {
                Some(names) => rows.last_mut().expect("names follow a row").forms.extend(names.split_whitespace()),
                None => rows.push(TableRow::parse(line)),
            }
        }
        let mut names = HashMap::new();
        for (row, forms) in rows.iter().map(|row| &row.forms).enumerate() {
            for &form in forms {
                for (name, daemon) in fill_in(form) {
                    let position = TablePosition { row, form, daemon };
                    // A name that is spelt out overrides one that was filled in.
                    if form.contains('<') {
                        names.entry(name).or_insert(position);
                    } else {
                        names.insert(name, position);
                    }
                }
            }
        }
        let mut patterns = Vec::from_iter(names.extract_if(|name, _| name.contains('*')));
        patterns.sort_by_cached_key(|(pattern, _)| (Reverse(pattern.replace('*', "").len()), pattern.clone()));
        Self { rows, exact: names, patterns }
    }
}

impl TableEntry<'_> {
    pub fn is_pattern(&self) -> bool {
        self.name.contains('*')
    }

    /// Whether that daemon or tool acts on this name in HTCondor.
    pub fn concerns(&self, reader: NameReader) -> bool {
        let is_daemon = reader < NameReader::Submit;
        match self.daemon {
            Some(daemon) if self.row.readers == [NameReader::All] => daemon == reader,
            _ => self.row.readers.iter().any(|&listed| listed == reader || listed == NameReader::All && is_daemon),
        }
    }
}

impl TableRow {
    fn parse(line: &'static str) -> Self {
        let (head, reason) = line.split_once(": ").map_or((line, None), |(head, reason)| (head, Some(reason)));
        let mut words = head.split(' ');
        let status = match words.next() {
            Some("honoured") => SupportStatus::Honoured,
            Some("needless") => SupportStatus::Needless,
            Some("reported") => SupportStatus::Reported,
            Some("refused") => SupportStatus::Refused,
            _ => panic!("no status in the row `{line}`"),
        };
        let readers = words.next().unwrap_or_default().split(',').map(NameReader::named).collect::<Option<_>>();
        let mut row = Self {
            status,
            readers: readers.unwrap_or_else(|| panic!("an unknown reader in the row `{line}`")),
            reason,
            harmless: Vec::new(),
            listing: None,
            is_guard: false,
            is_obsolete: false,
            is_boolean: false,
            forms: Vec::new(),
        };
        for flag in words {
            match flag.split_once('=').unwrap_or((flag, "")) {
                ("guard", "") => row.is_guard = true,
                ("obsolete", "") => row.is_obsolete = true,
                ("boolean", "") => row.is_boolean = true,
                ("unless", values) => row.harmless = values.split(',').collect(),
                ("listing", word) => row.listing = Some(word),
                _ => panic!("an unknown flag in the row `{line}`"),
            }
        }
        row
    }
}

impl NameReader {
    /// The reader with this word in the table, or with this subsystem.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "all" => Self::All,
            "master" | "shared_port" => Self::Master,
            "collector" => Self::Collector,
            "negotiator" => Self::Negotiator,
            "schedd" => Self::Schedd,
            "shadow" => Self::Shadow,
            "startd" => Self::Startd,
            "starter" => Self::Starter,
            "submit" => Self::Submit,
            "macro" => Self::Macro,
            "other" => Self::Other,
            _ => return None,
        })
    }
}

/// Each name that a form stands for, in upper case, with the daemon in it.
fn fill_in(form: &str) -> Vec<(String, Option<NameReader>)> {
    let name = form.split(':').next().unwrap_or(form).to_ascii_uppercase();
    let with_each = |gap, subsystems: &[&str]| {
        Vec::from_iter(subsystems.iter().map(|subsystem| (name.replace(gap, subsystem), NameReader::named(subsystem))))
    };
    let names = if name.contains("<DAEMON>") {
        with_each("<DAEMON>", &DAEMONS)
    } else if name.contains("<PART>") {
        with_each("<PART>", &PARTS)
    } else {
        vec![(name, None)]
    };
    if !form.contains("<LEVEL>") {
        return names;
    }
    names.iter().flat_map(|(name, daemon)| LEVELS.map(|level| (name.replace("<LEVEL>", level), *daemon))).collect()
}

/// Whether the name fits the pattern, in which `*` stands for any text. The cost is linear in the name.
fn fits(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let start = pieces.next().unwrap_or_default();
    let end = pieces.next_back().unwrap_or_default();
    let Some(mut rest) = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) else { return false };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    true
}
