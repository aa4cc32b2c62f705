//! `eyrie doctor`: what is wrong with a config, found without starting it.

mod connect;
mod host;
mod knobs;
mod layout;
mod mistakes;
mod ports;
mod report;
mod spelling;

use std::collections::HashSet;
use std::process::ExitCode;

use eyrie_config::Severity::{Error, Warning};
use eyrie_config::{BadKnob, Config, ConfigFinding, ConfigSource, KnobOrigin, LoadError};

/// It reads CONDOR_CONFIG, and changes nothing. Exit status: 1 if a daemon would not start, or on another error.
#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// On a worker: also try each step of joining the pool
    #[arg(long)]
    connect: bool,

    /// How many workers the collector should have room for
    #[arg(long, value_name = "N")]
    workers: Option<u32>,

    /// Print one object, with the lists `findings` and `steps`
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let source = ConfigSource::from_process();
    let mut steps = Vec::new();
    let mut findings = examine(&source, args.workers);
    if args.connect {
        match connect::rehearse(&source, &mut findings) {
            Ok(tried) => steps = tried,
            Err(why) => findings.push(broken(&why)),
        }
    }
    // Most knobs are read by several daemons.
    let mut seen = HashSet::new();
    findings.sort_by_key(|finding| finding.severity);
    findings.retain(|finding| seen.insert((finding.knob.clone(), finding.message.clone())));
    report::print(&findings, &steps, args.json)?;
    Ok(if findings.iter().any(|finding| finding.severity == Error) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn examine(source: &ConfigSource, workers: Option<u32>) -> Vec<ConfigFinding> {
    let mistakes::Reading { mut findings, master, plan, logged } = mistakes::read_past(source);
    let Some(master) = master else { return findings };
    findings.extend(master.warnings().iter().map(|warning| about_a_line(warning)));
    findings.extend(logged.iter().map(|warning| about_a_knob(&master, warning)));
    let Some(plan) = plan else { return findings };
    let serves_others = plan.in_process.iter().any(|member| member.is_collector());
    for member in &plan.in_process {
        let security = &member.daemon.security;
        let config = &member.config;
        findings.extend(security.warnings().iter().map(|warning| about_a_knob(config, warning)));
        if member.is_collector() || !serves_others {
            findings.extend(security.review_files(config, eyrie_host::now()));
        }
    }
    findings.extend(host::review(&plan, &master));
    findings.extend(ports::review(&plan, &master));
    findings.extend(plan.review_access());
    findings.extend(layout::review(&plan, workers));
    findings.extend(knobs::review(&plan.dropped));
    findings
}

/// What would keep Eyrie from starting.
fn broken(why: &anyhow::Error) -> ConfigFinding {
    let knob = why.downcast_ref::<BadKnob>();
    let load = why.downcast_ref::<LoadError>();
    ConfigFinding {
        severity: Error,
        check: "invalid",
        knob: knob.map(|knob| knob.name().into()),
        origin: knob.and_then(BadKnob::origin).or(load.and_then(LoadError::origin)).cloned(),
        message: knob.map_or_else(|| format!("{why:#}"), BadKnob::to_string),
        fix: "Correct it; a daemon does not start on this config.".into(),
    }
}

/// A warning of the reader is `FILE, line N: problem; cure`.
fn about_a_line(warning: &str) -> ConfigFinding {
    let parts = warning.split_once(", line ").and_then(|(file, rest)| {
        let line = rest.split([':', ',']).next()?.parse().ok()?;
        Some((KnobOrigin::Line { file: file.into(), line }, rest.split_once(": ")?.1))
    });
    let (origin, text) = parts.map_or((None, warning), |(origin, text)| (Some(origin), text));
    let (message, fix) = problem_and_cure(text);
    let knob = text.strip_prefix("the value of ").and_then(|rest| rest.split(' ').next()).map(String::from);
    ConfigFinding { severity: Warning, check: "syntax", knob, origin, message, fix }
}

/// A warning of a daemon is `problem; cure`, and names its knob.
fn about_a_knob(config: &Config, warning: &str) -> ConfigFinding {
    let is_knob = |word: &&str| word.contains('_') && config.explain(word).is_some();
    let knob = warning.split([' ', ':', ';', ',']).find(is_knob).unwrap_or_default();
    let (message, fix) = problem_and_cure(warning.strip_prefix(&format!("{knob}: ")).unwrap_or(warning));
    let check = if warning.contains("GSI is skipped") { "obsolete" } else { "not_honoured" };
    let finding = config.finding((Warning, check), knob, message, fix);
    ConfigFinding { knob: finding.knob.filter(|knob| !knob.is_empty()), ..finding }
}

fn problem_and_cure(text: &str) -> (String, String) {
    let sentence = |text: &str| {
        let mut letters = text.chars();
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
    };
    let (problem, cure) = text.split_once("; ").unwrap_or((text, "change the setting, unless that is what you want"));
    (sentence(problem), sentence(cure))
}
