//! Turning the errors and warnings that reading a config gives into findings.

use eyrie_config::Severity::{Error, Warning};
use eyrie_config::{BadKnob, Config, ConfigFinding, KnobOrigin, LoadError};

/// A finding about something that keeps Eyrie from starting, and that no one line is known to cause.
pub(crate) fn invalid(message: String) -> ConfigFinding {
    let fix = "Correct it; a daemon does not start on this config.".into();
    ConfigFinding { severity: Error, check: "invalid", knob: None, origin: None, message, fix }
}

pub(crate) fn of_bad_knob(knob: &BadKnob) -> ConfigFinding {
    ConfigFinding { knob: Some(knob.name().into()), origin: knob.origin().cloned(), ..invalid(knob.to_string()) }
}

pub(crate) fn of_load_error(error: &LoadError) -> ConfigFinding {
    ConfigFinding { origin: error.origin().cloned(), ..invalid(error.to_string()) }
}

/// A warning of the reader is `FILE, line N: problem; fix`.
pub(crate) fn of_reader_warning(warning: &str) -> ConfigFinding {
    let parts = warning.split_once(", line ").and_then(|(file, rest)| {
        let line = rest.split([':', ',']).next()?.parse().ok()?;
        Some((KnobOrigin::Line { file: file.into(), line }, rest.split_once(": ")?.1))
    });
    let (origin, text) = parts.map_or((None, warning), |(origin, text)| (Some(origin), text));
    let (message, fix) = problem_and_fix(text);
    let knob = text.strip_prefix("the value of ").and_then(|rest| rest.split(' ').next()).map(String::from);
    ConfigFinding { severity: Warning, check: "syntax", knob, origin, message, fix }
}

/// A warning of a daemon is `problem; fix`, and names its knob.
pub(crate) fn of_daemon_warning(config: &Config, warning: &str) -> ConfigFinding {
    let is_knob = |word: &&str| word.contains('_') && config.explain(word).is_some();
    let knob = warning.split([' ', ':', ';', ',']).find(is_knob).unwrap_or_default();
    let (message, fix) = problem_and_fix(warning.strip_prefix(&format!("{knob}: ")).unwrap_or(warning));
    let check = if warning.contains("GSI is skipped") { "obsolete" } else { "not_honoured" };
    let finding = config.finding((Warning, check), knob, message, fix);
    ConfigFinding { knob: finding.knob.filter(|knob| !knob.is_empty()), ..finding }
}

fn problem_and_fix(text: &str) -> (String, String) {
    let sentence = |text: &str| {
        let mut letters = text.chars();
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
    };
    let (problem, fix) = text.split_once("; ").unwrap_or((text, "change the setting, unless that is what you want"));
    (sentence(problem), sentence(fix))
}
