//! A loaded config, and the ways to ask it for a knob.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::expand::MacroExpander;
use crate::limits::WorkBudget;
use crate::load::{self, LoadedConfig};
use crate::syntax::list_items;
use crate::{BadKnob, BadValue, ConfigSource, FromKnob, LoadError, RawKnob, knob};

/// The config as one daemon or tool reads it. Immutable, and cheap to clone.
///
/// Names ignore case. `NAME` is looked up as `LOCALNAME.NAME`, then as `SUBSYSTEM.NAME`, then as itself.
///
/// [`text`](Self::text) and the methods named after a type insist on a value: for a knob that is set to
/// nothing they use its built-in default, and if there is none they fail.
#[derive(Clone)]
pub struct Config {
    loaded: Arc<LoadedConfig>,
    part: Option<Arc<BuiltInProgram>>,
}

/// Another of HTCondor's programs whose work the daemon does too, as a startd does its starters'.
struct BuiltInProgram {
    config: Config,
    reads: fn(&str) -> bool,
}

/// A value as `condor_config_val` prints it, which carries on after a `$FUNCTION()` fails.
#[derive(Debug)]
pub struct LenientValue {
    /// `None` when undefined or empty.
    pub value: Option<String>,
    /// The first function that failed. A daemon that needs the knob stops on this.
    pub fault: Option<BadKnob>,
}

impl Config {
    /// Reads the config afresh. Facts about the host are detected only once for each `source`.
    pub fn load(source: &ConfigSource, subsystem: &str, local_name: Option<&str>) -> Result<Self, LoadError> {
        Ok(Self { loaded: Arc::new(load::load(source, subsystem, local_name)?), part: None })
    }

    /// Reads the config once more as `subsystem`, and looks up there each knob for which `reads` is true.
    ///
    /// A setting with the daemon's own prefix still counts, unless there is one with the part's.
    pub fn with_part(self, subsystem: &str, reads: fn(&str) -> bool) -> Result<Self, LoadError> {
        let config = Self::load(&self.loaded.source, subsystem, None)?;
        Ok(Self { part: Some(Arc::new(BuiltInProgram { config, reads })), ..self })
    }

    /// The config as the subsystem of [`with_part`](Self::with_part) reads it.
    pub fn part(&self) -> Option<&Self> {
        self.part.as_ref().map(|part| &part.config)
    }

    pub fn subsystem(&self) -> &str {
        self.loaded.table.subsystem()
    }

    pub fn local_name(&self) -> Option<&str> {
        self.loaded.table.local_name()
    }

    /// The expanded value; `None` when undefined or empty.
    pub fn get(&self, name: &str) -> Result<Option<String>, BadKnob> {
        self.lenient(name)?.strict()
    }

    /// Like [`get`](Self::get), but fails only when there is no value to show, as in a macro loop.
    pub fn lenient(&self, name: &str) -> Result<LenientValue, BadKnob> {
        self.loaded.source.note_asked(name);
        self.expand(name, self.loaded_for(name).table.read(name))
    }

    pub fn text(&self, name: &str) -> Result<String, BadKnob> {
        self.required(name)
    }

    pub fn boolean(&self, name: &str) -> Result<bool, BadKnob> {
        self.required(name)
    }

    pub fn integer(&self, name: &str) -> Result<i64, BadKnob> {
        self.required(name)
    }

    pub fn real(&self, name: &str) -> Result<f64, BadKnob> {
        self.required(name)
    }

    pub fn seconds(&self, name: &str) -> Result<Duration, BadKnob> {
        self.required(name)
    }

    pub fn path(&self, name: &str) -> Result<PathBuf, BadKnob> {
        self.required(name)
    }

    /// `None` when undefined or empty, so an administrator can switch off a default.
    pub fn optional<T: FromKnob>(&self, name: &str) -> Result<Option<T>, BadKnob> {
        self.get(name)?.map(|value| self.convert(name, &value, T::from_knob)).transpose()
    }

    /// The value split at commas and white space; empty when undefined.
    pub fn list(&self, name: &str) -> Result<Vec<String>, BadKnob> {
        Ok(list_items(&self.get(name)?.unwrap_or_default()).map(str::to_owned).collect())
    }

    /// A size such as `4096`, `10 Mb` or `128*1024`. Units are powers of 1024.
    pub fn bytes(&self, name: &str) -> Result<Option<u64>, BadKnob> {
        self.get(name)?.map(|value| self.convert(name, &value, knob::bytes)).transpose()
    }

