//! The knobs that the queue reads.

use eyrie_config::{BadKnob, Config};

use crate::admission_rules::AdmissionRules;
use crate::policy::JobPolicy;
use crate::rounding::AttrRounding;
use crate::state::JobStopMode;

pub struct QueueSettings {
    pub admission: AdmissionRules,
    pub policy: JobPolicy,
    pub rounding: AttrRounding,
    /// `GRACEFULLY_REMOVE_JOBS`: how a job is stopped unless it has a `WantGracefulRemoval` of its own.
    pub(crate) removal: JobStopMode,
}

impl QueueSettings {
    pub fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            admission: AdmissionRules::read(config)?,
            policy: JobPolicy::read(config)?,
            rounding: AttrRounding::read(config)?,
            removal: if config.boolean("GRACEFULLY_REMOVE_JOBS")? { JobStopMode::Graceful } else { JobStopMode::Fast },
        })
    }
}
