//! The settings on which a daemon must not start: those that confine or forbid something that Eyrie would allow.

use eyrie_config::{BadKnob, Config, FromKnob, LoadError, RawKnob};

use crate::{FUNCTIONS, KNOBS, NameReader, SupportStatus, TableEntry, TableRow};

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
    let (prefix, name) = split_prefix(&setting.name);
    // A knob of the shadow or the starter may also have the prefix of the daemon that plays it.
    let part = daemon.part().and_then(|part| NameReader::named(part.subsystem())).filter(|_| !prefix.is_empty());
    let entry =
        KNOBS.find(name).filter(|entry| entry.concerns(reader) || part.is_some_and(|part| entry.concerns(part)))?;
    // HTCondor starts each starter under the local name of its slot's type.
    let is_for_slot_type = reader == NameReader::Starter && is_slot_type(prefix);
    if !is_for_slot_type && view.explain(name)?.name != setting.name {
        return None;
    }
    let is_shared = prefix.is_empty()
        && daemon.explain(name).is_some_and(|own| own.origin == setting.origin || own.name != setting.name);
    let is_for_part_alone = view.subsystem() != daemon.subsystem() && !is_shared && entry.concerns(reader);
    let problem = match entry.row.status {
        SupportStatus::Refused => {
            let is_asked = match access_list_of_part(&entry) {
                Some((list, part)) => part == reader && is_stricter(daemon, list, &value_of(view, setting)?),
                None => asks_for_something(entry.row, &value_of(view, setting)?),
            };
            is_asked.then(|| format!("Eyrie cannot do this: {}", entry.row.reason.unwrap_or_default()))?
        }
        SupportStatus::Honoured if entry.row.is_guard && is_for_part_alone => {
            let scope =
                if is_for_slot_type { "one type of slot".into() } else { view.subsystem().to_lowercase() + "s" };
            is_stricter(daemon, name, &value_of(view, setting)?)
                .then(|| format!("Eyrie cannot apply this to {scope} alone; set {name} to it without a prefix"))?
        }
        SupportStatus::Honoured => {
            let value = value_of(view, setting)?;
            format!("Eyrie has no function {}, so this would only give `error`", lacking_function(&value, reader)?)
        }
        _ => return None,
    };
    let cure = match reader {
        NameReader::Submit => "use condor_submit".into(),
        NameReader::Master => "run Eyrie's daemons under a stock master".into(),
        _ => format!("add {} to EYRIE_STOCK_DAEMONS", daemon.subsystem()),
    };
    Some(view.bad(&setting.name, format!("{problem}. Remove it, or {cure}")))
}

/// The first function that an expression calls, of those that this daemon has in HTCondor and lacks in Eyrie.
pub(crate) fn lacking_function(expression: &str, reader: NameReader) -> Option<&str> {
    let (before_last_bracket, _) = expression.rsplit_once('(')?;
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let mut called =
        before_last_bracket.split('(').filter_map(|text| text.trim_end().rsplit(|it| !is_in_name(it)).next());
    called.find(|name| FUNCTIONS.find(name).is_some_and(|entry| entry.concerns(reader)))
}

/// `None` if it is empty. A value that cannot be expanded is taken as it is written, and so is never harmless.
pub(crate) fn value_of(config: &Config, setting: &RawKnob) -> Option<String> {
    Some(config.expanded(setting)).filter(|value| !value.is_empty())
}

pub(crate) fn asks_for_something(row: &TableRow, value: &str) -> bool {
    if let Some(word) = row.listing {
        return items(value).any(|item| item.eq_ignore_ascii_case(word));
    }
    // An expression that reads the job may be false here, where there is none, and true for some job.
    let mut words = value.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty());
    let is_constant = words.all(|word| word.eq_ignore_ascii_case("true") || word.eq_ignore_ascii_case("false"));
    let as_boolean =
        bool::from_knob(value).ok().filter(|_| is_constant).map(|is_true| if is_true { "true" } else { "false" });
    let is_harmless = |item: &str| row.harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(item));
    !(as_boolean.is_some_and(is_harmless) || items(value).all(is_harmless))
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
        items(inner).all(|item| items(outer).any(|listed| listed == "*" || listed.eq_ignore_ascii_case(item)))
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

/// `ALLOW_WRITE` and the shadow, for `ALLOW_WRITE_SHADOW`.
fn access_list_of_part<'a>(entry: &TableEntry<'a>) -> Option<(&'a str, NameReader)> {
    let (list, part) = entry.name.rsplit_once('_').filter(|_| entry.form.contains("<LEVEL>"))?;
    Some((list, NameReader::named(part)?))
}

fn is_read_only_by(name: &str, reader: NameReader) -> bool {
    KNOBS.find(name).is_some_and(|entry| entry.row.readers == [reader])
}

pub(crate) fn is_slot_type(prefix: &str) -> bool {
    prefix.to_ascii_uppercase().strip_prefix("SLOT_TYPE_").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The prefix is empty if there is none.
pub(crate) fn split_prefix(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or(("", name))
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|item| !item.is_empty())
}