    /// The error for a value that the caller rejects.
    pub fn bad(&self, name: &str, problem: impl Display) -> BadKnob {
        let setting = self.explain(name);
        let loaded = self.loaded_for(name);
        let value = setting.as_ref().map(|setting| {
            let expanded =
                MacroExpander::new(&loaded.table, &loaded.source, &mut WorkBudget::for_knob()).expand(&setting.raw);
            expanded.unwrap_or_else(|_| setting.raw.clone())
        });
        BadKnob::new(name, setting, value.as_deref(), problem)
    }

    /// The setting that gives `name` its value.
    pub fn explain(&self, name: &str) -> Option<RawKnob> {
        self.loaded_for(name).table.explain(name)
    }

    /// Whether a file or the environment sets the knob, even to nothing.
    pub fn is_set(&self, name: &str) -> bool {
        self.explain(name).is_some_and(|setting| setting.origin.is_administrator())
    }

    /// Every name that is set or has a default, sorted without regard to case.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.loaded.table.names();
        if let Some(BuiltInProgram { config, reads }) = self.part.as_deref() {
            let table = &config.loaded.table;
            let of_part = table.set_names().map(|name| table.without_own_prefix(name).unwrap_or(name));
            names.extend(of_part.filter(|name| reads(name)).map(str::to_owned));
            names.sort_by_cached_key(|name| name.to_ascii_uppercase());
            names.dedup_by(|a, b| a.eq_ignore_ascii_case(b));
        }
        names
    }

    /// All that files, templates and the environment set, under any prefix, sorted by name.
    pub fn settings(&self) -> Vec<RawKnob> {
        self.loaded.table.settings()
    }

    /// A setting's value, without counting the setting as read. It stays as written if it cannot be expanded.
    pub fn expanded(&self, setting: &RawKnob) -> String {
        let mut budget = WorkBudget::for_knob();
        let mut expander = MacroExpander::new(&self.loaded.table, &self.loaded.source, &mut budget);
        let value = expander.expand(&setting.raw).ok();
        value.filter(|_| expander.into_first_error().is_none()).unwrap_or_else(|| setting.raw.clone())
    }

    /// Whether the setting of exactly this name has been asked for, through this config or a clone of it.
    ///
    /// Asking for `NAME` counts for both `NAME` and the `SUBSYSTEM.NAME` that overrides it.
    pub fn was_read(&self, name: &str) -> bool {
        self.loaded.table.was_read(name)
    }

    /// The files that were read, in order.
    pub fn files(&self) -> &[PathBuf] {
        &self.loaded.files
    }

    /// What `warning` lines said, and what else looked wrong while loading. Each names its place.
    pub fn warnings(&self) -> &[String] {
        &self.loaded.warnings
    }

    fn loaded_for(&self, name: &str) -> &LoadedConfig {
        let Some(part) = self.part.as_deref().filter(|part| (part.reads)(name)) else { return &self.loaded };
        let is_prefixed = |loaded: &LoadedConfig| loaded.table.is_set_with_own_prefix(name);
        if is_prefixed(&self.loaded) && !is_prefixed(&part.config.loaded) { &self.loaded } else { &part.config.loaded }
    }

    fn required<T: FromKnob>(&self, name: &str) -> Result<T, BadKnob> {
        let value = match self.get(name)? {
            Some(value) => Some(value),
            None => self.expand(name, self.loaded_for(name).table.default_for(name))?.strict()?,
        };
        let value = value.ok_or_else(|| self.bad(name, "it has no default; give it a value"))?;
        self.convert(name, &value, T::from_knob)
    }

    fn convert<T>(&self, name: &str, value: &str, parse: fn(&str) -> Result<T, BadValue>) -> Result<T, BadKnob> {
        parse(value).map_err(|problem| BadKnob::new(name, self.explain(name), Some(value), problem))
    }

    fn expand(&self, name: &str, raw: Option<&str>) -> Result<LenientValue, BadKnob> {
        let bad = |problem: &dyn Display| BadKnob::new(name, self.explain(name), raw, problem);
        let mut budget = WorkBudget::for_knob();
        let loaded = self.loaded_for(name);
        let mut expander = MacroExpander::new(&loaded.table, &loaded.source, &mut budget);
        let value = expander.expand(raw.unwrap_or_default()).map_err(|limit| bad(&limit))?;
        let fault = expander.into_first_error().map(|fault| bad(&fault));
        Ok(LenientValue { value: Some(value).filter(|value| !value.is_empty()), fault })
    }
}

impl LenientValue {
    fn strict(self) -> Result<Option<String>, BadKnob> {
        self.fault.map_or(Ok(self.value), Err)
    }
}

// Values and the environment may hold secrets, so they are left out.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("subsystem", &self.subsystem())
            .field("local_name", &self.local_name())
            .field("files", &self.files())
            .finish_non_exhaustive()
    }
}
