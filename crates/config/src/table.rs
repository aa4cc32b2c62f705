//! The unexpanded settings, and the order in which a name is looked up among them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::limits::{ConfigLimit, MAX_TABLE_BYTES};
use crate::syntax::strip_prefix_ignore_case;
use crate::{KnobOrigin, RawKnob, defaults};

pub(crate) struct KnobTable {
    subsystem: String,
    local_name: Option<String>,
    /// By upper-case name.
    entries: HashMap<String, KnobEntry>,
    bytes: usize,
    /// Set only for a submit description.
    pub(crate) submit_scope: Option<SubmitScope>,
}

/// What the macros of a submit description see in place of the config's prefixes and defaults.
#[derive(Default)]
pub(crate) struct SubmitScope {
    /// By upper-case name.
    pub(crate) defaults: HashMap<String, String>,
    /// Where `$Ff()` starts from.
    pub(crate) folder: PathBuf,
}

struct KnobEntry {
    name: String,
    raw: String,
    origin: KnobOrigin,
    was_read: AtomicBool,
}

impl KnobTable {
    pub(crate) fn new(subsystem: &str, local_name: Option<&str>) -> Self {
        let local_name = local_name.filter(|name| !name.is_empty()).map(str::to_owned);
        Self { subsystem: subsystem.to_owned(), local_name, entries: HashMap::new(), bytes: 0, submit_scope: None }
    }

    pub(crate) fn subsystem(&self) -> &str {
        &self.subsystem
    }

    pub(crate) fn local_name(&self) -> Option<&str> {
        self.local_name.as_deref()
    }

    pub(crate) fn set(&mut self, name: &str, raw: String, origin: KnobOrigin) -> Result<(), ConfigLimit> {
        let entry = KnobEntry { name: name.to_owned(), raw, origin, was_read: AtomicBool::new(false) };
        self.bytes += entry.bytes();
        if let Some(old) = self.entries.insert(name.to_ascii_uppercase(), entry) {
            self.bytes -= old.bytes();
        }
        if self.bytes > MAX_TABLE_BYTES { Err(ConfigLimit::TableSize) } else { Ok(()) }
    }

    /// The unexpanded value. Every spelling of the name counts as read, since the knob itself is honoured.
    pub(crate) fn read(&self, name: &str) -> Option<&str> {
        if let Some(job) = &self.submit_scope {
            let key = name.to_ascii_uppercase();
            let entry = self.entries.get(&key).inspect(|entry| entry.was_read.store(true, Ordering::Relaxed));
            return entry.map(|entry| &entry.raw).or_else(|| job.defaults.get(&key)).map(String::as_str);
        }
        let mut found = None;
        for key in self.keys(name) {
            let entry = self.entries.get(&key).inspect(|entry| entry.was_read.store(true, Ordering::Relaxed));
            found = found.or(entry.map(|entry| entry.raw.as_str())).or_else(|| Some(&defaults::find(&key)?.raw));
        }
        found
    }

    /// Where exactly this name was set.
    pub(crate) fn origin(&self, name: &str) -> Option<&KnobOrigin> {
        self.entries.get(&name.to_ascii_uppercase()).map(|entry| &entry.origin)
    }

    /// The names that are set, in no order and without the defaults.
    pub(crate) fn set_names(&self) -> impl Iterator<Item = &str> {
        self.entries.values().map(|entry| entry.name.as_str())
    }

    pub(crate) fn default_for(&self, name: &str) -> Option<&'static str> {
        self.keys(name).find_map(|key| defaults::find(&key)).map(|knob| knob.raw.as_str())
    }

    pub(crate) fn explain(&self, name: &str) -> Option<RawKnob> {
        self.keys(name).find_map(|key| match self.entries.get(&key) {
            Some(entry) => Some(self.setting(entry)),
            None => defaults::find(&key).map(|knob| RawKnob {
                name: knob.name.to_owned(),
                raw: knob.raw.clone(),
                origin: KnobOrigin::Default,
                default: Some(knob.raw.clone()),
            }),
        })
    }

    /// `NAME` for `PREFIX.NAME`, when the prefix is this daemon's.
    pub(crate) fn without_own_prefix<'a>(&self, name: &'a str) -> Option<&'a str> {
        self.prefixes().find_map(|prefix| strip_prefix_ignore_case(name, prefix)?.strip_prefix('.'))
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.names_starting_with("")
    }

    /// `start` is in upper case.
    pub(crate) fn names_starting_with(&self, start: &str) -> Vec<String> {
        let built_in = defaults::starting_with(start).map(|(key, knob)| (key, knob.name));
        let set = self.entries.iter().filter(|(key, _)| key.starts_with(start));
        let names: BTreeMap<_, _> = built_in.chain(set.map(|(key, entry)| (key, entry.name.as_str()))).collect();
        names.into_values().map(str::to_owned).collect()
    }

    pub(crate) fn unread(&self) -> Vec<RawKnob> {
        let unread = |entry: &KnobEntry| entry.origin.is_administrator() && !entry.was_read.load(Ordering::Relaxed);
        let sorted: BTreeMap<_, _> = self.entries.iter().filter(|(_, entry)| unread(entry)).collect();
        sorted.into_values().map(|entry| self.setting(entry)).collect()
    }

    pub(crate) fn settings(&self) -> Vec<RawKnob> {
        let sorted: BTreeMap<_, _> =
            self.entries.iter().filter(|(_, entry)| entry.origin != KnobOrigin::Detected).collect();
        sorted.into_values().map(|entry| self.setting(entry)).collect()
    }

    pub(crate) fn was_read(&self, name: &str) -> bool {
        self.entries.get(&name.to_ascii_uppercase()).is_some_and(|entry| entry.was_read.load(Ordering::Relaxed))
    }

    pub(crate) fn is_set_with_own_prefix(&self, name: &str) -> bool {
        self.keys(name).any(|key| key.len() > name.len() && self.entries.contains_key(&key))
    }

    fn setting(&self, entry: &KnobEntry) -> RawKnob {
        let bare = entry.name.rsplit('.').next().unwrap_or_default();
        let default = self.default_for(&entry.name).or_else(|| self.default_for(bare)).map(str::to_owned);
        RawKnob { name: entry.name.clone(), raw: entry.raw.clone(), origin: entry.origin.clone(), default }
    }

    /// The keys under which `name` may be stored, most specific first.
    fn keys(&self, name: &str) -> impl Iterator<Item = String> {
        let prefixed = self.prefixes().map(move |prefix| [prefix, name].join("."));
        prefixed.chain([name.to_owned()]).map(|mut key| {
            key.make_ascii_uppercase();
            key
        })
    }

    fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.local_name().into_iter().chain([self.subsystem()])
    }
}

impl KnobEntry {
    fn bytes(&self) -> usize {
        size_of::<(String, Self)>() + 2 * self.name.len() + self.raw.len()
    }
}
