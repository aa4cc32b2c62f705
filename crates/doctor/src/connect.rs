//! Trying to join the pool as this host's startd would, a step at a time.

use eyrie_config::Severity::Error;
use eyrie_config::{BadKnob, Config, ConfigFinding, ConfigSource, LoadError};
use eyrie_daemon::{DaemonClient, JoinStep, NetworkSettings, collectors};
use serde::Serialize;

use crate::findings::{invalid, of_bad_knob, of_load_error};

/// How one step of joining went, at one server.
#[derive(Serialize)]
pub struct JoinStepResult {
    /// The knob that names the server.
    pub knob: &'static str,
    pub server: String,
    pub step: &'static str,
    pub status: JoinStepStatus,
    pub detail: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JoinStepStatus {
    Ok,
    Failed,
    /// An earlier step failed, or this one is not configured.
    Skipped,
}

impl JoinStepStatus {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}

/// Why joining could not even be tried.
#[derive(Debug, thiserror::Error)]
pub(crate) enum JoinTrialError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Knob(#[from] BadKnob),
    #[error(transparent)]
    Runtime(#[from] std::io::Error),
}

impl JoinTrialError {
    pub(crate) fn to_finding(&self) -> ConfigFinding {
        match self {
            Self::Load(error) => of_load_error(error),
            Self::Knob(knob) => of_bad_knob(knob),
            Self::Runtime(error) => invalid(error.to_string()),
        }
    }
}

const STEPS: [JoinStep; 5] =
    [JoinStep::Name, JoinStep::Tcp, JoinStep::Authentication, JoinStep::Authorization, JoinStep::Ccb];

/// Adds a finding for each step that fails.
pub(crate) fn try_to_join(
    source: &ConfigSource,
    findings: &mut Vec<ConfigFinding>,
) -> Result<Vec<JoinStepResult>, JoinTrialError> {
    let config = Config::load(source, "STARTD", None)?;
    let client = DaemonClient::new(eyrie_security::SecuritySettings::read(&config)?, NetworkSettings::read(&config)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut tried = Vec::new();
    for (knob, steps) in [("COLLECTOR_HOST", &STEPS[..4]), ("CCB_ADDRESS", &STEPS)] {
        let servers = collectors(&config, knob)?;
        if servers.is_empty() && knob == "COLLECTOR_HOST" {
            return Err(config.bad(knob, "it must name the pool's collector").into());
        } else if servers.is_empty() {
            let detail = "CCB_ADDRESS is not set, so schedds must be able to dial this host".into();
            tried.push(JoinStepResult {
                knob,
                server: String::new(),
                step: name(JoinStep::Ccb),
                status: JoinStepStatus::Skipped,
                detail,
            });
        }
        for server in servers {
            let mut outcomes = match knob {
                "COLLECTOR_HOST" => runtime.block_on(client.check_update(&server)),
                _ => runtime.block_on(client.check_registration(&server)),
            }
            .into_iter();
            for &step in steps {
                let (status, detail) = match outcomes.next() {
                    None => (JoinStepStatus::Skipped, String::new()),
                    Some((_, Ok(found))) => (JoinStepStatus::Ok, found),
                    Some((_, Err(why))) => {
                        findings.push(failure(
                            &config,
                            knob,
                            step,
                            format!("At {server}, {} fails: {why}.", name(step)),
                        ));
                        (JoinStepStatus::Failed, why)
                    }
                };
                tried.push(JoinStepResult { knob, server: server.to_string(), step: name(step), status, detail });
            }
        }
    }
    runtime.shutdown_background();
    Ok(tried)
}

fn name(step: JoinStep) -> &'static str {
    match step {
        JoinStep::Name => "name",
        JoinStep::Tcp => "tcp",
        JoinStep::Authentication => "authentication",
        JoinStep::Authorization => "authorization",
        JoinStep::Ccb => "ccb",
    }
}

fn failure(config: &Config, server_knob: &str, step: JoinStep, message: String) -> ConfigFinding {
    let own_methods = "SEC_CLIENT_AUTHENTICATION_METHODS";
    let (knob, fix) = match step {
        JoinStep::Name => (server_knob, "Check the name, and this host's DNS."),
        JoinStep::Tcp => {
            (server_knob, "Check the port, that the manager runs, and the firewalls on the way out of this site.")
        }
        JoinStep::Authentication => (
            if config.is_set(own_methods) { own_methods } else { "SEC_DEFAULT_AUTHENTICATION_METHODS" },
            "Give this worker a credential of the pool. On the manager, `eyrie why worker` has that end's view.",
        ),
        JoinStep::Authorization => (
            "ALLOW_DAEMON",
            "On the manager, list this identity in ALLOW_DAEMON, or in ALLOW_ADVERTISE_STARTD and _MASTER.",
        ),
        JoinStep::Ccb => (server_knob, "On the broker, check ENABLE_CCB_SERVER and COLLECTOR_MAX_FILE_DESCRIPTORS."),
    };
    let finding = config.finding((Error, name(step)), knob, message, fix);
    // That knob is the manager's, whatever this host has under its name.
    ConfigFinding { origin: finding.origin.filter(|_| step != JoinStep::Authorization), ..finding }
}
