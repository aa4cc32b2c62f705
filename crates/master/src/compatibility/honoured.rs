//! Keeps the table's word "honoured" true to what the code reads.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use eyrie_config::{Config, ConfigSource};
use eyrie_support::{ATTRIBUTES, COMMANDS, KNOBS, NameReader, SupportStatus, TableEntry, TableSection};

use crate::plan::{MasterPlan, ProcessRole};

/// It turns on every feature that has knobs of its own. `NAME` stands for a name of the administrator's choosing.
const EVERYTHING: &str = "
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD HAD
MASTER_MAX_FILE_DESCRIPTORS = 1000
SHARED_PORT_MAX_FILE_DESCRIPTORS = 1000
COLLECTOR_MAX_FILE_DESCRIPTORS = 1000
NEGOTIATOR_MAX_FILE_DESCRIPTORS = 1000
SCHEDD_MAX_FILE_DESCRIPTORS = 1000
STARTD_MAX_FILE_DESCRIPTORS = 1000
ENABLE_PERSISTENT_CONFIG = true
NUM_SLOTS_TYPE_1 = 1
SLOT1_USER = nobody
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

/// The startd reads these only to put them in a job's environment, as HTCondor does.
const ONLY_SHOWN_TO_JOBS: [&str; 5] =
    ["CHIRP_DELAYED_UPDATE_PREFIX", "HIGHPORT", "LOWPORT", "OUT_HIGHPORT", "OUT_LOWPORT"];

/// These crates name knobs in the configs and ads that they make up, and act on none.
const SIMULATORS: [&str; 2] = ["bench", "swarm"];

fn asked_knobs() -> BTreeSet<String> {
    ConfigSource::text(EVERYTHING).knobs_asked_by(|source| {
        crate::log::capture(|| MasterPlan::read(source, &ProcessRole::Master)).0.unwrap();
        eyrie_submit::SubmitSettings::read(&Config::load(source, "SUBMIT", None).unwrap()).unwrap();
    })
}

/// The lower-case text of the code in these crates' folders, without their tests.
fn code_of(crates: impl IntoIterator<Item = impl AsRef<Path>>) -> String {
    let mut paths = Vec::from_iter(crates.into_iter().map(|name| crates_folder().join(name).join("src")));
    let mut code = String::new();
    while let Some(path) = paths.pop() {
        // The constants of `attr.rs` count only where they are used.
        if path.file_stem().is_some_and(|stem| ["tests", "compatibility", "attr"].map(OsStr::new).contains(&stem)) {
            continue;
        }
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            code += fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap();
        }
    }
    with_attribute_names(code).to_lowercase()
}

/// The folders of these crates, and of all the workspace's crates that they are built on.
fn with_dependencies(crates: &[&str]) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut waiting = Vec::from_iter(crates.iter().map(|name| name.to_string()));
    while let Some(name) = waiting.pop() {
        let manifest = fs::read_to_string(crates_folder().join(&name).join("Cargo.toml")).unwrap();
        if found.insert(name) {
            let lines = manifest.split("[dev-dependencies]").next().unwrap().lines();
            let packages = lines.filter_map(|line| line.strip_prefix("eyrie-")?.split(['.', ' ']).next());
            waiting.extend(packages.map(|package| package.replace('-', "_")));
        }
    }
    found
}

fn crates_folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Adds the text of each constant of `eyrie_job::attr` that the code uses.
fn with_attribute_names(mut code: String) -> String {
    let words = BTreeSet::from_iter(code.split("attr::").skip(1).filter_map(|rest| {
        rest.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').next().map(String::from)
    }));
    let constants = fs::read_to_string(crates_folder().join("job/src/attr.rs")).unwrap();
    for (constant, text) in constants.lines().filter_map(|line| line.strip_prefix("pub const ")?.split_once(':')) {
        if words.contains(constant) {
            code += text;
        }
    }
    code
}

fn honoured(section: &TableSection) -> impl Iterator<Item = TableEntry<'_>> {
    section.entries().filter(|entry| entry.row.status == SupportStatus::Honoured)
}

/// The honoured names that no string in the code spells.
fn absent_from(code: &str, section: &TableSection, built_from_parts: &[&str]) -> BTreeSet<&'static str> {
    let is_absent = |entry: &TableEntry| {
        let name = entry.name.to_lowercase();
        let literal = name.strip_suffix('*').map_or(format!("\"{name}\""), |start| format!("\"{start}"));
        !code.contains(&literal) && !built_from_parts.contains(&entry.form)
    };
    honoured(section).filter(is_absent).map(|entry| entry.form).collect()
}

#[test]
fn every_knob_that_is_read_is_honoured() {
    let is_honoured = |name: &&String| {
        KNOBS.find(name.rsplit('.').next().unwrap()).is_some_and(|entry| entry.row.status == SupportStatus::Honoured)
    };
    let asked = asked_knobs();
    let others =
        Vec::from_iter(asked.iter().filter(|name| !is_honoured(name) && !ONLY_SHOWN_TO_JOBS.contains(&name.as_str())));
    assert!(others.is_empty(), "list these as honoured in crates/support/table.txt: {others:?}");
}

#[test]
fn every_honoured_knob_is_read() {
    let asked = asked_knobs();
    let key = |entry: TableEntry| (entry.form, entry.daemon);
    let read = BTreeSet::from_iter(asked.iter().filter_map(|name| KNOBS.find(name)).map(key));
    // Some knobs are read only by another's value, or on a real host.
    let code = code_of(with_dependencies(&["eyrie"]).difference(&SIMULATORS.map(String::from).into()));
    let is_unread = |entry: &TableEntry| {
        entry.row.readers != [NameReader::Macro]
            && !read.contains(&key(*entry))
            && !code.contains(&format!("\"{}\"", entry.name.to_lowercase()))
    };
    let unread = BTreeSet::from_iter(honoured(&KNOBS).filter(is_unread).map(key));
    assert!(unread.is_empty(), "crates/support/table.txt calls these honoured, but nothing reads them: {unread:?}");
}

#[test]
fn every_honoured_command_and_attribute_is_named_in_the_code() {
    let commands = absent_from(&code_of(["submit", "config"]), &COMMANDS, &[]);
    // The code builds these names, or has them inside an expression.
    let built_from_parts =
        ["Arguments", "OnExitHoldReason", "OnExitHoldSubCode", "PeriodicHoldReason", "PeriodicHoldSubCode"];
    let attributes = absent_from(&code_of(with_dependencies(&["schedd", "startd"])), &ATTRIBUTES, &built_from_parts);
    assert_eq!((commands, attributes), Default::default(), "crates/support/table.txt calls these honoured");
}

#[test]
fn no_command_that_submit_reads_is_refused() {
    let code = code_of(["submit"]);
    let is_read = |entry: &TableEntry| {
        let name = entry.name.to_lowercase();
        code.contains(&name.strip_suffix('*').map_or(format!("\"{name}\""), |start| format!("\"{start}")))
    };
    let refused = COMMANDS.entries().filter(|entry| entry.row.status == SupportStatus::Refused);
    assert_eq!(Vec::from_iter(refused.filter(is_read).map(|entry| entry.form)), [""; 0]);
}
