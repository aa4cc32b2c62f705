//! The settings on which a daemon must not start: those that confine or forbid something that Eyrie would allow.

use eyrie_config::{BadKnob, Config, LoadError, RawKnob};

use crate::functions::lacking_function;
use crate::setting::{asks_for_something, is_slot_type, list_items, split_prefix, value_of};
use crate::table::{KNOBS, NameReader, SupportStatus, TableEntry};

/// Lets a schedd's config answer for its shadows, and a startd's for its starters. Any other is returned as it is.
///
/// A knob that in HTCondor only the shadow or the starter reads then has the value that it would have there.
pub fn with_shadow_or_starter(config: Config) -> Result<Config, LoadError> {
    match NameReader::named(config.subsystem()) {
        Some(NameReader::Schedd) => config.with_part("SHADOW", |name| is_read_only_by(name, NameReader::Shadow)),
        Some(NameReader::Startd) => config.with_part("STARTER", |name| is_read_only_by(name, NameReader::Starter)),
        _ => Ok(config),
    }
}

/// Every setting that keeps this daemon, or `eyrie submit`, from starting.
pub fn refused_knobs(config: &Config) -> Vec<BadKnob> {
    let mut refused = Vec::<BadKnob>::new();
    for view in [config].into_iter().chain(config.part()) {
        for refusal in view.settings().iter().filter_map(|setting| refusal(config, view, setting)) {
            if refused.iter().all(|known| known.name() != refusal.name()) {
                refused.push(refusal);
            }
        }
    }
    refused
}

/// `view` is the daemon's config, or that of its shadow or starter.
fn refusal(daemon: &Config, view: &Config, setting: &RawKnob) -> Option<BadKnob> {
    let reader = NameReader::named(view.subsystem())?;
    let problem = problem_with(daemon, view, reader, setting)?;
    let cure = match reader {
        NameReader::Submit => "use condor_submit".into(),
        NameReader::Master => "run Eyrie's daemons under a stock master".into(),
        _ => format!("add {} to EYRIE_STOCK_DAEMONS", daemon.subsystem()),
    };
    Some(view.bad(&setting.name, format!("{problem}. Remove it, or {cure}")))
}

/// Why Eyrie cannot do what the setting asks of this reader, if it cannot.
fn problem_with(daemon: &Config, view: &Config, reader: NameReader, setting: &RawKnob) -> Option<String> {
    let (prefix, name) = split_prefix(&setting.name);
    let entry = KNOBS.find(name)?;
    // A knob of the shadow or the starter may also have the prefix of the daemon that stands for it.
    let shadow_or_starter = daemon.part().and_then(|part| NameReader::named(part.subsystem()));
    let has_daemons_prefix = !prefix.is_empty() && shadow_or_starter.is_some_and(|part| entry.concerns(part));
    if !entry.concerns(reader) && !has_daemons_prefix {
        return None;
    }
    let is_for_slot_type = reader == NameReader::Starter && is_slot_type(prefix);
    let is_in_force = is_for_slot_type || view.explain(name)?.name == setting.name;
    if !is_in_force {
        return None;
    }
    let is_daemons_too = view.subsystem() == daemon.subsystem()
        || prefix.is_empty()
            && daemon.explain(name).is_some_and(|own| own.origin == setting.origin || own.name != setting.name);

    match entry.row.status {
        SupportStatus::Refused => {
            let value = value_of(view, setting)?;
            let is_asked_for = match split_access_list(&entry) {
                Some((list, owner)) => owner == reader && is_stricter(daemon, list, &value),
                None => asks_for_something(entry.row, &value),
            };
            is_asked_for.then(|| format!("Eyrie cannot do this: {}", entry.row.reason.unwrap_or_default()))
        }
        // In Eyrie a daemon has one value of such a knob, for itself and for all its shadows or starters.
        SupportStatus::Honoured if entry.row.is_guard && !is_daemons_too && entry.concerns(reader) => {
            let scope =
                if is_for_slot_type { "one type of slot".into() } else { view.subsystem().to_lowercase() + "s" };
            is_stricter(daemon, name, &value_of(view, setting)?)
                .then(|| format!("Eyrie cannot apply this to {scope} alone; set {name} to it without a prefix"))
        }
        SupportStatus::Honoured => {
            let value = value_of(view, setting)?;
            let function = lacking_function(&value, reader)?;
            Some(format!("Eyrie has no function {function}, so this would only give `error`"))
        }
        SupportStatus::Needless | SupportStatus::Reported => None,
    }
}

/// Whether a shadow or starter with this value could forbid something that its daemon's own value allows.
fn is_stricter(daemon: &Config, name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let for_daemon = format!("{name}_{}", daemon.subsystem());
    let for_any_level = name.strip_prefix("SEC_").and_then(|rest| {
        let feature = rest.strip_prefix("ADVERTISE_").unwrap_or(rest).split_once('_')?.1;
        Some(format!("SEC_DEFAULT_{feature}"))
    });
    let mut spellings = [for_daemon, name.clone()].into_iter().chain(for_any_level);
    let own = spellings.find_map(|knob| daemon.get(&knob).ok().flatten()).unwrap_or_default();
    let includes = |outer: &str, inner: &str| {
        list_items(inner).all(|item| list_items(outer).any(|listed| listed == "*" || listed.eq_ignore_ascii_case(item)))
    };
    if own == value {
        false
    } else if name.starts_with("ALLOW_") || name.ends_with("_METHODS") {
        !includes(value, if own.is_empty() { "*" } else { &own })
    } else if name.starts_with("DENY_") {
        !includes(&own, value)
    } else if ["_AUTHENTICATION", "_ENCRYPTION", "_INTEGRITY", "_NEGOTIATION"].iter().any(|end| name.ends_with(end)) {
        let is_required = |text: &str| text.trim().starts_with(['R', 'r', 'Y', 'y', 'T', 't']);
        is_required(value) && !is_required(&own)
    } else {
        true
    }
}

/// `ALLOW_WRITE_SHADOW` gives `ALLOW_WRITE` and the shadow.
fn split_access_list<'a>(entry: &TableEntry<'a>) -> Option<(&'a str, NameReader)> {
    if !entry.form.contains("<LEVEL>") {
        return None;
    }
    let (list, owner) = entry.name.rsplit_once('_')?;
    Some((list, NameReader::named(owner)?))
}

fn is_read_only_by(name: &str, reader: NameReader) -> bool {
    KNOBS.find(name).is_some_and(|entry| entry.row.readers == [reader])
}
