//! Writes `docs/compatibility.md` from the routes of a running manager, and from the table of what Eyrie supports.

mod honoured;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use eyrie_security::CommandTable;
use eyrie_support::{ATTRIBUTES, COMMANDS, FUNCTIONS, KNOBS, NameReader, SupportStatus, TableRow};

use crate::plan::ProcessRole;
use crate::supervisor::{Supervisor, SupervisorOptions};

const PREFACE: &str = "\
# Compatibility

This page is generated from the code: `EYRIE_REWRITE=1 cargo test compatibility` writes it, and the tests fail if it is
out of date. [`eyrie doctor`](doctor.md) applies it to your own config.

Every knob, submit command and job attribute that HTCondor acts on has one of four statuses.

| Status | Meaning |
|---|---|
| Honoured | Eyrie acts on it |
| Needless | Nothing is lost without it |
| Reported | It has no effect. `eyrie doctor` and the daemon's log say so of a knob, and the schedd warns of an attribute |
| Refused | The daemon does not start, the job is not queued, or Eyrie's slots do not match the job |

In a name, `*` stands for any text, `<DAEMON>` for each of Eyrie's five daemons, `<PART>` for `SHADOW`, `STARTER` and
`SHARED_PORT`, and `<LEVEL>` for each level of access. Where several fit a name, the most exact counts.
";

const KNOBS_PREFACE: &str = "
## Knobs

A knob that confines or forbids something is refused unless it is honoured. It stops only the daemon that it is for, and only
when its value asks for something. To keep it, list that daemon in `EYRIE_STOCK_DAEMONS`. HTCondor's default job transform,
which retries Pelican downloads, is passed over. A name that is not on this page is
reported, unless another setting uses it. ChildDaemon daemons and tools on the same host may still act on a knob that Eyrie reports.

Eyrie's schedd does the work of its shadows, and its startd that of its starters. A knob that only a shadow or a starter reads is honoured with the
prefix `SHADOW.` or `STARTER.`, and inside `if $(IsShadow)` or `if $(IsStarter)`. So is `SYSTEM_PERIODIC_*`. Another knob that the
daemon reads too, such as a security setting, has a single value in Eyrie. Its prefixed form is refused if it could forbid more than the daemon's own value
does, and is otherwise reported. The same goes for a starter's knob with a prefix such as `SLOT_TYPE_1.`.
";

const COMMANDS_PREFACE: &str = "
## Submit commands

