//! The names of HTCondor's knobs, and of those that Eyrie reads.

use std::collections::{BTreeMap, BTreeSet};

use eyrie_config::Source;

use crate::serve::{Part, Plan};

const DAEMONS: [&str; 12] = [
    "MASTER",
    "COLLECTOR",
    "NEGOTIATOR",
    "SHARED_PORT",
    "SCHEDD",
    "SHADOW",
    "STARTD",
    "STARTER",
    "TOOL",
    "DEFRAG",
    "GANGLIAD",
    "HAD",
];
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

/// It turns on every feature that has knobs of its own. `NAME` stands for a name of the administrator's choosing.
const EVERYTHING: &str = "
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
NUM_SLOTS_TYPE_1 = 1
MACHINE_RESOURCE_NAME = 1
STARTD_CRON_JOBLIST = NAME
STARTD_CRON_NAME_EXECUTABLE = /bin/true
STARTD_CRON_NAME_PERIOD = 1
CONDOR_VIEW_HOST = 192.0.2.1
UPDATE_VIEW_COLLECTOR_WITH_TCP = true
COLLECTOR_FORWARD_FILTERING = true
GROUP_NAMES = NAME
NAME_LIMIT = 1
CONCURRENCY_LIMIT_DEFAULT_NAME = 1
NEGOTIATOR_CLASSAD_USER_MAP_NAMES = PRIORITY_FACTOR_AUTHORIZATION
SYSTEM_PERIODIC_HOLD_NAMES = NAME
SYSTEM_PERIODIC_RELEASE_NAMES = NAME
SYSTEM_PERIODIC_REMOVE_NAMES = NAME
SYSTEM_PERIODIC_VACATE_NAMES = NAME
SUBMIT_REQUIREMENT_NAMES = NAME
SUBMIT_REQUIREMENT_NAME = true
EYRIE_HTTP_ADDRESS = 127.0.0.1:0
";

pub(crate) struct Names {
    /// As the list has them, each with whom it concerns.
    pub(crate) forms: BTreeMap<&'static str, &'static str>,
    /// Each whole name that the forms give for the usual daemons, and its form.
    whole: BTreeMap<String, &'static str>,
    pub(crate) read_by_eyrie: BTreeSet<String>,
}

impl Names {
    pub(crate) fn load() -> Self {
        let (mut forms, mut section) = (BTreeMap::new(), "");
        for line in include_str!("names.txt").lines().filter(|line| !line.starts_with('#')) {
            match line.strip_prefix('[') {
                Some(title) => section = title.trim_end_matches(']'),
                None => forms.extend(line.split_whitespace().map(|form| (form, section))),
            }
        }
        let mut whole = BTreeMap::new();
        for form in forms.keys().filter(|form| !form.contains('*')) {
            let names =
                filled(form, "<DAEMON>", &DAEMONS).into_iter().flat_map(|name| filled(&name, "<LEVEL>", &LEVELS));
            names.for_each(|name| _ = whole.entry(name).or_insert(*form));
        }
        whole.extend(forms.keys().filter(|form| !form.contains(['*', '<'])).map(|form| (form.to_string(), *form)));
        let read = |source: &Source| drop(crate::log::capture(|| Plan::read(source, &Part::Master)));
        Self { forms, whole, read_by_eyrie: Source::text(EVERYTHING).knobs_asked_by(read) }
    }

    /// The entry of the list that this name, in upper case, is a case of. The most exact wins.
    pub(crate) fn form(&self, name: &str) -> Option<&'static str> {
        let fitting = || self.forms.keys().copied().filter(|form| fits(form, name)).max_by_key(|form| form.len());
        self.whole.get(name).copied().or_else(fitting)
    }

    pub(crate) fn is_honoured(&self, name: &str) -> bool {
        let open_form = self.form(name).filter(|form| form.contains(['*', '<']));
        self.read_by_eyrie.contains(name)
            || open_form.is_some_and(|form| self.read_by_eyrie.iter().any(|read| fits(form, read)))
    }

    /// The knob that this was probably meant to be, if it is none itself.
    pub(crate) fn meant(&self, name: &str) -> Option<&str> {
        let known = || self.whole.keys().chain(&self.read_by_eyrie);
        if self.whole.contains_key(name) || self.read_by_eyrie.contains(name) {
            return None;
        }
        // A name that fits a form, such as that of some daemon's log, is likelier to be meant as it is.
        let most = match name.len() {
            ..6 => 0,
            12.. if self.form(name).is_none() => 2,
            _ => 1,
        };
        let near = known().filter(|known| known.len().abs_diff(name.len()) <= most);
        let (distance, nearest) = near.map(|known| (strsim::osa_distance(name, known), known)).min()?;
        // Admins number their own macros and daemons.
        let letters = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
        (distance <= most && letters(name) != letters(nearest)).then_some(nearest)
    }
}

fn filled(form: &str, gap: &str, fillings: &[&str]) -> Vec<String> {
    if form.contains(gap) {
        fillings.iter().map(|filling| form.replace(gap, filling)).collect()
    } else {
        vec![form.into()]
    }
}

fn fits(form: &str, name: &str) -> bool {
    let Some((start, rest)) = form.split_once(['*', '<']) else { return form == name };
    let Some(name) = name.strip_prefix(start) else { return false };
    if let Some(rest) = rest.strip_prefix("LEVEL>") {
        return LEVELS.iter().filter_map(|level| name.strip_prefix(level)).any(|name| fits(rest, name));
    }
    let rest = rest.strip_prefix("DAEMON>").unwrap_or(rest);
    (1..=name.len().min(100)).filter_map(|at| name.get(at..)).any(|name| fits(rest, name))
}
