//! Writes `docs/compatibility.md` from the routes of a running manager, and from the knobs that it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use eyrie_security::Commands;

use super::plan::Part;
use super::supervisor::{Options, Supervisor};
use crate::doctor::names::Names;

const PREFACE: &str = "\
# Compatibility

This page is generated from the code: `EYRIE_REWRITE=1 cargo test compatibility` writes it, and the tests fail if it is
out of date. [`eyrie doctor`](doctor.md) applies it to your own config.

## Commands

Eyrie answers these, for a peer that holds any one of the levels. It refuses every other command, and logs that.
Where the schedd lists ALLOW second, that admits only a worker that calls in the session of its claim.
";

#[tokio::test]
async fn the_page_is_up_to_date() {
    let page = format!("{PREFACE}{}{}", commands().await, knobs());
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/compatibility.md");
    if std::env::var_os("EYRIE_REWRITE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run `EYRIE_REWRITE=1 cargo test compatibility`");
}

async fn commands() -> String {
    let folder = tempfile::tempdir().unwrap();
    let (config, local) = (folder.path().join("condor_config"), folder.path().display());
    let text = format!(
        "LOCAL_DIR = {local}\nETC = {local}\nLOCAL_CONFIG_FILE =\nLOCAL_CONFIG_DIR =\nNETWORK_INTERFACE = 127.0.0.1\n\
         BIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\nCOLLECTOR_HOST = 127.0.0.1:0\nSHARED_PORT_PORT = 0\n\
         DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR\nBASE_CGROUP =\n"
    );
    std::fs::write(&config, text).unwrap();
    let start = async |part| Supervisor::start(Options::own(part, config.clone())).await.unwrap();
    let child =
        |subsystem| Part::Child { subsystem, arguments: ["-p", "0"].map(String::from).into(), has_stock_master: false };
    let processes = [start(Part::Master).await, start(child("SCHEDD")).await, start(child("STARTD")).await];
    let mut answered = BTreeMap::<_, Vec<_>>::new();
    for running in processes.iter().flat_map(|supervisor| supervisor.cast.running()) {
        for (command, levels) in running.daemon.all() {
            let levels = Vec::from_iter(levels.iter().map(ToString::to_string)).join(", ");
            answered.entry((levels, command.to_string())).or_default().push(running.name.to_lowercase());
        }
    }
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for ((levels, command), daemons) in answered {
        rows.entry((if daemons.len() == 5 { "all".into() } else { daemons.join(", ") }, levels))
            .or_default()
            .push(command);
    }
    let row = |((daemons, levels), commands): ((String, String), Vec<String>)| {
        format!("| {daemons} | {levels} | {} |\n", listed(&commands))
    };
    format!("\n| Daemon | Level | Commands |\n|---|---|---|\n{}", String::from_iter(rows.into_iter().map(row)))
}

fn knobs() -> String {
    let names = Names::load();
    let honoured = BTreeSet::from_iter(names.read_by_eyrie.iter().filter_map(|name| names.form(name)));
    let mut text = String::from(
        "\n## Knobs\n\nThey are grouped as in HTCondor's manual. `*` stands for any text. A knob that is not read has no effect on \
         Eyrie,\nthough stock daemons and tools on the same host may act on it. Those that only give other knobs their values,\n\
         such as `CONDOR_HOST` and `LOCAL_DIR`, work as in HTCondor and are not listed.\n",
    );
    for (section, title) in [
        ("collector", "The collector"),
        ("negotiator", "The negotiator"),
        ("schedd", "The schedd and its shadows"),
        ("startd", "The startd and its starters"),
        ("every daemon", "Every daemon"),
    ] {
        let forms = names.forms.iter().filter(|(_, its)| **its == section).map(|(form, _)| *form);
        let (read, unread): (Vec<_>, Vec<_>) =
            forms.partition(|form| honoured.contains(form) || names.is_honoured(form));
        write!(
            text,
            "\n### {title}\n\n| | Knobs |\n|---|---|\n| Read | {} |\n| Not read | {} |\n",
            listed(&read),
            listed(&unread)
        )
        .unwrap();
    }
    let is_elsewhere = |name: &&String| names.form(name).is_none_or(|form| names.forms[form] == "others");
    let (own, others): (Vec<_>, Vec<_>) =
        names.read_by_eyrie.iter().filter(is_elsewhere).partition(|name| name.starts_with("EYRIE_"));
    text + &format!(
        "\n### Others\n\n| | Knobs |\n|---|---|\n| Eyrie's own | {} |\n| Also read | {} |\n",
        listed(&own),
        listed(&others)
    )
}

fn listed(names: &[impl AsRef<str>]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{}`", name.as_ref()))).join(" ")
}