This is what `eyrie submit` does. It refuses a command unless its value is `false`, and warns of a name that it did not use.
It also takes the commands that are named with [an attribute](#job-attributes), unless they are refused here.
";

const ATTRIBUTES_PREFACE: &str = "
## Job attributes

These apply whichever tool submitted the job. An attribute that is false, empty or undefined asks for nothing. One that
HTCondor only records, or that is the user's own, is kept in the job's ad.

Eyrie's schedd has the vanilla and scheduler universes, and the grid universe for [EC2](ec2.md). It refuses other universes,
late materialization, and `s3://` and `gs://` URLs. Eyrie's workers run vanilla jobs. A job that is refused only on a worker
is queued and waits for a stock worker; [`eyrie why job`](why.md) names the feature that it waits for. An X.509 proxy goes
to the worker as a file. It is not refreshed there, and the schedd does not set `x509userproxysubject` and its kin.
";

const COMMANDS_OF_DAEMONS: &str = "
## Commands

Eyrie answers these, for a peer that holds any one of the levels. It refuses every other command, and logs that.
Where the schedd lists ALLOW second, that admits only a worker that calls in the session of its claim. So `condor_suspend`,
`condor_ssh_to_job`, `condor_tail`, `condor_now`, `condor_q -autocluster`, `condor_history -epochs` and exporting jobs all fail.
";

#[tokio::test]
async fn the_page_is_up_to_date() {
    let page = format!("{PREFACE}{}{}{COMMANDS_OF_DAEMONS}{}", knob_sections(), job_sections(), command_table().await);
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/compatibility.md");
    if std::env::var_os("EYRIE_REWRITE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run `EYRIE_REWRITE=1 cargo test compatibility`");
}

/// Starts one of each daemon, and lists the commands that they route.
async fn command_table() -> String {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("condor_config");
    let local = folder.path().display();
    let text = format!(
        "LOCAL_DIR = {local}\nETC = {local}\nLOCAL_CONFIG_FILE =\nLOCAL_CONFIG_DIR =\nNETWORK_INTERFACE = 127.0.0.1\n\
         BIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\nCOLLECTOR_HOST = 127.0.0.1:0\nSHARED_PORT_PORT = 0\n\
         DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR\nBASE_CGROUP =\n"
    );
    std::fs::write(&config, text).unwrap();
    let start = async |role| Supervisor::start(SupervisorOptions::with_own_config(role, config.clone())).await.unwrap();
    let child = |subsystem| ProcessRole::Child {
        subsystem,
        arguments: ["-p", "0"].map(String::from).into(),
        has_stock_master: false,
    };
    let processes = [start(ProcessRole::Master).await, start(child("SCHEDD")).await, start(child("STARTD")).await];
    let daemons = Vec::from_iter(processes.iter().flat_map(|supervisor| supervisor.in_process.all()));

    let mut daemons_by_command = BTreeMap::<_, Vec<_>>::new();
    for running in &daemons {
        for (command, levels) in running.daemon.all() {
            let levels = Vec::from_iter(levels.iter().map(ToString::to_string)).join(", ");
            daemons_by_command.entry((levels, command.to_string())).or_default().push(running.name.to_lowercase());
        }
    }
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for ((levels, command), names) in daemons_by_command {
        let names = if names.len() == daemons.len() { "all".into() } else { names.join(", ") };
        rows.entry((names, levels)).or_default().push(command);
    }
    let mut text = String::from("\n| Daemon | Level | Commands |\n|---|---|---|\n");
    for ((names, levels), commands) in rows {
        writeln!(text, "| {names} | {levels} | {} |", code_spans(&commands)).unwrap();
    }
    text
}

fn knob_sections() -> String {
    let mut text = String::from(KNOBS_PREFACE);
    for (title, readers) in [
        ("Every daemon", &[NameReader::All][..]),
        ("The master and the shared port", &[NameReader::Master]),
        ("The collector and its broker", &[NameReader::Collector]),
        ("The negotiator", &[NameReader::Negotiator]),
        ("The schedd and its shadows", &[NameReader::Schedd, NameReader::Shadow]),
        ("The startd and its starters", &[NameReader::Startd, NameReader::Starter]),
        ("`eyrie submit`", &[NameReader::Submit]),
        ("Macros that give other knobs their values", &[NameReader::Macro]),
        ("Other programs", &[NameReader::Other]),
    ] {
        let rows = KNOBS.rows().iter().filter(|row| row.readers.iter().any(|reader| readers.contains(reader)));
        write!(text, "\n### {title}\n{}", table(rows, "Why", "Knobs")).unwrap();
    }
    let functions = Vec::from_iter(FUNCTIONS.rows().iter().flat_map(|row| &row.forms));
    text + "\n### Functions\n\nA negotiator's or startd's knob is refused if it calls one of the functions that HTCondor adds there:\n"
        + &code_spans(&functions)
        + ".\n"
}

fn job_sections() -> String {
    let mut text =
        format!("{COMMANDS_PREFACE}{}{ATTRIBUTES_PREFACE}", table(COMMANDS.rows().iter(), "For", "Commands"));
    for (title, reader) in [("In the schedd", NameReader::Schedd), ("On a worker", NameReader::Starter)] {
        let rows = ATTRIBUTES
            .rows()
            .iter()
            .filter(|row| row.status >= SupportStatus::Reported && row.readers.contains(&reader));
        write!(text, "\n### {title}\n{}", table(rows, "Feature", "Attributes")).unwrap();
    }
    let rows = ATTRIBUTES.rows().iter().filter(|row| row.status < SupportStatus::Reported);
    text + "\n### The others\n" + &table(rows, "Why", "Attributes")
}

/// Rows that read alike become one.
fn table<'a>(rows: impl Iterator<Item = &'a TableRow>, reason_title: &str, names_title: &str) -> String {
    let mut merged = BTreeMap::<_, Vec<_>>::new();
    for row in rows {
        let condition = match (row.listing, &row.harmless[..]) {
            _ if row.is_obsolete => ", as obsolete".into(),
            (Some(word), _) => format!(", if it lists `{word}`"),
            (None, []) => String::new(),
            (None, harmless) => format!(", unless `{}`", harmless.join("` or `")),
        };
        let names = row.forms.iter().map(|form| form.replace(':', "` from `"));
        merged.entry((row.status, row.reason.unwrap_or_default(), condition)).or_default().extend(names);
    }
    let mut text = format!("\n| Status | {reason_title} | {names_title} |\n|---|---|---|\n");
    for ((status, reason, condition), mut names) in merged {
        names.sort();
        writeln!(text, "| {status:?}{condition} | {} | {} |", reason.replace('*', "\\*"), code_spans(&names)).unwrap();
    }
    text
}

fn code_spans(names: &[impl AsRef<str>]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{}`", name.as_ref()))).join(" ")
}
