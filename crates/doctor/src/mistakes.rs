//! Every mistake that would stop a daemon.
//!
//! A daemon stops reading at its first mistake. So each one is noted and taken out, and the config is read again.

use std::collections::HashMap;

use eyrie_config::Severity::Error;
use eyrie_config::{BadKnob, Config, ConfigFinding, ConfigSource, KnobOrigin};
use eyrie_master::{MasterPlan, PlanError, ProcessRole};

use crate::findings::{invalid, of_bad_knob, of_load_error};

/// Each reading may run the commands that the config includes.
const MAX_READINGS: usize = 100;
/// What is tried in place of a bad value, in turn. Most knobs may be unset; the rest take a number or a list.
const STAND_INS: [Option<&str>; 3] = [None, Some("1"), Some("")];

/// The config without its mistakes, as far as it could be read.
#[derive(Default)]
pub(crate) struct CorrectedConfig {
    pub(crate) findings: Vec<ConfigFinding>,
    pub(crate) master: Option<Config>,
    pub(crate) plan: Option<MasterPlan>,
    /// What the daemons warned of while they read it.
    pub(crate) logged: Vec<String>,
}

struct ConfigCorrections {
    source: ConfigSource,
    /// How many stand-ins each knob has had, by its name in upper case.
    attempts: HashMap<String, usize>,
    skipped: Vec<KnobOrigin>,
    findings: Vec<ConfigFinding>,
}

pub(crate) fn read_past(source: &ConfigSource) -> CorrectedConfig {
    let mut corrections = ConfigCorrections {
        source: source.clone(),
        attempts: HashMap::new(),
        skipped: Vec::new(),
        findings: Vec::new(),
    };
    let mut reading = CorrectedConfig::default();
    for _ in 0..MAX_READINGS {
        let (plan, logged) = eyrie_master::log::capture(|| MasterPlan::read(&corrections.source, &ProcessRole::Master));
        reading.logged = logged;
        let is_corrected = match plan {
            Ok(plan) => {
                let taken_out = plan.refused.iter().filter(|(daemon, knob)| corrections.refuse(daemon, knob)).count();
                reading.plan = Some(plan);
                taken_out > 0
            }
            Err(why) => corrections.correct(why),
        };
        if !is_corrected {
            break;
        }
    }
    CorrectedConfig {
        master: Config::load(&corrections.source, "MASTER", None).ok(),
        findings: corrections.findings,
        ..reading
    }
}

impl ConfigCorrections {
    /// Notes a refused knob, and takes it out. False if the knob has been taken out before.
    fn refuse(&mut self, daemon: &str, knob: &BadKnob) -> bool {
        let fix = format!("Until then the {} does not start.", daemon.to_lowercase());
        self.replace(knob, ConfigFinding { severity: Error, check: "refused", fix, ..of_bad_knob(knob) })
    }

    /// Notes the mistake, and takes it out. False if there is no way past the mistake.
    fn correct(&mut self, why: PlanError) -> bool {
        if let Some(knob) = why.knob() {
            let refusals =
                Config::load(&self.source, "MASTER", None).map(|master| eyrie_support::refused_knobs(&master));
            if refusals.is_ok_and(|refusals| refusals.iter().any(|refusal| refusal.name() == knob.name())) {
                return self.refuse("MASTER", knob);
            }
            return self.replace(knob, of_bad_knob(knob)) || self.leave_out_daemon(&why);
        }
        let PlanError::Load(why) = why else {
            let is_left_out = self.leave_out_daemon(&why);
            self.findings.push(invalid(why.to_string()));
            return is_left_out;
        };
        let line = why.origin().and_then(KnobOrigin::place);
        let Some(line) = line.map(|(file, line)| KnobOrigin::Line { file: file.into(), line }) else {
            self.findings.push(of_load_error(&why));
            return false;
        };
        if self.skipped.contains(&line) {
            return false;
        }
        self.findings.push(of_load_error(&why));
        self.source = self.source.skipping(line.clone());
        self.skipped.push(line);
        true
    }

    /// Gives the knob its next stand-in. The finding counts only the first time, since later ones are about a stand-in.
    fn replace(&mut self, knob: &BadKnob, finding: ConfigFinding) -> bool {
        let attempts = self.attempts.entry(knob.name().to_ascii_uppercase()).or_default();
        if *attempts == 0 {
            self.findings.push(finding);
        }
        let Some(stand_in) = STAND_INS.get(*attempts) else { return false };
        *attempts += 1;
        self.source = self.source.replacing(knob.name(), *stand_in);
        true
    }

    /// Takes the daemon out of `DAEMON_LIST`, so that its mistake does not hide those of the daemons after it.
    fn leave_out_daemon(&mut self, why: &PlanError) -> bool {
        let Some(daemon) = why.daemon() else { return false };
        let listed = Config::load(&self.source, "MASTER", None).ok().and_then(|master| master.list("DAEMON_LIST").ok());
        let (left_out, kept): (Vec<_>, Vec<_>) =
            listed.into_iter().flatten().partition(|name| name.trim_start_matches('+').eq_ignore_ascii_case(daemon));
        self.source = self.source.replacing("DAEMON_LIST", Some(&kept.join(" ")));
        !left_out.is_empty()
    }
}
