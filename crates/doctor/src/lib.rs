//! What is wrong with a config, found without starting it: the checks of `eyrie doctor`.
//!
//! `mistakes` reads the config as the master would, past every error. The other modules each review one side of the
//! resulting plan: the `host`, the `ports`, the `layout` of collectors, and the `knobs` that have no effect. On request,
//! `connect` also tries to join the pool.

mod connect;
mod findings;
mod host;
mod knobs;
mod layout;
mod mistakes;
mod ports;
mod spelling;

use std::collections::HashSet;

pub use connect::{JoinStepResult, JoinStepStatus};
use eyrie_config::{ConfigFinding, ConfigSource};

#[derive(Clone, Copy)]
pub struct DoctorOptions {
    /// How many workers the collector should have room for.
    pub workers: Option<u32>,
    /// Whether to try each step of joining the pool, as this host's startd would.
    pub tries_to_join: bool,
}

pub struct Diagnosis {
    /// The errors come first.
    pub findings: Vec<ConfigFinding>,
    /// It is empty unless joining was tried.
    pub steps: Vec<JoinStepResult>,
}

/// Runs every check. It blocks, and changes nothing.
pub fn diagnose(source: &ConfigSource, options: DoctorOptions) -> Diagnosis {
    let mut findings = examine(source, options.workers);
    let mut steps = Vec::new();
    if options.tries_to_join {
        match connect::try_to_join(source, &mut findings) {
            Ok(tried) => steps = tried,
            Err(error) => findings.push(error.to_finding()),
        }
    }
    // Most knobs are read by several daemons.
    let mut seen = HashSet::new();
    findings.sort_by_key(|finding| finding.severity);
    findings.retain(|finding| seen.insert((finding.knob.clone(), finding.message.clone())));
    Diagnosis { findings, steps }
}

fn examine(source: &ConfigSource, workers: Option<u32>) -> Vec<ConfigFinding> {
    let mistakes::CorrectedConfig { mut findings, master, plan, logged } = mistakes::read_past(source);
    let Some(master) = master else { return findings };
    findings.extend(master.warnings().iter().map(|warning| findings::of_reader_warning(warning)));
    findings.extend(logged.iter().map(|warning| findings::of_daemon_warning(&master, warning)));
    let Some(plan) = plan else { return findings };
    let serves_others = plan.in_process.iter().any(|daemon| daemon.is_collector());
    for daemon in &plan.in_process {
        let security = &daemon.daemon.security;
        let config = &daemon.config;
        findings.extend(security.warnings().iter().map(|warning| findings::of_daemon_warning(config, warning)));
        if daemon.is_collector() || !serves_others {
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
