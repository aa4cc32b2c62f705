//! The settings that have no effect, which `eyrie doctor` and the daemons report.

use std::collections::{BTreeMap, HashSet};

use eyrie_config::{Config, KnobOrigin, RawKnob};

use crate::refused::refused_knobs;
use crate::setting::{asks_for_something, is_slot_type, split_prefix, value_of};
use crate::table::{KNOBS, NameReader, SupportStatus};

/// A line of the config that has no effect.
#[derive(Clone, Debug)]
pub struct DroppedSetting {
    pub setting: RawKnob,
    pub reason: DropReason,
}

/// Why a setting has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DropReason {
    /// HTCondor would act on it. This has the table's reason, if it gives one.
    Lacking(Option<&'static str>),
    /// Eyrie has the knob, but not for a shadow, a starter or a daemon with this prefix.
    Prefix,
    /// Eyrie has knobs of this form, but nothing names this one's group, slot type or list.
    Unlisted,
    /// The table has no such name, and no other setting mentions it.
    Unknown,
    /// It may be for a program that Eyrie does not replace on this host, but the table does not spell out its name.
    Foreign,
    /// HTCondor itself no longer acts on it, for this reason.
    Obsolete(&'static str),
    /// Nothing is lost without it, for this reason.
    Needless(&'static str),
}

/// The administrator's settings that none of these daemons acts on or refuses, sorted by name.
///
/// Each daemon must have read its settings already, since a name outside the table counts as used if it was asked for.
pub fn dropped_settings(daemons: &[&Config]) -> Vec<DroppedSetting> {
    // A schedd or a startd has two views of the config: its own, and that of its shadows or starters.
    let views = Vec::from_iter(daemons.iter().flat_map(|&daemon| [daemon].into_iter().chain(daemon.part())));
    let mut settings = BTreeMap::new();
    for view in &views {
        for setting in view.settings().into_iter().filter(|setting| setting.origin.is_administrator()) {
            settings.entry(setting.name.to_ascii_uppercase()).or_insert((*view, setting));
        }
    }
    let mentioned = mentioned_names(settings.values().map(|(_, setting)| setting));
    let read = HashSet::<_>::from_iter(settings.keys().filter(|key| views.iter().any(|view| view.was_read(key))));
    let refused = daemons.iter().flat_map(|daemon| refused_knobs(daemon));
    let refused = HashSet::<_>::from_iter(refused.map(|knob| knob.name().to_ascii_uppercase()));

    let mut dropped = Vec::new();
    for (key, (view, setting)) in settings.iter().filter(|(key, _)| !refused.contains(*key)) {
        let (prefix, name) = split_prefix(key);
        let readers = Vec::from_iter(views.iter().filter_map(|view| reader_under(prefix, view)));
        let usage = SettingUsage { is_read: read.contains(key), is_mentioned: mentioned.contains(name), readers };
        if let Some(reason) = drop_reason(view, setting, &usage) {
            dropped.push(DroppedSetting { setting: setting.clone(), reason });
        }
    }
    dropped
}

impl DropReason {
    /// Whether the administrator may have lost something by it.
    pub fn is_loss(self) -> bool {
        !matches!(self, Self::Foreign | Self::Needless(_))
    }

    /// A clause that says why the setting has no effect, if there is more to say than that.
    pub fn clause(self) -> Option<&'static str> {
        match self {
            Self::Lacking(reason) => reason,
            Self::Prefix => Some("it has one value for a daemon and all its shadows or starters"),
            Self::Unlisted => Some("no list or other knob refers to the name in it"),
            Self::Unknown => Some("it knows no knob of that name"),
            Self::Foreign => None,
            Self::Obsolete(reason) | Self::Needless(reason) => Some(reason),
        }
    }
}

/// What became of a setting on this host.
struct SettingUsage {
    /// Whether a daemon asked for it.
    is_read: bool,
    /// Whether another setting's value has its name, as a macro or in a list.
    is_mentioned: bool,
    /// Those of Eyrie's daemons on this host that the setting's prefix applies to.
    readers: Vec<NameReader>,
}

fn drop_reason(view: &Config, setting: &RawKnob, usage: &SettingUsage) -> Option<DropReason> {
    let (prefix, name) = split_prefix(&setting.name);
    // The prefix may be that of a daemon that HTCondor no longer has.
    if let Some(entry) = KNOBS.find(prefix)
        && entry.row.is_obsolete
    {
        return entry.row.reason.map(DropReason::Obsolete);
    }
    // HTCondor's templates define many macros for the administrator to use or not.
    let is_template = matches!(setting.origin, KnobOrigin::Template { .. });
    let is_used = usage.is_read || usage.is_mentioned;
    let entry = match KNOBS.find(name) {
        // An administrator's own macro may happen to fit a pattern.
        Some(entry) if entry.is_pattern() && is_used => return None,
        Some(entry) => entry,
        None if is_used || is_template => return None,
        None if usage.readers.is_empty() => return Some(DropReason::Foreign),
        None => return Some(DropReason::Unknown),
    };
    let row = entry.row;
    if row.is_obsolete {
        return if usage.is_mentioned { None } else { row.reason.map(DropReason::Obsolete) };
    }
    if !usage.readers.iter().any(|&reader| entry.concerns(reader)) {
        return entry.is_pattern().then_some(DropReason::Foreign);
    }
    match row.status {
        SupportStatus::Honoured if usage.is_read || is_template => None,
        // The master's patterns are for daemons that another host may list.
        SupportStatus::Honoured if entry.is_pattern() => {
            Some(if row.readers == [NameReader::Master] { DropReason::Foreign } else { DropReason::Unlisted })
        }
        SupportStatus::Honoured => {
            let is_for_shadow_or_starter =
                matches!(NameReader::named(prefix), Some(NameReader::Shadow | NameReader::Starter));
            (is_for_shadow_or_starter || is_slot_type(prefix)).then_some(DropReason::Prefix)
        }
        SupportStatus::Needless => row.reason.map(DropReason::Needless),
        // A refused knob that gets here asks for nothing, or for more access than Eyrie gives.
        SupportStatus::Refused if !entry.form.contains("<LEVEL>") => None,
        SupportStatus::Reported | SupportStatus::Refused => {
            asks_for_something(row, &value_of(view, setting)?).then_some(DropReason::Lacking(row.reason))
        }
    }
}

/// The view's daemon, if a setting with this prefix, in upper case, is meant for it.
fn reader_under(prefix: &str, view: &Config) -> Option<NameReader> {
    let reader = NameReader::named(view.subsystem())?;
    let applies = prefix.is_empty()
        || NameReader::named(prefix) == Some(reader)
        || view.local_name().is_some_and(|name| name.eq_ignore_ascii_case(prefix))
        || reader == NameReader::Starter && is_slot_type(prefix);
    applies.then_some(reader)
}

/// The words in the settings' values, in upper case. A setting that only adds to itself does not mention itself.
fn mentioned_names<'a>(settings: impl Iterator<Item = &'a RawKnob>) -> HashSet<String> {
    let words = settings.flat_map(|setting| {
        let words = setting.raw.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        words.filter(|word| !word.eq_ignore_ascii_case(&setting.name))
    });
    words.map(str::to_ascii_uppercase).collect()
}
