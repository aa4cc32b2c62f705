//! Knobs that are misspelt, obsolete, needless or not honoured.

use std::collections::HashSet;

use eyrie_config::Severity::{Info, Warning};
use eyrie_config::{Config, Finding, Origin, Setting};

use super::names::Names;

/// A config with more than this is not written by hand, and each costs a search of all the names.
const MOST_EXAMINED: usize = 5000;

/// How such names start, what became of them, and the cure.
const OBSOLETE: [(&[&str], &str, &str); 5] = [
    (
        &["GSI_", "GRIDMAP", "GSS_ASSIST_", "USE_VOMS_ATTRIBUTES"],
        "HTCondor has dropped GSI, and Eyrie never had it.",
        "Remove it. For X.509, list SSL as a method and set the AUTH_SSL_* knobs.",
    ),
    (
        &["HOSTALLOW_", "HOSTDENY_"],
        "HTCondor no longer reads this, so it admits and excludes nobody.",
        "Use ALLOW_* or DENY_*.",
    ),
    (
        &["ALLOW_OWNER", "DENY_OWNER", "SEC_OWNER_"],
        "The OWNER level is gone.",
        "Remove it; ADMINISTRATOR has its powers.",
    ),
    (
        &["NET_REMAP_", "MASTER_WAITS_FOR_GCB"],
        "GCB has given way to CCB.",
        "Remove it, and set CCB_ADDRESS on hidden hosts.",
    ),
    (
        &["CKPT_SERVER", "USE_CKPT_SERVER", "QUILL", "STORK", "DBMSD", "HDFS", "LEASEMANAGER"],
        "The daemon that it was for is no longer part of HTCondor.",
        "Remove it.",
    ),
];

/// How such names start, and why Eyrie has no use for them.
const NEEDLESS: [(&str, &str); 8] = [
    ("COLLECTOR_QUERY_WORKERS", "it answers queries from snapshots, with no forked workers"),
    ("HANDLE_QUERY_IN_PROC_POLICY", "it never forks for a query"),
    ("SHARED_PORT_MAX_WORKERS", "its shared port never forks"),
    ("MAX_ACCEPTS_PER_CYCLE", "it has no cycle in which connections wait their turn"),
    ("CCB_POLLING_", "its broker does not poll"),
    ("NEGOTIATOR_NUM_THREADS", "it matches on every core"),
    ("NEGOTIATOR_PREFETCH_REQUESTS", "it always asks all schedds at once"),
    ("NEGOTIATOR_MATCHLIST_CACHING", "it always remembers what it has evaluated"),
];

/// `unread` are the settings that no daemon of Eyrie's reads, and `played` those daemons' subsystems.
pub(super) fn review(config: &Config, unread: &[Setting], played: &[&str]) -> Vec<Finding> {
    let names = Names::load();
    let settings = Vec::from_iter(
        config.names().iter().filter(|name| config.is_set(name)).filter_map(|name| config.explain(name)),
    );
    let words = settings.iter().flat_map(|setting| {
        let words = setting.raw.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        words.filter(|word| !word.eq_ignore_ascii_case(&setting.name))
    });
    let mentioned: HashSet<_> = words.map(str::to_ascii_uppercase).collect();

    let about = |setting: &Setting| {
        let upper = setting.name.to_ascii_uppercase();
        let (prefix, name) = upper.rsplit_once('.').unwrap_or(("", &upper));
        let found = |kind, message: &str, fix: &str| {
            let (knob, origin) = (Some(setting.name.clone()), Some(setting.origin.clone()));
            Some(Finding { knob, origin, ..config.finding(kind, name, message, fix) })
        };
        // A macro of the administrator's own is used somewhere, and a template is HTCondor's.
        if mentioned.contains(name) && names.form(name).is_none() || matches!(setting.origin, Origin::Template { .. }) {
            return None;
        }
        if let Some((_, message, fix)) =
            OBSOLETE.iter().find(|(starts, ..)| starts.iter().any(|start| name.starts_with(start) || prefix == *start))
        {
            return found((Warning, "obsolete"), message, fix).filter(|_| !mentioned.contains(name));
        }
        if let Some(meant) = names.meant(name).filter(|_| !mentioned.contains(name)) {
            return found(
                (Warning, "misspelt"),
                "No daemon reads a knob of this name.",
                &format!("Did you mean {meant}?"),
            );
        }
        if name.starts_with("EYRIE_") && !names.is_honoured(name) && names.form(name).is_none() {
            return found(
                (Warning, "misspelt"),
                "Eyrie has no knob of this name.",
                "See the compatibility table for those that it has.",
            );
        }
        let is_manager = played.iter().any(|subsystem| *subsystem != "MASTER");
        if !is_manager || !(prefix.is_empty() || played.contains(&prefix)) {
            return None;
        }
        if let Some((_, why)) = NEEDLESS.iter().find(|(start, _)| name.starts_with(start)) {
            return found(
                (Info, "needless"),
                &format!("Eyrie does not need this: {why}."),
                "Remove it, once you will not go back to HTCondor.",
            );
        }
        let form = names.form(name)?;
        if form.starts_with("GROUP_") && form.ends_with('*') && played.contains(&"NEGOTIATOR") {
            let message = "It has no effect: its group is not in GROUP_NAMES, or has a static quota as well.";
            return found((Warning, "misspelt"), message, "List the group, or correct its name here.");
        }
        let severity = match names.forms.get(form).copied()? {
            _ if names.is_honoured(name)
                || form.contains(['*', '<']) && !played.iter().any(|own| name.contains(own)) =>
            {
                return None;
            }
            "collector" if played.contains(&"COLLECTOR") => Warning,
            "negotiator" if played.contains(&"NEGOTIATOR") => Warning,
            "schedd" if played.contains(&"SCHEDD") => Warning,
            "startd" if played.contains(&"STARTD") => Warning,
            "every daemon" => Info,
            _ => return None,
        };
        let fix = "Remove it, unless it is for a stock daemon or tool. EYRIE_STOCK_DAEMONS keeps a daemon stock.";
        found((severity, "not_honoured"), "Eyrie does not act on this knob.", fix)
    };
    unread.iter().take(MOST_EXAMINED).filter_map(about).collect()
}
